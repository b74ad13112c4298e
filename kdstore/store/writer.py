"""Writes that return at once, with a future."""

import logging
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

from kdstore.errors import InvalidInputError
from kdstore.lazy import import_module
from kdstore.store import changes
from kdstore.store.commits import CommitQueue
from kdstore.store.futures import Gate, Write, finish
from kdstore.store.turn import Turn

_MOST_UNSEEN = 1000  # further failures are logged as they come


class _Unseen:
    """The failed writes that nobody has looked at."""

    def __init__(self, path: str) -> None:
        self._path, self._process = path, os.getpid()
        self._writes: dict[Write, None] = {}

    def add(self, write: Write) -> None:
        if len(self._writes) < _MOST_UNSEEN:
            write.on_seen, self._writes[write] = lambda seen: self._writes.pop(seen, None), None
        else:
            self._log(write.failure)

    def take(self) -> list[BaseException]:
        return [failure for write in list(self._writes) if (failure := write.exception()) is not None]

    def log_all(self) -> None:
        for failure in self.take() if self._process == os.getpid() else ():
            self._log(failure)

    def _log(self, failure: BaseException | None) -> None:
        logging.getLogger("kdstore").error("a write to %s failed: %r", self._path, failure)


class Writer:
    """Queues writes, which share commits and apply in order. Threads may share it. Use it in a `with` block.

    Each call returns a future for what the store's call would return. It is done when the write is durable.
    """

    def __init__(self, store: changes.Handle, path: str, queue: CommitQueue, new_turn: Callable[[], Turn]) -> None:
        self._store, self._queue, self._new_turn = store, queue, new_turn
        self._is_closed, self._process = False, queue.process
        self._unseen = _Unseen(path)
        # A waiting write keeps its writer alive, so this comes after all outcomes.
        weakref.finalize(self, self._unseen.log_all)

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
        self._queue.wait_for_all()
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
            self._queue.wait_for_all()
            self._unseen.log_all()  # raising them would hide the block's own error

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
            finish([write], Gate())
        else:
            self._queue.submit(write := Write(make, argument, self), size, self._new_turn)
        return write

    def _note_failure(self, write: Write) -> None:
        self._unseen.add(write)
