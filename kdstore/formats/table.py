"""Defines what every file format is first turned into: named columns of Arrow's, a chunk of rows at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from kdstore import budget
from kdstore.inputs.sequences import as_arrow
from kdstore.lazy import DeferredModule
from kdstore.results import Array, Ints
from kdstore.storage.layout import Layout

pa: Any = DeferredModule("pyarrow")
pc: Any = DeferredModule("pyarrow.compute")

MOST_ROWS = 1 << 16  # in a batch; also how many the types are inferred from
Column = Any
"""An array of Arrow's."""
ColumnName = str | int
"""A column's name, or its number counted from 1."""


@dataclass(frozen=True)
class ReadOptions:
    """Says how to read a file. None means that the file decides."""

    coords: str | Sequence[ColumnName] | None = None
    id: ColumnName | None = None
    label: ColumnName | None = None
    payload: str | Sequence[ColumnName] | None = None
    metric: str | float | None = None
    dtype: str | None = None
    dim: int | None = None
    label_type: str | None = None
    file_type: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    quotes: bool | None = None
    skip_lines: int = 0
    encoding: str = "utf-8-sig"
    skip_bad_rows: bool = False
    fields: str | Sequence[ColumnName] | Mapping[Any, Any] | None = None
    id_type: str | None = None
    store_fields: Mapping[str, str] | None = None  # of a store that exists; columns of those names fill them
    boxsize: Any = None
    scale: Any = None
    offset: Any = None
    crs: Any = None
    layer: str | None = None
    memory: Any = budget.DEFAULT_MEMORY  # bytes, once the file is open
    round: bool = False  # whether a store of int32 may move points that are not on its grid
    store_layout: Layout | None = None  # of a store that exists, whose grid may limit the coordinates
    are_queries: bool = False  # every row counts, and is numbered
    for_join: bool = False  # columns are kept as they are, and a missing coordinate is NaN


class RowFault(NamedTuple):
    """Says why a row cannot be used. `row` is its number in the file."""

    row: int
    problem: str
    column: str | None = None


@dataclass(frozen=True)
class Chunk:
    """Holds some rows of a table. Columns are fetched on demand, as decoding one may be dear."""

    rows: Ints  # their numbers in the file
    column: Callable[[int], Column]
    matrix: Array | None = None  # every column at once, where that is how the file holds them
    payloads: "Callable[[Chunk], list[Any]] | None" = None  # makes whole payloads of some of its rows
    faults: Sequence[RowFault] = ()  # rows that could not be split into columns
    share: float | None = None  # how much of the file has been read

    @staticmethod
    def of(batch: Any, rows: Ints, **rest: Any) -> "Chunk":
        return Chunk(rows, cache(lambda at: as_arrow(batch.column(at))), **rest)

    def take(self, some: slice | Ints) -> "Chunk":
        return replace(
            self,
            rows=self.rows[some],
            column=cache(lambda at: self.column(at)[some] if isinstance(some, slice) else self.column(at).take(some)),
            matrix=None if self.matrix is None else self.matrix[some],
        )

    def pieces(self, rows: int) -> Iterator["Chunk"]:
        """Cut it into chunks of so many rows, each with the faults up to its last row."""
        whole, faults = replace(self, column=cache(self.column)), self.faults
        for start in range(0, max(1, len(self.rows)), rows):
            end = self.rows[start + rows] if start + rows < len(self.rows) else np.inf
            share = self.share if end == np.inf else None
            yield replace(
                whole.take(slice(start, start + rows)), faults=[each for each in faults if each.row < end], share=share
            )
            faults = [each for each in faults if each.row >= end]


class Omission(NamedTuple):
    """Tells which rows are no points, by one column. They are left out unless that column is kept."""

    column: int
    test: Callable[[Array], Any]
    reason: str


@dataclass(frozen=True)
class Table:
    """Presents an open file as columns. `defaults` holds the options that the format itself settles."""

    names: list[str]
    chunks: Iterator[Chunk]
    unit: str = "row"
    total: int | None = None
    named: bool = True
    text: bool = False  # every cell is
    keeps_dtype: bool = False
    grids: Mapping[str, tuple[float, float]] | None = None  # the scale and offset of columns that are stored as int32
    position: Sequence[int] = ()  # the columns of a position that the format defines: x or longitude, y, and z
    crs: str | None = None  # of that position
    units: Mapping[int, str] = field(default_factory=dict)
    omission: Omission | None = None
    defaults: ReadOptions = ReadOptions()
    notes: list[str] = field(default_factory=list)  # a reader may add to them as it goes
    derived: Sequence[str] = ()  # columns that repeat others or only serve the format, and have no role by default
    payloads_hold_columns: bool = False  # a whole payload has a key for each column
    reads_ahead: bool = False  # making a chunk is slow, needs no GIL, and may happen on any thread
    drops_nulls: bool = False  # a payload has no key for a missing value


def numbered(width: int) -> list[str]:
    """Make names for columns that have none."""
    return [str(number) for number in range(1, width + 1)]


def chunk_rows(memory: int, row_bytes: int, most: int = MOST_ROWS) -> int:
    """Choose how many rows to read at once."""
    return max(1, min(most, budget.FILE_PIECE.of(memory) // max(row_bytes, 1)))


def chunks_of(batches: Iterable[Any], schema: Any) -> Iterator[Chunk]:
    """Number the rows of Arrow's batches. If there are none, an empty chunk still tells the types."""
    done = 0
    for batch in filter(len, batches):
        yield Chunk.of(batch, np.arange(done, done := done + len(batch)) + 1)
    if not done:
        yield Chunk.of(schema.empty_table(), np.arange(0))
