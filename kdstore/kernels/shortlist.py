"""The k best neighbours found so far, ordered by (distance, id).

Up to 16 are kept sorted in one vector. More are piled up, and cut back to k now and then.
"""

import math

from kdstore.kernels.jit import compiled, inlined
from kdstore.kernels.memory import Bytes, Float64s, Int64s
from kdstore.kernels.metric import UNBOUNDED, loosened, to_distance, to_reduced
from kdstore.kernels.ordering import precedes, select, sort
from kdstore.kernels.pages import Entry, ids_of
from kdstore.kernels.search import Search, measure_leaf, rows_within
from kdstore.kernels.simd import (
    LANES,
    Lanes,
    bits,
    load,
    mask_of,
    maximum,
    minimum,
    shift_in,
    smallest,
    splat,
    store,
    where,
)
from kdstore.kernels.space import Space
from kdstore.storage.keys import MAX_ID


def room_for(k: int, leaf_capacity: int) -> int:
    return k + k // 8 + leaf_capacity + 3 * LANES


@inlined
def _set_worst(space: Space, search: Search, distance: float, record_id: int) -> None:
    search.worst, search.worst_id = distance, record_id
    search.limit = loosened(to_reduced(space, distance))


@inlined
def begin(space: Space, search: Search, max_distance: float) -> None:
    search.size, search.is_full = 0, False
    _set_worst(space, search, min(max_distance, UNBOUNDED), MAX_ID)
    store(search.distances, splat(math.inf, search.distances))
    store(search.ids, splat(MAX_ID, search.ids))


@inlined
def could_improve(space: Space, search: Search, entry: Entry, gap: float) -> bool:
    """For a subtree within the limit. Ids settle ties, so heaps of equal points are not searched to the end."""
    if entry.labels & search.filter.label_bits == 0:
        return False
    if loosened(loosened(gap)) < search.limit:
        return True
    return not precedes(search.worst, search.worst_id, to_distance(space, gap), entry.least_id)


@compiled
def scan(space: Space, search: Search, leaf: Bytes) -> None:
    least = measure_leaf(space, search, leaf)
    if bits(least <= search.limit) == 0:
        return
    if search.k <= LANES and not search.is_full:
        search.limit = min(search.limit, loosened(_kth_smallest(least, search.k, search.distances + LANES)))
    offer(space, search, ids_of(search.pager.shape, leaf), rows_within(search, leaf))


@inlined
def offer(space: Space, search: Search, ids: Int64s, count: int) -> None:
    """Consider the first `count` of `search.rows`."""
    if search.k <= LANES:
        _insert(space, search, ids, count)
    else:
        _pile_up(space, search, ids, count)


@inlined
def _kth_smallest(lanes: Lanes, k: int, scratch: Float64s) -> float:
    """Each lane holds a different point, so this bounds the k-th distance before any is inserted."""
    if k > 1:
        store(scratch, lanes)
        rank = splat(0.0, scratch)
        for lane in range(LANES):
            rank = where(scratch[lane] <= lanes, rank + 1.0, rank)
        lanes = where(k <= rank, lanes, math.inf)
    return float(smallest(lanes))


@inlined
def _insert(space: Space, search: Search, leaf_ids: Int64s, count: int) -> None:
    distances, ids, rows, reduced = load(search.distances), load(search.ids), search.rows, search.reduced
    for i in range(count):
        distance, record_id = to_distance(space, reduced[rows[i]]), leaf_ids[rows[i]]
        ahead = bits(precedes(distances, ids, distance, record_id))
        ids = where(mask_of(ahead), ids, where(mask_of(ahead + 1), record_id, shift_in(0, ids)))
        distances = minimum(distances, maximum(shift_in(0.0, distances), distance))
    store(search.distances, distances)
    store(search.ids, ids)
    if search.distances[search.k - 1] <= search.worst:
        search.is_full = True
        _set_worst(space, search, search.distances[search.k - 1], search.ids[search.k - 1])


@compiled
def _pile_up(space: Space, search: Search, leaf_ids: Int64s, count: int) -> None:
    distances, ids, size, k = search.distances, search.ids, search.size, search.k
    for i in range(count):
        row = search.rows[i]
        distances[size], ids[size] = to_distance(space, search.reduced[row]), leaf_ids[row]
        size += not precedes(search.worst, search.worst_id, distances[size], ids[size])
    if size >= (k + k // 8 + LANES if search.is_full else k):
        select(search.sorter, distances, ids, size, k - 1)
        size, search.is_full = k, True
        _set_worst(space, search, distances[k - 1], ids[k - 1])
    search.size = size


@inlined
def finish(search: Search, distances: Float64s, ids: Int64s, width: int) -> None:
    """Write the neighbours in order, padded to `width`."""
    size = search.k
    if search.k > LANES:
        sort(search.sorter, search.distances, search.ids, search.size)
        size = min(search.size, search.k)
    for rank in range(width):
        is_found = rank < size and search.distances[rank] <= search.worst
        distances[rank] = search.distances[rank] if is_found else math.inf
        ids[rank] = search.ids[rank] if is_found else -1
