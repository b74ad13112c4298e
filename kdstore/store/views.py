"""Handles on one state of a store: a snapshot, which reads it, and a transaction, which builds the next."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from kdstore import paging
from kdstore.errors import CorruptStoreError, DuplicateIdError, InvalidInputError, MissingIdError
from kdstore.results import Floats
from kdstore.storage.directory import Directory
from kdstore.storage.environment import Environment
from kdstore.storage.handle import Pin
from kdstore.storage.header import Header
from kdstore.storage.layout import Layout
from kdstore.storage.snapshot import Snapshot as State
from kdstore.store.reads import Reads
from kdstore.store.writes import Result, Writes

if TYPE_CHECKING:
    from kdstore.paging.reader import Reader
    from kdstore.store.editor import Editor


class Snapshot(Reads):
    """One committed state. While it is open, writers cannot reuse its pages, so the file may grow."""

    def __init__(self, directory: Directory, layout: Layout, pool: "list[Reader]") -> None:
        self._layout, self._pool = layout, pool
        pin = Pin()
        self._held: tuple[Pin, Environment, State] | None = (pin, *directory.pin(pin))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls and iterators that are under way keep the state until they end."""
        self._held = None

    def _read(self) -> "Reader":
        pin, environment, state = self._require_open()
        reader = paging.reader.take_reader(self._layout, self._pool)
        reader.held = pin
        return reader.attach(environment, state)

    def _header(self) -> Header:
        held = self._require_open()
        return held[2].header

    def _require_open(self) -> "tuple[Pin, Environment, State]":
        held = self._held
        if held is None:
            raise InvalidInputError("the snapshot is closed")
        if not held[0]:
            raise InvalidInputError("a snapshot does not survive fork: take a new one in the child")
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
        self._layout = editor.reader.layout
        self._editor: Editor | None = editor
        self._is_sound = True
        self._turn = threading.RLock()

    def _end(self, commit: bool) -> None:
        with self._turn:
            try:
                if commit:
                    self._require_open().commit()
            finally:
                self._editor = None

    def _edit(self, change: "Callable[[Editor], Result]") -> Result:
        with self._turn:
            editor = self._require_open()
            self._is_sound = False
            try:
                result = change(editor)
            except (InvalidInputError, DuplicateIdError, MissingIdError):
                self._is_sound = True  # a refused write has changed nothing
                raise
            except paging.reader.DamagedPageError as error:
                raise CorruptStoreError(editor.reader.explain(error)) from None
            self._is_sound = True
            return result

    def _flushed(self) -> "Editor":
        self._edit(lambda editor: editor.flush())
        return self._require_open()

    def _read(self) -> "Reader":
        with self._turn:
            reader = self._flushed().reader.another()
            # Kernels read the draft in place, so no other thread may write to it until this read is done.
            self._turn.acquire()
            reader.held = _Releasing(self._turn)
            return reader

    def _read_for_long(self) -> "Reader":
        with self._turn:
            editor = self._flushed()
            reader = editor.reader.another(editor.draft.frozen())
            reader.environment.latest(reader.pin)
            return reader

    def _header(self) -> Header:
        return self._flushed().draft.header

    def _delete_boxes(self, lower: Floats, upper: Floats) -> int:
        return self.delete(self.box(lower, upper).ids)

    def _require_open(self) -> "Editor":
        if self._editor is None:
            raise InvalidInputError("the transaction has ended")
        if not self._editor.draft.environment.handle.is_open:
            raise InvalidInputError("a transaction does not survive fork: begin a new one in the child")
        if not self._is_sound:
            raise InvalidInputError("a write in this transaction was cut short, so it can only be rolled back")
        return self._editor
