"""One query a call: beside the peers, and with options and other forms of input beside the plain call."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

import kdstore
from benchmarks.bench import Bench, Store, create, payloads_for
from benchmarks.datasets import MILLION, Data
from benchmarks.rows import Baseline, Figures, Row, faster, require, within
from benchmarks.searches import Search, disk_peers, faster_than_ram, figures_of, search_row
from benchmarks.timing import OURS, Contender, race
from kdstore.results import Array

PLANE = Data(count=300_000, dim=2)
PLAIN = Baseline("the plain call")
K, LABELS = 5, 3
# The points are spread over a square this wide, so that whole numbers make queries as good as any.
WIDTH = 10_000
# About K of the 300,000 points lie this near a query.
REACH = 23.0
EXCLUDED = [3, 7]
CHECKED = 20


class Variant(NamedTuple):
    """A way to make the call. `form` turns a list of two ints into the query."""

    call: Callable[[Store, Any], Any] = lambda db, x: db.nearest(x, K)
    form: Callable[[list[int]], Any] = partial(np.array, dtype=float)
    # Given every record's id and distance, which of them count.
    counts: Callable[[Array, Array], Array] = lambda ids, distances: ids >= 0
    payloads: bool = False
    most_times_plain: float = 1.5


GET = Variant(lambda db, x: db.get(db.nearest(x, K).ids), most_times_plain=3)
VARIANTS = {
    "with max_distance": Variant(lambda db, x: db.nearest(x, K, max_distance=REACH), counts=lambda _, d: d <= REACH),
    f"with one of {LABELS} labels": Variant(
        lambda db, x: db.nearest(x, K, labels=1), counts=lambda ids, _: ids % LABELS == 1
    ),
    f"excluding {len(EXCLUDED)} ids": Variant(
        lambda db, x: db.nearest(x, K, exclude=EXCLUDED), counts=lambda ids, _: ~np.isin(ids, EXCLUDED)
    ),
    "given a list of ints": Variant(form=list),
    "given a tuple of ints": Variant(form=tuple),
    "given a list of an int and a float": Variant(form=lambda x: [x[0], float(x[1])]),
    "given a tuple of NumPy numbers": Variant(form=lambda x: (np.int64(x[0]), np.float32(x[1]))),
    "and get of its ids": GET,
    "and get of its ids, with payloads": GET._replace(payloads=True),
}


def rows(bench: Bench) -> Iterator[Row]:
    search = Search(MILLION, batch=1)
    yield search_row(bench, search, faster_than_ram(2), faster(15, "rtree"), more=disk_peers(bench, search))
    yield search_row(bench, Search(PLANE, k=K, batch=1), faster_than_ram(1))
    for name, variant in VARIANTS.items():
        measure = partial(beside_plain, bench.in_short_turns(), variant)
        yield Row(f"k={K}, {PLANE}, one call {name}", measure, (within(variant.most_times_plain, PLAIN),))


def labelled_store(bench: Bench, points: Array, payloads: bool) -> Store:
    def make() -> Store:
        db, count = create(bench.new_folder(), PLANE), len(points)
        labels = np.arange(count) % LABELS
        db.load(kdstore.Batch(points, labels=labels, payloads=payloads_for(count) if payloads else None))
        return db

    return bench.shared(PLANE, ("labelled store", payloads), make)


def beside_plain(bench: Bench, variant: Variant) -> Figures:
    points = bench.points(PLANE) * WIDTH
    db = labelled_store(bench, points, variant.payloads)
    queries = bench.rng().integers(WIDTH, size=(bench.scaled(30_000), 2)).tolist()

    def contender(way: Variant) -> Contender:
        call = partial(way.call, db)
        return Contender(call, ([way.form(x) for x in queries],), iter, single=(call, attrgetter("ids")))

    laps = race({OURS: contender(variant), PLAIN: contender(Variant())}, 1, bench.rounds, bench.turn_seconds)
    for query, found in zip(queries[:CHECKED], laps[OURS].answers, strict=False):
        distances = np.hypot(*(points - query).T)
        ids = np.flatnonzero(variant.counts(np.arange(len(points)), distances))
        least = np.sort(distances[ids])[:K]
        require(np.array_equal(distances[found], least), f"the answer at {query} equals a scan")
    return figures_of(laps)
