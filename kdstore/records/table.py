"""The record table, which maps each id to its point, columns and payload; and the other tables of blocks."""

from collections.abc import Iterator

import numpy as np

from kdstore import budget
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, is_ascending
from kdstore.pages.writer import PageWriter
from kdstore.records.blocks import (
    BlockSlice,
    cut_into_blocks,
    holds_id,
    locate_blocks,
    locate_ids,
    merge_blocks,
    read_slices,
    write_blocks,
)
from kdstore.results import Array, Ints
from kdstore.storage.keys import HASH_TABLE, MAX_ID, RECORD_TABLE, Table

# For scattered ids that are a large share of a table, reading all of it costs less than sorting and finding them.
_MANY_IDS, _RECORDS_AN_ID, _MOST_WHOLE_BYTES = 2**14, 6, 256 << 20


def contains(reader: Reader, ids: Ints, table: Table = RECORD_TABLE) -> Array:
    places, _, _ = locate(reader, table, ids)
    return _are_found(places)


def has_id(reader: Reader, record_id: int) -> bool:
    """Like `contains`, for one id, in a fraction of the time."""
    return holds_id(reader.pager, record_id)


def count_blocks(reader: Reader, sorted_ids: Ints) -> int:
    """Return how many blocks hold these ids."""
    pages = locate(reader, RECORD_TABLE, sorted_ids)[0]["page"]
    return len(pages[:1]) + int(np.count_nonzero(pages[1:] != pages[:-1]))


def look_up(
    reader: Reader, ids: Ints, *, payloads: bool = True, table: Table = RECORD_TABLE
) -> tuple[Rows, Array | None]:
    """Return the records that exist, in the order asked, and which they are; None if they all do."""
    if len(ids) >= _MANY_IDS and _is_quicker_whole(reader, table, ids):
        return _pick_from_whole(reader, table, ids, payloads)
    places, count, payload_bytes = locate(reader, table, ids)
    rows = _read(reader, table, places, count, payload_bytes * payloads)
    return rows, None if count == len(ids) else _are_found(places)


def scan(
    reader: Reader, step_bytes: int = budget.STEP_BYTES, *, payloads: bool = True, table: Table = RECORD_TABLE
) -> Iterator[Rows]:
    """Yield every record, in the order of the ids."""
    last_id = -1
    with reader.snapshot.mapping.reading_ahead():
        while last_id < MAX_ID:
            blocks = max(1, step_bytes // reader.layout.page_bytes)
            rows, last_id, _ = read_blocks(reader, table, last_id + 1, blocks, payloads=payloads)
            if len(rows):
                yield rows


def read_blocks(
    reader: Reader, table: Table, first_id: int, most: int, *, payloads: bool = True
) -> tuple[Rows, int, Ints]:
    """Return the records of consecutive blocks, the last id that those cover, and their keys."""
    blocks, start = np.empty(most, BlockSlice.dtype), np.array([first_id])
    found, count, size, _ = locate_blocks(
        reader.pager, reader.view_of_table(table), start, 1, False, most, blocks, most
    )
    last_ids = blocks["last_id"][:found]
    return _read(reader, table, blocks[:found], count, size * payloads), int(last_ids[-1]), table.keys_of(last_ids)


def read_block_at(reader: Reader, table: Table, offset: int, count: int) -> Rows:
    """Return the records of a verified block at that place in the file."""
    block = np.zeros(1, BlockSlice.dtype)
    block["page"], block["stop"] = reader.pager.file + offset, count
    return _read(reader, table, block, count, reader.layout.page_bytes)


def put(reader: Reader, writer: PageWriter, rows: Rows, table: Table = RECORD_TABLE) -> int | None:
    """Add or replace records, which are sorted by id. Returns one of the ids that were there before, if any."""
    writer.header.has_payloads |= table is RECORD_TABLE and len(rows.payload_bytes()) > 0
    return _merge(reader, writer, table, rows, removing=False)


def remove(reader: Reader, writer: PageWriter, rows: Rows, table: Table = RECORD_TABLE) -> None:
    _merge(reader, writer, table, rows, removing=True)


def locate(reader: Reader, table: Table, ids: Ints) -> tuple[Array, int, int]:
    """Return a slice of a block for each id, the number that are found, and the bytes of their payloads."""
    places = np.empty(len(ids), BlockSlice.dtype)
    return places, *locate_ids(reader.pager, reader.view_of_table(table), ids, ids.argsort(), len(ids), places)


def _is_quicker_whole(reader: Reader, table: Table, ids: Ints) -> bool:
    header = reader.header
    size = header.blocks[table.number] * reader.layout.page_bytes
    is_dense = 0 < header.count <= _RECORDS_AN_ID * len(ids) and header.next_id <= 2 * _RECORDS_AN_ID * len(ids)
    return is_dense and size <= _MOST_WHOLE_BYTES and table is not HASH_TABLE and not is_ascending(ids[:_MANY_IDS])


def _pick_from_whole(reader: Reader, table: Table, ids: Ints, payloads: bool) -> tuple[Rows, Array | None]:
    with reader.snapshot.mapping.reading_ahead():
        rows = read_blocks(reader, table, 0, reader.header.blocks[table.number], payloads=payloads)[0]
    if rows.ids.item(-1) == len(rows) - 1 and ids.view(np.uint64).max() < len(rows):
        return rows.take(ids), None
    places = np.full(rows.ids.item(-1) + 2, -1)  # the last is for the padding, and for all greater ids
    places[rows.ids] = np.arange(len(rows))
    found = (places := places.take(np.minimum(ids, len(places) - 1))) >= 0
    return (rows.take(places), None) if found.all() else (rows.take(places[found]), found)


def _are_found(places: Array) -> Array:
    are_found: Array = places["start"] != places["stop"]
    return are_found


def _blank(reader: Reader, table: Table, count: int, payload_bytes: int) -> Rows:
    if table is RECORD_TABLE:
        return Rows.blank(count, reader.layout.dim, reader.layout.dtype, reader.header.columns, payload_bytes)
    return Rows.blank(count, int(table is HASH_TABLE), np.dtype(np.int64), (), payload_bytes)


def _read(reader: Reader, table: Table, slices: Array, count: int, payload_bytes: int) -> Rows:
    rows = _blank(reader, table, count, payload_bytes)
    read_slices(reader.view_of_table(table).layout, slices, len(slices), rows.view(count=0))
    return rows


def _merge(reader: Reader, writer: PageWriter, table: Table, changes: Rows, removing: bool) -> int | None:
    stored, existing = writer.header.blocks, None
    step = max(2, budget.STEP.of(writer.memory) // reader.layout.page_bytes)
    left = len(changes.ids)
    while left:
        old, view = np.empty(min(step, 2 * left), BlockSlice.dtype), reader.view_of_table(table)
        blocks, count, payload_bytes, covered = locate_blocks(
            reader.pager, view, changes.ids, left, removing, 0, old, len(old)
        )
        left -= covered
        part, changes = (changes[:covered], changes[covered:]) if left else (changes, changes)
        if count == 0 and blocks == 1 and not removing:
            merged, old["stop"] = part, covered
        else:
            merged = _blank(reader, table, count + covered, payload_bytes + len(part.payload_bytes()))
            found = merge_blocks(view.layout, old, blocks, part.view(), removing, merged.view(count=0))
            existing = existing if found < 0 else found
        records, new = merged.view(), np.empty(len(merged) + blocks, BlockSlice.dtype)
        new = new[: cut_into_blocks(view.layout, records, old, blocks, new)]
        new_keys = table.keys_of(new["last_id"])
        if blocks > 1:
            old_keys = table.keys_of(old["last_id"][:blocks])
            writer.drop(old_keys[new_keys[new_keys.searchsorted(old_keys)] != old_keys])
        stored[table.number] += len(new) - (blocks if stored[table.number] else 0)
        for start in range(0, len(new), step):
            pages = writer.blank_pages(min(step, len(new) - start))
            write_blocks(view.layout, records, new[start:], len(pages), pages)
            writer.put_pages(new_keys[start : start + step], pages)
    return existing
