"""Where new pages go: into a `Draft` that commits them together, or through a `Stream` straight to disk."""

import copy
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from typing import Any, Self

import numpy as np

from kdstore.errors import CorruptStoreError
from kdstore.jit.structs import address_of, bytes_at
from kdstore.pages import audit
from kdstore.pages.overlay import Overlay, Place, admit, evict, find_live, seal_all
from kdstore.pages.page import seal
from kdstore.results import Array, Ints, Label
from kdstore.storage import documents, keys
from kdstore.storage.environment import Environment
from kdstore.storage.header import Header
from kdstore.storage.readers import Pin
from kdstore.storage.snapshot import Snapshot, new_serial
from kdstore.threads import Job, cancel_all

NO_OVERLAY = Overlay(keys=np.empty(0, np.int64))
_SPARE_PAGES = 256
_COMMIT_BYTES = 8 << 20
_LEAST_COMMIT_BYTES = 128 << 10
_PYTHON_BYTES_A_DOCUMENT = 150
_MOST_WAITING_COMMITS = 3  # enough to keep the disk busy while pages come in bursts


class Writer(ABC):
    """A state in the making. A reader that is attached to it sees `header`, and `overlay` over `snapshot`."""

    def __init__(self, environment: Environment, snapshot: Snapshot, header: Header, memory: int) -> None:
        self.environment = environment
        self.snapshot = snapshot
        self.header = header
        self.memory = memory
        self.serial = new_serial()
        self.overlay = NO_OVERLAY
        self.documents: dict[int, bytes] = {}
        self.new_labels: dict[Label, int] = {}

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
        """The writer keeps both arrays, so the caller must not change them afterwards."""

    @abstractmethod
    def put_document(self, key: int, content: bytes) -> None: ...

    @abstractmethod
    def drop(self, sorted_keys: Ints) -> None: ...


class Draft(Writer):
    """Changes held in RAM, which readers of the draft see at once and which `commit` stores together."""

    def __init__(self, environment: Environment, snapshot: Snapshot, header: Header, memory: int) -> None:
        super().__init__(environment, snapshot, header, memory)
        self._dropped: list[Ints] = []
        self._held: list[tuple[Ints, Array]] = []  # keys and pages as they were put; the overlay points into them
        self._held_pages = 0
        self._stream: Stream | None = None

    @classmethod
    def begin(cls, environment: Environment, memory: int) -> Self:
        """The caller holds the write lock, so the snapshot needs no pin."""
        snapshot = environment.latest()
        if staged := list(snapshot.staged_pages()):
            snapshot = _commit(environment, snapshot, _Puts(), [np.array(staged)])
        return cls(environment, snapshot, snapshot.header.copy(), memory)

    def put_pages(self, page_keys: Ints, pages: Array) -> None:
        if not len(pages):
            return
        if self._held_pages > 2 * self.overlay.size + _SPARE_PAGES:
            self._let_go_of_replaced_pages()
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
            for key in sorted_keys[sorted_keys >= keys.LABELS].tolist() if self.documents else ():
                self.documents.pop(key, None)
            self.serial = new_serial()

    @contextmanager
    def staging(self) -> "Iterator[Stream]":
        """For new tree pages that are too many to hold. They are stored early, out of any reader's reach."""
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
        """A copy that later changes to this draft do not reach."""
        twin = copy.copy(self)
        twin.header, twin.documents, twin.serial = self.header.copy(), dict(self.documents), new_serial()
        twin.new_labels, twin._dropped = dict(self.new_labels), []
        twin.overlay, twin._held = _with_room(self.overlay, self.overlay.size), list(self._held)
        return twin

    def commit(self) -> None:
        if not (self._held or self._dropped):
            return
        puts = _Puts()
        for key, content in {**self.documents, keys.HEADER: self.header.pack()}.items():
            puts.add_document(key, content)
        if self.overlay.size:
            puts.add_overlay(self.overlay, self.header.layout.page_bytes)
        self.snapshot = _commit(self.environment, self.snapshot, puts, self._dropped)
        # The next call in this process then has no header to find and decode.
        self.snapshot.header, self.snapshot.is_ours = self.header, True

    def _live_rows(self, page_keys: Ints, pages: Array) -> Ints:
        rows = np.empty(len(pages) + 1, np.int64)
        return rows[: find_live(self.overlay, pages.shape[1], page_keys, pages, len(pages), rows)]

    def _let_go_of_replaced_pages(self) -> None:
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


class Stream(Writer):
    """Commits pages as they come, on another thread. They must be ones that no reader can reach yet.

    Its own readers see what was written before the last `flush`. It must be closed.
    """

    def __init__(self, environment: Environment, header: Header, memory: int) -> None:
        self._pin = Pin()
        super().__init__(environment, environment.pin(self._pin), header, memory)
        self._puts = _Puts()
        self._dropped: list[Ints] = []
        self.commit_bytes = min(_COMMIT_BYTES, max(memory // 32, _LEAST_COMMIT_BYTES))
        self._jobs: deque[Job] = deque()
        self._committed = self.snapshot
        self._failure: BaseException | None = None
        self._is_closed, self._process = False, os.getpid()

    def close(self) -> None:
        """Drop the commits that have not begun, and wait for the one that has."""
        self._is_closed = True
        if self._process == os.getpid():
            cancel_all(self._jobs)
        self._jobs.clear()
        self._failure = None
        self._pin.clear()

    def put_pages(self, page_keys: Ints, pages: Array) -> None:
        step = max(1, self.commit_bytes // pages.shape[1])
        for start in range(0, len(pages), step):
            self._puts.add_pages(page_keys[start : start + step], pages[start : start + step])
            self._hand_over(self.commit_bytes)

    def put_document(self, key: int, content: bytes) -> None:
        self._puts.add_document(key, content)
        self._hand_over(self.commit_bytes)

    def drop(self, sorted_keys: Ints) -> None:
        self._dropped.append(sorted_keys)

    def flush(self) -> None:
        self._hand_over()
        self._wait_for_commits(leaving=0)
        self._pin.clear()
        self.snapshot, self.serial = self.environment.pin(self._pin), new_serial()

    def _hand_over(self, least_bytes: int = 0) -> None:
        if self._puts.nbytes >= least_bytes and (self._puts.nbytes or self._dropped):
            self._wait_for_commits(leaving=_MOST_WAITING_COMMITS - 1)
            job = Job(partial(self._commit_after, self._jobs[-1] if self._jobs else None, self._puts, self._dropped))
            self._jobs.append(job)
            self._puts, self._dropped = _Puts(), []
            job.start()

    def _wait_for_commits(self, leaving: int) -> None:
        self.environment.require_unforked()
        while len(self._jobs) > leaving:
            self._jobs[0].finish()
            self._jobs.popleft()
        if self._failure is not None:
            raise self._failure

    def _commit_after(self, previous: Job | None, puts: "_Puts", dropped: list[Ints]) -> None:
        try:
            if previous is not None:
                previous.finish()
            if self._failure is None and not self._is_closed:
                self._committed = _commit(self.environment, self._committed, puts, dropped)
        except BaseException as failure:
            self._failure = failure


def _commit(environment: Environment, base: Snapshot, puts: "_Puts", dropped: list[Ints]) -> Snapshot:
    audit.require_safe_to_change(base, puts.key_arrays(), dropped)
    return environment.commit(puts, dropped, base, audit.make_seal)


class _Puts:
    """Values for one commit. Views of pages are made on the way: thousands at once would set off the collector."""

    def __init__(self) -> None:
        self._documents: list[tuple[bytes, bytes]] = []
        self._document_keys: list[int] = []
        self._pages: list[tuple[Ints, Sequence[int], int, object]] = []  # keys, addresses, their size, and their owner
        self.nbytes = 0

    def add_document(self, key: int, content: bytes) -> None:
        self._documents.append((keys.encode(key), documents.seal(key, content)))
        self._document_keys.append(key)
        self.nbytes += len(content) + _PYTHON_BYTES_A_DOCUMENT

    def add_pages(self, page_keys: Ints, pages: Array) -> None:
        size, start = pages.shape[1], address_of(pages)
        seal(pages, size, page_keys, len(pages))
        self._pages.append((page_keys, range(start, start + pages.nbytes, size), size, pages))
        self.nbytes += pages.nbytes

    def add_overlay(self, overlay: Overlay, page_bytes: int) -> None:
        """The draft must keep the pages until the commit is over."""
        seal_all(overlay, page_bytes)
        addresses = overlay.places.view(np.int64)[: overlay.size].tolist()
        self._pages.append((overlay.keys[: overlay.size], addresses, page_bytes, overlay))

    def key_arrays(self) -> list[Any]:
        return [*(part[0] for part in self._pages), *([self._document_keys] if self._document_keys else [])]

    def __iter__(self) -> Iterator[tuple[bytes, Any]]:
        pages = [
            zip(keys.encode_all(page_keys), map(bytes_at, addresses, repeat(size)), strict=True)
            for page_keys, addresses, size, _ in self._pages
        ]
        return chain(*pages, self._documents)
