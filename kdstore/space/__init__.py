"""What a store measures. Each space checks points, embeds them in the tree, and gives distances."""

from functools import cache
from typing import Any

import numpy as np

from kdstore.space.base import Space as Space
from kdstore.space.geo import Geo
from kdstore.space.norms import Chebyshev, Euclidean, Manhattan, Minkowski

NAMED: dict[str, type[Space]] = {"euclidean": Euclidean, "manhattan": Manhattan, "chebyshev": Chebyshev, "geo": Geo}


@cache
def space_of(metric: str | float, dim: int, dtype: np.dtype[Any]) -> Space:
    """Return the space for a metric's name, or for a Minkowski power."""
    return NAMED[metric].of(dim, dtype) if isinstance(metric, str) else Minkowski.of(dim, dtype, p=metric)
