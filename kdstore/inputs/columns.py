"""Checks the columns of a write, and serialises its payloads, before anything is changed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kdstore import budget
from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import as_ids, as_points, is_bare, show
from kdstore.inputs.arrays import length_of, require_no_unit
from kdstore.inputs.labels import check_labels
from kdstore.inputs.packing import PYTHON_BYTES_A_PAYLOAD, as_items, pack_payloads
from kdstore.pages.rows import Rows
from kdstore.results import Array, Ints
from kdstore.storage.layout import Column, Layout

# For each kind of column: takes a sequence and the number of its first row, and refuses it or gives an array of
# its values, with whatever else the kind's `encode` needs.
CHECKS: dict[str, Callable[[Any, int], tuple[Array, Any]]] = {"labels": check_labels}

# The caller's argument for each column. None leaves the column out.
Given = Mapping[Column, Any]


@dataclass(slots=True)
class CheckedRows(Rows):
    """A write's rows, with the columns that the caller gave. Those and the payloads are not encoded yet."""

    extras: dict[Column, Any] = field(default_factory=dict)  # what each column's check gave beside its array
    is_single: bool = False
    first_row: int = 0  # in the caller's source, for error messages
    has_ids: bool = True
    has_points: bool = True
    packed: list[bytes] | None = None  # the payloads as msgpack; empty for none

    @property
    def nbytes(self) -> int:
        packed = 0 if self.packed is None else sum(map(len, self.packed)) + PYTHON_BYTES_A_PAYLOAD * len(self)
        return super(CheckedRows, self).nbytes + packed + budget.BATCH_OVERHEAD_BYTES


def with_points(layout: Layout, points: Any, ids: Any, given: Given, payloads: Any, first_row: int = 0) -> CheckedRows:
    points, is_single = as_points(points, layout, first_row)
    checked = np.empty(len(points), np.int64) if ids is None else _as_id_column(ids, first_row)[0]
    if ids is not None and len(checked) != len(points):
        raise InvalidInputError(f"there are {len(points)} rows, but {len(checked)} ids")
    return _complete(
        CheckedRows(points, checked, {}, None, None, {}, is_single, first_row, ids is not None), given, payloads
    )


def without_points(ids: Any, given: Given, payloads: Any) -> CheckedRows:
    if payloads is None and isinstance(ids, (set, frozenset)) and all(map(is_bare, given.values())):
        ids = list(ids)  # no column goes with them, so their order does not matter
    checked, is_single = _as_id_column(ids, 0)
    rows = CheckedRows(np.empty((len(checked), 0)), checked, is_single=is_single, has_points=False)
    return _complete(rows, given, payloads)


def as_column(values: Any, count: int, what: str) -> Any:
    """Return a flat sequence, which slices by position. It may still be the caller's."""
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
    return as_items(copy_column(values, count, "payloads"))


def _as_id_column(ids: Any, first_row: int) -> tuple[Ints, bool]:
    """Return the ids, and whether they were one bare id."""
    if isinstance(ids, (set, frozenset)):
        raise InvalidInputError("ids must be in the order of their rows, and a set has none")
    checked, shape = as_ids(ids, first_row)
    if len(shape) > 1:
        raise InvalidInputError(f"ids must be a flat sequence, not of shape {shape}")
    return checked, shape == ()


def _complete(rows: CheckedRows, given: Given, payloads: Any) -> CheckedRows:
    count, first_row = len(rows.ids), rows.first_row
    for column, values in given.items():
        if values is not None:
            is_one = rows.is_single or is_bare(values)
            values = [values] if is_one else copy_column(values, count, f"{column.name}s")
            checked, rows.extras[column] = CHECKS[column.kind](values, first_row)
            rows.columns[column] = checked.repeat(count) if is_one and count != 1 else checked
    if payloads is not None:
        rows.packed = pack_payloads([payloads] if rows.is_single else as_payloads(payloads, count), first_row)
    return rows
