"""Stores the chosen lanes of a vector side by side.

Only AVX-512 has an instruction for it. AVX2 and NEON look up a shuffle by the mask's bits instead.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from kdstore.jit.internals import BYTE, INT32, WORD, Code, primitive
from kdstore.jit.memory import size_of
from kdstore.jit.simd import (
    INSTRUCTION_SET,
    LANES,
    REGISTER_BITS,
    LanesType,
    bits,
    call_on_lanes,
    shuffle,
    spread,
    store,
)

_TABLE_LANES = 8  # a table for more would not stay in the cache
_SHUFFLE_BYTES = 32  # one AVX2 register, or two of NEON's


@primitive(lambda pointer, lanes, mask: types.int64 if pointer.item == lanes.item else None)
def append(code: Code, pointer: Any, lanes: Any, mask: Any) -> Any:
    """Store the chosen lanes and return how many. Up to 16 items are overwritten."""
    item_bytes = code.given[1].item.bitwidth // 8
    if INSTRUCTION_SET in ("AVX2", "NEON"):
        width, pack = min(_TABLE_LANES, _SHUFFLE_BYTES // item_bytes), _by_table
    else:
        width, pack = min(LANES, REGISTER_BITS // 8 // item_bytes), _by_llvm
    return _append(
        code, pointer, mask, width, lambda part, chosen: pack(code, shuffle(code, lanes, lanes, part), chosen)
    )


@primitive(lambda pointer, start, mask: types.int64 if pointer.item == types.int32 else None)
def append_places(code: Code, pointer: Any, start: Any, mask: Any) -> Any:
    """Store `start` + i for each chosen lane i, as `append` would."""
    starts = spread(code, start, code.given[1], LanesType(types.int32))

    def pack(part: range, chosen: Any) -> Any:
        vector = ir.VectorType(INT32, len(part))
        if INSTRUCTION_SET == "AVX-512":
            places = _by_llvm(code, vector(list(part)), chosen)
        else:
            places = code.builder.add(code.builder.zext(_look_up(code, chosen, 1), vector), vector(part.start))
        return code.builder.add(places, shuffle(code, starts, starts, part))

    return _append(code, pointer, mask, LANES if INSTRUCTION_SET == "AVX-512" else _TABLE_LANES, pack)


def _append(code: Code, pointer: Any, mask: Any, width: int, pack: Any) -> Any:
    """Store what `pack` makes of each part of the lanes, given that part and its bits of the mask."""
    builder, count, all_bits = code.builder, WORD(0), bits(code, mask)
    for at in range(0, LANES, width):
        chosen = builder.trunc(builder.lshr(all_bits, WORD(at)), ir.IntType(width))
        store(code, builder.gep(pointer, [size_of(code, count)]), pack(range(at, at + width), chosen))
        count = builder.add(count, builder.ctpop(builder.zext(chosen, WORD)))
    return count


def _by_llvm(code: Code, part: Any, chosen: Any) -> Any:
    mask = code.builder.bitcast(chosen, ir.VectorType(ir.IntType(1), part.type.count))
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
