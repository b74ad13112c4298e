"""What a kernel is specialised by: the type of the tree's columns, and the metric."""

from functools import cache
from typing import Any

import numpy as np

from kdstore.jit.structs import Struct, specialised

# BOX measures how far a point lies outside a query box, so that a box is a ball of radius 0.
EUCLIDEAN, MANHATTAN, CHEBYSHEV, MINKOWSKI, GEO, BOX = range(6)
_METRICS = {"euclidean": EUCLIDEAN, "manhattan": MANHATTAN, "chebyshev": CHEBYSHEV, "geo": GEO, "box": BOX}


class Space(Struct):
    """In a kernel, all of these are constants but `p`, so the branches that do not apply are compiled away."""

    p: float
    is_frozen = True
    scalar, itemsize, metric = np.float64, 8, BOX


@cache
def space_of(dtype: np.dtype[Any], metric: str | float = "box") -> Space:
    """Kernels that measure no distance leave the metric out, and are shared by all metrics."""
    kind = _METRICS[metric] if isinstance(metric, str) else MINKOWSKI
    return specialised(Space, scalar=dtype.type, itemsize=dtype.itemsize, metric=kind)(
        0 if isinstance(metric, str) else metric
    )
