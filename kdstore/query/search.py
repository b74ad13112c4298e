"""What every kind of query shares: its state, its filter, and measuring one page against it."""

import math
from typing import Annotated, Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.gil import FEW_QUERIES, let_go
from kdstore.jit.simd import LANES, append, bits, convert, counting, first_lanes, load, minimum, splat, store, where
from kdstore.jit.structs import Bytes, Float64s, Int32s, Int64s, Lanes, Pointer, Struct, aligned
from kdstore.jit.system import nanoseconds
from kdstore.pages.leaf import codes_of, has_codes, ids_of
from kdstore.pages.overlay import contains
from kdstore.pages.page import Entries, Entry, coordinates_of, head_of
from kdstore.pages.pager import Pager
from kdstore.space.base import BOX, EUCLIDEAN, GEO, MINKOWSKI, Space
from kdstore.space.measuring import (
    TINY_COORDINATE,
    is_sum,
    range_of_sums,
    to_boxes,
    to_distance,
    to_points,
    to_unit_vector,
)
from kdstore.space.powers import distances_to_rows, replace_lost_sums
from kdstore.storage.layout import MAX_FANOUT, MAX_HEIGHT, Layout
from kdstore.tree.ordering import Sorter, precedes

# A kernel returns to Python after about this long, so that Ctrl-C is heard.
_NANOSECONDS_A_CALL = 50_000_000
_CHECKS_A_CLOCK_READING = 20_000


class Filter(Struct):
    is_active: bool
    label_bits: int  # a subtree with none of these has no match
    wanted: Bytes  # by label code
    wanted_count: int  # 0 when labels do not matter
    excluded: Int64s  # sorted
    excluded_count: int
    # Only neighbours that follow this one match, which lets a stream go on where it stopped.
    after_distance: float
    after_id: int


class Frame(Struct):
    """A branch on the path from the root to the page in hand."""

    branch: Bytes
    pending: int  # a bit for each child that is yet to be visited
    inside: int  # a bit for each child that lies wholly in the region


class Step(Struct):
    """A page on the way to the last query's home leaf."""

    entry: Entry
    page: Bytes
    child: int  # its place in the page above


class Cell(Struct):
    gap: float
    entry: Entry


class Search(Struct):
    pager: Pager
    filter: Filter
    sorter: Sorter
    magnitude_limit: float
    # The query, with the same columns as the tree.
    lower: Float64s
    upper: Float64s
    whole: Int32s  # the same as integers, if `is_whole`
    is_whole: bool
    has_tiny_coordinate: bool  # without one, no difference is small enough for its square to underflow
    is_sparse: bool
    limit: float  # no greater reduced distance can match
    sure_limit: float  # in a ball, every reduced distance up to this matches
    radius: float
    checks: int  # points compared; it only ever counts up
    next_reading: int  # the value of `checks` at which to read the clock
    deadline: int  # 0 until the clock is first read
    # The best neighbours so far.
    k: int
    room: int  # the greatest k that the arrays suit
    size: int
    is_full: bool
    worst: float
    worst_id: int
    distances: Float64s
    ids: Int64s
    # Scratch.
    reduced: Float64s  # for each row of the leaf in hand
    refined: Float64s  # the distances of `rows`, where `reduced` cannot give them
    has_lost_sums: bool  # whether some row's sum of powers was out of range
    rows: Int32s
    gaps: Float64s  # for each child of each frame
    frames: Annotated[Any, Frame]
    path: Annotated[Any, Step]
    path_length: int
    cells: Float64s  # for each step, the lower and upper bound that the splits set on each axis
    queue: Annotated[Any, Cell]
    queue_room: int
    # The leaves scanned, if there is room for them.
    trace: Entries
    trace_room: int
    leaves: int


def new_search(pager: Pager, layout: Layout) -> Search:
    rows = layout.leaf_capacity() + 2 * LANES
    return Search(
        pager=pager,
        magnitude_limit=layout.magnitude_limit,
        lower=np.empty(layout.tree_dim),
        upper=np.empty(layout.tree_dim),
        whole=np.empty(layout.tree_dim, np.int32),
        reduced=aligned(rows),
        refined=np.empty(rows),
        rows=np.empty(rows, np.int32),
        gaps=aligned((MAX_HEIGHT + 1) * MAX_FANOUT),
        frames=np.empty(MAX_HEIGHT + 1, Frame.dtype),
        queue=np.empty(257, Cell.dtype),
        queue_room=256,
        path=np.empty(MAX_HEIGHT + 1, Step.dtype),
        cells=np.empty((MAX_HEIGHT + 1, layout.dim, 2)),
    )


@inlined
def _is_sparse(records: int, queries: int) -> bool:
    """Whether most pages will be far from the processor, being many and seldom shared by queries."""
    return records > 50_000 and records > 50 * queries


@inlined
def begin_call(search: Search, rule: Filter, queries: int) -> None:
    pager = search.pager
    search.filter, search.is_sparse = rule, _is_sparse(pager.root[0].count, queries)
    search.next_reading, search.deadline = search.checks + _CHECKS_A_CLOCK_READING, 0
    if queries > FEW_QUERIES:
        let_go(pager.gil)


@inlined
def is_time_to_return(search: Search) -> bool:
    if search.checks < search.next_reading:
        return False
    now, search.next_reading = nanoseconds(), search.checks + _CHECKS_A_CLOCK_READING
    search.deadline = search.deadline or now + _NANOSECONDS_A_CALL
    return bool(now > search.deadline)


@inlined
def set_query(space: Space, search: Search, lower: Float64s, upper: Float64s) -> None:
    """A point is given as both corners."""
    is_whole, is_valid = space.itemsize == 1 and space.metric != MINKOWSKI and space.metric != BOX, True
    has_tiny_coordinate = False
    for axis in range(search.pager.layout.dim):
        value = lower[axis]
        search.lower[axis], search.upper[axis] = value, upper[axis]
        limit = 90.0 * (axis + 1) if space.metric == GEO else search.magnitude_limit
        is_valid &= value <= upper[axis] if space.metric == BOX else abs(value) <= limit
        has_tiny_coordinate |= abs(value) < TINY_COORDINATE
        if is_whole:
            is_whole = 0 <= value <= 255 and value == int(value)
            search.whole[axis] = value if is_whole else 0
    if not is_valid:
        raise InvalidInputError("a query is out of range")
    if space.metric == GEO:
        to_unit_vector(lower[0], lower[1], search.lower + 2)
    search.is_whole, search.has_tiny_coordinate = is_whole, has_tiny_coordinate and not is_whole


@inlined
def _can_lose_sums(space: Space, search: Search) -> bool:
    return space.metric == MINKOWSKI or (space.metric == EUCLIDEAN and search.has_tiny_coordinate != 0)


@inlined
def measured_axes(space: Space, search: Search) -> tuple[int, int]:
    """The first and how many."""
    return (2, 3) if space.metric == GEO else (0, search.pager.layout.dim)


@inlined
def measure_children(space: Space, search: Search, branch: Bytes, gaps: Float64s, far: bool, limit: float) -> int:
    """Reduced distances to the near or far side of each child. Returns a bit for each that is within `limit`."""
    layout, size = search.pager.layout, head_of(branch).size
    first, axes = measured_axes(space, search)
    lows = coordinates_of(space, branch) + first * layout.fanout
    highs = lows + layout.tree_dim * layout.fanout
    if far:
        lows, highs = highs, lows
    lower, upper, within = search.lower + first, (search.upper if space.metric == BOX else search.lower) + first, 0
    for at in range(0, size, LANES):
        if space.itemsize == 1 and search.is_whole:
            whole = search.whole
            lanes = convert(to_boxes(space, lows + at, highs + at, layout.fanout, axes, whole, whole), gaps)
        else:
            lanes = to_boxes(space, lows + at, highs + at, layout.fanout, axes, lower, upper)
        store(gaps + at, lanes)
        within |= bits((lanes <= limit) & first_lanes(size - at)) << at
    # Against a limit within the range of sums, one that is out of range falls on the right side as it is.
    is_in_doubt = _can_lose_sums(space, search) and not is_sum(space, limit)
    if is_in_doubt and replace_lost_sums(space, lows, highs, layout.fanout, axes, lower, gaps, size):
        within = 0
        for at in range(0, size, LANES):
            within |= bits((load(gaps + at) <= limit) & first_lanes(size - at)) << at
    return within


@inlined
def box_of(space: Space, search: Search, branch: Bytes, child: int) -> tuple[Pointer, Pointer]:
    """The child's lower and upper corner. Their coordinates lie a fanout apart."""
    layout, lows = search.pager.layout, coordinates_of(space, branch) + child
    return lows, lows + layout.tree_dim * layout.fanout


@inlined
def _measure_rows(space: Space, search: Search, leaf: Bytes, first: int, axes: int) -> Lanes:
    count, stride = head_of(leaf).count, head_of(leaf).size
    columns, reduced = coordinates_of(space, leaf) + first * stride, search.reduced
    lower, upper, least = search.lower + first, search.upper + first, splat(math.inf, search.reduced)
    for at in range(0, count, LANES):
        if space.itemsize == 1 and search.is_whole:
            lanes = convert(to_points(space, columns + at, stride, axes, search.whole, search.whole), reduced)
        else:
            lanes = to_points(space, columns + at, stride, axes, lower, upper)
        lanes = where(first_lanes(count - at), lanes, math.inf)
        store(reduced + at, lanes)
        least = minimum(lanes, least)
    return least


@inlined
def measure_leaf(space: Space, search: Search, leaf: Bytes, first: int, axes: int) -> Lanes:
    """Fill `search.reduced`, with infinity for rows that the filter rejects. Returns the least in each lane."""
    # The usual dimensions get loops of their own, unrolled.
    if axes == 3 and space.metric != MINKOWSKI:
        least = _measure_rows(space, search, leaf, first, 3)
    elif axes == 2 and space.metric != MINKOWSKI:
        least = _measure_rows(space, search, leaf, first, 2)
    else:
        least = _measure_rows(space, search, leaf, first, axes)
    search.checks += head_of(leaf).count
    search.has_lost_sums = has_lost_sums = _can_lose_sums(space, search) and _mend_rows(space, search, leaf, least)
    if search.filter.is_active:
        _apply_filter(space, search, leaf)
    if search.filter.is_active or has_lost_sums:
        least = splat(math.inf, search.reduced)
        for at in range(0, head_of(leaf).count, LANES):
            least = minimum(load(search.reduced + at), least)
    return least


@inlined
def _mend_rows(space: Space, search: Search, leaf: Bytes, least: Lanes) -> bool:
    """Replace the sums that are out of range and could matter. Returns whether there were any."""
    least_sum, greatest_sum = range_of_sums(space)
    if bits(least <= least_sum) == 0 and search.limit < greatest_sum:
        return False
    columns, head, dim = coordinates_of(space, leaf), head_of(leaf), search.pager.layout.dim
    return replace_lost_sums(space, columns, columns, head.size, dim, search.lower, search.reduced, head.count)


@inlined
def needs_refining(space: Space, search: Search) -> bool:
    """Whether the distances of the leaf in hand must come from its coordinates, and not from `search.reduced`."""
    return space.metric == MINKOWSKI or (space.metric == EUCLIDEAN and search.has_lost_sums != 0)


@compiled
def refine(space: Space, search: Search, leaf: Bytes, count: int, distances: Float64s) -> None:
    """Write the distances of the first `count` of `search.rows`."""
    columns, stride, dim = coordinates_of(space, leaf), head_of(leaf).size, search.pager.layout.dim
    distances_to_rows(space, columns, stride, dim, search.lower, search.reduced, search.rows, count, distances)


@inlined
def rows_within(search: Search, leaf: Bytes) -> int:
    """List the measured rows that are within the limit in `search.rows`, and return how many."""
    rows, reduced, limit, found = search.rows, search.reduced, search.limit, 0
    for at in range(0, head_of(leaf).count, LANES):
        found += append(rows + found, counting(at), load(reduced + at) <= limit)
    return found


@compiled
def _apply_filter(space: Space, search: Search, leaf: Bytes) -> None:
    rule, layout, reduced = search.filter, search.pager.layout, search.reduced
    ids, codes, has_labels = ids_of(layout, leaf), codes_of(layout, leaf), has_codes(layout, leaf)
    count, is_refined = rows_within(search, leaf), needs_refining(space, search) and rule.after_distance >= 0
    if is_refined:
        refine(space, search, leaf, count, search.refined)
    for i in range(count):
        row, passes = search.rows[i], True
        if rule.wanted_count > 0:
            code = codes[row] if has_labels else 0
            passes = 0 <= code < rule.wanted_count and rule.wanted[code] != 0
        if passes and rule.excluded_count > 0:
            passes = not contains(rule.excluded, rule.excluded_count, ids[row])
        if passes and rule.after_distance >= 0:
            distance = search.refined[i] if is_refined else to_distance(space, reduced[row])
            passes = precedes(rule.after_distance, rule.after_id, distance, ids[row])
        reduced[row] = reduced[row] if passes else math.inf
