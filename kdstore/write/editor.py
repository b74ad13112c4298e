"""Makes each write in both the tree and the record table of a draft."""

from dataclasses import replace

import numpy as np

from kdstore.errors import DuplicateIdError, InvalidInputError, MissingIdError
from kdstore.inputs.columns import Columns
from kdstore.pages.draft import Draft
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, is_ascending, offsets_of, repeats_in
from kdstore.pages.writer import Writer
from kdstore.records import labels, payloads, table
from kdstore.results import Array, Ints
from kdstore.storage.keys import MAX_ID
from kdstore.tree import update

_FEW_ROWS = 64
_MOST_HELD_INSERTS = 4096


class Editor:
    """A refused write changes nothing. Any other failure leaves the draft unfit to commit."""

    def __init__(self, reader: Reader, draft: Draft) -> None:
        self.reader, self.draft = reader, draft
        # Small inserts wait here, to go down the tree together.
        self._held: list[Rows] = []
        self._held_ids: set[int] = set()

    def insert(self, columns: Columns) -> Ints:
        if columns.ids is not None and columns.count:
            self._require_new(columns.ids, columns.first_row)
        rows = encode(self.reader, self.draft, columns)
        if columns.count > _FEW_ROWS:
            self._add(rows.sorted())
        elif columns.count:
            self._held.append(rows)
            self._held_ids.update(rows.ids.tolist())
            if len(self._held) >= _MOST_HELD_INSERTS:
                self.flush()
        return rows.ids.copy()

    def upsert(self, columns: Columns) -> None:
        """Without points, the ids must exist, and their records stay where they are."""
        assert columns.ids is not None
        if not columns.count:
            return
        self.flush()
        columns = _last_of_each_id(columns, columns.ids)
        assert columns.ids is not None
        old, found = table.look_up(self.reader, columns.ids)
        if columns.points is None:
            require_found(columns.ids, found)
            columns.points = old.points
        new = encode(self.reader, self.draft, columns)
        existing = np.arange(len(new)) if found is None else np.flatnonzero(found)
        if columns.labels is None and old.labels is not None:
            new.labels = new.codes()
            new.labels[existing] = old.labels
        if columns.payloads is None and old.offsets is not None:
            sizes = np.zeros(len(new), np.int64)
            sizes[existing] = old.payload_sizes()
            new.offsets, new.payloads = offsets_of(sizes), old.payload_bytes()
        else:
            payloads.drop_apart(self.draft, old)
        # Bit by bit, so that the tree's copy of -0.0 does not stay 0.0.
        moves = (old.points.view(np.uint8) != new.points.take(existing, axis=0).view(np.uint8)).any(axis=1)
        moves |= old.codes() != new.codes()[existing]
        enters = np.ones(len(new), bool)
        enters[existing] = moves
        update.remove(self.reader, self.draft, Rows(old.points, old.ids).take(np.flatnonzero(moves)))
        update.add(self.reader, self.draft, Rows(new.points, new.ids, new.labels).take(np.flatnonzero(enters)))
        table.put(self.reader, self.draft, new)

    def delete(self, ids: Ints) -> int:
        self.flush()
        old, _ = table.look_up(self.reader, sorted_once(ids))
        update.remove(self.reader, self.draft, old)
        table.remove(self.reader, self.draft, Rows(old.points, old.ids))
        payloads.drop_apart(self.draft, old)
        return len(old)

    def flush(self) -> None:
        if self._held:
            rows, self._held, self._held_ids = Rows.join(self._held), [], set()
            self._add(rows.sorted())

    def commit(self) -> None:
        self.flush()
        labels.save(self.reader, self.draft)
        self.draft.commit()
        self.reader.attach(self.draft.environment, self.draft.snapshot).aim()  # or the next query would have to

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


def encode(reader: Reader, writer: Writer, columns: Columns) -> Rows:
    """Assign ids, give labels their codes, and put large payloads apart."""
    assert columns.points is not None
    header, ids = writer.header, columns.ids
    if ids is None:
        if header.next_id + columns.count - 1 > MAX_ID:
            raise InvalidInputError(f"no ids are left above {header.next_id - 1}: give these records ids of their own")
        ids = np.arange(columns.count)
        ids += min(header.next_id, MAX_ID)
    rows = Rows(columns.points, ids)
    if columns.labels and columns.label_places is not None:
        rows.labels = labels.encode(reader, writer, columns.labels, columns.label_row).take(columns.label_places)
    if columns.payloads is not None and any(columns.payloads):
        payloads.attach(writer, rows, columns.payloads)
    if columns.count:
        header.next_id = max(header.next_id, 1 + int(ids[-1] if columns.ids is None else ids.max()))
    return rows


def require_found(ids: Ints, found: Array | None) -> None:
    if found is not None:
        raise MissingIdError(f"id {ids[found.argmin()]} is not in the store")


def sorted_once(ids: Ints) -> Ints:
    if is_ascending(ids):
        return ids
    ordered = np.sort(ids)
    return ordered.compress(np.append(ordered[1:] != ordered[:-1], True))


def _last_of_each_id(columns: Columns, ids: Ints) -> Columns:
    """Sorted by id."""
    if is_ascending(ids):
        return columns
    order = ids.argsort(kind="stable")
    rows = order[np.append(ids[order[1:]] != ids[order[:-1]], True)]
    return replace(
        columns,
        count=len(rows),
        points=None if columns.points is None else columns.points.take(rows, axis=0),
        ids=ids[rows],
        label_places=None if columns.label_places is None else columns.label_places[rows],
        payloads=None if columns.payloads is None else [columns.payloads[row] for row in rows.tolist()],
    )
