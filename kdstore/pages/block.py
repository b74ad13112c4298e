"""The fields of a record block: records in the order of their ids, which are stored as runs."""

from typing import NamedTuple

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.memory import view
from kdstore.jit.structs import Bytes, Int32s, Int64s, Pointer
from kdstore.pages.page import RECORD_BLOCK, LayoutView, head_of
from kdstore.storage.layout import BIN_HEADER, BODY_AT, INLINE_PAYLOAD_BYTES

BLOCK_OVERHEAD = BODY_AT + 6 * BIN_HEADER
RUN_BYTES = 10


class Block(NamedTuple):
    run_ids: Int64s  # the first id of each run of consecutive ones
    run_ends: Pointer  # uint16: the row after each run
    points: Bytes
    labels: Int32s
    payload_ends: Int32s
    payloads: Bytes


@inlined
def field_sizes(layout: LayoutView, runs: int, rows: int, has_labels: int, has_payloads: int) -> tuple[int, ...]:
    """Of the fields before the payloads."""
    return 8 * runs, 2 * runs, rows * layout.point_bytes, 4 * rows * has_labels, 4 * rows * has_payloads


@inlined
def block_of(layout: LayoutView, page: Bytes) -> Block:
    head = head_of(page)
    sizes = field_sizes(layout, head.size, head.count, head.has_labels, head.has_payloads)
    run_ids = view(page, BODY_AT, np.int64)
    run_ends = view(run_ids, sizes[0] + BIN_HEADER, np.uint16)
    points = view(run_ends, sizes[1] + BIN_HEADER, np.uint8)
    labels = view(points, sizes[2] + BIN_HEADER, np.int32)
    payload_ends = view(labels, sizes[3] + BIN_HEADER, np.int32)
    payloads = view(payload_ends, sizes[4] + BIN_HEADER, np.uint8)
    return Block(run_ids, run_ends, points, labels, payload_ends, payloads)


@inlined
def end_before(ends: Pointer, index: int) -> int:
    """Where item `index` starts, given where each item ends."""
    return ends[index - 1] if index > 0 else 0


@compiled
def payload_bytes(layout: LayoutView, page: Bytes, start: int, stop: int) -> int:
    if not head_of(page).has_payloads:
        return 0
    ends = block_of(layout, page).payload_ends
    return end_before(ends, stop) - end_before(ends, start)


@compiled
def is_sound_block(layout: LayoutView, page: Bytes, last_id: int) -> bool:
    head = head_of(page)
    if head.height != RECORD_BLOCK or (head.has_labels | head.has_payloads) & ~1 or head.first_id < 0:
        return False
    if not 0 <= head.size <= head.count <= layout.page_bytes:
        return False
    room = layout.page_bytes - BLOCK_OVERHEAD
    for size in field_sizes(layout, head.size, head.count, head.has_labels, head.has_payloads):
        room -= size
    if room < 0:
        return False
    block, row, previous_id = block_of(layout, page), 0, head.first_id - 1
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
