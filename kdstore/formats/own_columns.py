"""Gives a file's columns as they are, for a join to carry along."""

from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.formats import cells, names
from kdstore.formats.table import Chunk, Table
from kdstore.inputs.sequences import is_arrow
from kdstore.lazy import import_module
from kdstore.results import Array
from kdstore.text import to_json


def own_columns(table: Table, coords: list[int], chunk: Chunk, points: Array) -> dict[str, Any]:
    """Return Arrow's arrays by name. Coordinates are numbers, and are left out if they have no names."""
    pa = import_module("pyarrow")
    if table.payloads_hold_columns:
        _require_no_new_keys(table, chunk)
    kept = [column for column in range(len(table.names)) if table.named or column not in coords]
    columns = {}
    for name, column in zip(names.distinct(table.names, kept), kept, strict=True):
        if column in coords and (table.text or table.has_positions):
            columns[name] = pa.array(points[:, coords.index(column)], from_pandas=True)
        else:
            columns[name] = _as_arrow(chunk.typed(column))
    return columns


def _as_arrow(column: Any) -> Any:
    pa = import_module("pyarrow")
    if is_arrow(column):
        return column
    if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "biuf":
        return pa.array(column.astype(column.dtype.name))  # in this machine's byte order
    values = (
        [str(each) if isinstance(each, np.generic) else each for each in cells.plain(column)]
        if isinstance(column, np.ndarray)
        else column
    )
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):  # JSON may mix types in one property
        return pa.array([each if each is None or isinstance(each, str) else to_json(each) for each in values])


def _require_no_new_keys(table: Table, chunk: Chunk) -> None:
    known = set(table.names)
    for row, payload in zip(chunk.rows, chunk.payloads or (), strict=False):
        if new := (payload or {}).keys() - known:
            raise InvalidInputError(
                f"{table.unit} {row} has the property {min(new)!r}, which the first ones lack, so it has no column; "
                f"give it to the first {table.unit} too, as null"
            )
