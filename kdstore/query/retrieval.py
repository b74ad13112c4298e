"""Whole records, as callers get them: by id, or from a stream of the tree's rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kdstore.errors import CorruptStoreError
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows
from kdstore.records import labels, payloads, table
from kdstore.results import Batch, Ints
from kdstore.storage.layout import LABELS

_BATCH_PAYLOAD_BYTES = 16 << 20
_BATCH_ROWS_WITH_PAYLOADS = 2**14


def get(reader: Reader, ids: Ints, with_payloads: bool, skip_missing: bool) -> Batch:
    if len(ids) and ids.item(ids.argmin()) < 0:
        table.require_found(ids, None if skip_missing else ids >= 0)
        ids = ids[ids >= 0]
    rows, found = table.look_up(reader, ids, payloads=with_payloads)
    table.require_found(ids, None if skip_missing else found)
    return _as_batch(reader, rows)


def as_batches(reader: Reader, chunks: Iterable[Rows], with_payloads: bool) -> Iterator[Batch]:
    for rows in chunks:
        if not (with_payloads and reader.header.has_payloads):
            yield _as_batch(reader, rows)
            continue
        for start in range(0, len(rows), _BATCH_ROWS_WITH_PAYLOADS):
            records = records_of(reader, rows.ids[start : start + _BATCH_ROWS_WITH_PAYLOADS])
            for part in payloads.in_bounded_parts(records, _BATCH_PAYLOAD_BYTES):
                yield _as_batch(reader, part)


def records_of(reader: Reader, ids: Ints, with_payloads: bool = True) -> Rows:
    """Return the records of ids that the tree gave."""
    rows, found = table.look_up(reader, np.maximum(ids, 0), payloads=with_payloads)
    if found is not None:
        raise CorruptStoreError(f"id {ids[found.argmin()]} is in the tree but not in the record table")
    return rows


def _as_batch(reader: Reader, rows: Rows) -> Batch:
    names: list[Any] = labels.decode(reader, rows.columns[LABELS]) if LABELS in rows.columns else [None] * len(rows)
    return Batch(rows.points, rows.ids, names, payloads.decode(reader, rows))
