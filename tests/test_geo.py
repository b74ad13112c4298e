"""The globe: great-circle metres, the poles and the date line."""

import math

import numpy as np
import pytest
from model import EARTH_RADIUS_METRES, distances, filled, on_globe, records_in
from sklearn.neighbors import BallTree

import kdstore

DEGREE = EARTH_RADIUS_METRES * math.pi / 180
PLACES = [(0, 0), (90, 0), (-90, 77), (0, 180), (45, -180), (89.99999, 10), (-33.87, 151.21), (10, 179.99999995)]


def test_searches_equal_a_haversine_ball_tree(new_store):
    random = np.random.default_rng(0)
    points, queries = on_globe(random, 5000), np.vstack((on_globe(random, 500), PLACES))
    db, peer = new_store(metric="geo", page_entries=None), BallTree(np.radians(points), metric="haversine")
    db.load(points)
    angles, ids = peer.query(np.radians(queries), 10)
    found = db.nearest(queries, 10)
    assert np.array_equal(found.ids, ids)
    np.testing.assert_allclose(found.distances, angles * EARTH_RADIUS_METRES, rtol=0, atol=1e-3)
    for metres in 5e5, 1.5e7:
        expected = peer.query_radius(np.radians(queries[-50:]), metres / EARTH_RADIUS_METRES)
        assert [sorted(ball.ids) for ball in db.within(queries[-50:], metres)] == list(map(sorted, expected))
        assert db.count_within(queries[-50:], metres).tolist() == list(map(len, expected))


def test_points_centimetres_apart_are_right_to_a_millimetre(new_store):
    random = np.random.default_rng(1)
    points = np.repeat(PLACES, 30, axis=0) + random.normal(0, 0.01 / DEGREE, (30 * len(PLACES), 2))
    points[:, 0] = np.where(abs(points[:, 0]) > 90, np.sign(points[:, 0]) * 180 - points[:, 0], points[:, 0])
    points[:, 1] = (points[:, 1] + 180) % 360 - 180
    db = new_store(metric="geo")
    model = filled(db, points)
    model.assert_matches(db)
    for place in PLACES:
        apart, ids = db.nearest(place, 30)
        assert sorted(ids) == sorted(model.nearest(place, 30)[1]) == sorted(db.within(place, 0.2).ids)
        np.testing.assert_allclose(apart, distances(points[ids], place, "geo"), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("one", "other", "degrees"),
    [
        ((90, 0), (90, 123), 0),
        ((12, 180), (12, -180), 0),
        ((0, 179.5), (0, -179.5), 1),
        ((89, 0), (89, 180), 2),
        ((90, 5), (-90, 60), 180),
        ((0, 0), (0, 180), 180),
        ((30, 40), (-30, -140), 180),
    ],
)
def test_known_distances(new_store, one, other, degrees):
    db = new_store(metric="geo")
    db.insert(one)
    [metres] = db.nearest(other).distances
    assert metres == pytest.approx(degrees * DEGREE, rel=1e-7 if degrees == 180 else 1e-12, abs=0)
    assert db.count_within(other, metres) == db.count_within(other, 1e9) == 1
    assert db.nearest(other, max_distance=metres).ids.tolist() == [0]
    assert db.get(0).points.tolist() == [list(one)]


@pytest.mark.parametrize("memory", ["64KiB", "64MiB"])
def test_boxes_cross_the_date_line(new_store, memory):
    db = new_store(metric="geo", memory=memory)
    model = filled(db, np.vstack((on_globe(np.random.default_rng(2), 500), PLACES)))
    los = [[-50, 170], [-90, -10], [0, 180], [-math.inf, 100], [-90, -180]]
    his = [[50, -170], [0, 10], [45, -180], [math.inf, -100], [90, 180]]
    expected = [model.box(lo, hi).tolist() for lo, hi in zip(los, his, strict=True)]
    assert all(expected)
    assert list(map(sorted, db.box(los, his))) == expected
    assert db.count_box(los, his).tolist() == list(map(len, expected))
    for lo, hi, ids in zip(los, his, expected, strict=True):
        assert sorted(db.box(lo, hi)) == sorted(records_in(db.iter_box(lo, hi))) == ids
        assert db.count_box(lo, hi) == len(ids)
    assert db.delete_box(los[:4], his[:4]) == model.delete({i for ids in expected[:4] for i in ids})
    model.assert_matches(db)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_records_move_over_the_globe(new_store, dtype):
    random = np.random.default_rng(3)
    db = new_store(dtype=dtype, metric="geo", page_entries=16, memory="64KiB")
    model = filled(db, on_globe(random, 2500))
    for _ in range(4):
        points, ids, doomed = on_globe(random, 700), random.integers(0, 3000, 700), random.integers(0, 3000, 300)
        for store in db, model:
            store.upsert(points, ids)
            store.delete(doomed)
    model.assert_matches(db)
    model.assert_answers(db, PLACES, 20)
    assert [i for _, i in db.iter_nearest([1, 2])] == model.nearest([1, 2], len(model))[1].tolist()


@pytest.mark.parametrize("point", [[91, 0], [-90.000001, 0], [0, 180.5], [0, -181], [151.21, -33.87]])
def test_a_place_off_the_globe_is_refused(new_store, point):
    db = new_store(metric="geo")
    for call in db.insert, db.load, db.nearest, db.find, db.classify, lambda x: db.within(x, 1):
        with pytest.raises(kdstore.InvalidInputError, match=r"row 1.*latitude, which comes first"):
            call([[0, 0], point])
    assert len(db) == 0


def test_only_a_longitude_may_run_backwards(new_store):
    db = new_store(metric="geo")
    for call in db.box, db.count_box, db.delete_box:
        with pytest.raises(kdstore.InvalidInputError, match="row 1, column 0 is 10"):
            call([[0, 170], [10, 170]], [[5, -170], [5, -170]])
