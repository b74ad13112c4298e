"""Stands in for LMDB's file in a store that has no directory. The keys and values are the same.

Each value is a `bytes` of its own, and a commit lists their addresses. All of memory stands for the mapped file.
"""

import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from kdstore import forking
from kdstore.jit.structs import address_of, bytes_at
from kdstore.results import Ints, Label
from kdstore.storage import btree, keys
from kdstore.storage.commit import Commit, Listing, new_serial
from kdstore.storage.environment import Environment
from kdstore.storage.header import Header
from kdstore.storage.readers import Pin

IN_MEMORY = ":memory:"

_START = 8  # the address that offsets count from, since a pointer cannot be 0
_CONTENT_AT = bytes.__basicsize__ - 1 - _START
_NOTHING = Listing(np.array([keys.MAX_ID]), np.array([[btree.ABSENT, 0]]))


class _AllOfMemory:
    address, serial, view = _START, 1, bytes_at(_START, 2**59)

    def reading_ahead(self, wanted: bool = True) -> AbstractContextManager[None]:
        return nullcontext()


class MemoryCommit(Commit):
    """It keeps its values alive, so a reader needs no pin."""

    listing: Listing
    mapping: Any = _AllOfMemory()
    data = _AllOfMemory.view

    def __init__(self, txn_id: int, listing: Listing, values: dict[int, bytes]) -> None:
        self.txn_id, self.listing, self.serial, self.is_ours = txn_id, listing, new_serial(), False
        self.values = values  # by offset; all commits share them
        # The next commit puts here the values that it replaces, and then its own list.
        self.replaced: list[object] = []

    def read_header(self) -> Header:
        return Header.unpack(self.document(keys.HEADER))

    def sizes(self) -> tuple[int, int]:
        return (size := int(self.listing.places[:, 1].sum())), size

    def seek(self, key: int) -> tuple[int, int, int]:
        index = self.listing.keys.searchsorted(key)
        at, length = self.listing.places[index].tolist()
        return self.listing.keys.item(index), at, length


class _Handle:
    is_open = True

    def __init__(self) -> None:
        self.commits: weakref.WeakSet[MemoryCommit] = weakref.WeakSet()  # those before the newest

    def pinned(self) -> list[int]:
        return [commit.txn_id for commit in self.commits]


class MemoryEnvironment(Environment):
    newest: MemoryCommit
    handle: Any
    path = os.path.join(os.devnull, "generation", IN_MEMORY)  # so that a backup finds no owner or mode to copy

    def __init__(self, newest: MemoryCommit | None = None) -> None:
        self.newest, self.handle = newest or MemoryCommit(0, _NOTHING, {}), _Handle()
        self.dictionaries = dict[int, tuple[list[Label | None], dict[Label, int]]]()
        self._words_for_pinning = np.zeros(2, np.int64)

    @property
    def spill_folder(self) -> str:  # type: ignore[override]
        return tempfile.gettempdir()

    def pin(self, pin: Pin) -> Commit:
        return self.newest

    def addresses_for_pinning(self, txn_id: int) -> tuple[int, int, int]:
        """Give kernels a slot, and a zero that says that their commit is the newest: their caller has seen to that."""
        slot = address_of(self._words_for_pinning)
        return slot, slot + self._words_for_pinning.itemsize, slot + self._words_for_pinning.itemsize

    def store(self, new_keys: Ints, values: list[bytes], deletes: Sequence[Ints] = ()) -> Commit:
        """Make one commit, deletes first. No key may be given twice."""
        self.require_unforked()
        before = self.newest
        places = np.array([list(map(id, values)), list(map(len, values))], np.int64).T
        places[:, 0] += _CONTENT_AT
        listing, replaced = _changed(before.listing, new_keys, places, deletes)
        commit = MemoryCommit(before.txn_id + 1, listing, before.values)
        # In this order, so that Ctrl-C can at worst keep some values for too long.
        with forking.postponed():
            commit.values.update(zip(places[:, 0].tolist(), values, strict=True))
            before.replaced.append(commit.replaced)
            self.newest = commit
            before.replaced += map(commit.values.pop, replaced.tolist())
            self.handle.commits.add(before)
        return commit

    def is_unchanged_since(self, commit: Commit) -> bool:
        return self.newest is commit

    def require_uncut(self, snapshot: Commit) -> None:
        pass

    def _newest_id(self) -> int:
        return self.newest.txn_id


def _changed(old: Listing, new_keys: Ints, places: Ints, deletes: Sequence[Ints]) -> tuple[Listing, Ints]:
    """Return the listing after a commit, and the offsets of the values that it no longer has."""
    touched, is_gone, order = np.concatenate((new_keys, *deletes)), np.zeros(len(old.keys), bool), new_keys.argsort()
    found = old.keys.searchsorted(touched)
    is_gone[found[old.keys[found] == touched]] = True
    kept = np.flatnonzero(~is_gone)
    all_keys = np.concatenate((old.keys[kept], new_keys[order]))
    merged = all_keys.argsort(kind="stable")  # which merges two sorted runs in one pass
    rows = np.concatenate((kept, len(old.keys) + order))[merged]
    return Listing(all_keys[merged], np.concatenate((old.places, places)).take(rows, axis=0)), old.places[is_gone, 0]
