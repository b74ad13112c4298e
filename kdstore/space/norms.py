"""Flat spaces, with the Minkowski distances."""

import math

from kdstore.jit.structs import Float64s, Int32s, Lanes, out_of_line
from kdstore.space.base import UNBOUNDED, Box, Space, simd
from kdstore.space.powers import ERROR, GREATEST_SUM, LEAST_SUM, PowerSum

# The square of a Euclidean distance above this is well within the range of sums.
_TINY_DISTANCE = 2 * math.sqrt(LEAST_SUM)
# A coordinate above this differs from every other by more than that, since a float has 53 bits.
TINY_COORDINATE = _TINY_DISTANCE * 2.0**54
# Differences whose squares underflow can all be multiplied by this, exactly, and then squared safely.
_MAGNIFICATION = 2.0**600
# A higher power would magnify the rounding of a distance beyond what searches allow for.
_GREATEST_SUMMED_POWER = 256
_FEW_ROOTS = 6
_SPLITTER = 2.0**27 + 1  # Veltkamp's: it rounds a float to 26 bits


class Manhattan(Space):
    def accumulate(self, total: Lanes, difference: Lanes) -> Lanes:
        return total + simd.absolute(difference)

    def add_gap(self, total: float, gap: float, is_far: bool) -> float:
        return total + gap


class Chebyshev(Space):
    def accumulate(self, total: Lanes, difference: Lanes) -> Lanes:
        return simd.maximum(total, simd.absolute(difference))

    def add_gap(self, total: float, gap: float, is_far: bool) -> float:
        return self.greater(total, gap)


class Euclidean(PowerSum):
    sums_squares = True

    def accumulate_roughly(self, total: Lanes, difference: Lanes) -> Lanes:
        return simd.multiply_add(difference, difference, total)

    def to_distance(self, reduced: float) -> float:
        return math.sqrt(reduced)

    def to_distances(self, values: Float64s, count: int) -> None:
        # A vector of roots takes as long as a few single ones.
        whole = count + simd.LANES - _FEW_ROOTS - 1 & -simd.LANES
        for at in range(0, whole, simd.LANES):
            simd.store(values + at, simd.root(simd.load(values + at)))
        for i in range(whole, count):
            values[i] = math.sqrt(values[i])

    def to_reduced(self, distance: float) -> float:
        square = distance * distance
        return square if square > LEAST_SUM or distance == 0 else self.beyond_sums(distance)

    def is_approximate_at(self, distance: float) -> bool:
        return 0 < distance <= _TINY_DISTANCE

    def may_lose_sums(self, coordinate: float) -> bool:
        return abs(coordinate) < TINY_COORDINATE

    def needs_refining(self, has_lost_sums: bool) -> bool:
        return has_lost_sums != 0

    @out_of_line
    def scaled_distance(self, box: Box, point: Float64s) -> float:
        total = 0.0
        for axis in range(self.dim):
            difference = self.gap(box, point, axis) * _MAGNIFICATION
            total += difference * difference
        return math.sqrt(total) / _MAGNIFICATION


class Minkowski(PowerSum):
    p: float

    is_costly = True

    def power(self, base: Lanes) -> Lanes:
        p = self.p
        # The usual powers skip the loop below.
        if p == 3 or p == 4:
            return base * base * (base if p == 3 else base * base)
        if p == 1.5:
            return base * simd.root(base)
        whole = int(min(p, _GREATEST_SUMMED_POWER))
        if p != whole and p != whole + 0.5:
            return simd.raised(base, p)
        result = base if p == whole else base * simd.root(base)
        whole -= 1
        while whole > 0:
            if whole & 1:
                result = result * base
            whole >>= 1
            base = base * base
        return result

    def accumulate(self, total: Lanes, difference: Lanes) -> Lanes:
        return total + self.power(simd.absolute(difference))

    def add_gap(self, total: float, gap: float, is_far: bool) -> float:
        """Bound the distance itself, by Chebyshev's and Manhattan's, since a sum of powers may be lost."""
        return total + gap if is_far else self.greater(total, gap)

    def range_of_sums(self) -> tuple[float, float]:
        return (LEAST_SUM, GREATEST_SUM) if self.p <= _GREATEST_SUMMED_POWER else (1.0, 1.0)

    def to_distance(self, reduced: float) -> float:
        return math.sqrt(math.sqrt(reduced)) if self.p == 4 else math.pow(reduced, 1 / self.p)

    def to_reduced(self, distance: float) -> float:
        if not 0 < distance < UNBOUNDED:
            return distance
        total = math.pow(distance, self.p)
        return total if self.is_sum(total) else self.beyond_sums(distance)

    def is_approximate_at(self, distance: float) -> bool:
        return distance > 0

    def may_lose_sums(self, coordinate: float) -> bool:
        return True

    def needs_refining(self, has_lost_sums: bool) -> bool:
        return True

    @out_of_line
    def scaled_distance(self, box: Box, point: Float64s) -> float:
        largest, total = self.largest_difference(box, point), 0.0
        for axis in range(self.dim if largest > 0 else 0):
            total += math.pow(self.gap(box, point, axis) / largest, self.p)
        return largest * math.pow(total, 1 / self.p)

    def rounded(self, distance: float) -> float:
        return distance * _SPLITTER - (distance * _SPLITTER - distance)

    def exact_root(self, box: Box, point: Float64s, total: float) -> float:
        distance, largest = self.to_distance(total), self.largest_difference(box, point)
        # A whole number may be the exact root too, as with 3**3 + 4**3 + 5**3 = 6**3.
        guess = largest if distance <= largest * (1 + ERROR) else self.rounded(distance)
        if abs(guess - distance) <= distance * ERROR and simd.smallest(self.power(simd.splat(guess, point))) == total:
            return guess
        return max(distance, largest)

    @out_of_line
    def refine(self, rows: Box, point: Float64s, sums: Float64s, chosen: Int32s, count: int, out: Float64s) -> None:
        """Most distances are plain roots, which is quicker to find out in a second pass."""
        for i in range(count):
            out[i] = self.to_distance(sums[chosen[i]])
        for i in range(count):
            row, distance, total = (rows[0] + chosen[i], rows[0] + chosen[i], rows[2]), out[i], sums[chosen[i]]
            is_plain = self.is_sum(total) & (abs(self.rounded(distance) - distance) > distance * ERROR)
            if not (is_plain & (distance > self.largest_difference(row, point) * (1 + ERROR))):
                out[i] = self.distance_to(row, point, total)
