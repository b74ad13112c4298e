"""Chooses the reader for a file, and turns what goes wrong into errors that name the file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from kdstore.errors import Error, InvalidInputError, StorageError
from kdstore.formats.streams import FilePath, suffix
from kdstore.formats.table import ReadOptions, Table
from kdstore.lazy import import_module

# A file type's module, which has `open_<type>`.
READ_TYPES = {
    "text": "delimited",
    **dict.fromkeys(("npy", "fvecs", "bvecs"), "arrays"),
    **dict.fromkeys(("gpkg", "shp", "fgb", "gpx", "kml", "workbook"), "gis"),
    **{kind: kind for kind in ("parquet", "geojson", "las", "ply", "pcd", "fits")},
}
_TYPE_OF_SUFFIX = {
    **{kind: kind for kind in READ_TYPES},
    **dict.fromkeys(("pq", "geoparquet"), "parquet"),
    **dict.fromkeys(("json", "geojsonl", "geojsons", "ndjson"), "geojson"),
    **dict.fromkeys(("xlsx", "xlsm", "ods"), "workbook"),
    **{"laz": "las", "zip": "shp", "kmz": "kml", "fit": "fits"},
}
# The types that heed an option, where not all do.
_HEEDED_BY = {
    **dict.fromkeys(("delimiter", "quotes"), ("text",)),
    **dict.fromkeys(("decimal", "header", "skip_lines"), ("text", "workbook")),
    "encoding": ("text", "geojson", "shp"),
    "layer": ("gpkg", "gpx", "kml", "workbook", "fits"),
}


def refuse_unused(options: ReadOptions, paths: Sequence[FilePath]) -> None:
    """Refuse an option that none of the files would heed."""
    kinds = {_file_type(path, options) for path in paths}
    for name, heeding in _HEEDED_BY.items():
        if kinds.isdisjoint(heeding) and getattr(options, name) != getattr(ReadOptions, name):
            given = " or ".join(sorted(kinds))
            raise InvalidInputError(f"--{name.replace('_', '-')} is for {' or '.join(heeding)}, not for {given}")


def open_table(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    kind = _file_type(path, options)
    if (path == "-" or path.lower().endswith(".gz")) and kind not in ("text", "geojson"):
        raise InvalidInputError(f"{kind} can be read only from a plain file")
    table: Table = getattr(import_module(f"kdstore.formats.{READ_TYPES[kind]}"), f"open_{kind}")(path, options, stack)
    return table


@contextmanager
def naming(name: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{name}: {error}") from error
    except UnicodeError as error:
        raise InvalidInputError(
            f"{name}: it is not {encoding.removesuffix('-sig')} text ({error}); "
            "name its encoding with --encoding, such as cp1252 or utf-16"
        ) from error
    except (Error, MemoryError):
        raise
    except Exception as error:
        # Each format's library has exceptions of its own for a damaged file.
        if isinstance(error, OSError) and error.errno:
            raise StorageError(f"cannot read {name}: {os.strerror(error.errno)}") from error
        raise InvalidInputError(f"cannot read {name}: {' '.join(str(error).split())[:500]}") from error


def _file_type(path: FilePath, options: ReadOptions) -> str:
    kind = _TYPE_OF_SUFFIX.get(suffix(path), "text") if options.file_type is None else options.file_type
    if kind not in READ_TYPES:
        raise InvalidInputError(f"the file type {kind!r} is not one of {', '.join(READ_TYPES)}")
    return kind
