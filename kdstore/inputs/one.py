"""Checks a write of one record with plain arguments, without NumPy, whose calls would cost far more than the write.

It accepts a part of what `columns` does, with the same meaning, and leaves the rest to it.
"""

import datetime
from typing import Any

import numpy as np

from kdstore.inputs import limits
from kdstore.inputs.arguments import as_text
from kdstore.inputs.ids import MAX_STRING_BYTES
from kdstore.inputs.labels import as_label
from kdstore.inputs.packing import pack_payloads
from kdstore.results import Label
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import Layout

# A record's id, point, label, payload as msgpack, and fields. Each is None where it was left out. The fields are
# yet to be checked, since the store's may change before the write is made.
One = tuple[Any, Any, Label | None, bytes | None, dict[str, Any] | None]

NO_POINT = object()  # in place of the point of an update

_MOST_AXES = 16  # for more, NumPy is as quick
_COORDINATES = frozenset({float, int, np.float64})
_INTEGERS = frozenset({int, np.int64, np.int32})
# Types of value that cannot change while a write waits.
_VALUES = frozenset({type(None), bool, str, datetime.datetime, datetime.date, *_COORDINATES, *np.sctypeDict.values()})
_VALUES -= {np.void, np.object_}


def as_one(layout: Layout, point: Any, record_id: Any, label: Any, payload: Any, fields: Any) -> One | None:
    """Return None unless the arguments are those of one plain record. Its id may be None."""
    if point is NO_POINT:
        point = None
    elif (point := _as_point(layout, point)) is None:
        return None
    if (record_id is not None or layout.has_string_ids) and (record_id := as_one_id(layout, record_id)) is None:
        return None
    if fields is not None:
        fields = fields.copy() if type(fields) is dict else None
        if fields is None or not _VALUES.issuperset(map(type, fields.values())):
            return None
    label = None if label is None else as_label(label)
    return record_id, point, label, None if payload is None else pack_payloads([payload], 0)[0], fields


def as_one_id(layout: Layout, value: Any) -> int | str | None:
    if not layout.has_string_ids:
        return int(value) if type(value) in _INTEGERS and 0 <= value <= MAX_ID else None
    if type(value) is str and value.isascii() and len(value) <= MAX_STRING_BYTES:
        return value
    return as_text(value, MAX_STRING_BYTES)


def _as_point(layout: Layout, point: Any) -> tuple[float, ...] | None:
    if type(point) is np.ndarray:
        if point.shape != (layout.dim,):
            return None
    elif (type(point) is not list and type(point) is not tuple) or len(point) != layout.dim:
        return None
    if layout.dim > _MOST_AXES:
        return None
    values = tuple(point.tolist() if type(point) is np.ndarray and point.dtype.kind == "f" else point)
    is_plain = len(values) == layout.dim and _COORDINATES.issuperset(map(type, values))
    return values if is_plain and limits.are_kept(values, layout.space, layout.dtype) else None
