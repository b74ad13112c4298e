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
from kdstore.query.cell_queue import pop, push
from kdstore.query.home import descend, margin_in
from kdstore.query.search import (
    Filter,
    Frame,
    Search,
    begin_call,
    box_of,
    is_time_to_return,
    measure_children,
    set_query,
)
from kdstore.query.shortlist import begin, finish, loses_to_worst, may_tie, scan
from kdstore.space.base import Space
from kdstore.space.measuring import clearance, is_approximate_at, loosened, tightened, to_distance, to_reduced
from kdstore.space.powers import least_distance_in
from kdstore.storage.layout import MAX_FANOUT

EXACT = 0  # in place of `max_checks`


@compiled
def _open(space: Space, search: Search, branch: Bytes, gaps: Float64s) -> int:
    """Measure the children. Returns a bit for each that may hold a neighbour."""
    passed, after = 0, search.filter.after_distance
    if after > 0:
        # What lies wholly nearer than a stream's last neighbour has been given out.
        nearer = tightened(to_reduced(space, after * (1 - 2.0**-20)))
        passed = measure_children(space, search, branch, gaps, True, nearer)
    return ~passed & measure_children(space, search, branch, gaps, False, search.limit)


@inlined
def _take_nearest_child(search: Search, frame: Frame, gaps: Float64s) -> int:
    """-1 if no pending child is within the limit."""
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
def _scan(space: Space, search: Search, entry: Entry, leaf: Bytes) -> None:
    if search.leaves < search.trace_room:
        search.trace[search.leaves] = entry
    search.leaves += 1
    scan(space, search, leaf)


@inlined
def _drop_if_beaten(space: Space, search: Search, frame: Frame, child: int, gap: float) -> bool:
    """Whether the nearest pending child holds nothing better than the worst neighbour. Others may go with it."""
    layout = search.pager.layout
    entries = entries_of(layout, frame.branch)
    if is_approximate_at(space, search.worst):
        lows, highs = box_of(space, search, frame.branch, child)
        least = least_distance_in(space, lows, highs, layout.fanout, layout.dim, search.lower, gap)
        return loses_to_worst(search, entries[child], least)
    if not loses_to_worst(search, entries[child], to_distance(space, gap)):
        return False
    # It lost on a tie, and no pending child is nearer, so all with later ids lose too.
    later = 0
    for other in range(head_of(frame.branch).size):
        later |= (entries[other].least_id > search.worst_id) << other
    frame.pending &= ~later
    return True


@compiled
def _search_below(space: Space, search: Search, branch: Bytes, done: int) -> None:
    """Depth first, nearest child first, leaving out the child that is done."""
    pager, frames, depth = search.pager, search.frames, 0
    frames[0].branch, frames[0].pending = branch, _open(space, search, branch, search.gaps) & ~(1 << done)
    while depth >= 0:
        frame, gaps = frames[depth], search.gaps + depth * MAX_FANOUT
        child = _take_nearest_child(search, frame, gaps)
        if child < 0:
            depth -= 1
            continue
        entry = entries_of(pager.layout, frame.branch)[child]
        if entry.code_bits & search.filter.label_bits == 0:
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
def _backtrack(space: Space, search: Search, point: Float64s) -> None:
    """Scan the home leaf, then climb until the ball around the query lies inside the cell that is done."""
    path, step = search.path, search.path_length - 1
    margin = margin_in(search, step, point) if step >= 0 else -1.0
    if margin < 0:
        descend(search, point)
        step = search.path_length - 1
        margin = margin_in(search, step, point)
    _scan(space, search, path[step].entry, path[step].page)
    while step > 0 and clearance(space, margin, point) <= loosened(search.limit):
        _search_below(space, search, path[step - 1].page, path[step].child)
        step -= 1
        margin = margin_in(search, step, point)


@compiled
def _best_bin_first(space: Space, search: Search, max_checks: int) -> None:
    pager, queue, gaps = search.pager, search.queue, search.gaps
    start, size = search.checks, 1
    queue[0].gap, queue[0].entry = 0.0, pager.root[0]
    while size > 0 and queue[0].gap <= search.limit and not (search.is_full and search.checks - start >= max_checks):
        gap, entry = queue[0].gap, queue[0].entry
        size -= 1
        pop(search, size)
        if entry.code_bits & search.filter.label_bits == 0:
            continue
        is_tied = may_tie(search, gap) and not is_approximate_at(space, search.worst)
        if is_tied and loses_to_worst(search, entry, to_distance(space, gap)):
            continue
        if entry.height == 0:
            _scan(space, search, entry, fetch(pager, entry))
            continue
        branch = fetch(pager, entry)
        children = _open(space, search, branch, gaps)
        while children:
            child = lowest_bit(children)
            children &= children - 1
            push(search, size, gaps[child], entries_of(pager.layout, branch)[child])
            size += 1


@kernel_with_gil
def find_nearest(
    gil: Gil,
    space: Space,
    search: Search,
    rule: Filter,
    queries: Float64s,
    order: Int64s,
    start: int,
    stop: int,
    k: int,
    max_distance: float,
    max_checks: int,
    distances: Float64s,
    ids: Int64s,
) -> int:
    """Answer the queries `order[start:stop]`, or as many as one call has time for. Returns where it stopped."""
    dim, count = search.pager.layout.dim, search.pager.root[0].count
    begin_call(search, rule, stop - start)
    search.k, search.leaves, search.path_length = max(1, min(k, count)), 0, 0
    for position in range(start, stop):
        if is_time_to_return(search):
            return position
        let_go_if_late(gil, search.pager.layout.page_bytes)  # a home leaf that queries share is not fetched again
        query = order[position]
        ahead = order[min(position + 4, stop - 1)]
        prefetch(queries + ahead * dim)
        prefetch(distances + ahead * k)
        prefetch(ids + ahead * k)
        point = queries + query * dim
        set_query(space, search, point, point)
        begin(space, search, max_distance)
        if count > 0 and max_checks == EXACT:
            _backtrack(space, search, point)
        elif count > 0:
            _best_bin_first(space, search, max_checks)
        finish(search, distances + query * k, ids + query * k, k)
    return stop
