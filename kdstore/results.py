"""Defines the plain values that go into and come out of a store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Label = int | str


@dataclass(frozen=True, eq=False)
class Batch:
    """Holds records as columns. When read, `labels` and `payloads` are lists with None where absent."""

    points: Any
    ids: Any = None
    labels: Any = None
    payloads: Any = None

    def __len__(self) -> int:
        return len(self.points)


class Neighbors(NamedTuple):
    """Holds distances and the ids that they belong to."""

    distances: Floats
    ids: Ints


@dataclass(frozen=True, eq=False)
class Groups(Sequence[Any]):
    """Holds the answers to many queries: query i owns `ids[offsets[i]:offsets[i + 1]]`."""

    ids: Ints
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
