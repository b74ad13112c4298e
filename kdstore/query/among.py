"""One query's nearest among some given ids, which are too few to be worth a tree."""

import numpy as np

from kdstore.jit.gil import Gil, kernel_with_gil
from kdstore.jit.memory import view
from kdstore.jit.structs import Bytes, Float64s, Int64s, Pointer, Struct
from kdstore.pages.block import find_row, read_points
from kdstore.pages.leaf import ids_of
from kdstore.pages.page import coordinates_of, head_of
from kdstore.pages.pager import fetch_block
from kdstore.query.filter import Filter
from kdstore.query.scan import scan
from kdstore.query.search import begin_call
from kdstore.query.shortlist import Request, Shortlist, begin, finish
from kdstore.space.base import Space


class Among(Struct):
    ids: Int64s  # sorted
    count: int


@kernel_with_gil
def find_nearest_among(
    gil: Gil, space: Space, search: Shortlist, filter: Filter, request: Request, given: Among, leaf: Bytes,
    stored: Pointer, point: Float64s,
) -> None:  # fmt: skip
    """Gather the ids' records into `leaf`, and scan it whenever it is full. The last two are room for a point."""
    pager, layout, head = search.pager, search.pager.layout, head_of(leaf)
    among, count = given.ids, given.count
    begin_call(search, filter, count)
    begin(space, search, request, 0)
    head.count, head.size, head.columns = 0, layout.capacities[0], 0
    block, last_id = pager.blank, -1
    for i in range(count):
        if among[i] >= 0 and (i == 0 or among[i] != among[i - 1]):
            if among[i] > last_id:
                block, last_id = fetch_block(pager, pager.tables[0], among[i])
            row, after = find_row(layout, block, among[i])
            if after > row:
                read_points(layout, block, row, after, view(stored, 0, np.uint8))
                for axis in range(space.dim):
                    coordinates_of(space, leaf)[axis * head.size + head.count] = stored[axis]
                if space.embedded:
                    for axis in range(space.dim):
                        point[axis] = stored[axis]
                    space.embed(point)
                    for axis in range(space.dim, layout.tree_dim):
                        coordinates_of(space, leaf)[axis * head.size + head.count] = point[axis]
                ids_of(layout, leaf)[head.count] = among[i]
                head.count += 1
        if head.count == head.size or i == count - 1:
            scan(space, search, leaf)
            head.count = 0
    finish(space, search, 0)
