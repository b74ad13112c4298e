"""Tables: looking up ids, merging changes into blocks, and cutting records into new blocks."""

from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import copy
from kdstore.jit.structs import Bytes, Int64s, Struct
from kdstore.pages.block import (
    RUN_BYTES,
    bytes_a_row,
    find_row,
    packed_between,
    payload_bytes,
    payloads_between,
    read_block,
    room_of,
    survey,
    write_block,
)
from kdstore.pages.gather import values_of
from kdstore.pages.overlay import first_not_below
from kdstore.pages.page import LayoutView, head_of, item_bytes, scramble
from kdstore.pages.pager import Pager, TableView, fetch_block
from kdstore.pages.rows import RowsView
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import GROUP_ROWS

_SPARSE_DIVISOR = 4  # a block that is under a quarter full joins the next


class BlockSlice(Struct):
    """Consecutive rows, of a block or bound for one, and the range of ids that the block covers."""

    page: Bytes
    start: int
    stop: int
    first_id: int
    last_id: int


BlockSlices = Annotated[Any, BlockSlice]


@compiled
def _append_rows(layout: LayoutView, source: RowsView, start: int, stop: int, target: RowsView) -> None:
    at, count, point_bytes = target.count, stop - start, layout.point_bytes
    copy(target.ids + at, source.ids + start, count)
    copy(target.points + at * point_bytes, source.points + start * point_bytes, count * point_bytes)
    for place in range(layout.column_count):
        size = item_bytes(layout, source.columns & target.columns, place)
        if size > 0:
            copy(values_of(target, place) + at * size, values_of(source, place) + start * size, count * size)
    if target.has_payloads:
        base, first = target.offsets[at], source.offsets[start] if source.has_payloads else 0
        for i in range(1, count + 1):
            target.offsets[at + i] = base + (source.offsets[start + i] - first if source.has_payloads else 0)
        copy(target.payloads + base, source.payloads + first, target.offsets[at + count] - base)
    target.count += count


@kernel
def locate_ids(
    pager: Pager, table: TableView, ids: Int64s, order: Int64s, count: int, places: BlockSlices
) -> tuple[int, int]:
    """Give each id a slice of one row, or of none. `order` sorts the ids. Returns their rows and payload bytes."""
    page, last_id, rows, size = pager.blank, -1, 0, 0
    for rank in range(count):
        record_id, place = ids[order[rank]], places[order[rank]]
        # The padding -1 comes first, and is not found in the blank block.
        if record_id > last_id:
            page, last_id = fetch_block(pager, table, record_id)
        place.page = page
        place.start, place.stop = find_row(table.layout, page, record_id)
        rows += place.stop - place.start
        size += payload_bytes(table.layout, page, place.start, place.stop)
    return rows, size


@kernel
def holds_id(pager: Pager, record_id: int) -> bool:
    before, after = find_row(pager.layout, fetch_block(pager, pager.tables[0], record_id)[0], record_id)
    return after > before


@kernel
def locate_blocks(
    pager: Pager,
    table: TableView,
    ids: Int64s,
    count: int,
    removing: bool,
    following: int,
    blocks: BlockSlices,
    room: int,
) -> tuple[int, int, int, int]:
    """Find the blocks that hold some sorted ids, and the `following` ones after the last id.

    A block that a removal leaves sparse brings the next with it. Returns the numbers of blocks, of their rows
    and payload bytes, and of the ids that they cover, which is not all if `room` ran out.
    """
    layout, found, rows, size, covered = table.layout, 0, 0, 0, 0
    record_id = ids[0]
    while found < room:
        page, last_id = fetch_block(pager, table, record_id)
        head, block = head_of(page), blocks[found]
        block.page, block.start, block.stop, block.first_id, block.last_id = page, 0, head.count, head.first_id, last_id
        payloads = payload_bytes(layout, page, 0, head.count)
        found, rows, size = found + 1, rows + head.count, size + payloads
        changed = count - covered if last_id == MAX_ID else first_not_below(ids + covered, count - covered, last_id + 1)
        covered += changed
        left = head.count - changed
        if last_id == MAX_ID:
            break
        if removing and changed > 0 and _is_sparse(layout, left, payloads * left // max(head.count, 1)):
            record_id = last_id + 1
        elif covered < count:
            record_id = ids[covered]
        elif following > 0:
            record_id, following = last_id + 1, following - 1
        else:
            break
    return found, rows, size, covered


@kernel
def read_slices(layout: LayoutView, slices: BlockSlices, count: int, target: RowsView) -> None:
    for i in range(count):
        read_block(layout, slices[i].page, slices[i].start, slices[i].stop, target)


@kernel
def merge_blocks(
    layout: LayoutView, blocks: BlockSlices, count: int, changes: RowsView, removing: bool, target: RowsView
) -> int:
    """Merge changes into `target`, and turn each block's slice to its rows there. Returns a replaced id, or -1."""
    change, existing = 0, -1
    for i in range(count):
        block, row = blocks[i], 0
        rows, block.start = block.stop, target.count
        while change < changes.count and changes.ids[change] <= block.last_id:
            before, after = find_row(layout, block.page, changes.ids[change])
            if after > before:
                existing = changes.ids[change]
            read_block(layout, block.page, row, before, target)
            # At the end of the last block, all the rest follow at once.
            stop = changes.count if before == rows and block.last_id == MAX_ID else change + 1
            if not removing:
                _append_rows(layout, changes, change, stop, target)
            change, row = stop, after
        read_block(layout, block.page, row, rows, target)
        block.stop = target.count
    return existing


@inlined
def _is_sparse(layout: LayoutView, rows: int, payloads: int) -> bool:
    size = rows * (layout.point_bytes + RUN_BYTES) + payloads
    return _SPARSE_DIVISOR * rows < layout.block_rows and _SPARSE_DIVISOR * size < layout.page_bytes


@kernel
def cut_into_blocks(layout: LayoutView, records: RowsView, old: BlockSlices, count: int, new: BlockSlices) -> int:
    """Cut each old block's merged rows into blocks that fit, joining a sparse one to its neighbour."""
    room, made, i = room_of(layout), 0, 0
    ids = records.ids
    while i < count:
        start, first_id = old[i].start, old[i].first_id
        while (
            i + 1 < count
            and old[i + 1].first_id - 1 == old[i].last_id
            and _is_sparse(layout, old[i].stop - start, payloads_between(records, start, old[i].stop))
        ):
            i += 1
        stop, last_id = old[i].stop, old[i].last_id
        runs, columns, has_payloads = survey(layout, records, start, stop)
        row_bytes = bytes_a_row(layout, columns, has_payloads)
        left = runs * RUN_BYTES + (stop - start) * row_bytes + payloads_between(records, start, stop)
        left += packed_between(layout, records, start, stop)  # only a guess after a cut, which moves the groups
        while True:
            # New ids mostly go at the end, so blocks there are filled. Elsewhere they share the spare room.
            parts = max((left + room - 1) // room, (stop - start + layout.block_rows - 1) // layout.block_rows, 1)
            share = room if last_id == MAX_ID else max(1, left // parts)
            row, used = start, 0
            if parts == 1 and left + RUN_BYTES <= room and not layout.is_packed:
                row = stop
            while row < min(stop, start + layout.block_rows) and (used < share or parts == 1):
                cost = row_bytes + payloads_between(records, row, row + 1)
                cost += RUN_BYTES * (row == start or ids[row] - 1 != ids[row - 1])
                if layout.is_packed and (row - start) % GROUP_ROWS == 0:
                    cost += packed_between(layout, records, row, min(row + GROUP_ROWS, stop))
                if used + cost > room:
                    break
                row, used = row + 1, used + cost
            block = new[made]
            block.start, block.stop, block.first_id = start, row, first_id
            block.last_id = last_id if row == stop else ids[row] - 1
            made += 1
            if row == stop:
                break
            start, first_id, left = row, ids[row], left - used + RUN_BYTES * (ids[row] - 1 == ids[row - 1])
        i += 1
    return made


@kernel
def write_blocks(layout: LayoutView, records: RowsView, blocks: BlockSlices, count: int, pages: Bytes) -> None:
    for i in range(count):
        write_block(layout, pages + i * layout.page_bytes, records, blocks[i].start, blocks[i].stop, blocks[i].first_id)


@kernel
def fingerprint(layout: LayoutView, coordinates: Int64s, width: int, records: RowsView) -> np.uint64:
    """Return a sum over the records that does not depend on their order. `coordinates` are the bits of float64s."""
    total = np.uint64(0)
    for row in range(records.count):
        mixed = scramble(records.ids[row], 0)
        for axis in range(layout.dim):
            mixed += scramble(coordinates[row * width + axis], 1 + axis)
        for place in range(layout.column_count):
            size, word = item_bytes(layout, records.columns, place), np.uint64(0)
            for at in range(row * size, row * size + size):
                word = scramble(word + np.uint64(values_of(records, place)[at]), 0)
            mixed += scramble(word, 1 + layout.dim + place)
        total += scramble(scramble(mixed, 1), 2)
    return total
