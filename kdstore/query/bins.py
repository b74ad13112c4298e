"""Best-Bin-First's queue of unvisited subtrees: a binary heap, nearest first."""

from typing import Annotated, Any

import numpy as np

from kdstore.jit.structs import Struct
from kdstore.pages.page import Entry

_FIRST_ROOM = 256


class QueueFullError(Exception):
    """A kernel cannot allocate, so Python must make the queue longer and call it again."""


class Bin(Struct):
    gap: float
    entry: Entry


class BinQueue(Struct):
    bins: Annotated[Any, Bin]
    room: int
    size: int

    def grow(self) -> None:
        room = max(4 * self.room, _FIRST_ROOM)
        self.set(bins=np.empty(room + 1, Bin.dtype), room=room)

    def push(self, gap: float, entry: Entry) -> None:
        bins, at = self.bins, self.size
        if at == self.room:
            raise QueueFullError
        self.size += 1
        while at > 0 and bins[(at - 1) >> 1].gap > gap:
            bins[at] = bins[(at - 1) >> 1]
            at = (at - 1) >> 1
        bins[at].gap, bins[at].entry = gap, entry

    def pop(self) -> None:
        self.size -= 1
        bins, size, at = self.bins, self.size, 0
        while 2 * at + 1 < size:
            child = 2 * at + 1 + (bins[2 * at + 2].gap < bins[2 * at + 1].gap)
            if bins[size].gap <= bins[child].gap:
                break
            bins[at] = bins[child]
            at = child
        bins[at] = bins[size]
