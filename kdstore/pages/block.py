"""The layout of a record block: runs of ids, points, a part for each column, and payloads, in the order of ids."""

from typing import NamedTuple

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.memory import copy, view
from kdstore.jit.structs import Bytes, Int32s, Int64s, Pointer
from kdstore.pages.gather import is_zero, values_of
from kdstore.pages.overlay import first_not_below
from kdstore.pages.packing import is_sound_packing, pack, packed_bytes, unpack
from kdstore.pages.page import (
    RECORD_BLOCK,
    LayoutView,
    add_column_parts,
    add_part,
    close_frame,
    column_at,
    head_of,
    item_bytes,
    open_frame,
    size_of_part,
)
from kdstore.pages.rows import RowsView
from kdstore.storage.layout import BIN_HEADER, BODY_AT, ID_BYTES, INLINE_PAYLOAD_BYTES

_RUN_END_BYTES, _PAYLOAD_END_BYTES = 2, 4
RUN_BYTES = ID_BYTES + _RUN_END_BYTES
_OTHER_PARTS = 5  # beside the columns, after the first: run ends, points, payload ends, payloads and filler


class Block(NamedTuple):
    run_ids: Int64s  # the first id of each run of consecutive ones
    run_ends: Pointer  # uint16: the row after each run
    points: Bytes
    columns: Bytes  # the first one's part
    payload_ends: Int32s
    payloads: Bytes


@inlined
def block_of(layout: LayoutView, page: Bytes) -> Block:
    head, run_ids = head_of(page), view(page, BODY_AT, np.int64)
    run_ends = view(run_ids, head.size * ID_BYTES + BIN_HEADER, np.uint16)
    points = view(run_ends, head.size * _RUN_END_BYTES + BIN_HEADER, np.uint8)
    columns = points + ((size_of_part(points) if layout.is_packed else head.count * layout.point_bytes) + BIN_HEADER)
    payload_ends = view(column_at(layout, columns, head.columns, head.count, layout.column_count), 0, np.int32)
    payloads = view(payload_ends, head.count * head.has_payloads * _PAYLOAD_END_BYTES + BIN_HEADER, np.uint8)
    return Block(run_ids, run_ends, points, columns, payload_ends, payloads)


@inlined
def room_of(layout: LayoutView) -> int:
    """Return the bytes that a block has for its runs, rows and payloads."""
    return layout.page_bytes - BODY_AT - (_OTHER_PARTS + layout.column_count) * BIN_HEADER


@inlined
def bytes_a_row(layout: LayoutView, columns: int, has_payloads: int) -> int:
    """Return what each row takes, beside its payload and beside a point that is packed."""
    point_bytes = 0 if layout.is_packed else layout.point_bytes
    return int(point_bytes + layout.column_bytes[columns] + _PAYLOAD_END_BYTES * has_payloads)


@inlined
def packed_between(layout: LayoutView, rows: RowsView, start: int, stop: int) -> int:
    """Return what the points of some rows take, if they are packed."""
    points = view(rows.points, start * layout.point_bytes, np.int32)
    return packed_bytes(points, layout.dim, stop - start) if layout.is_packed else 0


@inlined
def read_points(layout: LayoutView, page: Bytes, start: int, stop: int, target: Bytes) -> None:
    points = block_of(layout, page).points
    if layout.is_packed:
        unpack(points, layout.dim, head_of(page).count, start, stop, view(target, 0, np.int32))
    else:
        copy(target, points + start * layout.point_bytes, (stop - start) * layout.point_bytes)


@inlined
def end_before(ends: Pointer, index: int) -> int:
    """Return where item `index` starts, given where each item ends."""
    return ends[index - 1] if index > 0 else 0


@compiled
def payload_bytes(layout: LayoutView, page: Bytes, start: int, stop: int) -> int:
    if not head_of(page).has_payloads:
        return 0
    ends = block_of(layout, page).payload_ends
    return end_before(ends, stop) - end_before(ends, start)


@inlined
def payload_of(block: Block, has_payloads: int, row: int) -> tuple[Bytes, int]:
    """Return where a row's payload starts, and its size."""
    start = end_before(block.payload_ends, row) if has_payloads else 0
    return block.payloads + start, block.payload_ends[row] - start if has_payloads else 0


@compiled
def is_sound_block(layout: LayoutView, page: Bytes, last_id: int) -> bool:
    head = head_of(page)
    if (
        head.height != RECORD_BLOCK
        or head.columns >> layout.column_count
        or head.has_payloads & ~1
        or head.first_id < 0
    ):
        return False
    if not 0 <= head.size <= head.count <= layout.page_bytes:
        return False
    room = room_of(layout) - head.size * RUN_BYTES - head.count * bytes_a_row(layout, head.columns, head.has_payloads)
    if room < 0:
        return False
    block, row, previous_id = block_of(layout, page), 0, head.first_id - 1
    if layout.is_packed:
        room -= size_of_part(block.points)
        if room < 0 or not is_sound_packing(block.points, layout.dim, head.count, size_of_part(block.points)):
            return False
    for run in range(head.size):
        first, length = block.run_ids[run], block.run_ends[run] - row
        if length < 1 or not previous_id < first <= last_id - (length - 1):
            return False
        row, previous_id = row + length, first + (length - 1)
    for i in range(head.count * head.has_payloads):
        start = end_before(block.payload_ends, i)
        if not start <= block.payload_ends[i] <= min(room, start + INLINE_PAYLOAD_BYTES):
            return False
    return bool(row == head.count)


@compiled
def find_row(layout: LayoutView, page: Bytes, record_id: int) -> tuple[int, int]:
    """Return the number of rows before the id, and of those up to it: one more, if it is there."""
    block, runs = block_of(layout, page), head_of(page).size
    run = first_not_below(block.run_ids, runs, record_id)
    start = end_before(block.run_ends, run)
    if run < runs and block.run_ids[run] == record_id:
        return start, start + 1
    if run == 0:
        return 0, 0
    previous = end_before(block.run_ends, run - 1)
    offset = record_id - block.run_ids[run - 1]
    return (previous + offset, previous + offset + 1) if offset < start - previous else (start, start)


@compiled
def read_block(layout: LayoutView, page: Bytes, start: int, stop: int, target: RowsView) -> None:
    """Append some of the block's rows to `target`."""
    head, block, at, count = head_of(page), block_of(layout, page), target.count, stop - start
    run, row = first_not_below(block.run_ends, head.size, start + 1), start
    while row < stop:
        first_id, first_row = block.run_ids[run], end_before(block.run_ends, run)
        ids, end = target.ids + (at - start), min(stop, block.run_ends[run])
        for i in range(row, end):
            ids[i] = first_id + (i - first_row)
        run, row = run + 1, end
    read_points(layout, page, start, stop, target.points + at * layout.point_bytes)
    for place in range(layout.column_count):
        size = item_bytes(layout, head.columns & target.columns, place)
        if size > 0:
            values = column_at(layout, block.columns, head.columns, head.count, place)
            copy(values_of(target, place) + at * size, values + start * size, count * size)
    if target.has_payloads:
        base = target.offsets[at]
        first = end_before(block.payload_ends, start) if head.has_payloads else 0
        for i in range(count):
            target.offsets[at + i + 1] = base + (block.payload_ends[start + i] - first if head.has_payloads else 0)
        copy(target.payloads + base, block.payloads + first, target.offsets[at + count] - base)
    target.count += count


@inlined
def payloads_between(rows: RowsView, start: int, stop: int) -> int:
    return rows.offsets[stop] - rows.offsets[start] if rows.has_payloads else 0


@compiled
def survey(layout: LayoutView, rows: RowsView, start: int, stop: int) -> tuple[int, int, int]:
    """Return what a block of some rows needs: its number of runs, its columns, and whether it has payloads."""
    runs, columns = min(1, stop - start), 0
    for row in range(start + 1, stop):
        runs += rows.ids[row] - 1 != rows.ids[row - 1]
    for place in range(layout.column_count):
        size = item_bytes(layout, rows.columns, place)
        if size > 0 and not is_zero(values_of(rows, place) + start * size, (stop - start) * size):
            columns |= 1 << place
    return runs, columns, int(payloads_between(rows, start, stop) > 0)


@inlined
def write_block(layout: LayoutView, page: Bytes, rows: RowsView, start: int, stop: int, first_id: int) -> None:
    head, count, payloads = head_of(page), stop - start, payloads_between(rows, start, stop)
    runs, columns, has_payloads = survey(layout, rows, start, stop)
    at = add_part(page, open_frame(layout, page, runs * ID_BYTES), runs * _RUN_END_BYTES)
    point_bytes = packed_between(layout, rows, start, stop) if layout.is_packed else count * layout.point_bytes
    at = add_column_parts(layout, page, add_part(page, at, point_bytes), columns, layout.column_count, count)
    at = add_part(page, at, count * has_payloads * _PAYLOAD_END_BYTES)
    close_frame(layout, page, add_part(page, at, payloads))
    head.height, head.count, head.size, head.first_id = RECORD_BLOCK, count, runs, first_id
    head.columns, head.has_payloads = columns, has_payloads
    block, ids, run = block_of(layout, page), rows.ids + start, -1
    for row in range(count if runs > 1 else runs):
        if row == 0 or ids[row] - 1 != ids[row - 1]:
            run += 1
            block.run_ids[run] = ids[row]
        block.run_ends[run] = row + 1 if runs > 1 else count
    if layout.is_packed:
        pack(view(rows.points, start * layout.point_bytes, np.int32), layout.dim, count, block.points)
    else:
        copy(block.points, rows.points + start * layout.point_bytes, point_bytes)
    for place in range(layout.column_count):
        size = item_bytes(layout, columns, place)
        if size > 0:
            values = values_of(rows, place) + start * size
            copy(column_at(layout, block.columns, columns, count, place), values, count * size)
    if has_payloads:
        for row in range(count):
            block.payload_ends[row] = payloads_between(rows, start, start + row + 1)
        copy(block.payloads, rows.payloads + rows.offsets[start], payloads)
