"""The globe: points are latitude and longitude in degrees, and distances are great-circle metres.

The tree splits on those two, and measures the chords between unit vectors. Stored longitudes run from -180 to 180.
Both ends are the date line, and all longitudes at a pole are one place. Wrapping never rounds, so a point and a box
edge that are given as the same number stay equal.
"""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from kdstore.jit.structs import Float64s, Lanes, out_of_line
from kdstore.results import Floats, Ints
from kdstore.space.base import GREATEST_COORDINATE, UNBOUNDED, Space, Verdict, simd

EARTH_RADIUS_METRES = 6_371_008.8

_NEXT_TO_POLE = math.nextafter(90, 0)
# Below this, seven terms of the arcsine's series are exact to rounding.
_SERIES_END = 0.06
_ARCSINE_AT_END = math.asin(_SERIES_END)
_FEW_DISTANCES = 3  # are quicker one by one than as a vector
# Far more than rounding can take from a difference in degrees, and add to a squared chord.
_DEGREES_OF_ROUNDING, _SHARE_OF_ROUNDING = 1e-12, 2.0**-20


class Geo(Space):
    fixed_dim, embedded, wraps = 2, 3, True
    rule_on_limits = "latitude, which comes first, must be within ±90, and longitude from -180 to 360"

    @classmethod
    def objection_to(cls, dim: int, dtype: Any) -> str | None:
        if dim != cls.fixed_dim:
            return f"a geo store's points are (latitude, longitude), so dim is 2, not {dim}"
        return "a geo store holds float64 or float32, not uint8" if dtype is not None and dtype == np.uint8 else None

    def limits(self, greatest: float = GREATEST_COORDINATE) -> tuple[list[float], list[float]]:
        return [-90.0, -180.0], [90.0, 360.0]  # data comes with longitudes in either convention

    def wrap(self, points: Floats) -> None:
        if len(points) != 1 or points.item(1) > 180:
            longitudes = points[:, 1]
            np.subtract(longitudes, 360, out=longitudes, where=longitudes > 180)

    def judge_boxes(self, lower: Floats, upper: Floats) -> Iterator[Verdict]:
        (south, west), (north, east) = lower.T, upper.T
        yield (lower <= upper) | [False, True], lower, "lo", "it is above hi"
        rule = "latitude comes first, and the box lies wholly outside ±90"
        yield _is_on_globe(south, north), south, "the latitude of lo", rule
        rule = "an infinite longitude stands for the date line, and the box's other one lies beyond that"
        yield _is_arc(west, east), west, "the longitude of lo", rule

    def is_plain_box(self, lower: Any, upper: Any) -> Any:
        (south, west), (north, east) = lower, upper
        return (south > -90) & (south <= north) & (north < 90) & (west > -180) & (west <= east) & (east < 180)

    def split_boxes(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats, Ints | None] | None:
        if len(lower) == 1:
            # For one box, NumPy's overhead would be most of the query.
            pieces = np.array(_pieces(*lower[0].tolist(), *upper[0].tolist()))
            return (pieces[:, :2].copy(), pieces[:, 2:].copy(), np.array([0, len(pieces)])) if len(pieces) else None
        is_cut = ~self.is_plain_box(lower.T, upper.T)
        cuts = [_pieces(*edges) for edges in np.hstack((lower[is_cut], upper[is_cut])).tolist()]
        if not (cuts and all(cuts)):
            return None if cuts else (lower, upper, None)
        sizes = np.ones(len(lower), np.int64)
        sizes[is_cut] = list(map(len, cuts))
        lower, upper, is_piece = lower.repeat(sizes, axis=0), upper.repeat(sizes, axis=0), is_cut.repeat(sizes)
        pieces = np.array(list(chain.from_iterable(cuts)))
        lower[is_piece], upper[is_piece] = pieces[:, :2], pieces[:, 2:]
        return lower, upper, np.append(0, sizes.cumsum())

    def is_stored_coordinate(self, axis: int, value: float) -> bool:
        return abs(value) <= (180.0 if axis else 90.0)

    @out_of_line
    def embed(self, point: Float64s) -> None:
        latitude, longitude = point[0], point[1]
        # Exact at the poles and on the date line, so that one place under two names is 0 m from itself.
        across = 0.0 if abs(latitude) == 90 else math.cos(math.radians(latitude))
        point[2] = across * math.cos(math.radians(longitude))
        point[3] = 0.0 if abs(longitude) == 180 else across * math.sin(math.radians(longitude))
        point[4] = math.sin(math.radians(latitude))

    def arcsine(self, x: float) -> float:
        """Neighbours are mostly near, and there the series is much quicker than the library."""
        if x >= _SERIES_END:
            return max(math.asin(min(x, 1.0)), _ARCSINE_AT_END)
        return float(min(self.series(x), _ARCSINE_AT_END))

    def series(self, x: Lanes) -> Lanes:
        y = x * x
        tail = 1 / 6 + y * (3 / 40 + y * (15 / 336 + y * (105 / 3456 + y * (945 / 42240 + y * (10395 / 599040)))))
        return x + x * (y * tail)

    def to_distance(self, reduced: float) -> float:
        return 2 * EARTH_RADIUS_METRES * self.arcsine(math.sqrt(reduced) / 2)

    @out_of_line
    def to_distances(self, values: Float64s, count: int) -> None:
        for at in range(0, count, simd.LANES):
            x = simd.root(simd.load(values + at)) * 0.5
            if count - at > _FEW_DISTANCES and not ~simd.bits(x < _SERIES_END) & simd.first_bits(count - at):
                simd.store(values + at, 2 * EARTH_RADIUS_METRES * simd.minimum(self.series(x), _ARCSINE_AT_END))
                continue
            for i in range(at, min(at + simd.LANES, count)):
                values[i] = self.to_distance(values[i])

    def to_reduced(self, distance: float) -> float:
        half_angle = distance / (2 * EARTH_RADIUS_METRES)
        return (2 * math.sin(half_angle)) ** 2 if half_angle < math.pi / 2 else UNBOUNDED

    def clearance(self, margin: float, point: Float64s) -> float:
        # The other side of the date line is in no neighbouring cell.
        degrees = min(min(margin, 180 - abs(point[1])), 90.0)
        # A meridian is sin(degrees) cos(latitude) away or more, and these lines lie under the sine and the cosine.
        chord: float = max(degrees - _DEGREES_OF_ROUNDING, 0.0) / 90 * (1 - abs(point[0]) / 90)
        return chord * chord * (1 - _SHARE_OF_ROUNDING)


def _is_on_globe(south: Any, north: Any) -> Any:
    return (south <= 90) & (north >= -90)


def _is_arc(west: Any, east: Any) -> Any:
    """Tell whether the edges are clear. An infinite one is the date line, so the other may not pass that."""
    is_west_clear = (west <= 180) | ((west > 180) & (east < math.inf))
    return is_west_clear & ((east >= -180) | ((east < -180) & (west > -math.inf)))


def _pieces(south: float, west: float, north: float, east: float) -> list[tuple[float, float, float, float]]:
    """Return a piece for each side of the date line and each pole that the box reaches; none if it is not sound."""
    if not (south <= north and _is_on_globe(south, north) and _is_arc(west, east)):
        return []
    pieces = [(pole, -180.0, pole, 180.0) for pole in (-90.0, 90.0) if south <= pole <= north]
    south, north = max(south, -_NEXT_TO_POLE), min(north, _NEXT_TO_POLE)
    if south <= north:
        pieces += [(south, start, north, stop) for start, stop in _spans(west, east)]
    return pieces


def _spans(west: float, east: float) -> list[tuple[float, float]]:
    """Return the ranges of stored longitudes that lie on the way east from one edge to the other."""
    west, east = (math.copysign(180, edge) if math.isinf(edge) else edge for edge in (west, east))
    if east - west >= 360:
        return [(-180, 180)]
    # Unlike `%`, this remainder is exact.
    west, east = math.remainder(west, 360), math.remainder(east, 360)
    # An edge on the date line gets the name that makes the box cross it, so that the box holds both names.
    west, east = 180 if west == -180 else west, -180 if east == 180 else east
    return [(west, east)] if west <= east else [(west, 180), (-180, east)]
