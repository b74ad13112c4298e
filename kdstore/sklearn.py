"""These scikit-learn estimators keep their samples in a store."""

from typing import Any, Self

import numpy as np

from kdstore.axes import SPHERES, named_axes, store_order
from kdstore.errors import InvalidInputError
from kdstore.extras import needing
from kdstore.inputs.arguments import as_choice, as_count, show
from kdstore.inputs.arrays import as_array, column_names, names_in_each, require_no_unit
from kdstore.inputs.reuse import reusable
from kdstore.results import Array, Batch, Floats, Ints, Neighbors
from kdstore.store.reads import Reads
from kdstore.store.store import Store
from kdstore.store.temporary import is_temporary, temporary_store

with needing("sklearn"):
    from joblib import effective_n_jobs
    from scipy.sparse import csr_array, csr_matrix
    from sklearn import get_config
    from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils.multiclass import check_classification_targets, unique_labels
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["KNeighborsClassifier", "KNeighborsTransformer"]

_MODES = ("distance", "connectivity")
_METRIC_ALIASES = {"l1": "manhattan", "cityblock": "manhattan", "l2": "euclidean", "infinity": "chebyshev"}


class _Neighbors(BaseEstimator):  # type: ignore[misc]
    """Finds neighbours. `fit` makes a temporary store, so clones never meet and no user's store is replaced."""

    n_neighbors: int
    metric: str | float
    p: float
    dtype: Any
    max_checks: int | None
    directory: Any
    n_jobs: int | None
    store_: Store
    _is_borrowed = False
    _where: Any = None  # the filter that a borrowed store's samples pass
    _swaps_columns = False  # whether `fit` saw longitude before latitude
    _fitted_columns: tuple[Any, ...] = ()  # scikit-learn records their names only if all are text

    @property
    def n_samples_fit_(self) -> int:
        return len(self.store_)

    def sample_ids(self) -> Array:
        """Return the ids of the samples, sorted. This is the order of the rows of a call without X."""
        check_is_fitted(self)
        return self._sample_ids(self.store_)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Return distances and ids, which after `fit` are row numbers. Without X, find each sample's nearest others."""
        check_is_fitted(self)
        with self.store_.snapshot() as view:
            found = self._search(view, X, self.n_neighbors if n_neighbors is None else n_neighbors)
        return found if return_distance else found.ids

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Any:
        """Return a sparse matrix with a row for each query and a column for each id.

        String ids cannot number columns, so there the columns are those of `sample_ids`.
        """
        as_choice(mode, "mode", *_MODES)
        check_is_fitted(self)
        with self.store_.snapshot() as view:
            distances, ids = self._search(view, X, self.n_neighbors if n_neighbors is None else n_neighbors)
            if view.id_type == "str":
                samples = self._sample_ids(view)
                ids, width = samples.searchsorted(ids), len(samples)
            else:
                width = self.store_.info()["next_id"]
        values = distances.ravel() if mode == "distance" else np.ones(ids.size)
        starts = np.arange(0, ids.size + 1, ids.shape[1])
        sparse = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
        graph = csr_matrix((values, ids.ravel(), starts), shape=(len(ids), width))
        return sparse(graph)  # by way of a matrix, which narrows the indices to the 32 bits that many solvers need

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "store_")

    def __getstate__(self) -> dict[str, Any]:
        """Pack a temporary store's records too, since it will be gone by the time that the pickle is read."""
        state = dict(super().__getstate__())
        if "store_" in state and is_temporary(self.store_):
            store = state.pop("store_")
            records = [Batch(batch.points, batch.ids, batch.labels) for batch in store.iter_box(payloads=False)]
            state["_packed"] = store._layout.settings, records
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_packed" in state:
            settings, records = state.pop("_packed")
            state["store_"] = temporary_store(state["directory"], **settings)
            state["store_"].load(records)
        super().__setstate__(state)

    def _forget(self) -> None:
        """Drop what was fitted, so that a failed `fit` does not leave old samples beside new attributes."""
        for name in ("store_", "_is_borrowed", "_where", "_swaps_columns", "_fitted_columns"):
            self.__dict__.pop(name, None)

    def _validate(self, X: Any, **options: Any) -> Any:
        """Refuse quantities first, since scikit-learn's validation drops their units."""
        require_no_unit(X, "X")
        # Converting a list refuses a unit on a row or a number. If it is not all numbers, scikit-learn says so.
        if isinstance(X, (list, tuple)) and (array := as_array(X, "X", "fiub")).dtype.kind in "fiub":
            X = array
        return validate_data(self, X, **options)

    def _fill(self, X: Array, given: Any, labels: Any = None) -> None:
        as_count(self.n_neighbors, "n_neighbors")
        if self.max_checks is not None:
            as_count(self.max_checks, "max_checks")
        metric = self.p if self.metric == "minkowski" else _METRIC_ALIASES.get(str(self.metric), self.metric)
        store = temporary_store(self.directory, dim=X.shape[1], dtype=self.dtype, metric=metric)
        names = self._fitted_columns = _names_in(given)
        self._swaps_columns = metric in SPHERES and bool(names) and store_order(names, 2, metric) != [0, 1]
        store.load(Batch(X[:, ::-1] if self._swaps_columns else X, labels=labels))
        self.store_ = store

    def _as_points(self, X: Array, given: Any) -> Array:
        """Put the columns of `X`, which is `given` after validation, in the order of the store's axes."""
        names = _names_in(given)
        # scikit-learn holds later input to the columns that `fit` saw, if they had names.
        if hasattr(self, "feature_names_in_") or names == self._fitted_columns or not any(named_axes(names)):
            return X[:, ::-1] if self._swaps_columns else X
        return X[:, store_order(names, self.store_.dim, self.store_.metric)]

    def _eligible_labels(self) -> list[Any] | None:
        return None

    def _filters(self) -> dict[str, Any]:
        """Return the options of a search that keep it to the records that are samples."""
        return {"labels": self._eligible_labels(), "where": self._where}

    def _sample_ids(self, view: Reads) -> Array:
        return np.sort(view.box(np.full(view.dim, -np.inf), np.full(view.dim, np.inf), **self._filters()))

    def _search(self, view: Reads, X: Any, n_neighbors: Any) -> Neighbors:
        k = as_count(n_neighbors, "n_neighbors")
        if X is None:
            own_ids = self._sample_ids(view)
            X = view.get(own_ids, payloads=False, fields=[]).points
        else:
            X, own_ids = self._as_points(self._validate(X, reset=False), X), None
        wanted = k + (own_ids is not None)
        workers = effective_n_jobs(self.n_jobs)
        distances, ids = view.nearest(
            X, min(wanted, len(view) + 1), max_checks=self.max_checks, workers=workers, **self._filters()
        )
        if (found := np.count_nonzero(ids[:1] != (None if view.id_type == "str" else -1))) < wanted:
            others = max(0, found - (own_ids is not None))
            raise InvalidInputError(f"n_neighbors is {k}, but there are only n_samples = {others} to choose from")
        if own_ids is None:
            return Neighbors(distances, ids)
        is_other = ids != own_ids[:, None]
        is_other[is_other.all(axis=1), -1] = False  # duplicates that come first have crowded the sample itself out
        return Neighbors(distances[is_other].reshape(-1, k), ids[is_other].reshape(-1, k))


class KNeighborsClassifier(ClassifierMixin, _Neighbors):  # type: ignore[misc]
    """Votes among the nearest samples, as scikit-learn's does. `partial_fit` adds samples without a rebuild."""

    classes_: Array

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Any = "uniform",
        metric: str | float = "minkowski",
        p: float = 2,
        dtype: Any = "float64",
        max_checks: int | None = None,
        directory: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.metric = metric
        self.p = p
        self.dtype = dtype
        self.max_checks = max_checks
        self.directory = directory
        self.n_jobs = n_jobs

    @classmethod
    def from_store(cls, store: Store, *, where: Any = None, **params: Any) -> Self:
        """Make a classifier of a store's labelled records, or of those that pass `where`.

        `partial_fit` adds to that store, and `fit` lets go of it.
        """
        if not isinstance(store, Store):
            raise InvalidInputError(f"from_store takes what kdstore.open returns, not {show(store)}")
        if fixed := sorted(params.keys() & {"metric", "p", "dtype"}):
            raise InvalidInputError(f"{fixed[0]} cannot be given: it is the store's")
        where = reusable(where, "where")
        labels = {label for batch in store.iter_box(payloads=False, where=where) for label in batch.labels} - {None}
        if not labels:
            passing = "" if where is None else f" that pass {show(where)}"
            raise InvalidInputError(f"{store.path} has no labelled records{passing}: insert some, or use fit")
        model = cls(metric=store.metric, dtype="float64" if store.scale else store.dtype.name, **params)
        model.store_, model._is_borrowed, model._where = store, True, where
        model.classes_, model.n_features_in_ = np.array(sorted(labels)), store.dim
        return model

    def fit(self, X: Any, y: Any) -> Self:
        self._forget()
        return self.partial_fit(X, y)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, ids: Any = None, fields: Any = None) -> Self:
        """Add samples, in one commit. New classes may turn up at any time; `classes` announces them early.

        After `from_store`, the new records may be given `ids` and `fields`. A store of string ids needs `ids`.
        """
        if not self._is_borrowed and not (ids is None and fields is None):
            raise InvalidInputError("ids and fields are for a store of your own: make the classifier with from_store")
        is_first = not self.__sklearn_is_fitted__()
        _require_weights(self.weights)
        samples, y = self._validate(X, y=y, reset=is_first)
        check_classification_targets(y)
        known = np.unique(y)
        if classes is not None:
            if strays := set(known.tolist()).difference(np.asarray(classes).tolist()):
                raise InvalidInputError(f"y has {show(min(strays))}, which is not in classes")
            known = np.unique(classes)
        if not is_first:
            unique_labels(self.classes_, known)  # refuses a mix of text and numbers
            known = np.union1d(self.classes_, known)
        # scikit-learn also takes bools and whole floats for classes.
        labels = y.astype(np.int64) if y.dtype.kind in "bf" else y
        if is_first:
            self._fill(samples, X, labels)
        else:
            self.store_.load(Batch(self._as_points(samples, X), ids, labels, fields=fields))
        self.classes_ = known
        return self

    def predict(self, X: Any) -> Array:
        """Return each query's class. A tie goes to the first in `classes_`, as in scikit-learn but not `classify`."""
        places, weights = self._ballots(X)
        winners = np.empty(len(places), np.int64)
        step = max(1, 2**22 // len(self.classes_))  # a whole table of queries by classes may not fit
        for start in range(0, len(places), step):
            part = slice(start, start + step)
            winners[part] = self._tally(places[part], weights[part]).argmax(axis=1)
        return self.classes_[winners]

    def predict_proba(self, X: Any) -> Floats:
        """Return each class's share of the vote, in the order of `classes_`."""
        votes = self._tally(*self._ballots(X))
        votes /= votes.sum(axis=1, keepdims=True)
        return votes

    def _eligible_labels(self) -> list[Any] | None:
        """List the labels that may vote. A user's store may have unlabelled records, or labels not in `classes_`."""
        if not self._is_borrowed:
            return None
        return [label if isinstance(label, str) else int(label) for label in self.classes_.tolist()]

    def _ballots(self, X: Any) -> tuple[Ints, Floats]:
        """Return, for each neighbour, its class's place in `classes_` and the weight of its vote."""
        check_is_fitted(self)
        with self.store_.snapshot() as view:
            distances, ids = self._search(view, X, self.n_neighbors)
            labels = view.get(ids, payloads=False, fields=[]).labels
        place_of = {label: place for place, label in enumerate(self.classes_.tolist())}
        places = np.fromiter(map(place_of.__getitem__, labels), np.int64, ids.size).reshape(ids.shape)
        return places, _weigh(distances, self.weights)

    def _tally(self, places: Ints, weights: Floats) -> Floats:
        queries, classes = len(places), len(self.classes_)
        bins = places + classes * np.arange(queries)[:, None]
        votes = np.bincount(bins.ravel(), weights.ravel(), queries * classes)
        return votes.astype(np.float64, copy=False).reshape(queries, classes)


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Neighbors):  # type: ignore[misc]
    """Turns samples into a sparse graph of their neighbours, for estimators with `metric="precomputed"`."""

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        metric: str | float = "minkowski",
        p: float = 2,
        dtype: Any = "float64",
        max_checks: int | None = None,
        directory: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.p = p
        self.dtype = dtype
        self.max_checks = max_checks
        self.directory = directory
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None) -> Self:
        self._forget()
        as_choice(self.mode, "mode", *_MODES)
        self._fill(self._validate(X), X)
        self._n_features_out = self.n_samples_fit_
        return self

    def transform(self, X: Any) -> Any:
        # A fitted sample is its own nearest, at 0, so by scikit-learn's convention distances come with one more.
        k = as_count(self.n_neighbors, "n_neighbors") + (self.mode == "distance")
        return self.kneighbors_graph(X, k, self.mode)


def _weigh(distances: Floats, weights: Any) -> Floats:
    _require_weights(weights)
    if callable(weights):
        given = np.asarray(weights(distances), np.float64)
        if given.shape != distances.shape or not (np.isfinite(given).all() and (given.sum(axis=1) > 0).all()):
            raise InvalidInputError(
                "weights must return a finite weight for each distance, and not only zeros in a row"
            )
        return given
    if weights != "distance":
        return np.ones_like(distances)
    # Samples at the query itself outweigh all others.
    is_exact = distances == 0
    inverse: Floats = is_exact.astype(np.float64)
    np.divide(1, distances, out=inverse, where=~is_exact[:, :1])
    return inverse


def _require_weights(weights: Any) -> None:
    if not callable(weights) and weights not in ("uniform", "distance", None):
        raise InvalidInputError(f"weights must be 'uniform', 'distance' or a function, not {show(weights)}")


def _names_in(X: Any) -> tuple[Any, ...]:
    """Return the names of the columns of a frame, or of a list of named rows."""
    if not isinstance(X, (list, tuple)):
        return tuple(column_names(X, is_one_row=False))
    names = set(names_in_each(X))
    if len(names) > 1 and any(any(named_axes(each)) for each in names):
        raise InvalidInputError("the rows of X do not all name their coordinates alike: give them in one order")
    return names.pop() if len(names) == 1 else ()
