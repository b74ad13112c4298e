"""Batches on a store with fields: without a filter, and with filters that pass much, little or nothing."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import cKDTree

import kdstore
from benchmarks import geometry
from benchmarks.bench import Bench, Store, create
from benchmarks.datasets import AUTZEN, MILLION, Data
from benchmarks.rows import Baseline, Figures, Row, Target, faster, require, short, within
from benchmarks.searches import Search, check, figures_of, ours
from benchmarks.timing import OURS, race
from kdstore.results import Array

UNFILTERED, NO_FIELDS = Baseline("unfiltered"), Baseline("a store with none")
SCAN = Data(AUTZEN.shape, first=1_000_000)
# The suite's stores are shared under this key, so that they go when it ends.
WITH_FIELDS = Data(seed=-2)
BATCH, SMALL_BATCH = 100_000, 1000
OPERATORS = {"<": operator.lt, ">": operator.gt, ">=": operator.ge, "==": operator.eq}


class Filter(NamedTuple):
    where: tuple[str, str, Any]
    target: Target
    data: Data = MILLION
    placement: str = "anywhere"


NO_SLOWER, TWICE = faster(1, UNFILTERED), within(2, UNFILTERED)
FILTERS = {
    "half pass at random": Filter(("lot", "<", 50), TWICE),
    "1% pass at random": Filter(("lot", "<", 1), within(10, UNFILTERED)),
    "nothing passes a bound outside the field's range": Filter(("lot", ">", 1000), NO_SLOWER),
    "nothing has a value inside the field's range": Filter(("even", "==", 1_000_001), NO_SLOWER),
    "half pass by a field that equals x": Filter(("east", "<", 0.5), TWICE),
    "1% pass by a field that equals x": Filter(("east", "<", 0.01), TWICE),
    "the later half pass, by order of arrival": Filter(("arrival", ">=", 500_000), TWICE, SCAN, "scattered"),
    "the last 10% pass, by order of arrival": Filter(("arrival", ">=", 900_000), TWICE, SCAN, "scattered"),
}


def rows(bench: Bench) -> Iterator[Row]:
    name = f"k=10, {MILLION} with 8 fields, batch of {short(BATCH)}, no filter"
    yield Row(name, partial(unfiltered, bench), (within(1.25, NO_FIELDS),))
    for batch in (BATCH, SMALL_BATCH):
        for text, filter in FILTERS.items():
            search = Search(filter.data, batch=batch, placement=filter.placement)
            measure = partial(filtered, bench if batch == BATCH else bench.in_short_turns(), search, filter.where)
            yield Row(f"{search}, {text}", measure, (filter.target,) * (batch == BATCH))


def eight_fields(bench: Bench, data: Data) -> dict[str, Array]:
    """Return numeric columns for the points, 45 bytes a record in all."""

    def make() -> dict[str, Array]:
        points, rng = bench.points(data), np.random.default_rng([bench.seed, 2])
        count = len(points)
        return {
            "lot": (rng.permutation(count) % 100).astype(np.int32),
            "even": 2 * rng.integers(1_000_000, size=count),
            "east": points[:, 0].copy(),
            # It counts to a million at any --scale, so that a bound passes the same share.
            "arrival": np.arange(count) * 1_000_000 // count,
            "price": rng.random(count),
            "speed": rng.random(count, np.float32),
            "height": rng.random(count, np.float32),
            "seats": rng.integers(2, 9, count, np.uint8),
        }

    return bench.shared(WITH_FIELDS, (data, "fields"), make)


def types_of(fields: dict[str, Array]) -> dict[str, str]:
    return {name: values.dtype.name for name, values in fields.items()}


def store_with_fields(bench: Bench, data: Data, only: str | None = None) -> Store:
    """Return a shared store with the eight fields, or with `only` that one. Its ids are row numbers."""

    def make() -> Store:
        fields = {name: values for name, values in eight_fields(bench, data).items() if only in (None, name)}
        db = create(bench.new_folder(), data, fields=types_of(fields))
        db.load(kdstore.Batch(bench.points(data), fields=fields))
        return db

    return bench.shared(WITH_FIELDS, (data, "store", only), make)


def queries_for(bench: Bench, search: Search) -> Array:
    return bench.queries(search.data, search.placement, bench.scaled(3 * BATCH))


def unfiltered(bench: Bench) -> Figures:
    search = Search(MILLION, batch=BATCH)
    queries, stores = queries_for(bench, search), {OURS: store_with_fields(bench, MILLION)}
    stores[NO_FIELDS] = bench.store(MILLION)
    contenders = {name: ours(db, search, queries) for name, db in stores.items()}
    laps = race(contenders, bench.scaled(BATCH), bench.rounds, bench.turn_seconds)
    check(search, bench.points(MILLION), queries, 0, contenders, laps)
    return figures_of(laps)


def filtered(bench: Bench, search: Search, where: tuple[str, str, Any]) -> Figures:
    data, batch, (field, op, value) = search.data, bench.scaled(search.batch), where
    db, points, queries = store_with_fields(bench, data), bench.points(data), queries_for(bench, search)
    contenders = {OURS: ours(db, search, queries, where=where), UNFILTERED: ours(db, search, queries)}
    laps = race(contenders, batch, bench.rounds, bench.turn_seconds)
    passes, found = OPERATORS[op](eight_fields(bench, data)[field], value), np.array(laps[OURS].answers)
    if passes.any():
        require((found >= 0).all() and passes[found].all(), "every neighbour passes the filter")
        tree = cKDTree(points[passes], 32, balanced_tree=False)
        expected = np.flatnonzero(passes)[tree.query(queries[: len(found)], search.k)[1]]
        distances, tolerance = geometry.distances_in(points, queries, data.metric), 1e-12 * np.abs(points).max()
        geometry.compare_neighbors("SciPy on those that pass", found, expected, distances, tolerance)
    else:
        require((found == -1).all(), "nothing is found")
    figures = figures_of(laps)
    if laps[OURS].batch < batch:
        figures.note = f"too slow for the whole batch: timed on {laps[OURS].batch:,}"
    return figures
