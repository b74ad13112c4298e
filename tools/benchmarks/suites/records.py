"""Typed fields, filters, string ids and data frames."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

import kdstore
from benchmarks import filters, geocoding
from benchmarks.bench import Bench, Store, create
from benchmarks.datasets import MILLION
from benchmarks.filters import BATCH, WITH_FIELDS, eight_fields, store_with_fields, types_of
from benchmarks.machine import one_core
from benchmarks.rows import Baseline, Figures, Row, faster, require, short, within
from benchmarks.searches import Search, figures_of, ours
from benchmarks.timing import OURS, median_seconds_of, race
from kdstore.results import Array

PAYLOADS, INTEGERS, BARE = Baseline("dict payloads"), Baseline("integer ids"), Baseline("bare points")
FIELD = "even"
ONLY, ONE_OF_EIGHT = "the store's only one", "one of 8"


def rows(bench: Bench) -> Iterator[Row]:
    yield from filters.rows(bench)
    yield from geocoding.rows(bench)
    seconds = cache(partial(read_field, bench))
    for way in (ONLY, ONE_OF_EIGHT):
        yield Row(
            f"one field of 1M scattered ids, {way}",
            lambda way=way: Figures(seconds()[way] * 1000, "ms", {PAYLOADS: seconds()[PAYLOADS] * 1000}),
            (faster(20, PAYLOADS),),
        )
    for name, measure in {
        f"load, {MILLION}": load_strings,
        f"k=10, {MILLION}, batch of {short(BATCH)}": search_strings,
        f"upsert of {short(BATCH)} in {MILLION}": upsert_strings,
    }.items():
        yield Row(f"string ids: {name}", partial(measure, bench), (within(3, INTEGERS),))
    yield Row(f"load of a frame with 8 numeric fields, {MILLION}", partial(load_frame, bench), (within(2.5, BARE),))


def read_field(bench: Bench) -> dict[str, float]:
    """Return the seconds that each way takes to read one number of every record, in random order."""
    values, found = eight_fields(bench, MILLION)[FIELD], {}
    ids = bench.rng().permutation(len(values))
    with_one, with_eight = store_with_fields(bench, MILLION, FIELD), store_with_fields(bench, MILLION)
    with bench.own_store(MILLION, empty=True) as with_payloads:
        with_payloads.load(kdstore.Batch(bench.points(MILLION), payloads=[{FIELD: each} for each in values.tolist()]))
        ways = {
            ONLY: lambda: with_one.get(ids, payloads=False).fields[FIELD],
            ONE_OF_EIGHT: lambda: with_eight.get(ids, payloads=False, fields=[FIELD]).fields[FIELD],
            PAYLOADS: lambda: [payload[FIELD] for payload in with_payloads.get(ids).payloads],
        }
        steps = {name: lambda _, name=name: found.setdefault(name, []).append(ways[name]()) for name in ways}
        with one_core():
            seconds = median_seconds_of(steps, bench.rounds)
    for name, answers in found.items():
        require(np.array_equal(answers[-1], values[ids]), f"the values are right with {name}")
    return seconds


def race_loads(bench: Bench, loads: dict[str, tuple[Any, dict[str, Any]]], check: Callable[[Store], None]) -> Figures:
    """Time the load of each source into a new store with its settings, on one core. `check` gets our last store."""
    with bench.folder() as folder, one_core():

        def load(name: str, _: int) -> None:
            source, settings = loads[name]
            with create(folder / name, MILLION, **settings) as db:
                require(db.load(source) == len(db) == len(source), "load stores every point")

        def remove(name: str, _: int) -> None:
            shutil.rmtree(folder / name, ignore_errors=True)

        steps = {}
        for name in loads:
            steps |= {f"removal of {name}": partial(remove, name), name: partial(load, name)}
        seconds = median_seconds_of(steps, bench.rounds)
        with kdstore.open(folder / OURS) as db:
            check(db)
    return Figures(seconds[OURS], "s", {name: seconds[name] for name in loads if name != OURS})


def load_frame(bench: Bench) -> Figures:
    points, fields = bench.points(MILLION), eight_fields(bench, MILLION)
    frame = pd.DataFrame(dict(zip("xyz", points.T, strict=True)) | fields)

    def check(db: Store) -> None:
        stored = db.get(np.arange(len(frame))).to_pandas()
        require(stored[frame.columns].equals(frame), "the store holds the frame")

    return race_loads(bench, {OURS: (frame, {"fields": types_of(fields)}), BARE: (points, {})}, check)


def ids_by_type(bench: Bench) -> dict[str, tuple[Array, dict[str, Any]]]:
    """Return each point's random UUID as Python text, and its row number; each with the settings of its store."""

    def make() -> Array:
        noise = bench.rng().bytes(16 * len(bench.points(MILLION)))
        return np.array([str(uuid.UUID(bytes=noise[at : at + 16])) for at in range(0, len(noise), 16)], object)

    strings = bench.shared(WITH_FIELDS, "UUIDs", make)
    return {OURS: (strings, {"id_type": "str"}), INTEGERS: (np.arange(len(strings)), {})}


def load_strings(bench: Bench) -> Figures:
    points, kinds = bench.points(MILLION), ids_by_type(bench)

    def check(db: Store) -> None:
        require(np.array_equal(db.get(kinds[OURS][0][::10]).points, points[::10]), "each id has its point")

    loads = {name: (kdstore.Batch(points, ids), settings) for name, (ids, settings) in kinds.items()}
    return race_loads(bench, loads, check)


def stores_by_type(bench: Bench, stack: ExitStack) -> dict[str, Store]:
    stores = {}
    for name, (ids, settings) in ids_by_type(bench).items():
        stores[name] = stack.enter_context(create(stack.enter_context(bench.folder()), MILLION, **settings))
        stores[name].load(kdstore.Batch(bench.points(MILLION), ids))
    return stores


def require_same_neighbors(bench: Bench, found: dict[str, Any]) -> None:
    strings, count = ids_by_type(bench)[OURS][0], min(map(len, found.values()))
    same = np.array_equal(found[OURS][:count], strings[np.array(found[INTEGERS][:count])])
    require(same, "both types of id name the same neighbours")


def search_strings(bench: Bench) -> Figures:
    search = Search(MILLION, batch=BATCH)
    queries = filters.queries_for(bench, search)
    with ExitStack() as stack:
        contenders = {name: ours(db, search, queries) for name, db in stores_by_type(bench, stack).items()}
        laps = race(contenders, bench.scaled(BATCH), bench.rounds, bench.turn_seconds)
    require_same_neighbors(bench, {name: lap.answers for name, lap in laps.items()})
    return figures_of(laps)


def upsert_strings(bench: Bench) -> Figures:
    """Each commit moves other records, which are drawn at random, to random places."""
    rng, batch, kinds = bench.rng(), bench.scaled(BATCH), ids_by_type(bench)
    count = len(bench.points(MILLION))
    moves = [(rng.random((batch, 3)), rng.choice(count, batch, replace=False)) for _ in range(bench.rounds + 1)]
    with ExitStack() as stack:
        stores = stores_by_type(bench, stack)
        given = {name: [(points, ids[moved]) for points, moved in moves] for name, (ids, _) in kinds.items()}
        steps = {name: lambda number, name=name: stores[name].upsert(*given[name][number]) for name in stores}
        with one_core():
            seconds = median_seconds_of(steps, bench.rounds)
        points, moved = moves[-1]
        found = {name: db.nearest(points[:1000], 10).ids for name, db in stores.items()}
        is_moved = np.array_equal(found[INTEGERS][:, 0], moved[:1000])
        require(is_moved and len(stores[OURS]) == count, "upsert moves records, and adds none")
    require_same_neighbors(bench, found)
    micros = {name: taken / batch * 1e6 for name, taken in seconds.items()}
    return Figures(micros.pop(OURS), "µs a row", micros)
