"""The only use of LMDB itself: to make one commit, for the holder of the write lock.

Each process gives LMDB a lock file of its own, so no process can leave one of LMDB's mutexes locked for another. Before
a commit, it tells LMDB what LMDB would have read in a shared one: the newest commit, and the oldest that is being read.
"""

import mmap
import os
import struct
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any

import lmdb

from kdstore import forking
from kdstore.errors import StorageError
from kdstore.results import Ints
from kdstore.storage import keys
from kdstore.storage.descriptor import Descriptor
from kdstore.storage.files import DATA_FILE, write_file
from kdstore.storage.lock import replaced
from kdstore.storage.mapping import Mapping, file_size

Pairs = Iterable[tuple[bytes, Any]]

_LOCK_FILE_BYTES = 1024
# In LMDB's lock file, after a mutex whose size depends on the platform: the newest commit, and the slots in use.
_ANNOUNCEMENT = struct.Struct("qI")
_LEAST_ROOM_TO_GROW_BYTES = 32 << 20

# py-lmdb lets a process open a data file once. Keys are (device, inode).
_open_environments: "weakref.WeakValueDictionary[tuple[int, int], lmdb.Environment]" = weakref.WeakValueDictionary()


class Committer:
    def __init__(self, data: Descriptor) -> None:
        self._data, self._identity = data, data.identity
        self._lmdb: lmdb.Environment | None = None
        self._map_bytes = 0

    def commit(self, path: str, newest: int, oldest: int, puts: Pairs, deletes: Sequence[Ints]) -> None:
        """Make one durable commit on top of `newest`, deletes first, and leave the pages of `oldest` alone."""
        wanted = file_size(self._data.fd)
        while True:
            try:
                if wanted > self._map_bytes or self._lmdb is not _open_environments.get(self._identity):
                    self._open(path, wanted + max(wanted // 2, _LEAST_ROOM_TO_GROW_BYTES))
                return self._transact(newest, oldest, puts, deletes)
            except (lmdb.MapFullError, lmdb.MapResizedError):
                wanted = 2 * self._map_bytes
            except BaseException:
                self.close()  # which also ends a transaction that Ctrl-C has left open
                raise

    def close(self) -> None:
        self._map_bytes = 0
        if self._lmdb is not None:
            with forking.postponed():  # a child would wait for ever for this close to end
                self._lmdb.close()
                if _open_environments.get(self._identity) is self._lmdb:
                    del _open_environments[self._identity]
            self._lmdb = None

    def _transact(self, newest: int, oldest: int, puts: Pairs, deletes: Sequence[Ints]) -> None:
        reading = self._begin(oldest, write=False) if oldest < newest else nullcontext()
        with reading, self._begin(newest, write=True) as txn:
            for key in chain.from_iterable(map(keys.encode_all, deletes)):
                txn.delete(key)
            txn.cursor().putmulti(puts)

    def _begin(self, txn_id: int, write: bool) -> lmdb.Transaction:
        assert self._lmdb is not None
        self._announced[0] = txn_id
        txn = self._lmdb.begin(write=write)
        if txn.id() != txn_id + write:
            raise _unknown_build()
        return txn

    def _open(self, path: str, map_bytes: int) -> None:
        self.close()
        if (other := _open_environments.pop(self._identity, None)) is not None:
            other.close()
        folder = os.path.dirname(path)
        self._require_at(path)
        # LMDB puts its lock file beside the path that it is given.
        if os.access(folder, os.W_OK, effective_ids=True):
            self._lmdb = self._open_privately(path, map_bytes)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                os.symlink(path, link := os.path.join(scratch, DATA_FILE))
                self._lmdb = self._open_privately(link, map_bytes)
        _open_environments[self._identity] = self._lmdb
        self._require_at(path)
        announcement, content = (self._lmdb.info()["last_txnid"], 1), self._lock_file.view
        places = range(8, _LOCK_FILE_BYTES - _ANNOUNCEMENT.size, 8)
        at = next((at for at in places if _ANNOUNCEMENT.unpack_from(content, at) == announcement), None)
        if at is None:
            raise _unknown_build()
        self._announced = content[at:].cast("q")
        self._map_bytes = map_bytes

    def _open_privately(self, path: str, map_bytes: int) -> lmdb.Environment:
        lock_path = f"{path}-lock"
        try:
            _remove(lock_path)  # a killed writer's
            # In full, since a store into an unallocated page of a map is fatal on a full disk.
            write_file(lock_path, bytes(_LOCK_FILE_BYTES), sync=False)
            lock_file = Descriptor().open(lock_path, os.O_RDWR)
            self._lock_file = Mapping(lock_file.fd, _LOCK_FILE_BYTES, writable=True)
            return lmdb.open(
                path,
                subdir=False,
                map_size=-(-map_bytes // mmap.PAGESIZE) * mmap.PAGESIZE,
                mode=0o600,
                readahead=False,
                max_readers=1,
                max_spare_txns=0,
                lib_version=0,
            )
        finally:
            _remove(lock_path)

    def _require_at(self, path: str) -> None:
        """LMDB opens by path, and must not get another store's file."""
        if not self._data.is_at(path):
            raise replaced(os.path.dirname(os.path.dirname(path)))


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _unknown_build() -> StorageError:
    return StorageError(f"this build of lmdb {lmdb.__version__} has a lock file that kdstore does not know")


def _close_all() -> None:
    for environment in list(_open_environments.values()):
        environment.close()
    _open_environments.clear()


forking.in_every_child(_close_all)
