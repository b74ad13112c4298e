"""The lock that lets one writer at a time, of any thread or process, change a store.

It is a lock on the directory itself, which unlike a lock file cannot be deleted from under its holder.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable

from kdstore import forking
from kdstore.errors import BusyError, StorageError, StoreNotFoundError
from kdstore.interrupts import Result, with_cleanup
from kdstore.storage.descriptor import Descriptor, identity_of
from kdstore.storage.faults import translated
from kdstore.storage.files import WRITE_LOCK_FILE

# By the directory's (device, inode).
_holders: "dict[tuple[int, int], weakref.ref[WriteLock]]" = {}


class Waits:
    """How long this process has waited for a store's lock, in seconds."""

    total = longest = 0.0

    def add(self, seconds: float) -> None:
        self.total += seconds
        self.longest = max(self.longest, seconds)


_waits: "weakref.WeakValueDictionary[str, Waits]" = weakref.WeakValueDictionary()


class WriteLock:
    def __init__(self, directory: str, timeout: float | None, waits: Waits | None = None) -> None:
        self._path, self._timeout, self._waits = directory, timeout, waits or Waits()
        self._directory, self._queue = Descriptor(), Descriptor()
        self._thread: int | None = None

    def run(self, work: Callable[[], Result]) -> Result:
        """Call `work` while holding the lock."""

        def locked() -> Result:
            self.acquire()
            return work()

        return with_cleanup(locked, self.release)

    def acquire(self) -> None:
        """Wait for the lock. Call `release` afterwards, even if this raises."""
        began = time.monotonic()
        deadline = None if self._timeout is None else began + self._timeout
        try:
            with translated(self._path):
                # The store may be replaced during the wait, and then the new one has a lock of its own.
                while not self._acquire(deadline):
                    self.release()
                    self._directory, self._queue = Descriptor(), Descriptor()
        finally:
            if self._queue.has_waited or self._directory.has_waited:
                self._waits.add(time.monotonic() - began)

    def release(self) -> None:
        if self._thread is not None and self._directory.fd >= 0:
            self._thread = None
            _holders.pop(self._directory.identity, None)
        self._directory.unlock_and_close()
        self._queue.unlock_and_close()

    def is_held(self) -> bool:
        """False in a forked child, and once the directory has been renamed."""
        return self._thread is not None and self._directory.fd >= 0 and self._directory.is_at(self._path)

    def _acquire(self, deadline: float | None) -> bool:
        try:
            identity = self._directory.open(self._path, os.O_RDONLY | os.O_DIRECTORY).identity
        except (FileNotFoundError, NotADirectoryError):
            raise StoreNotFoundError(f"there is no store at {self._path}") from None
        if _is_held_here(identity):
            raise already_writing(self._path)
        # The next in line locks a file, so that a busy writer cannot take turn after turn ahead of it.
        try:
            is_next = self._queue.open(f"{self._path}/{WRITE_LOCK_FILE}").lock(deadline)
        except FileNotFoundError:
            is_next = True
        if not (is_next and self._directory.lock(deadline)):
            raise too_long(self._path, self._timeout)
        self._queue.unlock_and_close()
        self._thread, _holders[identity] = threading.get_ident(), weakref.ref(self)
        return self._directory.is_at(self._path)


def waits_at(directory: str) -> Waits:
    """Return the waits that all handles with this path share. They last while any is open."""
    return _waits.setdefault(directory, Waits())


def is_held_by_this_thread(directory: str) -> bool:
    """Tell whether this thread holds the lock of the store that is at that path now."""
    if not any(map(_is_held_here, list(_holders))):
        return False  # asking the system would let go of the GIL
    try:
        return _is_held_here(identity_of(os.stat(directory)))
    except (FileNotFoundError, NotADirectoryError):
        return False


def already_writing(path: str) -> BusyError:
    return BusyError(
        f"this thread is already writing to {path}: "
        "inside transaction(), write through the transaction and not through the store"
    )


def too_long(path: str, timeout: float | None) -> BusyError:
    return BusyError(f"another writer held {path} for more than {timeout} s")


def replaced(path: str) -> StorageError:
    return StorageError(f"{path} was moved, removed or replaced during this write, which is not in what is there now")


def _is_held_here(identity: tuple[int, int]) -> bool:
    holder = reference() if (reference := _holders.get(identity)) else None
    return holder is not None and holder._thread == threading.get_ident() and holder._directory.fd >= 0


def _forget_waits() -> None:
    for waits in _waits.values():
        waits.total = waits.longest = 0.0


forking.in_every_child(_forget_waits)
