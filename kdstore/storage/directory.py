"""A store's directory: its generations, and the pointer that names the current one."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kdstore.errors import CorruptStoreError, Error, ReadOnlyError, StoreNotFoundError
from kdstore.storage import documents, generation, keys
from kdstore.storage.environment import Environment
from kdstore.storage.faults import translated
from kdstore.storage.files import (
    DATA_FILE,
    DISPOSABLE,
    GENERATION,
    NEXT_POINTER_FILE,
    POINTER_FILE,
    SETTINGS_FILE,
    WRITE_LOCK_FILE,
    sync_path,
    write_file,
)
from kdstore.storage.handle import Pin
from kdstore.storage.header import Header
from kdstore.storage.layout import Layout
from kdstore.storage.lock import WriteLock
from kdstore.storage.snapshot import Snapshot

_USUAL_ENTRIES = 3  # the pointer, the lock and one generation


class Directory:
    def __init__(self, path: str) -> None:
        self.path = path
        self._environment: Environment | None = None

    def has_store(self) -> bool:
        return os.path.exists(os.path.join(self.path, POINTER_FILE))

    def is_vacant(self) -> bool:
        """Whether a store may be created here: there is nothing, or only what a creation leaves behind."""
        # In this order, since another process may make the directory between the two questions.
        if not os.path.lexists(self.path):
            return True
        if not os.path.isdir(self.path):
            return False
        with translated(self.path):
            is_bare = all(name == WRITE_LOCK_FILE or DISPOSABLE.fullmatch(name) for name in os.listdir(self.path))
            # Without its pointer, a generation that holds data is a damaged store and must not be swept away.
            return is_bare and not self._generations_with_data()

    def create(self, layout: Layout, timeout: float | None) -> None:
        """Unless another process is quicker."""
        with translated(self.path):
            os.makedirs(self.path, exist_ok=True)
        with self.lock(timeout):
            if self.is_vacant():
                with self.new_generation(layout) as environment:
                    header = documents.seal(keys.HEADER, Header(layout).pack())
                    environment.commit([(keys.encode(keys.HEADER), header)])
                with translated(self.path), suppress(PermissionError):
                    sync_path(os.path.dirname(self.path))

    def pin(self, pin: Pin) -> tuple[Environment, Snapshot]:
        """Pin the newest commit of the current generation."""
        while True:
            environment = self._environment
            if environment is None or environment.retired[0] or not environment.handle.is_open:
                environment = self.current()
            snapshot = environment.pin(pin)
            # Asked after pinning, so that whoever retires a generation sees every reader that goes on with it.
            if snapshot is not None and (not environment.retired[0] or self._points_at(environment.path)):
                return environment, snapshot
            pin.clear()

    def current(self) -> Environment:
        if (previous := self._environment) is not None:
            previous.handle.free_if_abandoned()
        while True:
            path = self.current_path()
            try:
                self._environment = environment = Environment.at(path)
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
                with open(pointer, "rb") as file:
                    name = file.read(64).decode(errors="replace").strip()
            except (FileNotFoundError, NotADirectoryError):
                if self._generations_with_data():
                    raise CorruptStoreError(f"{pointer} is missing") from None
                other = "" if self.is_vacant() else ", but something else is"
                raise StoreNotFoundError(f"there is no store at {self.path}{other}") from None
        if not GENERATION.fullmatch(name):
            raise CorruptStoreError(f"{pointer} is damaged: it names no generation")
        return os.path.join(self.path, name)

    def surviving_generation(self) -> str | None:
        """The current generation. If the pointer is lost, the oldest with data: a newer one may be unfinished."""
        with suppress(CorruptStoreError):
            if os.path.exists(os.path.join(path := self.current_path(), DATA_FILE)):
                return path
        with translated(self.path):
            return min(self._generations_with_data(), key=_creation_time, default=None)

    def lock(self, timeout: float | None) -> WriteLock:
        environment = self._environment
        # Refused before waiting, since this user's own snapshots hold the lock.
        if environment is not None and not environment.handle.writable:
            raise ReadOnlyError(f"this user cannot write to {self.path}")
        return WriteLock(self.path, timeout)

    def environment_for_writer(self) -> Environment:
        """The current generation, with whatever a killed writer left behind cleared away."""
        environment = self._environment
        if environment is None or environment.retired[0] or not self._still_holds(environment):
            environment = self.current()
        if environment.handle.writable:
            with translated(self.path):
                if environment.retired[0]:
                    generation.set_retired(environment.path, False)
                if len(os.listdir(self.path)) > _USUAL_ENTRIES:
                    self._sweep(is_synced=False)
        return environment

    @contextmanager
    def new_generation(self, layout: Layout, model: str | None = None) -> Iterator[Environment]:
        """An empty generation, made current if the block succeeds. Needs the write lock.

        It takes the owner and mode of the one that it replaces, so that an admin running as root does not
        lock the service out, or else of the generation at `model`.
        """
        path, process = os.path.join(self.path, f"gen-{os.urandom(8).hex()}"), os.getpid()
        try:
            with translated(self.path):
                access = self._model(model)
                generation.create(path, layout, access)
            yield Environment.at(path, create=True)
            with translated(self.path):
                self._switch_to(path, access)
        except BaseException:
            with suppress(Error, OSError):
                if os.getpid() == process and not self._points_at(path):
                    generation.remove(path)
                    os.unlink(os.path.join(self.path, NEXT_POINTER_FILE))
            raise
        finally:
            self._environment = None

    def _model(self, foreign: str | None) -> generation.Model | None:
        with suppress(StoreNotFoundError):
            return generation.Model(self.surviving_generation() or os.path.join(self.path, "lost"), is_foreign=False)
        return None if foreign is None else generation.Model(foreign, is_foreign=True)

    def _switch_to(self, path: str, model: generation.Model | None) -> None:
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
        sync_path(self.path)
        self._sweep(is_synced=True)

    def _sweep(self, is_synced: bool) -> None:
        """Remove all generations but the current one. What cannot be removed waits for the next writer."""
        keep = os.path.basename(self.current_path())
        doomed = [name for name in os.listdir(self.path) if name != keep and DISPOSABLE.fullmatch(name)]
        if doomed and not is_synced:
            sync_path(self.path)  # a writer may have died between renaming the pointer and syncing it
        for name in doomed:
            with suppress(OSError):
                (os.unlink if name == NEXT_POINTER_FILE else generation.remove)(os.path.join(self.path, name))

    def _still_holds(self, environment: Environment) -> bool:
        """False after a fork, and if someone has replaced the directory: a commit there would be lost."""
        name = environment.path.rpartition("/")[2]
        return environment.handle.is_open and environment.handle.is_at(f"{self.path}/{name}")

    def _points_at(self, path: str) -> bool:
        """By name alone, since one store can be reached by many paths."""
        try:
            return os.path.basename(self.current_path()) == os.path.basename(path)
        except (CorruptStoreError, StoreNotFoundError):
            return False

    def _generations(self) -> list[str]:
        names = os.listdir(self.path) if os.path.isdir(self.path) else []
        return [os.path.join(self.path, name) for name in names if GENERATION.fullmatch(name)]

    def _generations_with_data(self) -> list[str]:
        """Those that have had more commits than the one that creates a store."""
        found = []
        for path in self._generations():
            with suppress(OSError):
                if os.path.getsize(os.path.join(path, DATA_FILE)) > 3 * mmap.PAGESIZE:
                    found.append(path)
        return found


def _creation_time(path: str) -> float:
    settings = os.path.join(path, SETTINGS_FILE)
    return os.path.getmtime(settings if os.path.exists(settings) else path)
