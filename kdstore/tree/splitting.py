"""Choosing splits: reorders records, axis by axis, into the parts of a new subtree."""

import math

from kdstore.errors import CorruptStoreError
from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import copy, view
from kdstore.jit.simd import (
    LANES,
    bits,
    count_bits,
    first_lanes,
    largest,
    load,
    maximum,
    minimum,
    smallest,
    splat,
    where,
)
from kdstore.jit.structs import Float64s, Int64s, Pointer, Struct
from kdstore.pages.leaf import Transposed
from kdstore.pages.page import Entries, Entry, LayoutView
from kdstore.space.base import Space
from kdstore.tree.ordering import Sorter, choose_sides, move_to_sides, select

# Up to this many records, a split is at the exact rank. Above it, a sample comes close enough.
EXACT_ROWS = 8192
_SAMPLE_ROWS = 1024
_ATTEMPTS = 16
LEAST_SIDE_DIVISOR = 4  # a split that leaves under a quarter on one side is tried again, with another sample
_LEAST_SHARE = 0.3  # of a side, when a split is moved; it leaves a sample room to err
_LEAST_RUN = 8  # a shorter one costs searches less than the emptier leaves would
# The sample that chooses an axis grows with the records and the dimensions, between these sizes.
_LEAST_AXIS_SAMPLES, _MOST_AXIS_SAMPLES, _ROWS_AN_AXIS_SAMPLE = 24, 256, 128


class Splitter(Struct):
    sorter: Sorter
    values: Float64s  # of up to EXACT_ROWS records
    ids: Int64s
    waiting: Entries  # a stack of parts that are yet to be split
    may_move: bool  # whether splits may leave their rank, which can make more parts


@inlined
def _scattered(index: int, count: int) -> int:
    """Pick a row by steps of the golden ratio, which spread evenly and match no period of the data."""
    return ((index * 0x9E3779B9 & 0xFFFFFFFF) >> 4) * count >> 28


@compiled
def _widest_axis(space: Space, coordinates: Pointer, stride: int, count: int, dim: int) -> int:
    """Return the axis of greatest variance, in a sample."""
    samples = min(count, _LEAST_AXIS_SAMPLES + count // _ROWS_AN_AXIS_SAMPLE + dim, _MOST_AXIS_SAMPLES)
    widest, greatest = 0, -1.0
    for axis in range(dim):
        along, total, squares = coordinates + axis * stride, 0.0, 0.0
        for i in range(samples):
            offset = space.value_of(along[_scattered(i, count)], axis) - space.value_of(along[0], axis)
            total += offset
            squares += offset * offset
        variance = squares - total * (total / samples)
        if variance > greatest:
            widest, greatest = axis, variance
    return widest


@compiled
def _between_values(values: Float64s, count: int, rank: int) -> float:
    """Move a split out of a run of equal values, unless that is too uneven. Searches then find the run on one side."""
    value, lower, upper = values[rank], splat(-math.inf, values), splat(math.inf, values)
    below = above = 0
    for at in range(0, count, LANES):
        lanes, valid = load(values + at), first_lanes(count - at)
        is_below, is_above = (lanes < value) & valid, (value < lanes) & valid
        below, above = below + count_bits(bits(is_below)), above + count_bits(bits(is_above))
        lower, upper = where(is_below, maximum(lower, lanes), lower), where(is_above, minimum(upper, lanes), upper)
    before, after, left, least = largest(lower), value, below, _LEAST_SHARE * count
    if below < least or (rank - below > count - above - rank and above >= least):
        before, after, left = value, smallest(upper), count - above
    middle, is_worth_it = before / 2 + after / 2, count - below - above >= _LEAST_RUN and least <= left <= count - least
    return float(middle if is_worth_it and before < middle < after else value)


@inlined
def _split(
    space: Space,
    layout: LayoutView,
    rows: Transposed,
    start: int,
    count: int,
    parts: int,
    splitter: Splitter,
    right: Entry,
) -> None:
    """Split at the rank that gives each side its share of `parts`, and describe the right side."""
    sorter, values, ids = splitter.sorter, splitter.values, splitter.ids
    coordinates, row_ids = view(rows.points, 0, space.scalar) + start, rows.ids + start
    positions = coordinates + space.first_split_axis() * rows.stride
    axis = _widest_axis(space, positions, rows.stride, count, layout.dim)
    along = positions + axis * rows.stride
    samples = count if count <= EXACT_ROWS else _SAMPLE_ROWS
    rank = samples * (parts // 2) // parts
    for attempt in range(_ATTEMPTS):
        if samples == count:
            for i in range(count):
                values[i] = along[i]
            copy(ids, row_ids, count)
        else:
            for i in range(samples):
                row = _scattered(attempt * samples + i, count)
                values[i], ids[i] = along[row], row_ids[row]
        select(sorter, values, ids, samples, rank)
        value, tie = values[rank], ids[rank]
        if attempt == 0 and splitter.may_move and (values[rank - 1] == value or values[rank + 1] == value):
            value = _between_values(values, samples, rank)
        choose_sides(sorter, along, row_ids, count, value, tie)
        for other in range(layout.tree_dim):
            move_to_sides(sorter, coordinates + other * rows.stride, count)
        if rows.columns:
            move_to_sides(sorter, rows.origins + start, count)
        left = move_to_sides(sorter, row_ids, count)
        if LEAST_SIDE_DIVISOR * min(left, count - left) >= count:
            right.count, right.axis, right.value, right.tie = count - left, axis, space.value_of(value, axis), tie
            return
    raise CorruptStoreError("stored records repeat an id or have no position")


@kernel
def split_into_parts(
    space: Space,
    layout: LayoutView,
    rows: Transposed,
    start: int,
    counts: Int64s,
    trees: int,
    fill: int,
    splitter: Splitter,
    parts: Entries,
    sizes: Int64s,
) -> int:
    """Split each tree's records, which follow each other from `start`, into parts of at most `fill`.

    Each part gets its count and the split before it. Returns the number of parts; `sizes` has each tree's.
    """
    made, waiting = 0, splitter.waiting
    for tree in range(trees):
        first, depth = made, 1
        waiting[0].count, waiting[0].level = counts[tree], 0
        while depth > 0:
            depth -= 1
            parts[made] = waiting[depth]
            part = parts[made]
            level = part.level
            while part.count > fill:
                _split(
                    space, layout, rows, start, part.count, (part.count + fill - 1) // fill, splitter, waiting[depth]
                )
                level += 1
                waiting[depth].level = level
                part.count -= waiting[depth].count
                depth += 1
            start += part.count
            made += 1
        sizes[tree] = made - first
    return made
