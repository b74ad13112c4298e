"""Reads the columns of rows in kernels, and copies chosen values of any size."""

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import copy, struct_view, view
from kdstore.jit.structs import Bytes, Int64s, Pointer, Struct
from kdstore.pages.rows import RowsView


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
def gather_ranges(target: Bytes, source: Bytes, offsets: Int64s, chosen: Int64s, count: int) -> None:
    for i in range(count):
        size = offsets[chosen[i] + 1] - offsets[chosen[i]]
        copy(target, source + offsets[chosen[i]], size)
        target += size


@compiled
def is_zero(values: Bytes, size: int) -> bool:
    at = 0
    while at < size and values[at] == 0:
        at += 1
    return at == size
