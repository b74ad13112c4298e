"""From a new process to its first answer."""

import json
import os
import pty
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from benchmarks.bench import Bench
from benchmarks.datasets import MILLION, TEN_MILLION, Data
from benchmarks.machine import KDSTORE, run
from benchmarks.rows import Figures, Row, at_most, require
from benchmarks.timing import timed

SMALL = Data(count=1000)
CENTRE = [0.5, 0.5, 0.5]
FIRST_ANSWER = f"import sys, kdstore; print(kdstore.open(sys.argv[1]).nearest({CENTRE}).ids[0])"
SAYING = "import logging; logging.basicConfig(level='INFO'); "  # which shows any compiling
NEAREST = [",".join(map(str, CENTRE)), "-k", "1", "--format", "json"]


def rows(bench: Bench) -> Iterator[Row]:
    for data in (SMALL, MILLION, TEN_MILLION):
        yield Row(
            f"new Python process to first answer, {data}",
            partial(from_python, bench, data),
            (at_most(1, "s"),),
        )
    yield Row(f"kdstore nearest, {TEN_MILLION}", partial(from_shell, bench), (at_most(1, "s"),))
    yield Row(f"kdstore info without Numba, {TEN_MILLION}", partial(info, bench), (at_most(0.3, "s"),))
    yield Row(
        f"new process to first answer after kdstore compile, read-only cache, {MILLION}",
        partial(after_compiling, bench),
        (at_most(1, "s"),),
    )
    yield Row("the very first import and query, compiling", partial(first_use, bench), (at_most(25, "s"),))


def repeat(bench: Bench, command: list[Any]) -> tuple[Figures, str]:
    """The median time, after a run that may compile, and what that run printed."""
    printed = run(command).stdout
    return Figures(median(run(command).seconds for _ in range(bench.rounds)), "s"), printed


def require_central(bench: Bench, data: Data, id: int) -> None:
    require(id == np.square(bench.points(data) - CENTRE).sum(axis=1).argmin(), "the answer equals a scan")


def from_python(bench: Bench, data: Data) -> Figures:
    figures, printed = repeat(bench, [sys.executable, "-c", FIRST_ANSWER, bench.store_path(data)])
    require_central(bench, data, int(printed))
    return figures


def from_shell(bench: Bench) -> Figures:
    figures, printed = repeat(bench, [*KDSTORE, "nearest", bench.store_path(TEN_MILLION), *NEAREST])
    require_central(bench, TEN_MILLION, json.loads(printed)[0]["id"])
    return figures


def info(bench: Bench) -> Figures:
    command = [*KDSTORE, "info", bench.store_path(TEN_MILLION), "--format", "json"]
    figures, printed = repeat(bench, command)
    require(json.loads(printed)["count"] == len(bench.points(TEN_MILLION)), "info gives the count")
    imports = run(command, {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    if any(line.split("|")[-1].strip() == "numba" for line in imports.splitlines()):
        figures.unmet = "it imports Numba"
    return figures


def after_compiling(bench: Bench) -> Figures:
    store = bench.store_path(MILLION)
    with bench.folder() as folder:
        env = {"NUMBA_CACHE_DIR": str(folder)}
        compiling = run([*KDSTORE, "compile", store], env).seconds
        files = set((kept := folder / "kdstore").iterdir())
        kept.chmod(0o555)
        try:
            runs = [run([sys.executable, "-c", SAYING + FIRST_ANSWER, store], env) for _ in range(bench.rounds)]
        finally:
            kept.chmod(0o755)
        require(set(kept.iterdir()) == files and not any(each.stderr for each in runs), "nothing more is compiled")
    require_central(bench, MILLION, int(runs[0].stdout))
    return Figures(median(each.seconds for each in runs), "s", note=f"compiling took {compiling:.0f} s")


def first_use(bench: Bench) -> Figures:
    with bench.folder() as folder:
        np.save(folder / "points.npy", bench.points(SMALL))
        env = os.environ | {"NUMBA_CACHE_DIR": str(folder / "compiled")}
        store = folder / "store"
        importing, (_, said) = timed(on_terminal, [*KDSTORE, "import", store, folder / "points.npy"], env)
        querying, (printed, _) = timed(on_terminal, [*KDSTORE, "nearest", store, *NEAREST], env)
        require(any((folder / "compiled").rglob("*.nbc")), "the kernels were compiled into the fresh cache")
    require_central(bench, SMALL, json.loads(printed)[0]["id"])
    unmet = "" if "compil" in said.lower() else "it does not say why it waits"
    return Figures(importing + querying, "s", note=f"import {importing:.1f} s, query {querying:.1f} s", unmet=unmet)


def on_terminal(command: list[Any], env: dict[str, str]) -> tuple[str, str]:
    """Run with stderr on a terminal, as a person would see it. Returns stdout and stderr."""
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=env, text=True) as process:
        os.close(terminal)
        said = b""
        with suppress(OSError):  # How a terminal reports that its other end has closed.
            while chunk := os.read(screen, 4096):
                said += chunk
        os.close(screen)
        printed = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(f"{command} exited with {process.returncode}:\n{said.decode()}")
    return printed, said.decode()
