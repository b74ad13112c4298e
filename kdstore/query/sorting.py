"""Sorts neighbours by (distance, id).

Each becomes a 32-bit key: the top of its distance, and its place. A bitonic network sorts the keys, with no branches
to mispredict. The few neighbours that their keys cannot tell apart are then put right one by one.
"""

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.compress import append
from kdstore.jit.memory import copy
from kdstore.jit.simd import (
    LANES,
    bits,
    counting,
    exchange,
    first_bits,
    load,
    mask_of,
    maximum,
    minimum,
    splat,
    store,
    top_halves,
    where,
)
from kdstore.jit.structs import Float64s, Int32s, Int64s, Lanes, Struct, aligned
from kdstore.pages.leaf import extent
from kdstore.tree.ordering import Sorter, new_sorter, precedes, quicksort

LAST_KEY = 2**31 - 1

# The top half of a float has 20 bits of fraction. Keys span the 16 powers of two below the greatest value, which
# leaves 6 bits for the place. Further bits for it are taken from the fraction.
_SPAN, _PLACE_BITS = 16 << 20, 6
_MOST_KEYS = 4096  # past this many, quicksort's lesser work wins
_MOST_INSERTED = 32  # an insertion moves up to this many neighbours


class Ranking(Struct):
    """Holds the neighbours that are being sorted."""

    keys: Int32s
    distances: Float64s
    ids: Int64s
    step: int  # the least difference between the keys of two values; 0 if there are no keys
    sorter: Sorter


def new_ranking(items: int) -> Ranking:
    room = items + 2 * LANES
    keys = aligned(min(items, _MOST_KEYS) + 2 * LANES).view(np.int32)
    return Ranking(keys=keys, distances=aligned(room), ids=aligned(room, np.int64), sorter=new_sorter(items))


@inlined
def _ordered(lanes: Lanes, partners: Lanes, upper_lanes: int) -> Lanes:
    return where(mask_of(upper_lanes), maximum(lanes, partners), minimum(lanes, partners))


@inlined
def _merge_eights(lanes: Lanes) -> Lanes:
    lanes = _ordered(lanes, exchange(lanes, 4), 0xF0F0)
    lanes = _ordered(lanes, exchange(lanes, 2), 0xCCCC)
    return _ordered(lanes, exchange(lanes, 1), 0xAAAA)


@inlined
def sort_lanes(lanes: Lanes) -> Lanes:
    lanes = _ordered(lanes, exchange(lanes, 1), 0xAAAA)
    lanes = _ordered(lanes, exchange(lanes, 3), 0xCCCC)
    lanes = _ordered(lanes, exchange(lanes, 1), 0xAAAA)
    lanes = _ordered(lanes, exchange(lanes, 7), 0xF0F0)
    lanes = _ordered(lanes, exchange(lanes, 2), 0xCCCC)
    lanes = _ordered(lanes, exchange(lanes, 1), 0xAAAA)
    return _merge_eights(_ordered(lanes, exchange(lanes, 15), 0xFF00))


@compiled
def sort_keys(keys: Int32s, count: int) -> None:
    """Sort the vectors that hold `count` keys. Later ones count as infinite, so their comparisons are left out."""
    for at in range(0, count, LANES):
        store(keys + at, sort_lanes(load(keys + at)))
    run = LANES
    while run < count:
        # Merge sorted runs in pairs: compare mirrored places, and then places ever closer together.
        step = run
        while step >= LANES:
            for high in range(step, count, LANES):
                if high & step:
                    low = high ^ (2 * run - LANES if step == run else step)
                    first, second = load(keys + low), load(keys + high)
                    second = exchange(second, 15) if step == run else second
                    store(keys + low, minimum(first, second))
                    second = maximum(first, second)
                    store(keys + high, exchange(second, 15) if step == run else second)
            step >>= 1
        for at in range(0, count, LANES):
            lanes = load(keys + at)
            store(keys + at, _merge_eights(_ordered(lanes, exchange(lanes, 8), 0xFF00)))
        run *= 2


@compiled
def rank(ranking: Ranking, values: Float64s, ids: Int64s, count: int, greatest: float, k: int) -> int:
    """Copy in those that may be among the first k, almost in order, and return how many.

    The values are distances or reduced ones. Those above `greatest` may be left out.
    """
    keys, size, step = ranking.keys, 0, 1 << _PLACE_BITS
    if count > _MOST_KEYS:
        copy(ranking.distances, values, count)
        copy(ranking.ids, ids, count)
        ranking.step = 0
        return count
    while step < count:
        step *= 2
    start = top_halves(splat(greatest, values)) - _SPAN
    for at in range(0, count, LANES):
        tops = maximum(top_halves(load(values + at)), start) - start
        size += append(
            keys + size, tops << _PLACE_BITS & -step | counting(at), bits(tops <= _SPAN) & first_bits(count - at)
        )
    store(keys + size, splat(LAST_KEY, keys))
    sort_keys(keys, size)
    kept = min(size, k)
    while kept < size and _are_close(keys[k - 1], keys[kept], step):
        kept += 1
    ranked_values, ranked_ids = ranking.distances, ranking.ids
    for i in range(kept):
        place = keys[i] & step - 1
        ranked_values[i], ranked_ids[i] = values[place], ids[place]
    ranking.step = step
    return int(kept)


@inlined
def _are_close(key: Lanes, later_key: Lanes, step: int) -> Lanes:
    """Tell whether two keys may be in the wrong order. Reduced distances a step apart can give one distance."""
    return later_key - key < 2 * step


@inlined
def settle(ranking: Ranking, count: int, k: int) -> None:
    """Finish sorting what `rank` has copied in, which must be distances by now. Only the first k need be right."""
    keys, step = ranking.keys, ranking.step
    is_unsure = step == 0
    for at in range(0, count - 1 if step else 0, LANES):
        is_unsure |= bits(_are_close(load(keys + at), load(keys + at + 1), step)) & first_bits(count - 1 - at) != 0
    if is_unsure:
        _sort_close_stretches(ranking, count, k)


@compiled
def _sort_close_stretches(ranking: Ranking, count: int, k: int) -> None:
    keys, distances, ids, start = ranking.keys, ranking.distances, ranking.ids, 0
    if k <= _MOST_INSERTED:
        insertion_sort(distances, ids, count, k)
        return
    is_sorted = True
    for stop in range(1, count + 1):
        if stop < count and (ranking.step == 0 or _are_close(keys[stop - 1], keys[stop], ranking.step)):
            is_sorted &= precedes(distances[stop - 1], ids[stop - 1], distances[stop], ids[stop])
            continue
        if not is_sorted and min(stop, k) - start <= _MOST_INSERTED:
            insertion_sort(distances + start, ids + start, stop - start, k - start)
        elif not is_sorted:
            quicksort(ranking.sorter, distances + start, ids + start, stop - start)
        start, is_sorted = stop, True


@compiled
def insertion_sort(distances: Float64s, ids: Int64s, count: int, k: int) -> None:
    """Put the first k in order. What is left after them means nothing."""
    for i in range(1, count if k > 0 else 0):
        distance, record_id, at = distances[i], ids[i], min(i, k)
        while at > 0 and precedes(distance, record_id, distances[at - 1], ids[at - 1]):
            distances[at], ids[at] = distances[at - 1], ids[at - 1]
            at -= 1
        distances[at], ids[at] = distance, record_id


@compiled
def sort(ranking: Ranking, distances: Float64s, ids: Int64s, count: int) -> None:
    if count > 1:
        settle(ranking, rank(ranking, distances, ids, count, extent(distances, distances, count)[1], count), count)
        copy(distances, ranking.distances, count)
        copy(ids, ranking.ids, count)
