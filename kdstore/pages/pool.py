"""Idle readers, kept because each has a cache of verified pages."""

import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kdstore.pages.reader import Reader

# A batch takes a reader for each core, and its caller one more.
_MOST_SHARED = (os.cpu_count() or 1) + 2


class Pool(list["Reader"]):
    """Any thread may take the first few, which are the list. Beyond those, each keeps one that goes when it ends."""

    def __init__(self, room: int = _MOST_SHARED) -> None:
        self.room, self._own = room, threading.local()

    def take(self) -> "Reader | None":
        try:
            return self.pop()
        except IndexError:
            return vars(self._own).pop("reader", None)  # type: ignore[no-any-return]

    def keep_for_this_thread(self, reader: "Reader") -> None:
        if self.room:
            self._own.reader = reader

    def close(self) -> None:
        """Let go of every reader, now and when it comes back."""
        self.room, self._own = 0, threading.local()
        self.clear()
