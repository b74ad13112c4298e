"""Makes each write in both the tree and the record table of a draft."""

from dataclasses import replace

import numpy as np

from kdstore import budget
from kdstore.errors import DuplicateIdError, InvalidInputError
from kdstore.inputs.columns import CheckedRows
from kdstore.inputs.ids import GivenIds
from kdstore.pages.draft import Draft
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, is_ascending, offsets_of, repeats_in, sorted_once
from kdstore.pages.writer import Writer
from kdstore.records import dictionary, payloads, string_ids, table
from kdstore.records.columns import KINDS
from kdstore.results import Array, Ints
from kdstore.storage.keys import HASH_TABLE, MAX_ID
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
        count, strings = len(checked.ids), checked.strings
        if strings is not None:
            self._require_new_strings(strings, checked.first_row)
        elif checked.has_ids and count:
            self._require_new(checked.ids, checked.first_row)
        rows = encode(self.reader, self.draft, checked)
        if strings is not None:
            string_ids.add(self.reader, self.draft, replace(strings, ids=rows.ids))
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
        checked, new_strings = self._with_ids(checked)
        checked = _last_of_each_id(checked)
        old, found = table.look_up(self.reader, checked.ids)
        if not checked.has_points:
            string_ids.require_found(checked.ids, found)
            checked.points = old.points
        new = encode(self.reader, self.draft, checked)
        if new_strings is not None:
            string_ids.add(self.reader, self.draft, new_strings)
        existing = np.arange(len(new)) if found is None else np.flatnonzero(found)
        extras = {column.kind: extra for column, extra in checked.extras.items()}
        for column, values in old.columns.items():
            new.columns[column] = changed = new.column(column)
            if column.kind in extras:
                values = KINDS[column.kind].keep(self.reader, changed.take(existing), values, extras[column.kind])
            changed[existing] = values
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

    def delete(self, ids: GivenIds) -> int:
        self.flush()
        old, _ = table.look_up(self.reader, sorted_once(string_ids.resolve(self.reader, ids)))
        if self.reader.layout.has_string_ids:
            string_ids.remove(self.reader, self.draft, old.ids)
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
        dictionary.save_all(self.reader)
        self.draft.commit()
        self.reader.attach(self.draft.environment, self.draft.snapshot).aim()  # or the next query would have to

    def tree_pages_reached(self, points: Array, ids: Ints | None) -> int:
        return len(route(self.reader, points, ids)[1]) if self.draft.header.count and len(points) else 0

    def fits_in_place(self, rows: int, tree_pages: int, record_pages: int) -> bool:
        """Return whether the draft can hold a change of so many rows and pages."""
        header, layout = self.draft.header, self.reader.layout
        # Each string id may be in another block of the hash table, which may then split.
        hashed_pages = 2 * min(rows, header.blocks[HASH_TABLE.number]) + layout.has_string_ids * record_pages
        pages = record_pages + hashed_pages + min(tree_pages, header.leaf_pages + header.branch_pages)
        row_bytes = layout.row_bytes() + layout.field_row.size + _ROUTE_BYTES
        return budget.fits_in_place(self.draft.memory, pages * layout.page_bytes, rows * row_bytes)

    def _add(self, rows: Rows) -> None:
        update.add(self.reader, self.draft, rows)
        table.put(self.reader, self.draft, rows)

    def _with_ids(self, checked: CheckedRows) -> tuple[CheckedRows, Rows | None]:
        """Find the id of each string, or assign one. Also returns the new strings, which are yet to be stored."""
        if (strings := checked.strings) is None:
            return checked, None
        ids, new = string_ids.find(self.reader, strings), None
        if not checked.has_points:
            string_ids.require_found(strings, ids >= 0)
        if len(absent := np.flatnonzero(ids < 0)):
            new = strings.take(absent)
            is_first = (firsts := string_ids.first_rows(new)) == np.arange(len(new))
            ids[absent] = new.ids = (self.draft.header.next_id - 1 + is_first.cumsum())[firsts]
            new = new.take(np.flatnonzero(is_first))
        return replace(checked, ids=ids, has_ids=True, strings=None), new

    def _require_new_strings(self, strings: Rows, first_row: int) -> None:
        firsts = string_ids.first_rows(strings)
        if (is_repeat := firsts != np.arange(len(strings))).any():
            row = int(is_repeat.argmax())
            raise _repeated(string_ids.text_at(strings, row), first_row + firsts[row], first_row + row)
        if (is_present := string_ids.find(self.reader, strings) >= 0).any():
            row = int(is_present.argmax())
            raise _present(string_ids.text_at(strings, row), first_row + row)

    def _require_new(self, ids: Ints, first_row: int) -> None:
        ordered = ids if is_ascending(ids) else np.sort(ids)
        if ordered is not ids and not is_ascending(ordered):
            repeated = repeats_in(ordered)[0]
            rows = first_row + np.flatnonzero(ids == repeated)
            raise _repeated(int(repeated), rows[0], rows[1])
        if ordered[0] >= self.draft.header.next_id:
            return
        if len(ids) > _FEW_ROWS or not self._held_ids.isdisjoint(ids.tolist()):
            self.flush()
        if (present := table.contains(self.reader, ids)).any():
            row = int(present.argmax())
            raise _present(int(ids[row]), first_row + row)


def _repeated(record_id: int | str, first_row: int, row: int) -> DuplicateIdError:
    return DuplicateIdError(f"id {record_id!r} is repeated, in rows {first_row} and {row}")


def _present(record_id: int | str, row: int) -> DuplicateIdError:
    return DuplicateIdError(f"id {record_id!r} in row {row} is already in the store; upsert would move it")


def encode(reader: Reader, writer: Writer, checked: CheckedRows) -> Rows:
    """Assign ids, encode the columns, and write the payloads that overflow."""
    header, ids, count = writer.header, checked.ids, len(checked.ids)
    if not checked.has_ids:
        if header.next_id + count - 1 > MAX_ID:
            raise InvalidInputError(f"no ids are left above {header.next_id - 1}: give these records ids of their own")
        ids = np.arange(header.next_id, header.next_id + count, dtype=np.int64)
    rows = Rows(checked.points, ids, {})
    for column, values in checked.columns.items():
        if (encoded := KINDS[column.kind].encode(reader, values, checked.extras[column])) is not None:
            rows.columns[reader.layout.schema[column.place]] = encoded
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
