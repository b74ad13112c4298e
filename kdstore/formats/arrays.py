"""Reads what maps straight to NumPy arrays: .npy, .fvecs and .bvecs, and the rows of PLY and PCD."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import IO, Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.formats.cells import show
from kdstore.formats.streams import first_of, lines_of
from kdstore.formats.table import Chunk, Column, ReadOptions, RowFault, Table, chunk_rows, numbered, pa
from kdstore.results import Array, Ints

_MOST_HEADER_BYTES = 1 << 20
_TEXT_BYTES_A_NUMBER = 32


def open_npy(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    array = np.lib.format.open_memmap(path, mode="r")
    if array.ndim == 1 and array.dtype.names:
        names = list(array.dtype.names)
    elif array.ndim == 2 and array.dtype.kind in "fiu":
        names = numbered(array.shape[1])
    else:
        raise InvalidInputError(f"expected numbers of shape (n, dim), found {array.dtype} of {array.shape}")
    return Table(names, array_chunks(array, options), total=len(array), named=array.ndim == 1, keeps_dtype=True)


def _open_vectors(dtype: np.dtype[np.generic], path: str, options: ReadOptions, stack: ExitStack) -> Table:
    size = os.path.getsize(path)
    dim = int(np.fromfile(path, "<i4", 1)[0]) if size >= 4 else 0
    if dim < 1 or size % (4 + dim * dtype.itemsize):
        raise InvalidInputError(f"{size:,} bytes are not a whole number of vectors of dimension {dim}")
    records = np.memmap(path, [("dim", "<i4"), ("vector", dtype, (dim,))], "r")

    def checked(chunk: Chunk) -> Chunk:
        if len(wrong := chunk.rows[records["dim"][chunk.rows - 1] != dim]):
            found = records["dim"][wrong[0] - 1]
            raise InvalidInputError(f"row {wrong[0]}: its dimension is {found}, but the first is {dim}")
        return chunk

    chunks = map(checked, array_chunks(records["vector"], options))
    return Table(numbered(dim), chunks, total=len(records), named=False, keeps_dtype=True)


open_fvecs = partial(_open_vectors, np.dtype("<f4"))
open_bvecs = partial(_open_vectors, np.dtype("u1"))


def array_chunks(array: Array, options: ReadOptions) -> Iterator[Chunk]:
    step = chunk_rows(options.memory, array[:1].nbytes)
    for start in range(0, max(len(array), 1), step):
        block = np.asarray(array[start : start + step])
        yield _chunk(block, np.arange(len(block)) + start + 1)


def _chunk(block: Array, rows: Ints) -> Chunk:
    if names := block.dtype.names:
        return Chunk(rows, lambda column: to_arrow(block[names[column]]))
    return Chunk(rows, lambda column: to_arrow(block[:, column]), matrix=block)


def to_arrow(values: Array) -> Column:
    """Convert a column. One with several values in a row becomes lists, and bytes become text."""
    if values.ndim > 1:
        items = to_arrow(values.reshape(len(values) * values.shape[1], *values.shape[2:]))
        return pa.FixedSizeListArray.from_arrays(items, values.shape[1])
    if values.dtype.kind == "O":
        return pa.array([np.asarray(each).tolist() for each in values])
    values = np.char.decode(values) if values.dtype.kind == "S" else values
    unit = np.datetime_data(values.dtype.str)[0] if values.dtype.kind == "M" else ""
    # Arrow has neither the coarser units of time nor the other byte order.
    dtype = "M8[D]" if unit in ("Y", "M", "W") else "M8[s]" if unit in ("h", "m") else values.dtype.newbyteorder("=")
    return pa.array(values.astype(dtype, copy=False))


def header_lines(file: IO[bytes], last: str) -> list[str]:
    """Read up to the line that begins with a word."""
    lines, start = [""], file.tell()
    while not lines[-1].startswith(last):
        if not (line := file.readline(_MOST_HEADER_BYTES)) or file.tell() - start > _MOST_HEADER_BYTES:
            raise InvalidInputError(f"its header has no line {last} within {_MOST_HEADER_BYTES:,} bytes")
        lines.append(line.decode("ascii", "replace").strip())
    return lines


def body_chunks(
    file: io.BufferedReader, dtype: np.dtype[Any], count: int, is_text: bool, is_all: bool, options: ReadOptions
) -> Iterator[Chunk]:
    """Read so many rows after a header. If they are all that is left, text is read to its end, and so is counted."""
    if not (is_text and count):
        start = file.tell()
        count = min(count, (file.seek(0, io.SEEK_END) - start) // dtype.itemsize)
        yield from array_chunks(np.memmap(file, dtype, "r", start, count) if count else np.empty(0, dtype), options)
        return
    with io.TextIOWrapper(file, "ascii", "replace") as text:
        lines, done = islice(filter(str.strip, lines_of(text)), None if is_all else count), 0
        step = chunk_rows(options.memory, _TEXT_BYTES_A_NUMBER * len(dtype.descr))
        while group := dict(enumerate(first_of(lines, step, 8 * step * dtype.itemsize, 1), done + 1)):
            done, faults = done + len(group), []
            if (block := _parsed(group.values(), dtype)) is None:
                problem = f"does not match the header's {len(dtype.descr)} properties"
                bad = [row for row, line in group.items() if _parsed([line], dtype) is None]
                faults = [RowFault(row, f"{show(group.pop(row).strip())} {problem}") for row in bad]
                block = _parsed(group.values(), dtype) if group else np.empty(0, dtype)
            assert block is not None
            yield replace(_chunk(block, np.array(list(group), np.int64)), faults=faults)


def _parsed(lines: Iterable[str], dtype: np.dtype[Any]) -> Array | None:
    # Read as narrow integers, those out of range would wrap before NumPy 2.3.
    wide = [(name, dtype[name] if dtype[name].itemsize == 8 else np.float64) for name in dtype.names or ()]
    try:
        numbers = np.loadtxt(lines, wide, comments=None, ndmin=1)
    except ValueError:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        block = numbers.astype(dtype)
    return block if all(dtype[name].kind == "f" or (block[name] == numbers[name]).all() for name, _ in wide) else None
