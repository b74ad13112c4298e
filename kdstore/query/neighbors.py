"""Queries about nearest neighbours: in batches, as a stream, and as a vote."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.jit.compiling import kernel
from kdstore.jit.structs import Float64s, Int64s, quick_to_fill
from kdstore.query import sweep
from kdstore.query.bins import QueueFullError
from kdstore.query.in_region import everywhere, sorted_ids_in
from kdstore.query.nearest import find_nearest
from kdstore.query.retrieval import records_of
from kdstore.query.scope import FIRST, Scope, Task, require_room, search_for
from kdstore.query.shortlist import EXACT, Request
from kdstore.records import string_ids
from kdstore.records.dictionary import Dictionary
from kdstore.results import Array, Floats, Ints, Neighbors
from kdstore.storage.layout import LABELS
from kdstore.tree.outline import Outline, summarise_pages

# In nearest-neighbour queries: what each further neighbour adds, and a guess at what a filter does.
_EFFORT_A_NEIGHBOR, _EFFORT_OF_A_FILTER = 0.1, 20
_FIRST_STREAM_K, _GREATEST_STREAM_K = 16, 2**16
_VOTES_AT_A_TIME = 2**19
# A batch with `where` sends a few queries ahead, to learn what the filter costs. Costs are in points compared.
_QUERIES_A_PILOT = 256
_LEAST_TO_CONDENSE, _MOST_PILOTS, _GOLDEN_RATIO = 16, 32, (1 + 5**0.5) / 2
_CHECKS_A_QUERY, _CHECKS_A_NEIGHBOR = 200, 25  # without a filter
_CHECKS_TO_FILTER_A_RECORD, _CHECKS_TO_BUILD_A_RECORD = 0.5, 60
# From this many dimensions on, filtering a sweep is quicker unless at most some share of the records pass.
_DIM_OF_SWEEPS, _LEAST_SHARE, _SHARE_A_QUERY, _MOST_SHARE = 32, 0.1, 1 / 2500, 0.5
_MOST_CONDENSED_BYTES, _COPIES_OF_A_MATCH = 256 << 20, 3


def nearest(
    scope: Scope,
    points: Floats,
    k: int,
    max_distance: float = math.inf,
    max_checks: int = EXACT,
    excluded: Ints | None = None,
) -> Neighbors:
    """Answer a batch. `excluded` has an id for each query to leave out."""
    require_room(16 * k * max(1, len(points)), "ask for fewer queries at a time, or stream with iter_nearest")
    if excluded is not None:
        more = nearest(scope, points, k + 1, max_distance, max_checks)
        _drop_each(*more, len(points), k, np.ascontiguousarray(excluded))
        return Neighbors(*(values.ravel()[: len(points) * k].reshape(-1, k) for values in more))
    if scope.filter.has_where and len(points) >= _LEAST_TO_CONDENSE and max_checks == EXACT:
        _condense_if_quicker(scope, points, k)
    result = Neighbors(quick_to_fill((len(points), k)), quick_to_fill((len(points), k), np.int64))
    request = Request(points, *result, k, max_distance, max_checks)

    def answer(task: Task) -> None:
        if max_checks == EXACT and sweep.is_worth_a_pilot(task.reader, len(task.order)):
            places = np.linspace(0, len(task.order) - 1, sweep.PILOT_QUERIES).astype(np.int64)
            search = search_for(task.reader, k)
            checks_before = search.checks
            for done in range(1, len(places) + 1):
                _through_tree(scope, task._replace(order=task.order[places[done - 1 : done]]), request)
                if sweep.is_quicker(task, search.checks - checks_before):  # further pilots could only add to them
                    rest = task._replace(order=np.delete(task.order, places[:done]))
                    return sweep.answer(rest, request, task.order[places[:done]])
            task = task._replace(order=np.delete(task.order, places))
        _through_tree(scope, task, request)

    scope.share_out(points, 1 + k * _EFFORT_A_NEIGHBOR + _EFFORT_OF_A_FILTER * scope.filter.is_active, answer)
    return result


@kernel
def _drop_each(distances: Float64s, ids: Int64s, count: int, k: int, excluded: Int64s) -> None:
    """Close up rows of k + 1 neighbours. Each loses its excluded one, or else its last."""
    for query in range(count):
        source = query * (k + 1)
        for target in range(query * k, query * k + k):
            source += ids[source] == excluded[query] and source == target + query
            distances[target], ids[target] = distances[source], ids[source]
            source += 1


def stream_nearest(scope: Scope, point: Floats) -> Iterator[Iterator[tuple[float, Any]]]:
    """Yield the results of ever larger searches, each for the neighbours that follow the last one given out."""
    k, after = _FIRST_STREAM_K, dict[str, float]()
    while True:
        request = _search_once(scope, point, k, **after)
        distances, ids = request.distances, request.ids
        count = int(np.count_nonzero(ids >= 0))
        yield zip(distances[:count].tolist(), string_ids.public(scope.reader, ids[:count]).tolist(), strict=True)
        if count < k:
            return
        k = min(4 * k, _GREATEST_STREAM_K)
        after = {"is_resumed": True, "after_distance": distances.item(-1), "after_id": ids.item(-1)}


def visited_leaves(scope: Scope, point: Floats, k: int) -> Outline:
    """Return the leaves that an exact search scans, in that order."""
    reader, k = scope.tree, max(1, min(k, scope.tree.header.count))
    # The first search only counts them.
    count = _search_once(scope, point, k, trace=Outline.blank(reader.layout, 1).entries, trace_room=1).leaves
    leaves = Outline.blank(reader.layout, count)
    _search_once(scope, point, k, trace=leaves.entries, trace_room=count)
    summarise_pages(reader.plain_space, reader.pager, leaves.entries, leaves.size, leaves.boxes)
    return leaves


def classify(scope: Scope, points: Floats, k: int, by_distance: bool) -> Array:
    """Return each query's label, or None for one without neighbours."""
    k, codes = max(1, min(k, scope.tree.header.count)), np.empty(len(points), np.int64)
    step = max(1, _VOTES_AT_A_TIME // k)
    for start in range(0, len(points), step):
        codes[start : start + step] = _vote(scope, nearest(scope, points[start : start + step], k), by_distance)
    winners, places = np.unique(codes, return_inverse=True)
    names = Dictionary(scope.reader).decode(winners)
    return np.array(names, np.int64 if all(type(name) is int for name in names) else object)[places]


def _condense_if_quicker(scope: Scope, points: Floats, k: int) -> None:
    """Turn to a tree of just the records that pass the filter, if the batch would pass over far more that do not."""
    search, records = search_for(scope.tree, k), scope.tree.header.count
    k, before, scan = max(1, min(k, records)), search.checks, records * _CHECKS_TO_FILTER_A_RECORD
    for pilots in range(1, min(_MOST_PILOTS, 1 + len(points) // _QUERIES_A_PILOT) + 1):
        _search_once(scope, points[int(len(points) * (pilots * _GOLDEN_RATIO % 1))], k)
        if search.checks - before > scan:
            break
    waste = ((search.checks - before) / pilots - _CHECKS_A_QUERY - _CHECKS_A_NEIGHBOR * k) * len(points)
    if waste > 2 * scan:
        room = _MOST_CONDENSED_BYTES // (_COPIES_OF_A_MATCH * scope.tree.layout.row_bytes(scope.tree.layout.schema))
        if scope.tree.layout.dim >= _DIM_OF_SWEEPS:
            room = min(room, int(records * min(_MOST_SHARE, _LEAST_SHARE + len(points) * _SHARE_A_QUERY)))
        if (ids := sorted_ids_in(scope, everywhere(), min(waste / _CHECKS_TO_BUILD_A_RECORD, room))) is not None:
            scope.condense(ids)


def _vote(scope: Scope, neighbors: Neighbors, by_distance: bool) -> Array:
    """Return the winning label codes. Of tied labels, the one with the nearest record wins."""
    distances, ids = neighbors
    is_found = ids >= 0
    codes = np.zeros(ids.shape, np.int64)
    codes[is_found] = records_of(scope.reader, ids[is_found], with_payloads=False).column(LABELS)
    weights = is_found.astype(np.float64)
    if by_distance:
        # Records at the query itself outweigh all others. Scaling by the nearest keeps the sums finite.
        least = np.where(is_found[:, :1], distances[:, :1], 0)
        np.divide(least, distances, out=weights, where=distances > 0)
    ballots = np.arange(len(ids))[:, None] * (scope.reader.header.labels + 1) + codes
    _, tallies = np.unique(ballots.ravel(), return_inverse=True)
    totals = np.bincount(tallies, weights.ravel())[tallies].reshape(ids.shape)
    return np.take_along_axis(codes, totals.argmax(axis=1)[:, None], axis=1)[:, 0]


def _search_once(scope: Scope, point: Floats, k: int, **options: Any) -> Request:
    request = Request(point, np.empty(k), np.empty(k, np.int64), k, math.inf, **options)
    _through_tree(scope, Task(scope.tree, FIRST, None), request)
    return request


def _through_tree(scope: Scope, task: Task, request: Request) -> None:
    reader, order = task.reader, task.order
    space, search = reader.layout.space, search_for(reader, request.k)

    def step(position: int) -> int:
        try:
            return find_nearest(reader.gil, space, search, scope.filter, request, order, position, len(order))
        except QueueFullError:
            search.queue.grow()
            return position

    task.run(step)
