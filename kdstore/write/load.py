"""Loads of any size. One that fits the memory budget is made in place; a larger one rewrites the store."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain
from typing import Any

from kdstore import budget
from kdstore.errors import InvalidInputError
from kdstore.inputs import arrays, columns
from kdstore.inputs.arguments import as_matrix, is_array, is_bare, show
from kdstore.inputs.columns import CheckedRows
from kdstore.inputs.packing import pack_payloads
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows
from kdstore.pages.stream import Stream
from kdstore.results import Batch, OnProgress, Progress
from kdstore.storage.directory import Directory
from kdstore.storage.layout import ID_BYTES, Layout, bytes_of
from kdstore.write import rewrite
from kdstore.write.editor import Editor, encode

_SMALL_LOAD = 2**14  # a larger load that adds over half to the store is quicker as a rewrite
_MOST_PAYLOADS_A_PIECE = 2**14
_CHECKED_BYTES = 8  # a coordinate may be checked as a float64


def load(directory: Directory, editor: Editor, source: Any, progress: OnProgress) -> int:
    reader, memory = editor.reader, editor.draft.memory
    before = reader.header.count
    pieces = _pieces(source, reader.layout, budget.INPUT_PIECE.of(memory))
    first: list[CheckedRows] = []
    count = size = given_ids = tree_pages = 0
    for piece in pieces:
        first.append(piece)
        count, size = count + len(piece), size + piece.nbytes
        if size > budget.HELD_INPUT.of(memory) or count > max(_SMALL_LOAD, before // 2):
            break
        tree_pages += editor.tree_pages_reached(piece.points, None)
        # Assigned ids go at the end of the record table. Others may each split a full block in two.
        given_ids += len(piece) * piece.has_ids
        if not editor.fits_in_place(count, tree_pages, 2 * min(given_ids, reader.header.record_pages)):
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


def _draining(pieces: list[CheckedRows]) -> Iterator[CheckedRows]:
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


def _pieces(source: Any, layout: Layout, size: int) -> Iterator[CheckedRows]:
    """Yield the source, checked, in pieces of about `size` bytes."""
    row = 0
    for batch in _batches(source):
        for piece in _cut(batch, layout, size, row):
            row += len(piece)
            yield piece


def _cut(batch: Batch, layout: Layout, size: int, first_row: int) -> Iterator[CheckedRows]:
    """Cut a batch into pieces. Each is a copy, so that a memmap or a frame is read once, and never held whole."""
    points, ids, payloads = batch.points, batch.ids, batch.payloads
    given = {column: getattr(batch, f"{column.name}s") for column in layout.schema}
    if not arrays.is_sliceable(points, layout.dim):
        points, is_single = as_matrix(points, layout, "point", first_row)
        if is_single:
            yield columns.with_points(layout, points[0], ids, given, payloads, first_row)
            return
    count, most = len(points), max(1, size // (_CHECKED_BYTES * layout.dim + ID_BYTES + bytes_of(layout.schema)))
    if count <= 1 or (count <= most and payloads is None):
        yield columns.with_points(layout, points, ids, given, payloads, first_row)
        return
    ids = None if ids is None else columns.as_column(ids, count, "ids")
    sliced = {key: columns.as_column(v, count, f"{key.name}s") for key, v in given.items() if not is_bare(v)}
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
        some = given | {column: values[start:stop] for column, values in sliced.items()}
        piece = columns.with_points(layout, arrays.slice_rows(points, start, stop), some_ids, some, None, row)
        if len(piece) != stop - start:
            raise InvalidInputError(f"the source had {count} rows, but lost some while it was read")
        piece.packed, start = packed, stop
        yield piece
