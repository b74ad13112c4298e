"""An open file and its locks.

Both kinds of lock here belong to the descriptor. Unlike POSIX locks they exclude this process's other threads, need no
process id, and survive when other code opens and closes the same file. The system drops them when their process dies.
"""

import fcntl
import os
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter

from kdstore import forking
from kdstore.lazy import computed_once

# The commands for locks on ranges of bytes, which Python names only on Linux, and the layout of `struct flock`.
if sys.platform == "darwin":
    _SET, _GET, _FLOCK = 90, 92, struct.Struct("qqihh")
    _to_flock, _from_flock = itemgetter(2, 3, 4, 0, 1), itemgetter(3, 0, 1)
else:
    _SET, _GET, _FLOCK = fcntl.F_OFD_SETLK, fcntl.F_OFD_GETLK, struct.Struct("hhqqi4x")
    _to_flock, _from_flock = itemgetter(0, 1, 2, 3, 4), itemgetter(0, 2, 3)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0001, 0.005

_open_descriptors: "dict[object, weakref.ref[Descriptor]]" = {}


class Descriptor:
    """It is closed when dropped, and in a forked child, which would otherwise keep its dead parent's locks."""

    fd = -1
    has_waited = False  # whether `lock` found the file taken
    _closer: Iterator[object] = iter(())

    def open(self, path: str, flags: int = os.O_RDONLY) -> "Descriptor":
        # Ctrl-C can come after any call, and on entry to any Python function, `__del__` included. So the descriptor is
        # opened and stored by one call into C, and closed by another.
        opened, key = list[int](), object()
        self._closer = zip(map(_open_descriptors.pop, [key], [None]), map(os.close, opened), strict=False)
        with forking.postponed():
            self._process, _open_descriptors[key] = os.getpid(), weakref.ref(self, partial(next, self._closer))
            opened.extend(map(os.open, [path], [flags], [0o666]))
            self.fd = opened[0]
        return self

    @computed_once
    def identity(self) -> tuple[int, int]:
        return identity_of(os.fstat(self.fd))

    def is_at(self, path: str) -> bool:
        """Tell whether `path` still leads to this file."""
        try:
            return identity_of(os.stat(path)) == self.identity
        except (FileNotFoundError, NotADirectoryError):
            return False

    def lock(self, deadline: float | None = None) -> bool:
        """Take the whole file for this descriptor alone. Returns False if `time.monotonic` passes `deadline` first."""
        if self._try_lock():
            return True
        self.has_waited = True
        if deadline is None:
            fcntl.flock(self.fd, fcntl.LOCK_EX)
            return True
        return wait_until(self._try_lock, deadline - time.monotonic())

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def lock_byte(self, at: int, kind: int) -> bool:
        """Set the lock on one byte, which need not exist, to F_RDLCK, F_WRLCK or F_UNLCK. Returns whether it could."""
        try:
            fcntl.fcntl(self.fd, _SET, _pack(kind, at, 1))
        except BlockingIOError:
            return False
        return True

    def find_lock(self, start: int, stop: int) -> range | None:
        """Return the bytes of any one lock that another descriptor holds in that range."""
        answer = fcntl.fcntl(self.fd, _GET, _pack(fcntl.F_WRLCK, start, stop - start))
        kind, first, length = _from_flock(_FLOCK.unpack(answer))
        return None if kind == fcntl.F_UNLCK else range(max(first, start), first + length if length else stop)

    def locked_bytes(self, start: int, stop: int) -> Iterator[int]:
        """Yield the start of each lock that another descriptor holds in that range, in any order."""
        ranges = [(start, stop)]
        while ranges:
            start, stop = ranges.pop()
            if start < stop and (found := self.find_lock(start, stop)) is not None:
                yield found.start
                ranges += [(start, found.start), (found.stop, stop)]

    def is_byte_locked(self, at: int) -> bool:
        return self.find_lock(at, at + 1) is not None

    def unlock_and_close(self) -> None:
        # Closing alone would not unlock while a child that is being spawned shares the descriptor.
        if self.fd >= 0:
            if self._process == os.getpid():
                fcntl.flock(self.fd, fcntl.LOCK_UN)
            self.close()

    def close(self) -> None:
        self.fd = -1
        next(self._closer, None)


def identity_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Ask again and again, for up to that long. Returns whether the condition came true."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return True


def _pack(kind: int, start: int, length: int) -> bytes:
    return _FLOCK.pack(*_to_flock((kind, os.SEEK_SET, start, length, 0)))


def _close_all() -> None:
    for reference in list(_open_descriptors.values()):
        if (descriptor := reference()) is not None:
            descriptor.close()


forking.in_every_child(_close_all)
