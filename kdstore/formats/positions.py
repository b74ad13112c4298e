"""Gives a table columns for the axes of a position that is in one cell: a geometry, or numbers as text."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np

from kdstore import crs as systems
from kdstore.axes import GLOBE, SPHERES
from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.formats import cells
from kdstore.formats.columns import usual_coords
from kdstore.formats.names import find_all, key
from kdstore.formats.table import Chunk, Column, ReadOptions, RowFault, Table, pa, pc
from kdstore.results import Floats

Problems = dict[int, str]

NO_GEOMETRY = "it has no geometry"
GEOMETRY_TEXT = re.compile(
    r"\s*(?:SRID=(\d{1,9});)?(?:((?:MULTI)?(?:POINT|LINESTRING|POLYGON)|GEOMETRYCOLLECTION)[ ZM]*(?:\(|EMPTY)"
    r"|0[01][0-9A-F]{40,}\s*$)",
    re.IGNORECASE,
)
_WKB_POINT = np.dtype([("order", "u1"), ("kind", "<u4"), ("position", "<f8", 2)])
_WKB_KINDS = ("Point", "LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon", "GeometryCollection")
_LONGEST_POINT = 400  # a longer geometry is not parsed, since it may be nested deeper than the stack allows
_SAMPLE_ROWS = 1000
_BRACKETS = "()[] "


def axes_of(crs: str | None) -> list[str]:
    """Name a position's coordinates. One that states no CRS is taken to be on the globe."""
    return ["longitude", "latitude", "z"] if crs is None or systems.is_geographic(crs) else ["x", "y", "z"]


def stated_crs(found: object, options: ReadOptions) -> str | None:
    """Return the CRS of a format that always says, and ask for the metric if this file does not."""
    if (crs := options.crs or (found and systems.as_crs(found))) or options.metric or options.coords:
        return str(crs) if crs else None
    raise InvalidInputError("it names no CRS; give one with --crs, or pass --metric geo or --metric euclidean")


def geoparquet_crs(column: dict[str, object]) -> str | None:
    found = column.get("crs", systems.WGS84)
    if isinstance(found, dict) and found.get("id") == {"authority": "EPSG", "code": 4326}:
        return systems.WGS84
    return json.dumps(found) if isinstance(found, dict) else str(found) if found else None


def with_geometry(table: Table, column: int, crs: str | None, has_z: bool, options: ReadOptions) -> Table:
    """Add the axes of a column of WKB, of WKT, or of GeoArrow's points, unless `coords` names the table's own."""
    with suppress(InvalidInputError):
        if options.coords is not None and find_all(table.names, options.coords):
            return table
    table = replace(table, chunks=chain([first := next(table.chunks)], table.chunks))
    has_z = has_z or not np.isnan(_points_of(first.column(column)[:_SAMPLE_ROWS])[0][:, 2]).all()
    is_flat = crs is None and options.metric not in (None, *SPHERES)
    names = (["x", "y", "z"] if is_flat else axes_of(crs))[: 2 + has_z]

    def split(geometries: Column) -> tuple[list[Column], Problems]:
        points, problems = _points_of(geometries)
        problems = {at: why for at, why in problems.items() if not (options.for_join and why == NO_GEOMETRY)}
        return [pa.array(axis, from_pandas=True) for axis in points.T], problems

    table = _with_axes(table, column, names, split)
    position = range(len(table.names) - len(names), len(table.names))
    dim = len(names) if options.dim == len(names) else 2
    coords = [at + 1 for at in (position[1::-1] if names[0] in GLOBE else position[:dim])]
    return replace(table, position=position, crs=crs, defaults=replace(table.defaults, coords=coords))


def with_positions(table: Table, first: Chunk, options: ReadOptions) -> tuple[Table, ReadOptions]:
    """Split the one column of positions that `coords` names, or else a table's only column of WKT."""
    if options.coords is not None:
        candidates = find_all(table.names, options.coords)
        candidates *= len(candidates) == 1
    else:
        is_settled = table.defaults.coords or not table.named or usual_coords(table.names, options.metric)
        candidates = [] if is_settled else list(range(len(table.names)))
    firsts = {at: _first_cell(first, at) for at in candidates}
    shapes = [
        at
        for at, cell in firsts.items()
        if (isinstance(cell, bytes) and options.coords) or GEOMETRY_TEXT.match(str(cell))
    ]
    if len(shapes) > 1:
        listed = ", ".join(repr(table.names[at]) for at in shapes)
        raise InvalidInputError(f"the columns {listed} all hold geometries; choose one with --coords")
    if shapes:
        match = GEOMETRY_TEXT.match(str(firsts[shapes[0]]))
        crs = options.crs or (systems.as_crs(match[1]) if match and match[1] else None)
        options = replace(options, coords=None)
        return with_geometry(table, shapes[0], crs, False, options), options
    if options.coords is not None and firsts and isinstance(cell := firsts[candidates[0]], str):
        is_several = options.metric in SPHERES or not cells.looks_numeric(cell)
        if is_several and (split := _with_numbers(table, candidates[0], cell, options)):
            return split, replace(options, coords=None)
    return table, options


def _first_cell(chunk: Chunk, column: int) -> object:
    return next((cell for cell in chunk.column(column)[:_SAMPLE_ROWS].to_pylist() if not cells.is_absent(cell)), None)


def _with_numbers(table: Table, column: int, cell: str, options: ReadOptions) -> Table | None:
    separator = next((mark for mark in (";", ", ", ",") if mark in cell), " ")
    pattern = r"\s*" + separator.strip() + (r"\s+" if separator.endswith(" ") and cell.count(",") != 1 else r"\s*")
    if (width := len(re.split(pattern, cell.strip(_BRACKETS)))) < 2:
        return None

    def split(texts: Column) -> tuple[list[Column], Problems]:
        bare = pc.utf8_trim(texts.cast(pa.string()), _BRACKETS)
        parts, is_given = pc.split_pattern_regex(bare, pattern), pc.not_equal(bare, "")
        fits = pc.equal(parts.value_lengths(), width)
        wrong = cells.where(pc.and_not(is_given, fits)).tolist()
        problems = {at: f"{cells.show(texts[at].as_py())} is not {width} coordinates" for at in wrong}
        return [pc.list_element(pc.if_else(fits, parts, None), axis).fill_null("") for axis in range(width)], problems

    names = [f"part {axis + 1}" for axis in range(width)]
    if options.metric == "geo" and width == len(GLOBE):
        names = list(GLOBE[:: -1 if re.search("(lon|lng).*lat", key(table.names[column])) else 1])
    table = _with_axes(table, column, names, split)
    return replace(
        table, defaults=replace(table.defaults, coords=range(len(table.names) - width + 1, len(table.names) + 1))
    )


def _with_axes(
    table: Table, column: int, names: Sequence[str], split: Callable[[Column], tuple[list[Column], Problems]]
) -> Table:
    width, source = len(table.names), table.names[column]
    while {*map(key, table.names)} & {*names}:
        names = [f"{name}_geometry" for name in names]

    def widened(chunk: Chunk) -> Chunk:
        axes, problems = split(chunk.column(column))
        faults = [*chunk.faults, *(RowFault(int(chunk.rows[at]), why, source) for at, why in problems.items())]
        whole = replace(
            chunk, column=cache(lambda at: chunk.column(at) if at < width else axes[at - width]), faults=faults
        )
        return whole.take(np.delete(np.arange(len(chunk.rows)), list(problems))) if problems else whole

    derived = [*table.derived, source]
    return replace(table, names=[*table.names, *names], chunks=map(widened, table.chunks), derived=derived)


def _points_of(column: Column) -> tuple[Floats, Problems]:
    points = np.full((len(column), 3), np.nan)
    problems: Problems = {}
    if hasattr(column, "value_lengths") and pa.types.is_struct(column.type.value_type):
        problems = dict.fromkeys(cells.where(pc.greater(column.value_lengths(), 1)).tolist(), not_a_point("MultiPoint"))
        column = pc.list_element(pc.if_else(pc.equal(column.value_lengths(), 1), column, None), 0)
    if pa.types.is_struct(column.type):
        for axis, name in enumerate("xyz"):
            points[:, axis] = pc.struct_field(column, name) if name in column.type.names else np.nan
    elif pa.types.is_nested(column.type):
        raise InvalidInputError("its geometries are not points")
    elif (plain := _plain_points(column)) is not None:
        points[:, :2] = plain
    else:
        shapely, values = require("shapely", "gis"), column.to_pylist()
        names = [_other_kind(value) for value in values]
        problems = {at: not_a_point(name) for at, name in enumerate(names) if name}
        given = np.array(
            [None if name or cells.is_absent(v) else v for v, name in zip(values, names, strict=True)], object
        )
        is_wkt = np.array([isinstance(value, str) and "P" in value.upper() for value in given], bool)
        shapes = np.empty(len(given), object)
        shapes[is_wkt] = shapely.from_wkt([text.rpartition(";")[2] for text in given[is_wkt]], on_invalid="ignore")
        shapes[~is_wkt] = shapely.from_wkb(given[~is_wkt], on_invalid="ignore")
        for at in np.flatnonzero(shapely.is_missing(shapes) & np.not_equal(given, None)).tolist():  # type: ignore[call-overload]
            problems[at] = f"{cells.show(given[at])} is not a point in WKT or WKB"
        found, places = shapely.get_coordinates(shapes, include_z=True, return_index=True)
        points[places] = found
        problems |= dict.fromkeys(places[1:][places[1:] == places[:-1]].tolist(), not_a_point("MultiPoint"))
    return points, dict.fromkeys(np.flatnonzero(np.isnan(points[:, 0])).tolist(), NO_GEOMETRY) | problems


def not_a_point(kind: object) -> str:
    return f"its geometry is {kind!r}{' with several points' * (kind == 'MultiPoint')}, not 'Point'"


def _plain_points(column: Column) -> Floats | None:
    """View a column as it is, if it is all WKB of the usual kind: points in 2-D, with the low byte first."""
    if cells.is_text(column) or column.null_count or pc.binary_length(column).unique().to_pylist() != [21]:
        return None
    fixed = column.cast(pa.binary(_WKB_POINT.itemsize))
    rows = np.frombuffer(fixed.buffers()[1], _WKB_POINT, len(fixed), fixed.offset * _WKB_POINT.itemsize)
    return rows["position"] if ((rows["order"] == 1) & (rows["kind"] == 1)).all() else None


def _other_kind(value: str | bytes | None) -> str | None:
    """Name a geometry from its first bytes, unless it may be one point."""
    kind = "Point"
    if isinstance(value, str) and (match := GEOMETRY_TEXT.match(value)) and match[2]:
        kind = next(name for name in _WKB_KINDS if name.upper() == match[2].upper())
    elif head := bytes.fromhex(value.strip()[:10]) if isinstance(value, str) and match else value:
        code = (
            (int.from_bytes(head[1:5], "little" if head[0] else "big") & 0xFFFF) % 1000
            if isinstance(head, bytes)
            else 1
        )
        kind = _WKB_KINDS[code - 1] if 0 < code <= len(_WKB_KINDS) else "a curve or surface"
    return None if kind.endswith("Point") and len(value or "") <= _LONGEST_POINT else kind


def to_wkb(points: Floats) -> Column:
    """Encode points in 2-D or 3-D."""
    rows = np.empty(len(points), [*_WKB_POINT.descr[:2], ("position", "<f8", points.shape[1])])
    rows["order"], rows["kind"], rows["position"] = 1, 1 if points.shape[1] == 2 else 1001, points
    return pa.Array.from_buffers(pa.binary(rows.itemsize), len(rows), [None, pa.py_buffer(rows)]).cast(pa.binary())
