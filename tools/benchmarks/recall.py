"""Approximate search on SIFT: each index's recall against time, then a race at equal recall."""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.bench import Bench
from benchmarks.datasets import OTHER_PHOTOGRAPHS, SIFT
from benchmarks.peers import vectors
from benchmarks.rows import Figures, Row, Skipped, faster, require
from benchmarks.searches import Search, figures_of, ours
from benchmarks.timing import OURS, race, timed
from kdstore.results import Array

K = 10
FORESTS = (4, 8, 16, 32)
HNSW = "faiss HNSW"


class Trial(NamedTuple):
    budget: int
    recall: float
    micros: float


def rows(bench: Bench) -> Iterator[Row]:
    study = cache(partial(Study, bench))
    for wanted, times in ((0.80, (3,)), (0.90, (3,)), (0.95, (3, 5))):
        yield Row(
            f"Best-Bin-First on SIFT, recall@10 of {wanted:.2f}",
            lambda wanted=wanted: study().race_at(wanted),
            tuple(faster(each, "FLANN") for each in times),
        )


class Study:
    def __init__(self, bench: Bench) -> None:
        if not bench.with_peers:
            raise Skipped("needs the peers")
        self.rounds, self.points = bench.rounds, bench.points(SIFT)
        self.queries = bench.queries(SIFT, OTHER_PHOTOGRAPHS, bench.scaled(1000, 100))
        points, queries = self.points.astype(np.float32), self.queries.astype(np.float32)
        self.flat = vectors.faiss_flat(points, queries, K)
        self.kth = self._squares(self.flat.call(queries)[1]).max(axis=1, keepdims=True)
        db = bench.store(SIFT)
        self.indexes: dict[str, vectors.Approximate] = {
            OURS: lambda checks: ours(db, Search(SIFT), self.queries, max_checks=checks),
            HNSW: vectors.faiss_hnsw(points, queries, K),
        }
        self.indexes |= {f"FLANN, {n} trees": vectors.flann_forest(points, n, queries, K) for n in FORESTS}
        with threadpool_limits(1):
            self.curves = {name: self._sweep(name, 5 if name == HNSW else 128) for name in self.indexes}

    def race_at(self, wanted: float) -> Figures:
        forests = [name for name in self.curves if name.startswith("FLANN")]
        forest = min(forests, key=lambda name: self._estimate(name, wanted, "micros"))
        with threadpool_limits(1):
            chosen = {name: self._reach(name, wanted) for name in (OURS, forest, HNSW)}
            contenders = {name.split(",")[0]: self.indexes[name](trial.budget) for name, trial in chosen.items()}
            figures = figures_of(race(contenders | {"faiss flat": self.flat}, len(self.queries), self.rounds))
        figures.note = "; ".join(f"{name}: budget {t.budget}, recall {t.recall:.3f}" for name, t in chosen.items())
        figures.extra = {"curves": {name: [t._asdict() for t in curve] for name, curve in self.curves.items()}}
        return figures

    def _squares(self, ids: Array) -> Array:
        return ((self.points[ids].astype(np.int32) - self.queries[:, None]) ** 2).sum(axis=2)

    def _try(self, name: str, budget: int) -> Trial:
        contender = self.indexes[name](budget)
        seconds, answer = timed(contender.call, *contender.inputs)
        ids = np.asarray(contender.read(answer))
        squares = self._squares(ids)
        if name == OURS:
            require(np.allclose(answer.distances**2, squares), "Best-Bin-First reports true distances")
            require((np.diff(np.sort(ids)) > 0).all(), "Best-Bin-First repeats no id")
        # Counting by distance forgives ties.
        return Trial(budget, float(((squares <= self.kth) & (ids >= 0)).mean()), seconds / len(ids) * 1e6)

    def _sweep(self, name: str, budget: int) -> list[Trial]:
        self._try(name, budget)
        curve = [self._try(name, budget)]
        while curve[-1].recall < 0.95 or (name == OURS and curve[-1].recall < 0.995):
            require(curve[-1].budget < len(self.points), f"{name} is exact given the whole store")
            curve.append(self._try(name, 2 * curve[-1].budget))
        return curve

    def _estimate(self, name: str, recall: float, field: str) -> float:
        curve = self.curves[name]
        logs = np.log([getattr(trial, field) for trial in curve])
        return float(np.exp(np.interp(recall, [trial.recall for trial in curve], logs)))

    def _reach(self, name: str, recall: float) -> Trial:
        """A budget whose measured recall is enough, and little more."""
        trial = self._try(name, round(self._estimate(name, recall, "budget")))
        while trial.recall < recall:
            trial = self._try(name, int(trial.budget * 1.03) + 1)
        return trial
