"""Coordinate reference systems. A store only remembers its own, and transforms nothing."""

from functools import lru_cache
from typing import Any

from kdstore.errors import InvalidInputError
from kdstore.extras import require

WGS84 = "EPSG:4326"  # that of a geo store which names none
_OTHER_NAMES = ("OGC:CRS84", "urn:ogc:def:crs:OGC:1.3:CRS84", "urn:ogc:def:crs:EPSG::4326")
_MOST_CHARACTERS = 2**16


@lru_cache(maxsize=32)
def parsed(name: str) -> Any:
    """Return pyproj's object for any text that it understands."""
    pyproj = require("pyproj", "gis")
    try:
        return pyproj.CRS(name)
    except pyproj.exceptions.CRSError:
        raise InvalidInputError(f"{name!r:.80} is not a CRS; give a code such as EPSG:25832, or WKT") from None


def as_crs(value: Any) -> str:
    """Return a CRS's code if it has one, and else its WKT."""
    text = value.to_wkt() if hasattr(value, "to_wkt") else str(value)
    if text == WGS84 or text in _OTHER_NAMES:
        return WGS84  # with no need of pyproj
    if len(text) > _MOST_CHARACTERS:
        raise InvalidInputError(f"a CRS may have up to {_MOST_CHARACTERS:,} characters")
    crs = parsed(text)
    code = crs.to_authority(min_confidence=100) if "id" in crs.to_json_dict() else None
    return ":".join(code) if code else str(crs.to_wkt())


def is_geographic(name: str) -> bool:
    """Tell whether its coordinates are a latitude and a longitude in degrees."""
    return name == WGS84 or (parsed(name).is_geographic and parsed(name).axis_info[0].unit_name.lower() == "degree")


def are_same(one: str, other: str) -> bool:
    """The order of the axes does not count, and nor does a height that only one of them has."""
    if one == other:
        return True
    # A bound CRS adds only a hint on how to transform it.
    first, second = (crs.source_crs if crs.is_bound else crs for crs in map(parsed, (one, other)))
    if len(first.axis_info) != len(second.axis_info):
        first, second = first.to_2d(), second.to_2d()
    if first.equals(second, ignore_axis_order=True):
        return True
    if not (first.is_projected and second.is_projected):
        return False
    # ESRI's form has no order of axes, where a projected CRS may have north first.
    return bool((esri := first.to_wkt("WKT1_ESRI")) and esri == second.to_wkt("WKT1_ESRI"))


def describe(name: str) -> str:
    return "WGS 84" if name == WGS84 else parsed(name).name + f" ({name})" * ("[" not in name)


def kept_for(name: str | None, metric: str | float) -> str | None:
    """Return what a store with this metric notes for a CRS, which must suit it."""
    if not name or metric in ("sky", "cosine"):
        return None
    if metric == "geo" and not is_geographic(name):
        raise InvalidInputError(f"a geo store takes degrees, and the coordinates of {describe(name)} are not")
    return None if metric == "geo" and are_same(name, WGS84) else name


def of_store(name: str | None, metric: str | float) -> str | None:
    return name or (WGS84 if metric == "geo" else None)


def require_same(store: str | None, given: str | None, what: str, way_out: str) -> None:
    if store and given and not are_same(store, given):
        raise InvalidInputError(f"{what} is in {describe(given)}, but the store is in {describe(store)}: {way_out}")
