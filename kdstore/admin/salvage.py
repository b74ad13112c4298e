"""Copies what can be read of a damaged store. LMDB never opens it, and nothing in it is changed.

Records come from the record table. Where a block is lost, they come from the tree's leaves, without payloads.
Where LMDB's index is lost too, the file is searched for blocks, which may be ones that a commit had replaced.
"""

import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from kdstore.admin import copies, rewrite
from kdstore.admin.inspection import entry_for, head_at
from kdstore.errors import CorruptStoreError
from kdstore.kernels.pager import is_sound_value
from kdstore.kernels.pages import RECORD_BLOCK, key_of
from kdstore.paging.reader import DamagedPageError, Reader, take_reader
from kdstore.paging.rows import Rows
from kdstore.paging.writer import Stream
from kdstore.records import labels, payloads, table
from kdstore.results import Ints, Label, OnProgress
from kdstore.storage import btree, documents, keys
from kdstore.storage.directory import SETTINGS_FILE, Directory
from kdstore.storage.faults import translated
from kdstore.storage.header import Header
from kdstore.storage.lock import WRITE_LOCK_FILE, FileLock
from kdstore.storage.mapping import Mapping
from kdstore.storage.snapshot import Snapshot
from kdstore.tree.walk import rows_of


def salvage(directory: Directory, dest: str, memory: int, progress: OnProgress) -> dict[str, Any]:
    lock = None
    try:
        with translated(directory.path), suppress(FileNotFoundError, NotADirectoryError):
            lock = FileLock(os.path.join(directory.path, WRITE_LOCK_FILE))
            lock.acquire(fcntl.LOCK_SH)
        data_path = directory.newest_data_file()
        wreck = _Wreck(data_path)
        with wreck.snapshot.mapping.reading_ahead(), copies.appearing_whole(dest, directory.path) as target:
            model = os.path.dirname(data_path)
            count = rewrite.rewrite(target, wreck.header, memory, wreck.records, wreck.expected, progress, model)
        lost = None if wreck.expected is None else max(0, wreck.expected - count)
        return {"recovered": count, "lost": lost, **wreck.losses, "faults": wreck.faults}
    finally:
        if lock is not None:
            lock.release()


class _Wreck:
    def __init__(self, data_path: str) -> None:
        self.faults: list[str] = []
        self.losses = {"payloads_lost": 0, "labels_lost": 0, "possibly_outdated": 0}
        self.snapshot = _map_without_lmdb(data_path, self.faults)
        self.expected: int | None = None
        try:
            self.header = Header.unpack(self.snapshot.document(keys.HEADER))
            self.expected = self.header.count
        except CorruptStoreError as error:
            self.faults.append(str(error))
            self.header = _settings_beside(data_path)
        self.snapshot.header = self.header
        self._reader = take_reader(self.header.layout, []).attach(None, self.snapshot)  # type: ignore[arg-type]
        self._labels: dict[int, list[Label] | None] = {}
        self._ranges: list[tuple[int, int]] = []  # of the blocks that were read
        self._index_is_whole = not self.faults

    def records(self, new: Reader, stream: Stream) -> Iterator[Rows]:
        for rows in self._found():
            self._relabel(rows, new, stream)
            self._copy_large_payloads(rows, stream)
            stream.header.next_id = max(stream.header.next_id, int(rows.ids.max(initial=-1)) + 1)
            yield rows

    def _found(self) -> Iterator[Rows]:
        for key, at in self._sound_values(keys.RECORDS, -1, report=True):
            yield self._block(at)
            self._ranges.append((int(head_at(self.snapshot, at)["first_id"]), key - keys.RECORDS))
        firsts, lasts = np.array([(-1, -1), *sorted(self._ranges)]).T
        taken: set[int] = set()

        def not_yet_found(rows: Rows) -> Rows:
            is_covered = rows.ids <= lasts[firsts.searchsorted(np.maximum(rows.ids, -1), side="right") - 1]
            fresh = {rows.ids.item(row): row for row in np.flatnonzero(~is_covered).tolist()}
            chosen = [row for record_id, row in fresh.items() if record_id not in taken]
            taken.update(fresh)
            return rows.take(np.array(chosen, np.int64))

        for rows in map(not_yet_found, self._leaves()):
            self.losses["payloads_lost"] += len(rows) * self.header.has_payloads
            yield rows
        for rows in map(not_yet_found, () if self._index_is_whole else self._loose_blocks()):
            self.losses["possibly_outdated"] += len(rows)
            yield rows

    def _sound_values(self, first_key: int, last_key: int, report: bool) -> Iterator[tuple[int, int]]:
        def on_damage(problem: str) -> None:
            self._index_is_whole = False
            self.faults += [problem] * report

        for key, at, length in self.snapshot.items(on_damage):
            if first_key <= key <= last_key:
                if is_sound_value(self._reader.pager, key, at, length):
                    yield key, at
                else:
                    self.faults.append(f"{keys.describe(key)} is damaged")

    def _block(self, at: int) -> Rows:
        return table.read_block_at(self._reader, at, int(head_at(self.snapshot, at)["count"]))

    def _leaves(self) -> Iterator[Rows]:
        layout = self.header.layout
        last_page = keys.LAST_PAGE if self.expected is None else self.header.next_page - 1
        for key, at in self._sound_values(keys.FIRST_PAGE, last_page, report=False):
            if (entry := entry_for(self.snapshot, key, at))["height"] == 0:
                with suppress(DamagedPageError):
                    rows = rows_of(self._reader, entry)
                    yield Rows(np.ascontiguousarray(rows.points[:, : layout.dim], layout.dtype), rows.ids, rows.labels)

    def _loose_blocks(self) -> Iterator[Rows]:
        size, data = self.header.layout.page_bytes, self.snapshot.data
        for at in btree.loose_values(data, self.snapshot.meta.page_size, size):
            if head_at(self.snapshot, at)["height"] == RECORD_BLOCK:
                key = key_of(np.frombuffer(data, np.uint8, size, at), size)
                # Any page fits some key, but a damaged one fits a key unrelated to its last id.
                if key < 0 and is_sound_value(self._reader.pager, key, at, size):
                    rows = self._block(at)
                    if len(rows) and _is_plausible_end(rows.ids, key - keys.RECORDS):
                        yield rows

    def _relabel(self, rows: Rows, new: Reader, stream: Stream) -> None:
        codes, places = np.unique(rows.codes(), return_inverse=True)
        names = [self._label(code) for code in codes.tolist()]
        fresh = iter(labels.encode(new, stream, [name for name in names if name is not None])[1:])
        recoded = np.array([0 if name is None else next(fresh) for name in names], np.int32)[places]
        self.losses["labels_lost"] += int(np.count_nonzero(rows.codes()) - np.count_nonzero(recoded))
        rows.labels = recoded

    def _label(self, code: int) -> Label | None:
        chunk, place = divmod(code - 1, labels.CHUNK_LABELS)
        if code > 0 and chunk not in self._labels:
            try:
                self._labels[chunk] = labels.unpack_chunk(self.snapshot.document(keys.LABELS + chunk), 1)
            except CorruptStoreError as error:
                self._labels[chunk] = None
                self.faults.append(str(error))
        stored = self._labels.get(chunk) or []
        return stored[place] if place < len(stored) else None

    def _copy_large_payloads(self, rows: Rows, stream: Stream) -> None:
        apart, found = payloads.references(rows)
        if len(apart):
            packed = payloads.packed_in(rows)
            for row, key in zip(apart.tolist(), found["key"].tolist(), strict=True):
                try:
                    packed[row] = payloads.stored_form(stream, self.snapshot.document(key))
                except CorruptStoreError as error:
                    packed[row] = b""
                    self.losses["payloads_lost"] += 1
                    self.faults.append(f"id {rows.ids[row]}: {error}")
            payloads.attach(stream, rows, packed)


def _is_plausible_end(ids: Ints, last_id: int) -> bool:
    return last_id == keys.MAX_ID or last_id - int(ids[-1]) <= 2**20 * (1 + (int(ids[-1]) - int(ids[0])) // len(ids))


def _map_without_lmdb(data_path: str, faults: list[str]) -> Snapshot:
    with translated(data_path), open(data_path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        mapping = Mapping(file.fileno(), size)
    page_size = btree.read_page_size(mapping.view[:size])
    page_size = page_size if btree.is_page_size(page_size) else mmap.PAGESIZE
    data, meta = mapping.view[:size], btree.Meta(page_size, btree.NO_ROOT, btree.NO_ROOT, 0, 0, 0)
    if size >= 2 * page_size:
        metas = (btree.read_meta(data, page_size, turn) for turn in (0, 1))
        meta = max(metas, key=lambda meta: meta.txn_id)
    if meta.root == btree.NO_ROOT:
        faults.append("LMDB's meta pages are damaged or missing")
    return Snapshot(mapping, size, meta)


def _settings_beside(data_path: str) -> Header:
    try:
        stored = Path(data_path).with_name(SETTINGS_FILE).read_bytes()
    except OSError as error:
        raise CorruptStoreError(f"both copies of the store's settings are lost: {error}") from error
    header = Header.unpack(documents.unseal(keys.HEADER, stored))
    header.labels = labels.MAX_LABELS  # unknown, so read whatever codes there are
    return header
