"""Uniform 3-D points from a generator: loaded in a process of their own, and scanned to check answers.

`python -m benchmarks.stream PATH COUNT DTYPE MEMORY CALL` prints the seconds that the call took. It imports
no peer, so that the process's memory is kdstore's.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import kdstore
from benchmarks.rows import require
from kdstore.results import Array, Neighbors

CHUNK = 500_000
GRID = 256
# Each returns how many points it has answered for. The radius gives one pair a point.
QUESTIONS = {
    "neighbours": lambda db: sum(len(chunk.ids) for chunk in db.iter_neighbors(8)),
    "clusters": lambda db: len(db.clusters((1.5 / np.pi / len(db)) ** (1 / 3)).labels),
}


def chunks(count: int, dtype: str) -> Iterator[Array]:
    rng = np.random.default_rng(0)
    for first in range(0, count, CHUNK):
        yield rng.random((min(CHUNK, count - first), 3), dtype)


def verify(count: int, dtype: str, queries: Array, found: Neighbors) -> None:
    """Require that `found` is what a float64 scan of the stream gives.

    Only points within a query's last reported distance matter. Were that distance too short, the scan would
    find too few, and were it too long, nearer ones: so trusting it for the shortlist hides no fault.
    """
    from scipy.spatial import cKDTree

    reach = found.distances[:, -1] * (1 + 1e-9)
    points, ids = _shortlist(count, dtype, queries, reach)
    for number, near in enumerate(cKDTree(points).query_ball_point(queries, reach)):
        distances = np.sqrt(np.square(points[near] - queries[number]).sum(axis=1))
        order = np.lexsort((ids[near], distances))[: found.ids.shape[1]]
        same = np.array_equal(ids[near][order], found.ids[number])
        require(
            same and np.allclose(distances[order], found.distances[number], 1e-12, 0),
            f"query {number} equals the scan",
        )


def _shortlist(count: int, dtype: str, queries: Array, reach: Array) -> tuple[Array, Array]:
    """The points, and their ids, in the grid cells that some query's ball touches."""
    touched = np.zeros((GRID,) * 3, bool)
    for query, radius in zip(queries, reach, strict=True):
        lo, hi = (((query + side * radius).clip(0, 1) * GRID).astype(int) for side in (-1, 1))
        touched[tuple(map(slice, lo, hi + 1))] = True
    points, ids = [], []
    for first, chunk in zip(itertools.count(0, CHUNK), chunks(count, dtype)):
        x, y, z = (chunk * GRID).astype(np.int32).T
        kept = np.flatnonzero(touched.ravel()[(x * GRID + y) * GRID + z])
        points.append(chunk[kept].astype(float))
        ids.append(first + kept)
    return np.concatenate(points), np.concatenate(ids)


def main(path: str, count: str, dtype: str, memory: str, call: str) -> None:
    # Importing Numba takes as long as loading millions of points, and would flatter the larger of two loads.
    with tempfile.TemporaryDirectory() as small, kdstore.open(small, dim=3, dtype=dtype) as db:
        db.load(chunks(20_000, dtype))
        if call in QUESTIONS:
            QUESTIONS[call](db)
    with kdstore.open(path, dim=3, dtype=dtype, memory=memory) as db:
        start = time.perf_counter()
        if call == "load":
            db.load(chunks(int(count), dtype))
        elif call == "compact":
            db.compact()
        elif call in QUESTIONS:
            require(QUESTIONS[call](db) == int(count), "every point has an answer")
        else:
            require(not db.check(), "check finds no fault")
        print(time.perf_counter() - start)
        require(len(db) == int(count), "the store holds every point")


if __name__ == "__main__":
    main(*sys.argv[1:])
