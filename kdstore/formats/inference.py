"""Infers the types of fields, ids and labels from the distinct values of their first rows."""

import re
from collections.abc import Collection
from typing import Any

from kdstore.errors import InvalidInputError
from kdstore.formats import cells
from kdstore.formats.cells import DATE, TIME
from kdstore.formats.table import Column, pa, pc
from kdstore.inputs.labels import MAX_LABEL_BYTES
from kdstore.inputs.values import key_of
from kdstore.storage.fields import CATEGORY, Field
from kdstore.storage.keys import MAX_ID

# Postcodes and telephone numbers, which would lose their first character as numbers.
CODE = re.compile(r"[+-]?0[0-9].*|\+[0-9]{7,}")
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
PADDED = r"^\s*0[0-9]{1,29}([.,]0*)?\s*$"
_FEW = 100  # cells are quicker to look at one by one
_INTEGER = r"[+-]?[0-9]{1,30}"
_WHOLE_NUMBER = re.compile(r"\s*([0-9]{1,30})([.,]0*)?\s*")
# What a spreadsheet leaves of a long number, or of none.
_RUINED = re.compile(r"\s*([+-]?[0-9]*[.,][0-9]+[eE][+-][0-9]+)?\s*")
_GROUPED = r"[+-]?[0-9]{1,3}((,[0-9]{3})+(\.[0-9]+)?|([ '\xa0\u202f][0-9]{3})+([.,][0-9]+)?|(\.[0-9]{3})+(,[0-9]+)?)"
_NANOSECONDS = re.compile(r"[.,][0-9]{7}")


def field_type(name: str, column: Column, decimal: str | None) -> str | None:
    """Return the type for a column, or None if no field can hold it. `decimal` is None unless the file is text."""
    if pa.types.is_timestamp(kind := column.type):
        return f"datetime64[{kind.unit}]"
    if pa.types.is_date(kind):
        return "datetime64[D]"
    if pa.types.is_decimal(kind):
        return "float64" if kind.scale > 0 else "int64"
    if cells.is_numbers(column) or pa.types.is_boolean(kind):
        return f"float{kind.bit_width}" if pa.types.is_floating(kind) else str(kind)
    if decimal and cells.is_text(column) and len(column) > _FEW:
        has_mark = pc.any(pc.match_substring(column, decimal)).as_py()
        numbers, odd = cells.parsed(column, pa.float64() if has_mark else pa.int64(), decimal)
        if not len(odd) and numbers.null_count < len(numbers):
            return "float64" if has_mark else "int64"
    values = [] if pa.types.is_nested(kind) else cells.distinct(column)
    is_text = not pa.types.is_nested(kind) and all(isinstance(value, str) for value in values)
    return type_of_texts(name, values, decimal) if is_text else None


def id_type(cells: Collection[Any], skips_bad_rows: bool) -> str:
    """Where bad rows are expected, a few words among numbers are such rows."""
    present = [cell for cell in cells if cell != ""]
    is_padded = any(re.match(PADDED, cell) for cell in present if isinstance(cell, str))
    return "str" if is_padded or sum(map(_needs_string_id, present)) > skips_bad_rows * len(present) // 2 else "int"


def _needs_string_id(cell: object) -> bool:
    if isinstance(cell, str) and not _RUINED.fullmatch(cell):
        return (number := whole_number(cell)) is None or number > MAX_ID
    return type(cell) is int and not 0 <= cell <= MAX_ID


def whole_number(cell: object, may_be_signed: bool = False) -> int | None:
    if isinstance(cell, str):
        if may_be_signed and PLAIN_INTEGER.fullmatch(cell):
            return int(cell)
        match = _WHOLE_NUMBER.fullmatch(cell)
        return int(match[1]) if match and len(match[2] or "") != 4 else None  # 1.000 may be a thousand
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53:
        return int(cell)
    return cell if type(cell) is int else None


def label_type(cells: Collection[Any], is_text: bool) -> str | None:
    """Text makes int labels only if that loses nothing, so 00501 stays text."""
    if not (texts := [cell for cell in cells if cell != ""]):
        return None
    is_int = all(map(PLAIN_INTEGER.fullmatch, texts)) if is_text else not isinstance(texts[0], str)
    return "int" if is_int else "str"


def _of_integers(numbers: Collection[int]) -> str:
    least, greatest = min(numbers), max(numbers)
    if least >= -(2**63) and greatest < 2**63:
        return "int64"
    return "uint64" if least >= 0 and greatest < 2**64 else CATEGORY


def type_of_texts(name: str, texts: Collection[str], decimal: str | None) -> str | None:
    """Take the widest type of the kind."""
    words = [cells.with_plain_marks(text.strip(), ".") for text in texts if not cells.is_absent(text)]

    def all_match(pattern: str) -> bool:
        return bool(words) and all(map(re.compile(pattern).fullmatch, words))

    if all_match(TIME):
        unit = "D" if all_match(DATE) else "ns" if any(map(_NANOSECONDS.search, words)) else "us"
        kind = f"datetime64[{unit}]"
        # One bad date among good ones is a bad row, but 1234-56-78 is no date at all.
        if any(_fits(Field(name, kind), word) for word in words):
            return kind
    # A file with types of its own means text where it has text.
    if decimal is None or not words or any(map(CODE.fullmatch, words)):
        return _category_for(texts)
    if all_match("(?i)true|false") or {word.lower() for word in words} == {"yes", "no"}:
        return "bool"
    if all_match(_INTEGER):
        return _of_integers([int(word) for word in words])
    if all(cells.parse_number(word, decimal) is not None for word in words):
        return "float64"
    if all(cells.looks_numeric(word) or re.fullmatch(_GROUPED, word) for word in words):
        odd = min(word for word in words if cells.parse_number(word, decimal) is None)
        raise InvalidInputError(
            f"column {name!r} has {cells.show(odd)}, which is not a number with the decimal mark {decimal!r}; "
            f"save the file without thousands separators, see --decimal, or keep it as text: --fields {name}:category"
        )
    return _category_for(texts)


def _category_for(texts: Collection[str]) -> str | None:
    return CATEGORY if all(len(text.encode()) <= MAX_LABEL_BYTES for text in texts) else None


def _fits(field: Field, value: Any) -> bool:
    try:
        key_of(field, value)
    except ValueError:
        return False
    return True
