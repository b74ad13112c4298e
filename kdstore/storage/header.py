"""The header: the format, the settings, and the counters that each commit updates."""

from dataclasses import dataclass, fields
from functools import lru_cache

import msgpack
import numpy as np

from kdstore.errors import CorruptStoreError, StorageError
from kdstore.storage import keys
from kdstore.storage.layout import MAX_HEIGHT, Column, Layout

FORMAT = 1
KNOWN_FEATURES: frozenset[str] = frozenset()


@dataclass
class Header:
    layout: Layout
    root: int = 0  # 0 when the tree is empty
    height: int = 0  # of the root; a leaf's is 0
    count: int = 0
    bounds: bytes = b""  # the root's box: the lower corner, then the upper
    next_id: int = 0
    next_page: int = keys.FIRST_PAGE
    next_payload: int = 0
    labels: int = 0
    has_payloads: bool = False
    leaf_pages: int = 0
    branch_pages: int = 0
    record_pages: int = 0

    @property
    def columns(self) -> tuple[Column, ...]:
        """Return the columns that new pages have room for. Labels, the first, take none until one is stored."""
        return self.layout.schema if self.labels else self.layout.schema[1:]

    def copy(self) -> "Header":
        return Header(**vars(self))

    def pack(self) -> bytes:
        layout = self.layout
        settings = [layout.dim, layout.dtype.type.__name__, layout.metric, layout.page_entries]  # `name` is slow
        packed: bytes = msgpack.packb({"format": FORMAT, "features": [], **vars(self), "layout": settings})
        return packed

    @staticmethod
    def unpack(content: bytes) -> "Header":
        try:
            stored = msgpack.unpackb(content)
            _require_readable(stored["format"], stored["features"])
            header = Header(_layout(*stored["layout"]), *[stored[name] for name in _COUNTERS])
            if header._is_in_range():
                return header
        except (ValueError, TypeError, KeyError):
            pass
        raise CorruptStoreError("the header is damaged: a field is missing or out of range")

    def _is_in_range(self) -> bool:
        pages = self.leaf_pages + self.branch_pages
        return (
            0 <= self.height <= MAX_HEIGHT
            and 0 <= self.count <= self.next_id <= keys.MAX_ID + 1
            and 0 <= self.root < self.next_page <= keys.LAST_PAGE
            and 0 <= self.leaf_pages <= pages < self.next_page
            and self.count <= self.leaf_pages * self.layout.page_bytes
            and 0 <= self.labels < 2**31
            and 0 <= self.next_payload < keys.PAYLOADS
            and len(self.bounds) == (2 * self.layout.tree_point_bytes if self.count else 0)
        )


_COUNTERS = [field.name for field in fields(Header)][1:]


@lru_cache(maxsize=256)
def _layout(dim: int, dtype: str, metric: str | float, page_entries: int) -> Layout:
    return Layout(dim, np.dtype(dtype), metric, page_entries)


def _require_readable(version: int, features: list[str]) -> None:
    if version != FORMAT:
        raise StorageError(f"the store has format {version}, but this kdstore reads {FORMAT}: upgrade kdstore")
    if unknown := set(features) - KNOWN_FEATURES:
        raise StorageError(f"the store needs features that this kdstore lacks, {sorted(unknown)}: upgrade it")
