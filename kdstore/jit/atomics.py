"""Writes to memory that other processes or threads watch, in an order that they can rely on."""

from typing import Any

from numba import types

from kdstore.jit.internals import INT32, WORD, Code, primitive
from kdstore.jit.memory import checked


def _word(code: Code, pointer: Any) -> Any:
    return code.builder.bitcast(checked(code, pointer, WORD.width // 8), WORD.as_pointer())


@primitive(lambda pointer, value: types.boolean(pointer, types.int64))
def set_if_zero(code: Code, pointer: Any, value: Any) -> Any:
    """Write a word unless it is in use, and tell whether it was written. No later read comes before the write."""
    outcome = code.builder.cmpxchg(_word(code, pointer), WORD(0), value, "monotonic")
    code.builder.fence("seq_cst")
    return code.builder.extract_value(outcome, 1)


@primitive(lambda pointer: types.none)
def set_to_zero(code: Code, pointer: Any) -> None:
    """Clear a word, after all earlier reads."""
    code.builder.store_atomic(WORD(0), _word(code, pointer), "release", WORD.width // 8)


def _int32(code: Code, pointer: Any) -> Any:
    return code.builder.bitcast(checked(code, pointer, INT32.width // 8), INT32.as_pointer())


@primitive(lambda pointer, value: types.none(pointer, types.int64) if pointer.item == types.int32 else None)
def add_to(code: Code, pointer: Any, value: Any) -> None:
    """Add to an int32 that other threads may be adding to."""
    code.builder.atomic_rmw("add", _int32(code, pointer), code.builder.trunc(value, INT32), "monotonic")


@primitive(lambda at, old, new: types.boolean(at, types.int64, types.int64) if at.item == types.int32 else None)
def replace_if(code: Code, pointer: Any, old: Any, new: Any) -> Any:
    """Write an int32 if it still has the old value, and tell whether it was written."""
    old, new = (code.builder.trunc(value, INT32) for value in (old, new))
    return code.builder.extract_value(code.builder.cmpxchg(_int32(code, pointer), old, new, "seq_cst"), 1)
