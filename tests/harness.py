"""What the tests of crashes, damage and concurrency share."""

import os
import shutil
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from model import records_in
from soaking.children import Child

import kdstore
from kdstore.storage import keys
from kdstore.storage.directory import Directory
from kdstore.storage.layout import Layout
from kdstore.storage.readers import Pin

NOBODY = 65534
SMALL_MEMORY = 64 << 10


@pytest.fixture
def folder():
    """In RAM if possible, since these tests sync thousands of times. Unlike `tmp_path`, any user can enter it."""
    path = Path(tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None))
    path.chmod(0o755)
    try:
        _load_kernels(path.parent)
        yield path
    finally:
        for directory, _, _ in os.walk(path):
            os.chmod(directory, 0o700)
        shutil.rmtree(path)


def points(count, seed=0):
    return np.random.default_rng(seed).random((count, 2))


def make_store(path, count=300, page_entries=8, **options):
    """With labels, small and large payloads, and replaced pages that still lie in the file."""
    Directory(str(path)).create(Layout(2, np.dtype(np.float64), "euclidean", page_entries), None)
    with kdstore.open(path) as db:
        payloads = [f"large {i} " * 300 if i % 50 == 7 else {"n": i} for i in range(count)]
        db.insert(points(count), labels=[f"label {i % 5}" for i in range(count)], payloads=payloads)
        db.upsert(points(len(range(0, count, 30)), 1), range(0, count, 30))
        db.delete(range(1, count, 40))
    return kdstore.open(path, **options)


def contents(view):
    """Every record, as both the tree and the record table give it."""
    by_id = records_in([view.get(view.box([-np.inf] * 2, [np.inf] * 2))])
    assert records_in(view.iter_box(payloads=False)) == {i: r._replace(payload=None) for i, r in by_id.items()}
    assert len(view) == len(by_id)
    return by_id


def sound_contents(path):
    with kdstore.open(path) as db:
        assert db.check() == []
        return contents(db)


def stored_values(path):
    """`{key: (offset, length)}` of everything in the data file."""
    pin = Pin()
    _environment, snapshot = Directory(str(path)).pin(pin)
    found, key = {}, keys.RECORDS
    while (hit := snapshot.seek(key))[1] >= 0:
        found[hit[0]], key = hit[1:], hit[0] + 1
    pin.clear()
    return found


def overwrite(file, at, content):
    with open(file, "r+b") as opened:
        os.pwrite(opened.fileno(), content, at)


def has_no_debris(path):
    return sorted(name[:4] for name in os.listdir(path)) == ["CURR", "gen-", "writ"]


def in_child(work, *args):
    return Child(work, *args).result()


def as_nobody(work):
    """Run it in a child that is not root."""

    def unprivileged():
        if os.getuid() == 0:
            try:
                os.setgroups([])
                os.setgid(NOBODY)
                os.setuid(NOBODY)
            except OSError:
                return False, None
        return True, work()

    is_possible, result = in_child(unprivileged)
    if not is_possible:
        pytest.skip("cannot give up root here")
    return result


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)


@cache
def _load_kernels(parent):
    """Once, so that no child compiles or imports: one that is not root may be unable to."""
    with tempfile.TemporaryDirectory(dir=parent) as scratch, make_store(f"{scratch}/a", memory=SMALL_MEMORY) as db:
        db.insert(points(2000))
        db.load(points(2000))
        db.delete_box([0, 0], [0.5, 1])
        for queries in (points(1)[0], points(200)):
            db.nearest(queries, 3), db.within(queries, 0.1, sort=True), db.count_box(queries, queries + 0.1)
        next(db.iter_nearest([0, 0]))
        db.backup(f"{scratch}/b")
        db.restore(f"{scratch}/b")
        kdstore.salvage(db.path, f"{scratch}/c")
        contents(db), db.inspect(), db.info()
