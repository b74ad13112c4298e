"""Writes that wait together share a commit, through blocking calls and through `writer()`."""

import asyncio
import concurrent.futures
import errno
import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from harness import in_child, points, wait_until

import kdstore
from kdstore import BusyError, DuplicateIdError, InvalidInputError, MissingIdError, StorageError
from kdstore.storage.committer import Committer
from kdstore.store import changes, commits


@pytest.fixture
def db(new_store):
    db = new_store(fields={"n": "int8", "kind": "category"})
    db.insert([0, 0], 0)
    return db


@contextmanager
def locked(db):
    """Another thread holds the write lock meanwhile."""
    held, done = threading.Event(), threading.Event()

    def hold():
        with db.transaction():
            held.set()
            done.wait()

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def waiting(db):
    return len(db._queue._waiting.writes)


def test_blocking_calls_share_a_commit_and_fail_alone(db):
    before = db.info()["commit"]
    calls = [lambda i=i: db.insert([i, i], i, labels="a") for i in range(1, 9)]
    calls += [lambda: db.insert([1, 1], 0), lambda: db.update(77, labels="b"), lambda: db.delete([55, 56])]
    calls += [lambda: db.insert(points(2), [90, 0]), lambda: db.upsert([1, 1], 91, fields={"n": 300})]
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool, locked(db):
        outcomes = [pool.submit(calls[0])]
        wait_until(lambda: db._queue._lone_writer)
        outcomes += map(pool.submit, calls[1:])
        wait_until(lambda: waiting(db) == len(calls) - 1)
    assert [type(each.exception()) if each.exception() else each.result() for each in outcomes] == [
        *range(1, 9),
        *(DuplicateIdError, MissingIdError, 0, DuplicateIdError, InvalidInputError),
    ]
    assert (sorted(db.box([-9, -9], [9, 9])), db.info()["commit"]) == (list(range(9)), before + 2)


def test_each_call_sees_its_own_write_when_it_returns(db):
    def work(thread):
        with kdstore.open(db.path) as own:
            for step in range(30):
                (own if thread % 2 else db).upsert([step, thread], thread, fields={"n": step})
                assert db.get(thread).fields["n"] == [step]

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(12)))


def test_a_lone_writer_starts_no_thread(db, monkeypatch):
    monkeypatch.setattr(commits._thread, "start_new_thread", lambda *given: pytest.fail("a thread was started"))
    assert [db.insert([1, 1]), db.delete(1)] == [1, 1]


def test_a_writers_calls_apply_in_order(db):
    point, fields = np.array([1.0, 1.0]), {"n": 1}
    with db.writer() as w, locked(db):
        futures = [w.insert(point, 5, fields=fields), w.delete(5), w.update(5, labels="a"), w.insert([2, 2], 5)]
        futures += [w.insert([np.nan, 0]), w.upsert(points(3), [5, 6, 7], fields={"kind": "van"}), w.insert(point)]
        futures += [w.update(8, fields=fields), w.insert(points(2)), w.delete([6, 6, 99])]
        point[:], fields["n"] = 9, 9
        assert [future.done() for future in futures] == [False] * 4 + [True] + [False] * 5
        assert not futures[0].cancel()
        with pytest.raises(TimeoutError):
            futures[0].result(0.01)
        seen = []
        futures[2].add_done_callback(lambda future: seen.append(future.exception()))
        assert isinstance(futures[4].exception(), InvalidInputError)
        waiter = threading.Thread(target=concurrent.futures.wait, args=(futures,))
        waiter.start()
    waiter.join()
    results = [np.array(future.result()).tolist() for future in futures if not future.exception()]
    assert (results, type(seen[0])) == ([5, 1, 5, None, 8, None, [9, 10], 1], MissingIdError)
    batch = db.get([5, 8])
    assert (batch.points[1].tolist(), batch.fields["n"].tolist()) == ([1, 1], [None, 1])
    with pytest.raises(InvalidInputError, match="the writer is closed"):
        w.delete(1)


def test_a_failure_is_raised_once_unless_somebody_has_looked(db):
    with db.writer() as w:
        w.insert([0])
        seen, _ = w.insert([0, 0], 0), w.update(7, labels="a")
        with pytest.raises(DuplicateIdError):
            seen.result()
        with pytest.raises(InvalidInputError, match=r"shape(?s:.*)1 later writes failed too"):
            w.flush()
        w.flush()
    with pytest.raises(DuplicateIdError), db.writer() as w:
        w.insert([0, 0], 0), w.insert([1, 1], 1)
    assert 1 in db


def test_a_failure_that_cannot_be_raised_is_logged(db, caplog):
    with pytest.raises(KeyError), db.writer() as w:
        w.insert([0, 0], 0), w.insert([1, 1], 1)
        raise KeyError
    assert (1 in db, caplog.text.count("DuplicateIdError")) == (True, 1)
    db.writer().update(7, labels="a")
    wait_until(lambda: (gc.collect(), "MissingIdError" in caplog.text)[1])


def test_closing_the_store_waits_for_its_writers(db):
    with kdstore.open(db.path) as other:
        w = other.writer()
        futures = [w.insert([i, i]) for i in range(500)]
    assert (all(future.done() for future in futures), len(db)) == (True, 501)
    with pytest.raises(DuplicateIdError), kdstore.open(db.path) as other:
        (w := other.writer()).insert([0, 0], 0)
    with pytest.raises(InvalidInputError, match="is closed"):
        len(other)
    with pytest.raises(kdstore.ReadOnlyError):
        kdstore.open(db.path, readonly=True).writer()


def test_the_queue_is_bounded(db, monkeypatch):
    monkeypatch.setattr(commits, "MOST_WAITING_BYTES", 5 * changes.SMALL_BYTES)
    with db.writer() as w, concurrent.futures.ThreadPoolExecutor(1) as pool:
        with locked(db):
            work = pool.submit(lambda: [w.insert([i, i]) for i in range(40)])
            wait_until(lambda: waiting(db) == 5)
            time.sleep(0.05)
            assert (waiting(db), work.done()) == (5, False)
        assert [future.result() for future in work.result()] == list(range(1, 41))


def test_timeouts_hold_for_all_who_wait(db):
    with kdstore.open(db.path, timeout=0.1) as hasty, concurrent.futures.ThreadPoolExecutor(4) as pool, locked(db):
        futures = [*(pool.submit(hasty.insert, [i, i]) for i in range(4)), hasty.writer().insert([1, 1])]
        assert [type(future.exception()) for future in futures] == [BusyError] * 5
    assert len(db) == 1
    assert db.info()["lock_wait_seconds"] >= db.info()["longest_lock_wait_seconds"] >= 0.1


def test_a_thread_never_waits_for_itself(db):
    with db.writer() as w:
        with db.transaction():
            future = w.insert([1, 1])
            for call in future.result, w.flush, lambda: db.insert([2, 2]):
                with pytest.raises(BusyError):
                    call()
            results = []
            future.add_done_callback(lambda _: results.extend([w.insert([3, 3]).result(), db.insert([4, 4])]))
        wait_until(lambda: results)
    assert (future.result(), results) == (1, [2, 3])


def test_a_write_that_the_disk_has_no_room_for_fails_alone(db, monkeypatch):
    def commit(self, path, newest, oldest, puts, deletes):
        if any(len(value) > 50_000 for _, value in puts):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(self, path, newest, oldest, puts, deletes)

    real = Committer.commit
    monkeypatch.setattr(Committer, "commit", commit)
    with pytest.raises(StorageError, match=r"space|full"), db.writer() as w, locked(db):
        futures = [w.insert([[i, i]], payloads=[b"x" * 60_000 * (i == 5)], fields={"kind": [str(i)]}) for i in range(9)]
    assert [i for i, future in enumerate(futures) if future.exception()] == [5]
    assert db.get(range(1, 9)).fields["kind"].tolist() == list("01234678")


def test_a_commit_that_may_have_landed_is_not_made_twice(db, monkeypatch):
    def commit(*arguments):
        real(*arguments)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    real = Committer.commit
    monkeypatch.setattr(Committer, "commit", commit)
    with pytest.raises(StorageError), db.writer() as w, locked(db):
        futures = [w.insert([i, i]) for i in range(4)]
    assert (all(future.exception() for future in futures), len(db)) == (True, 5)


def test_asyncio_awaits_writes(db):
    async def main():
        async with db.writer() as w:
            ids = await asyncio.gather(*(w.insert([i, i]) for i in range(20)))
            with pytest.raises(DuplicateIdError):
                await asyncio.wrap_future(w.insert([0, 0], 0))
            w.delete(ids[0])
        return ids

    assert (asyncio.run(main()), len(db)) == (list(range(1, 21)), 20)


def test_a_forked_child_leaves_waiting_writes_to_its_parent(db):
    def child():
        with pytest.raises(InvalidInputError, match="does not survive fork"):
            w.insert([2, 2])
        w.close()
        return str(future.exception()), db.insert([3, 3], 30)

    with db.writer() as w, concurrent.futures.ThreadPoolExecutor(1) as pool:
        with locked(db):
            future = w.insert([1, 1], 10)
            forked = pool.submit(in_child, child)
            time.sleep(0.3)
        assert forked.result() == ("a waiting write does not survive fork: the parent makes it", 30)
    assert (future.result(), len(db)) == (10, 3)


def test_an_exit_commits_what_waits_and_reports_what_failed(db):
    script = f"""
import atexit
atexit.register(lambda: w.insert([8, 8], 8000))
import kdstore
w = kdstore.open({db.path!r}).writer()
atexit.register(w.insert, [9, 9], 9000)
for i in range(2000):
    w.insert([i, i], i)
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (len(db), done.stderr.count("DuplicateIdError")) == (2002, 1)


def test_threads_that_never_stop_writing_hold_up_no_exit(db):
    script = f"""
import kdstore, threading, time
db = kdstore.open({db.path!r})
def write():
    while True:
        db.upsert([1, 1], 1)
for _ in range(8):
    threading.Thread(target=write, daemon=True).start()
while 1 not in db:
    time.sleep(0.05)
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=env, timeout=120).returncode == 0


def test_a_worker_process_commits_what_waits_before_it_ends(db):
    def work():
        w = db.writer()
        for i in range(500):
            w.insert([i, i])

    (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    worker.join()
    assert len(db) == 501


def test_a_signals_handler_may_flush(db):
    flushes, is_flushing = [], []

    def handle(*_):
        if not is_flushing:
            is_flushing.append(True)
            flushes.append(w.flush())
            is_flushing.clear()

    before = signal.signal(signal.SIGALRM, handle)
    try:
        with db.writer() as w:
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.0013)
            futures = []
            while len(flushes) < 150:
                futures.append(w.insert([1, 1]))
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert [future.result() for future in futures] == list(range(1, len(db)))


def test_no_write_of_a_handle_overtakes_its_writers(db):
    with db.writer() as w:
        for remove in lambda: db.delete(range(200_000)), lambda: db.delete_box([0, 0], [2, 2]), lambda: db.delete(1):
            for _ in range(5):
                w.upsert([1, 1], 1)
                remove()
                w.flush()
                assert 1 not in db


def test_each_write_waits_for_its_own_timeout(db):
    with kdstore.open(db.path, timeout=1) as hasty, hasty.writer() as w:
        with locked(db):
            early = w.insert([1, 1])
            time.sleep(0.7)
            late = w.insert([2, 2])
            assert isinstance(early.exception(), BusyError)
        assert late.result() == 1


def test_a_handle_of_a_replaced_store_shares_no_commit_with_the_new_ones(tmp_path):
    stale = kdstore.open(tmp_path / "s", dim=3)
    shutil.rmtree(tmp_path / "s")
    with kdstore.open(tmp_path / "s", dim=2) as db, locked(db):
        futures = [stale.writer().insert([9, 9, 9]), db.writer().insert([3, 4]), stale.writer().insert([9, 9, 9])]
    assert [type(future.exception()) for future in futures] == [StorageError, type(None), StorageError]


def test_a_disk_that_takes_nothing_is_not_tried_for_each_write(db, monkeypatch, caplog):
    def commit(*arguments):
        attempts.append(1)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    attempts = []
    monkeypatch.setattr(Committer, "commit", commit)
    with pytest.raises(StorageError), db.writer() as w, locked(db):
        futures = [w.insert([i, i]) for i in range(2500)]
    assert (all(future.exception() for future in futures), len(attempts) < 40, len(caplog.records)) == (True, True, 2)


def test_a_refused_write_adds_no_category(db):
    db.update(0, labels="text")
    with db.transaction() as tx:
        for point in [1, 1], [[1, 1]]:
            with pytest.raises(InvalidInputError, match="labels are str"):
                tx.insert(point, labels=5, fields={"kind": "secret"})
        tx.insert([2, 2])
    assert db._header().dictionaries == [1, 0, 0]


def test_a_writers_own_commits_use_up_no_timeout(db):
    with kdstore.open(db.path, timeout=0) as hasty, hasty.writer() as w:
        for i in range(5000):
            w.upsert([i, i], i)
    assert len(db) == 5000


def test_the_end_of_a_block_waits_for_callbacks_which_run_in_order(db):
    done = []
    with db.writer() as w:
        for batch in range(5):
            with locked(db):
                for i in range(10 * batch, 10 * batch + 10):
                    w.insert([i, i]).add_done_callback(lambda future: (time.sleep(0.002), done.append(future.result())))
    assert done == list(range(1, 51))


def test_futures_share_no_lock_that_a_wait_beside_other_futures_could_cross(db):
    with db.writer() as w, locked(db):
        first, second = w.insert([1, 1]), w.insert([2, 2])
        assert first._condition is first._condition is not second._condition
    assert set(concurrent.futures.as_completed([first, second])) == {first, second}


def test_drain_keeps_the_loop_from_blocking(db, monkeypatch):
    monkeypatch.setattr(commits, "MOST_WAITING_BYTES", 6 * changes.SMALL_BYTES)

    async def report(w, i):
        await w.drain()
        return await w.insert([i, i])

    async def main():
        async with db.writer() as w:
            with locked(db):
                tasks = [asyncio.create_task(report(w, i)) for i in range(50)]
                await asyncio.sleep(0.05)
                assert (waiting(db), await asyncio.to_thread(int)) == (3, 0)
            return await asyncio.gather(*tasks)

    assert sorted(asyncio.run(main())) == list(range(1, 51))


def test_the_commit_number_rises_through_compaction_and_restore(db, tmp_path):
    db.backup(tmp_path / "backup")
    steps = [lambda: db.insert([1, 1]), db.compact, lambda: db.load(points(20_000)), lambda: db.alter(drop="n")]
    for step in [*steps, lambda: db.restore(tmp_path / "backup")]:
        before, began = db.info()["commit"], time.time()
        step()
        assert (db.info()["commit"], began <= db.info()["committed_at"] <= time.time()) == (before + 1, True)
    db.delete(99)
    assert db.info()["commit"] == before + 1


@pytest.mark.parametrize(("dtype", "metric", "id_type"), [("float32", "geo", "str"), ("uint8", "euclidean", "int")])
def test_single_writes_that_are_held_end_as_batches_of_one_do(new_store, dtype, metric, id_type):
    random, fields = np.random.default_rng(0), {"n": "int8", "kind": "category", "x": "float32"}
    held, direct = (new_store(2, dtype, metric, fields=fields, id_type=id_type) for _ in range(2))
    choices = {"n": [None, -3, 5, 300], "kind": [None, "a", "b", 7], "x": [-0.0, 0.1, np.nan]}

    def pick(options):
        return options[random.integers(len(options))]

    def outcome(call, *arguments, **options):
        try:
            return np.ravel(call(*arguments, **options)).tolist()
        except kdstore.Error as error:
            return repr(error)

    for _ in range(12):
        with held.transaction() as one, direct.transaction() as many:
            for _ in range(60):
                name, record_id = (
                    pick(["insert", "upsert", "update", "delete"]),
                    {"int": int, "str": str}[id_type](pick(range(14))),
                )
                given = [[pick([0, 1, 90, 91]), pick([0, 0.5, 200, 255])], record_id][name in ("update", "delete") :]
                options = {"labels": pick([None, "p", "q"]), "payloads": pick([None, None, 0, b"x" * 700])}
                options = (
                    {} if name == "delete" else {key: value for key, value in options.items() if value is not None}
                )
                values = {} if name == "delete" else {key: pick(each) for key, each in choices.items() if pick([0, 1])}
                single = options | ({"fields": values} if values else {})
                columns = {key: [value] for key, value in options.items()}
                columns |= {"fields": {key: [value] for key, value in values.items()}} if values else {}
                expected = outcome(getattr(many, name), *([each] for each in given), **columns)
                assert outcome(getattr(one, name), *given, **single) == expected
                len(many)
        ids = [store.nearest([0, 0], 99).ids.tolist() for store in (held, direct)]
        assert ids[0] == ids[1]
        assert repr(held.get(ids[0])) == repr(direct.get(ids[0]))
