"""Turns a file's columns into fields, ids and labels."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.formats import cells
from kdstore.formats.cells import Complain, show
from kdstore.formats.inference import CODE, PLAIN_INTEGER, whole_number
from kdstore.formats.table import Column, pa, pc
from kdstore.inputs.fields import keys_of
from kdstore.inputs.ids import MAX_STRING_BYTES
from kdstore.inputs.labels import MAX_LABEL_BYTES
from kdstore.inputs.values import from_text, is_missing, key_of
from kdstore.results import Ints, Label
from kdstore.storage.fields import CATEGORY, Field, Keys
from kdstore.storage.keys import MAX_ID
from kdstore.text import to_json

_IS_COUNT = re.compile(r"\s*-?[0-9]{1,19}\s*").fullmatch


def to_field(
    column: Column, field: Field, decimal: str | None, is_inferred: bool, takes_counts: bool, complain: Complain
) -> Any:
    """Convert a column for a field. `decimal` is None unless the file is text, where an empty cell is missing.

    With `takes_counts`, a whole number for a time counts its unit since 1970. Days do not: 20240531 means a date.
    """
    if field.type == CATEGORY:
        return _to_texts(column, decimal is not None, "a category", MAX_LABEL_BYTES, complain)
    unit = np.datetime_data(field.dtype)[0] if field.kind == "M" else "D"

    def convert(value: Any) -> int | None:
        count = None if unit == "D" else _count(value)
        try:
            if takes_counts and count is not None:
                return key_of(field, np.int64(count).view(field.dtype))
            value = _value_of(value, field, decimal or ".", is_inferred) if type(shown := value) is str else value
            return None if is_missing(value) else key_of(field, value)
        except ValueError as reason:
            way_out = f"the field is {field.type}; correct the value, or give the field another type"
            if is_inferred:
                other = "float64 or " * (field.kind in "iu") + "datetime64[ns] or " * (field.kind == "M")
                way_out = f"the first rows made it {field.type}; choose {other}category with --fields {field.name}:TYPE"
            elif count is not None:
                way_out = f"if it counts {unit} since 1970, say so with --fields {field.name}:{field.type}"
            raise ValueError(f"{show(shown)} does not fit: {reason} ({way_out}, or pass --skip-bad-rows)") from None

    typed, odd = column, np.empty(0, np.int64)
    if cells.is_text(column):
        wide = {"M": "datetime64[ns]" if unit == "ns" else "datetime64[us]", "f": "float64"}.get(
            field.kind, field.dtype
        )
        typed, odd = cells.parsed(column, pa.from_numpy_dtype(np.dtype(wide)), decimal or ".")
    if field.kind != "M" and typed.type == pa.from_numpy_dtype(field.dtype) and not typed.null_count:
        return np.asarray(typed)
    found, rest = Keys(np.zeros(len(column), field.key_dtype), None), np.arange(len(column))
    with suppress(InvalidInputError):
        found, rest = keys_of(field, typed, 0), odd
    keys, present = found.keys.copy(), np.ones(len(column), bool) if found.present is None else found.present.copy()
    others = cells.converted(column, rest, convert, complain)
    keys[rest], present[rest] = [each or 0 for each in others], [each is not None for each in others]
    return field.from_keys(keys) if present.all() else np.ma.MaskedArray(field.from_keys(keys), ~present)


def _count(value: Any) -> int | None:
    if (isinstance(value, str) and _IS_COUNT(value)) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    return value if type(value) is int and abs(value) < 2**63 else None


def _value_of(text: str, field: Field, decimal: str, is_inferred: bool) -> Any:
    if field.kind in "iuf":
        if is_inferred and CODE.fullmatch(text.strip()):
            raise ValueError("as a number it would lose its first character")
        if cells.parse_number(text, decimal) is None and not cells.is_absent(text):
            raise ValueError("it is not a number" + f" with the decimal mark {decimal!r}" * cells.looks_numeric(text))
        text = cells.with_plain_marks(text, decimal)
    # A workbook's dates have slashes.
    return from_text(field, re.sub(r"^(\d{4})/(\d\d)/(\d\d)", r"\1-\2-\3", text) if field.kind == "M" else text)


def to_ids(column: Column, complain: Complain) -> Ints:
    def convert(cell: object) -> int:
        if (number := whole_number(cell)) is None or not 0 <= number <= MAX_ID:
            raise ValueError(f"{show(cell)} is not an id, a whole number from 0 to 2^63 - 1 (see --id-type)")
        return number

    usual = cells.parsed(column, pa.int64())[0] if cells.is_text(column) else column
    usual = usual.cast(pa.int64(), safe=False) if pa.types.is_integer(usual.type) else pa.nulls(len(usual), pa.int64())
    odd = np.flatnonzero((ids := np.array(usual.fill_null(-1))) < 0)
    ids[odd] = [each or 0 for each in cells.converted(column, odd, convert, complain)]
    return ids


def to_string_ids(column: Column, is_text: bool, complain: Complain) -> Column:
    ids = _to_texts(column, is_text, "an id", MAX_STRING_BYTES, complain)
    for position in cells.where(ids.is_null()).tolist():
        complain(position, "the id is missing")
    return ids


def to_labels(column: Column, kind: str | None, is_text: bool, complain: Complain) -> list[Label | None]:
    def convert(cell: object) -> Label | None:
        if cell is None or (is_text and not cell):
            return None
        if kind == "int":
            if (isinstance(cell, str) and not PLAIN_INTEGER.fullmatch(cell)) or whole_number(cell, True) is None:
                raise ValueError(f"{show(cell)} is not an integer label (see --label-type)")
            return whole_number(cell, True)
        if not isinstance(cell, str | int | float):
            raise ValueError(f"{show(cell)} is not a label")
        if len(str(cell).encode()) > MAX_LABEL_BYTES:
            raise ValueError(f"the label {show(cell)} is longer than {MAX_LABEL_BYTES} bytes")
        return str(cell)

    return list(cells.converted(column, None, convert, complain).tolist())


def _to_texts(column: Column, is_text: bool, what: str, most_bytes: int, complain: Complain) -> Column:
    def convert(value: object) -> str | None:
        if is_missing(value) or isinstance(value, str):
            return value if isinstance(value, str) else None
        if isinstance(value, int | float):
            return to_json(value).removesuffix(".0")
        raise ValueError(f"{show(value)} is not {what}")

    if cells.is_text(column) or pa.types.is_integer(column.type):
        texts = column.cast(pa.large_string())
    else:
        texts = pa.array(cells.converted(column, None, convert, complain), pa.large_string())
    for position in cells.where(pc.greater(pc.binary_length(texts), most_bytes)).tolist():
        complain(position, f"{show(texts[position].as_py())} is longer than the {most_bytes} bytes of {what}")
    return pc.if_else(pc.equal(texts, ""), None, texts) if is_text else texts
