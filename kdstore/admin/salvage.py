"""Copies what can be read of a damaged store. Nothing in it is changed.

A range of ids comes from its current record block if that can be read, or else from the tree's leaves, without
payloads. Last come blocks that cannot be told from ones that a commit replaced, and those are reported.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.admin import copies
from kdstore.admin.damaged_file import DamagedFile
from kdstore.admin.lost_strings import StringFinder
from kdstore.errors import CorruptStoreError
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows
from kdstore.pages.stream import Stream
from kdstore.precompile import preparing
from kdstore.precompile.work import Work
from kdstore.records import payloads
from kdstore.records.columns import KINDS
from kdstore.records.dictionary import Unpack
from kdstore.results import Array, Ints, OnProgress
from kdstore.storage import keys
from kdstore.storage.directory import Directory
from kdstore.write import rewrite


def salvage(directory: Directory, dest: str, memory: int, progress: OnProgress) -> dict[str, Any]:
    def rescue_all() -> dict[str, Any]:
        if (generation := directory.surviving_generation()) is None:
            raise CorruptStoreError(f"{directory.path} has no data file left")
        file = DamagedFile(generation)
        preparing.require(Work.SALVAGE, file.header.layout)
        rescue = _Rescue(file)

        def fill(target: Directory) -> int:
            return rewrite.rewrite(target, file.header, memory, rescue.records, file.count, progress, generation)

        with file.snapshot.mapping.reading_ahead():
            count = copies.create_atomically(dest, directory.path, fill)
        lost = None if file.count is None else max(0, file.count - count)
        return {"recovered": count, "lost": lost, **rescue.losses, "faults": list(dict.fromkeys(file.faults))}

    preparing.prepare(Work.SALVAGE, None)  # only the damaged file can tell its layout
    return preparing.retrying(lambda: directory.lock(None).run(rescue_all))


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
    def __init__(self, file: DamagedFile) -> None:
        self._file = file
        lost_values = {f"{column.kind}_lost": 0 for column in file.header.layout.schema}
        self.losses = {"payloads_lost": 0, **lost_values, "possibly_outdated": 0}
        self.losses |= {"ids_lost": 0} if file.header.layout.has_string_ids else {}
        self._strings = StringFinder(file)
        self._gaps, self._from_leaves, self._count = _Gaps(), set[int](), 0
        self._recovered: dict[tuple[int, bool], Any] = {}

    def records(self, target: rewrite.Target) -> Iterator[Rows]:
        new, stream, strings = target
        for rows, is_current in self._found():
            if not len(rows):
                continue
            self._count += len(rows)
            if not (is_current and self._file.is_newest):
                self.losses["possibly_outdated"] += len(rows)
            self._carry_columns(rows, is_current, new)
            self._copy_large_payloads(rows, is_current, stream)
            stream.header.next_id = max(stream.header.next_id, int(rows.ids.max()) + 1)
            if strings is not None:
                strings.write(self._strings.strings_of(rows.ids))
                self.losses["ids_lost"] = self._strings.lost
            yield rows

    def _found(self) -> Iterator[tuple[Rows, bool]]:
        """Yield records that were not found before, and whether they surely belong to the file's last state."""
        file, has_payloads = self._file, self._file.header.has_payloads
        for rows, first, last in file.blocks(current=True):
            has_payloads |= len(rows.payload_bytes()) > 0
            yield self._new_among(rows), True
            self._gaps.close(first, last)
        for rows in map(self._new_among, file.leaves()):
            self._from_leaves.update(rows.ids.tolist())
            self.losses["payloads_lost"] += len(rows) * has_payloads
            if file.header.layout.fields and file.header.layout.field_column not in rows.columns:
                self.losses["fields_lost"] += len(rows) * len(file.header.layout.fields)
            # Only the header tells leaves from those that a writer stored ahead of a commit that never came.
            yield (rows, True) if file.count is not None else (self._doubted(rows), False)
        if self._count != file.count:
            for rows, first, last in file.blocks(current=False):
                yield self._doubted(self._new_among(rows)), False
                self._gaps.close(first, last)

    def _new_among(self, rows: Rows) -> Rows:
        chosen = np.flatnonzero(self._gaps.hold(rows.ids))
        if self._from_leaves:
            chosen = chosen[np.array([i not in self._from_leaves for i in rows.ids[chosen].tolist()], bool)]
        return rows if len(chosen) == len(rows) else rows.take(chosen)

    def _doubted(self, rows: Rows) -> Rows:
        if len(rows):
            self._file.faults.append(
                f"{len(rows)} records with ids from {rows.ids.min()} to {rows.ids.max()} "
                "may be outdated, deleted or never committed"
            )
        return rows

    def _carry_columns(self, rows: Rows, is_current: bool, new: Reader) -> None:
        def recover(key: int, unpack: Unpack) -> Any:
            if (key, is_current) not in self._recovered:
                content = self._file.document(key, only_current=is_current)
                self._recovered[key, is_current] = None if content is None else unpack(content)
            return self._recovered[key, is_current]

        old, rows.columns = rows.columns, {}
        for column, values in old.items():
            carried, lost = KINDS[column.kind].salvage(recover, values, new)
            self.losses[f"{column.kind}_lost"] += lost
            if carried is not None:
                rows.columns[column] = carried

    def _copy_large_payloads(self, rows: Rows, is_current: bool, stream: Stream) -> None:
        large, found = payloads.references(rows)
        if len(large):
            packed = payloads.packed_in(rows)
            for row, key in zip(large.tolist(), found["key"].tolist(), strict=True):
                content = self._file.document(key, only_current=is_current)
                packed[row] = b"" if content is None else payloads.stored_form(stream, content)
                if content is None:
                    self.losses["payloads_lost"] += 1
                    self._file.faults.append(f"the payload of id {rows.ids[row]} is lost")
            payloads.attach(stream, rows, packed)
