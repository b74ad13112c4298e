"""Makes stores that last only as long as their handle."""

import os
import shutil
import tempfile
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any
from weakref import WeakSet

from kdstore.storage.descriptor import Descriptor
from kdstore.storage.faults import translated
from kdstore.storage.memory import IN_MEMORY
from kdstore.store import opening
from kdstore.store.settings import as_path
from kdstore.store.store import Store

_PREFIX = "kdstore-temporary-"
_MARK = "delete-when-unlocked"
_in_memory = WeakSet[Store]()


def temporary_store(directory: Any, **settings: Any) -> Store:
    """Create a store in a folder of its own, under `directory`. Without one, the store is in memory."""
    if directory is None:
        _in_memory.add(store := opening.open(IN_MEMORY, **settings))
        return store
    parent = as_path(directory)
    with translated(parent):
        os.makedirs(parent, exist_ok=True)
        _remove_abandoned(parent)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        try:
            claim = Descriptor().open(str(folder))
            claim.lock()
            (folder / _MARK).touch()  # after the lock, or another process could take the folder for abandoned
            store = opening.open(folder / "store", **settings)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    # Unlike weakref.finalize, this runs when a pool's worker exits, and never in a child that merely inherited it.
    Finalize(store, _remove, (folder, claim), exitpriority=0)
    return store


def is_temporary(store: Store) -> bool:
    return store in _in_memory or Path(store.path).parent.name.startswith(_PREFIX)


def _remove(folder: Path, claim: Descriptor) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    claim.unlock_and_close()


def _remove_abandoned(parent: str) -> None:
    """Remove the folders of killed processes, which leave them behind but no longer lock them."""
    for folder in Path(parent).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if (folder / _MARK).exists() and (claim := Descriptor().open(str(folder))).lock(deadline=0):
                _remove(folder, claim)
