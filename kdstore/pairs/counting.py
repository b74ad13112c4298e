"""Counts the pairs within each of some radii."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from kdstore.jit.compress import append
from kdstore.jit.simd import LANES, bits, first_bits, load
from kdstore.jit.structs import Int64s
from kdstore.pairs.blocks import Pairing, bin_of
from kdstore.pairs.sharing import rounds
from kdstore.pairs.traversal import PairSink
from kdstore.pairs.trees import Tree
from kdstore.results import Floats, Ints
from kdstore.space.base import Space

_MOST_DROPPED = 32  # bins; the pairs that are left after so many are looked up one by one


class Counts(PairSink):
    counts: Int64s  # by bin

    wants_places = False

    def take_cells(self, pairing: Pairing, first: int, second: int, bin: int) -> bool:
        one, other = pairing.first.cells[first].chosen, pairing.second.cells[second].chosen
        self.counts[bin] += one * (one - 1) // 2 if pairing.is_one_side and first == second else one * other
        return True

    def take_found(self, space: Space, pairing: Pairing) -> None:
        """Drop the pairs of one bin after another, from the last. Far bins have most, so little is left each time."""
        values, left, bin = pairing.values, pairing.found, pairing.bins - 1
        limits = pairing.reaches if pairing.is_reduced else pairing.radii
        while left and bin > max(pairing.least_bin, pairing.bins - _MOST_DROPPED):
            limit, kept = limits[bin - 1], 0
            for at in range(0, left, LANES):
                lanes = load(values + at)
                kept += append(values + kept, lanes, bits(lanes <= limit) & first_bits(left - at))
            self.counts[bin] += left - kept
            left, bin = kept, bin - 1
        if bin == pairing.least_bin:
            self.counts[bin] += left
            return
        for pair in range(left):
            self.counts[bin_of(values[pair], limits, pairing.least_bin, bin)] += 1


def count_pairs(first: Tree, second: Tree, radii: Floats) -> Ints:
    """Return how many pairs are within each of some ascending radii."""
    return (
        deque(counts_so_far(first, second, radii, "pairs"), maxlen=1)[0]
        if first.chosen
        else np.zeros(len(radii), np.int64)
    )


def counts_so_far(first: Tree, second: Tree, radii: Floats, stage: str) -> Iterator[Ints]:
    for sinks in rounds(first, second, radii, lambda: Counts(np.zeros(len(radii), np.int64)), stage):
        yield np.sum([sink.counts for sink in sinks], axis=0).cumsum()
