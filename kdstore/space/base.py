"""What every space does, and how a flat one does it. Nothing in this package imports Numba until it is compiled.

Searches compare *reduced* distances: the sum or maximum over the axes, before any root or arcsine. Points and boxes go
through the same operations in the same order, and rounding keeps order, so a box is never farther than a point in it.
"""

import math
import sys
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from kdstore.jit.structs import Float64s, Int32s, Lanes, Pointer, Struct, out_of_line, specialised
from kdstore.lazy import DeferredModule
from kdstore.results import Array, Floats, Ints

if TYPE_CHECKING:
    from kdstore.jit import simd as simd
else:
    simd = DeferredModule("kdstore.jit.simd")

# Which rows pass a check, the values to show for one that fails, what they are, and the rule.
Verdict = tuple[Array, Array, str, str]
# The lower and upper corner on the first axis, and how far on the next axis lies. Further boxes follow the first.
Box = tuple[Pointer, Pointer, int]
Circle = tuple[float, float]  # where the stored coordinates of an axis that wraps start, and how long it is

UNBOUNDED = sys.float_info.max  # stands for "no bound", so that infinity can stand for "no point"
GREATEST_COORDINATE = 1e150  # beyond it, a sum of squares could overflow
_USUAL_DIMS = 2, 3  # get kernels of their own, with the loops over the axes unrolled
_EPSILON, SMALLEST_FLOAT = sys.float_info.epsilon, math.ulp(0.0)
_GREATEST_FLOAT32 = float(np.finfo(np.float32).max)


class Space(Struct):
    """A subclass overrides what differs. Kernels that measure nothing take this class itself, and so serve them all."""

    dim: int
    # A number for each axis, in a space that has the trait for it. A trait cannot bring fields of its own.
    periods: Float64s
    scales: Float64s
    offsets: Float64s

    is_frozen = True
    scalar: ClassVar[Any] = np.float64  # the type of the tree's coordinates
    itemsize = 8
    fixed_dim = 0  # the only `dim` that it takes, if any
    embedded = 0  # how many coordinates the tree adds to a point's own. If there are any, only they are measured.
    splits_embedded = False  # whether the tree splits on those, and not on the point's own
    wraps = False  # whether a place can have several coordinates, so that `wrap` and `split_boxes` have work to do
    latitude_axis = -1  # on a sphere
    is_scaled = False  # whether stored coordinates are whole numbers of steps
    is_costly = False  # whether measuring an axis is more than a few instructions, or needs floats
    sums_squares = False
    needs_direction = False  # whether a point cannot be zero

    # What Python calls.

    @classmethod
    def of(cls, dim: int, dtype: np.dtype[Any], *traits: "type[Space]", **parameters: Any) -> Self:
        """Make the space of a store. A trait, such as `Periodic`, changes how any metric reads coordinates."""
        dtype = cls.tree_dtype(dtype)
        is_unrolled = dim in _USUAL_DIMS and not (cls is Space or cls.is_costly)
        constants = {"scalar": dtype.type, "itemsize": dtype.itemsize} | ({"dim": dim} if is_unrolled else {})
        return specialised(cls, *traits, **constants)(dim=dim, **parameters)

    @classmethod
    def tree_dtype(cls, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype

    @classmethod
    def objection_to(cls, dim: int, dtype: Any) -> str | None:
        """Say why a store in this space cannot have these settings, if it cannot. `dtype` may be None."""
        return None

    def plain(self) -> "Space":
        """Return the space for kernels that measure nothing."""
        return Space.of(self.dim, np.dtype(self.scalar))

    def limits(self, dtype: np.dtype[Any]) -> tuple[list[float], list[float]]:
        """Return the least and the greatest coordinate for a dtype, for each axis or once for all."""
        greatest = _GREATEST_FLOAT32 if dtype.char == "f" else GREATEST_COORDINATE
        return [-greatest], [greatest]

    def rule_on_limits(self, dtype: np.dtype[Any]) -> str:
        return f"coordinates must be within ±{self.limits(dtype)[1][0]:.3g}, or distances could overflow"

    def circles(self) -> dict[int, Circle]:
        """Describe each axis that wraps."""
        return {}

    def wrap(self, points: Floats) -> None:
        """Give points that are within the limits the coordinates that they are stored under, in place."""

    def to_stored(self, points: Array, dtype: np.dtype[Any]) -> Array:
        """Round wrapped points to the store's dtype."""
        return np.ascontiguousarray(points, dtype)

    def to_given(self, stored: Array) -> Array:
        """Return stored points as callers get them."""
        return stored

    def as_if_stored(self, points: Floats, dtype: np.dtype[Any]) -> Array:
        """Return the places that wrapped points would have in a store. One that it could not hold finds nothing."""
        with np.errstate(over="ignore"):
            return self.to_stored(points, dtype) if dtype.char == "f" else points

    def judge_boxes(self, lower: Floats, upper: Floats) -> Iterator[Verdict]:
        """Make each check on boxes that have no NaN, to say why one is not sound."""
        yield lower <= upper, lower, "lo", "it is above hi"

    def is_plain_box(self, lower: Any, upper: Any) -> Any:
        """Tell whether a box needs no splitting. A corner has a number, or an array, for each axis."""
        return True

    def split_boxes(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats, Ints | None] | None:
        """Cut boxes into pieces that do not overlap, and that stored points can be compared with axis by axis.

        Returns their corners, and offsets unless nothing was cut: box i has the pieces `offsets[i]:offsets[i + 1]`.
        Returns None if a box is not sound.
        """
        if not self.wraps:
            return (lower, upper, None) if (lower <= upper).all() else None
        dim = self.dim
        if len(lower) == 1:
            # For one box, NumPy's overhead would be most of the query.
            pieces = np.array(self.pieces_of(lower[0].tolist(), upper[0].tolist()))
            return (pieces[:, :dim].copy(), pieces[:, dim:].copy(), np.array([0, len(pieces)])) if len(pieces) else None
        is_cut = ~self.is_plain_box(lower.T, upper.T)
        cuts = list(map(self.pieces_of, lower[is_cut].tolist(), upper[is_cut].tolist()))
        if not (cuts and all(cuts)):
            return None if cuts else (lower, upper, None)
        sizes = np.ones(len(lower), np.int64)
        sizes[is_cut] = list(map(len, cuts))
        lower, upper, is_piece = lower.repeat(sizes, axis=0), upper.repeat(sizes, axis=0), is_cut.repeat(sizes)
        pieces = np.array(list(chain.from_iterable(cuts)))
        lower[is_piece], upper[is_piece] = pieces[:, :dim], pieces[:, dim:]
        return lower, upper, np.append(0, sizes.cumsum())

    def pieces_of(self, lower: list[float], upper: list[float]) -> list[list[float]]:
        """Return both corners of each piece of one box, in a space that wraps; none if the box is not sound."""
        raise NotImplementedError

    # What kernels call.

    def is_stored_coordinate(self, axis: int, value: float) -> bool:
        return abs(value) <= GREATEST_COORDINATE

    def embed(self, point: Float64s) -> None:
        """Write the embedded coordinates after the point's own."""

    def focus(self, point: Float64s, radius: float) -> None:
        """Note that only distances within a radius of the query matter. The note goes after its coordinates."""

    def measured_axes(self) -> tuple[int, int]:
        """Return the first of the tree's coordinates that distances come from, and how many they are."""
        return (self.dim, self.embedded) if self.embedded else (0, self.dim)

    def first_scanned_axis(self) -> int:
        """Return the first of a leaf's coordinates that `to_points` reads."""
        return self.measured_axes()[0]

    def first_split_axis(self) -> int:
        """Return the tree's coordinate that a split calls axis 0."""
        return self.dim * self.splits_embedded

    def value_of(self, stored: float, axis: int) -> float:
        """Return what a stored coordinate stands for."""
        return float(stored)

    def values_at(self, stored: Pointer, axis: int, like: Pointer) -> Lanes:
        """Return the same for 16 of them, as the type that `like` points to."""
        return simd.convert(simd.load(stored), like)

    def accumulate(self, total: Lanes, difference: Lanes) -> Lanes:
        """Add one axis to some reduced distances."""
        return total + difference * difference

    def accumulate_roughly(self, total: Lanes, difference: Lanes) -> Lanes:
        return self.accumulate(total, difference)

    def to_points(self, coordinates: Pointer, stride: int, axes: int, point: Pointer) -> Lanes:
        """Return the reduced distances to 16 points. The type of `point` is that of the arithmetic."""
        return self.straight_to_points(coordinates, stride, axes, point)

    def straight_to_points(self, coordinates: Pointer, stride: int, axes: int, point: Pointer) -> Lanes:
        total = simd.splat(0, point)
        for axis in range(axes):
            total = self.accumulate(total, point[axis] - self.values_at(coordinates + axis * stride, axis, point))
        return total

    def to_boxes(self, lows: Pointer, highs: Pointer, stride: int, axes: int, point: Pointer) -> Lanes:
        """Return the reduced distances to 16 boxes; with `lows` and `highs` swapped, to their far corners."""
        total = simd.splat(0, point)
        for axis in range(axes):
            total = self.accumulate(total, self.gaps(lows + axis * stride, highs + axis * stride, point, axis))
        return total

    def straight_gaps(self, lows: Pointer, highs: Pointer, point: Pointer, axis: int) -> Lanes:
        """Return how far a point's coordinate lies outside each of 16 intervals."""
        value = point[axis]
        above = simd.maximum(value, self.values_at(lows, axis, point)) - value
        return simd.maximum(above, value - self.values_at(highs, axis, point))

    def gaps(self, lows: Pointer, highs: Pointer, point: Pointer, axis: int) -> Lanes:
        return self.straight_gaps(lows, highs, point, axis)

    def slack(self) -> float:
        """Return how far the tree's measured coordinates may be from the exact ones."""
        return 0.0

    def add_gap(self, total: float, gap: float, is_far: bool) -> float:
        """Add one axis to the least or the greatest reduced distance between two boxes."""
        return total + gap * gap

    def allow_for_rounding(self, reduced: Lanes, is_far: bool) -> Lanes:
        """Widen what `to_boxes` gave, where boxes are rounded and points are measured exactly."""
        return reduced

    def greater(self, left: float, right: float) -> float:
        """Return the greater in one instruction, where `max` spends several on NaN."""
        return left if left > right else right

    def straight_gap(self, box: Box, point: Float64s, axis: int) -> float:
        """Return what `straight_gaps` does, for one box. A point is given as both corners of a box."""
        lows, highs, stride = box
        above = self.value_of(lows[axis * stride], axis) - point[axis]
        if lows == highs:
            return float(abs(above))
        return self.greater(self.greater(above, point[axis] - self.value_of(highs[axis * stride], axis)), 0.0)

    def gap(self, box: Box, point: Float64s, axis: int) -> float:
        return self.straight_gap(box, point, axis)

    def to_distance(self, reduced: float) -> float:
        return reduced

    def to_distances(self, values: Float64s, count: int) -> None:
        """Apply `to_distance` in place. It may also change the rest of the last vector."""
        for i in range(count):
            values[i] = self.to_distance(values[i])

    def to_reduced(self, distance: float) -> float:
        """Undo `to_distance`, up to rounding."""
        return distance

    def to_length(self, reduced: float) -> float:
        """Return a bound on the norm of the difference between the measured coordinates, as the tree has them."""
        return self.to_distance(reduced)

    def from_length(self, length: float) -> float:
        return self.to_reduced(length)

    def clearance(self, margin: float, point: Float64s) -> float:
        """Return a reduced distance below that to any point which differs from this one by `margin` on some axis."""
        return self.to_reduced(max(margin, 0.0))

    @out_of_line
    def reach_of(self, radius: float) -> float:
        """Return exactly the greatest reduced distance within `radius`, by bisection from a close guess."""
        guess = self.to_reduced(radius)
        if guess >= UNBOUNDED / 2 or radius == 0:
            return UNBOUNDED if radius else 0.0
        inside, outside, step = guess, guess, max(guess * _EPSILON, SMALLEST_FLOAT)
        while self.to_distance(inside) > radius:
            inside, outside, step = max(inside - step, 0.0), inside, 2 * step
        while outside < UNBOUNDED and self.to_distance(outside) <= radius:
            inside, outside, step = outside, outside + step, 2 * step
        middle = inside + (outside - inside) / 2
        while inside < middle < outside:
            inside, outside = (middle, outside) if self.to_distance(middle) <= radius else (inside, middle)
            middle = inside + (outside - inside) / 2
        return inside

    # In a space whose reduced distances cannot always give the distance, they only pick candidates: see `powers.py`.

    def is_approximate_at(self, distance: float) -> bool:
        """Tell whether reduced distances near this one may be in another order than the distances themselves."""
        return False

    def may_lose_sums(self, coordinate: float) -> bool:
        """Tell whether a reduced distance from a point with this coordinate could underflow or overflow."""
        return False

    def mend_boxes(self, boxes: Box, point: Float64s, sums: Float64s, count: int, limit: float) -> bool:
        """Replace the lost sums that could matter against `limit`, and tell whether there were any."""
        return False

    def mend_rows(self, rows: Box, point: Float64s, sums: Float64s, count: int, limit: float, least: Lanes) -> bool:
        return False

    def needs_refining(self, has_lost_sums: bool) -> bool:
        """Tell whether a leaf's distances must come from `refine`, and not from `to_distance`."""
        return False

    def refine(self, rows: Box, point: Float64s, sums: Float64s, chosen: Int32s, count: int, out: Float64s) -> None:
        """Write the distances of the chosen rows."""

    def least_distance_in(self, box: Box, point: Float64s, reduced: float) -> float:
        """Return a distance that no point in the box is nearer than."""
        return self.to_distance(reduced)

    def is_heap_within(self, box: Box, point: Float64s, reduced: float, radius: float) -> bool:
        """Tell whether the box is a single point, and that point within the radius."""
        return False
