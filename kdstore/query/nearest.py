"""Nearest neighbours: exact, by backtracking, and approximate, by Best-Bin-First."""

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.gil import Gil, kernel_with_gil, let_go_if_late
from kdstore.jit.memory import copy, prefetch
from kdstore.jit.simd import (
    LANES,
    count_bits,
    counting,
    load,
    lowest_bit,
    mask_of,
    minimum,
    smallest,
    splat,
    store,
    top_halves,
    where,
)
from kdstore.jit.structs import Bytes, Float64s, Int32s, Int64s
from kdstore.pages.branch import entries_of
from kdstore.pages.page import Entry, head_of
from kdstore.pages.pager import BYTES_AHEAD, fetch, fetch_ahead
from kdstore.query.filter import Filter
from kdstore.query.home import go_home, holds_ball
from kdstore.query.scan import scan
from kdstore.query.search import (
    QUERIES_AHEAD,
    Frame,
    Step,
    begin_call,
    box_of,
    fetch_home_ahead,
    fetch_leaf_ahead,
    is_time_to_return,
    loosened,
    measure_children,
    position_of,
    tightened,
)
from kdstore.query.shortlist import EXACT, Request, Shortlist, begin, finish, loses_to_worst, may_tie
from kdstore.query.sorting import LAST_KEY
from kdstore.space.base import Space
from kdstore.storage.layout import MAX_FANOUT

_CHILDREN_AHEAD = 6
_CLEARLY_LESS = 1 - 2.0**-20  # a distance times this is less than it, whatever the rounding


@compiled
def _open(space: Space, search: Shortlist, entry: Entry, branch: Bytes, gaps: Float64s) -> int:
    """Measure the children. Returns a bit for each that may hold a neighbour."""
    passed, after = ~search.filter.test_fields(search.pager, entry, search.passing, 0), search.request.after_distance
    if after > 0:
        # What lies wholly nearer than a stream's last neighbour has been given out.
        nearer = tightened(space.to_reduced(after * _CLEARLY_LESS))
        passed |= measure_children(space, search, branch, gaps, True, nearer)
    return ~passed & measure_children(space, search, branch, gaps, False, search.limit)


@inlined
def _open_frame(space: Space, search: Shortlist, depth: int, entry: Entry, branch: Bytes, done: int) -> None:
    """Give each child that may hold a neighbour a key: the top of its reduced distance, and its place."""
    frame, gaps, keys = search.frames[depth], search.gaps + depth * MAX_FANOUT, search.child_keys + depth * MAX_FANOUT
    frame.branch, frame.pending = branch, _open(space, search, entry, branch, gaps) & ~done
    for at in range(0, head_of(branch).size, LANES):
        store(keys + at, top_halves(load(gaps + at)) & -MAX_FANOUT | counting(at))
    # Translating a far page's address takes as long as reading it, and several can be translated at once.
    pending = frame.pending if search.is_sparse else 0
    for _ in range(min(count_bits(pending), _CHILDREN_AHEAD)):
        fetch_ahead(search.pager, entries_of(search.pager.layout, branch)[lowest_bit(pending)].page, 0, 1)
        pending &= pending - 1


@inlined
def _take_nearest_child(search: Shortlist, frame: Frame, keys: Int32s) -> int:
    """Return the nearest pending child, as far as keys can tell, or -1 if none may be within the limit."""
    pending = frame.pending
    if pending == 0:
        return -1
    child = lowest_bit(pending)
    if pending & pending - 1:
        least = splat(LAST_KEY, keys)
        for at in range(0, head_of(frame.branch).size, LANES):
            least = minimum(where(mask_of(pending >> at), load(keys + at), LAST_KEY), least)
        child = smallest(least) & MAX_FANOUT - 1
    frame.pending = pending & ~(1 << child)
    return child if keys[child] & -MAX_FANOUT <= np.float64(search.limit).view(np.int64) >> 32 else -1


@inlined
def _scan(space: Space, search: Shortlist, entry: Entry, leaf: Bytes) -> None:
    request = search.request
    if request.trace_room:
        request.trace[min(request.leaves, request.trace_room - 1)] = entry
        request.leaves += 1
    if search.filter.test_fields(search.pager, entry, search.passing, 0):
        scan(space, search, leaf)
    else:
        search.checks += entry.count


@inlined
def _drop_if_beaten(space: Space, search: Shortlist, frame: Frame, child: int, gaps: Float64s) -> bool:
    """Tell whether the nearest pending child has nothing better than the worst neighbour. Others may go with it."""
    entries, gap = entries_of(search.pager.layout, frame.branch), gaps[child]
    if space.is_approximate_at(search.worst):
        least = space.least_distance_in(box_of(space, search, frame.branch, child), search.point, gap)
        return loses_to_worst(search, entries[child], least)
    if not loses_to_worst(search, entries[child], space.to_distance(gap)):
        return False
    # It lost, so all that are no nearer and have later ids lose too.
    later = 0
    for other in range(head_of(frame.branch).size):
        later |= ((entries[other].least_id > search.worst_id) & (gaps[other] >= gap)) << other
    frame.pending &= ~later
    return True


@compiled
def _search_below(space: Space, search: Shortlist, top: Step, done: int) -> None:
    """Search depth first, nearest child first, leaving out the child that is done."""
    pager, frames, depth = search.pager, search.frames, 0
    _open_frame(space, search, 0, top.entry, top.page, 1 << done)
    while depth >= 0:
        frame, gaps = frames[depth], search.gaps + depth * MAX_FANOUT
        child = _take_nearest_child(search, frame, search.child_keys + depth * MAX_FANOUT)
        if child < 0:
            depth -= 1
            continue
        entry = entries_of(pager.layout, frame.branch)[child]
        if gaps[child] > search.limit or not search.filter.may_match(entry):
            continue
        if may_tie(search, gaps[child]) and _drop_if_beaten(space, search, frame, child, gaps):
            continue
        if search.is_sparse and entry.height == 1:
            fetch_ahead(pager, entry.page, 0, BYTES_AHEAD)
        elif search.is_sparse and entry.height == 0:
            fetch_leaf_ahead(space, search, entry.page)
        if entry.height == 0:
            _scan(space, search, entry, fetch(pager, entry))
        else:
            depth += 1
            _open_frame(space, search, depth, entry, fetch(pager, entry), 0)


@inlined
def _backtrack(space: Space, search: Shortlist) -> None:
    """Scan the home leaf, then climb until the ball around the query lies inside the cell that is done."""
    path, step = search.path, go_home(space, search, position_of(space, search))
    _scan(space, search, path[step].entry, path[step].page)
    if space.wraps:
        space.focus(search.point, space.to_distance(loosened(search.limit)))
    while step > 0 and not holds_ball(space, search, step):
        _search_below(space, search, path[step - 1], path[step].child)
        step -= 1


@compiled
def _best_bin_first(space: Space, search: Shortlist, max_checks: int) -> None:
    pager, queue, gaps = search.pager, search.queue, search.gaps
    start, bins, queue.size = search.checks, queue.bins, 0
    queue.push(0.0, pager.root[0])
    while (
        queue.size
        and bins[0].gap <= search.limit
        and not (search.size >= search.k and search.checks - start >= max_checks)
    ):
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
        children = _open(space, search, entry, branch, gaps)
        while children:
            child = lowest_bit(children)
            children &= children - 1
            queue.push(gaps[child], entries_of(pager.layout, branch)[child])


@inlined
def _repeat_answer(space: Space, request: Request, earlier: int, query: int) -> bool:
    """Copy an earlier query's answer, if it has the same point. Queries often repeat, as equal records do."""
    for axis in range(space.dim):
        if request.points[earlier * space.dim + axis] != request.points[query * space.dim + axis]:
            return False
    copy(request.distances + query * request.k, request.distances + earlier * request.k, request.k)
    copy(request.ids + query * request.k, request.ids + earlier * request.k, request.k)
    return True


@kernel_with_gil
def find_nearest(
    gil: Gil, space: Space, search: Shortlist, filter: Filter, request: Request, order: Int64s, at: int, stop: int
) -> int:
    """Answer the queries `order[at:stop]`, or as many as one call has time for. Returns where it stopped."""
    begin_call(search, filter, stop - at)
    is_empty = search.pager.root[0].count == 0
    for position in range(at, stop):
        if is_time_to_return(search):
            return position
        let_go_if_late(gil, search.pager.layout.page_bytes)  # a home leaf that queries share is not fetched again
        ahead = order[min(position + QUERIES_AHEAD, stop - 1)]
        prefetch(request.points + ahead * space.dim)
        prefetch(request.distances + ahead * request.k)
        prefetch(request.ids + ahead * request.k)
        fetch_home_ahead(space, search, position)
        if position > at and _repeat_answer(space, request, order[position - 1], order[position]):
            continue
        begin(space, search, request, order[position])
        if not is_empty and request.max_checks == EXACT:
            _backtrack(space, search)
        elif not is_empty:
            _best_bin_first(space, search, request.max_checks)
        finish(space, search, order[position])
    return stop
