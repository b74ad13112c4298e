"""The one builder: turns records into subtrees, in memory or, past the budget, by way of spill files."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import pairwise

import numpy as np

from kdstore import machine
from kdstore.errors import CorruptStoreError
from kdstore.jit.simd import LANES
from kdstore.pages.leaf import Columns, transpose, write_leaves
from kdstore.pages.page import Entry
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, in_chunks, offsets_of
from kdstore.pages.spill import Spill
from kdstore.pages.writer import Writer
from kdstore.results import Array, Ints
from kdstore.space.measuring import add_unit_vectors
from kdstore.storage.layout import Layout
from kdstore.threads import in_parallel
from kdstore.tree.ordering import new_sorter
from kdstore.tree.outline import Outline, pack
from kdstore.tree.routing import new_route, route_to_cells
from kdstore.tree.splitting import EXACT_ROWS, Splitter, split_into_cells

# Records with the tree's columns, which can be read more than once.
Source = Callable[[], Iterable[Rows]]

_MAX_BUCKETS = 64
_SAMPLES_A_BUCKET = 2048


def for_tree(layout: Layout, rows: Rows) -> Rows:
    """The records with the tree's columns, and without payloads."""
    points = rows.points
    if layout.is_geo:
        points = np.empty((len(rows), layout.tree_dim))
        points[:, :2] = rows.points
        add_unit_vectors(points, len(points))
    return Rows(points, rows.ids, rows.labels)


class Builder:
    def __init__(
        self, reader: Reader, writer: Writer, on_built: Callable[[int], object] = lambda _: None, workers: int = -1
    ) -> None:
        self._reader, self._writer, self._on_built, self._workers = reader, writer, on_built, workers
        self._layout = layout = reader.layout
        self._has_labels = writer.header.labels > 0
        self._fill = layout.leaf_fill(self._has_labels)
        self.step_bytes = min(2 << 20, writer.memory // 32)
        # A row's columns, id and label, and the spare room that splitting needs.
        row_bytes = layout.tree_point_bytes + 8 + 4 * self._has_labels + 8
        self.rows_in_memory = max(int(0.8 * writer.memory) // row_bytes, 16 * self._fill)

    def build(self, source: Source, count: int) -> Outline:
        """One subtree, with its leaves written and its upper pages left to the caller."""
        if count <= self.rows_in_memory:
            return self.build_many(source(), np.array([count]))[0]
        with ExitStack() as spills:
            top = self._choose_buckets(source, count)
            directory = os.path.dirname(self._writer.environment.path)
            buckets = [spills.enter_context(Spill(directory)) for _ in range(top.size)]
            self._deal(source, top, buckets)
            shoots = []
            for bucket in buckets:
                if not 0 < bucket.count < count:
                    raise CorruptStoreError("stored records repeat an id or have no position")
                shoots.append(pack(self._reader, self._writer, self.build(bucket.__iter__, bucket.count), 1))
                bucket.close()
        return top.graft(np.arange(top.size), Outline.join(shoots), np.array([shoot.size for shoot in shoots]))

    def build_many(self, chunks: Iterable[Rows], counts: Ints) -> tuple[Outline, Ints]:
        """A subtree in memory for each of `counts`, from consecutive records, and the size of each outline."""
        total = int(counts.sum())
        columns = self._gather(chunks, total)
        part_rows = self._fill * max(8, self.step_bytes // self._layout.page_bytes)
        if total <= part_rows:
            return self._store(*self._make_leaves(columns, 0, counts))
        # Parts fit the processor's cache, can be finished side by side, and bound the pages in hand.
        parts, parts_of_each = self._split(columns, 0, counts, part_rows)
        part_counts = parts.entries["count"].copy()
        starts = offsets_of(part_counts)
        cuts = [0, *(np.flatnonzero(np.diff(starts[:-1] // (part_rows // 2))) + 1).tolist(), parts.size]
        tasks, workers, done = list(pairwise(cuts)), machine.threads(self._workers), []
        turn = max(1, min(4 * workers, self._writer.memory // 16 // self.step_bytes))
        for first in range(0, len(tasks), turn):
            made = in_parallel(
                lambda task: self._make_leaves(columns, int(starts[task[0]]), part_counts[task[0] : task[1]]),
                tasks[first : first + turn],
                workers,
            )
            done += [self._store(*leaves) for leaves in made]
        sizes = np.concatenate([sizes for _, sizes in done])
        outline = parts.graft(np.arange(parts.size), Outline.join([leaves for leaves, _ in done]), sizes)
        return outline, np.add.reduceat(sizes, offsets_of(parts_of_each)[:-1])

    def _gather(self, chunks: Iterable[Rows], count: int) -> Columns:
        layout, stride, filled = self._layout, count + LANES, 0
        ids, labels = np.empty(stride, np.int64), np.zeros(stride * self._has_labels, np.int32)
        coordinates = np.empty((layout.tree_dim, stride), layout.tree_dtype)
        columns = Columns(coordinates=coordinates, stride=stride, ids=ids, labels=labels, has_labels=self._has_labels)
        for rows in chunks:
            start, filled = filled, filled + len(rows)
            if filled > count:
                break
            transpose(rows.points, len(rows), layout.tree_dim, columns, start)
            ids[start:filled] = rows.ids
            if self._has_labels and rows.labels is not None:
                labels[start:filled] = rows.labels
        if filled != count:
            raise CorruptStoreError(f"a subtree should have {count} records, but its pages hold another number")
        return columns

    def _split(self, columns: Columns, start: int, counts: Ints, fill: int) -> tuple[Outline, Ints]:
        reader, largest = self._reader, int(counts.max())
        exact = min(largest, EXACT_ROWS) + LANES
        splitter = Splitter(
            sorter=new_sorter(largest),
            values=np.empty(exact),
            ids=np.empty(exact, np.int64),
            waiting=np.zeros(128, Entry.dtype),
        )
        # No split leaves less than a quarter on one side.
        cells = Outline.blank(self._layout, 4 * int(counts.sum()) // fill + len(counts))
        sizes = np.empty(len(counts), np.int64)
        arguments = reader.space, reader.layout_view, columns, start, counts, len(counts), fill, splitter
        return cells.part(0, split_into_cells(*arguments, cells.entries, sizes)), sizes

    def _make_leaves(self, columns: Columns, start: int, counts: Ints) -> tuple[Outline, Ints, Array]:
        leaves, sizes = self._split(columns, start, counts, self._fill)
        pages, reader = self._writer.blank_pages(leaves.size), self._reader
        write_leaves(reader.space, reader.layout_view, columns, start, leaves.entries, leaves.size, leaves.boxes, pages)
        return Outline(leaves.entries.copy(), leaves.boxes.copy()), sizes, pages

    def _store(self, leaves: Outline, sizes: Ints, pages: Array) -> tuple[Outline, Ints]:
        leaves.entries["page"] = self._writer.add_tree_pages(pages, leaves=True)
        self._on_built(int(leaves.entries["count"].sum()))
        return leaves, sizes

    def _choose_buckets(self, source: Source, count: int) -> Outline:
        """Splits, from a random sample, that should leave each bucket small enough for memory."""
        buckets = min(_MAX_BUCKETS, -(-count * 4 // self.rows_in_memory), max(2, self.rows_in_memory // 1024))
        share = max(256 * buckets, min(_SAMPLES_A_BUCKET * buckets, self.rows_in_memory // 4)) / count
        random = np.random.default_rng(count)
        drawn = (
            rows.take(random.choice(len(rows), random.binomial(len(rows), min(share, 1)), replace=False))
            for rows in source()
        )
        sample = Rows.join(list(in_chunks(drawn, self.step_bytes)))
        size = len(sample)
        return self._split(self._gather([sample], size), 0, np.array([size]), -(-size // buckets))[0]

    def _deal(self, source: Source, top: Outline, buckets: list[Spill]) -> None:
        for rows in in_chunks(source(), 2 * self.step_bytes):
            route = new_route(rows.points, rows.ids, top.size)
            visits = route.visits[: route_to_cells(route, len(rows), top.entries, top.size)]
            dealt = rows.take(route.order)
            for child, start, stop in visits[["child", "start", "stop"]].tolist():
                buckets[child].write(dealt[start:stop])
