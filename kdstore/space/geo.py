"""The globe: points are latitude and longitude in degrees, and distances are great-circle metres.

The tree splits on those two, and measures the chords between unit vectors. Stored longitudes run from -180 to 180.
Both ends are the date line, and all longitudes at a pole are one place. Wrapping never rounds, so a point and a box
edge that are given as the same number stay equal.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.jit.structs import Float64s, Lanes, out_of_line
from kdstore.results import Floats
from kdstore.space.base import UNBOUNDED, Circle, Space, Verdict, simd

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
    latitude_axis, longitude_axis = 0, 1
    seam = -180.0  # the least stored longitude
    diameter = 2 * EARTH_RADIUS_METRES
    # Words for messages.
    name, latitude, longitude, axis_order = "geo", "latitude", "longitude", "latitude comes first"

    @classmethod
    def tree_dtype(cls, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(np.float64)

    @classmethod
    def objection_to(cls, dim: int, dtype: Any) -> str | None:
        if dim != cls.fixed_dim:
            axes = ", ".join(cls.in_order(cls.latitude, cls.longitude))
            return f"a {cls.name} store's points are ({axes}), so dim is 2, not {dim}"
        is_whole = dtype is not None and dtype.kind != "f"
        return f"a {cls.name} store holds float64 or float32, not {dtype}" if is_whole else None

    @classmethod
    def in_order(cls, latitude: Any, longitude: Any) -> list[Any]:
        """Put two things in the order of the axes. That also takes them out of it again."""
        return [longitude, latitude] if cls.latitude_axis else [latitude, longitude]

    def limits(self, dtype: np.dtype[Any]) -> tuple[list[float], list[float]]:
        return self.in_order(-90.0, -180.0), self.in_order(90.0, 360.0)  # data has longitudes in either convention

    def rule_on_limits(self, dtype: np.dtype[Any]) -> str:
        return "latitude, which comes first, must be within ±90, and longitude from -180 to 360"

    def circles(self) -> dict[int, Circle]:
        return {self.longitude_axis: (self.seam, 360.0)}

    def wrap(self, points: Floats) -> None:
        if len(points) != 1 or points.item(1) > 180:
            longitudes = points[:, 1]
            np.subtract(longitudes, 360, out=longitudes, where=longitudes > 180)

    def wrap_edge(self, longitude: float) -> float:
        """Return the stored longitude for any finite one."""
        return math.remainder(longitude, 360)  # unlike `%`, this remainder is exact

    def judge_boxes(self, lower: Floats, upper: Floats) -> Iterator[Verdict]:
        (south, west), (north, east) = self.in_order(*lower.T), self.in_order(*upper.T)
        yield (lower <= upper) | self.in_order(False, True), lower, "lo", "it is above hi"
        rule = f"{self.axis_order}, and the box lies wholly outside ±90"
        yield _is_on_globe(south, north), south, f"the {self.latitude} of lo", rule
        seam = "the date line" if self.seam else "0 or 360"
        rule = f"an infinite {self.longitude} stands for {seam}, and the box's other one lies beyond that"
        yield self._is_arc(west, east), west, f"the {self.longitude} of lo", rule

    def is_plain_box(self, lower: Any, upper: Any) -> Any:
        south, north = lower[self.latitude_axis], upper[self.latitude_axis]
        west, east = lower[self.longitude_axis], upper[self.longitude_axis]
        is_between_poles = (south > -90) & (south <= north) & (north < 90)
        return is_between_poles & (west > self.seam) & (west <= east) & (east < self.seam + 360)

    def pieces_of(self, lower: list[float], upper: list[float]) -> list[list[float]]:
        """Return a piece for each side of the seam and each pole that the box reaches."""
        (south, west), (north, east) = self.in_order(*lower), self.in_order(*upper)
        if not (south <= north and _is_on_globe(south, north) and self._is_arc(west, east)):
            return []
        pieces = [(pole, self.seam, pole, self.seam + 360) for pole in (-90.0, 90.0) if south <= pole <= north]
        south, north = max(south, -_NEXT_TO_POLE), min(north, _NEXT_TO_POLE)
        if south <= north:
            pieces += [(south, start, north, stop) for start, stop in self._spans(west, east)]
        return [self.in_order(*piece[:2]) + self.in_order(*piece[2:]) for piece in pieces]

    def _is_arc(self, west: Any, east: Any) -> Any:
        """Tell whether the edges are clear. An infinite one is the seam, so the other may not pass that."""
        start, end = self.seam, self.seam + 360
        is_west_clear = (west <= end) | ((west > end) & (east < math.inf))
        return is_west_clear & ((east >= start) | ((east < start) & (west > -math.inf)))

    def _spans(self, west: float, east: float) -> list[tuple[float, float]]:
        """Return the ranges of stored longitudes that lie on the way east from one edge to the other."""
        start, end = self.seam, self.seam + 360
        west, east = ((end if edge > 0 else start) if math.isinf(edge) else edge for edge in (west, east))
        if east - west >= 360:
            return [(start, end)]
        west, east = self.wrap_edge(west), self.wrap_edge(east)
        # An edge on the seam gets the name that makes the box cross it, so that the box holds both names.
        west, east = end if west == start else west, start if east == end else east
        return [(west, east)] if west <= east else [(west, end), (start, east)]

    def is_stored_coordinate(self, axis: int, value: float) -> bool:
        return abs(value) <= 90 if axis == self.latitude_axis else self.seam <= value <= self.seam + 360

    @out_of_line
    def embed(self, point: Float64s) -> None:
        latitude, longitude = point[self.latitude_axis], point[self.longitude_axis]
        longitude = longitude - 360 if longitude > 180 else longitude
        # Exact at the poles and on the seam, so that one place under two names is no distance from itself.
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
        return self.diameter * self.arcsine(math.sqrt(reduced) / 2)

    @out_of_line
    def to_distances(self, values: Float64s, count: int) -> None:
        for at in range(0, count, simd.LANES):
            x = simd.root(simd.load(values + at)) * 0.5
            if count - at > _FEW_DISTANCES and not ~simd.bits(x < _SERIES_END) & simd.first_bits(count - at):
                simd.store(values + at, self.diameter * simd.minimum(self.series(x), _ARCSINE_AT_END))
                continue
            for i in range(at, min(at + simd.LANES, count)):
                values[i] = self.to_distance(values[i])

    def to_reduced(self, distance: float) -> float:
        half_angle = distance / self.diameter
        return (2 * math.sin(half_angle)) ** 2 if half_angle < math.pi / 2 else UNBOUNDED

    def clearance(self, margin: float, point: Float64s) -> float:
        # The other side of the seam is in no neighbouring cell.
        degrees = min(min(margin, 180 - abs(point[self.longitude_axis] - (self.seam + 180))), 90.0)
        # A meridian is sin(degrees) cos(latitude) away or more, and these lines lie under the sine and the cosine.
        chord: float = max(degrees - _DEGREES_OF_ROUNDING, 0.0) / 90 * (1 - abs(point[self.latitude_axis]) / 90)
        return chord * chord * (1 - _SHARE_OF_ROUNDING)


def _is_on_globe(south: Any, north: Any) -> Any:
    return (south <= 90) & (north >= -90)
