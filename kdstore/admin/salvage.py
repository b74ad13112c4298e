"""Copies what can be read of a damaged store. Nothing in it is changed.

A range of ids comes from its current record block if that can be read, or else from the tree's leaves, without
payloads. Last come blocks that cannot be told from ones that a commit replaced, and those are reported.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.admin import copies
from kdstore.admin.damaged_file import Wreck
from kdstore.errors import CorruptStoreError
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows
from kdstore.pages.stream import Stream
from kdstore.records import labels, payloads
from kdstore.results import Array, Ints, Label, OnProgress
from kdstore.storage import keys
from kdstore.storage.directory import Directory
from kdstore.write import rewrite


def salvage(directory: Directory, dest: str, memory: int, progress: OnProgress) -> dict[str, Any]:
    def rescue_all() -> dict[str, Any]:
        if (generation := directory.surviving_generation()) is None:
            raise CorruptStoreError(f"{directory.path} has no data file left")
        wreck = Wreck(generation)
        rescue = _Rescue(wreck)

        def fill(target: Directory) -> int:
            return rewrite.rewrite(target, wreck.header, memory, rescue.records, wreck.count, progress, generation)

        with wreck.snapshot.mapping.reading_ahead():
            count = copies.create_atomically(dest, directory.path, fill)
        lost = None if wreck.count is None else max(0, wreck.count - count)
        return {"recovered": count, "lost": lost, **rescue.losses, "faults": list(dict.fromkeys(wreck.faults))}

    return directory.lock(None).run(rescue_all)


class _Gaps:
    """The ranges of ids for which no block has been taken yet."""

    def __init__(self) -> None:
        self._edges = [-1, keys.MAX_ID]  # each gap runs from after one edge up to the next

    def hold(self, ids: Ints) -> Array:
        start, stop = (
            bisect_left(self._edges, ids.min(initial=keys.MAX_ID)),
            bisect_left(self._edges, ids.max(initial=-1)),
        )
        holds: Array = (start + np.array(self._edges[start:stop], np.int64).searchsorted(ids)) % 2 == 1
        return holds

    def close(self, first: int, last: int) -> None:
        start, stop = bisect_left(self._edges, first - 1), bisect_right(self._edges, last)
        self._edges[start:stop] = [first - 1] * (start % 2) + [last] * (stop % 2)


class _Rescue:
    def __init__(self, wreck: Wreck) -> None:
        self._wreck = wreck
        self.losses = {"payloads_lost": 0, "labels_lost": 0, "possibly_outdated": 0}
        self._gaps, self._from_leaves, self._count = _Gaps(), set[int](), 0
        self._chunks: dict[tuple[int, bool], list[Label]] = {}

    def records(self, new: Reader, stream: Stream) -> Iterator[Rows]:
        for rows, is_current in self._found():
            if not len(rows):
                continue
            self._count += len(rows)
            if not (is_current and self._wreck.is_newest):
                self.losses["possibly_outdated"] += len(rows)
            self._relabel(rows, is_current, new, stream)
            self._copy_large_payloads(rows, is_current, stream)
            stream.header.next_id = max(stream.header.next_id, int(rows.ids.max()) + 1)
            yield rows

    def _found(self) -> Iterator[tuple[Rows, bool]]:
        """Records that were not found before, and whether they are sure to belong to the wreck's state."""
        wreck, has_payloads = self._wreck, self._wreck.header.has_payloads
        for rows, first, last in wreck.blocks(current=True):
            has_payloads |= len(rows.payload_bytes()) > 0
            yield self._new_among(rows), True
            self._gaps.close(first, last)
        for rows in map(self._new_among, wreck.leaves()):
            self._from_leaves.update(rows.ids.tolist())
            self.losses["payloads_lost"] += len(rows) * has_payloads
            # Only the header tells leaves from those that a writer stored ahead of a commit that never came.
            yield (rows, True) if wreck.count is not None else (self._doubted(rows), False)
        if self._count != wreck.count:
            for rows, first, last in wreck.blocks(current=False):
                yield self._doubted(self._new_among(rows)), False
                self._gaps.close(first, last)

    def _new_among(self, rows: Rows) -> Rows:
        chosen = np.flatnonzero(self._gaps.hold(rows.ids))
        if self._from_leaves:
            chosen = chosen[np.array([i not in self._from_leaves for i in rows.ids[chosen].tolist()], bool)]
        return rows if len(chosen) == len(rows) else rows.take(chosen)

    def _doubted(self, rows: Rows) -> Rows:
        if len(rows):
            self._wreck.faults.append(
                f"{len(rows)} records with ids from {rows.ids.min()} to {rows.ids.max()} "
                "may be outdated, deleted or never committed"
            )
        return rows

    def _relabel(self, rows: Rows, is_current: bool, new: Reader, stream: Stream) -> None:
        codes, places = np.unique(rows.codes(), return_inverse=True)
        names = [self._label(code, is_current) if code > 0 else None for code in codes.tolist()]
        distinct = list(dict.fromkeys(name for name in names if name is not None))
        code_of = dict(zip([None, *distinct], labels.encode(new, stream, distinct).tolist(), strict=True))
        recoded = np.array([code_of[name] for name in names], np.int32)[places]
        self.losses["labels_lost"] += int(np.count_nonzero(rows.codes()) - np.count_nonzero(recoded))
        rows.labels = recoded

    def _label(self, code: int, is_current: bool) -> Label | None:
        chunk, place = divmod(code - 1, labels.CHUNK_LABELS)
        if (chunk, is_current) not in self._chunks:
            content = self._wreck.document(keys.LABELS + chunk, only_current=is_current)
            self._chunks[chunk, is_current] = [] if content is None else labels.unpack_chunk(content, 1)
        stored = self._chunks[chunk, is_current]
        return stored[place] if place < len(stored) else None

    def _copy_large_payloads(self, rows: Rows, is_current: bool, stream: Stream) -> None:
        apart, found = payloads.references(rows)
        if len(apart):
            packed = payloads.packed_in(rows)
            for row, key in zip(apart.tolist(), found["key"].tolist(), strict=True):
                content = self._wreck.document(key, only_current=is_current)
                packed[row] = b"" if content is None else payloads.stored_form(stream, content)
                if content is None:
                    self.losses["payloads_lost"] += 1
                    self._wreck.faults.append(f"the payload of id {rows.ids[row]} is lost")
            payloads.attach(stream, rows, packed)
