"""The open files of one generation."""

import fcntl
import os
import weakref
from contextlib import suppress

from kdstore import forking
from kdstore.errors import BusyError, CorruptStoreError
from kdstore.storage import readers, survey
from kdstore.storage.committer import Committer
from kdstore.storage.descriptor import Descriptor, wait_until
from kdstore.storage.files import DATA_FILE, READERS_FILE, RETIRED_FILE, copy_access
from kdstore.storage.layout import OS_PAGE
from kdstore.storage.mapping import Mapping

# Each process locks one byte of the data file in this range, to say which reader table it uses.
_TABLE_LOCKS_AT, _TABLE_LOCKS = 1 << 61, 1 << 60

_owned: "dict[weakref.ref[object], Handle]" = {}


class Handle:
    """Its files close when it is dropped, and in a forked child."""

    def __init__(self, folder: str) -> None:
        data_path, readers_path = os.path.join(folder, DATA_FILE), os.path.join(folder, READERS_FILE)
        has_table = os.path.exists(readers_path)
        needed = data_path, readers_path if has_table else folder
        self.writable = all(os.access(name, os.W_OK, effective_ids=True) for name in needed)
        self.data = _open_shared(data_path, self.writable)
        self.page_size = _require_meta_pages(self.data.fd, data_path)
        flag = _open_shared(flag_path := os.path.join(folder, RETIRED_FILE), self.writable)
        if os.fstat(flag.fd).st_size != 1:
            raise CorruptStoreError(f"{flag_path} is damaged: it should hold one byte")
        self.flag = Mapping(flag.fd, 1)
        self.retired = self.flag.view  # shared by all processes: nonzero means "read the pointer"
        self.readers = readers.Slots(folder) if self.writable else readers.ByteLocks(folder)
        if self.writable:
            self._require_one_table(readers_path)
            if not has_table:
                copy_access(readers_path, data_path)
        self.committer = Committer(self.data)
        self._process, self.is_open = os.getpid(), True

    def close_with(self, owner: object) -> None:
        """Stay whole for as long as `owner` lives, even in garbage that the collector is finalising, and then close."""
        _owned[weakref.ref(owner, _owned.pop)] = self
        self._watcher = weakref.ref(owner, self._close)

    def _close(self, _: object) -> None:
        if self.is_open and self._process == os.getpid():
            self.free_if_abandoned()
            self.is_open = False
            forking.without_waiting(self.committer.close)

    def pinned(self) -> list[int]:
        """Return the transaction id that each reader holds, in all processes."""
        # Every other process that has the file open holds some lock on it.
        if self.readers.is_idle() and self.data.find_lock(_TABLE_LOCKS_AT, 2**63 - 1) is None:
            return []
        return self.readers.pinned() + readers.pinned_by_locks(self.data)

    def is_removed(self) -> bool:
        """Tell whether a writer has retired and removed the generation."""
        return os.fstat(self.data.fd).st_nlink == 0 and self.retired[0] != 0

    def free_if_abandoned(self, patience: float = 0) -> None:
        """Give back a removed generation's space, which idle processes would hold until their next call.

        Whoever pins it from now on finds it retired, and reads nothing but its meta pages.
        """
        with suppress(OSError):  # the space then comes back when the last process closes the file
            if self.is_open and self.is_removed() and self.writable and wait_until(lambda: not self.pinned(), patience):
                os.ftruncate(self.data.fd, 2 * self.page_size)

    def _require_one_table(self, path: str) -> None:
        """Refuse to go on unless all users share one reader table, or a writer would reuse a reader's pages."""
        ours = _TABLE_LOCKS_AT + self.readers.file.identity[1] % _TABLE_LOCKS
        self.data.lock_byte(ours, fcntl.F_RDLCK)
        if any(at != ours for at in self.data.locked_bytes(_TABLE_LOCKS_AT, _TABLE_LOCKS_AT + _TABLE_LOCKS)):
            raise BusyError(f"{path} was removed or replaced while in use: close the store in every process first")


def _open_shared(path: str, writable: bool) -> Descriptor:
    """Open a file for writing if that may be possible, even only to map it.

    On overlayfs, that first copies it out of the container's image. A map of the image's file would see no change.
    """
    with suppress(PermissionError):
        if writable:
            return Descriptor().open(path, os.O_RDWR)
    return Descriptor().open(path)


def _require_meta_pages(fd: int, path: str) -> int:
    """Return the file's page size, if both meta pages are sound."""
    page_size = survey.read_page_size(os.pread(fd, OS_PAGE, 0))
    if page_size is None:
        raise CorruptStoreError(f"{path} is truncated or damaged: it does not begin with LMDB's meta page")
    metas = memoryview(os.pread(fd, 2 * page_size, 0))
    if len(metas) < 2 * page_size:
        raise CorruptStoreError(f"{path} is truncated: it has {len(metas)} bytes")
    if not all(survey.is_sound_meta(metas, page_size, turn) for turn in (0, 1)):
        raise CorruptStoreError(f"{path} is damaged in LMDB's meta pages")
    return page_size


def _disown_all() -> None:
    for handle in list(_owned.values()):
        handle.is_open = False


forking.in_every_child(_disown_all)
