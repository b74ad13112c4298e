"""The record table, which maps each id to its point, columns and payload."""

from collections.abc import Iterator

import numpy as np

from kdstore import budget
from kdstore.errors import MissingIdError
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows
from kdstore.pages.writer import Writer
from kdstore.records.blocks import (
    BlockSlice,
    cut_into_blocks,
    locate_blocks,
    locate_ids,
    merge_blocks,
    read_slices,
    write_blocks,
)
from kdstore.results import Array, Ints
from kdstore.storage.keys import MAX_ID, RECORDS


def contains(reader: Reader, ids: Ints) -> Array:
    places, _, _ = _locate(reader, ids)
    return _are_found(places)


def count_blocks(reader: Reader, sorted_ids: Ints) -> int:
    """Return how many blocks hold these ids."""
    pages = _locate(reader, sorted_ids)[0]["page"]
    return len(pages[:1]) + int(np.count_nonzero(pages[1:] != pages[:-1]))


def look_up(reader: Reader, ids: Ints, *, payloads: bool = True) -> tuple[Rows, Array | None]:
    """Return the records that exist, in the order asked, and which they are; None if they all do."""
    places, count, payload_bytes = _locate(reader, ids)
    rows = _read(reader, places, count, payload_bytes * payloads)
    return rows, None if count == len(ids) else _are_found(places)


def require_found(ids: Ints, found: Array | None) -> None:
    if found is not None:
        raise MissingIdError(f"id {ids[found.argmin()]} is not in the store")


def scan(reader: Reader, step_bytes: int = budget.STEP_BYTES, *, payloads: bool = True) -> Iterator[Rows]:
    """Yield every record, in the order of the ids."""
    last_id = -1
    with reader.snapshot.mapping.reading_ahead():
        while last_id < MAX_ID:
            blocks = max(1, step_bytes // reader.layout.page_bytes)
            rows, last_id, _ = read_blocks(reader, last_id + 1, blocks, payloads=payloads)
            if len(rows):
                yield rows


def read_blocks(reader: Reader, first_id: int, most: int, *, payloads: bool = True) -> tuple[Rows, int, Ints]:
    """Return the records of consecutive blocks, the last id that those cover, and their keys."""
    blocks = np.empty(most, BlockSlice.dtype)
    found, count, payload_bytes, _ = locate_blocks(reader.pager, np.array([first_id]), 1, False, most, blocks, most)
    last_ids = blocks["last_id"][:found]
    return _read(reader, blocks[:found], count, payload_bytes * payloads), int(last_ids[-1]), last_ids + RECORDS


def read_block_at(reader: Reader, offset: int, count: int) -> Rows:
    """Return the records of a verified block at that place in the file."""
    block = np.zeros(1, BlockSlice.dtype)
    block["page"], block["stop"] = reader.pager.file + offset, count
    return _read(reader, block, count, reader.layout.page_bytes)


def put(reader: Reader, writer: Writer, rows: Rows) -> int | None:
    """Add or replace records, which are sorted by id. Returns one of the ids that were there before, if any."""
    writer.header.has_payloads |= len(rows.payload_bytes()) > 0
    return _merge(reader, writer, rows, removing=False)


def remove(reader: Reader, writer: Writer, rows: Rows) -> None:
    _merge(reader, writer, rows, removing=True)


def _locate(reader: Reader, ids: Ints) -> tuple[Array, int, int]:
    places = np.empty(len(ids), BlockSlice.dtype)
    return places, *locate_ids(reader.pager, ids, ids.argsort(), len(ids), places)


def _are_found(places: Array) -> Array:
    are_found: Array = places["start"] != places["stop"]
    return are_found


def _blank(reader: Reader, count: int, payload_bytes: int) -> Rows:
    return Rows.blank(count, reader.layout.dim, reader.layout.dtype, reader.header.columns, payload_bytes)


def _read(reader: Reader, slices: Array, count: int, payload_bytes: int) -> Rows:
    rows = _blank(reader, count, payload_bytes)
    read_slices(reader.layout_view, slices, len(slices), rows.view(count=0))
    return rows


def _merge(reader: Reader, writer: Writer, changes: Rows, removing: bool) -> int | None:
    header, existing = writer.header, None
    step = max(2, budget.STEP.of(writer.memory) // reader.layout.page_bytes)
    left = len(changes.ids)
    while left:
        old = np.empty(min(step, 2 * left), BlockSlice.dtype)
        blocks, count, payload_bytes, covered = locate_blocks(
            reader.pager, changes.ids, left, removing, 0, old, len(old)
        )
        left -= covered
        part, changes = (changes[:covered], changes[covered:]) if left else (changes, changes)
        if count == 0 and blocks == 1 and not removing:
            merged, old["stop"] = part, covered
        else:
            merged = _blank(reader, count + covered, payload_bytes + len(part.payload_bytes()))
            found = merge_blocks(reader.layout_view, old, blocks, part.view(), removing, merged.view(count=0))
            existing = existing if found < 0 else found
        records, new = merged.view(), np.empty(len(merged) + blocks, BlockSlice.dtype)
        new = new[: cut_into_blocks(reader.layout_view, records, old, blocks, new)]
        new_keys = new["last_id"] + RECORDS
        if blocks > 1:
            old_keys = old["last_id"][:blocks] + RECORDS
            writer.drop(old_keys[new_keys[new_keys.searchsorted(old_keys)] != old_keys])
        header.record_pages += len(new) - (blocks if header.record_pages else 0)
        for start in range(0, len(new), step):
            pages = writer.blank_pages(min(step, len(new) - start))
            write_blocks(reader.layout_view, records, new[start:], len(pages), pages)
            writer.put_pages(new_keys[start : start + step], pages)
    return existing
