"""Reads the tables of FITS files."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from kdstore.extras import require
from kdstore.formats.arrays import to_arrow
from kdstore.formats.names import choose_layer
from kdstore.formats.table import Chunk, ReadOptions, Table, chunk_rows


def open_fits(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    fits = require("astropy.io.fits", "fits")
    # Given a name, astropy would fetch one that looks like a URL.
    parts = stack.enter_context(fits.open(stack.enter_context(open(path, "rb")), memmap=True))  # noqa: SIM115
    tables = {str(at): part for at, part in enumerate(parts) if isinstance(part, fits.BinTableHDU | fits.TableHDU)}
    if len({part.name for part in tables.values()} - {""}) == len(tables):
        tables = {part.name: part for part in tables.values()}
    table = tables[choose_layer(list(tables), list(tables), options.layer)]
    columns, step = table.columns, chunk_rows(options.memory, table.header["NAXIS1"])

    def chunk(start: int) -> Chunk:
        rows = table.data[start : start + step]

        def column(at: int) -> Any:
            values, own = rows.field(at), columns[at]
            if values.dtype.kind in "SU":
                return to_arrow(np.char.rstrip(np.asarray(values)))
            if isinstance(table, fits.TableHDU):  # whose missing numbers astropy turns into 0
                texts = np.char.strip(rows.view(np.ndarray)[own.name])
                return to_arrow(np.ma.MaskedArray(values, np.isin(texts, [b"", str(own.null).strip().encode()])))
            is_marked = isinstance(own.null, int) and values.ndim == 1
            return to_arrow(
                np.ma.masked_equal(values, own.null * (own.bscale or 1) + (own.bzero or 0)) if is_marked else values
            )

        return Chunk(np.arange(len(rows)) + start + 1, column)

    units = {at: own.unit for at, own in enumerate(columns) if own.unit}
    return Table(columns.names, map(chunk, range(0, max(1, len(table.data)), step)), total=len(table.data), units=units)
