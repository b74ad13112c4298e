"""Many processes: racing creation, fork, pickling, dead readers, and compaction under all of them."""

import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from operator import methodcaller

import harness
import numpy as np
import pytest
from harness import contents, has_no_debris, in_child, make_store, points, sound_contents
from numba.core.compiler_lock import global_compiler_lock
from soaking import flips, kills, traffic
from soaking.children import Child
from soaking.ledger import Ledger

import kdstore
from kdstore.storage.commit import Commit
from kdstore.storage.descriptor import Descriptor
from kdstore.storage.environment import Environment
from kdstore.storage.readers import MAX_READERS, Slots

folder = harness.folder
fork = multiprocessing.get_context("fork")


def test_short_soak_of_traffic(folder):
    figures = traffic.run(folder, seconds=2, seed=0)
    assert len(figures) == 5
    assert min(figures.values()) > 0


def test_short_soak_of_kills(folder):
    assert kills.run(folder, count=16, seed=0)["kills"] == 16


@pytest.mark.parametrize("has_committed", [False, True])
@pytest.mark.parametrize("write", [lambda db: db.update(0, payloads=1), kdstore.Store.compact])
def test_a_writer_waits_for_the_last_lock_of_one_that_is_dying(new_store, has_committed, write):
    db = new_store()
    db.insert([0, 0])
    write(db)
    assert len(db) == 1
    environment, dying = db._open_directory().environment, Descriptor()
    next_commit = environment.latest().txn_id + 1
    if has_committed:
        with Child(db.insert, [1, 1]) as child:
            child.result()
    assert dying.open(f"{environment.path}/data.mdb", os.O_RDWR).lock_byte(next_commit, fcntl.F_WRLCK)
    (timer := threading.Timer(0.2, dying.close)).start()
    write(db)
    timer.join()
    assert len(db) == 1 + has_committed


def test_short_soak_of_flips(folder):
    assert all("reported" in outcomes for outcomes in flips.run(folder, count=100, seed=0).values())


def test_processes_race_to_create_one_store(folder):
    barrier = fork.Barrier(4)

    def create_all():
        ids = []
        for turn in range(15):
            barrier.wait()
            with kdstore.open(folder / str(turn), dim=2) as db:
                ids.append(db.insert([0, 0]))
        return ids

    with ExitStack() as stack:
        ids = [child.result() for child in [stack.enter_context(Child(create_all)) for _ in range(4)]]
    assert np.sort(ids, axis=0).T.tolist() == [[0, 1, 2, 3]] * 15
    assert all(has_no_debris(folder / str(turn)) for turn in range(15))


def test_a_store_pickles_to_a_spawned_worker(folder, monkeypatch):
    make_store(folder / "s").close()
    monkeypatch.chdir(folder)
    db, reader = kdstore.open("s"), kdstore.open("s", readonly=True)
    monkeypatch.chdir("/")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(methodcaller("info"), db).result() == db.info()
        with pytest.raises(kdstore.ReadOnlyError):
            pool.submit(methodcaller("insert", [0, 0]), reader).result()


def test_a_child_uses_the_handle_but_not_its_snapshots_which_stay_intact(folder):
    db = make_store(folder / "s")
    before, view, stream = contents(db), db.snapshot(), db.iter_nearest([0, 0])
    first = next(stream)

    def child():
        for inherited in (lambda: len(view), lambda: next(stream)):
            with pytest.raises(kdstore.InvalidInputError, match="does not survive fork"):
                inherited()
        view.close()
        for turn in range(5):
            db.upsert(points(300, turn), range(300))
        db.close()

    in_child(child)
    assert (len(db), db.info()["readers"]) == (300, 2)
    assert contents(view) == before
    assert sorted(i for _, i in [first, *stream]) == sorted(before)


def test_a_child_neither_commits_nor_unlocks_its_parents_transaction(folder):
    db = make_store(folder / "s", timeout=0)
    block = db.transaction()
    block.__enter__().insert([0, 0])

    def child():
        with pytest.raises(kdstore.InvalidInputError, match="does not survive fork"):
            block.__exit__(None, None, None)
        with pytest.raises(kdstore.BusyError, match="another writer"):
            db.insert([1, 1])
        return len(db)

    assert in_child(child) == 292
    block.__exit__(None, None, None)
    assert len(sound_contents(db.path)) == 293


@pytest.mark.parametrize("action", ["compact", "backup"])
def test_a_child_that_exits_inside_a_rewrite_leaves_its_parents_work_alone(folder, action):
    db = make_store(folder / "s")
    before, target = contents(db), [folder / "b"] * (action == "backup")

    def fork_and_exit(progress):
        if (pid := os.fork()) == 0:
            sys.exit()
        os.waitpid(pid, 0)

    def rewrite():
        try:
            getattr(db, action)(*target, progress=fork_and_exit)
        except SystemExit:
            os._exit(0)

    in_child(rewrite)
    assert sound_contents(*target or [db.path]) == before


def test_a_lingering_child_does_not_keep_its_dead_parents_lock(folder):
    db, (wait_end, go_end) = make_store(folder / "s", timeout=30), os.pipe()

    def parent():
        with db.transaction():
            if os.fork() == 0:
                os.close(go_end)
                os.read(wait_end, 1)
            os._exit(0)

    if (pid := os.fork()) == 0:
        parent()
    os.waitpid(pid, 0)
    try:
        assert db.insert([0, 0]) == 300
    finally:
        os.close(wait_end)
        os.close(go_end)


def test_fork_while_other_threads_read_write_and_compact(folder):
    ledger, db, stop = Ledger(2), kdstore.open(folder / "s", dim=2), threading.Event()
    ledger.begin(db)
    view = db.snapshot()
    before, random = contents(view), np.random.default_rng(0)

    def repeat(action):
        while not stop.is_set():
            action()

    actions = [
        lambda: ledger.step(db, 0),
        lambda: ledger.verify_state(db, random),
        lambda: [len(kdstore.open(db.path)) for _ in range(20)],
        lambda: stop.wait(0.2) or db.compact(),
    ]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(len(actions)) as pool:
        threads = [pool.submit(repeat, action) for action in actions]
        try:
            for _ in range(25):
                in_child(lambda: (ledger.step(db, 1), ledger.verify_calls(db, np.random.default_rng(0))))
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    assert [thread.result() for thread in threads] == [None] * 4
    assert ledger.verify_state(db, random)[1] == 25
    assert contents(view) == before
    assert db.check() == []


def die_holding(db, count):
    views = [db.snapshot() for _ in range(count)]
    os.kill(os.getpid(), signal.SIGKILL)
    return views


def test_a_killed_reader_pins_nothing(folder):
    db = make_store(folder / "s")
    assert Child(die_holding, db, 1).result(if_killed="killed") == "killed"
    size = flips.data_file(db.path).stat().st_size
    for turn in range(100):
        db.upsert(points(1, turn), [0])
    assert flips.data_file(db.path).stat().st_size < 1.3 * size


def test_the_slots_of_killed_readers_are_used_again(folder):
    db = make_store(folder / "s")
    for _ in range(3):
        assert Child(die_holding, db, MAX_READERS - 10).result(if_killed="killed") == "killed"
    assert db.info()["readers"] == 0


def test_an_open_outlasts_a_reader_table_that_another_opener_left_half_made(folder):
    make_store(folder / "s").close()
    table, is_held = flips.data_file(folder / "s").with_name("lock.mdb"), fork.Event()

    def hold():
        with open(table, "r+b") as file:
            fcntl.lockf(file, fcntl.LOCK_EX, 1)
            file.truncate(100)
            is_held.set()
            time.sleep(0.02)

    with Child(hold) as holder:
        assert is_held.wait(60)
        assert len(sound_contents(folder / "s")) == 292
        holder.result()


def test_readers_go_on_during_a_compaction_and_writers_continue_after_it(folder):
    db, writers = make_store(folder / "s"), []
    before, view = contents(db), db.snapshot()

    def meanwhile(progress):
        writers.append(Child(db.insert, [2, 2]))
        assert in_child(contents, db) == before

    db.compact(progress=meanwhile)
    assert sorted(writer.result() for writer in writers) == list(range(300, 300 + len(writers)))
    assert len(sound_contents(db.path)) == len(before) + len(writers) > len(before)
    assert contents(view) == before


def test_a_handle_may_sleep_through_many_generations(folder):
    db = make_store(folder / "s")
    contents(db)
    in_child(lambda: [(db.compact(), db.insert([2, 2], labels=f"new {turn}")) for turn in range(3)])
    assert db.get([300, 302]).labels == ["new 0", "new 2"]
    assert db.insert([3, 3]) == 303


@pytest.mark.parametrize("after_snapshot", [None, len, kdstore.Store.close])
def test_compaction_gives_space_back_though_idle_processes_have_the_store_open(folder, after_snapshot):
    db, is_idle, is_compacted = make_store(folder / "s"), fork.Event(), fork.Event()
    db.delete(range(30, 300))
    before = contents(db)

    def idle():
        db.nearest([0, 0])
        is_idle.set()
        is_compacted.wait()
        return contents(db)

    with Child(idle) as child, open(flips.data_file(db.path), "rb") as old:
        assert is_idle.wait(60)
        view = db.snapshot() if after_snapshot else None
        in_child(db.compact)
        if after_snapshot:
            assert contents(view) == before
            view.close()
            after_snapshot(db)
        assert os.fstat(old.fileno()).st_blocks * 512 <= 65536
        is_compacted.set()
        assert child.result() == before
    assert has_no_debris(db.path)


def test_compaction_after_deleting_most_gives_the_size_of_a_fresh_load(folder):
    db, fresh, data = kdstore.open(folder / "s", dim=2), kdstore.open(folder / "f", dim=2), points(200_000)
    kept = np.random.default_rng(0).random(len(data)) < 0.1
    db.load(data)
    assert not db.info()["should_compact"]
    db.delete(np.flatnonzero(~kept))
    assert db.info()["should_compact"]
    db.compact()
    fresh.load(kdstore.Batch(data[kept], np.flatnonzero(kept)))
    assert db.info()["bytes"] <= 1.1 * fresh.info()["bytes"]
    assert not db.info()["should_compact"]
    assert db.insert([0, 0]) == len(data)


@pytest.mark.parametrize("function", ["read_header", "search_for", "_find_and_load_unlocked"])
def test_a_child_forked_while_another_thread_is_inside_a_first_call_can_make_that_call(folder, function):
    make_store(folder / "s").close()
    script = f"""if True:
        import os, sys, threading, time, kdstore
        from soaking.children import Child
        is_inside = threading.Event()
        def use():
            db = kdstore.open(sys.argv[1])
            return len(db.nearest([0.0, 0.0], 3).ids)
        def pause(frame, event, argument):
            if event == "call" and frame.f_code.co_name == {function!r} and not is_inside.is_set():
                is_inside.set(), time.sleep(0.2)
        threading.Thread(target=lambda: (sys.setprofile(pause), use())).start()
        assert is_inside.wait(60)
        print(Child(use).result(60))
    """
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script, folder / "s"], capture_output=True, env=environment)
    assert (done.stdout, done.stderr) == (b"3\n", b"")


def test_a_child_does_not_release_what_its_parents_other_threads_keep_in_their_locals(folder):
    db, local, turns = make_store(folder / "s", timeout=0), threading.local(), threading.Barrier(2, timeout=60)

    def hold():
        local.view, local.block = db.snapshot(), db.transaction()
        local.tx = local.block.__enter__()
        with local.tx._calls:
            shared.append(weakref.proxy(local.tx))
            turns.wait(), turns.wait()

    shared, thread = [], threading.Thread(target=hold)
    thread.start(), turns.wait()
    try:
        in_child(len, db)
        assert db.info()["readers"] == 1
        with pytest.raises(kdstore.BusyError):
            db.insert([0, 0])
        inherited = shared[0]._read.__self__
        with pytest.raises(AssertionError, match="does not survive fork"):
            in_child(len, inherited)
    finally:
        turns.wait(), thread.join()


def test_a_fork_does_not_deadlock_with_a_compiling_thread_that_drops_a_written_store(folder):
    def fork_meanwhile():
        stores, is_compiling = [make_store(folder / "s")], threading.Event()
        stores[0].insert([0, 0])

        def compile_and_collect():
            with global_compiler_lock:
                is_compiling.set(), time.sleep(0.1), stores.clear()

        threading.Thread(target=compile_and_collect).start()
        is_compiling.wait()
        return in_child(lambda: kdstore.open(folder / "s").insert([1, 1]))

    assert Child(fork_meanwhile).result(30) == 301


def test_a_reader_that_arrives_as_a_removed_generation_is_cut_touches_none_of_it(folder, monkeypatch):
    def race():
        db, hold = make_store(folder / "s"), Slots.hold
        db.close()
        flips.data_file(db.path).with_name("lock.mdb").unlink()  # which leaves the last commit without a seal

        def hold_late(slots, pin, txn_id):
            monkeypatch.setattr(Slots, "hold", hold)
            in_child(lambda: kdstore.open(db.path).compact())
            hold(slots, pin, txn_id)

        snapshot_of = Environment._snapshot_of
        sizes = [flips.data_file(db.path).stat().st_size]
        monkeypatch.setattr(Slots, "hold", hold_late)
        # As if the size had been read just before the cut.
        monkeypatch.setattr(
            Environment,
            "_snapshot_of",
            lambda self, meta: (
                Commit(self._mapping, sizes[0], meta) if self.handle.is_removed() else snapshot_of(self, meta)
            ),
        )
        return len(kdstore.open(db.path))

    assert in_child(race) == 292
