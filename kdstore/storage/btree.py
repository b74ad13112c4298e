"""Finds a key in LMDB's 0.9 data file directly, checking every step against the file's size.

LMDB trusts its file and dies of a signal when that is damaged, and kernels cannot call it.
These functions run both as Python and compiled, so they use nothing but integers and the `read_` functions.
"""

from typing import Any

from kdstore.storage.keys import MAX_ID, RECORDS
from kdstore.storage.layout import LMDB_HEADER

ABSENT = -1
DAMAGED = -2
NO_ROOT = -1

MAX_DEPTH = 32
_BRANCH, _LEAF, OVERFLOW = 1, 2, 4
FLAGS_AT, LOWER_AT, UPPER_AT = 10, 12, 14
NODE_FLAGS_AT, KEY_SIZE_AT = 4, 6
NODE_HEADER = 8
NODE_BYTES = 16  # with its key
_ON_OVERFLOW_PAGES = 1


def read_u16(data: Any, at: int) -> int:
    return int(data[at] | data[at + 1] << 8)


def read_i64(data: Any, at: int) -> int:
    return int.from_bytes(data[at : at + 8], "little", signed=True)


def read_key(data: Any, at: int) -> int:
    return int.from_bytes(data[at : at + 8], "big") + RECORDS


def count_nodes(data: Any, size: int, page_size: int, page: int) -> int:
    """Return how many nodes the branch or leaf page has; 0 if it is not a sound one."""
    if page < 2 or page >= size // page_size:
        return 0
    at = page * page_size
    kind, lower = read_u16(data, at + FLAGS_AT), read_u16(data, at + LOWER_AT)
    if read_i64(data, at) != page or (kind != _BRANCH and kind != _LEAF) or lower > page_size:
        return 0
    return max(0, (lower - LMDB_HEADER) // 2)


def is_leaf(data: Any, page_size: int, page: int) -> bool:
    return read_u16(data, page * page_size + FLAGS_AT) == _LEAF


def find_node(data: Any, page_size: int, page: int, index: int) -> int:
    """Return where the node is. A damaged offset is held inside the page, and then reads as a wrong key or link."""
    at = page * page_size
    # The first node of a branch has no key, so it may end the page.
    room = NODE_HEADER if index == 0 and not is_leaf(data, page_size, page) else NODE_BYTES
    return at + min(read_u16(data, at + LMDB_HEADER + 2 * index), page_size - room)


def child_of(data: Any, node: int) -> int:
    return read_i64(data, node) & 0xFFFFFFFFFFFF


def value_of(data: Any, size: int, page_size: int, node: int) -> tuple[int, int]:
    """Return the offset and length of a leaf node's value."""
    at, length = node + NODE_BYTES, read_i64(data, node) & 0xFFFFFFFF
    if read_u16(data, node + NODE_FLAGS_AT) == _ON_OVERFLOW_PAGES:
        page = read_i64(data, at) if at + 8 <= size else 0
        if page < 2 or page >= size // page_size:
            return DAMAGED, 0
        at = page * page_size + LMDB_HEADER
    return (at, length) if at + length <= size else (DAMAGED, 0)


def overflow_pages(data: Any, page_size: int, page: int) -> int:
    """Return how many pages the large value that starts on this page takes; 0 if none starts there."""
    at = page * page_size
    if read_i64(data, at) != page or read_u16(data, at + FLAGS_AT) != OVERFLOW:
        return 0
    return read_i64(data, at + LMDB_HEADER - 8) >> 32 & 0xFFFFFFFF


def seek(data: Any, size: int, page_size: int, root: int, key: int) -> tuple[int, int, int]:
    """Find the first key at or after `key`, with its value's offset and length. The offset may be ABSENT or DAMAGED."""
    page, next_key = root, key
    for _ in range(0 if root == NO_ROOT else 2 * MAX_DEPTH):
        nodes = count_nodes(data, size, page_size, page)
        if nodes == 0:
            return key, DAMAGED, 0
        leaf = is_leaf(data, page_size, page)
        # A leaf wants its first key at or above `key`, and a branch its first key above.
        low, high = 0 if leaf else 1, nodes
        while low < high:
            middle = (low + high) >> 1
            found = read_key(data, find_node(data, page_size, page, middle) + NODE_HEADER)
            if found < key or (found == key and not leaf):
                low = middle + 1
            else:
                high = middle
        if low < nodes:
            node = find_node(data, page_size, page, low)
            next_key = read_key(data, node + NODE_HEADER)
            if leaf:
                at, length = value_of(data, size, page_size, node)
                return next_key, at, length
        if not leaf:
            page = child_of(data, find_node(data, page_size, page, low - 1))
        elif next_key > key:
            page, key = root, next_key
        else:
            return MAX_ID, ABSENT, 0
    return key, ABSENT if root == NO_ROOT else DAMAGED, 0
