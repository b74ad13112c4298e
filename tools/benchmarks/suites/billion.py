"""A billion float32 points, or as many as the disk has room for, under a 4 GiB cap."""

import shutil
from collections.abc import Iterator
from functools import cache, partial
from statistics import median

import kdstore
from benchmarks.bench import Bench
from benchmarks.datasets import Data
from benchmarks.machine import size_on_disk
from benchmarks.rows import Figures, Row, at_most, short
from benchmarks.streamed import Streamed, compile_kernels, random_queries
from benchmarks.timing import OURS, interleave

BILLION = Data(count=1_000_000_000, dtype="float32")
# The finished store, and the points and ids spilled beside it.
DISK_BYTES_A_POINT = 64


def rows(bench: Bench) -> Iterator[Row]:
    loaded = cache(partial(load, bench))
    yield Row("load 1B float32: peak private memory", lambda: loaded()[1], (at_most(4096, "MiB"),))
    yield Row("load 1B float32: time", lambda: loaded()[2])
    yield Row("size on disk, 1B float32", lambda: size(loaded()[0]))
    for warm_branches, name in ((False, "nothing warm"), (True, "branch pages warm")):
        yield Row(f"cold k=10 at 1B, {name}", lambda warm=warm_branches: cold(bench, loaded()[0], warm))
    for batch, name in ((1, "one call a query"), (10_000, "batch of 10k")):
        yield Row(f"warm k=10 at 1B, {name}", lambda batch=batch: warm(bench, loaded()[0], batch))


def load(bench: Bench) -> tuple[Streamed, Figures, Figures]:
    """The store, and the figures for the memory and the time of its load."""
    compile_kernels(bench, BILLION.dtype)
    wanted = bench.scaled(BILLION.count)
    count = min(wanted, shutil.disk_usage(bench.scratch).free // DISK_BYTES_A_POINT)
    store = Streamed(bench.shared(BILLION, "path", bench.new_folder), count, BILLION.dtype, "2GiB", 4 * 2**30)
    seconds, peak = store.call("load")
    store.verify(random_queries(bench, 1000))
    note = f"{short(count)} points{', all that the disk had room for' * (count < wanted)}"
    return (
        store,
        Figures(peak, "MiB", note=f"{note}; 1,000 answers equal a streamed scan"),
        Figures(seconds, "s", note=f"{note}; {count / seconds / 1e6:.1f}M a second"),
    )


def size(store: Streamed) -> Figures:
    total = size_on_disk(store.path)
    return Figures(total / 1e9, "GB", note=f"{total / store.count:.1f} bytes a point")


def cold(bench: Bench, store: Streamed, warm_branches: bool) -> Figures:
    micros, kilobytes = store.cold_queries(random_queries(bench, 1000), warm_branches)
    return Figures(micros, "µs a query", note=f"{kilobytes:,.0f} KB read a query")


def warm(bench: Bench, store: Streamed, batch: int) -> Figures:
    """The store exceeds RAM, so warm means queries whose pages have been read before."""
    queries = random_queries(bench, 10_000)
    calls = list(queries) if batch == 1 else [queries]
    with kdstore.open(store.path) as db:
        seconds = interleave({OURS: lambda _: [db.nearest(x, 10, workers=1) for x in calls]}, bench.rounds)
    return Figures(median(seconds[OURS]) / len(queries) * 1e6, "µs a query")
