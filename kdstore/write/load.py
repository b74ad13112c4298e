"""Loads of any size. One that fits the memory budget is made in place; a larger one rewrites the store."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from itertools import chain
from typing import Any

from kdstore import budget
from kdstore.errors import InvalidInputError
from kdstore.inputs import arrays, columns, frames
from kdstore.inputs.arguments import as_matrix, is_array, is_bare, show
from kdstore.inputs.columns import CheckedRows, Given
from kdstore.inputs.fields import as_mapping
from kdstore.inputs.packing import pack_payloads
from kdstore.inputs.sequences import as_column
from kdstore.pages.rows import Rows
from kdstore.results import Batch, OnProgress, Progress
from kdstore.storage.directory import Directory
from kdstore.storage.layout import ID_BYTES, Layout, bytes_of
from kdstore.write import rewrite
from kdstore.write.editor import Editor, encode

_SMALL_LOAD = 2**14  # a larger load that adds over half to the store is quicker as a rewrite
_MOST_PAYLOADS_A_PIECE = 2**14
_STRING_BYTES = 64  # a guess at a string id, as it is checked
_CHECKED_BYTES = 8  # a coordinate may be checked as a float64

# The columns of a table that are its coordinates, id, label and payload; None where the caller named none.
Roles = tuple[Any, Any, Any, Any]


def load(directory: Directory, editor: Editor, source: Any, roles: Roles, progress: OnProgress) -> int:
    reader, memory = editor.reader, editor.draft.memory
    before = reader.header.count
    batches, total = _open(source, reader.layout, roles)
    pieces = _pieces(batches, reader.layout, budget.INPUT_PIECE.of(memory))
    first: list[CheckedRows] = []
    count = size = given_ids = tree_pages = 0
    for piece in pieces:
        first.append(piece)
        count, size = count + len(piece), size + piece.nbytes
        if size > budget.HELD_INPUT.of(memory) or count > max(_SMALL_LOAD, before // 2):
            break
        if not before and len(first) > 1:
            break  # the second piece would edit a tree, and a first load has only compiled what builds one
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

    def records(target: rewrite.Target) -> Iterator[Rows]:
        yield from rewrite.carried_over(reader, target)
        for piece in chain(_draining(first), pieces):
            rows = encode(target.reader, target.stream, piece)
            if target.strings is not None and piece.strings is not None:
                target.strings.write(replace(piece.strings, ids=rows.ids))
            yield rows

    total = len(source) if total is None and _is_one_batch(source) and isinstance(source, Sized) else total
    return rewrite.rewrite(directory, reader.header, memory, records, total and before + total, progress) - before


def _open(source: Any, layout: Layout, roles: Roles) -> tuple[Iterator[Batch], int | None]:
    """Return the source's batches, and a table's number of rows if that is known."""
    has_roles = any(role is not None for role in roles)
    if frames.is_frame(source):
        names = arrays.column_names(source, is_one_row=False)
        is_bare_points = len(names) == layout.dim and is_array(source) and not hasattr(type(source), "geom_type")
        if has_roles or not is_bare_points or not layout.field_row.places.keys().isdisjoint(names):
            frame = frames.TableReader(source)
            return frames.batches_of(frame, layout, *roles), frame.count
    elif has_roles:
        raise InvalidInputError(
            f"coords, id, label and payload name a table's columns, but the source is {show(source)}"
        )
    return _batches(source), None


def _draining(pieces: list[CheckedRows]) -> Iterator[CheckedRows]:
    pieces.reverse()
    while pieces:
        yield pieces.pop()


def _is_one_batch(source: Any) -> bool:
    if isinstance(source, (list, tuple)):
        return len(source) > 0 and not isinstance(source[0], Batch) and _is_row(source[0])
    return isinstance(source, Batch) or is_array(source)


def _batches(source: Any) -> Iterator[Batch]:
    if hasattr(type(source), "packed_batches"):  # a file's reader
        source = source.packed_batches()
    if _is_one_batch(source):
        source = [source]
    elif isinstance(source, str | bytes) or not isinstance(source, Iterable):
        raise InvalidInputError(f"load takes an array, a Batch, or an iterable of them, not {show(source)}")
    return (item if isinstance(item, Batch) else Batch(item) for item in source)


def _is_row(item: Any) -> bool:
    if arrays.field_names(item):
        return not arrays.is_sliceable(item, 0)
    return is_bare(item) or (getattr(item, "ndim", 1) == 1 and len(item) > 0 and is_bare(next(iter(item))))


def _pieces(batches: Iterable[Batch], layout: Layout, size: int) -> Iterator[CheckedRows]:
    """Yield the source, checked, in pieces of about `size` bytes."""
    row = 0
    for batch in batches:
        columns.require_file_fits(layout, batch)
        for piece in _cut(batch, layout, size, row):
            row += len(piece)
            yield piece


def _cut(batch: Batch, layout: Layout, size: int, first_row: int) -> Iterator[CheckedRows]:
    """Cut a batch into pieces. Each is a copy, so that a memmap or a frame is read once, and never held whole."""
    points, ids, given = batch.points, batch.ids, Given(batch.labels, batch.payloads, batch.fields)
    if not arrays.is_sliceable(points, layout.dim):
        points, is_single = as_matrix(points, layout, "point", first_row)
        if is_single:
            yield columns.with_points(layout, points[0], ids, given, first_row)
            return
    row_bytes = _CHECKED_BYTES * layout.dim + ID_BYTES + bytes_of(layout.schema) + _STRING_BYTES * layout.has_string_ids
    count, most = len(points), max(1, size // row_bytes)
    if count <= 1 or (count <= most and given.payloads is None):
        yield columns.with_points(layout, points, ids, given, first_row)
        return
    ids, labels = None if ids is None else as_column(ids, count, "ids"), _sliceable(given.labels, count, "labels")
    named = {} if given.fields is None else as_mapping(given.fields)
    fields = {name: _sliceable(values, count, f"values of {name!r}") for name, values in named.items()}
    payloads = None if given.payloads is None else as_column(given.payloads, count, "payloads", marks_missing=False)
    start = 0
    while start < count:
        stop, packed, row = min(start + most, count), None, first_row + start
        if payloads is not None:
            # The size of payloads shows only as they are packed.
            stop = min(stop, start + _MOST_PAYLOADS_A_PIECE)
            packed = pack_payloads(columns.as_payloads(payloads[start:stop], stop - start), row, size)
            stop = start + len(packed)
        some = slice(start, stop)
        given = Given(_part(labels, some), None, {name: _part(values, some) for name, values in fields.items()})
        piece = columns.with_points(layout, arrays.slice_rows(points, start, stop), _part(ids, some), given, row)
        if len(piece) != stop - start:
            raise InvalidInputError(f"the source had {count} rows, but lost some while it was read")
        piece.packed, start = packed, stop
        yield piece


def _sliceable(values: Any, count: int, what: str) -> Any:
    return values if is_bare(values) else as_column(values, count, what)


def _part(values: Any, some: slice) -> Any:
    return values if is_bare(values) else values[some]
