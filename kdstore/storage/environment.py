"""One generation's LMDB environment, shared by a process's stores and threads: pinning and committing."""

import fcntl
import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import lmdb

from kdstore.errors import CorruptStoreError, StorageError
from kdstore.results import Ints, Label
from kdstore.storage import keys, survey
from kdstore.storage.faults import translated
from kdstore.storage.files import WRITE_LOCK_FILE
from kdstore.storage.handle import Handle, Pin, close_unowned, shared_handle
from kdstore.storage.lock import FileLock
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
        with translated(path), shared_handle(path, create) as handle:
            environment: Environment | None = handle.owner()
            if environment is None:
                environment = Environment(path, handle)
                handle.owner = weakref.ref(environment)
                weakref.finalize(environment, close_unowned).atexit = False
            environment.path = path  # the store may have been renamed since it was first opened
            environment.require_uncut()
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
        except lmdb.Error:
            pin.clear()
            self._recover()
            return None
        pin.clear()
        with handle.busy:
            return None

    def latest(self, pin: Pin | None = None) -> Snapshot:
        """The newest commit, for the holder of the write lock, who needs a pin only while committing."""
        if pin is not None and self.handle.is_open:
            with translated(self.path):
                self.handle.grow_map_ahead()
        held = Pin() if pin is None else pin
        snapshot = self._pin_for_writer(held)
        if survey.has_successor(snapshot.data, snapshot.meta):
            # Its writer died before announcing it. LMDB adopts it when a write begins, and would put ours on top.
            held.clear()
            self.commit([])
            snapshot = self._pin_for_writer(held)
        if pin is None:
            held.clear()
        return snapshot

    def commit(self, puts: Iterable[tuple[bytes, Any]], deletes: Sequence[Ints] = ()) -> None:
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

    def require_uncut(self) -> None:
        """Touching a mapped page that someone has since cut from the file would kill the process."""
        if (newest := self._newest) is not None:
            with translated(self.path):
                size = os.fstat(self.handle.fd).st_size
            if size < len(newest.data):
                raise CorruptStoreError(f"the data file is truncated: it has {size} of {len(newest.data)} bytes")

    def _pin_for_writer(self, pin: Pin) -> Snapshot:
        while (snapshot := self.pin(pin)) is None:
            if not self.handle.is_open:
                raise StorageError("a write cannot go on in a forked child")
        return snapshot

    def _read_snapshot(self, pin: Pin) -> Snapshot | None:
        txn_id, page_size = pin[-1].id(), self.handle.page_size
        with translated(self.path):
            file_bytes = os.fstat(self.handle.fd).st_size
            mapping = self._mapping
            if mapping is None or mapping.capacity < file_bytes:
                mapping = self._mapping = Mapping(self.handle.fd, file_bytes)
        meta = survey.read_meta(mapping.view, page_size, txn_id)
        # The commit after next overwrites this meta page, so it was whole if not even the next has landed.
        pin.extend(islice(self._transactions, 1))
        if pin[-1].id() != txn_id:
            pin.clear()
            return None
        del pin[-1]
        if meta.txn_id != txn_id:
            raise CorruptStoreError(f"LMDB's meta page in {self.path} is damaged")
        self._newest = snapshot = Snapshot(mapping, file_bytes, meta, is_first=self._newest is None)
        return snapshot

    def _recover(self) -> None:
        """Remove the cause of a failed pin, or raise it."""
        handle = self.handle
        with handle.busy, translated(self.path):
            if not handle.is_open:
                return
            try:
                handle.lmdb.begin()  # succeeds if another thread has grown the map meanwhile
            except lmdb.MapResizedError:
                handle.grow_map()
            except lmdb.ReadersFullError:
                if not handle.lmdb.reader_check():
                    raise

    def _hold_off_writers(self, pin: Pin) -> None:
        """Without leave to write LMDB's reader table, only the write lock keeps a snapshot whole."""
        with translated(self.path), suppress(FileNotFoundError):
            pin.append(FileLock(os.path.join(os.path.dirname(self.path), WRITE_LOCK_FILE)))
            pin[-1].acquire(fcntl.LOCK_SH)
