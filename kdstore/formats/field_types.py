"""Infers a field's type from the first rows of its column. From text, it takes the widest type of the kind."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.formats import cells
from kdstore.inputs.labels import MAX_LABEL_BYTES
from kdstore.inputs.sequences import is_arrow
from kdstore.inputs.values import key_of
from kdstore.lazy import import_module
from kdstore.storage.fields import CATEGORY, TYPES, Field

# Postcodes and telephone numbers, which would lose their first character as numbers.
CODE = r"[+-]?0[0-9].*|\+[0-9]{7,}"
DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
TIME = DATE + r"([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)?(Z|[+-][0-9]{2}(:?[0-9]{2})?)?)?"
_INTEGER = r"[+-]?[0-9]{1,30}"
_GROUPED = r"[+-]?[0-9]{1,3}((,[0-9]{3})+(\.[0-9]+)?|([ '\xa0\u202f][0-9]{3})+([.,][0-9]+)?|(\.[0-9]{3})+(,[0-9]+)?)"
_NANOSECONDS = re.compile(r"[.,][0-9]{7}")


def infer(name: str, column: Any, decimal: str | None) -> str | None:
    """Return the type for a column, or None if no field can hold it. `decimal` is None unless the file is text."""
    if is_arrow(column):
        return _of_arrow(column)
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufM":
        return _of_dtype(column.dtype) if column.ndim == 1 else None
    present = [value for value in cells.plain(column) if value is not None]
    kinds = set(map(type, present))
    if kinds <= {str}:
        return _of_texts(name, set(present), decimal)
    if kinds == {int}:
        return _of_integers(present)
    if kinds == {bool}:
        return "bool"
    return "float64" if kinds <= {int, float} else CATEGORY if kinds <= {int, float, bool, str} else None


def _of_dtype(dtype: np.dtype[Any]) -> str:
    if dtype.name in TYPES:
        return dtype.name
    if dtype.kind == "M":
        return "datetime64[D]" if np.datetime_data(dtype)[0] in ("Y", "M", "W") else "datetime64[ns]"
    return "float64"


def _of_arrow(column: Any) -> str | None:
    pa, kind = import_module("pyarrow"), column.type
    if pa.types.is_timestamp(kind):
        return f"datetime64[{kind.unit}]"
    if pa.types.is_date(kind):
        return "datetime64[D]"
    if pa.types.is_decimal(kind):
        return "float64" if kind.scale > 0 else "int64"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return _of_dtype(np.dtype(kind.to_pandas_dtype()))
    values = [value for value in cells.plain(column) if value is not None]
    return _category_for(values) if all(isinstance(value, str) for value in values) else None


def _of_integers(numbers: Collection[int]) -> str:
    least, greatest = min(numbers), max(numbers)
    if least >= -(2**63) and greatest < 2**63:
        return "int64"
    return "uint64" if least >= 0 and greatest < 2**64 else CATEGORY


def _of_texts(name: str, texts: set[str], decimal: str | None) -> str | None:
    words = [text.strip() for text in texts if not cells.is_absent(text)]

    def all_match(pattern: str) -> bool:
        return bool(words) and all(map(re.compile(pattern).fullmatch, words))

    if all_match(TIME):
        unit = "D" if all_match(DATE) else "ns" if any(map(_NANOSECONDS.search, words)) else "us"
        kind = f"datetime64[{unit}]"
        # One bad date among good ones is a bad row, but 1234-56-78 is no date at all.
        if any(_fits(Field(name, kind), word) for word in words):
            return kind
    # A file with types of its own means text where it has text.
    if decimal is None or not words or any(map(re.compile(CODE).fullmatch, words)):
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
