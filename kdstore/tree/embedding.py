"""Gives points the coordinates that the tree has for them."""

import numpy as np

from kdstore.budget import STEP_BYTES
from kdstore.jit.compiling import kernel
from kdstore.jit.structs import Float64s
from kdstore.pages.rows import Rows
from kdstore.results import Array, Floats
from kdstore.space.base import Space
from kdstore.storage.layout import Layout


def for_tree(layout: Layout, rows: Rows) -> Rows:
    """Return the records with the tree's coordinates, and without payloads."""
    return Rows(embedded(layout, rows.points) if layout.space.embedded else rows.points, rows.ids, rows.columns)


def embedded(layout: Layout, points: Array) -> Array:
    result, step = np.empty((len(points), layout.tree_dim), layout.tree_dtype), STEP_BYTES // (8 * layout.tree_dim)
    for start in range(0, len(points), step):
        part = result[start : start + step]
        exact = part if part.dtype == np.float64 else np.empty(part.shape)
        exact[:, : layout.dim] = points[start : start + step]
        _embed(layout.space, exact, len(exact))
        if exact is not part:
            part[:] = exact
    return result


def positions_of(layout: Layout, points: Array) -> Floats:
    """Return what splits are compared with, given queries, records' points or the tree's."""
    if layout.space.splits_embedded:
        points = (points if points.shape[1] > layout.dim else embedded(layout, points))[:, layout.dim :]
    return np.ascontiguousarray(layout.space.to_given(points) if points.dtype.kind == "i" else points, np.float64)


@kernel
def _embed(space: Space, points: Float64s, count: int) -> None:
    for row in range(count):
        space.embed(points + row * (space.dim + space.embedded))
