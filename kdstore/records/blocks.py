"""The record table: looking up ids, merging changes into blocks, and cutting records into new blocks."""

from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import copy
from kdstore.jit.structs import Bytes, Int32s, Int64s, Struct
from kdstore.pages.block import BLOCK_OVERHEAD, RUN_BYTES, block_of, end_before, field_sizes, payload_bytes
from kdstore.pages.overlay import first_not_below
from kdstore.pages.page import RECORD_BLOCK, LayoutView, frame, head_of, scramble
from kdstore.pages.pager import Pager, fetch_block
from kdstore.storage.keys import MAX_ID


class Records(Struct):
    """`Rows`, for kernels."""

    count: int
    points: Bytes
    ids: Int64s
    has_labels: bool
    labels: Int32s
    has_payloads: bool
    offsets: Int64s  # of each payload in `payloads`, then of their end
    payloads: Bytes


class Stretch(Struct):
    """Consecutive rows, of a block or bound for one, and the range of ids that the block covers."""

    page: Bytes
    start: int
    stop: int
    first_id: int
    last_id: int


Stretches = Annotated[Any, Stretch]


@compiled
def find_row(layout: LayoutView, page: Bytes, record_id: int) -> tuple[int, int]:
    """The rows before the id, and the rows up to it: one more, if it is there."""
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
def _append_from_block(layout: LayoutView, page: Bytes, start: int, stop: int, target: Records) -> None:
    head, block, at, count = head_of(page), block_of(layout, page), target.count, stop - start
    run, row = first_not_below(block.run_ends, head.size, start + 1), start
    while row < stop:
        first_id, first_row = block.run_ids[run], end_before(block.run_ends, run)
        ids, end = target.ids + (at - start), min(stop, block.run_ends[run])
        for i in range(row, end):
            ids[i] = first_id + (i - first_row)
        run, row = run + 1, end
    copy(target.points + at * layout.point_bytes, block.points + start * layout.point_bytes, count * layout.point_bytes)
    if target.has_labels and head.has_labels:
        copy(target.labels + at, block.labels + start, count)
    if target.has_payloads:
        base = target.offsets[at]
        first = end_before(block.payload_ends, start) if head.has_payloads else 0
        for i in range(count):
            target.offsets[at + i + 1] = base + (block.payload_ends[start + i] - first if head.has_payloads else 0)
        copy(target.payloads + base, block.payloads + first, target.offsets[at + count] - base)
    target.count += count


@compiled
def _append_from_records(point_bytes: int, source: Records, start: int, stop: int, target: Records) -> None:
    at, count = target.count, stop - start
    copy(target.ids + at, source.ids + start, count)
    copy(target.points + at * point_bytes, source.points + start * point_bytes, count * point_bytes)
    if source.has_labels:
        copy(target.labels + at, source.labels + start, count)
    if target.has_payloads:
        base, first = target.offsets[at], source.offsets[start] if source.has_payloads else 0
        for i in range(1, count + 1):
            target.offsets[at + i] = base + (source.offsets[start + i] - first if source.has_payloads else 0)
        copy(target.payloads + base, source.payloads + first, target.offsets[at + count] - base)
    target.count += count


@kernel
def take_records(point_bytes: int, source: Records, rows: Int64s, count: int, target: Records) -> None:
    for i in range(count):
        _append_from_records(point_bytes, source, rows[i], rows[i] + 1, target)


@kernel
def locate_ids(pager: Pager, ids: Int64s, order: Int64s, count: int, places: Stretches) -> tuple[int, int]:
    """A stretch of one row for each id, or of none. `order` sorts the ids. Returns their rows and payload bytes."""
    page, last_id, rows, size = pager.blank, -1, 0, 0
    for rank in range(count):
        record_id, place = ids[order[rank]], places[order[rank]]
        if record_id > last_id:
            page, last_id = fetch_block(pager, record_id)
        place.page = page
        place.start, place.stop = find_row(pager.layout, page, record_id)
        rows += place.stop - place.start
        size += payload_bytes(pager.layout, page, place.start, place.stop)
    return rows, size


@kernel
def locate_blocks(
    pager: Pager, ids: Int64s, count: int, removing: bool, following: int, blocks: Stretches, room: int
) -> tuple[int, int, int, int]:
    """The blocks that hold some sorted ids, and the `following` ones after the last id.

    A block that a removal leaves sparse brings the next with it. Returns the numbers of blocks, of their rows
    and payload bytes, and of the ids that they cover, which is not all if `room` ran out.
    """
    layout, found, rows, size, covered = pager.layout, 0, 0, 0, 0
    record_id = ids[0]
    while found < room:
        page, last_id = fetch_block(pager, record_id)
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
def read_stretches(layout: LayoutView, stretches: Stretches, count: int, target: Records) -> None:
    for i in range(count):
        _append_from_block(layout, stretches[i].page, stretches[i].start, stretches[i].stop, target)


@kernel
def merge_blocks(
    layout: LayoutView, blocks: Stretches, count: int, changes: Records, removing: bool, target: Records
) -> int:
    """Each block's stretch becomes its rows in `target`. Returns an id that was already there, or -1."""
    change, existing = 0, -1
    for i in range(count):
        block, row = blocks[i], 0
        rows, block.start = block.stop, target.count
        while change < changes.count and changes.ids[change] <= block.last_id:
            before, after = find_row(layout, block.page, changes.ids[change])
            if after > before:
                existing = changes.ids[change]
            _append_from_block(layout, block.page, row, before, target)
            # At the end of the last block, all the rest follow at once.
            stop = changes.count if before == rows and block.last_id == MAX_ID else change + 1
            if not removing:
                _append_from_records(layout.point_bytes, changes, change, stop, target)
            change, row = stop, after
        _append_from_block(layout, block.page, row, rows, target)
        block.stop = target.count
    return existing


@inlined
def _is_sparse(layout: LayoutView, rows: int, payloads: int) -> bool:
    return 4 * rows < layout.block_rows and 4 * (rows * (layout.point_bytes + RUN_BYTES) + payloads) < layout.page_bytes


@inlined
def _payloads_between(records: Records, start: int, stop: int) -> int:
    return records.offsets[stop] - records.offsets[start] if records.has_payloads else 0


@compiled
def _survey(records: Records, start: int, stop: int) -> tuple[int, int, int]:
    """The runs of ids among some rows, and whether any has a label, or a payload."""
    runs, labels = min(1, stop - start), 0
    for row in range(start + 1, stop):
        runs += records.ids[row] - 1 != records.ids[row - 1]
    for row in range(start, stop if records.has_labels else start):
        labels |= records.labels[row]
    return runs, int(labels != 0), int(_payloads_between(records, start, stop) > 0)


@kernel
def cut_into_blocks(layout: LayoutView, records: Records, old: Stretches, count: int, new: Stretches) -> int:
    """Cut each old block's merged rows into blocks that fit, joining a sparse one to its neighbour."""
    room, made, i = layout.page_bytes - BLOCK_OVERHEAD, 0, 0
    ids = records.ids
    while i < count:
        start, first_id = old[i].start, old[i].first_id
        while (
            i + 1 < count
            and old[i + 1].first_id - 1 == old[i].last_id
            and _is_sparse(layout, old[i].stop - start, _payloads_between(records, start, old[i].stop))
        ):
            i += 1
        stop, last_id = old[i].stop, old[i].last_id
        runs, has_labels, has_payloads = _survey(records, start, stop)
        row_bytes = layout.point_bytes + 4 * has_labels + 4 * has_payloads
        left = runs * RUN_BYTES + (stop - start) * row_bytes + _payloads_between(records, start, stop)
        while True:
            # New ids mostly go at the end, so blocks there are filled. Elsewhere they share the spare room.
            parts = max((left + room - 1) // room, (stop - start + layout.block_rows - 1) // layout.block_rows, 1)
            share = room if last_id == MAX_ID else left // parts
            row, used = start, 0
            if parts == 1 and left + RUN_BYTES <= room:
                row = stop
            while row < min(stop, start + layout.block_rows) and (used < share or parts == 1):
                cost = row_bytes + _payloads_between(records, row, row + 1)
                cost += RUN_BYTES * (row == start or ids[row] - 1 != ids[row - 1])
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
def write_blocks(layout: LayoutView, records: Records, blocks: Stretches, count: int, pages: Bytes) -> None:
    for i in range(count):
        page, start, stop = pages + i * layout.page_bytes, blocks[i].start, blocks[i].stop
        rows, payloads = stop - start, _payloads_between(records, start, stop)
        runs, has_labels, has_payloads = _survey(records, start, stop)
        frame(page, layout.page_bytes, field_sizes(layout, runs, rows, has_labels, has_payloads) + (payloads,))  # noqa: RUF005
        head = head_of(page)
        head.height, head.count, head.size, head.first_id = RECORD_BLOCK, rows, runs, blocks[i].first_id
        head.has_labels, head.has_payloads = has_labels, has_payloads
        block, ids, run = block_of(layout, page), records.ids + start, -1
        for row in range(rows if runs > 1 else runs):
            if row == 0 or ids[row] - 1 != ids[row - 1]:
                run += 1
                block.run_ids[run] = ids[row]
            block.run_ends[run] = row + 1 if runs > 1 else rows
        copy(block.points, records.points + start * layout.point_bytes, rows * layout.point_bytes)
        copy(block.labels, records.labels + start, rows * has_labels)
        for row in range(rows * has_payloads):
            block.payload_ends[row] = _payloads_between(records, start, start + row + 1)
        if has_payloads:
            copy(block.payloads, records.payloads + records.offsets[start], payloads)


@kernel
def fingerprint(coordinates: Int64s, width: int, dim: int, records: Records) -> np.uint64:
    """A sum over the records that does not depend on their order. `coordinates` are the bits of float64s."""
    total = np.uint64(0)
    for row in range(records.count):
        mixed = scramble(records.ids[row], 0) + scramble(records.labels[row] if records.has_labels else 0, 1)
        for axis in range(dim):
            mixed += scramble(coordinates[row * width + axis], axis + 2)
        total += scramble(scramble(mixed, 1), 2)
    return total
