"""The names of a store's files, and how they are written, synced and given an owner.

CURRENT         the name of the current generation; renaming a new one over it is the commit point
write.lock      never replaced, so that writers of all generations exclude each other
gen-<token>/    an LMDB environment, its `retired` flag, and a copy of the settings for salvage
"""

import os
import re
import stat
from contextlib import suppress

POINTER_FILE = "CURRENT"
NEXT_POINTER_FILE = "CURRENT.next"
WRITE_LOCK_FILE = "write.lock"
GENERATION = re.compile(r"gen-[0-9a-f]{16}")
# What the holder of the write lock may remove, unless it is the current generation.
DISPOSABLE = re.compile(rf"(gen|old)-[0-9a-f]{{16}}|{re.escape(NEXT_POINTER_FILE)}")

DATA_FILE = "data.mdb"
READERS_FILE = "lock.mdb"
RETIRED_FILE = "retired"
SETTINGS_FILE = "settings"


def sync_path(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_file(path: str, content: bytes, sync: bool) -> None:
    with open(path, "wb") as file:
        file.write(content)
    if sync:
        sync_path(path)


def copy_access(path: str, *models: str, is_copy: bool = False) -> None:
    """Give `path` the owner and mode of the first model that exists. A copy's owner may always write to it."""
    if (model := next(filter(os.path.exists, models), None)) is None:
        return
    with suppress(FileNotFoundError):  # a compaction has just removed the model
        status = os.stat(model)
        # Only root may give a file away; others may still be able to keep its group.
        with suppress(PermissionError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
        os.chmod(path, stat.S_IMODE(status.st_mode) | stat.S_IWUSR * is_copy)
