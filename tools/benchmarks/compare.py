"""Runs the same rows on two versions of kdstore, each in a process of its own, and compares their figures."""

import itertools
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.report import number
from benchmarks.rows import Skipped

TOOLS = Path(__file__).resolve().parents[1]
# The machine's speed changes little in this time, and a shorter turn would be spent on refilling the caches.
TURN_SECONDS = 0.03
# Smaller differences than this are lost in the noise.
TOLERANCE = 1.05
SLOWER = "SLOWER"
MOST_PASSES = 5
# A row is measured again until it has had this long, or if it seems slower, the longer time.
ROW_SECONDS, SUSPECT_SECONDS = 1.0, 60.0


class Version:
    """A process of `benchmarks.worker`, which imports kdstore from `tree`."""

    def __init__(self, tree: Path, bench: Any) -> None:
        self.tree = tree
        # Without the safe path, a kdstore in the current folder would come first.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tree, TOOLS))), "PYTHONSAFEPATH": "1"}
        command = [sys.executable, "-m", "benchmarks.worker"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
        if not Path(imported := self.ask(bench)).is_relative_to(tree):
            raise RuntimeError(f"kdstore came from {imported}, and not from {tree}")

    def kernels(self) -> set[Path]:
        """Return the files of compiled kernels."""
        folders = filter(None, (self.tree / "kdstore", os.environ.get("NUMBA_CACHE_DIR")))
        return {path for folder in folders for path in Path(folder).rglob("*.nbc")}

    def ask(self, request: Any) -> Any:
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)


@contextmanager
def version(tree: Path, bench: Any) -> Iterator[Version]:
    started = Version(tree, bench)
    with started.process:  # It ends when its input closes.
        yield started


def check_out(revision: str, folder: Path) -> Path:
    """Return a folder that holds the revision's package. One from an earlier run still has its compiled kernels."""
    git = ["git", "-C", TOOLS.parent]
    commit = subprocess.check_output([*git, "rev-parse", "--verify", f"{revision}^{{commit}}"], text=True).strip()
    if not (tree := folder.resolve() / commit).exists():
        archive = subprocess.check_output([*git, "archive", commit, "kdstore"])
        tree.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    return tree


def one_pass(versions: list[Version], request: tuple[str, str, int]) -> dict[Version, Any]:
    """Measure a row on each version. Only one runs at a time, and it answers None when its turn is up."""
    answers: dict[Version, Any] = dict.fromkeys(versions)
    while unfinished := [each for each in versions if answers[each] is None]:
        for each in unfinished:
            answers[each] = each.ask(request)
    return answers


def passes(now: Version, then: Version, suite: str, name: str, least: int) -> list[tuple[Any, Any]]:
    """Return pairs of figures, now and then. Raises what a row raises."""
    pairs: list[tuple[Any, Any]] = []
    seconds, numbers = 0.0, itertools.count()
    while len(pairs) < least or wants_another(ratios_of(pairs), seconds):
        number, start, kernels = next(numbers), time.perf_counter(), now.kernels() | then.kernels()
        answers = one_pass([now, then] if number % 2 else [then, now], (suite, name, number))
        require_figures(answers[now], answers[then])
        if now.kernels() | then.kernels() <= kernels:  # or the pass may have timed the compiler
            pairs.append((answers[now], answers[then]))
            seconds += time.perf_counter() - start
    return pairs


def require_figures(now: Any, then: Any) -> None:
    """Raise a row's failure. One that only the older commit has is a reason to skip, since the row may be newer."""
    if isinstance(now, Exception):
        raise now
    if isinstance(then, Exception):
        raise Skipped(f"the older commit cannot run it: {str(then).strip().splitlines()[-1]}")


def ratios_of(pairs: list[tuple[Any, Any]]) -> list[float]:
    return [now.ours / then.ours for now, then in pairs]


def wants_another(ratios: list[float], seconds: float) -> bool:
    """Spend the time on rows that may be slower. One pass clears a row only if it shows a gain."""
    if len(ratios) == 1 and ratios[0] > 1 / TOLERANCE:
        return True
    is_suspect = median(ratios) > TOLERANCE
    return len(ratios) < MOST_PASSES and seconds < (SUSPECT_SECONDS if is_suspect else ROW_SECONDS)


def verdict(ratios: list[float]) -> str:
    """Call a row slower only if it was so in every pass."""
    if median(ratios) <= TOLERANCE:
        return ""
    return SLOWER if len(ratios) > 1 and min(ratios) > 1 else "unclear"


def line(name: str, pairs: list[tuple[Any, Any]]) -> str:
    ratios = ratios_of(pairs)
    now, then = (number(median(figures.ours for figures in side)) for side in zip(*pairs, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)}" if len(ratios) > 1 else "one pass"
    return f"{median(ratios):5.2f} {f'({spread})':19} {verdict(ratios):7} {name}: {now}, was {then} {pairs[0][0].unit}"
