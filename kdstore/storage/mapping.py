"""A read-only memory map of a growing file."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

# Python's mmap cannot reach past the end of the file, so each growth would need a new map and fresh page faults.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Mapping:
    """Whoever uses `address` or `view` must keep the mapping itself."""

    def __init__(self, fd: int, file_bytes: int) -> None:
        self.capacity = file_bytes + max(file_bytes // 2, 4 << 20)
        self.address: int = _libc.mmap(None, self.capacity, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
        if self.address == -1:
            raise OSError(ctypes.get_errno(), f"cannot map the data file: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, _libc.munmap, self.address, self.capacity).atexit = False
        self.view = memoryview((ctypes.c_ubyte * self.capacity).from_address(self.address)).cast("B")
        self._scans: set[object] = set()
        self._advise()

    @contextmanager
    def reading_ahead(self, wanted: bool = True) -> Iterator[None]:
        """For scans. At other times a fault reads one page, which suits point queries."""
        if not wanted:
            yield
            return
        scan = object()
        self._scans.add(scan)
        try:
            self._advise()
            yield
        finally:
            self._scans.discard(scan)
            self._advise()

    def _advise(self) -> None:
        _libc.madvise(self.address, self.capacity, mmap.MADV_NORMAL if self._scans else mmap.MADV_RANDOM)
