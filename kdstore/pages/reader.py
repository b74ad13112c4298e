"""One thread's access to one state of a store. Readers are pooled, since each keeps a cache of verified pages."""

import mmap
from functools import lru_cache
from typing import Any, Self

import numpy as np

from kdstore.errors import CorruptStoreError, StorageError
from kdstore.jit.gil import new_gil
from kdstore.jit.structs import address_of
from kdstore.pages import audit
from kdstore.pages.page import Entry, LayoutView, view_of
from kdstore.pages.pager import CACHE_SLOTS, CacheSlot, Pager, TableView, seek_all
from kdstore.pages.pager import DamagedPageError as DamagedPageError
from kdstore.pages.pool import Pool
from kdstore.pages.writer import NO_OVERLAY, PageWriter
from kdstore.results import Array
from kdstore.storage import keys
from kdstore.storage.commit import Commit
from kdstore.storage.environment import Environment
from kdstore.storage.header import Header
from kdstore.storage.layout import ID_BYTES, Layout
from kdstore.storage.readers import Pin


class Reader:
    """Attach it, and use it in a `with` block, which gives it back to its pool."""

    layout: Layout
    environment: Environment
    committed: Commit
    writer: PageWriter | None

    def __init__(self, layout: Layout, pool: Pool) -> None:
        self.plain_space = layout.plain_space
        self.pool = pool
        self.pin = Pin()
        self.held: object = None  # whatever else must last as long as the call, such as a snapshot's pin
        self.serial = self._file_serial = 0
        self.writer = None
        self._root = np.zeros(1, Entry.dtype)
        cache, blank = private_zeros(CACHE_SLOTS, CacheSlot.dtype), np.zeros(256, np.uint8)
        self.gil = new_gil()
        self._pager = Pager(gil=self.gil, cache=cache, root=self._root, blank=blank)
        self._take_layout(layout)

    def attach(self, environment: Environment, snapshot: Commit, writer: PageWriter | None = None) -> Self:
        self.environment, self.committed, self.writer = environment, snapshot, writer
        if (layout := (writer or snapshot).header.layout) is not self.layout:
            if layout == self.layout:
                self.layout = layout
            elif layout.differs_only_in_fields(self.layout):
                self._take_layout(layout)
            else:
                raise StorageError("the store was replaced by one with other settings: open it again")
        return self

    def _take_layout(self, layout: Layout) -> None:
        """Set all that follows from the layout. `alter` changes that beside live handles."""
        self.serial = 0
        # What queries keep between calls: their state, and the kernels of `query.single`.
        self.search: Any = None
        self.single: Any = None
        self.ready: dict[str, Any] = {}  # those kernels, by kind of call, while they know the pager's state
        views = _views_of_tables(layout)
        self.layout_view = views[0]
        tables = np.zeros(len(keys.TABLES), TableView.dtype)
        self._tables = [TableView.from_buffer(tables.data, i * tables.itemsize) for i in range(len(views))]
        for table, view, rows in zip(keys.TABLES, self._tables, views, strict=False):
            view.set(layout=rows, first_key=table.first_key, last_key=table.last_key)
        self._pager.set(layout=self.layout_view, tables=tables)
        if layout.fields:
            self._pager.sound_tails = private_zeros(CACHE_SLOTS, np.dtype(np.uint8))
        self.layout = layout

    def another(self, writer: PageWriter | None = None) -> "Reader":
        """Return a reader of the same state, or of a writer's."""
        reader = take_reader(self.layout, self.pool)
        if writer is not None:
            return reader.attach(writer.environment, writer.snapshot, writer)
        return reader.attach(self.environment, self.committed, self.writer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        fault = self.explain(error) if kind is DamagedPageError else None
        self.release()
        if fault is not None:
            raise CorruptStoreError(fault) from None

    def release(self) -> None:
        self.pin.clear()
        self.environment = self.committed = self.writer = self.held = None  # type: ignore[assignment]
        if len(pool := self.pool) < pool.room:
            pool.append(self)
        else:
            pool.keep_for_this_thread(self)

    def explain(self, error: BaseException | None) -> str:
        return f"{keys.describe(self._pager.suspect)} is damaged: {error}"

    @property
    def snapshot(self) -> Commit:
        return self.committed if self.writer is None else self.writer.snapshot

    @property
    def header(self) -> Header:
        return (self.writer or self.committed).header

    @property
    def pager(self) -> Pager:
        """Ask again after each change that the writer makes."""
        self.aim()
        return self._pager

    def view_of_table(self, table: keys.Table) -> TableView:
        self.aim()
        return self._tables[table.number]

    @property
    def root(self) -> Array:
        """Return the root's entry, alone in an array; an empty array if the tree is empty."""
        return self.pager.root[: min(1, self.header.count)].copy()  # type: ignore[no-any-return]

    def documents(self, wanted: list[int]) -> list[bytes]:
        found = np.empty((len(wanted), 3), np.int64)
        seek_all(self.pager, np.array(wanted, np.int64), len(wanted), found)
        drafted = {} if self.writer is None else self.writer.documents
        unseal = self.snapshot.unseal
        return [drafted.get(key) or unseal(key, *at) for key, at in zip(wanted, found.tolist(), strict=True)]

    def aim(self) -> None:
        """Turn the pager to the present state, unless it is there."""
        serial = (self.writer or self.committed).serial
        if serial == self.serial:
            return
        header, snapshot = self.header, self.snapshot
        pager, self.serial, self.ready = self._pager, 0, {}
        self._root[0] = header.root, header.count, 0, -1, header.height, 0, 0, 0, 0, 0, 0
        pager.state = serial
        for table, blocks in zip(self._tables, header.blocks, strict=False):
            table.is_stored = blocks > 0
        pager.mapping = snapshot.mapping.serial if self.writer is None else 0
        pager.overlay = NO_OVERLAY if self.writer is None else self.writer.overlay
        if (listing := snapshot.listing) is not None:
            pager.file, pager.listed_count = snapshot.mapping.address, len(listing.keys)
            pager.listed_keys, pager.listed_places = address_of(listing.keys), address_of(listing.places)
        elif self._file_serial != snapshot.serial:
            free_list, meta = audit.free_list(snapshot), snapshot.meta
            self._file_serial = 0
            pager.file, pager.file_bytes = snapshot.mapping.address, len(snapshot.data)
            pager.btree_page_bytes, pager.btree_root = meta.page_size, meta.root
            pager.last_page, pager.free = meta.last_page * free_list.is_trusted, free_list.bits
            self._file_serial = snapshot.serial
        self.serial = serial


@lru_cache(maxsize=256)
def _views_of_tables(layout: Layout) -> list[LayoutView]:
    views = [view_of(layout)]
    if layout.has_string_ids:
        views += view_of(layout), view_of(layout)
        views[keys.STRING_TABLE.number].set(point_bytes=0, is_packed=False)
        views[keys.HASH_TABLE.number].set(point_bytes=ID_BYTES, is_packed=False)
    return views


def private_zeros(count: int, dtype: np.dtype[Any]) -> Array:
    """Return a large table, which takes memory only where it is written."""
    # Unlike malloc's memory, a map goes back to the system with its reader. A private one is not shared by forks.
    return np.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype)


def take_reader(layout: Layout, pool: Pool | None = None) -> Reader:
    """Return an idle reader of the pool, or a new one. Without a pool, it has verified no page yet."""
    pool = Pool(room=0) if pool is None else pool
    return pool.take() or Reader(layout, pool)
