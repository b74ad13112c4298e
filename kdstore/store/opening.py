"""The functions that start from a path."""

import os
from typing import Any

from kdstore import admin
from kdstore.errors import InvalidInputError, StoreNotFoundError
from kdstore.inputs.arguments import as_progress
from kdstore.results import OnProgress
from kdstore.storage.directory import Directory
from kdstore.store.settings import DEFAULT_MEMORY, as_options, as_path, as_settings, new_layout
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
    readonly: bool = False,
    memory: int | str = DEFAULT_MEMORY,
    timeout: float | None = None,
) -> Store:
    """Open the store in a directory, or create it there if `dim` or `metric="geo"` is given.

    `fields` maps names to types, and `id_type` is "int" or "str".
    `memory` is the working budget of loads, rebuilds, checks and compaction.
    `timeout` is how many seconds a write waits for another writer.
    """
    directory, settings = Directory(as_path(path)), as_settings(dim, dtype, metric, fields, id_type)
    options = as_options(readonly, memory, timeout)
    if not directory.has_store() and directory.is_vacant():
        if "dim" not in settings or options.readonly:
            advice = "" if options.readonly else "; give dim, or metric='geo', to create one"
            raise StoreNotFoundError(f"there is no store at {directory.path}{advice}")
        directory.create(new_layout(settings), options.timeout)
    store = Store(directory.path, options)
    for name, value in settings.items():
        value = {field.name: field.type for field in value} if name == "fields" else value
        if (found := getattr(store, name)) != value:
            store.close()
            advice = ": open it without them, and call alter" * (name == "fields")
            raise InvalidInputError(f"{store.path} has {name} {found}, not {value}{advice}")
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
