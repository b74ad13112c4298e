"""Sorts neighbours by (distance, id), with a bitonic network that has no branches to mispredict."""

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.memory import copy, view
from kdstore.jit.simd import LANES, exchange, load, mask_of, maximum, minimum, store, where
from kdstore.jit.structs import Float64s, Int64s, Lanes
from kdstore.pages.leaf import extent
from kdstore.storage.keys import MAX_ID
from kdstore.tree.ordering import Sorter, precedes, quicksort

# Past this many, quicksort's lesser work wins.
_INDEXES = 4096


@inlined
def _ordered(lanes: Lanes, partners: Lanes, upper_lanes: int) -> Lanes:
    return where(mask_of(upper_lanes), maximum(lanes, partners), minimum(lanes, partners))


@inlined
def _merge_eights(lanes: Lanes) -> Lanes:
    lanes = _ordered(lanes, exchange(lanes, 4), 0xF0F0)
    lanes = _ordered(lanes, exchange(lanes, 2), 0xCCCC)
    return _ordered(lanes, exchange(lanes, 1), 0xAAAA)


@inlined
def _sort_lanes(lanes: Lanes) -> Lanes:
    lanes = _ordered(lanes, exchange(lanes, 1), 0xAAAA)
    lanes = _ordered(lanes, exchange(lanes, 3), 0xCCCC)
    lanes = _ordered(lanes, exchange(lanes, 1), 0xAAAA)
    lanes = _ordered(lanes, exchange(lanes, 7), 0xF0F0)
    lanes = _ordered(lanes, exchange(lanes, 2), 0xCCCC)
    lanes = _ordered(lanes, exchange(lanes, 1), 0xAAAA)
    return _merge_eights(_ordered(lanes, exchange(lanes, 15), 0xFF00))


@compiled
def _sort_keys(keys: Int64s, count: int) -> None:
    """Sort a multiple of 16 keys. Those past `count` count as infinite, so their comparisons are left out."""
    for at in range(0, count, LANES):
        store(keys + at, _sort_lanes(load(keys + at)))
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
def sort(sorter: Sorter, distances: Float64s, ids: Int64s, count: int) -> None:
    if count > _INDEXES:
        quicksort(sorter, distances, ids, count)
        return
    # Distances are not negative, so their bits sort as integers. The lowest bits make way for the index.
    keys, padded = view(sorter.spare, 0, np.int64), count + LANES - 1 & -LANES
    distance_bits, old_bits, old_ids = view(distances, 0, np.int64), keys + padded, keys + 2 * padded
    for i in range(padded):
        keys[i] = distance_bits[i] & -_INDEXES | i if i < count else MAX_ID
    copy(old_bits, distance_bits, count)
    copy(old_ids, ids, count)
    _sort_keys(keys, padded)
    tied = 0
    for i in range(count):
        distance_bits[i], ids[i] = old_bits[keys[i] & _INDEXES - 1], old_ids[keys[i] & _INDEXES - 1]
        tied += keys[i] ^ keys[max(i - 1, 0)] < _INDEXES
    if tied > 1:
        _settle_ties(sorter, distances, ids, count)


@compiled
def _settle_ties(sorter: Sorter, distances: Float64s, ids: Int64s, count: int) -> None:
    """Sort each stretch that the keys could not tell apart, unless it is in order already."""
    distance_bits, start, is_sorted = view(distances, 0, np.int64), 0, True
    for i in range(1, count + 1):
        if i < count and distance_bits[i] ^ distance_bits[start] < _INDEXES:
            is_sorted &= precedes(distances[i - 1], ids[i - 1], distances[i], ids[i])
            continue
        if not is_sorted:
            _sort_stretch(sorter, distances + start, ids + start, i - start)
        start, is_sorted = i, True


@inlined
def _sort_stretch(sorter: Sorter, distances: Float64s, ids: Int64s, count: int) -> None:
    nearest, farthest = extent(distances, distances, count)
    if nearest < farthest:
        quicksort(sorter, distances, ids, count)
        return
    keys, padded = view(sorter.spare, 0, np.int64), count + LANES - 1 & -LANES
    for i in range(padded):
        keys[i] = ids[i] if i < count else MAX_ID
    _sort_keys(keys, padded)
    copy(ids, keys, count)
