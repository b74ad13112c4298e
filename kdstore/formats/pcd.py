"""Reads the point clouds of the Point Cloud Library."""

from contextlib import ExitStack

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.formats.arrays import array_chunks, body_chunks, header_lines
from kdstore.formats.table import Omission, ReadOptions, Table

_MOST_UNPACKED_BYTES = 1 << 30  # a compressed file is one block, with each column whole
_COLOURS = "rgb", "rgba"
_PADDING = "#$%&"  # begins pypcd4's names for the columns that only align others


def open_pcd(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    pypcd4, file = require("pypcd4", "pcd"), stack.enter_context(open(path, "rb"))  # noqa: SIM115 - the stack closes it
    header = pypcd4.MetaData.parse_header(header_lines(file, "DATA"))
    own, is_text = header.build_dtype(), header.data.value == "ascii"
    # A colour is four bytes that are declared as a float. As text it may be either.
    dtype = np.dtype(
        [
            (name, ("f8" if is_text else "u4") if name in _COLOURS and kind == "<f4" else kind)
            for name, kind in own.descr
        ]
    )
    if header.data.value in ("ascii", "binary"):
        chunks = body_chunks(file, dtype, header.points, is_text, True, options)
    elif header.points * dtype.itemsize > _MOST_UNPACKED_BYTES:
        raise InvalidInputError(f"it unpacks to over {_MOST_UNPACKED_BYTES:,} bytes; save it without compression")
    else:
        chunks = array_chunks(pypcd4.PointCloud.from_path(path).pc_data.view(dtype), options)
    names = list(own.names)
    # A camera's cloud has a row for each pixel.
    empty = Omission(names.index("x"), np.isnan, "have no position") if "x" in names else None
    padding = [name for name in names if name.startswith(_PADDING)]
    return Table(names, chunks, "point", header.points, keeps_dtype=True, derived=padding, omission=empty)
