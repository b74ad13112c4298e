"""Decides when a batch is better served by a sweep of every leaf than by the tree, and runs it."""

import math

import numpy as np

from kdstore.jit.structs import aligned
from kdstore.pages.reader import Reader
from kdstore.query.search import Search
from kdstore.query.shortlist import room_for
from kdstore.query.sweep import TILE_QUERIES, TILE_ROWS, Sweep, begin_sweep, finish_sweep, sweep_leaves
from kdstore.results import Floats, Ints, Neighbors
from kdstore.threads import Stop
from kdstore.tree.outline import Outline
from kdstore.tree.walk import pages_under

# This many queries go through the tree first, to show how well it prunes.
PILOT_QUERIES = 4
_LEAST_QUERIES = 16
_MOST_QUERIES = 512
# Of a rough comparison, against an exact one, by the bytes in a coordinate.
_ROUGH_COST = {8: 0.035, 4: 0.06, 1: 0.15}
# Squares of coordinates up to this, summed over every axis, stay within float32.
_GREATEST_MAGNITUDE = 1e16


def is_worth_a_pilot(reader: Reader, queries: int) -> bool:
    layout = reader.layout
    return layout.dim >= 6 and queries >= _LEAST_QUERIES and isinstance(layout.metric, str)


def pays(reader: Reader, checks: int, queries: Floats, left: int) -> bool:
    """Judged by the points that the pilot queries compared, in units of one such comparison."""
    header, layout, k = reader.header, reader.layout, reader.search.k
    # The tree waits for memory unless the leaves fit in cache, and a sweep shares each wait among its queries.
    share = _ROUGH_COST[layout.dtype.itemsize] * (1 if header.count * layout.point_bytes > 8 << 20 else 3)
    rough = header.count * (share + 1 / min(left, _MOST_QUERIES))
    # In no useful order, about k ln(n / k) leaves improve on those before them, and are scanned from cache.
    exact = min(header.count, k * math.log1p(header.leaf_pages / k) * header.count / max(1, header.leaf_pages))
    return checks / PILOT_QUERIES > rough + exact / 2 and _magnitude(reader, queries) < _GREATEST_MAGNITUDE


def answer(
    reader: Reader, queries: Floats, order: Ints, max_distance: float, result: Neighbors, stop: Stop | None
) -> None:
    """The reader's search state has the pilot's k and filter."""
    layout, space, model = reader.layout, reader.metric_space, reader.search
    capacity = layout.leaf_capacity()
    room = room_for(model.k, capacity)
    size = max(1, min(_MOST_QUERIES, len(order), 2**20 // room, 2**16 // layout.dim))
    sweep = Sweep(
        searches=np.empty(size, Search.dtype),
        room=room,
        distances=np.empty(size * room),
        ids=np.empty(size * room, np.int64),
        exact=np.empty((size, layout.dim)),
        whole=np.empty((size, layout.dim), np.int32),
        rough=np.zeros((size + TILE_QUERIES, layout.dim), np.float32),
        limits=np.zeros(size + TILE_QUERIES, np.float32),
        leaf=aligned((capacity + TILE_ROWS) * layout.dim).view(np.float32),
        slack=2.0**-22 * layout.dim * _magnitude(reader, queries),
    )
    for part in np.array_split(order, -(-len(order) // size)):
        sweep.count = len(part)
        begin_sweep(space, sweep, model, queries, part, max_distance)
        for pages in pages_under(reader, Outline.of_root(reader)):
            if stop and stop.is_set():
                return
            if pages.entries["height"][0] == 0:
                sweep_leaves(space, sweep, pages.entries, pages.size)
        finish_sweep(sweep, part, result.ids.shape[1], *result)


def _magnitude(reader: Reader, queries: Floats) -> float:
    """NaN if a query is."""
    corners = Outline.of_root(reader).boxes
    return float(np.abs([corners.min(), corners.max(), queries.min(), queries.max()]).max())
