"""Rough distances between many queries and a leaf. Each lane has a query, and rows are taken a tile at a time.

Points are centred, scaled and rounded to a grid. Rounding moves a point by a known amount at most, so by the
triangle inequality, a row that is within some distance of a query is roughly within that distance plus a slack.
"""

import math
from typing import Any, ClassVar

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.memory import view
from kdstore.jit.simd import LANES, convert, first_lanes, load, minimum, splat, store, where
from kdstore.jit.structs import Bytes, Float32s, Float64s, Lanes, Pointer, Struct
from kdstore.jit.tiles import TILE, multiply_pairs, new_tile
from kdstore.results import Floats
from kdstore.space.base import Space

# The box around all points is scaled to this diagonal. With rounding, its square fits int32, and its half int16.
_DIAGONAL = 46_000
LEAST_DIAGONAL = 1e-100  # of a box whose scale is finite, and whose slack is far above distances that underflow
_ROUNDING, _UNDERFLOW = 2.0**-22, 1e-35  # more than one float32 operation can lose, relatively and absolutely
_INTEGER_ROUNDING = 1.001  # more than rounding two coordinates to integers can change their difference
_MOST_SLACK = 0.02  # of the distance to a neighbour: more lets so many leaves through that floats are quicker
_LIFT = 2**15  # makes a coordinate positive, so that cutting off its fraction rounds down


class Grid(Struct):
    """Rounds coordinates to float32, for any norm. A point becomes `words` numbers of 32 bits, and one more."""

    centre: Float64s
    scale: float
    slack: float  # the most that rounding can change a scaled distance
    words: int

    word: ClassVar[Any] = np.float32
    last_score: ClassVar[float] = math.inf

    def scaled(self, points: Pointer, stride: int, count: int, at: int, axis: int) -> Lanes:
        """Return one axis of 16 points. The first point stands in for those past `count`."""
        values = points + axis * stride
        lanes = where(first_lanes(count - at), load(values + min(at, count)), values[0])
        return (convert(lanes, self.centre) - self.centre[axis]) * self.scale

    def encode(self, dim: int, points: Pointer, stride: int, count: int, at: int, out: Pointer, width: int) -> None:
        """Write the words of 16 points, `width` apart. Both are laid out axis by axis."""
        for axis in range(dim):
            store(out + axis * width, convert(self.scaled(points, stride, count, at, axis), out))

    def accumulate(self, space: Space, total: Lanes, queries: Lanes, row: Lanes) -> Lanes:
        return space.accumulate_roughly(total, queries - row)

    def score(self, total: Lanes, last_word: Pointer) -> Lanes:
        """Turn a row's totals into numbers that are in the order of its reduced distances."""
        return total

    def to_reduced(self, scores: Lanes, last_words: Pointer) -> Lanes:
        return scores

    def limit_for(self, space: Space, limit: float) -> float:
        """Return a rough reduced distance that no row within an exact limit is beyond."""
        reach = space.from_length(space.to_length(limit) * self.scale + self.slack)
        return reach * (1 + (space.dim + 8) * _ROUNDING) + _UNDERFLOW


class IntegerGrid(Grid):
    """Rounds coordinates to int16, two in a word, for the Euclidean norm. The last word is the squared length.

    A squared distance is |q|² + |x|² - 2 q·x. That is exact in integers, and a quarter of the work of float32.
    """

    word, last_score = np.int32, 2**31 - 1

    def rounded(self, lanes: Lanes, like: Pointer) -> Lanes:
        return convert(lanes + (_LIFT + 0.5), like) - _LIFT

    def encode(self, dim: int, points: Pointer, stride: int, count: int, at: int, out: Pointer, width: int) -> None:
        lengths = splat(0, out)
        for axis in range(0, dim, 2):
            pairs = self.rounded(self.scaled(points, stride, count, at, axis), out) & 0xFFFF
            if axis + 1 < dim:
                pairs = pairs | self.rounded(self.scaled(points, stride, count, at, axis + 1), out) << 16
            store(out + axis // 2 * width, pairs)
            lengths = lengths + multiply_pairs(pairs, pairs)
        store(out + self.words * width, lengths)

    def accumulate(self, space: Space, total: Lanes, queries: Lanes, row: Lanes) -> Lanes:
        return total + multiply_pairs(queries, row)

    def score(self, total: Lanes, last_word: Pointer) -> Lanes:
        return last_word[0] - total - total

    def to_reduced(self, scores: Lanes, last_words: Pointer) -> Lanes:
        return scores + load(last_words)


def grid_for(space: Space, lower: Floats, upper: Floats, usual_length: float) -> Grid:
    """Return the quickest grid that is fine enough for points in a box, whose neighbours are about so far away."""
    centre = lower / 2 + upper / 2
    halves = np.maximum(upper - centre, centre - lower)
    radius = math.hypot(*halves.tolist())
    if space.needs_direction and radius > 1:
        centre, radius, halves = np.zeros(space.dim), 1.0, np.maximum(upper, -lower)  # they are unit vectors
    scale, slack = _DIAGONAL / 2 / radius, _INTEGER_ROUNDING * math.sqrt(space.dim)
    if space.sums_squares and slack < _MOST_SLACK * usual_length * scale:
        return IntegerGrid(centre, scale, slack, (space.dim + 1) // 2)
    return Grid(centre, scale, _ROUNDING * float(halves.sum()) * scale, space.dim)


@inlined
def width_for(count: int) -> int:
    """Return the room that each word of so many rows takes: whole tiles, in whole vectors."""
    return (count + TILE - 1) // TILE * TILE + LANES - 1 & -LANES


@compiled
def encode(grid: Grid, dim: int, points: Pointer, stride: int, count: int, out: Bytes, width: int) -> None:
    for at in range(0, width, LANES):
        grid.encode(dim, points, stride, count, at, view(out, 0, grid.word) + at, width)


@inlined
def _compare_tile(space: Space, grid: Grid, queries: Pointer, rows: Pointer, width: int) -> Lanes:
    """Return each query's least score among one tile of rows."""
    totals = new_tile(rows)
    for row in range(TILE):
        store(totals + row * LANES, splat(0, rows))
    for word in range(grid.words):
        lanes = load(queries + word * LANES)
        for row in range(TILE):
            total = totals + row * LANES
            store(total, grid.accumulate(space, load(total), lanes, splat(rows[word * width + row], rows)))
    last_words = rows + grid.words * width
    least = grid.score(load(totals), last_words)
    for row in range(1, TILE):
        least = minimum(grid.score(load(totals + row * LANES), last_words + row), least)
    return least


@inlined
def compare(space: Space, grid: Grid, queries: Bytes, rows: Bytes, count: int, nearest: Float32s) -> None:
    """Write the rough reduced distance from each of 16 encoded queries to the nearest of some encoded rows."""
    query_words, row_words, width = view(queries, 0, grid.word), view(rows, 0, grid.word), width_for(count)
    least = splat(grid.last_score, row_words)
    for at in range(0, count, TILE):
        least = minimum(_compare_tile(space, grid, query_words, row_words + at, width), least)
    store(nearest, convert(grid.to_reduced(least, query_words + grid.words * LANES), nearest))
