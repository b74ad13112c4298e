"""Adds records to the tree and removes them, and rebuilds whatever that leaves too full, empty or lopsided."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kdstore import budget
from kdstore.pages.draft import Draft
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, offsets_of
from kdstore.results import Array, Ints
from kdstore.tree.balance import find_rebuilds
from kdstore.tree.build import Builder
from kdstore.tree.editing import edit_pages
from kdstore.tree.embedding import for_tree
from kdstore.tree.outline import Outline, make_root
from kdstore.tree.routing import route
from kdstore.tree.walk import pages_under, rows_of


def add(reader: Reader, draft: Draft, records: Rows) -> None:
    if not len(records):
        return
    if draft.header.count:
        _change(reader, draft, for_tree(reader.layout, records), adding=True)
    else:
        build(reader, draft, records, -1)


def build(reader: Reader, draft: Draft, records: Rows, workers: int) -> None:
    """Build the tree of a draft that has none."""
    if len(records):
        rows = for_tree(reader.layout, records)
        make_root(reader, draft, Builder(reader, draft, workers=workers).build(lambda: [rows], len(rows)))


def remove(reader: Reader, draft: Draft, records: Rows) -> None:
    """Remove records, which must be in the tree, at exactly these points."""
    if len(records):
        _change(reader, draft, records, adding=False)


def _change(reader: Reader, draft: Draft, rows: Rows, adding: bool) -> None:
    found, reached = route(reader, rows.points, rows.ids)
    root = Outline(reached[:1], Outline.blank(reader.layout, 1).boxes)
    pages = draft.blank_pages(len(reached))
    edit_pages(reader.plain_space, reader.pager, found, reached, rows.view(), adding, pages, root.boxes)
    draft.put_pages(reached["page"].copy(), pages)
    visits = found.visits[: len(reached)]
    if visits["needs_repair"][0]:
        flagged = np.flatnonzero(visits["needs_repair"])
        flagged = flagged[reached["page"][flagged].argsort()]
        waiting = (visits["stop"] - visits["start"])[flagged] * adding
        repair = _Repair(reader, draft, reached["page"][flagged], rows, found.order, visits["start"][flagged], waiting)
        root = repair.run(root)
    make_root(reader, draft, root)


class _Repair:
    """Opens every flagged branch into one outline, and replaces its bad spans with new subtrees."""

    def __init__(
        self, reader: Reader, draft: Draft, flagged: Ints, rows: Rows, order: Ints, starts: Ints, waiting: Ints
    ) -> None:
        self._reader, self._draft = reader, draft
        self._builder = Builder(reader, draft)
        # For each flagged page, in order: the part of `order` with the rows that it had no room for.
        self._flagged, self._starts, self._waiting = flagged, starts, waiting
        self._rows, self._order = rows, order

    def run(self, outline: Outline) -> Outline:
        if outline.entries["count"][0] == 0:
            self._drop_under(outline)
            return outline.part(0, 0)
        outline = self._open(outline, only_flagged=True)
        stops = np.where(self._find(outline.entries)[1], np.arange(1, outline.size + 1), 0)
        find_rebuilds(self._reader.layout_view, outline.entries, outline.size, True, stops)
        # An entry starts a span of its own, or stays, unless an earlier span reaches over it.
        reach = np.maximum.accumulate(stops)
        kept = np.flatnonzero(np.concatenate(([0], reach[:-1])) <= np.arange(outline.size))
        spans = np.flatnonzero(stops[kept])
        if not len(spans):
            return outline
        counts = np.add.reduceat(outline.entries["count"], kept)[spans]
        replaced = outline.take(np.flatnonzero(reach > np.arange(outline.size)))
        if counts.sum() <= budget.REBUILD_FRACTION * self._builder.rows_in_memory:
            leaves = self._open(replaced, only_flagged=False).entries
            subtrees, sizes = self._builder.build_many([self._rows_of(leaves)], counts)
            self._draft.drop_tree_pages(leaves)
        else:
            parts = [outline.part(start, stops[start]) for start in kept[spans].tolist()]
            subtrees, sizes = self._rebuild_on_disk(parts, counts)
            self._drop_under(replaced)
        return outline.take(kept).graft(spans, subtrees, sizes)

    def _open(self, outline: Outline, only_flagged: bool) -> Outline:
        while True:
            wanted = outline.entries["height"] > 0
            chosen = np.flatnonzero(wanted & self._find(outline.entries)[1] if only_flagged else wanted)
            if not len(chosen):
                return outline
            opened, outline = outline.entries.take(chosen), outline.expand(self._reader, chosen)
            self._draft.drop_tree_pages(opened)

    def _find(self, entries: Array) -> tuple[Ints, Array]:
        """Return each page's place among the flagged ones, and whether it is one."""
        places = np.minimum(self._flagged.searchsorted(entries["page"]), len(self._flagged) - 1)
        return places, self._flagged[places] == entries["page"]

    def _rows_of(self, leaves: Array) -> Rows:
        """Return the records that the entries count: those in the leaves, and those that did not fit."""
        places, is_flagged = self._find(leaves)
        missing = self._waiting[places] * is_flagged
        rows = rows_of(self._reader, leaves, missing)
        offsets = offsets_of(missing)
        if offsets[-1]:
            within = np.arange(offsets[-1]) - offsets[:-1].repeat(missing)
            gaps = (leaves["count"].cumsum() - missing).repeat(missing) + within
            added = self._rows.take(self._order[self._starts[places].repeat(missing) + within])
            rows.points[gaps], rows.ids[gaps] = added.points, added.ids
            for column, values in rows.columns.items():
                values[gaps] = added.column(column)
        return rows

    def _rows_under(self, outline: Outline) -> Iterator[Rows]:
        for pages in pages_under(self._reader, outline, self._builder.step_bytes):
            if pages.entries["height"][0] == 0:
                yield self._rows_of(pages.entries)

    def _rebuild_on_disk(self, spans: list[Outline], counts: Ints) -> tuple[Outline, Ints]:
        with self._draft.staging() as stream, self._draft.snapshot.mapping.reading_ahead():
            builder = Builder(self._reader, stream)
            subtrees = [
                builder.build(partial(self._rows_under, span), count)
                for span, count in zip(spans, counts.tolist(), strict=True)
            ]
        return Outline.join(subtrees), np.array([tree.size for tree in subtrees])

    def _drop_under(self, outline: Outline) -> None:
        for pages in pages_under(self._reader, outline):
            self._draft.drop_tree_pages(pages.entries)
