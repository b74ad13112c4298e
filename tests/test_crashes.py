"""Every step of every write is made to kill the process, and to fail for want of space."""

import itertools
import os
import resource
import shutil
import time

import harness
import numpy as np
import pytest
from harness import SMALL_MEMORY, contents, has_no_debris, in_child, make_store, points, sound_contents
from sabotage import fail_at, kill_at, run_out_of_space
from soaking.children import Child
from soaking.flips import data_file

import kdstore
from kdstore import budget
from kdstore.pages import audit

folder = harness.folder


@pytest.fixture(autouse=True)
def small_commits(monkeypatch):
    """So that a small store is written in many steps, as a large one is."""
    monkeypatch.setattr(budget, "COMMIT", budget.COMMIT._replace(least=4 << 10))


def transact(db, folder):
    with db.transaction() as tx:
        tx.insert(points(20, 5), labels="new", payloads=["large" * 500] * 20)
        tx.delete(range(40))


WRITES = {
    "insert": lambda db, folder: db.insert([0.5, 0.5], labels="new", payloads="large" * 500),
    "transaction": transact,
    "rebuild": lambda db, folder: db.insert(points(100, 5) / 100),
    "staged rebuild": lambda db, folder: db.insert(points(480, 5) / 100),
    "load": lambda db, folder: db.load(kdstore.Batch(points(80, 5), 1000 - np.arange(80))),
    "delete_box": lambda db, folder: db.delete_box([0, 0], [0.7, 1]),
    "compact": lambda db, folder: db.compact(),
    "restore": lambda db, folder: db.restore(folder / "backup"),
}


def prepared(folder, write):
    """A small store to copy for each step, and its contents before and after the write."""
    with make_store(folder / "original", count=60, page_entries=64 if "staged" in write else 16) as db:
        db.backup(folder / "backup")
        db.delete(range(50, 60))
    with fresh_copy(folder, write) as db:
        before = contents(db)
        WRITES[write](db, folder)
        return before, contents(db)


def fresh_copy(folder, write):
    shutil.rmtree(folder / "s", ignore_errors=True)
    shutil.copytree(folder / "original", folder / "s")
    return kdstore.open(
        folder / "s", memory=SMALL_MEMORY if write in ("staged rebuild", "load", "delete_box") else 2**24
    )


@pytest.mark.parametrize("write", WRITES)
def test_a_kill_at_any_step_leaves_the_state_before_or_after(folder, write):
    states, seen = prepared(folder, write), []
    for step in itertools.count():
        with fresh_copy(folder, write) as db:
            was_killed = kill_at(step, lambda: WRITES[write](db, folder))
            assert db.check() == []
            state = contents(db)
            assert state in states
            seen.append(state == states[1])
            db.delete(db.insert([2, 2]))
            assert has_no_debris(db.path)
        assert sound_contents(folder / "s") == state
        if not was_killed:
            break
    assert seen == sorted(seen), "a committed write was undone"
    assert seen[-2:] == [True, True] and (write == "compact" or not seen[0])
    assert len(seen) > {"staged rebuild": 6, "load": 30, "delete_box": 30, "compact": 25, "restore": 25}.get(write, 2)


def test_pages_that_a_killed_rebuild_staged_are_cleared(folder):
    prepared(folder, "staged rebuild")
    with fresh_copy(folder, "staged rebuild") as db:
        db.update(0, labels="label 2")  # a handle's first write has more steps
        stored = len(harness.stored_values(db.path))
        assert kill_at(4, lambda: WRITES["staged rebuild"](db, folder))
        assert len(harness.stored_values(db.path)) > stored
        db.update(0, labels="label 1")
        assert len(harness.stored_values(db.path)) == stored


COPIES = {
    "backup": lambda db, path: db.backup(path),
    "restore": lambda db, path: kdstore.restore(path, db.path),
    "salvage": lambda db, path: kdstore.salvage(db.path, path),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_killed_copy_is_whole_or_absent_and_the_next_clears_up(folder, copy):
    db, target = make_store(folder / "s", count=60), folder / "copy"
    state, absent = contents(db), 0
    for step in itertools.count():
        if not kill_at(step, lambda: COPIES[copy](db, target)):
            break
        if not target.exists():
            absent += 1
            COPIES[copy](db, target)
        assert sound_contents(target) == state
        assert sorted(os.listdir(folder)) == ["copy", "s"]
        shutil.rmtree(target)
    assert step > absent > 10


def test_a_killed_creation_can_be_repeated(folder):
    for step in itertools.count():
        path = folder / str(step)
        if not kill_at(step, lambda path=path: kdstore.open(path, dim=2)):
            break
        with kdstore.open(path, dim=2) as db:
            assert db.insert([0, 0]) == 0
            assert has_no_debris(path)
    assert step > 8


def test_a_commit_shows_once_it_is_on_disk_or_its_writer_is_killed(folder):
    db, (is_written, tell) = make_store(folder / "s"), os.pipe()

    def commit_and_linger():
        audit.make_seal = lambda snapshot: (os.write(tell, b"!"), time.sleep(120))
        db.insert([2, 2])

    with Child(commit_and_linger):
        os.read(is_written, 1)
        assert (len(db), len(in_child(sound_contents, db.path))) == (292, 292)
    assert len(db) == 293
    assert db.insert([3, 3]) == 301
    assert len(sound_contents(db.path)) == 294
    os.close(is_written), os.close(tell)


@pytest.mark.parametrize("write", ["load", "compact", "restore"])
def test_an_error_at_any_step_of_a_rewrite_is_clear_and_leaves_no_debris(folder, write):
    before, after = prepared(folder, write)
    refused = 0
    for step in itertools.count():
        with fresh_copy(folder, write) as db:
            generation = data_file(db.path)
            try:
                if not fail_at(step, run_out_of_space, lambda: WRITES[write](db, folder)):
                    break
            except kdstore.StorageError as error:
                assert "is the disk full?" in str(error)
                refused += 1
            # Past the commit point, only syncing the directory or removing the old generation can fail.
            if data_file(db.path) == generation:
                assert has_no_debris(db.path)
            assert contents(db) == (before if data_file(db.path) == generation else after)
            db.insert([2, 2])
            assert has_no_debris(db.path)
            assert db.check() == []
    assert refused > 10


@pytest.mark.parametrize("write", [*WRITES, "backup"])
def test_a_full_disk_gives_a_clear_error_and_changes_nothing(folder, write):
    before, _ = prepared(folder, "compact" if write == "backup" else write)
    action = WRITES.get(write, lambda db, folder: db.backup(folder / "copy"))

    def with_room_for(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        with pytest.raises(kdstore.StorageError, match="is the disk full"):
            action(db, folder)
        assert has_no_debris(db.path)
        assert sorted(os.listdir(folder)) == ["backup", "original", "s"]
        assert contents(db) == before
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        db.delete(db.insert([2, 2]))

    for size in (0, 10_000):
        with fresh_copy(folder, write) as db:
            in_child(with_room_for, size)
            assert db.check() == []


@pytest.mark.parametrize("megabytes", [0.2, 1, 3])
def test_a_disk_that_fills_far_into_a_large_load(folder, megabytes):
    db = make_store(folder / "s", count=60, page_entries=2**15, memory="1MiB")
    before, ids = contents(db), 100 + np.random.default_rng(0).permutation(80_000)

    def load():
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(megabytes * 1e6), resource.RLIM_INFINITY))
        with pytest.raises(kdstore.StorageError, match="is the disk full"):
            db.load(kdstore.Batch(points(len(ids)), ids))

    in_child(load)
    assert has_no_debris(db.path)
    assert sound_contents(db.path) == before
