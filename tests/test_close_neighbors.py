"""Neighbours that 32-bit keys cannot tell apart come in the order of a scan."""

import numpy as np
import pytest
from model import distances

# Each side of every k at which the search changes its method.
KS = 1, 2, 6, 7, 11, 12, 16, 17, 21, 22, 32, 33, 42, 43, 100, 700, 4500
COUNT = 6000


def on_circle(random):
    angles = random.uniform(0, 2 * np.pi, COUNT)
    return np.column_stack([np.cos(angles), np.sin(angles)])


SHAPES = {
    "a circle around the query": on_circle,
    "far from the query": lambda random: random.random((COUNT, 2)) + 1e7,
    "every scale": lambda random: on_circle(random) * 10 ** random.uniform(-100, 100, (COUNT, 1)),
    "a speck in a cloud": lambda random: on_circle(random) * random.choice([1e-9, 1], (COUNT, 1), p=[0.003, 0.997]),
    "rounded": lambda random: random.standard_normal((COUNT, 2)).round(1),
    "heaps": lambda random: random.standard_normal((40, 2))[random.zipf(1.3, COUNT) % 40],
    "one point": lambda random: np.ones((COUNT, 2)),
}


@pytest.mark.parametrize("metric", ["euclidean", "chebyshev"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_churned", [False, True])
def test_every_k_gives_the_order_of_a_scan(new_store, shape, metric, is_churned):
    random = np.random.default_rng(0)
    db, points = new_store(metric=metric, page_entries=None), SHAPES[shape](random)
    db.load(points)
    for ids in np.array_split(random.permutation(COUNT), 3 * is_churned or 1)[:-1]:
        db.upsert(points[ids], ids)
    queries = np.array([[0, 0], [1e-17, 0], [0.1, 0.2], *points[:3]])
    apart = np.array([distances(points, x, metric) for x in queries])
    order = apart.argsort(kind="stable")
    for k in KS:
        found = db.nearest(queries, k)
        assert np.array_equal(found.ids, order[:, :k])
        assert np.array_equal(found.distances, np.sort(apart)[:, :k])
        radii = found.distances[:, -1]
        for row, ball in enumerate(db.within(queries, radii, sort=True)):
            assert np.array_equal(ball.ids, order[row, : np.count_nonzero(apart[row] <= radii[row])])


def test_a_load_keeps_nearly_all_small_heaps_of_equal_points_in_one_leaf(new_store):
    random = np.random.default_rng(1)
    db, places = new_store(3, page_entries=None), random.random((400, 3))
    db.load(random.permutation(places.repeat(20, axis=0)))
    assert sum(len(db.visited(place).counts) > 1 for place in places) < 0.02 * len(places)
