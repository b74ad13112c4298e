"""Reads the vertices of a PLY file."""

import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.formats.arrays import array_chunk, array_chunks
from kdstore.formats.cells import show
from kdstore.formats.table import Chunk, ReadOptions, RowFault, Table, chunk_rows
from kdstore.results import Array


def open_ply(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    plyfile = require("plyfile", "ply")
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115 - the stack closes it
    # plyfile has no public call for the header alone, and its `read` holds text and faces in memory.
    header = plyfile.PlyData._parse_header(file)
    if "vertex" not in header:
        raise InvalidInputError("there is no vertex element")
    vertex = header["vertex"]
    dtype, others = vertex.dtype(header.byte_order), [part for part in header if part is not vertex and part.count]
    chunks: Iterator[Chunk]
    if dtype.hasobject or next((part for part in header if part.count), vertex) is not vertex:
        # Vertices that hold lists, or follow other elements, are not one run of equal rows.
        chunks = map(_with_lists, array_chunks(plyfile.PlyData.read(path, mmap="r")["vertex"].data, len(dtype)))
    elif header.text and vertex.count:
        lines = filter(str.strip, stack.enter_context(io.TextIOWrapper(file, "ascii", "replace")))
        # If nothing else is declared, all lines are vertices, and the reader compares their number with the header's.
        chunks = _text_chunks(islice(lines, vertex.count if others else None), dtype)
    else:
        chunks = array_chunks(_mapped(file, dtype, vertex.count), len(dtype))
    left_out = ", ".join(f"{part.count:,} of {part.name!r}" for part in others)
    notes = [f"read the vertices only, not {left_out}"] if others else []
    return Table(list(dtype.names), chunks, unit="vertex", total=vertex.count, keeps_dtype=True, notes=notes)


def _mapped(file: io.BufferedReader, dtype: np.dtype[Any], count: int) -> Array:
    start = file.tell()
    count = min(count, (file.seek(0, io.SEEK_END) - start) // dtype.itemsize)
    return np.memmap(file, dtype, "r", start, count) if count else np.empty(0, dtype)


def _with_lists(chunk: Chunk) -> Chunk:
    def column(index: int) -> Any:
        fields = np.asarray(chunk.column(index))
        return [field.tolist() for field in fields] if fields.dtype == object else fields

    return replace(chunk, column=column)


def _text_chunks(lines: Iterator[str], dtype: np.dtype[Any]) -> Iterator[Chunk]:
    numbered, width = enumerate(lines, 1), len(dtype.names or ())
    while group := dict(islice(numbered, chunk_rows(width))):
        faults = []
        if (block := _parsed(group.values(), dtype)) is None:
            problem = f"does not match the header's {width} properties"
            bad = [row for row, line in group.items() if _parsed([line], dtype) is None]
            faults = [RowFault(row, f"{show(group.pop(row).strip())} {problem}") for row in bad]
            block = _parsed(group.values(), dtype) if group else np.empty(0, dtype)
        assert block is not None
        yield replace(array_chunk(block, list(group)), faults=faults)


def _parsed(lines: Iterable[str], dtype: np.dtype[Any]) -> Array | None:
    # A float64 holds any PLY value. Read as integers, those out of range would wrap before NumPy 2.3.
    names = dtype.names or ()
    try:
        numbers = np.loadtxt(lines, [(name, np.float64) for name in names], comments=None, ndmin=1)
    except ValueError:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        block = numbers.astype(dtype)
    return block if all(dtype[name].kind == "f" or (block[name] == numbers[name]).all() for name in names) else None
