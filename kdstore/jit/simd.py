"""Vectors of 16 lanes, for kernels. LLVM maps them onto whatever vector registers the processor has.

Arithmetic and comparison operators work lane by lane, and a scalar operand is repeated. A comparison gives a mask.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from kdstore.jit import targets
from kdstore.jit.internals import FALSE, INT32, WORD, Code, Emit, Typing, emit_calls, primitive, type_calls
from kdstore.jit.memory import checked, size_of


def instruction_set_of(triple: str, processor: str, features: str) -> str:
    """Name the best vector instructions that LLVM is sure to accept for a target, or return "other"."""
    listed = features.split(",")
    if triple.startswith(("aarch64", "arm64")):
        return "other" if "-neon" in listed else "NEON"
    for name, feature, level in ("AVX-512", "avx512f", "x86-64-v4"), ("AVX2", "avx2", "x86-64-v3"):
        if (f"+{feature}" in listed or processor == level) and not {f"-{feature}", "-avx2", "-avx"} & {*listed}:
            return name
    return "other"


LANES = 16
INSTRUCTION_SET = instruction_set_of(*targets.own())
# The width and the number of vector registers. Processors that are not listed are taken to have SSE's.
REGISTER_BITS, REGISTERS = {"AVX-512": (512, 32), "AVX2": (256, 16), "NEON": (128, 32)}.get(INSTRUCTION_SET, (128, 16))
# Emits an operation, given the code, the type of the items, and two vectors.
Operation = Callable[[Code, Any, Any, Any], Any]


class LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, item: Any, compared_bits: int = 0) -> None:
        """A mask remembers the width of the items that were compared, since most processors keep it that wide."""
        self.item, self.compared_bits = item, compared_bits
        super().__init__(f"Lanes_{item}_{compared_bits}")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.item).get_value_type(), LANES))


_MASK, _INT32_LANES = LanesType(types.boolean), LanesType(types.int32)
_STEPS = ir.Constant(ir.VectorType(INT32, LANES), list(range(LANES)))


def call_on_lanes(code: Code, name: str, *values: Any) -> Any:
    """Call an LLVM intrinsic that gives a vector of the same type as its first argument."""
    vector = values[0].type
    return code.call(f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}", vector, *values)


def shuffle(code: Code, left: Any, right: Any, indexes: Any) -> Any:
    indexes = list(indexes)
    return code.builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(INT32, len(indexes)), indexes))


def _spread(code: Code, value: Any, given: Any, lanes: LanesType) -> Any:
    if isinstance(given, LanesType):
        return value
    vector = ir.Constant(code.llvm_type(lanes), ir.Undefined)
    vector = code.builder.insert_element(vector, code.cast(value, given, lanes.item), INT32(0))
    return shuffle(code, vector, vector, [0] * LANES)


def _lanes_among(*given: Any) -> Any:
    return next((kind for kind in given if isinstance(kind, LanesType)), None)


def _lane_by_lane(operation: Operation) -> Emit:
    """Apply the operation to a call's last two arguments, of which one may be a scalar."""

    def emit(code: Code, left: Any, right: Any) -> Any:
        given = code.given[-2:]
        lanes = _lanes_among(*given)
        return operation(code, lanes.item, _spread(code, left, given[0], lanes), _spread(code, right, given[1], lanes))

    return emit


def _is_float(item: Any) -> bool:
    return isinstance(item, types.Float)


def _define(function: Any, operation: Operation, result: Typing = lambda lanes: lanes) -> None:
    type_calls(function, lambda *given: _lanes_among(*given) and result(_lanes_among(*given)))
    for operands in ((LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)):
        emit_calls(function, _lane_by_lane(operation), *operands)


def _calculate(name: str, code: Code, item: Any, left: Any, right: Any) -> Any:
    return getattr(code.builder, "f" * _is_float(item) + name)(left, right)


def _compare(symbol: str, code: Code, item: Any, left: Any, right: Any) -> Any:
    if _is_float(item):
        return code.builder.fcmp_ordered(symbol, left, right)
    return (code.builder.icmp_signed if item.signed else code.builder.icmp_unsigned)(symbol, left, right)


def _choose(symbol: str, code: Code, item: Any, left: Any, right: Any) -> Any:
    return code.builder.select(_compare(symbol, code, item, left, right), left, right)


for _name in ("add", "sub", "mul", "and_", "or_", "xor"):
    _define(getattr(operator, _name), partial(_calculate, _name))
_define(
    operator.truediv, lambda code, item, *pair: (code.builder.fdiv if _is_float(item) else code.builder.sdiv)(*pair)
)
_define(operator.lshift, partial(_calculate, "shl"))
for _function, _name in ((operator.lt, "<"), (operator.le, "<="), (operator.eq, "=="), (operator.gt, ">")):
    _define(_function, partial(_compare, _name), lambda lanes: LanesType(types.boolean, lanes.item.bitwidth))


def _reduction(operation: Operation) -> Any:
    @primitive(lambda lanes: lanes.item)
    def fold(code: Code, lanes: Any) -> Any:
        while (half := lanes.type.count // 2) > 0:
            low, high = (shuffle(code, lanes, lanes, range(at, at + half)) for at in (0, half))
            lanes = operation(code, code.result, low, high)
        return code.builder.extract_element(lanes, INT32(0))

    return fold


_on_lanes = primitive(_lanes_among)
minimum = _on_lanes(_lane_by_lane(partial(_choose, "<")))
maximum = _on_lanes(_lane_by_lane(partial(_choose, ">")))
smallest = _reduction(partial(_choose, "<"))
largest = _reduction(partial(_choose, ">"))
sum_of = _reduction(partial(_calculate, "add"))
# Integer lanes reach these two only in branches that are compiled away.
raised = _on_lanes(_lane_by_lane(lambda code, item, x, p: call_on_lanes(code, "pow", x, p) if _is_float(item) else x))
root = _on_lanes(lambda code, lanes: call_on_lanes(code, "sqrt", lanes) if _is_float(code.result.item) else lanes)
# `a * b + c` is rounded once or twice, whichever is quicker, so it is only for shortlists.
multiply_add = _on_lanes(lambda code, a, b, c: call_on_lanes(code, "fmuladd", a, b, c))


def _place(code: Code, pointer: Any, vector: Any, count: Any) -> Any:
    """Return a pointer to a vector, of which the first `count` items will be accessed."""
    return code.builder.bitcast(checked(code, pointer, size_of(code, count)), vector.as_pointer())


@primitive(lambda pointer: LanesType(pointer.item))
def load(code: Code, pointer: Any) -> Any:
    """Read 16 items, all of which must be readable."""
    return code.builder.load(_place(code, pointer, code.llvm_type(code.result), LANES), align=1)


@primitive(lambda pointer, lanes: types.none if pointer.item == lanes.item else None)
def store(code: Code, pointer: Any, lanes: Any) -> None:
    code.builder.store(lanes, _place(code, pointer, lanes.type, lanes.type.count), align=1)


@primitive(lambda value, pointer: LanesType(pointer.item))
def splat(code: Code, value: Any, pointer: Any) -> Any:
    """Put `value` in every lane, as the type that `pointer` is to."""
    return _spread(code, value, code.given[0], code.result)


@primitive(lambda lanes, pointer: LanesType(pointer.item))
def convert(code: Code, lanes: Any, pointer: Any) -> Any:
    """Widen the lanes to the type that `pointer` is to. Floats lose their fractions on the way to integers."""
    builder, source, target, vector = code.builder, code.given[0].item, code.result.item, code.llvm_type(code.result)
    if source == target:
        return lanes
    if _is_float(source):
        resize = builder.fpext if source.bitwidth < target.bitwidth else builder.fptrunc
        return (resize if _is_float(target) else builder.fptosi)(lanes, vector)
    if _is_float(target):
        return (builder.sitofp if source.signed else builder.uitofp)(lanes, vector)
    return (builder.sext if source.signed else builder.zext)(lanes, vector)


@primitive(lambda mask, chosen, other: _lanes_among(chosen, other))
def where(code: Code, mask: Any, chosen: Any, other: Any) -> Any:
    return _lane_by_lane(lambda code, item, *operands: code.builder.select(mask, *operands))(code, chosen, other)


@_on_lanes
def absolute(code: Code, lanes: Any) -> Any:
    return (
        call_on_lanes(code, "fabs", lanes) if _is_float(code.result.item) else call_on_lanes(code, "abs", lanes, FALSE)
    )


@primitive(lambda lanes: _INT32_LANES if lanes.item == types.float64 else None)
def top_halves(code: Code, lanes: Any) -> Any:
    """Return the top 32 bits of each float. Of floats that are not negative, they keep the order."""
    words = ir.VectorType(WORD, LANES)
    return code.builder.trunc(
        code.builder.lshr(code.builder.bitcast(lanes, words), words(32)), code.llvm_type(code.result)
    )


@primitive(lambda lanes, partner: lanes if isinstance(partner, types.IntegerLiteral) else None)
def exchange(code: Code, lanes: Any, partner: Any) -> Any:
    """Give lane i the value of lane i ^ partner, which must be a constant."""
    return shuffle(code, lanes, lanes, [lane ^ code.given[1].literal_value for lane in range(LANES)])


@primitive(lambda start: _INT32_LANES)
def counting(code: Code, start: Any) -> Any:
    """Return start, start + 1, ... as int32."""
    return code.builder.add(_spread(code, start, code.given[0], _INT32_LANES), _STEPS)


@primitive(lambda mask: types.int64)
def bits(code: Code, mask: Any) -> Any:
    """Turn a mask into a number, with bit i for lane i."""
    builder = code.builder
    if INSTRUCTION_SET != "AVX2" or code.given[0].compared_bits != 64:
        return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), WORD)
    # LLVM would pack the four registers into one, which takes three times as long as reading each one's signs.
    wide, number = builder.sext(mask, ir.VectorType(WORD, LANES)), WORD(0)
    for at in range(0, LANES, 4):
        signs = code.instruction("vmovmskpd $1, ${0:k}", "=r,x", shuffle(code, wide, wide, range(at, at + 4)))
        number = builder.add(number, builder.shl(signs, WORD(at)))
    return number


@primitive(lambda number: _MASK(types.int64))
def mask_of(code: Code, number: Any) -> Any:
    return code.builder.bitcast(code.builder.trunc(number, ir.IntType(LANES)), code.llvm_type(_MASK))


@primitive(lambda count: _MASK)
def first_lanes(code: Code, count: Any) -> Any:
    """Return a mask of the first `count` lanes, or of all."""
    return code.builder.icmp_signed("<", _STEPS, _spread(code, count, code.given[0], _INT32_LANES))


@primitive(lambda count: types.int64(types.int64))
def first_bits(code: Code, count: Any) -> Any:
    """Return `bits(first_lanes(count))`, without a vector. The count must not be negative."""
    count = code.call("llvm.umin.i64", WORD, count, WORD(LANES))
    return code.builder.sub(code.builder.shl(WORD(1), count), WORD(1))


_on_a_word = primitive(lambda number: types.int64(types.int64))
count_bits = _on_a_word(lambda code, number: code.builder.ctpop(number))
lowest_bit = _on_a_word(lambda code, number: code.builder.cttz(number, FALSE))
swap_bytes = _on_a_word(lambda code, number: code.builder.bswap(number))
