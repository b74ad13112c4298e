"""Who is reading which commit, so that writers do not reuse its pages.

A reader writes its transaction id into a slot of `lock.mdb`, which every process maps. A process owns its slots by a
lock, so those of a dead process count for nothing. A user who cannot write that file locks a byte of the data file
instead. Neither way has a mutex, so a reader that is killed or stopped can hold nobody up.
"""

import fcntl
import itertools
import os
import threading
import weakref
from contextlib import suppress

import numpy as np

from kdstore.errors import BusyError
from kdstore.storage.descriptor import Descriptor, wait_until
from kdstore.storage.files import DATA_FILE, READERS_FILE
from kdstore.storage.mapping import Mapping

# The file is a row of cache lines: the signature, blocks of slots, and the seal.
_LINE_BYTES, _LINE_SLOTS, _LINES = 64, 8, 2048
TABLE_BYTES = _LINES * _LINE_BYTES
_BLOCKS = range(1, _LINES - 1)
_NEAR_BLOCKS = 64
MAX_READERS = len(_BLOCKS) * _LINE_SLOTS
_SEAL_AT = TABLE_BYTES - _LINE_BYTES
# LMDB's magic number with a version that it refuses, so that it cannot share the file with us.
_SIGNATURE = b"\xde\xc0\xef\xbekd\0\1"
BLANK_TABLE = _SIGNATURE.ljust(TABLE_BYTES, b"\0")

# Locks on the table. Whoever has it open shares the first byte, as LMDB's processes do.
_IN_USE_AT, _BLOCK_LOCKS_AT = 0, 1 << 40
_LMDB_PROCESS_LOCKS = 1, 1 << 32  # LMDB locks the byte at each of its processes' ids
# Locks on the data file: one for each pin, in the order of their transaction ids.
_PIN_LOCKS_AT, _PIN_BITS = 1 << 62, 20

_PATIENCE_SECONDS = 10  # for another process that is laying the table out


class Pin:
    """Keeps writers from reusing the pages of one commit, until it is cleared or dropped."""

    def __init__(self) -> None:
        self.claim = _Claim()
        self.clear = self.claim.clear

    def __del__(self) -> None:
        if "claim" in self.__dict__:  # Ctrl-C can cut `__init__` short
            self.claim.clear()  # if Ctrl-C ends this finaliser, the claim's own is still to come


class _Claim:
    readers: "Slots | ByteLocks | None" = None
    place = 0

    def clear(self) -> None:
        readers = self.readers
        # A forked child may drop its copy of a pin before any hook of ours has run, and the collector may have closed
        # the table in the same sweep as the pin.
        if readers is not None and readers.process == os.getpid() and readers.if_alive() is not None:
            readers.release(self)

    __del__ = clear


class Slots:
    """The reader table, for a process that may write to it."""

    def __init__(self, folder: str) -> None:
        self.process, self._folder, path = os.getpid(), folder, os.path.join(folder, READERS_FILE)
        self.if_alive = weakref.ref(self)
        self.file = Descriptor().open(path, os.O_RDWR | os.O_CREAT)
        try:
            if not wait_until(self._join, _PATIENCE_SECONDS):
                raise BusyError(f"another process has kept {path} to itself for {_PATIENCE_SECONDS} s")
        except BaseException:
            self.file.close()  # now, and not when the traceback goes
            raise
        # Through another descriptor, since a forked child's copy of a map would keep the locks alive.
        mapped = Descriptor().open(path, os.O_RDWR)
        self._mapping = Mapping(mapped.fd, TABLE_BYTES, writable=True)
        self._slots = self._mapping.view.cast("q")
        self._all_slots = np.frombuffer(self._slots, np.int64)[:-_LINE_SLOTS]
        self._free: list[int] = []
        self._own_blocks: set[int] = set()
        self._kernel_slot = 0
        self._claiming = threading.RLock()  # threads share the descriptor, and so its locks

    def take_alone(self) -> bool:
        """Keep other processes from opening the store. Returns False if one has it open."""
        return self.file.lock_byte(_IN_USE_AT, fcntl.F_WRLCK)

    def hold(self, pin: Pin, txn_id: int) -> None:
        slot = self._take_slot()
        pin.claim.place, pin.claim.readers = slot, self
        self._slots[slot] = txn_id + 1

    def release(self, claim: _Claim) -> None:
        claim.readers, self._slots[claim.place] = None, 0
        self._free.append(claim.place)

    def is_idle(self) -> bool:
        """Tell whether this process uses none of its slots."""
        has_idle_kernel_slot = self._kernel_slot > 0 and self._slots[self._kernel_slot] == 0
        return len(self._free) + has_idle_kernel_slot == len(self._own_blocks) * _LINE_SLOTS

    def slot_for_kernels(self) -> int:
        """Return the address of the slot in which kernels pin, one at a time; or 0 if the table is full."""
        if not self._kernel_slot:
            with self._claiming, suppress(BusyError):
                self._kernel_slot = self._kernel_slot or self._take_slot()
        return self._kernel_slot and self._mapping.address + self._slots.itemsize * self._kernel_slot

    def pinned(self) -> list[int]:
        """Return the transaction id that each live reader holds, and clear the slots of dead ones."""
        # Blocks are taken from the front, so the rest of the table is seldom worth reading.
        far = _BLOCK_LOCKS_AT + _NEAR_BLOCKS * _LINE_BYTES, _BLOCK_LOCKS_AT + TABLE_BYTES
        is_near = max(self._own_blocks, default=0) < _NEAR_BLOCKS and self.file.find_lock(*far) is None
        in_use = self._all_slots[: _NEAR_BLOCKS * _LINE_SLOTS] if is_near else self._all_slots
        slots = (in_use != 0).nonzero()[0].tolist()[1:]  # the first word is the signature
        with self._claiming:
            for block in {slot // _LINE_SLOTS for slot in slots}:
                if self._take(block):
                    self.file.lock_byte(_BLOCK_LOCKS_AT + block * _LINE_BYTES, fcntl.F_UNLCK)
        return [held - 1 for slot in slots if (held := self._slots[slot])]

    def stored_seal(self) -> bytes:
        return bytes(self._mapping.view[_SEAL_AT:])

    def store_seal(self, packed: bytes) -> None:
        self._mapping.view[_SEAL_AT : _SEAL_AT + len(packed)] = packed

    def _join(self) -> bool:
        """Mark the table as in use, and lay it out anew if it is not ours. Returns False if that must wait."""
        if self.file.lock_byte(_IN_USE_AT, fcntl.F_RDLCK) and _is_ours(self.file):
            return True
        self.file.lock_byte(_IN_USE_AT, fcntl.F_UNLCK)
        _require_no_lmdb(self.file, self._folder)
        if not self.take_alone():
            return False
        if not _is_ours(self.file):
            # In full, since a store into an unallocated page of a map is fatal on a full disk.
            with open(self.file.fd, "wb", closefd=False) as table:
                table.write(BLANK_TABLE)
        return self.file.lock_byte(_IN_USE_AT, fcntl.F_RDLCK)

    def _take_slot(self) -> int:
        try:
            return self._free.pop()
        except IndexError:
            return self._claim_block()

    def _claim_block(self) -> int:
        """Return the first slot of a new block, and list the others as free."""
        with self._claiming:
            for block in _BLOCKS:
                if self._take(block):
                    self._own_blocks.add(block)
                    self._free.extend(range(block * _LINE_SLOTS + 1, (block + 1) * _LINE_SLOTS))
                    return block * _LINE_SLOTS
        raise _too_many_readers(self._folder)

    def _take(self, block: int) -> bool:
        """Lock and clear a block, unless a live process owns it."""
        if block in self._own_blocks or not self.file.lock_byte(_BLOCK_LOCKS_AT + block * _LINE_BYTES, fcntl.F_WRLCK):
            return False
        self._all_slots[block * _LINE_SLOTS : (block + 1) * _LINE_SLOTS] = 0
        return True


class ByteLocks:
    """Stands in for the reader table, for a process that may not write to it."""

    def __init__(self, folder: str) -> None:
        self.process, self._table = os.getpid(), os.path.join(folder, READERS_FILE)
        self.if_alive = weakref.ref(self)
        self.file = Descriptor().open(os.path.join(folder, DATA_FILE))
        # Even, so that no two locks of one descriptor touch and merge. Random, so that processes seldom share one.
        self._numbers = itertools.count(2 * int.from_bytes(os.urandom(4)), 2)
        self._held: dict[int, int] = {}  # for each byte, the claim that has it
        with suppress(FileNotFoundError, PermissionError):
            _require_no_lmdb(table := Descriptor().open(self._table), folder)
            if _is_ours(table) and table.lock_byte(_IN_USE_AT, fcntl.F_RDLCK):
                self._in_use = table

    def hold(self, pin: Pin, txn_id: int) -> None:
        for number in itertools.islice(self._numbers, 1 << _PIN_BITS):
            place = _PIN_LOCKS_AT + (txn_id << _PIN_BITS) + number % (1 << _PIN_BITS)
            if self._held.setdefault(place, id(pin.claim)) == id(pin.claim):
                break
        else:
            raise _too_many_readers(os.path.dirname(self._table))
        pin.claim.place, pin.claim.readers = place, self
        self.file.lock_byte(place, fcntl.F_RDLCK)

    def release(self, claim: _Claim) -> None:
        self.file.lock_byte(claim.place, fcntl.F_UNLCK)
        claim.readers = None
        del self._held[claim.place]

    def is_idle(self) -> bool:
        return True

    def slot_for_kernels(self) -> int:
        return 0

    def pinned(self) -> list[int]:
        """Return the transaction id that each live reader with a slot holds."""
        with suppress(FileNotFoundError, PermissionError):
            table = Descriptor().open(self._table)
            slots = np.frombuffer(os.pread(table.fd, _SEAL_AT, 0).ljust(_SEAL_AT, b"\0"), np.int64)
            owned = [at - _BLOCK_LOCKS_AT for at in table.locked_bytes(_BLOCK_LOCKS_AT, _BLOCK_LOCKS_AT + _SEAL_AT)]
            return [held - 1 for at in owned for held in slots[at // 8 :][:_LINE_SLOTS].tolist() if held]
        return []

    def stored_seal(self) -> bytes:
        with suppress(FileNotFoundError, PermissionError):
            table = Descriptor().open(self._table)
            return os.pread(table.fd, _LINE_BYTES, _SEAL_AT)
        return b""


def pinned_by_locks(data: Descriptor) -> list[int]:
    """Return the transaction id that each reader without a slot holds."""
    return [at - _PIN_LOCKS_AT >> _PIN_BITS for at in data.locked_bytes(_PIN_LOCKS_AT, 2**63 - 1)]


def _is_ours(table: Descriptor) -> bool:
    has_signature = os.pread(table.fd, _LINE_BYTES, 0) == BLANK_TABLE[:_LINE_BYTES]
    return has_signature and os.fstat(table.fd).st_size >= TABLE_BYTES


def _too_many_readers(folder: str) -> BusyError:
    return BusyError(f"{folder} has too many readers at once: close some snapshots or iterators")


def _require_no_lmdb(table: Descriptor, folder: str) -> None:
    if any(table.locked_bytes(*_LMDB_PROCESS_LOCKS)):
        raise BusyError(f"kdstore 0.1 or another LMDB program has {os.path.dirname(folder)} open: stop that first")
