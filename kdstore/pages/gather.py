"""Reads the columns of rows in kernels, and copies chosen values of any size."""

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import copy, prefetch, struct_view, view
from kdstore.jit.structs import Bytes, Int64s, Pointer, Struct
from kdstore.pages.rows import RowsView

_AHEAD = 32  # so many scattered reads can wait for memory together


class _ColumnPointer(Struct):
    values: Bytes


_as_pointers = struct_view(_ColumnPointer)


@inlined
def values_of(rows: RowsView, place: int) -> Bytes:
    return _as_pointers(rows, 0)[place].values


@compiled
def gather(target: Bytes, source: Bytes, itemsize: int, chosen: Pointer, count: int) -> None:
    if itemsize == 4:  # the commonest size is worth a loop without calls
        for i in range(count):
            view(target, 0, np.int32)[i] = view(source, 0, np.int32)[chosen[i]]
    elif itemsize > 0:
        for i in range(count):
            copy(target + i * itemsize, source + chosen[i] * itemsize, itemsize)


@kernel
def gather_far(target: Bytes, source: Bytes, itemsize: int, chosen: Int64s, count: int) -> None:
    """Like `gather`, from an array that is too large for the cache."""
    for i in range(count):
        ahead, to, item = (
            source + chosen[min(i + _AHEAD, count - 1)] * itemsize,
            target + i * itemsize,
            source + chosen[i] * itemsize,
        )
        prefetch(ahead)
        prefetch(ahead + (itemsize - 1))
        if 16 <= itemsize <= 32:  # copies of a fixed size, which overlap, need no call
            copy(to, item, 16)
            copy(to + (itemsize - 16), item + (itemsize - 16), 16)
        elif 4 <= itemsize <= 8:
            copy(to, item, 4)
            copy(to + (itemsize - 4), item + (itemsize - 4), 4)
        else:
            copy(to, item, itemsize)


@kernel
def measure_ranges(offsets: Int64s, chosen: Int64s, count: int, starts: Int64s, new_offsets: Int64s) -> None:
    """Note where the chosen ranges start, and where they will lie when they are side by side."""
    new_offsets[0] = 0
    for i in range(count):
        prefetch(offsets + chosen[min(i + _AHEAD, count - 1)])
        starts[i] = offsets[chosen[i]]
        new_offsets[i + 1] = new_offsets[i] + offsets[chosen[i] + 1] - starts[i]


@kernel
def gather_ranges(target: Bytes, offsets: Int64s, source: Bytes, starts: Int64s, count: int) -> None:
    for i in range(count):
        prefetch(source + starts[min(i + _AHEAD, count - 1)])
        copy(target + offsets[i], source + starts[i], offsets[i + 1] - offsets[i])


@compiled
def is_zero(values: Bytes, size: int) -> bool:
    at = 0
    while at < size and values[at] == 0:
        at += 1
    return at == size
