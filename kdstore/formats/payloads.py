"""Packs columns into payloads, to the bytes that msgpack would make of a dict for each row."""

from typing import NamedTuple

import msgpack
import numpy as np

from kdstore.formats.cells import is_text
from kdstore.formats.rows import plain_values
from kdstore.formats.table import Column, pa, pc
from kdstore.results import Array, Packed


class _Forms(NamedTuple):
    """msgpack's ways to write a number: from which on each is used, its first byte, and how many bytes follow."""

    starts: list[int]
    tags: list[int]
    sizes: list[int]


_UNSIGNED = _Forms([0, 2**7, 2**8, 2**16, 2**32], [0, 0xCC, 0xCD, 0xCE, 0xCF], [0, 1, 2, 4, 8])
_NEGATIVE = _Forms([-(2**63), -(2**31), -(2**15), -(2**7), -32], [0xD3, 0xD2, 0xD1, 0xD0, 0], [8, 4, 2, 1, 0])
_SIGNED = _Forms(*(negative + unsigned for negative, unsigned in zip(_NEGATIVE, _UNSIGNED, strict=True)))
_FLOAT = _Forms([0], [0xCB], [8])
_TEXT_LENGTH = _Forms([0, 32, 2**8, 2**16], [0xA0, 0xD9, 0xDA, 0xDB], [0, 1, 2, 4])
_MAP_LENGTH = _Forms([0, 16, 2**16], [0x80, 0xDE, 0xDF], [0, 2, 4])


def pack_columns(columns: dict[str, Column], drops_nulls: bool) -> Packed:
    """With `drops_nulls`, a missing value has no key, and a row with no values has no payload."""
    parts, lengths = [], np.zeros(len(next(iter(columns.values()))), np.int64)
    for name, column in columns.items():
        key, values = _bytes(msgpack.packb(name)), _values(column)
        if drops_nulls:
            parts.append(_joined(key, values).fill_null(b""))
        else:
            parts += [key, values.fill_null(msgpack.packb(None))]
        lengths += np.asarray(column.is_valid()) if drops_nulls else 1
    rows = _joined(pc.if_else(lengths > 0, _numbers(lengths, _MAP_LENGTH), _bytes(b"")), *parts)
    _, offsets, data = rows.buffers()
    return Packed(np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int64, len(rows) + 1))


def _values(column: Column) -> Column:
    if is_text(column):
        lengths = np.asarray(pc.binary_length(column).fill_null(0))
        return _joined(_numbers(lengths, _TEXT_LENGTH), column.cast(pa.large_binary()))
    if pa.types.is_integer(column.type):
        is_unsigned = pa.types.is_unsigned_integer(column.type)
        numbers = np.asarray(column.fill_null(0)).astype(np.uint64 if is_unsigned else np.int64)
        packed = _numbers(numbers, _UNSIGNED if is_unsigned else _SIGNED)
    elif column.type in (pa.float32(), pa.float64()):
        packed = _numbers(np.asarray(column).astype(np.float64).view(np.uint64), _FLOAT)
    else:
        packed = pa.array(map(msgpack.Packer().pack, plain_values(column)), pa.large_binary())
    return pc.if_else(column.is_valid(), packed, None) if column.null_count else packed


def _numbers(numbers: Array, forms: _Forms) -> Column:
    places = np.array(forms.starts, numbers.dtype).searchsorted(numbers, "right") - 1
    sizes, tags = np.array(forms.sizes)[places], np.array(forms.tags, np.uint8)[places]
    offsets = np.append(0, (1 + sizes).cumsum())
    data = np.empty(offsets[-1], np.uint8)
    data[offsets[:-1]] = tags | numbers.astype(np.uint8) * (sizes == 0)  # a small number shares its tag's byte
    for size in set(forms.sizes) - {0}:
        if len(rows := np.flatnonzero(sizes == size)):
            after_tags = np.ndarray(len(data) - size, f">u{size}", data, 1, (1,))
            after_tags[offsets[rows]] = numbers[rows].astype(f"u{size}")
    return pa.Array.from_buffers(pa.large_binary(), len(numbers), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def _bytes(value: bytes) -> Column:
    return pa.scalar(value, pa.large_binary())


def _joined(*parts: Column) -> Column:
    return pc.binary_join_element_wise(*parts, _bytes(b""))
