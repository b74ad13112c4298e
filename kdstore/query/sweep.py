"""Nearest neighbours where the tree prunes too little: many queries pass over each leaf while it is in cache.

Quick float32 arithmetic only decides which leaves a query scans. The scan itself is the exact one.
"""

import math
from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.simd import LANES, bits, convert, first_lanes, load, splat, store, where
from kdstore.jit.structs import Bytes, Float32s, Float64s, Int32s, Int64s, Struct, aligned
from kdstore.pages.page import Entries, coordinates_of, head_of
from kdstore.pages.pager import fetch
from kdstore.pages.reader import Reader
from kdstore.query.home import NeighborSearch
from kdstore.query.scope import Task
from kdstore.query.shortlist import Request, begin, finish, room_for, scan
from kdstore.results import Floats
from kdstore.space.base import Space
from kdstore.tree.outline import Outline
from kdstore.tree.walk import pages_under

PILOT_QUERIES = 4  # so many go through the tree first, to show how well it prunes
_LEAST_DIM, _LEAST_QUERIES, _MOST_QUERIES = 6, 16, 512
# The most neighbours, and coordinates of queries, that one pass holds, so that they stay in cache.
_MOST_NEIGHBORS, _MOST_COORDINATES = 2**20, 2**16
_TILE_QUERIES, _TILE_ROWS = 4, 2 * LANES  # one pass over the axes compares this many queries with this many rows
_ROUGH_COST = {8: 0.035, 4: 0.06, 1: 0.15}  # of a rough comparison against an exact one, by the bytes in a coordinate
_CACHE_BYTES = 8 << 20
_GREATEST_MAGNITUDE = 1e16  # squares of coordinates up to this, summed over every axis, stay within float32
_ROUNDING, _UNDERFLOW = 2.0**-22, 1e-35  # more than one float32 operation can lose, relatively and absolutely


class Sweep(Struct):
    count: int
    searches: Annotated[Any, NeighborSearch]  # one for each query, and what follows is their memory
    room: int
    distances: Float64s
    ids: Int64s
    exact: Float64s
    whole: Int32s
    rough: Float32s  # the queries, padded to whole tiles
    limits: Float32s  # on each query's rough reduced distance
    leaf: Float32s  # the leaf in hand, tile by tile
    slack: float  # the most that rounding coordinates to float32 can move a distance


def is_worth_a_pilot(reader: Reader, queries: int) -> bool:
    space = reader.layout.space
    return space.dim >= _LEAST_DIM and queries >= _LEAST_QUERIES and not (space.is_costly or space.embedded)


def is_quicker(task: Task, points: Floats, checks: int) -> bool:
    """Judge by the points that the pilot queries compared. Costs are in units of one such comparison."""
    header, layout, k = task.reader.header, task.reader.layout, task.reader.search.k
    # The tree waits for memory unless the leaves fit in cache, and a sweep shares each wait among its queries.
    share = _ROUGH_COST[layout.dtype.itemsize] * (1 if header.count * layout.point_bytes > _CACHE_BYTES else 3)
    rough = header.count * (share + 1 / min(len(task.order), _MOST_QUERIES))
    # In no useful order, about k ln(n / k) leaves improve on those before them, and are scanned from cache.
    exact = min(header.count, k * math.log1p(header.leaf_pages / k) * header.count / max(1, header.leaf_pages))
    return checks / PILOT_QUERIES > rough + exact / 2 and _magnitude(task.reader, points) < _GREATEST_MAGNITUDE


def answer(task: Task, request: Request) -> None:
    """Sweep the leaves. The reader's search state must be as the pilot left it."""
    (reader, order, stop), layout = task, task.reader.layout
    room = room_for(reader.search.k, layout.leaf_capacity())
    size = max(1, min(_MOST_QUERIES, len(order), _MOST_NEIGHBORS // room, _MOST_COORDINATES // layout.dim))
    sweep = Sweep(
        searches=np.empty(size, NeighborSearch.dtype),
        room=room,
        distances=np.empty(size * room),
        ids=np.empty(size * room, np.int64),
        exact=np.empty((size, layout.dim)),
        whole=np.empty((size, layout.dim), np.int32),
        rough=np.zeros((size + _TILE_QUERIES, layout.dim), np.float32),
        limits=np.zeros(size + _TILE_QUERIES, np.float32),
        leaf=aligned((layout.leaf_capacity() + _TILE_ROWS) * layout.dim).view(np.float32),
        slack=_ROUNDING * layout.dim * _magnitude(reader, request.points),
    )
    for part in np.array_split(order, -(-len(order) // size)):
        sweep.count = len(part)
        _begin_sweep(layout.space, sweep, reader.search, request, part)
        for pages in pages_under(reader, Outline.of_root(reader)):
            if stop and stop.is_set():
                return
            if pages.entries["height"][0] == 0:
                _sweep_leaves(layout.space, sweep, pages.entries, pages.size)
        finish_sweep(layout.space, sweep, part)


def _magnitude(reader: Reader, points: Floats) -> float:
    corners = Outline.of_root(reader).boxes
    return float(np.abs([corners.min(), corners.max(), points.min(), points.max()]).max())


@kernel
def _begin_sweep(space: Space, sweep: Sweep, model: NeighborSearch, request: Request, order: Int64s) -> None:
    for i in range(sweep.count):
        sweep.searches[i] = model
        search = sweep.searches[i]
        search.distances, search.ids = sweep.distances + i * sweep.room, sweep.ids + i * sweep.room
        search.point, search.whole = sweep.exact + i * space.dim, sweep.whole + i * space.dim
        begin(space, search, request, order[i])
        sweep.limits[i] = math.inf
        for axis in range(space.dim):
            sweep.rough[i * space.dim + axis] = search.point[axis]


@inlined
def _compare_tile(space: Space, rows: Float32s, queries: Float32s, dim: int, limits: Float32s) -> int:
    """Return a bit for each of four queries that has one of the rows within its limit."""
    a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0, rows)
    for axis in range(dim):
        first, second = load(rows + axis * _TILE_ROWS), load(rows + axis * _TILE_ROWS + LANES)
        a, b, c, d = queries[axis], queries[dim + axis], queries[2 * dim + axis], queries[3 * dim + axis]
        a0, a1 = space.accumulate_roughly(a0, first - a), space.accumulate_roughly(a1, second - a)
        b0, b1 = space.accumulate_roughly(b0, first - b), space.accumulate_roughly(b1, second - b)
        c0, c1 = space.accumulate_roughly(c0, first - c), space.accumulate_roughly(c1, second - c)
        d0, d1 = space.accumulate_roughly(d0, first - d), space.accumulate_roughly(d1, second - d)
    near = bits((a0 <= limits[0]) | (a1 <= limits[0])) != 0
    near |= (bits((b0 <= limits[1]) | (b1 <= limits[1])) != 0) << 1
    near |= (bits((c0 <= limits[2]) | (c1 <= limits[2])) != 0) << 2
    return int(near | (bits((d0 <= limits[3]) | (d1 <= limits[3])) != 0) << 3)


@compiled
def _copy_as_tiles(space: Space, leaf: Bytes, dim: int, tiles: Float32s) -> int:
    """Copy the leaf as float32, and return the number of tiles. Rows that it lacks are NaN, and near nothing."""
    count, stride, columns = head_of(leaf).count, head_of(leaf).size, coordinates_of(space, leaf)
    tile_count = (count + _TILE_ROWS - 1) // _TILE_ROWS
    for at in range(0, tile_count * _TILE_ROWS, LANES):
        target = tiles + (at // _TILE_ROWS * _TILE_ROWS * dim + at % _TILE_ROWS)
        for axis in range(dim):
            lanes = convert(load(columns + axis * stride + min(at, count)), tiles)
            store(target + axis * _TILE_ROWS, where(first_lanes(count - at), lanes, math.nan))
    return int(tile_count)


@kernel
def _sweep_leaves(space: Space, sweep: Sweep, leaves: Entries, count: int) -> None:
    pager, dim = sweep.searches[0].pager, space.dim
    for i in range(count):
        leaf = fetch(pager, leaves[i])
        tiles = _copy_as_tiles(space, leaf, dim, sweep.leaf)
        for first in range(0, sweep.count, _TILE_QUERIES):
            near = 0
            for tile in range(tiles):
                rows = sweep.leaf + tile * _TILE_ROWS * dim
                near |= _compare_tile(space, rows, sweep.rough + first * dim, dim, sweep.limits + first)
            for query in range(first, min(first + _TILE_QUERIES, sweep.count) if near else first):
                if near >> query - first & 1:
                    search = sweep.searches[query]
                    scan(space, search, leaf)
                    reach = space.to_reduced(space.to_distance(search.limit) + sweep.slack)
                    sweep.limits[query] = reach * (1 + (dim + 8) * _ROUNDING) + _UNDERFLOW


@kernel
def finish_sweep(space: Space, sweep: Sweep, order: Int64s) -> None:
    for i in range(sweep.count):
        finish(space, sweep.searches[i], order[i])
