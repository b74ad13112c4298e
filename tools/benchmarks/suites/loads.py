"""Bulk loads, compaction and checking, and the size of the result."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from statistics import median

import numpy as np

import kdstore
from benchmarks.bench import Bench, create
from benchmarks.datasets import MILLION, TEN_MILLION, Data
from benchmarks.machine import one_core, size_on_disk
from benchmarks.peers.disk import Rtree, SQLite
from benchmarks.peers.ram import Pykdtree
from benchmarks.rows import Baseline, Figures, Row, at_most, faster, require, within
from benchmarks.timing import OURS, interleave

LOAD = Baseline("a fresh load")
# How many times as long as a load each may take.
UPKEEP = {"check": 1, "compact": 2}


def rows(bench: Bench) -> Iterator[Row]:
    yield Row(f"durable load, {MILLION}, one core", partial(beside_rtree, bench), (faster(6, "rtree"),))
    # A load is timed once, so that every row that cites it gives the same figure.
    seconds = cache(partial(beside_pykdtree, bench))
    for data in (MILLION, TEN_MILLION):
        name = f"durable load, {data}, all cores"
        yield Row(name, lambda data=data: load_figures(seconds(data)), (within(1.5, "pykdtree"),))
    for call, times in UPKEEP.items():
        yield Row(
            f"{call}, {TEN_MILLION}",
            lambda call=call: Figures(seconds(TEN_MILLION)[call], "s", {LOAD: seconds(TEN_MILLION)[OURS]}),
            (within(times, LOAD),),
        )
    for dtype, ceiling in (("float64", 64), ("float32", 40)):
        for data in (replace(MILLION, dtype=dtype), replace(TEN_MILLION, dtype=dtype)):
            yield Row(f"size on disk, {data}", partial(size, bench, data), (at_most(ceiling, "bytes a point"),))
    yield Row("size after deleting 90% of 1M and compacting", partial(shrink, bench), (within(1.1, LOAD),))


def load_figures(seconds: dict[str, float]) -> Figures:
    return Figures(seconds[OURS], "s", {name: seconds[name] for name in seconds.keys() - {OURS, *UPKEEP}})


def beside_rtree(bench: Bench) -> Figures:
    points = bench.points(MILLION)
    with one_core(), bench.folder() as folder:
        return load_figures(race_loads(bench, MILLION, "rtree", lambda n: Rtree(folder / str(n), points).close()))


def beside_pykdtree(bench: Bench, data: Data) -> dict[str, float]:
    points = bench.points(data)
    return race_loads(bench, data, "pykdtree", lambda _: Pykdtree(points, 2))


def race_loads(bench: Bench, data: Data, peer: str, build: Callable[[int], object]) -> dict[str, float]:
    """Return the median seconds of a load, of a check and a compaction after it, and of the peer's build."""
    points = bench.points(data)
    with bench.folder() as folder:
        path = folder / "store"

        def load(_: int) -> None:
            with create(path, data) as db:
                require(db.load(points) == len(db) == len(points), "load stores every point")

        def keep_up(call: str, _: int) -> None:
            with kdstore.open(path) as db:
                require(not getattr(db, call)() and len(db) == len(points), "the store is sound and whole")

        steps = {OURS: load} | {call: partial(keep_up, call) for call in UPKEEP}
        # Were the stores kept, each load would need memory that is new to a virtual machine, and wait for its host.
        steps["removal"] = lambda _: shutil.rmtree(path)
        seconds = interleave(steps | ({peer: build} if bench.with_peers else {}), bench.rounds)
    return {name: median(taken) for name, taken in seconds.items() if name != "removal"}


def size(bench: Bench, data: Data) -> Figures:
    count = len(bench.points(data))
    # The peers' formats do not depend on the dtype.
    peers = {
        name: size_on_disk(bench.peer_files(peer, replace(data, dtype="float64"))) / count
        for name, peer in (("rtree", Rtree), ("SQLite", SQLite))
        if bench.with_peers
    }
    return Figures(size_on_disk(bench.store_path(data)) / count, "bytes a point", peers)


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
