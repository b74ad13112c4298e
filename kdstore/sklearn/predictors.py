"""These estimators predict a class or a value from those of the nearest samples."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted

from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import show
from kdstore.inputs.reuse import reusable
from kdstore.results import Array, Batch, Floats, Ints
from kdstore.sklearn.searches import KNearest
from kdstore.store.store import Store


class _Weighted(KNearest):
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


class KNeighborsClassifier(ClassifierMixin, _Weighted):  # type: ignore[misc]
    """Votes among the nearest samples, as scikit-learn's does. `partial_fit` adds samples without a rebuild."""

    classes_: Array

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
            distances, ids = self._nearest(view, X)
            labels = view.get(ids, payloads=False, fields=[]).labels
        place_of = {label: place for place, label in enumerate(self.classes_.tolist())}
        places = np.fromiter(map(place_of.__getitem__, labels), np.int64, ids.size).reshape(ids.shape)
        return places, _weigh(distances, self.weights)

    def _tally(self, places: Ints, weights: Floats) -> Floats:
        queries, classes = len(places), len(self.classes_)
        bins = places + classes * np.arange(queries)[:, None]
        votes = np.bincount(bins.ravel(), weights.ravel(), queries * classes)
        return votes.astype(np.float64, copy=False).reshape(queries, classes)


class KNeighborsRegressor(RegressorMixin, MultiOutputMixin, _Weighted):  # type: ignore[misc]
    """Predicts the mean of the nearest samples' targets, as scikit-learn's does. The targets stay in RAM."""

    def fit(self, X: Any, y: Any) -> Self:
        self._forget()
        _require_weights(self.weights)
        samples, targets = self._validate(X, y=y, multi_output=True, y_numeric=True)
        self._targets = np.array(targets, np.float64)
        self._fill(samples, X)
        return self

    def predict(self, X: Any) -> Floats:
        distances, ids = self.kneighbors(X)
        weights = _weigh(distances, self.weights)
        sums: Floats = np.einsum("qk,qk...->q...", weights, self._targets[ids])
        return (sums.T / weights.sum(axis=1)).T  # type: ignore[no-any-return]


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
