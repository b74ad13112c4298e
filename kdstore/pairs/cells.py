"""A tree's splits as a flat array of cells, each with a tight box around those of its records that are chosen.

Cells are in preorder, so a subtree is a stretch of them. A record's *ordinal* is its place in the order of the leaves.
"""

import math
from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.compress import append_places
from kdstore.jit.memory import view
from kdstore.jit.simd import (
    LANES,
    absolute,
    bits,
    first_bits,
    largest,
    load,
    mask_of,
    maximum,
    minimum,
    smallest,
    splat,
    store,
    where,
)
from kdstore.jit.structs import Bytes, Float64s, Int8, Int32, Int32s, Int64s, Struct
from kdstore.pages.branch import entries_of
from kdstore.pages.leaf import has_narrow_ids, id_at, ids_of
from kdstore.pages.page import Entries, Entry, coordinates_of, head_of
from kdstore.pages.pager import DamagedPageError, Pager, fetch
from kdstore.query.filter import Filter
from kdstore.query.sorting import LAST_KEY, sort_keys
from kdstore.space.base import Space
from kdstore.space.norms import TINY_COORDINATE

ROW_BITS = 16
SORTING_STEPS = 2**14  # `sort_rows` tells coordinates apart by so many steps across a box


class Cell(Struct):
    page: int  # 0 unless it is a leaf
    count: int
    start: int  # the ordinal of its first record
    end: int  # the index of the first cell that is not below it
    chosen: int  # how many of its records are
    leaf: int  # the index of the leaf with the first of those
    first: int  # the ordinal of that record
    extra: Int32  # for a sink's own use
    is_settled: Int8  # whether the sink has nothing more to learn from pairs within it; each sink says what that means
    is_heap: Int8  # whether all chosen records have one point
    is_tiny: Int8  # whether one has a coordinate so near 0 that the square of a difference could underflow


Cells = Annotated[Any, Cell]


class Pending(Struct):
    """A split or a child that is yet to be laid out."""

    entries: Entries
    link: int


class Side(Struct):
    """One thread's view of the chosen records of a tree."""

    pager: Pager
    cells: Cells
    boxes: Float64s  # for each cell, a lower and an upper corner with the tree's coordinates
    marks: Bytes  # by ordinal, with room for a vector after the last
    wanted: int  # the mark of the chosen records; 0 if all are, and there are no marks
    # The leaf in hand.
    entry: Entry
    leaf: Bytes
    start: int
    rows: Int32s  # some of its chosen ones
    row_count: int
    ids: Int64s  # of those rows, once they are read

    def box_of(self, index: int) -> Float64s:
        return self.boxes + 2 * index * self.pager.layout.tree_dim

    def take_up(self, cell: Cell) -> None:
        self.entry.page, self.entry.count, self.start = cell.page, cell.count, cell.start
        self.leaf = fetch(self.pager, self.entry)

    def list_all(self) -> None:
        rows, self.row_count = self.rows, head_of(self.leaf).count
        for row in range(self.row_count):
            rows[row] = row

    def keep_chosen(self) -> None:
        if self.wanted:
            rows, marks, kept = self.rows, self.marks + self.start, 0
            for i in range(self.row_count):
                rows[kept] = row = rows[i]
                kept += marks[row] == self.wanted
            self.row_count = kept

    def ordinal_of(self, i: int) -> int:
        return int(self.start + self.rows[i])

    def read_ids(self, target: Int64s) -> None:
        ids, is_narrow, rows = ids_of(self.pager.layout, self.leaf), has_narrow_ids(self.leaf), self.rows
        for i in range(self.row_count):
            target[i] = id_at(ids, is_narrow, rows[i])


@inlined
def second_child(cells: Cells, index: int) -> int:
    """The first child is the next cell."""
    return int(cells[index + 1].end)


@compiled
def list_near(plain: Space, side: Side, box: Float64s, reach: float, periods: Float64s, first: int, axes: int) -> None:
    """List the chosen rows of the leaf in hand that are within reach of a box on every measured axis."""
    coordinates, head, width = coordinates_of(plain, side.leaf), head_of(side.leaf), side.pager.layout.tree_dim
    found = 0
    for at in range(0, head.count, LANES):
        largest = splat(0, box)
        for axis in range(first, first + axes):
            values = plain.values_at(coordinates + (axis * head.size + at), axis, box)
            gaps = maximum(box[axis] - values, values - box[width + axis])
            if periods[axis] < math.inf:
                gaps = minimum(gaps, periods[axis] - maximum(box[width + axis] - values, values - box[axis]))
            largest = maximum(largest, gaps)
        found += append_places(side.rows + found, at, bits(largest <= reach) & first_bits(head.count - at))
    side.row_count = found
    side.keep_chosen()


@inlined
def longest_axis(box: Float64s, width: int, first: int, axes: int) -> int:
    longest = first
    for axis in range(first + 1, first + axes):
        longest = axis if box[width + axis] - box[axis] > box[width + longest] - box[longest] else longest
    return longest


@compiled
def sort_rows(plain: Space, side: Side, start: int, stop: int, box: Float64s, axis: int) -> None:
    """Sort some listed rows along one axis of a box around them, to within a step. It overwrites the side's ids."""
    low, length = box[axis], box[side.pager.layout.tree_dim + axis] - box[axis]
    values, rows = coordinates_of(plain, side.leaf) + axis * head_of(side.leaf).size, side.rows + start
    keys, count, scale = view(side.ids, 0, np.int32), stop - start, SORTING_STEPS / max(length, TINY_COORDINATE)
    for i in range(count):
        keys[i] = int((plain.value_of(values[rows[i]], axis) - low) * scale) << ROW_BITS | rows[i]
    store(keys + count, splat(LAST_KEY, keys))
    sort_keys(keys, count)
    for i in range(count):
        rows[i] = keys[i] & (1 << ROW_BITS) - 1


@kernel
def lay_out(pager: Pager, cells: Cells, room: int, stack: Annotated[Any, Pending]) -> None:
    """Give each cell its place. They must be zero, and as many as the leaves and the splits."""
    stack[0].entries, stack[0].link, depth, made, start = pager.root, ~0, 1, 0, 0
    while depth > 0 and made < room:
        depth -= 1
        entries, link, cell = stack[depth].entries, stack[depth].link, cells[made]
        if link < 0 and entries[~link].height > 0:
            entries = entries_of(pager.layout, fetch(pager, entries[~link]))
            link = entries[0].right
        cell.start, made = start, made + 1
        if link < 0:
            cell.page, cell.count = entries[~link].page, entries[~link].count
            start += cell.count
        else:
            stack[depth].entries, stack[depth].link = entries, entries[link].right
            stack[depth + 1].entries, stack[depth + 1].link = entries, entries[link].left
            depth += 2
    if depth > 0 or made < room:
        pager.suspect = pager.root[0].page
        raise DamagedPageError("it leads to another number of leaves than the header has")
    for index in range(room - 1, -1, -1):
        cell, cell.end = cells[index], index + 1
        if cell.page == 0:
            second = cells[second_child(cells, index)]
            cell.end, cell.count = second.end, cells[index + 1].count + second.count


@kernel
def mark_passing(side: Side, filter: Filter, passing: Int64s, start: int, stop: int) -> None:
    """Give the mark 1 to the records that pass the filter, in the leaves among some cells."""
    for index in range(start, stop):
        if side.cells[index].page:
            side.take_up(side.cells[index])
            if filter.test_fields(side.pager, side.entry, passing, 0):
                side.list_all()
                for i in range(filter.keep(side.pager.layout, side.leaf, passing, side.rows, side.row_count)):
                    side.marks[side.ordinal_of(i)] = 1


@kernel
def summarise(space: Space, side: Side, slack: float, start: int, stop: int) -> None:
    """Describe the chosen records of some cells. All later cells must be done."""
    cells, width = side.cells, side.pager.layout.tree_dim
    for index in range(stop - 1, start - 1, -1):
        cell, box = cells[index], side.box_of(index)
        if cell.page:
            _summarise_leaf(space, side, index, slack)
        else:
            other = second_child(cells, index)
            left, right, left_box, right_box = (
                cells[index + 1],
                cells[other],
                side.box_of(index + 1),
                side.box_of(other),
            )
            cell.chosen, cell.is_tiny = left.chosen + right.chosen, left.is_tiny | right.is_tiny
            cell.leaf, cell.first = (left.leaf, left.first) if left.chosen else (right.leaf, right.first)
            for axis in range(width):
                box[axis] = min(left_box[axis], right_box[axis])
                box[width + axis] = max(left_box[width + axis], right_box[width + axis])
        is_heap = True
        for axis in range(space.dim):
            is_heap &= box[axis] == box[width + axis]
        cell.is_heap, cell.is_settled, cell.extra = is_heap, False, 0


@compiled
def _summarise_leaf(space: Space, side: Side, index: int, slack: float) -> None:
    cell, box, width, tiny = side.cells[index], side.box_of(index), side.pager.layout.tree_dim, 0
    side.take_up(cell)
    side.list_all()
    side.keep_chosen()
    for axis in range(width):
        coordinates = coordinates_of(space, side.leaf) + axis * head_of(side.leaf).size
        lows, highs = splat(math.inf, box), splat(-math.inf, box)
        for at in range(0, cell.count, LANES):
            values, chosen = space.values_at(coordinates + at, axis, box), first_bits(cell.count - at)
            if side.wanted:
                chosen &= bits(load(side.marks + (cell.start + at)) == side.wanted)
            lows = minimum(lows, where(mask_of(chosen), values, math.inf))
            highs = maximum(highs, where(mask_of(chosen), values, -math.inf))
            tiny |= bits(absolute(values) < TINY_COORDINATE) & ~bits(values == 0) & chosen
        widening = 0.0 if axis < space.dim else slack
        box[axis], box[width + axis] = smallest(lows) - widening, largest(highs) + widening
    cell.chosen, cell.leaf, cell.first, cell.is_tiny = side.row_count, index, side.ordinal_of(0), tiny != 0


@kernel
def read_ids(side: Side, start: int, stop: int, ids: Int64s, ordinals: Int64s) -> int:
    """List the chosen records in the leaves among some cells, and return how many."""
    found = 0
    for index in range(start, stop):
        if side.cells[index].page and side.cells[index].chosen:
            side.take_up(side.cells[index])
            side.list_all()
            side.keep_chosen()
            side.read_ids(ids + found)
            rows, first = side.rows, side.start
            for i in range(side.row_count):
                ordinals[found + i] = first + rows[i]
            found += side.row_count
    return found
