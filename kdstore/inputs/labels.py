"""Checks the labels that a caller gives."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import is_integer, show
from kdstore.inputs.arrays import as_list
from kdstore.inputs.packing import as_items
from kdstore.results import Array, Label

MAX_LABEL_BYTES = 255
_FIRST = np.ones(1, np.int32)


def check_labels(values: Any, first_row: int) -> tuple[Array, tuple[list[Label], int]]:
    """Return each row's place, from 1, among the distinct labels, or 0. Then those, and the row of the first."""
    if type(values) is list and len(values) == 1 and values[0] is not None:
        return _FIRST, ([as_label(values[0], first_row)], first_row)
    labels, places = _distinct_labels(values, first_row)
    return places, (labels, first_row + int((places == 1).argmax()) if labels else 0)


def as_label(value: Any, row: int = 0) -> Label:
    if is_integer(value) and -(2**63) <= int(value) < 2**63:
        return int(value)
    if isinstance(value, str) and len(value) <= MAX_LABEL_BYTES:
        try:
            if len(encoded := value.encode()) <= MAX_LABEL_BYTES:
                return encoded.decode()
        except UnicodeEncodeError:
            pass
    raise InvalidInputError(
        f"label in row {row} is {show(value)}: a label is a 64-bit int, or text of up to {MAX_LABEL_BYTES} bytes"
    )


def as_labels(values: Any) -> list[Label]:
    """Check one label, or any collection of them."""
    is_text = isinstance(values, (str, bytes, bytearray))
    is_one = is_text or not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1
    return [as_label(value, row) for row, value in enumerate([values] if is_one else as_list(values, "labels"))]


def _distinct_labels(values: Any, first_row: int) -> tuple[list[Label], Array]:
    if type(values) is np.ndarray and values.dtype.kind in "iu" and np.can_cast(values.dtype, np.int64):
        distinct, inverse = np.unique(values, return_inverse=True)
        return distinct.tolist(), inverse + 1
    values = as_items(values)
    # 1, 1.0 and True are one key of a dict, so other types must be dealt with first.
    if not {*map(type, values)} <= {int, str, type(None)}:
        values = [value if value is None else as_label(value, row) for row, value in enumerate(values, first_row)]
    places: dict[Any, int] = {None: 0}
    found = np.array([places.setdefault(value, len(places)) for value in values], np.int32)
    labels = list(places)[1:]
    for label in labels:
        try:
            is_good = type(as_label(label)) is type(labels[0])
        except InvalidInputError:
            is_good = False
        if not is_good:
            row = first_row + values.index(label)
            as_label(label, row)
            raise InvalidInputError(f"label in row {row} is {show(label)}: labels must be all int or all str")
    return labels, found
