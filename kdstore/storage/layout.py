"""A store's fixed settings, and the sizes and offsets of its pages that follow from them.

A page is a msgpack array of `bin 32` fields: the head, the page's own arrays, and filler.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np

OS_PAGE = 4096
LMDB_HEADER = 16
BIN_HEADER = 5
HEAD_AT = 8
# With LMDB's header before it, a page's first array starts on a cache line.
BODY_AT = 48
ENTRY_BYTES = 56
MAX_FANOUT = 64
MAX_HEIGHT = 126
# A longer payload lies apart from its record block.
INLINE_PAYLOAD_BYTES = 512

_TREE_PAGE_OVERHEAD = BODY_AT + 3 * BIN_HEADER


def _derived() -> Any:
    return field(init=False, repr=False, compare=False)


@dataclass(frozen=True)
class Layout:
    # The largest coordinate: beyond it, a sum of squares could overflow.
    magnitude_limit: ClassVar[float] = 1e150

    dim: int
    dtype: np.dtype[Any]
    metric: str | float
    # Tests lower this limit on the rows or children of a page, to get deep trees from few points.
    page_entries: int = 2**15

    # The rest follow from those.
    is_geo: bool = _derived()
    # Coordinates that the tree keeps for a point. On the globe, its unit vector follows it.
    tree_dim: int = _derived()
    tree_dtype: np.dtype[Any] = _derived()  # noqa: RUF009
    tree_point_bytes: int = _derived()
    point_bytes: int = _derived()
    page_bytes: int = _derived()
    fanout: int = _derived()

    def __post_init__(self) -> None:
        derive = partial(object.__setattr__, self)
        derive("is_geo", self.metric == "geo")
        derive("tree_dim", 5 if self.is_geo else self.dim)
        derive("tree_dtype", np.dtype(np.float64) if self.is_geo else self.dtype)
        derive("tree_point_bytes", self.tree_dim * self.tree_dtype.itemsize)
        derive("point_bytes", self.dim * self.dtype.itemsize)
        needed = max(32 * self._row_bytes(labelled=True), 16 * self._child_bytes)
        derive("page_bytes", -(-(needed + _TREE_PAGE_OVERHEAD + LMDB_HEADER) // OS_PAGE) * OS_PAGE - LMDB_HEADER)
        children = (self.page_bytes - _TREE_PAGE_OVERHEAD) // self._child_bytes
        derive("fanout", min(children, MAX_FANOUT, self.page_entries))

    def leaf_capacity(self, labelled: bool = False) -> int:
        fits = (self.page_bytes - _TREE_PAGE_OVERHEAD) // self._row_bytes(labelled)
        return min(fits // 8 * 8, self.page_entries)

    def leaf_fill(self, labelled: bool) -> int:
        """Rows in a newly built leaf, which leaves room for some inserts."""
        capacity = self.leaf_capacity(labelled)
        return capacity - max(1, capacity // 15)

    def _row_bytes(self, labelled: bool) -> int:
        return self.tree_point_bytes + 8 + 4 * labelled

    @property
    def _child_bytes(self) -> int:
        return 2 * self.tree_point_bytes + ENTRY_BYTES
