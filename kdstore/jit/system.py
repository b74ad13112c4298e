"""The two calls that kernels make to the C library."""

import mmap
import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature as signature_of
from numba.extending import intrinsic

from kdstore.jit.memory import BYTE_POINTER

_INT, _WORD = ir.IntType(32), ir.IntType(64)


def _call(builder: Any, name: str, *args: Any) -> None:
    declared = ir.FunctionType(_INT, [arg.type for arg in args])
    builder.call(cgutils.get_or_insert_function(builder.module, declared, name), args)


@intrinsic
def nanoseconds(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        now = cgutils.alloca_once(builder, ir.ArrayType(_WORD, 2))
        _call(builder, "clock_gettime", _INT(time.CLOCK_MONOTONIC), builder.bitcast(now, BYTE_POINTER))
        seconds, fraction = (builder.extract_value(builder.load(now), part) for part in (0, 1))
        return builder.add(builder.mul(seconds, _WORD(10**9)), fraction)

    return signature_of(types.int64), generate


@intrinsic
def start_reading(typing: Any, mapping: Any, offset: Any, length: Any) -> Any:
    """Have the system read part of a mapped file, without waiting for it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        excess = builder.and_(args[1], _WORD(mmap.PAGESIZE - 1))
        start = builder.gep(args[0], [builder.sub(args[1], excess)])
        _call(builder, "madvise", start, builder.add(args[2], excess), _INT(mmap.MADV_WILLNEED))

    return signature_of(types.none, mapping, types.int64, types.int64), generate
