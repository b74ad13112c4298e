"""The outcome of a write that waits for its commit.

A plain `Future` takes longer to make and to finish than a small write does. These get a lock and lists only if
somebody watches them, and those of one commit share a gate to wait at. That takes the base class's private
attributes, which only this file knows.
"""

import _thread
import concurrent.futures
import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, Protocol

from kdstore.lazy import computed_once, import_module

_RUNNING, _FINISHED = "RUNNING", "FINISHED"


class Gate:
    """Holds threads until it is opened. Unlike an `Event`, Ctrl-C cannot leave it locked."""

    def __init__(self) -> None:
        self._lock, self.is_open = _thread.allocate_lock(), False
        self._lock.acquire()

    def open(self) -> None:
        self.is_open = True
        self._lock.release()

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether it opened in time."""
        if self.is_open:
            return True
        if timeout is None or timeout > threading.TIMEOUT_MAX:
            with self._lock:
                return True
        [is_through] = map(self._lock.acquire, [True], [max(0, timeout)])  # leaves Ctrl-C no gap before the `try`
        try:
            return self.is_open
        finally:
            if is_through:
                self._lock.release()


class Owner(Protocol):
    def _note_failure(self, write: "Write") -> None: ...


class Write(concurrent.futures.Future[Any]):
    """Is done when the write is durable, or has failed. It cannot be cancelled, and asyncio can await it."""

    _state, _result = _RUNNING, None
    _exception: BaseException | None = None
    group: Any = None  # the `Group` in which it waits
    deadline = math.inf  # for the write lock
    on_seen: "Callable[[Write], object] | None" = None  # called when somebody looks at its failure
    _is_watched = False

    def __init__(self, make: Any, argument: Any, owner: Owner | None = None) -> None:
        """Take the first two parts of a `Change`."""
        self.make, self.argument, self.owner = make, argument, owner

    @property
    def _condition(self) -> Any:  # type: ignore[override]
        self._is_watched = True
        return self.__dict__.get("_lock") or self.__dict__.setdefault("_lock", _thread.RLock())

    @computed_once
    def _waiters(self) -> list[Any]:
        return []

    @computed_once
    def _done_callbacks(self) -> list[Any]:
        return []

    def done(self) -> bool:
        return self._state == _FINISHED

    def result(self, timeout: float | None = None) -> Any:
        if self.exception(timeout) is None:
            return self._result
        try:
            return super().result()
        finally:
            del self  # or the traceback would make a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state != _FINISHED and not self.group.wait_for(self.done, timeout):
            raise TimeoutError("the write is still waiting for its commit")
        if self.on_seen is not None:
            self.on_seen(self)
        return self._exception

    def __await__(self) -> Generator[Any, None, Any]:
        return import_module("asyncio").wrap_future(self).__await__()  # type: ignore[no-any-return]

    @property
    def failure(self) -> BaseException | None:
        """Return the exception, without its counting as seen."""
        return self._exception

    def note(self, result: Any = None, failure: BaseException | None = None) -> None:
        """Keep an outcome, which counts once `finish` is called."""
        self._result, self._exception = result, failure

    def abandon(self, failure: BaseException) -> None:
        """Fail in a forked child, whose copy of the write nobody will make. The parent runs the callbacks."""
        self._result, self._exception, self._state = None, failure, _FINISHED
        self.__dict__.pop("_lock", None)  # a thread of the parent may have held it


def finish(writes: Iterable[Write]) -> list[Write]:
    """Make the writes done. Returns those that may have callbacks."""
    watched = []
    for write in writes:
        if write._exception is not None and write.owner is not None:
            write.owner._note_failure(write)
        write.argument = write.owner = None
        if not write._is_watched:
            write._state = _FINISHED  # no other thread can run between these two lines
            continue
        with write._condition:
            write._state = _FINISHED
            for waiter in write._waiters:
                (waiter.add_result if write._exception is None else waiter.add_exception)(write)
        watched.append(write)
    return watched


class Callbacks:
    """Runs the callbacks of finished writes in order, on one thread at a time."""

    def __init__(self) -> None:
        self.due = deque[Write]()
        self._running = _thread.RLock()

    def run(self, must_wait: bool) -> None:
        """Run those that are due. Unless it `must_wait`, it leaves them to any thread that is at it."""
        while self.due or must_wait:
            [is_ours] = map(self._running.acquire, [must_wait])  # leaves Ctrl-C no gap before the `try`
            if not is_ours:
                return
            try:
                while self.due:
                    self._run_next()
            finally:
                self._running.release()
            must_wait = False

    def _run_next(self) -> None:
        try:
            self.due.popleft()._invoke_callbacks()  # type: ignore[attr-defined]
        except SystemExit:  # the base class lets it through, which would skip the others
            logging.getLogger("kdstore").exception("a callback of a write failed")
