"""Kernels on string ids. They travel as the payloads of rows, in UTF-8."""

import numpy as np

from kdstore.jit import objects
from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import view
from kdstore.jit.objects import kernel_on_objects
from kdstore.jit.structs import Bytes, Int64s
from kdstore.pages.block import block_of, end_before, find_row, payload_of, payloads_between
from kdstore.pages.overlay import first_not_below
from kdstore.pages.page import LayoutView, head_of, scramble
from kdstore.pages.pager import Pager, TableView, fetch_block
from kdstore.pages.rows import RowsView
from kdstore.records.blocks import BlockSlices
from kdstore.storage.keys import STRING_TABLE

# A row of the hash table has a 48-bit hash and then a slot, so that strings with one hash lie side by side.
SLOTS = 2**12
_HASH_MASK = (2**48 - 1) * SLOTS
_STRING_TABLE = STRING_TABLE.number
ABSENT, TAKEN = -1, -2  # in place of an id: no string has this hash; or only others do


@inlined
def _string_at(strings: RowsView, row: int) -> tuple[Bytes, int]:
    # Rows whose strings are all empty may have no offsets.
    start = strings.offsets[row] if strings.has_payloads else 0
    return strings.payloads + start, payloads_between(strings, row, row + 1)


@compiled
def _are_equal(first: Bytes, size: int, second: Bytes, second_size: int) -> bool:
    difference = size ^ second_size
    for at in range(0 if difference else size):
        difference |= first[at] ^ second[at]
    return difference == 0


@kernel
def hash_all(strings: RowsView, hashes: Int64s) -> None:
    """Give each string the id of its first slot."""
    for row in range(strings.count):
        (data, size), rest = _string_at(strings, row), 0
        mixed = scramble(size + 1, 0)
        for at in range(0, size - 7, 8):
            mixed = scramble(scramble(mixed ^ np.uint64(view(data, at, np.int64)[0]), 1), 2)
        for at in range(size & -8, size):
            rest = rest << 8 | data[at]
        hashes[row] = np.int64(scramble(scramble(mixed ^ np.uint64(rest), 1), 2) >> np.uint64(4)) & _HASH_MASK


@kernel
def find_all(
    pager: Pager, table: TableView, strings: RowsView, hashes: Int64s, order: Int64s, ids: Int64s, slots: Int64s
) -> None:
    """Give each string its record's id, and its row's id in the hash table. `order` sorts the hashes."""
    page, first_id, last_id = pager.blank, 0, -1
    for rank in range(strings.count):
        row = order[rank]
        (data, size), wanted, end = _string_at(strings, row), hashes[row], hashes[row] + (SLOTS - 1)
        ids[row] = ABSENT
        while wanted < end and ids[row] < 0:
            if not first_id <= wanted <= last_id:
                page, last_id = fetch_block(pager, table, wanted)
                first_id = head_of(page).first_id
            head, block = head_of(page), block_of(table.layout, page)
            # The last slot is never used, so no run reaches from one hash to the next.
            run = first_not_below(block.run_ids, head.size, wanted)
            while run < head.size and block.run_ids[run] < end:
                start = end_before(block.run_ends, run)
                for at in range(start, block.run_ends[run]):
                    stored, stored_size = payload_of(block, head.has_payloads, at)
                    if _are_equal(data, size, stored, stored_size):
                        ids[row], slots[row] = view(block.points, 0, np.int64)[at], block.run_ids[run] + (at - start)
                    elif ids[row] == ABSENT:
                        ids[row] = TAKEN
                run += 1
            wanted = min(last_id, end) + 1


@kernel
def find_firsts(strings: RowsView, hashes: Int64s, order: Int64s, firsts: Int64s, distinct: Int64s) -> None:
    """Give each row the first that has the same string. `order` sorts the hashes, and `distinct` is scratch."""
    count = 0
    for rank in range(strings.count):
        row = order[rank]
        if rank == 0 or hashes[row] != hashes[order[rank - 1]]:
            count = 0
        known = 0
        while known < count:
            (data, size), (other, other_size) = _string_at(strings, row), _string_at(strings, distinct[known])
            if _are_equal(data, size, other, other_size):
                break
            known += 1
        if known == count:
            distinct[count], firsts[row] = row, row
            count += 1
        # The row that was met first stands for them all, and keeps the least.
        firsts[distinct[known]] = min(firsts[distinct[known]], row)
        if row != distinct[known]:
            firsts[row] = ~distinct[known]
    for row in range(strings.count):
        if firsts[row] < 0:
            firsts[row] = firsts[~firsts[row]]


@inlined
def _put_text(items: int, row: int, data: Bytes, size: int) -> None:
    text, slot = objects.new_text(data, size, 0), view(objects.memory_at(items), 8 * row, np.int64)
    if not text:
        objects.clear_error()
        raise MemoryError
    objects.drop(slot[0])
    slot[0] = text


@kernel_on_objects
def make_objects(arguments: tuple[RowsView, int, int, int]) -> None:
    """Put the strings of rows `start` to `stop` in the array of objects at the address `items`."""
    strings, start, stop, items = arguments
    for row in range(start, stop):
        data, size = _string_at(strings, row)
        _put_text(items, row, data, size)


@kernel_on_objects
def make_stored_objects(arguments: tuple[LayoutView, BlockSlices, int, int]) -> None:
    """Like `make_objects`, for the strings at some places in their table. An empty place leaves its item alone."""
    layout, places, count, items = arguments
    for row in range(count):
        place = places[row]
        if place.start < place.stop:
            data, size = payload_of(block_of(layout, place.page), head_of(place.page).has_payloads, place.start)
            _put_text(items, row, data, size)


@kernel_on_objects
def find_objects(arguments: tuple[Pager, Int64s, int, int]) -> bool:
    """Like `make_stored_objects`, for a few ids. It gives up if one is absent, or if pages are coming from the disk."""
    pager, ids, count, items = arguments
    table = pager.tables[_STRING_TABLE]
    for i in range(count):
        if ids[i] >= 0:
            if pager.coldness > 0:
                return False
            page = fetch_block(pager, table, ids[i])[0]
            row, after = find_row(table.layout, page, ids[i])
            if after == row:
                return False
            data, size = payload_of(block_of(table.layout, page), head_of(page).has_payloads, row)
            _put_text(items, i, data, size)
    return True
