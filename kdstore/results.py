"""Defines the plain values that go into and come out of a store."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from kdstore.lazy import import_module

Array = NDArray[Any]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Label = int | str


class Heading(NamedTuple):
    """Says which columns a table of a store's records has, whichever records it holds."""

    axes: tuple[str, ...]
    label_type: type | None
    has_payloads: bool


class Origin(NamedTuple):
    """Describes the file that a batch was read from."""

    name: str
    tolerance: float | None  # the share of a step by which a store of int32 may move its points; None for any
    grid: tuple[tuple[float, ...], ...]  # its own scales and offsets, if it has them
    crs: str | None


@dataclass(frozen=True, eq=False)
class Packed(Sequence[bytes]):
    """Holds payloads that a file's reader has packed: row i has `data[offsets[i]:offsets[i + 1]]`, as msgpack."""

    data: Array
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(rows := range(len(self))[index], range):
            return Packed(self.data, self.offsets[rows.start : rows.stop + 1])
        return self.data[self.offsets[rows] : self.offsets[rows + 1]].tobytes()

    def __iter__(self) -> Iterator[bytes]:
        data = self.joined.tobytes()
        return (data[start:stop] for start, stop in pairwise((self.offsets - self.offsets[0]).tolist()))

    @property
    def joined(self) -> Array:
        return self.data[self.offsets[0] : self.offsets[-1]]


@dataclass(frozen=True, eq=False)
class Batch:
    """Holds records as columns. When read, `labels` and `payloads` are lists with None where absent.

    `fields` maps each field's name to its column.
    """

    points: Any
    ids: Any = None
    labels: Any = None
    payloads: Any = None
    fields: Any = None
    heading: Heading | None = field(default=None, repr=False, kw_only=True)
    origin: Origin | None = field(default=None, repr=False, kw_only=True)

    def __len__(self) -> int:
        return len(self.points)

    def to_arrow(self) -> Any:
        """Return a `pyarrow.Table` of the id, each coordinate, the label, each field, and the payload as JSON."""
        return import_module("pyarrow").table(import_module("kdstore.tables").arrow_columns(self))

    def to_pandas(self) -> Any:
        """Return a data frame with the columns of `to_arrow`. Its payloads are the values themselves."""
        return import_module("kdstore.tables").to_pandas(self)

    def to_geojson(self) -> Any:
        """Return a GeoJSON FeatureCollection, as a dict that `json.dumps` can write."""
        return import_module("kdstore.tables").to_geojson(self)


class Neighbors(NamedTuple):
    """Holds distances and the ids that they belong to."""

    distances: Floats
    ids: Array


@dataclass(frozen=True, eq=False)
class Groups(Sequence[Any]):
    """Holds the answers to many queries: query i owns `ids[offsets[i]:offsets[i + 1]]`."""

    ids: Array
    offsets: Ints
    distances: Floats | None = None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[query] for query in chosen]
        hits = slice(self.offsets[chosen], self.offsets[chosen + 1])
        if self.distances is None:
            return self.ids[hits]
        return Neighbors(self.distances[hits], self.ids[hits])


class Progress(NamedTuple):
    """Tells how far a long call has come. `done` and `total` count records within the stage."""

    stage: str
    done: int
    total: int | None


OnProgress = Callable[[Progress], object]


def ignore_progress(progress: Progress) -> None:
    pass


class Fault(NamedTuple):
    """Describes something that `check` found wrong. `page` is a tree page's number, where one is to blame."""

    page: int | None
    problem: str

    def __str__(self) -> str:
        return self.problem


class Cells(NamedTuple):
    """Describes subtrees as tight boxes: `lo` and `hi` are `(n, dim)`, `counts` the records in each."""

    lo: Floats
    hi: Floats
    counts: Ints


class Grid(NamedTuple):
    """Holds how many records each cell of a grid has, and their mean point, which is NaN in an empty cell."""

    counts: Ints
    centroids: Floats


class Neighborhoods(NamedTuple):
    """Holds some records' ids, and a row of neighbours for each. If asked, also the coordinates of both."""

    ids: Array
    neighbors: Neighbors
    points: Floats | None  # the neighbours', of shape (n, k, dim)
    centres: Floats | None  # the records' own


class Pairs(NamedTuple):
    """Holds pairs of ids, and the distance of each."""

    first: Array
    second: Array
    distances: Floats

    def to_sparse(self, shape: tuple[int, int] | None = None) -> Any:
        """Return a SciPy `coo_array` with each distance at (first, second). It is square, unless given a shape."""
        return import_module("kdstore.tables").to_sparse(self, shape)


class Clusters(NamedTuple):
    """Holds each record's cluster, numbered from 0 in the order of their least ids, or -1 for noise."""

    ids: Array
    labels: Ints
