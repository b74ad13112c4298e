"""Distances that a sum of powers cannot give, and that are worked out from the coordinates.

The sum underflows for small differences, and with a Minkowski power it can overflow. Its root is not exact either:
the fifth root of 5**5 comes out above 5. In those cases a reduced distance only picks candidates for `distance_to`.
"""

import math

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.simd import LANES, bits, convert, first_lanes, load, lowest_bit, maximum, smallest, splat
from kdstore.jit.structs import Float64s, Int32s, Pointer
from kdstore.space.base import EUCLIDEAN, Space
from kdstore.space.measuring import beyond_sums, is_sum, power, to_distance

# The relative error of a distance is less than half of this, even in 1,024 dimensions.
_ERROR = 2.0**-40
_SMALLEST_FLOAT = math.ulp(0.0)
# Differences whose squares underflow can all be multiplied by this, exactly, and then squared safely.
_MAGNIFICATION = 2.0**600
_SPLITTER = 2.0**27 + 1  # Veltkamp's: it rounds a float to 26 bits


@inlined
def _greater(left: float, right: float) -> float:
    """One instruction, where `max` spends several on NaN."""
    return left if left > right else right


@inlined
def _difference(lows: Pointer, highs: Pointer, at: int, coordinate: float) -> float:
    if lows == highs:
        return float(abs(lows[at] - coordinate))
    return _greater(_greater(lows[at] - coordinate, coordinate - highs[at]), 0.0)


@inlined
def _largest_difference(lows: Pointer, highs: Pointer, stride: int, dim: int, query: Float64s) -> float:
    largest = 0.0
    for axis in range(dim):
        largest = _greater(largest, _difference(lows, highs, axis * stride, query[axis]))
    return largest


@compiled
def _scaled_distance(space: Space, lows: Pointer, highs: Pointer, stride: int, dim: int, query: Float64s) -> float:
    total = 0.0
    if space.metric == EUCLIDEAN:
        for axis in range(dim):
            difference = _difference(lows, highs, axis * stride, query[axis]) * _MAGNIFICATION
            total += difference * difference
        return math.sqrt(total) / _MAGNIFICATION
    largest = _largest_difference(lows, highs, stride, dim, query)
    for axis in range(dim if largest > 0 else 0):
        total += math.pow(_difference(lows, highs, axis * stride, query[axis]) / largest, space.p)
    return largest * math.pow(total, 1 / space.p)


@inlined
def _rounded(distance: float) -> float:
    return distance * _SPLITTER - (distance * _SPLITTER - distance)


@compiled
def distance_to(
    space: Space, lows: Pointer, highs: Pointer, stride: int, dim: int, query: Float64s, reduced: float
) -> float:
    """The distance that is returned for a point, which is given as both corners of a box.

    It is never less than the largest difference, and equals it if the other differences are 0.
    """
    if not is_sum(space, reduced):
        return _scaled_distance(space, lows, highs, stride, dim, query)
    distance = to_distance(space, reduced)
    if space.metric == EUCLIDEAN:
        return distance
    largest = _largest_difference(lows, highs, stride, dim, query)
    # A whole number may be the exact root too, as with 3**3 + 4**3 + 5**3 = 6**3.
    guess = largest if distance <= largest * (1 + _ERROR) else _rounded(distance)
    if abs(guess - distance) <= distance * _ERROR and smallest(power(splat(guess, query), space.p)) == reduced:
        return guess
    return max(distance, largest)


@inlined
def distances_to_rows(
    space: Space,
    columns: Pointer,
    stride: int,
    dim: int,
    query: Float64s,
    reduced: Float64s,
    rows: Int32s,
    count: int,
    distances: Float64s,
) -> None:
    """Give `distance_to` for each of the rows. Most are plain roots, which is quicker to find out in a second pass."""
    for i in range(count):
        distances[i] = to_distance(space, reduced[rows[i]])
    for i in range(count):
        point, distance, total = columns + rows[i], distances[i], reduced[rows[i]]
        is_plain = is_sum(space, total) & (abs(_rounded(distance) - distance) > distance * _ERROR)
        if not (is_plain & (distance > _largest_difference(point, point, stride, dim, query) * (1 + _ERROR))):
            distances[i] = distance_to(space, point, point, stride, dim, query, total)


@inlined
def is_point(lows: Pointer, highs: Pointer, stride: int, dim: int) -> bool:
    axis = 0
    while axis < dim and lows[axis * stride] == highs[axis * stride]:
        axis += 1
    return axis == dim


@compiled
def least_distance_in(
    space: Space, lows: Pointer, highs: Pointer, stride: int, dim: int, query: Float64s, reduced: float
) -> float:
    """No point in the box is nearer than this. It is exact for a heap of equal points, so ids can settle their ties."""
    distance = distance_to(space, lows, highs, stride, dim, query, reduced)
    if is_point(lows, highs, stride, dim):
        return distance
    # Rounding does not quite keep order here, so a point can come out nearer than its box.
    return max(distance * (1 - _ERROR) - _SMALLEST_FLOAT, _largest_difference(lows, highs, stride, dim, query))


@compiled
def replace_lost_sums(
    space: Space, lows: Pointer, highs: Pointer, stride: int, dim: int, query: Float64s, sums: Float64s, count: int
) -> bool:
    """Turn the sums for `count` boxes into reduced distances where they are out of range. Returns whether any was."""
    has_replaced = False
    for at in range(0, count, LANES):
        lost = bits(first_lanes(count - at)) & ~bits(is_sum(space, load(sums + at)))
        # Most often the sum is 0, and rightly so.
        largest = splat(0, query)
        for axis in range(dim if lost else 0):
            above = convert(load(lows + at + axis * stride), query) - query[axis]
            below = query[axis] - convert(load(highs + at + axis * stride), query)
            largest = maximum(largest, maximum(above, below))
        lost &= ~bits(largest == 0)
        while lost:
            box = at + lowest_bit(lost)
            lost &= lost - 1
            sums[box] = beyond_sums(space, _scaled_distance(space, lows + box, highs + box, stride, dim, query))
            has_replaced = True
    return has_replaced
