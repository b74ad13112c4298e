"""What one call searches: a tree, a filter, and the threads that may share a batch."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from kdstore import machine
from kdstore.errors import InvalidInputError
from kdstore.inputs.ids import as_id_filter, as_id_for_each
from kdstore.inputs.labels import as_labels
from kdstore.jit.simd import LANES
from kdstore.jit.structs import aligned
from kdstore.pages.draft import Draft
from kdstore.pages.reader import Reader, take_reader
from kdstore.pages.rows import Rows, sorted_once
from kdstore.query import where
from kdstore.query.bins import BinQueue
from kdstore.query.filter import NO_FILTER, new_filter
from kdstore.query.search import Frame, Step
from kdstore.query.shortlist import Shortlist, room_for
from kdstore.query.sorting import new_ranking
from kdstore.records import string_ids, table
from kdstore.results import Floats, Ints
from kdstore.storage.header import Header
from kdstore.storage.layout import MAX_FANOUT, MAX_HEIGHT
from kdstore.threads import Stop, in_parallel
from kdstore.tree import update
from kdstore.tree.routing import route

Result = TypeVar("Result")

USUAL_K = 1024  # every search has room for this many neighbours
FIRST = np.zeros(1, np.int64)  # the order of a batch of one

_LEAST_TO_SORT = 128
_MOST_IN_A_TASK = 2**20
_SMALL_BATCH = 4096  # up to this many queries, turning readahead on and off is a cost that shows
_LARGE_RESULT_BYTES, SHARE_FOR_A_RESULT = 64 << 20, 0.8
# Effort is counted in nearest-neighbour queries in three dimensions. Each further one multiplies it, until the search
# is a scan, which compares about this many coordinates for each unit.
_GROWTH_A_DIMENSION, _COORDINATES_A_QUERY = 1.8, 2000
_EFFORT_FOR_A_THREAD = 6000  # a few milliseconds, beside which starting one costs little
_LEAST_EFFORT_OF_A_SCAN, _LEAVES_A_QUERY = 1024, 4


# What a caller gave as `labels`, `among`, `exclude` and `where`.
Filters = tuple[Any, Any, Any, Any]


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


class Scope:
    """Use it in a `with` block, which releases its reader. With `among`, it searches a tree of just those records."""

    def __init__(self, reader: Reader, workers: int = 1) -> None:
        self.reader = self.tree = reader
        self.filter, self.workers = NO_FILTER, workers
        self.is_in_order = False  # whether batches come in the order of the tree, and need no sorting

    def narrow(self, filters: Filters, labelled_only: bool = False) -> None:
        """Check the filters against the reader's state, and take them up."""
        reader, (labels, among, exclude, conditions) = self.reader, filters
        labels = None if labels is None else as_labels(labels)
        among, exclude = self.find_ids(among, "among"), self.find_ids(exclude, "exclude")
        program = None if conditions is None else where.program_of(where.checked(reader, conditions))
        self.filter = new_filter(reader, labels, exclude, program, labelled_only)
        if among is not None:
            rows, _ = table.look_up(reader, sorted_once(among), payloads=False)
            draft = Draft.in_memory(reader.environment, reader.snapshot, reader.header, reader.writer)
            self._turn_to(reader.another(draft), draft, rows)

    def find_ids(self, ids: Any, what: str) -> Ints | None:
        return None if ids is None else string_ids.resolve(self.reader, as_id_filter(ids, self.reader.layout, what))

    def find_each(self, ids: Any, count: int) -> Ints | None:
        """Return the id that each of so many queries leaves out, given `exclude_each`."""
        if ids is None:
            return None
        found = string_ids.resolve(self.reader, as_id_for_each(ids, self.reader.layout, count))
        return np.broadcast_to(found, count)

    def condense(self, sorted_ids: Ints) -> None:
        """Search a tree of just these records from now on, with no filter. It has neither labels nor fields."""
        reader, layout = self.reader, replace(self.reader.layout, fields=())
        rows, _ = table.look_up(reader, sorted_ids, payloads=False)
        draft = Draft.in_memory(reader.environment, reader.snapshot, Header(layout))
        self._turn_to(
            take_reader(layout).attach(reader.environment, reader.snapshot, draft), draft, Rows(rows.points, rows.ids)
        )
        self.filter = NO_FILTER

    def _turn_to(self, tree: Reader, draft: Draft, rows: Rows) -> None:
        before, self.tree = self.tree, tree
        if before is not self.reader:
            before.release()
        update.build(tree, draft, rows, self.workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.tree is not self.reader:
            self.tree.release()
        self.reader.__exit__(kind, error, traceback)

    def share_out(self, points: Floats, effort: float, work: Callable[[Task], Result]) -> list[Result]:
        """Cut a batch into tasks, each in the order of its queries' home leaves, and do them side by side."""
        count, reader = len(points), self.tree
        if count == 1:
            return [work(Task(reader, FIRST, None))]
        header, dim = reader.header, reader.layout.dim
        if dim > 3:
            effort *= min(_GROWTH_A_DIMENSION ** min(dim - 3, 20), 1 + header.count * dim / _COORDINATES_A_QUERY)
        if count < _LEAST_TO_SORT and count * effort <= _LEAST_EFFORT_OF_A_SCAN:
            return [work(Task(reader, np.arange(count), None))]
        threads = min(count, int(count * effort / _EFFORT_FOR_A_THREAD))
        threads = min(threads, machine.threads(self.workers)) if threads > 1 else 1
        is_scan = count * effort > max(_LEAST_EFFORT_OF_A_SCAN, header.leaf_pages / _LEAVES_A_QUERY)
        tasks = threads * -(-count // (threads * _MOST_IN_A_TASK))
        if count <= _SMALL_BATCH and tasks == 1 and not (is_scan and _may_be_cold(reader)):
            return [self._in_order(work, reader, points, 0, None)]
        stop = Stop() if threads > 1 else None

        def run(task: int) -> Result:
            start, end = count * task // tasks, count * (task + 1) // tasks
            with reader.another() if task else nullcontext(reader) as own:
                return self._in_order(work, own, points[start:end], start, stop)

        with reader.snapshot.mapping.reading_ahead(is_scan):
            return in_parallel(run, range(tasks), threads, stop)

    def _in_order(
        self, work: Callable[[Task], Result], reader: Reader, points: Floats, start: int, stop: Stop | None
    ) -> Result:
        """Do the work on some queries of a batch, from `start` on, in the order of their home leaves."""
        if len(points) < _LEAST_TO_SORT or reader.header.height == 0 or self.is_in_order:
            return work(Task(reader, np.arange(start, start + len(points)), stop))
        search, found = search_for(reader), route(reader, points)[0]
        try:
            search.homes, search.home_count = found.homes, len(points)
            return work(Task(reader, found.order + start if start else found.order, stop))
        finally:
            search.home_count = search.homes = 0


def _may_be_cold(reader: Reader) -> bool:
    return reader.search is None or reader.pager.coldness > 0


def search_for(reader: Reader, k: int = 1) -> Shortlist:
    """Return the reader's search state, turned to its store and with room for k neighbours."""
    pager, layout = reader.pager, reader.layout
    search: Shortlist | None = reader.search
    if search is None:
        rows, levels = layout.leaf_capacity() + 2 * LANES, MAX_HEIGHT + 2
        reader.search = search = Shortlist(
            pager=pager,
            point=np.empty(layout.tree_dim + 1),
            whole=np.empty(layout.tree_dim, np.int32),
            reduced=aligned(rows),
            refined=np.empty(rows),
            passing=np.empty(rows // 64 + 1, np.int64),
            rows=np.empty(rows, np.int32),
            gaps=aligned(levels * MAX_FANOUT),
            child_keys=aligned(levels * MAX_FANOUT // 2).view(np.int32),
            frames=np.empty(levels, Frame.dtype),
            path=np.empty(levels, Step.dtype),
            cells=np.empty((levels, layout.dim, 2)),
            queue=BinQueue(),
        )
    k = max(k if k <= USUAL_K else min(k, reader.header.count), USUAL_K)
    if not k <= search.room <= 4 * k:
        size = room_for(k, layout.leaf_capacity())
        search.set(room=k, distances=aligned(size), ids=aligned(size, np.int64), ranking=new_ranking(size))
    return search


def require_room(size: int, advice: str) -> None:
    if size > _LARGE_RESULT_BYTES and size > SHARE_FOR_A_RESULT * (limit := machine.memory_bytes()):
        raise InvalidInputError(f"the result needs {size:,} bytes, of {limit:,} that this process may use: {advice}")
