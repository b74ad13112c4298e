"""These scikit-learn estimators keep their samples in a store."""

from kdstore.extras import needing

with needing("sklearn"):
    from kdstore.sklearn.graphs import KNeighborsTransformer, NearestNeighbors, RadiusNeighborsTransformer
    from kdstore.sklearn.predictors import KNeighborsClassifier, KNeighborsRegressor

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "RadiusNeighborsTransformer",
]
