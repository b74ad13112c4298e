"""The lock that lets one writer at a time, of any thread or process, change a store."""

import fcntl
import os
import threading
import time
import weakref

from kdstore.errors import BusyError
from kdstore.storage.faults import translated
from kdstore.storage.files import WRITE_LOCK_FILE

_open_locks: "weakref.WeakSet[FileLock]" = weakref.WeakSet()
_opening = threading.RLock()  # keeps a fork from copying a descriptor that the child could not find
# By the lock file's (device, inode). Weak, since Ctrl-C can come between a `with` block and its exit.
_holders: "dict[tuple[int, int], weakref.ref[WriteLock]]" = {}


class FileLock:
    """A `flock` on a descriptor of its own, so that it also excludes other threads. Dropping it unlocks."""

    fd = -1

    def __init__(self, path: str, flags: int = os.O_RDONLY) -> None:
        _open_locks.add(self)
        with _opening:
            self.fd = os.open(path, flags, 0o666)

    def acquire(self, mode: int, deadline: float | None = None) -> bool:
        if deadline is None:
            fcntl.flock(self.fd, mode)
            return True
        pause = 0.0001
        while True:
            try:
                fcntl.flock(self.fd, mode | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(pause)
                pause = min(2 * pause, 0.005)

    def release(self) -> None:
        if self.fd >= 0:
            # Explicitly, since a child that is just being forked shares the descriptor.
            fcntl.flock(self.fd, fcntl.LOCK_UN)
            self.forget()

    def forget(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = forget


class WriteLock:
    _thread: int

    def __init__(self, directory: str, timeout: float | None) -> None:
        self._directory = directory
        self._timeout = timeout

    def __enter__(self) -> "WriteLock":
        with translated(self._directory):
            self._acquire()
        return self

    def _acquire(self) -> None:
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        self._lock = FileLock(f"{self._directory}/{WRITE_LOCK_FILE}", os.O_RDONLY | os.O_CREAT)
        status = os.fstat(self._lock.fd)
        self._identity = status.st_dev, status.st_ino
        # A waiter holds the directory's lock, so a busy writer cannot take turn after turn ahead of it.
        queue = FileLock(self._directory)
        try:
            if self._identity in _holders and self._is_held_by_this_thread():
                raise BusyError(
                    f"this thread is already writing to {self._directory}: "
                    "inside transaction(), write through the transaction and not through the store"
                )
            if not (queue.acquire(fcntl.LOCK_EX, deadline) and self._lock.acquire(fcntl.LOCK_EX, deadline)):
                raise BusyError(f"another writer held {self._directory} for more than {self._timeout} s")
            self._thread, _holders[self._identity] = threading.get_ident(), weakref.ref(self)
        except BaseException:
            self._lock.release()
            raise
        finally:
            queue.release()

    def _is_held_by_this_thread(self) -> bool:
        holder = reference() if (reference := _holders.get(self._identity)) else None
        return holder is not None and holder.is_held and holder._thread == threading.get_ident()

    def __exit__(self, *exception: object) -> None:
        if self.is_held:
            _holders.pop(self._identity, None)
            self._lock.release()

    @property
    def is_held(self) -> bool:
        """False in a forked child."""
        return self._lock.fd >= 0


def _after_fork_in_child() -> None:
    # A child that kept these descriptors would keep the store locked after its parent died.
    for lock in list(_open_locks):
        lock.forget()
    _opening.release()


os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_after_fork_in_child)
