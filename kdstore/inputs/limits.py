"""Which coordinates a store takes. Calls and files are held to the same rules, and each has its own words for them."""

import math
import operator
from enum import Enum, auto
from itertools import cycle
from typing import Any

import numpy as np

from kdstore.results import Array
from kdstore.space.base import Space
from kdstore.space.cosine import LEAST_COORDINATE

_FEW_NUMBERS = 64
_UINT8 = np.dtype(np.uint8)
_LEAST_FLOAT32 = float(np.finfo(np.float32).smallest_subnormal)


class Rule(Enum):
    FINITE = auto()
    IN_RANGE = auto()
    BYTE = auto()
    DIRECTION = auto()


def _least_in(dtype: np.dtype[Any]) -> float:
    """Return the size that some coordinate of a vector must have, for it to keep a direction."""
    return _LEAST_FLOAT32 if dtype.char == "f" else LEAST_COORDINATE


def are_kept(point: tuple[float, ...], space: Space, dtype: np.dtype[Any]) -> bool:
    """Tell whether one point keeps all the rules."""
    (lows, highs), is_byte = space.limits(dtype), dtype.itemsize == 1
    for low, value, high in zip(cycle(lows), point, cycle(highs)):
        if not low <= value <= high or (is_byte and not (0 <= value <= 255 and value % 1 == 0)):
            return False
    return not space.needs_direction or max(map(abs, point)) >= _least_in(dtype)


def judge(points: Array, space: Space, dtype: np.dtype[Any]) -> list[tuple[Rule, Array]]:
    """Return the rules that points for this dtype may break, each with a mask of the coordinates that keep it."""
    (lows, highs), verdicts = space.limits(dtype), []
    if points.size > _FEW_NUMBERS:
        parts = zip(lows, points.T if len(lows) > 1 else [points], highs, strict=True)
        is_clear = all(
            low <= part.item(part.argmin()) and part.item(part.argmax()) <= high for low, part, high in parts
        )
    elif len(highs) == 1 and lows[0] == -highs[0]:
        # For so few, Python takes less time than one call of NumPy's.
        is_clear = math.hypot(*points.ravel().tolist()) <= highs[0]
    else:
        values = points.ravel().tolist()
        is_clear = all(map(operator.le, cycle(lows), values)) and all(map(operator.le, values, cycle(highs)))
    if not is_clear:
        verdicts.append((Rule.FINITE, np.isfinite(points)))
        verdicts.append((Rule.IN_RANGE, (np.array(lows) <= points) & (points <= np.array(highs))))
    if dtype == _UINT8 and points.dtype != _UINT8:
        with np.errstate(invalid="ignore"):  # infinity has no remainder
            verdicts.append((Rule.BYTE, (points >= 0) & (points <= 255) & (points % 1 == 0)))
    if space.needs_direction:
        least = np.float64(_least_in(dtype))
        is_zero = (points.max(axis=1, keepdims=True) < least) & (points.min(axis=1, keepdims=True) > -least)
        if is_zero.any():
            verdicts.append((Rule.DIRECTION, ~is_zero | (np.arange(points.shape[1]) > 0)))
    return verdicts
