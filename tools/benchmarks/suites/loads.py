"""Bulk loads, and the size of the result."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks.bench import Bench, create
from benchmarks.datasets import MILLION, TEN_MILLION, Data
from benchmarks.machine import one_core, size_on_disk
from benchmarks.peers.disk import Rtree, SQLite
from benchmarks.peers.ram import Pykdtree
from benchmarks.rows import Figures, Row, at_most, faster, require, within
from benchmarks.timing import OURS, interleave


def rows(bench: Bench) -> Iterator[Row]:
    yield Row(f"durable load, {MILLION}, one core", partial(beside_rtree, bench), (faster(6, "rtree"),))
    for data in (MILLION, TEN_MILLION):
        yield Row(
            f"durable load, {data}, all cores",
            partial(beside_pykdtree, bench, data),
            (within(1.5, "pykdtree"),),
        )
    for dtype, ceiling in (("float64", 64), ("float32", 40)):
        for data in (replace(MILLION, dtype=dtype), replace(TEN_MILLION, dtype=dtype)):
            yield Row(f"size on disk, {data}", partial(size, bench, data), (at_most(ceiling, "bytes a point"),))


def beside_rtree(bench: Bench) -> Figures:
    points = bench.points(MILLION)
    with one_core(), bench.folder() as folder:
        return race_loads(bench, MILLION, "rtree", lambda n: Rtree(folder / str(n), points).close())


def beside_pykdtree(bench: Bench, data: Data) -> Figures:
    points = bench.points(data)
    return race_loads(bench, data, "pykdtree", lambda _: Pykdtree(points, 2))


def race_loads(bench: Bench, data: Data, peer: str, build: Callable[[int], object]) -> Figures:
    points = bench.points(data)
    with bench.folder() as folder:

        def load(number: int) -> None:
            with create(folder / str(number), data) as db:
                require(db.load(points) == len(db) == len(points), "load stores every point")

        seconds = interleave({OURS: load, peer: build}, bench.rounds)
    return Figures(median(seconds[OURS]), "s", {peer: median(seconds[peer])})


def size(bench: Bench, data: Data) -> Figures:
    count = len(bench.points(data))
    # The peers' formats do not depend on the dtype.
    peers = {
        name: size_on_disk(bench.peer_files(peer, replace(data, dtype="float64"))) / count
        for name, peer in (("rtree", Rtree), ("SQLite", SQLite))
    }
    return Figures(size_on_disk(bench.store_path(data)) / count, "bytes a point", peers)
