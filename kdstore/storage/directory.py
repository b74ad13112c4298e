"""A store's directory: its generations, and the pointer that names the current one."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import CLOCK_MONOTONIC, clock_gettime

from kdstore.errors import CorruptStoreError, Error, ReadOnlyError, StorageError, StoreNotFoundError
from kdstore.interrupts import Result, with_cleanup
from kdstore.storage import documents, generation, keys
from kdstore.storage.commit import Commit
from kdstore.storage.environment import Environment
from kdstore.storage.faults import translate, translated
from kdstore.storage.files import (
    DATA_FILE,
    DISPOSABLE,
    GENERATION,
    NEXT_POINTER_FILE,
    POINTER_FILE,
    SETTINGS_FILE,
    WRITE_LOCK_FILE,
    sync_parents,
    sync_path,
    write_file,
)
from kdstore.storage.header import Header
from kdstore.storage.layout import Layout
from kdstore.storage.lock import WriteLock, is_held_by_this_thread, replaced, waits_at
from kdstore.storage.mapping import read_start
from kdstore.storage.readers import Pin, Slots

_USUAL_ENTRIES = 3  # the pointer, the lock and one generation
_POINTER_BYTES = 64
# Asking whether the store is still at its path takes as long as a search, so readers trust the answer for a moment.
_TRUST_SECONDS = 0.0005
_now = partial(clock_gettime, CLOCK_MONOTONIC)  # the clock that kernels read; on macOS, `monotonic` is another


class Directory:
    def __init__(self, path: str) -> None:
        self.path = path
        self._pointer = os.fsencode(os.path.join(path, POINTER_FILE))
        self.environment: Environment | None = None
        self.trusted_until = 0.0
        self._is_synced = False
        self.waits = waits_at(path)
        self.identity: object = path  # handles with the same share their commits
        self.is_locked_here: Callable[[], bool] = partial(is_held_by_this_thread, path)

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def has_store(self) -> bool:
        return os.path.exists(os.path.join(self.path, POINTER_FILE))

    def is_vacant(self) -> bool:
        """Tell whether a store may be created here: there is nothing, or only what a creation leaves behind."""
        # In this order, since another process may make the directory between the two questions.
        if not self.exists():
            return True
        if not os.path.isdir(self.path):
            return False
        with translated(self.path):
            is_bare = all(name == WRITE_LOCK_FILE or DISPOSABLE.fullmatch(name) for name in os.listdir(self.path))
            # Without its pointer, a generation that holds data is a damaged store and must not be swept away.
            return is_bare and not self._generations_with_data()

    def create(self, layout: Layout, timeout: float | None) -> None:
        """Create an empty store, unless another process does so first."""
        header = keys.encode(keys.HEADER), first_header(layout)
        with translated(self.path):
            os.makedirs(self.path, exist_ok=True)
            sync_parents(self.path)
        self.lock(timeout).run(
            lambda: self.is_vacant() and self.new_generation(layout, lambda new: new.commit([header]))
        )

    def remove_if_unused(self) -> bool:
        """Remove the store's files, unless it has had a write or another process has it open."""

        def remove() -> bool:
            environment = self.environment_for_writer()
            table = environment.handle.readers
            if environment.latest().header.next_id or not (isinstance(table, Slots) and table.take_alone()):
                return False
            with translated(self.path):
                os.unlink(self._pointer)
                generation.remove(environment.path)
                os.unlink(os.path.join(self.path, WRITE_LOCK_FILE))
            return True

        return self.lock(0).run(remove)

    def pin(self, pin: Pin) -> tuple[Environment, Commit]:
        """Pin the newest commit of the current generation."""
        while True:
            environment = self.environment
            if environment is None or environment.retired[0] or not environment.handle.is_open:
                environment = self.current()
            elif _now() > self.trusted_until:
                if not self._seems_current(environment):
                    environment = self.current()
                self.trusted_until = _now() + _TRUST_SECONDS
            snapshot = environment.pin(pin)
            # Asked after pinning, so that whoever retires a generation sees every reader that goes on with it.
            if not environment.retired[0] or (self._holds(environment) and self._points_at(environment.path)):
                return environment, snapshot
            pin.clear()

    def current(self) -> Environment:
        if (previous := self.environment) is not None:
            previous.handle.free_if_abandoned()
        self.environment = None
        while True:
            path = self.current_path()
            try:
                self.environment = environment = Environment.at(path)
                return environment
            except Error as error:
                if self.current_path() != path:
                    continue
                if isinstance(error.__cause__, FileNotFoundError):
                    raise CorruptStoreError(f"{error.__cause__.filename} is missing") from error
                raise

    def current_path(self) -> str:
        pointer = os.path.join(self.path, POINTER_FILE)
        with translated(self.path):
            try:
                name = self._current_name()
            except (FileNotFoundError, NotADirectoryError):
                if self._generations_with_data():
                    raise CorruptStoreError(f"{pointer} is missing") from None
                other = "" if self.is_vacant() else ", but something else is"
                raise StoreNotFoundError(f"there is no store at {self.path}{other}") from None
        if not GENERATION.fullmatch(name):
            raise CorruptStoreError(f"{pointer} is damaged: it names no generation")
        return os.path.join(self.path, name)

    def surviving_generation(self) -> str | None:
        """Return the current generation or, if the pointer is lost, the oldest with data: a newer may be unfinished."""
        with suppress(CorruptStoreError):
            if os.path.exists(os.path.join(path := self.current_path(), DATA_FILE)):
                return path
        with translated(self.path):
            return min(self._generations_with_data(), key=_creation_time, default=None)

    def lock(self, timeout: float | None) -> WriteLock:
        environment = self.environment
        if environment is not None and not environment.handle.writable:
            raise ReadOnlyError(f"this user cannot write to {self.path}")
        return WriteLock(self.path, timeout, self.waits)

    def environment_for_writer(self) -> Environment:
        """Return the current generation, with whatever a killed writer left behind cleared away."""
        environment = self.environment
        with translated(self.path):
            has_debris = len(os.listdir(self.path)) > _USUAL_ENTRIES
            # With no other generation beside it, the pointer can name no other.
            is_known = environment is not None and not has_debris and self._holds(environment)
        if environment is None or not (is_known and environment.is_intact()) or environment.retired[0]:
            environment = self.current()
        if not environment.handle.writable:
            raise ReadOnlyError(f"this user cannot write to {self.path}")
        with translated(self.path):
            self._require_lock()
            if environment.retired[0]:
                generation.set_retired(environment.path, False)
            # A writer may have been killed between a rename that this commit relies on and its sync.
            if has_debris or not self._is_synced:
                sync_path(self.path)
                sync_parents(self.path)
                self._is_synced = True
            if has_debris:
                self._sweep()
        return environment

    def require_current(self, environment: Environment) -> None:
        """Prove that the commit just made went to the store that is at the path now."""
        with translated(self.path):
            if not (self._holds(environment) and self._pointer_content() == environment.name):
                raise replaced(self.path)
        self.trusted_until = _now() + _TRUST_SECONDS

    def new_generation(self, layout: Layout, fill: Callable[[Environment], Result], model: str | None = None) -> Result:
        """Make an empty generation, let `fill` write it, and then make it current. Needs the write lock.

        It takes the owner and mode of the one that it replaces, so that an admin running as root does not
        lock the service out, or else of the generation at `model`.
        """
        path, process = os.path.join(self.path, f"gen-{os.urandom(8).hex()}"), os.getpid()

        def write() -> Result:
            with translated(self.path):
                self._require_lock()
                before, access = self._pointer_content(), self._model(model)
                if not os.path.exists(queue := os.path.join(self.path, WRITE_LOCK_FILE)):
                    write_file(queue, b"", sync=False)
                    if access is not None:
                        access.apply(queue, WRITE_LOCK_FILE)
                generation.create(path, layout, access)
            result = fill(Environment.at(path))
            with translated(self.path):
                self._switch_to(path, access, before)
            return result

        def clear_away() -> None:
            self.environment = None
            with suppress(Error, OSError):  # what cannot be removed waits for the next writer
                if os.getpid() == process and not self._points_at(path):
                    generation.remove(path)
                    os.unlink(os.path.join(self.path, NEXT_POINTER_FILE))

        return with_cleanup(write, clear_away)

    def _model(self, foreign: str | None) -> generation.Model | None:
        with suppress(StoreNotFoundError):
            return generation.Model(self.surviving_generation() or os.path.join(self.path, "lost"), is_foreign=False)
        return None if foreign is None else generation.Model(foreign, is_foreign=True)

    def _switch_to(self, path: str, model: generation.Model | None, before: str | None) -> None:
        self._require_lock()
        if self._pointer_content() != before:
            raise replaced(self.path)
        pointer, next_pointer = (os.path.join(self.path, name) for name in (POINTER_FILE, NEXT_POINTER_FILE))
        sync_path(path)
        write_file(next_pointer, f"{os.path.basename(path)}\n".encode(), sync=True)
        if model is not None:
            model.apply(next_pointer, POINTER_FILE)
        sync_path(self.path)
        for old in self._generations():
            if old != path:
                generation.set_retired(old, True)
        os.replace(next_pointer, pointer)
        try:
            sync_path(self.path)
        except OSError as error:
            cause = translate(error, self.path).args[-1]
            raise StorageError(error.errno, f"the change was made, but may not survive a power cut: {cause}") from error
        self._require_lock()
        self._sweep()

    def _sweep(self) -> None:
        """Remove all generations but the current one. What cannot be removed waits for the next writer."""
        keep = os.path.basename(self.current_path())
        for name in os.listdir(self.path):
            if name != keep and DISPOSABLE.fullmatch(name):
                try:
                    (os.unlink if name == NEXT_POINTER_FILE else generation.remove)(os.path.join(self.path, name))
                except OSError as error:
                    logging.getLogger("kdstore").warning("cannot remove %s from %s: %s", name, self.path, error)

    def _require_lock(self) -> None:
        if not self.is_locked_here():
            raise replaced(self.path)

    def _pointer_content(self) -> str | None:
        try:
            return self._current_name()
        except FileNotFoundError:
            return None

    def _current_name(self) -> str:
        return read_start(self._pointer, _POINTER_BYTES).decode(errors="replace").strip()

    def _seems_current(self, environment: Environment) -> bool:
        """Tell, without letting go of the GIL, whether the path still leads to the environment's data."""
        name = environment.name
        try:
            return self._current_name() == name and environment.matches(os.fsencode(f"{self.path}/{name}/{DATA_FILE}"))
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:
            return True  # a process that is out of descriptors, or has given up its rights, can still read

    def _holds(self, environment: Environment) -> bool:
        """False after a fork, and if someone has replaced the directory, even by a copy of itself."""
        handle = environment.handle
        return handle.is_open and handle.data.is_at(f"{self.path}/{environment.name}/{DATA_FILE}")

    def _points_at(self, path: str) -> bool:
        """Tell whether the pointer names the generation. Only names count, since a store can have many paths."""
        try:
            return os.path.basename(self.current_path()) == os.path.basename(path)
        except (CorruptStoreError, StoreNotFoundError):
            return False

    def _generations(self) -> list[str]:
        names = os.listdir(self.path) if os.path.isdir(self.path) else []
        return [os.path.join(self.path, name) for name in names if GENERATION.fullmatch(name)]

    def _generations_with_data(self) -> list[str]:
        return list(filter(generation.has_data, self._generations()))


def first_header(layout: Layout) -> bytes:
    """Return the one value of an empty store."""
    return documents.seal(keys.HEADER, Header(layout).pack_for_commit())


def _creation_time(path: str) -> float:
    settings = os.path.join(path, SETTINGS_FILE)
    return os.path.getmtime(settings if os.path.exists(settings) else path)
