"""Distances. A *reduced* distance is the sum or maximum over the axes, before any root or arcsine.

Points and boxes go through the same operations in the same order, and rounding keeps order, so a box's
reduced distance never exceeds that of a point inside it.

A sum of powers has too little range for some distances. Their reduced distances lie below or above those of all sums,
and keep order only up to rounding, as do all with a Minkowski power. `scaling.py` has the distances for these.
"""

import math
import sys

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.simd import absolute, convert, load, maximum, raised, root, splat
from kdstore.jit.structs import Float64s, Lanes, Pointer
from kdstore.space.base import BOX, CHEBYSHEV, EUCLIDEAN, GEO, MANHATTAN, MINKOWSKI, Space

EARTH_RADIUS_METRES = 6_371_008.8
# Stands for "no bound", so that infinity can stand for "no point".
UNBOUNDED = sys.float_info.max
_SERIES_END = 0.06
_ARCSINE_AT_END = math.asin(_SERIES_END)
# A sum of powers between these has lost nothing to underflow or overflow.
_LEAST_SUM, _GREATEST_SUM = 2.0**-900, 2.0**900
# A higher power would magnify the rounding of a distance beyond what `loosened` allows for.
_GREATEST_SUMMED_POWER = 256
# Far more than the rounding of a subnormal distance, which adding this makes relatively small.
_SUBNORMAL_MARGIN = 2.0**-1030
# The square of a Euclidean distance above this is well within the range of sums.
_TINY_DISTANCE = 2 * math.sqrt(_LEAST_SUM)
# A coordinate above this differs from every other by more than that.
TINY_COORDINATE = _TINY_DISTANCE * 2.0**54


@inlined
def power(base: Lanes, p: float) -> Lanes:
    # The usual powers skip the loop below.
    if p == 3 or p == 4:
        return base * base * (base if p == 3 else base * base)
    if p == 1.5:
        return base * root(base)
    whole = int(min(p, _GREATEST_SUMMED_POWER))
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
        return total + power(absolute(delta), space.p)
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
def range_of_sums(space: Space) -> tuple[float, float]:
    if space.metric == EUCLIDEAN:
        return _LEAST_SUM, math.inf
    return (_LEAST_SUM, _GREATEST_SUM) if space.p <= _GREATEST_SUMMED_POWER else (1.0, 1.0)


@inlined
def is_sum(space: Space, reduced: Lanes) -> Lanes:
    """Whether a Euclidean or Minkowski reduced distance is the plain sum of powers. It works on lanes and scalars."""
    least, greatest = range_of_sums(space)
    return (least < reduced) & (reduced < greatest)


@compiled
def beyond_sums(space: Space, distance: float) -> float:
    """The reduced distance outside the range of sums. It grows as the 16th root, so that every distance has room."""
    least, greatest = range_of_sums(space)
    edge = least if distance <= 1 else greatest
    ratio = (distance + _SUBNORMAL_MARGIN) / to_distance(space, edge)
    reduced = edge * math.sqrt(math.sqrt(math.sqrt(math.sqrt(ratio))))
    return min(reduced, least) if distance <= 1 else max(reduced, greatest)


@inlined
def is_approximate_at(space: Space, distance: float) -> bool:
    """Whether reduced distances near this one may be in another order than the distances themselves."""
    return distance > 0 and (space.metric == MINKOWSKI or (space.metric == EUCLIDEAN and distance <= _TINY_DISTANCE))


@inlined
def to_distance(space: Space, reduced: float) -> float:
    """Not for a reduced distance that is beyond the range of sums."""
    if space.metric == EUCLIDEAN:
        return math.sqrt(reduced)
    if space.metric == GEO:
        return 2 * EARTH_RADIUS_METRES * _arcsine(math.sqrt(reduced) / 2)
    if space.metric == MINKOWSKI:
        return math.sqrt(math.sqrt(reduced)) if space.p == 4 else math.pow(reduced, 1 / space.p)
    return reduced


@inlined
def to_reduced(space: Space, distance: float) -> float:
    """Only up to rounding: see `loosened`."""
    if space.metric == EUCLIDEAN:
        square = distance * distance
        return square if square > _LEAST_SUM or distance == 0 else beyond_sums(space, distance)
    if space.metric == MINKOWSKI and 0 < distance < UNBOUNDED:
        total = math.pow(distance, space.p)
        return total if is_sum(space, total) else beyond_sums(space, distance)
    if space.metric == GEO:
        half_angle = distance / (2 * EARTH_RADIUS_METRES)
        return (2 * math.sin(half_angle)) ** 2 if half_angle < math.pi / 2 else UNBOUNDED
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


@inlined
def tightened(reduced: float) -> float:
    """Below every reduced distance that rounds to the same distance."""
    return reduced * (1 - 2.0**-38) - 1e-300


@compiled
def reach_of(space: Space, radius: float) -> float:
    """Exactly the greatest reduced distance within `radius`, unless they are approximate there."""
    guess = to_reduced(space, radius)
    if guess >= UNBOUNDED / 2:
        return UNBOUNDED
    if (space.metric != EUCLIDEAN and space.metric != GEO) or radius == 0:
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
