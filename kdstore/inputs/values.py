"""Turns single values into a field's keys, exactly. A refusal is a `ValueError` that gives the reason alone."""

import datetime
import math
import re
import struct
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from kdstore.storage.fields import CATEGORY, Field

# Times are compared as whole attoseconds, NumPy's finest unit.
_SECOND = 10**18
ATTOSECONDS: dict[str, int] = {
    **{"W": 604800 * _SECOND, "D": 86400 * _SECOND, "h": 3600 * _SECOND, "m": 60 * _SECOND},
    **{unit: _SECOND // 1000**step for step, unit in enumerate(["s", "ms", "us", "ns", "ps", "fs", "as"])},
}
NO_TIME = -(2**63)  # NaT

_EPOCH, _MICROSECOND = datetime.datetime(1970, 1, 1), datetime.timedelta(microseconds=1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.UTC)
_FINER_DIGITS = re.compile(r"[.,]\d{6}(\d{1,12})")  # Python drops them
_FLOATS = {size: struct.Struct(letter) for size, letter in ((2, "<e"), (4, "<f"), (8, "<d"))}
_TICKS = {f"datetime64[{unit}]": size for unit, size in ATTOSECONDS.items()}
_OWN_TYPES: dict[str, type[int]] = {"i": int, "b": bool}  # whose values are their own keys
_BEYOND_ANY_KEY = 2**65
_NEVER_MISSING = frozenset({int, str, bool, datetime.datetime})
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_MISSING_TEXTS = ("", "na", "n/a", "nan", "nat", "null", "none")


def is_missing(value: Any) -> bool:
    """Tell whether it is None, NaN, NaT, masked, or pandas' NA."""
    if type(value) in _NEVER_MISSING:
        return False
    if value is None or isinstance(value, (float, np.floating, np.datetime64, datetime.datetime, Decimal)):
        return value is None or bool(value != value)
    return type(value).__name__ in ("NAType", "MaskedConstant")


def key_of(field: Field, value: Any) -> int:
    """Return the key that stores a value which is not missing. Only floats are rounded."""
    kind = field.kind
    if type(value) is _OWN_TYPES.get(kind) and field.least <= value <= field.greatest:
        return int(value)
    if kind == "f":
        key, rounded = _nearest_float(field, number := _as_number(field, value))
        if math.isinf(rounded) and rounded != number:
            raise ValueError(f"it is too large for {field.type}")
        return key
    above, below = keys_around(field, value)
    if above != below and kind == "M":
        raise ValueError(f"it is finer than {field.type}: round it, or give the field a finer unit")
    if not field.least <= above == below <= field.greatest:
        if kind in "bM":
            raise ValueError("a bool is True or False" if kind == "b" else f"it is out of the range of {field.type}")
        limits = np.iinfo(field.dtype)
        raise ValueError(f"{field.type} holds whole numbers from {limits.min} to {limits.max}")
    return above


def keys_around(field: Field, value: Any) -> tuple[int, int]:
    """Return the least key whose value is not below this one, and the greatest whose value is not above it."""
    kind = field.kind
    if kind == "i" and type(value) is int:
        return value, value
    if kind == "M":
        below, rest = divmod(_attoseconds(value), _TICKS[field.type])
        return below + (rest > 0), below
    number = _as_number(field, value)
    if kind == "f":
        key, rounded = _nearest_float(field, number)
        first, last = (-1, 0) if rounded == 0 else (key, key)  # -0.0 and 0.0
        return (first, last) if rounded == number else (last + 1, last) if rounded < number else (first, first - 1)
    number, offset = max(-_BEYOND_ANY_KEY, min(number, _BEYOND_ANY_KEY)), field.least * (kind == "u")
    return math.ceil(number) + offset, math.floor(number) + offset


def from_text(field: Field, text: str) -> Any:
    """Return the value that a cell of text stands for, or None if it is missing."""
    if field.type == CATEGORY:
        return text or None
    if (word := text.strip().lower()) in _MISSING_TEXTS:
        return None
    if field.kind == "M":
        return text.strip()
    try:
        if field.kind == "b":
            return _TRUTHS[word]
        return float(word) if field.kind == "f" else Decimal(word)
    except (KeyError, ValueError, ArithmeticError):
        raise ValueError("it is not true or false" if field.kind == "b" else "it is not a number") from None


def _as_number(field: Field, value: Any) -> Any:
    if type(value) is int or type(value) is float:
        return value
    number = value.item() if isinstance(value, (np.number, np.bool_)) and value.dtype.kind != "m" else value
    if field.kind == "b" and not isinstance(number, Real):
        raise ValueError("a bool is True or False")
    is_real = isinstance(number, (Real, Decimal)) and not isinstance(number, np.timedelta64)
    if not is_real or (isinstance(number, bool) and field.kind != "b"):
        raise ValueError(f"the field is {field.type}, and that is not a number")
    return number


def _nearest_float(field: Field, number: Any) -> tuple[int, float]:
    """Return the key and the value of a float of the field's width that is next to the number."""
    codec = _FLOATS[field.dtype.itemsize]
    try:
        packed = codec.pack(float(number))
    except OverflowError:
        packed = codec.pack(math.inf if number > 0 else -math.inf)
    bits = int.from_bytes(packed, "little", signed=True)
    return bits if bits >= 0 else bits ^ (1 << 8 * codec.size - 1) - 1, codec.unpack(packed)[0]


def _attoseconds(value: Any) -> int:
    """Return a time since 1970. One with a zone is converted to UTC, and one without is taken as it stands."""
    if isinstance(value, np.datetime64):
        unit, steps = np.datetime_data(value.dtype)
        if unit not in ATTOSECONDS:  # months and years
            return _attoseconds(value.astype("datetime64[D]"))
        return int(value.view(np.int64)) * int(steps) * ATTOSECONDS[unit]
    if hasattr(value, "to_datetime64"):  # pandas has nanoseconds
        return _attoseconds(value.to_datetime64())
    if isinstance(value, datetime.datetime):
        return (value - (_EPOCH if value.utcoffset() is None else _UTC_EPOCH)) // _MICROSECOND * ATTOSECONDS["us"]
    if isinstance(value, datetime.date):
        return (value - _EPOCH.date()).days * ATTOSECONDS["D"]
    try:
        time, finer = datetime.datetime.fromisoformat(value), _FINER_DIGITS.search(value)
    except (TypeError, ValueError):
        raise ValueError("a time is a datetime, a date, a datetime64, or text such as 2024-05-31T12:00") from None
    return _attoseconds(time) + (int(finer[1].ljust(12, "0")) if finer else 0)
