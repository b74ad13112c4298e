"""Backups, and restoring them."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kdstore.admin import check, rewrite
from kdstore.errors import BusyError, CorruptStoreError, InvalidInputError
from kdstore.paging.reader import Reader, take_reader
from kdstore.results import OnProgress
from kdstore.storage.directory import Directory
from kdstore.storage.faults import translated
from kdstore.storage.files import DISPOSABLE, POINTER_FILE, WRITE_LOCK_FILE, copy_access, sync_path, write_file
from kdstore.storage.handle import Pin
from kdstore.storage.lock import FileLock


def back_up(source: Reader, path: str, memory: int, progress: OnProgress) -> None:
    with appearing_whole(path, model=os.path.dirname(source.environment.path)) as directory:
        rewrite.copy(source, directory, memory, progress)


@contextmanager
def appearing_whole(path: str, model: str) -> Iterator[Directory]:
    """A directory for a new store, which is renamed to `path` if the block succeeds. It is as private as `model`."""
    _require_absent(path)
    parent, name = os.path.split(path)
    # Its name is fixed, so that the next attempt clears away what a killed one left.
    partial, process = os.path.join(parent, f".{name}.partial"), os.getpid()
    with translated(path):
        claim = _claim(partial, path)
    try:
        with translated(path):
            write_file(os.path.join(partial, WRITE_LOCK_FILE), b"", sync=False)
            for name in (WRITE_LOCK_FILE, ""):
                copy_access(os.path.join(partial, name), os.path.join(model, name), is_copy=True)
        yield Directory(partial)
        with translated(path):
            _require_absent(path)
            os.rename(partial, path)
            sync_path(parent)
    except BaseException:
        if os.getpid() == process:
            shutil.rmtree(partial, ignore_errors=True)
        raise
    finally:
        claim.release()


def _claim(partial: str, path: str) -> FileLock:
    """Lock the folder and empty it."""
    os.makedirs(partial, exist_ok=True)
    claim = FileLock(partial, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        if not (claim.acquire(fcntl.LOCK_EX, deadline=0) and os.path.samestat(os.fstat(claim.fd), os.stat(partial))):
            raise BusyError(f"{path} is being written by another call")
        names = os.listdir(partial)
        if not all(name in (POINTER_FILE, WRITE_LOCK_FILE) or DISPOSABLE.fullmatch(name) for name in names):
            raise InvalidInputError(f"{partial} is in the way, and holds files that are not kdstore's")
        for left in (os.path.join(partial, name) for name in names):
            (shutil.rmtree if os.path.isdir(left) else os.unlink)(left)
    except BaseException:
        claim.release()
        raise
    return claim


def _require_absent(path: str) -> None:
    if os.path.lexists(path):
        raise InvalidInputError(f"{path} already exists")


def restore(directory: Directory, backup: str, memory: int, timeout: float | None, progress: OnProgress) -> None:
    pin = Pin()
    try:
        environment, snapshot = Directory(backup).pin(pin)
        with take_reader(snapshot.header.layout, []).attach(environment, snapshot) as source:
            if faults := check.find_faults(source, memory, progress):
                raise CorruptStoreError(f"the backup at {backup} is damaged, so nothing was restored: {faults[0]}")
            if os.path.lexists(directory.path):
                _replace(source, directory, memory, timeout, progress)
            else:
                back_up(source, directory.path, memory, progress)
    finally:
        pin.clear()


def _replace(source: Reader, directory: Directory, memory: int, timeout: float | None, progress: OnProgress) -> None:
    if not directory.is_vacant():
        with suppress(CorruptStoreError):
            directory.current_path()  # refuses a directory that holds something else
    with directory.lock(timeout):
        next_id, ours, theirs = 0, source.layout, source.layout
        with suppress(CorruptStoreError):
            if directory.has_store():
                header = directory.environment_for_writer().latest().header
                # Ids that were handed out after the backup must not be handed out again.
                next_id, ours = header.next_id, header.layout
        if ours != theirs:
            raise InvalidInputError(
                f"the backup has dim {theirs.dim}, {theirs.dtype} and metric {theirs.metric}, "
                f"but the store has dim {ours.dim}, {ours.dtype} and metric {ours.metric}"
            )
        rewrite.copy(source, directory, memory, progress, next_id)
