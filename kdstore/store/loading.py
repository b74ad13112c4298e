"""Writes of any size. One that fits the memory budget is made in place; a larger one rewrites the store."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from kdstore.admin import rewrite
from kdstore.errors import InvalidInputError
from kdstore.paging.reader import Reader
from kdstore.paging.rows import Rows
from kdstore.paging.writer import Stream
from kdstore.results import Batch, Floats, OnProgress, Progress
from kdstore.storage.directory import Directory
from kdstore.storage.layout import Layout
from kdstore.store import columns
from kdstore.store.arguments import as_matrix, show
from kdstore.store.columns import Columns
from kdstore.store.editor import Editor, encode
from kdstore.store.retrieval import boxes_as_regions
from kdstore.tree import search
from kdstore.tree.walk import meets_box

_SMALL_LOAD = 2**14


def load(directory: Directory, editor: Editor, source: Any, progress: OnProgress) -> int:
    reader, memory = editor.reader, editor.draft.memory
    before = reader.header.count
    pieces = _pieces(source, reader.layout, memory // 16)
    first: list[Columns] = []
    count = size = 0
    for piece in pieces:
        first.append(piece)
        count, size = count + piece.count, size + piece.nbytes
        if size > memory // 8 or count > max(_SMALL_LOAD, before // 2) or not _fits_in_place(editor, count):
            break
    else:
        for piece in first:
            editor.insert(piece)
        editor.commit()
        progress(Progress("records", count, count))
        return count

    def records(new: Reader, stream: Stream) -> Iterator[Rows]:
        yield from rewrite.carried_over(reader, new, stream)
        for piece in chain(_draining(first), pieces):
            yield encode(new, stream, piece)

    total = before + len(source) if isinstance(source, Batch) or hasattr(source, "__array__") else None
    return rewrite.rewrite(directory, reader.header, memory, records, total, progress) - before


def delete_box(directory: Directory, editor: Editor, lo: Floats, hi: Floats) -> int:
    reader = editor.reader
    regions = boxes_as_regions(reader.layout, lo, hi)
    count = int(search.count_in(reader, regions, search.EVERYTHING, 1).sum())
    if _fits_in_place(editor, count):
        count = editor.delete(search.list_in(reader, regions, search.EVERYTHING, 1).ids)
        editor.commit()
        return count

    def records(new: Reader, stream: Stream) -> Iterator[Rows]:
        return rewrite.carried_over(reader, new, stream, lambda rows: _outside(rows, lo, hi))

    return reader.header.count - rewrite.rewrite(directory, reader.header, editor.draft.memory, records)


def _outside(rows: Rows, lo: Floats, hi: Floats) -> Rows:
    inside = np.zeros(len(rows), bool)
    for corners in zip(lo, hi, strict=True):
        inside |= meets_box(rows.points, rows.points, *corners)
    return rows.take(np.flatnonzero(~inside))


def _fits_in_place(editor: Editor, rows: int) -> bool:
    """At worst, each row changes a page of each kind, and the draft and LMDB both hold each changed page."""
    header, layout = editor.draft.header, editor.reader.layout
    pages = sum(min(rows, stored) for stored in (header.leaf_pages, header.branch_pages, header.record_pages))
    return 2 * pages * layout.page_bytes + 6 * rows * (layout.column_bytes + 16) <= editor.draft.memory


def _draining(pieces: list[Columns]) -> Iterator[Columns]:
    pieces.reverse()
    while pieces:
        yield pieces.pop()


def _batches(source: Any) -> Iterator[Batch]:
    is_rows = isinstance(source, list | tuple) and len(source) > 0 and not isinstance(source[0], Batch)
    if isinstance(source, Batch) or hasattr(source, "__array__") or (is_rows and _is_row(source[0])):
        source = [source]
    elif isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise InvalidInputError(f"load takes an array, a Batch, or an iterable of them, not {show(source)}")
    return (item if isinstance(item, Batch) else Batch(item) for item in source)


def _is_row(item: Any) -> bool:
    return columns.is_bare(item) or (
        getattr(item, "ndim", 1) == 1 and all(map(columns.is_bare, item)) and len(item) > 0
    )


def _pieces(source: Any, layout: Layout, size: int) -> Iterator[Columns]:
    """The source, checked, in pieces of about `size` bytes."""
    row, most = 0, max(1, size // (8 * layout.dim + 12))
    for batch in _batches(source):
        points, is_single = as_matrix(batch.points, layout.dim, "point", row)
        if is_single or (len(points) <= most and batch.payloads is None):
            yield columns.with_points(
                layout, points[0] if is_single else points, batch.ids, batch.labels, batch.payloads, row
            )
            row += len(points)
            continue
        ids, labels, payloads = (
            values
            if values is None or (what == "labels" and columns.is_bare(values))
            else columns.as_column(values, len(points), what)
            for what, values in (("ids", batch.ids), ("labels", batch.labels), ("payloads", batch.payloads))
        )
        # The size of payloads shows only once they are packed, so those pieces start small.
        start, step = 0, most if payloads is None else 16
        while start < len(points):
            part = slice(start, start + step)
            sliced = [values if columns.is_bare(values) else values[part] for values in (ids, labels, payloads)]
            piece = columns.with_points(layout, points[part], *sliced, row + start)
            start += piece.count
            step = most if payloads is None else max(1, min(8 * step, 2**14, size * piece.count // piece.nbytes))
            yield piece
        row += len(points)
