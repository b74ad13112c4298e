"""The folder of one generation: making it, retiring it and removing it."""

import os
import shutil
from contextlib import suppress
from typing import NamedTuple

from kdstore.errors import Error
from kdstore.storage import documents, keys
from kdstore.storage.environment import Environment
from kdstore.storage.files import (
    DATA_FILE,
    READERS_FILE,
    RETIRED_FILE,
    SETTINGS_FILE,
    WRITE_LOCK_FILE,
    copy_access,
    write_file,
)
from kdstore.storage.handle import READERS_FILE_BYTES
from kdstore.storage.header import Header
from kdstore.storage.layout import Layout

_WAIT_FOR_READERS_SECONDS = 0.05


class Model(NamedTuple):
    """A generation whose owner and modes new files take. Its store stands in for what it has lost."""

    path: str
    is_foreign: bool

    def apply(self, path: str, name: str) -> None:
        """`name` is that of the matching file, or empty for the folder."""
        store = os.path.dirname(self.path)
        models = [os.path.join(folder, name) for folder in (self.path, store)]
        spares = os.path.join(self.path, DATA_FILE), os.path.join(store, WRITE_LOCK_FILE)
        copy_access(path, *models, *spares, is_copy=self.is_foreign)


def create(path: str, layout: Layout, model: Model | None) -> None:
    settings = documents.seal(keys.HEADER, Header(layout).pack())
    # The reader table is written out in full: a store into an unallocated page of a map is fatal on a full disk.
    files = {DATA_FILE: b"", READERS_FILE: bytes(READERS_FILE_BYTES), RETIRED_FILE: b"\0", SETTINGS_FILE: settings}
    os.mkdir(path)
    if model is not None:
        model.apply(path, "")  # at once, so that the owner can clear away what a killed admin leaves
    for name, content in files.items():
        write_file(os.path.join(path, name), content, sync=name in (RETIRED_FILE, SETTINGS_FILE))
        if model is not None:
            model.apply(os.path.join(path, name), name)


def set_retired(path: str, retired: bool) -> None:
    with suppress(FileNotFoundError), open(os.path.join(path, RETIRED_FILE), "r+b") as flag:
        flag.write(bytes([retired]))


def remove(path: str) -> None:
    environment = None
    with suppress(Error, OSError):
        set_retired(path, True)
        environment = Environment.at(path)
    # Renamed first: a late opener must find nothing, since LMDB would create a missing data file.
    doomed = os.path.join(os.path.dirname(path), "old-" + os.path.basename(path).partition("-")[2])
    os.rename(path, doomed)
    shutil.rmtree(doomed)
    if environment is not None:
        environment.handle.free_if_abandoned(_WAIT_FOR_READERS_SECONDS)
