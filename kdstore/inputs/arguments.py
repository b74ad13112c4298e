"""Checks on the numbers that callers pass: points, bounds and options. Errors name the row and the value.

Another thread may refill a caller's array at any time, so what is checked here and used afterwards is a copy.
"""

import math
import operator
import reprlib
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from kdstore import axes
from kdstore.errors import InvalidInputError
from kdstore.inputs import arrays, limits
from kdstore.inputs.arrays import as_array
from kdstore.inputs.values import is_missing
from kdstore.results import Array, Floats, Ints, OnProgress, ignore_progress
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import MAX_DIM, Layout

FLOAT64 = np.dtype(np.float64)
FEW_IDS = 64  # so many records are fetched in one kernel
_BOOLS = bool, np.bool_


class Corners(NamedTuple):
    """Corners that stored points can be compared with axis by axis."""

    lower: Floats
    upper: Floats
    offsets: Ints | None  # if the caller's boxes were cut into pieces, where those of each begin and end
    is_single: bool


class _Brief(reprlib.Repr):
    """Shows the start of a value, at a cost that does not grow with it."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 2

    def repr_instance(self, x: Any, level: int) -> str:
        for base, shown in (dict, self.repr_dict), (list, self.repr_list), (tuple, self.repr_tuple):
            if isinstance(x, base):
                return shown(x, level)  # type: ignore[arg-type]
        return super().repr_instance(x[: self.maxother] if isinstance(x, (str, bytes, bytearray)) else x, level)

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an int of some thousand digits.
        return super().repr_int(x, level) if x.bit_length() < 2000 else f"<an int of {x.bit_length()} bits>"


show = _Brief().repr


def small_batch(layout: Layout) -> int:
    """Return the most queries for which Python would take longer than the searches for their neighbours."""
    return 64 if layout.dim <= 5 else 0


def is_bare(value: Any) -> bool:
    """Tell whether it is one value, and not a column."""
    if isinstance(value, (str, bytes, bytearray, Mapping, Set)):
        return True
    return not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "shape")


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, (bool, np.timedelta64))


def as_text(value: Any, most_bytes: int) -> str | None:
    """Return text of up to so many bytes of UTF-8 as a plain `str`, and None for anything else."""
    try:
        is_text = isinstance(value, str) and len(value) <= most_bytes and len(encoded := value.encode()) <= most_bytes
    except UnicodeEncodeError:
        return None
    return encoded.decode() if is_text else None


def as_real(value: Any) -> float:
    """Return one real number as a float, and NaN for anything else or for one that a float cannot hold."""
    if type(value) is float:
        return value
    if type(value) is not int and arrays.unit_of(value):
        return math.nan
    if isinstance(value, (np.ndarray, np.generic)):
        is_real = value.ndim == 0 and value.dtype.kind in "fiub" and not getattr(value, "mask", False)
    else:
        is_real = not isinstance(value, (str, bytes, bytearray, memoryview))
    try:
        return float(value) if is_real else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def as_matrix(
    values: Any, layout: Layout, what: str, first_row: int = 0, may_be_missing: bool = False
) -> tuple[Array, bool]:
    """Return real numbers with a column for each of the store's axes, and whether they were given as one row.

    The array may still be the caller's memory.
    """
    dim = layout.dim
    if type(values) is np.ndarray and values.dtype is FLOAT64 and values.ndim <= 2 and values.shape[-1:] == (dim,):
        return (values[None], True) if values.ndim == 1 else (values, False)
    has_fields = type(values) is not list and arrays.field_names(values)
    types = {*map(type, values)} if isinstance(values, (list, tuple)) else set()
    array = arrays.from_fields(values, what) if has_fields else as_array(values, what, "fiub", types)
    rows = values if types and array.ndim > 1 else ()
    if array.ndim == 1 and array.dtype.kind == "O" and len(array) and not is_bare(array[0]):
        fits = [getattr(row, "ndim", 1) == 1 and not is_bare(row) and len(row) == dim for row in array]
        refuse_unless(np.array(fits), array, what, f"it needs {dim} coordinates", first_row)
        types = {*map(type, rows := list(array))}
        array = as_array(rows, what, "fiub", types)
    is_single = array.shape == (dim,)
    if is_single:
        array = array[None]
    elif array.shape == (0,):
        array = array.reshape(0, dim)
    elif array.ndim != 2 or array.shape[1] != dim:
        raise InvalidInputError(f"{what} must have shape ({dim},) or (n, {dim}), not {array.shape}")
    array = _as_numbers(array, what, first_row, may_be_missing)
    if rows and not types <= arrays.PLAIN_TYPES:
        array = np.take_along_axis(array, _order_in_each(rows, layout), axis=1)
    elif (has_fields or type(values) not in arrays.PLAIN_TYPES) and (names := arrays.column_names(values, is_single)):
        array = array.take(axes.store_order(names, dim, layout.metric), axis=1)
    return array, is_single


def as_queries(values: Any, layout: Layout, what: str = "query") -> tuple[Floats, bool]:
    queries, is_single = _as_floats(values, layout, what)
    _require_in_range(queries, layout, what, 0, FLOAT64)
    layout.space.wrap(queries)
    return queries, is_single


def as_points(values: Any, layout: Layout, first_row: int = 0) -> tuple[Array, bool]:
    """Return points to store, as the store's dtype, and whether they were given as one."""
    array, is_single = as_matrix(values, layout, "point", first_row)
    array = np.array(array, np.float64 if layout.space.wraps else None, order="C")
    _require_in_range(array, layout, "point", first_row, layout.dtype)
    layout.space.wrap(array)
    return layout.space.to_stored(array, layout.dtype), is_single


def _require_in_range(array: Array, layout: Layout, what: str, first_row: int, dtype: np.dtype[Any]) -> None:
    for rule, is_kept in limits.judge(array, layout.space, dtype):
        words = {
            limits.Rule.FINITE: "coordinates must be finite",
            limits.Rule.IN_RANGE: layout.space.rule_on_limits(dtype),
            limits.Rule.BYTE: "a uint8 store holds whole numbers from 0 to 255",
            limits.Rule.DIRECTION: "the vector is zero, or too short to have a direction, so it has no cosine",
        }
        refuse_unless(is_kept, array, what, words[rule], first_row)


def as_boxes(lo: Any, hi: Any, layout: Layout) -> Corners:
    (lower, one_lower), (upper, one_upper) = _as_floats(lo, layout, "lo"), _as_floats(hi, layout, "hi")
    if len(lower) != len(upper):
        if not (one_lower or one_upper):
            raise InvalidInputError(f"lo has {len(lower)} rows, but hi has {len(upper)}")
        lower, upper = (corner.copy() for corner in np.broadcast_arrays(lower, upper))
    if (pieces := layout.space.split_boxes(lower, upper)) is None:
        for corner, what in ((lower, "lo"), (upper, "hi")):
            refuse_unless(~np.isnan(corner), corner, what, "a box edge cannot be NaN")
        for verdict in layout.space.judge_boxes(lower, upper):
            refuse_unless(*verdict)
    assert pieces is not None
    return Corners(*pieces, one_lower and one_upper)


def as_radii(radius: Any, count: int) -> Floats:
    if type(radius) in (float, int) or (radii := as_array(radius, "radius", "fiu")).ndim == 0:
        return np.full(count, as_distance(radius, "radius"))
    if radii.shape != (count,):
        raise InvalidInputError(f"radius must be one number, or one for each of {count} queries, not {radii.shape}")
    if radii.dtype.kind in "bO":
        refuse_unless(np.array([type(each) not in _BOOLS for each in radii]), radii, "radius", "it is not a number")
    radii = np.array(_as_numbers(radii, "radius"), np.float64)
    refuse_unless(np.isfinite(radii) & (radii >= 0), radii, "radius", "it must be finite and not negative")
    return radii


def as_per_axis(value: Any, what: str) -> tuple[float, ...]:
    """Return one finite number, or several."""
    array = as_array(value, what, "fiu")
    numbers = tuple(math.nan if type(each) is bool else as_real(each) for each in array.ravel()[: MAX_DIM + 1].tolist())
    if array.ndim > 1 or not 0 < array.size <= MAX_DIM or not all(map(math.isfinite, numbers)):
        raise InvalidInputError(f"{what} must be a finite number, or one for each axis, not {show(value)}")
    return tuple(number + 0.0 for number in numbers)  # without -0.0


def for_each_axis(numbers: tuple[float, ...], dim: int, what: str) -> tuple[float, ...]:
    if len(numbers) not in (1, dim):
        raise InvalidInputError(f"{what} must be one number, or one for each of {dim} axes, not {len(numbers)}")
    return numbers * (dim // len(numbers))


def as_distance(value: Any, what: str, may_be_infinite: bool = False) -> float:
    distance = as_real(value)
    if not distance >= 0 or (distance == math.inf and not may_be_infinite) or type(value) in _BOOLS:
        arrays.require_no_unit(value, what)
        kind = "a number" if may_be_infinite else "a finite number"
        raise InvalidInputError(f"{what} must be {kind} that is not negative, not {show(value)}")
    return distance


def as_flag(value: Any, what: str) -> bool:
    """Any text is true to Python, even "no", so only bools, 0 and 1 are taken."""
    if not (type(value) in _BOOLS or (is_integer(value) and value in (0, 1))):
        raise InvalidInputError(f"{what} must be True or False, not {show(value)}")
    return bool(value)


def as_progress(value: OnProgress | None) -> OnProgress:
    if value is not None and not callable(value):
        raise InvalidInputError(f"progress must be a function that takes a Progress, or None, not {show(value)}")
    return ignore_progress if value is None else value


def as_choice(value: Any, what: str, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(f"{what} must be {' or '.join(map(repr, choices))}, not {show(value)}")
    return value


def as_count(value: Any, what: str) -> int:
    try:
        count = 0 if type(value) in _BOOLS else operator.index(value)
    except TypeError:
        count = 0
    if count < 1:
        raise InvalidInputError(f"{what} must be a whole number of at least 1, not {show(value)}")
    return min(count, MAX_ID)


def as_workers(value: Any) -> int:
    return -1 if isinstance(value, (int, np.integer)) and value == -1 else as_count(value, "workers (or -1, for all)")


def refuse_unless(is_good: Array, values: Array, what: str, rule: str, first_row: int = 0) -> None:
    if not is_good.all():
        place = np.unravel_index(int(is_good.argmin()), is_good.shape)
        shown = show(values.item(place) if values.dtype.kind not in "mM" else values[place])
        column = f", column {place[1]}" if len(place) > 1 and values.shape[1] > 1 else ""
        raise InvalidInputError(f"{what} in row {first_row + place[0]}{column} is {shown}: {rule}")


def _as_floats(values: Any, layout: Layout, what: str) -> tuple[Floats, bool]:
    array, is_single = as_matrix(values, layout, what)
    return np.array(array, np.float64, order="C"), is_single


def _order_in_each(rows: Any, layout: Layout) -> Ints:
    """Return the order of the axes in each of a list's rows, or once for all."""
    names = [each or tuple(range(layout.dim)) for each in arrays.names_in_each(rows)]
    orders = {each: axes.store_order(each, layout.dim, layout.metric) for each in set(names)}
    return np.array([orders[each] for each in names])


def _as_numbers(array: Array, what: str, first_row: int = 0, may_be_missing: bool = False) -> Array:
    """Return an array of a real dtype that is no wider than float64."""
    if array.dtype.kind in "fiub":
        if array.itemsize <= 8:
            return array
        with np.errstate(over="ignore"):
            return array.astype(np.float64)
    numbers = np.full(array.shape, math.nan)
    if array.dtype.kind == "O":
        numbers.flat[:] = [as_real(value) for value in array.flat]
    is_good = ~np.isnan(numbers)
    if may_be_missing:
        is_good[~is_good] = [is_missing(value) for value in array[~is_good]]
    refuse_unless(is_good, array, what, "it is not a number that a float can hold", first_row)
    return numbers
