"""Minkowski and Euclidean distances are right for every power and at every scale, and all searches agree on them."""

import decimal
import itertools
import math
from decimal import Decimal

import numpy as np
import pytest
from scipy.spatial import KDTree

import kdstore
from kdstore.query import in_region, neighbors
from kdstore.query.nearest import find_nearest
from kdstore.query.traversal import find_in_regions
from kdstore.store import searchable

POWERS = [1.0001, 1.5, 2, 2.7, 3, 5, 20, 100, 256, 257, 1e4, 1e18, 1e300]


def metric_of(p):
    return "euclidean" if p == 2 else p


def true_distance(point, query, p):
    with decimal.localcontext(prec=40, Emin=decimal.MIN_EMIN):
        differences = [abs(Decimal(a) - Decimal(b)) for a, b in zip(point, query, strict=True)]
        if not (largest := max(differences)):
            return 0.0
        return float(largest * sum((each / largest) ** Decimal(p) for each in differences) ** (1 / Decimal(p)))


def assert_searches_agree(db, query):
    """Every search gives a part of the one ranking of all the points, which is returned."""
    distances, ids = db.nearest(query, len(db))
    ranking = list(zip(distances.tolist(), ids.tolist(), strict=True))
    assert sorted(ranking) == ranking == list(db.iter_nearest(query))
    assert len(set(ids)) == len(db)

    def pairs(found):
        return list(zip(found.distances.tolist(), found.ids.tolist(), strict=True))

    for k in 1, 3, 16, 17, 40:
        for options in {}, {"max_checks": len(db) + 1}, {"among": ids}, {"exclude": [2**40]}:
            assert pairs(db.nearest(query, k, **options)) == ranking[:k]
    for edge in distances[[0, 1, 2, 9, len(db) // 3, len(db) // 2, -1]]:
        for radius in edge, math.nextafter(edge, 0):
            inside = [pair for pair in ranking if pair[0] <= radius]
            assert pairs(db.within(query, radius, sort=True)) == inside
            assert db.count_within(query, radius) == len(inside)
            for k in 5, len(db):
                assert pairs(db.nearest(query, k, max_distance=radius)) == inside[:k]
    return ranking


@pytest.mark.parametrize("p", POWERS)
def test_a_point_along_an_axis_is_exactly_as_far_as_its_coordinate(new_store, p):
    lengths = np.sort([0, 5e-324, *range(1, 101), *10 ** np.random.default_rng(0).uniform(-320, 150, 200), 1e150])
    db = new_store(metric=metric_of(p), page_entries=32)
    db.insert(np.column_stack((lengths, 0 * lengths))[::-1])
    assert db.nearest([0, 0], len(db)).distances.tolist() == lengths.tolist()
    assert db.count_within(np.zeros((len(db), 2)), lengths).tolist() == list(range(1, len(db) + 1))


@pytest.mark.parametrize(("p", "step"), [(100, 1e-4), (50, 1e-7), (2, 1e-170), (2, 5e-324), (1e6, 0.1)])
def test_an_exact_match_wins(new_store, p, step):
    db = new_store(1, metric=metric_of(p))
    db.insert([[4 * step], [2 * step], [0]])
    assert db.nearest([0]).ids.tolist() == db.within([0], 0).ids.tolist() == [2]


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize("shape", ["uniform", "lattice", "every scale"])
def test_searches_agree_with_each_other_and_with_exact_arithmetic(new_store, p, shape):
    random = np.random.default_rng(1)
    # Two of these are where sums of powers give way to scaling.
    scales = [1, 1e-321, 1e-200, 1e149, 2 ** (-900 / p) / 2, min(2 ** (900 / p) / 2, 1e140)]
    for scale, page_entries in zip(scales[: 1 if shape == "every scale" else None], itertools.cycle([4, 40])):
        points = random.integers(-3, 4, (120, 3)) * 1.0 if shape == "lattice" else random.uniform(-2, 2, (120, 3))
        points *= 10 ** random.uniform(-323, 149, (120, 1)) if shape == "every scale" else scale
        db = new_store(3, metric=metric_of(p), page_entries=page_entries)
        db.insert(points)
        for query in np.zeros(3), points[7]:
            for distance, record_id in assert_searches_agree(db, query)[::15]:
                assert distance == pytest.approx(true_distance(points[record_id], query, p), rel=1e-13, abs=5e-324)


@pytest.mark.parametrize("p", [1.5, 3, 4, 7.3])
def test_ordinary_data_gives_what_scipy_does(new_store, p):
    random = np.random.default_rng(2)
    points, queries = random.normal(size=(5000, 4)), random.normal(size=(200, 4))
    db, tree = new_store(4, metric=metric_of(p), page_entries=None), KDTree(points)
    db.load(points)
    found, (distances, ids) = db.nearest(queries, 20), tree.query(queries, 20, p=p)
    assert np.array_equal(found.ids, ids)
    np.testing.assert_allclose(found.distances, distances, rtol=1e-14)
    assert np.array_equal(db.count_within(queries, 0.7), tree.query_ball_point(queries, 0.7, p=p, return_length=True))


@pytest.mark.parametrize("p", [3, 4, 5])
def test_whole_numbers_with_equal_sums_of_powers_tie(new_store, p):
    """As do (3, 4, 5) and (6, 0, 0), or (1, 12, 0) and (9, 10, 0), for p = 3."""
    points = np.random.default_rng(3).permutation(list(itertools.product(range(13), repeat=3)))
    db = new_store(3, metric=metric_of(p), page_entries=None)
    db.insert(points)
    found, sums = db.nearest([0, 0, 0], len(db)), (points**p).sum(axis=1)
    assert found.ids.tolist() == np.argsort(sums, kind="stable").tolist()
    assert len(set(found.distances)) == len(set(sums))


@pytest.mark.parametrize(("p", "scale"), [(3, 1), (3, 1e-200), (3, 1e149), (1000, 1), (2, 1e-200)])
@pytest.mark.parametrize("is_heap", [False, True])
def test_searches_compare_few_points_at_any_scale_and_in_heaps(new_store, monkeypatch, p, scale, is_heap):
    points = np.full((30_000, 2), 0.3) if is_heap else np.random.default_rng(4).random((30_000, 2))
    db, compared = new_store(metric=metric_of(p), page_entries=None), []
    db.load(points * scale)

    def counted(kernel):
        def call(gil, space, state, *args):
            before, result = state.checks, kernel(gil, space, state, *args)
            compared.append(state.checks - before)
            return result

        return call

    monkeypatch.setattr(searchable, "small_batch", lambda layout: 0)  # its kernel would call the search unseen
    monkeypatch.setattr(neighbors, "find_nearest", counted(find_nearest))
    monkeypatch.setattr(in_region, "find_in_regions", counted(find_in_regions))
    queries = np.array([[0.3, 0.3], [0.5, 0.7]]) * scale
    found = db.nearest(queries, 5)
    assert db.count_within(queries, found.distances[:, -1]).tolist() == [30_000 if is_heap else 5] * 2
    assert not is_heap or found.ids.tolist() == [[0, 1, 2, 3, 4]] * 2
    assert 0 < sum(compared) < 5000


def test_a_power_below_one_is_refused(tmp_path):
    with pytest.raises(kdstore.InvalidInputError, match="p >= 1"):
        kdstore.open(tmp_path / "low", dim=2, metric=0.99)


@pytest.mark.parametrize(("dtype", "p"), [("float32", 2), ("uint8", 3)])
def test_narrow_coordinates_are_measured_from_a_query_that_is_all_but_zero(new_store, dtype, p):
    db = new_store(3, dtype, metric_of(p))
    db.insert([[0, 0, 0], *np.random.default_rng(5).integers(0, 4, (99, 3))])
    assert assert_searches_agree(db, [0, 1e-200, 0])[0] == (1e-200, 0)
