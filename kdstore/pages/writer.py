"""What a `Draft` and a `Stream` share: taking new pages and documents, and committing them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from kdstore.jit.structs import address_of, bytes_at
from kdstore.pages import audit
from kdstore.pages.overlay import Overlay, seal_all
from kdstore.pages.page import seal
from kdstore.results import Array, Ints
from kdstore.storage import documents, keys
from kdstore.storage.commit import Commit, new_serial
from kdstore.storage.environment import Environment
from kdstore.storage.header import Header
from kdstore.storage.layout import Layout
from kdstore.storage.memory import MemoryEnvironment

NO_OVERLAY = Overlay(keys=np.empty(0, np.int64))
_PYTHON_BYTES_A_DOCUMENT = 150


class PageWriter(ABC):
    """Makes a new state. A reader that is attached to it sees `header`, and `overlay` over `snapshot`."""

    def __init__(self, environment: Environment, snapshot: Commit, header: Header, memory: int) -> None:
        self.environment = environment
        self.snapshot = snapshot
        self.header = header
        self.memory = memory
        self.serial = new_serial()
        self.overlay = NO_OVERLAY
        self.documents: dict[int, bytes] = {}
        self.new_values: dict[int, dict[Any, int]] = {}  # additions to each dictionary, with their codes

    def blank_pages(self, count: int) -> Array:
        return np.empty((count, self.header.layout.page_bytes), np.uint8)

    def add_tree_pages(self, pages: Array, *, leaves: bool) -> Ints:
        header = self.header
        numbers = np.arange(header.next_page, header.next_page + len(pages))
        header.next_page += len(pages)
        header.leaf_pages += len(pages) * leaves
        header.branch_pages += len(pages) * (not leaves)
        self.put_pages(numbers, pages)
        return numbers

    def drop_tree_pages(self, entries: Array) -> None:
        branches = int(np.count_nonzero(entries["height"]))
        self.header.branch_pages -= branches
        self.header.leaf_pages -= len(entries) - branches
        self.drop(np.sort(entries["page"]))

    def set_root(self, page: int, count: int, height: int, bounds: bytes) -> None:
        header = self.header
        header.root, header.count, header.height, header.bounds = page, count, height, bounds
        self.serial = new_serial()

    @abstractmethod
    def put_pages(self, page_keys: Ints, pages: Array) -> None:
        """Add or replace pages. The writer keeps both arrays, so the caller must not change them afterwards."""

    @abstractmethod
    def put_document(self, key: int, content: bytes) -> None: ...

    @abstractmethod
    def drop(self, sorted_keys: Ints) -> None: ...


class Puts:
    """The values for one commit. Views of pages are made one by one, as thousands would set off the collector."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._documents: dict[int, bytes] = {}
        self._pages: list[tuple[Ints, Sequence[int], int, object]] = []  # keys, addresses, their size, and their owner
        self.nbytes = 0

    def add_document(self, key: int, content: bytes) -> None:
        self._documents[key] = documents.seal(key, content)
        self.nbytes += len(content) + _PYTHON_BYTES_A_DOCUMENT

    def add_pages(self, page_keys: Ints, pages: Array) -> None:
        size, start = pages.shape[1], address_of(pages)
        seal(pages, size, self._layout.core_bytes, page_keys, len(pages))
        self._pages.append((page_keys, range(start, start + pages.nbytes, size), size, pages))
        self.nbytes += pages.nbytes

    def add_overlay(self, overlay: Overlay) -> None:
        """Add a draft's pages, which it must keep until the commit is over."""
        layout = self._layout
        seal_all(overlay, layout.page_bytes, layout.core_bytes)
        addresses = overlay.places.view(np.int64)[: overlay.size].tolist()
        self._pages.append((overlay.keys[: overlay.size], addresses, layout.page_bytes, overlay))

    def commit(self, environment: Environment, base: Commit, dropped: list[Ints]) -> Commit:
        """Store the values and delete the dropped keys, once LMDB's own pages have been found sound."""
        put: list[Any] = [part[0] for part in self._pages] + ([list(self._documents)] if self._documents else [])
        if isinstance(environment, MemoryEnvironment):
            return environment.store(np.concatenate([np.empty(0, np.int64), *put]), self._copies(), dropped)
        audit.require_safe_to_change(base, self._layout.core_bytes, put, dropped)
        return environment.commit(self, dropped, base, audit.make_seal)

    def _copies(self) -> list[bytes]:
        values: list[bytes] = []
        for _, addresses, size, owner in self._pages:
            if isinstance(owner, np.ndarray):
                values += owner.view(f"V{size}").ravel().tolist()
            else:
                values += map(bytes, map(bytes_at, addresses, repeat(size)))
        return values + list(self._documents.values())

    def __iter__(self) -> Iterator[tuple[bytes, Any]]:
        pages = [
            zip(keys.encode_all(page_keys), map(bytes_at, addresses, repeat(size)), strict=True)
            for page_keys, addresses, size, _ in self._pages
        ]
        return chain(*pages, zip(map(keys.encode, self._documents), self._documents.values(), strict=True))
