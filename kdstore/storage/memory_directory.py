"""Stands in for the directory of a store in memory: its current generation, and its write lock."""

import _thread
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from itertools import compress

import numpy as np

from kdstore import forking
from kdstore.interrupts import Result
from kdstore.storage import keys
from kdstore.storage.commit import Commit
from kdstore.storage.directory import Directory, first_header
from kdstore.storage.environment import Environment
from kdstore.storage.layout import Layout
from kdstore.storage.lock import Waits, WriteLock, already_writing, too_long
from kdstore.storage.memory import IN_MEMORY, MemoryEnvironment
from kdstore.storage.readers import Pin

_directories: "weakref.WeakSet[MemoryDirectory]" = weakref.WeakSet()


class _Locks:
    """The next in line holds a lock of its own, so that a busy writer cannot take turn after turn ahead of it."""

    def __init__(self) -> None:
        self.next_in_line, self.writing = _thread.allocate_lock(), _thread.allocate_lock()
        self.holder: int | None = None

    def is_held_by_this_thread(self) -> bool:
        return self.holder == threading.get_ident()


class _Taking:
    """Takes a lock and notes that in one call into C, and releases it in another, so that Ctrl-C splits neither."""

    def __init__(self, lock: _thread.LockType) -> None:
        self.lock, self.has_waited = lock, False
        self.taken: list[bool] = []
        self._releaser: Iterator[None] = map(_thread.LockType.release, compress([lock], self.taken))

    def take(self, deadline: float | None) -> bool:
        self.taken += filter(None, map(self.lock.acquire, [False]))
        if not self.taken:
            self.has_waited = True
            seconds = -1 if deadline is None else min(max(0.0, deadline - time.monotonic()), _thread.TIMEOUT_MAX)
            self.taken += filter(None, map(self.lock.acquire, [True], [seconds]))
        return bool(self.taken)

    def release(self) -> None:
        next(self._releaser, None)
        self.taken.clear()


class _MemoryLock(WriteLock):
    def __init__(self, locks: _Locks, timeout: float | None, waits: Waits) -> None:
        self._locks, self._timeout, self._waits = locks, timeout, waits
        self._place, self._turn = _Taking(locks.next_in_line), _Taking(locks.writing)

    def acquire(self) -> None:
        if self._locks.is_held_by_this_thread():
            raise already_writing(IN_MEMORY)
        began = time.monotonic()
        deadline = None if self._timeout is None else began + self._timeout
        is_taken = self._place.take(deadline) and self._turn.take(deadline)
        self._place.release()
        if self._place.has_waited or self._turn.has_waited:
            self._waits.add(time.monotonic() - began)
        if not is_taken:
            raise too_long(IN_MEMORY, self._timeout)
        self._locks.holder = threading.get_ident()

    def release(self) -> None:
        self._place.release()
        if self._turn.taken and self._turn.lock is self._locks.writing:
            self._locks.holder = None
        self._turn.release()


class MemoryDirectory(Directory):
    environment: MemoryEnvironment
    path, trusted_until = IN_MEMORY, math.inf

    def __init__(self) -> None:
        self.environment, self.waits, self.identity = MemoryEnvironment(), Waits(), object()
        self._locks = _Locks()
        self.is_locked_here = self._locks.is_held_by_this_thread
        _directories.add(self)

    def exists(self) -> bool:
        return True

    def has_store(self) -> bool:
        return self.environment.newest.txn_id > 0

    def is_vacant(self) -> bool:
        return not self.has_store()

    def create(self, layout: Layout, timeout: float | None) -> None:
        self.environment.store(np.array([keys.HEADER]), [first_header(layout)])

    def pin(self, pin: Pin) -> tuple[Environment, Commit]:
        environment = self.environment
        return environment, environment.newest

    def current_path(self) -> str:
        return self.environment.path

    def lock(self, timeout: float | None) -> WriteLock:
        return _MemoryLock(self._locks, timeout, self.waits)

    def environment_for_writer(self) -> Environment:
        return self.environment

    def require_current(self, environment: Environment) -> None:
        pass

    def new_generation(self, layout: Layout, fill: Callable[[Environment], Result], model: str | None = None) -> Result:
        before, new = self.environment, MemoryEnvironment()
        result = fill(new)
        before.require_unforked()
        self.environment = new
        return result

    def leave_parent(self) -> None:
        """Go on, in a forked child, with a private copy of the last commit."""
        self.environment.handle.is_open = False
        self.environment, self.waits = MemoryEnvironment(self.environment.newest), Waits()
        self._locks.__init__()  # type: ignore[misc]


def _leave_parent() -> None:
    for directory in list(_directories):
        directory.leave_parent()


forking.in_every_child(_leave_parent)
