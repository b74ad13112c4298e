"""Friends of friends and DBSCAN. Records are in sets that threads unite, each named by its least ordinal."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.jit.atomics import add_to, replace_if
from kdstore.jit.compiling import compiled, kernel
from kdstore.jit.memory import prefetch, view
from kdstore.jit.simd import LANES
from kdstore.jit.structs import Bytes, Float64s, Int32s, Int64s
from kdstore.pairs.blocks import Pairing, places_of, take_roots
from kdstore.pairs.cells import Cell, Cells, Side, second_child
from kdstore.pairs.sharing import rounds
from kdstore.pairs.traversal import PairSink
from kdstore.pairs.trees import Tree
from kdstore.query.scope import require_room
from kdstore.results import Array, Clusters, Ints
from kdstore.space.base import Space
from kdstore.storage.keys import MAX_ID
from kdstore.tree.ordering import precedes

MOST_RECORDS = 2**31 - 1
NOISE = -1
_LOOSE, _CORE, _TWIN = 1, 2, 3  # marks; a record that the filter has left out has 0
_EXTRA_AT = Cell.fields["extra"][0]
_BYTES_A_RECORD = 16  # in a step over the notes
_AHEAD = 32  # so many scattered reads can wait for memory together


@compiled
def _root_of(parents: Int32s, ordinal: int) -> int:
    """It halves the path as it goes. That is safe beside other threads, since only roots get new parents from them."""
    while parents[ordinal] != ordinal:
        above = parents[parents[ordinal]]
        parents[ordinal], ordinal = above, above
    return ordinal


@compiled
def _unite(parents: Int32s, one: int, other: int) -> None:
    while True:
        one, other = _root_of(parents, one), _root_of(parents, other)
        if one == other or replace_if(parents + max(one, other), max(one, other), min(one, other)):
            return


@compiled
def _unite_cell(parents: Int32s, side: Side, top: int) -> None:
    """Put all of a cell's chosen records in one set. A cell that is settled has them so, and is not gone into again."""
    cells, index, first = side.cells, top, side.cells[top].first
    while index < cells[top].end:
        cell = cells[index]
        if cell.is_settled:
            _unite(parents, first, cell.first)
        elif cell.page and cell.chosen:
            for ordinal in range(cell.first, cell.start + cell.count):
                if side.wanted == 0 or side.marks[ordinal] == side.wanted:
                    _unite(parents, first, ordinal)
            cell.is_settled = True
        index = cell.end if cell.is_settled or cell.chosen == 0 else index + 1
    cells[top].is_settled = True


class Union(PairSink):
    parents: Int32s

    wants_values = False

    def is_needless(self, first: Cell, second: Cell) -> bool:
        if not (first.is_settled and second.is_settled):
            return False
        return _root_of(self.parents, first.first) == _root_of(self.parents, second.first)

    def take_cells(self, pairing: Pairing, first: int, second: int, bin: int) -> bool:
        _unite_cell(self.parents, pairing.first, first)
        _unite_cell(self.parents, pairing.first, second)
        _unite(self.parents, pairing.first.cells[first].first, pairing.first.cells[second].first)
        return True

    def take_found(self, space: Space, pairing: Pairing) -> None:
        parents, places, one, other = self.parents, pairing.places, pairing.first, pairing.second
        rows, start, other_rows, other_start = one.rows, one.start, other.rows, other.start
        for pair in range(pairing.found):
            i, j = places_of(places, pair)
            left, right = parents[start + rows[i]], parents[other_start + other_rows[j]]
            if left != right:
                _unite(parents, left, right)

    def finish_block(self, pairing: Pairing, first: Cell, is_own: bool) -> None:
        if is_own:
            side, root, i = pairing.first, _root_of(self.parents, first.first), 0
            while i < side.row_count and _root_of(self.parents, side.ordinal_of(i)) == root:
                i += 1
            first.is_settled |= i == side.row_count


class Degrees(PairSink):
    """Counts each record's neighbours, unless it is known to have enough. A leaf is settled if all of its own have."""

    degrees: Int32s
    enough: int
    # Those of the block in hand.
    first_counts: Int32s
    second_counts: Int32s

    wants_values = False

    def is_needless(self, first: Cell, second: Cell) -> bool:
        return bool(first.is_settled and second.is_settled)

    def take_cells(self, pairing: Pairing, first: int, second: int, bin: int) -> bool:
        cells = pairing.first.cells
        for index, count in (first, cells[second].chosen - (first == second)), (second, cells[first].chosen):
            add_to(view(cells + index, _EXTRA_AT, np.int32), count)
            cells[index].is_settled |= count >= self.enough
            if first == second:
                break
        return True

    def take_found(self, space: Space, pairing: Pairing) -> None:
        places, first_counts, second_counts = pairing.places, self.first_counts, self.second_counts
        for pair in range(pairing.found):
            i, j = places_of(places, pair)
            first_counts[i] += 1
            second_counts[j] += 1

    def finish_block(self, pairing: Pairing, first: Cell, is_own: bool) -> None:
        has_enough = True
        for side, counts in (pairing.first, self.first_counts), (pairing.second, self.second_counts):
            for i in range(side.row_count):
                if counts[i] and self.degrees[side.ordinal_of(i)] < self.enough:
                    add_to(self.degrees + side.ordinal_of(i), counts[i])
                counts[i] = 0
        for i in range(pairing.first.row_count if is_own else 0):
            has_enough &= self.degrees[pairing.first.ordinal_of(i)] >= self.enough
        if is_own and has_enough:
            first.is_settled = True


class Borders(PairSink):
    """Gives each record of a part its nearest core record as its parent. A tie goes to the least id."""

    parents: Int32s
    start: int  # the part's first ordinal
    distances: Float64s
    ids: Int64s

    wants_ids = True

    def begin(self, part: Any) -> None:
        self.set(start=part["start"], distances=np.full(part["count"], np.inf), ids=np.empty(part["count"], np.int64))

    def take_found(self, space: Space, pairing: Pairing) -> None:
        take_roots(space, pairing)
        for pair in range(pairing.found):
            (i, j), distance = places_of(pairing.places, pair), pairing.values[pair]
            at, core_id = pairing.first.ordinal_of(i) - self.start, pairing.second.ids[j]
            if precedes(distance, core_id, self.distances[at], self.ids[at]):
                self.distances[at], self.ids[at] = distance, core_id
                self.parents[self.start + at] = pairing.second.ordinal_of(j)


@kernel
def _mark_cores(cells: Cells, count: int, degrees: Int32s, enough: int, marks: Bytes) -> None:
    """Hand what whole cells were given down to their records, and mark those of the chosen that have enough."""
    for index in range(count):
        cell = cells[index]
        if cell.page == 0:
            cells[index + 1].extra += cell.extra
            cells[second_child(cells, index)].extra += cell.extra
        for ordinal in range(cell.start, cell.start + cell.count if cell.page else 0):
            marks[ordinal] *= _CORE if degrees[ordinal] + cell.extra >= enough else _LOOSE


@kernel
def _hide_twins(side: Side, count: int) -> bool:
    """Leave each heap only its record with the least id chosen, which wins every tie. Tells whether there was one."""
    index, has_heaps = 0, False
    while index < count:
        heap, least_id, kept = side.cells[index], MAX_ID, 0
        if not (heap.is_heap and heap.chosen > 1):
            index += 1
            continue
        for leaf in range(index, heap.end):
            if side.cells[leaf].page:
                side.take_up(side.cells[leaf])
                side.list_all()
                side.keep_chosen()
                side.read_ids(side.ids)
                for i in range(side.row_count):
                    side.marks[side.ordinal_of(i)] = _TWIN
                    if side.ids[i] <= least_id:
                        least_id, kept = side.ids[i], side.ordinal_of(i)
        side.marks[kept], index, has_heaps = side.wanted, heap.end, True
    return has_heaps


@kernel
def _point_at_roots(parents: Int32s, start: int, stop: int) -> None:
    for ordinal in range(start, stop):
        if parents[ordinal] != NOISE:
            parents[ordinal] = _root_of(parents, ordinal)


@kernel
def _number(labels: Int64s, count: int, parents: Int32s, clusters: int) -> int:
    """Turn roots into numbers, in the order in which they are met. A root keeps its number, as a complement."""
    for i in range(count):
        prefetch(parents + labels[min(i + _AHEAD, count - 1)])
        if labels[i] != NOISE:
            is_new = parents[labels[i]] >= 0
            parents[labels[i]] = ~clusters if is_new else parents[labels[i]]
            labels[i], clusters = ~parents[labels[i]], clusters + is_new
    return clusters


def clusters(tree: Tree, radius: float, min_samples: int) -> Clusters:
    if tree.count > MOST_RECORDS:
        raise InvalidInputError(f"clusters takes up to {MOST_RECORDS:,} records, and the store has {tree.count:,}")
    require_room(16 * tree.chosen, "choose fewer records with a filter")
    parents, core = tree.job.zeros(tree.reader, tree.count, np.int32), tree

    def run(first: Tree, second: Tree, new_sink: Callable[[], PairSink], stage: str) -> None:
        deque(rounds(first, second, np.array([radius]), new_sink, stage), maxlen=0)

    if min_samples > 1:  # until the cores are known, `parents` holds degrees
        room, enough = tree.layout.leaf_capacity(), min(min_samples - 1, MOST_RECORDS)
        run(tree, tree, lambda: Degrees(parents, enough, *np.zeros((2, room), np.int32)), "cores")
        marks = tree.job.zeros(tree.reader, tree.count + LANES, np.uint8)
        marks[:] = tree.marks if tree.wanted else 1
        _mark_cores(tree.cells, len(tree.cells), parents, enough, marks)
        (core := tree.twin()).choose(marks, _CORE)
    for some in tree.job.steps(tree.count, _BYTES_A_RECORD):
        ordinals = np.arange(some.start, some.stop, dtype=np.int32)
        parents[some] = np.where(core.marks[some] == core.wanted, ordinals, NOISE) if core.wanted else ordinals
    run(core, core, lambda: Union(parents), "clusters")
    if 0 < core.chosen < tree.chosen:
        (loose := tree.twin()).choose(core.marks, _LOOSE)
        if _hide_twins(core.side(core.reader), len(core.cells)):
            core.choose(core.marks, _CORE)
        run(loose, core, lambda: Borders(parents), "borders")
    return _by_id(tree, parents)


def _by_id(tree: Tree, parents: Array) -> Clusters:
    for some in tree.job.steps(tree.count, _BYTES_A_RECORD):
        _point_at_roots(parents, some.start, some.stop)
    ids, labels, numbered = _sorted_ids(tree), np.empty(tree.chosen, np.int64), 0
    is_unbroken = len(ids) == 0 or ids[-1] - ids[0] == len(ids) - 1
    for some_ids, ordinals in tree.records():
        if is_unbroken:
            labels[some_ids - ids[:1]] = parents[ordinals]
        else:
            order = some_ids.argsort()  # searches in order share what they read
            labels[ids.searchsorted(some_ids[order])] = parents[ordinals[order]]
    for some in tree.job.steps(len(labels), _BYTES_A_RECORD):
        numbered = _number(labels[some], some.stop - some.start, parents, numbered)
    return Clusters(ids, labels)


def _sorted_ids(tree: Tree) -> Ints:
    if tree.chosen == tree.reader.header.next_id:
        return np.arange(tree.chosen)
    ids, size = np.empty(tree.chosen, np.int64), 0
    for some_ids, _ in tree.records():
        ids[size : (size := size + len(some_ids))] = some_ids
    ids.sort()
    return ids
