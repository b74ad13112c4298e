"""The layout of a tree page's tail. For each field it has a bit for each row that has a value, and then the keys.

A leaf has a row for each record. A branch has two for each child, `fanout` apart: the least keys below the child, with
a bit for each field that all records there have; and the greatest keys, with a bit for each field that any has.
"""

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.memory import clear, prefetch, view
from kdstore.jit.structs import Bytes, Pointer
from kdstore.pages.page import LayoutView
from kdstore.storage.keys import MAX_ID


@inlined
def key_at(place: Bytes, size: int) -> int:
    if size >= 4:
        return int(view(place, 0, np.int64)[0] if size == 8 else view(place, 0, np.int32)[0])
    return int(view(place, 0, np.int16)[0] if size == 2 else view(place, 0, np.int8)[0])


@inlined
def _set_key(place: Bytes, size: int, key: int) -> None:
    if size == 8:
        view(place, 0, np.int64)[0] = key
    elif size == 4:
        view(place, 0, np.int32)[0] = key
    elif size == 2:
        view(place, 0, np.int16)[0] = key
    else:
        place[0] = key


@inlined
def _bit_at(bits: Bytes, index: int) -> int:
    return int(bits[index >> 3] >> (index & 7) & 1)


@inlined
def _set_bit(bits: Bytes, index: int, bit: int) -> None:
    bits[index >> 3] = bits[index >> 3] & ~(1 << (index & 7)) | bit << (index & 7)


@compiled
def write_rows(layout: LayoutView, page: Bytes, start: int, field_rows: Bytes, chosen: Pointer, count: int) -> None:
    """Put the chosen field rows in the tail, from row `start` on."""
    row_bytes, row_bits = layout.field_row_bytes, field_rows + layout.field_bits_at
    for i in range(count):
        prefetch(field_rows + chosen[i] * row_bytes)
        prefetch(row_bits + chosen[i] * row_bytes)
    for place in range(layout.field_count):
        field = layout.field_views[place]
        size, bits, source = field.size, page + field.bits_at, field_rows + field.row_at
        keys, in_all = page + (field.keys_at + start * size), 1
        for i in range(count):
            _set_key(keys + i * size, size, key_at(source + chosen[i] * row_bytes, size))
            in_all &= _bit_at(row_bits + chosen[i] * row_bytes, place)
        whole = count & -8 if in_all and start == 0 else 0  # the usual case, which needs no work for each bit
        for at in range(whole >> 3):
            bits[at] = 255
        for i in range(whole, count):
            _set_bit(bits, start + i, _bit_at(row_bits + chosen[i] * row_bytes, place))


@compiled
def read_rows(layout: LayoutView, page: Bytes, start: int, count: int, field_rows: Bytes) -> None:
    row_bytes, row_bits = layout.field_row_bytes, field_rows + layout.field_bits_at
    clear(field_rows, count * row_bytes)
    for place in range(layout.field_count):
        field = layout.field_views[place]
        size, bits, target = field.size, page + field.bits_at, field_rows + field.row_at
        keys = page + (field.keys_at + start * size)
        for i in range(count):
            _set_key(target + i * row_bytes, size, key_at(keys + i * size, size))
            _set_bit(row_bits + i * row_bytes, place, _bit_at(bits, start + i))


@compiled
def move_row(layout: LayoutView, page: Bytes, source: int, target: int) -> None:
    """Copy one row to another, and then zero it."""
    for place in range(layout.field_count):
        field = layout.field_views[place]
        size, bits, keys = field.size, page + field.bits_at, page + field.keys_at
        _set_key(keys + target * size, size, key_at(keys + source * size, size))
        _set_bit(bits, target, _bit_at(bits, source))
        _set_key(keys + source * size, size, 0)
        _set_bit(bits, source, 0)


@inlined
def field_row_in(layout: LayoutView, box: Pointer, side: int) -> Bytes:
    """Return the field row in a box's lower (0) or upper (1) corner."""
    return view(box + (side * layout.corner + layout.tree_dim), 0, np.uint8)


@compiled
def summarise_tail(layout: LayoutView, page: Bytes, count: int, greatest_at: int, box: Pointer) -> None:
    """Write the ranges of the fields into the box. A leaf's rows are both its least and its greatest."""
    lower, upper = field_row_in(layout, box, 0), field_row_in(layout, box, 1)
    for side in range(2):
        clear(box + (side * layout.corner + layout.tree_dim), layout.corner - layout.tree_dim)
    for place in range(layout.field_count):
        field = layout.field_views[place]
        size, bits, keys = field.size, page + field.bits_at, page + field.keys_at
        least, greatest, in_all, in_any = MAX_ID, ~MAX_ID, 1, 0
        whole = 0
        while greatest_at == 0 and whole + 8 <= count and bits[whole >> 3] == 255:
            whole, in_any = whole + 8, 1
        for row in range(whole):
            key = key_at(keys + row * size, size)
            least, greatest = min(least, key), max(greatest, key)
        for row in range(whole, count):
            in_all &= _bit_at(bits, row)
            if _bit_at(bits, greatest_at + row):
                least, in_any = min(least, key_at(keys + row * size, size)), 1
                greatest = max(greatest, key_at(keys + (greatest_at + row) * size, size))
        _set_key(lower + field.row_at, size, least * in_any)
        _set_key(upper + field.row_at, size, greatest * in_any)
        _set_bit(lower + layout.field_bits_at, place, in_all)
        _set_bit(upper + layout.field_bits_at, place, in_any)
