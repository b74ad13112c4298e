"""Every other public call, on 1M labelled 3-D points with payloads. No peers: these rows watch for cliffs."""

import itertools
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import kdstore
from benchmarks.bench import Bench, Store, create, payloads_for
from benchmarks.datasets import MILLION, Data
from benchmarks.rows import Figures, Row, as_cell, require, short
from benchmarks.timing import TURN_SECONDS, timed

# Rows write to this store, so it has a key of its own.
RECORDS = Data(payloads=True, seed=-1)
BATCHES = (1, 10, 1000, 1_000_000)
# About 10 of the 1M points lie this near a query.
REACH = 0.0134


class Work(NamedTuple):
    """Arguments for one call: bare values for one record, columns for more."""

    x: Any  # new points
    stored: Any  # points that are in the store
    ids: Any  # their ids


READS: dict[str, Callable[[Store, Work], object]] = {
    "get": lambda db, work: db.get(work.ids),
    "get, payloads=False": lambda db, work: db.get(work.ids, payloads=False),
    "find": lambda db, work: db.find(work.stored),
    "count_within": lambda db, work: db.count_within(work.x, REACH),
    "count_box": lambda db, work: db.count_box(work.x - REACH, work.x + REACH),
    "within, sort=True": lambda db, work: db.within(work.x, REACH, sort=True),
    "nearest, max_distance": lambda db, work: db.nearest(work.x, 10, max_distance=REACH / 2),
    "nearest, max_checks=64": lambda db, work: db.nearest(work.x, 10, max_checks=64),
    "nearest, excluding 1,000 ids": lambda db, work: db.nearest(work.x, 10, exclude=np.arange(1000)),
    "classify": lambda db, work: db.classify(work.x),
}
WRITES: dict[str, Callable[[Store, Work], object]] = {
    "insert": lambda db, work: db.insert(work.x),
    "upsert": lambda db, work: db.upsert(work.x, work.ids),
    "update labels": lambda db, work: db.update(work.ids, labels=11),
    "delete": lambda db, work: db.delete(work.ids),
    "delete_box, 10 hits": lambda db, work: db.delete_box(work.x - 0.8 * REACH, work.x + 0.8 * REACH),
    "load into a full store": lambda db, work: db.load(work.x),
}
WRITE_BATCHES = {"delete_box, 10 hits": (1,), "load into a full store": BATCHES[1:]}


def enter(block: Any) -> None:
    with block:
        pass


WHOLE: dict[str, Callable[[Store], object]] = {
    "len": len,
    "id in db": lambda db: 7 in db,
    "info": lambda db: db.info(),
    "cells, 1,000 of them": lambda db: db.cells(1000),
    "empty snapshot": lambda db: enter(db.snapshot()),
    "empty transaction": lambda db: enter(db.transaction()),
    "pickle, unpickle and close": lambda db: pickle.loads(pickle.dumps(db)).close(),
    "iter_nearest, the first": lambda db: next(db.iter_nearest([0.5] * 3)),
    "iter_nearest, 1,000": lambda db: list(itertools.islice(db.iter_nearest([0.5] * 3), 1000)),
    "iter_box, everything": lambda db: sum(map(len, db.iter_box())),
    "iter_box, everything, payloads=False": lambda db: sum(map(len, db.iter_box(payloads=False))),
    "check": lambda db: require(not db.check(), "check finds no fault"),
    "compact": lambda db: db.compact(),
}


def rows(bench: Bench) -> Iterator[Row]:
    for name, call in (READS | WRITES).items():
        for batch in WRITE_BATCHES.get(name, BATCHES):
            size = "singly" if batch == 1 else f"batch of {short(batch)}"
            measure = partial(batches, bench, call, bench.scaled(batch), name in WRITES)
            yield Row(f"{name}, {size}", partial(as_cell, measure, name, size))
    for name, whole in WHOLE.items():
        yield Row(name, partial(on_whole_store, bench, whole))
    yield Row("open and close", partial(open_and_close, bench))
    for name in ("backup", "restore"):
        yield Row(name, partial(back_up, bench, name))


def records_path(bench: Bench) -> Path:
    """A closed store that rows read, or copy and then change."""

    def make() -> Path:
        points, path = bench.points(MILLION), bench.new_folder()
        with create(path, MILLION) as db:
            db.load(kdstore.Batch(points, labels=np.arange(len(points)) % 10, payloads=payloads_for(len(points))))
        return path

    return bench.shared(RECORDS, "path", make)


def median_seconds(calls: Iterator[Callable[[], object]]) -> float:
    """Make calls for a turn's time. One slow call is measure enough."""
    seconds: list[float] = []
    total = 0.0
    while total < TURN_SECONDS and (call := next(calls, None)):
        seconds.append(timed(call)[0])
        total += seconds[-1]
    return median(seconds)


def batches(bench: Bench, call: Callable[[Store, Work], object], batch: int, writes: bool) -> Figures:
    points, rng = bench.points(MILLION), bench.rng()
    order = rng.permutation(len(points))

    def work(first: int, size: int) -> Work:
        ids = order[first : first + size]
        columns = Work(rng.random((len(ids), 3)), points[ids], ids)
        return Work(*(column[0] for column in columns)) if size == 1 else columns

    with (
        bench.folder() as folder,
        kdstore.open(copy_of_records(bench, folder) if writes else records_path(bench)) as db,
    ):
        warm_up = min(batch, 10)
        call(db, work(0, warm_up))
        calls = (partial(call, db, work(first, batch)) for first in range(warm_up, len(points), batch)[:1000])
        return Figures(median_seconds(calls) / batch * 1e6, "µs a row")


def copy_of_records(bench: Bench, folder: Path) -> Path:
    with kdstore.open(records_path(bench)) as db:
        db.backup(folder / "copy")
    return folder / "copy"


def per_call(call: Callable[[], object]) -> Figures:
    call()
    return Figures(median_seconds(itertools.repeat(call, 1000)) * 1e6, "µs")


def on_whole_store(bench: Bench, call: Callable[[Store], object]) -> Figures:
    with kdstore.open(records_path(bench)) as db:
        return per_call(partial(call, db))


def open_and_close(bench: Bench) -> Figures:
    path = records_path(bench)
    return per_call(lambda: kdstore.open(path).close())


def back_up(bench: Bench, name: str) -> Figures:
    with bench.folder() as folder, kdstore.open(copy_of_records(bench, folder)) as db:
        if name == "restore":
            return per_call(partial(db.restore, records_path(bench)))
        numbers = itertools.count()
        return per_call(lambda: db.backup(folder / str(next(numbers))))
