"""The way down to a query's home leaf, and the cells on that way."""

import math

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.structs import Float64s
from kdstore.pages.branch import entries_of
from kdstore.pages.page import Entries, Entry
from kdstore.pages.pager import BYTES_AHEAD, fetch, fetch_ahead
from kdstore.query.search import Search, loosened, position_of
from kdstore.space.base import Space


@inlined
def margin_in(space: Space, search: Search, step: int, point: Float64s) -> float:
    """Return how far the point is inside that step's cell, which is negative if it is outside."""
    dim, margin = space.dim, math.inf
    cell = search.cells + 2 * dim * step
    for axis in range(dim):
        margin = min(margin, min(point[axis] - cell[2 * axis], cell[2 * axis + 1] - point[axis]))
    return margin


@inlined
def _parts_equal_points(entries: Entries, split: Entry, cell: Float64s) -> bool:
    """Such a split repeats one above or below it. Its left side has the ids that win ties, so start there."""
    below = entries[max(split.right, 0)]
    repeats_below = (split.right > 0) & (below.axis == split.axis) & (below.value == split.value)
    return bool(repeats_below | (cell[2 * split.axis] == split.value) | (cell[2 * split.axis + 1] == split.value))


@inlined
def holds_ball(space: Space, search: Search, step: int) -> bool:
    """Tell whether every point within the limit lies in that step's cell."""
    margin = margin_in(space, search, step, position_of(space, search))
    return space.clearance(margin, search.point) > loosened(search.limit)


@inlined
def go_home(space: Space, search: Search, point: Float64s) -> int:
    """Make the path end at the point's home leaf, and return its last step. The tree must not be empty."""
    if search.path_length == 0 or margin_in(space, search, search.path_length - 1, point) < 0:
        _descend(space, search, point)
    return search.path_length - 1


@compiled
def _descend(space: Space, search: Search, point: Float64s) -> None:
    """Follow the splits to the query's home leaf, from the last cell that it shares with the query before."""
    pager, path, bounds = search.pager, search.path, 2 * space.dim
    # Looking out for heaps is slow, so a batch does it only for its first query, and once it has met one.
    step, may_meet_heap = search.path_length - 1, search.path_length == 0 or search.has_met_heap != 0
    while step > 0 and margin_in(space, search, step, point) < 0:
        step -= 1
    if step < 0:
        step, path[0].entry, path[0].page = 0, pager.root[0], fetch(pager, pager.root[0])
        for bound in range(bounds):
            search.cells[bound] = math.inf if bound & 1 else -math.inf
    while path[step].entry.height > 0:
        entries, cell = entries_of(pager.layout, path[step].page), search.cells + bounds * (step + 1)
        for bound in range(bounds):
            cell[bound] = cell[bound - bounds]
        node = entries[0].right
        while node > 0:
            split = entries[node]
            goes_left = point[split.axis] <= split.value
            if may_meet_heap:
                goes_left |= _parts_equal_points(entries, split, cell)
            cell[2 * split.axis + goes_left] = split.value
            node = split.left if goes_left else split.right
        step += 1
        if search.is_sparse and (entries[~node].height == 1 or (entries[~node].height == 0 and not search.home_count)):
            fetch_ahead(pager, entries[~node].page, 0, BYTES_AHEAD)
        path[step].entry, path[step].child, path[step].page = entries[~node], ~node, fetch(pager, entries[~node])
    search.path_length = step + 1
