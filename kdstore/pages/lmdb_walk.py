"""Walks LMDB's own pages, which have no checksums, and tests every field that LMDB trusts when it writes."""

from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import struct_view, view
from kdstore.jit.structs import Bytes, Int64s, Struct
from kdstore.pages.overlay import contains, first_not_below
from kdstore.pages.page import checksum, head_of, scramble
from kdstore.pages.pager import has_bit
from kdstore.storage import btree
from kdstore.storage.keys import CHUNKS, FIRST_PAGE, HEADER, LAST_PAGE, MAX_ID, RECORDS
from kdstore.storage.layout import LMDB_HEADER

# What a walk does. Each reads the whole free list, and finds its checksum.
MARK_FREE = 0  # sets a bit for each free page
NEAR_KEYS = 1  # tests the part of the index that a commit of some keys can reach, and their values
WHOLE_INDEX = 2  # tests all of the index, and the values of those keys
EVERYTHING = 3  # tests all of the index and every value's header, and lists the keys

DAMAGED_PAGE, PAGE_IN_USE, DISORDER, DAMAGED_FREE_LIST = range(4)
MOST_PROBLEMS = 100

# When deleting empties a page, LMDB joins it to a neighbour, and may then join the result to the next.
_NEIGHBOURS = 2

compiled(btree.overflow_pages)


class Level(Struct):
    """A page on the way down from a root, and the keys that it may hold."""

    page: int
    nodes: int
    next_node: int
    least: int
    greatest: int


class Audit(Struct):
    scope: int
    file: Bytes
    file_bytes: int
    page_size: int
    last_page: int
    free: Int64s  # a bit for each page
    used: Int64s  # the same
    changed: Int64s  # sorted keys, the deleted ones among them
    changed_count: int
    core_bytes: int  # of a tree page, which its checksum covers
    deleted: Int64s
    deleted_count: int
    path: Annotated[Any, Level]
    # What the walk finds.
    free_checksum: int
    counted_pages: int  # in use or free
    problems: Int64s  # the kind and the page of each
    problem_count: int
    values: Int64s  # the key, offset and length of each document that is changed; or, for EVERYTHING, each key
    value_count: int
    value_room: int
    has_doubt: bool  # a page has a wrong checksum, so the link to it may be another value's


SCRATCH_WORDS = 2 * MOST_PROBLEMS + btree.MAX_DEPTH * Level.dtype.itemsize // 8
_as_levels = struct_view(Level)


@compiled
def _report(audit: Audit, kind: int, page: int) -> None:
    if audit.problem_count < MOST_PROBLEMS:
        audit.problems[2 * audit.problem_count], audit.problems[2 * audit.problem_count + 1] = kind, page
        audit.problem_count += 1


@compiled
def _use(audit: Audit, first: int, count: int) -> bool:
    """Claim some pages, unless they are free, claimed already, or outside the file."""
    is_sound = 2 <= first < first + count <= min(audit.last_page + 1, audit.file_bytes // audit.page_size)
    for page in range(first, first + count if is_sound else first):
        is_sound &= not (has_bit(audit.used, page) or has_bit(audit.free, page))
        audit.used[page >> 6] |= 1 << (page & 63)
    audit.counted_pages += count
    if not is_sound:
        _report(audit, PAGE_IN_USE, first)
    return is_sound


@inlined
def _key_of(audit: Audit, node: int, is_free_list: bool) -> int:
    at = node + btree.NODE_HEADER
    return btree.read_i64(audit.file, at) if is_free_list else btree.read_key(audit.file, at)


@compiled
def _enter(audit: Audit, level: Level, is_leaf: bool, is_free_list: bool) -> bool:
    """Test the level's page. Its nodes must fill the end of it exactly, in the order of their keys."""
    data, page, page_size = audit.file, level.page, audit.page_size
    level.nodes, level.next_node = btree.count_nodes(data, audit.file_bytes, page_size, page), 0
    if level.nodes == 0 or btree.is_leaf(data, page_size, page) != is_leaf:
        _report(audit, DAMAGED_PAGE, page)
        return False
    start = page * page_size
    lower, upper = btree.read_u16(data, start + btree.LOWER_AT), btree.read_u16(data, start + btree.UPPER_AT)
    is_sound, is_ordered, least = LMDB_HEADER + 2 * level.nodes == lower <= upper, True, level.least
    # Each node ends where another starts, so with the two outer edges these terms cancel.
    edges = scramble(upper, 0) - scramble(page_size, 0)
    for index in range(level.nodes):
        node = btree.find_node(data, page_size, page, index)
        offset = btree.read_u16(data, start + LMDB_HEADER + 2 * index)
        flags = btree.read_u16(data, node + btree.NODE_FLAGS_AT)
        key_bytes = btree.read_u16(data, node + btree.KEY_SIZE_AT)
        size = btree.NODE_HEADER + key_bytes
        if is_leaf:
            size += 8 if flags else btree.read_i64(data, node) & 0xFFFFFFFF
        is_sound &= flags <= is_leaf
        if is_leaf or index > 0:
            key = _key_of(audit, node, is_free_list)
            is_sound &= key_bytes == btree.NODE_BYTES - btree.NODE_HEADER
            is_ordered &= least <= key <= level.greatest
            least = key + (key < MAX_ID)
        edges += scramble(offset + size + (size & 1), 0) - scramble(offset, 0)
    if not is_sound or edges != 0:
        _report(audit, DAMAGED_PAGE, page)
        return False
    if not is_ordered:
        _report(audit, DISORDER, page)
    return _use(audit, page, 1)


@inlined
def _meets(keys: Int64s, count: int, least: int, greatest: int) -> bool:
    at = first_not_below(keys, count, least)
    return bool(at < count and keys[at] <= greatest)


@compiled
def _bound(audit: Audit, level: Level, index: int, is_free_list: bool) -> int:
    """Return the least key that may lie under a child; past the last child, the greatest under the branch."""
    if 0 < index < level.nodes:
        return _key_of(audit, btree.find_node(audit.file, audit.page_size, level.page, index), is_free_list)
    return level.least if index <= 0 else level.greatest


@inlined
def _is_reached(audit: Audit, level: Level, index: int) -> bool:
    """Tell whether the commit may make LMDB read this child of a branch of the index."""
    least, greatest = _bound(audit, level, index, False), _bound(audit, level, index + 1, False)
    if _meets(audit.changed, audit.changed_count, least, greatest):
        return True
    if audit.deleted_count == 0:
        return False
    # A branch's outer children become neighbours of others when it is joined to the next.
    near = _bound(audit, level, index - _NEIGHBOURS, False), _bound(audit, level, index + _NEIGHBOURS + 1, False)
    return index == 0 or index == level.nodes - 1 or _meets(audit.deleted, audit.deleted_count, near[0], near[1])


@compiled
def _visit_value(audit: Audit, key: int, at: int, length: int, is_inline: bool) -> None:
    is_changed = contains(audit.changed, audit.changed_count, key)
    if audit.scope == EVERYTHING:
        if audit.value_count < audit.value_room:
            audit.values[audit.value_count] = key
        audit.value_count += 1
    if is_inline or (audit.scope == NEAR_KEYS and not is_changed):
        return
    page, count = at // audit.page_size, (LMDB_HEADER + length - 1) // audit.page_size + 1
    is_usable = _use(audit, page, count)
    # The first page of a value may have to come from the disk, so only those that will be freed are read.
    is_read = is_usable and (is_changed or audit.scope == EVERYTHING)
    if is_read and btree.overflow_pages(audit.file, audit.page_size, page) != count:
        _report(audit, DAMAGED_PAGE, page)
    if not is_changed:
        return
    if key != HEADER and key < CHUNKS:
        size = min(length, audit.core_bytes) if FIRST_PAGE <= key <= LAST_PAGE else length
        audit.has_doubt |= head_of(audit.file + at).checksum != checksum(audit.file + at, size, key)
    elif 3 * audit.value_count < audit.value_room:
        found = audit.values + 3 * audit.value_count
        found[0], found[1], found[2] = key, at, length
        audit.value_count += 1


@compiled
def _visit_free_pages(audit: Audit, txn_id: int, at: int, length: int, is_inline: bool) -> None:
    """Test one value of the free list: a count, and that many pages from the last to the first."""
    listed, page = view(audit.file, at, np.int64), at // audit.page_size
    has_room = length >= 8 and 0 <= listed[0] < length // 8
    if has_room and not is_inline:
        # LMDB may have reserved more pages than it came to need.
        pages = btree.overflow_pages(audit.file, audit.page_size, page)
        has_room = pages * audit.page_size >= LMDB_HEADER + length and _use(audit, page, pages)
        audit.free_checksum += int(np.int64(scramble(pages, txn_id)))
    count, total = listed[0] if has_room else 0, scramble(txn_id, 0)
    for place in range(1, count + 1):
        total += scramble(listed[place], 1)
    audit.free_checksum += int(np.int64(total))
    audit.counted_pages += count
    if not has_room or (audit.scope == MARK_FREE and not _mark_free(audit, listed + 1, count)):
        _report(audit, DAMAGED_FREE_LIST, page)


@inlined
def _mark_free(audit: Audit, pages: Int64s, count: int) -> bool:
    """Returns False if a page is out of order, out of range, or listed twice."""
    free, previous, word_at, word, repeated = audit.free, audit.last_page + 1, -1, 0, 0
    for place in range(count):
        page = pages[place]
        if not 2 <= page < previous:
            return False
        # The word stays in a register, since reading it back after each store would take thrice as long.
        if page >> 6 != word_at:
            word_at, word = page >> 6, free[page >> 6]
        repeated |= word & 1 << (page & 63)
        word |= 1 << (page & 63)
        free[word_at], previous = word, page
    return repeated == 0


@compiled
def _walk(audit: Audit, root: int, depth: int, is_free_list: bool, least: int, greatest: int) -> None:
    if root == btree.NO_ROOT or not 0 < depth <= btree.MAX_DEPTH:
        if root != btree.NO_ROOT or depth != 0:
            _report(audit, DAMAGED_PAGE, root)
        return
    data, page_size, path = audit.file, audit.page_size, audit.path
    path[0].page, path[0].least, path[0].greatest = root, least, greatest
    top = 0 if _enter(audit, path[0], depth == 1, is_free_list) else -1
    while top >= 0:
        level = path[top]
        if level.next_node == level.nodes:
            top -= 1
            continue
        index = level.next_node
        node = btree.find_node(data, page_size, level.page, index)
        level.next_node += 1
        if top == depth - 1:
            at, length = btree.value_of(data, audit.file_bytes, page_size, node)
            key, is_inline = _key_of(audit, node, is_free_list), at == node + btree.NODE_BYTES
            if at < 0:
                _report(audit, DAMAGED_PAGE, level.page)
            elif is_free_list:
                _visit_free_pages(audit, key, at, length, is_inline)
            else:
                _visit_value(audit, key, at, length, is_inline)
        elif is_free_list or audit.scope != NEAR_KEYS or _is_reached(audit, level, index):
            child = path[top + 1]
            child.page, child.least = btree.child_of(data, node), _bound(audit, level, index, is_free_list)
            child.greatest = _bound(audit, level, index + 1, is_free_list) - (index + 1 < level.nodes)
            top += _enter(audit, child, top + 2 == depth, is_free_list)


@kernel
def audit_trees(
    audit: Audit, scratch: Int64s, free_root: int, free_depth: int, root: int, depth: int, txn_id: int
) -> tuple[int, int]:
    """Walk the free list and the index of one commit. Returns the offset and length of its header.

    `scratch` is zeroed. It takes the problems, the path, and a bit for each page that is used.
    """
    audit.problems, audit.path, audit.used = scratch, _as_levels(scratch, 16 * MOST_PROBLEMS), scratch + SCRATCH_WORDS
    _walk(audit, free_root, free_depth, True, 0, txn_id)
    if audit.scope != MARK_FREE:
        _walk(audit, root, depth, False, RECORDS, MAX_ID)
    key, at, length = btree.seek(audit.file, audit.file_bytes, audit.page_size, root, HEADER)
    return (at, length) if key == HEADER and at >= 0 else (0, 0)
