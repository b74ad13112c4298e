"""The reads that a store, a snapshot and a transaction all offer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Final, Literal, TypeVar

import numpy as np

from kdstore import query, records, tree
from kdstore.errors import InvalidInputError
from kdstore.inputs import arguments
from kdstore.inputs.arguments import (
    FEW_IDS,
    as_choice,
    as_count,
    as_flag,
    as_id_filter,
    as_ids,
    as_queries,
    as_workers,
    small_batch,
)
from kdstore.inputs.labels import as_labels
from kdstore.results import Batch, Cells, Floats, Groups, Neighbors
from kdstore.storage.layout import Layout

if TYPE_CHECKING:
    from kdstore.pages.reader import Reader
    from kdstore.query.scope import Scope
    from kdstore.storage.header import Header

Item = TypeVar("Item")

_RAISE: Final = "raise"
_NUMBERS = float, int, np.number


class Reads(ABC):
    """A query of shape `(dim,)` gets one answer, and one of shape `(n, dim)` gets n.

    Searches share these options. `labels` (one or several), `among` and `exclude` (ids) say which records count.
    `workers` is the most threads to use, or -1 for every core.
    """

    _layout: Layout

    @abstractmethod
    def _read(self) -> "Reader":
        """Return a reader for one call."""

    @abstractmethod
    def _header(self) -> "Header": ...

    def _read_for_long(self) -> "Reader":
        """Return a reader whose state outlasts this handle's."""
        return self._read()

    @property
    def dim(self) -> int:
        return self._layout.dim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def metric(self) -> str | float:
        return self._layout.metric

    def __len__(self) -> int:
        return self._header().count

    def __contains__(self, record_id: object) -> bool:
        try:
            ids, shape = as_ids(record_id)
        except InvalidInputError:
            return False
        with self._read() as reader:
            return shape == () and bool(records.table.contains(reader, ids)[0])

    def get(self, ids: Any, *, payloads: bool = True, missing: Literal["raise", "skip"] = _RAISE) -> Batch:
        """Return the records with these ids, flat and in the order asked."""
        if missing is not _RAISE:
            as_choice(missing, "missing", "raise", "skip")
        payloads = payloads is True or as_flag(payloads, "payloads")
        batch: Batch | None = self._single("get", (ids, payloads))
        if batch is not None:
            if any(batch.payloads):
                batch.payloads[:] = records.payloads.unpack(batch.payloads)
            return batch
        wanted = as_ids(ids, least=-1)[0]
        with self._read() as reader:
            return query.retrieval.get(reader, wanted, payloads, missing == "skip")

    def nearest(
        self,
        x: Any,
        k: int = 1,
        *,
        max_distance: float = math.inf,
        max_checks: int | None = None,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        workers: int = -1,
    ) -> Neighbors:
        """Return the k nearest records, by distance and then by id. A batch is padded with `inf` and -1.

        With `max_checks`, the search is Best-Bin-First, and stops after comparing about that many points.
        """
        if among is not None:
            among = as_id_filter(among, "among")
        given = x, workers, labels, exclude, k, max_distance, max_checks, among
        neighbors: Neighbors | None = self._single("nearest" if among is None else "among", given)
        if neighbors is not None:
            return neighbors
        reach = arguments.as_distance(max_distance, "max_distance", may_be_infinite=True)
        budget = 0 if max_checks is None else as_count(max_checks, "max_checks")
        (queries, is_single), k, workers = as_queries(x, self._layout), as_count(k, "k"), as_workers(workers)
        with self._scope(self._read(), labels, among, exclude, workers) as scope:
            if not is_single:
                return query.neighbors.nearest(scope, queries, k, reach, budget)
            distances, ids = query.neighbors.nearest(
                scope, queries, max(1, min(k, scope.tree.header.count)), reach, budget
            )
        found = int(np.count_nonzero(ids >= 0))
        return Neighbors(distances[0, :found].copy(), ids[0, :found].copy())

    def within(
        self,
        x: Any,
        radius: Any,
        *,
        sort: bool = False,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        workers: int = -1,
    ) -> Any:
        """Return the records at most `radius` away: `Neighbors` for one query, `Groups` for many."""
        sort = sort is not False and as_flag(sort, "sort")
        if among is None and (found := self._single("within", (x, workers, labels, exclude, radius))) is not None:
            return _by_distance(found) if sort else found
        return self._in_balls(x, radius, labels, among, exclude, workers, True, sort)

    def count_within(
        self, x: Any, radius: Any, *, labels: Any = None, among: Any = None, exclude: Any = None, workers: int = -1
    ) -> Any:
        """Return how many records `within` would give: an int for one query, an array for many."""
        if among is None and (count := self._single("count_within", (x, workers, labels, exclude, radius))) is not None:
            return count
        return self._in_balls(x, radius, labels, among, exclude, workers, False)

    def box(
        self, lo: Any, hi: Any, *, labels: Any = None, among: Any = None, exclude: Any = None, workers: int = -1
    ) -> Any:
        """Return the ids in a box, edges included, in any order; `Groups` for many boxes."""
        if among is None and (ids := self._single("box", (lo, workers, labels, exclude, hi))) is not None:
            return ids
        return self._in_boxes(lo, hi, labels, among, exclude, workers, True)

    def count_box(
        self, lo: Any, hi: Any, *, labels: Any = None, among: Any = None, exclude: Any = None, workers: int = -1
    ) -> Any:
        """Return how many records `box` would give: an int for one box, an array for many."""
        if among is None and (count := self._single("count_box", (lo, workers, labels, exclude, hi))) is not None:
            return count
        return self._in_boxes(lo, hi, labels, among, exclude, workers, False)

    def find(self, point: Any, *, labels: Any = None, among: Any = None, exclude: Any = None, workers: int = -1) -> Any:
        """Return the ids of the records exactly at a point; `Groups` for many points."""
        if among is None and (ids := self._single("find", (point, workers, labels, exclude, None))) is not None:
            return ids
        points, is_single = as_queries(point, self._layout, "point")
        if self.dtype == np.float32:
            with np.errstate(over="ignore"):
                points = points.astype(np.float32)
        corners = points[0] if is_single else points
        return self.box(corners, corners, labels=labels, among=among, exclude=exclude, workers=workers)

    def classify(
        self,
        x: Any,
        k: int = 5,
        *,
        weights: Literal["uniform", "distance"] = "uniform",
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        workers: int = -1,
    ) -> Any:
        """Return the label that wins the vote of the k nearest labelled records; None if there are none.

        Of tied labels, the one with the nearest record wins. By distance, a vote weighs 1 / distance,
        and records at the query itself outweigh all others.
        """
        as_choice(weights, "weights", "uniform", "distance")
        queries, is_single = as_queries(x, self._layout)
        k, workers = as_count(k, "k"), as_workers(workers)
        with self._scope(self._read(), labels, among, exclude, workers, labelled_only=True) as scope:
            winners = query.neighbors.classify(scope, queries, k, weights == "distance")
        return winners.item(0) if is_single else winners

    def iter_nearest(
        self, x: Any, *, labels: Any = None, among: Any = None, exclude: Any = None
    ) -> Iterator[tuple[float, int]]:
        """Yield `(distance, id)` of every record, nearest first, from the state at the time of this call."""
        point = self._one_query(x)
        scope = self._scope(self._read_for_long(), labels, among, exclude)
        return _holding(scope, query.neighbors.stream_nearest(scope, point))

    def iter_box(
        self,
        lo: Any = None,
        hi: Any = None,
        *,
        payloads: bool = True,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
    ) -> Iterator[Batch]:
        """Yield chunks of nearby records in a box, or of all, from the state at the time of this call."""
        endless = np.full(self.dim, math.inf)
        corners = -endless if lo is None else lo, endless if hi is None else hi
        lower, upper, _, is_single = arguments.as_boxes(*corners, self._layout)
        if not is_single:
            raise InvalidInputError(f"iter_box takes one box, with corners of shape ({self.dim},)")
        payloads, pieces = as_flag(payloads, "payloads"), query.box_union.BoxUnion(lower, upper)
        scope = self._scope(self._read_for_long(), labels, among, exclude)
        chunks = query.in_region.stream_in(scope, pieces)
        return _holding(scope, zip(query.retrieval.as_batches(scope.reader, chunks, payloads)))

    def cells(self, limit: int = 4096) -> Cells:
        """Return the deepest cut through the tree that has at most `limit` cells."""
        with self._read() as reader:
            return tree.walk.as_cells(reader, tree.walk.deepest_cut(reader, as_count(limit, "limit")))

    def visited(self, x: Any, k: int = 1) -> Cells:
        """Return the leaves that an exact search for the k nearest scans, in that order."""
        point = self._one_query(x)
        with self._scope(self._read()) as scope:
            return tree.walk.as_cells(scope.tree, query.neighbors.visited_leaves(scope, point, as_count(k, "k")))

    def sample(self, count: int) -> np.ndarray[Any, Any]:
        """Return that many points, or all, spread evenly over the store. The same state gives the same sample."""
        with self._read() as reader:
            return tree.walk.sample(reader, as_count(count, "count"))

    def _in_balls(
        self, x: Any, radius: Any, labels: Any, among: Any, exclude: Any, workers: int, listed: bool, sort: bool = False
    ) -> Any:
        (centres, is_single), workers = as_queries(x, self._layout), as_workers(workers)
        balls = query.in_region.balls(centres, arguments.as_radii(radius, len(centres)))
        with self._scope(self._read(), labels, among, exclude, workers) as scope:
            if not listed:
                counts = query.in_region.count_in(scope, balls)
                return counts.item(0) if is_single else counts
            groups = query.in_region.list_in(scope, balls, sort)
        return Neighbors(groups.distances, groups.ids) if is_single and groups.distances is not None else groups

    def _in_boxes(self, lo: Any, hi: Any, labels: Any, among: Any, exclude: Any, workers: int, listed: bool) -> Any:
        lower, upper, offsets, is_single = arguments.as_boxes(lo, hi, self._layout)
        boxes, workers = query.in_region.boxes(lower, upper), as_workers(workers)
        with self._scope(self._read(), labels, among, exclude, workers) as scope:
            if not listed:
                counts = query.in_region.count_in(scope, boxes)
                counts = counts if offsets is None else np.add.reduceat(counts, offsets[:-1])
                return counts.item(0) if is_single else counts
            groups = query.in_region.list_in(scope, boxes)
        if is_single:
            return groups.ids
        return groups if offsets is None else Groups(groups.ids, groups.offsets[offsets])

    def _single(self, kind: str, arguments: tuple[Any, ...]) -> Any:
        """Answer one query with plain arguments, in one kernel. None means that the general path must answer."""
        first, most = arguments[0], FEW_IDS if kind == "get" else self._layout.dim
        is_small = kind == "nearest" and type(first) in (np.ndarray, list, tuple) and getattr(first, "ndim", 2) == 2
        if not (_may_be_single(first, most) or (is_small and 0 < len(first) <= small_batch(self._layout))):
            return None
        with self._read() as reader:
            return query.single.answer(reader, kind, arguments)

    def _one_query(self, x: Any) -> Floats:
        query, is_single = as_queries(x, self._layout)
        if not is_single:
            raise InvalidInputError(f"the query must be one point, of shape ({self.dim},), not {query.shape}")
        return query

    @staticmethod
    def _scope(
        reader: "Reader", labels: Any = None, among: Any = None, exclude: Any = None, workers: int = -1,
        labelled_only: bool = False,
    ) -> "Scope":  # fmt: skip
        """Return what a call searches. It takes over the reader."""
        scope = query.scope.Scope(reader, workers)
        if labels is among is exclude is None and not labelled_only:
            return scope
        try:
            labels = None if labels is None else as_labels(labels)
            among = None if among is None else as_id_filter(among, "among")
            scope.narrow(labels, among, None if exclude is None else as_id_filter(exclude, "exclude"), labelled_only)
            return scope
        except BaseException:
            with scope:
                raise


def _may_be_single(first: Any, most: int) -> bool:
    """Tell whether a call's first argument may be one point or a few ids. A batch should compile nothing for those."""
    if type(first) is np.ndarray:
        return first.ndim == 1 and len(first) <= most
    if type(first) is list or type(first) is tuple:
        return 0 < len(first) <= most and isinstance(first[0], _NUMBERS)
    return isinstance(first, _NUMBERS)


def _by_distance(neighbors: Neighbors) -> Neighbors:
    order = np.lexsort(neighbors[::-1])
    return Neighbors(neighbors.distances[order], neighbors.ids[order])


def _holding(scope: "Scope", chunks: Iterator[Iterable[Item]]) -> Iterator[Item]:
    """Yield the items of each chunk. It keeps the reader, and so its snapshot, until it ends or is dropped."""
    with scope:
        environment, items = scope.reader.environment, iter(list[Item]())
        while environment.handle.is_open:
            if (item := next(items, None)) is not None:
                yield item
                continue
            environment.require_uncut(scope.reader.snapshot)
            if (chunk := next(chunks, None)) is None:
                return
            items = iter(chunk)
        raise InvalidInputError("an iterator does not survive fork: make a new one in the child")
