"""Raw addresses: the pointers and structs that kernels work on.

A NumPy array arrives in a kernel as a bare pointer, and a `Struct` as a pointer with named fields. Neither is
reference-counted or bounds-checked, which keeps calls cheap and compilation short. Whatever its stored width,
a number is read as int64 or float64, and no access assumes alignment.
"""

import inspect
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing import signature as signature_of
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import NativeValue, intrinsic, lower_builtin, models, register_model, unbox

from kdstore.jit import structs
from kdstore.jit.structs import DATA_AT, Struct

BYTE_POINTER = ir.IntType(8).as_pointer()
_WORD = ir.IntType(64)
# Six words after its data pointer, an array object has its flags.
_FLAGS_AT, _C_CONTIGUOUS = DATA_AT + 48, 1


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"Pointer_{item}")


class StructType(types.Type):  # type: ignore[misc]
    def __init__(self, struct: "type[Struct]") -> None:
        self.struct = struct
        super().__init__(structs.name_of(struct))

    def __reduce__(self) -> tuple[Any, ...]:
        return _struct_named, (self.name,)


register_model(PointerType)(models.OpaqueModel)
register_model(StructType)(models.OpaqueModel)


def _struct_named(name: str) -> StructType:
    return StructType(structs.BY_NAME[name])


def numba_type(kind: Any) -> Any:
    """Return the Numba type for a struct's class, a `PointerTo`, or a NumPy scalar type or dtype."""
    if isinstance(kind, structs.PointerTo):
        return PointerType(numba_type(kind.item))
    kind = structs.BY_DTYPE.get(kind, kind) if isinstance(kind, np.dtype) else kind
    return StructType(kind) if isinstance(kind, type) and issubclass(kind, Struct) else from_dtype(np.dtype(kind))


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
            return _as_read(numba_type(struct.struct.fields[name][1]))
        constant = getattr(struct.struct, name)
        if inspect.isfunction(constant):
            return None  # a method, which `compiling` resolves
        if isinstance(constant, type):
            return types.NumberClass(numba_type(constant))
        return types.float64 if isinstance(constant, float) else types.int64


@lower_getattr_generic(StructType)
def _get_field(context: Any, builder: Any, struct: StructType, address: Any, name: str) -> Any:
    if name not in struct.struct.fields:
        constant = getattr(struct.struct, name)
        if isinstance(constant, type):
            return context.get_dummy_value()
        return ir.DoubleType()(constant) if isinstance(constant, float) else _WORD(int(constant))
    offset, stored = struct.struct.fields[name]
    value = _load(context, builder, _at(builder, address, offset), numba_type(stored))
    if struct.struct.is_frozen:
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@lower_setattr_generic(StructType)
def _set_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    offset, stored = signature.args[0].struct.fields[name]
    _store(context, builder, _at(builder, args[0], offset), numba_type(stored), args[1], signature.args[1])


@unbox(StructType)
def _unbox_struct(kind: Any, value: Any, unboxer: Any) -> Any:
    return NativeValue(_load(unboxer.context, unboxer.builder, _at(unboxer.builder, value, DATA_AT), kind))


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
        result = signature_of(PointerType(StructType(struct)), pointer, types.int64)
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
