"""The k best neighbours found so far, ordered by (distance, id).

Up to 16 are kept sorted in one vector. More are piled up, and cut back to k now and then.
"""

import math
from typing import Any

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.memory import copy
from kdstore.jit.simd import (
    LANES,
    append,
    bits,
    count_bits,
    first_lanes,
    largest,
    load,
    load_chosen,
    mask_of,
    maximum,
    minimum,
    shift_in,
    smallest,
    splat,
    store,
    where,
)
from kdstore.jit.structs import Bytes, Float64s, Int64s, Lanes, Pointer, Struct
from kdstore.pages.leaf import extent, ids_of
from kdstore.pages.page import Entries, Entry, head_of
from kdstore.query.search import Search, loosened, measure_leaf, refine, rows_within, set_point
from kdstore.query.sorting import sort
from kdstore.space.base import UNBOUNDED, Space
from kdstore.storage.keys import MAX_ID
from kdstore.tree.ordering import Sorter, precedes

EXACT = 0  # in place of `max_checks`


class Request(Struct):
    """A batch of queries for neighbours, and the arrays that their answers go to."""

    points: Float64s
    distances: Float64s
    ids: Int64s
    k: int
    max_distance: float
    max_checks: int
    # In a stream, only the neighbours that follow the last one given out count.
    is_resumed: bool
    after_distance: float
    after_id: int
    # With room for a trace, the leaves that are scanned are counted, and noted as far as they fit.
    trace: Entries
    trace_room: int
    leaves: int


class Shortlist(Search):
    request: Request
    k: int
    room: int  # the greatest k that the arrays suit
    size: int
    is_full: bool
    worst: float
    worst_id: int
    distances: Float64s
    ids: Int64s
    sorter: Sorter


def room_for(k: int, leaf_capacity: int) -> int:
    return k + k // 4 + leaf_capacity + 4 * LANES


@inlined
def _set_worst(space: Space, search: Shortlist, distance: float, record_id: int) -> None:
    search.worst, search.worst_id = distance, record_id
    search.limit = loosened(space.to_reduced(distance))


@inlined
def begin(space: Space, search: Shortlist, request: Request, query: int) -> None:
    set_point(space, search, request.points + query * space.dim)
    search.request, search.k = request, max(1, min(request.k, search.pager.root[0].count))
    search.size, search.is_full = 0, False
    _set_worst(space, search, min(request.max_distance, UNBOUNDED), MAX_ID)
    store(search.distances, splat(math.inf, search.distances))
    store(search.ids, splat(MAX_ID, search.ids))


@inlined
def may_tie(search: Shortlist, gap: float) -> bool:
    """Tell whether a subtree within the limit is about as far as the worst neighbour."""
    return loosened(loosened(gap)) >= search.limit


@inlined
def loses_to_worst(search: Shortlist, entry: Entry, least_distance: float) -> bool:
    """Tell whether a subtree has nothing better. Ids settle ties, so a heap of equal points is not searched whole."""
    return bool(precedes(search.worst, search.worst_id, least_distance, entry.least_id))


@compiled
def scan(space: Space, search: Shortlist, leaf: Bytes) -> None:
    """Put the leaf's records on the list, where they are good enough."""
    least = measure_leaf(space, search, leaf)
    if search.filter.is_active or search.request.is_resumed or search.has_lost_sums:
        _strike_out(space, search, leaf)
        least = splat(math.inf, search.reduced)
        for at in range(0, head_of(leaf).count, LANES):
            least = minimum(load(search.reduced + at), least)
    if bits(least <= search.limit) == 0:
        return
    ids, is_refined = ids_of(search.pager.layout, leaf), space.needs_refining(search.has_lost_sums)
    if search.k > LANES:
        _pile_up(space, search, leaf)
        return
    if not search.is_full:
        _tighten(search, least)
    count = rows_within(search, leaf)
    if count > 2 * search.k + 8:
        _tighten(search, least)
        if not is_refined:
            _thin_out_ties(space, search, ids, head_of(leaf).count)
        count = rows_within(search, leaf)
    if is_refined:
        refine(space, search, leaf, count, search.refined)
    _insert(space, search, ids, count, is_refined)


@compiled
def _strike_out(space: Space, search: Shortlist, leaf: Bytes) -> None:
    """Give an infinite reduced distance to the rows that the filter rejects, or that a stream has passed."""
    request, layout = search.request, search.pager.layout
    rows, reduced, kept = search.rows, search.reduced, search.refined
    count = search.filter.keep(layout, leaf, rows, rows_within(search, leaf))
    is_refined = request.is_resumed and space.needs_refining(search.has_lost_sums)
    if is_refined:
        refine(space, search, leaf, count, kept)
    for i in range(count):
        passes = not request.is_resumed
        if request.is_resumed:
            distance = kept[i] if is_refined else space.to_distance(reduced[rows[i]])
            passes = precedes(request.after_distance, request.after_id, distance, ids_of(layout, leaf)[rows[i]])
        kept[i] = reduced[rows[i]] if passes else math.inf
    for at in range(0, head_of(leaf).count, LANES):
        store(reduced + at, splat(math.inf, reduced))
    for i in range(count):
        reduced[rows[i]] = kept[i]


@inlined
def _tighten(search: Shortlist, least: Lanes) -> None:
    """Lower the limit to the k-th least of the lanes. Each holds another point, so k points are at least that near."""
    search.limit = min(search.limit, loosened(_kth_smallest(least, search.k, search.distances + LANES, math.inf)))


@inlined
def _kth_smallest(lanes: Lanes, k: int, scratch: Pointer, greatest: Any) -> Any:
    if k > 1:
        store(scratch, lanes)
        rank = splat(0, scratch)
        for lane in range(LANES):
            rank = where(scratch[lane] <= lanes, rank + 1, rank)
        lanes = where(k <= rank, lanes, greatest)
    return smallest(lanes)


@inlined
def _insert(space: Space, search: Shortlist, leaf_ids: Int64s, count: int, is_refined: bool) -> None:
    """Insert the first `count` of `search.rows` into the sorted vector."""
    distances, ids, rows, reduced = load(search.distances), load(search.ids), search.rows, search.reduced
    for i in range(count):
        distance = search.refined[i] if is_refined else space.to_distance(reduced[rows[i]])
        record_id = leaf_ids[rows[i]]
        shifted_distances, shifted_ids = shift_in(-1.0, distances), shift_in(0, ids)
        # Without a tie, ids decide nothing, and one insertion need not wait for the last one's ids.
        stays, follows = distances < distance, shifted_distances < distance
        if bits(distances == distance):
            stays = precedes(distances, ids, distance, record_id)
            follows = precedes(shifted_distances, shifted_ids, distance, record_id)
        ids = where(stays, ids, where(follows, record_id, shifted_ids))
        distances = minimum(distances, maximum(shifted_distances, distance))
    store(search.distances, distances)
    store(search.ids, ids)
    if search.distances[search.k - 1] <= search.worst:
        search.is_full = True
        _set_worst(space, search, search.distances[search.k - 1], search.ids[search.k - 1])


@compiled
def _thin_out_ties(space: Space, search: Shortlist, leaf_ids: Int64s, count: int) -> None:
    """Strike out rows that tie for the farthest within the limit, but for the k with the least ids."""
    reduced, farthest, least_ids = search.reduced, splat(0.0, search.reduced), splat(MAX_ID, leaf_ids)
    for at in range(0, count, LANES):
        farthest = where(load(reduced + at) <= search.limit, maximum(load(reduced + at), farthest), farthest)
    tie = largest(farthest)
    for at in range(0, count, LANES):
        tied = load(reduced + at) == tie
        least_ids = where(tied, minimum(load_chosen(leaf_ids + at, tied), least_ids), least_ids)
    last_id = _kth_smallest(least_ids, search.k, search.ids + LANES, MAX_ID)
    if space.to_distance(tie) >= search.worst:
        last_id = min(last_id, search.worst_id)
    for at in range(0, count, LANES):
        tied = load(reduced + at) == tie
        store(reduced + at, where(tied & (last_id < load_chosen(leaf_ids + at, tied)), math.inf, load(reduced + at)))


@compiled
def _pile_up(space: Space, search: Shortlist, leaf: Bytes) -> None:
    leaf_ids, count = ids_of(search.pager.layout, leaf), head_of(leaf).count
    distances, ids, size, k = search.distances, search.ids, search.size, search.k
    added = distances + size
    if space.needs_refining(search.has_lost_sums):
        found = rows_within(search, leaf)
        refine(space, search, leaf, found, added)
        for i in range(found):
            ids[size + i] = leaf_ids[search.rows[i]]
        size += found
    else:
        for at in range(0, count, LANES):
            reduced = load(search.reduced + at)
            chosen = reduced <= search.limit
            append(ids + size, load_chosen(leaf_ids + at, chosen), chosen)
            size += append(distances + size, reduced, chosen)
        for i in range(size - search.size):
            added[i] = space.to_distance(added[i])
    search.size = size
    if size < (k + k // 4 + LANES if search.is_full else k):
        return
    bound = _bound_on_kth(distances, size, k)
    if bound < search.worst:
        _set_worst(space, search, bound, MAX_ID)
    _drop_beyond_worst(search)
    search.is_full = search.size >= k
    if search.size >= k + k // 4 + LANES:
        sort(search.sorter, distances, ids, search.size)
        search.size = k
        _set_worst(space, search, distances[k - 1], ids[k - 1])


@inlined
def _bound_on_kth(distances: Float64s, size: int, k: int) -> float:
    """Return a distance that k are within, and few more unless they tie. Counting is cheaper than selecting."""
    low, high = extent(distances, distances, size)
    up_to_low, up_to_high, aim = 0, size, k + k // 16 + 4
    for _ in range(6):
        if up_to_high <= 2 * aim - k or low == high:
            break
        guess, up_to_guess = low + (high - low) * ((aim - up_to_low) / (up_to_high - up_to_low)), 0
        for at in range(0, size, LANES):
            up_to_guess += count_bits(bits((load(distances + at) <= guess) & first_lanes(size - at)))
        if up_to_guess >= k:
            high, up_to_high = guess, up_to_guess
        else:
            low, up_to_low = guess, up_to_guess
    return high


@inlined
def _drop_beyond_worst(search: Shortlist) -> None:
    distances, ids, size, kept = search.distances, search.ids, search.size, 0
    for at in range(0, size, LANES):
        some_distances, some_ids = load(distances + at), load(ids + at)
        beyond = precedes(search.worst, search.worst_id, some_distances, some_ids)
        chosen = mask_of(~bits(beyond)) & first_lanes(size - at)
        append(ids + kept, some_ids, chosen)
        kept += append(distances + kept, some_distances, chosen)
    search.size = kept


@inlined
def finish(search: Shortlist, query: int) -> None:
    """Write the query's neighbours in order, and pad them to the k that was asked for."""
    size, width = search.k, search.request.k
    distances, ids = search.request.distances + query * width, search.request.ids + query * width
    if search.k > LANES:
        sort(search.sorter, search.distances, search.ids, search.size)
        size = min(search.size, search.k)
    while size > 0 and search.distances[size - 1] > search.worst:
        size -= 1
    if size == 1:
        distances[0], ids[0] = search.distances[0], search.ids[0]
    else:
        copy(distances, search.distances, size)
        copy(ids, search.ids, size)
    for rank in range(size, width):
        distances[rank], ids[rank] = math.inf, -1
