"""Finds pages in the overlay or the mapped file, and verifies each before any other kernel reads it."""

from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import compile_calls, compiled, inlined, kernel
from kdstore.jit.gil import Gil, let_go, let_go_if_late
from kdstore.jit.memory import prefetch, view
from kdstore.jit.simd import lowest_bit, swap_bytes
from kdstore.jit.structs import Bytes, Int64s, Struct
from kdstore.jit.system import nanoseconds, start_reading
from kdstore.pages.block import is_sound_block
from kdstore.pages.branch import is_sound_branch
from kdstore.pages.leaf import is_sound_leaf
from kdstore.pages.overlay import Overlay, first_not_below, index_of
from kdstore.pages.page import Entries, Entry, LayoutView, checksum, head_of, is_sound_tail
from kdstore.storage import btree
from kdstore.storage.keys import FIRST_PAGE, HASHES, LAST_PAGE, MAX_ID, RECORDS, STRINGS
from kdstore.storage.layout import OS_PAGE

CACHE_SLOTS = 2**17
BYTES_AHEAD = 4032  # all of a page in few dimensions; in more, enough for the processor to go on by itself
_TABLE_SHIFT = STRINGS.bit_length() - 1
_SLOW_PAGE = 16  # in `coldness`, as against -1 for a quick one
_DISK_NANOSECONDS = 25_000  # no page that is in RAM takes this long


class DamagedPageError(Exception):
    """Says what is wrong with the page that `Pager.suspect` names."""


class CacheSlot(Struct):
    key: int
    state: int
    page: Bytes
    proof: int  # the checksum that the page had when it was verified, plus `Pager.mapping`


class TableView(Struct):
    """A `Table` of one state, for kernels."""

    layout: LayoutView  # says what a row of its blocks holds
    first_key: int
    last_key: int
    is_stored: bool


class Pager(Struct):
    """One thread's way to the pages of one state of a store."""

    gil: Gil
    layout: LayoutView
    overlay: Overlay
    state: int  # a serial number; cached pages of other states do not count
    cache: Annotated[Any, CacheSlot]
    sound_tails: Bytes  # for each slot, whether its page's tail has been verified
    root: Entries
    tables: Annotated[Any, TableView]
    blank: Bytes  # the one block of a table that has none stored
    file: Bytes
    mapping: int  # a serial number for `file`; 0 for a writer, who trusts no page that was verified in another state
    file_bytes: int
    btree_page_bytes: int
    btree_root: int
    last_page: int  # of LMDB's, in this state; 0 if it is not known which are free
    free: Int64s  # a bit for each of them
    # In place of LMDB's index, a store in memory has a `Listing`.
    listed_count: int
    listed_keys: Int64s
    listed_places: Int64s
    coldness: int  # above 0 while recent pages have had to come from the disk
    suspect: int  # the key that was being read when DamagedPageError was raised


compile_calls(btree.read_u16, lambda data, at: view(data, at, np.uint16)[0], inline=True)
compile_calls(btree.read_i64, lambda data, at: view(data, at, np.int64)[0], inline=True)
compile_calls(btree.read_key, lambda data, at: swap_bytes(view(data, at, np.int64)[0]) ^ RECORDS, inline=True)
for _function in (btree.count_nodes, btree.is_leaf, btree.find_node, btree.child_of, btree.value_of, btree.seek):
    compiled(_function)


@inlined
def has_bit(bits: Int64s, number: int) -> bool:
    return bool(bits[number >> 6] >> (number & 63) & 1)


@inlined
def seek(pager: Pager, key: int) -> tuple[int, int, int]:
    if pager.listed_count:
        index = first_not_below(pager.listed_keys, pager.listed_count, key)
        return pager.listed_keys[index], pager.listed_places[2 * index], pager.listed_places[2 * index + 1]
    # One slow page may only mean that the thread was interrupted.
    if pager.coldness > _SLOW_PAGE:
        let_go(pager.gil)
    found, at, length = btree.seek(pager.file, pager.file_bytes, pager.btree_page_bytes, pager.btree_root, key)
    # One wrong bit in a link can lead to an older version of the value, whose own checksum is right.
    page = at // pager.btree_page_bytes
    if at >= 0 and pager.last_page > 0 and (page > pager.last_page or has_bit(pager.free, page)):
        at = btree.DAMAGED
    return found, at, length


@kernel
def seek_all(pager: Pager, keys: Int64s, count: int, found: Int64s) -> None:
    for i in range(count):
        found[3 * i], found[3 * i + 1], found[3 * i + 2] = seek(pager, keys[i])


@inlined
def fetch(pager: Pager, entry: Entry) -> Bytes:
    """Return the tree page that `entry` points to. Heights fall on every step down, so no path has a cycle."""
    let_go_if_late(pager.gil, pager.layout.page_bytes)
    slot = pager.cache[entry.page & CACHE_SLOTS - 1]
    is_cached = slot.key == entry.page and slot.state == pager.state
    if not is_cached or head_of(slot.page).height != entry.height or head_of(slot.page).count != entry.count:
        _remember(pager, slot, entry.page, _find_tree_page(pager, slot, entry))
    return slot.page


@compiled
def fetch_with_tail(pager: Pager, entry: Entry) -> Bytes:
    """Like `fetch`, for those who will read or copy the page's fields."""
    page = fetch(pager, entry)
    if pager.layout.field_count and not pager.sound_tails[entry.page & CACHE_SLOTS - 1]:
        pager.suspect = entry.page
        if not is_sound_tail(pager.layout, page, entry.page):
            raise DamagedPageError("the checksum of its fields is wrong")
        pager.sound_tails[entry.page & CACHE_SLOTS - 1] = True
    return page


@inlined
def _remember(pager: Pager, slot: CacheSlot, key: int, page: Bytes) -> None:
    slot.key, slot.state, slot.page, slot.proof = key, pager.state, page, head_of(page).checksum + pager.mapping


@inlined
def _is_unchanged(pager: Pager, slot: CacheSlot, key: int, at: int, length: int) -> bool:
    """Tell whether the value that LMDB's index leads to was verified in another state.

    Only the index can say where a page is now: the bytes of a replaced one can outlive it, in a page of LMDB's own.
    """
    if slot.key != key or pager.mapping == 0 or at < 0 or length != pager.layout.page_bytes:
        return False
    return bool(slot.page == pager.file + at and slot.proof == head_of(slot.page).checksum + pager.mapping)


@inlined
def fetch_ahead(pager: Pager, number: int, start: int, stop: int) -> None:
    """Ask the processor for some bytes of a page that will be wanted. A slot that holds another does no harm."""
    page = pager.cache[number & CACHE_SLOTS - 1].page
    for at in range(start, stop, 64):
        prefetch(page + at)


@compiled
def read_ahead(pager: Pager, entries: Entries, chosen: int) -> None:
    """Have the disk read the chosen children side by side, and not one by one as they are needed."""
    while chosen:
        number = entries[lowest_bit(chosen)].page
        chosen &= chosen - 1
        if pager.cache[number & CACHE_SLOTS - 1].key != number:
            let_go_if_late(pager.gil, pager.layout.page_bytes)
            _, at, length = seek(pager, number)
            if at >= 0:
                start_reading(pager.file, at, min(length, pager.layout.core_bytes))


@compiled
def _find_tree_page(pager: Pager, slot: CacheSlot, entry: Entry) -> Bytes:
    overlay, layout = pager.overlay, pager.layout
    pager.suspect = entry.page
    index = index_of(overlay, entry.page)
    if index >= 0:
        page = overlay.places[index].page
        _note_tail(pager, entry.page, True)
    else:
        key, at, length = seek(pager, entry.page)
        page, at = slot.page, at if key == entry.page else btree.ABSENT
        if not _is_unchanged(pager, slot, entry.page, at, length):
            _note_tail(pager, entry.page, False)
            page = _verified(pager, entry.page, at, length, layout.core_bytes)
            if not _is_sound_tree_page(layout, page):
                raise DamagedPageError("its fields are out of range")
        if head_of(page).count != entry.count:
            raise DamagedPageError("its count differs from its parent's")
    if head_of(page).height != entry.height:
        raise DamagedPageError("its height differs from its parent's")
    return page


@inlined
def _note_tail(pager: Pager, number: int, is_sound: bool) -> None:
    if pager.layout.field_count:
        pager.cache[number & CACHE_SLOTS - 1].key = 0  # so that the note never passes for that of the page before
        pager.sound_tails[number & CACHE_SLOTS - 1] = is_sound


@compiled
def fetch_block(pager: Pager, table: TableView, row_id: int) -> tuple[Bytes, int]:
    """Return the table's block whose range holds the id, and the last id of that range."""
    if not table.is_stored:
        return pager.blank, MAX_ID
    overlay, layout = pager.overlay, table.layout
    let_go_if_late(pager.gil, layout.page_bytes)
    pager.suspect = wanted = table.first_key + min(row_id, table.last_key - table.first_key)
    index = first_not_below(overlay.keys, overlay.size, wanted)
    if index < overlay.size and overlay.keys[index] <= table.last_key:
        page = overlay.places[index].page
        if head_of(page).first_id <= row_id:
            return page, _last_id(table, overlay.keys[index])
    key, at, length = seek(pager, wanted)
    if not wanted <= key <= table.last_key:
        raise DamagedPageError("it is missing")
    # The last keys of all tables have the same low bits.
    slot = pager.cache[key + (key >> _TABLE_SHIFT) & CACHE_SLOTS - 1]
    if slot.key != key or slot.state != pager.state:
        page = slot.page
        if not _is_unchanged(pager, slot, key, at, length):
            page = _verified(pager, key, at, length, length)
            if not is_sound_block(layout, page, _last_id(table, key)):
                raise DamagedPageError("its fields are out of range")
        _remember(pager, slot, key, page)
    # Ranges leave no gaps, so a lost block cannot pass for absent ids.
    if head_of(slot.page).first_id > row_id:
        raise DamagedPageError("it is missing")
    return slot.page, _last_id(table, key)


@inlined
def _last_id(table: TableView, key: int) -> int:
    return MAX_ID if key == table.last_key else key - table.first_key


@kernel
def is_sound_value(pager: Pager, key: int, at: int, length: int) -> bool:
    """Verify a block, or the core of a tree page, that salvage has found without LMDB's index."""
    page, layout, is_block = pager.file + at, pager.layout, not FIRST_PAGE <= key <= LAST_PAGE
    if length != layout.page_bytes:
        return False
    if head_of(page).checksum != checksum(page, length if is_block else layout.core_bytes, key):
        return False
    table = pager.tables[(key >= STRINGS) + (key >= HASHES)]
    return is_sound_block(table.layout, page, _last_id(table, key)) if is_block else _is_sound_tree_page(layout, page)


@compiled
def _verified(pager: Pager, key: int, at: int, length: int, size: int) -> Bytes:
    """Return the page at that place in the file, if the checksum of its first `size` bytes is right."""
    if at < 0:
        raise DamagedPageError("it is missing")
    page, began = pager.file + at, nanoseconds()
    if length != pager.layout.page_bytes:
        raise DamagedPageError("its length is wrong")
    if size > OS_PAGE and pager.coldness > 0:
        start_reading(pager.file, at, size)
    if head_of(page).checksum != checksum(page, size, key):
        raise DamagedPageError("its checksum is wrong")
    is_slow = nanoseconds() - began > _DISK_NANOSECONDS + size
    pager.coldness = min(pager.coldness + _SLOW_PAGE, 4 * _SLOW_PAGE) if is_slow else max(pager.coldness - 1, 0)
    return page


@inlined
def _is_sound_tree_page(layout: LayoutView, page: Bytes) -> bool:
    return is_sound_leaf(layout, page) if head_of(page).height == 0 else is_sound_branch(layout, page)
