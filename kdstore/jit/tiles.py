"""What a kernel needs to compare many points with many others, with all its sums in registers."""

import math
from typing import Any

from llvmlite import ir
from numba import types

from kdstore.jit import targets
from kdstore.jit.internals import BYTE_POINTER, INT32, Code, primitive
from kdstore.jit.simd import INSTRUCTION_SET, LANES, REGISTER_BITS, REGISTERS, shuffle

_HAS_WIDE_PAIRS = INSTRUCTION_SET == "AVX-512" and "-avx512bw" not in targets.own().features.split(",")
_SPARE_REGISTERS = 4  # beside one vector of operands: a repeated operand, products, and a constant
_ENOUGH_SUMS = 10  # to keep every unit of a processor busy


def tile_for(register_bits: int, registers: int) -> int:
    """Return how many vectors of 32-bit sums stay in registers."""
    return max(1, min((registers - _SPARE_REGISTERS) // (LANES * 32 // register_bits) - 1, _ENOUGH_SUMS))


TILE = tile_for(REGISTER_BITS, REGISTERS)
# A cached kernel may be for a lower level of the instruction set. Room that Python makes must suit its tile too.
COMMON_TILE = math.lcm(TILE, tile_for(256, 16), tile_for(128, 16))


@primitive(lambda like: like)
def new_tile(code: Code, like: Any) -> Any:
    """Return room for `TILE` vectors of what `like` points to. Loops over them unroll, which leaves registers."""
    vector = ir.VectorType(code.llvm_type(code.result.item), LANES)
    return code.builder.bitcast(code.on_stack(ir.ArrayType(vector, TILE)), BYTE_POINTER)


@primitive(lambda left, right: left if left == right and left.item == types.int32 else None)
def multiply_pairs(code: Code, left: Any, right: Any) -> Any:
    """Read each lane as two int16, multiply them by the other vector's two, and add the products."""
    builder = code.builder
    halves = [builder.bitcast(lanes, ir.VectorType(ir.IntType(16), 2 * LANES)) for lanes in (left, right)]

    def pick(indexes: range) -> list[Any]:
        return [shuffle(code, vector, vector, indexes) for vector in halves]

    # One instruction of x86 does all this. Other processors do better with the halves apart.
    if _HAS_WIDE_PAIRS:
        return code.call("llvm.x86.avx512.pmaddw.d.512", left.type, *halves)
    if INSTRUCTION_SET in ("AVX2", "AVX-512"):
        half = ir.VectorType(INT32, LANES // 2)
        parts = [code.call("llvm.x86.avx2.pmadd.wd", half, *pick(range(at, at + LANES))) for at in (0, LANES)]
        return shuffle(code, parts[0], parts[1], range(LANES))
    factors = [[builder.sext(half, left.type) for half in pick(range(first, 2 * LANES, 2))] for first in (0, 1)]
    return builder.add(builder.mul(*factors[0]), builder.mul(*factors[1]))
