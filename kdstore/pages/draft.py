"""The writer of a transaction."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np

from kdstore import budget
from kdstore.errors import CorruptStoreError
from kdstore.pages.overlay import Overlay, Place, admit, evict, find_live
from kdstore.pages.stream import Stream
from kdstore.pages.writer import PageWriter, Puts
from kdstore.results import Array, Ints
from kdstore.storage import keys
from kdstore.storage.commit import Commit, new_serial
from kdstore.storage.environment import Environment
from kdstore.storage.header import Header

_SPARE_PAGES = 256  # so many replaced pages are not worth freeing


class Draft(PageWriter):
    """Holds changes in RAM, which readers of the draft see at once and which `commit` stores together."""

    def __init__(self, environment: Environment, snapshot: Commit, header: Header, memory: int) -> None:
        super().__init__(environment, snapshot, header, memory)
        self._dropped: list[Ints] = []
        self._held: list[tuple[Ints, Array]] = []  # keys and pages as they were put; the overlay points into them
        self._held_pages = 0
        self._stream: Stream | None = None

    @classmethod
    def begin(cls, environment: Environment, memory: int) -> Self:
        """Start from the latest state. The caller holds the write lock, so the snapshot needs no pin."""
        snapshot = environment.latest()
        if staged := list(snapshot.staged_pages()):
            snapshot = Puts(snapshot.header.layout).commit(environment, snapshot, [np.array(staged)])
        return cls(environment, snapshot, snapshot.header.copy(), memory)

    @staticmethod
    def in_memory(
        environment: Environment, snapshot: Commit, header: Header, base: PageWriter | None = None
    ) -> "Draft":
        """Return a draft with an empty tree and no limit on memory, for a temporary tree that is never committed.

        It has the records and labels of `header`. If that is a draft's, pass the draft as `base`, to see its changes.
        """
        draft = base.frozen() if isinstance(base, Draft) else Draft(environment, snapshot, header.copy(), 0)
        draft.memory, draft.header.leaf_pages, draft.header.branch_pages = budget.UNLIMITED, 0, 0
        draft.set_root(0, 0, 0, b"")
        return draft

    def put_pages(self, page_keys: Ints, pages: Array) -> None:
        if not len(pages):
            return
        if self._held_pages > 2 * self.overlay.size + _SPARE_PAGES:
            self._free_replaced_pages()
        if self.overlay.size + len(pages) > len(self.overlay.keys):
            self.overlay = _with_room(self.overlay, 2 * (self.overlay.size + len(pages)) + 8)
        self._held.append((page_keys, pages))
        self._held_pages += len(pages)
        self.serial = new_serial()
        if not admit(self.overlay, pages.shape[1], page_keys, pages, page_keys.argsort(), len(pages)):
            raise CorruptStoreError("the tree is damaged: two branches lead to one page")

    def put_document(self, key: int, content: bytes) -> None:
        self.documents[key] = content

    def drop(self, sorted_keys: Ints) -> None:
        if len(sorted_keys):
            self._dropped.append(sorted_keys)
            evict(self.overlay, sorted_keys, len(sorted_keys))
            for key in sorted_keys[sorted_keys >= keys.CHUNKS].tolist() if self.documents else ():
                self.documents.pop(key, None)
            self.serial = new_serial()

    @contextmanager
    def staging(self) -> Iterator[Stream]:
        """Give a stream for tree pages that are too many to hold. It stores them early, out of any reader's reach."""
        self._stream = stream = Stream(self.environment, self.header, self.memory)
        try:
            yield stream
            stream.flush()
        finally:
            stream.close()
        self.snapshot, self.serial = stream.snapshot, new_serial()

    def close(self) -> None:
        """Stop any staging that is still under way. This must come before the write lock is released."""
        if self._stream is not None:
            self._stream.close()

    def frozen(self) -> Self:
        """Return a copy that later changes to this draft do not reach."""
        twin = copy.copy(self)
        twin.header, twin.documents, twin.serial = self.header.copy(), dict(self.documents), new_serial()
        twin.new_values, twin._dropped = {number: dict(new) for number, new in self.new_values.items()}, []
        twin.overlay, twin._held = _with_room(self.overlay, self.overlay.size), list(self._held)
        return twin

    def commit(self) -> None:
        if not (self._held or self._dropped):
            return
        puts = Puts(self.header.layout)
        for key, content in {**self.documents, keys.HEADER: self.header.pack_for_commit()}.items():
            puts.add_document(key, content)
        if self.overlay.size:
            puts.add_overlay(self.overlay)
        self.snapshot = puts.commit(self.environment, self.snapshot, self._dropped)
        # The next call in this process then has no header to find and decode.
        self.snapshot.header, self.snapshot.is_ours = self.header, True

    def _live_rows(self, page_keys: Ints, pages: Array) -> Ints:
        rows = np.empty(len(pages) + 1, np.int64)
        return rows[: find_live(self.overlay, pages.shape[1], page_keys, pages, len(pages), rows)]

    def _free_replaced_pages(self) -> None:
        live = [(page_keys, pages, self._live_rows(page_keys, pages)) for page_keys, pages in self._held]
        self._held, self._held_pages = [], 0
        while live:
            page_keys, pages, rows = live.pop()
            self.put_pages(page_keys[rows], pages if len(rows) == len(pages) else pages[rows])


def _with_room(old: Overlay, room: int) -> Overlay:
    size, page_keys, places = old.size, np.empty(room, np.int64), np.empty(room, Place.dtype)
    if size:
        page_keys[:size], places[:size] = old.keys[:size], old.places[:size]
    return Overlay(size=size, keys=page_keys, places=places)
