"""Arranges records and answers as columns of output."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from kdstore.axes import axis_names
from kdstore.results import Array, Batch
from kdstore.text import to_json

Columns = dict[str, Array]
"""`point` is `(n, dim)`; `label` and `payload` (JSON text) hold objects. Absent values are None or masked."""


class Shape(NamedTuple):
    """Says which columns a store's records need. A stream must know that before its first row."""

    axes: list[str]
    dtype: str
    metric: str | float
    label_type: str | None
    payloads: bool

    @classmethod
    def of(cls, info: Mapping[str, Any], payloads: bool) -> Self:
        axes = list(axis_names(info["dim"], info["metric"]))
        return cls(axes, info["dtype"], info["metric"], info["label_type"], payloads and info["has_payloads"])

    def no_records(self) -> Batch:
        return Batch(np.empty((0, len(self.axes)), self.dtype), np.empty(0, np.int64), [], [])


def record_columns(batch: Batch, shape: Shape) -> Columns:
    columns = {"id": batch.ids, "point": batch.points}
    if shape.label_type:
        columns["label"] = np.array(batch.labels, object)
    if shape.payloads:
        columns["payload"] = np.array([None if p is None else to_json(p) for p in batch.payloads], object)
    return columns
