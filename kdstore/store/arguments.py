"""Checks on the numbers that callers pass: points, ids, bounds and options. Errors name the row and the value."""

import math
import operator
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.results import Array, Floats, Ints
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import Layout

_GEO_LIMITS = np.array([90.0, 180.0])
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print an int of some thousand digits.
        return super().repr_int(x, level) if x.bit_length() < 2000 else f"<an int of {x.bit_length()} bits>"


show = _Brief().repr


def is_bare(value: Any) -> bool:
    """Whether it is one value, and not a column."""
    if isinstance(value, (str, bytes, bytearray, Mapping, Set)):
        return True
    return not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "shape")


def is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, (bool, np.timedelta64))


def as_real(value: Any) -> float:
    """NaN for anything but one real number that a float can hold."""
    if type(value) is float:
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        is_real = value.ndim == 0 and value.dtype.kind in "fiub" and not getattr(value, "mask", False)
    else:
        is_real = not isinstance(value, (str, bytes, bytearray, memoryview))
    try:
        return float(value) if is_real else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def as_matrix(values: Any, dim: int, what: str, first_row: int = 0) -> tuple[Array, bool]:
    """Real numbers of shape (n, dim), and whether they were given as one row."""
    array = values if type(values) is np.ndarray else _as_array(values, what, "fiub")
    if array.ndim == 1 and array.dtype.kind == "O" and len(array) and not is_bare(array[0]):
        fits = [getattr(row, "ndim", 1) == 1 and not is_bare(row) and len(row) == dim for row in array]
        refuse_unless(np.array(fits), array, what, f"it needs {dim} coordinates", first_row)
        array = _as_array(list(array), what, "fiub")
    is_single = array.shape == (dim,)
    if is_single:
        array = array[None]
    elif array.shape == (0,):
        array = array.reshape(0, dim)
    elif array.ndim != 2 or array.shape[1] != dim:
        raise InvalidInputError(f"{what} must have shape ({dim},) or (n, {dim}), not {array.shape}")
    return _as_numbers(array, what, first_row), is_single


def as_queries(values: Any, layout: Layout, what: str = "query") -> tuple[Floats, bool]:
    """Kernels check the range of queries as they go; `require_in_range` then names the culprit."""
    array, is_single = as_matrix(values, layout.dim, what)
    return np.ascontiguousarray(array, np.float64), is_single


def as_points(values: Any, layout: Layout, first_row: int = 0) -> tuple[Array, bool]:
    """Points to store, as the store's dtype."""
    array, is_single = as_matrix(values, layout.dim, "point", first_row)
    limit = min(layout.magnitude_limit, _FLOAT32_MAX if layout.dtype == np.float32 else math.inf)
    require_in_range(array, layout, "point", first_row, limit)
    if layout.dtype == np.uint8 and array.dtype != np.uint8:
        is_byte = (array >= 0) & (array <= 255) & (array % 1 == 0)
        refuse_unless(is_byte, array, "point", "a uint8 store holds whole numbers from 0 to 255", first_row)
    return np.ascontiguousarray(array, layout.dtype), is_single


def require_in_range(array: Array, layout: Layout, what: str, first_row: int = 0, limit: float | None = None) -> None:
    limit = layout.magnitude_limit if limit is None else limit
    if array.size == 0 or (not layout.is_geo and -limit <= float(array.min()) and float(array.max()) <= limit):
        return
    if not layout.is_geo or not (np.abs(array, dtype=np.float64) <= _GEO_LIMITS).all():
        refuse_unless(np.isfinite(array), array, what, "coordinates must be finite", first_row)
        rule = f"coordinates must be within ±{limit:.3g}, or distances could overflow"
        if layout.is_geo:
            rule = "latitude, which comes first, must be within ±90, and longitude within ±180"
        limits = _GEO_LIMITS if layout.is_geo else np.float64(limit)
        refuse_unless((-limits <= array) & (array <= limits), array, what, rule, first_row)


def as_boxes(lo: Any, hi: Any, layout: Layout) -> tuple[Floats, Floats, bool]:
    (lower, one_lower), (upper, one_upper) = as_queries(lo, layout, "lo"), as_queries(hi, layout, "hi")
    if len(lower) != len(upper):
        if not (one_lower or one_upper):
            raise InvalidInputError(f"lo has {len(lower)} rows, but hi has {len(upper)}")
        lower, upper = (corner.copy() for corner in np.broadcast_arrays(lower, upper))
    return lower, upper, one_lower and one_upper


def require_ordered(lower: Floats, upper: Floats, layout: Layout) -> None:
    for corner, what in ((lower, "lo"), (upper, "hi")):
        refuse_unless(~np.isnan(corner), corner, what, "a box edge cannot be NaN")
    is_ordered = lower <= upper
    is_ordered[:, 1:] |= layout.is_geo
    refuse_unless(is_ordered, lower, "lo", "it is above hi")


def as_radii(radius: Any, count: int) -> Floats:
    if type(radius) in (float, int) or (radii := _as_array(radius, "radius", "fiub")).ndim == 0:
        return np.full(count, as_distance(radius, "radius"))
    if radii.shape != (count,):
        raise InvalidInputError(f"radius must be one number, or one for each of {count} queries, not {radii.shape}")
    radii = _as_numbers(radii, "radius")
    refuse_unless(np.isfinite(radii) & (radii >= 0), radii, "radius", "it must be finite and not negative")
    return np.ascontiguousarray(radii, np.float64)


def as_distance(value: Any, what: str, may_be_infinite: bool = False) -> float:
    distance = as_real(value)
    if not distance >= 0 or (distance == math.inf and not may_be_infinite):
        kind = "a number" if may_be_infinite else "a finite number"
        raise InvalidInputError(f"{what} must be {kind} that is not negative, not {show(value)}")
    return distance


def as_choice(value: Any, what: str, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInputError(f"{what} must be {' or '.join(map(repr, choices))}, not {show(value)}")
    return value


def as_count(value: Any, what: str) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        count = 0
    if count < 1 or value is True:
        raise InvalidInputError(f"{what} must be a whole number of at least 1, not {show(value)}")
    return min(count, MAX_ID)


def as_workers(value: Any) -> int:
    return -1 if isinstance(value, (int, np.integer)) and value == -1 else as_count(value, "workers (or -1, for all)")


def as_ids(values: Any, first_row: int = 0, *, least: int = 0) -> tuple[Ints, tuple[int, ...]]:
    """Flat ids, and the shape that they had."""
    if type(values) is int and least <= values <= MAX_ID:
        return np.array([values]), ()
    if isinstance(values, Iterable) and not isinstance(values, (list, tuple, str, bytes)) and not is_array(values):
        values = list(values)
    array = _as_array(values, "ids", "iu")
    flat, kind, rule = array.ravel(), array.dtype.kind, "ids are whole numbers from 0 to 2**63 - 1"
    if kind not in "iu":
        refuse_unless(_are_ids(flat, least), flat, "id", rule, first_row)
    elif flat.size and not (least <= int(flat.min()) and int(flat.max()) <= MAX_ID):
        refuse_unless((least <= flat) & (flat <= MAX_ID), flat, "id", rule, first_row)
    return np.ascontiguousarray(flat, np.int64), array.shape


def refuse_unless(is_good: Array, values: Array, what: str, rule: str, first_row: int = 0) -> None:
    if not is_good.all():
        place = np.unravel_index(int(is_good.argmin()), is_good.shape)
        shown = show(values.item(place) if values.dtype.kind not in "mM" else values[place])
        column = f", column {place[1]}" if len(place) > 1 and values.shape[1] > 1 else ""
        raise InvalidInputError(f"{what} in row {first_row + place[0]}{column} is {shown}: {rule}")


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


def _as_array(values: Any, what: str, kinds: str) -> Array:
    """NumPy converts all items of a list to suit the oddest. Unless that gives one of `kinds`, they stay objects."""
    if isinstance(values, (list, tuple)):
        for dtype in None, object:
            try:
                array = np.asarray(values, dtype)
            except (ValueError, TypeError):
                continue
            if dtype or array.dtype.kind in kinds:
                return array
        return np.fromiter(values, object)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise InvalidInputError(f"{what} must be an array of numbers: {error}") from None
    mask = getattr(values, "mask", np.False_) if isinstance(values, np.ndarray) else np.False_
    if mask is not np.False_ and array.dtype.kind in "fiubO" and mask.any():
        return np.where(mask, "masked", array.astype(object))
    return array


def _as_numbers(array: Array, what: str, first_row: int = 0) -> Array:
    """An array of a real dtype that is no wider than float64."""
    if array.dtype.kind in "fiub":
        if array.itemsize <= 8:
            return array
        with np.errstate(over="ignore"):
            return array.astype(np.float64)
    numbers = np.full(array.shape, math.nan)
    if array.dtype.kind == "O":
        numbers.flat[:] = [as_real(value) for value in array.flat]
    refuse_unless(~np.isnan(numbers), array, what, "it is not a number that a float can hold", first_row)
    return numbers
