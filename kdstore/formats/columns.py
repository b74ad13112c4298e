"""Chooses which columns are the coordinates, the id, the label, the fields and the payload."""

import re
from collections.abc import Sequence
from itertools import islice, product
from typing import NamedTuple

from kdstore import crs as systems
from kdstore.axes import GLOBE, SPHERES, named_axes, sphere_pairs, store_order
from kdstore.errors import InvalidInputError
from kdstore.formats.field_columns import FieldColumn, named_fields, other_fields
from kdstore.formats.names import find_all, key, listing, optional
from kdstore.formats.table import ColumnName, ReadOptions, Table

_LATITUDE = {"lat", "latitude"}
_LONGITUDE = {"lon", "lng", "long", "longitude"}
_LONGEST_NAME, _MOST_LISTED = 40, 8
_OTHER_ANGLES = re.compile(r"(?i)\W*(rad|radians?|h|hours?|arcsec|arcmin|mas)\W*")
_OTHER_WAY = re.compile(r"(?i)[(\[](°|deg[a-z]*)?[ _]?(s|w|south|west)[)\]]")
_NUMBERED_AXIS = re.compile(r"x\d+")


class Roles(NamedTuple):
    """Holds each role's column positions, counted from 0, and the metric that they suggest.

    The payload still has the columns of optional fields, whose types are not known yet.
    """

    coords: list[int]
    metric: str | float
    id: int | None
    label: int | None
    payload: list[int]
    fields: dict[str, FieldColumn]
    is_payload_the_rest: bool
    crs: str | None
    follows_crs: bool  # whether the coordinates are in the order that it describes


def is_coordinate_name(name: str) -> bool:
    is_affixed = len(name) <= _LONGEST_NAME and name.strip().count(" ") < 2 and named_axes([name])[0] in GLOBE
    return is_affixed or key(name) in ("x", "y", "z", "ra", "dec") or bool(_NUMBERED_AXIS.fullmatch(key(name)))


def mentions_globe(text: str) -> bool:
    """Tell whether the words for latitude and for longitude both occur in `text`."""
    words = set(re.findall("[a-z]+", key(text)))
    return bool(words & _LATITUDE and words & _LONGITUDE)


def choose_roles(table: Table, options: ReadOptions) -> Roles:
    """Give the columns their roles by the user's choices, then the format's, then the usual names."""
    names, defaults = table.names, table.defaults
    id_column = optional(names, defaults.id if options.id is None else options.id)
    label = optional(names, defaults.label if options.label is None else options.label)
    payload = defaults.payload if options.payload is None else options.payload
    listed = [] if payload in (None, "all", "none") else find_all(names, payload or [])
    free = [column for column in range(len(names)) if column not in (id_column, label)]
    fields = named_fields(table, options)
    filling = [field.column for field in fields.values()]

    metric = options.metric or (_metric_of(options.crs) if options.crs else None)
    if options.coords is not None:
        coords = find_all(names, options.coords)
    elif defaults.coords is not None:
        coords = find_all(names, defaults.coords)
    elif (stated := options.crs or table.crs) and table.position and (metric or _metric_of(stated)) == "geo":
        coords, metric = list(table.position[1::-1]), "geo"
    elif table.named:
        usable = [at for at in free if at not in filling or is_coordinate_name(names[at])]
        coords = _one_of(usual_coords([name * (at in usable) for at, name in enumerate(names)], metric), names, metric)
    else:
        coords = [column for column in free if column not in listed + filling][: defaults.dim]
    if not coords or len(set(coords)) < len(coords):
        raise ask_for_coords(names, "the coordinates must be one or more different columns")

    crs = options.crs or (table.crs if {*coords} <= {*table.position} else None)
    if metric is None:
        own = defaults.metric if options.coords is None else None
        is_flat = crs and not systems.is_geographic(crs)
        metric = own or ("euclidean" if is_flat else _metric_by_names([names[column] for column in coords]))
    systems.kept_for(crs, metric)
    coords = [coords[position] for position in _axis_order(table, coords, options, metric)]
    follows_crs = bool(metric == "geo" or options.crs or coords == list(table.position[: len(coords)]))
    for column in coords if metric in SPHERES else ():
        if _OTHER_ANGLES.fullmatch(unit := table.units.get(column, "")):
            raise InvalidInputError(f"the column {names[column]!r} is in {unit}, but a {metric} store takes degrees")
        if options.coords is None and _OTHER_WAY.search(f"{names[column]} ({unit})"):
            raise ask_for_coords(names, f"{names[column]!r} counts south or west, and a store counts north and east")
    rest = [at for at in free if at not in coords + filling + listed and names[at] not in table.derived]
    fields |= other_fields(table, options, rest, list(fields))
    is_the_rest = payload in (None, "all")
    return Roles(
        coords, metric, id_column, label, rest if is_the_rest else listed, fields, is_the_rest, crs, follows_crs
    )


def _metric_of(crs: str) -> str:
    return "geo" if systems.is_geographic(crs) else "euclidean"


def ask_for_coords(names: Sequence[str], reason: str) -> InvalidInputError:
    return InvalidInputError(f"{reason}; choose the coordinates with --coords. {listing(names)}")


def _metric_by_names(names: list[str]) -> str:
    axes = set(named_axes(names))
    metric = next((name for name, needed in SPHERES.items() if axes >= set(needed)), "euclidean")
    if metric in SPHERES and len(names) > len(GLOBE):
        raise InvalidInputError(
            f"a {metric} store holds only {' and '.join(SPHERES[metric])}, not {', '.join(names)}; "
            "give just those two to --coords, or pass --metric euclidean to treat degrees as lengths"
        )
    return metric


def _axis_order(table: Table, coords: list[int], options: ReadOptions, metric: str | float) -> Sequence[int]:
    """Return the position in `coords` of the column for each of the store's axes."""
    names, unchanged = [table.names[column] for column in coords], range(len(coords))
    axes = named_axes(names)
    if metric in SPHERES:
        # Numbers are how a user insists that x is the latitude.
        if len(names) != len(GLOBE) or (axes == ["x", "y"] and _is_by_number(options.coords)):
            return unchanged
        numbers = ",".join(str(column + 1) for column in coords)
        return store_order(names, len(names), metric, f"give the columns by number: --coords {numbers}")
    if options.coords is not None or set(axes) != set(GLOBE):
        return unchanged
    # A store that is yet to be made (no `dim`) takes a geometry as x, y.
    if options.dim is None and coords == list(table.position[1::-1]):
        return unchanged[::-1]
    way_out = f"pass --coords {names[1]},{names[0]} or --coords {','.join(names)}"
    return store_order([table.names[column] for column in sorted(coords)], len(names), metric, way_out)


def _is_by_number(wanted: str | Sequence[ColumnName] | None) -> bool:
    return wanted is not None and all(re.fullmatch(r"[\d\s,-]+", str(part)) for part in wanted)


def usual_coords(names: list[str], metric: str | float | None) -> list[tuple[int, ...]]:
    """Return each set of columns whose names make them the coordinates. Plain names count before those with affixes."""

    def called(*wanted: str) -> list[int]:
        return [column for column, name in enumerate(names) if key(name) in wanted]

    x, y, z = called("x"), called("y"), called("z")
    axes = [column for column, name in enumerate(names) if _NUMBERED_AXIS.fullmatch(key(name))]
    others = {*map(key, names)} - {"", "x", "id", "label", "payload"}
    globe: list[tuple[int, ...]] = list(islice(product(called(*_LATITUDE), called(*_LONGITUDE)), _MOST_LISTED))
    flat = list(islice(product(x, y, *[z] * bool(z)) if others else product(x), _MOST_LISTED))
    # x1,y1,x2,y2 are the corners of a box, not a point.
    if len(axes) > 3 and not any(re.fullmatch(r"y\d+", name) for name in others):
        flat.append(tuple(sorted(axes, key=lambda column: int(key(names[column])[1:]))))
    # x and y are never taken for a place on the globe: x may be either of its coordinates.
    found = globe + flat if metric is None else globe if metric == "geo" else [] if metric == "sky" else flat or globe
    if not found and metric != "geo":
        found = list(islice(product(called("ra"), called("dec")), _MOST_LISTED)) if metric in (None, "sky") else []
    spheres = [SPHERES[str(metric)]] if metric in SPHERES else SPHERES.values() if metric is None else [GLOBE]
    return found or [pair for axes in spheres for pair in sphere_pairs(names, axes)] or globe


def _one_of(found: list[tuple[int, ...]], names: list[str], metric: str | float | None) -> list[int]:
    if not found:
        usual = " and ".join(SPHERES[str(metric)]) if metric in SPHERES else "x, y, z or latitude, longitude"
        raise ask_for_coords(names, f"no columns are named {usual}")
    if len(found) > 1:
        sets = "; ".join(",".join(names[at] for at in each[:_MOST_LISTED]) for each in found[:_MOST_LISTED])
        raise ask_for_coords(names, f"more than one set of columns could be the coordinates ({sets})")
    return list(found[0])
