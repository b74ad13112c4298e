"""Lets the writes of one process that wait together share a commit.

A lone writer commits on its own thread. The others join the waiting group, which gets a thread of its own. So Ctrl-C,
which only the main thread gets, never cuts short the writes of others.

Callers take no lock here, since a signal handler may write or flush at any moment. A write belongs to whoever gets it
out of its group's deque, which is atomic.
"""

import _thread
import math
import os
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kdstore import forking
from kdstore.errors import BusyError, InvalidInputError
from kdstore.interrupts import with_cleanup
from kdstore.storage.directory import Directory
from kdstore.storage.layout import Layout
from kdstore.storage.lock import too_long
from kdstore.store import outcomes
from kdstore.store.changes import Change
from kdstore.store.futures import Callbacks, Gate, Write, finish
from kdstore.store.settings import Options
from kdstore.store.turn import Turn

NewTurn = Callable[[Options], Turn]

MOST_WAITING_BYTES = 16 << 20  # about 32,000 writes of one record
_MOST_SHARED_BYTES = 1 << 20  # a larger call gains nothing by sharing, and would hold the others up
_SECONDS_TO_RETURN = 0.005  # callers only need the GIL in turn, unless Ctrl-C has taken one away
_LATENESS = 0.05  # of the timeout: writes whose time is up within this share of it fail together

_queues: "weakref.WeakValueDictionary[object, CommitQueue]" = weakref.WeakValueDictionary()
_registry = _thread.RLock()
_is_exiting = False


class Group:
    """Writes that will be taken together."""

    new_turn: NewTurn

    def __init__(self, queue: "CommitQueue") -> None:
        self._queue = weakref.ref(queue)
        self.writes = deque[Write]()
        self.taken: list[Write] = []
        self.size = 0
        self.is_taken = self.is_expiring = self.is_over = False
        self.expired_until = -math.inf  # all writes that came before this time have failed for lack of the lock
        self.has_thread = False  # if it is wrongly False, a second thread finds nothing to do
        self.gate = Gate()  # opens when some of its writes are done; a new one is then there for the others
        self.callers: set[Write] = set()  # the blocking calls that have yet to return
        self.returned = _thread.allocate_lock()  # is released when the last has
        self.returned.acquire()

    def wait_for(self, is_done: Callable[[], bool], timeout: float | None = None) -> bool:
        """Return whether that came true in time."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            gate = self.gate  # before the question, or an opening could be missed
            if is_done():
                return True
            if (queue := self._queue()) is not None:
                queue.prepare_to_wait(self, is_endless=timeout is None)
            if not gate.wait(None if deadline is None else deadline - time.monotonic()):
                return is_done()

    def wait_for_all(self, timeout: float | None) -> bool:
        """Wait for the writes that it has now."""
        now = time.monotonic() if self.writes or self.is_taken or self.is_expiring else None
        # While the lock cannot be had, later writes keep coming, and those of before expire.
        return now is None or self.wait_for(lambda: self.is_over or self.expired_until >= now, timeout)

    def has_room(self) -> bool:
        return self.is_taken or self.size < MOST_WAITING_BYTES

    def withdraw(self, write: Write) -> bool:
        """Take a write out again, unless its commit has begun. Returns whether it did."""
        try:
            self.writes.remove(write)
        except (ValueError, IndexError):
            return False
        return True


class CommitQueue:
    """Get one from `queue_for`."""

    def __init__(self, directory: Directory, options: Options) -> None:
        # Not the directory itself, which would keep a closed store's files open.
        self._path, self._is_locked_here, self._options = directory.path, directory.is_locked_here, options
        self._reset()

    def _reset(self) -> None:
        self.process = os.getpid()
        self._waiting = Group(self)
        self._taken: Group | None = None
        self._committing = _thread.allocate_lock()  # held by the thread of a group
        self._free_since = -math.inf  # when the last group's commit ended
        self._lone_writer: object = None
        self.callbacks = Callbacks()

    def run(self, change: Change, new_turn: NewTurn) -> Any:
        """Make a change durably, and return its result."""
        make, argument, size = change
        write = Write(make, argument)

        def work() -> Any:
            if self._lone_writer is self._taken is None and not self._waiting.writes:
                self._lone_writer = write
            elif size <= _MOST_SHARED_BYTES and self.may_wait():
                self.submit(write, size, new_turn)
                write.group.callers.add(write)
                return write.result()
            else:
                self.let_earlier_writes_pass()
            return outcomes.make_one(new_turn(self._options), write)

        def leave() -> None:
            if self._lone_writer is write:
                self._lone_writer = None
            elif (group := write.group) is not None:
                if not write.done():
                    group.withdraw(write)
                group.callers.discard(write)
                if not group.callers and write.done():
                    with suppress(RuntimeError):
                        group.returned.release()

        return with_cleanup(work, leave)

    def submit(self, write: Write, size: int, new_turn: NewTurn) -> None:
        """Queue a write. If too many are waiting, wait for room first."""
        while (full := self._waiting).size >= MOST_WAITING_BYTES:
            full.wait_for(full.has_room)
        if self._options.timeout is not None:
            write.deadline = time.monotonic() + self._options.timeout
        while True:
            write.group = group = self._waiting
            group.new_turn = new_turn
            group.size += size
            group.writes.append(write)
            if self._waiting is group or not group.withdraw(write):
                break
        if not group.has_thread:
            self._start(group)
        if _is_exiting and self.may_wait():
            self.flush()

    def write_to_wait_for(self) -> Write | None:
        """Return a waiting write if the queue is half full or more. When it is done, there has been room."""
        group = self._waiting
        if group.size < MOST_WAITING_BYTES // 2:
            return None
        # A blocking call may be withdrawn, and is then never done.
        return next((write for write in group.writes.copy() if write.owner is not None), None)

    def wait_for_all(self, timeout: float | None = None) -> bool:
        """Wait until all writes that are queued now are done. Returns whether they were in time."""
        return self._waiting.wait_for_all(timeout) and ((taken := self._taken) is None or taken.wait_for_all(timeout))

    def flush(self) -> None:
        """Wait until all writes that are queued now are done, and their callbacks too."""
        self.wait_for_all()
        self.callbacks.run(must_wait=True)

    def let_earlier_writes_pass(self) -> None:
        """Keep a write that does not queue from overtaking those that have."""
        if self.may_wait() and not self.wait_for_all(self._options.timeout):
            raise too_long(self._path, self._options.timeout)

    def may_wait(self) -> bool:
        """Tell whether the queue can move while this thread waits."""
        return not self._is_locked_here()

    def prepare_to_wait(self, group: Group, is_endless: bool) -> None:
        if is_endless and not self.may_wait():
            raise BusyError(f"this thread is already writing to {self._path}, so it cannot wait for other writes")
        if not group.has_thread:
            self._start(group)  # Ctrl-C, or a signal's handler, has come first

    def abandon(self) -> None:
        """Leave the waiting writes to the parent of a forked child."""
        for group in filter(None, (self._waiting, self._taken)):
            for write in *group.writes, *group.taken:
                if not write.done():
                    write.abandon(InvalidInputError("a waiting write does not survive fork: the parent makes it"))
        self._reset()

    def _start(self, group: Group) -> None:
        try:
            _thread.start_new_thread(self._attempt, (group,))
            group.has_thread = True
        except RuntimeError:  # there is no thread to be had
            if self.may_wait():
                self._attempt(group)

    def _attempt(self, group: Group) -> None:
        """Commit the group, or fail those of its writes whose time is up first."""
        with self._committing:
            try:
                is_done = group is not self._waiting or self._commit(group, self._deadline_of(group))
            finally:
                self._taken = None
            if not is_done:
                self._expire(group)
        if not is_done:
            self._start(group)
        self.callbacks.run(must_wait=False)

    def _deadline_of(self, group: Group) -> float:
        """Return when its first write's time is up. The wait for this queue's own commits does not count."""
        if (timeout := self._options.timeout) is not None:
            with suppress(IndexError):
                return max(group.writes[0].deadline, self._free_since + timeout) + _LATENESS * timeout
        return math.inf if timeout is None else time.monotonic() + timeout

    def _commit(self, group: Group, deadline: float) -> bool:
        """Return False if the lock was not had in time."""

        def take() -> list[Write]:
            if self._waiting is group:
                group.is_taken = True
                self._taken, self._waiting = group, Group(self)
                with suppress(IndexError):
                    while True:
                        group.taken.append(group.writes.popleft())
            return group.taken

        def new_turn() -> Turn:
            timeout = self._options.timeout if self._taken is group else _until(deadline)
            return group.new_turn(self._options._replace(timeout=timeout))

        # They are taken only under the lock, so that all who come during the wait for it are among them.
        if (group.writes or take()) and not outcomes.make_all(new_turn, take):
            return False
        is_crowded = len(group.callers) > 1
        self.callbacks.due += finish(group.taken)
        group.is_over, group.taken = True, []
        group.gate.open()
        if is_crowded:
            # Callers that write again at once then join the next commit, and not the one after it.
            group.returned.acquire(True, _SECONDS_TO_RETURN)
        self._free_since = time.monotonic()
        return True

    def _expire(self, group: Group) -> None:
        group.is_expiring = True  # so that nobody takes it for empty before the writes have failed
        now, failure = time.monotonic(), too_long(self._path, self._options.timeout)
        expired = [write for write in group.writes.copy() if write.deadline <= now and group.withdraw(write)]
        for write in expired:
            write.note(failure=failure)
        group.size = group.size * len(group.writes) // max(1, len(group.writes) + len(expired))
        self.callbacks.due += finish(expired)
        group.expired_until = now - (self._options.timeout or 0) if group.writes else now
        gate, group.gate = group.gate, Gate()
        gate.open()


def queue_for(directory: Directory, options: Options, layout: Layout) -> CommitQueue:
    """Return the queue of all handles that have this path and these options, and take it for the same store."""
    key = directory.identity, options, replace(layout, fields=()) if layout.fields else layout
    with forking.postponed(), _registry:
        return _queues.setdefault(key, CommitQueue(directory, options))


def finish_for_exit() -> None:
    """Wait for all that is queued. Whoever writes later waits too, since no thread outlives the interpreter."""
    global _is_exiting
    _is_exiting = True
    for queue in list(_queues.values()):
        if queue.may_wait():
            queue.flush()


def _until(deadline: float) -> float | None:
    return None if deadline == math.inf else min(max(0.0, deadline - time.monotonic()), _thread.TIMEOUT_MAX)


def _abandon_all() -> None:
    for queue in list(_queues.values()):
        queue.abandon()


forking.in_every_child(_abandon_all)
