"""A tracker of 50,000 vehicles: single durable updates from many threads, and searches while they land."""

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache, partial
from statistics import mean
from typing import Any

import numpy as np

import kdstore
from benchmarks.bench import Bench, Store
from benchmarks.fleet import FIELDS, MATCHING_SHARE, WHERE, Fleet, K, Update
from benchmarks.peers import redis
from benchmarks.peers.disk import SQLiteFleet
from benchmarks.rows import Figures, Row, Target, faster
from benchmarks.timing import OURS, interleave, timed

VEHICLES, THREADS, RATE = 50_000, 32, 15_000
REDIS, SQLITE = redis.NAME, "SQLite"
LOCKED, APART = SQLITES = "SQLite with one locked connection", "SQLite with a connection a thread"
LOAD_SECONDS, TICK_SECONDS = 2.0, 0.01
# A reader that never paused would make most of its queries in the quiet moments.
PAUSE_SECONDS = 0.001
# With so many matches in Redis' first circle on average, fewer than 1% of searches need a second.
EXPECTED_MATCHES = 12
CHECKED = 200

Move = Callable[[Update], object]


def rows(bench: Bench) -> Iterator[Row]:
    name = f"{THREADS} threads, one blocking upsert each time"
    yield Row(f"{name}, beside SQLite", partial(blocking, bench, SQLITE), (faster(3, SQLITE, SQLITES),))
    yield Row(f"{name}, beside Redis", partial(blocking, bench, REDIS), (Target("ahead of Redis", 1, (REDIS,)),))
    name = "single upserts through writer()"
    yield Row(name, partial(queued, bench, False), (faster(2, "pipelined Redis", (REDIS,)),))
    yield Row(f"{name}, string ids and three fields", partial(queued, bench, True), (faster(1, REDIS),))
    for change in ("upserts", "deletes"):
        yield Row(f"single {change} in a transaction", partial(in_transaction, bench, change), (faster(1, SQLITE),))
    figures = cache(partial(under_load, bench))
    for percent in (50, 99):
        name = f"filtered k={K} in another process, under {RATE:,} updates a second, p{percent}"
        yield Row(name, lambda percent=percent: figures()[percent], (faster(3, REDIS),))


class Sides(ExitStack):
    """A new fleet in kdstore, and in the peers that are asked for. At the end, each must hold its last state."""

    def __init__(self, bench: Bench, has_fields: bool = False) -> None:
        super().__init__()
        self._bench, self.fleet = bench, Fleet(bench.scaled(VEHICLES), has_fields, bench.rng())
        self._checks: list[Callable[[], None]] = []

    def store(self) -> Store:
        fleet = self.fleet
        settings = {"id_type": "str", "fields": FIELDS} if fleet.has_fields else {}
        db = self.enter_context(kdstore.open(self._folder(), metric="geo", **settings))
        ids, points, fields = zip(*fleet.first, strict=True)
        columns = {name: [each[name] for each in fields] for name in FIELDS} if fleet.has_fields else None
        db.load(kdstore.Batch(np.array(points), list(ids), fields=columns))

        def check() -> None:
            batch = db.get(list(fleet.state))
            values = zip(*(batch.fields[name].tolist() for name in db.fields), strict=True)
            fleet.require_state(OURS, len(db), batch.points, [dict(zip(db.fields, v, strict=True)) for v in values])

        self._checks.append(check)
        return db

    def redis(self) -> tuple[Any, str]:
        """Return a client, and the server's socket."""
        socket = self.enter_context(redis.server(self._folder()))
        client = self.enter_context(redis.connect(socket))
        redis.move_all(client, self.fleet.first)
        self._checks.append(partial(redis.require_state, client, self.fleet))
        return client, socket

    def sqlite(self) -> SQLiteFleet:
        sqlite = self.enter_context(closing(SQLiteFleet(self._folder(), self.fleet.first)))
        self._checks.append(partial(sqlite.require_state, self.fleet))
        return sqlite

    def verify(self) -> None:
        for check in self._checks:
            check()

    def _folder(self) -> Any:
        return self.enter_context(self._bench.folder())


def per_update(bench: Bench, steps: dict[str, Callable[[int], object]], size: int, note: str = "") -> Figures:
    micros = {name: mean(taken) / size * 1e6 for name, taken in interleave(steps, bench.rounds).items()}
    ours = micros.pop(OURS)
    return Figures(ours, "µs an update", micros, "; ".join(filter(None, [f"{1e6 / ours:,.0f} a second", note])))


def blocking(bench: Bench, peer: str) -> Figures:
    """Each vehicle belongs to one thread, so that the last state is known."""
    size, note = bench.scaled(5000 if peer == SQLITE else 10_000), ""
    with Sides(bench) as sides, ThreadPoolExecutor(THREADS) as pool:
        movers: dict[str, list[Move]] = {}
        if bench.with_peers and peer == REDIS:
            client, socket = sides.redis()
            movers[REDIS] = [partial(redis.move, sides.enter_context(redis.connect(socket))) for _ in range(THREADS)]
            note = redis.versions(client)
        elif bench.with_peers:
            shared, apart, lock = sides.sqlite(), sides.sqlite(), threading.Lock()

            def move_in_turn(update: Update) -> None:
                with lock:
                    shared.move(update)

            movers[LOCKED] = [move_in_turn] * THREADS
            movers[APART] = [sides.enter_context(closing(SQLiteFleet(apart.folder))).move for _ in range(THREADS)]
        db = sides.store()
        movers[OURS] = [lambda update: db.upsert(update.point, update.id)] * THREADS
        plan = [
            [[update for update in updates if update.id % THREADS == thread] for thread in range(THREADS)]
            for updates in map(sides.fleet.moves, [size] * (bench.rounds + 1))
        ]

        def step(name: str, number: int) -> None:
            list(pool.map(lambda move, updates: list(map(move, updates)), movers[name], plan[number]))

        figures = per_update(bench, {name: partial(step, name) for name in movers}, size, note)
        sides.verify()
    return figures


def queue(writer: Any, updates: list[Update]) -> None:
    for id, point, fields in updates:
        writer.upsert(point, id, fields=fields)


def queued(bench: Bench, has_fields: bool) -> Figures:
    """A turn is longer than the writer's queue, and ends when its last write is durable."""
    size, note = bench.scaled(100_000), ""
    with Sides(bench, has_fields) as sides:
        client = sides.redis()[0] if bench.with_peers else None
        db = sides.store()

        def write(updates: list[Update]) -> None:
            with db.writer() as writer:
                queue(writer, updates)

        seconds = {}
        for pipeline in redis.PIPELINES:
            write(updates := sides.fleet.moves(bench.scaled(max(redis.PIPELINES))))
            if client:
                seconds[pipeline] = timed(redis.move_all, client, updates, pipeline)[0]
        plan = [sides.fleet.moves(count) for count in [1] + [size] * bench.rounds]  # both are warm already
        steps = {OURS: lambda number: write(plan[number])}
        if client:
            best = min(seconds, key=seconds.__getitem__)
            steps[REDIS] = lambda number: redis.move_all(client, plan[number], best)
            note = f"Redis in pipelines of {best:,}"
        figures = per_update(bench, steps, size, note)
        sides.verify()
    return figures


def in_transaction(bench: Bench, change: str) -> Figures:
    with Sides(bench) as sides:
        db, fleet = sides.store(), sides.fleet
        size = len(fleet.state) // max(10, 2 * (bench.rounds + 1))
        plan = [(fleet.moves if change == "upserts" else fleet.departures)(size) for _ in range(bench.rounds + 1)]

        def with_kdstore(number: int) -> None:
            with db.transaction() as tx:
                if change == "upserts":
                    for id, point, _ in plan[number]:
                        tx.upsert(point, id)
                else:
                    for id in plan[number]:
                        tx.delete(id)

        steps = {OURS: with_kdstore}
        if bench.with_peers:
            sqlite = sides.sqlite()
            make = sqlite.move if change == "upserts" else sqlite.delete
            steps[SQLITE] = lambda number: sqlite.in_transaction(make, plan[number])
        figures = per_update(bench, steps, size, f"{size:,} a transaction, its commit included")
        sides.verify()
    return figures


def under_load(bench: Bench) -> dict[int, Figures]:
    """Return the figures of each percentile. The sides take turns, and get the same updates at the same pace."""
    count = bench.scaled(int(RATE * LOAD_SECONDS), RATE // 5)
    spawn = multiprocessing.get_context("spawn")
    with Sides(bench, has_fields=True) as sides, ProcessPoolExecutor(1, spawn) as reader:
        fleet, loads, searchers = sides.fleet, {}, {}
        if bench.with_peers:
            client, socket = sides.redis()
            loads[REDIS] = partial(pace, partial(redis.move_all, client), lambda: None)
            searchers[REDIS] = redis.searcher, socket, fleet.radius_holding(EXPECTED_MATCHES / MATCHING_SHARE)
        db = sides.store()
        writer = sides.enter_context(db.writer())
        loads[OURS], searchers[OURS] = partial(pace, partial(queue, writer), writer.flush), (searcher, str(db.path))
        micros, rates = ({name: [] for name in loads} for _ in range(2))
        checked = fleet.places(CHECKED)
        for number in range(bench.rounds + 1):
            updates = fleet.moves(count if number else RATE // 5)
            queries = fleet.places(int(LOAD_SECONDS / PAUSE_SECONDS))
            for name, load in loads.items():
                reader.submit(answer, searchers[name], checked).result()  # so that it is ready at once
                reading = reader.submit(time_searches, searchers[name], queries, len(updates) / RATE)
                rate, taken = load(updates), reading.result()
                if number:
                    rates[name].append(rate)
                    micros[name] += taken
        for name in loads:
            fleet.require_nearest(name, checked, reader.submit(answer, searchers[name], checked).result())
        sides.verify()
    note = "updates a second: " + ", ".join(f"{name} {mean(rates[name]):,.0f}" for name in reversed(rates))
    unmet = "kdstore fell behind the updates" if mean(rates[OURS]) < 0.95 * RATE else ""
    figures = {}
    for percent in (50, 99):
        each = {name: float(np.percentile(taken, percent)) for name, taken in micros.items()}
        figures[percent] = Figures(each.pop(OURS), "µs a query", each, note, unmet)
    return figures


def pace(send: Callable[[list[Update]], object], flush: Callable[[], object], updates: list[Update]) -> float:
    """At each tick, send the updates that are due. Returns how many a second became durable."""
    start, sent = time.perf_counter(), 0
    while sent < len(updates):
        time.sleep(TICK_SECONDS - (time.perf_counter() - start) % TICK_SECONDS)
        due = int((time.perf_counter() - start) * RATE)
        send(updates[sent:due])
        sent = due
    flush()
    return len(updates) / (time.perf_counter() - start)


# The rest runs in the reader's process. A search is named by the function that makes it, and its arguments.


def searcher(path: str) -> Callable[[list[float]], Any]:
    db = kdstore.open(path, readonly=True)
    return lambda query: db.nearest(query, K, where=WHERE).ids


@cache
def search_of(make: Callable[..., Any], *arguments: Any) -> Callable[[list[float]], Any]:
    return make(*arguments)


def answer(named: tuple[Any, ...], queries: list[list[float]]) -> list[list[str]]:
    return [list(search_of(*named)(query)) for query in queries]


def time_searches(named: tuple[Any, ...], queries: list[list[float]], seconds: float) -> list[float]:
    """Return the microseconds of each search that begins in that time."""
    search, micros, end = search_of(*named), [], time.perf_counter() + seconds
    time.sleep(TICK_SECONDS)  # until the first updates are sent
    for query in queries:
        if time.perf_counter() > end:
            break
        micros.append(timed(search, query)[0] * 1e6)
        time.sleep(PAUSE_SECONDS)
    return micros
