"""A store's directory: its generations, and the pointer that names the current one.

CURRENT         the name of the current generation; renaming a new one over it is the commit point
write.lock      never replaced, so that writers of all generations exclude each other
gen-<token>/    an LMDB environment, its `retired` flag, and a copy of the settings for salvage
"""

import mmap
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kdstore.errors import CorruptStoreError, Error, StoreNotFoundError
from kdstore.storage import documents, keys
from kdstore.storage.environment import Environment
from kdstore.storage.faults import translated
from kdstore.storage.handle import DATA_FILE, READERS_FILE, READERS_FILE_BYTES, RETIRED_FILE, Pin
from kdstore.storage.header import Header
from kdstore.storage.layout import Layout
from kdstore.storage.lock import WRITE_LOCK_FILE, WriteLock
from kdstore.storage.snapshot import Snapshot

POINTER_FILE = "CURRENT"
SETTINGS_FILE = "settings"
_NEXT_POINTER_FILE = "CURRENT.next"
_GENERATION = re.compile(r"gen-[0-9a-f]{16}")
_DEBRIS = re.compile(rf"(gen|old)-[0-9a-f]{{16}}|{re.escape(_NEXT_POINTER_FILE)}")


class Directory:
    def __init__(self, path: str) -> None:
        self.path = path
        self._environment: Environment | None = None

    def has_store(self) -> bool:
        return os.path.exists(os.path.join(self.path, POINTER_FILE))

    def is_vacant(self) -> bool:
        """Whether a store may be created here: there is nothing, or only what a creation leaves behind."""
        if not os.path.lexists(self.path):
            return True
        with translated(self.path):
            names = set(os.listdir(self.path)) if os.path.isdir(self.path) else {self.path}
        generations = {name for name in names if _DEBRIS.fullmatch(name)}
        # Without its pointer, a generation that holds data is a damaged store and must not be swept away.
        return names <= generations | {WRITE_LOCK_FILE} and not self._generations_with_data()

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
            if snapshot is not None and (not environment.retired[0] or self._is_current(environment)):
                return environment, snapshot
            pin.clear()

    def current(self) -> Environment:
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
                with open(pointer, encoding="ascii", errors="replace") as file:
                    name = file.read(64).strip()
            except (FileNotFoundError, NotADirectoryError):
                if self._generations_with_data():
                    raise CorruptStoreError(f"{pointer} is missing") from None
                other = ", but something else is" if os.path.lexists(self.path) else ""
                raise StoreNotFoundError(f"there is no store at {self.path}{other}") from None
        if not _GENERATION.fullmatch(name):
            raise CorruptStoreError(f"{pointer} is damaged: it names no generation")
        return os.path.join(self.path, name)

    def newest_data_file(self) -> str:
        """For salvage, which must not depend on the pointer."""
        with suppress(CorruptStoreError):
            if os.path.exists(path := os.path.join(self.current_path(), DATA_FILE)):
                return path
        if found := self._generations_with_data():
            return max(found, key=os.path.getsize)
        raise CorruptStoreError(f"{self.path} has no data file left")

    def lock(self, timeout: float | None) -> WriteLock:
        return WriteLock(self.path, timeout)

    def environment_for_writer(self) -> Environment:
        """The current generation, with whatever a killed writer left behind cleared away."""
        environment = self._environment
        if environment is None or environment.retired[0] or not environment.handle.is_open:
            environment = self.current()
        if environment.handle.writable:
            with translated(self.path):
                if environment.retired[0]:
                    _set_retired(environment.path, False)
                if len(os.listdir(self.path)) > 3:
                    self._sweep(keep=environment.path)
        return environment

    @contextmanager
    def new_generation(self, layout: Layout, model: str | None = None) -> Iterator[Environment]:
        """An empty generation, made current if the block succeeds. Needs the write lock.

        It takes the owner and mode of the generation at `model`, by default the one that it replaces,
        so that an admin running as root does not lock the service out.
        """
        path = os.path.join(self.path, f"gen-{os.urandom(8).hex()}")
        try:
            with translated(self.path):
                model = model or next(iter(self._generations()), None)
                _create_generation(path, layout, model)
            yield Environment.at(path, create=True)
            with translated(self.path):
                self._switch_to(path, model)
        finally:
            self._environment = None
            with suppress(Error, OSError):
                self._sweep(keep=self.current_path() if self.has_store() else None, only=path)

    def _switch_to(self, path: str, model: str | None) -> None:
        pointer, next_pointer = (os.path.join(self.path, name) for name in (POINTER_FILE, _NEXT_POINTER_FILE))
        sync_path(path)
        _write_file(next_pointer, f"{os.path.basename(path)}\n".encode(), sync=True)
        if model is not None:
            copy_access(os.path.join(os.path.dirname(model), POINTER_FILE), next_pointer)
        sync_path(self.path)
        for old in self._generations():
            if old != path:
                with suppress(FileNotFoundError):
                    _set_retired(old, True)
        os.replace(next_pointer, pointer)
        sync_path(self.path)
        self._sweep(keep=path)

    def _sweep(self, keep: str | None, only: str | None = None) -> None:
        for name in os.listdir(self.path):
            path = os.path.join(self.path, name)
            if path == keep or not _DEBRIS.fullmatch(name):
                continue
            if name == _NEXT_POINTER_FILE:
                os.unlink(path)
            elif only in (None, path):
                with suppress(PermissionError):
                    _remove_generation(path)

    def _is_current(self, environment: Environment) -> bool:
        return os.path.basename(self.current_path()) == os.path.basename(environment.path)

    def _generations(self) -> list[str]:
        names = os.listdir(self.path) if os.path.isdir(self.path) else []
        return [os.path.join(self.path, name) for name in names if _GENERATION.fullmatch(name)]

    def _generations_with_data(self) -> list[str]:
        """Data files that have had more commits than the one that creates a store."""
        found = []
        for generation in self._generations():
            with suppress(OSError):
                if os.path.getsize(path := os.path.join(generation, DATA_FILE)) > 3 * mmap.PAGESIZE:
                    found.append(path)
        return found


def _create_generation(path: str, layout: Layout, model: str | None) -> None:
    settings = documents.seal(keys.HEADER, Header(layout).pack())
    # The reader table is written out in full: a store into an unallocated page of a map is fatal on a full disk.
    files = {DATA_FILE: b"", READERS_FILE: bytes(READERS_FILE_BYTES), RETIRED_FILE: b"\0", SETTINGS_FILE: settings}
    os.mkdir(path)
    for name, content in files.items():
        _write_file(os.path.join(path, name), content, sync=name in (RETIRED_FILE, SETTINGS_FILE))
    for name in ("", *files) if model else ():
        copy_access(os.path.join(model or "", name), os.path.join(path, name))


def sync_path(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _write_file(path: str, content: bytes, sync: bool) -> None:
    with open(path, "wb") as file:
        file.write(content)
    if sync:
        sync_path(path)


def _set_retired(generation: str, retired: bool) -> None:
    with open(os.path.join(generation, RETIRED_FILE), "r+b") as flag:
        flag.write(bytes([retired]))


def copy_access(model: str, path: str) -> None:
    with suppress(FileNotFoundError):
        status = os.stat(model)
        # Only root may give a file away; others may still be able to keep its group.
        with suppress(PermissionError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
        os.chmod(path, stat.S_IMODE(status.st_mode))


def _remove_generation(path: str) -> None:
    environment = None
    with suppress(Error):
        environment = Environment.at(path)
    # Renamed first: a late opener must find nothing, since LMDB would create a missing data file.
    doomed = os.path.join(os.path.dirname(path), "old-" + os.path.basename(path)[4:])
    os.rename(path, doomed)
    with suppress(OSError, ValueError, Error):
        if environment is not None and _readers_leave(environment):
            _free_blocks(os.path.join(doomed, DATA_FILE), 2 * environment.handle.page_size)
    shutil.rmtree(doomed)


def _readers_leave(environment: Environment) -> bool:
    deadline = time.monotonic() + 0.05
    with translated(environment.path):
        while environment.handle.readers():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
    return True


def _free_blocks(data_path: str, keep_bytes: int) -> None:
    """Idle processes keep a removed file open, which would hold its space until their next call."""
    if os.stat(data_path).st_nlink == 1:
        os.truncate(data_path, keep_bytes)
