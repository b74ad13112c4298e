"""Whole records, as callers get them: by id, or from a stream of the tree's rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kdstore.axes import axis_names
from kdstore.errors import CorruptStoreError
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, offsets_of
from kdstore.records import fields, payloads, string_ids, table
from kdstore.records.dictionary import Dictionary
from kdstore.results import Array, Batch, Heading, Ints
from kdstore.storage.layout import LABELS

_BATCH_PAYLOAD_BYTES = 16 << 20
_BATCH_ROWS_WITH_PAYLOADS = 2**14


def get(reader: Reader, asked: Ints | Rows, with_payloads: bool, missing: str, places: list[int]) -> Batch:
    """Return the records with these ids. `places` chooses their fields."""
    rows, found = table.look_up(reader, string_ids.resolve(reader, asked), payloads=with_payloads)
    if missing == "raise":
        string_ids.require_found(asked, found)
    ids, rows.points = string_ids.as_given(asked), reader.layout.space.to_given(rows.points)
    if found is not None and missing == "fill":
        rows = _filled(rows, found)
    elif found is not None:
        ids = ids[found]
    if missing == "fill" and rows.points.dtype.kind != "f":
        is_absent = np.zeros(len(rows), bool) if found is None else ~found
        rows.points = np.ma.MaskedArray(rows.points, is_absent[:, None].repeat(reader.layout.dim, axis=1))
    return as_batch(reader, rows, ids, with_payloads, places)


def as_batches(reader: Reader, chunks: Iterable[Rows], with_payloads: bool) -> Iterator[Batch]:
    for rows in chunks:
        for part in _with_payloads(reader, rows) if with_payloads and reader.header.has_payloads else [rows]:
            yield as_batch(reader, part, string_ids.public(reader, part.ids), with_payloads)


def records_of(reader: Reader, ids: Ints, with_payloads: bool = True) -> Rows:
    """Return the records of ids that the tree gave."""
    rows, found = table.look_up(reader, ids, payloads=with_payloads)
    if found is not None:
        raise CorruptStoreError(f"id {ids[found.argmin()]} is in the tree but not in the record table")
    return rows


def as_batch(reader: Reader, rows: Rows, ids: Array, with_payloads: bool, places: list[int] | None = None) -> Batch:
    layout = reader.layout
    labels: list[Any] = (
        Dictionary(reader).decode(rows.columns[LABELS]) if LABELS in rows.columns else [None] * len(rows)
    )
    places = list(range(len(layout.fields))) if places is None else places
    values = fields.decode(reader, rows.column(layout.field_column), places) if places else {}
    points = layout.space.to_given(rows.points) if rows.points.dtype.kind == "i" else rows.points
    return Batch(points, ids, labels, payloads.decode(reader, rows), values, heading=heading_of(reader, with_payloads))


def heading_of(reader: Reader, with_payloads: bool) -> Heading:
    header = reader.header
    label_type = Dictionary(reader).kind() if header.labels else None
    return Heading(
        axis_names(header.layout.dim, header.layout.metric), label_type, with_payloads and header.has_payloads
    )


def _with_payloads(reader: Reader, rows: Rows) -> Iterator[Rows]:
    for start in range(0, len(rows), _BATCH_ROWS_WITH_PAYLOADS):
        records = records_of(reader, rows.ids[start : start + _BATCH_ROWS_WITH_PAYLOADS])
        yield from payloads.in_bounded_parts(records, _BATCH_PAYLOAD_BYTES)


def _filled(rows: Rows, found: Array) -> Rows:
    """Spread the rows out to where `found` has them. The others have no values."""
    filled = Rows.blank(len(found), rows.points.shape[1], rows.points.dtype, rows.columns)
    filled.points[:] = np.nan if rows.points.dtype.kind == "f" else 0
    filled.points[found] = rows.points
    for column, values in rows.columns.items():
        filled.columns[column][found] = values
    if rows.offsets is not None:
        sizes = np.zeros(len(found), np.int64)
        sizes[found] = rows.payload_sizes()
        filled.offsets, filled.payloads = offsets_of(sizes), rows.payload_bytes()
    return filled
