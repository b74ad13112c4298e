"""A sliding window of 1M points."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from benchmarks.bench import Bench, create
from benchmarks.datasets import MILLION
from benchmarks.machine import size_on_disk
from benchmarks.rows import Baseline, Figures, Row, require, short, within
from benchmarks.timing import timed
from kdstore.results import Array

STEP, TURNOVERS = 1000, 20
EARLIER = Baseline("turnovers 6 to 10")


def rows(bench: Bench) -> Iterator[Row]:
    return window_rows(bench, 1_000_000)


def window_rows(bench: Bench, count: int) -> Iterator[Row]:
    history = cache(partial(slide, bench, bench.scaled(count, 2 * STEP) // STEP))
    name = f"sliding window of {short(count)}, turnovers 16 to 20"
    yield Row(f"{name}: file size", lambda: file_size(history()[1]), (within(1.1, EARLIER),))
    yield Row(f"{name}: median commit", lambda: commit_time(history()[0]), (within(1.25, EARLIER),))


def file_size(sizes: Array) -> Figures:
    return Figures(sizes[15:].max() / 2**20, "MiB", {EARLIER: sizes[5:10].max() / 2**20})


def commit_time(seconds: Array) -> Figures:
    ms = seconds * 1000
    median, p99, worst = np.percentile(ms, [50, 99, 100])
    note = f"all {ms.size:,} commits: median {median:.1f}, p99 {p99:.1f}, worst {worst:.1f} ms"
    return Figures(np.median(ms[15:]), "ms", {EARLIER: np.median(ms[5:10])}, note)


def slide(bench: Bench, steps: int) -> tuple[Array, Array]:
    """Each commit's seconds, a row for each turnover, and the file size after each turnover."""
    rng, seconds, sizes = bench.rng(), [], []

    def arrivals(step: int) -> Array:
        # Time is the first axis, and the window is a unit cube.
        return (rng.random((STEP, 3)) + np.array([step, 0, 0])) / [steps, 1, 1]

    def commit(points: Array, oldest: Array) -> None:
        with db.transaction() as tx:
            tx.insert(points)
            tx.delete(oldest)

    with bench.folder() as path, create(path, MILLION) as db:
        db.load(arrivals(step) for step in range(steps))
        for step in range(steps * TURNOVERS):
            seconds.append(timed(commit, arrivals(steps + step), step * STEP + np.arange(STEP))[0])
            if (step + 1) % steps == 0:
                sizes.append(size_on_disk(path))
        inside = db.count_box([TURNOVERS, 0, 0], [TURNOVERS + 1, 1, 1])
        require(inside == len(db) == steps * STEP, "the store holds just the last window")
    return np.reshape(seconds, (TURNOVERS, steps)), np.array(sizes)
