"""Nearest neighbours: exact, by backtracking, and approximate, by Best-Bin-First."""

import math

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.gil import Gil, kernel_with_gil, let_go_if_late
from kdstore.jit.memory import prefetch
from kdstore.jit.simd import LANES, bits, load, lowest_bit, mask_of, minimum, smallest, splat, where
from kdstore.jit.structs import Bytes, Float64s, Int64s
from kdstore.pages.branch import entries_of
from kdstore.pages.page import Entry, head_of
from kdstore.pages.pager import BYTES_AHEAD, fetch, fetch_ahead
from kdstore.query.filter import Filter
from kdstore.query.home import NeighborSearch, descend, margin_in
from kdstore.query.search import (
    QUERIES_AHEAD,
    Frame,
    begin_call,
    box_of,
    is_time_to_return,
    loosened,
    measure_children,
    tightened,
)
from kdstore.query.shortlist import EXACT, Request, begin, finish, loses_to_worst, may_tie, scan
from kdstore.space.base import Space
from kdstore.storage.layout import MAX_FANOUT

_CLEARLY_LESS = 1 - 2.0**-20  # a distance times this is less than it, whatever the rounding


@compiled
def _open(space: Space, search: NeighborSearch, branch: Bytes, gaps: Float64s) -> int:
    """Measure the children. Returns a bit for each that may hold a neighbour."""
    passed, after = 0, search.request.after_distance
    if after > 0:
        # What lies wholly nearer than a stream's last neighbour has been given out.
        nearer = tightened(space.to_reduced(after * _CLEARLY_LESS))
        passed = measure_children(space, search, branch, gaps, True, nearer)
    return ~passed & measure_children(space, search, branch, gaps, False, search.limit)


@inlined
def _take_nearest_child(search: NeighborSearch, frame: Frame, gaps: Float64s) -> int:
    """Return the nearest pending child, or -1 if none is within the limit."""
    size, pending = head_of(frame.branch).size, frame.pending
    if pending == 0:
        return -1
    child = lowest_bit(pending)
    if pending & pending - 1:
        least = splat(math.inf, gaps)
        for at in range(0, size, LANES):
            least = where(mask_of(pending >> at), minimum(load(gaps + at), least), least)
        gap, nearest, within = smallest(least), 0, 0
        for at in range(0, size, LANES):
            nearest |= bits(load(gaps + at) == gap) << at
            within |= bits(load(gaps + at) <= search.limit) << at
        child, pending = lowest_bit(nearest & pending), pending & within
    frame.pending = pending & ~(1 << child)
    return child if gaps[child] <= search.limit else -1


@inlined
def _scan(space: Space, search: NeighborSearch, entry: Entry, leaf: Bytes) -> None:
    request = search.request
    if request.trace_room:
        request.trace[min(request.leaves, request.trace_room - 1)] = entry
        request.leaves += 1
    scan(space, search, leaf)


@inlined
def _drop_if_beaten(space: Space, search: NeighborSearch, frame: Frame, child: int, gap: float) -> bool:
    """Tell whether the nearest pending child has nothing better than the worst neighbour. Others may go with it."""
    entries = entries_of(search.pager.layout, frame.branch)
    if space.is_approximate_at(search.worst):
        least = space.least_distance_in(box_of(space, search, frame.branch, child), search.point, gap)
        return loses_to_worst(search, entries[child], least)
    if not loses_to_worst(search, entries[child], space.to_distance(gap)):
        return False
    # It lost on a tie, and no pending child is nearer, so all with later ids lose too.
    later = 0
    for other in range(head_of(frame.branch).size):
        later |= (entries[other].least_id > search.worst_id) << other
    frame.pending &= ~later
    return True


@compiled
def _search_below(space: Space, search: NeighborSearch, branch: Bytes, done: int) -> None:
    """Search depth first, nearest child first, leaving out the child that is done."""
    pager, frames, depth = search.pager, search.frames, 0
    frames[0].branch, frames[0].pending = branch, _open(space, search, branch, search.gaps) & ~(1 << done)
    while depth >= 0:
        frame, gaps = frames[depth], search.gaps + depth * MAX_FANOUT
        child = _take_nearest_child(search, frame, gaps)
        if child < 0:
            depth -= 1
            continue
        entry = entries_of(pager.layout, frame.branch)[child]
        if not search.filter.may_match(entry):
            continue
        if may_tie(search, gaps[child]) and _drop_if_beaten(space, search, frame, child, gaps[child]):
            continue
        if search.is_sparse and entry.height < 2:
            fetch_ahead(pager, entry, 0, BYTES_AHEAD)
        if entry.height == 0:
            _scan(space, search, entry, fetch(pager, entry))
        else:
            depth += 1
            frames[depth].branch = fetch(pager, entry)
            frames[depth].pending = _open(space, search, frames[depth].branch, gaps + MAX_FANOUT)


@inlined
def _backtrack(space: Space, search: NeighborSearch) -> None:
    """Scan the home leaf, then climb until the ball around the query lies inside the cell that is done."""
    path, step, point = search.path, search.path_length - 1, search.point
    margin = margin_in(search, step, point) if step >= 0 else -1.0
    if margin < 0:
        descend(search, point)
        step = search.path_length - 1
        margin = margin_in(search, step, point)
    _scan(space, search, path[step].entry, path[step].page)
    while step > 0 and space.clearance(margin, point) <= loosened(search.limit):
        _search_below(space, search, path[step - 1].page, path[step].child)
        step -= 1
        margin = margin_in(search, step, point)


@compiled
def _best_bin_first(space: Space, search: NeighborSearch, max_checks: int) -> None:
    pager, queue, gaps = search.pager, search.queue, search.gaps
    start, bins, queue.size = search.checks, queue.bins, 0
    queue.push(0.0, pager.root[0])
    while queue.size and bins[0].gap <= search.limit and not (search.is_full and search.checks - start >= max_checks):
        gap, entry = bins[0].gap, bins[0].entry
        queue.pop()
        if not search.filter.may_match(entry):
            continue
        is_tied = may_tie(search, gap) and not space.is_approximate_at(search.worst)
        if is_tied and loses_to_worst(search, entry, space.to_distance(gap)):
            continue
        if entry.height == 0:
            _scan(space, search, entry, fetch(pager, entry))
            continue
        branch = fetch(pager, entry)
        children = _open(space, search, branch, gaps)
        while children:
            child = lowest_bit(children)
            children &= children - 1
            queue.push(gaps[child], entries_of(pager.layout, branch)[child])


@kernel_with_gil
def find_nearest(
    gil: Gil, space: Space, search: NeighborSearch, filter: Filter, request: Request, order: Int64s, at: int, stop: int
) -> int:
    """Answer the queries `order[at:stop]`, or as many as one call has time for. Returns where it stopped."""
    begin_call(search, filter, stop - at)
    search.path_length, is_empty = 0, search.pager.root[0].count == 0
    for position in range(at, stop):
        if is_time_to_return(search):
            return position
        let_go_if_late(gil, search.pager.layout.page_bytes)  # a home leaf that queries share is not fetched again
        ahead = order[min(position + QUERIES_AHEAD, stop - 1)]
        prefetch(request.points + ahead * space.dim)
        prefetch(request.distances + ahead * request.k)
        prefetch(request.ids + ahead * request.k)
        begin(space, search, request, order[position])
        if not is_empty and request.max_checks == EXACT:
            _backtrack(space, search)
        elif not is_empty:
            _best_bin_first(space, search, request.max_checks)
        finish(search, order[position])
    return stop
