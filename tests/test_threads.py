"""One process: threads, many handles on one store, closing, Ctrl-C and timeouts."""

import gc
import os
import resource
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import numpy as np
import pytest
from harness import contents, has_no_debris, in_child, make_store, points, sound_contents, wait_until
from soaking.ledger import LANES, Ledger

import kdstore
from kdstore.pages.reader import Reader
from kdstore.storage.readers import MAX_READERS

folder = harness.folder


def test_threads_share_a_store_or_open_it_over_and_over(folder):
    ledger, path = Ledger(1), folder / "s"
    with kdstore.open(path, dim=2) as db:
        ledger.begin(db)

    def work(lane):
        for turn in range(12):
            with kdstore.open(path) as own:
                ledger.step(own, lane)
                if turn % 4 == lane:
                    own.compact()
                ledger.verify_calls(shared or own, np.random.default_rng(turn))

    for is_shared in (False, True):
        shared = kdstore.open(path) if is_shared else None
        with ThreadPoolExecutor(LANES) as pool:
            list(pool.map(work, range(LANES)))
    assert ledger.verify_state(shared, np.random.default_rng(0)) == [25, 24, 24, 24]
    assert shared.check() == []


def test_closing_one_handle_leaves_the_snapshots_of_others_pinned(folder):
    db = make_store(folder / "s")
    before = contents(db)
    with db.snapshot() as view:
        kdstore.open(db.path).close()
        in_child(lambda: [db.upsert(points(300, turn), range(300)) for turn in range(5)])
        assert contents(view) == before


def test_a_store_reached_by_a_link_keeps_its_generation_when_debris_is_swept(folder):
    db = make_store(folder / "s")
    (folder / "link").symlink_to(folder / "s")
    linked = kdstore.open(folder / "link")
    (folder / "s" / "notes.txt").touch()
    for handle in (linked, db):
        (folder / "s" / f"gen-{0:016}").mkdir()
        handle.insert([0, 0])
    assert len(in_child(sound_contents, db.path)) == len(db) == 294
    assert len(os.listdir(db.path)) == 4


def test_a_write_goes_to_the_store_that_is_at_the_path_now(folder):
    db = make_store(folder / "s")
    shutil.move(folder / "s", folder / "moved")
    in_child(lambda: shutil.copytree(folder / "moved", folder / "s"))
    db.insert([0, 0])
    assert [len(in_child(sound_contents, folder / name)) for name in ("s", "moved")] == [293, 292]


def test_close_during_queries_lets_them_finish(folder):
    db, queries = make_store(folder / "s"), points(20_000)
    right, answers = db.nearest(queries, 5).ids, []

    def ask():
        with pytest.raises(kdstore.InvalidInputError, match="closed"):
            while True:
                answers.append(np.array_equal(db.nearest(queries, 5, workers=2).ids, right))

    view, stream = db.snapshot(), db.iter_nearest([0, 0])
    with ThreadPoolExecutor(2) as pool:
        asking = [pool.submit(ask) for _ in range(2)]
        wait_until(lambda: answers)
        db.close()
        assert [future.result() for future in asking] == [None, None]
    assert all(answers)
    assert len(contents(view)) == len(list(stream)) == 292


def test_closing_lets_go_of_every_file_at_once(folder):
    gc.collect()
    gc.disable()
    try:
        before = len(os.listdir("/dev/fd"))
        with make_store(folder / "s") as db:
            db.nearest([0, 0]), contents(db), db.check(), db.load(points(20_000)), db.backup(folder / "b")
            db.compact(), db.restore(folder / "b"), db.info()
        assert len(os.listdir("/dev/fd")) == before
    finally:
        gc.enable()


LONG_CALLS = {
    "nearest": lambda db: db.nearest(np.zeros((400_000, 2)), 1, labels=["label 0"], exclude=range(0, 300, 5)),
    "count_within": lambda db: db.count_within(points(400_000), 0.4, exclude=[3], workers=2),
    "load": lambda db: db.load(points(1000, turn) for turn in range(10**9)),
}


@pytest.mark.parametrize("call", LONG_CALLS)
def test_ctrl_c_ends_a_long_call_and_leaves_nothing_held(folder, call):
    db = make_store(folder / "s", memory="1MiB", timeout=0)
    before = contents(db)

    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        start = time.process_time()
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            while True:
                LONG_CALLS[call](db)
        timer.join()
        assert time.process_time() - start < 1
        assert (threading.active_count(), db.info()["readers"], has_no_debris(db.path)) == (1, 0, True)
        db.delete(db.insert([0, 0]))

    in_child(interrupted)
    assert sound_contents(db.path) == before


def test_ctrl_c_ends_a_wait_for_the_lock(folder):
    db = make_store(folder / "s")

    def interrupted():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            db.insert([0, 0])

    with db.transaction():
        in_child(interrupted)
    assert len(db) == 292


@pytest.mark.parametrize("rival", ["thread", "process"])
def test_writers_wait_for_their_timeout_and_readers_do_not_wait(folder, rival):
    db = make_store(folder / "s", timeout=0.1)
    db.backup(folder / "b")

    def try_everything():
        for write in (lambda: db.insert([0, 0]), db.compact, lambda: db.restore(folder / "b")):
            start = time.monotonic()
            with pytest.raises(kdstore.BusyError, match=r"more than 0\.1 s"):
                write()
            assert time.monotonic() - start >= 0.1
        db.backup(folder / "c")
        return len(contents(kdstore.open(db.path))), db.info()["count"], db.check()

    with db.transaction() as tx, ThreadPoolExecutor(1) as pool:
        tx.insert([0, 0])
        assert (pool.submit(try_everything).result() if rival == "thread" else in_child(try_everything)) == (
            292,
            292,
            [],
        )


def test_a_write_inside_this_threads_own_transaction_is_refused_at_once(folder):
    db = make_store(folder / "s")
    other = kdstore.open(db.path)
    db.backup(folder / "b")

    def nest():
        writes = [db.compact, lambda: db.insert([0, 0]), lambda: other.delete(0), lambda: db.load(points(3))]
        writes += [lambda: db.restore(folder / "b"), lambda: kdstore.salvage(db.path, folder / "c")]
        with db.transaction() as tx:
            for write in writes:
                with pytest.raises(kdstore.BusyError, match="already writing"):
                    write()
            tx.insert([0, 0])

    in_child(nest)
    assert len(db) == 293


def churn(db, commits):
    for turn in range(commits):
        db.upsert(points(1, turn), [0])
    return db.info()


def test_only_a_held_snapshot_or_iterator_makes_the_file_grow(folder):
    db = make_store(folder / "s")
    idle = kdstore.open(db.path)
    idle.nearest([0, 0])
    closed, dropped, unstarted = idle.iter_nearest([0, 0]), idle.iter_box(), idle.iter_box()
    next(closed), next(dropped), closed.close()
    del dropped, unstarted
    settled = churn(db, 100)["bytes"]
    info = churn(db, 500)
    assert (info["readers"], info["oldest_reader_lag"]) == (0, 0)
    assert info["bytes"] < 1.1 * settled

    before, held = contents(db), idle.iter_nearest([0, 0])
    first = next(held)
    info = churn(db, 100)
    db.delete(range(300))
    assert (info["readers"], info["oldest_reader_lag"]) == (1, 100)
    assert info["bytes"] > 2 * settled
    assert sorted(i for _, i in [first, *held]) == sorted(before)


def test_short_lived_threads_use_up_no_reader_slots(folder):
    db, answers = make_store(folder / "s"), []
    views = [db.snapshot() for _ in range(MAX_READERS - 20)]
    for _ in range(100):
        thread = threading.Thread(target=lambda: answers.append(len(db)))
        thread.start()
        thread.join()
    assert (answers, db.info()["readers"]) == ([292] * 100, len(views))


def test_too_many_snapshots_are_refused_until_one_closes(folder):
    db = make_store(folder / "s")
    views = []
    with pytest.raises(kdstore.BusyError, match="too many readers"):
        for _ in range(MAX_READERS + 10):
            views.append(db.snapshot())
    assert len(views) >= MAX_READERS - 1
    views.clear()
    assert len(db) == 292


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
def test_open_stores_take_few_descriptors_and_little_address_space(folder):
    def address_space():
        return int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")

    def open_all():
        most, before = resource.getrlimit(resource.RLIMIT_NOFILE)[1], address_space()
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1600), most))
        stores = [kdstore.open(folder / str(i), dim=2) for i in range(300)]
        found = [(db.insert([0, 0]), db.nearest([0, 0]).ids.tolist()) for db in stores]
        return found, address_space() - before

    found, taken = in_child(open_all)
    assert found == [(0, [0])] * 300
    assert taken < 300 * 64 << 20


def test_readers_go_with_the_threads_that_needed_them_and_with_close(folder):
    def readers():
        return sum(type(item) is Reader for item in gc.get_objects())

    def hold_a_reader():
        stream = db.iter_nearest([0, 0])
        next(stream), together.wait(), stream.close()

    gc.collect()
    before, together, db = readers(), threading.Barrier(100, timeout=60), make_store(folder / "s")
    threads = [threading.Thread(target=hold_a_reader) for _ in range(100)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert 0 < readers() - before <= os.cpu_count() + 2
    db.close()
    assert readers() == before


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
def test_the_caches_of_readers_that_have_gone_leave_no_memory_behind(folder):
    def anonymous_bytes():
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
        return (resident - shared) * resource.getpagesize()

    def growth():
        db = kdstore.open(folder / "s")
        bytearray(16 << 20)  # having freed such a block, glibc serves smaller ones from its heap
        before = anonymous_bytes()
        with db._read() as reader:
            others = [reader.another() for _ in range(50)]
            for other in others:
                other.pager.cache["key"] = 1
        del others[:-1]  # and a heap cannot shrink past its last block
        return anonymous_bytes() - before

    make_store(folder / "s").close()
    assert in_child(growth) < 30 << 20


def test_the_collector_may_take_a_store_and_its_snapshots_in_one_sweep(folder):
    make_store(folder / "s").close()

    def collect():
        for _ in range(20):
            db = kdstore.open(folder / "s")
            cycle = [db, db.snapshot(), stream := db.iter_nearest([0, 0]), next(stream)]
            cycle.append(cycle)
            del db, stream, cycle
            gc.collect()
        return kdstore.open(folder / "s").info()["readers"]

    assert in_child(collect) == 0
