"""What all pages share: the head, the msgpack frame, the parts for the schema's columns, and the checksum."""

from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import clear, struct_view, view
from kdstore.jit.simd import swap_bytes
from kdstore.jit.structs import Bytes, Int8, Int16, Int32, Int64s, Pointer, Struct
from kdstore.space.base import Space
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import BIN_HEADER, BODY_AT, ENTRY_BYTES, HEAD_AT, NARROW_IDS, Layout, bytes_of

RECORD_BLOCK = -1  # in place of a height

_MSGPACK_ARRAY, _MSGPACK_BIN32 = 0x90, 0xC6
_CODE_BITS = 30  # of an entry's 32, beside the one for no code, and the sign
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_UNDO_KEY_FACTOR = np.uint64(pow(3 * int(_GOLDEN), -1, 2**64))


class Head(Struct):
    checksum: int
    count: int  # records in the page, or below it
    first_id: int  # of a record block's range; a tree page repeats its tail's checksum here
    size: Int32  # a leaf's capacity, a branch's children, or a record block's runs of ids
    height: Int16  # 0 for a leaf
    columns: Int8  # a bit for each column of the schema that the page has, and `NARROW_IDS`
    has_payloads: Int8


class Entry(Struct):
    """A child of a branch, and the split between it and the child before."""

    page: int
    count: int
    least_id: int
    code_bits: Int32  # the `code_bit` of every record below
    height: Int16
    # A record goes left if (its coordinate on `axis`, its id) < (`value`, `tie`).
    axis: Int16
    value: float
    tie: int
    level: Int32  # of any consecutive splits, the one with the least level is the top
    # Links: the index of a split, or ~index of a child. The first entry has no split; its `right` is the top.
    left: Int16
    right: Int16


assert Entry.dtype.itemsize == ENTRY_BYTES
Entries = Annotated[Any, Entry]


class FieldView(Struct):
    size: int  # of a key
    row_at: int  # where the key is in a field row
    # Where a tree page has the field: a bit for each row that has a value, and the keys.
    bits_at: int
    keys_at: int


class LayoutView(Struct):
    """A store's `Layout`, for kernels."""

    page_bytes: int
    core_bytes: int
    dim: int
    tree_dim: int
    corner: int
    tree_point_bytes: int
    point_bytes: int
    is_packed: bool
    fanout: int
    capacity: int  # of a leaf without columns
    least_capacity: int  # of one with them all, and wide ids
    block_rows: int
    column_count: int
    core_columns: int  # how many of them a leaf has in its core; the field rows follow those
    summarised: int  # the place of the column that branches summarise
    # By a set of columns, as bits: what a row takes in them, and the capacity of a leaf that has them.
    column_bytes: Int64s
    capacities: Int64s  # it also takes `NARROW_IDS`
    field_views: Annotated[Any, FieldView]
    field_count: int
    field_row_bytes: int
    field_bits_at: int  # in a field row
    first: Int64s  # holds a zero, to choose the first of some rows


def view_of(layout: Layout) -> LayoutView:
    shared = "page_bytes", "core_bytes", "dim", "tree_dim", "corner", "tree_point_bytes", "point_bytes", "fanout"
    schema, row = layout.schema, layout.field_row
    sets = [[column for column in schema if bits >> column.place & 1] for bits in range(1 << len(schema))]
    starts = [layout.core_bytes + offset for offset in layout.tail_offsets()]
    fields = [
        (field.dtype.itemsize, row_at, start, start + layout.tail_bits_bytes)
        for field, row_at, start in zip(layout.fields, row.offsets, starts, strict=False)
    ]
    capacities = np.zeros(2 * NARROW_IDS, np.int64)
    capacities[: len(sets)] = [layout.leaf_capacity(columns, MAX_ID) for columns in sets]
    if layout.is_packed:
        capacities[NARROW_IDS:][: len(sets)] = list(map(layout.leaf_capacity, sets))
    return LayoutView(
        **{name: getattr(layout, name) for name in shared},
        capacity=layout.leaf_capacity(),
        is_packed=layout.is_packed,
        least_capacity=layout.leaf_capacity(schema, MAX_ID),
        block_rows=min(layout.page_entries, layout.page_bytes),
        column_count=len(schema),
        core_columns=layout.field_column.place,
        summarised=next(column.place for column in schema if column.is_summarised),
        column_bytes=np.array([bytes_of(columns) for columns in sets]),
        capacities=capacities,
        field_views=np.array(fields, FieldView.dtype),
        field_count=len(fields),
        field_row_bytes=row.size,
        field_bits_at=row.bits_at,
        first=np.zeros(1, np.int64),
    )


_as_heads = struct_view(Head)


@inlined
def head_of(page: Bytes) -> Any:
    return _as_heads(page, HEAD_AT)[0]


@inlined
def coordinates_of(space: Space, page: Bytes) -> Pointer:
    """Return a leaf's coordinates, or a branch's lower and then upper corners, axis by axis."""
    return view(page, BODY_AT, space.scalar)


@inlined
def code_bit(code: int) -> int:
    """Return the bit that stands for a code in a summary. Bit 0 is for records without one; codes share the rest."""
    return 1 if code <= 0 else 2 << code % _CODE_BITS


@inlined
def item_bytes(layout: LayoutView, columns: int, place: int) -> int:
    """Return the size of a column's values, or 0 if it is not among `columns`."""
    return layout.column_bytes[columns & 1 << place]  # type: ignore[no-any-return]


@inlined
def column_at(layout: LayoutView, first: Bytes, columns: int, rows: int, place: int) -> Bytes:
    """Return a column's part, given the first's. A column that the page lacks has an empty part."""
    return first + (rows * layout.column_bytes[columns & (1 << place) - 1] + place * BIN_HEADER)


@compiled
def add_part(page: Bytes, at: int, size: int) -> int:
    """Add a part to the page's msgpack array, and return where the next goes."""
    page[0] += 1
    page[at] = _MSGPACK_BIN32
    view(page, at + 1, np.int32)[0] = swap_bytes(size) >> 32
    return at + BIN_HEADER + size


@inlined
def size_of_part(part: Bytes) -> int:
    """Read a part's size from the msgpack header before it."""
    return int(swap_bytes(view(part, -4, np.uint32)[0]) >> 32 & 0xFFFFFFFF)


@compiled
def open_frame(layout: LayoutView, page: Bytes, first_size: int) -> int:
    """Zero the page, and begin its array with the head and one more part. Returns where the next goes."""
    clear(page, layout.page_bytes)
    page[0] = _MSGPACK_ARRAY
    return add_part(page, add_part(page, 1, BODY_AT - 1 - 2 * BIN_HEADER), first_size)


@compiled
def add_column_parts(layout: LayoutView, page: Bytes, at: int, columns: int, places: int, rows: int) -> int:
    for place in range(places):
        at = add_part(page, at, rows * item_bytes(layout, columns, place))
    return at


@inlined
def close_frame(layout: LayoutView, page: Bytes, at: int) -> None:
    add_part(page, at, layout.page_bytes - at - BIN_HEADER)


@compiled
def close_core(layout: LayoutView, page: Bytes, at: int) -> None:
    """Like `close_frame`, for a tree page. Its tail, if it has one, is one more part."""
    add_part(page, at, layout.core_bytes - at - BIN_HEADER)
    if layout.field_count:
        close_frame(layout, page, layout.core_bytes)


@inlined
def scramble(word: int | np.uint64, position: int) -> np.uint64:
    """Mix the bits of a word. This is one to one, so that a sum of these changes whenever one word does."""
    unsigned = np.uint64(word)
    return (unsigned ^ unsigned >> np.uint64(29)) * (_GOLDEN * np.uint64(2 * position + 1))


@compiled
def checksum(page: Bytes, page_bytes: int, key: int) -> np.int64:
    """Sum the page's words, with the key for the checksum's own."""
    words = view(page, 0, np.int64)
    # The key is scrambled twice, so that no nearby key offsets a flipped bit.
    total = scramble(words[0], 0) + scramble(scramble(key, 1), 1)
    for position in range(2, page_bytes // 8):
        total += scramble(words[position], position)
    return np.int64(total)


@kernel
def key_of(page: Bytes, page_bytes: int) -> int:
    """Return the key under which the page's checksum would be right, found by undoing `scramble`."""
    word = np.uint64(head_of(page).checksum) - np.uint64(checksum(page, page_bytes, 0))
    for _ in range(2):
        word *= _UNDO_KEY_FACTOR
        word ^= word >> np.uint64(29) ^ word >> np.uint64(58)
    return int(np.int64(word))


@compiled
def seal_page(page: Bytes, page_bytes: int, core_bytes: int, key: int) -> None:
    head, size = head_of(page), page_bytes
    if core_bytes < page_bytes and head.height != RECORD_BLOCK:
        tail, size = page + core_bytes, core_bytes
        head.first_id = head_of(tail).checksum = checksum(tail, page_bytes - core_bytes, key)
    head.checksum = checksum(page, size, key)


@compiled
def is_sound_tail(layout: LayoutView, page: Bytes, key: int) -> bool:
    tail = page + layout.core_bytes
    is_ours = head_of(tail).checksum == head_of(page).first_id
    return bool(is_ours and head_of(tail).checksum == checksum(tail, layout.page_bytes - layout.core_bytes, key))


@kernel
def seal(pages: Bytes, page_bytes: int, core_bytes: int, keys: Int64s, count: int) -> None:
    for i in range(count):
        seal_page(pages + i * page_bytes, page_bytes, core_bytes, keys[i])
