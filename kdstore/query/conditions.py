"""Tests the fields of one page against a `where` filter.

The filter is a program of int64 words: this kernel's address, the number of clauses, and for each clause its number of
terms and then those. A term is a field's place, a number of ranges or `IS_MISSING`, their first keys, and their last.
Searches call the kernel through its address, so it is compiled once, and only for those who filter.
"""

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import view
from kdstore.jit.simd import LANES, bits, load
from kdstore.jit.structs import Bytes, Int64s, Pointer
from kdstore.pages.overlay import first_not_below
from kdstore.pages.page import Entry, FieldView, head_of
from kdstore.pages.pager import Pager, fetch_with_tail
from kdstore.pages.tail import key_at

IS_MISSING = -1
_FEW_RANGES = 6  # are quicker to compare with all rows than to search for each


@inlined
def _first_of(count: int) -> int:
    return ~(-2 << count - 1)


@inlined
def _present(page: Bytes, field: FieldView, row: int) -> int:
    """Return the bits of 64 rows from that one on."""
    at, shift = field.bits_at + (row >> 3), row & 7
    word = np.uint64(view(page, at, np.int64)[0]) >> np.uint64(shift)
    return int(np.int64(word) | page[at + 8] << 1 << 63 - shift)


@inlined
def _by_vectors(lows: Pointer, highs: Pointer, count: int, ranges: Int64s, size: int) -> int:
    found = 0
    for each in range(size):
        first, last = ranges[each], ranges[size + each]
        for at in range(0, count, LANES):
            found |= bits((load(lows + at) <= last) & (first <= load(highs + at))) << at
    return found


@compiled
def _overlaps(page: Bytes, field: FieldView, low: int, high: int, count: int, ranges: Int64s, size: int) -> int:
    """Return a bit for each i below `count` for which the keys of rows `low + i` and `high + i` span part of a range.

    With the two swapped, it is for those that lie wholly in one.
    """
    width = field.size
    lows, highs, found = page + (field.keys_at + low * width), page + (field.keys_at + high * width), 0
    if size > _FEW_RANGES:
        for row in range(count):
            each = first_not_below(ranges + size, size, key_at(lows + row * width, width))
            found |= (each < size and ranges[each] <= key_at(highs + row * width, width)) << row
        return found
    if width == 8:
        return _by_vectors(view(lows, 0, np.int64), view(highs, 0, np.int64), count, ranges, size)
    if width == 4:
        return _by_vectors(view(lows, 0, np.int32), view(highs, 0, np.int32), count, ranges, size)
    if width == 2:
        return _by_vectors(view(lows, 0, np.int16), view(highs, 0, np.int16), count, ranges, size)
    return _by_vectors(view(lows, 0, np.int8), view(highs, 0, np.int8), count, ranges, size)


@compiled
def _passing(pager: Pager, page: Bytes, where: Int64s, low: int, high: int, count: int) -> int:
    """Return a bit for each of up to 64 records that passes, or for each child in which one may. See `_overlaps`."""
    found, term = 0, where + 2
    for _ in range(where[1]):
        left, terms, term = _first_of(count) & ~found, term[0], term + 1
        for _ in range(terms):
            field, size = pager.layout.field_views[term[0]], term[1]
            if left and size == IS_MISSING:
                left &= ~_present(page, field, low)
            elif left:
                left &= _present(page, field, high) & _overlaps(page, field, low, high, count, term + 2, size)
            term += 2 + 2 * max(size, 0)
        found |= left
    return found


@kernel
def test_page(pager: Pager, entry: Entry, where: Int64s, passing: Int64s, wants_whole: bool) -> int:
    """Return zero if nothing in the page can pass.

    For a leaf, `passing` gets a bit for each row that does. For a branch, the result has a bit for each child in which
    some record may; and if that is wanted, `passing[0]` one for each in which all do.
    """
    page, fanout, found = fetch_with_tail(pager, entry), pager.layout.fanout, 0
    if entry.height > 0:
        if wants_whole:
            passing[0] = _passing(pager, page, where, fanout, 0, head_of(page).size)
        return _passing(pager, page, where, 0, fanout, head_of(page).size)
    for start in range(0, entry.count, 64):
        passing[start >> 6] = word = _passing(pager, page, where, start, start, min(64, entry.count - start))
        found |= word
    return found
