"""The sweep's rough arithmetic must never lose a neighbour: its answers are those of brute force, to the last bit."""

import numpy as np
import pytest

from kdstore.query import rough, sweep

ROWS, QUERIES = 1500, 70


def normal(rng, dim):
    return rng.normal(size=(ROWS + QUERIES, dim))


def shell(rng, dim):
    """Return queries near the centre of a sphere, and rows on it whose distances differ by less than any grid sees."""
    points = normal(rng, dim)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    points[ROWS:] *= 1e-7
    return points


def outlying(rng, dim, row):
    points = normal(rng, dim)
    points[row] *= 1e7
    return points


SHAPES = {
    "normal": normal,
    "offset": lambda rng, dim: 1e12 + normal(rng, dim),
    "last bits": lambda rng, dim: 1 + 2.0**-52 * rng.integers(0, 2, (ROWS + QUERIES, dim)),
    "tiny": lambda rng, dim: 1e-90 * normal(rng, dim),
    "huge": lambda rng, dim: 1e149 * normal(rng, dim),
    "corners": lambda rng, dim: rng.choice([-1.0, 1.0], (ROWS + QUERIES, 1)) + 0.05 * normal(rng, dim),
    "duplicates": lambda rng, dim: normal(rng, dim)[rng.integers(0, 40, ROWS + QUERIES)],
    "near ties": shell,
    "far row": lambda rng, dim: outlying(rng, dim, 5),
    "far query": lambda rng, dim: outlying(rng, dim, -5),
    "uneven axes": lambda rng, dim: normal(rng, dim) * 0.3 ** np.arange(dim),
}


def brute_force(points, queries, k, metric):
    totals = np.zeros((len(queries), len(points)))
    for axis in range(points.shape[1]):
        gaps = np.abs(points[:, axis].astype(float) - queries[:, axis, None])
        totals = np.maximum(totals, gaps) if metric == "chebyshev" else totals + gaps ** (1 + (metric == "euclidean"))
    distances = np.sqrt(totals) if metric == "euclidean" else totals
    ids = distances.argsort(axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, ids, axis=1), ids


@pytest.fixture
def grids(monkeypatch):
    """Make every batch a sweep of several rounds and passes, and list the kinds of grid that they use."""
    used = []

    def noting(*arguments):
        used.append(type(grid := rough.grid_for(*arguments)))
        return grid

    monkeypatch.setattr(sweep, "grid_for", noting)
    monkeypatch.setattr(sweep, "is_quicker", lambda *arguments: True)
    monkeypatch.setattr(sweep, "_LEAVES_A_ROUND", 20)
    monkeypatch.setattr(sweep, "_STEP_BYTES", 50_000)
    monkeypatch.setattr(sweep, "_MOST_QUERIES", 40)
    return used


def assert_exact(db, points, queries):
    db.insert(points)
    for k in 1, 10, 200:
        distances, ids = brute_force(points, queries, k, db.metric)
        found = db.nearest(queries, k)
        assert np.array_equal(found.ids, ids) and np.array_equal(found.distances, distances)
    reach = np.median(distances[:, 3])
    assert np.array_equal(db.nearest(queries, 200, max_distance=reach).ids, np.where(distances <= reach, ids, -1))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("metric", "most_slack"), [("euclidean", 0), ("euclidean", np.inf), ("manhattan", 0)], ids=["floats", "ints", "L1"]
)
def test_hard_data_on_either_grid(new_store, grids, monkeypatch, shape, metric, most_slack):
    monkeypatch.setattr(rough, "_MOST_SLACK", most_slack)
    points = SHAPES[shape](np.random.default_rng(0), 33)
    assert_exact(new_store(33, "float64", metric, page_entries=23), points[:ROWS], points[ROWS:])
    assert (rough.IntegerGrid if most_slack else rough.Grid) in grids


@pytest.mark.parametrize(("dim", "dtype"), [(6, "uint8"), (128, "uint8"), (1024, "uint8"), (384, "float32")])
def test_narrow_types_and_many_axes(new_store, grids, dim, dtype):
    rng = np.random.default_rng(0)
    points = rng.choice([0, 1, 254, 255], (500, dim)).astype(dtype)
    queries = np.vstack((points[:20], 255 - points[:20], rng.uniform(-50, 300, (20, dim))))
    assert_exact(new_store(dim, dtype), points, queries)
    assert rough.IntegerGrid in grids


def test_a_far_row_calls_for_floats(new_store, grids):
    points = SHAPES["far row"](np.random.default_rng(0), 33)
    assert_exact(new_store(33, "float64"), points[:ROWS], points[ROWS:])
    assert set(grids) == {rough.Grid}
