"""Queries about regions: counting, listing and streaming the records in them."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kdstore import budget, machine
from kdstore.inputs.polygons import Area
from kdstore.jit.compiling import kernel
from kdstore.jit.memory import copy
from kdstore.jit.simd import LANES
from kdstore.jit.structs import Float64s, Int64s, Pointer, quick_to_fill
from kdstore.pages.page import Entry
from kdstore.pages.rows import Rows, offsets_of, sorted_once
from kdstore.query.box_union import BoxUnion
from kdstore.query.polygon import Polygon
from kdstore.query.regions import Balls, Boxes, Everywhere, Region
from kdstore.query.scope import FIRST, Scope, Task, require_room, search_for
from kdstore.query.sinks import Hits, LeafRows, Sink
from kdstore.query.sorting import Ranking, new_ranking, sort
from kdstore.query.traversal import find_in_regions
from kdstore.results import Floats, Groups, Ints
from kdstore.storage.layout import Layout
from kdstore.threads import Stop, in_parallel
from kdstore.tree.walk import rows_of

_EFFORT = 3  # of a usual region, in nearest-neighbour queries
# The first guess at a task's hits: some for any batch, and some for each query, up to a limit.
_ROOM, _ROOM_A_QUERY, _MOST_ROOM = 4096, 160, 2**24
_HITS_OF_A_SCAN = 2**16
_BOXES_AT_A_TIME = 1024  # are counted, so that heavy overlap shows before much work is done


class Regions(NamedTuple):
    """A batch of regions."""

    new: Callable[[], Region]  # makes the kernel's view of them, for one thread
    positions: Floats  # a point of each, by which they are sorted
    has_distances: bool = False


def balls(centres: Floats, radii: Floats) -> Regions:
    return Regions(lambda: Balls(centres=centres, radii=radii, radius=math.nan), centres, has_distances=True)


def boxes(lower: Floats, upper: Floats) -> Regions:
    return Regions(lambda: Boxes(lowers=lower, uppers=upper), lower)


def polygon(area: Area, layout: Layout) -> Regions:
    return Regions(lambda: Polygon(area, layout), np.empty((1, 0)))


def everywhere() -> Regions:
    return Regions(Everywhere, np.empty((1, 0)))


def count_in(scope: Scope, regions: Regions) -> Ints:
    counts = np.empty(len(regions.positions), np.int64)
    scope.share_out(regions.positions, _EFFORT, lambda task: _collect(scope, task, regions, 0, counts))
    return counts


def list_in(scope: Scope, regions: Regions, by_distance: bool = False) -> Groups:
    """List each region's records. A task keeps its hits until a guess at their number is full, and counts the rest.

    The counts then refuse too large a result, or give the exact room for a second look.
    """
    counts = np.empty(len(regions.positions), np.int64)

    def first_look(task: Task) -> tuple[Ints, Hits]:
        room = min(_ROOM + _ROOM_A_QUERY * len(task.order), _MOST_ROOM)
        return task.order, _collect(scope, task, regions, room, counts)

    looks = scope.share_out(regions.positions, _EFFORT, first_look)
    offsets = offsets_of(counts)
    total = int(offsets[-1])
    require_room(
        total * (16 if regions.has_distances else 8) * min(2, len(counts)), "stream it with iter_box, or count it"
    )
    stop = Stop() if len(looks) > 1 else None

    def complete(order: Ints, hits: Hits) -> Iterator[tuple[Ints, Hits]]:
        kept = len(order) if hits.size <= hits.room else int(counts[order].cumsum().searchsorted(hits.room, "right"))
        if kept:
            yield order[:kept], hits
        if kept < len(order):
            room = int(counts[order[kept:]].sum())
            with scope.tree.another() as again, again.snapshot.mapping.reading_ahead(room > _HITS_OF_A_SCAN):
                hits = _collect(scope, Task(again, order[kept:], stop), regions, room, counts)
            yield order[kept:], hits

    def place(look: tuple[Ints, Hits]) -> None:
        for order, hits in complete(*look):
            if stop and stop.is_set():
                return
            if by_distance:
                _sort_groups(new_ranking(int(counts[order].max())), hits.distances, hits.ids, order, len(order), counts)
            _regroup(hits.ids, order, len(order), offsets, ids)
            if distances is not None:
                _regroup(hits.distances, order, len(order), offsets, distances)

    ids, distances = quick_to_fill((total,), np.int64), quick_to_fill((total,)) if regions.has_distances else None
    in_parallel(place, looks, machine.threads(scope.workers), stop)
    return Groups(ids, offsets, distances)


def without_each(groups: Groups, excluded: Ints | None) -> Groups:
    """Leave one id out of each query's group."""
    if excluded is None:
        return groups
    is_kept = groups.ids != excluded.repeat(np.diff(groups.offsets))
    offsets = groups.offsets - np.flatnonzero(~is_kept).searchsorted(groups.offsets)
    return Groups(groups.ids[is_kept], offsets, None if groups.distances is None else groups.distances[is_kept])


def stream_in(scope: Scope, region: Region) -> Iterator[Rows]:
    """Yield the records in one region as the tree has them, in chunks of nearby ones."""
    reader, layout = scope.tree, scope.tree.layout
    room, position = max(1, min(budget.STEP_BYTES // layout.page_bytes, reader.header.leaf_pages)), 0
    places = np.empty(room * layout.leaf_capacity(), np.int64)
    sink = LeafRows(room=room, leaves=np.empty(room, Entry.dtype), places=places)
    while position == 0:
        sink.set(size=0, leaf_count=0, row_count=0)
        with reader.snapshot.mapping.reading_ahead(sink.depth > 0):
            position = _find(scope, Task(reader, FIRST, None), region, sink)(0)
        if sink.size:
            rows = rows_of(reader, sink.leaves[: sink.leaf_count])
            rows.points = np.ascontiguousarray(rows.points[:, : layout.dim], layout.dtype)
            yield rows if sink.size == sink.row_count else rows.take(places[: sink.size])


def ids_in_boxes(scope: Scope, lower: Floats, upper: Floats, most: float = math.inf) -> Ints | None:
    """Return the ids that are in any of the boxes, sorted and each once; or None if they are more than `most`."""
    total = 0
    for start in range(0, len(lower), _BOXES_AT_A_TIME):
        some = slice(start, start + _BOXES_AT_A_TIME)
        total += int(count_in(scope, boxes(lower[some], upper[some])).sum())
        if total > min(most, scope.tree.header.count):
            break
    else:
        return sorted_once(list_in(scope, boxes(lower, upper)).ids)
    # Boxes that overlap would list a record many times over. Their union is slower to test, but meets it once.
    union = BoxUnion(lower, upper)
    return sorted_ids_in(scope, Regions(lambda: union, lower), most)


def sorted_ids_in(scope: Scope, region: Regions, most: float = math.inf) -> Ints | None:
    """Return the ids in one region, or None if they are more than `most`."""
    task, counts = Task(scope.tree, FIRST, None), np.empty(1, np.int64)
    hits = _collect(scope, task, region, int(min(most, _HITS_OF_A_SCAN)), counts)
    if hits.room < hits.size <= most:
        hits = _collect(scope, task, region, hits.size, counts)
    return None if hits.size > most else np.sort(hits.ids[: hits.size])


def _collect(scope: Scope, task: Task, regions: Regions, room: int, counts: Ints) -> Hits:
    ids, distances = quick_to_fill((room + LANES,), np.int64), quick_to_fill((room * regions.has_distances + LANES,))
    hits = Hits(room=room or -1, ids=ids, distances=distances, counts=counts)
    task.run(_find(scope, task, regions.new(), hits))
    return hits


def tally_in(scope: Scope, region: Region, sink: Sink) -> None:
    """Give the records in one region to a sink that never fills."""
    task = Task(scope.tree, FIRST, None)
    task.run(_find(scope, task, region, sink))


def _find(scope: Scope, task: Task, region: Region, sink: Sink) -> Callable[[int], int]:
    """Return a function that goes on with the task from a position, and says how far it came."""
    reader, order = task.reader, task.order
    space, search = reader.layout.space if region.has_distances else reader.plain_space, search_for(reader)
    return lambda at: find_in_regions(reader.gil, space, search, scope.filter, region, sink, order, at, len(order))


@kernel
def _regroup(found: Pointer, order: Int64s, count: int, offsets: Int64s, grouped: Pointer) -> None:
    """Move the hits of the queries `order[:count]` to where `offsets` has each query's group."""
    for position in range(count):
        start, stop = offsets[order[position]], offsets[order[position] + 1]
        copy(grouped + start, found, stop - start)
        found += stop - start


@kernel
def _sort_groups(ranking: Ranking, distances: Float64s, ids: Int64s, order: Int64s, count: int, sizes: Int64s) -> None:
    """Sort consecutive groups, those of the queries `order[:count]`."""
    for position in range(count):
        size = sizes[order[position]]
        sort(ranking, distances, ids, size)
        distances += size
        ids += size
