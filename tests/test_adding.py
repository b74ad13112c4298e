"""A new metric and a new region take only what "Adding to it" in docs/design.md says."""

import numpy as np
import pytest
from model import by_distance

from kdstore import Batch
from kdstore.jit import simd
from kdstore.jit.compiling import kernel
from kdstore.jit.compress import append_places
from kdstore.jit.structs import Float64s
from kdstore.pages.page import head_of
from kdstore.query import in_region
from kdstore.query.regions import Region
from kdstore.query.search import box_of, points_of
from kdstore.space import NAMED, Space

IDS = np.arange(600)
LABELS = IDS % 3
# Each filter, with the records that pass it.
FILTERS = [
    ({}, IDS >= 0),
    ({"labels": 1}, LABELS == 1),
    ({"exclude": IDS[::2]}, IDS % 2 == 1),
    ({"among": IDS[::5], "labels": [0, 2]}, (IDS % 5 == 0) & (LABELS != 1)),
]
TOLL = 4.0


class Tolled(Space):
    """A step along an axis costs its length and as much again, up to a toll. That is no norm, but it is a metric."""

    def accumulate(self, total, difference):
        length = simd.absolute(difference)
        return total + length + simd.minimum(length, TOLL)

    def to_distance(self, reduced):
        return reduced * 2

    def to_reduced(self, distance):
        return distance / 2


def tolled(points, x):
    lengths = np.abs(points - x)
    return (lengths + np.minimum(lengths, TOLL)).sum(axis=1) * 2


class HalfPlanes(Region):
    """For each row (a, b, c) of `planes`, the points with a x + b y <= c."""

    planes: Float64s
    plane: Float64s

    def choose(self, space, search, query, upcoming):
        self.plane = self.planes + 3 * query

    def reaches(self, boxes, at):
        """Return a mask of those of 16 boxes whose lowest corner is inside."""
        (lows, highs, stride), total = boxes, simd.splat(0, self.plane)
        for axis in range(2):
            corner = lows if self.plane[axis] > 0 else highs
            total = total + simd.convert(simd.load(corner + at + axis * stride), self.plane) * self.plane[axis]
        return total <= self.plane[2]

    def meets(self, space, search, branch):
        boxes, size, found = box_of(space, search, branch, 0), head_of(branch).size, 0
        for at in range(0, size, simd.LANES):
            found |= simd.bits(self.reaches(boxes, at) & simd.first_lanes(size - at)) << at
        return found

    def select(self, space, search, leaf, first, axes):
        points, count, found = points_of(space, leaf), head_of(leaf).count, 0
        for at in range(0, count, simd.LANES):
            inside = simd.bits(self.reaches(points, at) & simd.first_lanes(count - at))
            found += append_places(search.rows + found, at, inside)
        return found


def lattice_store(new_store, **settings):
    """Return a store and its points, which are whole numbers so that sums are exact and ties are many."""
    points = np.random.default_rng(0).integers(0, 40, (len(IDS), 2)).astype(float)
    db = new_store(**settings)
    db.load(Batch(points[:500], labels=LABELS[:500]))
    db.insert(points[500:], labels=LABELS[500:])
    return db, points


@pytest.fixture(autouse=True)
def fresh_kernels(monkeypatch):
    """Keep this file's kernels off the disk, where they would outlast an edit to it."""
    cache_file = kernel._cache_file
    monkeypatch.setattr(
        kernel, "_cache_file", lambda self, *given: None if __name__ in str(given) else cache_file(self, *given)
    )


@pytest.fixture
def tolled_metric(monkeypatch):
    monkeypatch.setitem(NAMED, "tolled", Tolled)


@pytest.mark.parametrize("page_entries", [4, None])
def test_a_new_metric_serves_every_search(tolled_metric, new_store, page_entries):
    db, points = lattice_store(new_store, metric="tolled", page_entries=page_entries)
    queries, radius = np.random.default_rng(1).integers(-20, 100, (40, 2)) / 2, 30.0
    for options, passes in FILTERS:
        nearest = {k: db.nearest(queries, k, **options) for k in (1, 7, 50)}
        within, counts = db.within(queries, radius, **options), db.count_within(queries, radius, **options)
        assert counts.sum() > 0
        for row, x in enumerate(queries):
            distances = tolled(points, x)
            order = IDS[passes][np.argsort(distances[passes], kind="stable")]
            for k, found in nearest.items():
                assert found.ids[row].tolist() == db.nearest(x, k, **options).ids.tolist() == order[:k].tolist()
                assert found.distances[row].tolist() == distances[order[:k]].tolist()
            inside = order[distances[order] <= radius]
            assert np.array_equal(by_distance(within[row]), (distances[inside], inside))
            assert counts[row] == len(inside)


@pytest.mark.parametrize("page_entries", [4, None])
def test_a_new_region_is_counted_listed_and_streamed_with_any_filter(new_store, page_entries):
    db, points = lattice_store(new_store, page_entries=page_entries)
    planes = np.array([[1.0, 1, 30], [-2, 1, -10], [3, -5, 0], [-1, -1, -70], [0, 1, 100], [1, 0, -1]])
    regions = in_region.Regions(lambda: HalfPlanes(planes=planes), np.zeros((len(planes), 2)))
    for options, passes in FILTERS:
        expected = [IDS[passes & (points @ plane[:2] <= plane[2])].tolist() for plane in planes]
        # These lines are all that its public calls would hold.
        with db._scope(db._read(), tuple(map(options.get, ["labels", "among", "exclude", "where"]))) as scope:
            assert in_region.count_in(scope, regions).tolist() == list(map(len, expected))
            assert [sorted(ids) for ids in in_region.list_in(scope, regions)] == expected
            assert sorted(i for rows in in_region.stream_in(scope, regions.new()) for i in rows.ids) == expected[0]
