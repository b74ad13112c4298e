"""Backups, and restoring them."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress

from kdstore.admin import check
from kdstore.errors import BusyError, CorruptStoreError, InvalidInputError, StoreNotFoundError
from kdstore.interrupts import Result, with_cleanup
from kdstore.pages.reader import Reader, take_reader
from kdstore.precompile import preparing
from kdstore.precompile.work import Work
from kdstore.results import OnProgress
from kdstore.storage.directory import Directory
from kdstore.storage.faults import translated
from kdstore.storage.files import DISPOSABLE, POINTER_FILE, WRITE_LOCK_FILE, copy_access, sync_parents, write_file
from kdstore.storage.layout import PER_AXIS, Layout
from kdstore.storage.lock import WriteLock
from kdstore.storage.readers import Pin
from kdstore.write import rewrite


def back_up(source: Reader, path: str, memory: int, progress: OnProgress) -> None:
    model = os.path.dirname(source.environment.path)
    preparing.prepare(Work.BUILD, source.layout)
    create_atomically(path, model, lambda directory: rewrite.copy(source, directory, memory, progress))


def create_atomically(path: str, model: str, fill: Callable[[Directory], Result]) -> Result:
    """Let `fill` write a new store, and then rename it to `path`. It is as private as the store at `model`."""
    _require_absent(path)
    parent, name = os.path.split(path)
    # Its name is fixed, so that the next attempt clears away what a killed one left.
    partial = os.path.join(parent, f".{name}.partial")
    lock = WriteLock(partial, timeout=0)

    def write() -> Result:
        with translated(path):
            os.makedirs(partial, exist_ok=True)
            _require_ours(partial)
            try:
                lock.acquire()
            except (BusyError, StoreNotFoundError):
                raise BusyError(f"{path} is being written by another call") from None
            for left in list(os.scandir(partial)):
                (shutil.rmtree if left.is_dir() else os.unlink)(left)
            write_file(os.path.join(partial, WRITE_LOCK_FILE), b"", sync=False)
            for name in (WRITE_LOCK_FILE, ""):
                copy_access(os.path.join(partial, name), os.path.join(model, name), is_copy=True)
        result = fill(Directory(partial))
        with translated(path):
            _require_absent(path)
            os.rename(partial, path)
            sync_parents(path)
        return result

    def clear_away() -> None:
        with suppress(OSError):  # the next attempt clears what is left
            if lock.is_held():
                shutil.rmtree(partial)
        lock.release()

    return with_cleanup(write, clear_away)


def _require_ours(partial: str) -> None:
    names = os.listdir(partial)
    is_ours = all(name in (POINTER_FILE, WRITE_LOCK_FILE) or DISPOSABLE.fullmatch(name) for name in names)
    if os.path.islink(partial) or not is_ours:
        raise InvalidInputError(f"{partial} is in the way, and holds files that are not kdstore's")


def _require_absent(path: str) -> None:
    if os.path.lexists(path):
        raise InvalidInputError(f"{path} already exists")


def restore(directory: Directory, backup: str, memory: int, timeout: float | None, progress: OnProgress) -> None:
    pin = Pin()
    try:
        environment, snapshot = Directory(backup).pin(pin)
        with take_reader(snapshot.header.layout).attach(environment, snapshot) as source:
            if faults := check.find_faults(source, memory, progress):
                raise CorruptStoreError(f"the backup at {backup} is damaged, so nothing was restored: {faults[0]}")
            if directory.exists():
                _replace(source, directory, memory, timeout, progress)
            else:
                back_up(source, directory.path, memory, progress)
    finally:
        pin.clear()


def _replace(source: Reader, directory: Directory, memory: int, timeout: float | None, progress: OnProgress) -> None:
    if not directory.is_vacant():
        with suppress(CorruptStoreError):
            directory.current_path()  # refuses a directory that holds something else

    def replace() -> None:
        header, theirs = None, source.layout
        with suppress(CorruptStoreError):
            if directory.has_store():
                header = directory.environment_for_writer().latest().header
        if header is not None and not header.layout.differs_only_in_fields(theirs):
            raise InvalidInputError(f"the backup has {_settings(theirs)}, but the store has {_settings(header.layout)}")
        rewrite.copy(source, directory, memory, progress, header)

    preparing.prepare(Work.BUILD, source.layout)
    directory.lock(timeout).run(replace)


def _settings(layout: Layout) -> str:
    more = [f", {name} {values}" for name in (*PER_AXIS, "crs") if (values := getattr(layout, name))]
    more += [", with string ids"] * layout.has_string_ids
    return f"dim {layout.dim}, {layout.dtype} and metric {layout.metric}{''.join(more)}"
