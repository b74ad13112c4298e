"""The one traversal for regions. A subtree lies outside the region, inside it, or across its edge."""

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.gil import Gil, kernel_with_gil
from kdstore.jit.simd import count_bits, lowest_bit
from kdstore.jit.structs import Int64s
from kdstore.pages.branch import entries_of
from kdstore.pages.page import Entry, head_of
from kdstore.pages.pager import fetch, fetch_ahead, read_ahead
from kdstore.query.filter import Filter
from kdstore.query.regions import Region
from kdstore.query.search import QUERIES_AHEAD, Frame, Search, begin_call, is_time_to_return
from kdstore.query.sinks import Sink
from kdstore.space.base import Space
from kdstore.storage.layout import BODY_AT

_MOST_AXES_AHEAD = 3  # after those, the processor goes on by itself


@inlined
def _open(space: Space, search: Search, region: Region, frame: Frame, entry: Entry, only_counts: bool) -> None:
    pager, filter, branch = search.pager, search.filter, fetch(search.pager, entry)
    pending = region.meets(space, search, branch)
    # A child can hardly lie inside unless the region touches several.
    may_hold = count_bits(pending) > 1 and (only_counts or not region.has_distances) and not filter.tests_rows
    pending &= filter.test_fields(pager, entry, search.passing, int(may_hold))
    frame.branch, frame.entries, frame.pending, frame.inside = branch, entries_of(pager.layout, branch), pending, 0
    if may_hold:
        frame.inside = region.holds(space, search, branch) & (search.passing[0] if filter.has_where else -1)
    unread = pending & ~frame.inside if only_counts else pending
    if pager.coldness > 0 and count_bits(unread) > 1:
        read_ahead(pager, frame.entries, unread)
    if head_of(branch).height == 1 and (search.is_sparse or frame.inside != 0):
        axis_bytes = pager.layout.capacity * space.itemsize
        while unread:
            child = lowest_bit(unread)
            unread &= unread - 1
            first, axes = region.axes_to_read(space, search, frame, child)
            start = BODY_AT + first * axis_bytes
            fetch_ahead(pager, frame.entries[child].page, 0, 1)
            fetch_ahead(pager, frame.entries[child].page, start, start + min(axes, _MOST_AXES_AHEAD) * axis_bytes)


@compiled
def _traverse(space: Space, search: Search, region: Region, sink: Sink, depth: int) -> int:
    """Visit the pending children of the first `depth` frames. Returns the depth at which it paused, or 0."""
    pager, frames = search.pager, search.frames
    while depth > 0 and not (sink.is_full() or (region.may_pause and is_time_to_return(search))):
        frame = frames[depth - 1]
        if frame.pending == 0:
            depth -= 1
            continue
        child = lowest_bit(frame.pending)
        frame.pending &= frame.pending - 1
        entry, is_inside = frame.entries[child], frame.inside >> child & 1 != 0
        if is_inside and sink.only_counts():
            sink.size += entry.count
        elif not search.filter.may_match(entry):
            pass
        elif entry.height > 0:
            _open(space, search, region, frames[depth], entry, sink.only_counts())
            depth += 1
        elif is_inside:
            search.checks += entry.count
            sink.take_leaf(space, search, entry, fetch(pager, entry))
        elif not search.filter.test_fields(pager, entry, search.passing, 0):
            search.checks += entry.count
        else:
            leaf, (first, axes) = fetch(pager, entry), region.axes_to_read(space, search, frame, child)
            count = region.select(space, search, leaf, first, axes)
            if search.filter.is_active:
                count = search.filter.keep(pager.layout, leaf, search.passing, search.rows, count)
            if count > 0:
                sink.take_rows(space, search, region, entry, leaf, count)
    return depth


@kernel_with_gil
def find_in_regions(
    gil: Gil,
    space: Space,
    search: Search,
    filter: Filter,
    region: Region,
    sink: Sink,
    order: Int64s,
    start: int,
    stop: int,
) -> int:
    """Answer the queries `order[start:stop]`, or as many as the time and the sink allow. Returns where it stopped."""
    begin_call(search, filter, stop - start)
    sink.size, top = sink.size if start > 0 or sink.depth > 0 else 0, search.frames[0]
    is_dense = stop - start > 1 and not search.is_sparse
    for position in range(start, stop):
        if is_time_to_return(search):
            return position
        if sink.depth == 0:
            sink.size_before = sink.size
            region.choose(space, search, order[position], order[min(position + QUERIES_AHEAD, stop - 1)])
            top.entries, top.pending, top.inside = search.pager.root, search.pager.root[0].count > 0, 0
            # In a dense batch, most regions lie in a small cell on the way that the one before has just taken.
            step = region.find_step(space, search) if is_dense and top.pending else 0
            if step > 0:
                top.entries = entries_of(search.pager.layout, search.path[step - 1].page) + search.path[step].child
        sink.depth = _traverse(space, search, region, sink, max(sink.depth, 1))
        if sink.depth > 0:
            return position
        sink.finish(order[position])
    return stop
