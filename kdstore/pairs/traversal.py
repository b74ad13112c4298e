"""This is the one traversal over pairs of cells.

Two cells are too far apart, wholly in one bin, or else split. Two leaves are measured against each other.
"""

import math
from typing import Any

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.structs import Struct
from kdstore.pairs.blocks import Pairing, bin_of, gather, list_own, measure, measure_with_care
from kdstore.pairs.cells import Cell, list_near, second_child
from kdstore.query.search import is_time_to_return, loosened, start_clock, tightened
from kdstore.space.base import Space

_LEAST_GAP = 1e-130  # a smaller one counts as this in a greatest distance, so that its square does not vanish
_CHECKS_A_STEP = 10  # what a pair of cells costs, in points compared


class PairSink(Struct):
    """What becomes of the pairs that are found."""

    wants_places = wants_values = True
    wants_ids = False

    def begin(self, part: Any) -> None:
        """Prepare, in Python, for the pairs of a cell of the first side."""

    def is_full(self) -> bool:
        return False

    def is_needless(self, first: Cell, second: Cell) -> bool:
        """Tell whether the pairs of two cells could change nothing."""
        return False

    def take_cells(self, pairing: Pairing, first: int, second: int, bin: int) -> bool:
        """Take all the pairs of two cells, which are in one bin. Returns False if they must come one by one."""
        return False

    def take_found(self, space: Space, pairing: Pairing) -> None:
        """Take some pairs of the block in hand."""
        raise NotImplementedError

    def finish_block(self, pairing: Pairing, first: Cell, is_own: bool) -> None:
        """Note that a block is done."""


@kernel
def set_limits(space: Space, pairing: Pairing, slack: float) -> None:
    """Work out all that follows from the radii. `slack` is the greater of the two trees'."""
    ball, pairing.is_exact = pairing.ball, True
    for i in range(pairing.bins):
        radius = pairing.radii[i]
        ball.set_radius(space, radius)
        pairing.reaches[i] = ball.reach
        pairing.is_exact &= not space.is_approximate_at(radius)
        # See `Minkowski.add_gap`.
        pairing.near_limits[i] = radius if space.is_costly else ball.reach
        pairing.far_limits[i] = max(tightened(radius), 0.0) if space.is_costly else ball.sure_reach
    pairing.axis_reach = loosened(math.sqrt(ball.reach) + slack if space.embedded else ball.radius)


@inlined
def _bins_between(space: Space, pairing: Pairing, first: int, second: int) -> tuple[int, int]:
    """Return the least and the greatest bin that a pair of the two cells can be in."""
    (start, axes), width = space.measured_axes(), space.dim + space.embedded
    one, other, near, far = pairing.first.box_of(first), pairing.second.box_of(second), 0.0, 0.0
    for axis in range(start, start + axes):
        least = space.greater(space.greater(one[axis] - other[width + axis], other[axis] - one[width + axis]), 0.0)
        greatest = space.greater(one[width + axis] - other[axis], other[width + axis] - one[axis])
        if space.wraps:
            least, greatest = min(least, pairing.periods[axis] - greatest), min(greatest, pairing.periods[axis] - least)
        near = space.add_gap(near, least, False)
        far = space.add_gap(far, space.greater(greatest, _LEAST_GAP) if greatest else 0.0, True)
    low = bin_of(near, pairing.near_limits, 0, pairing.bins)
    return low, bin_of(far, pairing.far_limits, low, pairing.bins)


@compiled
def _bin_of_heaps(plain: Space, space: Space, pairing: Pairing, first: Cell, second: Cell) -> int:
    """Measure one pair of two heaps, which stands for all. Their boxes cannot always tell."""
    for side, cell in (pairing.first, first), (pairing.second, second):
        side.take_up(side.cells[cell.leaf])
        side.rows[0], side.row_count = cell.first - side.start, 1
    gather(plain, space, pairing)
    measure_with_care(space, pairing, 0, False)
    return bin_of(pairing.values[0], pairing.radii, 0, pairing.bins) if pairing.found else pairing.bins


@compiled
def _measure_leaves(plain: Space, space: Space, pairing: Pairing, sink: PairSink, first: int, second: int) -> None:
    one, other, (start, axes) = pairing.first, pairing.second, space.measured_axes()
    is_own = pairing.is_one_side != 0 and first == second
    pairing.window, pairing.window_start = math.inf, 0
    one.take_up(one.cells[first])
    other.take_up(other.cells[second])
    if is_own:
        list_own(plain, space, pairing, one.box_of(first))
    else:
        list_near(plain, one, other.box_of(second), pairing.axis_reach, pairing.periods, start, axes)
        if one.row_count == 0:
            return
        list_near(space, other, one.box_of(first), pairing.axis_reach, pairing.periods, start, axes)
        if other.row_count == 0:
            return
    gather(plain, space, pairing)
    if sink.wants_ids:
        one.read_ids(one.ids)
        other.read_ids(other.ids)
    row, is_plain = 0, pairing.is_exact and not one.cells[first].is_tiny | other.cells[second].is_tiny
    while row < one.row_count:
        if is_plain:
            row = measure(space, pairing, row, is_own, sink.wants_places != 0, sink.wants_values != 0)
        else:
            row = measure_with_care(space, pairing, row, is_own)
        sink.take_found(space, pairing)
    sink.finish_block(pairing, one.cells[first], is_own)
    pairing.search.checks += one.row_count * other.row_count * axes // 4


@inlined
def _push(pairing: Pairing, first: int, second: int) -> None:
    pairing.stack[2 * pairing.depth], pairing.stack[2 * pairing.depth + 1] = first, second
    pairing.depth += 1


@inlined
def _split(pairing: Pairing, first: int, second: int) -> None:
    one, other = pairing.first.cells, pairing.second.cells
    if pairing.is_one_side and first == second:
        right = second_child(one, first)
        _push(pairing, first + 1, right)  # last, when what each half has settled can spare most of it
        _push(pairing, right, right)
        _push(pairing, first + 1, first + 1)
    elif other[second].page == 0 and (one[first].page != 0 or other[second].count >= one[first].count):
        _push(pairing, first, second_child(other, second))
        _push(pairing, first, second + 1)
    else:
        _push(pairing, second_child(one, first), second)
        _push(pairing, first + 1, second)


@kernel
def find_pairs(plain: Space, space: Space, pairing: Pairing, sink: PairSink) -> None:
    """Go through the pairs of cells that wait, or as many as the time and the sink allow.

    `plain` reads the first store's coordinates, and `space` is the second store's.
    On one side, a cell meets only itself and later ones.
    """
    search, is_one_side = pairing.search, pairing.is_one_side != 0
    start_clock(search)
    while pairing.depth > 0 and not (sink.is_full() or is_time_to_return(search)):
        pairing.depth -= 1
        search.checks += _CHECKS_A_STEP
        first, second = pairing.stack[2 * pairing.depth], pairing.stack[2 * pairing.depth + 1]
        one, other = pairing.first.cells[first], pairing.second.cells[second]
        if one.chosen == 0 or other.chosen == 0 or (is_one_side and other.end <= first):
            continue
        low, high = _bins_between(space, pairing, first, second)
        if low == pairing.bins:
            continue
        if is_one_side and second < first:
            _split(pairing, first, second)  # it holds the first
            continue
        if low < high and one.is_heap and other.is_heap:
            low = high = _bin_of_heaps(plain, space, pairing, one, other)
        if low == pairing.bins or sink.is_needless(one, other):
            continue
        if low == high and sink.take_cells(pairing, first, second, low):
            continue
        if one.page and other.page:
            pairing.least_bin = low
            _measure_leaves(plain, space, pairing, sink, first, second)
        else:
            _split(pairing, first, second)
