"""A single call takes a short path through one kernel. It must answer as a batch does, and keep every guarantee."""

import gc
import math
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import in_child

import kdstore
from kdstore.store import neighbor_reads, reads, region_reads

COUNT = 3000
POINTS = np.random.default_rng(0).integers(0, 60, (COUNT, 2)).astype(float)
LABELS = [[None, "a", "b", "c"][i % 4] for i in range(COUNT)]
PAYLOADS = [None if i % 3 == 0 else {"n": i, 7: "x" * (i % 5 * 150)} for i in range(COUNT)]
HERE = [20, 31]


@pytest.fixture
def db(new_store):
    store = new_store()
    store.insert(POINTS, labels=LABELS, payloads=PAYLOADS)
    store.nearest(HERE, labels="a")  # which loads the labels
    return store


@pytest.fixture
def only_short_path(db, monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError("the call took the general path")

    for module, name in (neighbor_reads, "as_queries"), (region_reads, "as_queries"), (reads, "as_given_ids"):
        monkeypatch.setattr(module, name, refuse)
    monkeypatch.setattr(reads.Reads, "_in_boxes", refuse)


def brute_force(k=COUNT, max_distance=math.inf, labels=None, exclude=(), among=range(COUNT)):
    distances = np.sqrt(((POINTS - HERE) ** 2).sum(axis=1))
    ids = [i for i in set(among) - set(exclude) if distances[i] <= max_distance]
    ids = sorted((i for i in ids if labels is None or LABELS[i] in labels), key=lambda i: (distances[i], i))[:k]
    return distances[ids].tolist(), ids


def as_lists(neighbors):
    assert type(neighbors) is kdstore.Neighbors
    assert (neighbors.distances.dtype, neighbors.ids.dtype) == (np.float64, np.int64)
    return neighbors.distances.tolist(), neighbors.ids.tolist()


@pytest.mark.parametrize("size", [3, 64])
def test_a_small_batch_answers_as_single_calls_do(db, size):
    queries = np.random.default_rng(1).integers(0, 60, (size, 2))
    for options in {}, {"max_distance": 1}, {"labels": "a", "exclude": [1, 5]}:
        each = [as_lists(db.nearest(x, 5, **options)) for x in queries]
        padded = [[(row[side] + 5 * [pad])[:5] for row in each] for side, pad in enumerate((math.inf, -1))]
        for x in queries, np.asfortranarray(queries, np.float32), queries.tolist(), tuple(queries), queries[:1]:
            assert list(as_lists(db.nearest(x, 5, **options))) == [side[: len(x)] for side in padded]


def test_a_quick_batch_takes_the_short_path_and_a_slow_one_leaves_it(db, monkeypatch):
    general, as_queries = [], neighbor_reads.as_queries
    monkeypatch.setattr(neighbor_reads, "as_queries", lambda x, layout: general.append(len(x)) or as_queries(x, layout))
    assert as_lists(db.nearest([HERE], 3)) == tuple([side] for side in brute_force(3))
    # Each of these queries scans all of a thousand leaves, and together they take many milliseconds.
    assert (db.nearest([HERE] * 64, exclude=range(1, COUNT)).ids == 0).all()
    assert general == [64]


@pytest.mark.parametrize("last", [[1, math.nan], [1, 1e200], [1], [1, 2, 3], [1, "2"], [1, None], [1, 10**400], 7])
def test_a_small_batch_with_a_bad_row_is_refused(db, last):
    with pytest.raises(kdstore.InvalidInputError, match="row 2"):
        db.nearest([HERE, HERE, last], 3)
    assert as_lists(db.nearest(HERE, 3)) == brute_force(3)


def test_a_point_may_be_any_plain_numbers(db, only_short_path):
    arrays = [np.array(HERE, dtype) for dtype in ("f8", "f4", "f2", "u1", "i1", "i4", "i8", "u8", ">f8", ">i8", "O")]
    strided = np.array([[20.0, 0], [31, 0]])[:, 0], np.array([31, 20], np.float32)[::-1]
    for x in HERE, (20.0, 31), [np.float32(20), np.uint8(31)], (np.int64(20), np.float64(31)), *arrays, *strided:
        assert as_lists(db.nearest(x, np.int32(7))) == brute_force(7)


def test_options_take_the_short_path_and_leave_nothing_behind(db, only_short_path):
    near = brute_force(40)[1]
    cases = [
        ({"max_distance": 1}, {"max_distance": 1}),
        ({"labels": "b"}, {"labels": ["b"]}),
        ({"labels": {"c", np.str_("a")}, "exclude": near[:3]}, {"labels": ["a", "c"], "exclude": near[:3]}),
        ({"labels": []}, {"labels": []}),
        ({"exclude": near[0]}, {"exclude": near[:1]}),
        ({"exclude": set(near)}, {"exclude": near}),
        ({"exclude": np.array([*near, -1])[::-2]}, {"exclude": near[::2]}),
        ({"exclude": np.array(near[:9], np.uint16)}, {"exclude": near[:9]}),
        ({"exclude": range(2000)}, {"exclude": range(2000)}),
        ({}, {}),
    ]
    for given, meant in cases:
        assert as_lists(db.nearest(HERE, 20, **given)) == brute_force(20, **meant)
        if "max_distance" not in given:
            inside = brute_force(max_distance=4, **meant)
            assert as_lists(db.within(HERE, 4, sort=True, **given)) == inside
            assert db.count_within(HERE, 4, **given) == len(inside[1])
            in_box = {i for i in brute_force(**meant)[1] if abs(POINTS[i] - HERE).max() <= 2}
            assert set(db.box([18, 29], (22, 33), **given).tolist()) == in_box
            assert db.count_box([18, 29], (22, 33), **given) == len(in_box)
            assert sorted(db.find(HERE, **given).tolist()) == brute_force(max_distance=0, **meant)[1]


def test_among_goes_with_other_options(db):
    among = [*range(900, 0, -3), 900]
    for options in {}, {"exclude": brute_force(2, among=among)[1]}, {"labels": ["a"]}, {"max_distance": 5}:
        assert as_lists(db.nearest(HERE, 9, among=among, **options)) == brute_force(9, among=among, **options)


@pytest.mark.parametrize("payloads", [True, False])
def test_get_gives_whole_records(db, payloads):
    rng = np.random.default_rng(1)
    for size in [*range(8), 64, 65] * 10:
        ids = rng.integers(0, COUNT, size)
        batch = db.get(ids, payloads=payloads)
        assert batch.ids is not ids and batch.ids.tolist() == ids.tolist()
        assert np.array_equal(batch.points, POINTS[ids]) and batch.labels == [LABELS[i] for i in ids]
        assert batch.payloads == [PAYLOADS[i] if payloads else None for i in ids]


def test_get_follows_changes(db):
    assert db.get([5, 6], payloads=False).labels == ["a", "b"]
    with db.transaction() as transaction:
        for label in "c", "new":
            transaction.update(5, labels=label)
            assert transaction.get(5).labels == [label]
            assert 5 in transaction.find(POINTS[5], labels=label)
        transaction.delete(6)
    assert db.get([5, 6, -1], missing="skip").labels == ["new"]
    with pytest.raises(kdstore.MissingIdError, match="id 6"):
        db.get([5, 6])


@pytest.mark.parametrize(
    "options",
    [
        *({"x": x} for x in ([1, 10**400], [1, "2"], [1, None], [1, math.nan], [1, 1e200], [1], np.array(1.0))),
        *({"k": k} for k in (0, True, 1.0, -(2**70))),
        *({"max_distance": distance} for distance in (-1, math.nan, True, "1")),
        *({"max_checks": checks} for checks in (0, 1.5, False)),
        *({"workers": workers} for workers in (0, -2, True, None)),
        *({"exclude": ids} for ids in (-2, [True], [2**63], [0.5], "1", np.array([2**63], np.uint64))),
        *({"labels": labels} for labels in (1, [None], ["a", 1.0], b"a")),
    ],
    ids=repr,
)
def test_bad_arguments_are_refused_when_the_kernel_is_ready(db, options):
    db.nearest(HERE)
    with pytest.raises(kdstore.InvalidInputError):
        db.nearest(**{"x": HERE, **options})


def test_calls_leak_nothing(db):
    x, exclude, label = [20.5, 31], [7, 2**40, 3], db.get(1).labels[0]

    def call(times):
        for _ in range(times):
            db.get(db.nearest(x, 5, exclude=exclude, labels=label).ids)
            db.get([1, 2]), db.within(x, 2), db.box(x, x), db.count_box(x, x), db.nearest(x, among=exclude)
            db.nearest(x, exclude=[*exclude, 1.0], labels=[label, "unknown"]), db.get([1, COUNT], missing="skip")
        gc.collect()
        watched = x, x[0], exclude, exclude[1], label, np.dtype(np.int64), kdstore.Neighbors, kdstore.Batch
        return tracemalloc.get_traced_memory()[0], [sys.getrefcount(value) for value in watched]

    call(1)
    tracemalloc.start()
    try:
        (before, counts_before), (after, counts_after) = call(100), call(1000)
    finally:
        tracemalloc.stop()
    assert after - before < 16_000
    assert counts_after == counts_before


def test_each_call_sees_the_commits_of_other_processes_and_holds_no_pin(db):
    def insert(x):
        assert db.nearest(HERE).distances.size == 1
        return db.insert(x)

    for step in range(5):
        x = [100 + step, 100]
        assert db.nearest(x).distances[0] > 0 and db.find(x).size == 0
        added = in_child(lambda x=x: insert(x))
        assert db.nearest(x).ids.tolist() == db.find(x).tolist() == [added]
        assert db.info()["readers"] == 0


def test_an_idle_reader_lets_go_of_an_old_generation(db):
    expected = as_lists(db.nearest(HERE, 3))
    db.get(1)
    old = weakref.ref(db._directory.environment)
    db.compact()
    gc.collect()
    assert old() is None
    assert as_lists(db.nearest(HERE, 3)) == expected
    db.close()
    with pytest.raises(kdstore.InvalidInputError, match="closed"):
        db.nearest(HERE, 3)


def test_threads_get_right_answers_while_the_store_is_rewritten(db):
    expected = brute_force(5, exclude=[1])

    def write():
        for step in range(30):
            db.insert([500, step]) if step % 10 else db.compact()

    def read(_):
        while not writing.done():
            assert as_lists(found := db.nearest(HERE, 5, exclude=1)) == expected
            assert np.array_equal(db.get(found.ids, payloads=False).points, POINTS[expected[1]])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            writing = pool.submit(write)
            list(pool.map(read, range(3)))
            writing.result()
    finally:
        sys.setswitchinterval(interval)
