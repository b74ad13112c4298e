"""Checks the labels that a caller gives, and finds the distinct values of a column."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import as_text, is_integer, show
from kdstore.inputs.arrays import as_list
from kdstore.inputs.sequences import as_items, is_arrow
from kdstore.results import Array, Label

MAX_LABEL_BYTES = 255
_ARROW_TYPES = re.compile(r"u?int\d+|(large_)?string")
_FIRST = np.ones(1, np.int32)


def check_labels(values: Any, first_row: int) -> tuple[Array, tuple[list[Label], int]]:
    """Return each row's place, from 1, among the distinct labels, or 0. Then those, and the row of the first."""
    if type(values) is list and len(values) == 1 and values[0] is not None:
        return _FIRST, ([as_label(values[0], first_row)], first_row)
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind == "f":
        # pandas keeps whole numbers as floats if one is missing.
        whole = values.filled(0)
        if ((whole == np.floor(whole)) & (abs(whole) < 2**53)).all():
            values = np.ma.MaskedArray(whole.astype(np.int64), values.mask)
    labels, places = distinct_values(values, first_row, as_label)
    if len({*map(type, labels)}) > 1:
        odd = next(label for label in labels if type(label) is not type(labels[0]))
        row = first_row + int((places == 1 + labels.index(odd)).argmax())
        raise InvalidInputError(f"label in row {row} is {show(odd)}: labels must be all int or all str")
    return places, (labels, first_row + int((places == 1).argmax()) if labels else 0)


def as_label(value: Any, row: int = 0) -> Label:
    if is_integer(value) and -(2**63) <= int(value) < 2**63:
        return int(value)
    if (text := as_text(value, MAX_LABEL_BYTES)) is not None:
        return text
    raise InvalidInputError(
        f"label in row {row} is {show(value)}: a label is a 64-bit int, or text of up to {MAX_LABEL_BYTES} bytes"
    )


def as_labels(values: Any) -> list[Label]:
    """Check one label, or any collection of them."""
    is_text = isinstance(values, (str, bytes, bytearray))
    is_one = is_text or not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1
    return [as_label(value, row) for row, value in enumerate([values] if is_one else as_list(values, "labels"))]


def distinct_values(
    values: Any, first_row: int, check: Callable[[Any, int], Label | None]
) -> tuple[list[Label], Array]:
    """Return a column's distinct values, and each row's place among them from 1, or 0 if it has none.

    `check` takes a value and its row, and refuses it, or returns its plain form, or None if it stands for none.
    """
    distinct, places = _grouped(values) or _group_items(as_items(values), first_row, check)
    try:
        plain = [check(value, 0) for value in distinct]
    except InvalidInputError:
        for place in np.unique(places, return_index=True)[1].tolist()[not places.all() :]:
            check(distinct[places[place] - 1], first_row + place)
        raise
    return plain, places  # type: ignore[return-value]


def _grouped(values: Any) -> tuple[list[Any], Array] | None:
    """Group a column of integers or of Arrow's text, with no Python object for each row."""
    if type(values) is np.ndarray and values.dtype.kind in "iu":
        distinct, inverse = np.unique(values, return_inverse=True)
        return distinct.tolist(), (inverse + 1).astype(np.int32)
    if is_arrow(values) and _ARROW_TYPES.fullmatch(str(values.type)):
        encoded = values.dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.fill_null(-1).to_numpy() + 1
    return None


def _group_items(values: Any, first_row: int, check: Callable[[Any, int], Label | None]) -> tuple[list[Any], Array]:
    # 1, 1.0 and True are one key of a dict, so other types must be dealt with first.
    if not {*map(type, values)} <= {int, str, type(None)}:
        values = [value if value is None else check(value, row) for row, value in enumerate(values, first_row)]
    places: dict[Any, int] = {None: 0}
    found = np.array([places.setdefault(value, len(places)) for value in values], np.int32)
    return list(places)[1:], found
