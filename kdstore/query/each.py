"""The nearest other records of every record, in the order of the tree."""

from collections.abc import Iterator

import numpy as np

from kdstore import budget
from kdstore.query.box_union import BoxUnion
from kdstore.query.in_region import stream_in
from kdstore.query.neighbors import nearest
from kdstore.query.retrieval import records_of
from kdstore.query.scope import Scope
from kdstore.records import string_ids
from kdstore.results import Array, Floats, Ints, Neighborhoods, Neighbors, OnProgress, Progress

_BYTES_A_NEIGHBOR = 32  # as it is found, and as it is given out


def neighborhoods(
    scope: Scope, k: int, with_points: bool, memory: int, progress: OnProgress
) -> Iterator[Neighborhoods]:
    layout, done, endless = scope.tree.layout, 0, np.full((1, scope.tree.layout.dim), np.inf)
    total = None if scope.filter.is_active else scope.tree.header.count
    step = max(1, budget.FOUND.of(memory) // (k * (_BYTES_A_NEIGHBOR + with_points * 3 * 8 * layout.dim)))
    scope.is_in_order = True
    # The searches may turn to a tree of their own, so the records come through another scope.
    with Scope(scope.tree.another()) as source:
        source.filter = scope.filter
        for rows in stream_in(source, BoxUnion(-endless, endless), with_columns=False):
            for some in (rows[start : start + step] for start in range(0, len(rows), step)):
                centres = layout.space.to_given(some.points)
                distances, ids = nearest(scope, np.ascontiguousarray(centres, np.float64), k, excluded=some.ids)
                points = _points_of(scope, ids) if with_points else None
                own, ids = string_ids.public(scope.reader, some.ids), string_ids.public(scope.reader, ids)
                progress(Progress("neighbors", done := done + len(some), total))
                yield Neighborhoods(own, Neighbors(distances, ids), points, centres if with_points else None)


def _points_of(scope: Scope, ids: Ints) -> Floats:
    """Each record is fetched once. The padding, which sorts first, gets NaN."""
    distinct, places = np.unique(ids, return_inverse=True)
    layout, is_padded = scope.reader.layout, int(distinct[0] < 0)
    points: Array = np.full((len(distinct), layout.dim), np.nan)
    points[is_padded:] = layout.space.to_given(records_of(scope.reader, distinct[is_padded:], False).points)
    return points.take(places.reshape(ids.shape), axis=0)
