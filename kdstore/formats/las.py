"""Reading LAS and LAZ point clouds."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from kdstore.extras import require
from kdstore.formats.table import Chunk, ReadOptions, Table

# LAZ is compressed in blocks of 50,000 points, and a chunk of many blocks is decoded on every core.
_CHUNK_POINTS = 500_000


def open_las(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    laspy = require("laspy", "las")
    file = stack.enter_context(laspy.open(path))
    if file.header.are_points_compressed:
        require("lazrs", "las")
    # X, Y and Z are the raw integers; x, y and z have the file's scale and offset applied.
    attributes = [name for name in file.header.point_format.dimension_names if name not in ("X", "Y", "Z")]
    names = ["x", "y", "z", *attributes]
    notes = [f"attributes are left out unless --payload names them, or is 'all': {', '.join(attributes)}"]
    return Table(
        names,
        _chunks(file, names),
        unit="point",
        total=file.header.point_count,
        defaults=ReadOptions(payload="none"),
        notes=notes if options.payload is None else (),
    )


def _chunks(file: Any, names: list[str]) -> Iterator[Chunk]:
    start = 1
    for points in file.chunk_iterator(_CHUNK_POINTS):
        yield _chunk(points, names, start)
        start += len(points)


def _chunk(points: Any, names: list[str], start: int) -> Chunk:
    return Chunk(range(start, start + len(points)), lambda column: np.asarray(points[names[column]]))
