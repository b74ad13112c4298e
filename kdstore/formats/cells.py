"""Turns columns into coordinates, ids and labels, and says what is wrong with a cell."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kdstore.axes import SPHERES
from kdstore.errors import InvalidInputError
from kdstore.formats.rows import plain_values
from kdstore.formats.table import FileColumn
from kdstore.inputs import limits
from kdstore.inputs.labels import MAX_LABEL_BYTES
from kdstore.inputs.sequences import is_arrow
from kdstore.inputs.values import from_text
from kdstore.results import Array, Floats, Ints, Label
from kdstore.space import NAMED, Space
from kdstore.space.geo import Geo
from kdstore.storage.fields import Field
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import Layout

Complain = Callable[[int, str], None]
"""Is called with a field's position in its column and what is wrong with it."""

_ANY_TIME = Field("", "datetime64[ns]")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,30})([.,]0*)?\s*")
_PADDED = re.compile(r"\s*0[0-9]{1,29}([.,]0*)?\s*")
# What a spreadsheet leaves of a long number, or of none.
_RUINED = re.compile(r"\s*([+-]?[0-9]*[.,][0-9]+[eE][+-][0-9]+)?\s*")
_GROUPED_THOUSANDS = re.compile(r"\s*[+-]?[1-9][0-9]{0,2},[0-9]{3}\s*")


def values(column: FileColumn) -> list[Any]:
    """Return a column as Python's own values."""
    return column if isinstance(column, list) else list(column.tolist())


def plain(column: Any) -> list[Any]:
    """Return a new list of the values of any column, Arrow's too. NumPy's bytes become text, and its times stay."""
    if is_arrow(column):
        return plain_values(column)
    if isinstance(column, np.ndarray) and column.dtype.kind == "S":
        column = np.char.decode(column)
    return list(column if isinstance(column, list) or column.dtype.kind in "mM" else column.tolist())


def is_absent(cell: object) -> bool:
    """Tell whether a cell stands for no number: it is empty, or a word such as NA."""
    return cell is None or (isinstance(cell, str) and from_text(_ANY_TIME, cell) is None)


def show(field: object) -> str:
    if isinstance(field, np.datetime64):
        return str(field)
    text = repr(field.item() if isinstance(field, np.generic) else field)
    return text if len(text) <= 60 else text[:57] + "..."


def parse_number(text: str, decimal: str) -> float | None:
    # Python would read 1_0 as ten, and beside a decimal comma a point groups thousands.
    if "_" in text or (decimal == "," and "." in text):
        return None
    try:
        return float(text.replace(decimal, "."))
    except ValueError:
        return None


def looks_numeric(text: str) -> bool:
    return any(parse_number(text, decimal) is not None for decimal in ".,")


def decimal_mark(columns: Iterable[FileColumn], geo: bool) -> str:
    """Find the decimal mark of text columns, where their fields leave no doubt."""
    texts = [text for column in columns for text in column[:1000]]
    commas = [text for text in texts if "," in text and looks_numeric(text)]
    if len(commas) <= sum("." in text for text in texts):
        return "."
    if not geo and all(_GROUPED_THOUSANDS.fullmatch(text) for text in commas):
        raise InvalidInputError(
            f"the comma in {commas[0]!r} may mark decimals or thousands; "
            "pass --decimal , or save the file without thousands separators"
        )
    return ","


def to_numbers(column: FileColumn, decimal: str | None, complain: Complain, allow_missing: bool) -> Array:
    """Convert a column to numbers. `decimal` is None unless every field is text."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "fiu":
        return column
    fields = values(column)
    if decimal is not None and not any(mark in "".join(fields) for mark in ("_" if decimal == "." else "_.")):
        with suppress(ValueError):
            return np.array(fields if decimal == "." else [c.replace(",", ".") for c in fields], np.float64)
    numbers: Floats = np.zeros(len(fields))
    for position, field in enumerate(fields):
        number = parse_number(field, decimal or ".") if isinstance(field, str) else field
        if type(number) in (int, float):
            numbers[position] = number
        elif allow_missing and is_absent(field):
            numbers[position] = np.nan
        else:
            complain(position, _not_a_number(field, decimal))
    return numbers


def _not_a_number(field: object, decimal: str | None) -> str:
    if field is None or (isinstance(field, str) and not field.strip()):
        return "the coordinate is missing"
    if decimal and isinstance(field, str) and looks_numeric(field):
        return f"{show(field)} is not a number with the decimal mark {decimal!r} (see --decimal)"
    return f"{show(field)} is not a number"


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


def id_type(column: Any, skips_bad_rows: bool) -> str:
    """Choose the type of a column's ids. Where bad rows are expected, a few words among numbers are such rows."""
    present = [cell for cell in plain(column) if cell is not None and cell != ""]
    words = sum(map(_needs_string_id, present))
    return "str" if words > skips_bad_rows * len(present) // 2 or first_padded(present) is not None else "int"


def _needs_string_id(cell: object) -> bool:
    if isinstance(cell, str) and not _RUINED.fullmatch(cell):
        cell = _whole(cell)
        return cell is None or cell > MAX_ID
    return type(cell) is int and not 0 <= cell <= MAX_ID


def first_padded(column: FileColumn) -> int | None:
    """Return the position of the first whole number that is written with zeros in front."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "iuf":
        return None
    return next((at for at, cell in enumerate(column) if isinstance(cell, str) and _PADDED.fullmatch(cell)), None)


def to_ids(column: FileColumn, complain: Complain) -> Ints:
    if isinstance(column, np.ndarray) and column.dtype.kind == "i" and (column >= 0).all():
        return column.astype(np.int64)
    ids = []
    for position, field in enumerate(values(column)):
        number = _whole(field)
        if number is None or not 0 <= number <= MAX_ID:
            complain(position, f"{show(field)} is not an id, a whole number from 0 to 2^63 - 1 (see --id-type)")
            number = 0
        ids.append(number)
    return np.array(ids, np.int64)


def _whole(field: object) -> int | None:
    if isinstance(field, str):
        match = _WHOLE_NUMBER.fullmatch(field)
        # 1.000 may be a thousand.
        return int(match[1]) if match and len(match[2] or "") != 4 else None
    if isinstance(field, float) and field.is_integer() and abs(field) <= 2**53:
        return int(field)
    return field if type(field) is int else None


def label_type(column: FileColumn, text: bool) -> str | None:
    """Choose the type of a column's labels. Text makes int labels only if that loses nothing, so 00501 stays text."""
    present = [field for field in values(column) if field not in (None, "")]
    if not present:
        return None
    if text:
        return "int" if all(_PLAIN_INTEGER.fullmatch(field) for field in present) else "str"
    return "str" if isinstance(present[0], str) else "int"


def to_labels(column: FileColumn, kind: str | None, text: bool, complain: Complain) -> Sequence[Label | None]:
    labels: list[Label | None] = []
    for position, field in enumerate(values(column)):
        label: Label | None = None
        if field is None or (text and not field):
            pass
        elif kind == "int":
            if not isinstance(field, str):
                label = _whole(field)
            elif _PLAIN_INTEGER.fullmatch(field):
                label = int(field)
            if label is None:
                complain(position, f"{show(field)} is not an integer label (see --label-type)")
        elif not isinstance(field, str | int | float):
            complain(position, f"{show(field)} is not a label")
        elif len((label := str(field)).encode()) > MAX_LABEL_BYTES:
            complain(position, f"the label {show(field)} is longer than {MAX_LABEL_BYTES} bytes")
        labels.append(label)
    return labels
