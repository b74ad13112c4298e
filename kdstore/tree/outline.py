"""An outline is a row of subtrees and the splits between them: the tree's upper part, free of page bounds."""

from typing import NamedTuple

import numpy as np

from kdstore.jit.compiling import kernel
from kdstore.jit.structs import Bytes, Int64s, Pointer
from kdstore.pages.branch import read_branch, span, summarise, summarise_branch, top_of, write_branch
from kdstore.pages.page import Entries, Entry, LayoutView
from kdstore.pages.pager import Pager, fetch_with_tail
from kdstore.pages.reader import Reader
from kdstore.pages.writer import PageWriter
from kdstore.results import Array, Ints
from kdstore.space.base import Space
from kdstore.storage.layout import Layout

# NumPy copies structs field by field, and plain bytes at once.
_ENTRY_BYTES = np.dtype((np.void, Entry.dtype.itemsize))


class Outline(NamedTuple):
    entries: Array
    boxes: Array  # (entries, 2, corner): lower and upper corners, each with its field row

    @staticmethod
    def blank(layout: Layout, size: int) -> "Outline":
        return Outline(np.empty(size, Entry.dtype), np.empty((size, 2, layout.corner), layout.tree_dtype))

    @staticmethod
    def of_root(reader: Reader) -> "Outline":
        layout = reader.layout
        bounds = np.frombuffer(reader.header.bounds, layout.tree_dtype)
        return Outline(reader.root, bounds.reshape(-1, 2, layout.corner).copy())

    @staticmethod
    def join(parts: "list[Outline]") -> "Outline":
        if len(parts) == 1:
            return parts[0]
        entries = np.concatenate([part.entries.view(_ENTRY_BYTES) for part in parts]).view(Entry.dtype)
        return Outline(entries, np.concatenate([part.boxes for part in parts]))

    @property
    def size(self) -> int:
        return len(self.entries)

    def part(self, start: int, stop: int) -> "Outline":
        return Outline(self.entries[start:stop], self.boxes[start:stop])

    def take(self, chosen: Ints) -> "Outline":
        return Outline(self.entries.take(chosen), self.boxes.take(chosen, axis=0))

    def graft(self, chosen: Ints, subtrees: "Outline", sizes: Ints) -> "Outline":
        """Replace each chosen entry, in order, with the next `sizes` subtrees."""
        size = self.size - len(chosen) + subtrees.size
        entries, origins = np.empty(size, Entry.dtype), np.empty(size, np.int64)
        ended = np.concatenate((chosen, [self.size]))
        _graft(self.entries, self.size, ended, sizes, subtrees.entries, entries, origins)
        return Outline(entries, np.concatenate((self.boxes, subtrees.boxes)).take(origins, axis=0))

    def expand(self, reader: Reader, chosen: Ints) -> "Outline":
        """Replace the chosen branches with their children."""
        return self.graft(chosen, *children_of(reader, self.entries.take(chosen)))


def children_of(reader: Reader, parents: Array) -> tuple[Outline, Ints]:
    """Return the children of all the branches, and how many each has."""
    children = Outline.blank(reader.layout, len(parents) * reader.layout.fanout)
    sizes = np.empty(len(parents), np.int64)
    total = _read_branches(reader.plain_space, reader.pager, parents, len(parents), *children, sizes)
    return children.part(0, total), sizes


def pack(reader: Reader, writer: PageWriter, outline: Outline, height: int) -> Outline:
    """Gather the subtrees below that height into as few branch pages as will hold them."""
    starts = np.empty(outline.size + 1, np.int64)
    groups = _cut_into_branches(reader.layout_view, outline.entries, outline.size, height, starts)
    if groups == outline.size:
        return outline
    packed = np.flatnonzero(starts[1 : groups + 1] - starts[:groups] > 1)
    pages = writer.blank_pages(len(packed))
    _write_branches(reader.plain_space, reader.layout_view, *outline, starts, groups, pages)
    outline = outline.take(starts[:groups])
    outline.entries["page"][packed] = writer.add_tree_pages(pages, leaves=False)
    return outline


def make_root(reader: Reader, writer: PageWriter, outline: Outline) -> None:
    height = 0
    while outline.size > 1:
        height += 1
        outline = pack(reader, writer, outline, height)
    page, count, _, _, height, *_ = outline.entries.item() if outline.size else (0,) * len(Entry.fields)
    writer.set_root(page, count, height, outline.boxes.tobytes())


@kernel
def _graft(
    entries: Entries, count: int, chosen: Int64s, sizes: Int64s, subtrees: Entries, result: Entries, origins: Int64s
) -> None:
    """Replace chosen entries by subtrees. `chosen` is sorted and ends with `count`.

    An origin is an index in the entries followed by the subtrees.
    """
    made = taken = turn = 0
    for i in range(count):
        if i != chosen[turn]:
            result[made], origins[made] = entries[i], i
            made += 1
            continue
        size = sizes[turn]
        above = max(entries[i].level if i > 0 else 0, entries[i + 1].level if i + 1 < count else 0)
        deeper = above + 1 - subtrees[taken + top_of(subtrees + taken, 0, size)].level if size > 1 else 0
        for j in range(size):
            result[made + j], origins[made + j] = subtrees[taken + j], count + taken + j
            result[made + j].level += deeper
        first, old = result[made], entries[i]
        first.axis, first.value, first.tie, first.level = old.axis, old.value, old.tie, old.level
        made, taken, turn = made + size, taken + size, turn + 1


@kernel
def _cut_into_branches(layout: LayoutView, entries: Entries, count: int, height: int, starts: Int64s) -> int:
    """List where the largest subtrees that fit a branch of that height start, then `count`. Returns how many."""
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
def _write_branches(
    space: Space, layout: LayoutView, entries: Entries, boxes: Pointer, starts: Int64s, groups: int, pages: Bytes
) -> None:
    """Write a page for each group of two or more. The group's first entry and box then stand for that page."""
    for group in range(groups):
        start, size = starts[group], starts[group + 1] - starts[group]
        if size > 1:
            box = boxes + 2 * start * layout.corner
            write_branch(space, layout, pages, entries + start, box, size)
            summarise_branch(space, layout, pages, entries[start], box)
            pages += layout.page_bytes


@kernel
def _read_branches(
    space: Space, pager: Pager, parents: Entries, count: int, entries: Entries, boxes: Pointer, sizes: Int64s
) -> int:
    layout, total = pager.layout, 0
    for i in range(count):
        branch = fetch_with_tail(pager, parents[i])
        sizes[i] = read_branch(space, layout, branch, entries + total, boxes + 2 * total * layout.corner)
        total += sizes[i]
    return total


@kernel
def summarise_pages(space: Space, pager: Pager, entries: Entries, count: int, boxes: Pointer) -> None:
    """Replace what the entries say with what their pages really hold."""
    for i in range(count):
        summarise(
            space, pager.layout, fetch_with_tail(pager, entries[i]), entries[i], boxes + 2 * i * pager.layout.corner
        )
