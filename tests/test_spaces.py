"""Periodic boxes, the sky, cosines and scaled integers, against a scan and against peers."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
from astropy.coordinates import SkyCoord
from model import assert_neighbors, filled, on_globe, records_in
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

import kdstore
from kdstore import InvalidInputError
from kdstore.query import sweep

SCALED = {"dtype": "int32", "scale": [0.01, 0.001, 0.25], "offset": [636_000.1, -3.3, 0]}


def in_box(random, count):
    """Eighths, so that many lie on a seam, beyond it, or exactly half a box apart."""
    points = random.uniform(-1, 3, (count, 3))
    return np.where(random.random((count, 3)) < 0.5, np.round(points * 8) / 8, np.round(points * 2**20) / 2**20)


def on_sky(random, count):
    points = np.round(on_globe(random, count)[:, ::-1] * 2**20) / 2**20
    points[:, 0] += 180 * (random.random(count) < 0.5)
    points[random.random(count) < 0.1, 0] = random.choice([0, 360])
    points[random.random(count) < 0.05, 1] = random.choice([-90, 90])
    return points


def vectors(dim):
    return lambda random, count: random.normal(size=(count, dim)) * 10 ** random.uniform(-3, 3, (count, 1))


def surveyed(random, count):
    return SCALED["offset"] + random.normal(size=(count, 3)) * [1, 0.5, 2]


SPACES = {
    "periodic": ({"dim": 3, "boxsize": [1, 0, 2.5]}, in_box),
    "periodic float32 manhattan": ({"dim": 3, "boxsize": 2, "dtype": "float32", "metric": "manhattan"}, in_box),
    "periodic p=3": ({"dim": 3, "boxsize": 1.5, "metric": 3}, lambda random, count: random.uniform(-1, 3, (count, 3))),
    "sky": ({"metric": "sky"}, on_sky),
    "cosine": ({"dim": 3, "metric": "cosine"}, vectors(3)),
    "cosine float32": ({"dim": 8, "metric": "cosine", "dtype": "float32"}, vectors(8)),
    "scaled": ({"dim": 3, **SCALED}, surveyed),
}


@pytest.mark.parametrize("name", SPACES)
def test_every_read_follows_every_write(new_store, tmp_path, name):
    (settings, draw), random = SPACES[name], np.random.default_rng(1)
    db = new_store(**settings, page_entries=6, memory="64KiB")
    points = draw(random, 400)
    model = filled(db, np.vstack((points, points[:5].repeat(8, axis=0))), labels=(np.arange(440) % 3).tolist())

    def both(method, *arguments, **columns):
        return [getattr(each, method)(*arguments, **columns) for each in (db, model)]

    for step in range(3):
        queries = np.vstack((draw(random, 5), db.get(list(model.records)[:3]).points))
        for filters in {}, {"labels": 1, "exclude": [3, 4]}, {"among": list(model.records)[::7]}:
            model.assert_answers(db, queries, 1 + 6 * step, **filters)
        model.assert_nearest(db, draw(random, 150), 4)
        both("insert", draw(random, 100)), both("insert", draw(random, 2))
        moved = random.choice(list(model.records), 60, replace=False)
        both("upsert", draw(random, 60), moved), both("delete", moved[:30]), both("update", moved[30:], labels=[1] * 30)
        one = draw(random, 1)
        db.upsert(one[0], int(moved[40])), model.upsert(one, [moved[40]])
        db.update(int(moved[41]), labels=2), model.update([moved[41]], labels=[2])
        corners = db.get(list(model.records)[:2]).points
        deleted = both("delete_box", corners.min(axis=0), corners.max(axis=0))
        assert deleted[0] == deleted[1] >= 2
        model.assert_matches(db)
        assert db.check() == []
    more = draw(random, 3000)  # past the memory budget
    assert db.load(more) == len(model.insert(more))
    db.backup(tmp_path / "backup"), db.compact(), db.restore(tmp_path / "backup")
    assert kdstore.salvage(db.path, tmp_path / "salvaged")["lost"] == 0
    with kdstore.open(tmp_path / "salvaged", **settings) as salvaged:
        for view in db, salvaged, pickle.loads(pickle.dumps(db)):
            model.assert_matches(view)
    model.assert_answers(db, draw(random, 3), 5)
    stored = np.array([record.point for record in model.records.values()])
    assert db.info()["bounds"] == [stored.min(axis=0).tolist(), stored.max(axis=0).tolist()]
    assert db.cells(1).lo.tolist() == [stored.min(axis=0).tolist()]
    assert {*map(tuple, db.sample(20).tolist())} <= {*map(tuple, stored.tolist())}
    leaf = db.inspect(db.inspect()[-1]["first_page"])["records"]
    assert all(tuple(record["point"]) == model.records[record["id"]].point for record in leaf)


@pytest.mark.parametrize(("p", "dtype"), [(2, "float64"), (1, "float32"), (3, "float64")])
def test_a_periodic_box_answers_as_scipy_does(new_store, p, dtype):
    random, boxsize = np.random.default_rng(2), [1, 0, 2.5]
    db = new_store(3, dtype, p, page_entries=None, boxsize=boxsize)
    db.load(random.uniform(-5, 5, (5000, 3)) * [1, 0.2, 1])
    tree, queries = cKDTree(db.get(range(5000)).points, boxsize=boxsize), random.uniform(-5, 5, (300, 3)) * [1, 0.2, 1]
    (distances, ids), found = tree.query(queries, 7, p=p), db.nearest(queries, 7)
    assert found.ids.tolist() == ids.tolist()
    np.testing.assert_allclose(found.distances, distances, rtol=1e-11)
    for radius in 0.2, 0.7, 1.4, 9:  # from the second on, a ball meets itself
        expected = tree.query_ball_point(queries[:40], radius, p=p, return_sorted=True).tolist()
        assert [sorted(each.ids) for each in db.within(queries[:40], radius)] == expected
        assert db.count_within(queries[:40], radius).tolist() == list(map(len, expected))


def test_points_are_wrapped_to_below_the_period(new_store):
    db = new_store(3, "float32", "manhattan", boxsize=[0.1, 1, 0])
    db.insert([[0.1, -1e-20, -7], [0.1 - 1e-12, 1 - 1e-12, 7], [0.25, -0.25, 0]])
    assert db.get([0, 1, 2]).points.tolist() == [[0, 0, -7], [0, 0, 7], [np.float32(0.25 % 0.1), 0.75, 0]]
    assert db.find([0.1 - 1e-12, 1 - 1e-12, 7]).tolist() == db.find([[0, 3, 7]])[0].tolist() == [1]


def test_boxes_wrap_in_a_periodic_store(new_store):
    db, random = new_store(3, boxsize=[1, 0, 2.5]), np.random.default_rng(3)
    model, los = filled(db, in_box(random, 300)), in_box(random, 40)
    his = los + np.round(random.uniform(0, 3, (40, 3)) * 8) / 8
    los[0], his[0], los[1], his[1] = -math.inf, math.inf, [-math.inf, 0, 1], [0.5, 2, math.inf]
    model.assert_boxes(db, los, his)
    assert db.count_box([1e-17, -9, 0], [1 - 1e-16, 9, 2.5]) == len(db) - db.count_box([0, -9, 0], [0, 9, 2.5])
    assert db.count_box([-0.5, -9, 0], [0.5 - 1e-9, 9, 2.5]) == len(db)
    with pytest.raises(InvalidInputError, match="to cross the seam, give lo below 0"):
        db.delete_box([0.9, 0, 0], [0.1, 1, 1])
    with pytest.raises(InvalidInputError, match="an infinite edge stands for the seam"):
        db.box([-math.inf, 0, 0], [-0.5, 1, 1])


def test_the_sky_answers_as_astropy_does(new_store):
    db, random = new_store(metric="sky", page_entries=None), np.random.default_rng(4)
    stars, queries = on_sky(random, 4000), np.vstack((on_sky(random, 300), [[0, 5], [360, 5], [7, 90], [359.9999, -3]]))
    db.load(stars)
    ours, theirs = SkyCoord(*queries.T, unit="deg"), SkyCoord(*stars.T, unit="deg")
    apart = ours.match_to_catalog_sky(theirs)[1].deg
    np.testing.assert_allclose(db.nearest(queries).distances[:, 0], apart, rtol=1e-10, atol=1e-11)
    rows, ids, _, _ = theirs.search_around_sky(ours, SkyCoord(3, 0, unit="deg").ra)
    found = db.within(queries, 3)
    assert {(row, i) for row, each in enumerate(found) for i in each.ids.tolist()} == {*zip(rows, ids, strict=True)}


def test_the_seam_and_the_poles_of_the_sky(new_store):
    db = new_store(metric="sky")
    model = filled(db, [[0, 10], [360, 10], [-10, 10], [10, 10], [33, 90], [200, 90], [180, 0], [359.5, -90]])
    assert db.get([0, 1, 2]).points[:, 0].tolist() == [0, 360, 350]
    assert sorted(db.find([360, 10])) == sorted(db.within([0, 10], 0).ids) == [0, 1]
    assert sorted(db.find([1, 90])) == [4, 5]
    assert db.nearest([180, 1 / 3600]).distances == pytest.approx([1 / 3600], rel=1e-12)
    los, his = [[350, 0], [-10, 0], [0, -90], [360, 0], [5, 80]], [[10, 20], [0, 20], [360, 90], [370, 20], [6, 90]]
    model.assert_boxes(db, los, his)
    assert db.count_box(los, his).tolist() == [4, 3, 8, 3, 2]
    with pytest.raises(InvalidInputError, match="right ascension, which comes first"):
        db.insert([10, 100])


def test_the_sky_takes_columns_by_name(new_store):
    db, star = (
        new_store(metric="sky"),
        np.array([(-5.0, 83.0, 1.0)], [("DEdeg", float), ("RAdeg", float), ("V", float)]),
    )
    db.insert(star[["DEdeg", "RAdeg"]])
    db.load(pd.DataFrame(star))
    assert db.get([0, 1]).to_arrow().to_pylist() == [{"id": i, "ra": 83, "dec": -5} for i in (0, 1)]


@pytest.mark.parametrize(
    ("dim", "dtype", "count"), [(40, "float32", 3000), (24, "uint8", 2000), (4096, "float32", 150)]
)
def test_cosines_are_those_of_a_float64_scan(new_store, dim, dtype, count):
    db, random = new_store(dim, dtype, "cosine", page_entries=None), np.random.default_rng(5)
    points = (random.integers(0, 256, (count, dim)) if dtype == "uint8" else vectors(dim)(random, count)).astype(dtype)
    queries = vectors(dim)(random, 64)
    db.load(points)
    stored = db.get(range(count)).points
    assert (stored.dtype, stored.tolist()) == (points.dtype, points.tolist())
    apart = cdist(queries, points.astype(float), "cosine")
    ids = apart.argsort(axis=1)[:, :5]
    for found in db.nearest(queries, 5), db.nearest(queries, 5, max_checks=count):
        assert_neighbors(found, (np.take_along_axis(apart, ids, axis=1), ids), "cosine")
    for budget in None, 64:
        assert db.nearest(points[:20], max_checks=budget).distances.tolist() == [[0]] * 20
    assert db.count_within(queries[0], 2) == count


def test_a_sweep_heeds_every_filter(new_store, monkeypatch):
    db = new_store(40, "float32", "cosine", page_entries=None, fields={"size": "int32"})
    random, ids, swept = np.random.default_rng(11), np.arange(4000), []
    points, queries = vectors(40)(random, 4000).astype(np.float32), vectors(40)(random, 100)
    db.insert(points, labels=ids % 2, fields={"size": ids % 100})
    monkeypatch.setattr(sweep, "answer", lambda *given, answer=sweep.answer: swept.append(answer(*given)))
    apart = cdist(queries, points.astype(float), "cosine")
    nearest = apart.argmin(axis=1)
    for filters, passes in [
        ({"where": ("size", "<", 30)}, ids % 100 < 30),
        ({"labels": 1, "where": ("size", ">", 9)}, (ids % 2 == 1) & (ids % 100 > 9)),
        ({"exclude": nearest}, ~np.isin(ids, nearest)),
    ]:
        expected = np.where(passes, apart, np.inf).argsort(axis=1)[:, :2]
        assert db.nearest(queries, 2, workers=1, **filters).ids.tolist() == expected.tolist()
    assert len(swept) == 3


def test_directions_closer_than_float32_can_tell_are_still_ranked(new_store):
    db, random = new_store(8, "float32", "cosine"), np.random.default_rng(6)
    centre = random.normal(size=8)
    points = (centre * random.uniform(1, 2, (500, 1))).astype(np.float32)
    db.load(points)
    units = points / np.linalg.norm(points.astype(float), axis=1, keepdims=True)
    apart = ((units - centre / np.linalg.norm(centre)) ** 2).sum(axis=1) / 2
    assert db.nearest(centre, 20).ids.tolist() == db.nearest([centre] * 40, 20).ids[0].tolist()
    assert db.nearest(centre, 20).ids.tolist() == apart.argsort()[:20].tolist()
    assert db.count_within(centre, np.sort(apart)[99:101].mean()) == 100


def test_best_bin_first_prunes_directions_of_any_length(new_store):
    db, random = new_store(8, "float32", "cosine", page_entries=None), np.random.default_rng(7)
    db.load(vectors(8)(random, 20_000))
    queries = vectors(8)(random, 100)
    assert (db.nearest(queries, max_checks=1000).ids == db.nearest(queries).ids).mean() > 0.9


@pytest.mark.parametrize("zero", [[0, 0, 0], [0, -0.0, 1e-200]])
def test_a_zero_vector_is_refused(new_store, zero):
    db = new_store(3, metric="cosine")
    db.insert([1, 2, 3])
    for call in db.insert, db.nearest, lambda x: db.within(x, 1), lambda x: db.load(np.array([[1, 1, 1], x])):
        with pytest.raises(InvalidInputError, match="the vector is zero"):
            call(zero)
    assert len(db) == 1


def test_a_vector_that_float32_rounds_to_zero_is_refused(new_store):
    with pytest.raises(InvalidInputError, match="row 1, column 0 is 1e-60: the vector is zero"):
        new_store(8, "float32", "cosine").insert([[1] * 8, [1e-60] * 8])


def test_scaled_coordinates_reach_the_ends_of_int32_and_no_further(new_store):
    db, ends = new_store(3, **SCALED), np.array([[-(2**31)] * 3, [2**31 - 1] * 3, [0, 1, -1]])
    points = ends * SCALED["scale"] + SCALED["offset"]
    db.insert(points)
    for batch in db.get([0, 1, 2]), db.get([0, 1, 2], fields=[]), db.get(np.array([0, 1, 2] * 40)):
        assert (batch.points.dtype, batch.points[:3].tolist()) == (np.float64, points.tolist())
    assert np.isnan(db.get([-1], missing="fill").points).all()
    for beyond in points[0] - [0, 0.001, 0], [points[2], points[1] + [0, 0, 0.25]]:
        with pytest.raises(InvalidInputError, match=r"int32 reaches only 2\*\*31 steps"):
            db.insert(beyond)
    assert (len(db), db.nearest([1e100] * 3).ids.tolist(), db.find([1e100] * 3).tolist()) == (3, [0], [])


def test_leaves_hold_narrow_and_wide_ids_side_by_side(new_store):
    db, random = new_store(3, page_entries=None, **SCALED), np.random.default_rng(8)
    model = filled(db, surveyed(random, 5000), 2**32 - 5000 + np.arange(5000), labels=[1] * 5000)
    narrow_pages = db.info()["leaf_pages"]
    for points in surveyed(random, 1), surveyed(random, 5), np.tile(SCALED["offset"], (600, 1)):
        assert db.insert(points).tolist() == model.insert(points)
        model.assert_answers(db, np.vstack((points[:1], surveyed(random, 3))), 5, exclude=[2**32 - 1, 2**32])
    model.assert_matches(db)
    db.delete(range(2**32 + 6, 2**32 + 606)), db.compact()
    assert db.info()["leaf_pages"] > 1.15 * narrow_pages


@pytest.mark.parametrize("spread", [0, 50, 2**31])
def test_packed_blocks_keep_points_of_any_spread(new_store, spread):
    db, random = new_store(3, page_entries=None, **SCALED), np.random.default_rng(9)
    points = random.integers(-spread, max(spread, 1), (9000, 3)) * SCALED["scale"] + SCALED["offset"]
    ids, payloads = np.cumsum(random.choice([1, 1, 1, 5], 9000)), [None] * 6000 + ["x" * (i % 600) for i in range(3000)]
    model = filled(db, points, ids, payloads=payloads)
    for each in db, model:
        each.delete(ids[::3]), each.insert(points[:500], ids[:1500:3])
    model.assert_matches(db)
    assert records_in(db.get([i]) for i in ids[1:3000:21].tolist()) == {i: model.records[i] for i in ids[1:3000:21]}


def test_a_scan_takes_under_24_bytes_a_point(new_store):
    db, random = new_store(3, "int32", page_entries=None, scale=0.01), np.random.default_rng(10)
    sweep = np.arange(200_000)
    db.load(np.column_stack((sweep % 500, sweep // 500, random.normal(size=len(sweep)))) + random.random((200_000, 3)))
    assert db.info()["bytes_used"] / len(db) < 24


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dim": 4097}, "dim must be from 1 to 4096"),
        ({"dim": 3, "metric": "sky"}, r"\(right ascension, declination\), so dim is 2"),
        ({"dim": 2, "boxsize": -1}, "boxsize must be from 0"),
        ({"dim": 2, "boxsize": math.inf}, "boxsize must be a finite number"),
        ({"dim": 2, "boxsize": "1"}, "boxsize must be a finite number"),
        ({"dim": 2, "boxsize": [1, 2, 3]}, "one for each of 2 axes, not 3"),
        ({"metric": "geo", "boxsize": 1}, "boxsize needs floats and a Minkowski metric"),
        ({"dim": 2, "boxsize": 1, "dtype": "uint8"}, "boxsize needs floats"),
        ({"dim": 2, "dtype": "int32"}, "int32 needs a scale"),
        ({"dim": 2, "scale": 0}, "scale must be at least"),
        ({"dim": 2, "scale": 1e-9, "offset": 1e9}, "too fine for float64"),
        ({"dim": 2, "scale": 1e145}, "coordinates would pass"),
        ({"dim": 2, "scale": 1, "dtype": "float32"}, "are for a store of int32"),
        ({"dim": 2, "offset": 1}, "are for a store of int32"),
        ({"dim": 2, "scale": 1, "metric": "cosine"}, "int32 needs a Minkowski metric"),
        ({"scale": 1, "metric": "geo"}, "float64 or float32, not int32"),
    ],
)
def test_settings_that_make_no_space_create_nothing(tmp_path, settings, message):
    with pytest.raises(InvalidInputError, match=message):
        kdstore.open(tmp_path / "new.kd", **settings)
    assert list(tmp_path.iterdir()) == []


def test_a_store_remembers_its_space(tmp_path):
    kdstore.open(tmp_path / "box", dim=2, boxsize=3).close()
    kdstore.open(tmp_path / "grid", dim=2, scale=0.5).close()
    with kdstore.open(tmp_path / "box", boxsize=[3, 3]) as box, kdstore.open(tmp_path / "grid", offset=0) as grid:
        assert (box.boxsize, box.scale, box.info()["boxsize"]) == ((3, 3), None, [3, 3])
        assert (grid.boxsize, grid.scale, grid.offset, grid.dtype) == (None, (0.5, 0.5), (0, 0), np.int32)
        with pytest.raises(InvalidInputError, match=r"the backup has .*, scale \(0.5, 0.5\)"):
            box.restore(grid.path)
    for name, settings in ("box", {"boxsize": 0}), ("box", {"boxsize": 4}), ("grid", {"offset": 1}):
        with pytest.raises(InvalidInputError, match=f"has {next(iter(settings))} "):
            kdstore.open(tmp_path / name, **settings)
