"""Checks a polygon, and turns it into edges. Shapely parses it and judges whether it is valid."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import orjson

from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.inputs.arguments import show
from kdstore.results import Floats
from kdstore.space.base import GREATEST_COORDINATE, Circle
from kdstore.storage.layout import Layout

_MOST_TURNS = 8  # round an axis that wraps


class Area(NamedTuple):
    """A polygon, as a store's searches take it."""

    edges: Floats  # x0, y0, x1 and y1 of each, ring after ring, with the inside on their left
    x_axis: int  # of the store's first two
    shifts: Floats  # each row moves stored points to where they may be inside
    poles: tuple[float, float]  # the heights of those that it reaches; else infinite


def as_area(polygon: Any, layout: Layout) -> Area:
    if layout.dim < 2:
        raise InvalidInputError("a polygon needs two axes, and the store has one")
    space, edges = layout.space, _edges_of(_valid_members(polygon))
    x_axis, poles = int(space.latitude_axis == 0), (-math.inf, math.inf)
    if not len(edges):
        return Area(edges, x_axis, np.empty((0, 2)), poles)
    circles = list(map(space.circles().get, (x_axis, 1 - x_axis)))
    for axis, circle in enumerate(circles):
        if circle is not None and circle[0] == 0:
            # Wrapping rounds a point, so a vertex must be rounded alike to stay at it.
            stored = edges[:, axis::2] % circle[1] % circle[1]
            edges[:, axis::2] = stored + np.rint((edges[:, axis::2] - stored) / circle[1]) * circle[1]
    lower, upper = edges[:, :2].min(axis=0).tolist(), edges[:, :2].max(axis=0).tolist()
    if space.latitude_axis >= 0:
        if abs(farthest := max(lower[1], upper[1], key=abs)) > 90:
            raise InvalidInputError(
                f"the polygon's second coordinate reaches {farthest:g}, which is beyond ±90: "
                f"its positions must be degrees, with the {'longitude' if x_axis else 'right ascension'} first"
            )
        poles = -90.0 if lower[1] == -90 else -math.inf, 90.0 if upper[1] == 90 else math.inf
    shifts = map(_shifts, lower, upper, circles)
    return Area(edges, x_axis, np.array(list(product(*shifts))), poles)


def _shifts(low: float, high: float, circle: Circle | None) -> list[float]:
    """Return the whole turns that bring some stored coordinate between two ends."""
    if circle is None:
        return [0.0]
    seam, period = circle
    if high - low > _MOST_TURNS * period:
        raise InvalidInputError(f"the polygon spans {high - low:g} of an axis that wraps every {period:g}")
    return [
        turn * period for turn in range(math.ceil((low - seam) / period) - 1, math.floor((high - seam) / period) + 1)
    ]


def _valid_members(polygon: Any) -> list[Any]:
    """Return Shapely's Polygons and MultiPolygons: one, or those of a collection."""
    shapely = require("shapely", "polygons")
    try:
        with np.errstate(invalid="ignore"):  # NaN is refused below
            members = _members(shapely, polygon)
    except InvalidInputError:
        raise
    except (shapely.errors.ShapelyError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise InvalidInputError(f"cannot read the polygon as GeoJSON or WKT: {type(error).__name__}: {error}") from None
    for number, member in enumerate(members):
        which = "the polygon" if len(members) == 1 else f"member {number} of the collection"
        if member.geom_type not in ("Polygon", "MultiPolygon"):
            raise InvalidInputError(f"{which} is a {member.geom_type}, where a Polygon or MultiPolygon is needed")
        if not (abs(shapely.get_coordinates(member)) <= GREATEST_COORDINATE).all():
            raise InvalidInputError(f"{which} has a coordinate that is NaN, or beyond ±{GREATEST_COORDINATE:g}")
        if not member.is_valid:
            reason = shapely.is_valid_reason(member)
            raise InvalidInputError(f"{which} is not valid: {reason}; shapely.make_valid can repair it")
    return members


def _members(shapely: Any, given: Any) -> list[Any]:
    if isinstance(given, (str, bytes)):
        text = (given if isinstance(given, str) else given.decode("utf-8-sig")).strip()
        given = orjson.loads(text) if text.startswith("{") else shapely.from_wkt(text)
    if not isinstance(given, shapely.Geometry):
        given = getattr(given, "__geo_interface__", given)
        if not isinstance(given, Mapping) or "type" not in given:
            raise InvalidInputError(f"a polygon is GeoJSON, WKT or an object with __geo_interface__, not {show(given)}")
        if given["type"] == "FeatureCollection":
            return [member for feature in given["features"] for member in _members(shapely, feature)]
        if given["type"] == "Feature":
            return [] if given["geometry"] is None else _members(shapely, given["geometry"])
        given = shapely.geometry.shape(given)
    if given.geom_type == "GeometryCollection":
        return [member for part in given.geoms for member in _members(shapely, part)]
    return [given]


def _edges_of(members: list[Any]) -> Floats:
    shapely = require("shapely", "polygons")
    rings, parts = shapely.get_rings(shapely.get_parts(np.array(members, object)), return_index=True)
    is_backwards = shapely.is_ccw(rings) != (np.diff(parts, prepend=-1) > 0)  # a part's first ring is its shell
    rings[is_backwards] = shapely.reverse(rings[is_backwards])
    # Rays run sideways, so rings at one height should be near each other among the edges.
    points, owners = shapely.get_coordinates(rings[shapely.bounds(rings)[:, 1].argsort()], return_index=True)
    edges: Floats = np.hstack((points[:-1], points[1:]))[owners[:-1] == owners[1:]]
    return edges
