"""Inserts, moves and deletes, each commit durable."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import cache, partial
from statistics import mean, median
from typing import Any

import numpy as np

import kdstore
from benchmarks import geometry
from benchmarks.bench import Bench, Store, create
from benchmarks.datasets import MILLION, TEN_MILLION
from benchmarks.machine import PAGE, io_bytes
from benchmarks.peers.disk import BareLmdb, Rtree, SQLite
from benchmarks.rows import Baseline, Figures, Row, faster, require, within
from benchmarks.searches import Search, figures_of, ours
from benchmarks.suites import window
from benchmarks.timing import OURS, interleave, race, timed
from kdstore.results import Array

BARE, FRESH, PLAIN, SMALLER = map(Baseline, ("bare LMDB commit", "a fresh store", "plain records", "1M points"))
CHANGES = ("inserts", "moves", "deletes")


def rows(bench: Bench) -> Iterator[Row]:
    for change, times in zip(CHANGES, (3, 2.5, 2.5), strict=True):
        measure = partial(beside_sqlite, bench, change, 1000, 20)
        yield Row(f"{change}, 1,000 a commit", measure, (faster(times, "SQLite"),))
    large = partial(beside_sqlite, bench, "inserts", bench.scaled(100_000), 2)
    yield Row("inserts, 100,000 a commit", large, (faster(10, "SQLite"),))
    yield Row("one insert a commit", partial(beside_sqlite, bench, "inserts", 1, 300), (faster(0.6, "SQLite"),))
    yield Row("single inserts in one transaction", partial(insert_loop, bench), (faster(1, "rtree"),))
    yield Row("one k=10 query after each commit", partial(query_after_commit, bench), (faster(4, "rtree"),))
    for name, arrive in (("every point was replaced", replace_all), ("sorted arrival", arrive_sorted)):
        yield Row(f"k=10 after {name}", partial(aged, bench, arrive), (within(1.3, FRESH),))
    yield from window.window_rows(bench, 100_000)
    yield Row("inserts, 1,000 a commit, at 10M points", partial(at_ten_million, bench), (within(2, SMALLER),))
    heavy = cache(partial(heavy_records, bench))
    for change in CHANGES:
        yield Row(f"{change}, 1,000 a commit, random 63-bit ids and 1 KB payloads", lambda c=change: heavy()[c])


def changes(kind: str, count: int, size: int, commits: int, rng: np.random.Generator) -> list[tuple[Array, Array]]:
    """Points and ids for a warm-up and that many commits to a store of `count` records."""
    sizes = [min(size, 1000)] + [size] * commits
    ids = count + np.arange(sum(sizes)) if kind == "inserts" else rng.permutation(count)[: sum(sizes)]
    return [(rng.random((len(part), 3)), part) for part in np.split(ids, np.cumsum(sizes)[:-1])]


def apply(index: Any, kind: str, points: Array, ids: Array, **options: Any) -> None:
    if kind == "inserts":
        index.insert(points, ids, **options)
    elif kind == "moves":
        index.upsert(points, ids)
    else:
        index.delete(ids)


def per_point(seconds: dict[str, list[float]], size: int) -> Figures:
    """Means, since rebuilds and checkpoints are part of the cost."""
    micros = {name: mean(taken) / size * 1e6 for name, taken in seconds.items()}
    return Figures(micros.pop(OURS), "µs a point", micros)


def beside_sqlite(bench: Bench, kind: str, size: int, commits: int) -> Figures:
    count = len(bench.points(MILLION))
    plan = changes(kind, count, size, min(commits, max(count // size // 2, 1)), bench.rng())
    if not bench.with_peers:
        with bench.own_store(MILLION) as db:
            return per_point(interleave({OURS: _step(db, kind, plan)}, len(plan) - 1), size)
    # Bytes written so far, noted just before and just after each of our commits.
    written: list[int] = []
    with (
        bench.own_store(MILLION) as db,
        bench.folder() as folder,
        closing(SQLite(shutil.copytree(bench.peer_files(SQLite, MILLION), folder / "sqlite"))) as sqlite,
        closing(BareLmdb(folder / "bare", db.info()["bytes"] // PAGE)) as bare,
    ):
        os.sync()  # Or SQLite's first checkpoint would pay for the copy.
        steps = {
            "before": lambda _: written.append(io_bytes("wchar")),
            OURS: lambda n: apply(db, kind, *plan[n]),
            "after": lambda _: written.append(io_bytes("wchar")),
            BARE: lambda _: bare.commit((written[-1] - written[-2]) // PAGE),
            "SQLite": lambda n: apply(sqlite, kind, *plan[n]),
        }
        seconds = interleave(steps, len(plan) - 1)
        same_contents(db, sqlite, plan[-1][0])
    figures = per_point({name: seconds[name] for name in (OURS, "SQLite", BARE)}, size)
    figures.note = f"{np.diff(written)[2::2].mean() / PAGE:,.0f} pages a commit"
    return figures


def same_contents(db: Store, sqlite: SQLite, centres: Array) -> None:
    require(len(db) == len(sqlite), "kdstore and SQLite hold as many records")
    centres, half = centres[:100], 0.03
    peer = sqlite.box(centres - half, centres + half)

    def from_edge(number: int, ids: Array) -> Array:
        return np.abs(db.get(ids).points - centres[number]).max(axis=1) - half

    found = db.box(centres - half, centres + half)
    geometry.compare_hits("SQLite", found, peer.call(*peer.inputs), from_edge, peer.slack)


@contextmanager
def store_and_rtree(bench: Bench, capacity: int) -> Iterator[tuple[Store, Rtree | None]]:
    with (
        bench.own_store(MILLION) as db,
        bench.folder() as folder,
        closing(Rtree(folder, bench.points(MILLION), capacity)) if bench.with_peers else nullcontext() as rtree,
    ):
        yield db, rtree


def insert_loop(bench: Bench) -> Figures:
    size = bench.scaled(20_000)
    plan = changes("inserts", len(bench.points(MILLION)), size, bench.rounds, bench.rng())
    with store_and_rtree(bench, 16) as (db, rtree):

        def loop(number: int) -> None:
            points, ids = plan[number]
            with db.transaction() as tx:
                for point, id in zip(points, ids.tolist(), strict=True):
                    tx.insert(point, id)

        peers = {"rtree": lambda n: rtree.insert(*plan[n])} if rtree else {}
        seconds = interleave({OURS: loop} | peers, bench.rounds)
        require(not rtree or len(db) == len(rtree.index), "kdstore and rtree hold as many records")
    figures = per_point(seconds, size)
    figures.note = f"{size:,} a transaction, its commit included"
    return figures


def query_after_commit(bench: Bench) -> Figures:
    rng, seconds = bench.rng(), {OURS: [], "rtree": []}
    with store_and_rtree(bench, 32) as (db, rtree):
        for point, id in changes("inserts", len(db), 1, 300, rng):
            query = rng.random(3)
            db.insert(point, id)
            taken, found = timed(db.nearest, query, 10)
            seconds[OURS].append(taken)
            if not rtree:
                continue
            rtree.insert(point, id)
            taken, expected = timed(lambda x: list(rtree.index.nearest(x, 10)), query.tolist())
            seconds["rtree"].append(taken)
            require(set(found.ids.tolist()) == set(expected), f"kdstore and rtree agree at {query}")
    micros = {name: median(taken) * 1e6 for name, taken in seconds.items() if taken}
    return Figures(micros.pop(OURS), "µs a query", micros)


def replace_all(db: Store, points: Array, rng: np.random.Generator) -> None:
    """Start from other points, then swap a fiftieth of them at a time for the wanted ones."""
    count = len(points)
    db.load(kdstore.Batch(rng.random(points.shape), count + np.arange(count)))
    for ids in np.array_split(rng.permutation(count), 50):
        with db.transaction() as tx:
            tx.delete(count + ids)
            tx.insert(points[ids], ids)


def arrive_sorted(db: Store, points: Array, rng: np.random.Generator) -> None:
    for ids in np.array_split(np.argsort(points[:, 0]), len(points) // 1000):
        db.insert(points[ids], ids)


def aged(bench: Bench, arrive: Callable[[Store, Array, np.random.Generator], None]) -> Figures:
    search = Search(MILLION)
    batch = bench.scaled(search.batch)
    queries = bench.queries(MILLION, "anywhere", batch * bench.rounds)
    with bench.own_store(MILLION, empty=True) as db:
        arrive(db, bench.points(MILLION), bench.rng())
        stores = {OURS: db, FRESH: bench.store(MILLION)}
        laps = race({name: ours(store, search, queries) for name, store in stores.items()}, batch, bench.rounds)
        depths = f"depth {db.info()['depth']}, fresh {stores[FRESH].info()['depth']}"
    require(np.array_equal(laps[OURS].answers, laps[FRESH].answers), "both stores give the same neighbours")
    figures = figures_of(laps)
    figures.note = depths
    return figures


def at_ten_million(bench: Bench) -> Figures:
    with bench.own_store(TEN_MILLION) as large, bench.own_store(MILLION) as small:
        steps = {
            name: _step(db, "inserts", changes("inserts", len(db), 1000, 20, bench.rng()))
            for name, db in ((OURS, large), (SMALLER, small))
        }
        return per_point(interleave(steps, 20), 1000)


def heavy_records(bench: Bench) -> dict[str, Figures]:
    """All three kinds of change at once, since the store is slow to make."""
    points, rng = bench.points(MILLION), bench.rng()
    count, commits = len(points), min(20, len(points) // 2000)
    random_ids = rng.integers(2**63, size=count + 1000 * (commits + 1))
    payloads = [rng.bytes(1024) for _ in range(1000)]
    figures = {}
    with bench.folder() as path, create(path, MILLION) as heavy, bench.own_store(MILLION) as plain:
        heavy.load(
            kdstore.Batch(points[rows], random_ids[rows], payloads=[payloads[row % 1000] for row in rows])
            for rows in np.array_split(np.arange(count), 20)
        )
        for kind in CHANGES:
            plan = changes(kind, count, 1000, commits, rng)
            renamed = [(new, random_ids[ids]) for new, ids in plan]
            steps = {OURS: _step(heavy, kind, renamed, payloads=payloads), PLAIN: _step(plain, kind, plan)}
            figures[kind] = per_point(interleave(steps, commits), 1000)
            require(len(heavy) == len(plain), "both stores hold as many records")
    return figures


def _step(db: Store, kind: str, plan: list[tuple[Array, Array]], **options: Any) -> Callable[[int], None]:
    return lambda number: apply(db, kind, *plan[number], **options)
