"""A store too large to hold in memory, worked on under a memory cap and queried cold."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import kdstore
from benchmarks import stream
from benchmarks.bench import Bench
from benchmarks.machine import io_bytes, make_cold, run
from benchmarks.rows import Figures, Skipped
from benchmarks.timing import timed
from kdstore.results import Array


@dataclass
class Streamed:
    path: Path
    count: int
    dtype: str
    memory: str
    cap: int | None

    def call(self, name: str) -> tuple[float, float]:
        """The seconds and peak private MiB of one of `stream`'s calls, in a capped process."""
        command = [
            sys.executable,
            "-m",
            stream.__name__,
            self.path,
            self.count,
            self.dtype,
            self.memory,
            name,
        ]
        done = run(command, {"PYTHONPATH": os.pathsep.join(sys.path)}, self.cap)
        return float(done.stdout), done.peak_private_mib

    def verify(self, queries: Array) -> None:
        with kdstore.open(self.path) as db:
            stream.verify(self.count, self.dtype, queries, db.nearest(queries, 10))

    def cold_queries(self, queries: Array, warm_branches: bool) -> tuple[float, float]:
        """The µs and the KB read for each k=10 query, asked one at a time."""
        with kdstore.open(self.path) as db:
            db.nearest(queries[0], 10)  # Loads the compiled code, which is not the store's reading.
        make_cold(self.path)
        with kdstore.open(self.path) as db:
            if warm_branches:
                db.cells(2**62)
            before = io_bytes("read_bytes")
            seconds, _ = timed(lambda: [db.nearest(query, 10) for query in queries])
            return seconds / len(queries) * 1e6, read_since(before) / len(queries) / 1000


def read_since(before: int) -> int:
    read = io_bytes("read_bytes") - before
    if not read:
        raise Skipped("nothing was read from disk: --scratch and --cache must be on one")
    return read


def compile_kernels(bench: Bench, dtype: str) -> None:
    """Spill a small store, so that no timed call has to compile."""
    with bench.folder() as path:
        small = Streamed(path, 2_000_000, dtype, "32MiB", None)
        for call in ("load", "check", "compact"):
            small.call(call)


def memory_figures(seconds: float, peak_mib: float) -> Figures:
    return Figures(peak_mib, "MiB", note=f"{seconds:.1f} s")


def random_queries(bench: Bench, count: int) -> Array:
    return bench.rng().random((count, 3))
