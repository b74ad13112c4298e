"""Tests points and pages against many boxes at once."""

from kdstore.jit.compiling import kernel
from kdstore.jit.structs import Bytes, Float64s, Pointer


@kernel
def meet_any_box(
    nodes: Float64s, boxes: int, dim: int, items: Pointer, count: int, stride: int, low: int, high: int, meets: Bytes
) -> None:
    """Mark each item that meets some box. An item's corners start at its numbers `low` and `high`.

    A node is a lower and an upper corner. Node i bounds nodes 2i and 2i + 1, and the boxes start at node `boxes`.
    """
    for item in range(count):
        lows, highs, node = items + item * stride + low, items + item * stride + high, 1
        while node > 0:
            corners, axis = nodes + 2 * dim * node, 0
            while axis < dim and corners[axis] <= highs[axis] and lows[axis] <= corners[dim + axis]:
                axis += 1
            if axis < dim:
                # Climb out of the subtrees that are done, and go on to the next sibling. Above the root is 0.
                while node & 1:
                    node >>= 1
                node += node > 0
            elif node < boxes:
                node *= 2
            else:
                break
        meets[item] = node > 0
