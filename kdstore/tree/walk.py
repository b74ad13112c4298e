"""Reads the tree from Python, many pages a step and in bounded memory."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from kdstore.budget import STEP_BYTES
from kdstore.jit.compiling import kernel
from kdstore.jit.structs import Int64s
from kdstore.pages.leaf import read_leaf
from kdstore.pages.page import Entries, head_of
from kdstore.pages.pager import DamagedPageError, Pager, fetch, fetch_with_tail
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, RowsView
from kdstore.results import Array, Cells, Ints
from kdstore.space.base import Space
from kdstore.tree.outline import Outline, children_of

_BRANCHES_A_STEP = 16  # each brings all of its children into memory
_SAMPLES_A_STEP = 4096  # each may bring a leaf into memory


def pages_under(
    reader: Reader, top: Outline, step_bytes: int = STEP_BYTES, keep: Callable[[Outline], Array] | None = None
) -> Iterator[Outline]:
    """Yield groups of branches or of leaves, from left to right. `keep` says which pages to go into."""
    step, waiting = max(1, step_bytes // reader.layout.page_bytes), []

    def wait(outline: Outline) -> None:
        if outline.size and keep is not None:
            outline = outline.take(np.flatnonzero(keep(outline)))
        if outline.size:
            waiting.append(outline)

    wait(top)
    while waiting:
        outline = waiting.pop()
        is_branch = outline.entries["height"] > 0
        # The first pages that are of one kind go now, and the rest wait.
        other = np.flatnonzero(is_branch != is_branch[0])
        end = min(int(other[0]) if len(other) else outline.size, _BRANCHES_A_STEP if is_branch[0] else step)
        if end < outline.size:
            waiting.append(outline.part(end, outline.size))
        if is_branch[0]:
            wait(children_of(reader, outline.entries[:end])[0])
        yield outline.part(0, end)


def rows_of(reader: Reader, leaves: Array, missing: Ints | None = None, *, fields: bool = True) -> Rows:
    """Return the records of some leaves. With `missing`, that many rows are left unset after each leaf's."""
    layout, columns = reader.layout, [column for column in reader.header.columns if fields or not column.is_in_tail]
    rows = Rows.blank(int(leaves["count"].sum()), layout.tree_dim, layout.tree_dtype, columns)
    gaps = np.zeros(len(leaves), np.int64) if missing is None else missing
    _read_leaves(reader.plain_space, reader.pager, leaves, gaps, len(leaves), rows.view(count=0))
    return rows


@kernel
def _read_leaves(space: Space, pager: Pager, entries: Entries, missing: Int64s, count: int, target: RowsView) -> None:
    for i in range(count):
        has_fields = target.columns >> pager.layout.core_columns
        leaf = fetch_with_tail(pager, entries[i]) if has_fields else fetch(pager, entries[i])
        if head_of(leaf).count + missing[i] != entries[i].count:
            pager.suspect = entries[i].page
            raise DamagedPageError("its count differs from its parent's")
        read_leaf(space, pager.layout, leaf, target)
        target.count += missing[i]


def deepest_cut(reader: Reader, limit: int) -> Outline:
    """Return at most `limit` subtrees, of about equal counts, that hold every record once."""
    outline = Outline.of_root(reader)
    while outline.size < limit and len(branches := np.flatnonzero(outline.entries["height"])):
        outline = outline.expand(reader, branches)
    if outline.size <= limit:
        return outline
    starts = np.concatenate(([0], np.sort(outline.entries["level"][1:].argsort(kind="stable")[: limit - 1] + 1)))
    outline = Outline(outline.entries, outline.boxes[:, :, : reader.layout.dim])
    cut = outline.take(starts)
    cut.entries["count"] = np.add.reduceat(outline.entries["count"], starts)
    cut.boxes[:, 0] = np.minimum.reduceat(outline.boxes[:, 0], starts)
    cut.boxes[:, 1] = np.maximum.reduceat(outline.boxes[:, 1], starts)
    return cut


def as_cells(reader: Reader, outline: Outline) -> Cells:
    corners = reader.layout.space.to_given(outline.boxes[:, :, : reader.layout.dim]).astype(np.float64)
    return Cells(corners[:, 0].copy(), corners[:, 1].copy(), outline.entries["count"].copy())


def sample(reader: Reader, count: int) -> Array:
    """Return points at evenly spaced places in the tree's order. Only the leaves that hold one are read."""
    layout, total = reader.layout, reader.header.count
    count = min(count, total)
    ranks = ((np.arange(count) + np.random.default_rng(0).random(count)) * (total / max(count, 1))).astype(np.int64)
    ranks = np.arange(total) if count == total else np.minimum(ranks, total - 1)
    points = [np.empty((0, layout.dim), layout.dtype)]
    for start, stop in pairwise([*range(0, count, _SAMPLES_A_STEP), count]):
        entries, wanted = reader.root, ranks[start:stop]
        while True:
            ends = np.cumsum(entries["count"])
            chosen, place = np.unique(ends.searchsorted(wanted, side="right"), return_inverse=True)
            entries = entries.take(chosen)
            wanted = wanted - (ends[chosen] - np.cumsum(entries["count"]))[place]
            if not len(branches := np.flatnonzero(entries["height"])):
                break
            entries = Outline(entries, Outline.blank(layout, len(entries)).boxes).expand(reader, branches).entries
        points.append(rows_of(reader, entries, fields=False).points[wanted, : layout.dim].astype(layout.dtype))
    return layout.space.to_given(np.concatenate(points))
