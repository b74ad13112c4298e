"""Keeps compiled kernels on the disk. Whatever goes wrong here costs a compilation, and nothing more.

A file is named by a hash of all that its code depends on, and appears whole. Processes and versions can therefore
share a folder with no index and no lock.
"""

import hashlib
import logging
import mmap
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from kdstore.jit import debug, internals, sources
from kdstore.jit.targets import Target

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DAY = 24 * 3600
_KEEP_UNUSED_SECONDS = 30 * _DAY


class CacheFile:
    """The place of one kernel, compiled for one signature, in whichever folder holds it."""

    def __init__(self, kernel: str, signature: str, digest: str, target: Target) -> None:
        """Name the file. `digest` stands for the source code."""
        self._version = _hash(digest, internals.toolchain(), np.__version__, mmap.PAGESIZE, debug.IS_ON)
        self._name = f"{kernel}-{target.cpu}-{self._version}-{_hash(kernel, signature, target)}.nbc"

    def read(self) -> bytes | None:
        """Look in the folder that `write` would use, and in every read-only one."""
        folders = _folders()
        for place, folder in enumerate(folders):
            if not os.path.exists(folder / self._name):
                continue
            is_replaced = _may_write(folder) and any(map(_is_writable, folders[:place]))
            if not is_replaced and (content := self._read_from(folder)) is not None:
                return content
        return None

    def write(self, content: bytes) -> None:
        if (folder := writable_folder()) is None:
            say_once("every process must compile its own kernels: set NUMBA_CACHE_DIR to a writable folder")
            return
        self._remove_unused(folder)
        unfinished = folder / f"{self._name}.{os.urandom(8).hex()}"
        try:
            try:
                # There is no need to sync: what a power cut leaves of the file fails its checksum.
                unfinished.write_bytes(self._checksum(content) + content)
                unfinished.replace(folder / self._name)
            finally:
                unfinished.unlink(missing_ok=True)
        except OSError as error:
            say_once(f"cannot keep compiled kernels in {folder}: {error.strerror}")

    def _read_from(self, folder: Path) -> bytes | None:
        path = folder / self._name
        try:
            stored, age = path.read_bytes(), time.time() - path.stat().st_mtime
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            say_once(f"cannot read compiled kernels in {folder}: {error.strerror}")
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != self._checksum(content):
            say_once(f"ignoring damaged kernels in {folder}")
            return None
        if age > _DAY:
            with suppress(OSError):  # the folder may be read-only
                os.utime(path)  # which tells other versions that the file is in use
        return content

    def _checksum(self, content: bytes) -> bytes:
        """Hash the name too, so that one kernel's file cannot pass for another's."""
        return hashlib.sha256(self._name.encode() + content).digest()

    def _remove_unused(self, folder: Path) -> None:
        """Remove what other versions have long ceased to use, and what killed processes left unfinished."""
        for path in folder.glob("*.nb[ci]*"):
            if self._version not in path.name or path.suffix != ".nbc":
                with suppress(OSError):  # another process has removed it, or it is another user's
                    if time.time() - path.stat().st_mtime > _KEEP_UNUSED_SECONDS:
                        path.unlink()


def writable_folder() -> Path | None:
    """Return the folder that new kernels go to."""
    return next(filter(_is_writable, _folders()), None)


@cache
def digest_of_sources(module: str) -> str | None:
    """Hash the source code, or return None if the files may differ from what was imported.

    Ask at each module's first kernel, when Python has read that module and all that it imports.
    """
    with suppress(OSError):
        digest = _digest_of_files()
        return digest if sources.are_as_imported() else None
    return None


@cache
def _digest_of_files() -> str:
    return _hash(*(hashlib.sha256(Path(path).read_bytes()).digest() for path in sources.paths()))


@cache
def say_once(message: str) -> None:
    logging.getLogger("kdstore").info(message)


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _folders() -> list[Path]:
    chosen, users = internals.cache_folders()
    folders = [*([Path(chosen, "kdstore")] if chosen else []), Path(__file__).parent / "__pycache__"]
    # The user's begins with "~" for one who has no home.
    return [*folders, Path(users, "kdstore")] if os.path.isabs(users) else folders


def _may_write(folder: Path) -> bool:
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK, effective_ids=True)


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    is_writable = _may_write(folder)
    if not is_writable and (chosen := internals.cache_folders()[0]) and folder.parent == Path(chosen):
        say_once(f"cannot keep compiled kernels in {folder}: NUMBA_CACHE_DIR is not writable")
    return is_writable
