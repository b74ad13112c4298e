"""Memory maps and small reads through the C library, where Python's own calls fall short."""

import ctypes
import itertools
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

# These calls keep the GIL, which costs 5 ms to take back from a busy thread.
_libc = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.pread.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64]
_libc.lseek.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int]
_libc.lseek.restype = ctypes.c_int64

_LEAST_ROOM_TO_GROW_BYTES = 4 << 20

_serials = itertools.count(1)


def file_size(fd: int) -> int:
    """Return the size of an open file, without letting go of the GIL."""
    return _checked(_libc.lseek(fd, 0, os.SEEK_END))


def read_start(path: bytes, size: int) -> bytes:
    """Return up to `size` bytes from the start of a file, without letting go of the GIL."""
    buffer = (ctypes.c_char * size)()
    [fd] = map(_libc.open, [path], [os.O_RDONLY | os.O_CLOEXEC])  # leaves Ctrl-C no gap before the `try`
    try:
        count = _libc.pread(fd, buffer, size, 0) if fd >= 0 else fd
    finally:
        if fd >= 0:
            _libc.close(fd)
    return buffer.raw[: _checked(count)]


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Mapping:
    """A shared map. Unlike Python's, it needs no descriptor of its own and may reach past the end of the file.

    Whoever uses `address` or `view` must keep the mapping itself.
    """

    def __init__(self, fd: int, capacity: int, writable: bool = False) -> None:
        self.capacity, access = capacity, mmap.PROT_READ | mmap.PROT_WRITE * writable
        self.address = _checked(_libc.mmap(None, capacity, access, mmap.MAP_SHARED, fd, 0))
        self._unmap = weakref.finalize(self, _libc.munmap, self.address, self.capacity)
        self._unmap.atexit = False
        self.view = memoryview((ctypes.c_ubyte * self.capacity).from_address(self.address)).cast("B")
        self.serial = next(_serials)  # unlike its address, no later map has it
        self._scans: set[object] = set()
        self._advise()

    @staticmethod
    def with_room_to_grow(fd: int, file_bytes: int) -> "Mapping":
        """Map more than the file has, since each new map means fresh page faults."""
        return Mapping(fd, file_bytes + max(file_bytes // 2, _LEAST_ROOM_TO_GROW_BYTES))

    @contextmanager
    def reading_ahead(self, wanted: bool = True) -> Iterator[None]:
        """Turn readahead on, for a scan. At other times a fault reads one page, which suits point queries."""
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
        # The collector can take a map and an unfinished scan of it together, and ends the scan last.
        if self._unmap.alive:
            _libc.madvise(self.address, self.capacity, mmap.MADV_NORMAL if self._scans else mmap.MADV_RANDOM)
