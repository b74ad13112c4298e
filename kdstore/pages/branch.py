"""The layout of a branch: the corners of its children's boxes axis by axis, and an entry for each child.

A row of entries, with the splits between them, is a binary tree: each split spans the entries up to the
nearest split of a lesser level on either side.
"""

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.memory import clear, copy, struct_view
from kdstore.jit.structs import Bytes, Pointer
from kdstore.pages.leaf import extent, summarise_leaf
from kdstore.pages.page import Entries, Entry, LayoutView, add_part, close_core, coordinates_of, head_of, open_frame
from kdstore.pages.tail import field_row_in, read_rows, summarise_tail, write_rows
from kdstore.space.base import Space
from kdstore.storage.keys import FIRST_PAGE, LAST_PAGE, MAX_ID
from kdstore.storage.layout import BIN_HEADER, BODY_AT, ENTRY_BYTES

_MOST_RECORDS = 2**56  # under one child, so that the sum over a branch cannot overflow
_as_entries = struct_view(Entry)


@inlined
def entries_of(layout: LayoutView, branch: Bytes) -> Entries:
    return _as_entries(branch, BODY_AT + 2 * layout.fanout * layout.tree_point_bytes + BIN_HEADER)


@compiled
def span(entries: Entries, count: int, split: int, widest: int) -> tuple[int, int]:
    """Return the range of entries under a split. The search gives up once they are more than `widest`."""
    level, start, stop = entries[split].level, split - 1, split + 1
    while start > 0 and entries[start].level > level and stop - start <= widest:
        start -= 1
    while stop < count and entries[stop].level > level and stop - start <= widest:
        stop += 1
    return start, stop


@compiled
def top_of(entries: Entries, start: int, stop: int) -> int:
    """Return a link to the top of these entries."""
    top = ~start
    for split in range(start + 1, stop):
        if top < 0 or entries[split].level < entries[top].level:
            top = split
    return top


@compiled
def link(entries: Entries, count: int) -> None:
    entries[0].right = top_of(entries, 0, count)
    for split in range(1, count):
        start, stop = span(entries, count, split, count)
        entries[split].left, entries[split].right = top_of(entries, start, split), top_of(entries, split, stop)


@compiled
def is_sound_branch(layout: LayoutView, branch: Bytes) -> bool:
    """Return whether kernels can read it without leaving it or looping."""
    head = head_of(branch)
    if head.height < 0 or not 2 <= head.size <= layout.fanout:
        return False
    entries, total = entries_of(layout, branch), 0
    sound = 0 < entries[0].right < head.size
    for i in range(head.size):
        entry = entries[i]
        total += entry.count
        sound &= (FIRST_PAGE <= entry.page <= LAST_PAGE) & (0 <= entry.height < head.height)
        sound &= 0 < entry.count <= (layout.capacity if entry.height == 0 else _MOST_RECORDS)
        if i > 0:
            left, right = entry.left, entry.right
            sound &= 0 <= entry.axis < layout.dim
            sound &= left == ~(i - 1) or (0 < left < i and entries[left].level > entry.level)
            sound &= right == ~i or (i < right < head.size and entries[right].level > entry.level)
    return bool(sound and total == head.count)


@compiled
def summarise_branch(space: Space, layout: LayoutView, branch: Bytes, entry: Entry, box: Pointer) -> None:
    """Set all that a parent knows about the branch but its number."""
    head, entries, dim = head_of(branch), entries_of(layout, branch), layout.tree_dim
    least_id, bits = MAX_ID, 0
    for i in range(head.size):
        least_id, bits = min(least_id, entries[i].least_id), bits | entries[i].code_bits
    entry.count, entry.height, entry.least_id, entry.code_bits = head.count, head.height, least_id, bits
    for axis in range(dim):
        lows = coordinates_of(space, branch) + axis * layout.fanout
        box[axis], box[layout.corner + axis] = extent(lows, lows + dim * layout.fanout, head.size)
    if layout.field_count:
        summarise_tail(layout, branch, head.size, layout.fanout, box)


@inlined
def summarise(space: Space, layout: LayoutView, page: Bytes, entry: Entry, box: Pointer) -> None:
    if head_of(page).height == 0:
        summarise_leaf(space, layout, page, entry, box)
    else:
        summarise_branch(space, layout, page, entry, box)


@compiled
def set_child(space: Space, layout: LayoutView, branch: Bytes, child: int, entry: Entry, box: Pointer) -> None:
    entries_of(layout, branch)[child] = entry
    for side in range(2):
        for axis in range(layout.tree_dim):
            values = coordinates_of(space, branch) + (side * layout.tree_dim + axis) * layout.fanout
            values[child] = box[side * layout.corner + axis]
        if layout.field_count:
            write_rows(layout, branch, side * layout.fanout + child, field_row_in(layout, box, side), layout.first, 1)


@inlined
def write_branch(space: Space, layout: LayoutView, branch: Bytes, entries: Entries, boxes: Pointer, size: int) -> None:
    head, at = head_of(branch), open_frame(layout, branch, 2 * layout.fanout * layout.tree_point_bytes)
    close_core(layout, branch, add_part(branch, at, layout.fanout * ENTRY_BYTES))
    head.size = size
    for child in range(size):
        head.count += entries[child].count
        head.height = max(head.height, entries[child].height + 1)
        set_child(space, layout, branch, child, entries[child], boxes + 2 * child * layout.corner)
    link(entries_of(layout, branch), size)


@inlined
def read_branch(space: Space, layout: LayoutView, branch: Bytes, entries: Entries, boxes: Pointer) -> int:
    """Copy out the children's entries and boxes, and return how many they are."""
    size, corner = head_of(branch).size, layout.corner
    copy(entries, entries_of(layout, branch), size)
    for side in range(2):
        for axis in range(layout.tree_dim):
            values = coordinates_of(space, branch) + (side * layout.tree_dim + axis) * layout.fanout
            for child in range(size):
                boxes[(2 * child + side) * corner + axis] = values[child]
        for child in range(size if layout.field_count else 0):
            clear(boxes + ((2 * child + side) * corner + layout.tree_dim), corner - layout.tree_dim)
            field_row = field_row_in(layout, boxes + 2 * child * corner, side)
            read_rows(layout, branch, side * layout.fanout + child, 1, field_row)
    return size  # type: ignore[no-any-return]
