"""Reads the cells of Arrow's columns. Arrow converts those of a usual form, and each distinct other one goes alone."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.formats.rows import plain_values
from kdstore.formats.table import Column, pa, pc
from kdstore.inputs.values import from_text
from kdstore.results import Array, Ints
from kdstore.storage.fields import Field

Complain = Callable[[int, str], None]
"""Is called with a cell's position in its column and what is wrong with it."""

DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
TIME = DATE + r"([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)?(Z|[+-][0-9]{2}(:?[0-9]{2})?)?)?"
MINUS = "\u2212", "\u2013"  # as typesetters write it
_WHOLE = r"-?(0|[1-9][0-9]*)"
_ANY_TIME = Field("", "datetime64[ns]")
_GROUPED_THOUSANDS = re.compile(r"\s*[+-]?[1-9][0-9]{0,2},[0-9]{3}\s*")


def is_text(column: Column) -> bool:
    return column.type in (pa.string(), pa.large_string())


def is_numbers(column: Column) -> bool:
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def where(truths: Column) -> Ints:
    return np.flatnonzero(np.asarray(truths.fill_null(False)))  # pyarrow 18's own call crashes on an empty table


def distinct(column: Column) -> list[Any]:
    """Return the values that a column has, but for None."""
    return _grouped(column.drop_null())[0]


def _grouped(column: Column) -> tuple[list[Any], Array]:
    """Return a column's values, each once if Arrow can compare them, and each cell's place among those."""
    if is_text(column) or pa.types.is_integer(column.type) or pa.types.is_float64(column.type):
        coded = column.dictionary_encode("encode")
        return plain_values(coded.dictionary), np.asarray(coded.indices)
    return plain_values(column), np.arange(len(column))


def is_absent(cell: object) -> bool:
    """Tell whether a cell stands for no number: it is empty, or a word such as NA."""
    return cell is None or (isinstance(cell, str) and from_text(_ANY_TIME, cell) is None)


def show(cell: object) -> str:
    text = repr(cell.item() if isinstance(cell, np.generic) else cell)
    return text if len(text) <= 60 else text[:57] + "..."


def with_plain_marks(text: str, decimal: str) -> str:
    return text.replace(decimal, ".").replace(MINUS[0], "-").replace(MINUS[1], "-")


def parse_number(text: str, decimal: str) -> float | None:
    # Python would read 1_0 as ten, and beside a decimal comma a point groups thousands.
    if "_" in text or (decimal == "," and "." in text):
        return None
    try:
        return float(with_plain_marks(text, decimal))
    except ValueError:
        return None


def looks_numeric(text: str) -> bool:
    return any(parse_number(text, decimal) is not None for decimal in ".,")


def decimal_mark(texts: list[str], is_sphere: bool) -> str:
    """Find the decimal mark of some numbers, where they leave no doubt."""
    commas = [text for text in texts if "," in text and looks_numeric(text)]
    if len(commas) <= sum("." in text for text in texts):
        return "."
    if not is_sphere and all(_GROUPED_THOUSANDS.fullmatch(text) for text in commas):
        raise InvalidInputError(
            f"the comma in {commas[0]!r} may mark decimals or thousands; "
            "pass --decimal , or save the file without thousands separators"
        )
    return ","


def parsed(texts: Column, target: Any, decimal: str = ".") -> tuple[Column, Ints]:
    """Convert the cells that have the usual form. Also return the positions of the others, unless they are empty."""
    if pa.types.is_timestamp(target):
        has_zone = pc.any(pc.match_substring_regex(texts, r":[0-9.]+(Z|[+-].*)$")).as_py()
        pattern, target = TIME, pa.timestamp(target.unit, "UTC" if has_zone else None)
    elif pa.types.is_boolean(target):
        pattern = "(?i:true|false)|0|1"
    else:
        if decimal == "." and not _may_have_codes(texts):
            with suppress(pa.ArrowInvalid):
                return texts.cast(target), np.empty(0, np.int64)
        pattern = _WHOLE + rf"([{decimal}][0-9]+)?([eE][+-]?[0-9]{{1,2}})?" * pa.types.is_floating(target)
    is_usual = pc.match_substring_regex(texts, f"^({pattern})$")
    usual = pc.if_else(is_usual, texts, None)
    with suppress(pa.ArrowInvalid):  # one is out of range
        usual = pc.replace_substring(usual, ",", ".") if decimal == "," else usual
        return usual.cast(target), where(pc.and_not(pc.not_equal(texts, ""), is_usual))
    return pa.nulls(len(texts), target), where(pc.not_equal(texts, ""))


def _may_have_codes(texts: Column) -> bool:
    """Look for cells such as 007, 0x1f and +49, which Arrow would take for numbers. A pattern would be slower."""
    ends: Any
    _, ends, data = texts.buffers()
    if not (data and len(texts)):
        return False
    ends = np.frombuffer(ends, np.int32 if texts.type == pa.string() else np.int64)[texts.offset :][: len(texts) + 1]
    data = np.frombuffer(data, np.uint8)
    first = ends[:-1] + (data.take(ends[:-1], mode="clip") == ord("-"))
    one, two = data.take(first, mode="clip"), data.take(first + 1, mode="clip")
    return bool(((one == ord("+")) | (one == ord("0")) & (two >= ord("0")) & (first + 1 < ends[1:])).any())


def converted(column: Column, positions: Ints | None, convert: Callable[[Any], Any], complain: Complain) -> Array:
    """Return what a function makes of the cells at some positions, or of all. It refuses one with a `ValueError`."""
    column = column if positions is None else column.take(positions)
    values, places = _grouped(column)
    results, problems = np.empty(len(values), object), {}
    for place, value in enumerate(values):
        try:
            results[place] = convert(value)
        except ValueError as problem:
            problems[place] = str(problem)
    for at in np.flatnonzero(np.isin(places, list(problems))).tolist():
        complain(at if positions is None else positions.item(at), problems[places[at]])
    return results[places]
