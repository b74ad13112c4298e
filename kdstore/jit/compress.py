"""Stores the chosen lanes of a vector side by side.

Only AVX-512 has an instruction for it. AVX2 and NEON look up a shuffle by the mask's bits instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from kdstore.jit.internals import BYTE, FALSE, INT32, WORD, Code, primitive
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
_AVX2_NARROWING = 0, 1, 4, 5, 2, 3, 6, 7  # the order in which one instruction joins two masks of four lanes


@primitive(lambda pointer, lanes, mask: types.int64 if pointer.item == lanes.item else None)
def append(code: Code, pointer: Any, lanes: Any, mask: Any) -> Any:
    """Store the chosen lanes and return how many. Up to 16 items are overwritten."""
    item_bytes, all_bits = code.given[1].item.bitwidth // 8, bits(code, mask)
    has_table = INSTRUCTION_SET in ("AVX2", "NEON")
    most_lanes, most_bytes = (_TABLE_LANES, _SHUFFLE_BYTES) if has_table else (LANES, REGISTER_BITS // 8)
    width = min(most_lanes, most_bytes // item_bytes)

    def pack(part: range) -> tuple[Any, Any]:
        # Masks often come from numbers, and so are cut up as numbers.
        chosen = code.builder.trunc(code.builder.lshr(all_bits, WORD(part.start)), ir.IntType(width))
        chosen = code.builder.bitcast(chosen, ir.VectorType(FALSE.type, width))
        return (_by_table if has_table else _by_llvm)(code, shuffle(code, lanes, lanes, part), chosen), chosen

    return _append(code, pointer, width, pack)


@primitive(lambda pointer, start, mask: types.int64 if pointer.item == types.int32 else None)
def append_places(code: Code, pointer: Any, start: Any, mask: Any) -> Any:
    """Store `start` + i for each chosen lane i, as `append` would."""
    builder, starts = code.builder, spread(code, start, code.given[1], LanesType(types.int32))
    width = LANES if INSTRUCTION_SET == "AVX-512" else _TABLE_LANES

    def pack(part: range) -> tuple[Any, Any]:
        vector, chosen = ir.VectorType(INT32, width), shuffle(code, mask, mask, part)
        if INSTRUCTION_SET == "AVX-512":
            places = _by_llvm(code, vector(list(part)), chosen)
        else:
            order = _AVX2_NARROWING if INSTRUCTION_SET == "AVX2" else tuple(range(width))
            chosen = shuffle(code, chosen, chosen, order)
            places = builder.add(builder.zext(_look_up(code, chosen, order, 1), vector), vector(part.start))
        return builder.add(places, shuffle(code, starts, starts, part)), chosen

    return _append(code, pointer, width, pack)


def _append(code: Code, pointer: Any, width: int, pack: Callable[[range], tuple[Any, Any]]) -> Any:
    """Store the lanes part by part. `pack` gives a part with its chosen lanes first, and its mask."""
    builder, count = code.builder, WORD(0)
    for at in range(0, LANES, width):
        packed, chosen = pack(range(at, at + width))
        store(code, builder.gep(pointer, [size_of(code, count)]), packed)
        count = builder.add(count, builder.ctpop(bits(code, chosen)))
    return count


def _by_llvm(code: Code, part: Any, chosen: Any) -> Any:
    return call_on_lanes(code, "experimental.vector.compress", part, chosen, part.type(ir.Undefined))


def _by_table(code: Code, part: Any, chosen: Any) -> Any:
    builder, count = code.builder, part.type.count
    size = min(_SHUFFLE_BYTES, count * code.given[1].item.bitwidth // 8)
    if INSTRUCTION_SET == "AVX2" and size == _SHUFFLE_BYTES:
        words = ir.VectorType(INT32, size // 4)
        places = builder.zext(_look_up(code, chosen, range(count), words.count // count), words)
        return builder.bitcast(code.call("llvm.x86.avx2.permd", words, builder.bitcast(part, words), places), part.type)
    # The other shuffles move bytes, 16 at a time.
    data, places = builder.bitcast(part, ir.VectorType(BYTE, size)), _look_up(code, chosen, range(count), size // count)
    halves = [range(at, at + 16) for at in range(0, size, 16)]
    sources = [shuffle(code, data, data, half) for half in halves]
    name = "llvm.x86.ssse3.pshuf.b.128" if INSTRUCTION_SET == "AVX2" else f"llvm.aarch64.neon.tbl{len(halves)}.v16i8"
    moved = [code.call(name, sources[0].type, *sources, shuffle(code, places, places, half)) for half in halves]
    return builder.bitcast(shuffle(code, moved[0], moved[-1], range(size)), part.type)


def _look_up(code: Code, chosen: Any, order: Sequence[int], pieces: int) -> Any:
    """Return, as bytes, the places of the chosen lanes and then of the others. A lane has `pieces` places in a row.

    The mask has the lanes in that `order`.
    """
    builder, count = code.builder, len(order)
    name, vector = f"kdstore_places_{''.join(map(str, order))}_{pieces}", ir.VectorType(BYTE, count * pieces)
    if (table := builder.module.globals.get(name)) is None:
        lanes = np.argsort(~np.arange(1 << count)[:, None] >> np.argsort(order) & 1, kind="stable")
        content = bytearray((lanes[..., None] * pieces + np.arange(pieces)).astype(np.uint8))
        table = ir.GlobalVariable(builder.module, ir.ArrayType(BYTE, len(content)), name)
        table.initializer, table.global_constant, table.linkage = table.value_type(content), True, "linkonce_odr"
    row = builder.gep(table, [WORD(0), builder.mul(bits(code, chosen), WORD(vector.count))])
    return builder.load(builder.bitcast(row, vector.as_pointer()), align=1)
