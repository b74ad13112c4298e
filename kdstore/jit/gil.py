"""Searches keep the GIL until they turn out to be long.

Taking it back from a busy Python thread costs 5 ms, which is a thousand times what a short search does.
"""

from collections.abc import Callable
from types import GenericAlias
from typing import Any

from llvmlite import ir
from numba import types

from kdstore.jit.compiling import Result, compile_fragment, inlined, kernel
from kdstore.jit.internals import BYTE_POINTER, WORD, Code, primitive
from kdstore.jit.memory import checked
from kdstore.jit.structs import Struct
from kdstore.jit.system import nanoseconds

# With more queries than this, a call lets go at once.
FEW_QUERIES = 1024
NANOSECONDS_WITH_GIL = 1_000_000
# Reading the clock costs as much as searching a page, so the shortest searches never do it.
_BYTES_PER_CLOCK_READING = 32 << 10


class Gil(Struct):
    thread_state: int  # 0 while the GIL is held
    bytes_read: int  # since the clock was last read
    deadline: int  # 0 until the clock is first read


@primitive(lambda: types.int64)
def _save_thread(code: Code) -> Any:
    return code.builder.ptrtoint(code.call("PyEval_SaveThread", BYTE_POINTER), WORD)


@inlined
def let_go(gil: Gil) -> None:
    """Release the GIL. That is harmless in a kernel that never held it, which leaves `thread_state` at -1."""
    if gil.thread_state == 0:
        gil.thread_state = _save_thread()


@inlined
def let_go_if_late(gil: Gil, page_bytes: int) -> None:
    """Release the GIL if the search has run long. Call this before reading a page, which may be on the disk."""
    gil.bytes_read += page_bytes
    if gil.bytes_read <= _BYTES_PER_CLOCK_READING:
        return
    gil.bytes_read = 0
    if gil.thread_state != 0:
        gil.bytes_read = -(2**62)  # nothing is left to let go of
    elif gil.deadline == 0:
        gil.deadline = nanoseconds() + NANOSECONDS_WITH_GIL
    elif nanoseconds() > gil.deadline:
        let_go(gil)


def new_gil() -> Gil:
    return Gil(thread_state=-1)


def kernel_with_gil(function: Callable[..., Result]) -> kernel[Result]:
    """Make a kernel that holds the GIL until it calls `let_go` on its first argument."""

    @primitive(lambda arguments: compile_fragment(function, tuple(arguments), False).signature.return_type)
    def call(code: Code, arguments: Any) -> Any:
        builder, given = code.builder, tuple(code.given[0])
        values = [builder.extract_value(arguments, index) for index in range(len(given))]
        gil, zeros = checked(code, values[0], Gil.dtype.itemsize), ir.ArrayType(WORD, len(Gil.fields))(None)
        builder.store(zeros, builder.bitcast(gil, zeros.type.as_pointer()))

        def take_back() -> None:
            field = builder.bitcast(gil, WORD.as_pointer())
            thread_state = builder.load(field)
            builder.store(WORD(-1), field)
            with builder.if_then(builder.icmp_signed("!=", thread_state, WORD(0))):
                code.call("PyEval_RestoreThread", ir.VoidType(), builder.inttoptr(thread_state, BYTE_POINTER))

        return code.call_fragment(compile_fragment(function, given, False), values, take_back)

    def entry(arguments: Any) -> Any:
        return call(arguments)

    entry.__name__ = entry.__qualname__ = function.__name__
    entry.__module__ = function.__module__
    hints = tuple(hint for name, hint in function.__annotations__.items() if name != "return")
    entry.__annotations__["arguments"] = GenericAlias(tuple, hints)
    return kernel(entry, keeps_gil=True)
