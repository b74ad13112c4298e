"""The program that is recorded: every kind of write, some of them killed, with notes on when each call returned.

Each store lies in a folder of its own, which stands for a disk. The notes are written to a file, so that they take
their place in the trace among the other system calls. Only one process works at a time.
"""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

import kdstore
from soaking import streams
from soaking.children import Child
from soaking.power.disk import MAPPED_FILES, read_tree, tree_digest
from soaking.power.events import Acknowledged, Called, Event, Killed, Observed, Progressed
from soaking.states import insert, random_records, state_of

NOTES = "notes"
STORE = "new/parents/store"
SHARED = "shared"  # the disk whose store holds streams
# Each disk, and the call that makes its store.
DISKS = {
    "writes": "open",
    SHARED: "open",
    "killed-creation": "open",
    "killed-mkdir": "open",
    "backup": "backup",
    "killed-backup": "backup",
    "restored": "restore",
    "killed-restore": "restore",
}
_SMALL_MEMORY = "64KiB"
_WRITES_A_THREAD = 8
_RENAMES = ("rename", "replace")


class _Workload:
    def __init__(self, root: Path, seed: int) -> None:
        self._root, self._random, self._next_id = root, np.random.default_rng(seed), 0
        self._notes = os.open(root / NOTES, os.O_WRONLY | os.O_CREAT)

    def run(self) -> None:
        path, backup = self._path("writes"), self._path("backup")
        self._call("writes", "creation", lambda: kdstore.open(path, dim=2).close())
        self._write_in_every_way()
        self._call("restored", "restore to a new path", lambda: kdstore.restore(self._path("restored"), backup))
        self._insert_anew("restored")
        self._kill_switches()
        self._kill("killed-creation", "creation", lambda: kdstore.open(self._path("killed-creation"), dim=2))
        self._kill("killed-mkdir", "creation", lambda: kdstore.open(self._path("killed-mkdir"), dim=2), 2, ("mkdir",))
        # The first rename of a copy is that of its pointer, and the second gives the copy its name.
        self._kill("killed-backup", "backup", lambda: kdstore.open(path).backup(self._path("killed-backup")), 2)
        self._kill("killed-restore", "restore", lambda: kdstore.restore(self._path("killed-restore"), backup), 2)
        for disk in ("killed-creation", "killed-mkdir", "killed-backup", "killed-restore"):
            self._insert_anew(disk)
        self._share_commits()

    def _share_commits(self) -> None:
        path, work = self._path(SHARED), streams.Streams(lambda *done: self._note(SHARED, Progressed(*done)))
        self._call(SHARED, "creation", lambda: streams.open_store(path).close())
        with streams.open_store(path) as db:
            self._call(SHARED, "shared commits", lambda: work.write(db, 0, _WRITES_A_THREAD))

    def _kill_switches(self) -> None:
        """The next writer is a new handle the first time, and after that one that has written before."""
        path, records = self._path("writes"), self._records(400)
        self._kill("writes", "compaction", lambda: kdstore.open(path).compact())
        with kdstore.open(path, memory=_SMALL_MEMORY) as db:

            def write() -> None:
                self._call("writes", "insert by another writer", lambda: insert(db, self._records(2)))

            write()
            self._kill("writes", "rewriting load", lambda: db.load(records))
            write()
            self._kill("writes", "restore", lambda: db.restore(self._path("backup")))
            write()

    def _write_in_every_way(self) -> None:
        path, backup = self._path("writes"), self._path("backup")

        def call(name: str, action: Callable[[], object]) -> None:
            self._call("writes", name, action)

        def transact() -> None:
            with db.transaction() as tx:
                insert(tx, self._records(30))
                tx.delete(self._random.choice(200, 20))
                tx.upsert(self._random.random((5, 2)), range(5))

        with kdstore.open(path) as db, kdstore.open(path, memory=_SMALL_MEMORY) as small:
            call("first insert", lambda: insert(db, self._records(200)))
            with db.snapshot():  # leaves a reader in the copies of the reader table
                call("small insert", lambda: insert(db, self._records(1)))
                call("update", lambda: db.update(7, payloads="large " * 1000))
            call("delete", lambda: db.delete(range(50, 60)))
            call("transaction", transact)
            self._call("backup", "backup", lambda: db.backup(backup))
            call("load in place", lambda: db.load(self._records(100)))
            call("staged rebuild", lambda: small.insert(2 + self._random.random((1500, 2)), self._ids(1500)))
            call("rewriting delete_box", lambda: small.delete_box([2, 2], [3, 3]))
            call("delete_box in place", lambda: db.delete_box([0, 0], [0.3, 0.3]))
            call("rewriting load", lambda: small.load(self._records(400)))
            call("compaction", db.compact)
            call("insert after compaction", lambda: insert(db, self._records(3)))
            call("restore", lambda: db.restore(backup))
            call("insert after restore", lambda: insert(db, self._records(3)))

    def _call(self, disk: str, name: str, action: Callable[[], object]) -> None:
        self._note(disk, Called(name))
        action()
        self._note(disk, Acknowledged())
        self._observe(disk)

    def _kill(
        self, disk: str, name: str, action: Callable[[], object], count: int = 1, steps: tuple[str, ...] = _RENAMES
    ) -> None:
        """Kill a writer just after the `count`-th of these steps, before it can sync."""
        self._note(disk, Called(f"killed {name}"))
        assert Child(_die_after, steps, count, action).result(if_killed=True), f"the {name} was not killed"
        self._note(disk, Killed())
        self._observe(disk)

    def _insert_anew(self, disk: str) -> None:
        # This open may be the creation, whose empty store is a committed state too. It promises nothing by itself.
        self._note(disk, Called("open by another writer"))
        with kdstore.open(self._path(disk), dim=2) as db:
            self._observe(disk)
            self._call(disk, "insert by another writer", lambda: insert(db, self._records(2)))

    def _observe(self, disk: str) -> None:
        state = None
        with suppress(kdstore.StoreNotFoundError), kdstore.open(self._path(disk), readonly=True) as db:
            state = state_of(db)
        for table in self._path(disk).glob("gen-*/lock.mdb"):
            # Writing the table over itself puts into the trace what was stored through its map.
            with table.open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), file.read().rstrip(b"\0"), 0)
        self._note(disk, Observed(state, tree_digest(read_tree(self._root / disk), MAPPED_FILES)))

    def _note(self, disk: str, note: Event) -> None:
        os.write(self._notes, pickle.dumps((disk, note)))

    def _path(self, disk: str) -> Path:
        return self._root / disk / STORE

    def _ids(self, count: int) -> range:
        self._next_id += count
        return range(self._next_id - count, self._next_id)

    def _records(self, count: int) -> kdstore.Batch:
        return random_records(self._random, self._ids(count))


def _die_after(steps: tuple[str, ...], count: int, action: Callable[[], object]) -> None:
    def deadly(step: Callable[..., None]) -> Callable[..., None]:
        def call(*args: object, **keywords: object) -> None:
            nonlocal count
            step(*args, **keywords)
            if (count := count - 1) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        return call

    for name in steps:
        setattr(os, name, deadly(getattr(os, name)))
    action()


if __name__ == "__main__":
    _Workload(Path(sys.argv[1]), int(sys.argv[2])).run()
