"""Defines the rows that every writer takes: records, and the columns that a command puts beside them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kdstore.axes import axis_names, field_headings, unused
from kdstore.crs import of_store
from kdstore.errors import InvalidInputError
from kdstore.inputs.sequences import is_arrow
from kdstore.lazy import import_module
from kdstore.results import Array, Batch, Ints
from kdstore.storage.fields import CATEGORY
from kdstore.storage.header import Header
from kdstore.tables import arrow_columns, json_values
from kdstore.text import to_json

Columns = dict[str, Any]
"""Each is an array of NumPy's or of Arrow's. Absent values are None or masked."""


@dataclass(frozen=True)
class Results:
    """Holds some rows of output. Many may share a record, whose payload is dear to decode and to print."""

    leading: Columns = field(default_factory=dict)
    records: Batch | None = None
    places: Ints | None = None  # each row's record, or -1 for none; by default they go one to one
    after_id: Columns = field(default_factory=dict)
    queries: Array | None = None  # each row's point, where the row stands for a query more than for its record

    def __len__(self) -> int:
        if self.records is None:
            return len(next(iter(self.leading.values())))
        return len(self.records if self.places is None else self.places)

    def spread(self, values: list[Any], absent: Any = None) -> list[Any]:
        """Turn a value for each record into one for each row."""
        if self.places is None:
            return values
        values = [*values, absent]
        return [values[place] for place in self.places.tolist()]

    def arranged(self, record: Mapping[str, Any], leading: Columns, after_id: Columns) -> Columns:
        """Put a record's columns in their places among the others."""
        items = list(record.items())
        return joined(leading, [*items[:1], *after_id.items(), *items[1:]])

    @property
    def has_payloads(self) -> bool:
        """Tell whether the last column is the payloads."""
        return bool(self.records is not None and self.records.heading and self.records.heading.has_payloads)


@dataclass(frozen=True)
class Export:
    """Describes the store that a file is made of, and the file."""

    header: Header
    total: int
    name: str
    folder: Path | None  # the file's, unless it is a stream
    can_seek: bool
    note: Callable[[str], None]

    @property
    def axes(self) -> tuple[str, ...]:
        return axis_names(self.header.layout.dim, self.header.layout.metric)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64) if self.grid else self.header.layout.dtype

    @property
    def crs(self) -> str | None:
        return of_store(self.header.layout.crs, self.header.layout.metric)

    @property
    def grid(self) -> tuple[Sequence[float], Sequence[float]] | None:
        return (layout.scale, layout.offset) if (layout := self.header.layout).scale else None

    @property
    def bounds(self) -> Array:
        """Return the corners of a store of floats, in the order of `positions`."""
        corners = self.header.corners if self.header.count else np.zeros((2, self.header.layout.dim))
        return self._longitude_first(corners.astype(float))

    def positions(self, results: Results) -> Array:
        """Return the points as other programs have them: on the globe, longitude comes first."""
        assert results.records is not None
        return self._longitude_first(np.asarray(results.records.points))

    def _longitude_first(self, points: Array) -> Array:
        return points[:, ::-1] if self.header.layout.metric == "geo" else points

    def numeric_fields(self) -> dict[str, np.dtype[Any]]:
        """Return the fields for a format that has only numbers, and tell what it leaves out."""
        fields = self.header.layout.fields
        kept = {each.name: each.dtype for each in fields if each.type != CATEGORY and each.kind != "M"}
        rest = [f"the field {each.name!r}" for each in fields if each.name not in kept]
        rest += ["string ids"] * self.header.layout.has_string_ids + ["labels"] * bool(self.header.labels)
        if rest := rest + ["payloads"] * self.header.has_payloads:
            self.note(f"the format holds only numbers, so these are left out: {', '.join(rest)}")
        return kept

    def numbers(self, results: Results, name: str, dtype: np.dtype[Any], greatest: float = math.inf) -> Array:
        """Return a field's values as a type that holds them exactly. Only floats can be missing."""
        assert results.records is not None
        given = np.ma.getdata(values := results.records.fields[name])
        with np.errstate(all="ignore"):
            numbers: Array = given.astype(dtype)
            is_lost = (numbers.astype(given.dtype) != given) | (numbers > greatest) | ((numbers < 0) != (given < 0))
        is_missing = np.ma.getmaskarray(values) | (given != given)
        if dtype.kind == "f":
            numbers[is_missing] = np.nan
        if (is_lost := is_lost & ~is_missing if dtype.kind == "f" else is_lost | is_missing).any():
            found = "a missing value" if is_missing[at := is_lost.argmax()] else given[at]
            raise InvalidInputError(f"the field {name!r} has {found}, which the format cannot hold; see --where")
        return numbers


def joined(left: Mapping[str, Any], right: Iterable[tuple[str, Any]]) -> Columns:
    """Join named values. As in `Store.join`, a name on the right that is taken gets `_right`."""
    both = dict(left)
    for name, value in right:
        both[unused(name, both, "_right")] = value
    return both


def as_arrow(results: Results) -> Any:
    """Make an Arrow table, with a column for each axis and each field."""
    pa = import_module("pyarrow")
    record = {} if results.records is None else arrow_columns(results.records)
    if results.places is not None:
        places = pa.array(results.places, mask=results.places < 0)
        record = {name: column.take(places) for name, column in record.items()}
    columns = results.arranged(record, results.leading, results.after_id)
    table = pa.table(columns)
    # A later chunk may have text where this one has nothing.
    return table.cast(pa.schema(f.with_type(pa.string()) if f.type == pa.null() else f for f in table.schema))


def record_columns(batch: Batch) -> dict[str, Array]:
    """Return the columns of `Batch.to_arrow` as NumPy's arrays, since Arrow is slow to import for a few rows."""
    heading = batch.heading
    assert heading is not None
    columns = {"id": batch.ids, **dict(zip(heading.axes, batch.points.T, strict=True))}
    if heading.label_type:
        columns["label"] = np.array(batch.labels, object)
    columns |= {column: batch.fields[name] for name, column in field_headings(batch.fields, heading.axes).items()}
    if heading.has_payloads:
        columns["payload"] = np.array([None if each is None else to_json(each) for each in batch.payloads], object)
    return columns


def plain_values(column: Any) -> list[Any]:
    """Return a column as values that JSON can hold."""
    if not is_arrow(column):
        return json_values(column)
    pa = import_module("pyarrow")
    if pa.types.is_duration(column.type):
        return [
            None if count is None else f"{count} {column.type.unit}" for count in column.cast(pa.int64()).to_pylist()
        ]
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.string())  # Python's own types would lose the nanoseconds
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    values: list[Any] = column.to_pylist()
    return (
        values
        if pa.types.is_string(column.type) or pa.types.is_primitive(column.type)
        else [_storable(value) for value in values]
    )


def _storable(value: object) -> object:
    """Turn dates, decimals and UUIDs into text, since neither JSON nor msgpack has such types."""
    if value is None or isinstance(value, str | int | float | bytes):
        return value
    if isinstance(value, dict):
        return {key: _storable(each) for key, each in value.items()}
    return [_storable(item) for item in value] if isinstance(value, list | tuple) else str(value)
