"""Partitioning, selecting and sorting by (value, id), a vector at a time.

Arrays need 16 readable items past their end. No two pairs are equal, unless a store is damaged.
"""

from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.compress import append
from kdstore.jit.memory import copy, view
from kdstore.jit.simd import LANES, bits, convert, count_bits, first_bits, load
from kdstore.jit.structs import Float64s, Int64s, Lanes, Pointer, Struct, aligned

STACK_SIZE = 128  # more than can be waiting, when each step leaves a fraction of the items


class Sorter(Struct):
    sides: Annotated[Any, np.uint16]  # a bit for each item: whether it goes left
    spare: Float64s
    stack: Int64s


def new_sorter(items: int) -> Sorter:
    sides = np.empty(items // LANES + 1, np.uint16)
    return Sorter(
        sides=sides, spare=aligned(max(items, 3 * min(items, 4096)) + 4 * LANES), stack=np.empty(STACK_SIZE, np.int64)
    )


@inlined
def precedes(value: Lanes, record_id: Lanes, other_value: Lanes, other_id: Lanes) -> Lanes:
    """Compare two pairs in the order of neighbours and of splits. It works on lanes and on scalars."""
    return (value < other_value) | ((value == other_value) & (record_id < other_id))


@compiled
def choose_sides(sorter: Sorter, values: Pointer, ids: Int64s, count: int, value: float, tie: int) -> None:
    sides = sorter.sides
    for at in range(0, count, LANES):
        lanes = convert(load(values + at), sorter.spare)
        left = bits(lanes < value)
        if bits(lanes == value):
            left = bits(precedes(lanes, load(ids + at), value, tie))
        sides[at >> 4] = left


@compiled
def move_to_sides(sorter: Sorter, items: Pointer, count: int) -> int:
    """Put the items that go left first, keeping the order of both sides. Returns how many they are."""
    sides, spare = sorter.sides, view(sorter.spare, 0, items)
    left = right = 0
    whole = count & -LANES
    for at in range(0, whole, LANES):
        lanes, chosen = load(items + at), sides[at >> 4]
        left += append(items + left, lanes, chosen)
        right += append(spare + right, lanes, ~chosen)
    for at in range(whole, count):
        goes_left = sides[whole >> 4] >> at - whole & 1
        items[left] = spare[right] = items[at]
        left += goes_left
        right += 1 - goes_left
    copy(items + left, spare, right)
    return left


@compiled
def _partition(sorter: Sorter, values: Float64s, ids: Int64s, count: int) -> int:
    """Partition around the median of three pairs, at irregular places, so that neither side is empty."""
    a, b, c = (count * 19) >> 7, (count * 67) >> 7, (count * 111) >> 7
    a_before_b = precedes(values[a], ids[a], values[b], ids[b])
    b_before_c = precedes(values[b], ids[b], values[c], ids[c])
    a_before_c = precedes(values[a], ids[a], values[c], ids[c])
    pivot = b if a_before_b == b_before_c else c if a_before_b == a_before_c else a
    choose_sides(sorter, values, ids, count, values[pivot], ids[pivot])
    move_to_sides(sorter, values, count)
    return max(1, move_to_sides(sorter, ids, count))


@compiled
def _sort_few(values: Float64s, ids: Int64s, count: int, sorter: Sorter) -> None:
    """Sort one vector of pairs. Each pair's place is the number of pairs that precede it."""
    all_values, all_ids, valid = load(values), load(ids), first_bits(count)
    old_values, old_ids = sorter.spare, view(sorter.spare, 8 * LANES, ids)
    copy(old_values, values, LANES)
    copy(old_ids, ids, LANES)
    for i in range(count):
        place = count_bits(valid & bits(precedes(all_values, all_ids, old_values[i], old_ids[i])))
        values[place], ids[place] = old_values[i], old_ids[i]


@compiled
def select(sorter: Sorter, values: Float64s, ids: Int64s, count: int, rank: int) -> None:
    """Put the pair of that rank in its place, with all that precede it before it."""
    start, stop = 0, count
    while stop - start > LANES:
        middle = start + _partition(sorter, values + start, ids + start, stop - start)
        start, stop = (start, middle) if rank < middle else (middle, stop)
    _sort_few(values + start, ids + start, stop - start, sorter)


@compiled
def quicksort(sorter: Sorter, values: Float64s, ids: Int64s, count: int) -> None:
    stack, depth = sorter.stack, 0
    start, stop = 0, count
    while True:
        while stop - start > LANES:
            middle = start + _partition(sorter, values + start, ids + start, stop - start)
            # The larger side waits, which keeps the stack shallow.
            if middle - start < stop - middle:
                stack[depth], stack[depth + 1], stop = middle, stop, middle
            else:
                stack[depth], stack[depth + 1], start = start, middle, middle
            depth += 2
        _sort_few(values + start, ids + start, stop - start, sorter)
        if depth == 0:
            return
        depth -= 2
        start, stop = stack[depth], stack[depth + 1]
