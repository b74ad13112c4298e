"""Plain float64 distances, and the checks of one library's answers against another's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.rows import Mismatch
from kdstore.results import Array

EARTH_RADIUS = 6_371_008.8
MINKOWSKI_P = {"euclidean": 2, "manhattan": 1, "chebyshev": np.inf, "geo": 2}

# The true distances from the query with that number to those ids.
Distances = Callable[[int, Array], Array]


def minkowski_p(metric: str | float) -> float:
    """For geo, the p that applies to unit vectors."""
    return MINKOWSKI_P[metric] if isinstance(metric, str) else metric


def unit_vectors(degrees: Array) -> Array:
    lat, lon = np.radians(degrees).T
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def chord_to_metres(chord: Any) -> Any:
    return 2 * EARTH_RADIUS * np.arcsin(np.minimum(chord / 2, 1))


def metres_to_chord(metres: float) -> float:
    return float(2 * np.sin(metres / (2 * EARTH_RADIUS)))


def distances_in(points: Array, queries: Array, metric: str | float) -> Distances:
    def distances(number: int, ids: Array) -> Array:
        found, query = points[ids].astype(float), queries[number].astype(float)
        if metric == "geo":
            return chord_to_metres(np.linalg.norm(unit_vectors(found) - unit_vectors(query), axis=1))
        return np.linalg.norm(found - query, ord=minkowski_p(metric), axis=1)

    return distances


def compare_neighbors(
    peer: str, ours: Sequence[Any], theirs: Sequence[Any], distances: Distances, tolerance: float
) -> None:
    """Ties may fall either way, so compare how far the ids really are."""
    for number, (our_ids, their_ids) in enumerate(zip(ours, theirs, strict=False)):
        our_ids, their_ids = _ids(our_ids), _ids(their_ids)
        near, expected = distances(number, our_ids), np.sort(distances(number, their_ids))
        if len(np.unique(our_ids)) != len(expected) or np.abs(near - expected).max() > tolerance:
            with np.printoptions(threshold=20):
                raise Mismatch(f"query {number}: kdstore {our_ids} at {near}, {peer} {their_ids} at {expected}")


def compare_hits(peer: str, ours: Sequence[Any], theirs: Sequence[Any], from_edge: Distances, tolerance: float) -> None:
    """Libraries round edges differently, so only ids on the very edge may differ."""
    for number, (our_ids, their_ids) in enumerate(zip(ours, theirs, strict=False)):
        our_ids = _ids(our_ids)
        differing = np.setxor1d(our_ids, _ids(their_ids))
        if len(np.unique(our_ids)) != len(our_ids):
            raise Mismatch(f"query {number}: kdstore repeats an id in {our_ids}")
        if (np.abs(from_edge(number, differing)) > tolerance).any():
            raise Mismatch(f"query {number}: kdstore and {peer} differ on ids {differing}")


def _ids(answer: Any) -> Array:
    return np.asarray(answer, np.int64).ravel()
