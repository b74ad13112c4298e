"""A store's fixed settings and its schema, and the sizes of its pages that follow from them.

A page is a msgpack array of `bin 32` fields: the head, the page's own arrays, and filler.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from kdstore.space import Space, space_of

OS_PAGE = 4096
LMDB_HEADER = 16
BIN_HEADER = 5
HEAD_AT = 8
# With LMDB's header before it, a page's first array starts on a cache line.
BODY_AT = 48
ID_BYTES = 8
ENTRY_BYTES = 56
MAX_FANOUT = 64
MAX_HEIGHT = 126
MAX_COLUMNS = 7  # a page's head has a bit for each
# A longer payload overflows from its record block to a key of its own.
INLINE_PAYLOAD_BYTES = 512

# A page grows until it has room for so many rows, and for so many children.
_LEAST_ROWS, _LEAST_CHILDREN = 32, 16
_CAPACITY_STEP = 8  # rows, so that each axis of a leaf starts on a whole word
_ROWS_A_SPARE_ROW = 15  # in a new leaf, so that the first inserts do not split it


class Column(NamedTuple):
    """A typed value that a record may have beside its id, point and payload. Zero bytes stand for none."""

    place: int  # in the schema, and among the bits with which a page says which columns it has
    name: str  # of one value; `Batch` has the plural
    kind: str  # chooses the code that checks, encodes and decodes its values
    dtype: np.dtype[Any]  # as stored
    is_summarised: bool = False  # whether branches know which values lie below; true of one column, of int32 codes


LABELS = Column(0, "label", "labels", np.dtype(np.int32), is_summarised=True)


def bytes_of(columns: Iterable[Column]) -> int:
    """Return what a row takes in these columns."""
    return sum(column.dtype.itemsize for column in columns)


def _derived() -> Any:
    return field(init=False, repr=False, compare=False)


@dataclass(frozen=True)
class Layout:
    schema: ClassVar[tuple[Column, ...]] = (LABELS,)

    dim: int
    dtype: np.dtype[Any]
    metric: str | float
    # Tests lower this limit on the rows or children of a page, to get deep trees from few points.
    page_entries: int = 2**15

    # The rest follow from those.
    space: Space = _derived()  # noqa: RUF009
    # The coordinates that the tree keeps for a point: its own, and then those that its space embeds.
    tree_dim: int = _derived()
    tree_dtype: np.dtype[Any] = _derived()  # noqa: RUF009
    tree_point_bytes: int = _derived()
    point_bytes: int = _derived()
    page_bytes: int = _derived()
    fanout: int = _derived()

    def __post_init__(self) -> None:
        derive = partial(object.__setattr__, self)
        derive("space", space_of(self.metric, self.dim, self.dtype))
        derive("tree_dim", self.dim + self.space.embedded)
        derive("tree_dtype", np.dtype(self.space.scalar))
        derive("tree_point_bytes", self.tree_dim * self.tree_dtype.itemsize)
        derive("point_bytes", self.dim * self.dtype.itemsize)
        child_bytes = 2 * self.tree_point_bytes + ENTRY_BYTES
        needed = max(_LEAST_ROWS * self.row_bytes(self.schema), _LEAST_CHILDREN * child_bytes)
        derive("page_bytes", -(-(needed + self._overhead + LMDB_HEADER) // OS_PAGE) * OS_PAGE - LMDB_HEADER)
        derive("fanout", min((self.page_bytes - self._overhead) // child_bytes, MAX_FANOUT, self.page_entries))

    def row_bytes(self, columns: Iterable[Column] = ()) -> int:
        """Return what a record takes in a leaf that has these columns."""
        return self.tree_point_bytes + ID_BYTES + bytes_of(columns)

    def leaf_capacity(self, columns: Iterable[Column] = ()) -> int:
        fits = (self.page_bytes - self._overhead) // self.row_bytes(columns)
        return min(fits - fits % _CAPACITY_STEP, self.page_entries)

    def leaf_fill(self, columns: Iterable[Column]) -> int:
        """Return the number of rows in a newly built leaf."""
        capacity = self.leaf_capacity(columns)
        return capacity - max(1, capacity // _ROWS_A_SPARE_ROW)

    @property
    def _overhead(self) -> int:
        """Return a leaf's head, and the headers of its ids, columns and filler."""
        return BODY_AT + (2 + len(self.schema)) * BIN_HEADER
