"""Regions: balls, boxes and all of space. Each says which children of a branch it meets or holds, and which rows."""

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.jit.compress import append_places
from kdstore.jit.memory import prefetch, view
from kdstore.jit.simd import LANES, bits, first_bits, lowest_bit, maximum, splat
from kdstore.jit.structs import Bytes, Float64s, Struct, out_of_line
from kdstore.pages.page import head_of
from kdstore.query.home import go_home, holds_ball, margin_in
from kdstore.query.search import (
    Frame,
    Search,
    box_of,
    loosened,
    measure_children,
    measure_leaf,
    points_of,
    position_of,
    refine,
    rows_within,
    set_point,
    tightened,
)
from kdstore.space.base import Box, Space


class Region(Struct):
    """A batch of regions, and which is in hand. A thread needs one of its own."""

    has_distances = False
    may_pause = False  # whether one of them can take so long that the kernel must return before it is done

    def choose(self, space: Space, search: Search, query: int, upcoming: int) -> None:
        """Take up one region of the batch. That of `upcoming` will be wanted soon."""

    def find_step(self, space: Space, search: Search) -> int:
        """Return a step of the search's path whose cell holds all of the region. Step 0 is the root."""
        return 0

    def meets(self, space: Space, search: Search, branch: Bytes) -> int:
        """Return a bit for each child that may have a point in the region."""
        raise NotImplementedError

    def holds(self, space: Space, search: Search, branch: Bytes) -> int:
        """Return a bit for each child that is sure to lie wholly inside."""
        return 0

    def axes_to_read(self, space: Space, search: Search, frame: Frame, child: int) -> tuple[int, int]:
        """Return the first of the coordinates that decide about a child's rows, and how many they are."""
        return 0, space.dim

    def select(self, space: Space, search: Search, leaf: Bytes, first: int, axes: int) -> int:
        """List the leaf's rows that are inside in `search.rows`, and return how many."""
        raise NotImplementedError

    def measure(self, space: Space, search: Search, leaf: Bytes, count: int, distances: Float64s) -> None:
        """Write the distances of the first `count` of `search.rows`, if the region has distances."""


class Everywhere(Region):
    """All of space, in which only the filter chooses."""

    may_pause = True

    def meets(self, space: Space, search: Search, branch: Bytes) -> int:
        return ~(-2 << head_of(branch).size - 1)  # type: ignore[no-any-return]

    def holds(self, space: Space, search: Search, branch: Bytes) -> int:
        return self.meets(space, search, branch)

    def axes_to_read(self, space: Space, search: Search, frame: Frame, child: int) -> tuple[int, int]:
        return 0, 0

    def select(self, space: Space, search: Search, leaf: Bytes, first: int, axes: int) -> int:
        count, rows, passing, found = head_of(leaf).count, search.rows, view(search.passing, 0, np.uint16), 0
        search.checks += count
        for at in range(0, count, LANES):
            chosen = passing[at // LANES] if search.filter.has_where else first_bits(count - at)
            found += append_places(rows + found, at, chosen)
        return found


class Balls(Region):
    centres: Float64s
    radii: Float64s
    radius: float
    reach: float  # no greater reduced distance is inside
    sure_reach: float  # every reduced distance up to this is

    has_distances = True

    def choose(self, space: Space, search: Search, query: int, upcoming: int) -> None:
        prefetch(self.centres + upcoming * space.dim)
        prefetch(self.radii + upcoming)
        radius = self.radii[query]
        set_point(space, search, self.centres + query * space.dim, radius)
        if radius != self.radius:
            self.set_radius(space, radius)
        search.limit = self.reach

    def set_radius(self, space: Space, radius: float) -> None:
        self.radius = radius
        if space.is_approximate_at(radius):
            self.reach, self.sure_reach = loosened(space.to_reduced(radius)), tightened(space.to_reduced(radius))
        else:
            self.reach = self.sure_reach = space.reach_of(radius)

    def find_step(self, space: Space, search: Search) -> int:
        step = go_home(space, search, position_of(space, search))
        while step > 0 and not holds_ball(space, search, step):
            step -= 1
        return step

    def meets(self, space: Space, search: Search, branch: Bytes) -> int:
        return measure_children(space, search, branch, search.gaps, False, self.reach)

    def holds(self, space: Space, search: Search, branch: Bytes) -> int:
        inside = measure_children(space, search, branch, search.gaps, True, self.reach)
        unchecked = inside if space.is_approximate_at(self.radius) else 0
        while unchecked:
            child = lowest_bit(unchecked)
            unchecked &= unchecked - 1
            # A heap of equal points on the ball's edge is still counted whole.
            box, reduced = box_of(space, search, branch, child), search.gaps[child]
            if reduced > self.sure_reach and not space.is_heap_within(box, search.point, reduced, self.radius):
                inside &= ~(1 << child)
        return inside

    def axes_to_read(self, space: Space, search: Search, frame: Frame, child: int) -> tuple[int, int]:
        return space.first_scanned_axis(), space.measured_axes()[1]

    def select(self, space: Space, search: Search, leaf: Bytes, first: int, axes: int) -> int:
        count = rows_within(search, leaf, measure_leaf(space, search, leaf))
        return self.settle_edge(space, search, leaf, count) if space.is_approximate_at(self.radius) else count

    @out_of_line
    def settle_edge(self, space: Space, search: Search, leaf: Bytes, count: int) -> int:
        """Keep those of `search.rows` that are truly within the radius. Only rows at its edge can be in doubt."""
        rows, is_in_doubt, kept = search.rows, False, 0
        for i in range(count):
            is_in_doubt |= search.reduced[rows[i]] > self.sure_reach
        if not is_in_doubt:
            return count
        refine(space, search, leaf, count, search.refined)
        for i in range(count):
            rows[kept] = rows[i]
            kept += search.refined[i] <= self.radius
        return kept

    def measure(self, space: Space, search: Search, leaf: Bytes, count: int, distances: Float64s) -> None:
        if space.needs_refining(search.has_lost_sums) or space.is_approximate_at(self.radius):
            refine(space, search, leaf, count, distances)
            return
        rows, reduced = search.rows, search.reduced
        for i in range(count):
            distances[i] = reduced[rows[i]]
        space.to_distances(distances, count)


class Boxes(Region):
    """Boxes that points are compared with axis by axis, in any space."""

    lowers: Float64s
    uppers: Float64s
    lower: Float64s
    upper: Float64s

    def choose(self, space: Space, search: Search, query: int, upcoming: int) -> None:
        prefetch(self.lowers + upcoming * space.dim)
        prefetch(self.uppers + upcoming * space.dim)
        self.lower, self.upper = self.lowers + query * space.dim, self.uppers + query * space.dim
        for axis in range(space.dim):
            if not self.lower[axis] <= self.upper[axis]:
                raise InvalidInputError("a box is out of order")  # only a single call brings one

    def find_step(self, space: Space, search: Search) -> int:
        step = 0 if space.splits_embedded else go_home(space, search, self.lower)
        while step > 0 and not (
            margin_in(space, search, step, self.lower) > 0 and margin_in(space, search, step, self.upper) > 0
        ):
            step -= 1
        return step

    def overlaps(self, space: Space, boxes: Box, at: int, first: int, axes: int) -> int:
        """Return a bit for each of 16 boxes that meets this one; with their corners swapped, that lies inside it."""
        (lows, highs, stride), lower, upper, outside = boxes, self.lower, self.upper, splat(0, self.lower)
        for axis in range(first, first + axes):
            above = space.values_at(lows + at + axis * stride, axis, lower) - upper[axis]
            below = lower[axis] - space.values_at(highs + at + axis * stride, axis, lower)
            outside = maximum(outside, maximum(above, below))
        return int(bits(outside <= 0))

    def children(self, space: Space, boxes: Box, size: int) -> int:
        found = 0
        for at in range(0, size, LANES):
            found |= (self.overlaps(space, boxes, at, 0, space.dim) & first_bits(size - at)) << at
        return found

    def meets(self, space: Space, search: Search, branch: Bytes) -> int:
        return self.children(space, box_of(space, search, branch, 0), head_of(branch).size)

    def holds(self, space: Space, search: Search, branch: Bytes) -> int:
        lows, highs, stride = box_of(space, search, branch, 0)
        return self.children(space, (highs, lows, stride), head_of(branch).size)

    def axes_to_read(self, space: Space, search: Search, frame: Frame, child: int) -> tuple[int, int]:
        """Leave out the axes on which the child lies inside. A box that holds some children crosses others on few."""
        if frame.inside == 0:
            return 0, space.dim
        (lows, highs, stride), first, last = box_of(space, search, frame.branch, child), space.dim, -1
        for axis in range(space.dim):
            low, high = space.value_of(lows[axis * stride], axis), space.value_of(highs[axis * stride], axis)
            if (low < self.lower[axis]) | (high > self.upper[axis]):
                first, last = min(first, axis), axis
        return first, max(0, last + 1 - first)

    def rows_inside(self, space: Space, search: Search, leaf: Bytes, first: int, axes: int) -> int:
        points, count, rows, found = points_of(space, leaf), head_of(leaf).count, search.rows, 0
        for at in range(0, count, LANES):
            inside = self.overlaps(space, points, at, first, axes) & first_bits(count - at)
            found += append_places(rows + found, at, inside)
        return found

    def select(self, space: Space, search: Search, leaf: Bytes, first: int, axes: int) -> int:
        search.checks += head_of(leaf).count
        # The usual dimensions get loops of their own, unrolled.
        if axes == 3:
            return self.rows_inside(space, search, leaf, first, 3)
        if axes == 2:
            return self.rows_inside(space, search, leaf, first, 2)
        return self.rows_inside(space, search, leaf, first, axes)
