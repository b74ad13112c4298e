"""Everything within a ball or a box. A subtree lies outside the region, inside it, or across its edge."""

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.gil import Gil, kernel_with_gil
from kdstore.jit.memory import copy, prefetch
from kdstore.jit.simd import count_bits, lowest_bit
from kdstore.jit.structs import Bytes, Float64s, Int64s, Pointer, Struct
from kdstore.pages.branch import entries_of
from kdstore.pages.leaf import ids_of
from kdstore.pages.page import head_of
from kdstore.pages.pager import fetch, fetch_ahead, read_ahead
from kdstore.query.search import (
    Filter,
    Frame,
    Search,
    begin_call,
    box_of,
    is_time_to_return,
    measure_children,
    measure_leaf,
    measured_axes,
    needs_refining,
    refine,
    rows_within,
    set_query,
)
from kdstore.query.sorting import sort
from kdstore.space.base import BOX, Space
from kdstore.space.measuring import is_approximate_at, loosened, reach_of, tightened, to_distance, to_reduced
from kdstore.space.powers import distance_to, is_point
from kdstore.storage.layout import BODY_AT
from kdstore.tree.ordering import Sorter


class Hits(Struct):
    """The hits of query after query. Once they outgrow `room`, they are only counted."""

    size: int
    room: int
    ids: Int64s
    distances: Float64s  # unused for boxes


@inlined
def _set_radius(space: Space, search: Search, radius: float) -> None:
    search.radius = radius
    if is_approximate_at(space, radius):
        reduced = to_reduced(space, radius)
        search.limit, search.sure_limit = loosened(reduced), tightened(reduced)
    else:
        search.limit = search.sure_limit = reach_of(space, radius)


@compiled
def _keep_within_radius(space: Space, search: Search, leaf: Bytes, count: int, is_listing: bool) -> int:
    """Keep those of `search.rows` that are within the radius, and return how many. A count seldom needs distances."""
    rows, distances, is_in_doubt, kept = search.rows, search.refined, False, 0
    for i in range(count):
        is_in_doubt |= search.reduced[rows[i]] > search.sure_limit
    if is_listing or is_in_doubt:
        refine(space, search, leaf, count, distances)
    if not is_in_doubt:
        return count
    for i in range(count):
        rows[kept], distances[kept] = rows[i], distances[i]
        kept += distances[i] <= search.radius
    return kept


@compiled
def _drop_doubtful(space: Space, search: Search, branch: Bytes, inside: int) -> int:
    """Keep those of the children that are surely inside the ball. `search.gaps` has their far corners."""
    layout, unchecked = search.pager.layout, inside
    while unchecked:
        child = lowest_bit(unchecked)
        unchecked &= unchecked - 1
        if search.gaps[child] > search.sure_limit:
            # A heap of equal points on the ball's edge is still counted whole.
            lows, highs = box_of(space, search, branch, child)
            distance = distance_to(space, lows, highs, layout.fanout, layout.dim, search.lower, search.gaps[child])
            if distance > search.radius or not is_point(lows, highs, layout.fanout, layout.dim):
                inside &= ~(1 << child)
    return inside


@inlined
def _scan(space: Space, search: Search, leaf: Bytes, first: int, axes: int, hits: Hits) -> None:
    leaf_ids, start = ids_of(search.pager.layout, leaf), hits.size
    if axes == 0:
        hits.size += head_of(leaf).count
        search.checks += head_of(leaf).count
        if hits.size <= hits.room:
            copy(hits.ids + start, leaf_ids, hits.size - start)
        return
    measure_leaf(space, search, leaf, first, axes)
    found = rows_within(search, leaf)
    is_refined = needs_refining(space, search) or is_approximate_at(space, search.radius)
    if is_refined and found > 0:
        found = _keep_within_radius(space, search, leaf, found, start <= hits.room)
    hits.size += found
    ids, distances, rows, reduced = hits.ids + start, hits.distances + start, search.rows, search.reduced
    for i in range(found if hits.size <= hits.room else 0):
        ids[i] = leaf_ids[rows[i]]
        if space.metric != BOX:
            distances[i] = search.refined[i] if is_refined else to_distance(space, reduced[rows[i]])


@inlined
def _crossing_axes(space: Space, search: Search, frame: Frame, child: int) -> tuple[int, int]:
    """The first axis on which a child may lie outside the region, and how many follow. A large box crosses few."""
    if space.metric != BOX or frame.inside == 0:
        return measured_axes(space, search)
    layout, first, last = search.pager.layout, search.pager.layout.dim, -1
    lows, highs = box_of(space, search, frame.branch, child)
    for axis in range(layout.dim):
        if (lows[axis * layout.fanout] < search.lower[axis]) | (highs[axis * layout.fanout] > search.upper[axis]):
            first, last = min(first, axis), axis
    return first, max(0, last + 1 - first)


@inlined
def _enter(space: Space, search: Search, frame: Frame, branch: Bytes, is_counting: bool) -> None:
    pager, pending = search.pager, measure_children(space, search, branch, search.gaps, False, search.limit)
    frame.branch, frame.pending, frame.inside = branch, pending, 0
    # A child can hardly lie inside unless the region touches several.
    if count_bits(pending) > 1 and (is_counting or space.metric == BOX) and not search.filter.is_active:
        frame.inside = measure_children(space, search, branch, search.gaps, True, search.limit)
        if is_approximate_at(space, search.radius):
            frame.inside = _drop_doubtful(space, search, branch, frame.inside)
    entries, unread = entries_of(pager.layout, branch), pending & ~frame.inside if is_counting else pending
    if pager.coldness > 0 and count_bits(unread) > 1:
        read_ahead(pager, entries, unread)
    if head_of(branch).height == 1 and (search.is_sparse or frame.inside != 0):
        column_bytes = pager.layout.capacity * space.itemsize
        while unread:
            child = lowest_bit(unread)
            unread &= unread - 1
            first, axes = _crossing_axes(space, search, frame, child)
            fetch_ahead(pager, entries[child], 0, 1)
            start = BODY_AT + first * column_bytes
            fetch_ahead(pager, entries[child], start, start + min(axes, 3) * column_bytes)


@compiled
def _collect(space: Space, search: Search, hits: Hits) -> None:
    pager, frames, depth = search.pager, search.frames, 0
    entry, is_inside = pager.root[0], False
    first, axes = measured_axes(space, search)
    while True:
        is_counting = hits.size > hits.room
        if is_inside and is_counting:
            hits.size += entry.count
        elif entry.code_bits & search.filter.label_bits == 0:
            pass
        elif entry.height == 0:
            _scan(space, search, fetch(pager, entry), first, axes, hits)
        else:
            _enter(space, search, frames[depth], fetch(pager, entry), is_counting)
            depth += 1
        while depth > 0 and frames[depth - 1].pending == 0:
            depth -= 1
        if depth == 0:
            return
        frame = frames[depth - 1]
        child = lowest_bit(frame.pending)
        frame.pending &= frame.pending - 1
        entry, is_inside = entries_of(pager.layout, frame.branch)[child], frame.inside >> child & 1 != 0
        first, axes = _crossing_axes(space, search, frame, child)


@kernel_with_gil
def find_in_regions(
    gil: Gil,
    space: Space,
    search: Search,
    rule: Filter,
    lower: Float64s,
    upper: Float64s,
    radii: Float64s,
    order: Int64s,
    start: int,
    stop: int,
    hits: Hits,
    counts: Int64s,
) -> int:
    """Like `find_nearest`. A ball has its centre as both corners; a box ignores `radii`."""
    dim, radius = search.pager.layout.dim, -1.0
    begin_call(search, rule, stop - start)
    hits.size = hits.size if start > 0 else 0
    search.limit = 0.0
    for position in range(start, stop):
        if is_time_to_return(search):
            return position
        query, ahead = order[position], order[min(position + 4, stop - 1)]
        prefetch(lower + ahead * dim)
        prefetch(upper + ahead * dim)
        set_query(space, search, lower + query * dim, upper + query * dim)
        if space.metric != BOX and radii[query] != radius:
            radius = radii[query]
            _set_radius(space, search, radius)
        before = hits.size
        if search.pager.root[0].count > 0:
            _collect(space, search, hits)
        counts[query] = hits.size - before
    return stop


@kernel
def regroup(found: Pointer, order: Int64s, count: int, offsets: Int64s, grouped: Pointer) -> None:
    """Move the hits of the queries `order[:count]` to where `offsets` has each query's group."""
    for position in range(count):
        start, stop = offsets[order[position]], offsets[order[position] + 1]
        copy(grouped + start, found, stop - start)
        found += stop - start


@kernel
def sort_groups(sorter: Sorter, distances: Float64s, ids: Int64s, order: Int64s, count: int, sizes: Int64s) -> None:
    """Sort consecutive groups, those of the queries `order[:count]`."""
    for position in range(count):
        size = sizes[order[position]]
        sort(sorter, distances, ids, size)
        distances += size
        ids += size
