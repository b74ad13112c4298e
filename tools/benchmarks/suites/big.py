"""100M points under a memory cap, and cold queries."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import kdstore
from benchmarks.bench import Bench
from benchmarks.datasets import TEN_MILLION, Data
from benchmarks.machine import KDSTORE, io_bytes, make_cold, make_warm, run, size_on_disk
from benchmarks.peers.disk import Rtree, SQLite
from benchmarks.rows import Figures, Row, at_most, faster, require
from benchmarks.searches import Search, check, figures_of, ours
from benchmarks.stream import QUESTIONS
from benchmarks.streamed import Streamed, compile_kernels, memory_figures, random_queries, read_since
from benchmarks.timing import OURS, Contender, Lap, timed

BIG = Data(count=100_000_000)
GIB = 2**30
SQLITES = ("SQLite", "SQLite without mmap")
COLD_BATCH = 200


def rows(bench: Bench) -> Iterator[Row]:
    yield Row("cold k=10 at 10M points", partial(cold, bench, "nearest"), (faster(3, "rtree"),))
    yield Row(
        "cold boxes at 10M points",
        partial(cold, bench, "box"),
        (faster(3, "rtree"), faster(3, "SQLite", SQLITES)),
    )
    loaded = cache(partial(load, bench))
    capped = (at_most(1024, "MiB"),)
    yield Row("load 100M from a generator: peak private memory", lambda: loaded()[1], capped)
    yield Row("load 100M from a generator: time", lambda: loaded()[2], (at_most(0.5, "µs a point"),))
    yield Row(
        "load 100M from a generator: time a point, over that for a tenth as many",
        lambda: loaded()[3],
        (at_most(1.5, "times"),),
    )
    yield Row(
        "cold k=10 at 100M, branch pages warm",
        lambda: bytes_read(bench, loaded()[0]),
        (at_most(32, "KB read"),),
    )
    for call in ("check", "compact"):
        yield Row(f"{call} 100M: peak private memory", lambda c=call: memory_figures(*loaded()[0].call(c)), capped)
    yield Row("export 100M to .npy: peak private memory", lambda: export(bench, loaded()[0]), capped)
    for question in QUESTIONS:
        asked = cache(lambda q=question: ask(bench, loaded()[0], q))
        yield Row(f"{question} of 100M: peak private memory", lambda a=asked: a()[0], (at_most(2048, "MiB"),))
        name = f"{question} of 100M: time a point, over that for a tenth as many"
        yield Row(name, lambda a=asked: a()[1], (at_most(1.5, "times"),))


def load(bench: Bench) -> tuple[Streamed, Figures, Figures, Figures]:
    """The store, and the figures for the memory, the time and the scaling of its load."""
    compile_kernels(bench, "float64")
    with bench.folder() as path:
        small = Streamed(path, bench.scaled(10_000_000), "float64", "512MiB", GIB)
        small_pace = small.call("load")[0] / small.count * 1e6
    store = Streamed(bench.shared(BIG, "path", bench.new_folder), bench.scaled(BIG.count), "float64", "512MiB", GIB)
    seconds, peak = store.call("load")
    store.verify(random_queries(bench, 1000))
    note = f"{store.count / seconds / 1e6:.1f}M points a second, {size_on_disk(store.path) / 1e9:.1f} GB"
    pace = Figures(seconds / store.count * 1e6, "µs a point", note=note)
    return store, memory_figures(seconds, peak), pace, Figures(pace.ours / small_pace, "times")


def ask(bench: Bench, store: Streamed, question: str) -> tuple[Figures, Figures]:
    """The figures for the memory and the scaling of a question about the whole store, with its files warm."""
    small = replace(store, path=bench.store_path(TEN_MILLION), count=bench.scaled(TEN_MILLION.count))
    paces = []
    for each in small, store:
        make_warm(each.path)
        seconds, peak = replace(each, cap=3 * GIB).call(question)  # the cap also counts pages that are never touched
        paces.append(seconds / each.count * 1e6)
    return memory_figures(seconds, peak), Figures(paces[1] / paces[0], "times", note=f"{paces[1]:.2f} µs a point")


def bytes_read(bench: Bench, store: Streamed) -> Figures:
    micros, kilobytes = store.cold_queries(random_queries(bench, bench.scaled(1000, 20)), warm_branches=True)
    return Figures(kilobytes, "KB read", note=f"{micros:,.0f} µs a query")


def export(bench: Bench, store: Streamed) -> Figures:
    with bench.folder() as folder:
        done = run([*KDSTORE, "export", store.path, folder / "points.npy"], cap=store.cap)
        require(len(np.load(folder / "points.npy", mmap_mode="r")) == store.count, "export writes every point")
    return memory_figures(done.seconds, done.peak_private_mib)


def cold(bench: Bench, call: str) -> Figures:
    """One batch on files just dropped from the page cache. Opening is not timed."""
    points, search = bench.points(TEN_MILLION), Search(TEN_MILLION, call)
    half = (100 / len(points)) ** (1 / 3) / 2
    queries = random_queries(bench, COLD_BATCH)
    lo, hi = queries - half, queries + half
    ours(bench.store(TEN_MILLION), search, queries, half).call(*((lo, hi) if call == "box" else (queries,)))
    bench.close_store(TEN_MILLION)
    indexes: dict[str, tuple[Path, Callable[[Path], Any]]] = {
        OURS: (bench.store_path(TEN_MILLION), kdstore.open),
        "rtree": (bench.peer_files(Rtree, TEN_MILLION), Rtree),
    }
    if call == "box":
        for name, mmap in zip(SQLITES, (True, False), strict=True):
            indexes[name] = (bench.peer_files(SQLite, TEN_MILLION), partial(SQLite, mmap=mmap))

    def contender_of(name: str, index: Any) -> Contender:
        if name == OURS:
            return ours(index, search, queries, half)
        return index.box(lo, hi) if call == "box" else index.nearest(queries, 10)

    contenders, answers, read, micros = {}, {}, {}, {name: [] for name in indexes}
    for _ in range(bench.rounds):
        for name, (folder, open_index) in indexes.items():
            make_cold(folder)
            with closing(open_index(folder)) as index:
                contenders[name] = contender = contender_of(name, index)
                before = io_bytes("read_bytes")
                seconds, answer = timed(contender.call, *contender.inputs)
                read[name] = read_since(before) / COLD_BATCH / 1000
            micros[name].append(seconds / COLD_BATCH * 1e6)
            answers[name] = list(contender.read(answer))
    laps = {name: Lap(median(micros[name]), COLD_BATCH, answers[name]) for name in indexes}
    check(search, points, queries, half, contenders, laps)
    figures = figures_of(laps)
    figures.note = "KB read a query: " + ", ".join(f"{name} {size:,.0f}" for name, size in read.items())
    return figures
