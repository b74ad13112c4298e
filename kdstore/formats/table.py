"""Defines what every file format is first turned into: named columns, a chunk of rows at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kdstore.results import Array
from kdstore.storage.layout import Layout

FileColumn = list[Any] | Array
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
    round: bool = False  # whether a store of int32 may move points that are not on its grid
    store_layout: Layout | None = None  # of a store that exists, whose grid may limit the coordinates
    for_join: bool = False  # columns are kept as they are, and a missing coordinate is NaN


class RowFault(NamedTuple):
    """Says why a row cannot be used. `row` is its number in the file."""

    row: int
    problem: str
    column: str | None = None


@dataclass(frozen=True)
class Chunk:
    """Holds some rows of a table. Columns are fetched on demand, as decoding one may be dear."""

    rows: Sequence[int]
    column: Callable[[int], FileColumn]
    matrix: Array | None = None  # every column at once, where that is how the file holds them
    payloads: list[Any] | None = None  # whole payloads, where the file has them and they are wanted
    faults: Sequence[RowFault] = ()  # rows that could not be split into columns
    share: float | None = None  # how much of the file has been read
    arrow: Callable[[int], Any] | None = None  # a column as Arrow's, where that is how the file holds it

    def typed(self, column: int) -> Any:
        """Return a column with the file's own type."""
        return (self.arrow or self.column)(column)


@dataclass(frozen=True)
class Table:
    """Presents an open file as columns. `defaults` holds the options that the format itself settles."""

    names: list[str]
    chunks: Iterator[Chunk]
    unit: str = "row"
    total: int | None = None
    named: bool = True
    text: bool = False  # every field is a str
    keeps_dtype: bool = False
    grids: Mapping[str, tuple[float, float]] | None = None  # the scale and offset of columns that are stored as int32
    has_positions: bool = False  # its longitude and latitude are x and y where the store is not geo
    defaults: ReadOptions = ReadOptions()
    notes: Sequence[str] = ()
    derived: Sequence[str] = ()  # columns that only repeat others, for people to read
    payloads_hold_columns: bool = False  # a whole payload has a key for each column


TEXT_OPTIONS = ("delimiter", "decimal", "header", "quotes", "skip_lines", "encoding")


def numbered(width: int) -> list[str]:
    """Make names for columns that have none."""
    return [str(number) for number in range(1, width + 1)]


def chunk_rows(width: int) -> int:
    """Choose how many rows a chunk has: enough to hide the cost of a call, few enough to keep memory small."""
    return max(1, min(1 << 16, (1 << 19) // max(width, 1)))
