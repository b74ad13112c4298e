"""Turns callers' lists, arrays and frames into NumPy arrays, without losing the masks, units and names on them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from kdstore import machine
from kdstore.errors import InvalidInputError
from kdstore.results import Array

# Items of these types have no mask, unit or names.
PLAIN_TYPES = frozenset({float, int, list, tuple, np.ndarray, np.float64, np.float32, np.int64, np.int32})

# Up to so many items, it is not worth asking how much memory there is.
_FEW_ITEMS = 2**20
# About what a call needs for each id or label that it is given: as an object, in arrays, and to look it up.
_BYTES_AN_ITEM = 64
# What it needs for a number in a list of rows: in a flat list, and in an array.
_BYTES_A_NUMBER = 16
# Far more than any argument has, and within NumPy's limit.
_MOST_DIMENSIONS = 16


def as_array(values: Any, what: str, kinds: str, types: set[type] | None = None) -> Array:
    """Return an array that may share the caller's memory. Masked values become the text "masked".

    A caller that knows the `types` of a list's items can save a pass over it.
    """
    if type(values) is np.ndarray:
        return values
    if isinstance(values, (list, tuple)):
        return _from_items(values, what, kinds, types)
    if isinstance(values, range):
        _require_room(length_of(values), what)
    require_no_unit(values, what)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InvalidInputError(f"{what} must be an array of numbers: {error}") from None
    mask = getattr(values, "mask", np.False_) if isinstance(values, np.ndarray) else np.False_
    if mask is not np.False_ and array.dtype.kind in "fiubO" and mask.any():
        return np.where(mask, "masked", array.astype(object))
    return array


def as_list(values: Iterable[Any], what: str) -> list[Any]:
    """Read an iterable once. One that is too long for memory, or has no end, is refused."""
    if isinstance(values, range):
        return as_array(values, what, "iu").tolist()  # type: ignore[no-any-return]
    if isinstance(values, Mapping):
        raise InvalidInputError(f"{what} cannot be a mapping: give its .keys() or its .values()")
    items: list[Any] = []
    rest = iter(values)
    while more := list(islice(rest, _FEW_ITEMS)):
        items += more
        _require_room(len(items), what)
    return items


def length_of(values: Any) -> int:
    """Like `len`, which fails for a range of more than 2**63 numbers."""
    return max(0, -((values.start - values.stop) // values.step)) if isinstance(values, range) else len(values)


def from_fields(values: Any, what: str) -> Array:
    """Put the fields of a structured array or record side by side."""
    # A row of an astropy table gives bare numbers, and leaves their units with its columns.
    for column in (_own_attribute(values, "columns") or {}).values():
        require_no_unit(column, what)
    fields = [as_array(values[name], what, "fiub") for name in field_names(values)]
    if len({field.shape for field in fields}) > 1:
        raise InvalidInputError(f"each field of a {what} must be one number, but they are {values.dtype}")
    for name, field in zip(field_names(values), fields, strict=True):
        if field.dtype.kind not in "fiubO":
            raise InvalidInputError(f"the field {name!r} of a {what} must be a number, not {field.dtype}")
    return np.stack(fields, axis=-1)


def field_names(values: Any) -> Sequence[str]:
    """Return the fields of a structured array or record, or of an astropy table. Anything else has none."""
    dtype = _own_attribute(values, "dtype")
    return (dtype.names or ()) if isinstance(dtype, np.dtype) else ()


def column_names(values: Any, is_one_row: bool) -> Sequence[Any]:
    """Return the names of the coordinates in a frame, a structured array, a named tuple or a row of a frame."""
    if type(values) in PLAIN_TYPES or field_names(values):
        return field_names(values)
    # Arrow's `columns` are not names, so its `column_names` come first.
    for attribute in "column_names", "columns", *(("_fields", "index") if is_one_row else ()):
        if (names := _own_attribute(values, attribute)) is not None and not callable(names):
            return list(names)
    if isinstance(fields := getattr(_own_attribute(values, "dtype"), "fields", None), list):
        return [field.name for field in fields]  # a Polars series of structs
    return list(values.names) if hasattr(type(values), "levels") else ()  # a pandas MultiIndex


def names_in_each(rows: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return the names of the coordinates in each of a list's rows, or once for all if they are tuples of one type."""
    if rows and isinstance(rows[0], tuple) and len({*map(type, rows)}) == 1:
        rows = rows[:1]
    return [tuple(column_names(row, is_one_row=True)) for row in rows]


def is_sliceable(values: Any, dim: int) -> bool:
    """Return whether these are points that can be read a part at a time. Dask would compute each part afresh."""
    if field_names(values):
        # A row of an astropy table has no `ndim`, but knows its index.
        return getattr(values, "ndim", 1) == 1 and not hasattr(type(values), "index")
    is_array = hasattr(values, "__array__") and hasattr(values, "__getitem__") and not hasattr(values, "__dask_graph__")
    return is_array and tuple(getattr(values, "shape", ()))[1:] == (dim,)


def slice_rows(values: Any, start: int, stop: int) -> Any:
    """Return those rows, by position."""
    is_pandas = hasattr(type(values), "iloc") and not field_names(values)
    return (values.iloc if is_pandas else values)[start:stop]


def unit_of(value: Any) -> str:
    """Return the unit of an astropy, Pint or unyt quantity, or an empty string."""
    if hasattr(type(value), "as_unit"):
        return ""  # pandas' times have a unit too, but are refused as times
    for attribute in "unit", "units":
        unit = getattr(value, attribute, None) if isinstance(value, np.ndarray) else _own_attribute(value, attribute)
        if unit is not None and str(unit) not in ("", "dimensionless"):
            return str(unit)
    return ""


def require_no_unit(value: Any, what: str) -> None:
    if unit := unit_of(value):
        raise InvalidInputError(
            f"{what} has the unit {unit}, and a store keeps no units: convert it to plain numbers in the store's, "
            "which for a geo store are degrees and metres, and for a sky store degrees"
        )


def _own_attribute(value: Any, name: str) -> Any:
    """Return an attribute that the class defines. A frame would also answer with its column of that name."""
    return getattr(value, name, None) if hasattr(type(value), name) else None


def _from_items(items: Sequence[Any], what: str, kinds: str, types: set[type] | None = None) -> Array:
    """NumPy converts all items to suit the oddest. Unless that gives one of `kinds`, they stay objects."""
    types = types or {*map(type, items)}
    if types == {float} and "f" in kinds:
        return np.fromiter(items, np.float64)
    if types == {int}:
        with suppress(OverflowError):  # the general way keeps such an int, for the error to name
            return np.fromiter(items, np.int64)
    if list in types or tuple in types:
        _require_modest_shape(items, what)
        if types <= {list, tuple} and len(widths := {*map(len, items)}) == 1:
            numbers = _from_items(list(chain.from_iterable(items)), what, kinds)
            return numbers.reshape(len(items), *widths, *numbers.shape[1:])
    if not types <= PLAIN_TYPES and any(map(_may_hide_something, types)):
        items = [as_array(item, what, kinds)[()] if _may_hide_something(type(item)) else item for item in items]
    has_stray_bool = "b" not in kinds and (bool in types or np.bool_ in types)
    for dtype in (object,) if has_stray_bool else (None, object):
        try:
            array = np.asarray(items, dtype)
        except (ValueError, TypeError):
            continue
        if dtype or array.dtype.kind in kinds:
            return array
    return np.fromiter(items, object)


def _require_modest_shape(items: Sequence[Any], what: str) -> None:
    """Judge by the first item at each level. Lists that share their rows can stand for an array of any size."""
    count = 1
    for _ in range(_MOST_DIMENSIONS):
        count *= len(items)
        if not (items and isinstance(items := items[0], (list, tuple))):
            return _require_room(count, what, _BYTES_A_NUMBER)
    raise InvalidInputError(f"{what} must be numbers or rows of them, but is nested far deeper")


def _may_hide_something(kind: type) -> bool:
    return (issubclass(kind, np.ndarray) and kind is not np.ndarray) or hasattr(kind, "unit") or hasattr(kind, "units")


def _require_room(count: int, what: str, bytes_each: int = _BYTES_AN_ITEM) -> None:
    if count > _FEW_ITEMS and count * bytes_each > (limit := machine.memory_bytes()):
        raise InvalidInputError(
            f"{what} is too long for the {limit:,} bytes that this process may use: give fewer at a time"
        )
