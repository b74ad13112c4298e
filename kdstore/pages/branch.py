"""Writing and reading branches, and judging their balance.

A row of entries, with the splits between them, is a binary tree: each split spans the entries up to the
nearest split of a lesser level on either side.
"""

from kdstore.jit.compiling import compiled, kernel
from kdstore.jit.memory import copy
from kdstore.jit.structs import Bytes, Int64s, Pointer
from kdstore.pages.leaf import summarise
from kdstore.pages.page import Entries, LayoutView, coordinates_of, entries_of, frame, head_of
from kdstore.pages.pager import Pager, fetch
from kdstore.space.base import Space
from kdstore.storage.layout import ENTRY_BYTES


@compiled
def span(entries: Entries, count: int, split: int, widest: int) -> tuple[int, int]:
    """The entries under a split. The search gives up once they are more than `widest`."""
    level, start, stop = entries[split].level, split - 1, split + 1
    while start > 0 and entries[start].level > level and stop - start <= widest:
        start -= 1
    while stop < count and entries[stop].level > level and stop - start <= widest:
        stop += 1
    return start, stop


@compiled
def _top(entries: Entries, start: int, stop: int) -> int:
    """A link to the top of these entries."""
    top = ~start
    for split in range(start + 1, stop):
        if top < 0 or entries[split].level < entries[top].level:
            top = split
    return top


@compiled
def link(entries: Entries, count: int) -> None:
    entries[0].right = _top(entries, 0, count)
    for split in range(1, count):
        start, stop = span(entries, count, split, count)
        entries[split].left, entries[split].right = _top(entries, start, split), _top(entries, split, stop)


@compiled
def needs_rebuild(layout: LayoutView, entries: Entries, count: int, split: int) -> bool:
    """Whether one side has under a fifth of the records, or both would fit a leaf with room to spare."""
    start, stop = span(entries, count, split, count)
    left = total = 0
    for i in range(start, stop):
        total += entries[i].count
        left += entries[i].count * (i < split)
    return 5 * min(left, total - left) < total or 10 * total <= 7 * layout.least_capacity


@compiled
def is_hollow(layout: LayoutView, entries: Entries, split: int) -> bool:
    """Whether the split parts two pages, one a branch, whose records would not fill an eighth of one branch."""
    before, after = entries[split - 1], entries[split]
    if after.left > 0 or after.right > 0 or before.height + after.height == 0:
        return False
    return bool(8 * (before.count + after.count) <= layout.fanout * layout.least_capacity)


@kernel
def find_rebuilds(layout: LayoutView, entries: Entries, count: int, with_hollow: bool, stops: Int64s) -> None:
    """For each entry, the end of the widest span to rebuild that starts there. `stops` is zeroed."""
    for split in range(1, count):
        if needs_rebuild(layout, entries, count, split) or (with_hollow and is_hollow(layout, entries, split)):
            start, stop = span(entries, count, split, count)
            stops[start] = max(stops[start], stop)


@compiled
def set_box(space: Space, layout: LayoutView, branch: Bytes, child: int, box: Pointer) -> None:
    for side in range(2 * layout.tree_dim):
        coordinates_of(space, branch)[side * layout.fanout + child] = box[side]


@kernel
def cut_into_branches(layout: LayoutView, entries: Entries, count: int, height: int, starts: Int64s) -> int:
    """Where the largest subtrees that fit a branch of that height start, then `count`. Returns how many."""
    groups = starts[0] = 0
    for split in range(1, count):
        start, stop = span(entries, count, split, layout.fanout)
        fits = stop - start <= layout.fanout
        for i in range(start, stop if fits else start):
            fits &= entries[i].height < height
        if not fits:
            groups += 1
            starts[groups] = split
    starts[groups + 1] = count
    return groups + 1


@kernel
def write_branches(
    space: Space, layout: LayoutView, entries: Entries, boxes: Pointer, starts: Int64s, groups: int, pages: Bytes
) -> None:
    """A page for each group of two or more. The group's first entry and box then stand for that page."""
    branch, box_size = pages, 2 * layout.tree_dim
    for group in range(groups):
        start, size = starts[group], starts[group + 1] - starts[group]
        if size == 1:
            continue
        frame(branch, layout.page_bytes, (2 * layout.fanout * layout.tree_point_bytes, layout.fanout * ENTRY_BYTES))
        head, children = head_of(branch), entries_of(layout, branch)
        head.size = size
        copy(children, entries + start, size)
        link(children, size)
        for child in range(size):
            head.count += children[child].count
            head.height = max(head.height, children[child].height + 1)
            set_box(space, layout, branch, child, boxes + (start + child) * box_size)
        summarise(space, layout, branch, entries[start], boxes + start * box_size)
        branch += layout.page_bytes


@kernel
def read_branches(
    space: Space, pager: Pager, parents: Entries, count: int, entries: Entries, boxes: Pointer, sizes: Int64s
) -> int:
    """The children of each parent, one parent after another. Returns how many they are."""
    layout, box_size, total = pager.layout, 2 * pager.layout.tree_dim, 0
    for i in range(count):
        branch = fetch(pager, parents[i])
        sizes[i] = size = head_of(branch).size
        copy(entries + total, entries_of(layout, branch), size)
        for side in range(box_size):
            column = coordinates_of(space, branch) + side * layout.fanout
            for child in range(size):
                boxes[(total + child) * box_size + side] = column[child]
        total += size
    return total


@kernel
def graft(
    entries: Entries, count: int, chosen: Int64s, sizes: Int64s, shoots: Entries, result: Entries, origins: Int64s
) -> None:
    """Replace each chosen entry with the next `sizes` shoots. `chosen` is sorted, and ends with `count`.

    The origin of a result is its index in the entries followed by the shoots.
    """
    made = taken = turn = 0
    for i in range(count):
        if i != chosen[turn]:
            result[made], origins[made] = entries[i], i
            made += 1
            continue
        size = sizes[turn]
        above = max(entries[i].level if i > 0 else 0, entries[i + 1].level if i + 1 < count else 0)
        deeper = above + 1 - shoots[taken + _top(shoots + taken, 0, size)].level if size > 1 else 0
        for j in range(size):
            result[made + j], origins[made + j] = shoots[taken + j], count + taken + j
            result[made + j].level += deeper
        first, old = result[made], entries[i]
        first.axis, first.value, first.tie, first.level = old.axis, old.value, old.tie, old.level
        made, taken, turn = made + size, taken + size, turn + 1


@kernel
def summarise_pages(space: Space, pager: Pager, entries: Entries, count: int, boxes: Pointer) -> None:
    """Replace what the entries say with what their pages really hold."""
    for i in range(count):
        summarise(space, pager.layout, fetch(pager, entries[i]), entries[i], boxes + 2 * i * pager.layout.tree_dim)
