"""The handle that `kdstore.open` returns."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from kdstore import admin, paging, store
from kdstore.admin.info import describe
from kdstore.errors import CorruptStoreError, InvalidInputError, ReadOnlyError
from kdstore.results import Fault, Floats, OnProgress, ignore_progress
from kdstore.storage.directory import Directory
from kdstore.storage.handle import Pin
from kdstore.storage.header import Header
from kdstore.store.arguments import as_count
from kdstore.store.settings import Options, as_path
from kdstore.store.views import Snapshot, Transaction
from kdstore.store.writes import Result, Writes

if TYPE_CHECKING:
    from kdstore.paging.reader import Reader
    from kdstore.store.editor import Editor


class Store(Writes):
    """Each call sees the newest commit of any process, and each write is one durable transaction.

    Threads may share a store, it survives `fork`, and it pickles as its path and options.
    """

    def __init__(self, path: str, options: Options) -> None:
        self.path = path
        self._options = options
        self._directory: Directory | None = Directory(path)
        self._pool: list[Reader] = []
        self._layout = self._header().layout

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path, self._options)

    def __repr__(self) -> str:
        return f"<kdstore.Store {self.path!r}: dim={self.dim}, dtype={self.dtype}, metric={self.metric!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Calls, snapshots and iterators that are under way run to their end."""
        self._directory, self._pool = None, []

    def snapshot(self) -> Snapshot:
        """The same reads, all on the state that is committed now. Use it in a `with` block."""
        return Snapshot(self._open_directory(), self._layout, self._pool)

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Reads and writes that commit together, or not at all if the block raises. Its changes must fit in RAM."""
        with self._begin() as editor:
            transaction, succeeded = Transaction(editor), False
            try:
                yield transaction
                succeeded = True
            finally:
                transaction._end(commit=succeeded)

    def load(self, source: Any, *, progress: OnProgress | None = None) -> int:
        """Insert an array, a `Batch`, or an iterable of them, of any size. Returns the number of records."""
        with self._begin() as editor:
            return store.loading.load(self._open_directory(), editor, source, progress or ignore_progress)

    def info(self) -> dict[str, Any]:
        """Settings, counts, sizes and readers."""
        return describe(self._open_directory())

    def inspect(self, page: int | None = None) -> Any:
        """A list with a summary of each level of the tree, or one page decoded."""
        with self._read() as reader:
            if page is None:
                return admin.inspection.levels(reader)
            return admin.inspection.decode_page(reader, as_count(page, "page"))

    def check(self, *, progress: OnProgress | None = None) -> list[Fault]:
        """Read everything afresh and test every invariant. The list is empty if the store is sound."""
        try:
            with self._read([]) as reader:
                return admin.check.find_faults(reader, self._options.memory, progress or ignore_progress)
        except CorruptStoreError as error:
            return [Fault(None, str(error))]

    def compact(self, *, progress: OnProgress | None = None) -> None:
        """Rebuild the store and give free space back. Readers go on meanwhile, and writers wait."""
        with self._begin() as editor:
            admin.rewrite.copy(editor.reader, self._open_directory(), self._options.memory, progress or ignore_progress)

    def backup(self, path: str | os.PathLike[str], *, progress: OnProgress | None = None) -> None:
        """Write a compact copy of the current state, which opens as a store. Nobody waits for it."""
        with self._read([]) as reader:
            admin.copies.back_up(reader, as_path(path), self._options.memory, progress or ignore_progress)

    def restore(self, path: str | os.PathLike[str], *, progress: OnProgress | None = None) -> None:
        """Check a backup and make it this store's state. Open handles, in any process, follow."""
        self._require_writable()
        memory, timeout = self._options.memory, self._options.timeout
        admin.copies.restore(self._open_directory(), as_path(path), memory, timeout, progress or ignore_progress)

    def _read(self, pool: "list[Reader] | None" = None) -> "Reader":
        directory, pool = self._directory or self._open_directory(), self._pool if pool is None else pool
        try:
            reader = pool.pop()
        except IndexError:
            reader = paging.reader.Reader(self._layout, pool)
        try:
            reader.environment, reader.committed = directory.pin(reader.pin)
        except BaseException:
            reader.release()
            raise
        return reader

    def _header(self) -> Header:
        pin = Pin()
        try:
            state = self._open_directory().pin(pin)
            return state[1].header
        finally:
            pin.clear()

    @contextmanager
    def _begin(self) -> "Iterator[Editor]":
        self._require_writable()
        directory = self._open_directory()
        with directory.lock(self._options.timeout):
            environment = directory.environment_for_writer()
            if not environment.handle.writable:
                raise ReadOnlyError(f"this user cannot write to {self.path}")
            draft = paging.writer.Draft.begin(environment, self._options.memory)
            with paging.reader.take_reader(self._layout, self._pool) as reader:
                yield store.editor.Editor(reader.attach(environment, draft.snapshot, draft), draft)

    def _edit(self, change: "Callable[[Editor], Result]") -> Result:
        with self._begin() as editor:
            result = change(editor)
            editor.commit()
            return result

    def _delete_boxes(self, lower: Floats, upper: Floats) -> int:
        with self._begin() as editor:
            return store.loading.delete_box(self._open_directory(), editor, lower, upper)

    def _open_directory(self) -> Directory:
        directory = self._directory
        if directory is None:
            raise InvalidInputError(f"the store at {self.path} is closed")
        return directory

    def _require_writable(self) -> None:
        if self._options.readonly:
            raise ReadOnlyError(f"{self.path} was opened with readonly=True")
