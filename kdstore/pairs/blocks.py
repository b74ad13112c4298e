"""Measures one leaf against another, as a small dense block of those rows of each that are near the other's box."""

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.compress import append, append_places
from kdstore.jit.memory import copy
from kdstore.jit.simd import LANES, bits, count_bits, first_bits
from kdstore.jit.structs import Bytes, Float64s, Int32s, Int64s, Struct
from kdstore.pages.page import coordinates_of, head_of
from kdstore.pairs.cells import ROW_BITS, SORTING_STEPS, Side, longest_axis, sort_rows
from kdstore.query.regions import Balls
from kdstore.query.shortlist import Shortlist
from kdstore.space.base import Space
from kdstore.space.norms import TINY_COORDINATE

FULL = 1024  # so many pairs go to a sink at a time, or up to a row's more
_LEAST_WINDOWS = 3  # a leaf is worth sorting if it is so many times as long as the reach


class Pairing(Struct):
    """One thread's search for pairs: a row of the first side, and one of the second."""

    first: Side
    second: Side
    is_one_side: bool  # whether they are the same records, so that each pair counts once
    # Ascending radii. A pair's *bin* is the first that it is within, or else their number.
    bins: int
    radii: Float64s
    reaches: Float64s  # the greatest reduced distance within each
    near_limits: Float64s  # cells whose least gap is above one have no pair within its radius
    far_limits: Float64s  # cells whose greatest gap is within one have only such pairs
    is_exact: bool  # whether reduced distances settle every radius
    axis_reach: float  # no pair differs by more on a measured axis
    periods: Float64s  # for each of the tree's axes; infinite if it does not wrap
    # The pairs of cells that wait.
    stack: Int64s
    depth: int
    # The block in hand.
    least_bin: int
    # A leaf that meets itself may be sorted along an axis. A row then has no pairs before a window that ends at it.
    sorted_axis: int
    window: float
    window_start: int
    points: Float64s  # the first side's rows, each as a query
    tile: Bytes  # the second side's, as a leaf
    search: Shortlist
    ball: Balls
    # The pairs that were found in it.
    found: int
    places: Int32s  # the place among the first side's rows, and then in 16 bits that among the second's
    values: Float64s
    is_reduced: bool  # whether those are reduced distances


@inlined
def places_of(places: Int32s, pair: int) -> tuple[int, int]:
    return places[pair] >> ROW_BITS, places[pair] & (1 << ROW_BITS) - 1


@inlined
def bin_of(value: float, limits: Float64s, low: int, high: int) -> int:
    """Return the first bin from `low` on whose limit the value is within, or else `high`."""
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if value <= limits[middle] else (middle + 1, high)
    return low


@inlined
def take_roots(space: Space, pairing: Pairing) -> None:
    if pairing.is_reduced:
        space.to_distances(pairing.values, pairing.found)


@inlined
def list_own(plain: Space, space: Space, pairing: Pairing, box: Float64s) -> None:
    """List on both sides the chosen rows of one leaf, which is to meet itself."""
    one, other, (first, axes), width = pairing.first, pairing.second, space.measured_axes(), space.dim + space.embedded
    one.list_all()
    one.keep_chosen()
    axis = longest_axis(box, width, first, axes)
    length, reach = box[width + axis] - box[axis], pairing.axis_reach
    if _LEAST_WINDOWS * reach < length < pairing.periods[axis] - 2 * reach and not space.splits_embedded:
        sort_rows(plain, one, 0, one.row_count, box, axis)
        pairing.sorted_axis, pairing.window = axis, reach + 3 * max(length, TINY_COORDINATE) / SORTING_STEPS
    copy(other.rows, one.rows, one.row_count)
    other.row_count = one.row_count


@compiled
def gather(plain: Space, space: Space, pairing: Pairing) -> None:
    """Copy out the listed rows of both sides. `plain` reads the first, whose dtype may be another."""
    first, second, width = pairing.first, pairing.second, space.dim + space.embedded
    coordinates, stride, rows = coordinates_of(plain, first.leaf), head_of(first.leaf).size, first.rows
    for i in range(first.row_count):
        point = pairing.points + i * (width + 1)
        for axis in range(width):
            point[axis] = plain.value_of(coordinates[axis * stride + rows[i]], axis)
        if space.splits_embedded:
            space.embed(point)  # the tree's may be rounded
        space.focus(point, pairing.axis_reach)
    rows, count, scanned = second.rows, second.row_count, space.first_scanned_axis()
    for axis in range(scanned, scanned + space.measured_axes()[1]):
        values = coordinates_of(space, second.leaf) + axis * head_of(second.leaf).size
        target = coordinates_of(space, pairing.tile) + axis * head_of(pairing.tile).size
        for i in range(count):
            target[i] = values[rows[i]]


@inlined
def measure(space: Space, pairing: Pairing, row: int, is_own: bool, with_places: bool, with_values: bool) -> int:
    """Find the pairs of some of the first side's rows, from `row` on. Returns the next row.

    Against its own leaf, a row meets only those before it.
    """
    (first, axes), stride, reach = space.measured_axes(), head_of(pairing.tile).size, pairing.ball.reach
    coordinates, found = coordinates_of(space, pairing.tile) + space.first_scanned_axis() * stride, 0
    places, values, rows, others = pairing.places, pairing.values, pairing.first.row_count, pairing.second.row_count
    step, along, window, start = (
        space.dim + space.embedded + 1,
        pairing.points + pairing.sorted_axis,
        pairing.window,
        pairing.window_start,
    )
    while row < rows and found < FULL:
        point, count = pairing.points + (row * step + first), row if is_own else others
        # The window moves on by a vector once the last row of its first is out of reach.
        start += LANES * (along[row * step] - along[min(start + LANES - 1, row) * step] > window)
        for at in range(start, count, LANES):
            lanes = space.to_points(coordinates + at, stride, axes, point)
            within = bits(lanes <= reach) & first_bits(count - at)
            if with_values:
                append(values + found, lanes, within)
            found += append_places(places + found, row << ROW_BITS | at, within) if with_places else count_bits(within)
        row += 1
    pairing.found, pairing.is_reduced, pairing.window_start = found, True, start
    return row


@compiled
def measure_with_care(space: Space, pairing: Pairing, row: int, is_own: bool) -> int:
    """Like `measure`, one row at a time as `within` would, for where reduced distances do not settle it."""
    search, tile, own_point = pairing.search, pairing.tile, pairing.search.point
    head_of(tile).count, count = row if is_own else pairing.second.row_count, 0
    if head_of(tile).count:
        search.point = pairing.points + row * (space.dim + space.embedded + 1)
        search.limit, search.is_whole, search.may_lose_sums = pairing.ball.reach, False, True
        count = pairing.ball.select(space, search, tile, 0, 0)
        pairing.ball.measure(space, search, tile, count, pairing.values)
        search.point = own_point
    for i in range(count):
        pairing.places[i] = row << ROW_BITS | search.rows[i]
    pairing.found, pairing.is_reduced = count, False
    return row + 1
