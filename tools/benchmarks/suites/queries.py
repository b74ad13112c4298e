"""Batches of nearest neighbours and boxes: large stores, rounded coordinates, and the moment after a change."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.bench import Bench
from benchmarks.datasets import AUTZEN, MILLION, TEN_MILLION, Data
from benchmarks.machine import CORES
from benchmarks.rows import Baseline, Figures, Row, Skipped, faster, require
from benchmarks.searches import (
    AFTER_COMMIT,
    AFTER_OPEN,
    Search,
    disk_peers,
    faster_than_ram,
    figures_of,
    ours,
    search_row,
)
from benchmarks.timing import OURS, race

ROUNDED = Data("rounded", 500_000)
ONE_THREAD = Baseline("one thread")


def rows(bench: Bench) -> Iterator[Row]:
    for data in (MILLION, TEN_MILLION):
        for k in (1, 10):
            yield search_row(bench, Search(data, k=k), faster_than_ram(3))
    yield search_row(bench, Search(AUTZEN, placement="scattered"), faster_than_ram(3))
    boxes = Search(MILLION, "box", k=100)
    yield search_row(bench, boxes, faster_than_ram(4), faster(15, "SQLite"), more=disk_peers(bench, boxes))
    yield search_row(bench, Search(MILLION, moment=AFTER_OPEN), faster_than_ram(2))
    brief = bench.in_short_turns()
    for search in (Search(MILLION), Search(Data(dim=2, dtype="float32", churned=True), k=1, placement="outside")):
        yield search_row(brief, replace(search, batch=1000, moment=AFTER_COMMIT), faster_than_ram(1.5))
    for placement in ("in file order", "scattered"):
        for k in (1, 5, 10, 16):
            yield search_row(brief, Search(ROUNDED, k=k, batch=30_000, placement=placement), faster_than_ram(1.5))
    yield Row(
        "k=10, 1M uniform 3-D, batch of 1M, two threads",
        lambda: two_threads(bench),
        (faster(1.8, ONE_THREAD),),
    )


def two_threads(bench: Bench) -> Figures:
    if CORES < 2:
        raise Skipped("needs two cores")
    db, search = bench.store(MILLION), Search(MILLION)
    queries = bench.queries(MILLION, "anywhere", bench.scaled(1_000_000))
    contenders = {
        OURS: ours(db, replace(search, threads=2), queries),
        ONE_THREAD: ours(db, search, queries),
    }
    for contender in contenders.values():
        # A virtual machine's host supplies untouched memory one fault at a time, however many threads ask.
        contender.before = lambda: np.ones(4 * search.k * len(queries))
    laps = race(contenders, len(queries), 3 * bench.rounds)
    pairs = zip(laps[OURS].answers, laps[ONE_THREAD].answers, strict=False)
    require(all((two == one).all() for two, one in pairs), "two threads give the answers of one")
    return figures_of(laps)
