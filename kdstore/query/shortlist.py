"""The candidates for the k nearest neighbours, and the limit that they set on the rest of the search.

They lie on a pile, unsorted. It is sorted once, at the end, unless it grows crowded or the search grows long: it is
then cut back to k.
"""

import math

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.compress import append
from kdstore.jit.memory import copy, view
from kdstore.jit.simd import (
    LANES,
    bits,
    first_bits,
    load,
    splat,
    store,
    sum_of,
    where,
)
from kdstore.jit.structs import Float64s, Int32s, Int64s, Struct
from kdstore.pages.leaf import extent
from kdstore.pages.page import Entries, Entry
from kdstore.query.bins import BinQueue
from kdstore.query.search import Search, loosened, set_point
from kdstore.query.sorting import LAST_KEY, Ranking, insertion_sort, rank, settle
from kdstore.space.base import UNBOUNDED, Space
from kdstore.storage.keys import MAX_ID
from kdstore.tree.ordering import precedes

EXACT = 0  # in place of `max_checks`

_MOST_LANES = 64
_MOST_K_BY_LANES = 42  # of L lanes, the k-th least lets L ln(L / (L - k)) rows through, so a third are to spare
_CHECKS_A_CUT = 2000  # cutting the pile back costs a small share of comparing this many points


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
    lanes: int  # how many are in use
    is_tight: bool  # whether the limit comes from k candidates
    size: int  # of the pile
    # A pile that is not crowded is cut once it has this size, and `checks` this value.
    size_to_cut: int
    next_cut: int
    # No neighbour comes after this one. It is brought up to date only by cuts and by ties.
    worst: float
    worst_id: int
    is_reduced: bool  # whether the pile still holds reduced distances: most of them are never worth a root
    distances: Float64s  # the pile, and before it the top half of each lane's least
    ids: Int64s
    ranking: Ranking
    queue: BinQueue


def room_for(k: int, leaf_capacity: int) -> int:
    return _MOST_LANES + 3 * k + leaf_capacity + 4 * LANES


@inlined
def minima_of(search: Shortlist) -> Int32s:
    return view(search.distances, 0, np.int32)


@inlined
def pile_of(search: Shortlist) -> Float64s:
    return search.distances + _MOST_LANES // 2


@inlined
def set_worst(space: Space, search: Shortlist, distance: float, record_id: int) -> None:
    search.worst, search.worst_id = distance, record_id
    search.limit = min(search.limit, loosened(space.to_reduced(distance)))


@inlined
def begin(space: Space, search: Shortlist, request: Request, query: int) -> None:
    set_point(space, search, request.points + query * space.dim, request.max_distance)
    k = max(1, min(request.k, search.pager.root[0].count))
    search.request, search.k, search.size, search.is_reduced, search.is_tight = request, k, 0, True, False
    search.lanes = (k + k // 2 + LANES - 1) & -LANES if k <= _MOST_K_BY_LANES else 0
    search.next_cut = search.checks + _CHECKS_A_CUT if search.lanes and not search.filter.is_active else 0
    search.size_to_cut, search.limit, search.worst, search.worst_id = k, UNBOUNDED, UNBOUNDED, MAX_ID
    if request.max_distance < UNBOUNDED:
        set_worst(space, search, request.max_distance, MAX_ID)
    for at in range(0, _MOST_LANES, LANES):
        store(minima_of(search) + at, splat(LAST_KEY, minima_of(search)))


@inlined
def may_tie(search: Shortlist, gap: float) -> bool:
    """Tell whether a subtree within the limit is about as far as the worst neighbour."""
    return loosened(loosened(gap)) >= search.limit


@inlined
def loses_to_worst(search: Shortlist, entry: Entry, least_distance: float) -> bool:
    """Tell whether a subtree has nothing better. Ids settle ties, so a heap of equal points is not searched whole."""
    return bool(precedes(search.worst, search.worst_id, least_distance, entry.least_id))


@inlined
def take_roots(space: Space, search: Shortlist) -> None:
    if search.is_reduced:
        space.to_distances(pile_of(search), search.size)
        search.is_reduced = False


@inlined
def is_crowded(search: Shortlist) -> bool:
    return search.size > 3 * search.k + 2 * LANES


@compiled
def cut(space: Space, search: Shortlist) -> None:
    """Lower the limit by what is on the pile, which must be k or more, and cut the pile back if that is worth it."""
    k, pile = search.k, pile_of(search)
    if search.lanes == 0:
        bound, search.is_tight = _bound_on_kth(pile, search.size, k), True
        if search.is_reduced:
            search.limit = bound = min(search.limit, loosened(bound))
        elif bound < search.worst:
            set_worst(space, search, bound, MAX_ID)
        was_crowded = is_crowded(search)
        if was_crowded:
            _drop_above(search, bound)
        if not was_crowded or search.size <= 2 * k:
            search.size_to_cut = search.size + k // 4 + LANES
            return
    search.size, search.is_reduced = _write_best(space, search, pile, search.ids), False
    search.next_cut = search.checks + _CHECKS_A_CUT // 4 if search.lanes else 0
    search.size_to_cut = k if search.lanes else k + k // 4 + LANES
    if search.size == k:
        set_worst(space, search, pile[k - 1], search.ids[k - 1])


@compiled
def _write_best(space: Space, search: Shortlist, distances: Float64s, ids: Int64s) -> int:
    """Write the pile's best in order, and return how many: k, or all that are no farther than the worst."""
    ranking, pile, size, k = search.ranking, pile_of(search), search.size, search.k
    best, best_ids = pile, search.ids
    if size > 1 and k > 1:
        greatest = search.limit
        if not search.is_reduced or not search.is_tight:
            greatest = extent(pile, pile, size)[1]
        size, best, best_ids = rank(ranking, pile, search.ids, size, greatest, k), ranking.distances, ranking.ids
    if search.is_reduced:
        space.to_distances(best, size)
    if size > 1 and k == 1:
        insertion_sort(best, best_ids, size, 1)
    elif size > 1:
        settle(ranking, size, k)
    size = min(size, k)
    while size > 0 and best[size - 1] > search.worst:
        size -= 1
    if size == 1:
        distances[0], ids[0] = best[0], best_ids[0]
    else:
        copy(distances, best, size)
        copy(ids, best_ids, size)
    return int(size)


@inlined
def _bound_on_kth(distances: Float64s, size: int, k: int) -> float:
    """Return a distance that k are within, and few more unless they tie. Counting is cheaper than selecting."""
    low, high = extent(distances, distances, size)
    store(distances + size, splat(math.inf, distances))
    up_to_low, up_to_high, aim = 0, size, k + k // 16 + 4
    for _ in range(6):
        if up_to_high <= 2 * aim - k or low == high:
            break
        guess, counts = low + (high - low) * ((aim - up_to_low) / (up_to_high - up_to_low)), splat(0, distances)
        for at in range(0, size, LANES):
            counts = counts + where(load(distances + at) <= guess, splat(1, distances), 0)
        up_to_guess = int(sum_of(counts))
        if up_to_guess >= k:
            high, up_to_high = guess, up_to_guess
        else:
            low, up_to_low = guess, up_to_guess
    return high


@inlined
def _drop_above(search: Shortlist, bound: float) -> None:
    pile, ids, size, kept = pile_of(search), search.ids, search.size, 0
    for at in range(0, size, LANES):
        values, some_ids = load(pile + at), load(ids + at)
        chosen = bits(values <= bound) & first_bits(size - at)
        append(ids + kept, some_ids, chosen)
        kept += append(pile + kept, values, chosen)
    search.size = kept


@inlined
def finish(space: Space, search: Shortlist, query: int) -> None:
    """Write the query's neighbours in order, and pad them to the k that was asked for."""
    width = search.request.k
    distances, ids = search.request.distances + query * width, search.request.ids + query * width
    for place in range(_write_best(space, search, distances, ids), width):
        distances[place], ids[place] = math.inf, -1
