"""Stores that have no directory."""

import gc
import os
import pickle
import signal
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import in_child, points
from model import filled
from soaking.children import Child

import kdstore
from kdstore import BusyError, InvalidInputError


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with kdstore.open(":memory:", dim=2, memory="256KiB") as db:
        yield db
        assert db.check() == []


def test_it_follows_the_model_with_no_file_and_no_sync(db, tmp_path, monkeypatch):
    monkeypatch.delattr(os, "fsync")
    payloads = [f"large {i} " * 300 if i % 50 == 7 else {"n": i} for i in range(900)]
    model = filled(db, points(900), labels=[i % 5 for i in range(900)], payloads=payloads)
    steps = [
        lambda each: each.upsert(points(300, 1), range(0, 900, 3), payloads=payloads[:300]),
        lambda each: each.delete(range(0, 900, 7)),
        lambda each: each.insert(points(9000, 2) / 100),  # rebuilds past the budget
        lambda each: getattr(each, "load", each.insert)(points(20_000, 3)),
        lambda each: each.delete_box([0, 0], [0.9, 1]),
    ]
    for step in steps:
        before, earlier, commit = model.copy(), db.snapshot(), db.info()["commit"]
        step(db), step(model)
        gc.collect()
        before.assert_matches(earlier), model.assert_matches(db), model.assert_answers(db, points(3, 4))
        assert db.check() == [] and db.info()["commit"] > commit
    db.compact(), db.alter(add={"n": "int32"})
    assert db.count(("n", ">=", 0)) == sum(isinstance(record.payload, dict) for record in model.records.values()) > 0
    assert db.inspect(db.inspect()[0]["first_page"])["count"] == len(model)
    assert (db.path, list(tmp_path.iterdir())) == (":memory:", [])


def test_each_is_private(db):
    db.insert([1, 2])
    with kdstore.open(":memory:", dim=2, memory="256KiB", id_type="str") as other, db.transaction() as tx:
        other.insert([3, 4], "a"), tx.insert([5, 6])
        assert (other.nearest([0, 0], 5).ids.tolist(), len(db)) == (["a"], 1)
    with pytest.raises(InvalidInputError, match="cannot be pickled"):
        pickle.dumps(db)
    with pytest.raises(kdstore.StoreNotFoundError, match="give dim"):
        kdstore.open(":memory:")


def test_a_backup_saves_it_and_a_restore_fills_it(db):
    model = filled(db, points(500), labels=["a"] * 500)
    db.backup("saved.kd"), db.delete(range(400)), db.restore("saved.kd")
    with kdstore.open("saved.kd") as saved:
        model.assert_matches(saved), model.assert_matches(db)
    with pytest.raises(InvalidInputError, match=r"write \./:memory:"):
        db.backup(":memory:")


def test_a_failed_write_changes_nothing(db):
    model = filled(db, points(500))
    with pytest.raises(ZeroDivisionError), db.transaction() as tx:
        tx.delete(range(400)), 1 / 0
    with pytest.raises(InvalidInputError):
        db.load([points(30_000), [[0, np.nan]]])
    model.assert_matches(db)


def test_threads_take_turns(db):
    def work(number):
        for point in points(50, number):
            assert db.find(point).tolist() == [] and db.insert(point) in db.find(point)

    with ThreadPoolExecutor(6) as pool, db.writer() as writer:
        futures = [writer.insert(point) for point in points(100, 9)]
        list(pool.map(work, range(6)))
    assert len(db) == 400 and all(future.result() in db for future in futures)


def test_a_second_writer_waits_or_is_refused():
    with kdstore.open(":memory:", dim=2, timeout=0.05) as db, ThreadPoolExecutor(1) as pool:
        with db.transaction():
            with pytest.raises(BusyError, match="already writing"):
                db.insert([0, 0])
            with pytest.raises(BusyError, match=r"more than 0\.05 s"):
                pool.submit(db.insert, [0, 0]).result()
        assert (pool.submit(db.insert, [0, 0]).result(), db.info()["lock_wait_seconds"] >= 0.05) == (0, True)


def test_a_forked_child_has_a_copy_even_while_another_thread_writes(db):
    model, is_writing, is_done = filled(db, points(300)), threading.Event(), threading.Event()

    def write():
        with db.transaction() as tx:
            tx.delete(range(100)), is_writing.set(), is_done.wait()

    def in_the_child():
        db.insert([5, 5]), model.insert([[5, 5]]), model.assert_matches(db)
        return db.check()

    (thread := threading.Thread(target=write)).start()
    is_writing.wait()
    try:
        assert in_child(in_the_child) == []
    finally:
        is_done.set(), thread.join()
    assert len(db) == 200


def test_a_kill_in_a_load_past_the_budget_leaves_nothing(db, tmp_path):
    def die(progress):
        if progress.stage == "tree" and progress.done:
            os.kill(os.getpid(), signal.SIGKILL)

    child = Child(lambda: db.load(points(50_000), progress=die))
    assert os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1]) == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


def test_replaced_pages_and_closed_stores_give_their_memory_back():
    def use():
        with kdstore.open(":memory:", dim=2) as db:
            db.load(points(50_000))
            for seed in range(30):
                db.upsert(points(2000, seed), range(0, 50_000, 25)), db.nearest([0.5, 0.5])
            return db, tracemalloc.get_traced_memory()[0], db.info()["bytes"]

    use()
    gc.disable(), tracemalloc.start()
    try:
        _closed, held, size = use()
        assert size < held < 2 * size
        assert tracemalloc.get_traced_memory()[0] < size / 4
    finally:
        gc.enable(), tracemalloc.stop()
