"""Lets the writes of one process that wait together share a commit.

A lone writer commits on its own thread. The others queue, and a thread that lasts while any wait commits for them all.
So Ctrl-C, which only the main thread gets, never cuts short the writes of others.
"""

import _thread
import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from kdstore import forking
from kdstore.errors import REFUSALS, BusyError, InvalidInputError
from kdstore.interrupts import with_cleanup
from kdstore.storage.lock import is_held_by_this_thread
from kdstore.store.changes import Change
from kdstore.store.futures import Gate, Write, finish
from kdstore.store.settings import Options
from kdstore.store.turn import Turn

if TYPE_CHECKING:
    from kdstore.write.editor import Editor

MOST_WAITING_BYTES = 16 << 20  # about 32,000 writes of one record
_SECONDS_TO_RETURN = 0.005  # the callers only need the GIL in turn, unless Ctrl-C has taken one away
_MOST_SHARED_BYTES = 1 << 20  # a larger call gains nothing by sharing, and would hold the others up

_queues: "weakref.WeakValueDictionary[tuple[str, Options], CommitQueue]" = weakref.WeakValueDictionary()
_registry = _thread.allocate_lock()


class Group:
    """Writes that will be taken together."""

    def __init__(self, new_turn: Callable[[], Turn], gate: Gate) -> None:
        self.new_turn, self.gate = new_turn, gate
        self.writes: list[Write] = []
        self.size = 0
        self.has_timed_out = False
        self.callers: set[object] = set()  # the blocking calls that have yet to return
        self.returned = Gate()  # opens when the last has


class CommitQueue:
    """Get one from `queue_for`."""

    def __init__(self, path: str, timeout: float | None) -> None:
        self._path, self._timeout = path, timeout
        self._reset()

    def _reset(self) -> None:
        self._lock, self._draining = _thread.allocate_lock(), _thread.allocate_lock()
        self._waiting: Group | None = None
        self._taken: Group | None = None
        self._lone_writer: object = None
        self.process = os.getpid()
        self._has_thread = False
        self._drainer: int | None = None  # the thread that is committing, or running callbacks

    def run(self, change: Change, new_turn: Callable[[], Turn]) -> Any:
        """Make a change durably, and return its result."""
        token = object()

        def alone() -> tuple[Any] | None:
            with self._lock:
                if self._lone_writer is self._waiting is self._taken is None:
                    self._lone_writer = token
            if self._lone_writer is token or change[2] > _MOST_SHARED_BYTES or not self.may_wait():
                return (new_turn().run(partial(_make_one, change)),)
            return None

        def step_back() -> None:
            if self._lone_writer is token:
                self._lone_writer = None

        done = with_cleanup(alone, step_back)
        return self._share(change, new_turn) if done is None else done[0]

    def submit(self, write: Write, size: int, new_turn: Callable[[], Turn]) -> Group:
        """Queue a write. If too many are waiting, wait for room first."""
        while True:
            with self._lock:
                if (group := self._waiting) is None:
                    group = self._waiting = Group(new_turn, Gate(self._prepare_to_wait))
                if group.size < MOST_WAITING_BYTES or self._drainer == _thread.get_ident():
                    write.gate = group.gate
                    group.size += size
                    group.writes.append(write)
                    break
                ahead = self._taken or group
            ahead.gate.wait()
            time.sleep(0)  # the thread that opened the gate has yet to take the next group
        if not self._has_thread:
            self._start()
        return group

    def wait_for_all(self) -> None:
        """Wait until all writes that are queued now are done."""
        with self._lock:
            last = self._waiting or self._taken
        if last is not None:
            last.gate.wait()

    def may_wait(self) -> bool:
        """Tell whether the queue can move while this thread waits."""
        return self._drainer != _thread.get_ident() and not is_held_by_this_thread(self._path)

    def drain(self) -> None:
        """Commit until nothing is waiting."""
        with self._draining:
            self._drainer = _thread.get_ident()
            try:
                while (group := self._next()) is not None:
                    self._commit(group)
            finally:
                self._drainer = None

    def abandon(self) -> None:
        """Leave the waiting writes to the parent of a forked child."""
        for group in filter(None, (self._waiting, self._taken)):
            for write in group.writes:
                write.abandon(InvalidInputError("a waiting write does not survive fork: the parent makes it"))
        self._reset()

    def _share(self, change: Change, new_turn: Callable[[], Turn]) -> Any:
        deadline = None if self._timeout is None else time.monotonic() + self._timeout
        while True:
            write = Write(*change[:2])
            wait = partial(self._wait_for, write, change[2], new_turn, deadline)
            # A group's time runs from when its first write came.
            has_timed_out = with_cleanup(wait, partial(self._withdraw, write))
            if not has_timed_out or deadline is None or time.monotonic() >= deadline:
                return write.result()

    def _wait_for(self, write: Write, size: int, new_turn: Callable[[], Turn], deadline: float | None) -> bool:
        """Queue a write and wait until it is done. Returns whether its group gave up waiting for the lock."""
        group = self.submit(write, size, new_turn)
        group.callers.add(write)
        if not group.gate.wait(None if deadline is None else deadline - time.monotonic()):
            if self._withdraw(write):
                raise BusyError(f"another writer held {self._path} for more than {self._timeout} s")
            group.gate.wait()
        with self._lock:
            group.callers.discard(write)
            if not (group.callers or group.returned.is_open):
                group.returned.open()
        return group.has_timed_out

    def _withdraw(self, write: Write) -> bool:
        """Take a write out of the queue, unless its commit has begun. Returns whether it did."""
        with self._lock:
            if (group := self._waiting) is None or write.done() or write not in group.writes:
                return False
            group.writes.remove(write)
            group.callers.discard(write)
        if not self._has_thread:
            self._start()  # Ctrl-C may have come first
        return True

    def _prepare_to_wait(self) -> None:
        if not self.may_wait():
            raise BusyError(
                f"this thread cannot wait for writes to {self._path}, since they are waiting for it: "
                "it is inside transaction(), or in a future's callback"
            )
        if not self._has_thread:
            self._start()

    def _start(self) -> None:
        # The interpreter waits for a thread that is no daemon, so an exit drops nothing. A second one does no harm.
        try:
            self._has_thread = True
            threading.Thread(target=self.drain, name="kdstore commits", daemon=False).start()
        except RuntimeError:  # there is no thread to be had
            self._has_thread = False
            if self.may_wait():
                self.drain()
        except BaseException:
            self._has_thread = False
            raise

    def _next(self) -> Group | None:
        with self._lock:
            self._taken, self._has_thread = None, self._waiting is not None
            return self._waiting

    def _take(self) -> None:
        with self._lock:
            self._taken, self._waiting = self._waiting, None

    def _take_if_empty(self) -> bool:
        """Take the group if all its writes were withdrawn, and return whether they were."""
        with self._lock:
            if self._waiting is not None and not self._waiting.writes:
                self._taken, self._waiting = self._waiting, None
            return self._taken is not None

    def _commit(self, group: Group) -> None:
        def commit(editor: "Editor") -> None:
            self._take()  # only now, so that all who came during the wait for the lock are in it
            _make_all(editor, group.writes)

        turn = None
        try:
            if not self._take_if_empty():
                (turn := group.new_turn()).run(commit)
        except BaseException as failure:
            if self._taken is not group:
                self._take()
                group.has_timed_out = isinstance(failure, BusyError)
            _recover(group, group.writes, failure, turn is not None and turn.has_left_no_commit)
        is_crowded = len(group.callers) > 1
        finish(group.writes, group.gate)
        if is_crowded:
            # Callers that write again at once then join the next commit, and not the one after it.
            group.returned.wait(_SECONDS_TO_RETURN)


def queue_for(path: str, options: Options) -> CommitQueue:
    """Return the queue of all handles that have this path and these options."""
    with forking.postponed(), _registry:
        return _queues.setdefault((path, options), CommitQueue(path, options.timeout))


def _make_one(change: Change, editor: "Editor") -> Any:
    result = change[0](editor, change[1])
    editor.commit()
    return result


def _make_all(editor: "Editor", writes: list[Write]) -> None:
    for write in writes:
        try:
            write.note(write.make(editor, write.argument))
        except REFUSALS as refusal:
            write.note(failure=refusal.with_traceback(None))
    editor.commit()


def _recover(group: Group, writes: list[Write], failure: BaseException, may_retry: bool) -> None:
    """Deal with a commit that failed. One write may be to blame, so halves are tried until that one fails alone."""
    if not may_retry or len(writes) == 1:
        for write in writes:
            write.note(failure=failure)
        return
    for half in writes[: len(writes) // 2], writes[len(writes) // 2 :]:
        turn = None
        try:
            (turn := group.new_turn()).run(partial(_make_all, writes=half))
        except BaseException as again:
            _recover(group, half, again, turn is not None and turn.has_left_no_commit)


def _drain_all() -> None:
    """Commit what was queued after the interpreter waited for threads."""
    for queue in list(_queues.values()):
        if queue.may_wait():
            queue.drain()


def _abandon_all() -> None:
    for queue in list(_queues.values()):
        queue.abandon()


atexit.register(_drain_all)
forking.in_every_child(_abandon_all)
