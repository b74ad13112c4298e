"""Writes a store's records to a file, in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.formats.geojson import write_geojson
from kdstore.formats.rows import Shape, record_columns
from kdstore.formats.streams import FilePath, new_file, suffix
from kdstore.formats.table import chunk_rows
from kdstore.formats.writers import WRITERS
from kdstore.lazy import import_module
from kdstore.results import Batch, OnProgress, Progress
from kdstore.store.store import Store

EXPORT_TYPES = ("csv", "json", "parquet", "npy", "geojson")


def export(
    db: Store,
    path: FilePath,
    *,
    box: tuple[Any, Any] | None = None,
    file_type: str | None = None,
    payloads: bool = True,
    force: bool = False,
    progress: OnProgress | None = None,
) -> int:
    """Write one snapshot's records, or those in `box=(lo, hi)`, and return how many."""
    kind = file_type or ("csv" if path == "-" else suffix(path))
    if kind not in EXPORT_TYPES:
        raise InvalidInputError(f"cannot export to {path}: end its name in .{', .'.join(EXPORT_TYPES)}")
    if kind == "geojson" and db.metric != "geo":
        raise InvalidInputError("GeoJSON holds places on the globe, and this store's metric is not geo")
    with db.snapshot() as view, new_file(path, force, db.path) as out:
        info = db.info()
        shape = Shape.of(info, payloads and kind != "npy")
        total = int(len(view) if box is None else view.count_box(*box))
        # Unbroken ids go out in their order, so that a file comes back as it went in.
        if box is None and total == info["next_id"]:
            step = chunk_rows(db.dim + 16 * shape.payloads)
            spans = (np.arange(start, min(start + step, total)) for start in range(0, total, step))
            batches: Iterable[Batch] = (view.get(ids, payloads=shape.payloads) for ids in spans)
        else:
            batches = view.iter_box(*(box or ()), payloads=shape.payloads)
        _write(out, kind, _counted(batches, total, progress), shape, total)
    return total


def _counted(batches: Iterable[Batch], total: int, progress: OnProgress | None) -> Iterator[Batch]:
    done = 0
    for batch in batches:
        yield batch
        done += len(batch)
        if progress:
            progress(Progress("export", done, total))


def _write(out: IO[bytes], kind: str, batches: Iterable[Batch], shape: Shape, total: int) -> None:
    if kind == "npy":
        header = {"descr": np.dtype(shape.dtype).str, "fortran_order": False, "shape": (total, len(shape.axes))}
        np.lib.format.write_array_header_1_0(out, header)
        for batch in batches:
            out.write(batch.points.astype(shape.dtype, copy=False).tobytes())
    elif kind == "parquet":
        import_module("kdstore.formats.parquet").write_parquet(out, batches, shape)
    elif kind == "geojson":
        write_geojson(out, batches)
    else:
        chunks = (record_columns(batch, shape) for batch in chain([shape.no_records()], batches))
        WRITERS[kind](out, chunks, shape)
