"""Shares a search for pairs out among threads. Each takes a part of the first tree against all of the second."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from kdstore import machine
from kdstore.jit.simd import LANES
from kdstore.jit.structs import aligned
from kdstore.pages.page import Head
from kdstore.pairs.blocks import FULL, Pairing
from kdstore.pairs.traversal import PairSink, find_pairs, set_limits
from kdstore.pairs.trees import Tree
from kdstore.query.regions import Balls
from kdstore.query.scope import search_for
from kdstore.results import Floats, Progress
from kdstore.storage.layout import BODY_AT, HEAD_AT, MAX_FANOUT
from kdstore.threads import Stop, in_parallel

SomeSink = TypeVar("SomeSink", bound=PairSink)

# The records in a part: few enough for threads to end together, and enough to hide the cost of a call.
_PARTS, _LEAST_IN_A_PART, _MOST_IN_A_PART = 64, 1024, 16384
_SECONDS_A_ROUND = 0.2  # between reports of progress


class Walker:
    """Goes through the pairs of one part after another, on one thread at a time."""

    def __init__(self, first: Tree, second: Tree, radii: Floats) -> None:
        job, layout = first.job, second.layout
        own = job.enter_context(first.reader.another())
        other = own if second.reader is first.reader else job.enter_context(second.reader.another())
        self._spaces, self.part = (own.plain_space, layout.space), 0
        room = max(first.layout.leaf_capacity(), layout.leaf_capacity()) + LANES
        tile = np.zeros(BODY_AT + (room + LANES) * layout.tree_point_bytes, np.uint8)
        tile[HEAD_AT:][: Head.dtype.itemsize].view(Head.dtype)["size"] = room
        levels = (own.header.height + other.header.height + 1) * MAX_FANOUT
        self.pairing = pairing = Pairing(first.side(own), second.side(other), first is second, len(radii), radii)
        pairing.reaches, pairing.near_limits, pairing.far_limits = np.empty((3, len(radii)))
        pairing.set(
            periods=second.periods, stack=np.empty(4 * levels, np.int64), search=search_for(other), ball=Balls()
        )
        pairing.set(points=np.empty(room * (layout.tree_dim + 1)), tile=tile)
        pairing.set(places=np.empty(FULL + room + LANES, np.int32), values=aligned(FULL + room + LANES))
        set_limits(layout.space, pairing, max(first.layout.space.slack(), layout.space.slack()))

    def begin(self, part: int) -> None:
        self.part, self.pairing.stack[:2], self.pairing.depth = part, (part, 0), 1

    @property
    def is_busy(self) -> bool:
        return self.pairing.depth > 0

    def go_on(self, sink: PairSink) -> None:
        find_pairs(*self._spaces, self.pairing, sink)


def parts_of(tree: Tree) -> Iterator[int]:
    """The parts do not depend on the number of threads, and so nor does the order of pairs."""
    return tree.parts(min(max(tree.chosen // _PARTS, _LEAST_IN_A_PART), _MOST_IN_A_PART))


def threads_for(tree: Tree) -> int:
    return min(machine.threads(tree.job.workers), 1 + tree.chosen // (2 * _LEAST_IN_A_PART))


def rounds(
    first: Tree, second: Tree, radii: Floats, new_sink: Callable[[], SomeSink], stage: str
) -> Iterator[list[SomeSink]]:
    """Give all pairs to a sink for each thread. Between rounds, when no thread is at work, it yields those."""
    parts, done, stop = iter(list(parts_of(first))), list[int](), Stop()
    workers = [(Walker(first, second, radii), new_sink()) for _ in range(threads_for(first))]
    chosen, total = first.cells["chosen"], 0

    def work(worker: tuple[Walker, SomeSink]) -> None:
        walker, sink = worker
        while not stop.is_set():
            if not walker.is_busy:
                if (part := next(parts, None)) is None:
                    return
                walker.begin(part)
                sink.begin(first.cells[part])
            walker.go_on(sink)
            if not walker.is_busy:
                done.append(walker.part)
            if time.monotonic() > deadline:
                return

    while total < first.chosen:
        deadline = time.monotonic() + _SECONDS_A_ROUND
        in_parallel(work, workers, len(workers), stop)
        total += int(chosen[done].sum())
        done.clear()
        first.job.progress(Progress(stage, total, first.chosen))
        yield [sink for _, sink in workers]
