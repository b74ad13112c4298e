"""Lists pairs: in chunks, or all at once."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from kdstore import budget, machine
from kdstore.errors import InvalidInputError
from kdstore.jit.memory import copy
from kdstore.jit.structs import Float64s, Int64s
from kdstore.pairs.blocks import Pairing, places_of, take_roots
from kdstore.pairs.counting import counts_so_far
from kdstore.pairs.sharing import Walker, parts_of, threads_for
from kdstore.pairs.traversal import PairSink
from kdstore.pairs.trees import Tree
from kdstore.query.scope import SHARE_FOR_A_RESULT
from kdstore.results import Pairs, Progress
from kdstore.space.base import Space
from kdstore.threads import Stop, in_parallel

PAIR_BYTES = 24
_PARTS_A_THREAD = 4  # in one round, so that uneven parts even out
_MOST_UNCOUNTED = 2**24  # pairs; a larger result is counted first, to refuse it or to make exact room


class Listed(PairSink):
    size: int
    room: int  # beyond which there is still room for one block
    first: Int64s
    second: Int64s
    distances: Float64s

    wants_ids = True

    def is_full(self) -> bool:
        return self.size >= self.room

    def take_found(self, space: Space, pairing: Pairing) -> None:
        take_roots(space, pairing)
        first, second, distances = self.first + self.size, self.second + self.size, self.distances + self.size
        one, other, places, is_one_side = pairing.first.ids, pairing.second.ids, pairing.places, pairing.is_one_side
        for pair in range(pairing.found):
            i, j = places_of(places, pair)
            left, right = one[i], other[j]
            first[pair], second[pair] = (min(left, right), max(left, right)) if is_one_side else (left, right)
        copy(distances, pairing.values, pairing.found)
        self.size += pairing.found


def stream(first: Tree, second: Tree, radius: float) -> Iterator[Pairs]:
    """Yield views that the next chunk may overwrite. Threads work ahead, and parts come out in their order."""
    threads, parts, stop, done = threads_for(first), parts_of(first), Stop(), 0
    share, block = (
        budget.FOUND.of(first.job.memory) // PAIR_BYTES,
        first.layout.leaf_capacity() * second.layout.leaf_capacity(),
    )
    count = max(1, min(threads * _PARTS_A_THREAD, share // (2 * block))) if threads > 1 else 1
    room, working = max(share // count - block, block // 4), deque[tuple[Walker, Listed]]()
    size = room + block

    def work(worker: tuple[Walker, Listed]) -> None:
        walker, sink = worker
        walker.go_on(sink)

    for _, part in zip(range(count), parts, strict=False):
        sink = Listed(0, max(1, room), np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size))
        working.append((walker := Walker(first, second, np.array([radius])), sink))
        walker.begin(part)
    while working:
        in_parallel(work, [each for each in working if each[0].is_busy and not each[1].is_full()], threads, stop)
        while working and (not working[0][0].is_busy or working[0][1].is_full()):
            walker, sink = working[0]
            if sink.size:
                yield Pairs(sink.first[: sink.size], sink.second[: sink.size], sink.distances[: sink.size])
            sink.size = 0
            if not walker.is_busy:
                done += int(first.cells["chosen"][walker.part])
                first.job.progress(Progress("pairs", done, first.chosen))
                working.popleft()
                if (part := next(parts, -1)) >= 0:
                    walker.begin(part)
                    working.append((walker, sink))


def list_pairs(first: Tree, second: Tree, radius: float, bytes_each: int) -> Pairs:
    """`bytes_each` is what a pair will take in the end."""
    most = int(SHARE_FOR_A_RESULT * machine.memory_bytes()) // bytes_each
    room = min(first.chosen * second.chosen, _MOST_UNCOUNTED, most // 4)
    result, size = Pairs(np.empty(room, np.int64), np.empty(room, np.int64), np.empty(room)), 0
    for chunk in stream(first, second, radius):
        if (end := size + len(chunk.first)) > len(result.first):
            room = _count(first, second, radius, most)
            for column in result:
                column.resize(room, refcheck=False)
        for column, values in zip(result, chunk, strict=True):
            column[size:end] = values
        size = end
    for column in result:
        column.resize(size, refcheck=False)
    return result


def _count(first: Tree, second: Tree, radius: float, most: int) -> int:
    count = 0
    for [count] in counts_so_far(first, second, np.array([radius]), "counting"):
        if count > most:
            raise InvalidInputError(
                f"there are {count:,} pairs or more, and this process has memory for {most:,}: "
                "stream them with iter_pairs, or count them with count_pairs"
            )
    return int(count)
