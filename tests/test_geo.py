"""The globe: great-circle metres, the poles and the date line."""

import contextlib
import math
import os

import numpy as np
import pytest
from model import EARTH_RADIUS_METRES, distances, filled, on_globe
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
    assert all(len(model.box(lo, hi)) for lo, hi in zip(los, his, strict=True))
    model.assert_boxes(db, los, his)
    assert db.delete_box(los[:4], his[:4]) == model.delete_box(los[:4], his[:4])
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


@pytest.mark.parametrize("point", [[91, 0], [-90.000001, 0], [0, 360.5], [0, -181], [151.21, -33.87]])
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


EQUATOR = [175, -175, 5, -5, -100, 180, -180]


@pytest.mark.parametrize(
    ("west", "east", "inside"),
    [
        (350, 10, [5, -5]),
        (-370, -350, [5, -5]),
        (170, 190, [175, -175, 180, -180]),
        (-190, -170, [175, -175, 180, -180]),
        (170, 180, [175, 180, -180]),
        (-180, -170, [-175, 180, -180]),
        (180, 180, [180, -180]),
        (180, -180, [180, -180]),
        (540, 540, [180, -180]),
        (180, 360, [-175, -5, -100, 180, -180]),
        (260, 260, [-100]),
        (360, 0, []),
        (6, 364, [175, -175, -5, -100, 180, -180]),
        (0, 360, EQUATOR),
        (0.1, 360.1, EQUATOR),
        (-1e308, 1e308, EQUATOR),
        (-math.inf, math.inf, EQUATOR),
        (-math.inf, -50, [-175, -100, 180, -180]),
        (0, math.inf, [175, 5, 180, -180]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_boxs_longitudes_wrap(new_store, west, east, inside):
    db, lo, hi = new_store(metric="geo"), [-10.0, float(west)], [10.0, float(east)]
    model = filled(db, [(0, longitude) for longitude in EQUATOR])
    assert [EQUATOR[i] for i in sorted(db.box(lo, hi))] == inside
    model.assert_boxes(db, [lo, [-1, 4], lo], [hi, [1, 6], hi])
    assert db.delete_box(lo, hi) == model.delete_box(lo, hi) == len(inside)
    model.assert_matches(db)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_pole_or_a_place_on_the_date_line_is_one_place(new_store, dtype):
    db = new_store(dtype=dtype, metric="geo")
    model = filled(db, [(90, 0), (90, 180), (90, -33), (-90, 5), (-90, -180), (7, 180), (7, -180), (89.99, 0)])
    spots, expected = [(90.0, 12.0), (-90.0, 300.0), (7.0, 180.0), (7.0, -180.0)], [[0, 1, 2], [3, 4], [5, 6], [5, 6]]
    assert list(map(sorted, db.find(spots))) == [sorted(db.find(spot)) for spot in spots] == expected
    los, his = [(80.0, 10.0), (-99.0, 170.0), (90.0, -5.0), (-90.0, -180.0)], [(90.0, 20.0), (99.0, 190.0)] * 2
    assert db.count_box(los, his).tolist() == [3, 7, 3, 8]
    model.assert_boxes(db, los, his)
    model.assert_boxes(db, los, his, exclude=[1, 5])


@pytest.mark.parametrize("way", ["in place", "by a rewrite", "in a transaction"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_every_way_of_deleting_follows_the_same_rule(new_store, dtype, way):
    db = new_store(dtype=dtype, metric="geo", page_entries=16, memory="64KiB" if way == "by a rewrite" else "64MiB")
    model = filled(db, [(lat, lon) for lat in range(-90, 91, 6) for lon in range(-180, 181, 6)])
    los, his = [(-12, 350), (60, 100), (-60, 168), (-99, 700)], [(12, 10), (90, 180), (0, 190), (-80, 701)]
    before = os.listdir(db.path)
    with db.transaction() if way == "in a transaction" else contextlib.nullcontext(db) as target:
        assert target.delete_box(los, his) == model.delete_box(los, his) == 15 + (5 * 15 + 61) + 11 * 5 + 61
    assert (os.listdir(db.path) != before) == (way == "by a rewrite")
    model.assert_matches(db)


@pytest.mark.parametrize(("dtype", "given"), [("float64", "float64"), ("float32", "float64"), ("float32", "float32")])
def test_a_longitude_past_180_is_found_as_it_was_given(new_store, dtype, given):
    longitudes = [350.1, 360, 180.000001, *np.random.default_rng(4).uniform(180, 360, 40)]
    points = np.column_stack((np.arange(43), longitudes)).astype(given)
    db, before, ids = new_store(dtype=dtype, metric="geo"), points.copy(), [[i] for i in range(43)]
    db.insert(points[:20])
    db.load(points[20:])
    assert (abs(db.get(range(43)).points[:, 1]) <= 180).all()
    np.testing.assert_allclose(db.get([0, 1]).points, [[0, -9.9], [1, 0]], atol=1e-4)
    assert list(map(list, db.find(points))) == [list(db.find(point)) for point in points] == ids
    assert db.nearest(points).ids.tolist() == [list(db.nearest(point).ids) for point in points] == ids
    assert next(db.iter_nearest(points[0]))[1] == 0
    if dtype == given:
        for lo, hi in (points, np.add(points, [0, 5])), (np.subtract(points, [0, 200]), points):
            assert list(map(list, db.box(lo, hi))) == ids
        assert db.count_within(points, 0).tolist() == [db.count_within(point, 0) for point in points] == [1] * 43
    assert np.array_equal(points, before)


@pytest.mark.parametrize(
    ("lo", "hi", "message"),
    [
        ([100.0, 10.0], [120.0, 20.0], "latitude of lo in row 0 is 100.0: latitude comes first"),
        ([-120.0, 10.0], [-90.5, 20.0], "latitude of lo in row 0 is -120.0: latitude comes first"),
        ([0.0, 190.0], [1.0, math.inf], "lo in row 0 is 190.0: an infinite longitude"),
        ([0.0, -math.inf], [1.0, -190.0], "lo in row 0 is -inf: an infinite longitude"),
        ([0.0, math.nan], [1.0, 190.0], "cannot be NaN"),
    ],
)
def test_a_box_off_the_globe_is_refused(new_store, lo, hi, message):
    db = new_store(metric="geo")
    for call in db.box, db.count_box, db.iter_box, db.delete_box:
        with pytest.raises(kdstore.InvalidInputError, match=message):
            call(lo, hi)
        with pytest.raises(kdstore.InvalidInputError, match=message):
            call([lo, [0, 0]], [hi, [1, 1]])
