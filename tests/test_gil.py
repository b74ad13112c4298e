"""Long searches let other Python threads run, and errors inside them leave the interpreter sound."""

import sys
import threading
import time

import numpy as np
import pytest

import kdstore


def turns_taken_during(call):
    """With a long switch interval, the other thread runs only while the call lets go of the GIL."""
    turns, stop, interval = [], threading.Event(), sys.getswitchinterval()

    def take_turns():
        while not stop.is_set():
            turns.append(None)
            time.sleep(0.0002)

    thread = threading.Thread(target=take_turns)
    sys.setswitchinterval(60)
    try:
        thread.start()
        before = len(turns)
        call()
        return len(turns) - before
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
    assert turns_taken_during(lambda: [db.nearest(point, 5) for _ in range(2000)]) == 0


@pytest.mark.parametrize(("queries", "radius"), [(200_000, 0.05), (500, 0.5)])
def test_long_searches_let_go_of_it(db, queries, radius):
    centres = np.random.default_rng(1).random((queries, 3))
    db.count_within(centres[:200], radius)
    assert turns_taken_during(lambda: db.count_within(centres, radius, workers=1)) > 0


def test_an_error_after_letting_go_is_raised_as_usual(db):
    queries = np.random.default_rng(2).random((5000, 3))
    queries[4000, 1] = np.inf
    with pytest.raises(kdstore.InvalidInputError, match="row 4000"):
        db.nearest(queries, workers=1)
    assert len(db.nearest(queries[0]).ids) == 1
