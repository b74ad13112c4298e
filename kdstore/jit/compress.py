"""Stores the chosen lanes of a vector side by side.

Only AVX-512 has an instruction for it. AVX2 and NEON look up a shuffle by the mask's bits instead.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from kdstore.jit.internals import BYTE, FALSE, INT32, WORD, Code, primitive
from kdstore.jit.memory import size_of
from kdstore.jit.simd import INSTRUCTION_SET, LANES, REGISTER_BITS, call_on_lanes, counting, shuffle, store

_TABLE_LANES = 8  # a table for more would not stay in the cache
_SHUFFLE_BYTES = 32  # one AVX2 register, or two of NEON's


@primitive(
    lambda pointer, lanes, chosen: types.int64(pointer, lanes, types.int64) if pointer.item == lanes.item else None
)
def append(code: Code, pointer: Any, lanes: Any, chosen: Any) -> Any:
    """Store the lanes whose bits are set in `chosen`, and return how many. Up to 16 items are overwritten."""
    has_table = INSTRUCTION_SET in ("AVX2", "NEON")
    most_lanes, most_bytes = (_TABLE_LANES, _SHUFFLE_BYTES) if has_table else (LANES, REGISTER_BITS // 8)
    width, pack = min(most_lanes, most_bytes * 8 // code.given[1].item.bitwidth), _by_table if has_table else _by_llvm
    return _append(code, pointer, chosen, width, lambda part, its: pack(code, shuffle(code, lanes, lanes, part), its))


@primitive(
    lambda pointer, start, chosen: types.int64(pointer, start, types.int64) if pointer.item == types.int32 else None
)
def append_places(code: Code, pointer: Any, start: Any, chosen: Any) -> Any:
    """Store `start` + i for each chosen lane i, as `append` would."""
    builder, places = code.builder, counting(Code(code.context, code.builder, code.given[1:], None), start)
    if INSTRUCTION_SET == "AVX-512":
        return _append(code, pointer, chosen, LANES, lambda _, its: _by_llvm(code, places, its))

    def pack(part: range, its: Any) -> Any:
        first = shuffle(code, places, places, [part.start] * len(part))
        return builder.add(builder.zext(_look_up(code, its, 1), first.type), first)

    return _append(code, pointer, chosen, _TABLE_LANES, pack)


def _append(code: Code, pointer: Any, chosen: Any, width: int, pack: Callable[[range, Any], Any]) -> Any:
    """Store the lanes part by part. Given a part and its bits, `pack` returns it with its chosen lanes first."""
    builder, count = code.builder, WORD(0)
    for at in range(0, LANES, width):
        its = builder.trunc(builder.lshr(chosen, WORD(at)), ir.IntType(width))
        store(code, builder.gep(pointer, [size_of(code, count)]), pack(range(at, at + width), its))
        count = builder.add(count, builder.ctpop(builder.zext(its, WORD)))
    return count


def _by_llvm(code: Code, part: Any, chosen: Any) -> Any:
    mask = code.builder.bitcast(chosen, ir.VectorType(FALSE.type, part.type.count))
    return call_on_lanes(code, "experimental.vector.compress", part, mask, part.type(ir.Undefined))


def _by_table(code: Code, part: Any, chosen: Any) -> Any:
    builder, count = code.builder, part.type.count
    size = min(_SHUFFLE_BYTES, count * code.given[1].item.bitwidth // 8)
    if INSTRUCTION_SET == "AVX2" and size == _SHUFFLE_BYTES:
        words = ir.VectorType(INT32, size // 4)
        places = builder.zext(_look_up(code, chosen, words.count // count), words)
        return builder.bitcast(code.call("llvm.x86.avx2.permd", words, builder.bitcast(part, words), places), part.type)
    # The other shuffles move bytes, 16 at a time.
    data, places = builder.bitcast(part, ir.VectorType(BYTE, size)), _look_up(code, chosen, size // count)
    halves = [range(at, at + 16) for at in range(0, size, 16)]
    sources = [shuffle(code, data, data, half) for half in halves]
    name = "llvm.x86.ssse3.pshuf.b.128" if INSTRUCTION_SET == "AVX2" else f"llvm.aarch64.neon.tbl{len(halves)}.v16i8"
    moved = [code.call(name, sources[0].type, *sources, shuffle(code, places, places, half)) for half in halves]
    return builder.bitcast(shuffle(code, moved[0], moved[-1], range(size)), part.type)


def _look_up(code: Code, chosen: Any, pieces: int) -> Any:
    """Return, as bytes, the places of the chosen lanes and then of the others. A lane has `pieces` places in a row."""
    builder, count = code.builder, chosen.type.width
    name, vector = f"kdstore_places_{count}_{pieces}", ir.VectorType(BYTE, count * pieces)
    if (table := builder.module.globals.get(name)) is None:
        lanes = np.argsort(~np.arange(1 << count)[:, None] >> np.arange(count) & 1, kind="stable")
        content = bytearray((lanes[..., None] * pieces + np.arange(pieces)).astype(np.uint8))
        table = ir.GlobalVariable(builder.module, ir.ArrayType(BYTE, len(content)), name)
        table.initializer, table.global_constant, table.linkage = table.value_type(content), True, "linkonce_odr"
    row = builder.gep(table, [WORD(0), builder.mul(builder.zext(chosen, WORD), WORD(vector.count))])
    return builder.load(builder.bitcast(row, vector.as_pointer()), align=1)
