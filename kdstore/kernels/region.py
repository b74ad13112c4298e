"""Everything within a ball or a box. A subtree lies outside the region, inside it, or across its edge."""

from kdstore.kernels.jit import compiled, inlined, kernel
from kdstore.kernels.memory import Bytes, Float64s, Int64s, Pointer, Struct, copy, prefetch
from kdstore.kernels.metric import reach_of, to_distance
from kdstore.kernels.ordering import Sorter
from kdstore.kernels.pager import fetch, read_ahead
from kdstore.kernels.pages import entries_of, head_of, ids_of
from kdstore.kernels.search import WORK_PER_CALL, Filter, Search, measure_children, measure_leaf, rows_within, set_query
from kdstore.kernels.simd import lowest_bit
from kdstore.kernels.sorting import sort
from kdstore.kernels.space import BOX, Space


class Hits(Struct):
    """The hits of query after query. Once they outgrow `room`, they are only counted."""

    size: int
    room: int
    ids: Int64s
    distances: Float64s  # unused for boxes


@inlined
def _scan(space: Space, search: Search, leaf: Bytes, is_inside: bool, hits: Hits) -> None:
    leaf_ids, start = ids_of(search.pager.shape, leaf), hits.size
    if space.metric == BOX and is_inside:
        hits.size += head_of(leaf).count
        search.checks += head_of(leaf).count
        if hits.size <= hits.room:
            copy(hits.ids + start, leaf_ids, hits.size - start)
        return
    measure_leaf(space, search, leaf)
    found = rows_within(search, leaf)
    hits.size += found
    ids, distances, rows, reduced = hits.ids + start, hits.distances + start, search.rows, search.reduced
    for i in range(found if hits.size <= hits.room else 0):
        ids[i] = leaf_ids[rows[i]]
        if space.metric != BOX:
            distances[i] = to_distance(space, reduced[rows[i]])


@compiled
def _collect(space: Space, search: Search, hits: Hits) -> None:
    pager = search.pager
    entry, is_inside, depth = pager.root[0], False, 0
    while True:
        is_counting = hits.size > hits.room
        if is_inside and is_counting:
            hits.size += entry.count
        elif entry.labels & search.filter.label_bits == 0:
            pass
        elif entry.height == 0:
            _scan(space, search, fetch(pager, entry), is_inside, hits)
        else:
            frame, branch = search.frames[depth], fetch(pager, entry)
            frame.branch, frame.inside = branch, 0
            frame.pending = pending = measure_children(space, search, branch, search.gaps, False, search.limit)
            # A child can hardly lie inside unless the region touches several.
            if pending & pending - 1 and (is_counting or space.metric == BOX) and not search.filter.is_active:
                frame.inside = measure_children(space, search, branch, search.gaps, True, search.limit)
            if pager.coldness > 0 and pending & pending - 1:
                read_ahead(pager, entries_of(pager.shape, branch), pending & ~frame.inside if is_counting else pending)
            depth += 1
        while depth > 0 and search.frames[depth - 1].pending == 0:
            depth -= 1
        if depth == 0:
            return
        frame = search.frames[depth - 1]
        child = lowest_bit(frame.pending)
        frame.pending &= frame.pending - 1
        entry, is_inside = entries_of(pager.shape, frame.branch)[child], frame.inside >> child & 1 != 0


@kernel
def find_in_regions(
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
    dim, radius = search.pager.shape.dim, -1.0
    hits.size = hits.size if start > 0 else 0
    search.filter, search.limit, checks_before = rule, 0.0, search.checks
    for position in range(start, stop):
        if (search.checks - checks_before) * (dim + 8) > WORK_PER_CALL:
            return position
        query, ahead = order[position], order[min(position + 4, stop - 1)]
        prefetch(lower + ahead * dim)
        prefetch(upper + ahead * dim)
        set_query(space, search, lower + query * dim, upper + query * dim)
        if space.metric != BOX and radii[query] != radius:
            radius = radii[query]
            search.limit = reach_of(space, radius)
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
