"""Packs the int32 points of a record block. Records that were made together mostly lie together, and need few bits.

Rows go in groups. For each axis, a group has its least value as int32, a width in bits as uint8, and then how far
above the least each value is, in that many bits. Bits are read and written by whole words, which may reach 7 bytes on.
"""

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.memory import view
from kdstore.jit.structs import Bytes, Int32s
from kdstore.storage.layout import GROUP_HEAD_BYTES, GROUP_ROWS

_WIDTH_AT, _GREATEST_WIDTH = 4, 32


@inlined
def _bytes_for(rows: int, width: int) -> int:
    return GROUP_HEAD_BYTES + (rows * width + 7 >> 3)


@compiled
def _least_and_width(values: Int32s, stride: int, rows: int) -> tuple[int, int]:
    least = greatest = values[0]
    for row in range(rows):
        least, greatest = min(least, values[row * stride]), max(greatest, values[row * stride])
    width = 0
    while greatest - least >> width:
        width += 1
    return least, width


@compiled
def packed_bytes(points: Int32s, dim: int, count: int) -> int:
    size = 0
    for first in range(0, count, GROUP_ROWS):
        rows = min(GROUP_ROWS, count - first)
        for axis in range(dim):
            size += _bytes_for(rows, _least_and_width(points + (first * dim + axis), dim, rows)[1])
    return size


@compiled
def pack(points: Int32s, dim: int, count: int, packed: Bytes) -> None:
    """Write into bytes that are zero."""
    for first in range(0, count, GROUP_ROWS):
        rows = min(GROUP_ROWS, count - first)
        for axis in range(dim):
            values = points + (first * dim + axis)
            least, width = _least_and_width(values, dim, rows)
            view(packed, 0, np.int32)[0], packed[_WIDTH_AT] = least, width
            target, word, filled = packed + GROUP_HEAD_BYTES, 0, 0
            for row in range(rows):
                word, filled = word | values[row * dim] - least << filled, filled + width
                if filled >= 32:
                    view(target, 0, np.uint32)[0] = word
                    target, word, filled = target + 4, word >> 32, filled - 32
            view(target, 0, np.int64)[0] |= word
            packed += _bytes_for(rows, width)


@compiled
def unpack(packed: Bytes, dim: int, count: int, start: int, stop: int, points: Int32s) -> None:
    """Write the rows from `start` to `stop`, of `count` that are packed."""
    for first in range(0, stop, GROUP_ROWS):
        rows = min(GROUP_ROWS, count - first)
        for axis in range(dim):
            least, width = view(packed, 0, np.int32)[0], packed[_WIDTH_AT]
            for row in range(max(0, start - first), min(rows, stop - first)):
                word = view(packed, GROUP_HEAD_BYTES + (row * width >> 3), np.int64)[0]
                points[(first + row - start) * dim + axis] = least + (word >> (row * width & 7) & (1 << width) - 1)
            packed += _bytes_for(rows, width)


@compiled
def is_sound_packing(packed: Bytes, dim: int, count: int, size: int) -> bool:
    """Tell whether so many rows take just so many bytes."""
    at = 0
    for first in range(0, count, GROUP_ROWS):
        for _ in range(dim):
            if at + GROUP_HEAD_BYTES > size or packed[at + _WIDTH_AT] > _GREATEST_WIDTH:
                return False
            at += _bytes_for(min(GROUP_ROWS, count - first), packed[at + _WIDTH_AT])
    return at == size
