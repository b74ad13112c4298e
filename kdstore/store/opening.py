"""The functions that start from a path."""

import os
from typing import Any

from kdstore import admin
from kdstore.budget import DEFAULT_MEMORY
from kdstore.errors import InvalidInputError, StoreNotFoundError
from kdstore.inputs.arguments import as_progress
from kdstore.results import OnProgress
from kdstore.storage.directory import Directory
from kdstore.storage.memory_directory import MemoryDirectory
from kdstore.store.settings import (
    as_options,
    as_path,
    as_settings,
    is_in_memory,
    new_layout,
    require_settings,
)
from kdstore.store.store import Store

Path = str | os.PathLike[str]


def open(
    path: Path,
    *,
    dim: int | None = None,
    dtype: Any = None,
    metric: str | float | None = None,
    fields: Any = None,
    id_type: str | None = None,
    boxsize: Any = None,
    scale: Any = None,
    offset: Any = None,
    crs: Any = None,
    readonly: bool = False,
    memory: int | str = DEFAULT_MEMORY,
    timeout: float | None = None,
) -> Store:
    """Open the store in a directory, or create it there if `dim`, `metric="geo"` or `metric="sky"` is given.

    The path `":memory:"` gives a private store with no directory, which is gone when it is closed.
    `fields` maps names to types, and `id_type` is "int" or "str".
    `boxsize` makes space periodic. With `dtype="int32"`, a coordinate is stored as n in `n * scale + offset`.
    `crs` is a coordinate reference system, which the store remembers for files.
    `memory` is the working budget of loads, rebuilds, checks and compaction.
    `timeout` is how many seconds a write waits for another writer.
    """
    directory = MemoryDirectory() if is_in_memory(path) else Directory(as_path(path))
    settings = as_settings(
        dim=dim,
        dtype=dtype,
        metric=metric,
        fields=fields,
        id_type=id_type,
        boxsize=boxsize,
        scale=scale,
        offset=offset,
        crs=crs,
    )
    options = as_options(readonly, memory, timeout)
    if not directory.has_store() and directory.is_vacant():
        if "dim" not in settings or options.readonly:
            advice = "" if options.readonly else "; give dim, or metric='geo' or 'sky', to create one"
            raise StoreNotFoundError(f"there is no store at {directory.path}{advice}")
        directory.create(new_layout(settings), options.timeout)
    store = Store(directory, options)
    try:
        require_settings(store._layout, settings, store.path)
    except InvalidInputError:
        store.close()
        raise
    return store


def restore(
    path: Path,
    backup: Path,
    *,
    memory: int | str = DEFAULT_MEMORY,
    timeout: float | None = None,
    progress: OnProgress | None = None,
) -> None:
    """Like `Store.restore`, also for a store that is missing or too damaged to open."""
    options = as_options(False, memory, timeout)
    directory = Directory(as_path(path))
    admin.copies.restore(directory, as_path(backup), options.memory, options.timeout, as_progress(progress))


def salvage(
    path: Path, dest: Path, *, memory: int | str = DEFAULT_MEMORY, progress: OnProgress | None = None
) -> dict[str, Any]:
    """Copy every readable record of a damaged store to a new one, and report what was lost."""
    budget = as_options(True, memory, None).memory
    return admin.salvage.salvage(Directory(as_path(path)), as_path(dest), budget, as_progress(progress))
