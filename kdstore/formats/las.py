"""Reads LAS and LAZ point clouds."""

from contextlib import ExitStack
from itertools import count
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
    notes = [f"attributes are left out unless --fields or --payload names them, or is 'all': {', '.join(attributes)}"]

    def chunk(start: int, points: Any) -> Chunk:
        return Chunk(range(start, start + len(points)), lambda column: np.asarray(points[names[column]]))

    return Table(
        names,
        map(chunk, count(1, _CHUNK_POINTS), file.chunk_iterator(_CHUNK_POINTS)),
        unit="point",
        total=file.header.point_count,
        grids=dict(
            zip("xyz", zip(file.header.scales.tolist(), file.header.offsets.tolist(), strict=True), strict=True)
        ),
        defaults=ReadOptions(payload="none"),
        notes=notes if options.payload is None and options.fields is None else (),
    )
