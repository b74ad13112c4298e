"""A store's files are copied, moved, replaced or removed while it is open."""

import os
import shutil
import subprocess
import sys
import threading
import time

import harness
import lmdb
import pytest
from harness import contents, has_no_debris, in_child, make_store, points, sound_contents, wait_until
from soaking.children import Child
from soaking.flips import data_file

import kdstore
from kdstore.cli.creating import new_store
from kdstore.storage.committer import Committer
from kdstore.storage.directory import Directory

folder = harness.folder


def tagged(path, tag):
    with kdstore.open(path, dim=2) as db:
        db.insert([0, 0], payloads=tag)
    return path


def tags(db):
    time.sleep(0.001)  # as long as a reader may take to notice
    return [record.payload for record in contents(db).values()]


def by_rename(live, new):
    live.rename(live.with_name("gone"))
    new.rename(live)


def by_removal(live, new):
    shutil.rmtree(live.resolve())
    new.rename(live.resolve())


def by_link(live, new):
    (link := live.with_name("link")).symlink_to(new)
    link.replace(live)


def by_copying_over(live, new):
    shutil.copytree(new, live, dirs_exist_ok=True, ignore=shutil.ignore_patterns("write.lock"))


SWAPS = [by_rename, by_removal, by_link, by_copying_over]


@pytest.fixture
def live(folder):
    (folder / "live").symlink_to(tagged(folder / "old", "old"))
    return folder / "live"


@pytest.mark.parametrize("swap", SWAPS)
def test_handles_follow_a_store_that_is_swapped_in_and_snapshots_stay(live, swap):
    reader, writer = kdstore.open(live, readonly=True), kdstore.open(live)
    view = reader.snapshot()
    assert tags(reader) == tags(writer) == ["old"]
    swap(live, tagged(live.with_name("new"), "new"))
    assert (tags(reader), tags(view)) == (["new"], ["old"])
    writer.insert([1, 1], payloads="more")
    assert sorted(in_child(lambda: tags(kdstore.open(live)))) == ["more", "new"]


def test_a_reader_follows_a_changed_copy_of_its_own_store(live):
    db, copy = kdstore.open(live), shutil.copytree(live, live.with_name("copy"))
    with kdstore.open(copy) as other:
        other.update(0, payloads="new")
    by_rename(live, copy)
    assert tags(db) == ["new"]


def test_a_data_file_that_is_overwritten_in_place_is_read_afresh(live):
    db, earlier = kdstore.open(live), data_file(live).read_bytes()
    db.insert(points(500), labels="a")
    assert db.get([1]).labels == ["a"]
    data_file(live).write_bytes(earlier)
    assert tags(db) == ["old"]
    db.insert([1, 1], labels="b")
    assert (db.get([1]).labels, db.check()) == (["b"], [])


def test_every_call_on_a_removed_store_fails(live):
    db = kdstore.open(live)
    tags(db)
    shutil.rmtree(live.resolve())
    for call in (tags, len, kdstore.Store.info, kdstore.Store.compact, lambda db: db.insert([1, 1])):
        with pytest.raises(kdstore.StoreNotFoundError):
            call(db)
    assert os.listdir(live.parent) == ["live"]


def test_calls_and_snapshots_on_a_store_that_is_cut_short_fail_and_do_not_crash(folder):
    def cut(size):
        db = make_store(folder / str(size))
        view, stream = db.snapshot(), db.iter_box()
        contents(view), contents(db)
        os.truncate(data_file(db.path), size)
        for call in (
            lambda: tags(db),
            lambda: db.insert([0, 0]),
            lambda: contents(view),
            lambda: len(view),
            lambda: next(stream),
        ):
            with pytest.raises(kdstore.CorruptStoreError, match="truncated"):
                call()

    def cut_in_a_transaction():
        db = make_store(folder / "s")
        with pytest.raises(kdstore.CorruptStoreError, match="truncated"), db.transaction() as tx:
            tx.insert([0, 0])
            os.truncate(data_file(db.path), 0)
            with pytest.raises(kdstore.CorruptStoreError, match="truncated"):
                tx.get([0])

    for size in (0, 3 * 4096):
        in_child(cut, size)
    in_child(cut_in_a_transaction)


def test_changing_a_link_to_a_store_leaves_handles_on_its_own_path_alone(live):
    live.resolve().chmod(0o700)
    db, linked = kdstore.open(live.resolve()), kdstore.open(live)
    by_link(live, tagged(live.with_name("new"), "new"))
    db.insert([1, 1], payloads="more")
    db.backup(live.with_name("backup"))
    assert (sorted(tags(db)), tags(linked)) == (["more", "old"], ["new"])
    assert live.with_name("backup").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(("owner", "step"), [(Directory, "environment_for_writer"), (lmdb, "open")])
def test_a_swap_between_the_steps_of_a_write_leaves_the_new_store_alone(live, monkeypatch, owner, step):
    copy, real = shutil.copytree(live, live.with_name("copy")), getattr(owner, step)
    with kdstore.open(copy) as other:
        other.update(0, payloads="new")
    db = kdstore.open(live)
    monkeypatch.setattr(owner, step, lambda *args, **options: (by_link(live, copy), real(*args, **options))[1])
    with pytest.raises(kdstore.StorageError, match="moved, removed or replaced"):
        db.insert([1, 1])
    assert tags(db) == ["new"]


@pytest.mark.parametrize("swap", SWAPS)
@pytest.mark.parametrize("moment", ["in the block", "in the commit", "in a rewrite"])
def test_a_write_that_misses_the_store_at_the_path_is_not_acknowledged(live, monkeypatch, swap, moment):
    db, new, commit = kdstore.open(live), [tagged(live.with_name("new"), "new")], Committer.commit

    def swap_once(*_):
        if new:
            swap(live, new.pop())

    with pytest.raises(kdstore.StorageError, match="moved, removed or replaced"):
        if moment == "in a rewrite":
            db.load(points(20_000), progress=swap_once)
        with db.transaction() as tx:
            tx.insert([1, 1])
            if moment == "in the block":
                swap_once()
            monkeypatch.setattr(Committer, "commit", lambda *args: (commit(*args), swap_once()))
    assert tags(db) == ["new"]


def test_a_writer_that_waited_for_a_replaced_store_takes_the_lock_of_the_new_one(live):
    db, new, order = kdstore.open(live), tagged(live.with_name("new"), "new"), []
    waiter = threading.Thread(target=lambda: (db.insert([1, 1]), order.append("waiter")))
    with kdstore.open(new).transaction():
        with kdstore.open(live).transaction():
            waiter.start()
            time.sleep(0.05)
            by_link(live, new)
        time.sleep(0.1)
        order.append("holder")
    waiter.join()
    assert (order, len(db)) == (["holder", "waiter"], 2)


def test_removing_the_lock_file_lets_no_second_writer_in(live):
    db = kdstore.open(live, timeout=0)
    with db.transaction() as tx:
        tx.insert([1, 1], payloads="kept")
        (live / "write.lock").unlink()
        with pytest.raises(AssertionError, match="BusyError"):
            in_child(db.compact)
    db.compact()
    assert (sorted(tags(db)), has_no_debris(live)) == (["kept", "old"], True)


def test_removing_the_reader_table_does_not_let_a_writer_reuse_a_snapshots_pages(folder):
    db = make_store(folder / "s")
    data_file(db.path).with_name("lock.mdb").unlink()
    with pytest.raises(AssertionError, match=r"BusyError.*lock\.mdb was removed or replaced"):
        in_child(db.insert, [0, 0])
    db.close()
    assert len(in_child(sound_contents, db.path)) == 292


def test_copying_an_open_store_leaves_its_snapshots_pinned(folder):
    db = make_store(folder / "s")
    before, view = contents(db), db.snapshot()
    shutil.copytree(db.path, folder / "copy")
    in_child(lambda: [db.upsert(points(300, turn), range(300)) for turn in range(5)])
    in_child(db.compact)
    assert contents(view) == sound_contents(folder / "copy") == before


def test_a_program_that_uses_lmdbs_own_reader_table_cannot_share_the_store(folder):
    make_store(folder / "s").close()
    generation, (is_open, tell) = str(data_file(folder / "s").parent), os.pipe()

    def use_lmdb():
        with lmdb.open(generation, lib_version=0):
            os.write(tell, b"!"), time.sleep(120)

    with Child(use_lmdb):
        os.read(is_open, 1)
        with pytest.raises(kdstore.BusyError, match="another LMDB program"):
            kdstore.open(folder / "s")
    with kdstore.open(folder / "s") as db, pytest.raises(AssertionError, match="VersionMismatchError"):
        assert db.insert([0, 0]) == 300
        in_child(use_lmdb)
    os.close(is_open), os.close(tell)


def fail_to_fill(path, meanwhile=lambda: None):
    with pytest.raises(KeyError), new_store(str(path), dim=2):
        meanwhile()
        raise KeyError


def test_a_command_that_fails_to_fill_its_new_store_removes_it_and_only_what_it_made(folder):
    fail_to_fill(folder / "a" / "b" / "s")
    assert os.listdir(folder) == []
    fail_to_fill(folder / "s", lambda: (folder / "s" / "notes").touch())
    assert os.listdir(folder / "s") == ["notes"]


@pytest.mark.parametrize("other", ["has it open", "is writing", "has written and deleted"])
def test_a_command_that_fails_leaves_a_new_store_that_another_process_uses(folder, other):
    path, children = folder / "s", []

    def use():
        with kdstore.open(path) as db:
            if other == "has written and deleted":
                db.delete(db.insert([0, 0]))
                db.close()
            with db.transaction() if other == "is writing" else open(os.devnull):
                (folder / "ready").touch()
                wait_until((folder / "failed").exists)
        return kdstore.open(path).insert([1, 1])

    fail_to_fill(path, lambda: (children.append(Child(use)), wait_until((folder / "ready").exists)))
    (folder / "failed").touch()
    assert list(sound_contents(path) if children[0].result() < 2 else []) in ([0], [1])


def test_a_command_creates_a_store_where_a_killed_creation_left_its_lock(folder):
    (folder / "write.lock").touch()
    subprocess.run([sys.executable, "-m", "kdstore", "insert", folder, "1,2"], check=True, capture_output=True)
    assert (len(sound_contents(folder)), has_no_debris(folder)) == (1, True)
