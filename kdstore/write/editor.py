"""Makes each write in both the tree and the record table of a draft."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kdstore import budget
from kdstore.errors import DuplicateIdError
from kdstore.inputs.columns import CheckedRows
from kdstore.inputs.ids import GivenIds, as_given_ids, encode_strings
from kdstore.pages.draft import Draft
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, is_ascending, offsets_of, repeats_in, sorted_once
from kdstore.pages.writer import PageWriter
from kdstore.records import dictionary, payloads, string_ids, table
from kdstore.records.columns import KINDS
from kdstore.records.labels import require_type
from kdstore.results import Array, Ints
from kdstore.storage.keys import HASH_TABLE
from kdstore.storage.layout import LABELS
from kdstore.tree import update
from kdstore.tree.routing import route
from kdstore.write.held import Held, Patch, already_stored, require_ids_left

_FEW_ROWS = 64  # an insert of no more is mostly the fixed cost of going down the tree
_MOST_HELD = 2**15
_ALL_BITS = np.full(1, 255, np.uint8)
_ROUTE_BYTES = 8  # for a row's place in the order of leaves


class Editor:
    """Makes writes in a draft. A refused one changes nothing; any other failure leaves the draft unfit to commit."""

    def __init__(self, reader: Reader, draft: Draft) -> None:
        self.reader, self.draft = reader, draft
        self._held = Held(reader)

    def holding(self) -> Held:
        """Return what takes a write of one record."""
        if len(self._held.changes) >= _MOST_HELD:
            self.flush()
        return self._held

    def insert(self, checked: CheckedRows) -> Ints:
        count, strings, held = len(checked.ids), checked.strings, self.holding()
        is_held = count <= _FEW_ROWS and strings is None
        if not is_held or (checked.has_ids and any(map(held.knows, checked.ids.tolist()))):
            self.flush()
        if strings is not None:
            self._require_new_strings(strings, checked.first_row)
        elif checked.has_ids and count:
            self._require_new(checked.ids, checked.first_row)
        rows = encode(self.reader, self.draft, checked, with_payloads=not is_held)
        if strings is not None:
            string_ids.add(self.reader, self.draft, replace(strings, ids=rows.ids))
        if is_held:
            self._held.add_new(rows, checked.packed)
        else:
            self._add(rows.sorted())
        return rows.ids.copy()

    def upsert(self, checked: CheckedRows) -> None:
        """Add or change records, keeping what was left out. Without points, the ids must exist."""
        if not len(checked):
            return
        self.flush()
        new_strings = None
        if checked.strings is not None:
            ids, new_strings = self._ids_for(checked.strings, must_exist=not checked.has_points)
            checked = replace(checked, ids=ids, has_ids=True, strings=None)
        checked = _last_of_each_id(checked)
        old, found = table.look_up(self.reader, checked.ids)
        if not checked.has_points:
            string_ids.require_found(checked.ids, found)
            checked = replace(checked, points=old.points)
        rows, schema = encode(self.reader, self.draft, checked, with_payloads=False), self.reader.layout.schema
        kept = {schema[c.place]: KINDS[c.kind].kept_bits(self.reader, extra) for c, extra in checked.extras.items()}
        if new_strings is not None:
            string_ids.add(self.reader, self.draft, new_strings)
        self._apply(Patch(rows, kept, checked.packed), old, found)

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
        """Make the changes that are held."""
        held, layout = self._held, self.reader.layout
        if not (held.changes or held.deleted):
            return
        self._held = Held(self.reader)
        if held.deleted:
            self.delete(as_given_ids(list(held.deleted), layout)[0])
        if not held.changes:
            return
        if layout.has_string_ids:
            ids, new_strings = self._ids_for(encode_strings(list(held.changes)), must_exist=False)
            if new_strings is not None:
                self.draft.header.next_id += len(new_strings)
                string_ids.add(self.reader, self.draft, new_strings)
        else:
            ids = np.fromiter(held.changes, np.int64, len(held.changes))
        patch = held.as_patch(ids)
        if not held.are_all_new:
            self._apply(patch, *table.look_up(self.reader, patch.rows.ids))
            return
        if patch.packed is not None:
            payloads.attach(self.draft, patch.rows, [packed or b"" for packed in patch.packed])
        self._add(patch.rows)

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

    def _apply(self, patch: Patch, old: Rows, found: Array | None) -> None:
        """Store the patched records, given those of them that exist."""
        new, existing = patch.rows, np.arange(len(patch.rows)) if found is None else np.flatnonzero(found)
        if patch.lacks_point is not None:
            new.points[patch.lacks_point] = old.points[patch.lacks_point[existing]]
        for column, values in old.columns.items():
            size, kept = column.dtype.itemsize, patch.kept.get(column, _ALL_BITS)
            new.columns[column] = new.column(column).copy()
            changed, values = (each.view(np.uint8).reshape(-1, size) for each in (new.columns[column], values))
            changed[existing] |= values & (kept[existing] if kept.ndim > 1 else kept)
        self._patch_payloads(new, patch.packed, old, existing)
        # Bit by bit, so that the tree's copy of -0.0 does not stay 0.0.
        in_tree = Rows(new.points, new.ids, new.columns)
        again = in_tree if found is None else in_tree.take(existing)
        moves = (old.points.view(np.uint8) != again.points.view(np.uint8)).any(axis=1) | old.columns_differ(again)
        enters = np.ones(len(new), bool)
        enters[existing] = moves
        update.remove(self.reader, self.draft, Rows(old.points, old.ids).take(np.flatnonzero(moves)))
        update.add(self.reader, self.draft, in_tree.take(np.flatnonzero(enters)))
        table.put(self.reader, self.draft, new)

    def _patch_payloads(self, new: Rows, packed: Sequence[Any] | None, old: Rows, existing: Ints) -> None:
        if packed is None:
            if old.offsets is not None:
                sizes = np.zeros(len(new), np.int64)
                sizes[existing] = old.payload_sizes()
                new.offsets, new.payloads = offsets_of(sizes), old.payload_bytes()
            return
        if None in packed:
            stored = dict(zip(existing.tolist(), payloads.packed_in(old), strict=True))
            old = old.take(np.flatnonzero([packed[row] is not None for row in stored]))
            packed = [stored.get(row, b"") if value is None else value for row, value in enumerate(packed)]
        payloads.drop_overflow(self.draft, old)
        if any(packed):
            payloads.attach(self.draft, new, packed)

    def _ids_for(self, strings: Rows, must_exist: bool) -> tuple[Ints, Rows | None]:
        """Find the id of each string, or choose one. Also returns the new strings, which are yet to be stored."""
        ids, new = string_ids.find(self.reader, strings), None
        if must_exist:
            string_ids.require_found(strings, ids >= 0)
        if len(absent := np.flatnonzero(ids < 0)):
            new = strings.take(absent)
            is_first = (firsts := string_ids.first_rows(new)) == np.arange(len(new))
            ids[absent] = new.ids = (self.draft.header.next_id - 1 + is_first.cumsum())[firsts]
            new = new.take(np.flatnonzero(is_first))
        return ids, new

    def _require_new_strings(self, strings: Rows, first_row: int) -> None:
        firsts = string_ids.first_rows(strings)
        if (is_repeat := firsts != np.arange(len(strings))).any():
            row = int(is_repeat.argmax())
            raise _repeated(string_ids.text_at(strings, row), first_row + firsts[row], first_row + row)
        if (is_present := string_ids.find(self.reader, strings) >= 0).any():
            row = int(is_present.argmax())
            raise already_stored(string_ids.text_at(strings, row), first_row + row)

    def _require_new(self, ids: Ints, first_row: int) -> None:
        ordered = ids if is_ascending(ids) else np.sort(ids)
        if ordered is not ids and not is_ascending(ordered):
            repeated = repeats_in(ordered)[0]
            rows = first_row + np.flatnonzero(ids == repeated)
            raise _repeated(int(repeated), rows[0], rows[1])
        if ordered[0] >= self.draft.header.next_id:
            return
        if (is_present := table.contains(self.reader, ids)).any():
            row = int(is_present.argmax())
            raise already_stored(int(ids[row]), first_row + row)


def _repeated(record_id: int | str, first_row: int, row: int) -> DuplicateIdError:
    return DuplicateIdError(f"id {record_id!r} is repeated, in rows {first_row} and {row}")


def encode(reader: Reader, writer: PageWriter, checked: CheckedRows, with_payloads: bool = True) -> Rows:
    """Assign ids, encode the columns, and write the payloads that overflow."""
    header, ids, count = writer.header, checked.ids, len(checked.ids)
    if not checked.has_ids:
        ids = require_ids_left(reader, count) + np.arange(count) if count else ids
    rows = Rows(checked.points, ids, {})
    if LABELS in checked.extras and len(checked.extras) > 1:
        require_type(reader, *checked.extras[LABELS])  # before any category is added
    for column, values in checked.columns.items():
        if (encoded := KINDS[column.kind].encode(reader, values, checked.extras[column])) is not None:
            rows.columns[reader.layout.schema[column.place]] = encoded
    if with_payloads and checked.packed is not None and any(checked.packed):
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
