"""The region that many boxes make together, indexed so that its cost hardly grows with their number or overlap."""

import numpy as np

from kdstore.jit.compiling import inlined, kernel
from kdstore.jit.structs import Bytes, Float64s, Pointer, out_of_line
from kdstore.pages.page import head_of
from kdstore.query.regions import Region
from kdstore.query.search import Search, box_of, points_of
from kdstore.results import Array, Floats
from kdstore.space.base import Box, Space

_SAMPLE = 8  # so many of a node's boxes choose its split
_FAR = 1e300  # infinite edges count as this far out when spreads are compared


class BoxUnion(Region):
    nodes: Float64s  # of a `bounding_tree`: a lower and an upper corner each
    size: int  # where the boxes start among them

    may_pause = True

    def __init__(self, lower: Floats, upper: Floats) -> None:
        """There must be at least one box."""
        size = 1 << (len(lower) - 1).bit_length()
        self.set(nodes=bounding_tree(_in_tree_order(np.concatenate((lower, upper), axis=1), size)), size=size)

    def holds_points(self, space: Space, points: Array) -> Array:
        """Tell for each stored point, from Python, whether it is in some box."""
        _mark_points(space, self, points, len(points), marks := np.empty(len(points), np.uint8))
        return marks.view(bool)

    @out_of_line
    def overlaps(self, space: Space, boxes: Box, index: int) -> bool:
        """Tell whether a box meets one of these; with its corners swapped, whether it lies wholly in one."""
        lows, highs, stride, dim, node = boxes[0] + index, boxes[1] + index, boxes[2], space.dim, 1
        while node > 0:
            lower, upper, axis = self.nodes + 2 * dim * node, self.nodes + 2 * dim * node + dim, 0
            while (
                axis < dim
                and lower[axis] <= space.value_of(highs[axis * stride], axis)
                and space.value_of(lows[axis * stride], axis) <= upper[axis]
            ):
                axis += 1
            if axis < dim:
                node = node_after(node)
            elif node < self.size:
                node *= 2
            else:
                break
        return node > 0

    def children(self, space: Space, boxes: Box, size: int) -> int:
        found = 0
        for child in range(size):
            found |= self.overlaps(space, boxes, child) << child
        return found

    def meets(self, space: Space, search: Search, branch: Bytes) -> int:
        return self.children(space, box_of(space, search, branch, 0), head_of(branch).size)

    def holds(self, space: Space, search: Search, branch: Bytes) -> int:
        lows, highs, stride = box_of(space, search, branch, 0)
        return self.children(space, (highs, lows, stride), head_of(branch).size)

    def select(self, space: Space, search: Search, leaf: Bytes, first: int, axes: int) -> int:
        found, search.checks = 0, search.checks + head_of(leaf).count
        for row in range(head_of(leaf).count):
            search.rows[found] = row
            found += self.overlaps(space, points_of(space, leaf), row)
        return found


def bounding_tree(boxes: Floats) -> Floats:
    """Return the nodes over a power of two of boxes. Node i bounds nodes 2i and 2i + 1, and the boxes come last."""
    size, dim = len(boxes), boxes.shape[1] // 2
    nodes = np.empty((2 * size, 2 * dim))
    nodes[size:] = boxes
    while size > 1:
        left, right, parents = nodes[size : 2 * size : 2], nodes[size + 1 : 2 * size : 2], nodes[size // 2 : size]
        np.minimum(left[:, :dim], right[:, :dim], out=parents[:, :dim])
        np.maximum(left[:, dim:], right[:, dim:], out=parents[:, dim:])
        size //= 2
    return nodes


@inlined
def node_after(node: int) -> int:
    """Climb out of the subtrees that are done, and go on to the next sibling. After the last comes 0."""
    while node & 1:
        node >>= 1
    return node + (node > 0)


@kernel
def _mark_points(space: Space, union: BoxUnion, points: Pointer, count: int, marks: Bytes) -> None:
    for row in range(count):
        marks[row] = union.overlaps(space, (points, points, 1), row * space.dim)


def _in_tree_order(boxes: Floats, size: int) -> Floats:
    """Repeat the boxes up to `size`, and order them as a kd-tree would if their edges were coordinates."""
    order = np.arange(size)[None] % len(boxes)
    while (width := order.shape[1]) > 2:
        sample = boxes[order[:, :: max(1, width // _SAMPLE)].T].clip(-_FAR, _FAR)
        edges = boxes[order, np.ptp(sample, axis=0).argmax(axis=1)[:, None]]
        order = np.take_along_axis(order, edges.argpartition(width // 2, axis=1), axis=1).reshape(-1, width // 2)
    return boxes[order.ravel()]
