"""Holds all uses of private interfaces of Numba, llvmlite and NumPy, so a new release can break only this file."""

import gc
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, ClassVar, cast

import llvmlite
import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config, imputils, serialize
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult, Flags, compile_extra
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.misc.appdirs import AppDirs
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

# Maps the types of a call's arguments to its result's type, to a whole signature, or to None if they do not fit.
Typing = Callable[..., Any]
# Emits a call, given its `Code` and the values of its arguments.
Emit = Callable[..., Any]

BYTE, INT32, WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
BYTE_POINTER, FALSE = BYTE.as_pointer(), ir.IntType(1)(0)

# Numba's settings that change the code. Those that choose the processor are part of `target`.
SETTINGS = (
    *("BOUNDSCHECK", "DEBUG_JIT", "DEBUGINFO_DEFAULT", "ENABLE_PROFILING", "EXTEND_VARIABLE_LIFETIMES"),
    *("LLVM_REFPRUNE_FLAGS", "LLVM_REFPRUNE_PASS", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE", "USING_SVML"),
)
# These passes cost about 7% of the time. They serve closures, arrays, `with` and literals, which kernels do without.
IDLE_PASSES = (
    *("inline_closure_likes", "nopython_rewrites", "with_lifting", "make_function_op_code_to_jit_function"),
    *("inline_inlinables", "find_literally", "literal_unroll", "LiteralPropagation", "dump_parfor_diagnostics"),
)
# The compiler makes millions of objects. Collecting after every 700, as Python does, costs about 5% of the time.
_OBJECTS_A_COLLECTION = 200_000
_OPTIONS = {"nopython": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

compiler_lock, reload_settings = global_compiler_lock, config.reload_config
define_symbol, from_dtype = binding.add_symbol, numba.from_dtype
NUMPY_API = _multiarray_umath._ARRAY_API  # the capsule through which every C extension calls NumPy
# Any thread takes the second when it collects LLVM's garbage.
BARE_LOCKS = global_compiler_lock._lock, binding.ffi.lib._lock._lock


class Code:
    """The place where a call is being compiled. `given` has the types of its arguments, and `result` its own."""

    def __init__(self, context: Any, builder: Any, given: Any, result: Any) -> None:
        self.context, self.builder, self.given, self.result = context, builder, given, result
        self.llvm_type, self.cast = context.get_value_type, partial(context.cast, builder)
        self.on_stack = partial(cgutils.alloca_once, builder)

    def call(self, name: str, result: Any, *values: Any) -> Any:
        """Call a function of C's, Python's or LLVM's. `result` is an LLVM type."""
        declared = ir.FunctionType(result, [value.type for value in values])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, declared, name), values)

    def instruction(self, text: str, constraints: str, value: Any) -> Any:
        """Emit one instruction that makes a word of a value, where LLVM would choose worse ones."""
        binding.initialize_native_asmparser()
        call = self.builder.asm(ir.FunctionType(WORD, [value.type]), text, constraints, [value], side_effect=False)
        call.attributes.add("readnone")
        call.attributes.add("nounwind")
        return call

    def call_fragment(self, fragment: Any, values: Any, clean_up: Callable[[], None] = lambda: None) -> Any:
        """Call a compiled function. What `clean_up` emits runs after it, even if it raises."""
        context, builder, signature = self.context, self.builder, fragment.signature
        context.add_linking_libs([fragment.library])
        status, result = context.call_internal_no_propagate(builder, fragment.fndesc, signature, values)
        clean_up()
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)
        return imputils.fix_returning_optional(context, builder, signature, status, result)

    def call_address(self, address: Any, given: Any, values: Any) -> Any:
        """Call the compiled function at that address, whose arguments have these types."""
        convention, builder = self.context.call_conv, self.builder
        function = builder.inttoptr(address, convention.get_function_type(self.result, given).as_pointer())
        status, result = convention.call_function(builder, function, self.result, given, values)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return result

    def raise_if(self, condition: Any, error: type[Exception], deed: str) -> None:
        """Raise an error that says that the function being compiled did the deed."""
        with self.builder.if_then(condition, likely=False):
            self.context.call_conv.return_user_exc(self.builder, error, (f"{self.context.fndesc.qualname} {deed}",))


def _template(function: Any, rule: Typing) -> Any:
    def generic(self: Any, arguments: Any, keywords: Any) -> Any:
        typed = rule(*arguments)
        return templates.signature(typed, *arguments) if isinstance(typed, types.Type) else typed

    return type("Call", (templates.AbstractTemplate,), {"key": function, "generic": generic})


def type_calls(function: Any, rule: Typing) -> None:
    """Tell Numba the types of a function or an operator."""
    templates.infer_global(function, types.Function(_template(function, rule)))


def method_type(function: Any, receiver: Any, rule: Typing) -> Any:
    """Return the type of a bound method. `rule` takes the receiver's type first, and gives a whole signature."""

    def bound(*given: Any) -> Any:
        whole = rule(receiver, *given)
        return templates.signature(whole.return_type, *whole.args[1:], recvr=receiver)

    return types.BoundFunction(_template(function, bound), receiver)


def type_attributes(kind: type, rule: Typing) -> None:
    """Tell Numba the attributes of a class of types. `rule` takes such a type and a name."""
    members = {"key": kind, "generic_resolve": staticmethod(rule)}
    templates.infer_getattr(type("Attributes", (templates.AttributeTemplate,), members))


def emit_calls(function: Any, emit: Emit, *kinds: Any) -> None:
    """Tell Numba how to compile calls whose first arguments have these kinds of type."""
    register = imputils.lower_builtin(function, *kinds, types.VarArg(types.Any))
    register(lambda context, builder, call, values: emit(Code(context, builder, call.args, call.return_type), *values))


def primitive(rule: Typing) -> Callable[[Emit], Any]:
    """Define a function for kernels by the instructions that it emits."""

    def define(emit: Emit) -> Emit:
        type_calls(emit, rule)
        emit_calls(emit, emit)
        return emit

    return define


class _Fragment(JITCodeLibrary):  # type: ignore[misc]
    """Code that is only linked into kernels. Numba would optimise and assemble it at every level of calls."""

    def _optimize_functions(self, ll_module: Any) -> None:
        # It would also set up its passes for each function that is only declared.
        bodies = SimpleNamespace(functions=[each for each in ll_module.functions if not each.is_declaration])
        super()._optimize_functions(bodies)
        ll_module.data_layout = bodies.data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Flags(Flags):  # type: ignore[misc]
    def get_mangle_string(self) -> str:
        """Name the target in every symbol, or a kernel could be linked to a fragment that was compiled for another."""
        return f"{super().get_mangle_string()}{zlib.crc32(repr(target()).encode()):08x}"


class _Pipeline(Compiler):  # type: ignore[misc]
    pipelines: ClassVar[list[Any]] = []  # the same for every function, and slow to set up

    def define_pipelines(self) -> Any:
        if not self.pipelines:
            (pipeline,) = super().define_pipelines()
            pipeline.passes = [step for step in pipeline.passes if step[0].name() not in IDLE_PASSES]
            self.pipelines.append(pipeline)
        return self.pipelines


@contextmanager
def _overrides(typing: Any, context: Any) -> Iterator[None]:
    """Change Numba while it compiles one kernel and its fragments. The compiler's lock keeps other users out."""
    # It would search its overloads anew for every `+`, which costs about 10% of the time.
    resolve = typing.resolve_function_type
    once = cache(lambda callee, given: resolve(callee, given, {}))
    typing.resolve_function_type = lambda f, given, named: resolve(f, given, named) if named else once(f, tuple(given))
    # It would have LLVM parse a module to learn the size of each variable.
    context.get_abi_sizeof = cache(context.get_abi_sizeof)
    # Kernels cannot run as Python under NUMBA_DISABLE_JIT, and need Numba to compile its own `min` and such.
    was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
    threshold = gc.get_threshold()[0]
    gc.set_threshold(threshold and max(threshold, _OBJECTS_A_COLLECTION))
    try:
        yield
    finally:
        gc.set_threshold(threshold)
        config.DISABLE_JIT = was_disabled
        del typing.resolve_function_type, context.get_abi_sizeof


def compile_function(function: Callable[..., Any], given: tuple[Any, ...], is_fragment: bool, **options: bool) -> Any:
    """Compile a fragment, for `Code.call_fragment`, or else a function whose `entry_point` Python calls."""
    flags = cpu_target.options.parse_as_flags(_Flags(), {**_OPTIONS, **options})
    flags.no_compile = flags.no_cpython_wrapper = is_fragment
    typing, context = cpu_target.typing_context, cpu_target.target_context
    library = _Fragment(context.codegen(), function.__qualname__) if is_fragment else None
    with nullcontext() if is_fragment else _overrides(typing, context):
        return compile_extra(typing, context, function, given, None, flags, {}, library, _Pipeline)


def to_bytes(compiled: Any) -> bytes | None:
    """Serialise a compiled function, unless it holds addresses that mean nothing in another process."""
    return None if compiled.library.has_dynamic_globals else cast(bytes, serialize.dumps(compiled._reduce()))


def from_bytes(content: bytes) -> Any:
    return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(content))


def address_of_code(compiled: Any) -> int:
    """Return where a compiled function starts, for `Code.call_address`."""
    return cast(int, compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def target() -> tuple[str, ...]:
    """Describe the system and the processor that code is compiled for."""
    return tuple(cpu_target.target_context.codegen().magic_tuple())


def is_target_chosen() -> bool:
    """Tell whether the user has told Numba which processor to compile for."""
    return config.CPU_NAME is not None or config.CPU_FEATURES is not None


def toolchain() -> tuple[object, ...]:
    """Return the versions and settings that compiled code depends on."""
    settings = [getattr(config, setting) for setting in SETTINGS]
    return numba.__version__, llvmlite.__version__, sys.hexversion, sys.abiflags, settings


def cache_folders() -> tuple[str, str]:
    """Return NUMBA_CACHE_DIR, which may be empty, and the user's own folder for Numba's caches."""
    return config.CACHE_DIR, AppDirs(appname="numba", appauthor=False).user_cache_dir
