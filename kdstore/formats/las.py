"""Reads and writes LAS and LAZ point clouds."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import IO, Any

import numpy as np

from kdstore import crs as systems
from kdstore.axes import CARTESIAN, unused
from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.formats.arrays import to_arrow
from kdstore.formats.rows import Export, Results
from kdstore.formats.table import Chunk, Omission, ReadOptions, Table, chunk_rows

_BLOCK_POINTS = 50_000  # LAZ is compressed in such blocks, and several are decoded on every core
_FORMATS = 6, 7, 8, 9, 10, 0, 1, 2, 3, 4, 5  # the newer ones have room for more classes and returns
_WEEK_SECONDS = 604_800
_LONGEST_NAME = 32
_PROJECTED = 1024, 1  # GeoTIFF's key for the kind of model, and its value


def open_las(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    file = stack.enter_context(require("laspy", "las").open(path))
    if (header := file.header).are_points_compressed:
        require("lazrs", "las")
    crs, notes = options.crs, []
    try:
        crs = crs or _crs_of(header)
    except require("pyproj", "las").exceptions.CRSError:
        notes.append("its CRS is not understood, so it is taken to have none; see --crs")
    # X, Y and Z are the raw integers; x, y and z have the file's scale and offset applied.
    attributes = list(header.point_format.dimension_names)[len(CARTESIAN) :]
    names = [*CARTESIAN, *attributes]
    is_geo = crs and systems.is_geographic(crs) and options.metric in (None, "geo") and options.coords is None
    defaults = ReadOptions(payload="none", store_fields={"z": "float64"} if is_geo else None)
    if options.payload is None and options.fields is None:
        notes.append(
            f"attributes are left out unless --fields or --payload names them, or is 'all': {', '.join(attributes)}"
        )
    step = _BLOCK_POINTS * max(1, chunk_rows(options.memory, header.point_format.size, 10**6) // _BLOCK_POINTS)

    def chunk(start: int, points: Any) -> Chunk:
        return Chunk(np.arange(len(points)) + start, lambda column: to_arrow(np.asarray(points[names[column]])))

    return Table(
        names,
        map(chunk, count(1, step), file.chunk_iterator(step)),
        "point",
        header.point_count,
        grids=dict(zip(CARTESIAN, zip(header.scales.tolist(), header.offsets.tolist(), strict=True), strict=True)),
        crs=crs or None,
        position=range(len(CARTESIAN)),
        defaults=defaults,
        reads_ahead=True,
        notes=notes,
        omission=Omission(names.index("withheld"), np.bool_, "are flagged as withheld; --fields withheld keeps them"),
    )


def _crs_of(header: Any) -> str | None:
    keys = [key for record in header.vlrs.get("GeoKeyDirectoryVlr") for key in record.geo_keys]
    is_projected = any((key.id, key.value_offset) == _PROJECTED for key in keys)
    if (crs := header.parse_crs()) and is_projected and crs.is_geographic:
        raise require("pyproj", "las").exceptions.CRSError("laspy gives only the datum of a projection with no code")
    return systems.as_crs(crs) if crs else None


def write_las(out: IO[bytes], chunks: Iterable[Results], export: Export, compresses: bool = False) -> None:
    laspy, fields = require("laspy", "las"), export.numeric_fields()
    if not export.can_seek:
        raise InvalidInputError("LAS and LAZ can be written only to a plain file")
    if compresses:
        require("lazrs", "las")
    height = "z" if len(export.axes) == 2 and "z" in fields else ""
    fields.pop(height, None)
    header, names = _header_for(laspy, fields, export)
    with laspy.open(out, "w", header=header, do_compress=compresses, closefd=False) as writer:
        for results in filter(len, chunks):
            points = laspy.ScaleAwarePointRecord.zeros(len(results), header=header)
            axes = [
                *export.positions(results).T,
                *([export.numbers(results, height, np.dtype(float))] if height else []),
            ]
            for axis, values, scale, offset in zip("XYZ", axes, header.scales, header.offsets, strict=False):
                if not (abs(steps := np.rint((values - offset) / scale) + 0.5) < 2**31).all():
                    raise InvalidInputError(f"a point's {axis.lower()} is missing, or beyond what LAS reaches")
                points[axis] = steps - 0.5
            for name, own in names.items():
                kind = header.point_format.dimension_by_name(own)
                points[own] = export.numbers(results, name, kind.dtype or np.dtype(np.uint8), kind.max)
            if "gps_time" in fields and ((points.gps_time < 0) | (points.gps_time > _WEEK_SECONDS)).any():
                writer.header.global_encoding.gps_time_type = laspy.header.GpsTimeType.STANDARD
            if compresses and "wavepacket_index" in fields and np.any(getattr(points, "scanner_channel", 0)):
                raise InvalidInputError("lazrs would alter the waveforms of several scanner channels; write .las")
            writer.write_points(points)


write_laz = partial(write_las, compresses=True)


def _header_for(laspy: Any, fields: dict[str, np.dtype[Any]], export: Export) -> tuple[Any, dict[str, str]]:
    """Choose the point format that has most of the fields, and add the others. Also return each field's name there."""
    standard = {number: {*list(laspy.PointFormat(number).dimension_names)[3:]} for number in _FORMATS}
    number = max(_FORMATS, key=lambda each: len(standard[each] & fields.keys()))
    header, names = laspy.LasHeader(version="1.4", point_format=number), {}
    for name, dtype in fields.items():
        names[name] = name if name in standard[number] else unused(name, {*"xyzXYZ", *standard[number]}, "_field")
        if len(names[name].encode()) > _LONGEST_NAME:
            raise InvalidInputError(f"LAS takes names of up to {_LONGEST_NAME} bytes, which the field {name!r} exceeds")
        if name not in standard[number]:
            header.add_extra_dim(
                laspy.ExtraBytesParams(names[name], {"b1": "u1", "f2": "f4"}.get(dtype.str[1:], dtype))
            )
    scales, offsets = export.grid or _grid_for(export)
    header.scales, header.offsets = [*scales, 0.001][:3], [*offsets, 0][:3]
    if export.crs:
        header.add_crs(systems.parsed(export.crs), keep_compatibility=False)
    return header, names


def _grid_for(export: Export) -> tuple[list[float], list[float]]:
    """Return the finest decimal grid that reaches all of a store of floats."""
    lows, highs = export.bounds
    scales = [
        10.0 ** math.ceil(math.log10(max(high - low, 1e-6 * abs(high), 1e-290) / 2e9))
        for low, high in zip(lows, highs, strict=True)
    ]
    export.note(f"LAS holds whole steps, so coordinates are rounded to {', '.join(f'{each:g}' for each in scales)}")
    return scales, [
        round((low + high) / 2e6 / scale) * 1e6 * scale for low, high, scale in zip(lows, highs, scales, strict=True)
    ]
