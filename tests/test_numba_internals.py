"""Numba's private interfaces are used in one module, and those that it uses are still there."""

import ast
import gc
import inspect
from pathlib import Path

import pytest
from llvmlite.binding import ffi
from numba import TypingError, njit
from numba.core import codegen, compiler, config, event
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

import kdstore
from kdstore.jit import internals
from kdstore.jit.compiling import kernel

INTERNALS = Path(internals.__file__)
PUBLIC = ("numba.extending", "numba.types", "llvmlite.ir")
# What has each private attribute that `internals` uses.
OWNERS = {
    "_ARRAY_API": [internals._multiarray_umath],
    "_finalized": [codegen.JITCodeLibrary],
    "_lock": [global_compiler_lock, ffi.lib, ffi.lib._lock],
    "_optimize_functions": [codegen.JITCodeLibrary],
    "_rebuild": [compiler.CompileResult],
    "_reduce": [compiler.CompileResult],
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_imports(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + alias.name for alias in node.names]
    return [
        name
        for name in names
        if name.split(".")[0] in ("numba", "llvmlite") and (not name.startswith(PUBLIC) or "._" in name)
    ]


def private_attributes(source):
    """Each attribute with an underscore, and the code of what it is taken from."""
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    return {(ast.unparse(node.value), node.attr) for node in nodes if is_private(node.attr)}


def test_only_one_module_imports_private_interfaces():
    paths = Path(kdstore.__file__).parent.rglob("*.py")
    assert [path for path in paths if private_imports(path.read_text())] == [INTERNALS]


def test_the_rest_of_the_dialect_uses_no_private_attributes_but_its_own():
    for path in set(INTERNALS.parent.glob("*.py")) - {INTERNALS}:
        assert {owner for owner, _ in private_attributes(path.read_text())} <= {"self", "cls"}, path


@pytest.mark.parametrize(
    "source",
    ["import numba", "from numba import core", "from numba.extending import _Intrinsic", "import llvmlite.binding"],
)
def test_a_private_import_is_noticed(source):
    assert private_imports(source)


def test_every_private_attribute_is_still_there():
    assert {name for _, name in private_attributes(INTERNALS.read_text())} == set(OWNERS)
    assert [(owner, name) for name, owners in OWNERS.items() for owner in owners if not hasattr(owner, name)] == []


def test_every_override_still_overrides_a_method_with_the_same_parameters():
    classes = [kind for kind in vars(internals).values() if inspect.isclass(kind)]
    subclasses = [kind for kind in classes if kind.__module__ == internals.__name__ and kind.__base__ is not object]
    overrides = [(kind, name) for kind in subclasses for name, member in vars(kind).items() if callable(member)]
    assert overrides
    for kind, name in overrides:
        ours, theirs = (inspect.signature(getattr(owner, name)).parameters for owner in (kind, kind.__base__))
        assert list(ours) == list(theirs), name


def test_every_pass_that_is_left_out_is_still_there():
    with event.install_recorder("numba:run_pass") as recorder:
        njit(lambda: 1)()
    assert set(internals.IDLE_PASSES) <= {seen.data["name"].split()[0] for _, seen in recorder.buffer}


def test_numba_is_left_as_it_was_even_if_a_kernel_fails_to_compile():
    typing, thresholds = cpu_target.typing_context, gc.get_threshold()
    with pytest.raises(TypingError):
        kernel(lambda number: number[0])(1)
    assert typing.resolve_function_type.__func__ is type(typing).resolve_function_type
    assert "get_abi_sizeof" not in vars(cpu_target.target_context)
    assert gc.get_threshold() == thresholds


def test_every_setting_and_flag_is_still_there():
    assert [
        name
        for name in (*internals.SETTINGS, "CACHE_DIR", "DISABLE_JIT", "CPU_NAME", "CPU_FEATURES")
        if not hasattr(config, name)
    ] == []
    assert {"no_compile", "no_cpython_wrapper"} <= set(compiler.Flags.options)
