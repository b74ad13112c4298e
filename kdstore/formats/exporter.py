"""Writes a store's records to a file, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import IO, Any

import numpy as np

from kdstore import query, records
from kdstore.axes import axis_names
from kdstore.errors import InvalidInputError
from kdstore.formats.rows import Results
from kdstore.formats.streams import FilePath, new_file, suffix
from kdstore.formats.table import chunk_rows
from kdstore.formats.writers import WRITERS, require_globe, write_csv
from kdstore.lazy import import_module
from kdstore.results import OnProgress, Progress
from kdstore.store.store import Store
from kdstore.store.views import Snapshot

EXPORT_TYPES = ("csv", "json", "parquet", "npy", "geojson")


def export(
    db: Store,
    path: FilePath,
    *,
    box: tuple[Any, Any] | None = None,
    where: Any = None,
    file_type: str | None = None,
    payloads: bool = True,
    force: bool = False,
    progress: OnProgress | None = None,
    note: Callable[[str], None] | None = None,
) -> int:
    """Write one snapshot's records, or those in `box=(lo, hi)` that pass `where`, and return how many."""
    kind = file_type or ("csv" if path == "-" else suffix(path))
    if kind not in EXPORT_TYPES:
        raise InvalidInputError(f"cannot export to {path}: end its name in .{', .'.join(EXPORT_TYPES)}")
    require_globe(kind, db.metric)
    payloads = payloads and kind != "npy"
    with db.snapshot() as view, new_file(path, force, db.path) as out:
        is_whole = box is None and where is None
        total = len(view) if is_whole else view.count(where) if box is None else int(view.count_box(*box, where=where))
        # Unbroken ids go out in their order, so that a file comes back as it went in. So do strings, whose order of
        # insertion decides ties.
        if is_whole and (view.id_type == "str" or total == db.info()["next_id"]):
            chunks = _in_order(view, payloads, as_arrow=kind == "parquet")
        else:
            batches = view.iter_box(*(box or ()), payloads=payloads, where=where)
            chunks = (Results(records=batch) for batch in batches)
        heading = Results(records=view.get([], payloads=payloads))
        stream = chain([heading], _counted(chunks, total, progress))
        if kind != "csv":
            _write(out, kind, stream, view, total)
        elif (marked := write_csv(out, stream)) and note:
            cells = "1 cell" if marked == 1 else f"{marked:,} cells"
            note(f"{cells} got an apostrophe in front, so that no spreadsheet runs a formula; Parquet is exact")
    return total


def _in_order(view: Snapshot, payloads: bool, as_arrow: bool) -> Iterator[Results]:
    """Yield every record in the order of the ids inside. `as_arrow` makes no Python object of a string id."""
    with view._read() as reader:
        end, step = (
            reader.header.next_id,
            chunk_rows(view.dim + len(view.fields) + 16 * (payloads and reader.header.has_payloads)),
        )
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


def _write(out: IO[bytes], kind: str, chunks: Iterable[Results], view: Snapshot, total: int) -> None:
    if kind == "npy":
        dtype = np.dtype(np.float64) if view.scale else view.dtype
        header = {"descr": dtype.str, "fortran_order": False, "shape": (total, view.dim)}
        np.lib.format.write_array_header_1_0(out, header)
        for chunk in chunks:
            assert chunk.records is not None
            out.write(chunk.records.points.astype(dtype, copy=False).tobytes())
    elif kind == "parquet":
        settings = {name: value for name, value in view._layout.settings.items() if value and name != "dim"}
        settings["coords"] = axis_names(view.dim, view.metric)
        settings |= {"id_type": view.id_type, "fields": view.fields}
        import_module("kdstore.formats.parquet").write_parquet(out, chunks, settings)
    else:
        WRITERS[kind](out, chunks)
