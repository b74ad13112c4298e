"""Writes of any size. One that fits the memory budget is made in place; a larger one rewrites the store."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs import arrays, columns
from kdstore.inputs.arguments import as_matrix, is_array, is_bare, show
from kdstore.inputs.columns import Columns
from kdstore.inputs.packing import pack_payloads
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows
from kdstore.pages.stream import Stream
from kdstore.query.box_set import BoxSet
from kdstore.query.retrieval import ids_in_boxes
from kdstore.records import table
from kdstore.results import Array, Batch, Floats, Ints, OnProgress, Progress
from kdstore.storage.directory import Directory
from kdstore.storage.layout import Layout
from kdstore.tree.routing import route
from kdstore.write import rewrite
from kdstore.write.editor import Editor, encode

_SMALL_LOAD = 2**14
_MOST_PAYLOADS_A_PIECE = 2**14
_BYTES_TO_LIST_AN_ID = 32  # as it is found, gathered, sorted, and kept once


def load(directory: Directory, editor: Editor, source: Any, progress: OnProgress) -> int:
    reader, memory = editor.reader, editor.draft.memory
    before = reader.header.count
    pieces = _pieces(source, reader.layout, memory // 16)
    first: list[Columns] = []
    count = size = given_ids = tree_pages = 0
    for piece in pieces:
        first.append(piece)
        count, size = count + piece.count, size + piece.nbytes
        if size > memory // 8 or count > max(_SMALL_LOAD, before // 2):
            break
        tree_pages += _tree_pages_reached(reader, piece.points, None)
        # Assigned ids go at the end of the record table. Others may each split a full block in two.
        given_ids += 0 if piece.ids is None else piece.count
        if not _fits_in_place(editor, count, tree_pages, 2 * min(given_ids, reader.header.record_pages)):
            break
    else:
        for piece in first:
            editor.insert(piece)
        progress(Progress("records", count, count))
        editor.commit()
        return count

    def records(new: Reader, stream: Stream) -> Iterator[Rows]:
        yield from rewrite.carried_over(reader, new, stream)
        for piece in chain(_draining(first), pieces):
            yield encode(new, stream, piece)

    total = before + len(source) if _is_one_batch(source) and isinstance(source, Sized) else None
    return rewrite.rewrite(directory, reader.header, memory, records, total, progress) - before


def delete_box(directory: Directory, editor: Editor, lower: Floats, upper: Floats) -> int:
    reader, most = editor.reader, editor.draft.memory // 2 // _BYTES_TO_LIST_AN_ID
    ids = ids_in_boxes(reader, lower, upper, most)
    if len(ids) <= most and _can_delete_in_place(editor, ids):
        count = editor.delete(ids)
        editor.commit()
        return count
    boxes = BoxSet(lower, upper)

    def survivors(rows: Rows) -> Rows:
        return rows.take(np.flatnonzero(~boxes.holds_points(rows.points)))

    def records(new: Reader, stream: Stream) -> Iterator[Rows]:
        return rewrite.carried_over(reader, new, stream, survivors)

    return reader.header.count - rewrite.rewrite(directory, reader.header, editor.draft.memory, records)


def _can_delete_in_place(editor: Editor, ids: Ints) -> bool:
    if not _fits_in_place(editor, len(ids), 0, 0):
        return len(ids) == 0
    rows, _ = table.look_up(editor.reader, ids, payloads=False)
    tree_pages = _tree_pages_reached(editor.reader, rows.points, rows.ids)
    return _fits_in_place(editor, len(ids), tree_pages, table.count_blocks(editor.reader, ids))


def _tree_pages_reached(reader: Reader, points: Array | None, ids: Ints | None) -> int:
    return len(route(reader, points, ids)[1]) if reader.header.count and points is not None and len(points) else 0


def _fits_in_place(editor: Editor, rows: int, tree_pages: int, record_pages: int) -> bool:
    """The draft holds each changed page, LMDB a copy of it, and rebuilds add about as many again."""
    header, layout = editor.draft.header, editor.reader.layout
    pages = record_pages + min(tree_pages, header.leaf_pages + header.branch_pages)
    return 3 * pages * layout.page_bytes + 6 * rows * (layout.tree_point_bytes + 16) <= editor.draft.memory


def _draining(pieces: list[Columns]) -> Iterator[Columns]:
    pieces.reverse()
    while pieces:
        yield pieces.pop()


def _is_one_batch(source: Any) -> bool:
    if isinstance(source, (list, tuple)):
        return len(source) > 0 and not isinstance(source[0], Batch) and _is_row(source[0])
    return isinstance(source, Batch) or is_array(source)


def _batches(source: Any) -> Iterator[Batch]:
    if _is_one_batch(source):
        source = [source]
    elif isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise InvalidInputError(f"load takes an array, a Batch, or an iterable of them, not {show(source)}")
    return (item if isinstance(item, Batch) else Batch(item) for item in source)


def _is_row(item: Any) -> bool:
    if arrays.field_names(item):
        return not arrays.is_sliceable(item, 0)
    return is_bare(item) or (getattr(item, "ndim", 1) == 1 and len(item) > 0 and is_bare(next(iter(item))))


def _pieces(source: Any, layout: Layout, size: int) -> Iterator[Columns]:
    """The source, checked, in pieces of about `size` bytes."""
    row = 0
    for batch in _batches(source):
        for piece in _cut(batch, layout, size, row):
            row += piece.count
            yield piece


def _cut(batch: Batch, layout: Layout, size: int, first_row: int) -> Iterator[Columns]:
    """Each piece is a copy, so that a memmap or a frame is read once, and never held whole."""
    points, ids, labels, payloads = batch.points, batch.ids, batch.labels, batch.payloads
    if not arrays.is_sliceable(points, layout.dim):
        points, is_single = as_matrix(points, layout, "point", first_row)
        if is_single:
            yield columns.with_points(layout, points[0], ids, labels, payloads, first_row)
            return
    count, most = len(points), max(1, size // (8 * layout.dim + 12))
    if count <= 1 or (count <= most and payloads is None):
        yield columns.with_points(layout, points, ids, labels, payloads, first_row)
        return
    ids = None if ids is None else columns.as_column(ids, count, "ids")
    labels = labels if is_bare(labels) else columns.as_column(labels, count, "labels")
    payloads = None if payloads is None else columns.as_column(payloads, count, "payloads")
    start = 0
    while start < count:
        stop, packed, row = min(start + most, count), None, first_row + start
        if payloads is not None:
            # The size of payloads shows only as they are packed.
            stop = min(stop, start + _MOST_PAYLOADS_A_PIECE)
            packed = pack_payloads(columns.as_payloads(payloads[start:stop], stop - start), row, size)
            stop = start + len(packed)
        some_ids = None if ids is None else ids[start:stop]
        some_labels = labels if is_bare(labels) else labels[start:stop]
        piece = columns.with_points(layout, arrays.slice_rows(points, start, stop), some_ids, some_labels, None, row)
        if piece.count != stop - start:
            raise InvalidInputError(f"the source had {count} rows, but lost some while it was read")
        piece.payloads, start = packed, stop
        yield piece
