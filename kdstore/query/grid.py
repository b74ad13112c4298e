"""Counts the records in each cell of a grid, and finds their centroids, in one pass over the leaves."""

import math
from typing import Annotated, Any

import numpy as np

from kdstore.inputs.grids import Mesh
from kdstore.jit.simd import LANES, convert, maximum, minimum, splat, store, where
from kdstore.jit.structs import Bytes, Float64s, Int32s, Lanes, Struct, out_of_line
from kdstore.pages.page import head_of
from kdstore.query.box_union import BoxUnion
from kdstore.query.in_region import tally_in
from kdstore.query.scope import Scope, require_room
from kdstore.query.search import Search, points_of
from kdstore.query.sinks import Tally
from kdstore.results import Grid
from kdstore.space.base import Circle, Space

_COPIES = 2  # the totals, and the result that is made from them


class Ruler(Struct):
    """One axis of the grid. Its cell i starts at `i * step + lower`, as in `numpy.linspace`."""

    lower: float
    upper: float
    step: float
    last: float  # the number of the last cell
    # Where it wraps, stored coordinates from `start` to `end` are `shift` below the grid's, and others a turn away.
    period: float
    start: float
    end: float
    shift: float

    def unwrapped(self, values: Lanes) -> Lanes:
        turned = where(self.end < values, values + (self.shift - self.period), values + self.shift)
        turned = where(values < self.start, values + (self.shift + self.period), turned)
        return minimum(maximum(turned, self.lower), self.upper)  # a pole has any longitude

    def cells_of(self, values: Lanes, whole: Int32s, like: Float64s) -> Lanes:
        guess = minimum(maximum((values - self.lower) * (1 / self.step), 0.0), self.last)
        cells = convert(convert(guess, whole), like)
        cells = where(values < cells * self.step + self.lower, cells - 1.0, cells)
        cells = where((cells + 1.0) * self.step + self.lower <= values, cells + 1.0, cells)
        return minimum(maximum(cells, 0.0), self.last)


class Bins(Tally):
    rulers: Annotated[Any, Ruler]
    totals: Float64s  # for each cell, its count and the sum of each coordinate
    # The leaf in hand.
    room: int
    values: Float64s  # `room` for each axis
    cells: Int32s

    @out_of_line
    def add(self, space: Space, search: Search, leaf: Bytes, count: int) -> None:
        (points, _, stride), dim, room = points_of(space, leaf), space.dim, self.room
        rows, values, cells, totals = search.rows, self.values, self.cells, self.totals
        for at in range(0, head_of(leaf).count, LANES):
            numbers = splat(0, values)
            for axis in range(dim):
                ruler, lanes = self.rulers[axis], space.values_at(points + (axis * stride + at), axis, values)
                if ruler.period:
                    lanes = ruler.unwrapped(lanes)
                store(values + (axis * room + at), lanes)
                if ruler.last:
                    numbers = numbers * (ruler.last + 1) + ruler.cells_of(lanes, cells, values)
            store(cells + at, convert(numbers, cells))
        for i in range(count):
            row = rows[i]
            total = totals + cells[row] * (1 + dim)
            total[0] += 1
            for axis in range(dim):
                total[1 + axis] += values[axis * room + row]


def grid(scope: Scope, mesh: Mesh) -> Grid:
    layout, size = scope.tree.layout, math.prod(mesh.shape)
    dim, room, circles = layout.dim, layout.leaf_capacity() + LANES, layout.space.circles()
    require_room(_COPIES * 8 * size * (1 + dim), "ask for fewer cells")
    cells = (*mesh.shape, *[1] * (dim - len(mesh.shape)))
    rulers = list(map(_ruler, mesh.lower.tolist(), mesh.upper.tolist(), cells, map(circles.get, range(dim))))
    totals = np.zeros((size, 1 + dim))
    bins = Bins(rulers=np.array(rulers, Ruler.dtype), totals=totals, room=room)
    bins.set(values=np.empty(dim * room), cells=np.empty(room, np.int32))
    with scope.tree.snapshot.mapping.reading_ahead():
        tally_in(scope, BoxUnion(*mesh.pieces), bins)
    with np.errstate(invalid="ignore"):
        centroids = totals[:, 1:] / totals[:, :1]
        for axis, (start, period) in circles.items():
            along = centroids[:, axis]
            along -= np.floor((along - start) / period) * period * ((along < start) | (along > start + period))
    return Grid(totals[:, 0].astype(np.int64).reshape(mesh.shape), centroids.reshape(*mesh.shape, dim))


def _ruler(lower: float, upper: float, cells: int, circle: Circle | None) -> tuple[float, ...]:
    step = (upper - lower) / cells
    if circle is None:
        return lower, upper, step, cells - 1, 0, 0, 0, 0
    seam, period = circle
    # The same remainders as points get, so that one on the box's first edge is not taken for a whole turn later.
    start = math.remainder(lower, period) if seam else lower % period % period
    start = seam if start == seam + period else start
    end = math.inf if upper - lower >= period else math.nextafter(start + period, -math.inf)
    return lower, upper, step, cells - 1, period, start, end, period * round((lower - start) / period)
