"""Keeps an estimator's samples in a store, and puts its input in the store's terms."""

from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from kdstore.axes import SPHERES, named_axes, store_order
from kdstore.errors import InvalidInputError
from kdstore.inputs.arrays import as_array, column_names, names_in_each, require_no_unit
from kdstore.results import Array, Batch
from kdstore.store.reads import Reads
from kdstore.store.store import Store
from kdstore.store.temporary import is_temporary, temporary_store

_METRIC_ALIASES = {"l1": "manhattan", "cityblock": "manhattan", "l2": "euclidean", "infinity": "chebyshev"}


class Samples(BaseEstimator):  # type: ignore[misc]
    """`fit` makes a temporary store, so clones never meet and no user's store is replaced."""

    metric: str | float
    p: float
    dtype: Any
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

    def _check_parameters(self) -> None:
        """Refuse in `fit` what only a search would use. Each subclass adds its own."""

    def _fill(self, X: Array, given: Any, labels: Any = None) -> None:
        self._check_parameters()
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

    def _queries(self, view: Reads, X: Any) -> tuple[Array, dict[str, Any]]:
        """Return the points and the options of a search. Without X, each sample searches for the others."""
        options = {"workers": effective_n_jobs(self.n_jobs), **self._filters()}
        if X is not None:
            return self._as_points(self._validate(X, reset=False), X), options
        own_ids = self._sample_ids(view)
        return view.get(own_ids, payloads=False, fields=[]).points, {"exclude_each": own_ids, **options}


def _names_in(X: Any) -> tuple[Any, ...]:
    """Return the names of the columns of a frame, or of a list of named rows."""
    if not isinstance(X, (list, tuple)):
        return tuple(column_names(X, is_one_row=False))
    names = set(names_in_each(X))
    if len(names) > 1 and any(any(named_axes(each)) for each in names):
        raise InvalidInputError("the rows of X do not all name their coordinates alike: give them in one order")
    return names.pop() if len(names) == 1 else ()
