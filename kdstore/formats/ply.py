"""Reads and writes the vertices of a PLY file."""

import re
from collections.abc import Iterable
from contextlib import ExitStack
from typing import IO

import numpy as np

from kdstore.axes import CARTESIAN, unused
from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.formats.arrays import array_chunks, body_chunks, header_lines
from kdstore.formats.rows import Export, Results
from kdstore.formats.table import ReadOptions, Table

_TYPES = {"i1": "char", "u1": "uchar", "i2": "short", "u2": "ushort", "i4": "int", "u4": "uint", "f4": "float"}
_NEAREST_TYPES = {"b1": "u1", "f2": "f4", "i8": "f8", "u8": "f8"}


def open_ply(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    plyfile = require("plyfile", "ply")
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115 - the stack closes it
    header_lines(file, "end_header")
    file.seek(0)
    # plyfile has no public call for the header alone, and its `read` holds text and faces in memory.
    header = plyfile.PlyData._parse_header(file)
    if "vertex" not in header:
        raise InvalidInputError("there is no vertex element")
    vertex = header["vertex"]
    dtype, others = vertex.dtype(header.byte_order), [part for part in header if part is not vertex and part.count]
    if dtype.hasobject or next((part for part in header if part.count), vertex) is not vertex:
        # Vertices that hold lists, or follow other elements, are not one run of equal rows.
        chunks = array_chunks(plyfile.PlyData.read(path, mmap="r")["vertex"].data, options)
    else:
        chunks = body_chunks(file, dtype, vertex.count, header.text, not others, options)
    left_out = ", ".join(f"{part.count:,} of {part.name!r}" for part in others)
    notes = [f"read the vertices only, not {left_out}"] if others else []
    crs = next((comment.removeprefix("crs ") for comment in header.comments if comment.startswith("crs ")), None)
    position = [dtype.names.index(axis) for axis in CARTESIAN if axis in dtype.names]
    return Table(
        list(dtype.names), chunks, "vertex", vertex.count, keeps_dtype=True, notes=notes, crs=crs, position=position
    )


def write_ply(out: IO[bytes], chunks: Iterable[Results], export: Export) -> None:
    """plyfile would want all the vertices at once."""
    types, names = dict.fromkeys(CARTESIAN[: len(export.axes)], "f4" if export.dtype == np.float32 else "f8"), {}
    for name, dtype in export.numeric_fields().items():
        names[name] = unused(re.sub(r"[^!-~]", "_", name), types, "_field")
        types[names[name]] = _NEAREST_TYPES.get(dtype.str[1:], dtype.str[1:])
    lines = [
        "ply",
        "format binary_little_endian 1.0",
        *([f"comment crs {export.crs}"] if export.crs and export.crs.isascii() else []),
    ]
    lines += [
        f"element vertex {export.total}",
        *(f"property {_TYPES.get(kind, 'double')} {name}" for name, kind in types.items()),
    ]
    out.write("\n".join([*lines, "end_header\n"]).encode())
    for results in chunks:
        rows = np.empty(len(results), [(name, f"<{kind}") for name, kind in types.items()])
        for axis, values in zip(CARTESIAN, export.positions(results).T, strict=False):
            rows[axis] = values
        for name, own in names.items():
            rows[own] = export.numbers(results, name, rows.dtype[own])
        out.write(rows.tobytes())
