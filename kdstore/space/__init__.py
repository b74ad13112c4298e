"""What a store measures. Each space checks points, embeds them in the tree, and gives distances."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from kdstore.space.base import Space as Space
from kdstore.space.cosine import Cosine
from kdstore.space.geo import Geo
from kdstore.space.norms import Chebyshev, Euclidean, Manhattan, Minkowski
from kdstore.space.periodic import Periodic
from kdstore.space.scaled import Scaled
from kdstore.space.sky import Sky

PerAxis = tuple[float, ...]  # empty for a setting that a store lacks

NORMS: dict[str, type[Space]] = {"euclidean": Euclidean, "manhattan": Manhattan, "chebyshev": Chebyshev}
NAMED: dict[str, type[Space]] = NORMS | {"geo": Geo, "sky": Sky, "cosine": Cosine}


def is_flat(metric: str | float) -> bool:
    """Tell whether the metric is a Minkowski distance, and so can have traits."""
    return metric in NORMS or not isinstance(metric, str)


@lru_cache(maxsize=256)
def space_of(
    metric: str | float, dim: int, dtype: np.dtype[Any], boxsize: PerAxis, scale: PerAxis, offset: PerAxis
) -> Space:
    """Return the space for a metric's name, or for a Minkowski power."""
    traits, parameters = list[type[Space]](), dict[str, Any]()
    if boxsize:
        traits, parameters = [Periodic], {"periods": np.array([size or math.inf for size in boxsize]).reshape(dim)}
    elif scale:
        traits, parameters = [Scaled], {"scales": np.reshape(scale, dim), "offsets": np.reshape(offset, dim)}
    if isinstance(metric, str):
        return NAMED[metric].of(dim, dtype, *traits, **parameters)
    return Minkowski.of(dim, dtype, *traits, p=metric, **parameters)
