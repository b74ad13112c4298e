"""Checks the columns of a write, and serialises its payloads, before anything is changed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import as_ids, as_points, is_bare, is_integer, show
from kdstore.inputs.arrays import as_list, length_of, require_no_unit
from kdstore.inputs.packing import PYTHON_BYTES_A_PAYLOAD, pack_payloads
from kdstore.results import Array, Ints, Label
from kdstore.storage.layout import Layout

MAX_LABEL_BYTES = 255


@dataclass(slots=True)
class Columns:
    """A column is None if it was left out."""

    count: int
    is_single: bool
    points: Array | None
    ids: Ints | None
    first_row: int = 0  # in the caller's source, for error messages
    labels: list[Label] | None = None  # each once
    label_row: int = 0  # the caller's row with the first of `labels`
    label_places: Array | None = None  # for each row, 1 + its place in `labels`, or 0 for none
    payloads: list[bytes] | None = None  # as msgpack; empty for none

    @property
    def nbytes(self) -> int:
        payload_bytes = (
            0 if self.payloads is None else sum(map(len, self.payloads)) + PYTHON_BYTES_A_PAYLOAD * self.count
        )
        return (0 if self.points is None else self.points.nbytes) + 12 * self.count + payload_bytes + 500


def with_points(layout: Layout, points: Any, ids: Any, labels: Any, payloads: Any, first_row: int = 0) -> Columns:
    checked, is_single = as_points(points, layout, first_row)
    columns = Columns(len(checked), is_single, checked, None, first_row)
    if ids is not None:
        columns.ids, _ = _as_id_column(ids, first_row)
        if len(columns.ids) != columns.count:
            raise InvalidInputError(f"there are {columns.count} rows, but {len(columns.ids)} ids")
    return _complete(columns, labels, payloads)


def without_points(ids: Any, labels: Any, payloads: Any) -> Columns:
    if payloads is None and is_bare(labels) and isinstance(ids, (set, frozenset)):
        ids = list(ids)  # no column goes with them, so their order does not matter
    checked, is_single = _as_id_column(ids, 0)
    return _complete(Columns(len(checked), is_single, None, checked), labels, payloads)


def as_column(values: Any, count: int, what: str) -> Any:
    """A flat sequence, which slices by position. It may still be the caller's."""
    require_no_unit(values, what)
    if is_bare(values) or not hasattr(values, "__iter__"):
        raise InvalidInputError(f"{what} must be a sequence with one for each of {count} rows, not {show(values)}")
    if len(shape := getattr(values, "shape", (count,))) != 1:
        raise InvalidInputError(f"{what} must be a flat sequence, not of shape {shape}")
    if (length := length_of(values)) != count:
        raise InvalidInputError(f"there are {count} rows, but {length} {what}")
    if isinstance(values, (list, tuple, range, np.ndarray)):
        return values
    if isinstance(dtype := getattr(values, "dtype", None), np.dtype) and dtype.kind in "iu":
        return np.asarray(values)
    return values.tolist() if hasattr(values, "tolist") else list(values)


def copy_column(values: Any, count: int, what: str) -> Any:
    """Return a column that no other thread can change. Its length is checked again, as a list's can change too."""
    column = as_column(values, count, what)
    return as_column(column.copy() if isinstance(column, (list, np.ndarray)) else column, count, what)


def as_payloads(values: Any, count: int) -> Any:
    return _as_items(copy_column(values, count, "payloads"))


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
    """One label, or any collection of them."""
    is_text = isinstance(values, (str, bytes, bytearray))
    is_one = is_text or not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1
    return [as_label(value, row) for row, value in enumerate([values] if is_one else as_list(values, "labels"))]


def _as_id_column(ids: Any, first_row: int) -> tuple[Ints, bool]:
    """And whether it was one bare id."""
    if isinstance(ids, (set, frozenset)):
        raise InvalidInputError("ids must be in the order of their rows, and a set has none")
    checked, shape = as_ids(ids, first_row)
    if len(shape) > 1:
        raise InvalidInputError(f"ids must be a flat sequence, not of shape {shape}")
    return checked, shape == ()


def _complete(columns: Columns, labels: Any, payloads: Any) -> Columns:
    count, first_row = columns.count, columns.first_row
    if labels is not None and (columns.is_single or is_bare(labels)):
        columns.labels, columns.label_places = [as_label(labels, first_row)][:count], np.ones(count, np.int32)
        columns.label_row = first_row
    elif labels is not None:
        columns.labels, columns.label_places = _distinct_labels(copy_column(labels, count, "labels"), first_row)
        columns.label_row = first_row + int((columns.label_places == 1).argmax()) if count else 0
    if payloads is not None:
        values = [payloads] if columns.is_single else as_payloads(payloads, count)
        columns.payloads = pack_payloads(values, first_row)
    return columns


def _as_items(column: Any) -> Any:
    """Python's values for NumPy's, and None for masked ones. Times are left alone, as they would turn into ints."""
    return column.tolist() if isinstance(column, np.ndarray) and column.dtype.kind not in "mM" else column


def _distinct_labels(values: Any, first_row: int) -> tuple[list[Label], Array]:
    if type(values) is np.ndarray and values.dtype.kind in "iu" and np.can_cast(values.dtype, np.int64):
        distinct, inverse = np.unique(values, return_inverse=True)
        return distinct.tolist(), inverse + 1
    values = _as_items(values)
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
