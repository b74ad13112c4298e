"""A workload whose every committed state can be worked out from a few counters.

Each writer has a lane. A step adds a batch to it, drops its oldest, and moves the record that counts its steps.
"""

import mmap
from functools import lru_cache
from typing import Any

import numpy as np

import kdstore

LANES = 4
_WINDOW = 30
_BATCH = 40
_LANE_IDS = 2**40


class Ledger:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        # The last step of each lane that was acknowledged, in memory that forked children share.
        self.acknowledged = np.frombuffer(mmap.mmap(-1, 8 * LANES), np.int64)

    def begin(self, db: kdstore.Store) -> None:
        """Fill the lanes, and load every kernel that children will need."""
        for lane in range(LANES):
            points, ids = self._records(lane, 0)
            db.insert(points, ids, labels=lane, payloads=_payloads(ids, 0))
        self.step(db, 0)
        db.compact()
        self.verify_state(db, np.random.default_rng(0))
        self.verify_calls(db, np.random.default_rng(0))
        assert db.check() == []

    def step(self, db: kdstore.Store, lane: int) -> None:
        step = self.acknowledged.item(lane) + 1
        points, ids = _batch(self._seed, lane, step + _WINDOW)
        with db.transaction() as tx:
            assert steps_in(tx)[lane] == step - 1, f"lane {lane} has lost or gained a commit before step {step}"
            tx.insert(points, ids, labels=lane, payloads=_payloads(ids, step))
            assert tx.delete(_batch(self._seed, lane, step)[1]) == _BATCH
            tx.upsert(_counter(step), lane, payloads=step)
        self.acknowledged[lane] = step

    def verify_state(self, db: kdstore.Store, random: np.random.Generator, before: Any = None) -> list[int]:
        """One snapshot must be, in full, a state that has every commit acknowledged before it. Returns its steps."""
        before = self.acknowledged.copy() if before is None else before
        with db.snapshot() as view:
            steps = steps_in(view)
            assert (before <= steps).all() and (steps <= self.acknowledged + 1).all(), (before, steps)
            for lane, step in enumerate(steps):
                points, ids = self._records(lane, step)
                assert np.array_equal(np.sort(view.box([-1, -1], [1, 1], labels=lane)), ids)
                stored = view.get(ids)
                assert np.array_equal(stored.points, points)
                assert (stored.labels, stored.payloads) == ([lane] * len(ids), _payloads(ids, step))
            everything = [
                np.concatenate(column) for column in zip(*map(self._records, range(LANES), steps), strict=True)
            ]
            query = random.random(2)
            assert _is_nearest(view.nearest(query, 10), query, *everything)
            assert view.count_box([-1, -1], [1, 1]) == len(everything[1])
        return steps

    def verify_calls(self, db: kdstore.Store, random: np.random.Generator) -> None:
        """Each call outside a snapshot must answer from a state that was the newest while it ran."""
        lane, query = int(random.integers(LANES)), random.random(2)
        first = self.acknowledged.item(lane)
        found, listed = db.nearest(query, 50, labels=lane), np.sort(db.box([-1, -1], [1, 1], labels=lane))
        states = [self._records(lane, step) for step in range(first, self.acknowledged.item(lane) + 2)]
        assert any(_is_nearest(found, query, *state) for state in states)
        assert any(np.array_equal(listed, ids) for _, ids in states)

    def _records(self, lane: int, step: int) -> tuple[Any, Any]:
        points, ids = zip(*(_batch(self._seed, lane, step + 1 + age) for age in range(_WINDOW)), strict=True)
        return np.concatenate([[_counter(step)], *points]), np.concatenate([[lane], *ids])


def steps_in(view: Any) -> list[int]:
    return view.get(range(LANES)).payloads


def _counter(step: int) -> list[float]:
    return [-1.0, -1 / (1 + step)]


@lru_cache(maxsize=4 * LANES * _WINDOW)
def _batch(seed: int, lane: int, number: int) -> tuple[Any, Any]:
    """A cluster that wanders, so that subtrees are rebuilt."""
    random = np.random.default_rng([seed, lane, number])
    points = random.random(2) * 0.9 + random.random((_BATCH, 2)) * 0.1
    return points, (lane + 1) * _LANE_IDS + number * _BATCH + np.arange(_BATCH)


def _payloads(ids: Any, step: int) -> list[Any]:
    return [step if i < LANES else str(i) * (100 if i % 97 == 0 else 1) for i in ids.tolist()]


def _is_nearest(found: kdstore.Neighbors, query: Any, points: Any, ids: Any) -> bool:
    distances = np.sqrt(((points - query) ** 2).sum(axis=1))
    order = np.lexsort((ids, distances))[: len(found.ids)]
    return (
        len(order) > 0 and np.array_equal(found.ids, ids[order]) and np.array_equal(found.distances, distances[order])
    )
