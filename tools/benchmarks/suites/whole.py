"""Questions about a whole store: pairs, every record's neighbours, pair counts and clusters."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import vesin
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

import kdstore
from benchmarks.bench import Bench, Store
from benchmarks.datasets import AUTZEN, CITIES, MILLION, Data
from benchmarks.machine import FOR_AVX2
from benchmarks.peers import ram
from benchmarks.rows import Figures, Row, Skipped, faster, require
from benchmarks.timing import OURS
from benchmarks.whole_calls import Calls, race_calls
from kdstore.results import Array, Pairs

SETS = MILLION, replace(AUTZEN, first=1_000_000), CITIES
K, BINS, MIN_SAMPLES = 8, 15, 5


def rows(bench: Bench) -> Iterator[Row]:
    for data in SETS:
        yield Row(f"5 pairs a point: {data}", partial(pairs, bench, data), (faster(4, "SciPy"),))
    for data in SETS:
        yield Row(f"the {K} nearest of each: {data}", partial(neighbors, bench, data), (faster(3, "flannrust"),))
    for data in first_of(300_000):
        for each in 75, 1000:
            name = f"pair counts in {BINS} bins, {each:,} pairs a point: {data}"
            yield Row(name, partial(counts, bench, data, each), (faster(2, "Corrfunc"),))
    for name, min_samples, each in ("friends of friends", 1, 1), (f"DBSCAN of {MIN_SAMPLES}", MIN_SAMPLES, 5):
        for data in SETS:
            measure = partial(clusters, bench, data, min_samples, each)
            yield Row(f"{name} at {each} pairs a point: {data}", measure, (faster(5, "the best peer", ()),))
    for data in first_of(50_000):
        name = f"a periodic list of 25 pairs a point, build included: {data}"
        yield Row(name, partial(periodic_list, bench, data), (faster(1.5, "vesin"),))


def first_of(count: int) -> tuple[Data, Data]:
    return replace(MILLION, count=count), replace(AUTZEN, first=count)


def radius_for(db: Store, pairs_a_point: float) -> float:
    """Return a radius that gives about so many pairs. It is no round number, so that rounding decides no pair."""
    radius, wanted = 1e-6 * np.pi, pairs_a_point * len(db)
    while db.count_pairs(radius) < wanted:
        radius *= 1.5
    radii = np.linspace(radius / 1.5, radius, 100)
    return float(radii[db.count_pairs(radii).searchsorted(wanted)])


def require_same_pairs(ours: Pairs, first: Array, second: Array, peer: str) -> None:
    keys = [np.sort(np.minimum(*each) << 32 | np.maximum(*each)) for each in (ours[:2], (first, second))]
    require(np.array_equal(*keys), f"the pairs are those of {peer}")


def pairs(bench: Bench, data: Data) -> Figures:
    db, tree = bench.store(data), ram.SciPy(bench.points(data), 2).tree
    radius = radius_for(db, 5)
    calls: Calls = {OURS: lambda: db.pairs(radius), "SciPy": lambda: tree.query_pairs(radius, output_type="ndarray")}
    figures, found = race_calls(bench, calls)
    require_same_pairs(found[OURS], *found["SciPy"].T, "SciPy")
    figures.note = "kdstore also gives distances"
    return figures


def neighbors(bench: Bench, data: Data) -> Figures:
    """The peer is asked in the order of a tree's leaves, and the time to find that order is not counted."""
    db, points = bench.store(data), bench.points(data)
    order = ram.SciPy(points, 2).tree.indices
    tree = ram.Flannrust(ordered := points[order], 2, ram.leaf_size(points.shape[1], "nearest")).tree
    calls: Calls = {
        OURS: lambda: list(db.iter_neighbors(K)),
        "flannrust": lambda: tree.query(ordered, K + 1, workers=1),
    }
    figures, found = race_calls(bench, calls)
    distances = np.empty((len(points), K))
    for chunk in found[OURS]:
        distances[chunk.ids] = chunk.neighbors.distances
    require(np.allclose(distances[order] ** 2, found["flannrust"][0][:, 1:], 1e-9, 0), "the distances are flannrust's")
    return figures


def counts(bench: Bench, data: Data, pairs_a_point: int) -> Figures:
    try:
        from Corrfunc.theory import DD
    except ImportError:
        raise Skipped("needs Corrfunc, which pip builds with a C compiler and GSL") from None
    db, points = bench.store(data), bench.points(data)
    edges, axes = (
        radius_for(db, pairs_a_point) * np.geomspace(0.01, 1, BINS + 1),
        (points - points.min(axis=0)).T.copy(),
    )
    instructions = "avx" if FOR_AVX2.items() <= os.environ.items() else "fastest"

    def corrfunc(fineness: int) -> Array:
        cells = {"xbin_refine_factor": fineness, "ybin_refine_factor": fineness, "max_cells_per_dim": 300}
        return DD(1, 1, edges, *axes, periodic=False, isa=instructions, **cells)["npairs"] // 2

    tree = ram.SciPy(points, 2).tree
    calls: Calls = {OURS: lambda: np.diff(db.count_pairs(edges))}
    calls |= {f"Corrfunc {fineness}": partial(corrfunc, fineness) for fineness in (1, 2)}
    if pairs_a_point < 100:
        calls["SciPy"] = lambda: tree.count_neighbors(tree, edges, cumulative=False)[1:] // 2
    figures, found = race_calls(bench, calls)
    require(all(np.array_equal(found[OURS], each) for each in found.values()), "all counts are the same")
    figures.peers["Corrfunc"] = min(figures.peers.pop(f"Corrfunc {fineness}") for fineness in (1, 2))
    return figures


def clusters(bench: Bench, data: Data, min_samples: int, pairs_a_point: int) -> Figures:
    os.environ["PARLAY_NUM_THREADS"] = "1"
    import dbscan

    db, points = bench.store(data), bench.points(data)
    radius, tree, count = radius_for(db, pairs_a_point), ram.SciPy(points, 2).tree, len(points)

    def with_scipy() -> Array:
        links = tree.query_pairs(radius, output_type="ndarray")
        if min_samples > 1:
            is_core = np.bincount(links.ravel(), minlength=count) + 1 >= min_samples
            ends = is_core[links]
            links, borders = links[ends[:, 0] & ends[:, 1]], links[ends[:, 0] != ends[:, 1]]
        labels = connected_components(coo_array((np.ones(len(links), bool), links.T), (count, count)), False)[1]
        if min_samples > 1:
            labels[~is_core] = -1
            labels[borders] = labels[borders].max(axis=1, keepdims=True)
        return labels

    calls: Calls = {OURS: lambda: db.clusters(radius, min_samples).labels, "SciPy": with_scipy}
    figures, found = race_calls(bench, calls | {"dbscan": lambda: dbscan.DBSCAN(points, radius, min_samples)})
    ours, is_core = found[OURS], tree.query_ball_point(points, radius, return_length=True) >= min_samples
    matches = len(np.unique(ours[is_core] << 32 | found["SciPy"][is_core]))
    require(matches == ours.max() + 1 == len(np.unique(found["SciPy"][is_core])), "the cores are grouped as SciPy's")
    require(np.array_equal(ours < 0, found["SciPy"] < 0), "the noise is SciPy's")
    is_alike = abs(found["dbscan"][0].max() - ours.max()) <= 1 + ours.max() / 100
    require(is_alike, "dbscan, which overlooks a few pairs in 3-D, finds about as many clusters")
    figures.note = f"{ours.max() + 1:,} clusters; SciPy's tree is built beforehand"
    return figures


def periodic_list(bench: Bench, data: Data) -> Figures:
    points = bench.points(data) - bench.points(data).min(axis=0)
    box, radius = points.max(axis=0) * 1.0001, radius_for(bench.store(data), 25)
    cells = vesin.NeighborList(cutoff=radius, full_list=False, n_threads=1)

    def with_kdstore() -> Pairs:
        with kdstore.open(":memory:", dim=3, boxsize=box) as db:
            db.load(points)
            return db.pairs(radius)

    calls: Calls = {
        OURS: with_kdstore,
        "vesin": lambda: cells.compute(points, np.diag(box), True, "ijd", copy=False),
        "SciPy": lambda: ram.SciPy(points, 2, boxsize=box).tree.query_pairs(radius, output_type="ndarray"),
    }
    figures, found = race_calls(bench, calls, 5 * bench.rounds)
    require_same_pairs(found[OURS], *found["vesin"][:2], "vesin")
    require_same_pairs(found[OURS], *found["SciPy"].T, "SciPy")
    return figures
