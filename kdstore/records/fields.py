"""The column of field rows. A category's keys are codes of its own dictionary."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.pages.reader import Reader
from kdstore.records.column_kind import ColumnKind
from kdstore.records.dictionary import Dictionary, Recover
from kdstore.results import Array
from kdstore.storage.fields import CATEGORY, FieldRow, GivenFields, Keys
from kdstore.storage.header import Header


class Fields(ColumnKind):
    def encode(self, target: Reader, checked: Array, extra: GivenFields) -> Array | None:
        row = target.layout.field_row
        for place in extra.places if row is not extra.row else ():
            if extra.row.fields[place] not in row.fields:
                raise InvalidInputError(f"the field {extra.row.fields[place].name!r} was altered during this call")
        # A write whose commit failed is encoded again.
        rows = rearranged(checked.copy() if extra.categories else checked, extra.row, row)
        for place, distinct in extra.categories.items():
            place = row.places[extra.row.fields[place].name]
            _recode(row, rows, place, category_of(target, place).add(distinct).take)
        return rows if row.fields else None

    def kept_bits(self, target: Reader, extra: GivenFields) -> Array:
        row = target.layout.field_row
        return ~row.mask_of([row.places[extra.row.fields[place].name] for place in extra.places])

    def carry(self, source: Reader, values: Array, target: Reader) -> Array | None:
        old, row = source.layout.field_row, target.layout.field_row
        rows = rearranged(values, old, row)
        for place in row.categories:
            if row.fields[place] in old.fields:
                decode = category_of(source, old.places[row.fields[place].name]).decode
                _recode(row, rows, place, partial(category_of(target, place).carry, decode=decode))
        return rows if row.fields else None

    def salvage(self, recover: Recover, values: Array, target: Reader) -> tuple[Array | None, int]:
        row, lost = target.layout.field_row, 0
        for place in row.categories:
            before = np.count_nonzero(codes := row.keys_in(values, place))
            _recode(row, values, place, partial(category_of(target, place).salvage, recover=recover))
            row.bytes_of(values)[codes == 0] &= ~row.mask_of([place])
            lost += int(before - np.count_nonzero(codes))
        return values, lost

    def find_problem(self, header: Header, values: Array) -> str | None:
        row = header.layout.field_row
        for place, (keys, present) in enumerate(row.unpack(values, range(len(row.fields)))):
            assert present is not None
            if place in row.categories and (present & ((keys < 1) | (keys > header.dictionaries[1 + place]))).any():
                return "is not in its dictionary"
            if ((keys != 0) > present).any():
                return "is missing, but has a value"
        return None


def category_of(reader: Reader, place: int) -> Dictionary:
    return Dictionary(reader, 1 + place)


def decode(reader: Reader, rows: Array, places: list[int]) -> dict[str, Array]:
    """Return the values of those fields as callers get them, by name."""
    row, columns = reader.layout.field_row, {}
    for place, (keys, present) in zip(places, row.unpack(rows, places), strict=True):
        field = row.fields[place]
        assert present is not None
        if field.type == CATEGORY:
            values = category_of(reader, place).decode_to_array(keys)
        elif (values := field.from_keys(keys)).dtype.kind in "fM":
            values[~present] = "NaT" if field.kind == "M" else np.nan
        else:
            values = np.ma.MaskedArray(values, ~present)
        columns[field.name] = values
    return columns


def rearranged(rows: Array, old: FieldRow, new: FieldRow) -> Array:
    """Return rows of another layout, with the fields that both have. They are the same array if the layouts are."""
    if old.fields == new.fields:
        return rows
    shared = [field.name for field in old.fields if field in new.fields]
    columns: list[Keys] = old.unpack(rows, [old.places[name] for name in shared])
    return new.pack({new.places[name]: keys for name, keys in zip(shared, columns, strict=True)}, len(rows))


def _recode(row: FieldRow, rows: Array, place: int, recode: Callable[[Array], Array]) -> None:
    codes = row.keys_in(rows, place)
    codes[:] = recode(codes)
