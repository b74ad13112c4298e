"""Peers for long vectors and for the globe. Vectors are float32, the only type that all of them take."""

from collections.abc import Callable

import cv2
import faiss
import numpy as np
from sklearn.neighbors import BallTree

from benchmarks.peers.ram import FIRST, SECOND
from benchmarks.timing import Contender
from kdstore.results import Array

# An approximate index: given a budget of work, a contender.
Approximate = Callable[[int], Contender]
# Distances from |x|² + |y|² - 2xy in float32 lose digits.
SCAN_SLACK = 1e-4
# Points a product, so that its result stays in the CPU's cache.
TILE = 1024
# By default faiss keeps BLAS, which is much faster here, for larger batches than this.
_BLAS_QUERIES = 20


def flann_forest(points: Array, trees: int, queries: Array, k: int) -> Approximate:
    cv2.setNumThreads(1)
    forest = cv2.flann_Index(points, {"algorithm": 1, "trees": trees})
    return lambda checks: Contender(lambda x: forest.knnSearch(x, k, params={"checks": checks}), (queries,), FIRST)


def faiss_hnsw(points: Array, queries: Array, k: int) -> Approximate:
    graph = faiss.IndexHNSWFlat(points.shape[1], 16)
    graph.add(points)

    def with_budget(breadth: int) -> Contender:
        settings = faiss.SearchParametersHNSW(efSearch=breadth)
        return Contender(lambda x: graph.search(x, k, params=settings), (queries,), SECOND)

    return with_budget


def faiss_flat(points: Array, queries: Array, k: int) -> Contender:
    flat = faiss.IndexFlatL2(points.shape[1])
    flat.add(points)
    faiss.cvar.distance_compute_blas_threshold = _BLAS_QUERIES
    return Contender(lambda x: flat.search(x, k), (queries,), SECOND, whole=True, slack=SCAN_SLACK)


def faiss_cosine(points: Array, queries: Array, k: int) -> Contender:
    """It ranks unit vectors by their products, for which a query's own length does not matter."""
    flat = faiss.IndexFlatIP(points.shape[1])
    flat.add(points / np.linalg.norm(points, axis=1, keepdims=True))
    faiss.cvar.distance_compute_blas_threshold = _BLAS_QUERIES
    return Contender(lambda x: flat.search(x, k), (queries,), SECOND, whole=True, slack=SCAN_SLACK)


def blas_scan(points: Array, queries: Array, k: int) -> Contender:
    # With a column of norms, one product ranks the points: |y|²/2 - xy.
    table = np.column_stack([-points, (points * points).sum(axis=1) / 2])

    def scan(x: Array) -> list[Array]:
        x = np.column_stack([x, np.ones(len(x), x.dtype)])
        # A bound from a sample leaves few to sort, so that the products are most of the time.
        bound = np.partition(x @ table[::16].T, k)[:, k, None].copy()
        found = []
        for first in range(0, len(table), TILE):
            scores = x @ table[first : first + TILE].T
            kept = np.flatnonzero(scores <= bound)
            query, id = np.divmod(kept, scores.shape[1])
            found.append((query, scores.ravel()[kept], first + id))
        query, score, ids = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((score, query))
        return [ids[order[start : start + k]] for start in np.searchsorted(query[order], range(len(x)))]

    return Contender(scan, (queries,), list, whole=True, slack=SCAN_SLACK)


def haversine_ball_tree(degrees: Array, queries: Array, k: int) -> Contender:
    tree = BallTree(np.radians(degrees), leaf_size=10, metric="haversine")
    return Contender(lambda x: tree.query(x, k), (np.radians(queries),), SECOND)
