"""One simple query, with as little Python as can be: at this size, overhead is most of the cost.

Each function releases its reader. None means that the general path must answer, or name what is wrong with the query.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.jit.simd import LANES
from kdstore.pages.reader import DamagedPageError, Reader
from kdstore.query.among import find_nearest_among
from kdstore.query.bins import QueueFullError
from kdstore.query.filter import NO_FILTER
from kdstore.query.in_region import balls, boxes
from kdstore.query.nearest import find_nearest
from kdstore.query.scope import FIRST, USUAL_K, search_for
from kdstore.query.shortlist import Request
from kdstore.query.sinks import Hits
from kdstore.query.traversal import find_in_regions
from kdstore.results import Ints, Neighbors
from kdstore.storage.layout import Layout

_MOST_HITS = 4096
_MOST_AMONG = 2**16

_LEFT_TO_GENERAL_PATH = InvalidInputError, DamagedPageError, QueueFullError
_new_tuple = tuple.__new__  # twice as quick as calling Neighbors


class _Buffers:
    """A reader's arrays for one query, and kernels that are bound to them."""

    def __init__(self, layout: Layout) -> None:
        dim, self.space = layout.dim, layout.space
        self.leaf, self.like = np.zeros(layout.page_bytes, np.uint8), np.empty(1, layout.dtype)
        self.lower, self.upper, self.radius = np.empty(dim), np.empty(dim), np.empty(1)
        self.ids, self.distances = np.empty(_MOST_HITS + LANES, np.int64), np.empty(_MOST_HITS + LANES)
        self.nearest_distances, self.nearest_ids, self.count = self.distances, self.ids, np.empty(1, np.int64)
        self.request = Request(self.lower, self.distances, self.ids)
        self.regions: dict[tuple[bool, bool], Callable[[], int]] = {}
        self.nearest: Callable[[], int]
        self.k = self.serial = 0


def nearest(reader: Reader, point: Any, k: int) -> Neighbors | None:
    try:
        buffers = reader.single or _new_buffers(reader)
        if buffers.k != k or not buffers.serial == reader.serial == (reader.writer or reader.committed).serial:
            if not 0 < k <= min(reader.header.count, USUAL_K):
                return None
            _bind_nearest(reader, buffers, k)
        buffers.lower[...] = point
        buffers.nearest()
        return _new_tuple(Neighbors, (buffers.nearest_distances.copy(), buffers.nearest_ids.copy()))
    except _LEFT_TO_GENERAL_PATH:
        return None
    finally:
        reader.release()


def nearest_limited(
    reader: Reader, point: Any, k: int, max_distance: float, max_checks: int, among: Ints | None
) -> Neighbors | None:
    try:
        if not 0 < k <= USUAL_K or (among is not None and (max_checks or len(among) > _MOST_AMONG)):
            return None
        buffers, search = reader.single or _new_buffers(reader), search_for(reader, k)
        buffers.lower[...], request = point, buffers.request
        request.k, request.max_distance, request.max_checks = k, max_distance, max_checks
        if among is None:
            find_nearest(reader.gil, buffers.space, search, NO_FILTER, request, FIRST, 0, 1)
        else:
            records = np.sort(among), len(among), buffers.leaf, buffers.like
            find_nearest_among(reader.gil, buffers.space, search, NO_FILTER, request, *records)
        count = buffers.distances[:k].searchsorted(math.inf)
        return _new_tuple(Neighbors, (buffers.distances[:count].copy(), buffers.ids[:count].copy()))
    except _LEFT_TO_GENERAL_PATH:
        return None
    finally:
        reader.release()


def region(reader: Reader, lower: Any, upper: Any, radius: float | None, is_listed: bool) -> Any:
    """Return the count or the contents of a box, or of a ball whose centre is given as both corners."""
    try:
        buffers, is_ball = reader.single or _new_buffers(reader), radius is not None
        find = buffers.regions.get((is_ball, is_listed)) or _bind_region(reader, buffers, is_ball, is_listed)
        reader.aim()
        buffers.lower[...], buffers.upper[...] = lower, upper
        if is_ball:
            buffers.radius[0] = radius
        elif buffers.space.wraps and not buffers.space.is_plain_box(buffers.lower.tolist(), buffers.upper.tolist()):
            return None
        find()
        count = buffers.count.item(0)
        if not is_listed:
            return count
        if count > _MOST_HITS:
            return None
        ids = buffers.ids[:count].copy()
        return _new_tuple(Neighbors, (buffers.distances[:count].copy(), ids)) if is_ball else ids
    except _LEFT_TO_GENERAL_PATH:
        return None
    finally:
        reader.release()


def _new_buffers(reader: Reader) -> _Buffers:
    reader.single = buffers = _Buffers(reader.layout)
    return buffers


def _bind_nearest(reader: Reader, buffers: _Buffers, k: int) -> None:
    search = search_for(reader, k)
    if buffers.k != k:
        buffers.nearest_distances, buffers.nearest_ids = buffers.distances[:k], buffers.ids[:k]
        request = Request(buffers.lower, buffers.distances, buffers.ids, k, math.inf)
        buffers.nearest = find_nearest.bound(reader.gil, buffers.space, search, NO_FILTER, request, FIRST, 0, 1)
    buffers.k, buffers.serial = k, reader.serial


def _bind_region(reader: Reader, buffers: _Buffers, is_ball: bool, is_listed: bool) -> Callable[[], int]:
    shape = (balls(buffers.lower, buffers.radius) if is_ball else boxes(buffers.lower, buffers.upper)).new()
    space = buffers.space if is_ball else reader.plain_space
    hits = Hits(
        room=_MOST_HITS if is_listed else -1, ids=buffers.ids, distances=buffers.distances, counts=buffers.count
    )
    find = find_in_regions.bound(reader.gil, space, search_for(reader), NO_FILTER, shape, hits, FIRST, 0, 1)
    buffers.regions[is_ball, is_listed] = find
    return find
