"""The open files of one LMDB environment: opening them once, growing the map, and closing them around a fork."""

import errno
import mmap
import os
import resource
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import lmdb

from kdstore.errors import CorruptStoreError, StorageError
from kdstore.storage import survey
from kdstore.storage.files import DATA_FILE, READERS_FILE, RETIRED_FILE, copy_access
from kdstore.storage.layout import OS_PAGE

MAX_READERS = 2046
READERS_FILE_BYTES = (MAX_READERS + 2) * 64
# Address space costs nothing, but a process has room for only 500 maps of this size.
MAP_BYTES = 256 << 30
GROWTH_PATIENCE_SECONDS = 10.0
_LEAST_GROWTH_BYTES = 1 << 20

# LMDB's locks belong to the process, so it must open each data file once. Keys are (device, inode).
_handles: dict[tuple[int, int], "Handle"] = {}
_handles_lock = threading.Lock()
_pins: "weakref.WeakValueDictionary[int, Pin]" = weakref.WeakValueDictionary()


class Pin(list[Any]):
    """Holds a read transaction, which keeps writers from reusing a snapshot's pages. `clear` lets go.

    A forked child that closed an environment with a transaction still alive would free its parent's
    reader slot. So a transaction is held nowhere but in a pin, where the child can drop it.
    """

    def __init__(self) -> None:
        _pins[id(self)] = self


class Handle:
    def __init__(self, path: str, create: bool) -> None:
        self.owner: Callable[[], Any] = lambda: None
        self.busy = threading.RLock()  # held during any LMDB call that a fork must not interrupt
        self.growing = False
        data_path, readers_path = os.path.join(path, DATA_FILE), os.path.join(path, READERS_FILE)
        with open(os.path.join(path, RETIRED_FILE), "rb") as flag:
            if os.fstat(flag.fileno()).st_size != 1:
                raise CorruptStoreError(f"{flag.name} is damaged: it should hold one byte")
            self.retired = mmap.mmap(flag.fileno(), 1, access=mmap.ACCESS_READ)
        has_readers_file = os.path.exists(readers_path)
        needed = data_path, readers_path if has_readers_file else path
        self.writable = all(os.access(name, os.W_OK, effective_ids=True) for name in needed)
        self.fd = os.open(data_path, os.O_RDWR if self.writable else os.O_RDONLY)
        try:
            self.identity = _identity(os.fstat(self.fd))
            self.lmdb = self._open_lmdb(path, has_commits=not create and _require_meta_pages(self.fd, data_path) > 0)
        except BaseException:
            os.close(self.fd)
            raise
        if self.writable and not has_readers_file:
            with suppress(OSError):
                copy_access(readers_path, data_path)
        self.page_size: int = self.lmdb.stat()["psize"]
        self._map_bytes: int = self.lmdb.info()["map_size"]
        self.is_open = True

    def is_at(self, path: str) -> bool:
        try:
            return _identity(os.stat(f"{path}/{DATA_FILE}")) == self.identity
        except OSError:
            return False

    def readers(self) -> list[tuple[int, int]]:
        """The process id and the pinned transaction id of each live reader."""
        self.lmdb.reader_check()
        rows = [line.split() for line in self.lmdb.readers().splitlines()]
        return [(int(row[0]), int(row[2])) for row in rows if len(row) == 3 and row[2].isdigit()]

    def grow_map(self) -> None:
        with self.busy:
            wanted = 2 * max(self._map_bytes, os.fstat(self.fd).st_size)
            if not (growth := _mappable(wanted - self._map_bytes)):
                raise StorageError(errno.ENOMEM, "the store has outgrown this process's address space (ulimit -v)")
            if not self._resize(self._map_bytes + growth, GROWTH_PATIENCE_SECONDS):
                raise StorageError(
                    "the store has outgrown its map, which cannot grow until snapshots and iterators end"
                )

    def grow_map_ahead(self) -> None:
        """For a writer that will keep a pin across its commits, and so cannot grow the map when it is full."""
        disk = os.fstatvfs(self.fd)
        if (disk_bytes := disk.f_blocks * disk.f_frsize) > self._map_bytes:
            with self.busy:
                # The rest is for our own map of the file, which is larger, and for working memory.
                wanted = min(disk_bytes, (self._map_bytes + _mappable(_address_space())) // 4)
                if wanted > 1.25 * self._map_bytes:
                    self._resize(_whole_pages(wanted), patience=0)

    def free_if_abandoned(self, patience: float = 0) -> None:
        """Give back a removed generation's space, which idle processes would hold until their next call.

        Whoever pins it from now on finds it retired, and reads nothing but its meta pages.
        """
        with suppress(OSError, lmdb.Error):
            is_removed = self.is_open and self.retired[0] and os.fstat(self.fd).st_nlink == 0
            if is_removed and self.writable and _comes_true(lambda: not self.readers(), patience):
                os.ftruncate(self.fd, 2 * self.page_size)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self.lmdb.close()
            os.close(self.fd)

    def _resize(self, map_bytes: int, patience: float) -> bool:
        """Resizing ends every read transaction in the process, so hold off new ones and wait for the rest."""
        self.growing = True
        try:
            if not _comes_true(lambda: all(pid != os.getpid() for pid, _ in self.readers()), patience):
                return False
            try:
                self.lmdb.set_mapsize(map_bytes)
            except lmdb.Error:
                self.close()  # the old map is gone, so the next call must open the files again
                raise
            self._map_bytes = map_bytes
            return True
        finally:
            self.growing = False

    def _open_lmdb(self, path: str, has_commits: bool) -> lmdb.Environment:
        map_bytes = min(MAP_BYTES, _address_space() // 32)
        for delay in (0.001, 0.01, 0.1, 0.2):
            try:
                return self._try_open(path, max(map_bytes, 2 * os.fstat(self.fd).st_size), has_commits)
            except lmdb.MemoryError:
                map_bytes //= 16
            except (lmdb.LockError, lmdb.InvalidParameterError, lmdb.InvalidError):
                time.sleep(delay)  # another process was opening or closing the environment
        return self._try_open(path, max(map_bytes, os.fstat(self.fd).st_size), has_commits)

    def _try_open(self, path: str, map_bytes: int, has_commits: bool) -> lmdb.Environment:
        opened = lmdb.open(
            path,
            map_size=_whole_pages(map_bytes),
            readonly=not self.writable,
            lock=self.writable,
            create=False,
            mode=0o666,
            readahead=False,
            max_readers=MAX_READERS,
            max_spare_txns=0,  # a forked child would abort its parent's spare one
            lib_version=0,
        )
        # An opener that dies half way leaves those who waited for it a reader table that knows of no commit.
        with suppress(lmdb.MapResizedError, lmdb.ReadersFullError):
            if has_commits and opened.begin().id() == 0:
                opened.close()
                raise lmdb.LockError("its reader table was left half made")
        return opened


@contextmanager
def shared_handle(path: str, create: bool) -> Iterator[Handle]:
    """This process's handle on the environment. Give it an owner within the block, or it is closed."""
    try:
        with _handles_lock:
            handle = _handles.get(_identity(os.stat(os.path.join(path, DATA_FILE))))
            if handle is None or not handle.is_open:
                handle = Handle(path, create)
                _handles[handle.identity] = handle
            yield handle
    finally:
        close_unowned()


def close_unowned() -> None:
    """The collector may call this anywhere, so it never waits: whoever holds the lock calls it afterwards."""
    while _unowned() and _handles_lock.acquire(blocking=False):
        try:
            for handle in _unowned():
                del _handles[handle.identity]
                handle.free_if_abandoned()
                handle.close()
        finally:
            _handles_lock.release()


def _unowned() -> list[Handle]:
    return [handle for handle in list(_handles.values()) if handle.owner() is None]


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.001)
    return True


def _address_space() -> int:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return 64 << 40 if limit == resource.RLIM_INFINITY else limit


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _mappable(size: int) -> int:
    """As much of that address space as there is room for, or 0. LMDB does not survive a resize that fails."""
    while size > 0:
        try:
            mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0).close()
            return _whole_pages(size)
        except OSError:
            size = size * 3 // 4 if size > _LEAST_GROWTH_BYTES else 0
    return 0


def _require_meta_pages(fd: int, path: str) -> int:
    """Returns the newest transaction id. LMDB would take an empty file for a new database."""
    page_size = survey.read_page_size(os.pread(fd, OS_PAGE, 0))
    if page_size is None:
        raise CorruptStoreError(f"{path} is truncated or damaged: it does not begin with LMDB's meta page")
    metas = memoryview(os.pread(fd, 2 * page_size, 0))
    if len(metas) < 2 * page_size:
        raise CorruptStoreError(f"{path} is truncated: it has {len(metas)} bytes")
    if not all(survey.is_sound_meta(metas, page_size, turn) for turn in (0, 1)):
        raise CorruptStoreError(f"{path} is damaged in LMDB's meta pages")
    return max(survey.read_meta(metas, page_size, turn).txn_id for turn in (0, 1))


def _before_fork() -> None:
    _handles_lock.acquire()
    for handle in _handles.values():
        handle.busy.acquire()


def _release_after_fork() -> None:
    for handle in _handles.values():
        handle.busy.release()
    _handles_lock.release()


def _after_fork_in_parent() -> None:
    _release_after_fork()
    close_unowned()


def _after_fork_in_child() -> None:
    for pin in list(_pins.values()):
        pin.clear()
    for handle in _handles.values():
        handle.close()
    _release_after_fork()
    _handles.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
