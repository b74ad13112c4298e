"""The reads that ask for the records in a region."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore import query, records
from kdstore.errors import InvalidInputError
from kdstore.inputs import arguments
from kdstore.inputs.arguments import as_flag, as_queries, as_workers
from kdstore.results import Batch, Groups, Neighbors
from kdstore.store.searchable import Searchable

if TYPE_CHECKING:
    from kdstore.query.scope import Filters


class RegionReads(Searchable):
    def within(
        self,
        x: Any,
        radius: Any,
        *,
        sort: bool = False,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        exclude_each: Any = None,
        workers: int = -1,
    ) -> Any:
        """Return the records at most `radius` away: `Neighbors` for one query, `Groups` for many."""
        sort = sort is not False and as_flag(sort, "sort")
        # Ties go by the ids inside, which the answer of a store of strings no longer has.
        is_plain = among is exclude_each is None and not (sort and self._layout.has_string_ids)
        if is_plain and (found := self._single("within", (x, workers, labels, exclude, where, radius))) is not None:
            return _by_distance(found) if sort else found
        return self._in_balls(x, radius, (labels, among, exclude, where), workers, True, sort, exclude_each)

    def count_within(
        self,
        x: Any,
        radius: Any,
        *,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
    ) -> Any:
        """Return how many records `within` would give: an int for one query, an array for many."""
        if (
            among is None
            and (count := self._single("count_within", (x, workers, labels, exclude, where, radius))) is not None
        ):
            return count
        return self._in_balls(x, radius, (labels, among, exclude, where), workers, False)

    def box(
        self,
        lo: Any,
        hi: Any,
        *,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
    ) -> Any:
        """Return the ids in a box, edges included, in any order; `Groups` for many boxes."""
        if among is None and (ids := self._single("box", (lo, workers, labels, exclude, where, hi))) is not None:
            return ids
        return self._in_boxes(lo, hi, (labels, among, exclude, where), workers, True)

    def count_box(
        self,
        lo: Any,
        hi: Any,
        *,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
    ) -> Any:
        """Return how many records `box` would give: an int for one box, an array for many."""
        if (
            among is None
            and (count := self._single("count_box", (lo, workers, labels, exclude, where, hi))) is not None
        ):
            return count
        return self._in_boxes(lo, hi, (labels, among, exclude, where), workers, False)

    def count(
        self, where: Any = None, *, labels: Any = None, among: Any = None, exclude: Any = None, workers: int = -1
    ) -> int:
        """Return how many records pass the filters."""
        with self._scope(self._read(), (labels, among, exclude, where), as_workers(workers)) as scope:
            return int(query.in_region.count_in(scope, query.in_region.everywhere())[0])

    def find(
        self,
        point: Any,
        *,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
    ) -> Any:
        """Return the ids of the records exactly at a point; `Groups` for many points."""
        is_plain = among is None and not self._layout.scale
        if is_plain and (ids := self._single("find", (point, workers, labels, exclude, where, None))) is not None:
            return ids
        points, is_single = as_queries(point, self._layout, "point")
        points = self._layout.space.as_if_stored(points, self.dtype)
        corners = points[0] if is_single else points
        return self.box(corners, corners, labels=labels, among=among, exclude=exclude, where=where, workers=workers)

    def iter_box(
        self,
        lo: Any = None,
        hi: Any = None,
        *,
        payloads: bool = True,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
    ) -> Iterator[Batch]:
        """Yield chunks of nearby records in a box, or of all, from the state at the time of this call."""
        endless = np.full(self.dim, math.inf)
        corners = -endless if lo is None else lo, endless if hi is None else hi
        lower, upper, _, is_single = arguments.as_boxes(*corners, self._layout)
        if not is_single:
            raise InvalidInputError(f"iter_box takes one box, with corners of shape ({self.dim},)")
        return self._iter_in(query.box_union.BoxUnion(lower, upper), payloads, (labels, among, exclude, where))

    def _in_balls(
        self,
        x: Any,
        radius: Any,
        filters: "Filters",
        workers: int,
        listed: bool,
        sort: bool = False,
        exclude_each: Any = None,
    ) -> Any:
        (centres, is_single), workers = as_queries(x, self._layout), as_workers(workers)
        balls = query.in_region.balls(centres, arguments.as_radii(radius, len(centres)))
        with self._scope(self._read(), filters, workers) as scope:
            if not listed:
                counts = query.in_region.count_in(scope, balls)
                return counts.item(0) if is_single else counts
            excluded = scope.find_each(exclude_each, len(centres))
            groups = query.in_region.without_each(query.in_region.list_in(scope, balls, sort), excluded)
            ids, distances = records.string_ids.public(scope.reader, groups.ids), groups.distances
        return (
            Neighbors(distances, ids) if is_single and distances is not None else Groups(ids, groups.offsets, distances)
        )

    def _in_boxes(self, lo: Any, hi: Any, filters: "Filters", workers: int, listed: bool) -> Any:
        lower, upper, offsets, is_single = arguments.as_boxes(lo, hi, self._layout)
        boxes, workers = query.in_region.boxes(lower, upper), as_workers(workers)
        with self._scope(self._read(), filters, workers) as scope:
            if not listed:
                counts = query.in_region.count_in(scope, boxes)
                counts = counts if offsets is None else np.add.reduceat(counts, offsets[:-1])
                return counts.item(0) if is_single else counts
            groups = query.in_region.list_in(scope, boxes)
            ids = records.string_ids.public(scope.reader, groups.ids)
        return ids if is_single else Groups(ids, groups.offsets if offsets is None else groups.offsets[offsets])


def _by_distance(neighbors: Neighbors) -> Neighbors:
    order = np.lexsort(neighbors[::-1])
    return Neighbors(neighbors.distances[order], neighbors.ids[order])
