"""Reads the formats that map straight to NumPy arrays: .npy, .fvecs and .bvecs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.formats.table import Chunk, ReadOptions, Table, chunk_rows, numbered
from kdstore.results import Array


def open_npy(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    array = np.lib.format.open_memmap(path, mode="r")
    if array.ndim == 1 and array.dtype.names:
        names = list(array.dtype.names)
    elif array.ndim == 2 and array.dtype.kind in "fiu":
        names = numbered(array.shape[1])
    else:
        raise InvalidInputError(f"expected numbers of shape (n, dim), found {array.dtype} of {array.shape}")
    return Table(names, array_chunks(array, len(names)), total=len(array), named=array.ndim == 1, keeps_dtype=True)


def _open_vectors(dtype: np.dtype[np.generic], path: str, options: ReadOptions, stack: ExitStack) -> Table:
    size = os.path.getsize(path)
    dim = int(np.fromfile(path, "<i4", 1)[0]) if size >= 4 else 0
    if dim < 1 or size % (4 + dim * dtype.itemsize):
        raise InvalidInputError(f"{size:,} bytes are not a whole number of vectors of dimension {dim}")
    records = np.memmap(path, [("dim", "<i4"), ("vector", dtype, (dim,))], "r")

    def checked() -> Iterator[Chunk]:
        for chunk in array_chunks(records["vector"], dim):
            dims = records["dim"][chunk.rows[0] - 1 : chunk.rows[-1]]
            if len(wrong := np.flatnonzero(dims != dim)):
                raise InvalidInputError(
                    f"row {chunk.rows[wrong[0]]}: its dimension is {dims[wrong[0]]}, but the first is {dim}"
                )
            yield chunk

    return Table(numbered(dim), checked(), total=len(records), named=False, keeps_dtype=True)


open_fvecs = partial(_open_vectors, np.dtype("<f4"))
open_bvecs = partial(_open_vectors, np.dtype("u1"))


def array_chunks(array: Array, width: int) -> Iterator[Chunk]:
    step = chunk_rows(width)
    # An empty array still gives a chunk, which tells the dtype.
    for start in range(0, max(len(array), 1), step):
        block = np.asarray(array[start : start + step])
        yield array_chunk(block, range(start + 1, start + len(block) + 1))


def array_chunk(block: Array, rows: Sequence[int]) -> Chunk:
    if names := block.dtype.names:
        return Chunk(rows, lambda column: block[names[column]])
    return Chunk(rows, lambda column: block[:, column], matrix=block)
