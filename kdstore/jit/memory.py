"""Raw addresses: the pointers and structs that kernels work on.

A NumPy array arrives in a kernel as a bare pointer, and a `Struct` as a pointer with named fields. Neither is
reference-counted, or bounds-checked outside the debug mode, which keeps calls cheap and compilation short.
Whatever its stored width, a number is read as int64 or float64, and no access assumes alignment.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, lower_getattr_generic, lower_setattr_generic, models, register_model, unbox

from kdstore.jit import debug, internals, structs
from kdstore.jit.internals import BYTE, BYTE_POINTER, FALSE, INT32, WORD, Code, emit_calls, primitive, type_calls
from kdstore.jit.structs import DATA_AT, Struct

# Six words after its data pointer, an array object has its flags.
_FLAGS_AT, _C_CONTIGUOUS = DATA_AT + 48, 1
# Kernels find the table by name, since its address would keep them out of the cache.
_EXTENTS = "kdstore_extents"
internals.define_symbol(_EXTENTS, structs.address_of(debug.EXTENTS))


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, item: Any) -> None:
        self.item = item
        self.item_dtype = item.struct.dtype if isinstance(item, StructType) else np.dtype(item.name)
        super().__init__(f"Pointer_{item}")


class StructType(types.Type):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        self.struct = structs.BY_NAME[name]
        super().__init__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return StructType, (self.name,)


register_model(PointerType)(models.OpaqueModel)
register_model(StructType)(models.OpaqueModel)


def numba_type(kind: Any) -> Any:
    """Return the Numba type for a struct's class, a `PointerTo`, or a NumPy scalar type or dtype."""
    if isinstance(kind, structs.PointerTo):
        return PointerType(numba_type(kind.item))
    kind = structs.BY_DTYPE.get(kind, kind) if isinstance(kind, np.dtype) else kind
    is_struct = isinstance(kind, type) and issubclass(kind, Struct)
    return StructType(structs.name_of(kind)) if is_struct else internals.from_dtype(np.dtype(kind))


def checked(code: Code, address: Any, size: Any) -> Any:
    """Return the address at which to access `size` bytes. The debug mode tests its extent, and takes off its tag."""
    if not debug.IS_ON:
        return address
    builder, size = code.builder, WORD(size) if isinstance(size, int) else size
    table = builder.module.globals.get(_EXTENTS) or ir.GlobalVariable(builder.module, ir.ArrayType(WORD, 2), _EXTENTS)
    number = builder.ptrtoint(address, WORD)
    tag, at = builder.lshr(number, WORD(debug.TAG_SHIFT)), builder.and_(number, WORD(debug.ADDRESS_MASK))
    start, end = (builder.load(builder.gep(table, [tag, INT32(side)])) for side in (0, 1))
    is_inside = builder.icmp_unsigned("<=", builder.sub(at, start), builder.sub(end, start))
    room = builder.select(is_inside, builder.sub(end, at), WORD(0))
    code.raise_if(builder.icmp_unsigned(">", size, room), IndexError, "reached outside an array or a struct")
    return builder.inttoptr(at, BYTE_POINTER)


def size_of(code: Code, count: Any) -> Any:
    """Return the bytes in `count` items of the pointer that is the call's first argument."""
    return code.builder.mul(WORD(count) if isinstance(count, int) else count, WORD(code.given[0].item_dtype.itemsize))


def _as_read(stored: Any) -> Any:
    if isinstance(stored, types.Number):
        return types.float64 if isinstance(stored, types.Float) else types.int64
    return stored


def _at(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [WORD(offset) if isinstance(offset, int) else offset], inbounds=True)


def _place(code: Code, address: Any, stored: Any) -> Any:
    size = getattr(stored, "bitwidth", WORD.width) // 8  # only pointers have no `bitwidth`
    return code.builder.bitcast(checked(code, address, size), code.llvm_type(stored).as_pointer())


def _load(code: Code, address: Any, stored: Any, is_frozen: bool = False) -> Any:
    value = code.builder.load(_place(code, address, stored), align=1)
    if is_frozen:
        value.set_metadata("invariant.load", code.builder.module.add_metadata([]))
    return code.cast(value, stored, _as_read(stored))


def _store(code: Code, address: Any, stored: Any, value: Any) -> None:
    code.builder.store(code.cast(value, code.given[-1], stored), _place(code, address, stored), align=1)


def _item_address(code: Code, pointer: Any, index: Any) -> Any:
    return _at(code.builder, pointer, size_of(code, code.cast(index, code.given[1], types.int64)))


def _get_item(code: Code, pointer: Any, index: Any) -> Any:
    address, item = _item_address(code, pointer, index), code.given[0].item
    return address if isinstance(item, StructType) else _load(code, address, item)


def _set_item(code: Code, pointer: Any, index: Any, value: Any) -> None:
    address, item = _item_address(code, pointer, index), code.given[0].item
    if isinstance(item, StructType):
        copy(code, address, value, 1)
    else:
        _store(code, address, item, value)


def _are_equal(code: Code, *pointers: Any) -> Any:
    return code.builder.icmp_unsigned("==", *(checked(code, pointer, 0) for pointer in pointers))


def _define_indexing(function: Any, emit: internals.Emit, rule: internals.Typing) -> None:
    def typed(pointer: Any, index: Any, *value: Any) -> Any:
        return rule(pointer) if isinstance(pointer, PointerType) and isinstance(index, types.Integer) else None

    type_calls(function, typed)
    emit_calls(function, emit, PointerType, types.Integer)


_define_indexing(operator.add, _item_address, lambda pointer: pointer)
_define_indexing(operator.iadd, _item_address, lambda pointer: pointer)
_define_indexing(operator.getitem, _get_item, lambda pointer: _as_read(pointer.item))
_define_indexing(operator.setitem, _set_item, lambda pointer: types.none)
type_calls(operator.eq, lambda left, right: types.boolean if isinstance(left, PointerType) else None)
emit_calls(operator.eq, _are_equal, PointerType, PointerType)


def attribute_type(struct: StructType, name: str) -> Any:
    """Return the type that a kernel reads from a struct's field or constant."""
    if name in struct.struct.fields:
        return _as_read(numba_type(struct.struct.fields[name][1]))
    if isinstance(constant := getattr(struct.struct, name), type):
        return types.NumberClass(numba_type(constant))
    return types.float64 if isinstance(constant, float) else types.int64


@lower_getattr_generic(StructType)
def _get_field(context: Any, builder: Any, struct: StructType, address: Any, name: str) -> Any:
    if name not in struct.struct.fields:
        if isinstance(constant := getattr(struct.struct, name), type):
            return BYTE_POINTER(None)  # its type says it all
        return ir.DoubleType()(constant) if isinstance(constant, float) else WORD(int(constant))
    code, (offset, stored) = Code(context, builder, [struct], None), struct.struct.fields[name]
    return _load(code, _at(builder, address, offset), numba_type(stored), struct.struct.is_frozen)


@lower_setattr_generic(StructType)
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    code, (offset, stored) = Code(context, builder, signature.args, None), signature.args[0].struct.fields[name]
    _store(code, _at(builder, values[0], offset), numba_type(stored), values[1])


@unbox(StructType)
@unbox(PointerType)
def _unbox(kind: Any, value: Any, unboxer: Any) -> Any:
    if debug.IS_ON:
        return NativeValue(unboxer.pyapi.long_as_voidptr(value))  # see `debug.tagging`
    builder = unboxer.builder
    address = builder.load(builder.bitcast(_at(builder, value, DATA_AT), BYTE_POINTER.as_pointer()))
    if isinstance(kind, StructType):
        return NativeValue(address)
    flags = builder.load(builder.bitcast(_at(builder, value, _FLAGS_AT), INT32.as_pointer()))
    has_gaps = builder.icmp_unsigned("==", builder.and_(flags, INT32(_C_CONTIGUOUS)), INT32(0))
    with builder.if_then(has_gaps, likely=False):
        unboxer.pyapi.err_set_string("PyExc_ValueError", debug.HAS_GAPS)
    return NativeValue(address, is_error=has_gaps)


@primitive(lambda pointer, offset, like: PointerType(like.item if type(like) is PointerType else like.instance_type))
def view(code: Code, pointer: Any, offset: Any, like: Any) -> Any:
    """Return a pointer, `offset` bytes after `pointer`, to a NumPy scalar type or to what another pointer is to."""
    return _at(code.builder, pointer, code.cast(offset, code.given[1], types.int64))


def struct_view(struct: type[Struct]) -> Any:
    """Return a function like `view`, which gives a pointer to structs."""
    define = primitive(lambda pointer, offset: numba_type(structs.PointerTo(struct))(pointer, types.int64))
    return define(lambda code, pointer, offset: _at(code.builder, pointer, offset))


@primitive(lambda target, source, count: types.none(target, source, types.int64))
def copy(code: Code, target: Any, source: Any, count: Any) -> None:
    """Copy `count` items. The two ranges may overlap."""
    size = size_of(code, count)
    target, source = checked(code, target, size), checked(code, source, size)
    code.call("llvm.memmove.p0.p0.i64", ir.VoidType(), target, source, size, FALSE)  # not volatile


@primitive(lambda target, count: types.none(target, types.int64))
def clear(code: Code, target: Any, count: Any) -> None:
    size = size_of(code, count)
    code.call("llvm.memset.p0.i64", ir.VoidType(), checked(code, target, size), BYTE(0), size, FALSE)  # not volatile


@primitive(lambda pointer: types.none)
def prefetch(code: Code, pointer: Any) -> None:
    """Ask the processor to bring data into all its caches, for reading. Any address is harmless."""
    code.call("llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))
