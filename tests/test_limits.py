"""Stores that this user cannot write, owners and modes, and the address space."""

import gc
import mmap
import multiprocessing
import operator
import os
import resource
import stat
from pathlib import Path

import harness
import pytest
from harness import NOBODY, as_nobody, contents, has_no_debris, in_child, make_store, points, sound_contents
from sabotage import kill_at
from soaking.children import Child
from soaking.flips import data_file

import kdstore
from kdstore.storage import committer, mapping, readers

folder = harness.folder
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can act as two users")


def everything_in(path):
    return [Path(path), *sorted(Path(path).rglob("*"))]


def set_access(path, folder_mode, file_mode, owner=-1):
    for entry in everything_in(path):
        try:
            os.chown(entry, owner, owner)
        except OSError:
            pytest.skip("cannot give files away here")
        entry.chmod(folder_mode if entry.is_dir() else file_mode)


def access_of(path):
    statuses = map(os.stat, everything_in(path))
    return {(s.st_uid, s.st_gid, stat.S_ISDIR(s.st_mode), stat.S_IMODE(s.st_mode)) for s in statuses}


@pytest.mark.parametrize("lacking", [(), ("lock.mdb", "write.lock")])
def test_a_store_on_read_only_media_is_read_and_copied(folder, lacking):
    with make_store(folder / "s") as db:
        state = contents(db)
    for entry in everything_in(folder / "s"):
        if entry.name in lacking:
            entry.unlink()
    set_access(folder / "s", 0o555, 0o444)
    folder.chmod(0o777)

    def use():
        with kdstore.open(folder / "s", readonly=True) as db, db.snapshot() as view:
            assert (contents(view), db.check(), db.info()["count"]) == (state, [], len(state))
            db.backup(folder / "backup")
            with kdstore.open(folder / "s") as hopeful:
                for write in (
                    lambda: hopeful.insert([0, 0]),
                    hopeful.compact,
                    lambda: hopeful.restore(folder / "backup"),
                ):
                    with pytest.raises(kdstore.ReadOnlyError, match="this user cannot write"):
                        write()
        kdstore.salvage(folder / "s", folder / "salvaged")
        return [kdstore.open(folder / name).insert([0, 0]) for name in ("backup", "salvaged")]

    assert as_nobody(use) == [300, 300]


def test_what_this_user_cannot_read_or_create_is_a_storage_error(folder):
    make_store(folder / "s").close()
    data_file(folder / "s").chmod(0)
    folder.chmod(0o555)

    def attempt():
        for name in ("s", "new"):
            with pytest.raises(kdstore.StorageError, match="Permission denied"):
                kdstore.open(folder / name, dim=2)

    as_nobody(attempt)
    assert os.listdir(folder) == ["s"]


@needs_root
def test_a_reader_without_leave_to_write_keeps_its_snapshot_and_holds_no_writer_up(folder):
    db, turns = make_store(folder / "s", timeout=0), multiprocessing.get_context("fork").Barrier(2, timeout=60)
    set_access(db.path, 0o755, 0o644)
    as_nobody(lambda: None)
    before = contents(db)

    def read():
        os.setuid(NOBODY)
        with db.snapshot() as view:
            turns.wait(), turns.wait()
            assert (len(db), db.info()["readers"]) == (300, 2)
            turns.wait(), turns.wait()
            assert contents(view) == before
        return len(contents(db))

    with Child(read) as reader:
        turns.wait()
        for turn in range(5):
            db.upsert(points(300, turn), range(300))
        assert (db.info()["readers"], db.info()["oldest_reader_lag"]) == (1, 5)
        with db.transaction(), db.snapshot():
            turns.wait(), turns.wait()
        db.compact()
        db.insert([0, 0])
        turns.wait()
        assert reader.result() == 301


def test_a_read_only_users_calls_do_not_undo_the_pin_of_its_snapshot(folder, monkeypatch):
    make_store(folder / "s").close()
    set_access(folder / "s", 0o555, 0o444)
    monkeypatch.setattr(readers, "_PIN_BITS", 4)

    def read():
        with kdstore.open(folder / "s") as db, db.snapshot():
            return {(len(db), db.info()["readers"]) for _ in range(20)}

    assert as_nobody(read) == {(292, 1)}


def test_a_user_who_may_write_the_files_but_not_the_folders_can_commit(folder):
    make_store(folder / "s").close()
    set_access(folder / "s", 0o555, 0o666)
    assert as_nobody(lambda: kdstore.open(folder / "s").insert([0, 0])) == 300
    assert len(sound_contents(folder / "s")) == 293


def restore_after_losing(name):
    def restore(db, backup):
        for entry in everything_in(db.path):
            if entry.name == name:
                entry.unlink()
        kdstore.restore(db.path, backup)

    return restore


ADMIN = {
    "compact": lambda db, backup: db.compact(),
    "load": lambda db, backup: db.load(points(20_000)),
    "restore": lambda db, backup: db.restore(backup),
    "restore without the pointer": restore_after_losing("CURRENT"),
    "restore without the data": restore_after_losing("data.mdb"),
}


@pytest.mark.parametrize("action", ADMIN)
def test_an_admin_keeps_the_owner_and_mode(folder, action):
    with make_store(folder / "s", page_entries=64) as db:
        db.backup(folder / "backup")
    set_access(folder / "s", 0o2750, 0o640, NOBODY if os.getuid() == 0 else -1)
    before = access_of(folder / "s")
    in_child(lambda: (os.umask(0o077), ADMIN[action](kdstore.open(folder / "s"), folder / "backup")))
    assert access_of(folder / "s") == before
    assert as_nobody(lambda: kdstore.open(folder / "s").insert([0, 0])) >= 300


@needs_root
def test_the_owner_clears_away_what_a_killed_admin_left(folder):
    db = make_store(folder / "s", count=20)
    set_access(db.path, 0o700, 0o600, NOBODY)
    for step in range(2, 18, 3):
        assert kill_at(step, db.compact)
        as_nobody(lambda: db.insert([0, 0]))
        assert has_no_debris(db.path)


def test_copies_are_as_private_as_their_store(folder):
    db = make_store(folder / "s")
    set_access(db.path, 0o700, 0o600)
    db.backup(folder / "backup")
    kdstore.restore(folder / "restored", folder / "backup")
    kdstore.salvage(db.path, folder / "salvaged")
    assert [access_of(folder / name) for name in ("backup", "restored", "salvaged")] == [access_of(db.path)] * 3


@pytest.mark.parametrize("how", ["insert", "load"])
@pytest.mark.parametrize("memory", ["256KiB", "1GiB"])
@pytest.mark.parametrize("writer", [in_child, operator.call])
def test_maps_grow_in_every_process_while_snapshots_stay_intact(folder, monkeypatch, how, memory, writer):
    for module in (committer, mapping):
        monkeypatch.setattr(module, "_LEAST_ROOM_TO_GROW_BYTES", 1 << 18)
    db = kdstore.open(folder / "s", dim=2, memory=memory)
    db.insert(points(10))
    with db.snapshot() as view:
        before = contents(view)
        writer(lambda: getattr(db, how)(points(60_000)))
        db.insert([0, 0])
        assert db.info()["bytes"] > 8 << 18
        assert (db.count_box([0, 0], [1, 1]), db.check(), contents(view)) == (60_011, [], before)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux")
def test_a_limit_on_address_space(folder):
    def work():
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE + (400 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        db = make_store(folder / "s", page_entries=64, memory="256KiB")
        db.insert(points(5000) / 100)  # a staged rebuild
        db.compact()
        db.backup(folder / "backup")
        gc.collect()  # or garbage readers could give their maps back during the open below
        hoard = []
        with pytest.raises(OSError):
            while True:
                hoard.append(mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE, prot=0))
        del hoard[:3]
        with pytest.raises(kdstore.StorageError):
            kdstore.open(folder / "backup")
        hoard.clear()
        return contents(kdstore.open(folder / "backup"))

    assert in_child(work) == sound_contents(folder / "s")
