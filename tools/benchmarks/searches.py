"""The commonest row: one exact search, raced against every peer that can answer it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import geometry
from benchmarks.bench import Bench, Store
from benchmarks.datasets import Data
from benchmarks.machine import CORES
from benchmarks.peers import ram
from benchmarks.peers.disk import Rtree, SQLite
from benchmarks.peers.ordering import in_spatial_order
from benchmarks.rows import Figures, Row, Target, faster, require, short
from benchmarks.timing import OURS, Contender, Lap, busy_thread, race
from kdstore.results import Array

WARM, AFTER_OPEN, AFTER_COMMIT, BUSY = MOMENTS = (
    "warm",
    "first after opening",
    "first after a commit",
    "beside a busy thread",
)
SORTED = " in spatial order"
# Sorting fewer queries than this only costs time.
LEAST_SORTED_BATCH = 100
# In more dimensions the in-RAM trees take long to build, and lose to any scan by far.
MOST_TREE_DIMENSIONS = 128
# Given the queries, and the radius or half a box's edge, more contenders by name.
MorePeers = Callable[[Array, float], dict[str, Contender]]


@dataclass(frozen=True)
class Search:
    """`call` is nearest, within or box. For the last two, `k` is the mean number of hits to aim for."""

    data: Data
    call: str = "nearest"
    k: int = 10
    batch: int = 100_000
    placement: str = "anywhere"
    threads: int = 1
    moment: str = WARM

    def __str__(self) -> str:
        words = [
            f"k={self.k}" if self.call == "nearest" else f"{self.call}, about {self.k} hits",
            str(self.data),
            "one call a query" if self.batch == 1 else f"batch of {short(self.batch)}",
            self.placement,
        ]
        return ", ".join(words + ["all cores"] * (self.threads > 1) + [self.moment] * (self.moment != WARM))


def faster_than_ram(times: float) -> Target:
    return faster(times, "the best in-RAM kd-tree", ram.NAMES)


def search_row(bench: Bench, search: Search, *targets: Target, more: MorePeers | None = None) -> Row:
    return Row(str(search), lambda: measure(bench, search, more), targets)


def measure(bench: Bench, search: Search, more: MorePeers | None = None) -> Figures:
    data, batch = search.data, bench.scaled(search.batch)
    pool = max(batch, min(batch * bench.rounds, 1_000_000), bench.scaled(200_000 // data.dim))
    queries = bench.queries(data, search.placement, pool)
    reach = 0.0 if search.call == "nearest" else reach_for(bench, search, queries)
    contenders = {OURS: _ours_at_moment(bench, search, queries, reach)}
    if bench.with_peers:
        contenders |= ram_peers(bench, search, queries, reach) | (more(queries, reach) if more else {})
    with threadpool_limits(search.threads), busy_thread() if search.moment == BUSY else nullcontext():
        laps = race(contenders, batch, bench.rounds, bench.turn_seconds)
    check(search, bench.points(data), queries, reach, contenders, laps)
    figures = figures_of(laps)
    if search.call == "nearest":
        _check_distances(bench, search, queries[:20])
    else:
        figures.note = f"{np.mean([len(ids) for ids in laps[OURS].answers]):.0f} hits a query"
    if laps[OURS].batch < batch:
        figures.note += f" (too slow for the whole batch: timed on {laps[OURS].batch:,})"
    figures.extra = {"batch": search.batch}
    return figures


def figures_of(laps: dict[str, Lap]) -> Figures:
    """Return each contender's time. One that also had its queries sorted gets the better of its two."""
    peers = {
        name: min(lap.micros, laps.get(name + SORTED, lap).micros)
        for name, lap in laps.items()
        if not name.endswith(SORTED)
    }
    return Figures(peers.pop(OURS), "µs a query", peers)


def ours(db: Store, search: Search, queries: Array, reach: float = 0, **options: Any) -> Contender:
    name, workers, k = search.call, search.threads, search.k
    inputs = (queries - reach, queries + reach) if name == "box" else (queries,)
    method = getattr(db, name)
    last = k if name == "nearest" else reach

    def around(x: Array) -> Any:
        return method(x, last, workers=workers, **options)

    def between(lo: Array, hi: Array) -> Any:
        return method(lo, hi, workers=workers, **options)

    def each_ids(answer: Any) -> Any:
        return answer.ids if name == "nearest" else (found.ids for found in answer)

    if name == "box":
        return Contender(between, inputs, iter, (between, np.asarray), whole=True)
    return Contender(around, inputs, each_ids, (around, ram.SECOND), whole=True)


def _ours_at_moment(bench: Bench, search: Search, queries: Array, reach: float) -> Contender:
    data = search.data
    contender = ours(bench.store(data), search, queries, reach)

    def reopen() -> None:
        bench.close_store(data)
        fresh = ours(bench.store(data), search, queries, reach)
        contender.call, contender.single = fresh.call, fresh.single

    def commit() -> None:
        db = bench.store(data)
        db.delete(db.insert(bench.points(data)[0]))

    contender.before = {AFTER_OPEN: reopen, AFTER_COMMIT: commit}.get(search.moment)
    return contender


def as_peers_see(data: Data, points: Array) -> Array:
    """The in-RAM trees know neither the globe nor uint8."""
    if data.metric == "geo":
        return geometry.unit_vectors(points)
    return points.astype(np.float32) if data.dtype == "uint8" else points


def ram_tree(bench: Bench, search: Search, tree: Any) -> Any:
    data, leaf = search.data, ram.leaf_size(search.data.dim, search.call)
    points = bench.shared(data, "peer points", lambda: as_peers_see(data, bench.points(data)))
    return bench.shared(data, (tree, leaf), lambda: tree(points, geometry.minkowski_p(data.metric), leaf))


def ram_peers(bench: Bench, search: Search, queries: Array, reach: float) -> dict[str, Contender]:
    """Return each in-RAM tree that can answer, and for a batch, the same again with its queries sorted."""
    data, queries = search.data, as_peers_see(search.data, queries)
    if data.metric == "geo":
        reach = geometry.metres_to_chord(reach)
    size = search.k if search.call == "nearest" else reach
    peers = {}
    for tree in ram.TREES:
        if data.dim <= MOST_TREE_DIMENSIONS and tree.supports(search.call, data.dim, geometry.minkowski_p(data.metric)):
            ask = getattr(ram_tree(bench, search, tree), search.call)
            peers[tree.name] = replace(ask(queries, size, search.threads), rival=True)
            if search.batch >= LEAST_SORTED_BATCH:
                peers[tree.name + SORTED] = in_spatial_order(peers[tree.name], is_ragged=search.call != "nearest")
    return peers


def disk_peers(bench: Bench, search: Search) -> MorePeers:
    def opened(peer: Any) -> Any:
        return bench.shared(search.data, peer, lambda: peer(bench.peer_files(peer, search.data)))

    def contenders(queries: Array, half: float) -> dict[str, Contender]:
        tree = opened(Rtree)
        # Pull every node into rtree's buffer: warm for it means more than the page cache.
        tree.index.count(tree.index.bounds)
        if search.call == "nearest":
            return {"rtree": tree.nearest(queries, search.k)}
        lo, hi = queries - half, queries + half
        return {"rtree": tree.box(lo, hi), "SQLite": opened(SQLite).box(lo, hi)}

    return contenders


def reach_for(bench: Bench, search: Search, queries: Array) -> float:
    """The radius, or half a cube's edge, at which a sample of the queries averages `k` hits."""
    data = search.data
    sample = as_peers_see(data, queries[:: len(queries) // (300 if data.dim <= 3 else 20)])
    tree = ram_tree(bench, search, ram.SciPy)
    p = np.inf if search.call == "box" else tree.p
    distances = tree.tree.query(sample, min(30 * search.k, tree.tree.n), p=p, workers=CORES)[0]
    # The factor keeps the edge off the distances of lattice points, and the term off zero.
    reach = np.sort(distances, axis=None)[search.k * len(sample) - 1] * 1.0001 + 1e-6
    return float(geometry.chord_to_metres(reach) if data.metric == "geo" else reach)


def check(
    search: Search,
    points: Array,
    queries: Array,
    reach: float,
    contenders: dict[str, Contender],
    laps: dict[str, Lap],
) -> None:
    """Compare what each peer returned while it was timed with what kdstore did."""
    metric = "chebyshev" if search.call == "box" else search.data.metric
    distances = geometry.distances_in(points, queries, metric)
    scale = geometry.EARTH_RADIUS if metric == "geo" else float(np.abs(points[:1000]).max()) * points.shape[1]
    our_answers: Sequence[Any] = laps[OURS].answers
    for name in laps.keys() - {OURS}:
        # Box edges are rounded to the queries' dtype, for some libraries only.
        tolerance = scale * max(contenders[name].slack, ram.slack(queries))
        if search.call == "nearest":
            geometry.compare_neighbors(name, our_answers, laps[name].answers, distances, tolerance)
        else:
            geometry.compare_hits(
                name, our_answers, laps[name].answers, lambda *pair: distances(*pair) - reach, tolerance
            )


def _check_distances(bench: Bench, search: Search, queries: Array) -> None:
    distances = geometry.distances_in(bench.points(search.data), queries, search.data.metric)
    reported, ids = bench.store(search.data).nearest(queries, search.k)
    true = [distances(number, found) for number, found in enumerate(ids)]
    require(np.allclose(reported, true, rtol=1e-7), "nearest reports the true distances of its ids")
