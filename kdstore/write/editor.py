"""Makes each write in both the tree and the record table of a draft."""

from dataclasses import replace

import numpy as np

from kdstore import budget
from kdstore.errors import DuplicateIdError, InvalidInputError
from kdstore.inputs.columns import CheckedRows
from kdstore.pages.draft import Draft
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, is_ascending, offsets_of, repeats_in, sorted_once
from kdstore.pages.writer import Writer
from kdstore.records import columns, payloads, table
from kdstore.results import Array, Ints
from kdstore.storage.keys import MAX_ID
from kdstore.tree import update
from kdstore.tree.routing import route

_FEW_ROWS = 64  # an insert of no more is mostly the fixed cost of going down the tree
_MOST_HELD_INSERTS = 4096
_ROUTE_BYTES = 8  # for a row's place in the order of leaves


class Editor:
    """Makes writes in a draft. A refused one changes nothing; any other failure leaves the draft unfit to commit."""

    def __init__(self, reader: Reader, draft: Draft) -> None:
        self.reader, self.draft = reader, draft
        # Small inserts wait here, to go down the tree together.
        self._held: list[Rows] = []
        self._held_ids: set[int] = set()

    def insert(self, checked: CheckedRows) -> Ints:
        count = len(checked.ids)
        if checked.has_ids and count:
            self._require_new(checked.ids, checked.first_row)
        rows = encode(self.reader, self.draft, checked)
        if count > _FEW_ROWS:
            self._add(rows.sorted())
        elif count:
            self._held.append(rows)
            self._held_ids.update(rows.ids.tolist())
            if len(self._held) >= _MOST_HELD_INSERTS:
                self.flush()
        return rows.ids.copy()

    def upsert(self, checked: CheckedRows) -> None:
        """Add or change records, keeping what was left out. Without points, the ids must exist."""
        if not len(checked):
            return
        self.flush()
        checked = _last_of_each_id(checked)
        old, found = table.look_up(self.reader, checked.ids)
        if not checked.has_points:
            table.require_found(checked.ids, found)
            checked.points = old.points
        new = encode(self.reader, self.draft, checked)
        existing = np.arange(len(new)) if found is None else np.flatnonzero(found)
        for column in old.columns.keys() - checked.columns:
            new.columns[column] = new.column(column)
            new.columns[column][existing] = old.columns[column]
        if checked.packed is None and old.offsets is not None:
            sizes = np.zeros(len(new), np.int64)
            sizes[existing] = old.payload_sizes()
            new.offsets, new.payloads = offsets_of(sizes), old.payload_bytes()
        else:
            payloads.drop_overflow(self.draft, old)
        # Bit by bit, so that the tree's copy of -0.0 does not stay 0.0.
        in_tree = Rows(new.points, new.ids, new.columns)
        again = in_tree if found is None else in_tree.take(existing)
        moves = (old.points.view(np.uint8) != again.points.view(np.uint8)).any(axis=1) | old.columns_differ(again)
        enters = np.ones(len(new), bool)
        enters[existing] = moves
        update.remove(self.reader, self.draft, Rows(old.points, old.ids).take(np.flatnonzero(moves)))
        update.add(self.reader, self.draft, in_tree.take(np.flatnonzero(enters)))
        table.put(self.reader, self.draft, new)

    def delete(self, ids: Ints) -> int:
        self.flush()
        old, _ = table.look_up(self.reader, sorted_once(ids))
        update.remove(self.reader, self.draft, old)
        table.remove(self.reader, self.draft, Rows(old.points, old.ids))
        payloads.drop_overflow(self.draft, old)
        return len(old)

    def flush(self) -> None:
        if self._held:
            rows, self._held, self._held_ids = Rows.join(self._held), [], set()
            self._add(rows.sorted())

    def commit(self) -> None:
        self.flush()
        columns.save(self.reader, self.draft)
        self.draft.commit()
        self.reader.attach(self.draft.environment, self.draft.snapshot).aim()  # or the next query would have to

    def tree_pages_reached(self, points: Array, ids: Ints | None) -> int:
        return len(route(self.reader, points, ids)[1]) if self.draft.header.count and len(points) else 0

    def fits_in_place(self, rows: int, tree_pages: int, record_pages: int) -> bool:
        """Return whether the draft can hold a change of so many rows and pages."""
        header, layout = self.draft.header, self.reader.layout
        pages = record_pages + min(tree_pages, header.leaf_pages + header.branch_pages)
        row_bytes = layout.row_bytes() + _ROUTE_BYTES
        return budget.fits_in_place(self.draft.memory, pages * layout.page_bytes, rows * row_bytes)

    def _add(self, rows: Rows) -> None:
        update.add(self.reader, self.draft, rows)
        table.put(self.reader, self.draft, rows)

    def _require_new(self, ids: Ints, first_row: int) -> None:
        ordered = ids if is_ascending(ids) else np.sort(ids)
        if ordered is not ids and not is_ascending(ordered):
            repeated = repeats_in(ordered)[0]
            rows = first_row + np.flatnonzero(ids == repeated)
            raise DuplicateIdError(f"id {repeated} is repeated, in rows {rows[0]} and {rows[1]}")
        if ordered[0] >= self.draft.header.next_id:
            return
        if len(ids) > _FEW_ROWS or not self._held_ids.isdisjoint(ids.tolist()):
            self.flush()
        if (present := table.contains(self.reader, ids)).any():
            row = int(present.argmax())
            raise DuplicateIdError(
                f"id {ids[row]} in row {first_row + row} is already in the store; upsert would move it"
            )


def encode(reader: Reader, writer: Writer, checked: CheckedRows) -> Rows:
    """Assign ids, encode the columns, and write the payloads that overflow."""
    header, ids, count = writer.header, checked.ids, len(checked.ids)
    if not checked.has_ids:
        if header.next_id + count - 1 > MAX_ID:
            raise InvalidInputError(f"no ids are left above {header.next_id - 1}: give these records ids of their own")
        ids = np.arange(header.next_id, header.next_id + count, dtype=np.int64)
    rows = Rows(checked.points, ids, {})
    for column, values in checked.columns.items():
        if (encoded := columns.KINDS[column.kind].encode(reader, writer, values, checked.extras[column])) is not None:
            rows.columns[column] = encoded
    if checked.packed is not None and any(checked.packed):
        payloads.attach(writer, rows, checked.packed)
    if count:
        header.next_id = max(header.next_id, 1 + ids.item(ids.argmax() if checked.has_ids else -1))
    return rows


def _last_of_each_id(checked: CheckedRows) -> CheckedRows:
    """Return the last row for each id, sorted by id."""
    if is_ascending(ids := checked.ids):
        return checked
    order = ids.argsort(kind="stable")
    chosen = order[np.append(ids[order[1:]] != ids[order[:-1]], True)]
    rows = checked.take(chosen)
    packed = None if checked.packed is None else [checked.packed[row] for row in chosen.tolist()]
    return replace(checked, points=rows.points, ids=rows.ids, columns=rows.columns, packed=packed)
