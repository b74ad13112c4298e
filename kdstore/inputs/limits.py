"""Which coordinates a store takes. Calls and files are held to the same rules, and each has its own words for them."""

import math
import operator
from enum import Enum, auto
from itertools import cycle
from typing import Any

import numpy as np

from kdstore.results import Array
from kdstore.space.base import GREATEST_COORDINATE, Space

_FEW_NUMBERS = 64
_UINT8 = np.dtype(np.uint8)
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Rule(Enum):
    FINITE = auto()
    IN_RANGE = auto()
    BYTE = auto()


def greatest_in(dtype: np.dtype[Any]) -> float:
    """Return the greatest coordinate that any space allows in this dtype."""
    return _FLOAT32_MAX if dtype.char == "f" else GREATEST_COORDINATE


def are_kept(point: tuple[float, ...], space: Space, dtype: np.dtype[Any]) -> bool:
    """Tell whether one point keeps all the rules."""
    (lows, highs), is_byte = space.limits(greatest_in(dtype)), dtype.itemsize == 1
    for low, value, high in zip(cycle(lows), point, cycle(highs)):
        if not low <= value <= high or (is_byte and not (0 <= value <= 255 and value % 1 == 0)):
            return False
    return True


def judge(points: Array, space: Space, dtype: np.dtype[Any]) -> list[tuple[Rule, Array]]:
    """Return the rules that points for this dtype may break, each with a mask of the coordinates that keep it."""
    greatest, verdicts = greatest_in(dtype), []
    lows, highs = space.limits(greatest)
    if points.size > _FEW_NUMBERS:
        parts = zip(lows, points.T if len(lows) > 1 else [points], highs, strict=True)
        is_clear = all(
            low <= part.item(part.argmin()) and part.item(part.argmax()) <= high for low, part, high in parts
        )
    elif highs == [greatest]:
        # For so few, Python takes less time than one call of NumPy's.
        is_clear = math.hypot(*points.ravel().tolist()) <= greatest
    else:
        values = points.ravel().tolist()
        is_clear = all(map(operator.le, cycle(lows), values)) and all(map(operator.le, values, cycle(highs)))
    if not is_clear:
        verdicts.append((Rule.FINITE, np.isfinite(points)))
        verdicts.append((Rule.IN_RANGE, (np.array(lows) <= points) & (points <= np.array(highs))))
    if dtype == _UINT8 and points.dtype != _UINT8:
        with np.errstate(invalid="ignore"):  # infinity has no remainder
            verdicts.append((Rule.BYTE, (points >= 0) & (points <= 255) & (points % 1 == 0)))
    return verdicts
