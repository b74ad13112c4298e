"""Searches keep the GIL until they turn out to be long.

Taking it back from a busy Python thread costs 5 ms, which is a thousand times what a short search does.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature as signature_of
from numba.extending import intrinsic

from kdstore.jit.compiling import Result, compile_fragment, inlined, kernel
from kdstore.jit.structs import Struct
from kdstore.jit.system import nanoseconds

# With more queries than this, a call lets go at once.
FEW_QUERIES = 1024
_NANOSECONDS_WITH_GIL = 1_000_000
# Reading the clock costs as much as searching a page, so the shortest searches never do it.
_BYTES_PER_CLOCK_READING = 32 << 10

_WORD = ir.IntType(64)


class Gil(Struct):
    thread_state: int  # 0 while the GIL is held
    bytes_read: int  # since the clock was last read
    deadline: int  # 0 until the clock is first read


@intrinsic
def _save_thread(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.get_python_api(builder).save_thread(), _WORD)

    return signature_of(types.int64), generate


@inlined
def let_go(gil: Gil) -> None:
    """Harmless in a kernel that never held the GIL, which leaves `thread_state` at -1."""
    if gil.thread_state == 0:
        gil.thread_state = _save_thread()


@inlined
def let_go_if_late(gil: Gil, page_bytes: int) -> None:
    """Call this before reading a page. Only the clock can tell that pages are coming from the disk."""
    gil.bytes_read += page_bytes
    if gil.bytes_read > _BYTES_PER_CLOCK_READING:
        _check_deadline(gil)


@inlined
def _check_deadline(gil: Gil) -> None:
    gil.bytes_read = 0
    if gil.thread_state != 0:
        gil.bytes_read = -(2**62)  # nothing is left to let go of
    elif gil.deadline == 0:
        gil.deadline = nanoseconds() + _NANOSECONDS_WITH_GIL
    elif nanoseconds() > gil.deadline:
        let_go(gil)


def new_gil() -> Gil:
    return Gil(thread_state=-1)


def kernel_with_gil(function: Callable[..., Result]) -> kernel[Result]:
    """A kernel that holds the GIL until it calls `let_go` on its first argument."""

    @intrinsic
    def call(typing: Any, arguments: Any) -> Any:
        body = compile_fragment(function, tuple(arguments), inline=False)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values, python = cgutils.unpack_tuple(builder, args[0]), context.get_python_api(builder)
            field = builder.bitcast(values[0], _WORD.as_pointer())
            cgutils.memset(builder, values[0], _WORD(Gil.dtype.itemsize), 0)
            context.add_linking_libs([body.library])
            status, result = context.call_internal_no_propagate(builder, body.fndesc, body.signature, values)
            thread_state = builder.load(field)
            builder.store(_WORD(-1), field)
            with builder.if_then(builder.icmp_signed("!=", thread_state, _WORD(0))):
                python.restore_thread(builder.inttoptr(thread_state, python.voidptr))
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return result

        return signature_of(body.signature.return_type, arguments), generate

    def entry(arguments: Any) -> Any:
        return call(arguments)

    entry.__name__ = entry.__qualname__ = function.__name__
    entry.__module__ = function.__module__
    return kernel(entry, keeps_gil=True)
