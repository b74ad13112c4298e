"""The fields of tree pages, and the frame and checksum that all pages share."""

from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import clear, struct_view, view
from kdstore.jit.simd import swap_bytes
from kdstore.jit.structs import Bytes, Int8, Int16, Int32, Int32s, Int64s, Pointer, Struct
from kdstore.space.base import Space
from kdstore.storage.layout import BIN_HEADER, BODY_AT, ENTRY_BYTES, HEAD_AT, Layout

RECORD_BLOCK = -1  # in place of a height

_MSGPACK_ARRAY, _MSGPACK_BIN32 = 0x90, 0xC6
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_UNDO_KEY_FACTOR = np.uint64(pow(3 * int(_GOLDEN), -1, 2**64))


class Head(Struct):
    checksum: int
    count: int  # records in the page, or below it
    first_id: int  # of a record block's range
    size: Int32  # a leaf's capacity, a branch's children, or a record block's runs of ids
    height: Int16  # 0 for a leaf
    has_labels: Int8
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
    level: Int32  # of any stretch of splits, the one with the least level is the top
    # Links: the index of a split, or ~index of a child. The first entry has no split; its `right` is the top.
    left: Int16
    right: Int16


assert Entry.dtype.itemsize == ENTRY_BYTES
Entries = Annotated[Any, Entry]


class LayoutView(Struct):
    """A store's `Layout`, for kernels."""

    page_bytes: int
    dim: int
    tree_dim: int
    tree_point_bytes: int
    point_bytes: int
    fanout: int
    capacity: int
    least_capacity: int
    block_rows: int


def view_of(layout: Layout) -> LayoutView:
    shared = ("page_bytes", "dim", "tree_dim", "tree_point_bytes", "point_bytes", "fanout")
    return LayoutView(
        **{name: getattr(layout, name) for name in shared},
        capacity=layout.leaf_capacity(),
        least_capacity=layout.leaf_capacity(labelled=True),
        block_rows=layout.page_entries,
    )


_as_heads = struct_view(Head)
_as_entries = struct_view(Entry)


@inlined
def head_of(page: Bytes) -> Any:
    return _as_heads(page, HEAD_AT)[0]


@inlined
def coordinates_of(space: Space, page: Bytes) -> Pointer:
    """A leaf's coordinates, or a branch's lower and then upper corners, column by column."""
    return view(page, BODY_AT, space.scalar)


@inlined
def ids_of(layout: LayoutView, leaf: Bytes) -> Int64s:
    """They may end the page, so unlike the columns they cannot be read by whole vectors."""
    return view(leaf, BODY_AT + head_of(leaf).size * layout.tree_point_bytes + BIN_HEADER, np.int64)


@inlined
def codes_of(layout: LayoutView, leaf: Bytes) -> Int32s:
    return view(ids_of(layout, leaf), head_of(leaf).size * 8 + BIN_HEADER, np.int32)


@inlined
def entries_of(layout: LayoutView, branch: Bytes) -> Entries:
    return _as_entries(branch, BODY_AT + 2 * layout.fanout * layout.tree_point_bytes + BIN_HEADER)


@inlined
def code_bit(code: int) -> int:
    """Bit 0 stands for records without a label. Labels share the other bits."""
    return 1 if code <= 0 else 2 << code % 30


@compiled
def frame(page: Bytes, page_bytes: int, sizes: tuple[int, ...]) -> None:
    """Make `page` a msgpack array of zeroed fields: the head, one of each size, and filler."""
    clear(page, page_bytes)
    page[0] = _MSGPACK_ARRAY + len(sizes) + 2
    at = 1
    for field in range(len(sizes) + 2):
        size = page_bytes - at - BIN_HEADER
        if field <= len(sizes):
            size = BODY_AT - at - 2 * BIN_HEADER if field == 0 else sizes[field - 1]
        page[at] = _MSGPACK_BIN32
        view(page, at + 1, np.int32)[0] = swap_bytes(size) >> 32
        at += BIN_HEADER + size


@inlined
def scramble(word: int | np.uint64, position: int) -> np.uint64:
    """One to one in `word`, so that a sum of these changes whenever one word does."""
    unsigned = np.uint64(word)
    return (unsigned ^ unsigned >> np.uint64(29)) * (_GOLDEN * np.uint64(2 * position + 1))


@compiled
def checksum(page: Bytes, page_bytes: int, key: int) -> np.int64:
    """The key stands for the checksum's own word, scrambled twice so that no nearby key offsets a flipped bit."""
    words = view(page, 0, np.int64)
    total = scramble(words[0], 0) + scramble(scramble(key, 1), 1)
    for position in range(2, page_bytes // 8):
        total += scramble(words[position], position)
    return np.int64(total)


@kernel
def key_of(page: Bytes, page_bytes: int) -> int:
    """The key under which the page's checksum would be right, found by undoing `scramble`."""
    word = np.uint64(head_of(page).checksum) - np.uint64(checksum(page, page_bytes, 0))
    for _ in range(2):
        word *= _UNDO_KEY_FACTOR
        word ^= word >> np.uint64(29) ^ word >> np.uint64(58)
    return int(np.int64(word))


@kernel
def seal(pages: Bytes, page_bytes: int, keys: Int64s, count: int) -> None:
    for i in range(count):
        head_of(pages + i * page_bytes).checksum = checksum(pages + i * page_bytes, page_bytes, keys[i])
