"""One generation, shared by the threads and stores that opened it by one path: pinning commits, and making them."""

import fcntl
import os
import weakref
from collections.abc import Callable, Sequence

from kdstore import forking
from kdstore.errors import BusyError, CorruptStoreError, StorageError
from kdstore.interrupts import with_cleanup
from kdstore.results import Ints, Label
from kdstore.storage import survey
from kdstore.storage.commit import Commit
from kdstore.storage.committer import Pairs
from kdstore.storage.descriptor import Descriptor, identity_of, wait_until
from kdstore.storage.faults import translated
from kdstore.storage.files import DATA_FILE
from kdstore.storage.handle import Handle
from kdstore.storage.lock import replaced
from kdstore.storage.mapping import Mapping, file_size, read_start
from kdstore.storage.readers import Pin, Slots
from kdstore.storage.seal import Seal

_SIGNATURE_BYTES = 32  # the start of a meta page, which no commit changes
# The system frees a killed writer's locks one by one, so the next can have the write lock while the byte is still held.
_LONGEST_DEATH_SECONDS = 10

_environments: "weakref.WeakValueDictionary[tuple[str, tuple[int, int]], Environment]" = weakref.WeakValueDictionary()


class Environment:
    """Get one from `Environment.at`. Its files close when the last reference to it goes.

    A commit shows in its meta page before it is on disk. Until it is, its writer locks the byte of the data file
    whose offset is the commit's transaction id, and readers stay with the commit before.
    """

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)
        self.spill_folder = os.path.dirname(path)
        self.handle = handle = Handle(path)
        handle.close_with(self)
        self.retired = handle.retired
        # As much of each dictionary as was needed so far: its values by code, and their codes.
        self.dictionaries = dict[int, tuple[list[Label | None], dict[Label, int]]]()
        self._hold = handle.readers.hold
        self._mapping = Mapping.with_room_to_grow(handle.data.fd, file_size(handle.data.fd))
        self._metas = Mapping(handle.data.fd, 2 * handle.page_size)
        self._words, self._txn_id_at = self._metas.view.cast("q"), survey.txn_id_words(handle.page_size)
        self._meta_pages = [self._metas.view[at : at + survey.META_BYTES] for at in (0, handle.page_size)]
        self._signatures = [page[:_SIGNATURE_BYTES].tobytes() for page in self._meta_pages]
        self.newest: Commit | None = None

    @staticmethod
    def at(path: str) -> "Environment":
        data_path = os.path.join(path, DATA_FILE)
        with forking.postponed(), translated(path):
            environment = _environments.get((path, identity_of(os.stat(data_path))))
            if environment is None or not (environment.handle.is_open and environment._follows_its_file()):
                environment = Environment(path)
                _environments[path, environment.handle.data.identity] = environment
            return environment

    def pin(self, pin: Pin) -> Commit:
        """Pin the newest commit that is on disk. The pin must be clear."""
        snapshot = self.newest
        if snapshot is not None:
            txn_id = snapshot.txn_id
            self._hold(pin, txn_id)
            # Asked after pinning, so that a writer either sees the pin or has no use yet for these pages.
            if self._words[self._txn_id_at[~txn_id & 1]] < txn_id:
                return snapshot
        with translated(self.path):
            while (snapshot := self._try_to_pin(pin)) is None:
                pass
        return snapshot

    def addresses_for_pinning(self, txn_id: int) -> tuple[int, int, int]:
        """Return where a kernel finds its slot, if there is one, the id of the next commit, and the `retired` flag."""
        next_txn_id = self._metas.address + self._words.itemsize * self._txn_id_at[~txn_id & 1]
        return self.handle.readers.slot_for_kernels(), next_txn_id, self.handle.flag.address

    def latest(self) -> Commit:
        """Return the newest commit, for the holder of the write lock, who needs no pin."""
        self.require_unforked()
        pin = Pin()
        if (snapshot := self.pin(pin)).txn_id != (shown := self._newest_id()):
            pin.clear()
            if not wait_until(lambda: not self.handle.data.is_byte_locked(shown), _LONGEST_DEATH_SECONDS):
                raise self._intruded()
            snapshot = self.pin(pin)
        pin.clear()
        return snapshot

    def commit(
        self,
        puts: Pairs,
        deletes: Sequence[Ints] = (),
        base: Commit | None = None,
        make_seal: Callable[[Commit], Seal] | None = None,
    ) -> Commit:
        """Make one durable commit on top of `base`, deletes first, and return it. The caller holds the write lock."""
        handle, path, turn = self.handle, f"{self.path}/{DATA_FILE}", Descriptor()
        newest = (base or self.latest()).txn_id

        def commit() -> Commit:
            self.require_unforked()
            if not self.is_intact():
                raise self._damaged()
            try:
                turn.open(path, os.O_RDWR)
            except (FileNotFoundError, NotADirectoryError):
                raise replaced(os.path.dirname(self.path)) from None
            has_turn = wait_until(lambda: turn.lock_byte(newest + 1, fcntl.F_WRLCK), _LONGEST_DEATH_SECONDS)
            if not has_turn or self._newest_id() != newest:
                raise self._intruded()
            handle.committer.commit(path, newest, min([newest, *handle.pinned()]), puts, deletes)
            snapshot = self._snapshot_of(survey.read_meta(self._metas.view, handle.page_size, newest + 1))
            if make_seal is not None and isinstance(handle.readers, Slots):
                snapshot.seal = make_seal(snapshot)
                handle.readers.store_seal(snapshot.seal.pack(snapshot.meta.content))
            self.newest = snapshot
            return snapshot

        def announce() -> None:
            if turn.fd >= 0:
                turn.lock_byte(newest + 1, fcntl.F_UNLCK)
            turn.close()

        with forking.postponed(), translated(self.path):
            return with_cleanup(commit, announce)

    def is_unchanged_since(self, commit: Commit) -> bool:
        """Tell whether no later commit shows in the file, not even one whose sync failed."""
        return self.handle.is_open and self.is_intact() and self._newest_id() == commit.txn_id

    def matches(self, data_path: bytes) -> bool:
        """Tell whether the file at that path begins as this one does. A commit at that moment also gives False."""
        size = self.handle.page_size + survey.META_BYTES
        return self.is_intact() and read_start(data_path, size) == bytes(self._metas.view[:size])

    def require_uncut(self, snapshot: Commit) -> None:
        """Touching a mapped page that someone has since cut from the file would kill the process."""
        if (size := file_size(self.handle.data.fd)) < len(snapshot.data):
            raise CorruptStoreError(f"the data file is truncated: it has {size} of {len(snapshot.data)} bytes")

    def require_unforked(self) -> None:
        if not self.handle.is_open:
            raise StorageError("a write cannot go on in a forked child")

    def _newest_id(self) -> int:
        first, second = self._txn_id_at
        return max(self._words[first], self._words[second])

    def _try_to_pin(self, pin: Pin) -> Commit | None:
        """Pin the newest commit. Return None if another came between, and the caller should try again."""
        pin.clear()
        data, page_size, view = self.handle.data, self.handle.page_size, self._metas.view
        if not 0 <= (shown := self._newest_id()) < survey.MOST_COMMITS:
            raise self._damaged()
        txn_id = shown - data.is_byte_locked(shown)
        self._hold(pin, txn_id)
        meta, snapshot = survey.read_meta(view, page_size, txn_id), self.newest
        if snapshot is None or snapshot.meta != meta:
            snapshot = self._snapshot_of(meta)
            snapshot.seal = Seal.unpack(self.handle.readers.stored_seal(), meta.content)
        is_sound = meta.txn_id == txn_id and (snapshot.seal is not None or self._passes_for_newest(snapshot))
        # The commit after next overwrites this meta page, and can begin only once the next is on disk.
        if (shown > txn_id and not data.is_byte_locked(shown)) or self._newest_id() != shown:
            return None
        if not is_sound:
            raise self._damaged()
        self.newest = snapshot
        return snapshot

    def _passes_for_newest(self, snapshot: Commit) -> bool:
        """Tell whether this is truly the newer commit. One wrong bit in a transaction id can make the older look so."""
        if self.handle.is_removed():
            return True  # its pages may be cut off at any moment, and the caller will not use them
        view, page_size, successor = self._metas.view, self.handle.page_size, snapshot.txn_id + 1
        is_replaced = survey.follows(snapshot.data, survey.read_meta(view, page_size, successor), snapshot.meta)
        is_sound = survey.is_sound_meta(view, page_size, snapshot.txn_id % 2)
        return is_sound and (not is_replaced or self.handle.data.is_byte_locked(successor))

    def _snapshot_of(self, meta: survey.Meta) -> Commit:
        fd, mapping = self.handle.data.fd, self._mapping
        if mapping.capacity < (file_bytes := file_size(fd)):
            mapping = self._mapping = Mapping.with_room_to_grow(fd, file_bytes)
        return Commit(mapping, file_bytes, meta)

    def _follows_its_file(self) -> bool:
        """False if the file was tampered with, or if overlayfs has copied it away from under a reader's map."""
        if not self.is_intact():
            return False
        view = self._metas.view
        before, stored, after = bytes(view), os.pread(self.handle.data.fd, len(view), 0), bytes(view)
        return before == stored or before != after

    def is_intact(self) -> bool:
        """False if the file was cut or overwritten. Commits replace a meta page only by one with a later id."""
        newest, size = self.newest, file_size(self.handle.data.fd)
        if size < (self._metas.capacity if newest is None else len(newest.data)):
            return False
        first, second = map(bytes, self._meta_pages)
        if not (first.startswith(self._signatures[0]) and second.startswith(self._signatures[1])):
            return False
        if newest is None or (second if newest.txn_id & 1 else first) == newest.meta.content:
            return True
        return self._newest_id() > newest.txn_id

    def _intruded(self) -> BusyError:
        return BusyError(f"another writer changed {self.spill_folder} during this write, without the write lock")

    def _damaged(self) -> CorruptStoreError:
        return CorruptStoreError(f"LMDB's meta pages in {self.path} are damaged")
