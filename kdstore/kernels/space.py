"""What a kernel is specialised by: the type of the tree's columns, and the metric."""

from functools import cache
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, models, register_model, unbox

# BOX measures how far a point lies outside a query box, so that a box is a ball of radius 0.
EUCLIDEAN, MANHATTAN, CHEBYSHEV, MINKOWSKI, GEO, BOX = range(6)
_METRICS = {"euclidean": EUCLIDEAN, "manhattan": MANHATTAN, "chebyshev": CHEBYSHEV, "geo": GEO, "box": BOX}


class SpaceType(types.Type):  # type: ignore[misc]
    def __init__(self, scalar: Any, metric: int) -> None:
        self.scalar, self.metric = scalar, metric
        super().__init__(f"Space_{scalar}_{metric}")


class Space:
    """In a kernel, all of these are constants but `p`, so the branches that do not apply are compiled away."""

    def __init__(self, dtype: np.dtype[Any], metric: str | float) -> None:
        self.scalar = dtype.type
        self.itemsize = dtype.itemsize
        self.metric = _METRICS[metric] if isinstance(metric, str) else MINKOWSKI
        self.p = self.handle = 0.0 if isinstance(metric, str) else metric
        self.numba_type = SpaceType(from_dtype(dtype), self.metric)


@cache
def space_of(dtype: np.dtype[Any], metric: str | float = "box") -> Space:
    """Kernels that measure no distance leave the metric out, and are shared by all metrics."""
    return Space(dtype, metric)


@register_model(SpaceType)
class _SpaceModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, space: SpaceType) -> None:
        super().__init__(manager, space, manager.lookup(types.float64).get_value_type())


@infer_getattr
class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = SpaceType

    def generic_resolve(self, space: SpaceType, name: str) -> Any:
        return {"scalar": types.NumberClass(space.scalar), "p": types.float64}.get(name, types.int64)


@lower_getattr_generic(SpaceType)
def _get_attribute(context: Any, builder: Any, space: SpaceType, p: Any, name: str) -> Any:
    constants = {"metric": space.metric, "itemsize": space.scalar.bitwidth // 8}
    if name in constants:
        return context.get_constant(types.int64, constants[name])
    return p if name == "p" else context.get_dummy_value()


@unbox(SpaceType)
def _unbox_space(space: SpaceType, p: Any, unboxer: Any) -> Any:
    return NativeValue(unboxer.pyapi.float_as_double(p))
