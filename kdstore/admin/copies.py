"""Backups, and restoring them."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kdstore.admin import check, rewrite
from kdstore.errors import BusyError, CorruptStoreError, InvalidInputError, StoreNotFoundError
from kdstore.paging.reader import Reader, take_reader
from kdstore.results import OnProgress
from kdstore.storage.directory import Directory, copy_access, sync_path
from kdstore.storage.faults import translated
from kdstore.storage.handle import Pin
from kdstore.storage.lock import WRITE_LOCK_FILE, FileLock


def back_up(source: Reader, path: str, memory: int, progress: OnProgress) -> None:
    with appearing_whole(path, model=os.path.dirname(source.environment.path)) as directory:
        rewrite.copy(source, directory, memory, progress)


@contextmanager
def appearing_whole(path: str, model: str) -> Iterator[Directory]:
    """A directory for a new store, which is renamed to `path` if the block succeeds. It is as private as `model`."""
    if os.path.lexists(path):
        raise InvalidInputError(f"{path} already exists")
    parent, name = os.path.split(path)
    # Its name is fixed, so that the next attempt clears away what a killed one left.
    partial = os.path.join(parent, f".{name}.partial")
    with translated(path):
        os.makedirs(partial, exist_ok=True)
        claim = FileLock(partial)
        if not claim.acquire(fcntl.LOCK_EX, deadline=0):
            raise BusyError(f"{path} is being written by another call")
    try:
        with translated(path):
            for entry in os.scandir(partial):
                shutil.rmtree(entry) if entry.is_dir(follow_symlinks=False) else os.unlink(entry)
            FileLock(os.path.join(partial, WRITE_LOCK_FILE), os.O_RDONLY | os.O_CREAT).release()
            for name in (WRITE_LOCK_FILE, ""):
                copy_access(os.path.join(model, name), os.path.join(partial, name))
        yield Directory(partial)
        with translated(path):
            if os.path.lexists(path):
                raise InvalidInputError(f"{path} already exists")
            os.rename(partial, path)
            sync_path(parent)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    finally:
        claim.release()


def restore(directory: Directory, backup: str, memory: int, timeout: float | None, progress: OnProgress) -> None:
    pin = Pin()
    try:
        environment, snapshot = Directory(backup).pin(pin)
        with take_reader(snapshot.header.layout, []).attach(environment, snapshot) as source:
            if faults := check.find_faults(source, memory, progress):
                raise CorruptStoreError(f"the backup at {backup} is damaged, so nothing was restored: {faults[0]}")
            _install(source, directory, memory, timeout, progress)
    finally:
        pin.clear()


def _install(source: Reader, directory: Directory, memory: int, timeout: float | None, progress: OnProgress) -> None:
    if directory.is_vacant():
        directory.create(source.layout, timeout)
    with suppress(CorruptStoreError):
        directory.current_path()  # refuses a directory that holds something else
    with directory.lock(timeout):
        next_id = 0
        with suppress(CorruptStoreError, StoreNotFoundError):
            header = directory.environment_for_writer().latest().header
            # Ids that were handed out after the backup must not be handed out again.
            next_id, ours, theirs = header.next_id, header.layout, source.layout
            if ours != theirs:
                raise InvalidInputError(
                    f"the backup has dim {theirs.dim}, {theirs.dtype} and metric {theirs.metric}, "
                    f"but the store has dim {ours.dim}, {ours.dtype} and metric {ours.metric}"
                )
        rewrite.copy(source, directory, memory, progress, next_id)
