"""Questions about a whole store, against a scan and against SciPy and scikit-learn."""

import math
import os
import signal
import threading
import time
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from model import assert_neighbors, distances, filled, on_globe, unpadded
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree
from sklearn.cluster import DBSCAN

import kdstore
from kdstore import InvalidInputError, machine
from kdstore.pairs import listing, neighbors, sharing


def lattice(dim, values=9):
    return lambda random, count: random.integers(0, values, (count, dim))


# Each has radii that pairs lie exactly at, where the metric's arithmetic is exact.
SPACES = {
    "plane": ({"dim": 2}, lattice(2, 20), [0, 1, 2, 5]),
    "tiny": (
        {"dim": 2},
        lambda random, count: lattice(2, 20)(random, count) * 2.0**-600,
        2.0**-600 * np.array([0, 1, 5]),
    ),
    "bytes": ({"dim": 3, "dtype": "uint8", "metric": "chebyshev"}, lattice(3), [0, 1, 3]),
    "p=3": ({"dim": 3, "metric": 3, "boxsize": [0, 9, 4]}, lattice(3), [0, 1.1, 2.5]),
    "periodic": ({"dim": 3, "boxsize": [4, 0, 9]}, lattice(3), [0, 1, 3, 99]),
    "scaled": (
        {"dim": 3, "dtype": "int32", "scale": 0.1, "offset": -7},
        lambda random, count: lattice(3)(random, count) / 10,
        [0, 0.1, 0.3],
    ),
    "geo": (
        {"metric": "geo"},
        lambda random, count: np.round(on_globe(random, count) / 10) * [10, 9.99],  # no antipodes but the poles
        [1e-3, 1.2e6, 3e6, 3e7],
    ),
    "cosine": (
        {"dim": 8, "metric": "cosine", "dtype": "float32"},
        lambda random, count: random.normal(size=(count // 2 + 1, 8))[random.integers(0, count // 2, count)],
        [1e-12, 0.2, 0.6],
    ),
}


def apart(db, points, others):
    return np.array([distances(others, x, db.metric, db.boxsize) for x in points]).reshape(len(points), len(others))


def expected_clusters(is_near, matrix, min_samples):
    """Rows are in the order of ids, so the first of equally near cores has the least."""
    is_core = is_near.sum(axis=1) >= min_samples
    labels = np.where(is_core, connected_components(is_near & is_core & is_core[:, None])[1], -1)
    for row in np.flatnonzero(~is_core & (is_near & is_core).any(axis=1)):
        labels[row] = labels[np.where(is_core, matrix[row].round(4 if matrix.max() > 1e6 else 300), np.inf).argmin()]
    numbers = {-1: -1}
    return [numbers.setdefault(label, len(numbers) - 1) for label in labels.tolist()]


def assert_pairs(db, found, first_ids, second_ids, matrix, is_pair):
    rows, columns = is_pair.nonzero()
    assert (found.first.tolist(), found.second.tolist()) == (first_ids[rows].tolist(), second_ids[columns].tolist())
    assert_neighbors((found.distances, rows), (matrix[rows, columns], rows), db.metric)


@pytest.mark.parametrize("name", SPACES)
def test_every_question_agrees_with_a_scan(new_store, name):
    (settings, draw, radii), random = SPACES[name], np.random.default_rng(0)
    db, other = (new_store(**settings, page_entries=size, fields={"w": "int16"}, memory="64KiB") for size in (7, None))
    ids, points = np.sort(random.permutation(900)[:400]), draw(random, 400)
    points[::10] = points[5]
    weights, other_weights = random.integers(-9, 9, 400), random.integers(0, 9, 300)
    db.insert(points, ids, labels=ids % 3, fields={"w": weights})
    other.insert(np.vstack((draw(random, 280), points[:20])), fields={"w": other_weights})
    points, others = db.get(ids).points, other.get(range(300)).points
    for filters, kept in [
        ({}, ids >= 0),
        ({"labels": [0, 1], "where": ("w", ">", -5)}, (ids % 3 < 2) & (weights > -5)),
        ({"among": ids[::2], "exclude": ids[:9]}, (np.arange(400) % 2 == 0) & (ids > ids[8])),
    ]:
        own, between, mine = apart(db, points[kept], points[kept]), apart(db, points[kept], others), weights[kept]
        inside, across = [np.triu(own <= r, 1) for r in radii], [(between <= r) & (other_weights > 1) for r in radii]
        theirs = {"other_where": ("w", ">", 1), **filters}
        assert db.count_pairs(radii[::-1], **filters).tolist() == [each.sum() for each in inside][::-1]
        assert db.count_pairs(radii, other, **theirs).tolist() == [each.sum() for each in across]
        assert db.count_pairs(radii, weights="w", **filters).tolist() == [mine @ each @ mine for each in inside]
        sums = db.count_pairs(radii, other, weights="w", **theirs)
        assert sums.tolist() == [mine @ each @ other_weights for each in across]
        for radius, is_inside, is_across in zip(radii, inside, across, strict=True):
            assert_pairs(db, db.pairs(radius, sort=True, **filters), ids[kept], ids[kept], own, is_inside)
            assert_pairs(
                db, db.pairs(radius, other, sort=True, **theirs), ids[kept], np.arange(300), between, is_across
            )
            for min_samples in 1, 2, 6, 45:
                found = db.clusters(radius, min_samples, **filters)
                assert found.ids.tolist() == ids[kept].tolist()
                if name != "geo" or min_samples < 3:  # there, rounding breaks the ties between cores
                    assert found.labels.tolist() == expected_clusters(own <= radius, own, min_samples)


@pytest.mark.parametrize("boxsize", [None, [1, 0, 1]])
def test_full_pages_agree_with_scipy_and_scikit_learn_on_any_threads(new_store, boxsize):
    db, points = new_store(3, page_entries=None, boxsize=boxsize), np.random.default_rng(1).random((30_000, 3)) ** 2
    db.load(points)
    tree, radii = cKDTree(points, boxsize=boxsize), np.geomspace(0.001, 0.06, 9)
    found = db.pairs(0.01, workers=2)
    assert {*zip(found.first.tolist(), found.second.tolist(), strict=True)} == tree.query_pairs(0.01)
    for chunks in [db.pairs(0.01, workers=1)], list(db.iter_pairs(0.01)):
        assert all(map(np.array_equal, found, map(np.concatenate, zip(*chunks, strict=True))))
    sparse = found.to_sparse((30_000, 30_000))
    assert abs(sparse + sparse.T - tree.sparse_distance_matrix(tree, 0.01, output_type="coo_matrix")).max() < 1e-16
    assert (2 * db.count_pairs(radii) + 30_000).tolist() == tree.count_neighbors(tree, radii).tolist()
    assert db.count_pairs(radii, db).tolist() == tree.count_neighbors(tree, radii).tolist()
    sparse.data[:] = 1
    assert db.clusters(0.01).labels.tolist() == connected_components(sparse, directed=False)[1].tolist()
    labels = db.clusters(0.01, 5, workers=2).labels
    assert labels.tolist() == db.clusters(0.01, 5, workers=1).labels.tolist()
    if boxsize is None:
        theirs = DBSCAN(0.01, min_samples=5).fit(points)
        cores = theirs.core_sample_indices_
        assert np.array_equal(labels < 0, theirs.labels_ < 0)
        assert (
            len({*zip(labels[cores], theirs.labels_[cores], strict=True)})
            == labels.max() + 1
            == theirs.labels_.max() + 1
        )


def test_sums_of_weights_are_exact_in_any_tree(new_store):
    random = np.random.default_rng(2)
    points, weights = random.random((300, 2)), random.uniform(1, 2, 300) * random.choice([-4, 1], 300)
    near = np.argwhere(np.triu(np.array([distances(points, x) for x in points]) <= 0.4, 1))
    exact = float(sum(Fraction(weights[i]) * Fraction(weights[j]) for i, j in near))
    for page_entries in 4, 30, None:
        db = new_store(page_entries=page_entries, fields={"w": "float64"})
        db.insert(points, fields={"w": weights})
        assert db.count_pairs(0.4, weights="w") == exact


def test_stores_of_other_dtypes_and_ids_are_paired(new_store):
    floats, scaled = new_store(3, id_type="str"), new_store(3, "int32", scale=0.5, fields={"m": "bool"})
    floats.insert([[0, 0, 0.25], [9, 9, 9], [0, 0, 0.5]], ["b", "far", "a"])
    scaled.insert([[0, 0, 0], [0, 0, 1]], [7, 8], fields={"m": True})
    assert [each.tolist() for each in floats.pairs(0.5, scaled, sort=True)] == [
        ["b", "a", "a"],
        [7, 7, 8],
        [0.25, 0.5, 0.5],
    ]
    assert [each.tolist() for each in floats.pairs(1)] == [["b"], ["a"], [0.25]]
    assert [each.tolist() for each in floats.clusters(1, 2)] == [["b", "far", "a"], [0, -1, 0]]
    with pytest.raises(InvalidInputError, match="string ids cannot number"):
        floats.pairs(1).to_sparse()


@pytest.mark.parametrize("name", ["plane", "p=3", "cosine"])
def test_heaps_of_equal_points_are_taken_whole(new_store, name):
    db, count = new_store(**SPACES[name][0], page_entries=None, fields={"w": "bool"}), 150_000
    places = np.ones((2, db.dim)) + np.eye(2, db.dim)
    small = new_store(**SPACES[name][0], page_entries=None, fields={"w": "bool"})
    small.insert(places, fields={"w": True})
    [gap] = small.pairs(9).distances
    small.count_pairs(gap), small.count_pairs(gap, weights="w"), small.clusters(gap, 2), small.clusters(gap / 2, 2)
    db.load(kdstore.Batch(places.repeat(count, axis=0), fields={"w": True}))
    began, radii, within = time.process_time(), [0, math.nextafter(gap, 0), gap], count * (count - 1)
    for options in {}, {"weights": "w"}, {"where": ("w", "==", True)}:
        assert db.count_pairs(radii, **options).tolist() == [within, within, within + count**2]
    for radius, min_samples, sizes in (0, 1, [count] * 2), (radii[1], 9, [count] * 2), (gap, count + 1, [2 * count]):
        assert np.bincount(db.clusters(radius, min_samples).labels).tolist() == sizes
    with pytest.raises(InvalidInputError, match=r"pairs or more.*iter_pairs"):
        db.pairs(0)
    assert time.process_time() - began < 20  # comparing them pair by pair would take minutes


def test_borders_go_to_the_least_id_of_a_heap_without_meeting_the_rest(new_store):
    db, count = new_store(1, page_entries=None), 100_000
    db.load(np.arange(5.0).repeat([count + 5, count, 1, count, count + 5])[:, None])
    db.clusters(0, 2, among=[0, 1, 2 * count])
    began = time.process_time()
    labels = db.clusters(1, 2 * count + 6).labels
    assert labels.tolist() == [0] * (2 * count + 6) + [1] * (2 * count + 5)
    assert time.process_time() - began < 10  # pair by pair, it would take a minute


def test_duplicates_are_found_between_cosine_stores_of_two_dtypes(new_store):
    points = np.random.default_rng(0).normal(size=(500, 8)).astype(np.float32)
    narrow, wide = new_store(8, "float32", metric="cosine"), new_store(8, metric="cosine")
    narrow.insert(points), wide.insert(points)
    assert narrow.count_pairs(0, wide) == wide.count_pairs(0, narrow) == len(narrow.pairs(0, wide).first) == 500


def test_many_radii(new_store):
    db, points, radii = new_store(page_entries=None), np.random.default_rng(0).random((900, 2)), np.linspace(0, 1, 999)
    db.load(points)
    assert (2 * db.count_pairs(radii) + 900).tolist() == cKDTree(points).count_neighbors(
        cKDTree(points), radii
    ).tolist()


def test_a_result_that_outgrows_its_first_room_is_counted(new_store, monkeypatch):
    db = new_store(page_entries=None, memory="1MiB")
    db.load(np.random.default_rng(3).random((5000, 2)))
    expected = db.pairs(0.1)
    monkeypatch.setattr(listing, "_MOST_UNCOUNTED", 100_000)
    assert len(expected.first) > 300_000 and all(map(np.array_equal, db.pairs(0.1), expected))
    monkeypatch.setattr(machine, "memory_bytes", lambda: 5_000_000)
    with pytest.raises(InvalidInputError, match="has memory for 166,666"):
        db.pairs(0.1)


def test_streams_and_notes_keep_to_the_budget(new_store):
    db = new_store(page_entries=None, memory="2MiB")
    db.load(np.random.default_rng(4).random((400_000, 2)))

    def ask():
        assert sum(len(chunk.first) for chunk in db.iter_pairs(0.003, workers=8)) == db.count_pairs(0.003) > 2e6
        return db.clusters(0.002, 4)

    ask()
    tracemalloc.start()
    try:
        result = sum(column.nbytes for column in ask())
        assert tracemalloc.get_traced_memory()[1] < result + (4 << 20)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("settings", [{"dim": 2}, {"dim": 3, "dtype": "int32", "scale": 0.5}])
def test_each_record_gets_its_nearest_others(new_store, settings):
    db, random = new_store(**settings, page_entries=9, memory="64KiB"), np.random.default_rng(5)
    model = filled(db, random.integers(0, 6, (500, db.dim)), random.permutation(500) * 2, labels=[1, 2] * 250)
    for k, filters in (1, {}), (20, {}), (4, {"labels": 2}), (7, {"among": range(10)}):
        seen = []
        for ids, found, points, centres in db.iter_neighbors(k, points=True, **filters):
            for row, i in enumerate(ids.tolist()):
                expected = model.nearest(model.records[i].point, k, exclude=[i], **filters)
                assert_neighbors(unpadded(found, row), expected)
                assert list(map(tuple, points[row, : len(expected[1])])) == [
                    model.records[j].point for j in expected[1]
                ]
                assert np.isnan(points[row, len(expected[1]) :]).all() and tuple(centres[row]) == model.records[i].point
            seen += ids.tolist()
        assert sorted(seen) == model.box([-9] * db.dim, [9] * db.dim, **filters).tolist()
    assert next(db.iter_neighbors(1)).points is None


@pytest.mark.parametrize("name", SPACES)
def test_the_neighbours_of_all_are_those_of_each(new_store, name):
    """Some points tie, some lie far out, and most do neither."""
    (settings, draw, _), random = SPACES[name], np.random.default_rng(8)
    db, points = new_store(**settings, page_entries=None), draw(random, 6000).astype(float)
    if name != "bytes":
        points[500:] = points[500:] * random.uniform(0.2, 1, points[500:].shape) * (1 + 9 * (name == "scaled"))
    points[-9:] *= 1 + 1e4 * (name in ("plane", "scaled"))
    db.insert(points, random.permutation(6000), labels=np.arange(6000) % 3)
    for k, filters in (1, {}), (9, {}), (40, {"labels": [0, 2]}):
        chunks = list(db.iter_neighbors(k, points=True, **filters))
        assert sum(len(chunk.ids) for chunk in chunks) == db.count(**filters)
        for ids, found, points, centres in chunks:
            assert np.array_equal(centres, db.get(ids).points)
            assert all(map(np.array_equal, found, db.nearest(centres, k, exclude_each=ids, **filters)))
            assert np.array_equal(points.reshape(-1, db.dim), db.get(found.ids.ravel()).points)


def test_packets_answer_nearly_all_scattered_points(new_store, monkeypatch):
    db, points, asked = new_store(3, page_entries=None), np.random.default_rng(9).random((20_000, 3)), []
    usual = neighbors.nearest
    monkeypatch.setattr(
        neighbors, "nearest", lambda scope, x, *more, **named: asked.append(len(x)) or usual(scope, x, *more, **named)
    )
    db.load(points)
    expected = cKDTree(points).query(points, 9)[1][:, 1:]
    assert all(np.array_equal(chunk.neighbors.ids, expected[chunk.ids]) for chunk in db.iter_neighbors(8))
    assert 0 < sum(asked) < 200


def test_neighbours_among_the_few_that_pass_a_where(new_store):
    db, points = (
        new_store(page_entries=None, fields={"n": "int32"}, memory="256KiB"),
        np.random.default_rng(6).random((200_000, 2)),
    )
    db.load(kdstore.Batch(points, fields={"n": np.arange(len(points)) % 100}))
    chunks = list(db.iter_neighbors(2, where=("n", "==", 0)))
    ids, found = np.concatenate([chunk.ids for chunk in chunks]), np.vstack([chunk.neighbors.ids for chunk in chunks])
    assert found[ids.argsort()].tolist() == (100 * cKDTree(points[::100]).query(points[::100], 3)[1][:, 1:]).tolist()


def test_iterators_keep_their_state_and_transactions_see_their_writes(new_store):
    db = new_store()
    assert (db.count_pairs([1, 2]).tolist(), len(db.pairs(1).first), len(db.clusters(1).ids)) == ([0, 0], 0, 0)
    assert list(db.iter_pairs(1)) == list(db.iter_neighbors(1)) == []
    db.insert([[0, 0], [0, 1]])
    pairs, each, unused = db.iter_pairs(1), db.iter_neighbors(1), db.iter_pairs(1)
    with db.transaction() as tx:
        tx.insert([0, 2]), tx.delete(0)
        assert (tx.pairs(1).first.tolist(), tx.count_pairs(1, db), tx.clusters(1).ids.tolist()) == ([1], 3, [1, 2])
    assert ([chunk.first.tolist() for chunk in pairs], sorted(next(each).ids)) == ([[0]], [0, 1])
    del each, unused
    assert db.info()["readers"] == 0


def test_progress_reaches_its_total_and_ctrl_c_ends_the_work(new_store, monkeypatch):
    monkeypatch.setattr(sharing, "_SECONDS_A_ROUND", 0)
    db, steps = new_store(page_entries=None), []
    db.load(np.random.default_rng(7).random((300_000, 2)))
    for ask in db.pairs, db.count_pairs, lambda *given, **options: db.clusters(*given, 3, **options):
        steps.clear()
        ask(0.001, progress=steps.append)
        assert len(steps) > 3 and steps[-1].done == steps[-1].total
    assert [*dict.fromkeys(step.stage for step in steps)] == ["cores", "clusters", "borders"]
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start(), db.count_pairs(np.linspace(0.001, 1, 1000))  # which would take minutes
    finally:
        signal.signal(signal.SIGINT, before)
    assert db.info()["readers"] == 0


def test_bad_questions_are_refused(new_store):
    db = new_store(fields={"w": "float32", "kind": "category"})
    db.insert([[0, 0], [1, 1]], fields={"w": [1, None]})
    for ask, message in [
        (lambda: db.pairs(-1), "radius must be"),
        (lambda: db.iter_pairs(math.inf), "radius must be"),
        (lambda: db.count_pairs([1, math.nan]), "radius in row 1"),
        (lambda: db.count_pairs(range(10**6)), "up to 65,536 radii"),
        (lambda: db.count_pairs([[1, 2]]), "a flat sequence"),
        (lambda: db.count_pairs(1, weights=np.ones((2, 2))), "weights must name a field"),
        (lambda: db.pairs(9).to_sparse((1, 1)), r"at least \(1, 2\)"),
        (lambda: db.clusters(1, 0), "min_samples must be"),
        (lambda: db.iter_neighbors(0), "k must be"),
        (lambda: db.iter_neighbors(2**50), "ask for fewer neighbours"),
        (lambda: db.pairs(1, [[0, 0]]), "other must be a store"),
        (lambda: db.iter_pairs(1, new_store(3)), "this store has dim 2 and other has 3"),
        (lambda: db.iter_pairs(1, db, other_where=("x", "<", 1)), "not a field"),
        (lambda: db.pairs(1, other_where=("w", "<", 1)), "other_where chooses"),
        (lambda: db.count_pairs(1, weights="w"), "the weight 'w' of id 1 is missing"),
        (lambda: db.count_pairs(1, weights="kind"), "a weight must be a number"),
        (lambda: db.count_pairs(1, weights=np.ones(5)), "weights must name a field"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            ask()
    assert (db.count_pairs(9, weights="w", where=("w", "is not", None)), db.info()["readers"]) == (0, 0)
