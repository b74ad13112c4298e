"""Long searches let other Python threads run, and errors inside them leave the interpreter sound."""

import ctypes
import mmap
import os
import resource
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import kdstore


def pages_read_from_disk():
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def turns_taken_during(call):
    """With a long switch interval, the other thread runs only while the call lets go of the GIL.

    Returns the pages that the process had read from the disk at each turn.
    """
    turns, stop, interval = [], threading.Event(), sys.getswitchinterval()

    def take_turns():
        while not stop.is_set():
            turns.append(pages_read_from_disk())
            time.sleep(0.0002)

    thread = threading.Thread(target=take_turns)
    sys.setswitchinterval(60)
    try:
        thread.start()
        before = len(turns)
        call()
        return turns[before:]
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


@pytest.fixture
def db(new_store):
    db = new_store(dim=3, page_entries=2**15)
    db.load(np.random.default_rng(0).random((200_000, 3)))
    return db


def test_short_searches_keep_the_gil(db):
    point = np.full(3, 0.5)
    db.nearest(point, 5)
    assert turns_taken_during(lambda: [db.nearest(point, 5) for _ in range(2000)]) == []


@pytest.mark.parametrize(("queries", "radius"), [(200_000, 0.05), (500, 0.5)])
def test_long_searches_let_go_of_it(db, queries, radius):
    centres = np.random.default_rng(1).random((queries, 3))
    db.count_within(centres[:200], radius)
    assert len(turns_taken_during(lambda: db.count_within(centres, radius, workers=1))) > 0


def evict(db):
    """Drop the store's pages from RAM, as the system does when it runs short."""
    (data,) = Path(db.path).resolve().glob("*/data.mdb")
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(str(data)):
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    with data.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.skipif(sys.platform != "linux", reason="evicts pages with Linux's calls")
@pytest.mark.parametrize(
    "search",
    [
        pytest.param(lambda db, points: db.nearest(points, 5, workers=1), id="nearest"),
        pytest.param(lambda db, points: db.count_within(points, 0.02, workers=1), id="within"),
        pytest.param(lambda db, points: db.count_box([0, 0, 0.5], [1, 1, 0.5001]), id="box"),
        pytest.param(lambda db, points: db.nearest(points[0], among=range(0, 200_000, 500)), id="among"),
    ],
)
def test_searches_let_go_of_it_while_verified_pages_come_back_from_the_disk(db, search):
    points = np.random.default_rng(3).random((120, 3))
    for _ in "verify the pages", "settle":
        search(db, points)
    evict(db)
    before = pages_read_from_disk()
    turns = turns_taken_during(lambda: search(db, points))
    after = pages_read_from_disk()
    if after - before < 100:
        pytest.skip("this file system keeps its files in RAM")
    assert any(before + 10 < pages < after for pages in turns)


def test_an_error_after_letting_go_is_raised_as_usual(db):
    queries = np.random.default_rng(2).random((5000, 3))
    queries[4000, 1] = np.inf
    with pytest.raises(kdstore.InvalidInputError, match="row 4000"):
        db.nearest(queries, workers=1)
    assert len(db.nearest(queries[0]).ids) == 1
