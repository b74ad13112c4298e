"""How kernels are compiled, cached on disk, and called from Python."""

import fcntl
import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numba import types
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from kdstore.kernels.memory import pointer_type

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

_OPTIONS = {"nopython": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_SCALARS = {int: types.int64, bool: types.int64, np.int64: types.int64, float: types.float64}


def compiled(function: Function) -> Function:
    """Let kernels call the function."""
    return compile_calls(function, function, inline=False)


def inlined(function: Function) -> Function:
    """Like `compiled`, for a function that is small or that takes vectors."""
    return compile_calls(function, function, inline=True)


def compile_calls(function: Function, body: Callable[..., Any], inline: bool) -> Function:
    """Where a kernel calls `function`, run `body`."""

    def generic(self: Any, arguments: Any, keywords: Any) -> Any:
        return compile_fragment(body, tuple(map(types.unliteral, arguments)), inline).signature

    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = compile_fragment(body, tuple(signature.args), inline)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)

    infer_global(function, types.Function(type("Call", (AbstractTemplate,), {"key": function, "generic": generic})))
    lower_builtin(function, types.VarArg(types.Any))(call)
    return function


@cache
def compile_fragment(function: Callable[..., Any], arguments: tuple[Any, ...], inline: bool) -> Any:
    flags = cpu_target.options.parse_as_flags(Flags(), {**_OPTIONS, "forceinline": inline})
    flags.no_compile = flags.no_cpython_wrapper = True
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = _Fragment(cpu_target.target_context.codegen(), function.__qualname__)
    return compile_extra(*contexts, function, arguments, None, flags, {}, library)


class _Fragment(JITCodeLibrary):  # type: ignore[misc]
    """Code that is only linked into kernels. Numba would optimise and assemble it at every level of calls."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class kernel(Generic[Result]):
    """A function that Python calls, with the GIL released. It is compiled for the types that it is given.

    Arguments are ints, floats, C-contiguous arrays, or objects with a `numba_type` and a `handle`.
    """

    def __init__(self, function: Callable[..., Result], keeps_gil: bool = False) -> None:
        """With `keeps_gil`, the function takes all its arguments as one tuple: see `kernel_with_gil`."""
        self._function, self._keeps_gil = function, keeps_gil
        self._entries: dict[tuple[Any, ...], Callable[..., Result]] = {}
        self._dispatcher: Any = None

    def __call__(self, *args: Any) -> Result:
        entry, values = self._prepare(args)
        return entry(*values)

    def bound(self, *args: Any) -> Callable[[], Result]:
        """The call, ready to be made many times with no further checks."""
        entry, values = self._prepare(args)
        call = partial(entry, *values)
        vars(call)["kept_alive"] = args
        return call

    def _prepare(self, args: tuple[Any, ...]) -> tuple[Callable[..., Result], list[Any]]:
        kinds, values = [], []
        for arg in args:
            kind: Any = type(arg)
            if kind is np.ndarray:
                assert arg.flags.c_contiguous
                kind = arg.dtype
            elif kind not in _SCALARS:
                kind, arg = arg.numba_type.name, arg.handle
            kinds.append(kind)
            values.append(arg)
        entry = self._entries.get(key := tuple(kinds))
        if entry is None:
            entry = self._entries[key] = self._compile(args)
        return entry, [tuple(values)] if self._keeps_gil else values

    def _compile(self, args: tuple[Any, ...]) -> Callable[..., Result]:
        signature = tuple(
            pointer_type(arg.dtype) if type(arg) is np.ndarray else _SCALARS.get(type(arg)) or arg.numba_type
            for arg in args
        )
        signature = (types.Tuple(signature),) if self._keeps_gil else signature
        with global_compiler_lock:
            if self._dispatcher is None:
                self._dispatcher = CPUDispatcher(
                    self._function, targetoptions={**_OPTIONS, "nogil": not self._keeps_gil}
                )
                try:
                    self._dispatcher._cache = _Cache(self._function)
                except RuntimeError:
                    _say_once("compiling kernels, as every process must: set NUMBA_CACHE_DIR to a writable folder")
            return cast(Callable[..., Result], self._dispatcher.compile(signature))


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, but keyed on all kernel sources, locked against other processes, and never fatal."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = _digest_of_sources()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The public method first loads all of Numba's library, which takes longer than the rest of start-up.
        found = self._locked(self._load_overload, signature, context)
        if found is None:
            _say_once("compiling kernels for this machine: this takes some seconds, and they are kept for next time")
        return found

    def save_overload(self, signature: Any, result: Any) -> None:
        self._locked(super().save_overload, signature, result)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple()  # the digest stands for the code

    def _locked(self, action: Callable[..., Any], *args: Any) -> Any:
        with suppress(OSError):
            folder = os.open(self.cache_path, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                return action(*args)
            finally:
                os.close(folder)
        return None


@cache
def _say_once(message: str) -> None:
    logging.getLogger("kdstore").info(message)


@cache
def _digest_of_sources() -> str:
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), *(here.parent / "storage" / f"{n}.py" for n in ("btree", "keys", "layout"))]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


# A child forked in the middle of another thread's compilation would inherit Numba's lock, held.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)
