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

from kdstore import forking

# The commands for locks on ranges of bytes, and the fields of `struct flock`. Python names them only on Linux.
if sys.platform == "darwin":
    _SET, _GET = 90, 92
    _FLOCK, _FIELDS = struct.Struct("qqihh"), ("start", "length", "process", "kind", "whence")
else:
    _SET, _GET = fcntl.F_OFD_SETLK, fcntl.F_OFD_GETLK
    _FLOCK, _FIELDS = struct.Struct("hhqqi4x"), ("kind", "whence", "start", "length", "process")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0001, 0.005

_descriptors: "weakref.WeakSet[Descriptor]" = weakref.WeakSet()


class Descriptor:
    """It is closed when dropped, and in a forked child, which would otherwise keep its dead parent's locks."""

    fd = -1

    def __init__(self) -> None:
        self._process = os.getpid()

    def open(self, path: str, flags: int = os.O_RDONLY) -> "Descriptor":
        with forking.postponed():
            _descriptors.add(self)
            # Unpacked from an iterator, because Ctrl-C can come between a plain call and the storing of its result.
            [self.fd] = map(os.open, [path], [flags], [0o666])
        return self

    def identity(self) -> tuple[int, int]:
        return identity_of(os.fstat(self.fd))

    def is_at(self, path: str) -> bool:
        """Tell whether `path` still leads to this file."""
        try:
            return identity_of(os.stat(path)) == self.identity()
        except (FileNotFoundError, NotADirectoryError):
            return False

    def lock(self, deadline: float | None = None) -> bool:
        """Take the whole file for this descriptor alone. Returns False if `time.monotonic` passes `deadline` first."""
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

    def locked_bytes(self, start: int, stop: int) -> Iterator[int]:
        """Yield the start of each lock that another descriptor holds in that range, in any order."""
        ranges = [(start, stop)]
        while ranges:
            start, stop = ranges.pop()
            if start < stop:
                answer = fcntl.fcntl(self.fd, _GET, _pack(fcntl.F_WRLCK, start, stop - start))
                found = dict(zip(_FIELDS, _FLOCK.unpack(answer), strict=True))
                if found["kind"] != fcntl.F_UNLCK:
                    yield max(start, found["start"])
                    ranges += [(start, found["start"]), (found["start"] + (found["length"] or stop), stop)]

    def is_byte_locked(self, at: int) -> bool:
        return next(self.locked_bytes(at, at + 1), None) is not None

    def unlock_and_close(self) -> None:
        # Closing alone would not unlock while a child that is being spawned shares the descriptor.
        if self.fd >= 0 and self._process == os.getpid():
            fcntl.flock(self.fd, fcntl.LOCK_UN)
        self.close()

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close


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
    values = {"kind": kind, "whence": os.SEEK_SET, "start": start, "length": length, "process": 0}
    return _FLOCK.pack(*map(values.get, _FIELDS))


def _close_all() -> None:
    for descriptor in list(_descriptors):
        descriptor.close()


forking.in_every_child(_close_all)
