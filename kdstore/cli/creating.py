"""Opening a store that a command may have to create."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import kdstore


def is_vacant(path: str) -> bool:
    """Whether opening `path` with settings would create a store."""
    place = Path(path)
    return not place.exists() or (place.is_dir() and not any(place.iterdir()))


@contextmanager
def new_store(path: str, **options: Any) -> Iterator[kdstore.Store]:
    """Create a store, and take it away again if the block fails to fill it."""
    place = Path(path)
    new_folders = [folder for folder in (place, *place.parents) if not folder.exists()]
    db = kdstore.open(path, **options)
    try:
        yield db
    except BaseException as error:
        # Another process may have raced to create the same store, and what it writes must stay.
        unused = not isinstance(error, kdstore.BusyError) and len(db) == 0
        db.close()
        if unused:
            for entry in place.iterdir():
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            with suppress(OSError):  # something else was put in a parent meanwhile
                for folder in new_folders:
                    folder.rmdir()
        raise
    db.close()


def describe(db: kdstore.Store) -> str:
    if db.metric == "geo":
        return f"a geo store (latitude and longitude as {db.dtype}, distances in metres)"
    metric = db.metric if isinstance(db.metric, str) else f"Minkowski p={db.metric:g}"
    return f"a {db.dim}-D {metric} store of {db.dtype}"
