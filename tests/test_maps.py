"""Polygons, grids and thinning, against Shapely and NumPy."""

import json
import math
from fractions import Fraction

import numpy as np
import pytest
import shapely
from model import on_globe

import kdstore
from kdstore import InvalidInputError
from kdstore.query import thin

HOLED = shapely.from_wkt(
    "MULTIPOLYGON (((0 0, 12 0, 12 6, 9 9, 6 6, 3 12, 0 12, 0 0), (2 2, 5 2, 2 5, 2 2)), ((13 1, 16 4, 13 7, 13 1)))"
)


def star(random, count, centre=(0, 0), size=1.0):
    angles, reach = np.sort(random.uniform(0, 2 * math.pi, count)), size * random.uniform(0.3, 1, count)
    return shapely.Polygon(np.column_stack((np.cos(angles), np.sin(angles))) * reach[:, None] + centre)


def covered(polygon, xs, ys):
    return np.flatnonzero(shapely.intersects_xy(polygon, xs, ys)).tolist()


def assert_holds(view, polygon, ids, **filters):
    assert sorted(view.in_polygon(polygon, **filters).tolist()) == ids
    assert view.count_polygon(polygon, **filters) == len(ids)


@pytest.mark.parametrize("settings", [{"dim": 2}, {"dim": 3, "dtype": "int32", "scale": 0.125, "offset": 1}])
@pytest.mark.parametrize("page_entries", [4, None])
def test_edges_and_vertices_are_inside_and_holes_are_not(new_store, settings, page_entries):
    db = new_store(**settings, page_entries=page_entries, fields={"size": "int32"})
    xs, ys = np.mgrid[-1:17:0.25, -1:13:0.25].reshape(2, -1)
    ids = np.arange(len(xs))
    db.insert(np.column_stack((xs, ys, xs)[: db.dim]), labels=ids % 2, fields={"size": ids % 5})
    inside = covered(HOLED, xs, ys)
    assert_holds(db, HOLED, inside)
    assert_holds(db, HOLED, [i for i in inside if i % 2 and i != inside[1]], labels=1, exclude=inside[1:2])
    assert_holds(db, HOLED, [i for i in inside if i % 5 < 2], where=("size", "<", 2))
    assert_holds(db, HOLED, [i for i in inside if i % 3 == 0], among=ids[::3])
    with db.transaction() as tx, db.snapshot() as before:
        tx.delete(inside[:50])
        assert_holds(tx, HOLED, inside[50:]), assert_holds(before, HOLED, inside)


@pytest.mark.parametrize("vertices", [3, 40, 3000])
def test_a_random_polygon_holds_what_shapely_says(new_store, vertices):
    db, random = new_store(page_entries=None), np.random.default_rng(vertices)
    polygon = star(random, vertices)
    ring = np.array(polygon.exterior.coords)
    points = np.vstack((random.uniform(-1, 1, (30_000, 2)), ring, (ring[1:] + ring[:-1]) / 2))
    db.load(points)
    assert_holds(db, polygon, covered(polygon, *points.T))


def test_a_point_beside_an_edge_is_judged_exactly(new_store):
    db, (x0, y0), (x1, y1) = new_store(), (0.1, 0.3), (12345.678, 7654.321)
    shares = np.random.default_rng(0).random((2000, 1))
    points = np.array([x0, y0]) + shares * [x1 - x0, y1 - y0]
    db.load(points)
    x0, y0, x1, y1 = map(Fraction, (x0, y0, x1, y1))
    above = [i for i, (x, y) in enumerate(points) if (x1 - x0) * (Fraction(y) - y0) >= (y1 - y0) * (Fraction(x) - x0)]
    assert 500 < len(above) < 1500
    assert_holds(db, shapely.Polygon([(x0, y0), (x1, y1), (x0, y1)]), above)


def test_a_collection_holds_all_that_its_members_do(new_store):
    db, (xs, ys) = new_store(page_entries=None), np.mgrid[:193, :65].reshape(2, -1)
    db.load(np.column_stack((xs, ys)))
    members = [shapely.Polygon([(0, 0), (192, 64), (192, 0)]), shapely.box(10.1, 0, 20.3, 30), HOLED, HOLED.reverse()]
    assert_holds(
        db, shapely.GeometryCollection(members), sorted({i for each in members for i in covered(each, xs, ys)})
    )


@pytest.mark.parametrize("settings", [{"metric": "sky"}, {"dim": 3, "boxsize": [0.7, 0, 1]}])
def test_wrapping_keeps_a_point_on_its_edge(new_store, settings):
    db, random = new_store(**settings), np.random.default_rng(0)
    for west in random.uniform(-170, 300, 40):
        ids = db.insert(np.array([[west, 0.1, 0], [west + 0.3, 0.1, 0]])[:, : db.dim]).tolist()
        assert_holds(db, shapely.box(west, 0, west + 0.3, 0.2), ids)
        db.delete(ids)


def test_every_form_of_a_polygon_gives_one_answer(new_store):
    db = new_store(id_type="str")
    db.insert([[1, 1], [3, 3], [14, 4], [20, 20]], ["in", "hole", "part", "out"])
    geometry = json.loads(shapely.to_geojson(HOLED))
    features = [{"type": "Feature", "properties": {}, "geometry": each} for each in (geometry, None, geometry)]
    holder = type("Holder", (), {"__geo_interface__": features[0]})()
    collection = {"type": "FeatureCollection", "features": features}
    text = "\ufeff\n" + json.dumps(collection)
    for form in geometry, features[0], collection, holder, HOLED.wkt, text.encode(), shapely.force_3d(HOLED):
        assert_holds(db, form, ["in", "part"])
    for empty in "POLYGON EMPTY", {"type": "FeatureCollection", "features": []}:
        assert_holds(db, empty, [])


@pytest.mark.parametrize(
    ("polygon", "message"),
    [
        ("POLYGON ((0 0, 2 2, 2 0, 0 2, 0 0))", r"not valid: Self-intersection\[1 1\]"),
        ("POLYGON ((0 0, 2 0, 0 2, 0 0), (5 5, 6 5, 5 6, 5 5))", "not valid: Hole lies outside shell"),
        ("LINESTRING (0 0, 1 1)", "is a LineString"),
        ("GEOMETRYCOLLECTION (POLYGON ((0 0, 2 0, 0 2, 0 0)), POINT (1 1))", "member 1 of the collection is a Point"),
        ("POLYGON ((0 0, 10 100, 10 0, 0 0))", "reaches 100, which is beyond ±90.*longitude first"),
        ("POLYGON ((0 0, 1e9 10, 10 0, 0 0))", "wraps every 360"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, math.nan], [1, 0], [0, 0]]]}, "NaN"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, 1]]]}, "cannot read the polygon"),
        ({"type": "Feature"}, "cannot read the polygon"),
        ('{"type": ', "cannot read the polygon"),
        ([[0, 0], [1, 1], [1, 0]], "a polygon is GeoJSON"),
    ],
)
def test_a_bad_polygon_is_refused_with_the_reason(new_store, polygon, message):
    with pytest.raises(InvalidInputError, match=message):
        new_store(metric="geo").in_polygon(polygon)


@pytest.mark.parametrize("metric", ["geo", "sky"])
def test_polygons_cross_the_seam_and_reach_the_poles(new_store, metric):
    db, seam = new_store(metric=metric), 180 if metric == "geo" else 360
    up, across = np.round(on_globe(np.random.default_rng(1), 4000) / 5).T * 5
    across = across + seam - 180
    db.load(np.column_stack((up, across) if metric == "geo" else (across, up)))
    whole = shapely.box(seam - 30, -40, seam + 30, 40) - shapely.box(seam - 10, -10, seam + 10, 10)
    west = whole & shapely.box(0, -90, seam, 90)
    cut = shapely.MultiPolygon([west, shapely.affinity.translate(whole - west, -360)])
    inside = covered(whole, np.where(across < seam - 180, across + 360, across), up)
    assert {seam, seam - 360} < set(across[inside])
    assert_holds(db, whole, inside), assert_holds(db, cut, inside)
    assert_holds(db, west, covered(west, np.where(across == seam - 360, seam, across), up))
    assert_holds(db, shapely.box(seam - 360, -90, seam + 100, 90), list(range(4000)))
    assert_holds(db, shapely.Polygon([(1, 88), (2, 88), (1, 90)]), np.flatnonzero(up == 90).tolist())
    assert (up == 90).any()


def test_a_polygon_wraps_in_a_periodic_box(new_store):
    db, random = new_store(3, boxsize=[1, 0, 2.5]), np.random.default_rng(2)
    points, polygon = random.random((2000, 3)), star(random, 30, (0, 0.5), 0.8)
    db.load(points)
    assert_holds(
        db, polygon, sorted({i for turn in (0, 1) for i in covered(polygon, points[:, 0] - turn, points[:, 1])})
    )


def assert_grid(grid, points, lo, hi, shape):
    axes, edges = len(shape), list(zip(lo, hi, strict=True))
    counts = np.histogramdd(points[:, :axes], shape, edges)[0]
    assert (grid.counts.dtype, grid.counts.tolist()) == (np.int64, counts.tolist())
    sums = np.stack([np.histogramdd(points[:, :axes], shape, edges, weights=along)[0] for along in points.T], axis=-1)
    np.testing.assert_allclose(grid.centroids, sums / np.where(counts, counts, np.nan)[..., None], atol=1e-9)


@pytest.mark.parametrize("settings", [{}, {"dtype": "int32", "scale": 0.1}, {"metric": "cosine"}])
def test_a_grid_counts_as_numpy_does_on_every_edge(new_store, settings):
    db, ids = new_store(3, page_entries=16, **settings), np.arange(6000)
    db.insert(np.random.default_rng(3).integers(-5, 35, (6000, 3)) * 0.1 + [0, 0, 9], labels=ids % 2)
    points = db.get(ids).points
    for lo, hi, shape in ([0, 0.1, 9], [3, 2.2, 12], (30, 7, 2)), ([-9, 0], [9, 0.7], (1, 7)), ([0.3], [2.1], (9,)):
        assert_grid(db.grid(lo, hi, shape), points, lo, hi, shape)
        assert_grid(db.grid(lo, hi, shape, labels=1), points[1::2], lo, hi, shape)
    assert db.grid([0, 0, 9], [3, 3, 12], 4).counts.sum() == db.count_box([0, 0, 9], [3, 3, 12])
    assert db.grid([0, -math.inf, 9], [3, math.inf, 9], (2, 1, 1)).counts.sum() == db.count_box([0, -9, 9], [3, 9, 9])


@pytest.mark.parametrize(("west", "east"), [(150, -150), (150, 210), (-210, -150), (-180, -120), (120, 180), (0, 360)])
def test_a_grid_runs_across_the_date_line(new_store, west, east):
    db, points = new_store(metric="geo"), np.round(on_globe(np.random.default_rng(4), 5000) / 5) * 5
    db.load(points)
    span, (counts, centroids) = (east - west) % 360 or 360, db.grid([-60, west], [60, east], (4, 6))
    assert counts.sum() == db.count_box([-60, west], [60, east])
    assert np.nanmax(abs(centroids[..., 1])) <= 180
    points[:, 1], centroids[..., 1] = (points[:, 1] - west) % 360, (centroids[..., 1] - west) % 360
    assert_grid(kdstore.Grid(counts, centroids), points, [-60, 0], [60, span], (4, 6))
    assert db.grid([60, west], [90, east], (2, 3)).counts.sum() == db.count_box([60, west], [90, east])


def test_a_grid_wraps_in_a_periodic_box(new_store):
    db, points = new_store(3, boxsize=[1, 0, 2.5]), np.random.default_rng(5).integers(0, 16, (900, 3)) / 16
    db.load(points)
    counts, centroids = db.grid([-0.25, 0], [0.5, 1], (3, 2))
    points[points[:, 0] >= 0.75, 0] -= 1
    centroids[0, :, 0] -= 1
    assert_grid(kdstore.Grid(counts, centroids), points, [-0.25, 0], [0.5, 1], (3, 2))


@pytest.mark.parametrize(
    ("lo", "hi", "shape", "message"),
    [
        ([0, 0], [1, 1], (2, 0), "at least 1"),
        ([0, 0], [1, 1], (2, 2.5), "whole number"),
        ([0, 0], [1, 1], (2, 2, 2), "1 to 2 axes"),
        ([0, 0], [1, 1], (10**6, 10**6), "a grid can have"),
        ([0, 0], [1, math.inf], (2, 2), "axis 1 cannot have 2 cells from 0 to inf"),
        ([0, 0], [0, 1], (2, 2), "axis 0 cannot have 2 cells"),
        ([1, 0], [0, 1], (2, 2), "above hi"),
        ([[0, 0]], [[1, 1]], (2, 2), "one box"),
    ],
)
def test_a_bad_grid_is_refused(new_store, lo, hi, shape, message):
    with pytest.raises(InvalidInputError, match=message):
        new_store().grid(lo, hi, shape)


def least_in_each_cube(points, ids, size):
    order = ids.argsort()
    return np.sort(ids[order][np.unique(np.floor(points[order] / size), axis=0, return_index=True)[1]]).tolist()


@pytest.mark.parametrize("settings", [{}, {"dtype": "int32", "scale": 0.1}])
@pytest.mark.parametrize("size", [0.1, 0.3, [1, 0.7, 50], 1e-7, 1e9])
def test_thinning_keeps_the_least_id_of_each_cube(new_store, monkeypatch, settings, size):
    monkeypatch.setattr(thin, "_CUBES_A_TABLE", 64)
    db, random = new_store(3, page_entries=16, **settings), np.random.default_rng(6)
    ids = random.permutation(5000)
    db.insert(np.round(random.normal(size=(5000, 3)) * [1, 1, 0.1], 1), ids, labels=ids % 2)
    points = db.get(ids).points
    assert db.thin(size).tolist() == least_in_each_cube(points, ids, size)
    assert db.thin(size, labels=1).tolist() == least_in_each_cube(points[ids % 2 == 1], ids[ids % 2 == 1], size)


def test_an_empty_store_has_empty_maps(new_store):
    db = new_store()
    counts, centroids = db.grid([0, 0], [1, 1], (2, 1))
    assert (counts.tolist(), np.isnan(centroids).all(), db.thin(1).tolist()) == ([[0], [0]], True, [])
    assert_holds(db, HOLED, [])


@pytest.mark.parametrize(
    ("size", "message"),
    [(0, "above 0"), (math.nan, "finite"), (True, "finite"), ([1, 1, 1], "each of 2 axes"), (1e-30, "too small")],
)
def test_a_bad_size_is_refused(new_store, size, message):
    db = new_store()
    db.insert([1, 1])
    with pytest.raises(InvalidInputError, match=message):
        db.thin(size)
