"""Chooses the space of a store that is made for a file."""

from typing import Any

from kdstore.formats.table import ReadOptions, Table
from kdstore.space import is_flat
from kdstore.space.scaled import objection_to_grid
from kdstore.storage.layout import Layout
from kdstore.store.settings import as_settings, new_layout

# Of a step: how far from a store's grid a number may be, if it was written as decimal text or by another program.
_TOLERANCE = 1e-3


def space_for(table: Table, options: ReadOptions, coords: list[str], metric: str | float, dtype: str) -> dict[str, Any]:
    """Return the options of `open` beside `dim`. By default, a file of int32 gives a store of int32."""
    is_own_space = options.coords is None and metric == table.defaults.metric and dtype.startswith("float")
    boxsize = table.defaults.boxsize if options.boxsize is None and is_own_space else options.boxsize
    scale, offset, grids = options.scale, options.offset, table.grids or {}
    may_be_fixed = options.dtype in (None, "int32") and boxsize is None and is_flat(metric)
    if may_be_fixed and all(name in grids and not objection_to_grid(*grids[name]) for name in coords):
        scales, offsets = zip(*map(grids.__getitem__, coords), strict=True)
        scale, offset = scales if scale is None else scale, offsets if offset is None else offset
    dtype = options.dtype or ("int32" if scale is not None else dtype)
    return {"dtype": dtype, "metric": metric, "boxsize": boxsize, "scale": scale, "offset": offset}


def tolerance_for(table: Table) -> float:
    """A file that has a grid of its own promises its coordinates to the last bit."""
    return 0.0 if table.grids else _TOLERANCE


def layout_with_grid(options: ReadOptions, dim: int, space: dict[str, Any]) -> Layout | None:
    """Return the layout of the store that the file is for, if that holds int32."""
    if options.store_layout is not None:
        return options.store_layout if options.store_layout.scale else None
    return None if space["scale"] is None else new_layout(as_settings(dim=dim, **space))
