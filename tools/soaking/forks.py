"""Forks while other threads read, write, share commits, open, close, load, compact and back up.

Each child reads and writes.
"""

import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import kdstore
from soaking import first_query, streams
from soaking.children import Child, expect_progress, run_module
from soaking.ledger import Ledger
from soaking.states import state_of

_PARENT_LANE, _CHILD_LANE = 0, 1
_FORKS_A_SNAPSHOT = 5
# A child of a fresh interpreter has to load the kernels itself, which takes as long as many other forks.
_FRESH_SHARE = 0.04
_FORKS_AN_INTERPRETER = 3
_BULK_IDS = np.arange(3000) + 2**50
_BULK_BOX = [2, 2], [3, 3]
_LONGEST_PAUSE_SECONDS = 0.02
_PARENT_TEAM, _CHILD_TEAM = 0, 1
_WRITES_A_THREAD = 3
_WARM_UP_WRITES = 60


def run(folder: Path, count: int, seed: int) -> dict[str, Any]:
    fresh = max(1, round(count * _FRESH_SHARE))
    figures = Child(lambda: _Parent(folder, seed).fork_under_load(count - fresh)).result(None)
    random, done = np.random.default_rng(seed), 0
    while done < fresh:
        most = min(fresh - done, _FORKS_AN_INTERPRETER)
        done += int(run_module(first_query.__name__, folder / "store", most, random.integers(2**32)))
    return {"forks": figures["forks under load"] + done, "forks during a first query": done, **figures}


class _Parent:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._seed, self._ledger = folder, seed, Ledger(seed)
        self._db = kdstore.open(folder / "store", dim=2)
        self._ledger.begin(self._db)
        first_query.read_and_write(self._db)  # so that the kernels are in the disk cache
        self._streams, self._shared = streams.Streams(), streams.open_store(folder / "streams")
        self._streams.write(self._shared, _PARENT_TEAM, _WARM_UP_WRITES)
        self._stop = threading.Event()

    def fork_under_load(self, count: int) -> dict[str, int]:
        # The work of each thread, and its mean pause in seconds. Writers pause, so that children get the lock too.
        jobs = {
            "reads": (self._read, 0.005),
            "commits": (lambda random: self._ledger.step(self._db, _PARENT_LANE), 0.02),
            "rounds of shared commits": (lambda random: self._share_commits(_PARENT_TEAM), 0.03),
            "opens and closes": (self._open_and_close, 0.005),
            "loads": (self._load, 0.5),
            "compactions": (lambda random: self._db.compact(), 0.5),
            "backups": (lambda random: self._back_up("backup"), 0.2),
        }
        random, figures = np.random.default_rng(self._seed), Counter[str]()
        for work, _ in jobs.values():
            expect_progress()
            work(random)  # children then inherit every kernel
        sys.setswitchinterval(0.0002)  # so that threads stop at many more places
        with ThreadPoolExecutor(len(jobs)) as pool:
            threads = {
                name: pool.submit(self._repeat, *jobs[name], own)
                for name, own in zip(jobs, random.spawn(len(jobs)), strict=True)
            }
            try:
                for first in range(0, count, _FORKS_A_SNAPSHOT):
                    if any(thread.done() for thread in threads.values()):
                        break
                    forks = min(_FORKS_A_SNAPSHOT, count - first)
                    self._fork_with_a_snapshot(forks, random)
                    figures.update({"forks under load": forks, "snapshots intact": 1})
            finally:
                self._stop.set()
        figures.update({f"{name} meanwhile": thread.result() for name, thread in threads.items()})
        assert self._ledger.verify_state(self._db, random) == self._ledger.acknowledged.tolist()
        streams.verify(self._shared, self._streams.acknowledged.tolist())
        for db in (self._db, self._shared):
            assert db.check() == []
            assert db.info()["readers"] == 0
        return figures

    def _fork_with_a_snapshot(self, count: int, random: np.random.Generator) -> None:
        with self._db.snapshot() as view:
            state = state_of(view)
            for own in random.spawn(count):
                expect_progress(240)  # longer than the wait for a child, so that a hung child is reported
                time.sleep(random.uniform(0, _LONGEST_PAUSE_SECONDS))
                Child(self._be_a_child, view, own).result()
            assert state_of(view) == state, "the parent's snapshot has changed"

    def _be_a_child(self, inherited: kdstore.Snapshot, random: np.random.Generator) -> None:
        if random.random() < 0.5:
            inherited.close()
        db = self._db if random.random() < 0.7 else kdstore.open(self._db.path)
        steps = [lambda: self._ledger.verify_calls(db, random), lambda: self._ledger.step(db, _CHILD_LANE)]
        rare = [db.compact, db.check, lambda: self._back_up("child's backup"), lambda: self._read(random)]
        steps += [step for step in rare if random.random() < 0.03]
        steps += [lambda: self._share_commits(_CHILD_TEAM)] * (random.random() < 0.5)
        for place in random.permutation(len(steps)):
            steps[place]()
        if random.random() < 0.5:
            db.close()

    def _repeat(self, work: Callable[[np.random.Generator], object], pause: float, random: np.random.Generator) -> int:
        done = 0
        while not (done and self._stop.wait(random.uniform(0, 2 * pause))):
            work(random)
            done += 1
        return done

    def _read(self, random: np.random.Generator) -> None:
        self._ledger.verify_calls(self._db, random)
        if random.random() < 0.2:
            self._ledger.verify_state(self._db, random)
            self._db.nearest(random.random((4000, 2)), 5, workers=2)
            next(self._db.iter_nearest(random.random(2)))

    def _share_commits(self, team: int) -> None:
        """A child that also made its parent's waiting writes would change their outcomes, which are checked."""
        self._streams.write(self._shared, team, _WRITES_A_THREAD)

    def _open_and_close(self, random: np.random.Generator) -> None:
        """One of the stores is open in other threads too, and the other is not."""
        for name in ("store", "other"):
            with kdstore.open(self._folder / name, dim=2) as db:
                db.info()

    def _load(self, random: np.random.Generator) -> None:
        """With the smaller budget, the load and the delete both rewrite the store."""
        with kdstore.open(self._db.path, memory=str(random.choice(["512KiB", "64MiB"]))) as db:
            assert db.load(kdstore.Batch(2 + random.random((len(_BULK_IDS), 2)), _BULK_IDS)) == len(_BULK_IDS)
            assert db.delete_box(*_BULK_BOX) == len(_BULK_IDS)

    def _back_up(self, name: str) -> None:
        self._db.backup(self._folder / name)
        shutil.rmtree(self._folder / name)
