"""Rows that time whole calls, each of which answers one large question."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

import kdstore
from benchmarks.bench import Bench, Store
from benchmarks.machine import one_core
from benchmarks.rows import Figures
from benchmarks.timing import OURS, median_seconds_of
from kdstore.results import Array

Calls = dict[str, Callable[[], Any]]


@contextmanager
def loaded(bench: Bench, points: Array, **settings: Any) -> Iterator[Store]:
    with bench.folder() as path, kdstore.open(path, dim=points.shape[1], **settings) as db:
        db.load(points)
        yield db


def race_calls(bench: Bench, calls: Calls, rounds: int = 0) -> tuple[Figures, dict[str, Any]]:
    """Time whole calls on one core, in turns. Also returns what each gave."""
    found: dict[str, Any] = {}
    steps = {name: lambda _, name=name: found.update({name: calls[name]()}) for name in calls}
    with one_core(), threadpool_limits(1):
        times = {name: 1000 * each for name, each in median_seconds_of(steps, rounds or bench.rounds).items()}
    return Figures(times.pop(OURS), "ms", times), found
