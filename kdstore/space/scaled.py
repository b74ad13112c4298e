"""Fixed-point storage, as a trait of any flat space: a stored int32 n stands for `n * scale + offset`.

Kernels work that out just as NumPy does, with two roundings, so answers are those of the coordinates that callers get.
Splits hold such coordinates, and leaves and boxes hold n.
"""

import math
from typing import Any

import numpy as np

from kdstore.jit.structs import Lanes, Pointer
from kdstore.results import Array, Floats
from kdstore.space.base import GREATEST_COORDINATE, Space, simd

_LEAST_STEPS, _MOST_STEPS = -(2**31), 2**31 - 1
_FLOATS_A_STEP = 16  # so that a coordinate, and one half-way between two, always lead back to their steps
_LEAST_SCALE = 1e-100


class Scaled(Space):
    is_scaled = True

    def plain(self) -> Space:
        return Scaled.of(self.dim, np.dtype(self.scalar), scales=self.scales, offsets=self.offsets)

    def limits(self, dtype: np.dtype[Any]) -> tuple[list[float], list[float]]:
        if dtype.kind == "f":
            return Space.limits(self, dtype)
        lows, highs = self.to_given(np.array([[_LEAST_STEPS], [_MOST_STEPS]])).tolist()
        return lows, highs

    def rule_on_limits(self, dtype: np.dtype[Any]) -> str:
        if dtype.kind == "f":
            return Space.rule_on_limits(self, dtype)
        return "int32 reaches only 2**31 steps of the store's scale from its offset; use a larger scale, or float64"

    def to_stored(self, points: Array, dtype: np.dtype[Any]) -> Array:
        with np.errstate(invalid="ignore"):  # a write that keeps a record's point has zeros in its place
            return self._steps_to(points).astype(dtype)

    def to_given(self, stored: Array) -> Array:
        points: Array = stored * self.scales
        points += self.offsets
        return points

    def as_if_stored(self, points: Floats, dtype: np.dtype[Any]) -> Array:
        return self.to_given(self._steps_to(points))

    def _steps_to(self, points: Array) -> Array:
        steps = np.subtract(points, self.offsets, order="C")
        steps /= self.scales
        return np.rint(steps, out=steps)

    def value_of(self, stored: float, axis: int) -> float:
        return float(stored * self.scales[axis] + self.offsets[axis])

    def values_at(self, stored: Pointer, axis: int, like: Pointer) -> Lanes:
        return simd.convert(simd.load(stored), like) * self.scales[axis] + self.offsets[axis]


def objection_to_grid(scale: float, offset: float) -> str | None:
    """Say why an axis cannot have this scale and offset, if it cannot."""
    if not scale >= _LEAST_SCALE:
        return f"scale must be at least {_LEAST_SCALE:g}, not {scale:g}"
    if not (reach := abs(offset) - _LEAST_STEPS * scale) <= GREATEST_COORDINATE:
        return f"with scale {scale:g} and offset {offset:g}, coordinates would pass ±{GREATEST_COORDINATE:g}"
    if scale < _FLOATS_A_STEP * math.ulp(reach):
        return f"scale {scale:g} is too fine for float64 to tell its steps apart at offset {offset:g}"
    return None
