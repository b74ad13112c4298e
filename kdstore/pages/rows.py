"""Records in bulk, as they pass between callers, the record table, the tree and spill files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdstore.records.blocks import Records, take_records
from kdstore.results import Array, Ints


@dataclass(slots=True)
class Rows:
    points: Array  # for the tree, with all of its columns
    ids: Ints
    labels: Array | None = None  # int32 codes, 0 where there is none
    offsets: Ints | None = None  # row i's payload is payloads[offsets[i]:offsets[i + 1]], empty where there is none
    payloads: Array | None = None

    @staticmethod
    def blank(count: int, dim: int, dtype: np.dtype[Any], has_labels: bool, payload_bytes: int = 0) -> "Rows":
        rows = Rows(np.empty((count, dim), dtype), np.empty(count, np.int64))
        if has_labels:
            rows.labels = np.zeros(count, np.int32)
        if payload_bytes:
            rows.offsets, rows.payloads = np.zeros(count + 1, np.int64), np.empty(payload_bytes, np.uint8)
        return rows

    @staticmethod
    def join(parts: "Sequence[Rows]") -> "Rows":
        if len(parts) == 1:
            return parts[0]
        rows = Rows(np.concatenate([part.points for part in parts]), np.concatenate([part.ids for part in parts]))
        if any(part.labels is not None for part in parts):
            rows.labels = np.concatenate([part.codes() for part in parts])
        if payloads := [part.payload_bytes() for part in parts if part.offsets is not None]:
            rows.offsets = offsets_of(np.concatenate([part.payload_sizes() for part in parts]))
            rows.payloads = np.concatenate(payloads)
        return rows

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Rows":
        start, stop, _ = part.indices(len(self))
        labels = None if self.labels is None else self.labels[part]
        offsets = None if self.offsets is None else self.offsets[start : stop + 1]
        return Rows(self.points[part], self.ids[part], labels, offsets, self.payloads)

    def take(self, chosen: Ints) -> "Rows":
        if self.offsets is None:
            labels = None if self.labels is None else self.labels.take(chosen)
            return Rows(self.points.take(chosen, axis=0), self.ids.take(chosen), labels)
        size = max(1, int(self.payload_sizes().take(chosen).sum()))
        rows = Rows.blank(len(chosen), self.points.shape[1], self.points.dtype, self.labels is not None, size)
        point_bytes = self.points.shape[1] * self.points.itemsize
        take_records(point_bytes, self.for_kernel(), chosen, len(chosen), rows.for_kernel(count=0))
        return rows

    def sorted(self) -> "Rows":
        return self if is_ascending(self.ids) else self.take(self.ids.argsort())

    def codes(self) -> Array:
        return np.zeros(len(self), np.int32) if self.labels is None else self.labels

    def payload_sizes(self) -> Ints:
        return np.zeros(len(self), np.int64) if self.offsets is None else np.diff(self.offsets)

    def payload_bytes(self) -> Array:
        if self.offsets is None or self.payloads is None:
            return np.empty(0, np.uint8)
        return self.payloads[self.offsets[0] : self.offsets[-1]]

    @property
    def nbytes(self) -> int:
        optional = 4 * (self.labels is not None) + 8 * (self.offsets is not None)
        return self.points.nbytes + (8 + optional) * len(self) + len(self.payload_bytes())

    def for_kernel(self, count: int | None = None) -> Records:
        records = Records(count=len(self) if count is None else count, points=self.points, ids=self.ids)
        if self.labels is not None:
            records.set(has_labels=True, labels=self.labels)
        if self.offsets is not None:
            records.set(has_payloads=True, offsets=self.offsets, payloads=self.payloads)
        return records


def offsets_of(sizes: Ints | list[int]) -> Ints:
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def is_ascending(ids: Ints) -> bool:
    return len(ids) < 2 or bool((ids[1:] > ids[:-1]).all())


def repeats_in(ordered: Ints) -> Ints:
    """Each value of a sorted array that equals the one before."""
    return ordered[1:][np.flatnonzero(ordered[1:] == ordered[:-1])]


def absent_from(ordered: Ints, values: Ints) -> Ints:
    """The places of the values that a sorted array, which must not be empty, lacks."""
    return np.flatnonzero(ordered.take(ordered.searchsorted(values), mode="clip") != values)


def in_chunks(parts: Iterable[Rows], size: int) -> Iterator[Rows]:
    """Join small parts into chunks of `size` bytes or a little more."""
    held: list[Rows] = []
    held_bytes = 0
    for part in parts:
        if len(part):
            held.append(part)
            held_bytes += part.nbytes + 500
        if held_bytes >= size:
            chunk, held, held_bytes = Rows.join(held), [], 0
            yield chunk
            del chunk
    if held:
        yield Rows.join(held)
