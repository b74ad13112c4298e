"""Counts the pairs within each of some radii."""

from collections.abc import Iterator

import numpy as np

from kdstore.jit.compress import append
from kdstore.jit.simd import LANES, bits, first_bits, load
from kdstore.jit.structs import Int64s
from kdstore.pairs.blocks import Pairing
from kdstore.pairs.sharing import rounds
from kdstore.pairs.traversal import PairSink
from kdstore.pairs.trees import Tree
from kdstore.results import Floats, Ints
from kdstore.space.base import Space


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
        while left and bin > pairing.least_bin:
            limit, kept = limits[bin - 1], 0
            for at in range(0, left, LANES):
                lanes = load(values + at)
                kept += append(values + kept, lanes, bits(lanes <= limit) & first_bits(left - at))
            self.counts[bin] += left - kept
            left, bin = kept, bin - 1
        self.counts[bin] += left


def count_pairs(first: Tree, second: Tree, radii: Floats) -> Ints:
    """Return how many pairs are within each of some ascending radii."""
    *_, counts = np.zeros(len(radii), np.int64), *counts_so_far(first, second, radii)
    return counts


def counts_so_far(first: Tree, second: Tree, radii: Floats) -> Iterator[Ints]:
    for sinks in rounds(first, second, radii, lambda: Counts(np.zeros(len(radii), np.int64)), "pairs"):
        yield np.sum([sink.counts for sink in sinks], axis=0).cumsum()
