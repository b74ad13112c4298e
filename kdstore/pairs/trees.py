"""Makes the cells of a store's tree, and keeps what is noted about them within the memory budget."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from copy import copy
from typing import Any

import numpy as np

from kdstore import budget
from kdstore.jit.simd import LANES
from kdstore.pages.page import Entry
from kdstore.pages.reader import Reader
from kdstore.pairs.cells import Cell, Pending, Side, lay_out, mark_passing, read_ids, summarise
from kdstore.query.scope import Scope, search_for
from kdstore.results import Array, Ints, OnProgress
from kdstore.storage.faults import translated
from kdstore.storage.layout import MAX_FANOUT


class Job(ExitStack):
    """What one question may use: memory, threads and a function for progress. Leaving it releases its readers."""

    def __init__(self, memory: int, workers: int, progress: OnProgress) -> None:
        super().__init__()
        self.memory, self.workers, self.progress = memory, workers, progress
        self._room, self._step_bytes = budget.NOTES.of(memory), budget.NOTES_STEP.of(memory)

    def steps(self, count: int, item_bytes: int) -> list[slice]:
        """Cut so many items into stretches that can be worked on in one go."""
        step = max(1, self._step_bytes // item_bytes)
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def zeros(self, reader: Reader, count: int, dtype: Any) -> Array:
        """Return an array for notes. Past the budget, it is in a file that has no name."""
        if (size := count * np.dtype(dtype).itemsize) <= self._room:
            self._room -= size
            return np.zeros(count, dtype)
        own = reader.environment.spill_folder
        folder = own if os.access(own, os.W_OK) else tempfile.gettempdir()
        with translated(folder), tempfile.TemporaryFile(dir=folder) as file:
            # A store into an unallocated page of a map is fatal on a full disk.
            for some in self.steps(size, 1):
                file.write(bytes(some.stop - some.start))
            file.flush()
            return np.asarray(np.memmap(file, dtype, shape=count))


class Tree:
    """The cells of the records that a scope's filter passes. The tree must not be empty."""

    def __init__(self, job: Job, scope: Scope) -> None:
        self.job, self.reader = job, scope.tree
        reader, header = self.reader, self.reader.header
        self.layout, self.count = reader.layout, header.count
        self.periods = self.layout.space.periods if self.layout.boxsize else np.full(self.layout.tree_dim, np.inf)
        job.enter_context(reader.snapshot.mapping.reading_ahead())
        self.cells = job.zeros(reader, 2 * header.leaf_pages - 1, Cell.dtype)
        self.boxes = job.zeros(reader, 2 * self.layout.tree_dim * len(self.cells), np.float64)
        lay_out(reader.pager, self.cells, len(self.cells), np.empty((header.height + 1) * MAX_FANOUT, Pending.dtype))
        self.wanted = int(scope.filter.is_active)
        self.marks = job.zeros(reader, self.count * self.wanted + LANES, np.uint8)
        side = self.side(reader)
        for start, stop in self.steps() if self.wanted else ():
            mark_passing(side, scope.filter, search_for(reader).passing, start, stop)
        self._summarise()

    @property
    def chosen(self) -> int:
        return int(self.cells["chosen"][0])

    def choose(self, marks: Array, wanted: int) -> None:
        """Turn to the records that have this mark."""
        self.marks, self.wanted = marks, wanted
        self._summarise()

    def twin(self) -> "Tree":
        """Return a copy, which can choose other records."""
        twin = copy(self)
        twin.cells, twin.boxes = (
            self.job.zeros(self.reader, len(each), each.dtype) for each in (self.cells, self.boxes)
        )
        twin.cells[:], twin.boxes[:] = self.cells, self.boxes
        return twin

    def side(self, reader: Reader) -> Side:
        rows = np.zeros(self.layout.leaf_capacity() + 2 * LANES, np.int32)
        return Side(
            reader.pager,
            self.cells,
            self.boxes,
            self.marks,
            self.wanted,
            entry=Entry(),
            rows=rows,
            ids=np.empty(len(rows), np.int64),
        )

    def steps(self) -> list[tuple[int, int]]:
        """Cut the cells into stretches that one call of a kernel can read."""
        return [(some.start, some.stop) for some in self.job.steps(len(self.cells), self.layout.page_bytes // 2)]

    def records(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield the ids and the ordinals of the chosen records."""
        side = self.side(self.reader)
        for start, stop in self.steps():
            cells = self.cells[start:stop]
            ids, ordinals = np.empty((2, cells["chosen"].sum(where=cells["page"] > 0)), np.int64)
            read_ids(side, start, stop, ids, ordinals)
            yield ids, ordinals

    def parts(self, most: int) -> Iterator[int]:
        """Yield, from left to right, cells that have all chosen records between them, and few each."""
        index, chosen, pages, ends = 0, self.cells["chosen"], self.cells["page"], self.cells["end"]
        while index < len(chosen):
            if chosen[index] > most and not pages[index]:
                index += 1
                continue
            if chosen[index]:
                yield index
            index = int(ends[index])

    def _summarise(self) -> None:
        side = self.side(self.reader)
        for start, stop in reversed(self.steps()):
            summarise(self.reader.plain_space, side, self.layout.space.slack(), start, stop)
