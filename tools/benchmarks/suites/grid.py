"""Batches of nearest neighbours on towns in 2-D, a LiDAR scan and uniform points."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.bench import Bench
from benchmarks.datasets import AUTZEN, CITIES, MILLION
from benchmarks.rows import Row, as_cell
from benchmarks.searches import Search, measure

STORES = (CITIES, replace(AUTZEN, first=1_000_000), MILLION)
BATCHES = (1000, 30_000)
PLACEMENTS = ("scattered", "in file order", "anywhere")
KS = (1, 5, 10, 16, 32)


def rows(bench: Bench) -> Iterator[Row]:
    for data, batch, placement, k in itertools.product(STORES, BATCHES, PLACEMENTS, KS):
        search = Search(data, k=k, batch=batch, placement=placement)
        column, line = str(search).split(", ", 1)
        yield Row(str(search), partial(as_cell, partial(measure, bench.in_short_turns(), search), line, column))
