"""Interleaved timing, bounded by the clock."""

import gc
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from kdstore.results import Array

OURS = "kdstore"
TURN_SECONDS = 0.12
# Even a contender that wants its batch whole gets only this long, so no row can stall a run.
LONGEST_CALL_SECONDS = 6.0
# A rival gets fewer turns' time, since there are many of them.
LONGEST_RIVAL_CALL_TURNS = 20
# A rival that takes this many times as long as the best cannot win by luck, and gets no more turns.
OUT_OF_REACH = 1.5
COMPARED = 500
# What `timed` calls before it starts the clock. `compare` lets the other version's process run here.
before_timing: list[Callable[[], None]] = []


@dataclass
class Contender:
    """One library, ready to answer one question about any slice of its `inputs`."""

    call: Callable[..., Any]
    inputs: tuple[Array, ...]
    # Turns what a call returned into each query's ids. It is not timed.
    read: Callable[[Any], Iterable[Any]]
    # The call for one query as a vector, and the reader of its ids, where the library has such a form.
    single: tuple[Callable[..., Any], Callable[[Any], Any]] | None = None
    # It gains from large batches, so a shorter one would be unfair to it.
    whole: bool = False
    # It is one of a group, of which only the fastest counts.
    rival: bool = False
    # Runs untimed before each turn, which is then a single call.
    before: Callable[[], object] | None = None
    # The relative error of its arithmetic.
    slack: float = 1e-12


class Lap(NamedTuple):
    """A contender's median time a query, its batch size, and its answers to the first queries."""

    micros: float
    batch: int
    answers: list[Any]


def timed(call: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    """Seconds taken, and the result. The collector is off: it would punish peers that return lists."""
    for hook in before_timing:
        hook()
    gc.disable()
    try:
        start = time.perf_counter()
        result = call(*args)
        return time.perf_counter() - start, result
    finally:
        gc.enable()


def interleave(steps: dict[str, Callable[[int], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds for each step in each round. Round 0 warms up and is left out."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds + 1):
        for name, step in steps.items():
            seconds[name].append(timed(step, number)[0])
    return {name: taken[1:] for name, taken in seconds.items()}


def median_seconds_of(steps: dict[str, Callable[[int], object]], rounds: int) -> dict[str, float]:
    return {name: statistics.median(taken) for name, taken in interleave(steps, rounds).items()}


def race(
    contenders: dict[str, Contender], batch: int, rounds: int, turn_seconds: float = TURN_SECONDS
) -> dict[str, Lap]:
    """Give each contender a turn in each round, on queries that it has not just seen."""
    counts = {name: _queries_a_turn(contender, batch, turn_seconds) for name, contender in contenders.items()}
    micros: dict[str, list[float]] = {name: [] for name in contenders}
    answers, running = {}, contenders
    for number in range(rounds):
        for name, contender in running.items():
            count, pool = counts[name], len(contender.inputs[0])
            if contender.before:
                contender.before()
            seconds, ids = _turn(contender, batch, min(number * pool // rounds, pool - count), count)
            micros[name].append(seconds / count * 1e6)
            if number == 0:
                answers[name] = [found for _, found in zip(range(COMPARED), ids, strict=False)]
            del ids  # Freeing a large answer must not fall in the next contender's time.
        least = {name: min(micros[name]) for name in running if running[name].rival}
        beaten = [name for name in least if least[name] > OUT_OF_REACH * min(least.values())]
        running = {name: contender for name, contender in running.items() if name not in beaten}
    return {name: Lap(statistics.median(micros[name]), min(batch, counts[name]), answers[name]) for name in contenders}


def _turn(contender: Contender, batch: int, start: int, count: int) -> tuple[float, Iterator[Any]]:
    """Time `count` queries in calls of at most `batch`. The ids are read only if asked for."""
    columns = [column[start : start + count] for column in contender.inputs]
    if batch == 1 and contender.single:
        call, read_one = contender.single
        seconds, results = timed(_call_each, call, list(zip(*columns, strict=True)))
        return seconds, map(read_one, results)
    calls = [[column[first : first + batch] for column in columns] for first in range(0, count, batch)]
    seconds, results = timed(_call_each, contender.call, calls)
    return seconds, (ids for result in results for ids in contender.read(result))


def _call_each(call: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> list[Any]:
    return [call(*args) for args in calls]


def _queries_a_turn(contender: Contender, batch: int, turn_seconds: float) -> int:
    """Warm the contender up on ever more queries, and from its pace choose how many fill a turn."""
    pool = len(contender.inputs[0])
    count = min(2, pool)
    _turn(contender, batch, pool - count, count)
    while True:
        seconds = _turn(contender, batch, pool - count, count)[0]
        if seconds > turn_seconds / 2:  # A larger batch may take a path that had yet to be compiled.
            seconds = _turn(contender, batch, pool - count, count)[0]
        # On a short probe, a call's fixed cost or one stall would pass for a slow pace.
        if seconds > turn_seconds / 2 or count == pool:
            break
        count = min(int(count * min(turn_seconds / seconds, 8)), pool)
    pace = seconds / count
    longest = LONGEST_RIVAL_CALL_TURNS * turn_seconds if contender.rival else LONGEST_CALL_SECONDS
    if contender.whole and batch * pace > longest:
        return max(int(longest / pace), 1)
    if not contender.whole and batch * pace > 2 * turn_seconds:
        return min(max(int(turn_seconds / pace), 2), batch)
    calls = 1 if contender.before else min(int(turn_seconds / (batch * pace)), pool // batch)
    return batch * max(calls, 1)


@contextmanager
def busy_thread() -> Iterator[None]:
    """Keep a Python thread competing for the GIL."""
    stop = threading.Event()

    def spin() -> None:
        while not stop.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
