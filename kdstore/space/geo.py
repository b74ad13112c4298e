"""The one rule for longitudes: how they wrap, and which stored points a box on the globe holds.

Stored longitudes run from -180 to 180. Both ends are the date line, and all longitudes at a pole are one place.
Wrapping never rounds, so a point and a box edge that are given as the same number stay equal.
"""

import math
from itertools import chain
from typing import Any

import numpy as np

from kdstore.results import Floats, Ints

# The range of a point or a query, as latitude and longitude. Data comes with longitudes in either convention.
LEAST = np.array([-90.0, -180.0])
GREATEST = np.array([90.0, 360.0])

_NEXT_TO_POLE = math.nextafter(90, 0)


def wrap_points(points: Floats) -> None:
    """Bring longitudes up to 360 into the stored range, in place. Greater ones stay, to be refused as given."""
    if len(points) == 1 and points.item(1) <= 180:
        return
    longitudes = points[:, 1]
    if (is_past := longitudes > 180).any():
        longitudes[is_past & (longitudes <= GREATEST[1])] -= 360


# These three take the edges of one box as numbers, or those of many as arrays.


def is_on_globe(south: Any, north: Any) -> Any:
    return (south <= 90) & (north >= -90)


def is_arc(west: Any, east: Any) -> Any:
    """Return whether the edges are clear. An infinite one is the date line, so the other may not pass that."""
    return ((west <= 180) | ((west > 180) & (east < math.inf))) & (
        (east >= -180) | ((east < -180) & (west > -math.inf))
    )


def is_plain(south: Any, west: Any, north: Any, east: Any) -> Any:
    """Return whether a box is in order and clear of the poles and the date line."""
    return (south > -90) & (south <= north) & (north < 90) & (west > -180) & (west <= east) & (east < 180)


def split_boxes(lower: Floats, upper: Floats) -> tuple[Floats, Floats, Ints | None] | None:
    """Cut boxes into pieces that do not overlap, and that stored points can be compared with axis by axis.

    Returns the pieces' corners, and offsets unless nothing was cut: box i has the pieces from `offsets[i]` up to
    `offsets[i + 1]`. Returns None if one of the boxes is not valid.
    """
    if len(lower) == 1:
        # For one box, NumPy's overhead would be most of the query.
        pieces = np.array(_pieces(*lower[0].tolist(), *upper[0].tolist()))
        return (pieces[:, :2].copy(), pieces[:, 2:].copy(), np.array([0, len(pieces)])) if len(pieces) else None
    is_cut = ~is_plain(*lower.T, *upper.T)
    cuts = [_pieces(*edges) for edges in np.hstack((lower[is_cut], upper[is_cut])).tolist()]
    if not cuts:
        return lower, upper, None
    if not all(cuts):
        return None
    sizes = np.ones(len(lower), np.int64)
    sizes[is_cut] = list(map(len, cuts))
    lower, upper, is_piece = lower.repeat(sizes, axis=0), upper.repeat(sizes, axis=0), is_cut.repeat(sizes)
    lower[is_piece], upper[is_piece] = np.hsplit(np.array(list(chain.from_iterable(cuts))), 2)
    return lower, upper, np.append(0, sizes.cumsum())


def _pieces(south: float, west: float, north: float, east: float) -> list[tuple[float, float, float, float]]:
    """Return a piece for each side of the date line and each pole that the box reaches; none if it is not valid."""
    if not (south <= north and is_on_globe(south, north) and is_arc(west, east)):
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
