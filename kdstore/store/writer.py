"""Writes that return at once, with a future."""

import atexit
import logging
import os
import sys
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, Self

from kdstore.errors import InvalidInputError
from kdstore.lazy import import_module
from kdstore.store import changes, commits
from kdstore.store.commits import CommitQueue, NewTurn
from kdstore.store.futures import Write, finish

_MOST_UNSEEN = 1000  # so many failures are then logged together, and only the first is kept


class _Unseen:
    """The failed writes that nobody has looked at."""

    def __init__(self, path: str) -> None:
        self._path, self._process = path, os.getpid()
        self._writes: dict[Write, None] = {}
        self.logs_at_once = _has_exited

    def add(self, write: Write) -> None:
        write.on_seen, self._writes[write] = self._forget, None
        if self.logs_at_once or len(self._writes) > _MOST_UNSEEN:
            first = next(iter(self._writes.copy()), write)
            self.log_all()
            self._writes[first] = None

    def take(self) -> list[BaseException]:
        """Return the failures, which then count as seen."""
        return [write.failure for write in list(self._writes) if self._forget(write) and write.failure is not None]

    def log_all(self) -> None:
        if self._process == os.getpid() and (failures := self.take()):
            message = "%d writes to %s failed unseen, the first with %r"
            logging.getLogger("kdstore").error(message, len(failures), self._path, failures[0])

    def _forget(self, write: Write) -> bool:
        return self._writes.pop(write, False) is None


class Writer:
    """Queues writes, which share commits and apply in order. Threads may share it. Use it in a `with` block.

    Each call returns a future for what the store's call would return. It is done when the write is durable.
    """

    def __init__(self, store: changes.Handle, path: str, queue: CommitQueue, new_turn: NewTurn) -> None:
        self._store, self._queue, self._new_turn = store, queue, new_turn
        self._is_closed, self._process = False, queue.process
        self._unseen = _Unseen(path)
        # A waiting write keeps its writer alive, so this comes after all outcomes.
        weakref.finalize(self, self._unseen.log_all).atexit = False
        _all_unseen[self] = self._unseen
        _watch_for_exit(os.getpid())

    def insert(
        self, points: Any, ids: Any = None, *, labels: Any = None, payloads: Any = None, fields: Any = None
    ) -> Future[Any]:
        return self._submit(changes.insert, points, ids, labels, payloads, fields)

    def upsert(
        self, points: Any, ids: Any, *, labels: Any = None, payloads: Any = None, fields: Any = None
    ) -> Future[None]:
        return self._submit(changes.upsert, points, ids, labels, payloads, fields)

    def update(self, ids: Any, *, labels: Any = None, payloads: Any = None, fields: Any = None) -> Future[None]:
        return self._submit(changes.update, ids, labels, payloads, fields)

    def delete(self, ids: Any) -> Future[int]:
        return self._submit(changes.delete, ids)

    def flush(self) -> None:
        """Wait until all writes so far are done. Raises the first failure that nobody has looked at."""
        if self._process != self._queue.process:
            return
        self._queue.flush()
        if failures := self._unseen.take():
            if len(failures) > 1:
                failures[0].add_note(f"{len(failures) - 1} later writes failed too, the last with {failures[-1]!r}")
            raise failures[0]

    def close(self) -> None:
        """Refuse further writes, and flush."""
        self._is_closed = True
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._is_closed = True
        if error is None:
            self.flush()
        elif self._queue.may_wait():
            self._queue.flush()
            self._unseen.log_all()  # raising them would hide the block's own error

    async def drain(self) -> None:
        """Wait, without blocking the event loop, until the queue is less than half full."""
        asyncio = import_module("asyncio")
        while (write := self._queue.write_to_wait_for()) is not None:
            # Awaiting the write itself would count as looking at its failure.
            has_passed = Future[None]()
            has_passed.set_running_or_notify_cancel()
            write.add_done_callback(lambda _, passed=has_passed: passed.set_result(None))  # type: ignore[misc]
            await asyncio.wrap_future(has_passed)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await import_module("asyncio").to_thread(self.__exit__, kind, error, traceback)

    def _submit(self, check: Callable[..., changes.Change], *arguments: Any) -> Write:
        if self._is_closed:
            raise InvalidInputError("the writer is closed")
        if self._process != self._queue.process:
            raise InvalidInputError("a writer does not survive fork: make a new one in the child")
        try:
            make, argument, size = check(self._store, *arguments)
        except InvalidInputError as refusal:
            write = Write(None, None, self)
            write.note(failure=refusal.with_traceback(None))
            finish([write])
        else:
            self._queue.submit(write := Write(make, argument, self), size, self._new_turn)
        return write

    def _note_failure(self, write: Write) -> None:
        self._unseen.add(write)


_all_unseen: "weakref.WeakKeyDictionary[Writer, _Unseen]" = weakref.WeakKeyDictionary()
_has_exited = False


@cache
def _watch_for_exit(process: int) -> None:
    """The workers of `multiprocessing` end without calling `atexit`'s functions."""
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util.Finalize(None, _before_exit, exitpriority=0)


@atexit.register
def _before_exit() -> None:
    global _has_exited
    _has_exited = True
    commits.finish_for_exit()
    for unseen in list(_all_unseen.values()):
        unseen.log_all()
        unseen.logs_at_once = True
