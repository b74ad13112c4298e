"""Writes a store's records to a file, in bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from kdstore import budget, query, records
from kdstore.errors import InvalidInputError
from kdstore.formats.rows import Export, Results
from kdstore.formats.streams import FilePath, new_file, suffix
from kdstore.formats.table import chunk_rows
from kdstore.formats.writers import WRITERS, require_globe, write_csv
from kdstore.lazy import import_module
from kdstore.results import OnProgress, Progress
from kdstore.store.store import Store
from kdstore.store.views import Snapshot

_OF_NUMBERS = ("npy", "las", "laz", "ply")
# These place each record in 2-D or 3-D. Each has a module, with `write_<type>`.
_PLACED = {"geoparquet": "parquet", "gpkg": "gis", "las": "las", "laz": "las", "ply": "ply"}
EXPORT_TYPES = ("csv", "json", "parquet", "npy", "geojson", *_PLACED)


def export(
    db: Store,
    path: FilePath,
    *,
    box: tuple[Any, Any] | None = None,
    polygon: Any = None,
    where: Any = None,
    file_type: str | None = None,
    payloads: bool = True,
    force: bool = False,
    progress: OnProgress | None = None,
    note: Callable[[str], None] | None = None,
) -> int:
    """Write one snapshot's records, or those in `box=(lo, hi)` or a polygon that pass `where`, and return how many."""
    kind = file_type or ("csv" if path == "-" else suffix(path))
    if kind not in EXPORT_TYPES:
        raise InvalidInputError(f"cannot export to {path}: end its name in .{', .'.join(EXPORT_TYPES)}")
    if kind in _PLACED and db.dim not in (2, 3):
        raise InvalidInputError(f"{kind} holds points in 2-D or 3-D, and this store has {db.dim} dimensions")
    if box is not None and polygon is not None:
        raise InvalidInputError("give a box or a polygon, not both")
    require_globe(kind, db.metric)
    payloads = payloads and kind not in _OF_NUMBERS
    with db.snapshot() as view, new_file(path, force, db.path) as out:
        with view._read() as reader:
            header = reader.header
        if polygon is not None:
            total, batches = view.count_polygon(polygon, where=where), view._iter_polygon(polygon, payloads, where)
        else:
            total = view.count(where) if box is None else int(view.count_box(*box, where=where))
            batches = view.iter_box(*(box or ()), payloads=payloads, where=where)
        chunks: Iterator[Results] = (Results(records=batch) for batch in batches)
        # Unbroken ids go out in their order, so that a file comes back as it went in. So do strings, whose order of
        # insertion decides ties.
        if total == len(view) and (view.id_type == "str" or total == header.next_id):
            chunks = _in_order(view, payloads, as_arrow=kind in ("parquet", "geoparquet", "gpkg"))
        stream = chain([Results(records=view.get([], payloads=payloads))], _counted(chunks, total, progress))
        is_file = path != "-" and os.path.isfile(Path(path)) == os.path.exists(Path(path))
        can_seek = is_file and Path(path).suffix.lower() != ".gz"
        folder = Path(path).resolve().parent if is_file else None
        _write(out, kind, stream, Export(header, total, Path(path).stem, folder, can_seek, note or (lambda text: None)))
    return total


def _in_order(view: Snapshot, payloads: bool, as_arrow: bool) -> Iterator[Results]:
    """Yield every record in the order of the ids inside. `as_arrow` makes no Python object of a string id."""
    with view._read() as reader:
        row_bytes = 32 * (view.dim + len(view.fields) + 16 * (payloads and reader.header.has_payloads))
        end, step = reader.header.next_id, chunk_rows(budget.UNLIMITED, row_bytes)
        for start in range(0, end, step):
            rows, _ = records.table.look_up(reader, np.arange(start, min(start + step, end)), payloads=payloads)
            batch = query.retrieval.as_batch(reader, rows, rows.ids, payloads)
            if as_arrow and view.id_type == "str":
                ids = query.join.strings_for_arrow(reader, rows.ids)
                yield Results({"id": ids}, replace(batch, ids=None))
            else:
                yield Results(records=replace(batch, ids=records.string_ids.public(reader, rows.ids)))


def _counted(chunks: Iterable[Results], total: int, progress: OnProgress | None) -> Iterator[Results]:
    done = 0
    for chunk in chunks:
        yield chunk
        done += len(chunk)
        if progress:
            progress(Progress("export", done, total))


def _write(out: IO[bytes], kind: str, chunks: Iterable[Results], export: Export) -> None:
    if kind == "npy":
        header = {"descr": export.dtype.str, "fortran_order": False, "shape": (export.total, len(export.axes))}
        np.lib.format.write_array_header_1_0(out, header)
        for chunk in chunks:
            assert chunk.records is not None
            out.write(chunk.records.points.astype(export.dtype, copy=False).tobytes())
    elif kind in (*_PLACED, "parquet"):
        getattr(import_module(f"kdstore.formats.{_PLACED.get(kind, kind)}"), f"write_{kind}")(out, chunks, export)
    elif kind != "csv":
        WRITERS[kind](out, chunks)
    elif marked := write_csv(out, chunks):
        cells = "1 cell" if marked == 1 else f"{marked:,} cells"
        export.note(f"{cells} got an apostrophe in front, so that no spreadsheet runs a formula; Parquet is exact")
