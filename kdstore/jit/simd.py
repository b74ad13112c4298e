"""Vectors of 16 lanes, for kernels. LLVM maps them onto whatever vector registers the processor has.

Arithmetic and comparison operators work lane by lane, and a scalar operand is repeated. A comparison gives a mask.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature as signature_of
from numba.extending import intrinsic, lower_builtin, models, register_model

from kdstore.jit.memory import type_operator

LANES = 16
# Emits an operation, given the builder, the type of the items, and two vectors.
Emit = Callable[[Any, Any, Any, Any], Any]

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"Lanes_{item}")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.item).get_value_type(), LANES))


_MASK = LanesType(types.boolean)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call an LLVM intrinsic that is overloaded on the vector type of its first argument."""
    kind = args[0].type
    tag = f"v{kind.count}{kind.element.intrinsic_name}"
    declared = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, declared, f"llvm.{name}.{tag}"), args)


def _shuffle(builder: Any, left: Any, right: Any, indexes: Any) -> Any:
    indexes = list(indexes)
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT32, len(indexes)), indexes))


def _spread(context: Any, builder: Any, value: Any, given: Any, lanes: LanesType) -> Any:
    if isinstance(given, LanesType):
        return value
    vector = ir.Constant(context.get_value_type(lanes), ir.Undefined)
    vector = builder.insert_element(vector, context.cast(builder, value, given, lanes.item), _INT32(0))
    return _shuffle(builder, vector, vector, [0] * LANES)


def _lanes_among(*given: Any) -> LanesType | None:
    return next((kind for kind in given if isinstance(kind, LanesType)), None)


def _operands(context: Any, builder: Any, given: Any, values: Any) -> tuple[Any, list[Any]]:
    """The type of the lanes' items, and every value as lanes."""
    lanes = _lanes_among(*given)
    assert lanes is not None
    return lanes.item, [_spread(context, builder, *pair, lanes) for pair in zip(values, given, strict=True)]


def _is_float(item: Any) -> bool:
    return isinstance(item, types.Float)


def _define(function: Any, emit: Emit, result: Any = None) -> None:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        item, (left, right) = _operands(context, builder, signature.args, args)
        return emit(builder, item, left, right)

    type_operator(function, lambda *args: _lanes_among(*args) and (result or _lanes_among(*args)))
    for operands in ((LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)):
        lower_builtin(function, *operands)(generate)


def _arithmetic(name: str) -> Emit:
    return lambda builder, item, *operands: getattr(builder, "f" * _is_float(item) + name)(*operands)


def _comparison(symbol: str) -> Emit:
    def emit(builder: Any, item: Any, left: Any, right: Any) -> Any:
        if _is_float(item):
            return builder.fcmp_ordered(symbol, left, right)
        return (builder.icmp_signed if item.signed else builder.icmp_unsigned)(symbol, left, right)

    return emit


def _choice(symbol: str) -> Emit:
    return lambda builder, item, a, b: builder.select(_comparison(symbol)(builder, item, a, b), a, b)


for _function, _name in ((operator.add, "add"), (operator.sub, "sub"), (operator.mul, "mul")):
    _define(_function, _arithmetic(_name))
for _function, _name in ((operator.and_, "and_"), (operator.or_, "or_"), (operator.xor, "xor")):
    _define(_function, _arithmetic(_name))
for _function, _name in ((operator.lt, "<"), (operator.le, "<="), (operator.eq, "==")):
    _define(_function, _comparison(_name), _MASK)


def _binary_intrinsic(emit: Emit) -> Any:
    def typed(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            item, operands = _operands(context, builder, signature.args, args)
            return emit(builder, item, *operands)

        return signature_of(_lanes_among(left, right), left, right), generate

    return intrinsic(typed)


def _reduction(name: str) -> Any:
    def typed(typing: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector, width = args[0], LANES
            while width > 1:
                width //= 2
                low, high = (_shuffle(builder, vector, vector, range(at, at + width)) for at in (0, width))
                vector = _choice(name)(builder, lanes.item, low, high)
            return builder.extract_element(vector, _INT32(0))

        return signature_of(lanes.item, lanes), generate

    return intrinsic(typed)


minimum = _binary_intrinsic(_choice("<"))
maximum = _binary_intrinsic(_choice(">"))
# Integer lanes reach `raised` and `root` only in branches that are compiled away.
raised = _binary_intrinsic(lambda builder, item, x, p: _call(builder, "pow", x.type, x, p) if _is_float(item) else x)
smallest = _reduction("<")
largest = _reduction(">")


@intrinsic
def load(typing: Any, pointer: Any) -> Any:
    """16 items, all of which must be readable."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(builder.bitcast(args[0], vector.as_pointer()), align=1)

    return signature_of(LanesType(pointer.item), pointer), generate


@intrinsic
def load_chosen(typing: Any, pointer: Any, mask: Any) -> Any:
    """Only the chosen items need be readable. The other lanes are 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        operands = [builder.bitcast(args[0], vector.as_pointer()), _INT32(1), args[1], vector(None)]
        declared = ir.FunctionType(vector, [operand.type for operand in operands])
        name = f"llvm.masked.load.v{LANES}{vector.element.intrinsic_name}.p0"
        return builder.call(cgutils.get_or_insert_function(builder.module, declared, name), operands)

    return signature_of(LanesType(pointer.item), pointer, mask), generate


@intrinsic
def store(typing: Any, pointer: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()), align=1)

    return (signature_of(types.none, pointer, lanes), generate) if pointer.item == lanes.item else None


@intrinsic
def append(typing: Any, pointer: Any, lanes: Any, mask: Any) -> Any:
    """Store the chosen lanes side by side and return how many. Up to 16 items are overwritten."""
    width = min(LANES, 512 // lanes.item.bitwidth)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count = _INT64(0)
        for at in range(0, LANES, width):
            part, chosen = (_shuffle(builder, arg, arg, range(at, at + width)) for arg in args[1:])
            undefined = ir.Constant(part.type, ir.Undefined)
            packed = _call(builder, "experimental.vector.compress", part.type, part, chosen, undefined)
            target = builder.gep(builder.bitcast(args[0], part.type.element.as_pointer()), [count])
            builder.store(packed, builder.bitcast(target, part.type.as_pointer()), align=1)
            count = builder.add(count, builder.ctpop(_bits(builder, chosen)))
        return count

    return (signature_of(types.int64, pointer, lanes, mask), generate) if pointer.item == lanes.item else None


@intrinsic
def splat(typing: Any, value: Any, pointer: Any) -> Any:
    """`value` in every lane, as the type that `pointer` is to."""
    lanes = LanesType(pointer.item)
    return signature_of(lanes, value, pointer), lambda c, builder, s, args: _spread(c, builder, args[0], value, lanes)


@intrinsic
def convert(typing: Any, lanes: Any, pointer: Any) -> Any:
    """Widen the lanes to the type that `pointer` is to. Floats become integers only in dead code."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source, target = lanes.item, pointer.item
        vector = context.get_value_type(signature.return_type)
        if source == target:
            return args[0]
        if isinstance(source, types.Float):
            narrowing = "fpext" if source.bitwidth < target.bitwidth else "fptrunc"
            return getattr(builder, narrowing if isinstance(target, types.Float) else "fptosi")(args[0], vector)
        if isinstance(target, types.Float):
            return (builder.sitofp if source.signed else builder.uitofp)(args[0], vector)
        return (builder.sext if source.signed else builder.zext)(args[0], vector)

    return signature_of(LanesType(pointer.item), lanes, pointer), generate


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_operands(context, builder, signature.args[1:], args[1:])[1])

    return signature_of(_lanes_among(chosen, other), mask, chosen, other), generate


@intrinsic
def absolute(typing: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if _is_float(lanes.item):
            return _call(builder, "fabs", args[0].type, args[0])
        return _call(builder, "abs", args[0].type, args[0], ir.IntType(1)(0))

    return signature_of(lanes, lanes), generate


@intrinsic
def root(typing: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "sqrt", args[0].type, args[0]) if _is_float(lanes.item) else args[0]

    return signature_of(lanes, lanes), generate


@intrinsic
def multiply_add(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """Rounded once or twice, whichever is quicker: only for shortlists."""
    typed = signature_of(addend, left, right, addend)
    return typed, lambda context, builder, signature, args: _call(builder, "fmuladd", args[0].type, *args)


@intrinsic
def shift_in(typing: Any, value: Any, lanes: Any) -> Any:
    """Move every lane up by one, with `value` in the first."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _spread(context, builder, args[0], value, lanes)
        return _shuffle(builder, first, args[1], range(LANES - 1, 2 * LANES - 1))

    return signature_of(lanes, value, lanes), generate


@intrinsic(prefer_literal=True)
def exchange(typing: Any, lanes: Any, partner: Any) -> Any:
    """Lane i takes the value of lane i ^ partner, which must be a constant."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _shuffle(builder, args[0], args[0], [lane ^ partner.literal_value for lane in range(LANES)])

    return (signature_of(lanes, lanes, partner), generate) if isinstance(partner, types.IntegerLiteral) else None


@intrinsic
def counting(typing: Any, start: Any) -> Any:
    """start, start + 1, ... as int32."""
    lanes = LanesType(types.int32)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        steps = ir.Constant(context.get_value_type(lanes), list(range(LANES)))
        return builder.add(_spread(context, builder, args[0], start, lanes), steps)

    return signature_of(lanes, start), generate


def _bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), _INT64)


@intrinsic
def bits(typing: Any, mask: Any) -> Any:
    """A mask as a number, with bit i for lane i."""
    return signature_of(types.int64, mask), lambda context, builder, signature, args: _bits(builder, args[0])


@intrinsic
def mask_of(typing: Any, number: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.trunc(args[0], ir.IntType(LANES)), context.get_value_type(_MASK))

    return signature_of(_MASK, types.int64), generate


@intrinsic
def first_lanes(typing: Any, count: Any) -> Any:
    """A mask of the first `count` lanes, or of all."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = LanesType(types.int32)
        steps = ir.Constant(context.get_value_type(lanes), list(range(LANES)))
        return builder.icmp_signed("<", steps, _spread(context, builder, args[0], count, lanes))

    return signature_of(_MASK, count), generate


def _bit_intrinsic(emit: Callable[[Any, Any], Any]) -> Any:
    def typed(typing: Any, number: Any) -> Any:
        return signature_of(types.int64, types.int64), lambda context, builder, s, args: emit(builder, args[0])

    return intrinsic(typed)


count_bits = _bit_intrinsic(lambda builder, number: builder.ctpop(number))
lowest_bit = _bit_intrinsic(lambda builder, number: builder.cttz(number, ir.IntType(1)(0)))
swap_bytes = _bit_intrinsic(lambda builder, number: builder.bswap(number))
