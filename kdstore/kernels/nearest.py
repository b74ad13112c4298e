"""Nearest neighbours: exact, by backtracking, and approximate, by Best-Bin-First."""

import math

from kdstore.kernels.jit import compiled, inlined, kernel
from kdstore.kernels.memory import Bytes, Float64s, Int64s, prefetch
from kdstore.kernels.metric import loosened, to_reduced
from kdstore.kernels.pager import fetch
from kdstore.kernels.pages import Entry, entries_of, head_of
from kdstore.kernels.search import WORK_PER_CALL, Filter, Frame, Search, measure_children, set_query
from kdstore.kernels.shortlist import begin, could_improve, finish, scan
from kdstore.kernels.simd import LANES, bits, load, lowest_bit, mask_of, minimum, smallest, splat, where
from kdstore.kernels.space import GEO, Space
from kdstore.storage.layout import MAX_FANOUT

EXACT = 0  # in place of `max_checks`


class QueueFullError(Exception):
    """Best-Bin-First needs a longer queue."""


@inlined
def _descend(space: Space, search: Search, point: Float64s) -> tuple[Entry, int]:
    """Follow the splits to the query's home leaf. Returns its entry and the number of frames above it."""
    pager, depth = search.pager, 0
    entry = pager.root[0]
    while entry.height > 0:
        frame = search.frames[depth]
        frame.branch = fetch(pager, entry)
        frame.entries = entries = entries_of(pager.shape, frame.branch)
        node, margin = entries[0].right, math.inf
        while node > 0:
            split = entries[node]
            offset = point[split.axis] - split.value
            margin = min(margin, abs(offset))
            node = split.right if offset > 0 else split.left
        # On the globe, splits are in degrees and say nothing of distance.
        frame.margin, frame.pending = 0.0 if space.metric == GEO else margin, ~(1 << ~node)
        entry = entries[~node]
        depth += 1
    return entry, depth


@compiled
def _open(space: Space, search: Search, branch: Bytes, gaps: Float64s) -> int:
    """Measure the children. Returns a bit for each that may hold a neighbour."""
    passed, after = 0, search.filter.after_distance
    if after > 0:
        # What lies wholly nearer than a stream's last neighbour has been given out.
        nearer = to_reduced(space, after * (1 - 2.0**-20)) * (1 - 2.0**-38) - 1e-300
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
def _scan(space: Space, search: Search, entry: Entry) -> None:
    if search.leaves < search.trace_room:
        search.trace[search.leaves] = entry
    search.leaves += 1
    scan(space, search, fetch(search.pager, entry))


@inlined
def _backtrack(space: Space, search: Search, point: Float64s) -> None:
    entry, depth = _descend(space, search, point)
    _scan(space, search, entry)
    while depth > 0:
        frame, gaps = search.frames[depth - 1], search.gaps + (depth - 1) * MAX_FANOUT
        if frame.margin >= 0:
            # If the ball around the query crosses none of this branch's splits, no other child can matter.
            crosses = to_reduced(space, frame.margin) <= loosened(search.limit)
            frame.pending &= _open(space, search, frame.branch, gaps) if crosses else 0
            frame.margin = -1.0
        child = _take_nearest_child(search, frame, gaps)
        if child < 0:
            depth -= 1
            continue
        entry = frame.entries[child]
        if not could_improve(space, search, entry, gaps[child]):
            continue
        if entry.height == 0:
            _scan(space, search, entry)
        else:
            below = search.frames[depth]
            below.branch = fetch(search.pager, entry)
            below.entries, below.pending, below.margin = entries_of(search.pager.shape, below.branch), -1, 0.0
            depth += 1


@inlined
def _push(search: Search, size: int, gap: float, entry: Entry) -> None:
    queue, at = search.queue, size
    if size == search.queue_room:
        raise QueueFullError
    while at > 0 and queue[(at - 1) >> 1].gap > gap:
        queue[at] = queue[(at - 1) >> 1]
        at = (at - 1) >> 1
    queue[at].gap, queue[at].entry = gap, entry


@inlined
def _pop(search: Search, size: int) -> None:
    """`size` is the size afterwards."""
    queue, at = search.queue, 0
    while 2 * at + 1 < size:
        child = 2 * at + 1 + (queue[2 * at + 2].gap < queue[2 * at + 1].gap)
        if queue[size].gap <= queue[child].gap:
            break
        queue[at] = queue[child]
        at = child
    queue[at] = queue[size]


@compiled
def _best_bin_first(space: Space, search: Search, max_checks: int) -> None:
    pager, queue, gaps = search.pager, search.queue, search.gaps
    start, size = search.checks, 1
    queue[0].gap, queue[0].entry = 0.0, pager.root[0]
    while size > 0 and queue[0].gap <= search.limit and not (search.is_full and search.checks - start >= max_checks):
        gap, entry = queue[0].gap, queue[0].entry
        size -= 1
        _pop(search, size)
        if not could_improve(space, search, entry, gap):
            continue
        if entry.height == 0:
            _scan(space, search, entry)
            continue
        branch = fetch(pager, entry)
        children = _open(space, search, branch, gaps)
        while children:
            child = lowest_bit(children)
            children &= children - 1
            _push(search, size, gaps[child], entries_of(pager.shape, branch)[child])
            size += 1


@kernel
def find_nearest(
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
    dim, count = search.pager.shape.dim, search.pager.root[0].count
    search.filter, search.k, search.checks, search.leaves = rule, max(1, min(k, count)), 0, 0
    for position in range(start, stop):
        if search.checks * (dim + 8) > WORK_PER_CALL:
            return position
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
