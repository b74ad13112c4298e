"""The two calls that kernels make to the C library."""

import mmap
import time
from typing import Any

from llvmlite import ir
from numba import types

from kdstore.jit.internals import BYTE_POINTER, INT32, WORD, Code, primitive
from kdstore.jit.memory import checked


@primitive(lambda: types.int64)
def nanoseconds(code: Code) -> Any:
    builder, now = code.builder, code.on_stack(ir.ArrayType(WORD, 2))
    code.call("clock_gettime", INT32, INT32(time.CLOCK_MONOTONIC), builder.bitcast(now, BYTE_POINTER))
    seconds, fraction = (builder.extract_value(builder.load(now), part) for part in (0, 1))
    return builder.add(builder.mul(seconds, WORD(10**9)), fraction)


@primitive(lambda mapping, offset, length: types.none(mapping, types.int64, types.int64))
def start_reading(code: Code, mapping: Any, offset: Any, length: Any) -> None:
    """Have the system read part of a mapped file, without waiting for it."""
    builder = code.builder
    excess = builder.and_(offset, WORD(mmap.PAGESIZE - 1))
    start, size = builder.gep(mapping, [builder.sub(offset, excess)]), builder.add(length, excess)
    code.call("madvise", INT32, checked(code, start, size), size, INT32(mmap.MADV_WILLNEED))
