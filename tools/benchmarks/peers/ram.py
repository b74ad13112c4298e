"""The in-RAM kd-trees. Each answers on the call, and with the options, that it is fastest on."""

from operator import itemgetter

import flannrust
import napf
import numpy as np
import pykdtree.kdtree
from scipy.spatial import cKDTree

from benchmarks.machine import CORES
from benchmarks.timing import Contender
from kdstore.results import Array

FIRST, SECOND = itemgetter(0), itemgetter(1)


def leaf_size(dim: int, call: str) -> int:
    """Return the best of 8, 16, 32 and 64 points a leaf. In 2-D and 3-D it is about the same for k from 1 to 32."""
    return 16 if (3 if call == "nearest" else 4) <= dim < 16 else 32


def slack(points: Array) -> float:
    return 1e-6 if points.dtype == np.float32 else 1e-12


class SciPy:
    name = "SciPy"

    @staticmethod
    def supports(call: str, dim: int, p: float) -> bool:
        return True

    def __init__(self, points: Array, p: float, leaf: int = 32, boxsize: Array | float | None = None) -> None:
        self.tree = cKDTree(points, max(leaf, 32), balanced_tree=False, boxsize=boxsize)
        self.p = p

    def nearest(self, queries: Array, k: int, threads: int) -> Contender:
        query, p = self.tree.query, self.p
        return Contender(lambda x: query(x, k, p=p, workers=threads), (queries.astype(float),), SECOND)

    def within(self, queries: Array, radius: float, threads: int, p: float | None = None) -> Contender:
        query, p = self.tree.query_ball_point, p or self.p
        return Contender(
            lambda x: query(x, radius, p=p, workers=threads, return_sorted=False),
            (queries.astype(float),),
            list,
        )

    def box(self, centres: Array, half: float, threads: int) -> Contender:
        """It has no box query, but a cube is a Chebyshev ball."""
        return self.within(centres, half, threads, np.inf)


class Pykdtree:
    """Its threads are OpenMP's, which the caller limits."""

    name = "pykdtree"

    @staticmethod
    def supports(call: str, dim: int, p: float) -> bool:
        return call == "nearest" and p == 2 and dim < 128

    def __init__(self, points: Array, p: float, leaf: int = 32) -> None:
        self.tree = pykdtree.kdtree.KDTree(points, leaf)

    def nearest(self, queries: Array, k: int, threads: int) -> Contender:
        query = self.tree.query
        return Contender(lambda x: query(x, k, sqr_dists=True), (queries,), SECOND, slack=slack(queries))


class Flannrust:
    name = "flannrust"

    @staticmethod
    def supports(call: str, dim: int, p: float) -> bool:
        return p in (1, 2)

    def __init__(self, points: Array, p: float, leaf: int = 32) -> None:
        dim = points.shape[1]
        metric = "l1" if p == 1 else "l2_simple" if 4 <= dim < 16 else "l2"
        self.tree = flannrust.KDTree(points, leaf, metric, CORES)
        self.p = p

    def nearest(self, queries: Array, k: int, threads: int) -> Contender:
        query = self.tree.query
        return Contender(lambda x: query(x, k, workers=threads), (queries,), SECOND, slack=slack(queries))

    def within(self, queries: Array, radius: float, threads: int) -> Contender:
        query, reach = self.tree.query_radius, radius**self.p
        return Contender(lambda x: query(x, reach, False, workers=threads), (queries,), FIRST, slack=slack(queries))

    def box(self, centres: Array, half: float, threads: int) -> Contender:
        """It takes one box a call, on one thread."""
        query = self.tree.query_box
        edges = (centres - half, centres + half)
        return Contender(
            lambda lo, hi: list(map(query, lo, hi)), edges, list, (query, np.asarray), slack=slack(centres)
        )


class Napf:
    """Called on its C++ object, which skips the Python wrapper."""

    name = "napf"

    @staticmethod
    def supports(call: str, dim: int, p: float) -> bool:
        return call != "box" and p in (1, 2)

    def __init__(self, points: Array, p: float, leaf: int = 32) -> None:
        self.tree = napf.KDT(points, int(p), leaf, CORES).core_tree
        self.p = p

    def nearest(self, queries: Array, k: int, threads: int) -> Contender:
        query = self.tree.knn_search
        return Contender(lambda x: query(x, k, threads), (queries,), SECOND, slack=slack(queries))

    def within(self, queries: Array, radius: float, threads: int) -> Contender:
        query, reach = self.tree.radius_search, radius**self.p
        return Contender(lambda x: query(x, reach, False, threads), (queries,), FIRST, slack=slack(queries))


TREES = (SciPy, Pykdtree, Flannrust, Napf)
NAMES = tuple(tree.name for tree in TREES)
