"""The header: the format, the settings, and the counters that each commit updates."""

import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgpack
import numpy as np

from kdstore.errors import CorruptStoreError, StorageError
from kdstore.results import Array
from kdstore.storage import keys
from kdstore.storage.fields import Field
from kdstore.storage.layout import MAX_HEIGHT, Column, Layout

FORMAT = 1
KNOWN_FEATURES = frozenset(
    {"fields", "string_ids", "sky", "cosine", "periodic", "fixed_point", "many_dimensions", "crs"}
)
MAX_CODE = 2**20  # in a dictionary
LABEL_DICTIONARY = 0  # that of the field at place i is 1 + i

_FIRST_MAX_DIM = 1024  # that of release 0.1
_COUNTERS = (
    *("root", "height", "count", "bounds", "next_id", "next_page", "next_payload"),
    *("has_payloads", "leaf_pages", "branch_pages"),
)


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
    has_payloads: bool = False
    leaf_pages: int = 0
    branch_pages: int = 0
    commit: int = 0  # rises with every commit, from one generation to the next too
    committed_at: float | None = None  # in seconds since 1970; release 0.1 did not note it
    blocks: list[int] = field(default_factory=lambda: [0] * len(keys.TABLES))  # in each table
    dictionaries: list[int] = field(default_factory=list)  # the length of each

    def __post_init__(self) -> None:
        self.dictionaries = self.dictionaries or [0] * (1 + len(self.layout.fields))

    @property
    def labels(self) -> int:
        return self.dictionaries[LABEL_DICTIONARY]

    @property
    def corners(self) -> Array:
        """Return the lower and the upper corner of all points, as they are stored. An empty store has none."""
        layout = self.layout
        return np.frombuffer(self.bounds, layout.tree_dtype).reshape(-1, layout.corner)[:, : layout.dim]

    @property
    def record_pages(self) -> int:
        return self.blocks[keys.RECORD_TABLE.number]

    @property
    def columns(self) -> tuple[Column, ...]:
        """Return the columns that new pages have room for. Labels, the first, take none until one is stored."""
        return self.layout.schema if self.labels else self.layout.schema[1:]

    @property
    def leaf_capacity(self) -> int:
        """Return that of a leaf which can hold any of the store's records."""
        return self.layout.leaf_capacity(self.columns, self.next_id - 1)

    def copy(self) -> "Header":
        return Header(**{**vars(self), "blocks": self.blocks.copy(), "dictionaries": self.dictionaries.copy()})

    def pack_for_commit(self) -> bytes:
        self.commit, self.committed_at = self.commit + 1, time.time()
        return self.pack()

    def pack(self) -> bytes:
        layout, own, features = self.layout, vars(self), list[str]()
        settings = [layout.dim, layout.dtype.type.__name__, layout.metric, layout.page_entries]  # `name` is slow
        stored = {"format": FORMAT, "features": features, "layout": settings, **{name: own[name] for name in _COUNTERS}}
        stored["labels"], stored["record_pages"] = self.labels, self.record_pages
        stored["commit"], stored["committed_at"] = self.commit, self.committed_at
        if layout.fields:
            features.append("fields")
            stored["fields"] = [(each.name, each.type) for each in layout.fields]
            stored["categories"] = self.dictionaries[1:]
        if layout.has_string_ids:
            features.append("string_ids")
            stored["string_pages"] = self.blocks[1:]
        if layout.metric in ("sky", "cosine"):
            features.append(str(layout.metric))
        if layout.dim > _FIRST_MAX_DIM:
            features.append("many_dimensions")
        if layout.boxsize:
            features.append("periodic")
            stored["boxsize"] = layout.boxsize
        if layout.scale:
            features.append("fixed_point")
            stored["scale"], stored["offset"] = layout.scale, layout.offset
        if layout.crs:
            features.append("crs")
            stored["crs"] = layout.crs
        packed: bytes = msgpack.packb(stored)
        return packed

    @staticmethod
    def unpack(content: bytes) -> "Header":
        try:
            stored = msgpack.unpackb(content, use_list=False)
            _require_readable(stored["format"], stored["features"])
            id_type = "str" if "string_ids" in stored["features"] else "int"
            per_axis = stored.get("boxsize", ()), stored.get("scale", ()), stored.get("offset", ())
            header = Header(
                _layout(*stored["layout"], stored.get("fields", ()), id_type, *per_axis, stored.get("crs")),
                **{name: stored[name] for name in _COUNTERS},
                commit=int(stored.get("commit", 0)),
                committed_at=stored.get("committed_at"),
                blocks=[stored["record_pages"], *stored.get("string_pages", (0, 0))],
                dictionaries=[stored["labels"], *stored.get("categories", ())],
            )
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
            and (len(self.blocks), len(self.dictionaries)) == (len(keys.TABLES), 1 + len(self.layout.fields))
            and 0 <= min(self.dictionaries) <= max(self.dictionaries) < 2**31
            and 0 <= self.next_payload < keys.PAYLOADS
            and len(self.bounds) == (2 * self.layout.corner * self.layout.tree_dtype.itemsize if self.count else 0)
        )


@lru_cache(maxsize=256)
def _layout(
    dim: int, dtype: str, metric: str | float, page_entries: int, fields: tuple[tuple[str, str], ...], *rest: Any
) -> Layout:
    return Layout(dim, np.dtype(dtype), metric, page_entries, tuple(Field(*each) for each in fields), *rest)


def _require_readable(version: int, features: list[str]) -> None:
    if version != FORMAT:
        raise StorageError(f"the store has format {version}, but this kdstore reads {FORMAT}: upgrade kdstore")
    if unknown := set(features) - KNOWN_FEATURES:
        raise StorageError(f"the store needs features that this kdstore lacks, {sorted(unknown)}: upgrade it")
