"""Python's objects, for kernels that hold the GIL. An object is its address, and 0 stands for none or for a failure.

References are counted by hand, as in C. A function that "makes" an object gives its caller a reference to `drop`.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import box, models, register_model

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.internals import BYTE, BYTE_POINTER, INT32, NUMPY_API, WORD, Code, define_symbol, primitive
from kdstore.jit.memory import PointerType, checked, copy, view
from kdstore.jit.structs import DATA_AT, Bytes, Pointer

Object = int

# Where an object has its type, a tuple its items, and bytes their content.
_TYPE_AT, _ITEMS_AT, _CONTENT_AT = DATA_AT - 8, tuple.__basicsize__, bytes.__basicsize__ - 1
# In an array, after its data pointer.
_NDIM_AT, _SHAPE_AT, _STRIDES_AT, _DTYPE_AT = DATA_AT + 8, DATA_AT + 16, DATA_AT + 24, DATA_AT + 40
# In a dtype, after its scalar type and its kind.
_LETTER_AT, _BYTE_ORDER_AT = DATA_AT + 9, DATA_AT + 10
_NATIVE, _ONE_BYTE = b"=|"
# Places in NumPy's table of C functions, which its ABI fixes.
_NUMPY_FUNCTIONS = {"PyArray_NewFromDescr": 94, "PyArray_Sort": 129}
# For each letter in a signature, the type in C and the type in kernels.
_C_TYPES = {"o": BYTE_POINTER, "p": BYTE_POINTER, "n": WORD, "i": INT32, "d": ir.DoubleType(), "v": ir.VoidType()}
_KERNEL_TYPES = {"o": types.int64, "n": types.int64, "i": types.int64, "d": types.float64, "v": types.none}
_KERNEL_TYPES["p"] = PointerType(types.uint8)


def _define_numpy_functions() -> None:
    opened = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(NUMPY_API, None)
    for name, place in _NUMPY_FUNCTIONS.items():
        define_symbol(f"kdstore_{name}", table[place])


_define_numpy_functions()
_constants: list[object] = []


def constant(name: str, value: object) -> Any:
    """Return a function that gives kernels this object. They find it by name, so that they can be cached."""
    symbol = f"kdstore_object_{name}"
    _constants.append(value)
    define_symbol(symbol, id(value))

    def emit(code: Code) -> Any:
        module = code.builder.module
        return code.builder.ptrtoint(module.globals.get(symbol) or ir.GlobalVariable(module, BYTE, symbol), WORD)

    return primitive(lambda: types.int64)(emit)


def _c_function(name: str, parameters: str, result: str) -> Any:
    """Return a function of C's. Letters stand for an object, a pointer, a size, an int, a double and void."""

    def emit(code: Code, *values: Any) -> Any:
        builder = code.builder
        to_c = {"o": builder.inttoptr, "n": builder.bitcast, "i": builder.trunc}
        to_c["p"] = lambda pointer, _: checked(code, pointer, 0)
        given = [to_c[letter](value, _C_TYPES[letter]) for letter, value in zip(parameters, values, strict=True)]
        value = code.call(name, _C_TYPES[result], *given)
        if result in "oi":
            return (builder.ptrtoint if result == "o" else builder.sext)(value, WORD)
        return None if result == "v" else value

    return primitive(lambda *given: _KERNEL_TYPES[result](*map(_KERNEL_TYPES.get, parameters)))(emit)


keep, drop = _c_function("Py_IncRef", "o", "v"), _c_function("Py_DecRef", "o", "v")  # both pass over 0
raised_error, clear_error = _c_function("PyErr_Occurred", "", "o"), _c_function("PyErr_Clear", "", "v")
is_error_among = _c_function("PyErr_ExceptionMatches", "o", "i")
length_of = _c_function("PyObject_Size", "o", "n")
is_in_set = _c_function("PySet_Contains", "oo", "i")
look_up = _c_function("PyDict_GetItem", "oo", "o")
list_item = _c_function("PyList_GetItem", "on", "o")
to_float, to_int = _c_function("PyFloat_AsDouble", "o", "d"), _c_function("PyLong_AsLongLong", "o", "n")
set_attribute = _c_function("PyObject_GenericSetAttr", "ooo", "i")
sort_array = _c_function("kdstore_PyArray_Sort", "oii", "i")
# These make an object.
call_object = _c_function("PyObject_CallNoArgs", "o", "o")
new_int = _c_function("PyLong_FromLongLong", "n", "o")
new_list = _c_function("PyList_New", "n", "o")
new_tuple = _c_function("PyTuple_New", "n", "o")
new_instance = _c_function("PyType_GenericAlloc", "on", "o")
tuple_of = _c_function("PySequence_Tuple", "o", "o")
new_dict = _c_function("PyDict_New", "", "o")
new_bytes = _c_function("PyBytes_FromStringAndSize", "pn", "o")
new_text = _c_function("PyUnicode_DecodeUTF8", "pno", "o")  # the last argument is 0, for strict decoding
# These take over the reference to the item.
set_in_list, set_in_tuple = _c_function("PyList_SetItem", "ono", "i"), _c_function("PyTuple_SetItem", "ono", "i")

NONE, ARRAY = constant("None", None), constant("ndarray", np.ndarray)
_new_from_dtype = _c_function("kdstore_PyArray_NewFromDescr", "ooioooio", "o")


@primitive(lambda address: PointerType(types.uint8)(types.int64))
def memory_at(code: Code, address: Any) -> Any:
    return code.builder.inttoptr(address, BYTE_POINTER)


@primitive(lambda address, offset: types.int64(types.int64, types.int64))
def _word_at(code: Code, address: Any, offset: Any) -> Any:
    return code.builder.load(code.builder.inttoptr(code.builder.add(address, offset), WORD.as_pointer()))


@primitive(lambda first, second: types.int64(types.int64, types.int64))
def _pair_on_stack(code: Code, *numbers: Any) -> Any:
    pair = code.on_stack(ir.ArrayType(WORD, 2))
    for index, number in enumerate(numbers):
        code.builder.store(number, code.builder.gep(pair, [INT32(0), INT32(index)]))
    return code.builder.ptrtoint(pair, WORD)


@inlined
def type_of(value: Object) -> Object:
    return int(_word_at(value, _TYPE_AT))


@inlined
def tuple_item(items: Object, index: int) -> Object:
    return int(_word_at(items, _ITEMS_AT + 8 * index))


@inlined
def kept(value: Object) -> Object:
    keep(value)
    return value


@inlined
def data_of(array: Object) -> Bytes:
    return memory_at(_word_at(array, DATA_AT))


@inlined
def describe_vector(array: Object) -> tuple[int, int, int]:
    """Return an array's length, or -1 unless it has one axis; its stride; and its dtype's letter, if that is native."""
    if view(memory_at(array), _NDIM_AT, np.int32)[0] != 1:
        return -1, 0, 0
    dtype = memory_at(_word_at(array, _DTYPE_AT))
    letter = dtype[_LETTER_AT] if dtype[_BYTE_ORDER_AT] == _NATIVE or dtype[_BYTE_ORDER_AT] == _ONE_BYTE else 0
    return _word_at(_word_at(array, _SHAPE_AT), 0), _word_at(_word_at(array, _STRIDES_AT), 0), letter


@compiled
def new_array(dtype: Object, rows: int, width: int) -> Object:
    """Make an empty array. With a width of 0, it has one axis."""
    return int(_new_from_dtype(ARRAY(), kept(dtype), 1 + (width > 0), _pair_on_stack(rows, width), 0, 0, 0, 0))


@inlined
def new_copy(dtype: Object, values: Pointer, rows: int, width: int) -> Object:
    """Like `new_array`, with a copy of the values."""
    array = new_array(dtype, rows, width)
    if array:
        copy(view(data_of(array), 0, values), values, rows * max(1, width))
    return array


@inlined
def content_of(value: Object) -> Bytes:
    """Return the content of a `bytes`."""
    return memory_at(value + _CONTENT_AT)


class _ResultType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Object")


register_model(_ResultType)(models.OpaqueModel)
box(_ResultType)(lambda kind, value, boxer: value)


@primitive(lambda value: _ResultType()(types.int64))
def to_python(code: Code, value: Any) -> Any:
    """Hand a reference over to Python, as a kernel's result. With 0, the kernel raises the error that is set."""
    return code.builder.inttoptr(value, BYTE_POINTER)


class kernel_on_objects(kernel[Any]):
    """A kernel that holds the GIL throughout. It takes its arguments as one tuple."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function, keeps_gil=True)

    def unchecked(self, *args: Any) -> Callable[[tuple[Any, ...]], Any]:
        """Return the compiled function, for tuples of arguments that have the same types as these."""
        return cast("partial[Any]", self.bound(*args)).func
