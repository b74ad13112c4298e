"""Checks on the ids that callers pass: integers, or the strings of a store that has those."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs import arrays, sequences
from kdstore.inputs.arguments import as_text, is_array, is_integer, refuse_unless, show
from kdstore.inputs.arrays import as_array
from kdstore.inputs.values import is_missing
from kdstore.lazy import import_module
from kdstore.pages.rows import Rows, offsets_of
from kdstore.results import Array, Groups, Ints, Neighbors
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import Layout

MAX_STRING_BYTES = 255
# Checked ids. Strings are the payloads of rows, whose own ids are 0, or -1 for the padding None.
GivenIds = Ints | Rows

_RULE_FOR_STRINGS = f"this store's ids are text of up to {MAX_STRING_BYTES} bytes"


def as_given_ids(
    values: Any, layout: Layout, first_row: int = 0, *, may_be_padded: bool = False
) -> tuple[GivenIds, tuple[int, ...]]:
    """Return ids of the store's type, flat, and the shape that they had."""
    if layout.has_string_ids:
        return _as_strings(values, first_row, may_be_padded)
    return as_ids(values, first_row, least=-may_be_padded)


def as_ids(values: Any, first_row: int = 0, *, least: int = 0) -> tuple[Ints, tuple[int, ...]]:
    """Return the ids, flat, and the shape that they had."""
    if type(values) is int and least <= values <= MAX_ID:
        return np.array([values]), ()
    if type(values) not in arrays.PLAIN_TYPES:
        values = _as_id_container(values)
    array = as_array(values, "ids", "iu")
    if array.ndim > 1 and isinstance(values, (list, tuple)) and not {*map(type, values)} <= arrays.PLAIN_TYPES:
        for row in values:
            _require_one_column(row, is_one_row=True)
    flat, kind, rule = array.flatten(), array.dtype.kind, "ids are whole numbers from 0 to 2**63 - 1"
    if kind in "UTO" and flat.size and isinstance(flat[0], str):
        rule += ', unless the store is created with id_type="str"'
    if kind not in "iu":
        refuse_unless(_are_ids(flat, least), flat, "id", rule, first_row)
    elif flat.size and not (least <= int(flat.min()) and (kind == "i" or int(flat.max()) <= MAX_ID)):
        refuse_unless((least <= flat) & (flat <= MAX_ID), flat, "id", rule, first_row)
    return np.ascontiguousarray(flat, np.int64), array.shape


def as_id_filter(values: Any, layout: Layout, what: str) -> GivenIds:
    """Return the ids of `among` or `exclude`. Several rows of them would look like a filter for each query."""
    ids, shape = as_given_ids(values, layout, may_be_padded=True)
    if len(shape) > 1 and shape[0] > 1:
        raise InvalidInputError(
            f"{what} has shape {shape}, but one set of ids serves every query: "
            "flatten it if that is meant, or make a call for each query"
        )
    return ids


def as_id_for_each(values: Any, layout: Layout, count: int) -> GivenIds:
    """Return the ids of `exclude_each`."""
    ids, shape = as_given_ids(values, layout, may_be_padded=True)
    if shape not in ((), (count,), (count, 1)):
        raise InvalidInputError(f"exclude_each must have one id for each of {count} queries, not the shape {shape}")
    return ids


def _as_strings(values: Any, first_row: int, may_be_padded: bool) -> tuple[Rows, tuple[int, ...]]:
    if isinstance(values, str):
        return encode_strings([values], first_row, may_be_padded), ()
    if type(values) not in arrays.PLAIN_TYPES:
        values = _as_id_container(values)
    if (column := sequences.as_arrow(values)) is not None:
        if (strings := _from_arrow(column)) is not None and (may_be_padded or not column.null_count):
            return strings, (len(strings),)
        values = column.to_pylist()
    if isinstance(values, (list, tuple)) and (not values or isinstance(values[0], str)):
        return encode_strings(items := list(values), first_row, may_be_padded), (len(items),)
    array = as_array(values, "ids", "O")
    return encode_strings(array.ravel().tolist(), first_row, may_be_padded), array.shape


def encode_strings(items: list[Any], first_row: int = 0, may_be_padded: bool = False) -> Rows:
    """Check a flat list of string ids."""
    ids = np.zeros(len(items), np.int64)
    try:
        data = (joined := "".join(items)).encode()
        sizes = np.fromiter(
            map(len, items if len(data) == len(joined) else map(str.encode, items)), np.int64, len(items)
        )
        if not len(items) or sizes.item(sizes.argmax()) <= MAX_STRING_BYTES:
            return Rows(np.empty((len(items), 0)), ids, {}, offsets_of(sizes), np.frombuffer(data, np.uint8))
    except (TypeError, UnicodeEncodeError):
        pass
    is_padding = [may_be_padded and is_missing(item) for item in items]
    for row, item in enumerate(items):
        if not is_padding[row] and as_text(item, MAX_STRING_BYTES) is None:
            raise InvalidInputError(f"id in row {first_row + row} is {show(item)}: {_RULE_FOR_STRINGS}")
    strings = encode_strings(["" if is_none else item for item, is_none in zip(items, is_padding, strict=True)])
    strings.ids[is_padding] = -1
    return strings


def _from_arrow(column: Any) -> Rows | None:
    """Copy the strings out of an Arrow array. Returns None unless they are valid ids or missing."""
    pa = import_module("pyarrow")
    if not len(column) or column.type not in (pa.string(), pa.large_string()):
        return None
    ids = -column.is_null().to_numpy(zero_copy_only=False).astype(np.int64)
    column = column.cast(pa.large_string()).fill_null("")
    _, ends, data = column.buffers()
    offsets = np.frombuffer(ends, np.int64, len(column) + 1, 8 * column.offset)
    if np.diff(offsets).max() > MAX_STRING_BYTES:
        return None
    content = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]].copy()
    return Rows(np.empty((len(column), 0)), ids, {}, offsets - offsets[0], content)


def _as_id_container(values: Any) -> Any:
    if isinstance(values, (Neighbors, Groups)):
        # A distance of 0.0 would pass for an id.
        raise InvalidInputError(f"ids cannot be a whole {type(values).__name__}: give its .ids")
    _require_one_column(values, is_one_row=isinstance(values, tuple))
    if isinstance(values, bytearray):
        return bytes(values)  # which is refused, and not read as a list of small ids
    if isinstance(values, Iterable) and not (isinstance(values, (range, str, bytes)) or is_array(values)):
        return arrays.as_list(values, "ids")
    return values


def _require_one_column(ids: Any, is_one_row: bool) -> None:
    """Refuse a table whose other columns would pass for ids. Numbered columns are those of a plain matrix."""
    if len(names := arrays.column_names(ids, is_one_row)) > 1 and not all(map(is_integer, names)):
        raise InvalidInputError(f"ids cannot be a table with the columns {show(names)}: give the column of ids")


def _are_ids(values: Array, least: int) -> Array:
    if values.dtype.kind == "f":
        return _are_exact_ids(values, least)
    return np.array([_is_id(value, least) for value in values], bool)


def _is_id(value: Any, least: int) -> bool:
    if isinstance(value, (float, np.floating)):
        return bool(_are_exact_ids(np.asarray(value), least))
    return is_integer(value) and least <= int(value) <= MAX_ID


def _are_exact_ids(floats: Array, least: int) -> Array:
    """Past its last exact integer, a float may already be another id than was meant."""
    limit = 2.0 ** min(np.finfo(floats.dtype).nmant + 1, 63)
    are_exact: Array = (least <= floats) & (floats < limit) & (floats == np.floor(floats))
    return are_exact
