"""Keeps a fork from copying this process in the middle of a step that holds a lock.

A forked child has only the thread that forked. A lock that any other thread held, such as Python's lock on a module
that is being imported, would stay locked in the child for ever.
"""

import _thread
import logging  # noqa: F401  Its fork hooks must be older than ours, so that they run inside them.
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

# Each thread has a lock of its own, so threads never wait for each other. A fork takes them all.
_locks: "dict[int, weakref.ref[threading.RLock]]" = {}
_joining = threading.RLock()
_foreign_locks: "list[threading.RLock]" = []
_child_hooks: list[Callable[[], object]] = []


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.taken_for_fork: list[threading.RLock] = []
        self.has_joined = False


_this = _ThreadState()


def postponed() -> AbstractContextManager[object]:
    """Return a context in which no other thread can fork. Inside it, never wait for a thread that has yet to enter."""
    if not _this.has_joined:
        with _joining:
            key = id(_this.lock)
            _locks[key] = weakref.ref(_this.lock, lambda _: _locks.pop(key, None))
            _this.has_joined = True
    return _this.lock


def without_waiting(work: Callable[[], object]) -> None:
    """Call `work`, which enters `postponed`, here if no fork is under way, and else on a thread that can wait for it.

    A finaliser runs in whichever thread the collector does, and that may hold a lock which the fork is waiting for.
    """
    lock = _this.lock if _this.has_joined else _joining
    [is_free] = map(lock.acquire, [False])  # leaves Ctrl-C no gap before the `try`
    try:
        work() if is_free else _thread.start_new_thread(work, ())
    finally:
        if is_free:
            lock.release()


def is_postponed() -> bool:
    """Tell whether this thread is inside `postponed`."""
    return bool(_this.lock._is_owned())  # type: ignore[attr-defined]


def hold_during_forks(lock: "threading.RLock") -> None:
    """Make every fork wait for another library's lock too. No thread may enter `postponed` while holding it."""
    _foreign_locks.append(lock)


def in_every_child(hook: Callable[[], object]) -> None:
    """Run `hook` in each forked child, before the child's own code."""
    _child_hooks.append(hook)


def _before_fork() -> None:
    _take(_joining)
    for reference in _locks.copy().values():
        if (lock := reference()) is not None:
            _take(lock)
    for lock in _foreign_locks:
        _take(lock)


def _take(lock: "threading.RLock") -> None:
    # Listed first: Python forks even if Ctrl-C interrupts this hook, and a lock that is not listed would stay taken.
    _this.taken_for_fork.append(lock)
    lock.acquire()


def _after_fork() -> None:
    while _this.taken_for_fork:
        lock = _this.taken_for_fork.pop()
        if lock._is_owned():  # type: ignore[attr-defined]
            lock.release()


def _after_fork_in_child() -> None:
    _after_fork()
    for hook in _child_hooks:
        hook()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
