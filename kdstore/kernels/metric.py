"""Distances. A *reduced* distance is the sum or maximum over the axes, before any root or arcsine.

Points and boxes go through the same operations in the same order, and rounding keeps order, so a box's
reduced distance never exceeds that of a point inside it.
"""

import math
import sys

from kdstore.kernels.jit import compiled, inlined, kernel
from kdstore.kernels.memory import Float64s, Pointer
from kdstore.kernels.simd import Lanes, absolute, convert, load, maximum, raised, root, splat
from kdstore.kernels.space import BOX, CHEBYSHEV, EUCLIDEAN, GEO, MANHATTAN, MINKOWSKI, Space

EARTH_RADIUS_METRES = 6_371_008.8
# Stands for "no bound", so that infinity can stand for "no point".
UNBOUNDED = sys.float_info.max
_SERIES_END = 0.06
_ARCSINE_AT_END = math.asin(_SERIES_END)


@inlined
def _power(base: Lanes, p: float) -> Lanes:
    whole = int(p)
    if p != whole and p != whole + 0.5:
        return raised(base, p)
    result = base if p == whole else base * root(base)
    whole -= 1
    while whole > 0:
        if whole & 1:
            result = result * base
        whole >>= 1
        base = base * base
    return result


@inlined
def accumulate(space: Space, total: Lanes, delta: Lanes) -> Lanes:
    if space.metric == MANHATTAN:
        return total + absolute(delta)
    if space.metric == CHEBYSHEV:
        return maximum(total, absolute(delta))
    if space.metric == MINKOWSKI:
        return total + _power(absolute(delta), space.p)
    return total + delta * delta


@inlined
def to_boxes(
    space: Space, lows: Pointer, highs: Pointer, stride: int, axes: int, lower: Pointer, upper: Pointer
) -> Lanes:
    """Reduced distances from the query to 16 boxes; with `lows` and `highs` swapped, to their far corners.

    `lower` and `upper` are the corners of a query box, or both a query point. They set the type of the arithmetic.
    """
    total = splat(0, lower)
    for axis in range(axes):
        above = convert(load(lows + axis * stride), lower) - upper[axis]
        below = lower[axis] - convert(load(highs + axis * stride), lower)
        outside = maximum(above, below)
        total = maximum(total, outside) if space.metric == BOX else accumulate(space, total, maximum(outside, 0))
    return total


@inlined
def to_points(space: Space, columns: Pointer, stride: int, axes: int, lower: Pointer, upper: Pointer) -> Lanes:
    if space.metric == BOX:
        return to_boxes(space, columns, columns, stride, axes, lower, upper)
    total = splat(0, lower)
    for axis in range(axes):
        total = accumulate(space, total, convert(load(columns + axis * stride), lower) - lower[axis])
    return total


@inlined
def _arcsine(x: float) -> float:
    """Neighbours are mostly near, and there the series is exact to rounding and much quicker."""
    if x >= _SERIES_END:
        return max(math.asin(min(x, 1.0)), _ARCSINE_AT_END)
    y = x * x
    tail = y * (1 / 6 + y * (3 / 40 + y * (15 / 336 + y * (105 / 3456 + y * (945 / 42240 + y * (10395 / 599040))))))
    return min(x + x * tail, _ARCSINE_AT_END)


@inlined
def to_distance(space: Space, reduced: float) -> float:
    if space.metric == EUCLIDEAN:
        return math.sqrt(reduced)
    if space.metric == GEO:
        return 2 * EARTH_RADIUS_METRES * _arcsine(math.sqrt(reduced) / 2)
    if space.metric == MINKOWSKI:
        return math.pow(reduced, 1 / space.p)
    return reduced


@inlined
def to_reduced(space: Space, distance: float) -> float:
    """Only up to rounding: see `loosened`."""
    if space.metric == EUCLIDEAN:
        return distance * distance
    if space.metric == GEO:
        half_angle = distance / (2 * EARTH_RADIUS_METRES)
        return (2 * math.sin(half_angle)) ** 2 if half_angle < math.pi / 2 else UNBOUNDED
    if space.metric == MINKOWSKI:
        return math.pow(distance, space.p)
    return distance


@inlined
def clearance(space: Space, margin: float, point: Float64s) -> float:
    """A reduced distance below that to any point which differs from this one by `margin` on some axis."""
    if space.metric != GEO:
        return to_reduced(space, max(margin, 0.0))
    # The other side of the date line is in no neighbouring cell.
    degrees = min(min(margin, 180 - abs(point[1])), 90.0)
    # A meridian is sin(degrees) cos(latitude) away or more, and these lines lie under the sine and the cosine.
    chord: float = max(degrees - 1e-12, 0.0) / 90 * (1 - abs(point[0]) / 90)
    return chord * chord * (1 - 2.0**-20)


@inlined
def loosened(reduced: float) -> float:
    """Above every reduced distance that rounds to the same distance."""
    return min(reduced * (1 + 2.0**-38) + 1e-300, UNBOUNDED)


@compiled
def reach_of(space: Space, radius: float) -> float:
    """Exactly the greatest reduced distance within `radius`."""
    guess = to_reduced(space, radius)
    if guess >= UNBOUNDED / 2:
        return UNBOUNDED
    if space.metric == BOX or space.metric == MANHATTAN or space.metric == CHEBYSHEV:
        return guess
    step = guess * 2.0**-52 + 5e-324 if guess < 1e-290 else guess * 2.0**-52
    inside = outside = guess
    while to_distance(space, inside) > radius:
        inside, outside, step = max(inside - step, 0.0), inside, 2 * step
    while outside < UNBOUNDED and to_distance(space, outside) <= radius:
        inside, outside, step = outside, outside + step, 2 * step
    while True:
        middle = inside + (outside - inside) / 2
        if not inside < middle < outside:
            return inside
        if to_distance(space, middle) <= radius:
            inside = middle
        else:
            outside = middle


@compiled
def to_unit_vector(latitude: float, longitude: float, vector: Float64s) -> None:
    # Exact at the poles and on the date line, so that one place under two names is 0 m from itself.
    across = 0.0 if abs(latitude) == 90 else math.cos(math.radians(latitude))
    vector[0] = across * math.cos(math.radians(longitude))
    vector[1] = 0.0 if abs(longitude) == 180 else across * math.sin(math.radians(longitude))
    vector[2] = math.sin(math.radians(latitude))


@kernel
def add_unit_vectors(columns: Float64s, count: int) -> None:
    """Rows are latitude, longitude, and room for the vector."""
    for row in range(0, 5 * count, 5):
        to_unit_vector(columns[row], columns[row + 1], columns + row + 2)
