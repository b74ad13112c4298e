"""Writes of single records, which wait by id until a read or the commit, and then go down the tree together."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from kdstore.errors import DuplicateIdError, InvalidInputError, MissingIdError
from kdstore.inputs.fields import as_category, place_of, refusal
from kdstore.inputs.ids import encode_strings
from kdstore.inputs.one import One
from kdstore.inputs.values import is_missing, key_of
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows
from kdstore.records import string_ids, table
from kdstore.records.dictionary import Dictionary
from kdstore.records.labels import codes_for, require_type
from kdstore.results import Array, Ints, Label
from kdstore.storage.fields import CATEGORY
from kdstore.storage.header import LABEL_DICTIONARY
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import LABELS, Column

# What is to become of a record: its point, its label's code and its payload, each None to keep what it has; and its
# field row and a mask of the fields that are given, as numbers.
Pending = tuple[Any, int | None, bytes | None, int, int]
# A field row and its mask, as numbers; and the categories, by place, that are yet to get their codes.
CheckedFields = tuple[int, int, Sequence[tuple[int, str]]]


@dataclass
class Patch:
    """Changes to records, in the order of their ids. What they leave out is zero in `rows`."""

    rows: Rows
    kept: dict[Column, Array]  # the bits that stay as they are, for each row or for all; by default, all of them
    packed: Sequence[Any] | None  # the payloads; None keeps one, or all
    lacks_point: Array | None = None


class Held:
    """A refused write changes nothing, and none that was taken can be refused later."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._header, self._row = reader, reader.header, reader.layout.field_row
        self.changes: dict[Any, Pending] = {}  # by the caller's id
        self.deleted: dict[Any, None] = {}  # these go first
        self.are_all_new = True
        self._codes: dict[tuple[int, Label], int] = {}

    def insert(self, one: One) -> Any:
        record_id, fields = one[0], self._check_fields(one[4])
        if record_id is None:
            record_id = require_ids_left(self._reader, 1)
        elif self._exists(record_id):
            raise already_stored(record_id, 0)
        self._hold(record_id, one, fields)
        return record_id

    def upsert(self, one: One) -> None:
        self._hold(one[0], one, self._check_fields(one[4]))
        self.are_all_new = False

    def update(self, one: One) -> None:
        fields = self._check_fields(one[4])
        if not self._exists(one[0]):
            raise MissingIdError(f"id {one[0]!r} is not in the store")
        self._hold(one[0], one, fields)
        self.are_all_new = False

    def delete(self, record_id: Any) -> int:
        if not self._exists(record_id):
            return 0
        self.changes.pop(record_id, None)
        self.deleted[record_id] = None
        return 1

    def knows(self, record_id: Any) -> bool:
        return record_id in self.changes or record_id in self.deleted

    def add_new(self, rows: Rows, packed: Sequence[bytes] | None) -> None:
        """Hold a few encoded records, whose ids are new."""
        count, layout = len(rows), self._reader.layout
        stored = rows.columns.get(layout.field_column)
        field_rows = [0] * count if stored is None else [int.from_bytes(row, "little") for row in stored.tolist()]
        points = layout.space.to_given(rows.points).tolist()
        columns = points, rows.column(LABELS).tolist(), packed or [b""] * count, field_rows, [0] * count
        self.changes.update(zip(rows.ids.tolist(), zip(*columns, strict=True), strict=True))

    def as_patch(self, ids: Ints) -> Patch:
        """Return the changes, given the int64 id of each."""
        layout, order, changes = self._reader.layout, ids.argsort(), list(self.changes.values())
        points, labels, packed, bits, masks = zip(*map(changes.__getitem__, order.tolist()), strict=True)
        patch, count = Patch(Rows(ids, ids[order]), {}, None), len(ids)
        if None in points:
            patch.lacks_point = np.array([point is None for point in points])
            points = tuple((0,) * layout.dim if point is None else point for point in points)
        coordinates = np.fromiter(chain.from_iterable(points), np.float64, count * layout.dim).reshape(count, -1)
        layout.space.wrap(coordinates)
        patch.rows.points = layout.space.to_stored(coordinates, layout.dtype)
        if any(labels):
            codes = patch.rows.columns[LABELS] = np.array([code or 0 for code in labels], LABELS.dtype)
            patch.kept[LABELS] = np.where(codes[:, None] > 0, np.uint8(0), np.uint8(255))
        if any(masks) or any(bits):
            row = layout.field_row
            values, given = (b"".join([n.to_bytes(row.size, "little") for n in each]) for each in (bits, masks))
            patch.rows.columns[layout.field_column] = np.frombuffer(bytearray(values), row.dtype)
            patch.kept[layout.field_column] = ~np.frombuffer(given, np.uint8).reshape(count, row.size)
        patch.packed = list(packed) if any(packed) else None
        return patch

    def _hold(self, record_id: Any, one: One, fields: CheckedFields) -> None:
        (_, point, label, packed, _), (bits, mask, categories) = one, fields
        if categories and label is not None:
            require_type(self._reader, [label], 0)  # before any category is added
        for place, category in categories:
            bits |= self._code(1 + place, category) << self._row.in_number[place][0]
        code = None if label is None else self._code(LABEL_DICTIONARY, label)
        if (before := self.changes.get(record_id)) is None:
            self.changes[record_id] = point, code, packed, bits, mask
        else:
            old_point, old_code, old_packed, old_bits, old_mask = before
            bits, mask = bits | old_bits & ~mask, mask | old_mask
            self.changes[record_id] = point or old_point, code or old_code, packed or old_packed, bits, mask
        if type(record_id) is int and record_id >= self._header.next_id:
            self._header.next_id = record_id + 1

    def _check_fields(self, fields: dict[str, Any] | None) -> CheckedFields:
        if fields is None:
            return 0, 0, ()
        row, bits, mask, categories = self._row, 0, 0, []
        for name, value in fields.items():
            place = row.places[name] if name in row.places else place_of(row, name)
            field, (shift, key_mask, presence) = row.fields[place], row.in_number[place]
            mask |= key_mask | presence
            if not is_missing(value):
                bits |= presence
                try:
                    if field.type == CATEGORY:
                        categories.append((place, as_category(value)))
                    else:
                        bits |= key_of(field, value) << shift & key_mask
                except ValueError as reason:
                    raise refusal(field, value, 0, reason) from None
        return bits, mask, categories

    def _code(self, dictionary: int, value: Any) -> int:
        if (code := self._codes.get((dictionary, value))) is None:
            if dictionary == LABEL_DICTIONARY:
                codes = codes_for(self._reader, [value], 0)
            else:
                codes = Dictionary(self._reader, dictionary).add([value])
            code = self._codes[dictionary, value] = codes.item(1)
        return code

    def _exists(self, record_id: Any) -> bool:
        if self.knows(record_id):
            return record_id in self.changes
        if type(record_id) is str:
            return bool(string_ids.find(self._reader, encode_strings([record_id])).item() >= 0)
        return record_id < self._header.next_id and table.has_id(self._reader, record_id)


def require_ids_left(reader: Reader, count: int) -> int:
    """Return the first of so many ids to assign."""
    if (first := reader.header.next_id) + count - 1 > MAX_ID:
        raise InvalidInputError(f"no ids are left above {first - 1}: give these records ids of their own")
    return first


def already_stored(record_id: int | str, row: int) -> DuplicateIdError:
    return DuplicateIdError(f"id {record_id!r} in row {row} is already in the store; upsert would move it")
