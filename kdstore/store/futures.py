"""The outcome of a write that waits for its commit.

A plain `Future` takes longer to make and to finish than a small write does. These share one lock, and those of one
commit share a gate to wait at. That takes the base class's private attributes, which only this file knows.
"""

import _thread
import concurrent.futures
import logging
import math
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, Protocol

from kdstore import forking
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

    _condition: Any = _thread.RLock()
    _state, _result = _RUNNING, None
    _exception: BaseException | None = None
    group: Any = None  # the `Group` in which it waits
    deadline = math.inf  # for the write lock
    on_seen: "Callable[[Write], object] | None" = None  # called when somebody looks at its failure
    _is_watched = False

    def __init__(self, make: Any, argument: Any, owner: Owner | None = None) -> None:
        """Take the first two parts of a `Change`."""
        self.make, self.argument, self.owner = make, argument, owner

    @computed_once
    def _waiters(self) -> list[Any]:
        self._is_watched = True
        return []

    @computed_once
    def _done_callbacks(self) -> list[Any]:
        self._is_watched = True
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


def finish(writes: Iterable[Write]) -> list[Write]:
    """Make the writes done. Returns those that may have callbacks."""
    watched = []
    with Write._condition:
        for write in writes:
            if write._exception is not None and write.owner is not None:
                write.owner._note_failure(write)
            write._state, write.argument, write.owner = _FINISHED, None, None
            if write._is_watched:
                watched.append(write)
                for waiter in write._waiters:
                    (waiter.add_result if write._exception is None else waiter.add_exception)(write)
    return watched


def run_callbacks(writes: list[Write]) -> None:
    for write in writes:
        try:
            write._invoke_callbacks()  # type: ignore[attr-defined]
        except BaseException:  # the base class lets SystemExit through, which would skip those of the others
            logging.getLogger("kdstore").exception("a callback of a write failed")


def _renew_lock() -> None:
    Write._condition = _thread.RLock()


forking.in_every_child(_renew_lock)
