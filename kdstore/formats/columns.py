"""Chooses which columns are the coordinates, the id, the label, the fields and the payload."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kdstore.axes import GLOBE, SKY, SPHERES, named_axes, sky_columns, store_order
from kdstore.errors import InvalidInputError
from kdstore.formats.field_columns import FieldColumn, named_fields, other_fields
from kdstore.formats.names import find_all, key, listing, optional
from kdstore.formats.table import ColumnName, ReadOptions, Table

_LATITUDE = {"lat", "latitude"}
_LONGITUDE = {"lon", "lng", "long", "longitude"}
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


def is_coordinate_name(name: str) -> bool:
    return key(name) in _LATITUDE | _LONGITUDE | {"x", "y", "z"} or bool(_NUMBERED_AXIS.fullmatch(key(name)))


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

    if options.coords is not None:
        coords = find_all(names, options.coords)
    elif defaults.coords is not None:
        coords = find_all(names, defaults.coords)
    elif table.named:
        coords = _by_usual_names(
            names, [at for at in free if at not in filling or is_coordinate_name(names[at])], options.metric
        )
    else:
        coords = [column for column in free if column not in listed + filling][: defaults.dim]
    if not coords or len(set(coords)) < len(coords):
        raise ask_for_coords(names, "the coordinates must be one or more different columns")

    metric = options.metric
    if metric is None:
        own = defaults.metric if options.coords is None else None
        metric = own or _metric_by_names([names[column] for column in coords])
    coords = [coords[position] for position in _axis_order(table, coords, options, metric)]
    rest = [column for column in free if column not in coords + filling + listed]
    fields |= other_fields(table, options, [at for at in rest if names[at] not in table.derived], list(fields))
    is_the_rest = payload in (None, "all")
    return Roles(coords, metric, id_column, label, rest if is_the_rest else listed, fields, is_the_rest)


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
    # A store that is yet to be made (no `dim`) takes GeoJSON as x, y.
    if options.dim is None and table.has_positions:
        return unchanged[::-1]
    way_out = f"pass --coords {names[1]},{names[0]} or --coords {','.join(names)}"
    return store_order([table.names[column] for column in sorted(coords)], len(names), metric, way_out)


def _is_by_number(wanted: str | Sequence[ColumnName] | None) -> bool:
    return wanted is not None and all(re.fullmatch(r"[\d\s,-]+", str(part)) for part in wanted)


def _by_usual_names(names: list[str], free: list[int], metric: str | float | None) -> list[int]:
    def called(*wanted: str) -> list[int]:
        return [column for column in free if key(names[column]) in wanted]

    lat, lon, x, y, z = called(*_LATITUDE), called(*_LONGITUDE), called("x"), called("y"), called("z")
    axes = [column for column in free if _NUMBERED_AXIS.fullmatch(key(names[column]))]
    others = {key(names[column]) for column in free} - {"x", "id", "label", "payload"}
    globe = [[lat, lon]] if lat and lon else []
    flat = [[x, y, z] if z else [x, y]] if x and y else [[x]] if x and not others else []
    # x1,y1,x2,y2 are the corners of a box, not a point.
    if len(axes) > 3 and not any(re.fullmatch(r"y\d+", name) for name in others):
        flat.append([[column] for column in sorted(axes, key=lambda c: int(key(names[c])[1:]))])
    # x and y are never taken for a place on the globe: x may be either of its coordinates.
    found = globe + flat if metric is None else globe if metric == "geo" else flat or globe
    if metric == "sky" or (metric is None and not found):
        sky = [free[at] for at in sky_columns([names[column] for column in free])]
        sky = exact if len(exact := called("ra", "dec")) == len(SKY) else sky
        is_pair = set(named_axes([names[column] for column in sky])) == set(SKY)
        found = [[[column] for column in sky]] if is_pair and len(sky) == len(SKY) else globe
    if not found:
        usual = " and ".join(SPHERES[str(metric)]) if metric in SPHERES else "x, y, z or latitude, longitude"
        raise ask_for_coords(names, f"no columns are named {usual}")
    if len(found) > 1 or any(len(axis) > 1 for axis in found[0]):
        raise ask_for_coords(names, "more than one set of columns could be the coordinates")
    return [axis[0] for axis in found[0]]
