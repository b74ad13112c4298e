"""Directions: the distance is 1 - cosine, which is half the squared chord between unit vectors.

The tree keeps each vector and its unit vector, and splits and prunes on the second. Unit vectors may be rounded to
float32, so a leaf's rows are measured from the vectors themselves, and boxes are widened by what rounding can change.
"""

import math
from typing import Any, Self

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.jit.structs import Float64s, Lanes, Pointer, out_of_line, specialised
from kdstore.space.base import UNBOUNDED, Space, simd

LEAST_COORDINATE = 1e-150  # a vector needs one this large, or its squared length could underflow
_LEAST_SQUARE = LEAST_COORDINATE**2 / 2
_ROUNDING = 2.0**-23  # twice as far as float32 can move a unit vector


class Cosine(Space):
    embedded: int  # as many as `dim`

    splits_embedded = sums_squares = needs_direction = True

    @classmethod
    def of(cls, dim: int, dtype: np.dtype[Any], *traits: type[Space], **parameters: Any) -> Self:
        return super().of(dim, dtype, *traits, embedded=dim, **parameters)

    @classmethod
    def tree_dtype(cls, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype if dtype.kind == "f" else np.dtype(np.float32)

    def plain(self) -> Space:
        constants = {"scalar": self.scalar, "itemsize": self.itemsize, "splits_embedded": True}
        return specialised(Space, **constants)(dim=self.dim)

    @out_of_line
    def embed(self, point: Float64s) -> None:
        square = 0.0
        for axis in range(self.dim):
            square += point[axis] * point[axis]
        if not square >= _LEAST_SQUARE:
            raise InvalidInputError("a vector is zero")  # only a single call brings one
        inverse = 1 / math.sqrt(square)
        for axis in range(self.dim):
            point[self.dim + axis] = point[axis] * inverse

    def first_scanned_axis(self) -> int:
        return 0

    def to_points(self, coordinates: Pointer, stride: int, axes: int, point: Pointer) -> Lanes:
        """Take the same steps as `embed`, so that a vector is no distance from itself."""
        squares = total = simd.splat(0, point)
        for axis in range(axes):
            squares = self.accumulate(squares, self.values_at(coordinates + axis * stride, axis, point))
        inverses = 1 / simd.root(squares)
        for axis in range(axes):
            units = self.values_at(coordinates + axis * stride, axis, point) * inverses
            total = self.accumulate(total, point[axis] - units)
        return total

    def accumulate_roughly(self, total: Lanes, difference: Lanes) -> Lanes:
        return simd.multiply_add(difference, difference, total)

    def slack(self) -> float:
        return _ROUNDING if self.itemsize == 4 else 0.0

    def allow_for_rounding(self, reduced: Lanes, is_far: bool) -> Lanes:
        if self.itemsize == 8:
            return reduced
        chords = simd.maximum(simd.root(reduced) + (_ROUNDING if is_far else -_ROUNDING), 0.0)
        return chords * chords

    def to_distance(self, reduced: float) -> float:
        return min(reduced / 2, 2.0)

    def to_reduced(self, distance: float) -> float:
        return 2 * distance if distance < 2 else UNBOUNDED

    def to_length(self, reduced: float) -> float:
        return math.sqrt(reduced) + self.slack()

    def from_length(self, length: float) -> float:
        return length * length

    def clearance(self, margin: float, point: Float64s) -> float:
        return self.from_length(max(margin - self.slack(), 0.0))
