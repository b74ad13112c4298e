"""Turns columns into coordinates, and says what is wrong with one."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.axes import SPHERES
from kdstore.formats import cells
from kdstore.formats.cells import MINUS, Complain, show
from kdstore.formats.table import Column, pa, pc
from kdstore.inputs import limits
from kdstore.results import Array, Floats
from kdstore.space import NAMED, Space
from kdstore.space.geo import Geo
from kdstore.storage.layout import Layout

_MINUTES, _SECONDS = "'\u2032\u2019", '"\u2033\u201d'
_PART = r"[0-9]{1,3}(?:[.,][0-9]*)?"
_ANGLE = (
    rf"^\s*(?P<before>[NSEWnsew]?)\s*(?P<sign>[-+{''.join(MINUS)}]?)\s*(?P<whole>{_PART})(?:\s*(?P<unit>[°ºdh:\s])\s*"
    rf"(?:(?P<minutes>{_PART})(?:\s*m\s*(?P<lettered>{_PART})s|\s*[{_MINUTES}m:\s]\s*"
    rf"""(?:(?P<seconds>{_PART})\s*(?:[{_SECONDS}]|'')?)?)?)?)?\s*(?P<after>[NSEWnsew]?)\s*$"""
)
_HEMISPHERES = {
    "latitude": ("N", "S"),
    "declination": ("N", "S"),
    "longitude": ("E", "W"),
}  # the positive one comes first
_LONGEST_ANGLE = 60


def looks_like_angle(text: str) -> bool:
    return len(text) <= _LONGEST_ANGLE and bool(re.match(_ANGLE, text))


def looks_like_coordinate(text: str) -> bool:
    return cells.looks_numeric(text) or looks_like_angle(text)


def width_of(column: Column) -> int:
    """Return how many coordinates a column gives: one, or the usual length of its vectors."""
    if not hasattr(column, "value_lengths"):
        return 1
    return max(1, pc.mode(column.value_lengths())[0]["mode"].as_py()) if column.null_count < len(column) else 1


def to_numbers(column: Column, width: int, axis: str, decimal: str | None, complain: Complain, may_lack: bool) -> Array:
    """Convert a column. `axis` is its name on a sphere, and `decimal` is None unless the file is text."""
    if hasattr(column, "value_lengths"):
        return _to_vectors(column, width, complain, may_lack)
    if cells.is_numbers(column) and not column.null_count:
        return np.asarray(column)

    def convert(cell: Any) -> float:
        number: Any = cells.parse_number(cell, decimal or ".") if isinstance(cell, str) else cell
        if type(number) in (int, float):
            return float(number)
        if may_lack and cells.is_absent(cell):
            return np.nan
        if cell is None or (isinstance(cell, str) and not cell.strip()):
            raise ValueError("the coordinate is missing")
        if decimal and cells.looks_numeric(cell):
            raise ValueError(f"{show(cell)} is not a number with the decimal mark {decimal!r} (see --decimal)")
        raise ValueError(f"{show(cell)} is not a {axis if axis and looks_like_angle(str(cell)) else 'number'}")

    column = column.cast(pa.string()) if pa.types.is_decimal(column.type) or cells.is_numbers(column) else column
    is_text = cells.is_text(column)
    usual = cells.parsed(column, pa.float64(), decimal or ".")[0] if is_text else pa.nulls(len(column), pa.float64())
    if not usual.null_count:
        return np.asarray(usual)
    numbers, odd = np.array(usual.fill_null(0)), cells.where(usual.is_null())
    if axis and is_text:
        numbers[odd] = _to_degrees(column.take(odd), axis)
        odd = odd[np.isnan(numbers[odd])]
    numbers[odd] = [0 if each is None else each for each in cells.converted(column, odd, convert, complain)]
    return numbers


def _to_degrees(texts: Column, axis: str) -> Floats:
    """Read angles with a hemisphere or with minutes and seconds, and give NaN for other cells.

    A right ascension with minutes is in hours, unless it has the mark of degrees.
    """
    parts = pc.extract_regex(texts, _ANGLE)

    def part(*names: str) -> Column:
        return pc.binary_join_element_wise(*(parts.field(name).cast(pa.string()) for name in names), "")

    def number(*names: str) -> Array:
        return np.asarray(pc.replace_substring(pc.utf8_lpad(part(*names), 1, "0"), ",", ".").cast(pa.float64()))

    def is_in(column: Column, *values: str) -> Array:
        return np.asarray(pc.is_in(column, pa.array(values, pa.string())))

    letters, (north, south) = pc.utf8_upper(part("before", "after")), _HEMISPHERES.get(axis, ("", ""))
    whole, minutes, seconds = number("whole"), number("minutes"), number("lettered", "seconds")
    has_minutes, has_letter = ~is_in(part("minutes"), ""), ~is_in(letters, "")
    is_negative, is_hours = is_in(part("sign"), "-", *MINUS), is_in(part("unit"), "h")
    is_sound = np.asarray(parts.is_valid()) & is_in(letters, "", north, south) & ~(has_letter & is_negative)
    is_sound &= (
        (minutes < 60) & (seconds <= 60) & ~(has_minutes & (whole % 1 > 0)) & ~((seconds > 0) & (minutes % 1 > 0))
    )
    is_sound &= has_minutes | has_letter | is_in(part("unit"), "°", "º", "d", "h")
    if axis == SPHERES["sky"][0]:
        is_hours = is_hours | has_minutes & ~is_in(part("unit"), "°", "º", "d")
    else:
        is_sound &= ~is_hours
    degrees = (whole + (minutes + seconds / 60) / 60) * np.where(is_hours, 15, 1)
    return np.where(is_sound, np.where(is_negative | has_letter & is_in(letters, south), -degrees, degrees), np.nan)


def _to_vectors(column: Column, width: int, complain: Complain, may_lack: bool) -> Array:
    lengths = np.asarray(column.value_lengths().fill_null(-1))
    for position in np.flatnonzero((lengths != width) & ((lengths >= 0) | (not may_lack))).tolist():
        found = "is missing" if lengths[position] < 0 else f"has {lengths[position]} numbers, and most have {width}"
        complain(position, f"the vector {found}")
    rows = np.flatnonzero(lengths == width)
    items = (column if len(rows) == len(column) else column.take(rows)).flatten()
    numbers = to_numbers(items, 1, "", None, lambda at, why: complain(rows.item(at // width), why), may_lack)
    if len(rows) == len(column):
        return numbers.reshape(-1, width)
    vectors = np.full((len(column), width), np.nan)
    vectors[rows] = numbers.reshape(-1, width)
    return vectors


def unfit(points: Array, dtype: str, metric: str | float, layout: Layout | None) -> Iterator[tuple[int, int, str]]:
    """Yield the row, axis and fault of each coordinate that a store would refuse, or would alter unasked."""
    if points.dtype.kind != "f" and points.dtype.itemsize == 8:
        for row, axis in np.argwhere((points > 2**53) | (points < -(2**53))).tolist():
            yield row, axis, f"{show(points[row, axis])} is too large to keep exactly"
    space, dtype = (NAMED.get(str(metric), Space)(), dtype) if layout is None else (layout.space, layout.dtype.name)
    for rule, is_kept in limits.judge(points, space, np.dtype(dtype)):
        for row, axis in np.argwhere(~is_kept).tolist():
            yield row, axis, f"{show(points[row, axis])} {_breach(rule, space, dtype, axis)}"


def _breach(rule: limits.Rule, space: Space, dtype: str, axis: int) -> str:
    """Say how a coordinate on this axis breaks the rule."""
    if rule is limits.Rule.DIRECTION:
        return "begins a vector that is zero, and so has no cosine"
    if rule is not limits.Rule.IN_RANGE:
        return "is not finite" if rule is limits.Rule.FINITE else "is not a whole number from 0 to 255"
    lows, highs = space.limits(np.dtype(dtype))
    if space.is_scaled:
        return f"is beyond what int32 reaches on the store's grid, {lows[axis]:.10g} to {highs[axis]:.10g}"
    if isinstance(space, Geo):
        return f"is not a {SPHERES[space.name][axis]}, {lows[axis]:g} to {highs[axis]:g}"
    return "is too large for float32" if dtype == "float32" else f"is beyond ±{max(highs):g}"
