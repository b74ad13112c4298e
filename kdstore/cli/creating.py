"""Opens a store that a command may have to create."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import kdstore
from kdstore.storage.directory import Directory
from kdstore.storage.layout import PER_AXIS
from kdstore.store.settings import as_path


def is_vacant(path: str) -> bool:
    """Tell whether opening `path` with settings would create a store."""
    return Directory(as_path(path)).is_vacant()


@contextmanager
def new_store(path: str, **options: Any) -> Iterator[kdstore.Store]:
    """Create a store. If the block fails, take it away again, unless someone has written to it or has it open."""
    place = Path(as_path(path))
    new_folders = [folder for folder in (place, *place.parents) if not folder.exists()]
    with kdstore.open(path, **options) as db:
        try:
            yield db
        except BaseException:
            # Whatever stands in the way is another's: a writer, or a file in one of the folders.
            with suppress(kdstore.Error, OSError):
                if Directory(db.path).remove_if_unused():
                    for folder in new_folders:
                        folder.rmdir()
            raise


def describe(db: kdstore.Store) -> str:
    if db.metric == "geo":
        return f"a geo store (latitude and longitude as {db.dtype}, distances in metres)"
    if db.metric == "sky":
        return f"a sky store (right ascension and declination as {db.dtype}, distances in degrees)"
    metric = db.metric if isinstance(db.metric, str) else f"Minkowski p={db.metric:g}"
    settings = {name: getattr(db, name) for name in PER_AXIS}
    more = [f"{name} {_brief(values)}" for name, values in settings.items() if values]
    return f"a {db.dim}-D {metric} store of {db.dtype}" + f", with {' and '.join(more)}" * bool(more)


def _brief(numbers: tuple[float, ...]) -> str:
    return ",".join(f"{number:.15g}" for number in (numbers if len(set(numbers)) > 1 else numbers[:1]))
