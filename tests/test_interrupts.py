"""Ctrl-C at each point where Python can raise it: on entry to a function, and after a call into C."""

import os
import shutil
import sys
from pathlib import Path

import harness
import pytest
from harness import SMALL_MEMORY, contents, in_child, make_store, points, wait_until

import kdstore

folder = harness.folder
# The code that takes and releases things. Elsewhere an interrupt is an ordinary exception.
PLUMBING = ("/storage/", "/store/store", "/store/turn", "/store/views", "/threads", "/interrupts", "/contextlib")
PLUMBING += ("/pages/writer", "/pages/draft", "/pages/stream", "/admin/copies", "/write/rewrite", "/forking")


def transact(db):
    with db.transaction() as tx:
        tx.insert([0.5, 0.5])
        tx.nearest([0, 0])


CALLS = {
    "insert": lambda db: db.insert([0.5, 0.5]),
    "transaction": transact,
    "staged rebuild": lambda db: db.insert(points(480, 5) / 100),
    "compact": lambda db: db.compact(),
    "backup": lambda db: db.backup(f"{db.path}.backup"),
    "threaded batch": lambda db: db.nearest(points(13_000), workers=2),
}


def interrupt_at(wanted, seen):
    """A profile function that notes each point, and raises the first time that it meets the wanted one."""

    def profile(frame, event, argument):
        name = frame.f_code.co_filename
        if event in ("call", "c_return") and any(part in name for part in PLUMBING):
            point = name, frame.f_lasti, frame.f_code.co_qualname, event, frame.f_back.f_lasti
            seen[point] = None
            if point == wanted:
                raise KeyboardInterrupt

    return profile


def threads():
    return len(os.listdir("/proc/self/task"))


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="needs Linux")
@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_anywhere_leaves_no_lock_or_thread_while_its_traceback_lives(folder, call):
    make_store(folder / "original", count=60, page_entries=64).close()

    def attempt(wanted):
        for path in folder.glob("s*"):
            shutil.rmtree(path)
        with kdstore.open(shutil.copytree(folder / "original", folder / "s"), memory=SMALL_MEMORY, timeout=0) as db:
            seen, kept = {}, None
            try:
                sys.setprofile(interrupt_at(wanted, seen))
                CALLS[call](db)
            except KeyboardInterrupt as interrupt:
                kept = interrupt
            finally:
                sys.setprofile(None)
            count = len(db)
            with db.transaction() as tx:
                assert len(tx) == count, wanted
            if call == "backup" and not Path(f"{db.path}.backup").exists():
                CALLS[call](db)
            wait_until(lambda: threads() == 1)
            assert len(contents(db)) == count
            return seen, count, kept is not None

    def attempt_all():
        sys.unraisablehook = lambda _: None  # Python ignores an interrupt in a finaliser
        seen, after, _ = attempt(None)
        outcomes = [attempt(point)[1:] for point in seen]
        return after, outcomes

    after, outcomes = in_child(attempt_all)
    assert {count for count, _ in outcomes} == {58, after}
    assert sum(was_raised for _, was_raised in outcomes) > len(outcomes) / 2 > 10
