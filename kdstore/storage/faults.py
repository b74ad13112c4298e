"""Turns the exceptions of LMDB and the operating system into kdstore's."""

import errno
import os
from types import TracebackType

import lmdb

from kdstore.errors import CorruptStoreError, Error, StorageError

_DAMAGE = (
    lmdb.BadTxnError,
    lmdb.CorruptedError,
    lmdb.CursorFullError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageFullError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
    lmdb.VersionMismatchError,
)
# LMDB reports a short write, which is how a full disk usually shows, as EIO.
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def translate(error: BaseException, path: str) -> Error:
    if isinstance(error, _DAMAGE):
        return CorruptStoreError(f"LMDB's file in {path} is damaged: {error}")
    code = getattr(error, "errno", None) or getattr(error, "code", None)
    if code in _NO_SPACE:
        return StorageError(code, f"cannot write in {path}: {os.strerror(code)}; is the disk full?")
    if code == errno.ENOMEM:
        return StorageError(code, f"cannot use {path}: this process is out of memory or address space (ulimit -v)")
    if code == errno.EMFILE:
        return StorageError(code, f"cannot use {path}: this process has too many open files (ulimit -n)")
    message = f"cannot use {path}: {error}"
    return StorageError(code, message) if code and code > 0 else StorageError(message)


class translated:
    """A `with` block in which those exceptions become kdstore's."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, lmdb.Error | OSError) and not isinstance(error, Error):
            raise translate(error, self._path) from error
