"""An outline is a row of subtrees and the splits between them: the tree's upper part, free of page bounds."""

from typing import NamedTuple

import numpy as np

from kdstore.pages import branch as branches
from kdstore.pages.page import Entry
from kdstore.pages.reader import Reader
from kdstore.pages.writer import Writer
from kdstore.results import Array, Ints
from kdstore.storage.layout import Layout

# NumPy copies structs field by field, and plain bytes at once.
_ENTRY_BYTES = np.dtype((np.void, Entry.dtype.itemsize))


class Outline(NamedTuple):
    entries: Array
    boxes: Array  # (entries, 2, columns): lower and upper corners

    @staticmethod
    def blank(layout: Layout, size: int) -> "Outline":
        return Outline(np.empty(size, Entry.dtype), np.empty((size, 2, layout.tree_dim), layout.tree_dtype))

    @staticmethod
    def of_root(reader: Reader) -> "Outline":
        layout = reader.layout
        bounds = np.frombuffer(reader.header.bounds, layout.tree_dtype)
        return Outline(reader.root, bounds.reshape(-1, 2, layout.tree_dim).copy())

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

    def graft(self, chosen: Ints, shoots: "Outline", sizes: Ints) -> "Outline":
        """Replace each chosen entry, in order, with the next `sizes` shoots."""
        size = self.size - len(chosen) + shoots.size
        entries, origins = np.empty(size, Entry.dtype), np.empty(size, np.int64)
        ended = np.concatenate((chosen, [self.size]))
        branches.graft(self.entries, self.size, ended, sizes, shoots.entries, entries, origins)
        return Outline(entries, np.concatenate((self.boxes, shoots.boxes)).take(origins, axis=0))

    def expand(self, reader: Reader, chosen: Ints) -> "Outline":
        """Replace the chosen branches with their children."""
        return self.graft(chosen, *children_of(reader, self.entries.take(chosen)))


def children_of(reader: Reader, parents: Array) -> tuple[Outline, Ints]:
    """The children of all the branches, and how many each has."""
    children = Outline.blank(reader.layout, len(parents) * reader.layout.fanout)
    sizes = np.empty(len(parents), np.int64)
    total = branches.read_branches(reader.space, reader.pager, parents, len(parents), *children, sizes)
    return children.part(0, total), sizes


def pack(reader: Reader, writer: Writer, outline: Outline, height: int) -> Outline:
    """Gather the subtrees below that height into as few branch pages as will hold them."""
    starts = np.empty(outline.size + 1, np.int64)
    groups = branches.cut_into_branches(reader.layout_view, outline.entries, outline.size, height, starts)
    if groups == outline.size:
        return outline
    packed = np.flatnonzero(starts[1 : groups + 1] - starts[:groups] > 1)
    pages = writer.blank_pages(len(packed))
    branches.write_branches(reader.space, reader.layout_view, *outline, starts, groups, pages)
    outline = outline.take(starts[:groups])
    outline.entries["page"][packed] = writer.add_tree_pages(pages, leaves=False)
    return outline


def make_root(reader: Reader, writer: Writer, outline: Outline) -> None:
    height = 0
    while outline.size > 1:
        height += 1
        outline = pack(reader, writer, outline, height)
    root = [outline.entries[field].item() if outline.size else 0 for field in ("page", "count", "height")]
    writer.set_root(root[0], root[1], root[2], outline.boxes.tobytes())
