"""Handles on one state of a store: a snapshot, which reads it, and a transaction, which builds the next."""

import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from kdstore import pages
from kdstore.errors import REFUSALS, CorruptStoreError, InvalidInputError
from kdstore.interrupts import GuardedBlock, Result
from kdstore.pages.pool import Pool
from kdstore.storage.commit import Commit
from kdstore.storage.directory import Directory
from kdstore.storage.environment import Environment
from kdstore.storage.header import Header
from kdstore.storage.layout import Layout
from kdstore.storage.readers import Pin
from kdstore.store.changes import Change
from kdstore.store.reads import Reads
from kdstore.store.turn import Turn
from kdstore.store.writes import ListIds, MakeTest, Writes

if TYPE_CHECKING:
    from kdstore.pages.reader import Reader
    from kdstore.write.editor import Editor


class Snapshot(Reads):
    """One committed state. While it is open, writers cannot reuse its pages, so the file may grow."""

    def __init__(self, directory: Directory, layout: Layout, pool: Pool, memory: int) -> None:
        self._layout, self._pool, self._memory = layout, pool, memory
        pin = Pin()
        self._held: tuple[Pin, Environment, Commit] | None = (pin, *directory.pin(pin))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls and iterators that are under way keep the state until they end."""
        self._held = None

    def _read(self) -> "Reader":
        pin, environment, state = self._require_open()
        reader = pages.reader.take_reader(self._layout, self._pool)
        reader.held = pin
        return reader.attach(environment, state)

    def _header(self) -> Header:
        held = self._require_open()
        return held[2].header

    def _require_open(self) -> "tuple[Pin, Environment, Commit]":
        held = self._held
        if held is None:
            raise InvalidInputError("the snapshot is closed")
        if not held[1].handle.is_open:
            raise InvalidInputError("a snapshot does not survive fork: take a new one in the child")
        held[1].require_uncut(held[2])
        return held


class _Releasing:
    """Releases a lock when dropped."""

    def __init__(self, lock: "threading.RLock") -> None:
        self._lock = lock

    def __del__(self) -> None:
        self._lock.release()


class Transaction(Writes):
    """Reads and writes that commit together. Its reads see its own writes. It serves one thread at a time."""

    def __init__(self, editor: "Editor") -> None:
        self._layout, self._memory = editor.reader.layout, editor.draft.memory
        self._editor: Editor | None = editor
        self._is_sound = True
        self._calls = threading.RLock()

    def _commit(self, editor: "Editor") -> None:
        with self._lock_for_call():
            self._require_open()
            self._editor = None
            editor.draft.environment.require_uncut(editor.draft.snapshot)
            editor.commit()

    def _end(self) -> None:
        """Refuse further calls, and wait for one that another thread is making."""
        editor, self._editor = self._editor, None
        if editor is not None and editor.draft.environment.handle.is_open:
            with self._calls:
                pass

    def _lock_for_call(self) -> "threading.RLock":
        self._require_open()  # before waiting too: in a forked child, the thread that held the lock is gone
        return self._calls

    def _edit(self, change: "Callable[[Editor], Result]") -> Result:
        """Make one call's change. A `with` block would not do: Ctrl-C can come between a block and its exit."""
        with self._lock_for_call():
            editor = self._require_open()
            editor.draft.environment.require_uncut(editor.draft.snapshot)
            self._is_sound = False
            try:
                result = change(editor)
            except REFUSALS:
                self._is_sound = True  # a refused write has changed nothing
                raise
            except pages.reader.DamagedPageError as error:
                raise CorruptStoreError(editor.reader.explain(error)) from None
            self._is_sound = True
            return result

    def _write(self, change: Change) -> Any:
        return self._edit(lambda editor: change[0](editor, change[1]))

    def _delete_found(self, list_ids: ListIds, make_test: MakeTest) -> int:
        """Delete in place, however many records that is."""

        def delete(editor: "Editor") -> int:
            editor.flush()
            ids = list_ids(editor.reader, math.inf)
            assert ids is not None
            return editor.delete(ids)

        return self._edit(delete)

    def _newest_layout(self) -> Layout:
        return self._layout

    def _flushed(self) -> "Editor":
        self._edit(lambda editor: editor.flush())
        return self._require_open()

    def _read(self) -> "Reader":
        with self._lock_for_call():
            reader = self._flushed().reader.another()
            # Kernels read the draft in place, so no other thread may write to it until this read is done.
            self._calls.acquire()
            reader.held = _Releasing(self._calls)
            return reader

    def _read_for_long(self) -> "Reader":
        with self._lock_for_call():
            editor = self._flushed()
            reader = editor.reader.another(editor.draft.frozen())
            reader.environment.pin(reader.pin)
            return reader

    def _header(self) -> Header:
        return self._flushed().draft.header

    def _require_open(self) -> "Editor":
        if self._editor is None:
            raise InvalidInputError("the transaction has ended")
        if not self._editor.draft.environment.handle.is_open:
            raise InvalidInputError("a transaction does not survive fork: begin a new one in the child")
        if not self._is_sound:
            raise InvalidInputError("a write in this transaction was cut short, so it can only be rolled back")
        return self._editor


class TransactionBlock(GuardedBlock[Transaction]):
    """The `with` block of one transaction."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._transaction: Transaction | None = None

    def _begin(self) -> Transaction:
        self._transaction = Transaction(self._turn.begin())
        return self._transaction

    def _succeed(self) -> None:
        assert self._transaction is not None
        self._turn.use(self._transaction._commit, self._transaction._require_open())

    def _clean_up(self) -> None:
        if self._transaction is not None:
            self._transaction._end()
        self._turn.end()
