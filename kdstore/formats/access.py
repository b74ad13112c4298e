"""Keeps a file that is made from a store from anyone who cannot read the store."""

import os
import stat
from pathlib import Path

from kdstore.storage.files import DATA_FILE

_READ, _SEARCH = stat.S_IROTH, stat.S_IXOTH
_GROUP_SHIFT = 3


def widest_mode(store: str, target: Path) -> int:
    """Return the permission bits that a new file at the resolved path `target` may have."""
    try:
        gates = _gates(Path(store), target)
    except OSError:  # a compaction has just removed a file
        gates = []
    mode = stat.S_IRWXU
    group = _group_of_new_files(target.parent)
    if gates and all(_admits_all(status, bit) or _admits_group(status, bit, group) for status, bit in gates):
        mode |= stat.S_IRWXG
    if gates and all(_admits_all(status, bit) for status, bit in gates):
        mode |= stat.S_IRWXO
    return mode


def _gates(store: Path, target: Path) -> list[tuple[os.stat_result, int]]:
    """List each file and folder that guards the store's data, with the permission that a reader needs on it."""
    gates = []
    for data in map(Path.resolve, store.glob(f"*/{DATA_FILE}")):
        gates.append((data.stat(), _READ))
        # A folder that holds the target as well guards both alike.
        gates += [(folder.stat(), _SEARCH) for folder in data.parents if folder not in target.parents]
    return gates


def _admits_all(status: os.stat_result, bit: int) -> bool:
    return bool(status.st_mode & bit) and _admits_group(status, bit, status.st_gid)


def _admits_group(status: os.stat_result, bit: int, group: int | None) -> bool:
    return status.st_gid == group and bool(status.st_mode & bit << _GROUP_SHIFT)


def _group_of_new_files(folder: Path) -> int | None:
    """Return the group of new files, or None if Linux (the process's) and macOS (the folder's) would differ."""
    status = folder.stat()
    return status.st_gid if status.st_mode & stat.S_ISGID or status.st_gid == os.getegid() else None
