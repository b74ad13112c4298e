"""Finds the values in a damaged data file, without LMDB, and judges which of them are current.

The file also holds values that commits have replaced, with checksums that are still right. A value counts as
current if it is not on a free page, and either LMDB's index leads to it or the whole free list could be read.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from kdstore.admin.inspection import entry_for, head_at
from kdstore.errors import CorruptStoreError
from kdstore.pages import audit
from kdstore.pages.page import RECORD_BLOCK, key_of
from kdstore.pages.pager import is_sound_value
from kdstore.pages.reader import DamagedPageError, take_reader
from kdstore.pages.rows import Rows
from kdstore.records import table
from kdstore.results import Array
from kdstore.storage import btree, documents, keys, survey
from kdstore.storage.commit import Commit
from kdstore.storage.faults import translated
from kdstore.storage.files import DATA_FILE, SETTINGS_FILE
from kdstore.storage.header import MAX_CODE, Header
from kdstore.storage.layout import LMDB_HEADER, OS_PAGE
from kdstore.storage.mapping import Mapping
from kdstore.tree.walk import rows_of

_VALUE = np.dtype([("key", np.int64), ("at", np.int64), ("length", np.int64)])
# How far a value can be trusted. The last two count as current.
_FREE, _UNKNOWN, _IN_USE, _INDEXED = range(4)


class DamagedFile:
    def __init__(self, generation: str) -> None:
        self.faults: list[str] = []
        data_path = os.path.join(generation, DATA_FILE)
        with translated(data_path), open(data_path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            mapping = Mapping.with_room_to_grow(file.fileno(), size)
        meta, self.is_newest = _newest_meta(mapping.view[:size])
        if not self.is_newest:
            self.faults.append("LMDB's meta pages are damaged, so the last commit may be missing")
        self.snapshot = Commit(mapping, size, meta)
        self.snapshot.free_list = audit.UNKNOWN  # this class judges what is free
        self._data, self._page_size = self.snapshot.data, meta.page_size
        self._indexed = np.fromiter(survey.values(self._data, meta.page_size, meta.root, self.faults.append), _VALUE)
        self._values = np.unique(np.concatenate((self._indexed, np.fromiter(self._values_in_any_leaf(), _VALUE))))
        self._keys = self._values["key"].copy()
        self._is_free, self._knows_all_free = self._read_free_list()
        stored = self.document(keys.HEADER, only_current=True)
        self.header = self.snapshot.header = _settings_in(generation) if stored is None else Header.unpack(stored)
        self.count = None if stored is None else self.header.count
        self.reader = take_reader(self.header.layout).attach(None, self.snapshot)  # type: ignore[arg-type]
        self._blocks = self._find_blocks()

    def document(self, key: int, only_current: bool) -> bytes | None:
        """Return the current copy, or else the longest: a dictionary's chunk only grows."""
        copies = self._values[self._keys.searchsorted(key) : self._keys.searchsorted(key, "right")]
        for trust, length, at in sorted(zip(self._trust(copies), copies["length"], copies["at"], strict=True))[::-1]:
            if trust >= _IN_USE or not only_current:
                with suppress(CorruptStoreError):
                    return documents.unseal(key, self._data[at : at + length])
        self.faults.append(f"{keys.describe(key)} is damaged or missing")
        return None

    def blocks(self, current: bool) -> Iterator[tuple[Rows, int, int]]:
        """Yield the records of each block that is current, or that may be, and the range of ids that it covers."""
        if not current and self._knows_all_free:
            return  # the others are known to be replaced
        trust = self._trust(self._blocks)
        chosen = (trust >= _IN_USE) == current
        blocks = self._blocks[chosen]
        firsts, lasts = self._first_ids(blocks["at"]), blocks["key"] - keys.RECORDS
        # Blocks split as a store grows, so of those that overlap, the narrowest is likely to be the newest.
        order = np.lexsort((firsts if current else lasts - firsts, -trust[chosen]))
        for at, first, last in zip(
            blocks["at"][order].tolist(), firsts[order].tolist(), lasts[order].tolist(), strict=True
        ):
            yield self._block(at), first, last

    def leaves(self) -> Iterator[Rows]:
        """Yield the records of each current leaf."""
        layout, last_page = self.header.layout, keys.LAST_PAGE if self.count is None else self.header.next_page - 1
        pages = self._indexed[(self._indexed["key"] >= keys.FIRST_PAGE) & (self._indexed["key"] <= last_page)]
        for key, at, length in pages[self._trust(pages) == _INDEXED].tolist():
            if not is_sound_value(self.reader.pager, key, at, length):
                self.faults.append(f"{keys.describe(key)} is damaged")
            elif (entry := entry_for(self.snapshot, key, at))["height"] == 0:
                with suppress(DamagedPageError):
                    rows = self._leaf(entry)
                    yield Rows(np.ascontiguousarray(rows.points[:, : layout.dim], layout.dtype), rows.ids, rows.columns)

    def strings(self) -> Iterator[Rows]:
        """Yield the string ids in all sound blocks, with their records' ids: the current blocks first.

        Older ones are as good, since an id is never given to another string.
        """
        values = self._values[(self._keys >= keys.STRINGS) & (self._keys < keys.CHUNKS)]
        trust = self._trust(values)
        for place in np.argsort(-trust, kind="stable").tolist():
            key, at, length = values[place].item()
            if is_sound_value(self.reader.pager, key, at, length):
                rows = self._block(at, keys.STRING_TABLE if key < keys.HASHES else keys.HASH_TABLE)
                ids = rows.ids if key < keys.HASHES else rows.points.ravel()
                yield Rows(rows.points[:, :0], ids, {}, rows.offsets, rows.payloads)
            elif trust[place] == _INDEXED:
                self.faults.append(f"{keys.describe(key)} is damaged")

    def _leaf(self, entry: Array) -> Rows:
        try:
            return rows_of(self.reader, entry)
        except DamagedPageError:
            rows = rows_of(self.reader, entry, fields=False)
            self.faults.append(f"the fields in {keys.describe(entry['page'].item())} are damaged")
            return rows

    def _values_in_any_leaf(self) -> Iterator[tuple[int, int, int]]:
        """Yield the values in all of LMDB's leaves, since even old and orphaned ones lead to what is unchanged."""
        data, page_size = self._data, self._page_size
        for page in range(len(data) // page_size):
            if btree.count_nodes(data, len(data), page_size, page) and btree.is_leaf(data, page_size, page):
                yield from survey.values(data, page_size, page, survey.ignore_damage)

    def _read_free_list(self) -> tuple[Array, bool]:
        """Return which pages are free, and whether all the others are surely in use."""
        data, page_size, meta, problems = self._data, self._page_size, self.snapshot.meta, list[str]()
        listed = np.unique(np.fromiter(survey.free_pages(data, meta, problems.append), np.int64))
        listed = listed[(listed >= 2) & (listed <= meta.last_page)]
        is_free = np.arange(len(data) // page_size + 1) > meta.last_page
        is_free[listed[listed < len(is_free)]] = True
        index, own = (
            [page for page, _ in survey.pages(data, page_size, root, survey.ignore_damage)]
            for root in (meta.root, meta.free_root)
        )
        if is_free[self._indexed["at"] // page_size].any() or is_free[index + own].any():
            problems.append("LMDB's index leads to pages that it lists as free")
        self.faults += problems
        long_lists = survey.values(data, page_size, meta.free_root, survey.ignore_damage)
        own_count = len(own) + sum(btree.overflow_pages(data, page_size, at // page_size) for _, at, _ in long_lists)
        adds_up = 2 + meta.used_pages + own_count + len(listed) == meta.last_page + 1
        return is_free, adds_up and self.is_newest and not problems

    def _trust(self, values: Array) -> Array:
        is_indexed = [self.snapshot.seek(key)[:2] == (key, at) for key, at, _ in values.tolist()]
        trust = np.where(is_indexed, _INDEXED, _IN_USE if self._knows_all_free else _UNKNOWN)
        return np.where(self._is_free[values["at"] // self._page_size], _FREE, trust)

    def _find_blocks(self) -> Array:
        """Return every record block in the file whose checksum is right, in the order of their keys."""
        named = self._values[self._values["key"] < keys.HEADER]
        named = named[np.array([is_sound_value(self.reader.pager, *value) for value in named.tolist()], bool)]
        indexed = self._indexed[self._indexed["key"] < keys.HEADER]
        for key in indexed["key"][~np.isin(indexed["at"], named["at"])].tolist():
            self.faults.append(f"{keys.describe(key)} is damaged")
        return np.unique(np.concatenate((named, np.fromiter(self._unnamed_blocks(named["at"]), _VALUE))))

    def _unnamed_blocks(self, named: Array) -> Iterator[tuple[int, int, int]]:
        """Yield blocks whose key is lost. Any page fits some key, so that must also be where its range would end."""
        size, page_size = self.header.layout.page_bytes, self._page_size
        starts = range(2 * page_size + LMDB_HEADER, len(self._data) - size + 1, page_size)
        large = (at for at in starts if btree.overflow_pages(self._data, page_size, at // page_size))
        found = np.fromiter((at for at in large if head_at(self.snapshot, at)["height"] == RECORD_BLOCK), np.int64)
        firsts = np.sort(self._first_ids(found))
        for at in np.setdiff1d(found, named).tolist():
            key = key_of(np.frombuffer(self._data, np.uint8, size, at), size)
            if key < keys.HEADER and is_sound_value(self.reader.pager, key, at, size):
                greatest = int(self._block(at).ids.max(initial=head_at(self.snapshot, at)["first_id"]))
                following = firsts[firsts.searchsorted(greatest, "right") :][:1] - 1
                if key - keys.RECORDS in (greatest, keys.MAX_ID, *following.tolist()):
                    yield key, at, size

    def _first_ids(self, offsets: Array) -> Array:
        return np.array([head_at(self.snapshot, at)["first_id"] for at in offsets.tolist()], np.int64)

    def _block(self, at: int, which: keys.Table = keys.RECORD_TABLE) -> Rows:
        return table.read_block_at(self.reader, which, at, int(head_at(self.snapshot, at)["count"]))


def _newest_meta(data: memoryview) -> tuple[survey.Meta, bool]:
    """Return the meta page of the last commit, and whether that is sure."""
    page_size = survey.read_page_size(data) or OS_PAGE
    if len(data) < 2 * page_size:
        return survey.Meta(page_size, btree.NO_ROOT, btree.NO_ROOT, 0, 0, 0), False
    older, newer = sorted((survey.read_meta(data, page_size, turn) for turn in (0, 1)), key=lambda meta: meta.txn_id)
    for meta, other in ((newer, older), (older, newer)):
        if survey.follows(data, meta, other):
            return meta, True
    return newer, newer.txn_id == older.txn_id + 1


def _settings_in(generation: str) -> Header:
    try:
        header = Header.unpack(documents.unseal(keys.HEADER, Path(generation, SETTINGS_FILE).read_bytes()))
    except (OSError, CorruptStoreError) as error:
        raise CorruptStoreError(f"both copies of the store's settings are lost: {error}") from error
    header.dictionaries = [MAX_CODE] * len(header.dictionaries)  # unknown, so read whatever codes there are
    return header
