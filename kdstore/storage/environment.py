"""One generation's LMDB environment, shared by a process's stores and threads: pinning and committing."""

import fcntl
import os
import weakref
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import lmdb

from kdstore.errors import CorruptStoreError, StorageError
from kdstore.results import Ints, Label
from kdstore.storage import btree, keys
from kdstore.storage.faults import translated
from kdstore.storage.handle import DATA_FILE, Handle, Pin, handles, handles_lock
from kdstore.storage.lock import WRITE_LOCK_FILE, FileLock
from kdstore.storage.mapping import Mapping
from kdstore.storage.snapshot import Snapshot


class Environment:
    """Get one from `Environment.at`. Its files close when the last reference to it goes."""

    def __init__(self, path: str, handle: Handle) -> None:
        self.path = path
        self.handle = handle
        self.retired = handle.retired  # one byte, shared by all processes: nonzero means "read the pointer"
        self.labels: list[Label | None] = [None]  # by code: as much of the dictionary as was needed so far
        self.label_codes: dict[Label, int] = {}
        self._transactions = iter(handle.lmdb.begin, None)
        self._mapping: Mapping | None = None
        self._newest: Snapshot | None = None

    @staticmethod
    def at(path: str, *, create: bool = False) -> "Environment":
        with handles_lock, translated(path):
            status = os.stat(os.path.join(path, DATA_FILE))
            identity = status.st_dev, status.st_ino
            handle = handles.get(identity) or Handle(path, create)
            environment: Environment | None = handle.owner()
            if environment is None:
                environment = Environment(path, handle)
                handle.owner = weakref.ref(environment)
                handles[identity] = handle
                weakref.finalize(environment, _close_if_unowned, identity).atexit = False
            return environment

    def pin(self, pin: Pin) -> Snapshot | None:
        """Pin the newest commit. None means: try again, since the map grew or the process was forked."""
        handle = self.handle
        try:
            if not handle.writable:
                self._hold_off_writers(pin)
            # Begun and stored in one C call, so that no fork can find the transaction on a thread's stack.
            pin.extend(islice(self._transactions, 1))
            if not handle.growing:
                snapshot = self._newest
                if snapshot is not None and snapshot.txn_id == pin[-1].id():
                    return snapshot
                return self._read_snapshot(pin)
        except lmdb.Error as error:
            pin.clear()
            self._recover(error)
        pin.clear()
        with handle.busy:
            return None

    def latest(self, pin: Pin | None = None) -> Snapshot:
        """The newest commit, for the holder of the write lock, who needs a pin only while committing."""
        held = Pin() if pin is None else pin
        while (snapshot := self.pin(held)) is None:
            if not self.handle.is_open:
                raise StorageError("a write cannot go on in a forked child")
        if pin is None:
            held.clear()
        return snapshot

    def commit(self, puts: Sequence[tuple[bytes, Any]], deletes: Sequence[Ints] = ()) -> None:
        """One durable LMDB transaction, deletes first. The caller holds the write lock."""
        handle = self.handle
        with handle.busy, translated(self.path):
            handle.lmdb.reader_check()
            while True:
                try:
                    with handle.lmdb.begin(write=True) as txn:
                        for key in chain.from_iterable(map(keys.encode_all, deletes)):
                            txn.delete(key)
                        txn.cursor().putmulti(puts)
                    return
                except (lmdb.MapFullError, lmdb.MapResizedError):
                    handle.grow_map()

    def _read_snapshot(self, pin: Pin) -> Snapshot | None:
        txn_id, page_size = pin[-1].id(), self.handle.page_size
        with translated(self.path):
            file_bytes = os.fstat(self.handle.fd).st_size
            mapping = self._mapping
            if mapping is None or mapping.capacity < file_bytes:
                mapping = self._mapping = Mapping(self.handle.fd, file_bytes)
        meta = btree.read_meta(mapping.view, page_size, txn_id)
        # The commit after next overwrites this meta page, so it was whole if not even the next has landed.
        pin.extend(islice(self._transactions, 1))
        if pin[-1].id() != txn_id:
            pin.clear()
            return None
        del pin[-1]
        if meta.txn_id != txn_id:
            raise CorruptStoreError(f"LMDB's meta page in {self.path} is damaged")
        self._newest = snapshot = Snapshot(mapping, file_bytes, meta)
        return snapshot

    def _recover(self, error: lmdb.Error) -> None:
        """Remove the cause of a failed pin, or raise it."""
        handle = self.handle
        with handle.busy, translated(self.path):
            if not handle.is_open:
                return
            if isinstance(error, lmdb.MapResizedError):
                handle.grow_map()
            elif isinstance(error, lmdb.ReadersFullError) and handle.lmdb.reader_check():
                return
            else:
                handle.lmdb.begin()  # succeeds if the cause was another thread that grew the map

    def _hold_off_writers(self, pin: Pin) -> None:
        """Without leave to write LMDB's reader table, only the write lock keeps a snapshot whole."""
        with translated(self.path):
            pin.append(FileLock(os.path.join(os.path.dirname(self.path), WRITE_LOCK_FILE)))
            pin[-1].acquire(fcntl.LOCK_SH)


def _close_if_unowned(identity: tuple[int, int]) -> None:
    with handles_lock:
        if identity in handles and handles[identity].owner() is None:
            handles.pop(identity).close()
