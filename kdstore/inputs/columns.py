"""Checks the columns of a write, and serialises its payloads, before anything is changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kdstore import budget, crs
from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import as_points, is_bare, show
from kdstore.inputs.fields import as_mapping, check_fields
from kdstore.inputs.ids import as_given_ids
from kdstore.inputs.labels import check_labels
from kdstore.inputs.packing import bytes_in, pack_payloads
from kdstore.inputs.sequences import as_items, copy_column
from kdstore.pages.rows import Rows
from kdstore.results import Array, Batch, Origin
from kdstore.storage.layout import LABELS, Column, Layout

_NOTHING = np.empty(0, np.int64)


class Given(NamedTuple):
    """What a caller gave beside points and ids. None leaves a column out."""

    labels: Any = None
    payloads: Any = None
    fields: Any = None


@dataclass(slots=True)
class CheckedRows(Rows):
    """A write's rows, with the columns that the caller gave. Those and the payloads are not encoded yet."""

    extras: dict[Column, Any] = field(default_factory=dict)  # what each column's check gave beside its array
    is_single: bool = False
    first_row: int = 0  # in the caller's source, for error messages
    has_ids: bool = True
    has_points: bool = True
    packed: Sequence[bytes] | None = None  # the payloads as msgpack; empty for none
    strings: Rows | None = None  # the string ids; `ids` are then yet to be found or assigned

    @property
    def nbytes(self) -> int:
        packed = 0 if self.packed is None else bytes_in(self.packed)
        strings = 0 if self.strings is None else self.strings.nbytes
        return super(CheckedRows, self).nbytes + packed + strings + budget.BATCH_OVERHEAD_BYTES


def with_points(layout: Layout, points: Any, ids: Any, given: Given, first_row: int = 0) -> CheckedRows:
    points, is_single = as_points(points, layout, first_row)
    rows = CheckedRows(points, np.empty(len(points), np.int64), {}, None, None, {}, is_single, first_row, False)
    if ids is not None:
        _set_ids(rows, layout, ids)
        if len(rows.ids) != len(points):
            raise InvalidInputError(f"there are {len(points)} rows, but {len(rows.ids)} ids")
    elif layout.has_string_ids and len(points):
        raise InvalidInputError("this store's ids are strings, so it assigns none: give each record an id")
    return _complete(rows, layout, given)


def largest_move(layout: Layout, points: Array, tolerance: float) -> float:
    """Return the most that a store of int32 would move a coordinate, leaving out moves within that share of a step."""
    moves = abs(layout.space.as_if_stored(points, layout.dtype) - points)
    return float(moves.max(initial=0, where=moves > tolerance * layout.space.scales))


def require_same_crs(layout: Layout, origin: Origin) -> None:
    way_out = "transform it first; or if the difference does not matter, pass --crs with the store's"
    crs.require_same(crs.of_store(layout.crs, layout.metric), origin.crs, origin.name, way_out)


def require_file_fits(layout: Layout, batch: Batch) -> None:
    """Refuse a file's points if they are in another CRS, or if a store of int32 would have to move them."""
    if batch.origin is None:
        return
    require_same_crs(layout, batch.origin)
    if batch.origin.tolerance is None or not layout.scale or np.shape(batch.points)[1:] != (layout.dim,):
        return
    is_same_grid = batch.origin.grid == (layout.scale, layout.offset)
    if not is_same_grid and (move := largest_move(layout, batch.points, batch.origin.tolerance)):
        raise InvalidInputError(
            f"{batch.origin.name} is on another grid than the store, which has scale {show(layout.scale)} and offset "
            f"{show(layout.offset)}: a coordinate would move by {move:.2g}. To allow that, pass --round (round=True); "
            "to keep every bit, use a store made with --dtype float64"
        )


def without_points(layout: Layout, ids: Any, given: Given) -> CheckedRows:
    if isinstance(ids, (set, frozenset)) and given.payloads is None:
        values = () if given.fields is None else as_mapping(given.fields).values()
        if all(map(is_bare, (given.labels, *values))):
            ids = list(ids)  # no column goes with them, so their order does not matter
    rows = CheckedRows(_NOTHING, _NOTHING, has_points=False)
    rows.is_single = _set_ids(rows, layout, ids)
    rows.points = np.empty((len(rows), 0))
    return _complete(rows, layout, given)


def as_payloads(values: Any, count: int) -> Any:
    return as_items(copy_column(values, count, "payloads", marks_missing=False))


def _set_ids(rows: CheckedRows, layout: Layout, ids: Any) -> bool:
    """Check the ids and give them to the rows. Returns whether they were one bare id."""
    if isinstance(ids, (set, frozenset)):
        raise InvalidInputError("ids must be in the order of their rows, and a set has none")
    checked, shape = as_given_ids(ids, layout, rows.first_row)
    if len(shape) > 1:
        raise InvalidInputError(f"ids must be a flat sequence, not of shape {shape}")
    if isinstance(checked, Rows):
        rows.ids, rows.strings, rows.has_ids = checked.ids, checked, False
    else:
        rows.ids, rows.has_ids = checked, True
    return shape == ()


def _complete(rows: CheckedRows, layout: Layout, given: Given) -> CheckedRows:
    (labels, payloads, fields), count, first_row = given, len(rows.ids), rows.first_row
    if fields is not None:
        checked, extra = check_fields(layout.field_row, fields, count, first_row, rows.is_single)
        if extra.places:
            rows.columns[layout.field_column], rows.extras[layout.field_column] = checked, extra
    if labels is not None:
        is_one = rows.is_single or is_bare(labels)
        checked, rows.extras[LABELS] = check_labels(
            [labels] if is_one else copy_column(labels, count, "labels"), first_row
        )
        rows.columns[LABELS] = checked.repeat(count) if is_one and count != 1 else checked
    if payloads is not None:
        rows.packed = pack_payloads([payloads] if rows.is_single else as_payloads(payloads, count), first_row)
    return rows
