"""The debug mode, in which kernels check bounds, and arrays and structs check dtypes and the names of fields.

An address that comes from an array or a struct then carries a tag in its top 16 bits. The tag is an index into a
table of extents, which `memory.checked` consults before every access.
"""

import ctypes
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

IS_ON = os.environ.get("KDSTORE_DEBUG") == "1"
HAS_GAPS = "a kernel was given an array that is not C-contiguous"
TAG_SHIFT = 48
ADDRESS_MASK = (1 << TAG_SHIFT) - 1 if IS_ON else -1

# The start and end for each tag. A bare address has tag 0, and may lead anywhere but near null.
EXTENTS = np.zeros((1 << 64 - TAG_SHIFT if IS_ON else 1, 2), np.int64)
EXTENTS[0] = mmap.PAGESIZE, ADDRESS_MASK
# The tag that has been free for longest goes first, so that a pointer to freed memory is caught for as long as can be.
_free_tags = deque(range(1, len(EXTENTS)))
_tags: dict[tuple[int, int, int], int] = {}


def tagged(value: Any) -> int:
    """Return the address of an array or a struct, with a tag that lasts as long as its memory, if one is free."""
    if not isinstance(value, np.ndarray):
        owner, start, size = value, ctypes.addressof(value), ctypes.sizeof(value)
    elif value.flags.c_contiguous:
        owner = value.base if isinstance(value.base, np.ndarray) else value
        start, size = value.ctypes.data, value.nbytes
    else:
        raise ValueError(HAS_GAPS)
    key = id(owner), start, size
    if key not in _tags and _free_tags:
        tag = _free_tags.popleft()
        EXTENTS[tag], _tags[key] = (start, start + size), tag
        weakref.finalize(owner, _release, key, tag)
    return _tags.get(key, 0) << TAG_SHIFT | start


def _release(key: tuple[int, int, int], tag: int) -> None:
    _tags.pop(key, None)
    EXTENTS[tag] = 0
    _free_tags.append(tag)


def tagging(entry: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel's entry point, which in this mode takes tagged addresses in place of arrays and structs."""

    def convert(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(convert, value))
        return tagged(value) if isinstance(value, (np.ndarray, ctypes.Structure)) else value

    return lambda *arguments: entry(*convert(arguments))


def check_dtype(place: str, item: Any, given: object) -> None:
    """Raise unless `given` is the dtype of `item`, a NumPy scalar type or a struct's class. Bytes take any."""
    wanted = np.dtype(item) if issubclass(item, np.generic) else item.dtype
    if not isinstance(given, np.dtype) or (item is not np.uint8 and given != wanted):
        raise TypeError(f"{place} points to {item.__name__}, but was given {given}")
