"""Runs batches of queries through the kernels: in order of home leaf, on several threads."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from kdstore import machine
from kdstore.errors import InvalidInputError
from kdstore.jit.simd import LANES
from kdstore.jit.structs import aligned
from kdstore.pages.reader import Reader
from kdstore.pages.rows import offsets_of
from kdstore.query import sweep_plan as sweep
from kdstore.query.cell_queue import QueueFullError
from kdstore.query.nearest import EXACT, find_nearest
from kdstore.query.search import Cell, Filter, Search
from kdstore.query.shortlist import room_for
from kdstore.query.traversal import Hits, find_in_regions, regroup, sort_groups
from kdstore.results import Floats, Groups, Ints, Neighbors
from kdstore.threads import Stop, in_parallel
from kdstore.tree.ordering import new_sorter
from kdstore.tree.outline import Outline, summarise_pages
from kdstore.tree.routing import route

Result = TypeVar("Result")

EVERYTHING = Filter(label_bits=-1, after_distance=-1.0)

USUAL_K = 1024  # every search has room for this many neighbours

_FIRST = np.zeros(1, np.int64)
_LEAST_TO_SORT = 128
_MOST_IN_A_TASK = 2**20
_LARGE_RESULT_BYTES = 64 << 20


class Task(NamedTuple):
    """One thread's share of a batch."""

    reader: Reader
    order: Ints
    stop: Stop | None

    def run(self, step: Callable[[int], int]) -> None:
        """Call a kernel, from where it last stopped, until it has done all of `order`."""
        position = 0
        while position < len(self.order) and not (self.stop and self.stop.is_set()):
            position = step(position)


class Regions(NamedTuple):
    """Boxes, or balls whose centres are given as both corners."""

    lower: Floats
    upper: Floats
    radii: Floats | None = None


def nearest(
    reader: Reader, queries: Floats, k: int, max_distance: float, max_checks: int, rule: Filter, workers: int
) -> Neighbors:
    require_room(16 * k * max(1, len(queries)), "ask for fewer queries at a time, or stream with iter_nearest")
    distances, ids = np.empty((len(queries), k)), np.empty((len(queries), k), np.int64)

    result = Neighbors(distances, ids)

    def through_tree(task: Task) -> None:
        search, space = search_for(task.reader, k), task.reader.metric_space

        def step(position: int) -> int:
            part = queries, task.order, position, len(task.order)
            try:
                return find_nearest(
                    search.pager.gil, space, search, rule, *part, k, max_distance, max_checks, distances, ids
                )
            except QueueFullError:
                search.set(queue=np.empty(4 * search.queue_room + 1, Cell.dtype), queue_room=4 * search.queue_room)
                return position

        task.run(step)

    def answer(task: Task) -> None:
        if max_checks == EXACT and not rule.is_active and sweep.is_worth_a_pilot(reader, len(task.order)):
            places = np.linspace(0, len(task.order) - 1, sweep.PILOT_QUERIES).astype(np.int64)
            checks_before = task.reader.search.checks
            through_tree(task._replace(order=task.order[places]))
            task = task._replace(order=np.delete(task.order, places))
            if sweep.pays(task.reader, task.reader.search.checks - checks_before, queries, len(task.order)):
                return sweep.answer(task.reader, queries, task.order, max_distance, result, task.stop)
        through_tree(task)

    _share_out(reader, queries, workers, 1 + k / 10 + 20 * rule.is_active, answer)
    return result


def stream_nearest(reader: Reader, query: Floats, rule: Filter) -> Iterator[Iterator[tuple[float, int]]]:
    """Ever larger searches, each for the neighbours that follow the last one given out. It changes `rule`."""
    k = 16
    while True:
        distances, ids = nearest(reader, query, k, math.inf, EXACT, rule, 1)
        count = int(np.count_nonzero(ids >= 0))
        yield zip(distances[0, :count].tolist(), ids[0, :count].tolist(), strict=True)
        if count < k:
            return
        rule.set(is_active=True, after_distance=distances.item(-1), after_id=ids.item(-1))
        k = min(4 * k, 2**16)


def visited_leaves(reader: Reader, query: Floats, k: int) -> Outline:
    """The leaves that an exact search scans, in that order."""
    with reader.another() as tracer:
        search, k = search_for(tracer, k), max(1, min(k, reader.header.count))
        try:
            for _ in ("count", "list"):
                leaves = Outline.blank(reader.layout, search.leaves)
                search.set(trace=leaves.entries, trace_room=leaves.size)
                results = np.empty(k), np.empty(k, np.int64)
                find_nearest(
                    search.pager.gil,
                    tracer.metric_space,
                    search,
                    EVERYTHING,
                    query,
                    _FIRST,
                    0,
                    1,
                    k,
                    math.inf,
                    EXACT,
                    *results,
                )
        finally:
            search.trace_room = 0
        summarise_pages(tracer.space, tracer.pager, leaves.entries, leaves.size, leaves.boxes)
    return leaves


def count_in(reader: Reader, regions: Regions, rule: Filter, workers: int) -> Ints:
    counts = np.empty(len(regions.lower), np.int64)
    _share_out(reader, regions.lower, workers, 3, lambda task: _collect(task, regions, rule, 0, counts))
    return counts


def list_in(reader: Reader, regions: Regions, rule: Filter, workers: int, sort: bool = False) -> Groups:
    """Each task keeps its hits until a guess at their number is full, and only counts the rest.

    The counts then refuse too large a result, or give the exact room for a second look.
    """
    counts, is_ball = np.empty(len(regions.lower), np.int64), regions.radii is not None

    def first_look(task: Task) -> tuple[Ints, Hits]:
        return task.order, _collect(task, regions, rule, min(4096 + 160 * len(task.order), 2**24), counts)

    looks = _share_out(reader, regions.lower, workers, 3, first_look)
    offsets = offsets_of(counts)
    total = int(offsets[-1])
    require_room(total * (16 if is_ball else 8) * min(2, len(counts)), "stream it with iter_box, or count it")
    stop = Stop() if len(looks) > 1 else None

    def complete(look: tuple[Ints, Hits]) -> Iterator[tuple[Ints, Hits]]:
        order, hits = look
        kept = len(order) if hits.size <= hits.room else int(counts[order].cumsum().searchsorted(hits.room, "right"))
        if kept:
            yield order[:kept], hits
        if kept < len(order):
            room = int(counts[order[kept:]].sum())
            with reader.another() as again, again.snapshot.mapping.reading_ahead(room > 2**16):
                hits = _collect(Task(again, order[kept:], stop), regions, rule, room, counts)
            yield order[kept:], hits

    def place(look: tuple[Ints, Hits]) -> None:
        for order, hits in complete(look):
            if stop and stop.is_set():
                return
            if sort:
                sorter = new_sorter(int(counts[order].max()))
                sort_groups(sorter, hits.distances, hits.ids, order, len(order), counts)
            regroup(hits.ids, order, len(order), offsets, ids)
            if distances is not None:
                regroup(hits.distances, order, len(order), offsets, distances)

    ids, distances = np.empty(total, np.int64), np.empty(total) if is_ball else None
    in_parallel(place, looks, machine.threads(workers), stop)
    return Groups(ids, offsets, distances)


def search_for(reader: Reader, k: int) -> Search:
    """The reader's search state, aimed at its store and with room for k neighbours."""
    search, k = reader.search, max(k if k <= USUAL_K else min(k, reader.header.count), USUAL_K)
    reader.aim()
    if not k <= search.room <= 4 * k:
        size = room_for(k, reader.layout.leaf_capacity())
        search.set(room=k, distances=aligned(size), ids=aligned(size, np.int64), sorter=new_sorter(size))
    return search


def require_room(size: int, advice: str) -> None:
    if size > _LARGE_RESULT_BYTES and size > 0.8 * (limit := machine.memory_bytes()):
        raise InvalidInputError(f"the result needs {size:,} bytes, of {limit:,} that this process may use: {advice}")


def _collect(task: Task, regions: Regions, rule: Filter, room: int, counts: Ints) -> Hits:
    reader, is_ball = task.reader, regions.radii is not None
    hits = Hits(room=room or -1, ids=np.empty(room + LANES, np.int64), distances=np.empty(room * is_ball + LANES))
    space, search = reader.metric_space if is_ball else reader.space, search_for(reader, 1)
    corners = regions.lower, regions.upper, regions.lower if regions.radii is None else regions.radii
    task.run(
        lambda at: find_in_regions(
            search.pager.gil, space, search, rule, *corners, task.order, at, len(task.order), hits, counts
        )
    )
    return hits


def _share_out(
    reader: Reader, points: Floats, workers: int, effort: float, work: Callable[[Task], Result]
) -> list[Result]:
    """`effort` is a query's rough cost in three dimensions, where a nearest neighbour costs 1."""
    count, header = len(points), reader.header
    if count == 1:
        return [work(Task(reader, _FIRST, None))]
    if reader.layout.dim > 3:
        effort *= min(1.8 ** min(reader.layout.dim - 3, 20), 1 + header.count * reader.layout.dim / 2000)
    threads = max(1, min(machine.threads(workers), count, int(count * effort / 6000)))
    tasks = threads * -(-count // (threads * _MOST_IN_A_TASK))
    stop = Stop() if threads > 1 else None

    def run(task: int) -> Result:
        start, end = count * task // tasks, count * (task + 1) // tasks
        with reader.another() as own:
            if end - start < _LEAST_TO_SORT or header.height == 0:
                return work(Task(own, np.arange(start, end), stop))
            order = route(own, points[start:end])[0].order
            order += start
            return work(Task(own, order, stop))

    # A batch that will read most leaves is a scan.
    with reader.snapshot.mapping.reading_ahead(count * effort > max(1024, header.leaf_pages / 4)):
        return in_parallel(run, range(tasks), threads, stop)
