"""Idle readers, kept because each has a cache of verified pages."""

import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kdstore.paging.reader import Reader

# A batch takes a reader for each core, and its caller one more.
_MOST_SHARED = (os.cpu_count() or 1) + 2


class Pool:
    """Any thread may take the first few. Beyond those, a thread keeps one for itself, which goes when it ends."""

    def __init__(self, room: int = _MOST_SHARED) -> None:
        self._shared: list[Reader] = []
        self._own = threading.local()
        self._room = room

    def take(self) -> "Reader | None":
        try:
            return self._shared.pop()
        except IndexError:
            return vars(self._own).pop("reader", None)  # type: ignore[no-any-return]

    def give_back(self, reader: "Reader") -> None:
        if len(self._shared) < self._room:
            self._shared.append(reader)
        elif self._room:
            self._own.reader = reader

    def close(self) -> None:
        """Let go of every reader, now and when it comes back."""
        self._room, self._shared, self._own = 0, [], threading.local()
