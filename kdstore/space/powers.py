"""Distances that a sum of powers cannot give, and that are worked out from the coordinates.

The sum underflows for small differences, and with a Minkowski power it can overflow. Its root is not exact either:
the fifth root of 5**5 comes out above 5. The reduced distance of a *lost* sum lies below or above all true sums, and
keeps order only up to rounding.
"""

import math

from kdstore.jit.structs import Float64s, Int32s, Lanes, out_of_line
from kdstore.space.base import SMALLEST_FLOAT, Box, Space, simd

# A sum of powers between these has lost nothing to underflow or overflow.
LEAST_SUM, GREATEST_SUM = 2.0**-900, 2.0**900
# The relative error of a distance is about half of this at worst, even in 4,096 dimensions.
ERROR = 2.0**-40
# Far more than the rounding of a subnormal distance, which adding this makes relatively small.
_SUBNORMAL_MARGIN = 2.0**-1030


class PowerSum(Space):
    """A space whose reduced distance is a sum of powers."""

    def range_of_sums(self) -> tuple[float, float]:
        return LEAST_SUM, math.inf

    def scaled_distance(self, box: Box, point: Float64s) -> float:
        """Return the distance by way of differences that are scaled to stay in range."""
        raise NotImplementedError

    def exact_root(self, box: Box, point: Float64s, total: float) -> float:
        return self.to_distance(total)

    def is_sum(self, reduced: Lanes) -> Lanes:
        """Tell whether a reduced distance is the plain sum of powers. It works on lanes and on scalars."""
        least, greatest = self.range_of_sums()
        return (least < reduced) & (reduced < greatest)

    @out_of_line
    def beyond_sums(self, distance: float) -> float:
        """Return the reduced distance for a lost sum. It grows as the 16th root, so that every distance has room."""
        least, greatest = self.range_of_sums()
        edge = least if distance <= 1 else greatest
        ratio = (distance + _SUBNORMAL_MARGIN) / self.to_distance(edge)
        reduced = edge * math.sqrt(math.sqrt(math.sqrt(math.sqrt(ratio))))
        return min(reduced, least) if distance <= 1 else max(reduced, greatest)

    def largest_difference(self, box: Box, point: Float64s) -> float:
        largest = 0.0
        for axis in range(self.dim):
            largest = self.greater(largest, self.gap(box, point, axis))
        return largest

    def is_point(self, box: Box) -> bool:
        (lows, highs, stride), axis = box, 0
        while axis < self.dim and lows[axis * stride] == highs[axis * stride]:
            axis += 1
        return axis == self.dim

    @out_of_line
    def distance_to(self, box: Box, point: Float64s, reduced: float) -> float:
        """Return the distance that users get. It is never below the largest difference, and equals it on an axis."""
        return self.exact_root(box, point, reduced) if self.is_sum(reduced) else self.scaled_distance(box, point)

    @out_of_line
    def refine(self, rows: Box, point: Float64s, sums: Float64s, chosen: Int32s, count: int, out: Float64s) -> None:
        for i in range(count):
            out[i] = self.distance_to((rows[0] + chosen[i], rows[0] + chosen[i], rows[2]), point, sums[chosen[i]])

    @out_of_line
    def least_distance_in(self, box: Box, point: Float64s, reduced: float) -> float:
        distance = self.distance_to(box, point, reduced)
        if self.is_point(box):
            return distance  # exactly, so that ids can settle the ties of a heap of equal points
        # Rounding does not quite keep order here, so a point can come out nearer than its box.
        return max(distance * (1 - ERROR) - SMALLEST_FLOAT, self.largest_difference(box, point))

    def is_heap_within(self, box: Box, point: Float64s, reduced: float, radius: float) -> bool:
        return self.is_point(box) and self.distance_to(box, point, reduced) <= radius

    def mend_boxes(self, boxes: Box, point: Float64s, sums: Float64s, count: int, limit: float) -> bool:
        # Against a limit within the range of sums, one that is out of range falls on the right side as it is.
        return not self.is_sum(limit) and self.replace_lost_sums(boxes, point, sums, count)

    def mend_rows(self, rows: Box, point: Float64s, sums: Float64s, count: int, limit: float, least: Lanes) -> bool:
        least_sum, greatest_sum = self.range_of_sums()
        could_matter = simd.bits(least <= least_sum) != 0 or limit >= greatest_sum
        return could_matter and self.replace_lost_sums(rows, point, sums, count)

    @out_of_line
    def replace_lost_sums(self, boxes: Box, point: Float64s, sums: Float64s, count: int) -> bool:
        (lows, highs, stride), has_replaced = boxes, False
        for at in range(0, count, simd.LANES):
            lost = simd.bits(simd.first_lanes(count - at)) & ~simd.bits(self.is_sum(simd.load(sums + at)))
            # Most often the sum is 0, and rightly so.
            largest = simd.splat(0, point)
            for axis in range(self.dim if lost else 0):
                start = at + axis * stride
                largest = simd.maximum(largest, self.gaps(lows + start, highs + start, point, axis))
            lost &= ~simd.bits(largest == 0)
            while lost:
                box = at + simd.lowest_bit(lost)
                lost &= lost - 1
                sums[box] = self.beyond_sums(self.scaled_distance((lows + box, highs + box, stride), point))
                has_replaced = True
        return has_replaced
