"""A store's fixed settings and its schema, and the sizes of its pages that follow from them.

A page is a msgpack array of `bin 32` parts: the head, the page's own arrays, and filler. In a store with fields, that
is only the *core* of a tree page. Its *tail* follows, and is read only by those who want the fields.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from kdstore.lazy import derived
from kdstore.space import PerAxis, Space, space_of
from kdstore.storage.fields import Field, FieldRow, field_row

OS_PAGE = 4096
LMDB_HEADER = 16
BIN_HEADER = 5
HEAD_AT = 8
# With LMDB's header before it, a page's first array starts on a cache line.
BODY_AT = 48
ID_BYTES, NARROW_ID_BYTES = 8, 4
MAX_NARROW_ID = 2**32 - 1
ENTRY_BYTES = 56
MAX_DIM = 4096
PER_AXIS = "boxsize", "scale", "offset"  # the settings that have a number for each axis
MAX_FANOUT = 64
MAX_HEIGHT = 126
MAX_COLUMNS = 6  # a page's head has a bit for each
NARROW_IDS = 1 << MAX_COLUMNS  # and then this one
# Packed points lie in groups of so many. Each axis of a group begins with its least value and its width.
GROUP_ROWS, GROUP_HEAD_BYTES = 32, 5
TAIL_BODY_AT = 16  # after the tail's msgpack header and its checksum
# A longer payload overflows from its record block to a key of its own.
INLINE_PAYLOAD_BYTES = 512

# A page grows until it has room for so many rows, and for so many children.
_LEAST_ROWS, _LEAST_CHILDREN = 32, 16
_CAPACITY_STEP = 8  # rows, so that each axis of a leaf starts on a whole word
_ROWS_A_SPARE_ROW = 15  # in a new leaf, so that the first inserts do not split it
_MOST_SPARE_ROWS = 8  # in a store that is meant to be small
# A core shrinks, in steps, by up to this share if that saves a page of the system's.
_MOST_SHRINKING, _CORE_STEP = 0.25, 64
_VECTOR = 16  # keys are read so many at a time, which may reach past the last


class Column(NamedTuple):
    """A typed value that a record may have beside its id, point and payload. Zero bytes stand for none."""

    place: int  # in the schema, and among the bits with which a page says which columns it has
    name: str  # of one value; `Batch` has the plural
    kind: str  # chooses the code that checks, encodes and decodes its values
    dtype: np.dtype[Any]  # as stored
    is_summarised: bool = False  # whether branches know which values lie below; true of one column, of int32 codes
    is_in_tail: bool = False  # true of the field rows, which come last


LABELS = Column(0, "label", "labels", np.dtype(np.int32), is_summarised=True)
CORE_COLUMNS = (LABELS,)


def bytes_of(columns: Iterable[Column]) -> int:
    """Return what a row takes in these columns."""
    return sum(column.dtype.itemsize for column in columns)


@dataclass(frozen=True)
class Layout:
    dim: int
    dtype: np.dtype[Any]
    metric: str | float
    # Tests lower this limit on the rows or children of a page, to get deep trees from few points.
    page_entries: int = 2**15
    fields: tuple[Field, ...] = ()
    id_type: str = "int"
    boxsize: PerAxis = ()
    scale: PerAxis = ()
    offset: PerAxis = ()
    crs: str | None = None

    # The rest follow from those.
    space: Space = derived()  # noqa: RUF009
    plain_space: Space = derived()  # noqa: RUF009  It is for kernels that measure nothing.
    is_packed: bool = derived()  # whether blocks pack their points, and leaves may have narrow ids
    has_string_ids: bool = derived()
    field_row: FieldRow = derived()  # noqa: RUF009
    field_column: Column = derived()  # noqa: RUF009
    schema: tuple[Column, ...] = derived()
    # The coordinates that the tree keeps for a point: its own, and then those that its space embeds.
    tree_dim: int = derived()
    tree_dtype: np.dtype[Any] = derived()  # noqa: RUF009
    tree_point_bytes: int = derived()
    point_bytes: int = derived()
    corner: int = derived()  # the numbers in a corner of a subtree's box: the coordinates, and room for a field row
    page_bytes: int = derived()
    core_bytes: int = derived()
    fanout: int = derived()

    def __post_init__(self) -> None:
        derive = partial(object.__setattr__, self)
        derive("space", space_of(self.metric, self.dim, self.dtype, self.boxsize, self.scale, self.offset))
        derive("plain_space", self.space.plain())
        derive("is_packed", self.space.is_scaled)
        derive("has_string_ids", self.id_type == "str")
        derive("field_row", field_row(self.fields))
        derive("field_column", Column(len(CORE_COLUMNS), "field", "fields", self.field_row.dtype, is_in_tail=True))
        derive("schema", (*CORE_COLUMNS, self.field_column) if self.fields else CORE_COLUMNS)
        derive("tree_dim", self.dim + self.space.embedded)
        derive("tree_dtype", np.dtype(self.space.scalar))
        derive("tree_point_bytes", self.tree_dim * self.tree_dtype.itemsize)
        derive("point_bytes", self.dim * self.dtype.itemsize)
        derive("corner", self.tree_dim + -(-self.field_row.size // self.tree_dtype.itemsize))
        child_bytes = 2 * self.tree_point_bytes + ENTRY_BYTES
        needed = self._overhead + max(_LEAST_ROWS * self.row_bytes(CORE_COLUMNS), _LEAST_CHILDREN * child_bytes)
        needed += GROUP_HEAD_BYTES * self.dim * self.is_packed

        def size_for(core: int) -> int:
            """Take up that size of core, and return the page's."""
            derive("core_bytes", core)
            derive("fanout", min((core - self._overhead) // child_bytes, MAX_FANOUT, self.page_entries))
            return _whole_pages(core + (self.tail_offsets()[-1] + _VECTOR * ID_BYTES if self.fields else 0))

        whole = _whole_pages(needed)
        least = max(needed, int(whole * (1 - _MOST_SHRINKING))) if self.fields else whole
        derive("page_bytes", size_for(min(range(whole, least - 1, -_CORE_STEP), key=size_for)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, tuple(getattr(self, name) for name in self.__match_args__)

    @property
    def settings(self) -> dict[str, Any]:
        """Return the options of `open` that describe the points. Those that the store lacks are None."""
        per_axis = {name: getattr(self, name) or None for name in PER_AXIS}
        return {"dim": self.dim, "dtype": self.dtype.name, "metric": self.metric, **per_axis, "crs": self.crs}

    def differs_only_in_fields(self, other: "Layout") -> bool:
        return self == replace(other, fields=self.fields)

    def row_bytes(self, columns: Iterable[Column] = ()) -> int:
        """Return what a record takes in a leaf that has these columns."""
        return self.tree_point_bytes + ID_BYTES + bytes_of(columns)

    def leaf_capacity(self, columns: Iterable[Column] = (), greatest_id: int = 0) -> int:
        row_bytes = self.row_bytes(each for each in columns if not each.is_in_tail)
        row_bytes -= (ID_BYTES - NARROW_ID_BYTES) * self.has_narrow_ids(greatest_id)
        fits = (self.core_bytes - self._overhead) // row_bytes
        return min(fits - fits % _CAPACITY_STEP, self.page_entries)

    def has_narrow_ids(self, greatest_id: int) -> bool:
        """Tell whether a new leaf with ids up to this one stores them as uint32."""
        return self.is_packed and greatest_id <= MAX_NARROW_ID

    def leaf_fill(self, columns: Iterable[Column], greatest_id: int = 0) -> int:
        """Return the number of rows in a newly built leaf."""
        capacity = self.leaf_capacity(columns, greatest_id)
        spare = max(1, capacity // _ROWS_A_SPARE_ROW)
        return capacity - (min(spare, _MOST_SPARE_ROWS) if self.is_packed else spare)

    @property
    def tail_rows(self) -> int:
        """Return the rows of a tail. A branch has one for each child's least keys, and then for its greatest."""
        return max(self.leaf_capacity(), 2 * self.fanout)

    @property
    def tail_bits_bytes(self) -> int:
        return -(-self.tail_rows // 8)

    def tail_offsets(self) -> list[int]:
        """Return where each field starts in a tail, with a bit for each row and then the keys; and where they end."""
        sizes = (self.tail_bits_bytes + self.tail_rows * each.dtype.itemsize for each in self.fields)
        return list(accumulate(sizes, initial=TAIL_BODY_AT))

    @property
    def _overhead(self) -> int:
        """Return a leaf's head, and the headers of its ids, columns and filler."""
        return BODY_AT + (2 + len(CORE_COLUMNS)) * BIN_HEADER


def _whole_pages(size: int) -> int:
    """Round up to a size that fills pages of the system's, together with LMDB's header."""
    return -(-(size + LMDB_HEADER) // OS_PAGE) * OS_PAGE - LMDB_HEADER
