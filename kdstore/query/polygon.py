"""A polygon as a region. A cell that no edge touches is all inside or all outside, and one of its corners says which.

A point is inside if it is on an edge, or if a ray from it to the right crosses more rising edges than falling ones.
Polygons that overlap therefore make their union, with no new vertex to round.
"""

import math

import numpy as np

from kdstore.inputs.polygons import Area
from kdstore.jit.compress import append_places
from kdstore.jit.memory import clear
from kdstore.jit.simd import LANES, absolute, bits, first_bits, load, lowest_bit, mask_of, store, where
from kdstore.jit.structs import Bytes, Float64s, Int64s, out_of_line
from kdstore.pages.leaf import extent
from kdstore.pages.page import head_of
from kdstore.query.box_union import bounding_tree, node_after
from kdstore.query.orientation import TERMS, side_of
from kdstore.query.regions import Region
from kdstore.query.search import Frame, Search, box_of, points_of
from kdstore.space.base import Box, Space
from kdstore.storage.layout import Layout

Window = tuple[float, float, float, float]  # the least x and y, and the greatest

_OUTSIDE, _ACROSS, _INSIDE = range(3)
_ROUNDING = 2.0**-50  # of the sizes of two products of differences: more than their difference can be wrong by


class Polygon(Region):
    edges: Float64s  # x0, y0, x1 and y1 of each, with y0 <= y1
    windings: Float64s  # of each: 1 if it rises, and -1 if it was turned round
    nodes: Float64s  # a `bounding_tree` of them
    size: int  # where they start among the nodes
    x_axis: int
    y_axis: int
    shifts: Float64s  # an x and a y for each image of a point that may be inside, where axes wrap
    shift_count: int
    # At these heights are poles that it reaches, where every point is inside.
    south: float
    north: float
    # The points in hand.
    xs: Float64s
    ys: Float64s
    turns: Float64s  # the sum of the windings that each one's ray has crossed
    inside: Int64s  # a word of bits for each vector
    terms: Float64s
    held: int  # the children that `meets` last found wholly inside, for `holds`

    may_pause = True

    def __init__(self, area: Area, layout: Layout) -> None:
        edges, room = area.edges.copy(), layout.leaf_capacity() + 2 * LANES
        is_falling, size = edges[:, 1] > edges[:, 3], 1 << max(0, len(edges) - 1).bit_length()
        edges[is_falling] = edges[is_falling][:, [2, 3, 0, 1]]
        boxes = np.tile([math.inf, math.inf, -math.inf, -math.inf], (size, 1))
        boxes[: len(edges), :2] = np.minimum(edges[:, :2], edges[:, 2:])
        boxes[: len(edges), 2:] = np.maximum(edges[:, :2], edges[:, 2:])
        self.set(edges=edges, nodes=bounding_tree(boxes), size=size, x_axis=area.x_axis, y_axis=1 - area.x_axis)
        self.set(shifts=area.shifts, shift_count=len(area.shifts), south=area.poles[0], north=area.poles[1])
        self.set(xs=np.zeros(room), ys=np.zeros(room), terms=np.empty(TERMS))
        self.set(windings=1.0 - 2 * is_falling, turns=np.empty(room), inside=np.empty(room // LANES, np.int64))

    def next_edge(self, node: int, window: Window) -> int:
        """Return the node of the first edge from this node on whose box meets the window, or 0."""
        while node > 0:
            box = self.nodes + 4 * node
            if (box[0] > window[2]) | (box[1] > window[3]) | (box[2] < window[0]) | (box[3] < window[1]):
                node = node_after(node)
            elif node < self.size:
                node *= 2
            else:
                break
        return node

    def is_touched(self, window: Window) -> bool:
        """Tell whether an edge may pass through the window."""
        node = self.next_edge(1, window)
        while node > 0:
            edge = self.edges + 4 * (node - self.size)
            across, up = edge[2] - edge[0], edge[3] - edge[1]
            below, above = across * (window[1] - edge[1]), across * (window[3] - edge[1])
            left, right = up * (window[0] - edge[0]), up * (window[2] - edge[0])
            doubt = _ROUNDING * (abs(below) + abs(above) + abs(left) + abs(right))
            if max(below, above) - left >= -doubt and min(below, above) - right <= doubt:
                return True
            node = self.next_edge(node_after(node), window)
        return False

    @out_of_line
    def mark(self, search: Search, count: int) -> None:
        """Set the bits in `inside` of those of the points in hand that are."""
        (west, _), (south, north) = extent(self.xs, self.xs, count), extent(self.ys, self.ys, count)
        window, words = (west, south, math.inf, north), (count + LANES - 1) // LANES
        clear(self.turns, words * LANES)
        node = self.next_edge(1, window)
        while node > 0:
            for word in range(words):
                self.cross(node - self.size, word, first_bits(count - word * LANES))
            search.checks += count
            node = self.next_edge(node_after(node), window)
        for word in range(words):
            self.inside[word] |= bits(load(self.turns + word * LANES) > 0.0) & first_bits(count - word * LANES)

    def cross(self, number: int, word: int, valid: int) -> None:
        """Note which of 16 points have a ray that crosses the edge, and which are on it."""
        edge, xs, ys = self.edges + 4 * number, self.xs + word * LANES, self.ys + word * LANES
        level = bits(edge[1] <= load(ys)) & bits(load(ys) <= edge[3]) & valid
        if level == 0:
            return
        first, second = (edge[2] - edge[0]) * (load(ys) - edge[1]), (edge[3] - edge[1]) * (load(xs) - edge[0])
        left = bits(second < first)
        unsure = level & bits(absolute(first - second) <= _ROUNDING * (absolute(first) + absolute(second)))
        while unsure:
            lane = lowest_bit(unsure)
            unsure &= unsure - 1
            side = side_of(edge, xs[lane], ys[lane], self.terms)
            left = left & ~(1 << lane) | (side > 0) << lane
            self.inside[word] |= (side == 0 and min(edge[0], edge[2]) <= xs[lane] <= max(edge[0], edge[2])) << lane
        turns, crossing = self.turns + word * LANES, mask_of(level & left & bits(load(ys) < edge[3]))
        store(turns, where(crossing, load(turns) + self.windings[number], load(turns)))

    @out_of_line
    def judge(self, space: Space, search: Search, boxes: Box, child: int) -> int:
        """Say where a child lies."""
        lows, highs, x_axis, y_axis = boxes[0] + child, boxes[1] + child, self.x_axis, self.y_axis
        x_at, y_at = x_axis * boxes[2], y_axis * boxes[2]
        west, east = space.value_of(lows[x_at], x_axis), space.value_of(highs[x_at], x_axis)
        south, north = space.value_of(lows[y_at], y_axis), space.value_of(highs[y_at], y_axis)
        verdict = _ACROSS if south <= self.south or north >= self.north else _OUTSIDE
        for image in range(self.shift_count):
            right, up = self.shifts[2 * image], self.shifts[2 * image + 1]
            if self.is_touched((west + right, south + up, east + right, north + up)):
                verdict = _ACROSS
                continue
            self.xs[0], self.ys[0], self.inside[0] = east + right, south + up, 0
            self.mark(search, 1)
            if self.inside[0]:
                return _INSIDE
        return verdict

    def meets(self, space: Space, search: Search, branch: Bytes) -> int:
        met, self.held = 0, 0
        for child in range(head_of(branch).size):
            verdict = self.judge(space, search, box_of(space, search, branch, 0), child)
            met |= (verdict != _OUTSIDE) << child
            self.held |= (verdict == _INSIDE) << child
        return met

    def holds(self, space: Space, search: Search, branch: Bytes) -> int:
        return self.held

    def axes_to_read(self, space: Space, search: Search, frame: Frame, child: int) -> tuple[int, int]:
        return 0, 2

    def select(self, space: Space, search: Search, leaf: Bytes, first: int, axes: int) -> int:
        (points, _, stride), count, found = points_of(space, leaf), head_of(leaf).count, 0
        xs, ys = points + self.x_axis * stride, points + self.y_axis * stride
        for at in range(0, count, LANES):
            heights = space.values_at(ys + at, self.y_axis, self.ys)
            self.inside[at // LANES] = bits(heights <= self.south) | bits(self.north <= heights)
        for image in range(self.shift_count):
            for at in range(0, count, LANES):
                store(self.xs + at, space.values_at(xs + at, self.x_axis, self.xs) + self.shifts[2 * image])
                store(self.ys + at, space.values_at(ys + at, self.y_axis, self.ys) + self.shifts[2 * image + 1])
            self.mark(search, count)
        for at in range(0, count, LANES):
            found += append_places(search.rows + found, at, self.inside[at // LANES] & first_bits(count - at))
        search.checks += count
        return found
