"""Sends real SIGINTs at random moments of every kind of call, and checks what each one leaves behind."""

import gc
import os
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

import kdstore
from soaking.children import Child, expect_progress
from soaking.states import insert, random_records, state_of

_BASE, _FEW, _MANY = 3000, 60, 2000
_EXTRA_BOX = [2, 2], [3, 3]
_SMALL_MEMORY = "256KiB"
_DOUBLE_SHARE = 0.3
_GAP_SECONDS = 1e-6, 3e-3
_NOTICE_SECONDS = 0.001  # for the other process to wake up
# A thread that has done its work is still listed until the system has ended it.
_THREAD_EXIT_SECONDS = 2


class _Call(NamedTuple):
    """`before` and `after` are how many extra records the store has. A call may also make a store at a new path."""

    action: Callable[[], object]
    before: int = 0
    after: int = 0
    makes_store: bool = False
    # Another thread commits it, and may finish after the call has raised.
    is_queued: bool = False
    # The counts of extra records that a part of its writes leaves.
    between: tuple[int, ...] = ()


def run(folder: Path, count: int, seed: int) -> dict[str, Any]:
    return Child(_run, folder, count, seed).result(None)


def _run(folder: Path, count: int, seed: int) -> dict[str, Any]:
    ours, theirs = Pipe()
    with Child(_serve, theirs, ours):
        theirs.close()
        victim = _Victim(folder, ours, seed)
        figures, names = Counter[str](), list(victim.calls)
        for turn in range(count):
            name = names[turn % len(names)]
            try:
                figures.update(victim.interrupt(name))
            except Exception as error:
                error.add_note(f"at interrupt {turn}, in {name}. Its signals came at {victim.hits}")
                raise
        return {"interrupts": count, "kinds of call": min(count, len(names)), **figures}


def _serve(requests: Connection, other_end: Connection) -> None:
    """Be the other process. Signals from a thread would come only when the victim lets go of the GIL."""
    other_end.close()
    with suppress(EOFError):
        while True:
            function, *args = requests.recv()
            expect_progress(100)  # sooner than the victim, which is waiting for this
            try:
                requests.send(function(*args))
            except kdstore.Error as error:
                requests.send(f"in another process: {error!r}")
            expect_progress(0)


def _send_signals(pid: int, moments: list[float]) -> None:
    for moment in moments:
        _wait_until(moment)
        os.kill(pid, signal.SIGINT)


def _wait_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic() - 0.0002))  # a sleep overruns by about this much
    while time.monotonic() < moment:
        pass


def _write_at_once(path: Path) -> None:
    with kdstore.open(path, timeout=0) as db, db.transaction():
        pass


def _exposed(action: Callable[[], object]) -> None:
    """Only a signal that comes inside this function raises, so none can hit the checks."""
    action()


def _listed(kind: str) -> set[str]:
    return set(os.listdir(f"/proc/self/{kind}"))


class _Victim:
    def __init__(self, folder: Path, other_process: Connection, seed: int) -> None:
        self._random, self._other_process = np.random.default_rng(seed), other_process
        self._path, self._saved, self._new = folder / "store", folder / "saved", folder / "new"
        self._db = kdstore.open(self._path, dim=2)
        self._small = kdstore.open(self._path, memory=_SMALL_MEMORY)
        self._db.load(random_records(self._random, range(_BASE)))
        self._db.backup(self._saved)
        self._extra = random_records(self._random, range(_BASE, _BASE + _MANY), corner=2)
        self.calls = self._calls()
        self._states, self._seconds = {}, {}
        for extra in (0, 1, _FEW, _MANY):
            self._prepare(extra)
            self._states[extra] = state_of(self._db)
        for name, call in [*self.calls.items()] * 2:  # the first round loads the kernels
            expect_progress()
            self._prepare(call.before)
            start = time.monotonic()
            call.action()
            self._seconds[name] = time.monotonic() - start
            assert state_of(self._db) == self._states[call.after]
        self._prepare(0)
        self._threads, self._descriptors = _listed("task"), len(_listed("fd"))
        self.hits: list[list[str]] = []  # the stack at each signal that raised
        signal.signal(signal.SIGINT, self._on_signal)
        sys.unraisablehook = self._on_unraisable
        gc.disable()  # what only the collector would free counts as held

    def _calls(self) -> dict[str, _Call]:
        db, small, queries = self._db, self._small, self._random.random((20_000, 2))

        def open_and_close() -> None:
            for path in (self._saved, self._path):
                with kdstore.open(path) as opened:
                    len(opened)

        def read_singly(view: Any = db) -> None:
            for query in queries[:10]:
                view.nearest(query, 3), view.within(query, 0.02), view.count_box(query, query + 0.1), view.get(7)

        def read_in_threads() -> None:
            db.nearest(queries, 5, workers=2), db.within(queries, 0.01, workers=2)

        def iterate() -> None:
            list(islice(db.iter_nearest(queries[0]), 300)), list(db.iter_box())

        def read_snapshots() -> None:
            for query in queries[:10]:
                with db.snapshot() as view:
                    view.nearest(query)

        def transact() -> None:
            with db.transaction() as tx:
                insert(tx, self._first(_FEW))
                read_singly(tx)
                tx.delete(range(_BASE + 1, _BASE + _FEW))

        def share_a_commit() -> None:
            with db.writer() as writer:
                writer.update(7, payloads=7)  # changes nothing, but the next call must queue behind it
                insert(db, self._first(_FEW))

        def queue_writes() -> None:
            with db.writer() as writer:
                writer.insert(self._extra.points[0], _BASE, labels=0, payloads=self._extra.payloads[0])
                for _ in range(_FEW):
                    writer.update(7, payloads=7)
                few = self._first(_FEW)
                writer.upsert(few.points, few.ids, labels=few.labels, payloads=few.payloads).result()

        return {
            "open": _Call(open_and_close),
            "creation": _Call(lambda: kdstore.open(self._new, dim=2).close(), makes_store=True),
            "single reads": _Call(read_singly),
            "threaded batches": _Call(read_in_threads),
            "iterators": _Call(iterate),
            "snapshots": _Call(read_snapshots),
            "small insert": _Call(lambda: insert(db, self._first(1)), after=1),
            "small delete": _Call(lambda: db.delete(_BASE), before=1),
            "transaction": _Call(transact, after=1),
            "shared commit": _Call(share_a_commit, after=_FEW, is_queued=True),
            "writer": _Call(queue_writes, after=_FEW, is_queued=True, between=(1,)),
            "staged rebuild": _Call(lambda: insert(small, self._extra), after=_MANY),
            "load in place": _Call(lambda: db.load(self._first(_FEW)), after=_FEW),
            "rewriting load": _Call(lambda: small.load(self._extra), after=_MANY),
            "delete_box in place": _Call(lambda: db.delete_box(*_EXTRA_BOX), before=_FEW),
            "rewriting delete_box": _Call(lambda: small.delete_box(*_EXTRA_BOX), before=_MANY),
            "compact": _Call(db.compact),
            "backup": _Call(lambda: db.backup(self._new), makes_store=True),
            "restore": _Call(lambda: db.restore(self._saved), before=_FEW),
            "check": _Call(db.check),
        }

    def interrupt(self, name: str) -> list[str]:
        """Repeat the call until a signal lands inside it, check the aftermath, and say what happened."""
        call, self.hits = self.calls[name], []
        while not self.hits:
            expect_progress()
            self._prepare(call.before)
            moments = [self._random.uniform(0, self._seconds[name])]
            if self._random.random() < _DOUBLE_SHARE:
                moments.append(moments[0] + np.exp(self._random.uniform(*np.log(_GAP_SECONDS))))
            interruption = self._call_under_fire(name, moments)
        # Python drops an exception that is raised in a finalizer, and the call then goes on.
        happened = ["raised" if interruption else "dropped by Python in a finalizer"]
        happened += ["hit twice"] * (len(self.hits) > 1)
        is_done = self._require_usable(call, may_be_undone=interruption is not None)
        if call.before != call.after:
            happened.append("writes that were whole" if is_done else "writes that were absent")
        del interruption
        assert self._db.info()["readers"] == 0, "a reader is left"
        self._prepare(0)
        assert len(_listed("fd")) <= self._descriptors, f"a descriptor has leaked: {_open_files()}"
        assert self._db.check() == []
        gc.collect(1)
        return happened

    def _call_under_fire(self, name: str, moments: list[float]) -> KeyboardInterrupt | None:
        start = time.monotonic() + _NOTICE_SECONDS
        self._other_process.send((_send_signals, os.getpid(), [start + moment for moment in moments]))
        _wait_until(start)
        try:
            _exposed(self.calls[name].action)
            self._seconds[name] = (self._seconds[name] + time.monotonic() - start) / 2
            return None
        except KeyboardInterrupt as interruption:
            return interruption
        finally:
            self._other_process.recv()

    def _require_usable(self, call: _Call, may_be_undone: bool) -> bool:
        """Check all that must hold while the exception is alive, and return whether the write was made."""
        if call.is_queued:
            self._wait_for_threads()
        writers = [self._write_from_other_process, _write_at_once]
        for place in self._random.permutation(len(writers)):
            writers[place](self._path)
        state = state_of(self._db)
        allowed = (call.after, call.before, *call.between) if may_be_undone else (call.after,)
        assert state in [self._states[extra] for extra in allowed], state
        self._wait_for_threads()
        assert state_of(self._db) == state, "the write went on after the call had ended"
        assert self._db.delete(self._db.insert([9, 9])) == 1
        assert state_of(self._db) == state, "a write was left waiting for the next one"
        if call.makes_store:
            if may_be_undone and not (self._new / "CURRENT").exists():
                call.action()
            self._write_from_other_process(self._new)
            with kdstore.open(self._new) as made:
                assert made.check() == []
                assert len(made) == 0 or state_of(made) == state
        return state == self._states[call.after]

    def _wait_for_threads(self) -> None:
        deadline = time.monotonic() + _THREAD_EXIT_SECONDS
        while not _listed("task") <= self._threads:
            assert time.monotonic() < deadline, "a thread is left running"
            time.sleep(0.001)

    def _write_from_other_process(self, path: Path) -> None:
        self._other_process.send((_write_at_once, path))
        assert (failure := self._other_process.recv()) is None, failure

    def _prepare(self, extra: int) -> None:
        """Leave the store with this many extra records, and both handles on its current generation."""
        self._db.upsert([9, 9], _BASE)  # a real commit, so that what a writer keeps open is always open
        self._db.delete(self._extra.ids)
        insert(self._db, self._first(extra))
        self._small.nearest([0, 0])
        shutil.rmtree(self._new, ignore_errors=True)

    def _first(self, count: int) -> kdstore.Batch:
        extra = self._extra
        return kdstore.Batch(extra.points[:count], extra.ids[:count], extra.labels[:count], extra.payloads[:count])

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        places = []
        while frame is not None and frame.f_code is not _exposed.__code__:
            places.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} {frame.f_code.co_name}")
            frame = frame.f_back
        if frame is not None:
            self.hits.append(places)
            raise KeyboardInterrupt

    def _on_unraisable(self, report: Any) -> None:
        if report.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(report)


def _open_files() -> list[str]:
    paths = (os.path.realpath(f"/proc/self/fd/{number}") for number in _listed("fd"))
    return sorted(path for path in paths if not path.startswith("/proc/"))
