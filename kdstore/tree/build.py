"""The one builder: turns records into subtrees, in memory or, past the budget, by way of spill files."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import pairwise

import numpy as np

from kdstore import budget, machine
from kdstore.errors import CorruptStoreError
from kdstore.jit.compiling import kernel
from kdstore.jit.simd import LANES
from kdstore.jit.structs import Bytes, Pointer
from kdstore.pages.leaf import Transposed, summarise_leaf, write_leaf
from kdstore.pages.page import Entries, Entry, LayoutView
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, in_chunks, offsets_of
from kdstore.pages.spill import Spill
from kdstore.pages.writer import PageWriter
from kdstore.results import Array, Ints
from kdstore.space.base import Space
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import NARROW_IDS
from kdstore.threads import in_parallel
from kdstore.tree.embedding import positions_of
from kdstore.tree.ordering import STACK_SIZE, new_sorter
from kdstore.tree.outline import Outline, pack
from kdstore.tree.routing import new_route, route_to_subtrees
from kdstore.tree.splitting import EXACT_ROWS, LEAST_SIDE_DIVISOR, Splitter, split_into_parts

# Records with the tree's coordinates, which can be read more than once.
Source = Callable[[], Iterable[Rows]]

_MAX_BUCKETS = 64  # open spill files
_BUCKETS_IN_MEMORY = 4  # a bucket is planned so much smaller than memory, since a sample only estimates it
_LEAST_BUCKET_ROWS = 1024  # of memory, for each bucket
# A bucket's share of the sample. The most is taken if the sample then fills no more memory than a bucket.
_LEAST_SAMPLES, _MOST_SAMPLES = 256, 2048
_LEAST_LEAVES_IN_MEMORY, _LEAST_LEAVES_A_PART = 16, 8  # however small the budget is
_TASKS_A_WORKER = 4  # in one turn, so that uneven tasks even out
_SPARE_BYTES = 8  # a row, for the sorter
_ORIGIN, _MOST_ROWS = np.dtype(np.int32), 2**31 - 1 - LANES
_STRIP_ROWS = 256  # stay in the cache while each axis is written


class Builder:
    def __init__(
        self, reader: Reader, writer: PageWriter, on_built: Callable[[int], object] = lambda _: None, workers: int = -1
    ) -> None:
        self._reader, self._writer, self._on_built, self._workers = reader, writer, on_built, workers
        self._layout = layout = reader.layout
        self._columns = columns = writer.header.columns
        self.step_bytes = budget.STEP.of(writer.memory)
        row_bytes = layout.row_bytes(columns) + _ORIGIN.itemsize * bool(columns) + _SPARE_BYTES
        rows = max(budget.SUBTREE.of(writer.memory) // row_bytes, _LEAST_LEAVES_IN_MEMORY * layout.leaf_fill(columns))
        self.rows_in_memory = min(rows, _MOST_ROWS)

    def build(self, source: Source, count: int) -> Outline:
        """Build one subtree, with its leaves written and its upper pages left to the caller."""
        if count <= self.rows_in_memory:
            return self.build_many(source(), np.array([count]))[0]
        with ExitStack() as spills:
            top = self._choose_buckets(source, count)
            directory = self._writer.environment.spill_folder
            buckets = [spills.enter_context(Spill(directory)) for _ in range(top.size)]
            self._distribute(source, top, buckets)
            subtrees = []
            for bucket in buckets:
                if not 0 < bucket.count < count:
                    raise CorruptStoreError("stored records repeat an id or have no position")
                subtrees.append(pack(self._reader, self._writer, self.build(bucket.__iter__, bucket.count), 1))
                bucket.close()
        return top.graft(np.arange(top.size), Outline.join(subtrees), np.array([tree.size for tree in subtrees]))

    def build_many(self, chunks: Iterable[Rows], counts: Ints) -> tuple[Outline, Ints]:
        """Build a subtree in memory for each of `counts`, from consecutive records. Also returns each one's size."""
        total = int(counts.sum())
        rows = self._gather(chunks, total)
        part_rows = self._fill_for(rows) * max(_LEAST_LEAVES_A_PART, self.step_bytes // self._layout.page_bytes)
        if total <= part_rows:
            return self._store(*self._make_leaves(rows, 0, counts))
        # Parts fit the processor's cache, can be finished side by side, and bound the pages in hand.
        parts, parts_of_each = self._split(rows, 0, counts, part_rows)
        part_counts = parts.entries["count"].copy()
        starts = offsets_of(part_counts)
        cuts = [0, *(np.flatnonzero(np.diff(starts[:-1] // (part_rows // 2))) + 1).tolist(), parts.size]
        tasks, workers, done = list(pairwise(cuts)), machine.threads(self._workers), []
        turn = max(1, min(_TASKS_A_WORKER * workers, budget.NEW_LEAVES.of(self._writer.memory) // self.step_bytes))
        for first in range(0, len(tasks), turn):
            made = in_parallel(
                lambda task: self._make_leaves(rows, int(starts[task[0]]), part_counts[task[0] : task[1]]),
                tasks[first : first + turn],
                workers,
            )
            done += [self._store(*leaves) for leaves in made]
        sizes = np.concatenate([sizes for _, sizes in done])
        outline = parts.graft(np.arange(parts.size), Outline.join([leaves for leaves, _ in done]), sizes)
        return outline, np.add.reduceat(sizes, offsets_of(parts_of_each)[:-1])

    def _gather(self, chunks: Iterable[Rows], count: int) -> Transposed:
        layout, stride, filled = self._layout, count + LANES, 0
        whole = Rows.blank(stride, layout.tree_dim, layout.tree_dtype, self._columns)
        for rows in chunks:
            start, filled = filled, filled + len(rows)
            if filled > count:
                break
            _transpose(rows.points, len(rows), layout.tree_dim, whole.points, stride, start)
            whole.ids[start:filled] = rows.ids
            for column in rows.columns.keys() & whole.columns:
                whole.columns[column][start:filled] = rows.columns[column]
        if filled != count:
            raise CorruptStoreError(f"a subtree should have {count} records, but its pages hold another number")
        transposed: Transposed = whole.view(count, Transposed)
        transposed.set(stride=stride, origins=np.arange(stride if self._columns else 0, dtype=_ORIGIN))
        if layout.is_packed and layout.has_narrow_ids(int(whole.ids[:count].max(initial=0))):
            transposed.id_bit = NARROW_IDS
        return transposed

    def _fill_for(self, rows: Transposed) -> int:
        return self._layout.leaf_fill(self._columns, 0 if rows.id_bit else MAX_ID)

    def _split(
        self, rows: Transposed, start: int, counts: Ints, fill: int, may_move: bool = True
    ) -> tuple[Outline, Ints]:
        reader, largest = self._reader, int(counts.max())
        exact = min(largest, EXACT_ROWS) + LANES
        splitter = Splitter(
            sorter=new_sorter(largest),
            values=np.empty(exact),
            ids=np.empty(exact, np.int64),
            waiting=np.zeros(STACK_SIZE, Entry.dtype),
            may_move=may_move,
        )
        parts = Outline.blank(self._layout, LEAST_SIDE_DIVISOR * int(counts.sum()) // fill + len(counts))
        sizes = np.empty(len(counts), np.int64)
        arguments = reader.plain_space, reader.layout_view, rows, start, counts, len(counts), fill, splitter
        return parts.part(0, split_into_parts(*arguments, parts.entries, sizes)), sizes

    def _make_leaves(self, rows: Transposed, start: int, counts: Ints) -> tuple[Outline, Ints, Array]:
        leaves, sizes = self._split(rows, start, counts, self._fill_for(rows))
        pages, reader = self._writer.blank_pages(leaves.size), self._reader
        _write_leaves(
            reader.plain_space, reader.layout_view, rows, start, leaves.entries, leaves.size, leaves.boxes, pages
        )
        return Outline(leaves.entries.copy(), leaves.boxes.copy()), sizes, pages

    def _store(self, leaves: Outline, sizes: Ints, pages: Array) -> tuple[Outline, Ints]:
        leaves.entries["page"] = self._writer.add_tree_pages(pages, leaves=True)
        self._on_built(int(leaves.entries["count"].sum()))
        return leaves, sizes

    def _choose_buckets(self, source: Source, count: int) -> Outline:
        """Choose splits, from a random sample, that should leave each bucket small enough for memory."""
        room = self.rows_in_memory
        buckets = min(_MAX_BUCKETS, -(-count * _BUCKETS_IN_MEMORY // room), max(2, room // _LEAST_BUCKET_ROWS))
        share = max(_LEAST_SAMPLES * buckets, min(_MOST_SAMPLES * buckets, room // _BUCKETS_IN_MEMORY)) / count
        random = np.random.default_rng(count)
        drawn = (
            rows.take(random.choice(len(rows), random.binomial(len(rows), min(share, 1)), replace=False))
            for rows in source()
        )
        sample = Rows.join(list(in_chunks(drawn, self.step_bytes)))
        size = len(sample)
        return self._split(self._gather([sample], size), 0, np.array([size]), -(-size // buckets), may_move=False)[0]

    def _distribute(self, source: Source, top: Outline, buckets: list[Spill]) -> None:
        for rows in in_chunks(source(), 2 * self.step_bytes):
            route = new_route(positions_of(self._layout, rows.points), rows.ids, top.size)
            visits = route.visits[: route_to_subtrees(route, len(rows), top.entries, top.size)]
            ordered = rows.take(route.order)
            for child, start, stop in visits[["child", "start", "stop"]].tolist():
                buckets[child].write(ordered[start:stop])


@kernel
def _transpose(points: Pointer, count: int, dim: int, target: Pointer, stride: int, start: int) -> None:
    for first in range(0, count, _STRIP_ROWS):
        for axis in range(dim):
            values = target + (axis * stride + start)
            for row in range(first, min(first + _STRIP_ROWS, count)):
                values[row] = points[row * dim + axis]


@kernel
def _write_leaves(
    space: Space,
    layout: LayoutView,
    rows: Transposed,
    start: int,
    entries: Entries,
    count: int,
    boxes: Pointer,
    pages: Bytes,
) -> None:
    """Write consecutive records, from `start`, into a leaf for each entry."""
    for i in range(count):
        leaf = pages + i * layout.page_bytes
        write_leaf(space, layout, leaf, rows, start, entries[i].count)
        summarise_leaf(space, layout, leaf, entries[i], boxes + 2 * i * layout.corner)
        start += entries[i].count
