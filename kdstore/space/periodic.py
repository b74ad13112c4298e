"""A periodic box, as a trait of any flat space: the distance on an axis is the shorter way round.

Stored coordinates run from 0 to just below the period. An axis that does not wrap has an infinite period.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.jit.structs import Float64s, Lanes, Pointer
from kdstore.results import Array, Floats
from kdstore.space.base import GREATEST_COORDINATE, Box, Circle, Space, Verdict, simd

MOST_SEAMS = 12  # that one box may cross, since each doubles its pieces
_ROUNDING = 2.0**-51  # of the period: more than the way round can lose


class Periodic(Space):
    wraps = True

    def circles(self) -> dict[int, Circle]:
        return {axis: (0.0, period) for axis, period in enumerate(self.periods.tolist()) if period < math.inf}

    def wrap(self, points: Floats) -> None:
        if len(points) and points.min() >= 0 and points.max() < self.periods.min():
            return
        for axis, (_, period) in self.circles().items():
            values = points[:, axis]
            outside = np.flatnonzero((values < 0) | (values >= period))
            values[outside] = values[outside] % period % period  # the first can round up to the period

    def to_stored(self, points: Array, dtype: np.dtype[Any]) -> Array:
        stored = np.ascontiguousarray(points, dtype)
        if dtype != np.float64:
            stored[(stored >= self.periods) & (self.periods < math.inf)] = 0  # rounding can reach the period
        return stored

    def judge_boxes(self, lower: Floats, upper: Floats) -> Iterator[Verdict]:
        yield lower <= upper, lower, "lo", "it is above hi; to cross the seam, give lo below 0 or hi above boxsize"
        is_straight = self.periods == math.inf
        rule = "an infinite edge stands for the seam, and the box's other one lies beyond that"
        yield is_straight | _is_clear(lower, upper, self.periods), lower, "lo", rule

    def is_plain_box(self, lower: Any, upper: Any) -> Any:
        is_plain = lower[0] <= upper[0]
        for axis in range(self.dim):
            is_inside = (self.periods[axis] == math.inf) | ((lower[axis] >= 0) & (upper[axis] < self.periods[axis]))
            is_plain = is_plain & is_inside & (lower[axis] <= upper[axis])
        return is_plain

    def pieces_of(self, lower: list[float], upper: list[float]) -> list[list[float]]:
        spans = list(map(_spans, lower, upper, self.periods.tolist()))
        if (seams := sum(len(each) > 1 for each in spans)) > MOST_SEAMS:
            raise InvalidInputError(f"a box may cross the seams of {MOST_SEAMS} axes, and this one crosses {seams}")
        return [[span[side] for side in (0, 1) for span in piece] for piece in product(*spans)]

    def is_stored_coordinate(self, axis: int, value: float) -> bool:
        period = self.periods[axis]
        return abs(value) <= GREATEST_COORDINATE if period == math.inf else 0 <= value < period

    def focus(self, point: Float64s, radius: float) -> None:
        """Note whether a way round can matter. If none can, none is worked out."""
        point[self.dim] = self.to_seams(point) <= radius

    def to_seams(self, point: Float64s) -> float:
        """Return a distance that every way round is longer than."""
        least = math.inf
        for axis in range(self.dim):
            period = self.periods[axis]
            if period < math.inf:
                least = min(least, min(point[axis], period - point[axis]) - period * _ROUNDING)
        return least

    def to_points(self, coordinates: Pointer, stride: int, axes: int, point: Pointer) -> Lanes:
        if not point[self.dim]:
            return self.straight_to_points(coordinates, stride, axes, point)
        total = simd.splat(0, point)
        for axis in range(axes):
            straight = simd.absolute(point[axis] - self.values_at(coordinates + axis * stride, axis, point))
            total = self.accumulate(total, simd.minimum(straight, self.periods[axis] - straight))
        return total

    def gaps(self, lows: Pointer, highs: Pointer, point: Pointer, axis: int) -> Lanes:
        if not point[self.dim]:
            return self.straight_gaps(lows, highs, point, axis)
        # The way round comes to the other end of the interval first.
        way_round = self.periods[axis] - self.straight_gaps(highs, lows, point, axis)
        return simd.minimum(self.straight_gaps(lows, highs, point, axis), way_round)

    def gap(self, box: Box, point: Float64s, axis: int) -> float:
        way_round = self.periods[axis] - self.straight_gap((box[1], box[0], box[2]), point, axis)
        return float(min(self.straight_gap(box, point, axis), way_round))

    def clearance(self, margin: float, point: Float64s) -> float:
        # The other side of a seam is in no neighbouring cell.
        return self.to_reduced(max(min(margin, self.to_seams(point)), 0.0))


def _is_clear(low: Any, high: Any, period: Any) -> Any:
    """Tell whether the edges are clear. An infinite one is the seam, so the other may not pass that."""
    return ((low > -math.inf) | (high >= 0)) & ((high < math.inf) | (low < period))


def _spans(low: float, high: float, period: float) -> list[tuple[float, float]]:
    """Return the ranges of stored coordinates that lie between two edges; none if those are not sound."""
    if not low <= high or period == math.inf:
        return [(low, high)] * (low <= high)
    if not _is_clear(low, high, period):
        return []
    last = math.nextafter(period, 0)
    low, high = 0.0 if low == -math.inf else low, last if high == math.inf else high
    start, stop = low % period % period, high % period % period
    # Rounding can make the edges of a box that goes nearly all the way round meet or pass each other.
    if high - low >= period or (start <= stop and high - low > stop - start + period / 2):
        return [(0.0, last)]
    return [(start, stop)] if start <= stop else [(start, last), (0.0, stop)]
