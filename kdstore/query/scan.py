"""Scans a leaf for neighbours: measures its rows, lowers the limit by them, and piles up those that are within it.

For a small k, each of some lanes keeps the least of the rows that pass through it. Each lane holds another record, so
the k-th least of them is a limit, which costs little to find.
"""

import math

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.compress import append_places
from kdstore.jit.memory import view
from kdstore.jit.simd import (
    LANES,
    bits,
    count_bits,
    largest,
    load,
    mask_of,
    minimum,
    smallest,
    splat,
    store,
    top_halves,
    where,
)
from kdstore.jit.structs import Bytes, Int64s, Lanes
from kdstore.pages.leaf import copy_ids, id_at, ids_of, is_narrow_in
from kdstore.pages.page import head_of
from kdstore.query.search import least_of, measure_leaf, refine, rows_within
from kdstore.query.shortlist import Shortlist, cut, is_crowded, minima_of, pile_of, set_worst, take_roots
from kdstore.query.sorting import sort_keys, sort_lanes
from kdstore.space.base import Space
from kdstore.storage.keys import MAX_ID
from kdstore.tree.ordering import precedes

# Top halves of floats. Below 2**-960, a step is less than what `loosened` adds for underflow.
_LEAST_TOP, _GREATEST_TOP = 1023 - 960 << 20, (0x7FF << 20) - 3
_FEW_ROWS = 2  # within the limit would lower it by less than waiting for a sort costs


@compiled
def scan(space: Space, search: Shortlist, leaf: Bytes) -> None:
    """Put the leaf's records on the list, where they are good enough."""
    least = measure_leaf(space, search, leaf)
    if bits(least <= search.limit) == 0:
        return
    if search.filter.is_active or search.request.is_resumed:
        if search.filter.tests_rows or search.request.is_resumed:
            _strike_out(space, search, leaf, rows_within(search, leaf, least))
        else:
            _strike_out_by_fields(search, head_of(leaf).count)
        least = least_of(search.reduced, 0, head_of(leaf).count, LANES)
        if bits(least <= search.limit) == 0:
            return
    if search.lanes:
        _tighten(search, least, head_of(leaf).count)
    count, k = rows_within(search, leaf, least), search.k
    if count == head_of(leaf).count:
        search.has_met_heap |= smallest(least) == largest(least)
    if count > 2 * k + LANES // 2 and k <= LANES and not space.needs_refining(search.has_lost_sums):
        ids = ids_of(search.pager.layout, leaf)
        if is_narrow_in(space, leaf):
            ids = view(search.refined, 0, np.int64)
            copy_ids(search.pager.layout, leaf, ids)
        count = _thin_out_ties(space, search, ids, head_of(leaf).count, count)
    _pile_up(space, search, leaf, count)
    if (search.size >= search.size_to_cut and search.checks >= search.next_cut) or is_crowded(search):
        cut(space, search)


@compiled
def _strike_out(space: Space, search: Shortlist, leaf: Bytes, count: int) -> None:
    """Give an infinite reduced distance to the rows that the filter rejects, or that a stream has passed."""
    request, layout = search.request, search.pager.layout
    rows, reduced, kept = search.rows, search.reduced, search.refined
    count = search.filter.keep(layout, leaf, search.passing, rows, count)
    is_refined = request.is_resumed and space.needs_refining(search.has_lost_sums)
    if is_refined:
        refine(space, search, leaf, count, kept)
    for i in range(count):
        passes = not request.is_resumed
        if request.is_resumed:
            distance = kept[i] if is_refined else space.to_distance(reduced[rows[i]])
            record_id = id_at(ids_of(layout, leaf), is_narrow_in(space, leaf), rows[i])
            passes = precedes(request.after_distance, request.after_id, distance, record_id)
        kept[i] = reduced[rows[i]] if passes else math.inf
    for at in range(0, head_of(leaf).count, LANES):
        store(reduced + at, splat(math.inf, reduced))
    for i in range(count):
        reduced[rows[i]] = kept[i]


@inlined
def _strike_out_by_fields(search: Shortlist, count: int) -> None:
    reduced, passing = search.reduced, view(search.passing, 0, np.uint16)
    for at in range(0, count, LANES):
        store(reduced + at, where(mask_of(passing[at // LANES]), load(reduced + at), math.inf))


@inlined
def _tighten(search: Shortlist, least: Lanes, count: int) -> None:
    """Pass the leaf's rows through the lanes, and lower the limit to their k-th least."""
    minima, keys, reduced, lanes = minima_of(search), search.ranking.keys, search.reduced, search.lanes
    if search.k == 1:
        top = smallest(top_halves(least))
    else:
        is_minor = search.is_tight and count_bits(bits(least <= search.limit)) <= _FEW_ROWS
        for first in range(0, lanes, LANES):
            if lanes > LANES:
                least = least_of(reduced, first, count, lanes)
            tops = minimum(top_halves(least), load(minima + first))
            store(minima + first, tops)
            store(keys + first, tops)
        if is_minor:
            return
        if lanes == LANES:
            store(keys, sort_lanes(load(keys)))
        else:
            sort_keys(keys, lanes)
        top = keys[search.k - 1]
    if top <= _GREATEST_TOP:
        # One step up passes the bottom half, and another all that `loosened` would add.
        limit = np.int64(max(top + 2, _LEAST_TOP) << 32).view(np.float64)
        if limit < search.limit:
            search.limit, search.is_tight = limit, True


@inlined
def _kth_least(ids: Lanes, k: int, scratch: Int64s) -> int:
    if k > 1:
        store(scratch, ids)
        later = splat(0, scratch)
        for lane in range(LANES):
            later = later + where(ids < scratch[lane], splat(1, scratch), 0)
        ids = where(later <= LANES - k, ids, MAX_ID)
    return int(smallest(ids))


@compiled
def _thin_out_ties(space: Space, search: Shortlist, ids: Int64s, leaf_count: int, count: int) -> int:
    """Take rows off `search.rows` that tie with k others and have later ids, and return how many are left."""
    rows, reduced, whole, least_ids = search.rows, search.reduced, leaf_count & -LANES, splat(MAX_ID, ids)
    tie = reduced[rows[count // 2]]  # most often, that of a heap of equal points
    for at in range(0, whole, LANES):
        least_ids = minimum(where(load(reduced + at) == tie, load(ids + at), MAX_ID), least_ids)
    last_id = _kth_least(least_ids, search.k, search.ranking.ids)
    if last_id == MAX_ID:
        return count
    if precedes(space.to_distance(tie), last_id, search.worst, search.worst_id):
        set_worst(space, search, space.to_distance(tie), last_id)
    limit, count = search.limit, 0
    for at in range(0, whole, LANES):
        lanes = load(reduced + at)
        beaten = bits(lanes == tie) & bits(last_id < load(ids + at))
        count += append_places(rows + count, at, bits(lanes <= limit) & ~beaten)
    for row in range(whole, leaf_count):
        rows[count] = row
        count += reduced[row] <= limit
    return count


@inlined
def _pile_up(space: Space, search: Shortlist, leaf: Bytes, count: int) -> None:
    """Add the first `count` of `search.rows`."""
    rows, reduced, is_narrow = search.rows, search.reduced, is_narrow_in(space, leaf)
    added, added_ids, ids = pile_of(search) + search.size, search.ids + search.size, ids_of(search.pager.layout, leaf)
    for i in range(count):
        added[i], added_ids[i] = reduced[rows[i]], id_at(ids, is_narrow, rows[i])
    if space.needs_refining(search.has_lost_sums):
        take_roots(space, search)
        refine(space, search, leaf, count, added)
    elif not search.is_reduced:
        space.to_distances(added, count)
    search.size += count
