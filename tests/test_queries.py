"""Searches against a scan, and against SciPy."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from model import assert_neighbors, by_distance, distances, filled, on_globe, unpadded
from scipy.spatial import cKDTree

import kdstore

METRICS = ["euclidean", "manhattan", "chebyshev", 3.0]
SPACES = [(dtype, metric) for dtype in ("float64", "float32", "uint8") for metric in METRICS]
GLOBES = [("float64", "geo"), ("float32", "geo")]


def filters_for(ids):
    return [
        {},
        {"labels": "rare"},
        {"labels": ["a", "rare", "unknown"]},
        {"among": [*ids[::7], -1, 2**62 + 1]},
        {"exclude": ids[::2]},
        {"labels": ["a", "b"], "among": ids[::2], "exclude": ids[::3]},
        {"labels": []},
        {"among": []},
    ]


@pytest.mark.parametrize(("dtype", "metric"), SPACES + GLOBES)
def test_every_search_and_filter_equals_the_scan(new_store, dtype, metric):
    random = np.random.default_rng(1)
    if metric == "geo":
        points, queries = on_globe(random, 200)[random.integers(0, 200, 300)], on_globe(random, 3)
    else:
        # A small lattice is full of ties. Queries lie on it, between its points, and outside what uint8 holds.
        points, queries = random.integers(0, 7, (300, 3)) * 40, [[80, 120, 0], [20.5, 100, 220.25], [-30, 300, 128]]
    ids = random.permutation(3000)[:300].tolist()
    labels = [("a", "b", None, "rare")[i] for i in random.choice(4, 300, p=[0.4, 0.3, 0.27, 0.03])]
    db = new_store(points.shape[1], dtype, metric, page_entries=5)
    model = filled(db, points, ids, labels=labels)
    for filters in filters_for(ids):
        for k in 5, 40:
            model.assert_answers(db, queries, k, **filters)


@pytest.mark.parametrize(("dtype", "metric"), [*SPACES, ("float64", 1.5), ("float32", 2.7)])
def test_full_pages_of_scattered_points_equal_the_scan(new_store, dtype, metric):
    random = np.random.default_rng(2)
    db = new_store(5, dtype, metric, page_entries=None)
    model = filled(db, random.uniform(0, 256, (1500, 5)).astype(dtype))
    model.assert_answers(db, random.uniform(0, 256, (4, 5)), 10)


@pytest.mark.parametrize("dtype", ["float64", "float32", "uint8"])
@pytest.mark.parametrize("dim", [1, 2, 4, 15, 16, 17, 33, 128, 1024])
def test_any_dimension_equals_the_scan(new_store, dim, dtype):
    random = np.random.default_rng(dim)
    points = random.uniform(0, 256, (100 if dim > 100 else 700, dim)).astype(dtype)
    db = new_store(dim, dtype, page_entries=None)
    model = filled(db, points)
    for store in db, model:
        store.delete(range(0, 100, 3))
        store.insert(points[:40][::-1])
    model.assert_answers(db, [points[1], random.uniform(0, 256, dim)], 7)


@pytest.mark.parametrize("metric", METRICS)
def test_the_widest_uint8_distance_does_not_overflow(new_store, metric):
    db = new_store(1024, "uint8", metric)
    model = filled(db, np.repeat([[255], [254], [0]], 1024, axis=1))
    assert_neighbors(db.nearest(np.zeros(1024), 3), model.nearest(np.zeros(1024), 3), metric)


@pytest.mark.parametrize("page_entries", [4, None])
def test_any_k_equals_the_scan(new_store, page_entries):
    random = np.random.default_rng(3)
    db = new_store(page_entries=page_entries)
    model = filled(db, random.integers(0, 25, (1200, 2)))
    queries = random.integers(0, 50, (6, 2)) / 2
    for k in 1, 2, 15, 16, 17, 18, 33, 500, 1199, 1200, 1201, 5000, 3:
        for cap in math.inf, 5:
            batch = db.nearest(queries, k, max_distance=cap)
            for row, x in enumerate(queries):
                for found in unpadded(batch, row), db.nearest(x, k, max_distance=cap):
                    assert_neighbors(found, model.nearest(x, k, max_distance=cap))


def test_the_textbook_example(new_store):
    db = new_store()
    db.load(np.array([(2, 3), (5, 4), (9, 6), (4, 7), (8, 1), (7, 2)]))
    with kdstore.open(db.path) as reopened:
        apart, ids = reopened.nearest([2, 4.5])
        assert (apart.tolist(), reopened.get(ids).points.tolist()) == ([1.5], [[2, 3]])


@pytest.mark.parametrize(("metric", "p"), list(zip(METRICS, [2, 1, math.inf, 3], strict=True)))
def test_large_batches_on_any_number_of_threads_equal_scipy(new_store, metric, p):
    random = np.random.default_rng(4)
    points, queries = random.random((20_000, 3)), random.uniform(-0.1, 1.1, (5000, 3))
    db, peer = new_store(3, metric=metric, page_entries=None), cKDTree(points)
    db.load(points)
    apart, ids = peer.query(queries, 20, p=p)
    balls = peer.query_ball_point(queries, 0.05, p=p, return_sorted=True)
    cubes = peer.query_ball_point(queries, 0.04, p=math.inf, return_sorted=True)
    for workers, k in (1, 20), (3, 10), (-1, 20):
        found = db.nearest(queries, k, workers=workers)
        assert np.array_equal(found.ids, ids[:, :k])
        np.testing.assert_allclose(found.distances, apart[:, :k], rtol=1e-13)
        for groups, counts, expected in (
            (db.within(queries, 0.05, workers=workers), db.count_within(queries, 0.05, workers=workers), balls),
            (db.box(*(box := (queries - 0.04, queries + 0.04)), workers=workers), db.count_box(*box), cubes),
        ):
            assert counts.tolist() == np.diff(groups.offsets).tolist() == list(map(len, expected))
            owners = np.arange(len(queries)).repeat(counts)
            assert np.array_equal(groups.ids[np.lexsort((groups.ids, owners))], np.concatenate(expected))


@pytest.mark.parametrize("page_entries", [4, 16])
def test_dense_batches_with_edges_on_the_splits_equal_the_scan(new_store, page_entries):
    random = np.random.default_rng(6)
    db, points = new_store(page_entries=page_entries), random.integers(0, 30, (1500, 2))
    db.load(points)
    centres, radii = random.integers(-2, 62, (1000, 2)) / 2, random.integers(0, 5, 1000) / 2
    lower, upper = (centres + sign * random.choice([0, 0.5, 1, 2, math.inf], (1000, 2)) for sign in (-1, 1))
    apart = np.array([distances(points, x) for x in centres])
    is_in_box = ((lower[:, None] <= points) & (points <= upper[:, None])).all(axis=2)
    for groups, expected in (db.box(lower, upper), is_in_box), (db.within(centres, radii), apart <= radii[:, None]):
        found = np.zeros(expected.shape, int)
        np.add.at(found, (np.arange(1000).repeat(np.diff(groups.offsets)), groups.ids), 1)
        assert np.array_equal(found, expected)
    assert np.array_equal(db.nearest(centres.repeat(3, axis=0), 4).ids[2::3], apart.argsort(kind="stable")[:, :4])


def test_filters_hold_on_every_thread(new_store):
    random = np.random.default_rng(5)
    db = new_store(page_entries=16)
    model = filled(db, random.random((3000, 2)), labels=random.integers(0, 100, 3000).tolist())
    queries = random.random((4000, 2))
    filters = {"labels": range(0, 100, 2), "among": range(2000), "exclude": range(0, 3000, 5)}
    nearest, balls = db.nearest(queries, 4, workers=4, **filters), db.within(queries, 0.1, workers=4, **filters)
    for row in range(0, 4000, 97):
        assert_neighbors(unpadded(nearest, row), model.nearest(queries[row], 4, **filters))
        assert_neighbors(by_distance(balls[row]), model.within(queries[row], 0.1, **filters))


def test_threads_that_share_a_store_get_their_own_answers(new_store):
    random = np.random.default_rng(6)
    db = new_store()
    model = filled(db, random.integers(0, 30, (500, 2)))
    queries = random.integers(0, 30, (8, 5, 2))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda turn: model.assert_answers(db, queries[turn], 1 + 4 * turn), range(8)))


@pytest.mark.parametrize("workers", [1, 2])
def test_results_far_larger_than_expected_are_complete(new_store, workers):
    random = np.random.default_rng(7)
    db = new_store(page_entries=None)
    model = filled(db, random.random((6000, 2)))
    queries, radii = random.random((2200, 2)), random.choice([0, 0.01, 2], 2200, p=[0.45, 0.45, 0.1])
    balls = db.within(queries, radii, sort=True, workers=workers)
    boxes = db.box(queries - radii[:, None], queries + radii[:, None], workers=workers)
    for row in range(0, 2200, 41):
        assert_neighbors(balls[row], model.within(queries[row], radii[row]))
        assert np.array_equal(np.sort(boxes[row]), model.box(queries[row] - radii[row], queries[row] + radii[row]))


def test_results_have_the_stated_types_and_outlive_the_store(new_store):
    db = new_store(dtype="float32")
    db.insert([[0, 0], [3, 4], [6, 8]])
    one, many, ball = db.nearest([0, 0], 2), db.nearest([[0, 0]], 4), db.within([0, 0], 5, sort=True)
    balls, boxes = db.within([[0, 0], [9, 9], [6, 8]], [5, 1, 0], sort=True), db.box([[0, 0], [1, 1]], [3, 4])
    box, got = db.box([1, 1], [math.inf, 4]), db.get([1])
    counts = db.count_box([0, 0], [3, 4]), db.count_within([0, 0], 10)
    db.upsert(np.full((3, 2), 9), [0, 1, 2])
    db.nearest([1, 1], 2)
    db.compact()
    db.close()
    for neighbors in one, many, ball, balls[0]:
        assert isinstance(neighbors, kdstore.Neighbors)
        assert (neighbors.distances.dtype, neighbors.ids.dtype) == (np.float64, np.int64)
    assert [part.tolist() for part in one] == [part.tolist() for part in ball] == [[0, 5], [0, 1]]
    assert [part.tolist() for part in many] == [[[0, 5, 10, math.inf]], [[0, 1, 2, -1]]]
    assert (balls.ids.tolist(), balls.offsets.tolist()) == ([0, 1, 2], [0, 2, 2, 3])
    assert (balls.distances.tolist(), boxes.distances) == ([0, 5, 0], None)
    assert [group.ids.tolist() for group in balls] == [[0, 1], [], [2]]
    assert (len(boxes), boxes[-1].tolist(), box.tolist(), box.dtype) == (2, [1], [1], np.int64)
    assert [(count, type(count)) for count in counts] == [(2, int), (3, int)]
    assert (got.points.tolist(), got.points.dtype) == ([[3, 4]], np.float32)


def test_only_find_is_rounded_to_float32(new_store):
    db = new_store(1, "float32")
    db.insert([0.1])
    stored = float(np.float32(0.1))
    assert db.get(0).points.tolist() == [[stored]]
    assert db.find([0.1]).tolist() == [0]
    assert db.nearest([0.1]).distances.tolist() == [stored - 0.1]
    assert db.count_box([0.1], [0.1]) == db.count_box([0], [0.1]) == db.count_within([0.1], 0) == 0
    assert list(db.iter_box([0], [0.1])) == []
    assert db.delete_box([0], [0.1]) == 0
    assert db.find([1e100]).tolist() == []


def test_queries_are_not_held_to_uint8(new_store):
    db = new_store(1, "uint8")
    db.insert([[0], [1], [255]])
    assert [len(ids) for ids in db.find([[0.5], [256], [-1], [1]])] == [0, 0, 0, 1]
    assert db.nearest([[-1], [0.75], [1000]]).distances.tolist() == [[1], [0.25], [745]]
    assert db.box([0.5], [256]).size == 2


class TestBestBinFirst:
    @pytest.fixture
    def cloud(self, new_store):
        random = np.random.default_rng(8)
        points = random.integers(0, 256, (4000, 16), np.uint8)
        db = new_store(16, "uint8", page_entries=16)
        db.insert(points, labels=(np.arange(4000) % 200).tolist())
        return db, points, random.integers(0, 256, (40, 16))

    def test_recall_rises_with_the_budget_to_the_exact_answer(self, cloud):
        db, _, queries = cloud
        exact = db.nearest(queries, 10)
        answers = [db.nearest(queries, 10, max_checks=budget) for budget in (1, 100, 600, 4000)]
        recalls = [(found.ids[:, :, None] == exact.ids[:, None]).sum() / 400 for found in answers]
        assert recalls[0] < recalls[1] < recalls[2] < recalls[3] == 1
        assert recalls[2] > 4 * 600 / 4000, "far better than comparing as many points at random"
        assert (np.diff([found.distances for found in answers], axis=0) <= 0).all()
        assert_neighbors(answers[-1], exact)

    @pytest.mark.parametrize("k", [1, 16, 100])
    def test_the_least_budget_gives_k_true_distances_in_order(self, cloud, k):
        db, points, queries = cloud
        batch = db.nearest(queries, k, max_checks=1)
        for x, apart, ids in zip(queries, *batch, strict=True):
            assert len(set(ids.tolist()) - {-1}) == k
            assert_neighbors((apart, ids), by_distance(kdstore.Neighbors(distances(points[ids], x), ids)))
            assert_neighbors(db.nearest(x, k, max_checks=1), (apart, ids))

    def test_neither_a_filter_nor_a_cap_lets_it_shorten_a_result(self, cloud):
        db, _, queries = cloud
        assert (db.nearest(queries, 20, max_checks=1, labels=7).ids % 200 == 7).all()
        for x in queries:
            exact = db.nearest(x, 5)
            assert_neighbors(db.nearest(x, 8, max_checks=1, max_distance=exact.distances[-1]), exact)

    def test_a_search_with_many_thousand_waiting_cells_is_right(self, new_store):
        random = np.random.default_rng(9)
        db = new_store(32, "uint8")
        model = filled(db, random.integers(0, 256, (30_000, 32)))
        queries = random.integers(0, 256, (2, 32))
        found = db.nearest(queries, 3, max_checks=30_000)
        for row, x in enumerate(queries):
            assert_neighbors(unpadded(found, row), model.nearest(x, 3))


class TestStreams:
    @pytest.mark.parametrize("metric", METRICS)
    @pytest.mark.parametrize("values", [1, 3, 40])
    def test_iter_nearest_gives_every_record_once_in_order(self, new_store, metric, values):
        random = np.random.default_rng(10)
        db = new_store(metric=metric)
        model = filled(db, random.integers(0, values, (700, 2)), random.permutation(700))
        for x, filters in ([0, 0], {}), ([1.5, 1], {"exclude": range(0, 700, 3)}):
            stream = list(db.iter_nearest(x, **filters))
            assert {tuple(map(type, pair)) for pair in stream} == {(float, int)}
            assert_neighbors(
                [np.array(part) for part in zip(*stream, strict=True)], model.nearest(x, 700, **filters), metric
            )

    def test_streams_do_not_disturb_each_other_or_follow_their_arguments(self, new_store):
        db = new_store(1)
        db.insert(np.arange(200)[:, None])
        x, corner, excluded = np.zeros(1), np.full(1, 4.0), np.array([0])
        rising, falling, box = db.iter_nearest(x, exclude=excluded), db.iter_nearest([199]), db.iter_box(hi=corner)
        x[0] = corner[0] = excluded[0] = 100
        for step, (up, down) in enumerate(islice(zip(rising, falling, strict=False), 150)):
            assert (up, down) == ((step + 1, step + 1), (step, 199 - step))
            assert db.nearest([50.2]).ids.tolist() == [50]
        assert sorted(i for batch in box for i in batch.ids) == [0, 1, 2, 3, 4]

    def test_iter_box_gives_chunks_of_nearby_records(self, new_store):
        db = new_store(page_entries=None)
        points = np.random.default_rng(11).random((300_000, 2))
        db.load(points)
        chunks = list(db.iter_box())
        assert max(map(len, chunks)) < 150_000
        assert sum(np.ptp(chunk.points, axis=0).prod() for chunk in chunks) < 0.75 * len(chunks)
        assert all(np.array_equal(chunk.points, points[chunk.ids]) for chunk in chunks)
        assert np.array_equal(np.sort(np.concatenate([chunk.ids for chunk in chunks])), np.arange(300_000))

    def test_iter_box_bounds_the_payloads_in_a_chunk(self, new_store):
        db = new_store()
        db.insert(np.zeros((5, 2)), payloads=[bytes(9 << 20)] * 5)
        sizes = [sum(map(len, chunk.payloads)) for chunk in db.iter_box()]
        assert sum(sizes) == 45 << 20
        assert max(sizes) <= 32 << 20


class TestClassify:
    @pytest.mark.parametrize("weights", ["uniform", "distance"])
    @pytest.mark.parametrize("names", [["a", "b", "", None], [-5, 0, 2**63 - 1, None]])
    def test_votes_equal_the_scan(self, new_store, weights, names):
        random = np.random.default_rng(12)
        db = new_store()
        model = filled(db, random.integers(0, 12, (300, 2)), labels=[names[i] for i in random.integers(0, 4, 300)])
        queries = random.integers(0, 24, (30, 2)) / 2
        for k in 1, 4, 20, 1000:
            expected = [model.classify(x, k, weights=weights) for x in queries]
            assert db.classify(queries, k, weights=weights).tolist() == expected
            assert type(db.classify(queries[0], k, weights=weights)) is type(names[0])

    def test_the_stated_rules(self, new_store):
        db = new_store(1)
        db.insert([[0], [1], [5], [6], [7], [8]], labels=[None, "z", "a", "a", "z", "a"])
        assert db.classify([0], 1) == "z", "an unlabelled record has no vote"
        assert db.classify([0], 2) == db.classify([0], 4) == "z", "a tie goes to the nearest"
        assert db.classify([0]) == "a"
        assert db.classify([0], weights="distance") == "z"
        assert db.classify([7], weights="distance") == "z", "a record at the query outweighs the rest"
        assert db.classify([0], among=[0]) is None

    def test_more_labels_than_a_subtree_has_bits_for(self, new_store):
        db = new_store(1)
        db.insert(np.arange(600)[:, None], labels=[f"n{i}" for i in range(600)])
        assert db.classify(np.arange(600)[:, None], 1).tolist() == [f"n{i}" for i in range(600)]
        assert [db.nearest([300], 2, labels=f"n{i}").ids.tolist() for i in range(600)] == [[i] for i in range(600)]


def test_iter_box_gives_no_batch_when_a_filter_leaves_nothing(new_store):
    db = new_store()
    ids = db.insert([[0, 0], [1, 1]], labels="a")
    assert list(db.iter_box(exclude=ids)) == []
    assert list(db.iter_box(labels="b")) == []
