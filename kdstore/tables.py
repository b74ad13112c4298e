"""Turns results into tables for other libraries: Arrow, pandas, GeoJSON and SciPy."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from kdstore.axes import axis_names, field_headings
from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.lazy import import_module
from kdstore.text import json_bytes, to_json

if TYPE_CHECKING:
    from kdstore.results import Array, Batch, Pairs

_GLOBE = ("lat", "lon")


def arrow_columns(batch: "Batch", payloads: bool = True) -> dict[str, Any]:
    """Return the id, each coordinate, the label, each field, and the payload as JSON text."""
    pa, heading, points = import_module("pyarrow"), batch.heading, np.asanyarray(batch.points)
    axes = _axes_of(batch)
    columns = {} if batch.ids is None else {"id": _to_arrow(np.asanyarray(batch.ids))}
    columns |= {axis: _to_arrow(points[:, at]) for at, axis in enumerate(axes)}
    if heading is None and batch.labels is not None:
        columns["label"] = pa.array(batch.labels)
    elif heading is not None and heading.label_type is not None:
        columns["label"] = pa.array(batch.labels, pa.int64() if heading.label_type is int else pa.string())
    for name, column in field_headings(batch.fields or (), axes).items():
        values = _to_arrow(np.asanyarray(batch.fields[name]))
        columns[column] = values.dictionary_encode() if values.type == pa.string() else values
    if payloads and _has_payloads(batch):
        columns["payload"] = pa.array(
            [None if each is None else to_json(each) for each in batch.payloads], pa.large_string()
        )
    return columns


def to_pandas(batch: "Batch") -> Any:
    pandas, pa, columns = require("pandas", "pandas"), import_module("pyarrow"), {}
    for name, column in arrow_columns(batch, payloads=False).items():
        is_whole = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
        if is_whole and column.null_count:  # NumPy's types would make floats or objects of them
            nullable = pandas.array(np.empty(0, column.type.to_pandas_dtype())).dtype
            columns[name] = column.to_pandas(types_mapper={column.type: nullable}.get)
        else:
            columns[name] = column.to_pandas(date_as_object=False)
    if _has_payloads(batch):
        columns["payload"] = pandas.Series(batch.payloads, dtype=object)
    return pandas.DataFrame(columns, copy=False)


def to_geojson(batch: "Batch") -> dict[str, Any]:
    return {"type": "FeatureCollection", "features": [orjson.loads(json_bytes(each)) for each in features_of(batch)]}


def features_of(batch: "Batch") -> Iterator[dict[str, Any]]:
    """Yield a GeoJSON feature for each record, with values that `to_json` can write."""
    axes, absent = _axes_of(batch), [None] * len(batch)
    if len(axes) not in (2, 3):
        raise InvalidInputError(f"a GeoJSON position has two or three coordinates, not {len(axes)}")
    points = np.asanyarray(batch.points)
    positions = (points[:, ::-1] if axes == _GLOBE else points).tolist()
    ids, labels, payloads = (
        absent if column is None else column.tolist() if isinstance(column, np.ndarray) else column
        for column in (batch.ids, batch.labels, batch.payloads)
    )
    fields = {
        column: json_values(batch.fields[name]) for name, column in field_headings(batch.fields or (), axes).items()
    }
    for row, (position, payload) in enumerate(zip(positions, payloads, strict=True)):
        properties = {} if labels[row] is None else {"label": labels[row]}
        properties |= {name: values[row] for name, values in fields.items()}
        if isinstance(payload, dict) and properties.keys().isdisjoint(payload):
            properties |= payload
        elif payload is not None:
            properties["payload"] = payload
        is_placed = position[0] is not None and position[0] == position[0]
        geometry = {"type": "Point", "coordinates": position} if is_placed else None
        identity = {} if ids[row] is None else {"id": ids[row]}
        yield {"type": "Feature", **identity, "geometry": geometry, "properties": properties}


def to_sparse(pairs: "Pairs", shape: tuple[int, int] | None) -> Any:
    first, second, distances = pairs
    if first.dtype == object or second.dtype == object:
        raise InvalidInputError("string ids cannot number the rows and columns of a sparse array")
    least = 1 + int(first.max(initial=-1)), 1 + int(second.max(initial=-1))
    if shape and (shape[0] < least[0] or shape[1] < least[1]):
        raise InvalidInputError(f"the ids need a shape of at least {least}, not {shape}")
    size = max(least)
    return require("scipy.sparse", "scipy").coo_array((distances, (first, second)), shape or (size, size))


def json_values(column: Any) -> list[Any]:
    """Return a field's values as JSON has them: times as ISO 8601 text, and None for what is missing."""
    values = np.asanyarray(column)
    if values.dtype.kind in "fM":
        values = np.where(
            np.ma.filled(values == values, False), values.astype(str if values.dtype.kind == "M" else float), None
        )
    return list(values.tolist())


def _axes_of(batch: "Batch") -> tuple[str, ...]:
    return batch.heading.axes if batch.heading else tuple(axis_names(np.shape(batch.points)[1], "euclidean"))


def _has_payloads(batch: "Batch") -> bool:
    return batch.heading.has_payloads if batch.heading else batch.payloads is not None


def _to_arrow(values: "Array") -> Any:
    pa = import_module("pyarrow")
    if values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in "hm":
        values = values.astype("datetime64[s]")
    if values.dtype == "datetime64[D]" and (abs(values.view(np.int64)) >= 2**31).any():  # NaT stays negative
        raise InvalidInputError("a date is more than five million years away, which Arrow cannot hold")
    return pa.array(values, pa.string() if values.dtype.kind in "OU" else None, from_pandas=True)
