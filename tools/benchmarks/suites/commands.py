"""Every command, as a new process, on the store of the calls suite."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.bench import Bench
from benchmarks.datasets import MILLION, TEN_MILLION
from benchmarks.machine import KDSTORE, run
from benchmarks.rows import Figures, Row
from benchmarks.suites.calls import REACH, copy_of_records, records_path

POINT = "0.5,0.5,0.5"
# In capitals: the store, a backup of it, a new file's stem, and a file of 100,000 points.
COMMANDS = (
    "--help",
    f"nearest STORE {POINT} -k 10",
    f"within STORE {POINT} {REACH}",
    f"find STORE {POINT}",
    f"classify STORE {POINT}",
    "box STORE 0,0,0 0.2,0.2,0.2",
    "box STORE 0,0,0 1,1,0.5 --count",
    "get STORE 7",
    "nearest STORE --queries POINTS.npy --output OUT.csv",
    f"within STORE --queries POINTS.npy {REACH} --output OUT.csv",
    "classify STORE --queries POINTS.npy --output OUT.csv",
    f"insert STORE {POINT}",
    "delete STORE 7",
    "import STORE POINTS.npy",
    "export STORE OUT.csv",
    "export STORE OUT.npy",
    "export STORE OUT.parquet",
    "info STORE",
    "inspect STORE",
    "check STORE",
    "compact STORE",
    "backup STORE OUT",
    "restore STORE BACKUP",
    "salvage STORE OUT",
    "plot STORE OUT.png",
)
WRITES = ("insert", "delete", "import", "compact", "restore")


def rows(bench: Bench) -> Iterator[Row]:
    for command in COMMANDS:
        yield Row(f"kdstore {command}", partial(measure, bench, command))
    yield Row(f"kdstore plot, {TEN_MILLION}", partial(plot_large, bench))


def measure(bench: Bench, command: str) -> Figures:
    # The first run of a command may compile.
    return Figures(min(once(bench, command) for _ in range(min(bench.rounds, 2))), "s")


def once(bench: Bench, command: str) -> float:
    with bench.folder() as folder:
        np.save(folder / "points.npy", bench.queries(MILLION, "anywhere", bench.scaled(100_000)))
        paths = {
            "STORE": copy_of_records(bench, folder) if command.startswith(WRITES) else records_path(bench),
            "BACKUP": records_path(bench),
            "OUT": folder / "out",
            "POINTS": folder / "points",
        }
        words = [word.partition(".") for word in command.split()]
        return run([*KDSTORE, *(f"{paths.get(stem, stem)}{dot}{rest}" for stem, dot, rest in words)]).seconds


def plot_large(bench: Bench) -> Figures:
    with bench.folder() as folder:
        return Figures(run([*KDSTORE, "plot", bench.store_path(TEN_MILLION), folder / "plot.png"]).seconds, "s")
