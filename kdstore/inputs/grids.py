"""Checks the arguments of `grid` and `thin`."""

import math
from typing import Any, NamedTuple

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import as_boxes, as_count, as_matrix, as_per_axis, for_each_axis, is_bare, show
from kdstore.results import Floats
from kdstore.space.base import GREATEST_COORDINATE
from kdstore.storage.layout import Layout

MOST_CELLS = 2**31 - 1
_MOST_AXES = 32  # with several cells or one; NumPy's arrays have a limit
_LEAST_STEP = 1e-300  # its inverse must be finite


class Mesh(NamedTuple):
    """A box, and how many cells it has on each of the first axes."""

    lower: Floats
    upper: Floats  # above `lower`, even across the date line
    shape: tuple[int, ...]
    pieces: tuple[Floats, Floats]  # of the box, as stored points are compared with it


def as_mesh(lo: Any, hi: Any, shape: Any, layout: Layout) -> Mesh:
    counts = [shape] * layout.dim if is_bare(shape) else shape
    if not 0 < len(counts) <= min(layout.dim, _MOST_AXES):
        most = min(layout.dim, _MOST_AXES)
        raise InvalidInputError(f"shape must give the cells on each of 1 to {most} axes, not {show(shape)}")
    counts = tuple(as_count(count, "each number in shape") for count in counts)
    if math.prod(counts) > MOST_CELLS:
        raise InvalidInputError(f"a grid can have {MOST_CELLS:,} cells, not {' x '.join(map(show, counts))}")
    lower, upper = _corner(lo, "lo", -math.inf, counts, layout), _corner(hi, "hi", math.inf, counts, layout)
    pieces = as_boxes(lower, upper, layout)[:2]
    for axis, (seam, period) in layout.space.circles().items():
        lower[axis], upper[axis] = (
            seam + period * (edge > 0) if math.isinf(edge) else edge for edge in (lower[axis], upper[axis])
        )
        if upper[axis] < lower[axis]:
            upper[axis] += period * math.ceil((lower[axis] - upper[axis]) / period)
    for axis, (low, high, count) in enumerate(zip(lower.tolist(), upper.tolist(), counts, strict=False)):
        if count > 1 and not _LEAST_STEP <= (high - low) / count < math.inf:
            raise InvalidInputError(f"axis {axis} cannot have {count} cells from {low:g} to {high:g}")
    return Mesh(lower, upper, counts, pieces)


def as_sizes(size: Any, layout: Layout) -> Floats:
    sizes = for_each_axis(as_per_axis(size, "size"), layout.dim, "size")
    if not (min(sizes) > 0 and max(sizes) <= GREATEST_COORDINATE):
        raise InvalidInputError(f"size must be above 0, and at most {GREATEST_COORDINATE:g}, not {show(size)}")
    return np.array(sizes)


def _corner(values: Any, what: str, endless: float, shape: tuple[int, ...], layout: Layout) -> Floats:
    """A corner may leave out the axes that the shape does. The box has no end on those."""
    if not is_bare(values) and len(values) == len(shape) < layout.dim:
        values = [*values, *[endless] * (layout.dim - len(shape))]
    corner, is_single = as_matrix(values, layout, what)
    if not is_single:
        raise InvalidInputError(f"grid takes one box, with corners of shape ({layout.dim},)")
    return np.array(corner[0], np.float64)
