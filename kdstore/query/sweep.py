"""Nearest neighbours where the tree prunes too little: many queries pass over each leaf while it is in cache.

Quick float32 arithmetic only decides which leaves a query scans. The scan itself is the exact one.
"""

import math
from typing import Annotated, Any

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.simd import LANES, bits, convert, first_lanes, load, multiply_add, splat, store, where
from kdstore.jit.structs import Bytes, Float32s, Float64s, Int32s, Int64s, Lanes, Pointer, Struct
from kdstore.pages.page import Entries, coordinates_of, head_of
from kdstore.pages.pager import fetch
from kdstore.query.search import Search, set_query
from kdstore.query.shortlist import begin, finish, scan
from kdstore.space.base import EUCLIDEAN, Space
from kdstore.space.measuring import accumulate, to_reduced

# One pass over the axes compares this many queries with this many rows.
TILE_QUERIES, TILE_ROWS = 4, 2 * LANES


class Sweep(Struct):
    count: int
    searches: Annotated[Any, Search]  # one for each query, and what follows is their memory
    room: int
    distances: Float64s
    ids: Int64s
    exact: Float64s
    whole: Int32s
    rough: Float32s  # the queries, padded to whole tiles
    limits: Float32s  # on each query's rough reduced distance
    leaf: Float32s  # the leaf in hand, tile by tile
    slack: float  # the most that rounding coordinates to float32 can move a distance


@kernel
def begin_sweep(
    space: Space, sweep: Sweep, model: Search, queries: Float64s, order: Int64s, max_distance: float
) -> None:
    dim = model.pager.layout.dim
    for i in range(sweep.count):
        sweep.searches[i] = model
        search, point = sweep.searches[i], queries + order[i] * dim
        search.distances, search.ids = sweep.distances + i * sweep.room, sweep.ids + i * sweep.room
        search.lower, search.whole = sweep.exact + i * dim, sweep.whole + i * dim
        set_query(space, search, point, point)
        begin(space, search, max_distance)
        sweep.limits[i] = math.inf
        for axis in range(dim):
            sweep.rough[i * dim + axis] = point[axis]


@inlined
def _add(space: Space, total: Lanes, delta: Lanes) -> Lanes:
    return multiply_add(delta, delta, total) if space.metric == EUCLIDEAN else accumulate(space, total, delta)


@inlined
def _compare_tile(space: Space, rows: Float32s, queries: Float32s, dim: int, limits: Float32s) -> int:
    """A bit for each of four queries that has one of the rows within its limit."""
    a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0, rows)
    for axis in range(dim):
        first, second = load(rows + axis * TILE_ROWS), load(rows + axis * TILE_ROWS + LANES)
        a, b, c, d = queries[axis], queries[dim + axis], queries[2 * dim + axis], queries[3 * dim + axis]
        a0, a1 = _add(space, a0, first - a), _add(space, a1, second - a)
        b0, b1 = _add(space, b0, first - b), _add(space, b1, second - b)
        c0, c1 = _add(space, c0, first - c), _add(space, c1, second - c)
        d0, d1 = _add(space, d0, first - d), _add(space, d1, second - d)
    near = bits((a0 <= limits[0]) | (a1 <= limits[0])) != 0
    near |= (bits((b0 <= limits[1]) | (b1 <= limits[1])) != 0) << 1
    near |= (bits((c0 <= limits[2]) | (c1 <= limits[2])) != 0) << 2
    return int(near | (bits((d0 <= limits[3]) | (d1 <= limits[3])) != 0) << 3)


@compiled
def _roughen(space: Space, leaf: Bytes, dim: int, tiles: Pointer) -> int:
    """Copy the leaf as float32, and return the number of tiles. Rows that it lacks are NaN, and near nothing."""
    count, stride, columns = head_of(leaf).count, head_of(leaf).size, coordinates_of(space, leaf)
    tile_count = (count + TILE_ROWS - 1) // TILE_ROWS
    for at in range(0, tile_count * TILE_ROWS, LANES):
        target = tiles + (at // TILE_ROWS * TILE_ROWS * dim + at % TILE_ROWS)
        for axis in range(dim):
            lanes = convert(load(columns + axis * stride + min(at, count)), tiles)
            store(target + axis * TILE_ROWS, where(first_lanes(count - at), lanes, math.nan))
    return int(tile_count)


@kernel
def sweep_leaves(space: Space, sweep: Sweep, leaves: Entries, count: int) -> None:
    pager = sweep.searches[0].pager
    dim = pager.layout.dim
    for i in range(count):
        leaf = fetch(pager, leaves[i])
        tiles = _roughen(space, leaf, dim, sweep.leaf)
        for first in range(0, sweep.count, TILE_QUERIES):
            near = 0
            for tile in range(tiles):
                rows = sweep.leaf + tile * TILE_ROWS * dim
                near |= _compare_tile(space, rows, sweep.rough + first * dim, dim, sweep.limits + first)
            for query in range(first, min(first + TILE_QUERIES, sweep.count) if near else first):
                if near >> query - first & 1:
                    search = sweep.searches[query]
                    scan(space, search, leaf)
                    reach = to_reduced(space, search.worst + sweep.slack)
                    sweep.limits[query] = reach * (1 + (dim + 8) * 2.0**-22) + 1e-35


@kernel
def finish_sweep(sweep: Sweep, order: Int64s, k: int, distances: Float64s, ids: Int64s) -> None:
    for i in range(sweep.count):
        finish(sweep.searches[i], distances + order[i] * k, ids + order[i] * k, k)
