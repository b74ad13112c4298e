"""How kernels are compiled and called from Python."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Annotated, Any, Generic, TypeVar, cast, get_args, get_origin

import numpy as np
from numba import types

from kdstore.jit import debug, internals, targets
from kdstore.jit.cache import CacheFile, digest_of_sources, say_once
from kdstore.jit.internals import Code, Typing
from kdstore.jit.memory import StructType, attribute_type, numba_type
from kdstore.jit.shield import shielded, stop_if_interrupted
from kdstore.jit.structs import Function, PointerTo, member
from kdstore.jit.targets import Target

Result = TypeVar("Result")
# The types of a call's arguments: each is `int`, `bool`, `float`, a `PointerTo`, or a struct's class.
Kinds = tuple[Any, ...]
_Signature = tuple[Any, ...]  # the same, as Numba's types

KERNELS: "dict[str, kernel[Any]]" = {}  # those that have been imported, by their full names

_ARRAY = np.ndarray
# NumPy's narrower integers get no variants of their own.
_SCALARS = {float: np.float64} | dict.fromkeys((int, bool, *(np.dtype(c).type for c in "?bBhHiIq")), np.int64)


def compiled(function: Function) -> Function:
    """Let kernels call the function."""
    return compile_calls(function, function, inline=False)


def inlined(function: Function) -> Function:
    """Like `compiled`, for a function that is small or that takes vectors."""
    return compile_calls(function, function, inline=True)


def compile_calls(function: Function, body: Callable[..., Any], inline: bool) -> Function:
    """Make kernels run `body` where they call `function`."""
    internals.type_calls(function, _define_calls(function, body, inline))
    return function


def _define_calls(function: Any, body: Callable[..., Any], inline: bool, *receiver: StructType) -> Typing:
    """Tell Numba how to make a call, and return the rule that types it."""

    def emit(code: Code, *values: Any) -> Any:
        return code.call_fragment(compile_fragment(body, code.given, inline), values)

    internals.emit_calls(function, emit, *receiver)
    return lambda *given: compile_fragment(body, tuple(map(types.unliteral, given)), inline).signature


@cache
def _member_type(struct: StructType, name: str) -> Any:
    if not inspect.isfunction(function := member(struct.struct, name)):
        return attribute_type(struct, name)
    inline = not getattr(function, "is_out_of_line", False)
    return internals.method_type(function, struct, _define_calls(function, function, inline, struct))


internals.type_attributes(StructType, _member_type)


@cache
def compile_fragment(function: Callable[..., Any], given: tuple[Any, ...], inline: bool, /) -> Any:
    """Compile a function that only kernels call, for arguments of the given types."""
    stop_if_interrupted()
    return _compile(function, given, is_fragment=True, forceinline=inline)


def _compile(function: Callable[..., Any], given: tuple[Any, ...], **options: bool) -> Any:
    for name, kind in zip(function.__code__.co_varnames, given, strict=False):
        hint = function.__annotations__.get(name)
        if debug.IS_ON and get_origin(hint) is Annotated and (parts := get_args(hint))[0] is Any:
            debug.check_dtype(f"`{name}` of {function.__qualname__}", parts[1], getattr(kind, "item_dtype", kind))
    try:
        return internals.compile_function(function, given, **options)
    except Exception as error:
        error.add_note(f"while compiling {function.__module__}.{function.__qualname__}")
        raise


@internals.primitive(lambda *given: types.int64(*map(types.unliteral, given)))
def call_kernel(code: Code, address: Any, *values: Any) -> Any:
    """Call a kernel that returns an int, by its `address`. Its code is then no part of the caller's."""
    return code.call_address(address, code.given[1:], values)


class kernel(Generic[Result]):
    """A function that Python calls, with the GIL released. It is compiled for the types that it is given.

    Arguments are ints, floats, C-contiguous arrays, or structs.
    """

    def __init__(self, function: Callable[..., Result], keeps_gil: bool = False) -> None:
        """Wrap a function. With `keeps_gil`, it takes all its arguments as one tuple: see `kernel_with_gil`."""
        self._function, self._keeps_gil = function, keeps_gil
        self._entries: dict[tuple[Any, ...], Callable[..., Result]] = {}
        self._compiled: dict[_Signature, Any] = {}  # Numba's results
        self._digest = digest_of_sources(function.__module__)
        KERNELS.setdefault(f"{function.__module__}.{function.__name__}", self)

    @property
    def hints(self) -> tuple[Any, ...]:
        """The annotation of each argument."""
        code = self._function.__code__
        hints = tuple(self._function.__annotations__[name] for name in code.co_varnames[: code.co_argcount])
        return get_args(hints[0]) if self._keeps_gil else hints

    def __call__(self, *args: Any) -> Result:
        entry = self._entry(args)
        return entry(args) if self._keeps_gil else entry(*args)

    def bound(self, *args: Any) -> Callable[[], Result]:
        """Return the call, ready to be made many times with no further checks."""
        return partial(self._entry(args), *([args] if self._keeps_gil else args))

    def address(self, *args: Any) -> int:
        """Return the address by which kernels can `call_kernel` it, with arguments of the same types as these."""
        return shielded(partial(internals.address_of_code, self._result(self._signature(_kinds_of(args)))))

    def is_cached(self, kinds: Kinds, among: Iterable[Target]) -> bool:
        """Tell whether the cache has sound code for one of these targets."""
        return self._read(self._signature(kinds), among) is not None

    def load(self, kinds: Kinds) -> None:
        """Make the code for such a call ready to run, compiling it if need be."""
        self._result(self._signature(kinds))

    def compile(self, kinds: Kinds) -> None:
        """Compile for this process's own target, even if the cache has code for another."""
        self._compile_and_keep(self._signature(kinds))

    def _entry(self, args: tuple[Any, ...]) -> Callable[..., Result]:
        key = tuple([arg.dtype if type(arg) is _ARRAY else type(arg) for arg in args])
        if (entry := self._entries.get(key)) is None:
            entry = cast(Callable[..., Result], self._result(self._signature(_kinds_of(args))).entry_point)
            entry = self._entries[key] = debug.tagging(entry) if debug.IS_ON else entry
        return entry

    def _signature(self, kinds: Kinds) -> _Signature:
        signature = tuple(numba_type(_SCALARS.get(kind, kind)) for kind in kinds)
        return (types.Tuple(signature),) if self._keeps_gil else signature

    def _result(self, signature: _Signature) -> Any:
        if signature not in self._compiled and (content := self._read(signature, targets.usable())) is not None:
            self._link(signature, content)
        if signature not in self._compiled:
            self._compile_and_keep(signature)
        return self._compiled[signature]

    def _cache_file(self, signature: _Signature, target: Target) -> CacheFile | None:
        if self._function.__module__ == "__main__":
            return None  # scripts get edited
        if self._digest is None:
            say_once("kernels cannot be kept: kdstore's files are unreadable, or have changed since it was imported")
            return None
        name = f"{self._function.__module__.rpartition('.')[2]}.{self._function.__name__}"
        return CacheFile(name, str(signature), self._digest, target)

    def _read(self, signature: _Signature, among: Iterable[Target]) -> bytes | None:
        internals.reload_settings()  # or Numba would do it while compiling, after the settings have been looked at
        files = (self._cache_file(signature, target) for target in among)
        return next((content for file in files if file and (content := file.read())), None)

    def _link(self, signature: _Signature, content: bytes) -> None:
        def link() -> Exception | None:
            try:
                if signature not in self._compiled:
                    self._compiled[signature] = internals.from_bytes(content)
            except Exception as error:
                return error
            return None

        if error := shielded(link):
            say_once(f"ignoring compiled kernels that cannot be loaded: {error!r}")

    def _compile_and_keep(self, signature: _Signature) -> None:
        say_once("compiling kernels for this machine: this takes some seconds, and they are kept for next time")
        file, content = self._cache_file(signature, targets.own()), shielded(partial(self._build, signature))
        if file is not None and content is not None:
            file.write(content)

    def _build(self, signature: _Signature) -> bytes | None:
        """Compile the kernel, and return it as bytes for the cache, unless another thread has just done so."""
        if signature in self._compiled:
            return None
        self._compiled[signature] = _compile(self._function, signature, is_fragment=False, nogil=not self._keeps_gil)
        return internals.to_bytes(self._compiled[signature])


def _kinds_of(args: tuple[Any, ...]) -> Kinds:
    return tuple(PointerTo(arg.dtype) if type(arg) is _ARRAY else type(arg) for arg in args)
