"""Reads LMDB's 0.9 data file directly, checking every step against the file's size.

LMDB trusts its file and dies of a signal when that is damaged, and kernels cannot call it.
`seek` and its helpers run both here and compiled, so they use nothing but integers and the `read_` functions.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kdstore.errors import CorruptStoreError
from kdstore.storage.keys import MAX_ID, RECORDS
from kdstore.storage.layout import LMDB_HEADER, OS_PAGE

ABSENT = -1
DAMAGED = -2
NO_ROOT = -1

_MAX_DEPTH = 32
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4
_FLAGS_AT, _LOWER_AT = 10, 12
_NODE_HEADER = 8
_NODE_BYTES = 16  # with its key
_ON_OVERFLOW_PAGES = 1


class Meta(NamedTuple):
    """One of the two meta pages that begin the file."""

    page_size: int
    free_root: int
    root: int
    used_pages: int
    last_page: int
    txn_id: int


def read_u16(data: Any, at: int) -> int:
    return int(data[at] | data[at + 1] << 8)


def read_i64(data: Any, at: int) -> int:
    return int.from_bytes(data[at : at + 8], "little", signed=True)


def read_key(data: Any, at: int) -> int:
    return int.from_bytes(data[at : at + 8], "big") + RECORDS


def read_meta(data: Any, page_size: int, txn_id: int) -> Meta:
    """The meta page that transaction `txn_id` writes. A later one may have overwritten it."""
    words = data[txn_id % 2 * page_size + 48 :][:104].cast("q").tolist()
    return Meta(page_size, words[4], words[10], sum(words[6:9]), words[11], words[12])


def read_page_size(data: Any) -> int:
    return read_i64(data, 40) & 0xFFFFFFFF


def is_page_size(size: int) -> bool:
    return size.bit_count() == 1 and OS_PAGE <= size <= 8 * OS_PAGE


def count_nodes(data: Any, size: int, page_size: int, page: int) -> int:
    """How many nodes the branch or leaf page has; 0 if it is not a sound one."""
    if page < 2 or page >= size // page_size:
        return 0
    at = page * page_size
    kind, lower = read_u16(data, at + _FLAGS_AT), read_u16(data, at + _LOWER_AT)
    if read_i64(data, at) != page or (kind != _BRANCH and kind != _LEAF) or lower > page_size:
        return 0
    return max(0, (lower - LMDB_HEADER) // 2)


def is_leaf(data: Any, page_size: int, page: int) -> bool:
    return read_u16(data, page * page_size + _FLAGS_AT) == _LEAF


def find_node(data: Any, page_size: int, page: int, index: int) -> int:
    """Where the node is. A damaged offset is held inside the page, and then reads as a wrong key or link."""
    at = page * page_size
    # The first node of a branch has no key, so it may end the page.
    room = _NODE_HEADER if index == 0 and not is_leaf(data, page_size, page) else _NODE_BYTES
    return at + min(read_u16(data, at + LMDB_HEADER + 2 * index), page_size - room)


def child_of(data: Any, node: int) -> int:
    return read_i64(data, node) & 0xFFFFFFFFFFFF


def value_of(data: Any, size: int, page_size: int, node: int) -> tuple[int, int]:
    """The offset and length of a leaf node's value."""
    at, length = node + _NODE_BYTES, read_i64(data, node) & 0xFFFFFFFF
    if read_u16(data, node + 4) == _ON_OVERFLOW_PAGES:
        page = read_i64(data, at) if at + 8 <= size else 0
        if page < 2 or page >= size // page_size:
            return DAMAGED, 0
        at = page * page_size + LMDB_HEADER
    return (at, length) if at + length <= size else (DAMAGED, 0)


def seek(data: Any, size: int, page_size: int, root: int, key: int) -> tuple[int, int, int]:
    """The first key at or after `key`, with its value's offset and length. The offset may be ABSENT or DAMAGED."""
    page, next_key = root, key
    for _ in range(0 if root == NO_ROOT else 2 * _MAX_DEPTH):
        nodes = count_nodes(data, size, page_size, page)
        if nodes == 0:
            return key, DAMAGED, 0
        leaf = is_leaf(data, page_size, page)
        # A leaf wants its first key at or above `key`, and a branch its first key above.
        low, high = 0 if leaf else 1, nodes
        while low < high:
            middle = (low + high) >> 1
            found = read_key(data, find_node(data, page_size, page, middle) + _NODE_HEADER)
            if found < key or (found == key and not leaf):
                low = middle + 1
            else:
                high = middle
        if low < nodes:
            node = find_node(data, page_size, page, low)
            next_key = read_key(data, node + _NODE_HEADER)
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


def walk(data: Any, page_size: int, root: int, on_damage: Callable[[str], object]) -> Iterator[tuple[int, int, int]]:
    """Every key that can be reached, in stored order, with its value's offset and length."""
    size, seen = len(data), set()
    pending = [] if root == NO_ROOT else [root]
    while pending:
        page = pending.pop()
        count = count_nodes(data, size, page_size, page)
        if count == 0 or page in seen:
            on_damage(f"LMDB's page {page} is damaged or missing")
            continue
        seen.add(page)
        nodes = [find_node(data, page_size, page, index) for index in range(count)]
        if not is_leaf(data, page_size, page):
            pending.extend(child_of(data, node) for node in reversed(nodes))
            continue
        for node in nodes:
            at, length = value_of(data, size, page_size, node)
            if at == DAMAGED:
                on_damage(f"LMDB's page {page} points outside the file")
            else:
                yield read_key(data, node + _NODE_HEADER), at, length


def loose_values(data: Any, page_size: int, length: int) -> Iterator[int]:
    """The offsets of all large values in the file, whether or not a key still leads to them."""
    for page in range(2, (len(data) - LMDB_HEADER - length) // page_size + 1):
        at = page * page_size
        if read_i64(data, at) == page and read_u16(data, at + _FLAGS_AT) == _OVERFLOW:
            yield at + LMDB_HEADER


def free_pages(data: Any, meta: Meta, on_damage: Callable[[str], object]) -> Iterator[int]:
    for _, at, length in walk(data, meta.page_size, meta.free_root, on_damage):
        listed = data[at : at + length // 8 * 8].cast("q")
        if len(listed) > 0 and 0 <= listed[0] < len(listed):
            yield from listed[1 : 1 + listed[0]]
        else:
            on_damage("LMDB's list of free pages is damaged")


def require_whole_file(data: Any, meta: Meta) -> None:
    """A sound file may end before its last page, but only if all that is missing is free."""
    present = len(data) // meta.page_size
    missing = meta.last_page + 1 - present
    if missing > 0 and missing != sum(page >= present for page in free_pages(data, meta, lambda _: None)):
        expected = (meta.last_page + 1) * meta.page_size
        raise CorruptStoreError(f"the data file is truncated: it has {len(data)} of {expected} bytes")
