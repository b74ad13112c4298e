"""Sends a whole batch down the splits, which sorts it by home leaf."""

from typing import Annotated, Any

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.gil import FEW_QUERIES, Gil, kernel_with_gil, let_go
from kdstore.jit.memory import copy
from kdstore.jit.structs import Float64s, Int64s, Struct
from kdstore.pages.branch import entries_of, link
from kdstore.pages.page import Entries, Entry
from kdstore.pages.pager import DamagedPageError, Pager, fetch
from kdstore.pages.reader import Reader
from kdstore.results import Array, Floats, Ints
from kdstore.storage.layout import MAX_FANOUT
from kdstore.tree.embedding import positions_of


class Visit(Struct):
    """A page that part of a batch reaches. An array of entries runs beside the array of these."""

    parent: int  # the visit to the branch above
    child: int  # this page's place in it
    start: int  # the part of `order`
    stop: int
    needs_repair: bool


Visits = Annotated[Any, Visit]


class Route(Struct):
    points: Float64s
    width: int
    ids: Int64s
    has_ids: bool  # a query has none, and goes left on a tie
    order: Int64s
    spare: Int64s
    homes: Int64s  # the number of the leaf that each of `order` reaches; it shares the memory of `spare`
    stack: Int64s
    visits: Visits
    visited: int
    room: int  # for visits


@inlined
def _goes_left(route: Route, has_ids: bool, row: int, coordinate: float, value: float, tie: int) -> bool:
    return bool(route.ids[row] < tie if has_ids and coordinate == value else coordinate <= value)


@compiled
def _distribute(route: Route, entries: Entries, parent: int, start: int, stop: int) -> None:
    """Reorder part of the batch by child, and add a visit for each child that gets any."""
    order, spare, stack, width = route.order, route.spare, route.stack, route.width
    node, depth, has_ids = entries[0].right, 0, route.has_ids != 0
    while True:
        while node > 0 and stop - start > 1:
            split = entries[node]
            coordinates, value, tie, left = route.points + split.axis, split.value, split.tie, start
            for i in range(start, stop):
                order[left] = spare[i - left] = row = order[i]
                left += _goes_left(route, has_ids, row, coordinates[row * width], value, tie)
            right = stop - left
            if right > 0:
                copy(order + left, spare, right)
                stack[depth], stack[depth + 1] = split.right, stop
                depth += 2
            node, stop = split.left, left
        if start < stop:
            row = order[start]
            while node > 0:
                split = entries[node]
                goes_left = _goes_left(
                    route, has_ids, row, route.points[row * width + split.axis], split.value, split.tie
                )
                node = split.left if goes_left else split.right
            if route.visited == route.room:
                raise DamagedPageError("it is reached by more than one path")
            visit = route.visits[route.visited]
            visit.parent, visit.child, visit.start, visit.stop, visit.needs_repair = parent, ~node, start, stop, 0
            route.visited += 1
        if depth == 0:
            return
        depth -= 2
        node, start, stop = stack[depth], stop, stack[depth + 1]


@kernel_with_gil
def route_to_leaves(gil: Gil, pager: Pager, route: Route, count: int, reached: Entries) -> int:
    """Visit the pages that the batch reaches, and return how many. Parents come first, and no leaf is read."""
    if count > FEW_QUERIES:
        let_go(gil)
    root = route.visits[0]
    root.parent, root.child, root.start, root.stop, root.needs_repair = -1, 0, 0, count, 0
    reached[0], route.visited = pager.root[0], 1
    index = 0
    while index < route.visited:
        if reached[index].height > 0:
            entries, first = entries_of(pager.layout, fetch(pager, reached[index])), route.visited
            _distribute(route, entries, index, route.visits[index].start, route.visits[index].stop)
            for new in range(first, route.visited):
                reached[new] = entries[route.visits[new].child]
        index += 1
    for leaf in range(index):
        for position in range(route.visits[leaf].start, route.visits[leaf].stop if reached[leaf].height == 0 else 0):
            route.homes[position] = reached[leaf].page
    return index


@kernel
def route_to_subtrees(route: Route, count: int, subtrees: Entries, size: int) -> int:
    """Sort the batch among the subtrees of an outline, and return the number of visits."""
    link(subtrees, size)
    route.visited = 0
    _distribute(route, subtrees, -1, 0, count)
    return route.visited


def new_route(points: Floats, ids: Ints | None, room: int) -> Route:
    (count, width), stack = points.shape, np.empty(2 * MAX_FANOUT, np.int64)
    batch = points, width, 0 if ids is None else ids, ids is not None
    spare = np.empty(count + 1, np.int64)
    return Route(*batch, np.arange(count), spare, spare, stack, np.empty(room, Visit.dtype), 0, room)


def route(reader: Reader, points: Array, ids: Ints | None = None) -> tuple[Route, Array]:
    """Return the route, and the entry of each page that it visits. The tree must not be empty."""
    header = reader.header
    room = max(1, min(1 + len(points) * header.height, header.leaf_pages + header.branch_pages))
    found, reached = new_route(positions_of(reader.layout, points), ids, room), np.empty(room, Entry.dtype)
    return found, reached[: route_to_leaves(reader.gil, reader.pager, found, len(points), reached)]
