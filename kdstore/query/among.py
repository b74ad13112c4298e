"""One query's nearest among some given ids, which are too few to be worth a tree."""

import math

from kdstore.jit.gil import Gil, kernel_with_gil
from kdstore.jit.memory import view
from kdstore.jit.structs import Bytes, Float64s, Int64s, Pointer
from kdstore.pages.block import block_of, find_row
from kdstore.pages.leaf import ids_of
from kdstore.pages.page import coordinates_of, head_of
from kdstore.pages.pager import fetch_block
from kdstore.query.search import Filter, Search, begin_call, set_query
from kdstore.query.shortlist import begin, finish, scan
from kdstore.space.base import GEO, Space
from kdstore.space.measuring import to_unit_vector


@kernel_with_gil
def find_nearest_among(
    gil: Gil,
    space: Space,
    search: Search,
    rule: Filter,
    query: Float64s,
    among: Int64s,
    count: int,
    k: int,
    leaf: Bytes,
    point: Pointer,
    distances: Float64s,
    ids: Int64s,
) -> None:
    """Gathers the sorted ids' records into `leaf`, and scans it whenever it is full. `point` has the store's dtype."""
    pager, layout, head = search.pager, search.pager.layout, head_of(leaf)
    begin_call(search, rule, count)
    search.k = k
    set_query(space, search, query, query)
    begin(space, search, math.inf)
    head.count, head.size, head.columns = 0, layout.capacity, 0
    block, last_id = pager.blank, -1
    for i in range(count):
        if among[i] >= 0 and (i == 0 or among[i] != among[i - 1]):
            if among[i] > last_id:
                block, last_id = fetch_block(pager, among[i])
            row, after = find_row(layout, block, among[i])
            if after > row:
                stored = view(block_of(layout, block).points, row * layout.point_bytes, point)
                target, vector = coordinates_of(space, leaf) + head.count, search.reduced
                for axis in range(layout.dim):
                    target[axis * head.size] = stored[axis]
                if space.metric == GEO:
                    to_unit_vector(float(stored[0]), float(stored[1]), vector)
                    for axis in range(3):
                        target[(2 + axis) * head.size] = vector[axis]
                ids_of(layout, leaf)[head.count] = among[i]
                head.count += 1
        if head.count == head.size or i == count - 1:
            scan(space, search, leaf)
            head.count = 0
    finish(search, distances, ids, k)
