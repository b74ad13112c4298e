"""Turns a file's columns into fields and string ids. Arrow converts the regular cells, and the others go one by one."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.formats import cells
from kdstore.formats.cells import Complain
from kdstore.formats.field_types import CODE, TIME
from kdstore.inputs.fields import keys_of
from kdstore.inputs.ids import MAX_STRING_BYTES
from kdstore.inputs.labels import MAX_LABEL_BYTES
from kdstore.inputs.sequences import is_arrow
from kdstore.inputs.values import from_text, is_missing, key_of
from kdstore.lazy import import_module
from kdstore.results import Array
from kdstore.storage.fields import CATEGORY, Field, Keys
from kdstore.text import to_json

_WHOLE = r"-?(0|[1-9][0-9]*)"
_ZONE = r":[0-9.]+(Z|[+-].*)$"
_IS_COUNT = re.compile(r"\s*-?[0-9]{1,19}\s*").fullmatch
_IS_CODE = re.compile(CODE).fullmatch


def to_field(
    column: Any, field: Field, decimal: str | None, is_inferred: bool, takes_counts: bool, complain: Complain
) -> Any:
    """Convert a column for a field. `decimal` is None unless the file is text, where an empty cell is missing.

    With `takes_counts`, a whole number for a time counts its unit since 1970. Days do not: 20240531 means a date.
    """
    unit = np.datetime_data(field.dtype)[0] if field.dtype.kind == "M" else "D"

    def refuse(position: int, problem: str) -> None:
        if is_inferred:
            other = "float64 or " * (field.dtype.kind in "iu") + "datetime64[ns] or " * (field.dtype.kind == "M")
            way_out = f"the first rows made it {field.type}; choose {other}category with --fields {field.name}:TYPE"
        elif unit != "D" and _count(values[position]) is not None:
            way_out = f"if it counts {unit} since 1970, say so with --fields {field.name}:{field.type}"
        else:
            way_out = f"the field is {field.type}; correct the value, or give the field another type"
        complain(position, f"{problem} ({way_out}, or pass --skip-bad-rows)")

    if field.type == CATEGORY:
        return _to_texts(column, decimal is not None, "a category", MAX_LABEL_BYTES, complain)
    keys, present, odd = _in_bulk(column, field, decimal)
    values = cells.plain(column) if len(odd) else []
    known: dict[str, int | None] = {}
    key: int | None
    for position in odd.tolist():
        try:
            value = values[position]
            if takes_counts and unit != "D" and (count := _count(value)) is not None:
                key = key_of(field, np.int64(count).view(field.dtype))
            elif type(value) is not str:
                key = None if is_missing(value) else key_of(field, value)
            elif value in known:
                key = known[value]
            else:
                key = known[value] = _key_of_text(value, field, decimal or ".", is_inferred)
            keys[position], present[position] = key or 0, key is not None
        except ValueError as reason:
            refuse(position, f"{cells.show(value)} does not fit: {reason}")
    return field.from_keys(keys) if present.all() else np.ma.MaskedArray(field.from_keys(keys), ~present)


def to_string_ids(column: Any, is_text: bool, complain: Complain) -> Any:
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        column = import_module("pyarrow").array(column, from_pandas=True)
    ids = _to_texts(column, is_text, "an id", MAX_STRING_BYTES, complain)
    for position in _where(ids.is_null()).tolist():
        complain(position, "the id is missing")
    return ids


def _count(value: Any) -> int | None:
    if (isinstance(value, str) and _IS_COUNT(value)) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    return value if type(value) is int and abs(value) < 2**63 else None


def _key_of_text(text: str, field: Field, decimal: str, is_inferred: bool) -> int | None:
    if field.dtype.kind in "iuf":
        if is_inferred and _IS_CODE(text.strip()):
            raise ValueError("as a number it would lose its first character")
        if cells.parse_number(text, decimal) is None and not cells.is_absent(text):
            mark = f" with the decimal mark {decimal!r}" * cells.looks_numeric(text)
            raise ValueError(f"it is not a number{mark}")
        text = text.replace(decimal, ".")
    return None if is_missing(value := from_text(field, text)) else key_of(field, value)


def _in_bulk(column: Any, field: Field, decimal: str | None) -> tuple[Array, Array, Array]:
    """Return the keys, which of them are present, and the positions that are yet to be converted."""
    pa, count = import_module("pyarrow"), len(column)
    with suppress(InvalidInputError, pa.ArrowInvalid):
        typed, odd = column, np.empty(0, np.int64)
        if isinstance(column, list) and {*map(type, column)} <= {str, type(None)}:
            typed = pa.array(column, pa.string())
        if is_arrow(typed) and typed.type in (pa.string(), pa.large_string()):
            typed, odd = _parsed(typed, field, decimal or ".")
        found: Keys = keys_of(field, typed, 0)
        return found.keys.copy(), np.ones(count, bool) if found.present is None else found.present.copy(), odd
    return np.zeros(count, field.key_dtype), np.zeros(count, bool), np.arange(count)


def _parsed(texts: Any, field: Field, decimal: str) -> tuple[Any, Array]:
    """Parse the cells that have the usual form. Also return the positions of the others, unless they are empty."""
    pa, pc, kind = import_module("pyarrow"), import_module("pyarrow.compute"), field.dtype.kind
    if kind == "M":
        has_zone = pc.any(pc.match_substring_regex(texts, _ZONE)).as_py()
        pattern, target = TIME, pa.timestamp("ns" if "ns" in field.type else "us", "UTC" if has_zone else None)
    elif kind == "f":
        pattern, target = rf"{_WHOLE}([{decimal}][0-9]+)?([eE][+-]?[0-9]{{1,2}})?", pa.float64()
    elif kind == "b":
        pattern, target = "(?i:true|false)|0|1", pa.bool_()
    else:
        pattern, target = _WHOLE, pa.from_numpy_dtype(field.dtype)
    is_usual = pc.match_substring_regex(texts, f"^({pattern})$")
    usual = pc.if_else(is_usual, texts, None)
    usual = pc.replace_substring(usual, ",", ".") if decimal == "," else usual
    return usual.cast(target), _where(pc.and_not(pc.not_equal(texts, ""), is_usual))


def _to_texts(column: Any, is_text: bool, what: str, most_bytes: int, complain: Complain) -> Any:
    pa, pc = import_module("pyarrow"), import_module("pyarrow.compute")
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu" and column.ndim == 1:
        column = pa.array(column.astype(column.dtype.name))
    if is_text:
        texts = pa.array(column, pa.large_string())
        texts = pc.if_else(pc.equal(texts, ""), None, texts)
    elif is_arrow(column) and (pa.types.is_integer(column.type) or column.type in (pa.string(), pa.large_string())):
        texts = column.cast(pa.large_string())
    else:
        values = cells.plain(column)
        for position, value in enumerate(values):
            if is_missing(value):
                values[position] = None
            elif isinstance(value, np.datetime64):
                values[position] = str(value)
            elif isinstance(value, int | float):
                values[position] = to_json(value).removesuffix(".0")
            elif not isinstance(value, str):
                complain(position, f"{cells.show(value)} is not {what}")
                values[position] = None
        texts = pa.array(values, pa.large_string())
    for position in _where(pc.greater(pc.binary_length(texts), most_bytes)).tolist():
        complain(position, f"{cells.show(texts[position].as_py())} is longer than the {most_bytes} bytes of {what}")
    return texts


def _where(truths: Any) -> Array:
    return np.flatnonzero(truths.fill_null(False).to_numpy(zero_copy_only=False))
