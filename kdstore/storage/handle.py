"""The open files of one LMDB environment: opening them, growing the map, and closing them around a fork."""

import mmap
import os
import resource
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import lmdb

from kdstore.errors import CorruptStoreError, StorageError
from kdstore.storage import btree
from kdstore.storage.layout import OS_PAGE

DATA_FILE = "data.mdb"
READERS_FILE = "lock.mdb"
RETIRED_FILE = "retired"
MAX_READERS = 2046
READERS_FILE_BYTES = (MAX_READERS + 2) * 64
# Address space costs nothing, but a process has room for only 500 maps of this size.
MAP_BYTES = 256 << 30

# LMDB's locks belong to the process, so it must open each data file once. Keys are (device, inode).
handles: dict[tuple[int, int], "Handle"] = {}
handles_lock = threading.RLock()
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
        self.path = path
        self.owner: Callable[[], Any] = lambda: None
        self.busy = threading.RLock()  # held during any LMDB call that a fork must not interrupt
        self.growing = False
        data_path, readers_path = os.path.join(path, DATA_FILE), os.path.join(path, READERS_FILE)
        with open(os.path.join(path, RETIRED_FILE), "rb") as flag:
            if os.fstat(flag.fileno()).st_size != 1:
                raise CorruptStoreError(f"{flag.name} is damaged: it should hold one byte")
            self.retired = mmap.mmap(flag.fileno(), 1, access=mmap.ACCESS_READ)
        self.fd = os.open(data_path, os.O_RDONLY)
        try:
            if not create:
                _require_meta_pages(self.fd, data_path)
            needed = data_path, readers_path if os.path.exists(readers_path) else path
            self.writable = all(os.access(name, os.W_OK, effective_ids=True) for name in needed)
            self.lmdb = self._open_lmdb()
        except BaseException:
            os.close(self.fd)
            raise
        self.page_size: int = self.lmdb.stat()["psize"]
        self.is_open = True

    def readers(self) -> list[tuple[int, int]]:
        """The process id and the pinned transaction id of each live reader."""
        with self.busy:
            self.lmdb.reader_check()
            rows = [line.split() for line in self.lmdb.readers().splitlines()]
        return [(int(row[0]), int(row[2])) for row in rows if len(row) == 3 and row[2].isdigit()]

    def grow_map(self) -> None:
        """Resizing ends every read transaction in the process, so hold off new ones and wait for the rest."""
        with self.busy:
            self.growing = True
            try:
                deadline = time.monotonic() + 10
                while any(pid == os.getpid() for pid, _ in self.readers()):
                    if time.monotonic() > deadline:
                        raise StorageError(f"{self.path} cannot grow until open snapshots and iterators close")
                    time.sleep(0.001)
                self.lmdb.set_mapsize(self._map_bytes(2 * self.lmdb.info()["map_size"]))
            finally:
                self.growing = False

    def close(self) -> None:
        self.is_open = False
        self.lmdb.close()
        os.close(self.fd)

    def _open_lmdb(self) -> lmdb.Environment:
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        map_bytes = MAP_BYTES if limit == resource.RLIM_INFINITY else min(MAP_BYTES, limit // 32)
        for delay in (0.001, 0.01, 0.1, 0.2):
            try:
                return self._try_open(map_bytes)
            except lmdb.MemoryError:
                map_bytes //= 16
            except (lmdb.LockError, lmdb.InvalidParameterError, lmdb.InvalidError):
                time.sleep(delay)  # another process was opening or closing the environment
        return self._try_open(map_bytes)

    def _try_open(self, map_bytes: int) -> lmdb.Environment:
        return lmdb.open(
            self.path,
            map_size=self._map_bytes(map_bytes),
            readonly=not self.writable,
            lock=self.writable,
            create=False,
            mode=0o666,
            readahead=False,
            max_readers=MAX_READERS,
            lib_version=0,
        )

    def _map_bytes(self, wanted: int) -> int:
        return max(wanted, 2 * os.fstat(self.fd).st_size) // mmap.PAGESIZE * mmap.PAGESIZE


def _require_meta_pages(fd: int, path: str) -> None:
    """LMDB takes an empty file for a new database, and trusts the page size and the last page that it reads."""
    first = os.pread(fd, OS_PAGE, 0)
    page_size = btree.read_page_size(first)
    if not btree.is_page_size(page_size):
        raise CorruptStoreError(f"{path} is truncated or damaged: it does not begin with LMDB's meta page")
    metas = memoryview(os.pread(fd, 2 * page_size, 0))
    if len(metas) < 2 * page_size:
        raise CorruptStoreError(f"{path} is truncated: it has {len(metas)} bytes")
    last_pages = [btree.read_meta(metas, page_size, turn).last_page for turn in (0, 1)]
    if btree.read_page_size(metas[page_size:]) != page_size or not all(0 <= n < 2**33 for n in last_pages):
        raise CorruptStoreError(f"{path} is damaged in LMDB's meta pages")


def _before_fork() -> None:
    handles_lock.acquire()
    for handle in list(handles.values()):
        handle.busy.acquire()


def _after_fork() -> None:
    for handle in list(handles.values()):
        handle.busy.release()
    handles_lock.release()


def _after_fork_in_child() -> None:
    _after_fork()
    for pin in list(_pins.values()):
        pin.clear()
    while handles:
        handles.popitem()[1].close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
