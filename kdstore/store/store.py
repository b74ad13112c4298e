"""The handle that `kdstore.open` returns."""

import os
import weakref
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from kdstore import admin, pages, precompile, write
from kdstore.admin.info import describe
from kdstore.errors import CorruptStoreError, InvalidInputError, ReadOnlyError
from kdstore.inputs.arguments import as_count, as_progress
from kdstore.inputs.fields import as_declared
from kdstore.interrupts import GuardedBlock
from kdstore.pages.pool import Pool
from kdstore.precompile import preparing
from kdstore.precompile.work import Work
from kdstore.results import Fault, OnProgress
from kdstore.storage.directory import Directory
from kdstore.storage.header import Header
from kdstore.storage.layout import Layout
from kdstore.storage.memory import IN_MEMORY
from kdstore.storage.readers import Pin
from kdstore.store.changes import Change
from kdstore.store.commits import NewTurn, queue_for
from kdstore.store.settings import Options, as_path
from kdstore.store.turn import Turn
from kdstore.store.views import Snapshot, Transaction, TransactionBlock
from kdstore.store.writer import Writer
from kdstore.store.writes import ListIds, MakeTest, Writes

if TYPE_CHECKING:
    from kdstore.pages.reader import Reader
    from kdstore.write.editor import Editor


class Store(Writes):
    """Each call sees the newest commit of any process, and each write is atomic and durable.

    Threads may share a store, it survives `fork`, and it pickles as its path and options.
    """

    def __init__(self, place: str | Directory, options: Options) -> None:
        directory = Directory(place) if isinstance(place, str) else place
        self.path = directory.path
        self._options, self._memory = options, options.memory
        self._directory: Directory | None = directory
        self._pool = Pool()
        self._layout = self._header().layout
        self._queue = queue_for(directory, options, self._layout)
        self._writers: list[weakref.ref[Writer]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path == IN_MEMORY:
            raise InvalidInputError(f"a store in {IN_MEMORY} is private, so it cannot be pickled: back it up to a path")
        return Store, (self.path, self._options)

    def __repr__(self) -> str:
        return f"<kdstore.Store {self.path!r}: dim={self.dim}, dtype={self.dtype}, metric={self.metric!r}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with ExitStack() as closing:
                for writer in filter(None, [reference() for reference in self._writers.copy()]):
                    closing.callback(writer.__exit__, kind, error, traceback)
        finally:
            self._directory = None
            self._pool.close()

    def close(self) -> None:
        """Close the store's writers, which waits for them. Calls, snapshots and iterators run to their end."""
        self.__exit__(None, None, None)

    def writer(self) -> Writer:
        """Return a handle whose writes return at once, each with a future. Use it in a `with` block."""
        writer = Writer(self, self.path, self._queue, self._turns_for_queue())
        self._writers.append(weakref.ref(writer, self._writers.remove))
        return writer

    def snapshot(self) -> Snapshot:
        """Return a handle with the same reads, all on the state that is committed now. Use it in a `with` block."""
        return Snapshot(self._open_directory(), self._layout, self._pool, self._memory)

    def transaction(self) -> GuardedBlock[Transaction]:
        """Reads and writes that commit together, or not at all if the block raises. Its changes must fit in RAM."""
        return self._transaction(Work.ANY)

    def _transaction(self, kind: Work) -> GuardedBlock[Transaction]:
        """Open a transaction that compiles only what this kind of work needs."""
        return TransactionBlock(self._new_turn(kind))

    def load(
        self,
        source: Any,
        *,
        coords: Any = None,
        id: Any = None,
        label: Any = None,
        payload: Any = None,
        progress: OnProgress | None = None,
    ) -> int:
        """Insert an array, a table, a `Batch`, or an iterable of batches, of any size. Returns the number of records.

        `coords`, `id`, `label` and `payload` name a table's columns. Those named like the store's fields fill them.
        """
        directory, roles = self._open_directory(), (coords, id, label, payload)

        def load(editor: "Editor") -> int:
            if editor.reader.header.count:
                preparing.require(Work.EDIT, self._layout)
            return write.load.load(directory, editor, source, roles, as_progress(progress))

        return preparing.retrying(lambda: self._new_turn(Work.BUILD).run(load))

    def alter(self, add: Any = None, drop: Any = None, *, progress: OnProgress | None = None) -> None:
        """Add and drop fields, in one step. A new field takes its values from the payloads' key of that name."""
        turn, added = self._new_turn(Work.BUILD), as_declared({} if add is None else add, "add")
        change = self._memory, added, () if drop is None else drop, as_progress(progress)
        turn.run(lambda editor: write.alter.alter(turn.directory, editor.reader, *change))

    def info(self) -> dict[str, Any]:
        """Settings, counts, sizes and readers."""
        return describe(self._open_directory())

    def inspect(self, page: int | None = None) -> Any:
        """Return a list with a summary of each level of the tree, or one page decoded."""
        with self._read() as reader:
            if page is None:
                return admin.inspection.levels(reader)
            return admin.inspection.decode_page(reader, as_count(page, "page"))

    def check(self, *, progress: OnProgress | None = None) -> list[Fault]:
        """Read everything afresh and test every invariant. The list is empty if the store is sound."""
        try:
            with self._read(Pool(room=0)) as reader:
                return admin.check.find_faults(reader, self._memory, as_progress(progress))
        except CorruptStoreError as error:
            return [Fault(None, str(error))]

    def compact(self, *, progress: OnProgress | None = None) -> None:
        """Rebuild the store and give free space back. Readers go on meanwhile, and writers wait."""
        turn, memory = self._new_turn(Work.BUILD), self._memory
        turn.run(lambda editor: write.rewrite.copy(editor.reader, turn.directory, memory, as_progress(progress)))

    def backup(self, path: str | os.PathLike[str], *, progress: OnProgress | None = None) -> None:
        """Write a compact copy of the current state, which opens as a store. Nobody waits for it."""
        with self._read(Pool(room=0)) as reader:
            admin.copies.back_up(reader, as_path(path), self._memory, as_progress(progress))

    def restore(self, path: str | os.PathLike[str], *, progress: OnProgress | None = None) -> None:
        """Check a backup and make it this store's state. Open handles, in any process, follow."""
        self._require_writable()
        self._queue.let_earlier_writes_pass()
        memory, timeout = self._memory, self._options.timeout
        admin.copies.restore(self._open_directory(), as_path(path), memory, timeout, as_progress(progress))

    def compile(self, *, progress: OnProgress | None = None) -> None:
        """Compile, on every core, all that calls on this store can need, so that none of them waits for it."""
        self._open_directory()
        precompile.deploying.load_all(self._layout, as_progress(progress))

    def _read(self, pool: Pool | None = None) -> "Reader":
        directory, pool = self._directory or self._open_directory(), self._pool if pool is None else pool
        reader = pool.take() or pages.reader.Reader(self._layout, pool)
        try:
            return reader.attach(*directory.pin(reader.pin))
        except BaseException:
            reader.release()
            raise

    def _single(self, kind: str, arguments: tuple[Any, ...]) -> Any:
        """Let the kernel pin for itself, if an idle reader is turned to the newest commit that this process knows."""
        directory, pool = self._directory, self._pool
        if directory is not None and (environment := directory.environment) is not None and environment.handle.is_open:
            try:
                reader = pool.pop()
            except IndexError:
                return super()._single(kind, arguments)
            # `environment` and `newest` keep the files mapped until the kernel returns.
            newest, ready, answer = environment.newest, reader.ready.get(kind), NotImplemented
            if ready is not None and newest is not None and reader.serial == newest.serial:
                function, call = ready
                answer = function((call, id(arguments), directory.trusted_until))
            if len(pool) < pool.room:
                pool.append(reader)
            if answer is not NotImplemented:
                return answer
        return super()._single(kind, arguments)

    def _header(self) -> Header:
        pin = Pin()
        try:
            state = self._open_directory().pin(pin)
            return state[1].header
        finally:
            pin.clear()

    def _new_turn(self, kind: Work) -> Turn:
        self._require_writable()
        self._queue.let_earlier_writes_pass()
        return Turn(self._open_directory(), self._layout, self._pool, self._options, kind)

    def _turns_for_queue(self) -> NewTurn:
        """Return a function that makes turns, even after this handle is closed."""
        self._require_writable()
        new_turn = partial(Turn, self._open_directory(), self._layout, self._pool)
        preparing.prepare(Work.EDIT, self._layout)  # here, where Ctrl-C is heard and no timeout is running
        return new_turn

    def _write(self, change: Change) -> Any:
        return self._queue.run(change, self._turns_for_queue())

    def _newest_layout(self) -> Layout:
        if (layout := self._header().layout) is not self._layout and layout.differs_only_in_fields(self._layout):
            self._layout = layout
        return self._layout

    def _delete_found(self, list_ids: ListIds, make_test: MakeTest) -> int:
        turn = self._new_turn(Work.DELETE)

        def delete(editor: "Editor") -> int:
            steps = partial(list_ids, editor.reader), partial(make_test, editor.reader)
            return write.delete.delete_found(turn.directory, editor, *steps)

        return turn.run(delete)

    def _open_directory(self) -> Directory:
        directory = self._directory
        if directory is None:
            raise InvalidInputError(f"the store at {self.path} is closed")
        return directory

    def _require_writable(self) -> None:
        if self._options.readonly:
            raise ReadOnlyError(f"{self.path} was opened with readonly=True")
