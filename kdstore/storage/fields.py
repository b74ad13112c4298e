"""A store's fields, and the form in which their values are stored.

Each value becomes a *key*: a signed integer of the same width, which sorts as the values do. So pages, summaries and
filters know only four kinds of number. A record's keys lie side by side in one *field row*, which ends with a bit for
each field that is present. A missing value has the key 0.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kdstore.lazy import derived
from kdstore.results import Array

CATEGORY = "category"
MAX_FIELDS = 128
NUMBER_TYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
TIME_TYPES = tuple(f"datetime64[{unit}]" for unit in ("D", "h", "m", "s", "ms", "us", "ns"))
TYPES = (*NUMBER_TYPES, *TIME_TYPES, CATEGORY)

_STRIP_BYTES = 1 << 18  # of field rows stay in the cache while each field is copied


@dataclass(frozen=True)
class Field:
    name: str
    type: str  # one of TYPES
    dtype: np.dtype[Any] = derived()  # noqa: RUF009  A category's values are codes.
    kind: str = derived()  # the dtype's
    key_dtype: np.dtype[Any] = derived()  # noqa: RUF009
    # The range of its keys.
    least: int = derived()
    greatest: int = derived()

    def __post_init__(self) -> None:
        if self.type not in TYPES:
            raise ValueError(f"{self.type} is no type of field")
        dtype = np.dtype("int32" if self.type == CATEGORY else self.type)
        half = 1 << 8 * dtype.itemsize - 1
        least, greatest = (0, 1) if dtype.kind == "b" else (-half + (dtype.kind == "M"), half - 1)  # less NaT
        key_dtype = np.dtype(f"i{dtype.itemsize}")
        vars(self).update(dtype=dtype, kind=dtype.kind, key_dtype=key_dtype, least=least, greatest=greatest)

    def to_keys(self, values: Array) -> Array:
        return self._reordered(values.view(self.key_dtype))

    def from_keys(self, keys: Array) -> Array:
        return self._reordered(keys).view(self.dtype)

    def _reordered(self, bits: Array) -> Array:
        """Turn the bits of values into keys, or keys back into bits."""
        sign = 8 * self.dtype.itemsize - 1
        if self.dtype.kind == "u":
            return bits ^ -(1 << sign)
        if self.dtype.kind == "f":
            flipped = bits >> sign  # the bits of negative floats run backwards
            flipped &= (1 << sign) - 1
            flipped ^= bits
            return flipped
        return bits


class Keys(NamedTuple):
    """One field of some records."""

    keys: Array
    present: Array | None  # None if every record has a value


class FieldRow:
    """The layout of a field row. Get one from `field_row`."""

    def __init__(self, fields: tuple[Field, ...]) -> None:
        self.fields = fields
        self.places = {each.name: place for place, each in enumerate(fields)}
        self.categories = [place for place, each in enumerate(fields) if each.type == CATEGORY]
        *self.offsets, self.bits_at = np.cumsum([0, *(each.dtype.itemsize for each in fields)]).tolist()
        self.size = self.bits_at + -(-len(fields) // 8)
        self.dtype = np.dtype((np.void, self.size))
        # With a row as one number: how far each key is shifted, a mask of it, and its bit of presence.
        self.in_number = [
            (8 * at, (1 << 8 * each.dtype.itemsize) - 1 << 8 * at, 1 << 8 * self.bits_at + place)
            for place, (each, at) in enumerate(zip(fields, self.offsets, strict=True))
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return field_row, (self.fields,)

    def pack(self, columns: Mapping[int, Keys], count: int) -> Array:
        """Make rows from the keys of some fields, by place. The other fields are missing."""
        rows = np.zeros(count, self.dtype)
        bits = np.zeros((self.size - self.bits_at, count), np.uint8)
        for place, (_, present) in columns.items():
            bits[place // 8] |= 1 << place % 8 if present is None else present.view(np.uint8) << place % 8
        targets = [(self.keys_in(rows, place), keys) for place, (keys, _) in columns.items()]
        targets += zip(self.bytes_of(rows)[:, self.bits_at :].T, bits, strict=True)
        for strip in self._strips(count):
            for target, values in targets:
                target[strip] = values[strip]
        return rows

    def unpack(self, rows: Array, places: Sequence[int]) -> list[Keys]:
        """Return copies of the keys of those fields."""
        bytes_wanted = sorted({place // 8 for place in places})
        sources = [self.keys_in(rows, place) for place in places]
        sources += [self.bytes_of(rows)[:, self.bits_at + byte] for byte in bytes_wanted]
        is_small = rows.nbytes <= _STRIP_BYTES
        copies = [source.copy() if is_small else np.empty(len(rows), source.dtype) for source in sources]
        for strip in () if is_small else self._strips(len(rows)):
            for copy, source in zip(copies, sources, strict=True):
                copy[strip] = source[strip]
        bits = dict(zip(bytes_wanted, copies[len(places) :], strict=True))
        return [Keys(copies[i], bits[place // 8] & 1 << place % 8 != 0) for i, place in enumerate(places)]

    def keys_in(self, rows: Array, place: int) -> Array:
        """Return a view of one field's keys."""
        if not len(rows):
            return np.empty(0, self.fields[place].key_dtype)
        return np.ndarray(len(rows), self.fields[place].key_dtype, rows, self.offsets[place], (self.size,))

    def bytes_of(self, rows: Array) -> Array:
        return rows.view(np.uint8).reshape(len(rows), self.size)

    def mask_of(self, places: list[int]) -> Array:
        """Return the bytes of a row in which just those fields have all their bits set."""
        mask = sum(self.in_number[place][1] | self.in_number[place][2] for place in set(places))
        return np.frombuffer(mask.to_bytes(self.size, "little"), np.uint8)

    def _strips(self, count: int) -> Iterator[slice]:
        step = _STRIP_BYTES // max(1, self.size)
        return (slice(start, start + step) for start in range(0, count, step))


field_row = lru_cache(maxsize=256)(FieldRow)


class GivenFields(NamedTuple):
    """What the check of a write's fields gives beside their rows."""

    row: FieldRow  # as the store had it then
    places: list[int]  # of the fields that were given
    categories: dict[int, list[str]]  # by place; the rows hold places in these lists, from 1
