"""These estimators take no targets. They find neighbours, or turn samples into sparse graphs of them."""

from typing import Any, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from kdstore.inputs.arguments import as_choice, as_count
from kdstore.sklearn.base import Samples
from kdstore.sklearn.searches import MODES, InRadius, KNearest


class _Unsupervised(Samples):
    def fit(self, X: Any, y: Any = None) -> Self:
        self._forget()
        self._fill(self._validate(X), X)
        return self


class NearestNeighbors(KNearest, InRadius, _Unsupervised):
    """Finds the nearest samples, or those within a radius, as scikit-learn's does."""

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        metric: str | float = "minkowski",
        p: float = 2,
        dtype: Any = "float64",
        max_checks: int | None = None,
        directory: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.metric = metric
        self.p = p
        self.dtype = dtype
        self.max_checks = max_checks
        self.directory = directory
        self.n_jobs = n_jobs


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Unsupervised):  # type: ignore[misc]
    mode: str

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_

    def _check_parameters(self) -> None:
        super()._check_parameters()
        as_choice(self.mode, "mode", *MODES)


class KNeighborsTransformer(_Transformer, KNearest):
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

    def transform(self, X: Any) -> Any:
        # A fitted sample is its own nearest, at 0, so by scikit-learn's convention distances come with one more.
        k = as_count(self.n_neighbors, "n_neighbors") + (self.mode == "distance")
        return self.kneighbors_graph(X, k, self.mode)


class RadiusNeighborsTransformer(_Transformer, InRadius):
    """Turns samples into a sparse graph of those within a radius, with each row sorted by distance."""

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        metric: str | float = "minkowski",
        p: float = 2,
        dtype: Any = "float64",
        directory: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.mode = mode
        self.radius = radius
        self.metric = metric
        self.p = p
        self.dtype = dtype
        self.directory = directory
        self.n_jobs = n_jobs

    def transform(self, X: Any) -> Any:
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)
