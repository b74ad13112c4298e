"""Kills writers at random moments of their commits, loads, compactions and backups, and of commits that they share."""

import mmap
import os
import shutil
import time
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

import kdstore
from soaking import streams
from soaking.children import Child
from soaking.ledger import Ledger

_ACTIONS = ("transaction", "load", "delete_box", "compact", "backup")
_BULK_IDS = np.arange(20_000) + 2**50
_BULK_BOX = [2, 2], [3, 3]
_WRITERS = 2
_LONGEST_LIFE_SECONDS = 0.15  # some dozens of shared commits
_WARM_UP_WRITES = 60


class _Writers:
    """Each has a lane. The first also loads and deletes a block of points so large that both rewrite the store."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.path, self.backup, self.ledger = folder / "store", folder / "backup", Ledger(seed)
        self.doing = np.frombuffer(mmap.mmap(-1, _WRITERS), np.uint8)
        self.has_bulk = np.frombuffer(mmap.mmap(-1, 1), bool)  # as last acknowledged
        self._bulk = kdstore.Batch(2 + np.random.default_rng(seed).random((len(_BULK_IDS), 2)), _BULK_IDS)

    def open(self) -> kdstore.Store:
        return kdstore.open(self.path, dim=2, memory="2MiB")

    def write_for_ever(self, lane: int, seed: int) -> None:
        random, db = np.random.default_rng(seed), self.open()
        rare = ["bulk", "bulk"] if lane == 0 else ["compact", "backup"]
        while True:
            self.do(db, lane, str(random.choice(["transaction"] * 8 + rare)))

    def do(self, db: kdstore.Store, lane: int, action: str) -> None:
        if action == "bulk":
            action = "delete_box" if self.has_bulk[0] else "load"
        self.doing[lane] = _ACTIONS.index(action)
        if action == "transaction":
            self.ledger.step(db, lane)
        elif action == "compact":
            db.compact()
        elif action == "backup" and not self.backup.exists():
            db.backup(self.backup)
        elif action != "backup":
            changed = db.load(self._bulk) if action == "load" else db.delete_box(*_BULK_BOX)
            assert changed == len(_BULK_IDS)
            self.has_bulk[0] = action == "load"

    def verify(self, random: np.random.Generator) -> None:
        """And take what had been committed, but not yet acknowledged, as acknowledged."""
        with self.open() as db:
            assert db.check() == []
            self.ledger.verify_state(db, random)
            with db.transaction():  # the first writer after a kill settles a commit that was under way
                assert len(os.listdir(self.path)) == 3, "debris is left"
            self.ledger.acknowledged[:] = self.ledger.verify_state(db, random)
            bulk = db.count_box(*_BULK_BOX)
            assert bulk in (0, len(_BULK_IDS))
            assert bool(bulk) == self.has_bulk[0] or _ACTIONS[self.doing[0]] in ("load", "delete_box")
            self.has_bulk[0] = bool(bulk)
        if self.backup.exists():
            with kdstore.open(self.backup) as backup:
                assert backup.check() == []
            shutil.rmtree(self.backup)


def run(folder: Path, count: int, seed: int) -> dict[str, Any]:
    return kill_lone_writers(folder, count, seed) | kill_teams(folder, count, seed)


def kill_lone_writers(folder: Path, count: int, seed: int) -> dict[str, Any]:
    random, writers, during = np.random.default_rng(seed), _Writers(folder, seed), Counter[str]()
    with writers.open() as db:
        writers.ledger.begin(db)
        start = time.monotonic()
        for action in ("bulk", "bulk", "backup"):
            writers.do(db, 0, action)
        # So that kills fall all over the slow actions, on any machine.
        longest = time.monotonic() - start
    for turn in range(-(-count // _WRITERS)):
        # With a bystander, LMDB's reader table and mutex outlive the kill. Without, they are made anew.
        bystander = writers.open() if turn % 4 else None
        children = [Child(writers.write_for_ever, lane, random.integers(2**32)) for lane in range(_WRITERS)]
        with children[0], children[1]:
            for lane in random.permutation(_WRITERS):
                time.sleep(random.uniform(0, longest))
                children[lane].kill()
                during[f"killed in or waiting for {_ACTIONS[writers.doing[lane]]}"] += 1
        writers.verify(random)
        if bystander is not None:
            bystander.close()
    return {"kills": during.total(), "transactions": int(writers.ledger.acknowledged.sum()), **during}


def kill_teams(folder: Path, count: int, seed: int) -> dict[str, Any]:
    """Kill processes whose threads share commits, through blocking calls and through `writer()`."""
    random, work, figures = np.random.default_rng(seed), streams.Streams(), Counter[str]()
    path = folder / "streams"

    def write_for_ever(team: int) -> None:
        work.write(streams.open_store(path), team)

    def verify() -> Counter[str]:
        acknowledged, seen = work.acknowledged.tolist(), Counter[str]()
        with streams.open_store(path) as db:
            assert db.check() == []
            streams.verify(db, acknowledged)
            with db.transaction():  # the first writer after a kill settles a commit that was under way
                pass
            streams.verify(db, acknowledged)
            work.clear(db)
        for stream, count in enumerate(acknowledged):
            seen["blocking calls" if streams.is_blocking(stream) else "futures"] += count
        return seen

    with streams.open_store(path) as db:
        work.write(db, 0, _WARM_UP_WRITES)  # children then inherit the kernels
    verify()
    for turn in range(-(-count // streams.TEAMS)):
        with streams.open_store(path) if turn % 4 else nullcontext(), ExitStack() as stack:
            children = [stack.enter_context(Child(write_for_ever, team)) for team in range(streams.TEAMS)]
            for team in random.permutation(streams.TEAMS):
                time.sleep(random.uniform(0, _LONGEST_LIFE_SECONDS))
                children[team].kill()
                figures["kills among shared commits"] += 1
            figures.update(verify())
    return figures
