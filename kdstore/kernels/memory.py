"""Raw addresses: the pointers and structs that kernels work on.

A NumPy array arrives in a kernel as a bare pointer, and a `Struct` as a pointer with named fields. Neither is
reference-counted or bounds-checked, which keeps calls cheap and compilation short. Whatever its stored width,
a number is read as int64 or float64, and no access assumes alignment.
"""

import ctypes
import inspect
import operator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, cast, get_type_hints

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing import signature as signature_of
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import NativeValue, intrinsic, lower_builtin, models, register_model, unbox

# In annotations: a pointer to anything, and pointers to particular numbers.
Pointer = Any
Bytes = Annotated[Any, types.uint8]
Int32s = Annotated[Any, types.int32]
Int64s = Annotated[Any, types.int64]
Float64s = Annotated[Any, types.float64]
# Narrow struct fields.
Int8 = Annotated[int, ctypes.c_int8]
Int16 = Annotated[int, ctypes.c_int16]
Int32 = Annotated[int, ctypes.c_int32]

BYTE_POINTER = ir.IntType(8).as_pointer()
_WORD = ir.IntType(64)
# An array object and a ctypes object both begin with their data pointer. Six words on, an array has its flags.
_DATA_AT = object.__basicsize__
_FLAGS_AT, _C_CONTIGUOUS = _DATA_AT + 48, 1
# All of memory from its second word on, so that reading that pointer is one subscript.
_bytes = memoryview((ctypes.c_int64 * 2**56).from_address(8)).cast("B")
_words = _bytes.cast("q")
_DATA_WORD = _DATA_AT // 8 - 1


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"Pointer_{item}")


class StructType(types.Type):  # type: ignore[misc]
    def __init__(self, struct: "type[Struct]") -> None:
        self.struct = struct
        super().__init__(f"{struct.__module__}.{struct.__qualname__}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _struct_named, (self.name,)


register_model(PointerType)(models.OpaqueModel)
register_model(StructType)(models.OpaqueModel)


class _PointerField:
    """Stores the address of an array or a struct, and keeps that alive. Reading the field gives it back."""

    def __init__(self, name: str, address: Any) -> None:
        self._name, self._store = name, address.__set__

    def __set__(self, struct: "Struct", value: Any) -> None:
        struct.__dict__[self._name] = value
        self._store(struct, value if type(value) is int else _words[id(value) // 8 + _DATA_WORD])


if TYPE_CHECKING:
    from _ctypes import _PyCStructType
else:
    _PyCStructType = type(ctypes.Structure)


class _StructClass(_PyCStructType):
    fields: dict[str, tuple[int, Any]]

    def __init__(cls, *arguments: Any) -> None:
        super().__init__(*arguments)
        hints = get_type_hints(cls, include_extras=True)
        stored = {name: _field_types(hints[name]) for name in inspect.get_annotations(cls) if cls.__name__ != "Struct"}
        cls._fields_ = [(name, c_type) for name, (c_type, _) in stored.items()]
        cls.fields = {**cls.fields, **{name: (getattr(cls, name).offset, stored[name][1]) for name in stored}}
        for name, (_, kind) in stored.items():
            if not isinstance(kind, types.Number):
                setattr(cls, name, _PointerField(name, getattr(cls, name)))
        cls.numba_type = _structs[cls.__module__, cls.__qualname__] = StructType(cast("type[Struct]", cls))
        formats = [kind.name if isinstance(kind, types.Number) else "int64" for _, kind in cls.fields.values()]
        offsets, size = [offset for offset, _ in cls.fields.values()], ctypes.sizeof(cast("type[Struct]", cls))
        cls.dtype = np.dtype({"names": list(cls.fields), "formats": formats, "offsets": offsets, "itemsize": size})
        _structs.setdefault(cls.dtype, cls.numba_type)


_structs: dict[Any, StructType] = {}


class Struct(ctypes.Structure, metaclass=_StructClass):
    """Annotate the fields. Python and kernels share an instance's memory, and arrays of them have `dtype`."""

    numba_type: ClassVar[StructType]
    dtype: ClassVar[np.dtype[Any]]
    fields: ClassVar[dict[str, tuple[int, Any]]] = {}

    set = ctypes.Structure.__init__


def _struct_named(name: str) -> StructType:
    return next(struct for struct in _structs.values() if struct.name == name)


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Much quicker than `array.ctypes.data`."""
    return _words[id(array) // 8 + _DATA_WORD]


def bytes_at(address: int, size: int) -> memoryview:
    """Return a view of memory that the caller keeps alive."""
    return _bytes[address - 8 : address - 8 + size]


def aligned(count: int, dtype: type = np.float64) -> np.ndarray[Any, Any]:
    """An empty array of 8-byte numbers that starts on a cache line."""
    array: np.ndarray[Any, Any] = np.empty(count + 8, dtype)
    return array[-address_of(array) % 64 // 8 :][:count]


def pointer_type(dtype: np.dtype[Any]) -> PointerType:
    return PointerType(_structs[dtype] if dtype.names else from_dtype(dtype))


def _field_types(hint: Any) -> tuple[Any, Any]:
    """The ctypes type and the Numba type of a field."""
    if hint in (int, bool):
        return ctypes.c_int64, types.int64
    if hint is float:
        return ctypes.c_double, types.float64
    if isinstance(hint, _StructClass):
        return ctypes.c_int64, hint.numba_type
    detail = hint.__metadata__[0]
    if hint.__origin__ is int:
        return detail, from_dtype(np.dtype(detail))
    return ctypes.c_int64, PointerType(getattr(detail, "numba_type", detail))


def _as_read(stored: Any) -> Any:
    if isinstance(stored, types.Number):
        return types.float64 if isinstance(stored, types.Float) else types.int64
    return stored


def _size_of(item: Any) -> int:
    return int(item.struct.dtype.itemsize if isinstance(item, StructType) else item.bitwidth // 8)


def _at(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [_WORD(offset) if isinstance(offset, int) else offset], inbounds=True)


def _load(context: Any, builder: Any, address: Any, stored: Any) -> Any:
    value = builder.load(builder.bitcast(address, context.get_value_type(stored).as_pointer()), align=1)
    return context.cast(builder, value, stored, _as_read(stored))


def _store(context: Any, builder: Any, address: Any, stored: Any, value: Any, given: Any) -> None:
    value = context.cast(builder, value, given, stored)
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _item_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    index = context.cast(builder, args[1], signature.args[1], types.int64)
    return _at(builder, args[0], builder.mul(index, _WORD(_size_of(signature.args[0].item))))


def type_operator(function: Any, rule: Any) -> None:
    """Tell Numba an operator's result type: `rule` maps the argument types to it, or to None."""

    def generic(self: Any, args: Any, keywords: Any) -> Any:
        result = rule(*args)
        return None if result is None else signature_of(result, *args)

    infer_global(function)(type("Operator", (AbstractTemplate,), {"generic": generic}))


def _indexes(pointer: Any, index: Any) -> bool:
    return isinstance(pointer, PointerType) and isinstance(index, types.Integer)


for _add in (operator.add, operator.iadd):
    type_operator(_add, lambda pointer, index: pointer if _indexes(pointer, index) else None)
    lower_builtin(_add, PointerType, types.Integer)(_item_address)
type_operator(operator.getitem, lambda pointer, at: _as_read(pointer.item) if _indexes(pointer, at) else None)
type_operator(operator.setitem, lambda pointer, index, _: types.none if _indexes(pointer, index) else None)


type_operator(operator.eq, lambda left, right: types.boolean if isinstance(left, PointerType) else None)
lower_builtin(operator.eq, PointerType, PointerType)(lambda c, builder, s, args: builder.icmp_unsigned("==", *args))


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _get_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, item = _item_address(context, builder, signature, args), signature.args[0].item
    return address if isinstance(item, StructType) else _load(context, builder, address, item)


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _set_item(context: Any, builder: Any, signature: Any, args: Any) -> None:
    address, item = _item_address(context, builder, signature, args), signature.args[0].item
    if isinstance(item, StructType):
        cgutils.raw_memmove(builder, address, args[2], _WORD(_size_of(item)), 1)
    else:
        _store(context, builder, address, item, args[2], signature.args[2])


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        if name in struct.struct.fields:
            return _as_read(struct.struct.fields[name][1])
        constant = getattr(struct.struct, name)
        return types.NumberClass(from_dtype(np.dtype(constant))) if isinstance(constant, type) else types.int64


@lower_getattr_generic(StructType)
def _get_field(context: Any, builder: Any, struct: StructType, address: Any, name: str) -> Any:
    if name not in struct.struct.fields:
        constant = getattr(struct.struct, name)
        return context.get_dummy_value() if isinstance(constant, type) else _WORD(constant)
    offset, stored = struct.struct.fields[name]
    value = _load(context, builder, _at(builder, address, offset), stored)
    if getattr(struct.struct, "is_frozen", False):
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@lower_setattr_generic(StructType)
def _set_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    offset, stored = signature.args[0].struct.fields[name]
    _store(context, builder, _at(builder, args[0], offset), stored, args[1], signature.args[1])


@unbox(StructType)
def _unbox_struct(kind: Any, value: Any, unboxer: Any) -> Any:
    return NativeValue(_load(unboxer.context, unboxer.builder, _at(unboxer.builder, value, _DATA_AT), kind))


@unbox(PointerType)
def _unbox_array(kind: PointerType, array: Any, unboxer: Any) -> Any:
    builder = unboxer.builder
    flags = _load(unboxer.context, builder, _at(builder, array, _FLAGS_AT), types.int32)
    has_gaps = cgutils.is_null(builder, builder.and_(flags, _WORD(_C_CONTIGUOUS)))
    with cgutils.if_unlikely(builder, has_gaps):
        unboxer.pyapi.err_set_string("PyExc_ValueError", "a kernel was given an array that is not C-contiguous")
    return NativeValue(_unbox_struct(kind, array, unboxer).value, is_error=has_gaps)


@intrinsic
def view(typing: Any, pointer: Any, offset: Any, item: Any) -> Any:
    """A pointer, `offset` bytes after `pointer`, to a NumPy scalar type or to what another pointer is to."""
    result = item if isinstance(item, PointerType) else PointerType(item.instance_type)
    return signature_of(result, pointer, types.int64, item), lambda c, builder, s, args: _at(builder, *args[:2])


def struct_view(struct: type[Struct]) -> Any:
    """An intrinsic like `view`, which gives a pointer to structs."""

    def typed(typing: Any, pointer: Any, offset: Any) -> Any:
        result = signature_of(PointerType(struct.numba_type), pointer, types.int64)
        return result, lambda context, builder, signature, args: _at(builder, *args)

    return intrinsic(typed)


@intrinsic
def copy(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` items. The two ranges may overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memmove(builder, *args, _size_of(target.item))

    return signature_of(types.none, target, source, types.int64), generate


@intrinsic
def clear(typing: Any, target: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.memset(builder, args[0], builder.mul(args[1], _WORD(_size_of(target.item))), 0)

    return signature_of(types.none, target, types.int64), generate


@intrinsic
def prefetch(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        flag = ir.IntType(32)
        declared = ir.FunctionType(ir.VoidType(), [BYTE_POINTER, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        builder.call(function, [args[0], flag(0), flag(3), flag(1)])

    return signature_of(types.none, pointer), generate
