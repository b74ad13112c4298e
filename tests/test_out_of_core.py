"""Loads, rebuilds, deletions and compactions that are far larger than the memory budget."""

import math
import os
import tempfile
import tracemalloc
from functools import partial

import numpy as np
import pytest
from model import Model, filled

import kdstore
from kdstore import Batch

SHAPES = {
    "uniform": lambda random, count: random.random((count, 2)),
    "sorted": lambda random, count: np.sort(random.random((count, 2)), axis=0),
    "clustered": lambda random, count: random.normal(random.integers(0, 3, (count, 1)) * 1e6, 1e-3, (count, 2)),
    "all equal": lambda random, count: np.ones((count, 2)),
    "one outlier": lambda random, count: np.vstack((np.ones((count - 1, 2)), [[1e9, -1e9]])),
}
ORDERS = {
    "assigned": lambda random, count: None,
    "falling": lambda random, count: np.arange(count, 0, -1),
    "shuffled": lambda random, count: random.permutation(count),
    "63-bit": lambda random, count: random.integers(0, 2**63, count),
    "two runs": lambda random, count: np.concatenate((np.arange(0, count, 2), np.arange(1, count, 2))),
}


def in_batches(step, *columns):
    for start in range(0, len(columns[0]), step):
        yield Batch(*(None if column is None else column[start : start + step] for column in columns))


def columns_for(count):
    payloads = [None if i % 3 else {"row": i} if i % 50 else str(i) * 400 for i in range(count)]
    return {"labels": [f"l{i % 300}" if i % 4 else None for i in range(count)], "payloads": payloads}


def footprint(db):
    """The files of the store, and those in it that this process has open, named or not."""
    named = [os.path.join(folder, name) for folder, _, names in os.walk(db.path) for name in names]
    links = [os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")]
    return sorted(named), [link for link in links if os.path.dirname(link) == db.path and "deleted" in link]


@pytest.mark.parametrize(("shape", "order"), list(zip(SHAPES, ORDERS, strict=True)))
def test_a_load_of_any_shape_with_ids_in_any_order(new_store, shape, order):
    random, db = np.random.default_rng(0), new_store(page_entries=32, memory="64KiB")
    points, ids = SHAPES[shape](random, 12_000), ORDERS[order](random, 12_000)
    assert db.load(in_batches(700, points, ids)) == 12_000
    model = Model.like(db)
    model.insert(points, ids)
    model.assert_matches(db)
    model.assert_answers(db, points[[0, -1]], 20)
    assert db.info()["depth"] <= 4
    assert db.info()["leaf_fill"] > 0.8


@pytest.mark.parametrize(("dim", "dtype", "metric"), [(2, "float32", "geo"), (40, "uint8", "euclidean")])
def test_labels_and_payloads_go_through_every_large_write(new_store, dim, dtype, metric):
    random, db = np.random.default_rng(1), new_store(dim, dtype, metric, page_entries=16, memory="64KiB")
    points, ids = random.uniform(0, 90, (4000, dim)).astype(dtype), random.permutation(4000)
    model = filled(db, points[:2000], ids[:2000])
    model.insert(points[2000:], ids[2000:], **columns_for(2000))
    assert db.load(in_batches(333, points[2000:], ids[2000:], *columns_for(2000).values())) == 2000
    model.assert_matches(db)
    for write in (
        lambda store: store.delete_box(np.zeros(dim), [40, *[90] * (dim - 1)]),
        lambda store: len(store.insert(points // 30, **columns_for(4000))),
        lambda store: store.compact() if store is db else None,
    ):
        assert write(db) == write(model)
        assert db.check() == []
        model.assert_matches(db)
    model.assert_answers(db, points[:2] + 0.25, labels=["l1", "l299"])


@pytest.mark.parametrize("rare", ["labels", "payloads"])
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_rewrite_in_which_only_the_last_record_has_a_column(new_store, rare, is_kept):
    db = new_store(page_entries=64, memory="64KiB")
    model = filled(db, np.arange(3000).reshape(-1, 2), **{rare: [None] * 1499 + ["last"]})
    for store in db, model:
        store.delete([] if is_kept else [1499])
    db.compact()
    model.assert_matches(db)


def test_rebuilds_by_way_of_disk_stay_unseen_until_the_commit(new_store):
    random, db = np.random.default_rng(2), new_store(page_entries=64, memory="64KiB")
    before = filled(db, random.random((1000, 2)))
    after = before.copy()
    with db.transaction() as tx:
        for turn in range(1, 4):
            points = random.random((2500, 2)) + turn
            for store in tx, after:
                store.insert(points)
                store.delete(range(turn, 2000 * turn, 2))
            before.assert_matches(db)
            assert db.check() == []
        after.assert_answers(tx, [[2, 2]])
    after.assert_matches(db)


def test_a_memmap_loads(new_store, tmp_path):
    points = np.random.default_rng(3).random((5000, 2), np.float32)
    np.save(tmp_path / "points.npy", points)
    db = new_store(page_entries=64, memory="64KiB")
    assert db.load(np.load(tmp_path / "points.npy", mmap_mode="r")) == 5000
    assert np.array_equal(db.get(range(5000)).points, points)


@pytest.mark.parametrize("memory", ["64KiB", "64MiB"])
def test_a_source_is_read_once_and_may_reuse_its_buffers(new_store, memory):
    db, points, ids, passes = new_store(page_entries=64, memory=memory), np.zeros((20, 2)), np.zeros(20, np.int64), []

    class Source:
        def __iter__(self):
            passes.append(1)
            for turn in range(150):
                points[:], ids[:] = turn, np.arange(20) + 20 * turn
                yield Batch(points, ids)

    assert (db.load(Source()), passes) == (3000, [1])
    assert np.array_equal(db.get(range(3000)).points[:, 0], np.arange(3000) // 20)


@pytest.mark.parametrize(("memory", "count"), [("64KiB", 5000), ("64MiB", 50)])
def test_progress_is_reported_while_readers_still_see_the_old_state(new_store, memory, count):
    db, reports = new_store(page_entries=64, memory=memory), []
    db.load(np.zeros((count, 2)), progress=lambda report: reports.append((*report, len(db))))
    assert {(total, seen) for _, _, total, seen in reports} == {(count, 0)}
    for stage in {stage for stage, *_ in reports}:
        done = [done for name, done, *_ in reports if name == stage]
        assert (done, done[-1]) == (sorted(done), count)


def test_spill_files_lie_beside_the_store(new_store, monkeypatch):
    db, spills = new_store(page_entries=64, memory="64KiB"), []
    monkeypatch.setattr(tempfile, "tempdir", "/nonexistent")
    batch = Batch(np.zeros((5000, 2)), range(5000, 0, -1))
    db.load(batch, progress=lambda report: spills.append((report.stage, len(footprint(db)[1]))))
    assert {stage for stage, count in spills if count} == {"records", "tree"}
    assert footprint(db)[1] == []


@pytest.mark.parametrize("memory", ["64KiB", "64MiB"])
class TestFailure:
    @pytest.fixture
    def db(self, new_store, memory):
        """A store that must be as before, and free of debris, when the test ends."""
        db = new_store(page_entries=64, memory=memory)
        model = filled(db, [[0, 0], [1, 1]], [10**6, 10**6 + 1], labels=["a", None])
        before = footprint(db)
        yield db
        assert footprint(db) == before
        model.assert_matches(db)
        assert db.insert([0, 0]) == 10**6 + 2

    @pytest.mark.parametrize(("column", "value"), [(0, [0, math.nan]), (1, -1), (2, 1.5), (2, 7), (3, {1})], ids=repr)
    @pytest.mark.parametrize("step", [1, 3000])
    def test_a_bad_row_is_named_by_its_place_in_the_source(self, db, column, value, step):
        columns = [[[0, 0]] * 3000, list(range(3000, 0, -1)), [None] * 3000, [1] * 3000]
        columns[column][1234] = value
        with pytest.raises(kdstore.InvalidInputError, match="row 1234"):
            db.load(in_batches(step, *columns))

    @pytest.mark.parametrize(("row", "record_id"), [(1, 0), (2999, 0), (2999, 2998), (1500, 2000), (2000, 10**6)])
    @pytest.mark.parametrize("shuffled", [False, True])
    def test_a_repeated_id_is_named(self, db, row, record_id, shuffled):
        ids = np.arange(3000)
        ids[row] = record_id
        ids = np.random.default_rng(4).permutation(ids) if shuffled else ids
        with pytest.raises(kdstore.DuplicateIdError, match=f"id {record_id} "):
            db.load(in_batches(500, np.zeros((3000, 2)), ids))

    @pytest.mark.parametrize("error", [FileNotFoundError, KeyboardInterrupt])
    def test_the_callers_own_exception_comes_through(self, db, error):
        def source():
            yield Batch(np.zeros((3000, 2)), range(3000, 0, -1))
            raise error

        def stop(report):
            if report.done >= 3000:
                raise error

        for load in lambda: db.load(source()), lambda: db.load(np.zeros((3000, 2)), progress=stop):
            with pytest.raises(error):
                load()


BUDGET = 2 << 20


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def shares_of_budget(new_store, calls):
    """Each call's peak on large data, less the fixed cost (mostly page caches) that it has on a little."""
    for call in calls(new_store(3, page_entries=None, memory="64KiB"), False).values():
        call()  # loads the kernels
    little, large = (
        {
            name: peak_bytes(call)
            for name, call in calls(new_store(3, page_entries=None, memory=memory), is_large).items()
        }
        for memory, is_large in (("64KiB", False), (BUDGET, True))
    )
    return {name: round((large[name] - little[name]) / BUDGET, 2) for name in large}


@pytest.mark.parametrize("kind", ["random ids and labels", "payloads"])
def test_large_calls_stay_within_the_budget(new_store, kind):
    def source(batches, rows):
        random = np.random.default_rng(5)
        for _ in range(batches):
            points = random.random((rows, 3))
            if kind == "payloads":
                yield Batch(points, payloads=[None, b"x" * 300, b"y" * 500, b"z" * 5000, 1] * (rows // 5))
            else:
                yield Batch(points, random.integers(0, 2**63, rows), np.arange(rows) % 50)

    def calls(db, is_large):
        rows = 200 if kind == "payloads" else 4000
        return {
            "load": lambda: db.load(source(50, rows) if is_large else source(1, 700)),
            "compact": db.compact,
            "check": db.check,
            "delete_box": lambda: db.delete_box([0, 0, 0], [0.9, 1, 1]),
        }

    shares = shares_of_budget(new_store, calls)
    assert max(shares.values()) <= 1, shares


def test_payloads_that_grow_without_warning_stay_within_the_budget(new_store):
    def calls(db, is_large):
        payloads = [None] * 2000 + [bytes(30_000)] * 500 if is_large else [bytes(30_000)]
        return {"load": lambda: db.load(Batch(np.zeros((len(payloads), 3)), payloads=payloads))}

    assert shares_of_budget(new_store, calls)["load"] <= 1


def test_loads_that_are_made_in_place_stay_within_the_budget(new_store):
    """Each new id splits a full record block. The loads grow until one has to rewrite the store."""
    db, payload = new_store(3, page_entries=None, memory=BUDGET), bytes(400)
    db.load(Batch(np.zeros((2500, 3)), range(0, 25_000, 10), payloads=[payload] * 2500))
    db.insert(np.zeros((100, 3)), payloads=[payload] * 100)  # loads the kernels
    peaks = []
    for turn, rows in enumerate([1, 40, 60, 90, 130, 180, 250], 1):
        db.compact()
        files = footprint(db)
        batch = Batch(np.zeros((rows, 3)), np.arange(rows) * 100 + turn, payloads=[payload] * rows)
        peak = peak_bytes(partial(db.load, batch))
        if footprint(db) != files:
            break
        peaks.append(peak)
    assert 2 < len(peaks) < 7
    assert max(peaks[1:]) <= BUDGET


def test_a_rebuild_at_the_root_stays_within_the_budget(new_store):
    """Small commits at one end make the root lopsided, until one of them has to rebuild everything."""
    random, db = np.random.default_rng(8), new_store(3, page_entries=None, memory=BUDGET)
    db.load(random.random((120_000, 3)))
    for turn in range(1, 200):
        far_leaf = db.inspect()[-1]["first_page"]
        peak = peak_bytes(partial(db.insert, random.random((2000, 3)) + turn))
        if db.inspect()[-1]["first_page"] != far_leaf:
            break
    else:
        pytest.fail("the leaf at the far end was never rebuilt")
    assert peak <= BUDGET < len(db) * 32 / 4


def test_compaction_after_deleting_nine_in_ten_matches_a_fresh_load(new_store):
    points = np.random.default_rng(6).random((200_000, 3))
    db, fresh = (new_store(3, page_entries=None, memory=BUDGET) for _ in range(2))
    db.load(points)
    kept = np.arange(0, 200_000, 10)
    db.delete(np.setdiff1d(np.arange(200_000), kept))
    assert db.info()["should_compact"]
    db.compact()
    fresh.load(Batch(points[kept], kept))
    assert db.info()["bytes"] <= 1.1 * fresh.info()["bytes"]
    assert not db.info()["should_compact"]


@pytest.mark.parametrize(("dtype", "limit"), [("float64", 64), ("float32", 40)])
def test_bytes_a_point(new_store, dtype, limit):
    db = new_store(3, dtype, page_entries=None)
    db.load(np.random.default_rng(7).random((300_000, 3)))
    assert db.info()["bytes"] <= limit * 300_000
