"""Checks on the numbers that callers pass: points, ids, bounds and options. Errors name the row and the value."""

import math
import operator
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.results import Array, Floats, Ints
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import Layout

_GEO_LIMITS = np.array([90.0, 180.0])
_FLOAT32_MAX = float(np.finfo(np.float32).max)

show = reprlib.repr


def as_matrix(values: Any, dim: int, what: str, first_row: int = 0) -> tuple[Array, bool]:
    """Real numbers of shape (n, dim), and whether they were given as one row."""
    array = values if type(values) is np.ndarray else _as_array(values, what, dim, first_row)
    is_single = array.ndim == 1 and len(array) == dim
    if array.shape == (0,):
        array = array.reshape(0, dim)
    elif not is_single and (array.ndim != 2 or array.shape[1] != dim):
        raise InvalidInputError(f"{what} must have shape ({dim},) or (n, {dim}), not {array.shape}")
    if is_single:
        array = array[None]
    if array.dtype.kind not in "fiub":
        array = _from_objects(array, what, first_row)
    return array, is_single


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
    if type(radius) in (float, int) or np.ndim(radius) == 0:
        return np.full(count, as_distance(radius, "radius"))
    radii = np.asarray(radius)
    if radii.shape != (count,):
        raise InvalidInputError(f"radius must be one number, or one for each of {count} queries, not {radii.shape}")
    radii = as_matrix(radii[:, None], 1, "radius")[0][:, 0]
    refuse_unless(np.isfinite(radii) & (radii >= 0), radii, "radius", "it must be finite and not negative")
    return np.ascontiguousarray(radii, np.float64)


def as_distance(value: Any, what: str, may_be_infinite: bool = False) -> float:
    try:
        distance = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        distance = math.nan
    if not distance >= 0 or (distance == math.inf and not may_be_infinite):
        kind = "a number" if may_be_infinite else "a finite number"
        raise InvalidInputError(f"{what} must be {kind} that is not negative, not {show(value)}")
    return distance


def as_count(value: Any, what: str) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        count = 0
    if count < 1 or value is True:
        raise InvalidInputError(f"{what} must be a whole number of at least 1, not {show(value)}")
    return min(count, MAX_ID)


def as_workers(value: Any) -> int:
    return -1 if isinstance(value, int | np.integer) and value == -1 else as_count(value, "workers (or -1, for all)")


def as_ids(values: Any, first_row: int = 0, *, least: int = 0) -> tuple[Ints, tuple[int, ...]]:
    """Flat ids, and the shape that they had."""
    if type(values) is int and least <= values <= MAX_ID:
        return np.array([values]), ()
    if isinstance(values, Iterable) and not isinstance(values, list | tuple | str | bytes):
        values = values if hasattr(values, "__array__") else list(values)
    try:
        array = np.asarray(values)
    except ValueError:
        raise InvalidInputError("ids must be whole numbers, in rows of one length") from None
    if array.dtype.kind == "f" and isinstance(values, list | tuple):
        array = np.array(values, object)  # a list of large integers must not pass through floats
    flat, rule = array.ravel(), "ids are whole numbers from 0 to 2**63 - 1"
    if flat.dtype.kind in "iu":
        if flat.size and not (least <= int(flat.min()) and int(flat.max()) <= MAX_ID):
            refuse_unless((least <= flat) & (flat <= MAX_ID), flat, "id", rule, first_row)
    else:
        refuse_unless(np.array([_is_id(value, least) for value in flat.tolist()], bool), flat, "id", rule, first_row)
    return np.ascontiguousarray(flat, np.int64), array.shape


def refuse_unless(is_good: Array, values: Array, what: str, rule: str, first_row: int = 0) -> None:
    if not is_good.all():
        place = np.unravel_index(int(is_good.argmin()), is_good.shape)
        value = values[place]
        shown = show(value.item() if isinstance(value, np.generic) else value)
        column = f", column {place[1]}" if len(place) > 1 and values.shape[1] > 1 else ""
        raise InvalidInputError(f"{what} in row {first_row + place[0]}{column} is {shown}: {rule}")


def _is_id(value: Any, least: int) -> bool:
    if isinstance(value, float | np.floating):
        # Past 2**53, a float may already be another id than was meant.
        return bool(least <= value < 2**53 and value == int(value))
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(least <= value <= MAX_ID)


def _as_array(values: Any, what: str, dim: int, first_row: int) -> Array:
    if isinstance(values, np.ndarray) and getattr(values, "mask", np.False_).any():
        raise InvalidInputError(f"some {what} coordinates are masked: fill them in or leave those rows out")
    try:
        array = np.asarray(values)
        # NumPy turns all numbers to text if one value is, which would hide the culprit.
        return np.array(values, object) if array.dtype.kind in "US" and isinstance(values, list) else array
    except (ValueError, TypeError) as error:
        for row, value in enumerate(values if isinstance(values, list | tuple) else (), first_row):
            if not hasattr(value, "__len__") or len(value) != dim:
                raise InvalidInputError(f"{what} in row {row} is {show(value)}: it needs {dim} coordinates") from None
        raise InvalidInputError(f"{what} must be an array of numbers: {error}") from None


def _from_objects(array: Array, what: str, first_row: int) -> Floats:
    numbers = np.empty(array.shape)
    for place, value in np.ndenumerate(array):
        try:
            if array.dtype.kind != "O" or isinstance(value, str | bytes | complex):
                raise TypeError
            numbers[place] = float(value)
        except (TypeError, ValueError, OverflowError):
            row, column = first_row + place[0], place[1]
            raise InvalidInputError(f"{what} in row {row}, column {column} is {show(value)}: not a number") from None
    return numbers
