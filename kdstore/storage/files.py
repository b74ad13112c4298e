"""The names of a store's files, and how they are written, synced and given an owner.

CURRENT         the name of the current generation; renaming a new one over it is the commit point
write.lock      locked by the writer who is next in line
gen-<token>/    an LMDB data file, its reader table and `retired` flag, and a copy of the settings for salvage
"""

import errno
import fcntl
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from kdstore.storage.descriptor import Descriptor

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
    file = Descriptor().open(path)
    if hasattr(fcntl, "F_FULLFSYNC"):
        # On macOS, `fsync` leaves data in the drive's cache, where later writes can overtake it.
        try:
            fcntl.fcntl(file.fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(file.fd)


def sync_parents(path: str) -> None:
    """Sync each folder above `path`, on its file system, in which this user could have made a name."""
    device = os.stat(path).st_dev
    for parent in Path(path).resolve().parents:
        if parent.stat().st_dev == device and os.access(parent, os.R_OK | os.W_OK, effective_ids=True):
            sync_path(str(parent))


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
