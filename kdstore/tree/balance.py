"""Judges which subtrees must be rebuilt."""

from kdstore.jit.compiling import compiled, kernel
from kdstore.jit.structs import Int64s
from kdstore.pages.branch import span
from kdstore.pages.page import Entries, LayoutView

# Each side of a split keeps a fifth of its records. A new split gives it a quarter, so rebuilds are far apart.
_SIDE_DIVISOR = 5
# Leaves merge when they would fill one to no more than this, so that the next inserts do not split it again.
_MERGE_TENTHS = 7
# Two pages are joined when their records would not fill an eighth of one branch.
_UNDERFULL_DIVISOR = 8


@compiled
def needs_rebuild(layout: LayoutView, entries: Entries, count: int, split: int, with_underfull: bool) -> bool:
    """Return whether a split is lopsided, or parts too few records to be worth its pages."""
    start, stop = span(entries, count, split, count)
    left = total = 0
    for i in range(start, stop):
        total += entries[i].count
        left += entries[i].count * (i < split)
    if _SIDE_DIVISOR * min(left, total - left) < total or 10 * total <= _MERGE_TENTHS * layout.least_capacity:
        return True
    before, after = entries[split - 1], entries[split]
    if not with_underfull or after.left > 0 or after.right > 0 or before.height + after.height == 0:
        return False
    return bool(_UNDERFULL_DIVISOR * (before.count + after.count) <= layout.fanout * layout.least_capacity)


@kernel
def find_rebuilds(layout: LayoutView, entries: Entries, count: int, with_underfull: bool, stops: Int64s) -> None:
    """Give each entry the end of the widest span to rebuild that starts there. `stops` comes zeroed."""
    for split in range(1, count):
        if needs_rebuild(layout, entries, count, split, with_underfull):
            start, stop = span(entries, count, split, count)
            stops[start] = max(stops[start], stop)
