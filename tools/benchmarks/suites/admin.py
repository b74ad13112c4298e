"""Compaction and checking."""

from collections.abc import Iterator
from functools import cache, partial
from statistics import median

import numpy as np

import kdstore
from benchmarks.bench import Bench, create
from benchmarks.datasets import MILLION, TEN_MILLION
from benchmarks.machine import size_on_disk
from benchmarks.rows import Figures, Row, require, within
from benchmarks.timing import timed

LOAD = "a fresh load"


def rows(bench: Bench) -> Iterator[Row]:
    yield Row("size after deleting 90% of 1M and compacting", partial(shrink, bench), (within(1.1, LOAD),))
    seconds = cache(partial(load_check_compact, bench))
    for call, times in (("compact", 2), ("check", 1)):
        yield Row(
            f"{call}, {TEN_MILLION}",
            lambda call=call: Figures(seconds()[call], "s", {LOAD: seconds()["load"]}),
            (within(times, LOAD),),
        )


def shrink(bench: Bench) -> Figures:
    points = bench.points(MILLION)
    kept, dropped = np.split(bench.rng().permutation(len(points)), [len(points) // 10])
    kept.sort()
    with bench.folder() as folder:
        with create(folder / "old", MILLION) as old, create(folder / "new", MILLION) as new:
            old.load(points)
            old.delete(dropped)
            old.compact()
            new.load(kdstore.Batch(points[kept], kept))
            same = np.array_equal(old.nearest(points[:1000], 10).ids, new.nearest(points[:1000], 10).ids)
            require(same and len(old) == len(new), "the compacted store answers as the fresh one")
        return Figures(size_on_disk(folder / "old") / 2**20, "MiB", {LOAD: size_on_disk(folder / "new") / 2**20})


def load_check_compact(bench: Bench) -> dict[str, float]:
    def once(points: np.ndarray) -> tuple[float, float, float]:
        with bench.folder() as path, create(path, TEN_MILLION) as db:
            loading, _ = timed(db.load, points)
            checking, faults = timed(db.check)
            compacting, _ = timed(db.compact)
            require(not faults and len(db) == len(points), "the store is sound and whole")
            return loading, checking, compacting

    points = bench.points(TEN_MILLION)
    once(points[:100_000])
    taken = zip(*(once(points) for _ in range(bench.rounds)), strict=True)
    return dict(zip(("load", "check", "compact"), map(median, taken), strict=True))
