"""Best-Bin-First's queue of unvisited cells: a binary heap, nearest first."""

from kdstore.jit.compiling import inlined
from kdstore.pages.page import Entry
from kdstore.query.search import Search


class QueueFullError(Exception):
    """Best-Bin-First needs a longer queue."""


@inlined
def push(search: Search, size: int, gap: float, entry: Entry) -> None:
    queue, at = search.queue, size
    if size == search.queue_room:
        raise QueueFullError
    while at > 0 and queue[(at - 1) >> 1].gap > gap:
        queue[at] = queue[(at - 1) >> 1]
        at = (at - 1) >> 1
    queue[at].gap, queue[at].entry = gap, entry


@inlined
def pop(search: Search, size: int) -> None:
    """`size` is the size afterwards."""
    queue, at = search.queue, 0
    while 2 * at + 1 < size:
        child = 2 * at + 1 + (queue[2 * at + 2].gap < queue[2 * at + 1].gap)
        if queue[size].gap <= queue[child].gap:
            break
        queue[at] = queue[child]
        at = child
    queue[at] = queue[size]
