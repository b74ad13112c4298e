"""Sorts a batch of points by home leaf."""

import numpy as np

from kdstore.pages.page import Entry
from kdstore.pages.reader import Reader
from kdstore.results import Array, Ints
from kdstore.storage.layout import MAX_FANOUT
from kdstore.tree.routing import Route, Visit, route_to_leaves


def new_route(points: Array, ids: Ints | None, room: int) -> Route:
    count = len(points)
    return Route(
        points=points.astype(np.float64, copy=False),
        width=points.shape[1],
        ids=0 if ids is None else ids,
        has_ids=ids is not None,
        order=np.arange(count),
        spare=np.empty(count + 1, np.int64),
        stack=np.empty(2 * MAX_FANOUT, np.int64),
        visits=np.empty(room, Visit.dtype),
        room=room,
    )


def route(reader: Reader, points: Array, ids: Ints | None = None) -> tuple[Route, Array]:
    """The route, and the entry of each page that it visits. The tree must not be empty."""
    header = reader.header
    room = max(1, min(1 + len(points) * header.height, header.leaf_pages + header.branch_pages))
    found, reached = new_route(points, ids, room), np.empty(room, Entry.dtype)
    return found, reached[: route_to_leaves(reader.gil, reader.pager, found, len(points), reached)]
