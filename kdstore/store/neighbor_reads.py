"""The reads that ask for the nearest records."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from kdstore import query, records, tree
from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import as_choice, as_count, as_distance, as_queries, as_workers
from kdstore.inputs.ids import as_id_filter
from kdstore.results import Cells, Floats, Neighbors
from kdstore.store.searchable import Searchable, items_of


class NeighborReads(Searchable):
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
        where: Any = None,
        exclude_each: Any = None,
        workers: int = -1,
    ) -> Neighbors:
        """Return the k nearest records, by distance and then by id. A batch is padded with `inf` and -1.

        With `max_checks`, the search is Best-Bin-First, and stops after comparing about that many points.
        `exclude_each` has an id for each query to leave out.
        """
        if exclude_each is not None and exclude is None and isinstance(exclude_each, (int, np.integer, str)):
            exclude, exclude_each = exclude_each, None
        if exclude_each is None and (among is None or not self._layout.has_string_ids):
            among = None if among is None else as_id_filter(among, self._layout, "among")
            given = x, workers, labels, exclude, where, k, max_distance, max_checks, among
            neighbors: Neighbors | None = self._single("nearest" if among is None else "among", given)
            if neighbors is not None:
                return neighbors
        reach = as_distance(max_distance, "max_distance", may_be_infinite=True)
        budget = 0 if max_checks is None else as_count(max_checks, "max_checks")
        (queries, is_single), k, workers = as_queries(x, self._layout), as_count(k, "k"), as_workers(workers)
        with self._scope(self._read(), (labels, among, exclude, where), workers) as scope:
            k = max(1, min(k, scope.tree.header.count)) if is_single else k
            excluded = scope.find_each(exclude_each, len(queries))
            distances, ids = query.neighbors.nearest(scope, queries, k, reach, budget, excluded)
            if is_single:
                found = int(np.count_nonzero(ids >= 0))
                distances, ids = distances[0, :found].copy(), ids[0, :found].copy()
            return Neighbors(distances, records.string_ids.public(scope.reader, ids))

    def classify(
        self,
        x: Any,
        k: int = 5,
        *,
        weights: Literal["uniform", "distance"] = "uniform",
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
    ) -> Any:
        """Return the label that wins the vote of the k nearest labelled records; None if there are none.

        Of tied labels, the one with the nearest record wins. By distance, a vote weighs 1 / distance,
        and records at the query itself outweigh all others.
        """
        as_choice(weights, "weights", "uniform", "distance")
        queries, is_single = as_queries(x, self._layout)
        k, workers = as_count(k, "k"), as_workers(workers)
        with self._scope(self._read(), (labels, among, exclude, where), workers, labelled_only=True) as scope:
            winners = query.neighbors.classify(scope, queries, k, weights == "distance")
        return winners.item(0) if is_single else winners

    def iter_nearest(
        self, x: Any, *, labels: Any = None, among: Any = None, exclude: Any = None, where: Any = None
    ) -> Iterator[tuple[float, Any]]:
        """Yield `(distance, id)` of every record, nearest first, from the state at the time of this call."""
        point = self._one_query(x)
        scope = self._scope(self._read_for_long(), (labels, among, exclude, where))
        return items_of(scope, query.neighbors.stream_nearest(scope, point))

    def visited(self, x: Any, k: int = 1) -> Cells:
        """Return the leaves that an exact search for the k nearest scans, in that order."""
        point = self._one_query(x)
        with self._scope(self._read()) as scope:
            return tree.walk.as_cells(scope.tree, query.neighbors.visited_leaves(scope, point, as_count(k, "k")))

    def _one_query(self, x: Any) -> Floats:
        query, is_single = as_queries(x, self._layout)
        if not is_single:
            raise InvalidInputError(f"the query must be one point, of shape ({self.dim},), not {query.shape}")
        return query
