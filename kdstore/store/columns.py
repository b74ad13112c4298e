"""Checks the columns of a write, and serialises its payloads, before anything is changed."""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.results import Array, Ints, Label
from kdstore.storage.layout import Layout
from kdstore.store.arguments import as_ids, as_points, show

MAX_LABEL_BYTES = 255
MAX_PAYLOAD_BYTES = 16 << 20
_MSGPACK_HEADER_BYTES = 6


@dataclass(slots=True)
class Columns:
    """A column is None if it was left out."""

    count: int
    is_single: bool
    points: Array | None
    ids: Ints | None
    labels: list[Label] | None = None  # each once
    label_places: Array | None = None  # for each row, 1 + its place in `labels`, or 0 for none
    payloads: list[bytes] | None = None  # as msgpack; empty for none

    @property
    def nbytes(self) -> int:
        payload_bytes = 0 if self.payloads is None else sum(map(len, self.payloads)) + 48 * self.count
        return (0 if self.points is None else self.points.nbytes) + 12 * self.count + payload_bytes + 500


def with_points(layout: Layout, points: Any, ids: Any, labels: Any, payloads: Any, first_row: int = 0) -> Columns:
    checked, is_single = as_points(points, layout, first_row)
    columns = Columns(len(checked), is_single, checked, None)
    if ids is not None:
        columns.ids, shape = as_ids(ids, first_row)
        if len(columns.ids) != columns.count or len(shape) > 1:
            raise InvalidInputError(f"there are {columns.count} points, but the ids have shape {shape}")
    return _complete(columns, labels, payloads, first_row)


def without_points(ids: Any, labels: Any, payloads: Any) -> Columns:
    checked, shape = as_ids(ids)
    if len(shape) > 1:
        raise InvalidInputError(f"ids must be one id or a flat sequence, not of shape {shape}")
    return _complete(Columns(len(checked), shape == (), None, checked), labels, payloads, 0)


def is_bare(value: Any) -> bool:
    """Whether it is one value, and not a column."""
    if isinstance(value, str | bytes | bytearray | Mapping | Set):
        return True
    return not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def as_column(values: Any, count: int, what: str) -> Any:
    """A list or an array, which slices by position."""
    if is_bare(values):
        raise InvalidInputError(f"{what} must be a sequence with one for each of {count} rows, not {show(values)}")
    if len(values) != count:
        raise InvalidInputError(f"there are {count} rows, but {len(values)} {what}")
    if isinstance(values, list | np.ndarray | range):
        return values
    return values.tolist() if hasattr(values, "tolist") else list(values)


def as_label(value: Any, row: int = 0) -> Label:
    if isinstance(value, int | np.integer) and not isinstance(value, bool) and -(2**63) <= value < 2**63:
        return int(value)
    if isinstance(value, str):
        try:
            if len(encoded := value.encode()) <= MAX_LABEL_BYTES:
                return encoded.decode()
        except UnicodeEncodeError:
            pass
    raise InvalidInputError(
        f"label in row {row} is {show(value)}: a label is a 64-bit int, or text of up to {MAX_LABEL_BYTES} bytes"
    )


def _complete(columns: Columns, labels: Any, payloads: Any, first_row: int) -> Columns:
    count = columns.count
    if labels is not None and (columns.is_single or is_bare(labels)):
        columns.labels, columns.label_places = [as_label(labels, first_row)][:count], np.ones(count, np.int32)
    elif labels is not None:
        columns.labels, columns.label_places = _distinct_labels(as_column(labels, count, "labels"), first_row)
    if payloads is not None:
        values = [payloads] if columns.is_single else as_column(payloads, count, "payloads")
        columns.payloads = _pack(values, first_row)
    return columns


def _distinct_labels(values: Any, first_row: int) -> tuple[list[Label], Array]:
    if isinstance(values, np.ndarray) and values.dtype.kind == "i" and values.ndim == 1:
        distinct, inverse = np.unique(values, return_inverse=True)
        return distinct.tolist(), inverse + 1
    values = values.tolist() if isinstance(values, np.ndarray) else values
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


def _pack(values: Any, first_row: int) -> list[bytes]:
    pack, packed = msgpack.Packer(default=_as_python, buf_size=1024).pack, []
    for row, value in enumerate(values, first_row):
        try:
            data = b"" if value is None else pack(value)
            if len(data) > MAX_PAYLOAD_BYTES + _MSGPACK_HEADER_BYTES:
                raise ValueError(f"it takes {len(data):,} bytes, and the limit is {MAX_PAYLOAD_BYTES:,}")
            if isinstance(value, dict | list | tuple):
                msgpack.unpackb(data, strict_map_key=False)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            cause = str(error) or "it is nested too deeply"
            raise InvalidInputError(f"payload in row {row}, {show(value)}, could not be read back: {cause}") from None
        packed.append(data)
    return packed


def _as_python(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return float(value) if isinstance(value, np.floating) else value.item()
    reason = "is outside 64 bits" if isinstance(value, int) else "has no msgpack form"
    raise TypeError(f"this {type(value).__name__} {reason}")
