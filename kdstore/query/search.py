"""What every kind of query shares: one thread's state, and measuring one page from the query's point."""

import math
from typing import Annotated, Any

from kdstore.errors import InvalidInputError
from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.compress import append_places
from kdstore.jit.gil import FEW_QUERIES, let_go
from kdstore.jit.memory import prefetch
from kdstore.jit.simd import (
    LANES,
    bits,
    convert,
    count_bits,
    first_lanes,
    load,
    lowest_bit,
    minimum,
    splat,
    store,
    where,
)
from kdstore.jit.structs import Bytes, Float64s, Int32s, Int64s, Lanes, Pointer, Struct
from kdstore.jit.system import nanoseconds
from kdstore.pages.page import Entries, Entry, coordinates_of, head_of
from kdstore.pages.pager import BYTES_AHEAD, CACHE_SLOTS, Pager, fetch_ahead
from kdstore.query.filter import Filter
from kdstore.space.base import UNBOUNDED, Box, Space
from kdstore.storage.layout import BODY_AT

QUERIES_AHEAD = 4  # a batch prefetches the query that is this many further on

_FEW_LANES = 3  # are quicker to look through row by row than all are as vectors
# A kernel returns to Python after about this long, so that Ctrl-C is heard.
_NANOSECONDS_A_CALL = 50_000_000
_CHECKS_A_CLOCK_READING = 20_000
# With more records than fit the processor's cache, and that many for each query, most pages are far and seldom shared.
_SPARSE_RECORDS, _SPARSE_RECORDS_A_QUERY = 50_000, 50
# Two reduced distances that give one distance differ by less than this share, or are both about as small as floats get.
_SHARE_OF_ROUNDING, _UNDERFLOW = 2.0**-38, 1e-300


class Frame(Struct):
    """A branch on the path from the root to the page in hand."""

    branch: Bytes
    entries: Entries
    pending: int  # a bit for each child that is yet to be visited
    inside: int  # a bit for each child that lies wholly in the region


class Step(Struct):
    """A page on the way to the last query's home leaf."""

    entry: Entry
    page: Bytes
    child: int  # its place in the page above


class Search(Struct):
    pager: Pager
    filter: Filter
    point: Float64s  # the query's, with the tree's coordinates, and room for the note of `Space.focus`
    whole: Int32s  # the same as integers, if `is_whole`
    is_whole: bool
    may_lose_sums: bool
    is_sparse: bool
    homes: Int64s  # the number of each query's home leaf, in the batch's order; they only guide prefetching
    home_count: int
    limit: float  # no greater reduced distance can match
    checks: int  # points compared; it only ever counts up
    next_reading: int  # the value of `checks` at which to read the clock
    deadline: int  # 0 until the clock is first read
    # The way to the home leaf.
    path: Annotated[Any, Step]
    path_length: int
    cells: Float64s  # for each step, the lower and upper bound that the splits set on each axis
    has_met_heap: bool  # whether this call has scanned a leaf of equal points
    # The leaf in hand.
    reduced: Float64s  # for each row
    has_lost_sums: bool
    passing: Int64s  # a bit for each row that passes the filter's `where`
    rows: Int32s  # the candidates
    refined: Float64s  # their distances, where `reduced` cannot give them
    # The way to it.
    frames: Annotated[Any, Frame]
    gaps: Float64s  # the reduced distance of each child of each frame
    child_keys: Int32s  # the same, as keys that also name the child


@inlined
def loosened(reduced: float) -> float:
    """Return a bound above every reduced distance that rounds to the same distance."""
    return min(reduced * (1 + _SHARE_OF_ROUNDING) + _UNDERFLOW, UNBOUNDED)


@inlined
def tightened(reduced: float) -> float:
    """Return a bound below every reduced distance that rounds to the same distance."""
    return reduced * (1 - _SHARE_OF_ROUNDING) - _UNDERFLOW


@inlined
def start_clock(search: Search) -> None:
    search.next_reading, search.deadline = search.checks + _CHECKS_A_CLOCK_READING, 0


@inlined
def begin_call(search: Search, filter: Filter, queries: int) -> None:
    records = search.pager.root[0].count
    search.filter, search.is_sparse = filter, records > max(_SPARSE_RECORDS, _SPARSE_RECORDS_A_QUERY * queries)
    start_clock(search)
    search.path_length, search.has_met_heap = 0, False
    if queries > FEW_QUERIES:
        let_go(search.pager.gil)


@inlined
def fetch_home_ahead(space: Space, search: Search, position: int) -> None:
    """Ask for the next query's home leaf, which then comes from memory while this query is answered."""
    pager, homes = search.pager, search.homes
    if position + QUERIES_AHEAD < search.home_count and homes[position + 1] != homes[position]:
        prefetch(pager.cache + (homes[position + QUERIES_AHEAD] & CACHE_SLOTS - 1))
        fetch_ahead(pager, homes[position + 2], 0, 1)
        fetch_leaf_ahead(space, search, homes[position + 1])


@inlined
def fetch_leaf_ahead(space: Space, search: Search, number: int) -> None:
    """Ask for a leaf's head and for the coordinates that are measured."""
    first, axes = space.first_scanned_axis(), space.measured_axes()[1]
    axis_bytes = search.pager.layout.capacity * space.itemsize
    start = BODY_AT + first * axis_bytes
    fetch_ahead(search.pager, number, 0, 1)
    fetch_ahead(search.pager, number, start, start + min(axes * axis_bytes, BYTES_AHEAD))


@inlined
def is_time_to_return(search: Search) -> bool:
    if search.checks < search.next_reading:
        return False
    now, search.next_reading = nanoseconds(), search.checks + _CHECKS_A_CLOCK_READING
    search.deadline = search.deadline or now + _NANOSECONDS_A_CALL
    return bool(now > search.deadline)


@inlined
def set_point(space: Space, search: Search, point: Float64s, radius: float) -> None:
    """Take the query's point. Only a single call brings one that has not been checked."""
    is_whole, is_stored, may_lose_sums = space.itemsize == 1 and not space.is_costly, True, False
    for axis in range(space.dim):
        search.point[axis] = value = point[axis]
        is_stored &= space.is_stored_coordinate(axis, value)
        may_lose_sums |= space.may_lose_sums(value)
        if is_whole:
            is_whole = 0 <= value <= 255 and value == int(value)
            search.whole[axis] = value if is_whole else 0
    if not is_stored:
        raise InvalidInputError("a query is out of range")
    space.embed(search.point)
    space.focus(search.point, radius)
    search.is_whole, search.may_lose_sums = is_whole, may_lose_sums and not is_whole


@inlined
def position_of(space: Space, search: Search) -> Float64s:
    """Return the query's coordinates that splits are compared with."""
    return search.point + space.first_split_axis()


@inlined
def box_of(space: Space, search: Search, branch: Bytes, child: int) -> Box:
    """Return a child's box. Those of the next children follow it."""
    layout, lows = search.pager.layout, coordinates_of(space, branch) + child
    return lows, lows + layout.tree_dim * layout.fanout, layout.fanout


@inlined
def points_of(space: Space, leaf: Bytes) -> Box:
    """Return a leaf's points, as boxes."""
    return coordinates_of(space, leaf), coordinates_of(space, leaf), head_of(leaf).size


@inlined
def measure_children(space: Space, search: Search, branch: Bytes, gaps: Float64s, far: bool, limit: float) -> int:
    """Write the reduced distance to the near or far side of each child. Returns a bit for each within `limit`."""
    (lows, highs, stride), (first, axes) = box_of(space, search, branch, 0), space.measured_axes()
    size, within = head_of(branch).size, 0
    if far:
        lows, highs = highs, lows
    for at in range(0, size, LANES):
        if space.itemsize == 1 and search.is_whole:
            lanes = convert(space.to_boxes(lows + at, highs + at, stride, axes, search.whole), gaps)
        else:
            start = first * stride + at
            lanes = space.to_boxes(lows + start, highs + start, stride, axes, search.point + first)
            lanes = space.allow_for_rounding(lanes, far)
        store(gaps + at, lanes)
        within |= bits(lanes <= limit) << at
    if search.may_lose_sums and space.mend_boxes((lows, highs, stride), search.point, gaps, size, limit):
        within = 0
        for at in range(0, size, LANES):
            within |= bits(load(gaps + at) <= limit) << at
    return int(within & ~(-2 << size - 1))


@inlined
def _measure_rows(space: Space, search: Search, coordinates: Pointer, stride: int, point: Float64s) -> Lanes:
    axes = space.measured_axes()[1]
    if space.itemsize == 1 and search.is_whole:
        return convert(space.to_points(coordinates, stride, axes, search.whole), point)
    return space.to_points(coordinates, stride, axes, point)


@inlined
def measure_leaf(space: Space, search: Search, leaf: Bytes) -> Lanes:
    """Fill `search.reduced`. Returns the least in each lane."""
    first, count, stride = space.measured_axes()[0], head_of(leaf).count, head_of(leaf).size
    coordinates, reduced = coordinates_of(space, leaf) + space.first_scanned_axis() * stride, search.reduced
    point, least = search.point + first, splat(math.inf, reduced)
    at, is_last = 0, False
    while not is_last:
        lanes, is_last = _measure_rows(space, search, coordinates + at, stride, point), count - at <= LANES
        if not is_last:
            store(reduced + at, lanes)
            least, at = minimum(lanes, least), at + LANES
    # Masks are dear without AVX-512, so only the last vector has one.
    lanes = where(first_lanes(count - at), lanes, math.inf)
    store(reduced + at, lanes)
    least = minimum(lanes, least)
    search.checks += count
    search.has_lost_sums = search.may_lose_sums != 0 and space.mend_rows(
        points_of(space, leaf), search.point, search.reduced, count, search.limit, least
    )
    return least_of(reduced, 0, count, LANES) if search.has_lost_sums else least


@inlined
def least_of(reduced: Float64s, start: int, stop: int, step: int) -> Lanes:
    least = splat(math.inf, reduced)
    while start < stop:
        least, start = minimum(least, load(reduced + start)), start + step
    return least


@inlined
def rows_within(search: Search, leaf: Bytes, least: Lanes) -> int:
    """List the measured rows that are within the limit in `search.rows`, and return how many."""
    rows, reduced, limit, count, found = search.rows, search.reduced, search.limit, head_of(leaf).count, 0
    lanes = bits(least <= limit)
    if count_bits(lanes) > _FEW_LANES:
        for at in range(0, count, LANES):
            found += append_places(rows + found, at, bits(load(reduced + at) <= limit))
        return found
    while lanes:
        for at in range(0, count, LANES):
            rows[found] = row = at + lowest_bit(lanes)
            found += reduced[row] <= limit
        lanes &= lanes - 1
    return found


@compiled
def refine(space: Space, search: Search, leaf: Bytes, count: int, distances: Float64s) -> None:
    """Work out the distances of the first `count` of `search.rows` from their coordinates."""
    space.refine(points_of(space, leaf), search.point, search.reduced, search.rows, count, distances)
