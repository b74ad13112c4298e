"""Writes to memory that other processes watch, in an order that they can rely on."""

from typing import Any

from numba import types

from kdstore.jit.internals import WORD, Code, primitive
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
