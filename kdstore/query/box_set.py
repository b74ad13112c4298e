"""The union of many boxes, indexed so that the cost of a test hardly grows with their number or their overlap."""

import numpy as np

from kdstore.query.box_tests import meet_any_box
from kdstore.results import Array, Floats

# So many of a node's boxes choose its split.
_SAMPLE = 8
# Infinite edges count as this far out when spreads are compared.
_FAR = 1e300


class BoxSet:
    """A complete binary tree of bounding boxes. There must be at least one box."""

    def __init__(self, lower: Floats, upper: Floats) -> None:
        count, dim = lower.shape
        self._dim, self._size = dim, 1 << (count - 1).bit_length()
        self._nodes = nodes = np.empty((2 * self._size, 2 * dim))
        size = self._size
        nodes[size:] = _in_tree_order(np.concatenate((lower, upper), axis=1), size)
        while size > 1:
            left, right, parents = nodes[size : 2 * size : 2], nodes[size + 1 : 2 * size : 2], nodes[size // 2 : size]
            np.minimum(left[:, :dim], right[:, :dim], out=parents[:, :dim])
            np.maximum(left[:, dim:], right[:, dim:], out=parents[:, dim:])
            size //= 2

    def holds_points(self, points: Array) -> Array:
        """Return whether each point is in some box."""
        return self._meets(points, points.shape[1], 0, 0)

    def meets_pages(self, boxes: Array) -> Array:
        """Return whether each of an outline's boxes has a point in common with some box."""
        return self._meets(boxes, 2 * boxes.shape[2], 0, boxes.shape[2])

    def holds_pages(self, boxes: Array) -> Array:
        """Return whether each of an outline's boxes lies wholly in one box. That is meeting, with corners swapped."""
        return self._meets(boxes, 2 * boxes.shape[2], boxes.shape[2], 0)

    def _meets(self, items: Array, stride: int, low: int, high: int) -> Array:
        meets = np.empty(len(items), np.uint8)
        meet_any_box(self._nodes, self._size, self._dim, items, len(items), stride, low, high, meets)
        return meets.view(bool)


def _in_tree_order(boxes: Floats, size: int) -> Floats:
    """Repeat the boxes up to `size`, and order them as a kd-tree would if their edges were coordinates."""
    order = np.arange(size)[None] % len(boxes)
    while (width := order.shape[1]) > 2:
        sample = boxes[order[:, :: max(1, width // _SAMPLE)].T].clip(-_FAR, _FAR)
        edges = boxes[order, np.ptp(sample, axis=0).argmax(axis=1)[:, None]]
        order = np.take_along_axis(order, edges.argpartition(width // 2, axis=1), axis=1).reshape(-1, width // 2)
    return boxes[order.ravel()]
