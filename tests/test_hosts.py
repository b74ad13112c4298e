"""Hosts unlike this one: containers, other page sizes, and macOS as far as it can be imitated."""

import errno
import fcntl
import mmap
import os
import subprocess
import sys
import textwrap

import harness
import lmdb
import pytest
from harness import NOBODY, contents, in_child, make_store, points, sound_contents
from soaking.flips import data_file

import kdstore
from kdstore.storage import survey

folder = harness.folder
TESTS = os.path.dirname(__file__)


def unshared(options, script, *arguments, before="true"):
    """Start a Python script in namespaces of its own, or skip the test where that is not allowed."""
    if os.getuid() != 0 or subprocess.run(f"unshare {options} sh -c '{before}'", shell=True).returncode:
        pytest.skip("cannot make namespaces or mounts here")
    command = ["unshare", *options.split(), "sh", "-c", f'{before} && exec "$@"', "-", sys.executable, "-c"]
    search_path = os.pathsep.join([TESTS, *sys.path])
    return subprocess.Popen(
        [*command, textwrap.dedent(script), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": search_path},
    )


def follow_others_in_a_container(path):
    """Each store was built into the image, and is first changed by another process."""
    harness._load_kernels(os.path.dirname(path))
    db = kdstore.open(f"{path}/a")
    in_child(lambda: (db.compact(), db.delete(range(100, 300))))
    assert len(db) == 97
    assert db.insert([9, 9]) == 300
    assert (len(in_child(sound_contents, db.path)), harness.has_no_debris(db.path)) == (98, True)

    os.seteuid(NOBODY)
    reader = kdstore.open(f"{path}/b", readonly=True)
    contents(reader)
    for change, count in (lambda db: db.insert([9, 9]), 293), (lambda db: (db.compact(), db.insert([9, 9])), 294):
        in_child(lambda change=change: (os.seteuid(0), change(kdstore.open(f"{path}/b")))[0])
        assert len(contents(reader)) == count


def test_a_store_in_a_containers_image_is_followed_by_writers_and_by_readers_without_rights(folder):
    for name in ("lower", "upper", "work", "merged"):
        (folder / name).mkdir()
    for name in "ab":
        make_store(folder / "lower" / name).close()
    mount = f"cd {folder} && mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work merged"
    script = "import sys, test_hosts; test_hosts.follow_others_in_a_container(sys.argv[1])"
    with unshared("--mount", script, folder / "merged", before=mount) as container:
        assert container.wait() == 0


def test_processes_with_one_id_in_separate_namespaces_share_a_store(folder):
    db = make_store(folder / "s")
    script = """
        import os, sys, kdstore
        from harness import contents
        db = kdstore.open(sys.argv[1])
        view = db.snapshot()
        before = contents(view)
        print(os.getpid(), flush=True)
        input()
        print(contents(view) == before, db.insert([0, 0]) >= 300)
    """
    with unshared("--pid --fork", script, db.path) as first, unshared("--pid --fork", script, db.path) as second:
        assert [container.stdout.readline() for container in (first, second)] == ["1\n"] * 2
        for turn in range(5):
            db.upsert(points(300, turn), range(300))
        assert db.info()["readers"] == 2
        assert [container.communicate("\n")[0] for container in (first, second)] == ["True True\n"] * 2


def test_a_new_data_file_is_the_one_that_lmdb_makes_on_a_host_with_4_kib_pages(folder):
    if mmap.PAGESIZE != 4096:
        pytest.skip("this host has other pages")
    lmdb.open(str(folder), map_size=0, lib_version=0).close()
    theirs = bytearray((folder / "data.mdb").read_bytes())
    for start in (0, 4096):
        theirs[start + 32 : start + 40] = bytes(8)  # the size of the map, which each opener chooses
        theirs[start + 44 : start + 46] = (theirs[start + 44]).to_bytes(2, "little")  # only the low flags are stored
    assert theirs == survey.blank_file()


def test_the_hosts_page_size_decides_nothing(folder, monkeypatch):
    with kdstore.open(folder / "s", dim=2) as db:
        db.insert([0, 0])
    monkeypatch.setattr(mmap, "PAGESIZE", 65536)
    before = data_file(folder / "s").read_bytes()
    (folder / "s" / "CURRENT").unlink()
    with pytest.raises(kdstore.CorruptStoreError, match="CURRENT is missing"):
        kdstore.open(folder / "s", dim=2)
    assert [file.read_bytes() for file in folder.glob("s/*/data.mdb")] == [before]
    assert kdstore.salvage(folder / "s", folder / "salvaged")["recovered"] == 1


def test_readers_never_open_lmdb_and_so_take_none_of_its_mutexes(folder, monkeypatch):
    with make_store(folder / "s") as db:
        before = contents(db)
    monkeypatch.delattr(lmdb, "open")
    assert sound_contents(folder / "s") == before


@pytest.mark.parametrize("is_supported", [True, False])
def test_syncs_flush_the_drives_cache_where_plain_ones_do_not(folder, monkeypatch, is_supported):
    db, calls, real = make_store(folder / "s"), [], fcntl.fcntl

    def fcntl_of_macos(fd, command, *args):
        if command != fcntl.F_FULLFSYNC:
            return real(fd, command, *args)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "not on this file system")
        return calls.append("full")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", fcntl_of_macos)
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append("plain"))
    db.compact(), db.backup(folder / "backup")
    assert set(calls) == {"full" if is_supported else "plain"}
