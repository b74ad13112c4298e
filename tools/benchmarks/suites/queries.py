"""Nearest neighbours and boxes in 3-D."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.bench import Bench
from benchmarks.datasets import AUTZEN, MILLION, TEN_MILLION
from benchmarks.machine import CORES
from benchmarks.rows import Figures, Row, Skipped, faster, require
from benchmarks.searches import AFTER_OPEN, Search, disk_peers, faster_than_ram, figures_of, ours, search_row
from benchmarks.timing import OURS, race


def rows(bench: Bench) -> Iterator[Row]:
    for data in (MILLION, TEN_MILLION):
        for k in (1, 10):
            yield search_row(bench, Search(data, k=k), faster_than_ram(3))
    yield search_row(bench, Search(AUTZEN, placement="scattered"), faster_than_ram(3))
    single = Search(MILLION, batch=1)
    yield search_row(
        bench,
        single,
        faster_than_ram(1),
        faster_than_ram(2),
        faster(15, "rtree"),
        more=disk_peers(bench, single),
    )
    boxes = Search(MILLION, "box", k=100)
    yield search_row(bench, boxes, faster_than_ram(4), faster(15, "SQLite"), more=disk_peers(bench, boxes))
    yield search_row(bench, Search(MILLION, moment=AFTER_OPEN), faster_than_ram(2))
    yield Row(
        "k=10, 1M uniform 3-D, batch of 1M, two threads",
        lambda: two_threads(bench),
        (faster(1.7, "one thread"),),
    )


def two_threads(bench: Bench) -> Figures:
    if CORES < 2:
        raise Skipped("needs two cores")
    db, search = bench.store(MILLION), Search(MILLION)
    queries = bench.queries(MILLION, "anywhere", bench.scaled(1_000_000))
    contenders = {
        OURS: ours(db, replace(search, threads=2), queries),
        "one thread": ours(db, search, queries),
    }
    for contender in contenders.values():
        # A virtual machine's host supplies untouched memory one fault at a time, however many threads ask.
        contender.before = lambda: np.ones(4 * search.k * len(queries))
    laps = race(contenders, len(queries), 3 * bench.rounds)
    pairs = zip(laps[OURS].answers, laps["one thread"].answers, strict=False)
    require(all((two == one).all() for two, one in pairs), "two threads give the answers of one")
    return figures_of(laps)
