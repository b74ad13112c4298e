"""How kernels are compiled and called from Python."""

import inspect
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numba import types
from numba.core import config, serialize
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompileResult, Flags, compile_extra
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import lower_builtin

from kdstore.jit.cache import CacheFile, digest_of_sources, say_once
from kdstore.jit.memory import StructType, numba_type
from kdstore.jit.shield import shielded, stop_if_interrupted
from kdstore.jit.structs import Function, PointerTo

Result = TypeVar("Result")

_OPTIONS = {"nopython": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_ARRAY = np.ndarray
_SCALARS = {int: np.int64, bool: np.int64, float: np.float64}


def compiled(function: Function) -> Function:
    """Let kernels call the function."""
    return compile_calls(function, function, inline=False)


def inlined(function: Function) -> Function:
    """Like `compiled`, for a function that is small or that takes vectors."""
    return compile_calls(function, function, inline=True)


def compile_calls(function: Function, body: Callable[..., Any], inline: bool) -> Function:
    """Where a kernel calls `function`, run `body`."""
    infer_global(function, types.Function(_template(function, body, inline, ())))
    return function


def _template(function: Any, body: Callable[..., Any], inline: bool, receiver: tuple[Any, ...]) -> Any:
    """Tell Numba how to type and make a call. A method's `receiver` is the type of its struct."""

    def generic(self: Any, arguments: Any, keywords: Any) -> Any:
        signature = compile_fragment(body, (*receiver, *map(types.unliteral, arguments)), inline).signature
        return signature.as_method() if receiver else signature

    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = compile_fragment(body, tuple(signature.args), inline)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, values)

    lower_builtin(function, *receiver, types.VarArg(types.Any))(call)
    return type("Call", (AbstractTemplate,), {"key": function, "generic": generic})


@cache
def _method(struct: StructType, function: Any) -> Any:
    inline = not getattr(function, "is_out_of_line", False)
    return types.BoundFunction(_template(function, function, inline, (struct,)), struct)


@infer_getattr
class _Methods(AttributeTemplate):  # type: ignore[misc]
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        function = getattr(struct.struct, name)
        return _method(struct, function) if inspect.isfunction(function) else None


@cache
def compile_fragment(function: Callable[..., Any], arguments: tuple[Any, ...], inline: bool) -> Any:
    stop_if_interrupted()
    flags = _flags(forceinline=inline)
    flags.no_compile = flags.no_cpython_wrapper = True
    return _compile(function, arguments, flags, _Fragment(cpu_target.target_context.codegen(), function.__qualname__))


def _flags(**options: bool) -> Any:
    return cpu_target.options.parse_as_flags(Flags(), {**_OPTIONS, **options})


def _compile(function: Callable[..., Any], arguments: tuple[Any, ...], flags: Any, library: Any = None) -> Any:
    contexts = cpu_target.typing_context, cpu_target.target_context
    with _jit_enabled():
        return compile_extra(*contexts, function, arguments, None, flags, {}, library)


@contextmanager
def _jit_enabled() -> Iterator[None]:
    """Override NUMBA_DISABLE_JIT. Kernels cannot run as Python, and need Numba to compile its own `min` and such."""
    was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
    try:
        yield
    finally:
        config.DISABLE_JIT = was_disabled


class _Fragment(JITCodeLibrary):  # type: ignore[misc]
    """Code that is only linked into kernels. Numba would optimise and assemble it at every level of calls."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class kernel(Generic[Result]):
    """A function that Python calls, with the GIL released. It is compiled for the types that it is given.

    Arguments are ints, floats, C-contiguous arrays, or structs.
    """

    def __init__(self, function: Callable[..., Result], keeps_gil: bool = False) -> None:
        """With `keeps_gil`, the function takes all its arguments as one tuple: see `kernel_with_gil`."""
        self._function, self._keeps_gil = function, keeps_gil
        self._entries: dict[tuple[Any, ...], Callable[..., Result]] = {}
        self._compiled: dict[tuple[Any, ...], Any] = {}  # Numba's results, by signature
        self._digest = digest_of_sources(function.__module__)

    def __call__(self, *args: Any) -> Result:
        entry = self._entry(args)
        return entry(args) if self._keeps_gil else entry(*args)

    def bound(self, *args: Any) -> Callable[[], Result]:
        """The call, ready to be made many times with no further checks."""
        return partial(self._entry(args), *([args] if self._keeps_gil else args))

    def _entry(self, args: tuple[Any, ...]) -> Callable[..., Result]:
        kinds = tuple([arg.dtype if type(arg) is _ARRAY else type(arg) for arg in args])
        entry = self._entries.get(kinds)
        if entry is None:
            entry = self._entries[kinds] = self._entry_for(args)
        return entry

    def _entry_for(self, args: tuple[Any, ...]) -> Callable[..., Result]:
        signature = tuple(
            numba_type(PointerTo(arg.dtype) if type(arg) is _ARRAY else _SCALARS.get(type(arg), type(arg)))
            for arg in args
        )
        signature = (types.Tuple(signature),) if self._keeps_gil else signature
        config.reload_config()  # or Numba would do it while compiling, after the settings have been looked at
        file = self._cache_file(signature)
        if file is None or not self._load(signature, file):
            say_once("compiling kernels for this machine: this takes some seconds, and they are kept for next time")
            content = shielded(partial(self._build, signature))
            if file is not None and content is not None:
                file.write(content)
        return cast(Callable[..., Result], self._compiled[signature].entry_point)

    def _cache_file(self, signature: tuple[Any, ...]) -> CacheFile | None:
        if self._digest is None:
            say_once("kernels cannot be kept: kdstore's files are unreadable, or have changed since it was imported")
            return None
        name = f"{self._function.__module__.rpartition('.')[2]}.{self._function.__name__}"
        return CacheFile(name, str(signature), self._digest, _target())

    def _load(self, signature: tuple[Any, ...], file: CacheFile) -> bool:
        def link(content: bytes) -> Exception | None:
            try:
                if signature not in self._compiled:
                    parts = pickle.loads(content)
                    self._compiled[signature] = CompileResult._rebuild(cpu_target.target_context, *parts)
            except Exception as error:
                return error
            return None

        if (content := file.read()) is not None and (error := shielded(partial(link, content))):
            say_once(f"ignoring compiled kernels that cannot be loaded: {error!r}")
        return signature in self._compiled

    def _build(self, signature: tuple[Any, ...]) -> bytes | None:
        """Compile the kernel, and return it as bytes for the cache, unless another thread has just done so."""
        if signature in self._compiled:
            return None
        result = self._compiled[signature] = _compile(self._function, signature, _flags(nogil=not self._keeps_gil))
        # Such code holds addresses that mean nothing in another process.
        return None if result.library.has_dynamic_globals else cast(bytes, serialize.dumps(result._reduce()))


@cache
def _target() -> tuple[str, ...]:
    return tuple(shielded(lambda: cpu_target.target_context.codegen().magic_tuple()))
