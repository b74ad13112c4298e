"""Records in bulk, as they pass between callers, the record table, the tree and spill files. It needs no Numba."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kdstore import budget, pages
from kdstore.jit.structs import Bytes, Int64s, Struct
from kdstore.results import Array, Ints
from kdstore.storage.layout import MAX_COLUMNS, Column

_MANY_ROWS = 2**15
_COLUMN_FIELDS = [f"column_{place}" for place in range(MAX_COLUMNS)]
_ColumnPointers: Any = type(
    "ColumnPointers", (Struct,), {"__module__": __name__, "__annotations__": dict.fromkeys(_COLUMN_FIELDS, Bytes)}
)


class RowsView(_ColumnPointers):  # type: ignore[misc]
    """`Rows`, for kernels. It begins with a pointer for each column: see `values_of`. Kernels append at `count`."""

    count: int
    points: Bytes
    ids: Int64s
    columns: int  # a bit for each that is there
    has_payloads: bool
    offsets: Int64s
    payloads: Bytes


@dataclass(slots=True)
class Rows:
    points: Array  # for the tree, with all of its coordinates
    ids: Ints
    columns: dict[Column, Array] = field(default_factory=dict)  # one that no row has a value in may be left out
    offsets: Ints | None = None  # row i's payload is payloads[offsets[i]:offsets[i + 1]], empty where there is none
    payloads: Array | None = None

    @staticmethod
    def blank(count: int, dim: int, dtype: np.dtype[Any], columns: Iterable[Column], payload_bytes: int = 0) -> "Rows":
        rows = Rows(np.empty((count, dim), dtype), np.empty(count, np.int64), {})
        for column in columns:
            rows.columns[column] = np.zeros(count, column.dtype)
        if payload_bytes:
            rows.offsets, rows.payloads = np.zeros(count + 1, np.int64), np.empty(payload_bytes, np.uint8)
        return rows

    @staticmethod
    def join(parts: "Sequence[Rows]") -> "Rows":
        if len(parts) == 1:
            return parts[0]
        rows = Rows(np.concatenate([part.points for part in parts]), np.concatenate([part.ids for part in parts]))
        for column in {column for part in parts for column in part.columns}:
            rows.columns[column] = np.concatenate([part.column(column) for part in parts])
        if payloads := [part.payload_bytes() for part in parts if part.offsets is not None]:
            rows.offsets = offsets_of(np.concatenate([part.payload_sizes() for part in parts]))
            rows.payloads = np.concatenate(payloads)
        return rows

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Rows":
        start, stop, _ = part.indices(len(self.ids))
        columns = {column: values[part] for column, values in self.columns.items()} if self.columns else {}
        offsets = None if self.offsets is None else self.offsets[start : stop + 1]
        return Rows(self.points[part], self.ids[part], columns, offsets, self.payloads)

    def take(self, chosen: Ints) -> "Rows":
        """Return the rows at these places, none of which is negative."""
        take = _take_many if len(chosen) >= _MANY_ROWS else _take
        columns = {column: take(values, chosen) for column, values in self.columns.items()}
        rows = Rows(take(self.points, chosen), take(self.ids, chosen), columns)
        if self.offsets is not None:
            rows.offsets, starts = np.empty(len(chosen) + 1, np.int64), np.empty_like(chosen, np.int64)
            pages.gather.measure_ranges(self.offsets, chosen, len(chosen), starts, rows.offsets)
            rows.payloads = np.empty(rows.offsets[-1], np.uint8)
            pages.gather.gather_ranges(rows.payloads, rows.offsets, self.payloads, starts, len(chosen))
        return rows

    def sorted(self) -> "Rows":
        return self if is_ascending(self.ids) else self.take(self.ids.argsort())

    def column(self, column: Column) -> Array:
        """Return a column's values, which are zeros if it was left out."""
        values = self.columns.get(column)
        return np.zeros(len(self), column.dtype) if values is None else values

    def columns_differ(self, other: "Rows") -> Array:
        """Return whether each row differs from the other's in some column, bit by bit."""
        differs = np.zeros(len(self), bool)
        for column in self.columns | other.columns:
            size = column.dtype.itemsize
            bits = f"u{size}" if size in (1, 2, 4, 8) else f"S{size}"
            differs |= self.column(column).view(bits) != other.column(column).view(bits)
        return differs

    def payload_sizes(self) -> Ints:
        return np.zeros(len(self), np.int64) if self.offsets is None else np.diff(self.offsets)

    def payload_bytes(self) -> Array:
        if self.offsets is None or self.payloads is None:
            return np.empty(0, np.uint8)
        return self.payloads[self.offsets[0] : self.offsets[-1]]

    @property
    def nbytes(self) -> int:
        size = self.points.nbytes + self.ids.nbytes + sum(values.nbytes for values in self.columns.values())
        return size if self.offsets is None else size + self.offsets[1:].nbytes + len(self.payload_bytes())

    def view(self, count: int | None = None, kind: Any = RowsView) -> Any:
        """Return the rows for a kernel, as a `RowsView` or a subclass. It keeps their arrays alive."""
        view = kind()
        view.count, view.points, view.ids = len(self.ids) if count is None else count, self.points, self.ids
        for column, values in self.columns.items():
            setattr(view, _COLUMN_FIELDS[column.place], values)
            view.columns |= 1 << column.place
        if self.offsets is not None:
            view.set(has_payloads=True, offsets=self.offsets, payloads=self.payloads)
        return view


def _take(values: Array, chosen: Ints) -> Array:
    return values.take(chosen, axis=0)


def _take_many(values: Array, chosen: Ints) -> Array:
    """Do what `take` does, without waiting for memory at each row."""
    taken, values = np.empty((len(chosen), *values.shape[1:]), values.dtype), np.ascontiguousarray(values)
    if taken.size:
        pages.gather.gather_far(
            taken.view(np.uint8), values.view(np.uint8), taken.nbytes // len(chosen), chosen, len(chosen)
        )
    return taken


def offsets_of(sizes: Ints | list[int]) -> Ints:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def is_ascending(ids: Ints) -> bool:
    return len(ids) < 2 or bool((ids[1:] > ids[:-1]).all())


def sorted_once(ids: Ints) -> Ints:
    if is_ascending(ids):
        return ids
    ordered = np.sort(ids)
    return ordered.compress(np.append(ordered[1:] != ordered[:-1], True))


def repeats_in(ordered: Ints) -> Ints:
    """Return each value of a sorted array that equals the one before."""
    return ordered[1:][np.flatnonzero(ordered[1:] == ordered[:-1])]


def absent_from(ordered: Ints, values: Ints) -> Ints:
    """Return the places of the values that a sorted array, which must not be empty, lacks."""
    return np.flatnonzero(ordered.take(ordered.searchsorted(values), mode="clip") != values)


def in_chunks(parts: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Join small parts into chunks of `size` bytes or a little more."""
    held: list[Rows] = []
    held_bytes = 0
    for part in parts:
        if len(part):
            held.append(part)
            held_bytes += part.nbytes + budget.BATCH_OVERHEAD_BYTES
        if held_bytes >= size:
            chunk, held, held_bytes = Rows.join(held), [], 0
            yield chunk
            del chunk
    if held:
        yield Rows.join(held)
