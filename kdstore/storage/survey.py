"""Reads LMDB's file as a whole: its meta pages, every key, and the free list. No kernel uses this."""

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kdstore.errors import CorruptStoreError
from kdstore.results import Ints
from kdstore.storage import btree
from kdstore.storage.btree import NO_ROOT
from kdstore.storage.layout import OS_PAGE

OnDamage = Callable[[str], object]

_PAGE_SIZE_AT, _FREE_FLAGS_AT, _FREE_COUNTS_AT, _FLAGS_AT, _TXN_ID_AT = 40, 44, 48, 92, 144
_FREE_DEPTH_AT, _DEPTH_AT = 46, 94
_MAGIC_AT, _MAGIC_AND_VERSION = 16, 0x1_BEEFC0DE
_ORDER_FLAGS, _INTEGER_KEYS = 0x7F, 0x08
_MOST_PAGES = 2**33
MOST_COMMITS = 2**41  # of one generation: a million a second for 25 days, or a thousand for 70 years
_META_PAGE = 8
META_BYTES = 152
# From its start: the page's number and kind; the magic number; the free list's page size, flags and root; the index's
# root; and the last page.
_BLANK_META = struct.Struct("<q2xH4x q16x IH34xq 40xq q")


class Meta(NamedTuple):
    """One of the two meta pages that begin the file."""

    page_size: int
    free_root: int
    root: int
    used_pages: int
    last_page: int
    txn_id: int
    free_depth: int = 0
    depth: int = 0
    content: bytes = b""


def ignore_damage(problem: str) -> None:
    pass


def blank_file() -> bytes:
    """Return an empty LMDB file. Left to itself, LMDB would take its page size from the host."""
    fields = _MAGIC_AND_VERSION, OS_PAGE, _INTEGER_KEYS, NO_ROOT, NO_ROOT, 1
    return b"".join(_BLANK_META.pack(page, _META_PAGE, *fields).ljust(OS_PAGE, b"\0") for page in (0, 1))


def meta_bytes(data: Any, page_size: int, txn_id: int) -> bytes:
    """Copy the meta page that transaction `txn_id` writes. A later one may have overwritten it."""
    start = txn_id % 2 * page_size
    return bytes(data[start : start + META_BYTES])


def read_meta(data: Any, page_size: int, txn_id: int) -> Meta:
    content = meta_bytes(data, page_size, txn_id)
    words = memoryview(content)[_FREE_COUNTS_AT:].cast("q").tolist()
    depths = btree.read_u16(content, _FREE_DEPTH_AT), btree.read_u16(content, _DEPTH_AT)
    return Meta(page_size, words[4], words[10], sum(words[6:9]), words[11], words[12], *depths, content)


def txn_id_words(page_size: int) -> tuple[int, int]:
    """Return where each meta page has its transaction id, counted in 8-byte words."""
    return _TXN_ID_AT // 8, (page_size + _TXN_ID_AT) // 8


def read_page_size(data: Any) -> int | None:
    size = btree.read_i64(data, _PAGE_SIZE_AT) & 0xFFFFFFFF
    return size if size.bit_count() == 1 and OS_PAGE <= size <= 8 * OS_PAGE else None


def is_sound_meta(data: Any, page_size: int, turn: int) -> bool:
    """Tell whether those fields are right that LMDB would trust, and map or order keys by."""
    page, meta = data[turn * page_size :], read_meta(data, page_size, turn)
    return (
        btree.read_i64(page, _MAGIC_AT) == _MAGIC_AND_VERSION
        and read_page_size(page) == page_size
        and btree.read_u16(page, _FREE_FLAGS_AT) & _ORDER_FLAGS == _INTEGER_KEYS
        and btree.read_u16(page, _FLAGS_AT) == 0
        and 0 <= meta.last_page < _MOST_PAGES
        and 0 <= meta.txn_id < MOST_COMMITS
    )


def pages(data: Any, page_size: int, root: int, on_damage: OnDamage) -> Iterator[tuple[int, list[int]]]:
    """Yield each branch and leaf that can be reached, from left to right, with the offsets of its nodes."""
    size, seen = len(data), set()
    pending = [] if root == NO_ROOT else [root]
    while pending:
        page = pending.pop()
        count = btree.count_nodes(data, size, page_size, page)
        if count == 0 or page in seen:
            on_damage(f"LMDB's page {page} is damaged or missing")
            continue
        seen.add(page)
        nodes = [btree.find_node(data, page_size, page, index) for index in range(count)]
        if not btree.is_leaf(data, page_size, page):
            pending.extend(btree.child_of(data, node) for node in reversed(nodes))
        yield page, nodes


def values_in(
    data: Any, page_size: int, page: int, nodes: list[int], on_damage: OnDamage
) -> Iterator[tuple[int, int, int]]:
    """Return a leaf's keys, each with its value's offset and length. A branch has none."""
    for node in nodes if btree.is_leaf(data, page_size, page) else ():
        at, length = btree.value_of(data, len(data), page_size, node)
        if at == btree.DAMAGED:
            on_damage(f"LMDB's page {page} points outside the file")
        else:
            yield btree.read_key(data, node + btree.NODE_HEADER), at, length


def values(data: Any, page_size: int, root: int, on_damage: OnDamage) -> Iterator[tuple[int, int, int]]:
    """Yield every key that can be reached, in stored order, with its value's offset and length."""
    for page, nodes in pages(data, page_size, root, on_damage):
        yield from values_in(data, page_size, page, nodes, on_damage)


def free_pages(data: Any, meta: Meta, on_damage: OnDamage) -> Iterator[int]:
    for _, at, length in values(data, meta.page_size, meta.free_root, on_damage):
        yield from _listed(data, at, length, on_damage).tolist()


def follows(data: Any, newer: Meta, older: Meta) -> bool:
    """Tell whether `newer` is the commit that freed the root of `older`. This does not rely on transaction ids."""
    page, page_size = newer.free_root, newer.page_size
    for _ in range(btree.MAX_DEPTH):
        if not (count := btree.count_nodes(data, len(data), page_size, page)):
            break
        node = btree.find_node(data, page_size, page, count - 1)
        if btree.is_leaf(data, page_size, page):
            at, length = btree.value_of(data, len(data), page_size, node)
            return at >= 0 and older.root in _listed(data, at, length, ignore_damage)
        page = btree.child_of(data, node)
    return False


def is_free(data: Any, meta: Meta, page: int) -> bool:
    lists = values(data, meta.page_size, meta.free_root, ignore_damage)
    return page > meta.last_page or any(page in _listed(data, at, length, ignore_damage) for _, at, length in lists)


def require_whole_file(data: Any, meta: Meta) -> None:
    """Refuse a file that is cut short. A sound one may end early, but only if all that is missing is free."""
    present = len(data) // meta.page_size
    missing = meta.last_page + 1 - present
    if missing > 0 and missing != sum(page >= present for page in free_pages(data, meta, ignore_damage)):
        expected = (meta.last_page + 1) * meta.page_size
        raise CorruptStoreError(f"the data file is truncated: it has {len(data)} of {expected} bytes")


def _listed(data: Any, at: int, length: int, on_damage: OnDamage) -> Ints:
    """Return the pages in one value of the free list, which begins with their number."""
    words = np.frombuffer(data[at : at + length // 8 * 8], np.int64)
    if len(words) > 0 and 0 <= words[0] < len(words):
        return words[1 : 1 + words[0]]
    on_damage("LMDB's list of free pages is damaged")
    return words[:0]
