"""These are the two searches that estimators offer: for the k nearest samples, and for those within a radius."""

import sys
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from sklearn import get_config
from sklearn.utils.validation import check_is_fitted

from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import as_choice, as_count, as_distance
from kdstore.results import Array, Groups, Ints, Neighbors
from kdstore.sklearn.base import Samples
from kdstore.store.reads import Reads

MODES = ("distance", "connectivity")


class _Graphs(Samples):
    def _graph(self, view: Reads, found: Groups, mode: str) -> Any:
        """Make a sparse matrix with a row for each query and a column for each id."""
        if view.id_type == "str":
            samples = self._sample_ids(view)
            columns, width = samples.searchsorted(found.ids), len(samples)
        else:
            columns, width = found.ids, self.store_.info()["next_id"]
        values = found.distances if mode == "distance" else np.ones(len(columns))
        sparse = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
        graph = csr_matrix((values, columns, found.offsets), shape=(len(found), width))
        return sparse(graph)  # by way of a matrix, which narrows the indices to the 32 bits that many solvers need


class KNearest(_Graphs):
    n_neighbors: int
    max_checks: int | None

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Return distances and ids, which after `fit` are row numbers. Without X, find each sample's nearest others."""
        check_is_fitted(self)
        with self.store_.snapshot() as view:
            found = self._nearest(view, X, n_neighbors)
        return found if return_distance else found.ids

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """Return a sparse matrix with a row for each query and a column for each id.

        String ids cannot number columns, so there the columns are those of `sample_ids`.
        """
        as_choice(mode, "mode", *MODES)
        check_is_fitted(self)
        with self.store_.snapshot() as view:
            distances, ids = self._nearest(view, X, n_neighbors)
            offsets = np.arange(0, ids.size + 1, ids.shape[1])
            return self._graph(view, Groups(ids.ravel(), offsets, distances.ravel()), mode)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.n_neighbors is not None:
            as_count(self.n_neighbors, "n_neighbors")
        if self.max_checks is not None:
            as_count(self.max_checks, "max_checks")

    def _nearest(self, view: Reads, X: Any, n_neighbors: Any = None) -> Neighbors:
        k = as_count(self.n_neighbors if n_neighbors is None else n_neighbors, "n_neighbors")
        points, options = self._queries(view, X)
        found = view.nearest(points, min(k, len(view) + 1), max_checks=self.max_checks, **options)
        if (count := np.count_nonzero(found.ids[:1] != (None if view.id_type == "str" else -1))) < k:
            raise InvalidInputError(f"n_neighbors is {k}, but there are only n_samples = {count} to choose from")
        return found


class InRadius(_Graphs):
    radius: float

    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """Return an array of distances and one of ids for each query. Without X, find the others near each sample."""
        check_is_fitted(self)
        with self.store_.snapshot() as view:
            found = self._within(view, X, radius, sort_results)
        ids = _ragged(found.ids, found.offsets)
        return Neighbors(_ragged(found.distances, found.offsets), ids) if return_distance else ids

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """Return a sparse matrix with a row for each query and a column for each sample."""
        as_choice(mode, "mode", *MODES)
        check_is_fitted(self)
        with self.store_.snapshot() as view:
            return self._graph(view, self._within(view, X, radius, sort_results), mode)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.radius is not None:
            as_distance(self.radius, "radius", may_be_infinite=True)

    def _within(self, view: Reads, X: Any, radius: Any, sort: bool) -> Groups:
        points, options = self._queries(view, X)
        radius = self.radius if radius is None else radius
        radius = sys.float_info.max if isinstance(radius, float) and radius == np.inf else radius
        found: Groups = view.within(points, radius, sort=sort, **options)
        return found


def _ragged(values: Any, offsets: Ints) -> Array:
    return np.fromiter((values[start:stop] for start, stop in pairwise(offsets.tolist())), object, len(offsets) - 1)
