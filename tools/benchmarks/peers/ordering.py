"""Sorts a peer's queries along a Z-order curve, as a user can in NumPy, so that they share its caches."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from benchmarks.timing import Contender
from kdstore.results import Array

# NumPy sorts 16-bit keys by radix, which is fastest. More queries than this repay a finer grid.
MOST_FOR_SHORT_KEYS = 2**17
SHORT_KEY_BITS, LONG_KEY_BITS = 16, 24


def spatial_order(points: Array) -> Array:
    """Return the row numbers in Z-order on a grid over the points' box. In many dimensions, the first axes count."""
    key_bits = SHORT_KEY_BITS if len(points) <= MOST_FOR_SHORT_KEYS else LONG_KEY_BITS
    axes = np.array(points[:, :SHORT_KEY_BITS].T, order="C")
    spread = _spread_bits(len(axes), key_bits)
    axes -= axes.min(axis=1, keepdims=True)
    extents = axes.max(axis=1, keepdims=True)
    axes *= (len(spread) - 0.5) / np.where(extents > 0, extents, 1)
    keys = np.zeros(len(points), spread.dtype)
    for axis, cells in enumerate(axes.astype(np.intp)):
        keys |= spread.take(cells) << axis
    return keys.argsort(kind="stable" if key_bits == SHORT_KEY_BITS else None)


@cache
def _spread_bits(dim: int, key_bits: int) -> Array:
    """Return each cell number of one axis, with its bits moved `dim` places apart."""
    bits = key_bits // dim
    cells = np.arange(2**bits)
    return sum((cells >> bit & 1) << bit * dim for bit in range(bits)).astype(np.min_scalar_type(2**key_bits - 1))


def in_spatial_order(peer: Contender, is_ragged: bool) -> Contender:
    """Return the peer with a call that sorts the queries, asks, and puts the answers back in order.

    Ragged answers are lists, which a user need not move: the call only works out where each one is.
    """

    def call(*columns: Array) -> Any:
        order = spatial_order(columns[0])
        answer = peer.call(*(column.take(order, axis=0) for column in columns))
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return (answer, places) if is_ragged else [array.take(places, axis=0) for array in answer]

    def read_ragged(returned: tuple[Any, Array]) -> Iterator[Any]:
        found = peer.read(returned[0])
        return (found[place] for place in returned[1].tolist())

    return replace(peer, call=call, read=read_ragged if is_ragged else peer.read, whole=True)
