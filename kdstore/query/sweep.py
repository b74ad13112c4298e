"""Nearest neighbours where the tree prunes too little: many queries pass over each leaf while it is in cache.

That pass finds roughly how near each leaf comes to each query. It only decides which leaves a query scans, and the
scan itself is the exact one. The nearest leaves go first, and the limit that they set spares most of the others.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import kernel
from kdstore.jit.simd import LANES, bits, first_lanes, load, lowest_bit, maximum, minimum, store
from kdstore.jit.structs import Float32s, Float64s, Int32s, Int64s, Struct, aligned
from kdstore.jit.tiles import COMMON_TILE
from kdstore.pages.page import Entries, coordinates_of, head_of
from kdstore.pages.pager import fetch
from kdstore.pages.reader import Reader
from kdstore.query.rough import LEAST_DIAGONAL, Grid, compare, encode, grid_for, width_for
from kdstore.query.scan import scan
from kdstore.query.scope import Task
from kdstore.query.shortlist import Request, Shortlist, begin, finish, room_for
from kdstore.results import Array, Floats, Ints
from kdstore.space.base import Space
from kdstore.tree.outline import Outline
from kdstore.tree.walk import pages_under

PILOT_QUERIES = 4  # up to so many go through the tree first, to show how well it prunes
_LEAST_DIM, _LEAST_QUERIES, _MOST_QUERIES = 6, 16, 1024
# The most neighbours, and coordinates of queries, that one pass holds. Each pass reads all leaves.
_MOST_NEIGHBORS, _MOST_COORDINATES = 2**20, 2**21
_LEAVES_A_ROUND = 2048  # are compared before any is scanned
_MOST_FIRST_LEAVES = 128  # for one query: keeping more in order costs more than it spares
_STEP_BYTES = 1 << 20  # of leaves in one call of a kernel, so that Ctrl-C is heard
_ROUGH_COST = {8: 0.035, 4: 0.06, 1: 0.15}  # of a rough comparison against an exact one, by the bytes in a coordinate
_COST_OF_INTEGERS = 0.4  # against float32
# A leaf that is chosen costs more than its comparisons. If most are chosen, they are scanned from cache, and cost less.
_COST_OF_A_SCAN, _MOST_COST_OF_SCANS = 2, 0.4
_CACHE_BYTES = 8 << 20


class Sweep(Struct):
    count: int  # of queries
    width: int  # the same, in whole vectors
    searches: Annotated[Any, Shortlist]  # one for each query, and what follows is their memory
    room: int
    distances: Float64s
    ids: Int64s
    exact: Float64s
    whole: Int32s
    # Encoded points.
    queries: Int32s  # 16 at a time
    rows: Int32s  # of the leaf in hand
    # Rough reduced distances, with `width` in a row.
    limits: Float32s
    least: Float32s  # rows of the least, the second least and so on, among the leaves so far
    least_count: int


def suits(space: Space) -> bool:
    return space.dim >= _LEAST_DIM and not (space.is_costly or space.wraps or space.is_scaled)


def is_worth_a_pilot(reader: Reader, queries: int) -> bool:
    return queries >= _LEAST_QUERIES and suits(reader.layout.space)


def is_quicker(task: Task, checks: int) -> bool:
    """Judge by the points that the pilot queries compared. Costs are in units of one such comparison."""
    header, layout, k = task.reader.header, task.reader.layout, task.reader.search.k
    # The tree waits for memory unless the leaves fit in cache, and a sweep shares each wait among its queries.
    share = _ROUGH_COST[layout.tree_dtype.itemsize] * (1 if header.count * layout.point_bytes > _CACHE_BYTES else 3)
    share *= _COST_OF_INTEGERS if layout.space.sums_squares else 1
    rough = header.count * (share + 1 / min(len(task.order), _MOST_QUERIES))
    # About k leaves are scanned in the first round, and k / n in the n-th.
    scans = k * (1 + math.log1p(header.leaf_pages / _LEAVES_A_ROUND))
    exact = header.count * min(_MOST_COST_OF_SCANS, _COST_OF_A_SCAN * scans / max(1, header.leaf_pages))
    return checks / PILOT_QUERIES > rough + exact and np.ptp(_corners(task.reader), axis=0).max() > LEAST_DIAGONAL


def answer(task: Task, request: Request, pilots: Ints) -> None:
    """Sweep the leaves. The reader's search state must be as the `pilots` left it."""
    (reader, order, stop), layout = task, task.reader.layout
    space, k = layout.space, reader.search.k
    room = room_for(k, layout.leaf_capacity())
    size = max(1, min(_MOST_QUERIES, len(order), _MOST_NEIGHBORS // room, _MOST_COORDINATES // layout.dim))
    usual_distance = min(float(np.median(request.distances[pilots, k - 1])), request.max_distance)
    usual_length = math.sqrt(2 * usual_distance) if space.needs_direction else usual_distance
    for part in np.array_split(order, -(-len(order) // size)):
        sweep, points = _new_sweep(reader, len(part), room), request.points[part]
        if space.needs_direction:
            points /= np.linalg.norm(points, axis=1, keepdims=True)
        bounds = np.vstack((_corners(reader), points))
        grid = grid_for(space, bounds.min(axis=0), bounds.max(axis=0), usual_length)
        _begin_sweep(space, grid, sweep, reader.search, request, part, _by_vectors(points, sweep.width))
        for groups in _rounds(reader):
            for call in _calls_for(space, grid, sweep, groups):
                if stop and stop.is_set():
                    return
                call()
        finish_sweep(space, sweep, part)


def _corners(reader: Reader) -> Floats:
    first, axes = reader.layout.space.measured_axes()
    return Outline.of_root(reader).boxes[0, :, first : first + axes].astype(np.float64)


def _new_sweep(reader: Reader, count: int, room: int) -> Sweep:
    dim, width, least_count = reader.layout.dim, count + -count % LANES, min(reader.search.k, _MOST_FIRST_LEAVES)
    rows = (capacity := reader.layout.leaf_capacity()) + -capacity % COMMON_TILE
    return Sweep(
        count=count,
        width=width,
        searches=np.empty(count, Shortlist.dtype),
        room=room,
        distances=np.empty(count * room),
        ids=np.empty(count * room, np.int64),
        exact=np.empty((count, reader.layout.tree_dim)),
        whole=np.empty((count, dim), np.int32),
        queries=aligned(width * (dim + 1) // 2).view(np.int32),
        rows=aligned(width_for(rows) * (dim + 1) // 2).view(np.int32),
        limits=np.zeros(width, np.float32),
        least=np.full((least_count, width), math.inf, np.float32),
        least_count=least_count,
    )


def _by_vectors(points: Floats, width: int) -> Floats:
    """Return the points 16 at a time, each lot axis by axis. Some are repeated, to fill the last."""
    return np.resize(points, (width // LANES, LANES, points.shape[1])).transpose(0, 2, 1).copy()


def _rounds(reader: Reader) -> Iterator[list[Array]]:
    """Yield the entries of all leaves, in groups, with enough groups for one round at a time."""
    groups: list[Array] = []
    for pages in pages_under(reader, Outline.of_root(reader), _STEP_BYTES):
        if pages.entries["height"][0] == 0:
            groups.append(pages.entries)
            if sum(map(len, groups)) >= _LEAVES_A_ROUND:
                yield groups
                groups = []
    yield groups


def _calls_for(space: Space, grid: Grid, sweep: Sweep, groups: list[Array]) -> Iterator[Callable[[], None]]:
    """Yield the calls of one round: to compare all its leaves, to scan the nearest, and to scan the others."""
    steps = [(leaves, len(leaves), np.empty((len(leaves), sweep.width), np.float32)) for leaves in groups]
    for step in steps:
        yield _compare_leaves.bound(space, grid, sweep, *step)
    for is_first, step in product((True, False), steps):
        yield _scan_leaves.bound(space, grid, sweep, *step, is_first)


@kernel
def _begin_sweep(
    space: Space, grid: Grid, sweep: Sweep, model: Shortlist, request: Request, order: Int64s, points: Float64s
) -> None:
    for i in range(sweep.count):
        sweep.searches[i] = model
        search = sweep.searches[i]
        search.distances, search.ids = sweep.distances + i * sweep.room, sweep.ids + i * sweep.room
        search.point, search.whole = sweep.exact + i * (space.dim + space.embedded), sweep.whole + i * space.dim
        begin(space, search, request, order[i])
        sweep.limits[i] = grid.limit_for(space, search.limit)
    for at in range(0, sweep.count, LANES):
        encode(grid, space.dim, points + at * space.dim, LANES, LANES, sweep.queries + at * (grid.words + 1), LANES)


@kernel
def _compare_leaves(space: Space, grid: Grid, sweep: Sweep, leaves: Entries, count: int, rough: Float32s) -> None:
    """Fill a row of `rough` for each leaf, with how near it comes to each query."""
    width = sweep.width
    for i in range(count):
        leaf = fetch(sweep.searches[0].pager, leaves[i])
        rows, stride = head_of(leaf).count, head_of(leaf).size
        measured = coordinates_of(space, leaf) + space.measured_axes()[0] * stride
        encode(grid, space.dim, measured, stride, rows, sweep.rows, width_for(rows))
        for at in range(0, width, LANES):
            compare(space, grid, sweep.queries + at * (grid.words + 1), sweep.rows, rows, rough + (i * width + at))
            lanes, least = load(rough + (i * width + at)), sweep.least + at
            if bits(lanes < load(least + (sweep.least_count - 1) * width)):
                for place in range(sweep.least_count):
                    held = load(least + place * width)
                    store(least + place * width, minimum(held, lanes))
                    lanes = maximum(held, lanes)


@kernel
def _scan_leaves(
    space: Space, grid: Grid, sweep: Sweep, leaves: Entries, count: int, rough: Float32s, is_first: bool
) -> None:
    """Scan the leaves that may hold a neighbour: first those that are among a query's least, and then the others."""
    bounds = sweep.least + (sweep.least_count - 1) * sweep.width
    shared = sweep.searches[0]  # all have the same filter, and the same room for its verdicts
    for i in range(count):
        if not (
            shared.filter.may_match(leaves[i]) and shared.filter.test_fields(shared.pager, leaves[i], shared.passing, 0)
        ):
            continue
        for at in range(0, sweep.count, LANES):
            lanes = load(rough + (i * sweep.width + at))
            among_least = bits(lanes <= load(bounds + at))
            chosen = bits((lanes <= load(sweep.limits + at)) & first_lanes(sweep.count - at))
            chosen &= among_least if is_first else ~among_least
            while chosen:
                query = at + lowest_bit(chosen)
                chosen &= chosen - 1
                search = sweep.searches[query]
                scan(space, search, fetch(search.pager, leaves[i]))
                sweep.limits[query] = grid.limit_for(space, search.limit)


@kernel
def finish_sweep(space: Space, sweep: Sweep, order: Int64s) -> None:
    for i in range(sweep.count):
        finish(space, sweep.searches[i], order[i])
