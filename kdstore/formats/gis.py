"""Reads GIS files and workbooks, and writes GeoPackage, with GDAL."""

import io
import os
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any
from xml.parsers import expat

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kdstore.axes import unused
from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.formats.delimited import read_text
from kdstore.formats.names import choose_layer
from kdstore.formats.positions import stated_crs, to_wkb, with_geometry
from kdstore.formats.rows import Export, Results, as_arrow
from kdstore.formats.streams import LONGEST_LINE
from kdstore.formats.table import ReadOptions, Table, chunk_rows, chunks_of

# GDAL picks a driver by content, and some follow URLs and other paths. So a file must begin as its kind does.
_BEGINNINGS = {
    "gpkg": rb"SQLite format 3\0.{52}GP",
    "shp": rb"\0\0\x27\x0a",
    "fgb": rb"fgb\x03fgb",
    "workbook": rb"PK\x03\x04",
}
_OF_OTHER_DRIVERS = re.compile(rb"(?i)OGRVRTDataSource|OGRWFSDataSource|WFS_Capabilities|opengis.net/gml|gdal_streamed")
_SNIFFED_BYTES = 1 << 13
_MOST_WHOLE_BYTES = 512 << 20  # of KML or of a workbook's contents, which GDAL holds in memory
_MOST_XML_LEVELS = 100
_KML_STYLE = ("altitudeMode", "tessellate", "extrude", "visibility", "drawOrder", "icon")


def _open_layer(kind: str, path: str, options: ReadOptions, stack: ExitStack) -> Table:
    pyogrio, source = require("pyogrio", "gis"), _vetted(kind, path, options)
    layers = {
        name: pyogrio.read_info(source, name, force_feature_count=True) for name, _ in pyogrio.list_layers(source)
    }
    filled = {name: info["geometry_type"] or "" for name, info in layers.items() if info["features"]}
    points = [name for name, shape in filled.items() if shape.startswith(("Point", "MultiPoint", "Unknown"))]
    info = layers[layer := choose_layer(list(layers), points or list(filled), options.layer)]
    encoding = None if options.encoding == ReadOptions.encoding else options.encoding
    rows, has_fids = (
        chunk_rows(options.memory, 64 * (1 + len(info["fields"])) + _bytes_in(path) // max(1, info["features"])),
        kind == "gpkg",
    )
    # As anything but text, times would lose their zones.
    reader = pyogrio.open_arrow(
        source, layer, encoding, return_fids=has_fids, batch_size=rows, use_pyarrow=True, datetime_as_string=True
    )
    batches = stack.enter_context(reader)[1]
    names = batches.schema.names
    hidden = names[:has_fids] + [name for name in names if kind == "kml" and name in _KML_STYLE]
    table = Table(names, chunks_of(batches, batches.schema), "feature", derived=hidden, drops_nulls=True)
    if not info["geometry_type"]:
        return table
    has_z = info["geometry_type"].endswith(("Z", "Unknown"))
    return with_geometry(table, len(names) - 1, stated_crs(info["crs"], options), has_z, options)


open_gpkg, open_shp, open_fgb, open_gpx, open_kml = (
    partial(_open_layer, x) for x in ("gpkg", "shp", "fgb", "gpx", "kml")
)


def open_workbook(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    """Read a sheet as the text that saving it as CSV would give, so that titles and headers are found alike."""
    pyogrio, source, text = require("pyogrio", "gis"), _vetted("workbook", path, options), io.BytesIO()
    sheets = [name for name, _ in pyogrio.list_layers(source)]
    _, cells = pyogrio.read_arrow(
        source, choose_layer(sheets, sheets, options.layer), HEADERS="DISABLE", FIELD_TYPES="STRING"
    )
    pyarrow.csv.write_csv(cells, text, pyarrow.csv.WriteOptions(include_header=False))
    text.seek(0)
    table = read_text(
        io.TextIOWrapper(text, "utf-8", newline=""), lambda: None, replace(options, delimiter=",", quotes=True)
    )
    return replace(table, unit="row")


def _bytes_in(path: str) -> int:
    """A Shapefile's attributes are in a file beside it."""
    return sum(each.stat().st_size for each in {Path(path), Path(path).with_suffix(".dbf")} if each.exists())


def _for_gdal(path: str) -> str:
    """Keep pyogrio from taking an absolute path for a URL or for a place in an archive."""
    return f"/vsisubfile/0,{path}" if re.search(r"[!;?]|^/vsi", path) else path


def _vetted(kind: str, path: str, options: ReadOptions) -> str:
    """Return GDAL's name for a local file of this kind, which may be in a zip archive."""
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(open(path, "rb"))
        name, size = _for_gdal(os.path.abspath(path)), os.path.getsize(path)
        if file.read(2) == b"PK":
            archive = stack.enter_context(zipfile.ZipFile(file))
            size = sum(member.file_size for member in archive.infolist())
            if kind != "workbook":
                members = [each for each in archive.namelist() if re.fullmatch(rf"(?i)(?!__MACOSX).*\.{kind}", each)]
                if len(members) != 1:
                    raise InvalidInputError(f"the archive has {len(members)} .{kind} files, not one; unpack it")
                name, file = (
                    f"/vsizip/{{{os.path.abspath(path)}}}/{members[0]}",
                    stack.enter_context(archive.open(members[0])),
                )
        if kind in ("kml", "workbook") and size > _MOST_WHOLE_BYTES:
            raise InvalidInputError(f"it holds over {_MOST_WHOLE_BYTES:,} bytes, the limit of its kind; save it as CSV")
        file.seek(0)
        head = file.read(_SNIFFED_BYTES)
        if _OF_OTHER_DRIVERS.search(head) or not re.match(_BEGINNINGS.get(kind, b""), head, re.DOTALL):
            raise InvalidInputError(f"it is not a plain {kind} file; see --type")
        if kind not in _BEGINNINGS:
            _require_xml(kind, chain([head], iter(partial(file.read, 1 << 20), b"")))
    return name


def _require_xml(root: str, blocks: Iterator[bytes]) -> None:
    parser, depth, last, read = expat.ParserCreate(), 0, 0, 0

    def enter(name: str, attributes: object) -> None:
        nonlocal depth, last
        if depth == 0 and name.rpartition(":")[2] != root:
            raise InvalidInputError(f"it is not a plain {root} file; see --type")
        if (depth := depth + 1) > _MOST_XML_LEVELS:
            raise InvalidInputError(f"it is nested deeper than the limit of {_MOST_XML_LEVELS} elements")
        last = read

    def leave(name: str) -> None:
        nonlocal depth
        depth -= 1

    parser.StartElementHandler, parser.EndElementHandler = enter, leave
    for block in blocks:
        if (read := read + len(block)) - last > LONGEST_LINE:
            raise InvalidInputError(f"an element is longer than the limit of {LONGEST_LINE:,} bytes")
        parser.Parse(block)
    parser.Parse(b"", True)


def write_gpkg(out: IO[bytes], chunks: Iterable[Results], export: Export) -> None:
    pyogrio, failures = require("pyogrio", "gis"), list[BaseException]()

    def table_of(results: Results) -> Any:
        table = as_arrow(results).drop_columns(list(export.axes))
        columns = [_for_gpkg(column) for column in table.columns]
        names: list[str] = []
        for name in *table.column_names, "geom":  # SQLite's names have no letter case
            names.append(name + unused(name.lower(), [*map(str.lower, names)], "_")[len(name.lower()) :])
        return pa.table([*columns, to_wkb(export.positions(results))], names)

    def batches() -> Iterator[Any]:
        try:
            yield from chain.from_iterable(table.cast(schema).to_batches() for table in tables)
        except BaseException as error:  # GDAL would make text of it
            failures.append(error)

    schema = next(tables := map(table_of, chunks)).schema
    # GDAL makes the file itself, so that happens in a folder that nobody else can read.
    with tempfile.TemporaryDirectory(".partial", ".", export.folder) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        pyogrio.write_arrow(
            pa.RecordBatchReader.from_batches(schema, batches()),
            _for_gdal(path := f"{folder}/points.gpkg"),
            re.sub(r"(?i)^(?=gpkg|sqlite|\W)", "points_", export.name),
            "GPKG",
            schema.names[-1],
            "Point" if len(export.axes) == 2 else "Point Z",
            export.crs,
            layer_options={
                "GEOMETRY_NAME": schema.names[-1],
                "FID": unused("fid", [name.lower() for name in schema.names], "_"),
            },
        )
        if failures:
            raise failures[0]
        with open(path, "rb") as file:
            shutil.copyfileobj(file, out)


def _for_gpkg(column: Any) -> Any:
    """GeoPackage has no unsigned integers of 64 bits, and no times finer than a millisecond."""
    kind = column.type
    if pa.types.is_timestamp(kind) and kind.unit in ("us", "ns"):
        return pc.replace_substring(column.cast(pa.string()), " ", "T")
    if kind == pa.uint64() or pa.types.is_dictionary(kind):
        return column.cast(pa.string())
    return column.cast(pa.float32()) if kind == pa.float16() else column
