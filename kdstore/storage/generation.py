"""The folder of one generation: making it, retiring it and removing it."""

import os
import shutil
from contextlib import suppress
from typing import NamedTuple

from kdstore.errors import Error
from kdstore.storage import documents, keys, survey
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
from kdstore.storage.header import Header
from kdstore.storage.layout import OS_PAGE, Layout
from kdstore.storage.readers import BLANK_TABLE

_WAIT_FOR_READERS_SECONDS = 0.05
_PAGES_OF_AN_EMPTY_STORE = 3  # two meta pages, and the leaf that holds the header


class Model(NamedTuple):
    """A generation whose owner and modes new files take. Its store stands in for what it has lost."""

    path: str
    is_foreign: bool

    def apply(self, path: str, name: str) -> None:
        """Set the access of a new file like that of the file called `name`, or like the folder's if that is empty."""
        store = os.path.dirname(self.path)
        models = [os.path.join(folder, name) for folder in (self.path, store)]
        spares = os.path.join(self.path, DATA_FILE), os.path.join(store, WRITE_LOCK_FILE)
        copy_access(path, *models, *spares, is_copy=self.is_foreign)


def create(path: str, layout: Layout, model: Model | None) -> None:
    settings = documents.seal(keys.HEADER, Header(layout).pack())
    files = {DATA_FILE: survey.blank_file(), READERS_FILE: BLANK_TABLE, RETIRED_FILE: b"\0", SETTINGS_FILE: settings}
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
    with suppress(Error, OSError):  # it may be unfinished or damaged, and then nobody has it open to hold its space
        set_retired(path, True)
        environment = Environment.at(path)
    # The data first, so that what a kill leaves cannot be opened. A rename would fail in a container's image.
    with suppress(FileNotFoundError):
        os.unlink(os.path.join(path, DATA_FILE))
    shutil.rmtree(path)
    if environment is not None:
        environment.handle.free_if_abandoned(_WAIT_FOR_READERS_SECONDS)


def has_data(path: str) -> bool:
    """Tell whether the generation has had more commits than the one that creates a store."""
    try:
        with open(os.path.join(path, DATA_FILE), "rb") as file:
            page_size = survey.read_page_size(file.read(survey.META_BYTES)) or OS_PAGE
            return file.seek(0, os.SEEK_END) > _PAGES_OF_AN_EMPTY_STORE * page_size
    except (FileNotFoundError, NotADirectoryError):
        return False
