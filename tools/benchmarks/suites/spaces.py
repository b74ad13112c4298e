"""Periodic boxes, the sky, cosines, scaled integers, stores in memory, polygons and grids."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import laspy
import numpy as np
import shapely
from astropy import units
from astropy.coordinates import SkyCoord

import kdstore
from benchmarks.bench import Bench, Store
from benchmarks.datasets import AUTZEN, MILLION, TEN_MILLION
from benchmarks.peers import ram
from benchmarks.peers.ordering import in_spatial_order
from benchmarks.peers.vectors import faiss_cosine
from benchmarks.rows import Baseline, Figures, Row, at_most, faster, require, short, within
from benchmarks.searches import SORTED, Search, figures_of, ours
from benchmarks.timing import OURS, Lap, race
from benchmarks.whole_calls import loaded, race_calls
from kdstore.results import Array

NO_WRAP, FLOAT64 = Baseline("without wrap"), Baseline("float64")
PLANE = replace(TEN_MILLION, dim=2)
ARCSECOND = 1 / 3600
K = 10


def rows(bench: Bench) -> Iterator[Row]:
    for search in Search(MILLION), Search(MILLION, "within", 30):
        yield Row(f"periodic: {search}", partial(periodic, bench, search), (faster(4, "SciPy"), within(1.3, NO_WRAP)))
    name = "cross-match of 1M against 1M on the sky at 1 arcsecond, load included"
    yield Row(name, partial(cross_match, bench), (faster(6, "astropy"),))
    for dim in 384, 1536:
        name = f"exact cosine, k={K}, 100k x {dim:,} float32, batch of 1k"
        yield Row(name, partial(cosine, bench, dim), (faster(1, "faiss flat"),))
    yield Row(f"{AUTZEN} as int32: size on disk", partial(scaled_size, bench), (at_most(24, "bytes a point"),))
    for placement in "scattered", "in file order":
        search = Search(AUTZEN, placement=placement)
        yield Row(f"as int32: {search}", partial(scaled_search, bench, search), (within(1.2, FLOAT64),))
    for count, times in (50_000, 2), (1000, 1):
        name = f":memory: with {short(count)} 3-D points: create, load, 1k queries of k={K}, close"
        yield Row(name, partial(in_memory, bench, count), (faster(times, "SciPy"),))
    name = f"the ids in a polygon of 1,000 vertices that holds 5% of {PLANE}"
    yield Row(name, partial(in_polygon, bench), (faster(10, "Shapely STRtree"),))
    yield Row(f"a 256 x 256 grid over {PLANE}", partial(grid, bench), (faster(10, "NumPy histogram2d"),))
    yield Row(f"thin {AUTZEN} to cubes of 10 feet", partial(thin, bench))


def require_same_ids(laps: dict[str, Lap], peer: str) -> None:
    agree = [set(a) == set(b) for a, b in zip(laps[OURS].answers, laps[peer].answers, strict=False)]
    require(all(agree), f"the ids are those of {peer}")


def periodic(bench: Bench, search: Search) -> Figures:
    points, batch = bench.points(MILLION), bench.scaled(search.batch)
    queries, radius = (
        bench.rng().random((batch * bench.rounds, 3)),
        (search.k / len(points) * 3 / 4 / math.pi) ** (1 / 3),
    )
    peer = ram.SciPy(points, 2, boxsize=1)
    scipy = peer.nearest(queries, search.k, 1) if search.call == "nearest" else peer.within(queries, radius, 1)
    with loaded(bench, points, boxsize=1) as db:
        contenders = {OURS: ours(db, search, queries, radius), "SciPy": scipy}
        contenders |= {NO_WRAP: ours(bench.store(MILLION), search, queries, radius)}
        laps = race(
            contenders | {f"SciPy{SORTED}": in_spatial_order(scipy, search.call == "within")}, batch, bench.rounds
        )
    require_same_ids(laps, "SciPy")
    return figures_of(laps)


def cross_match(bench: Bench) -> Figures:
    """Half of the sources are stars of the catalogue, seen again a fraction of an arcsecond away."""
    rng, count = bench.rng(), bench.scaled(1_000_000)
    stars, sources = (
        np.column_stack((rng.uniform(0, 360, count), np.degrees(np.arcsin(rng.uniform(-0.999, 0.999, count)))))
        for _ in range(2)
    )
    sources[::2] = stars[rng.permutation(count)[::2]] + rng.normal(0, 0.3 * ARCSECOND, sources[::2].shape)
    sources[:, 0] %= 360

    def with_kdstore() -> Array:
        with loaded(bench, stars, metric="sky") as db:
            return db.nearest(sources, max_distance=ARCSECOND).ids[:, 0]

    def with_astropy() -> Array:
        catalogue = SkyCoord(*stars.T, unit="deg")
        ids, apart, _ = SkyCoord(*sources.T, unit="deg").match_to_catalog_sky(catalogue)
        return np.where(apart <= 1 * units.arcsec, ids, -1)

    figures, found = race_calls(bench, {OURS: with_kdstore, "astropy": with_astropy})
    require(np.array_equal(*found.values()), "the matches are astropy's")
    figures.note = f"{np.count_nonzero(found[OURS] >= 0):,} matches; the store is durable"
    return figures


def cosine(bench: Bench, dim: int) -> Figures:
    rng, batch = bench.rng(), bench.scaled(1000, 50)
    points, queries = (rng.standard_normal((count, dim), np.float32) for count in (bench.scaled(100_000), batch))
    flat = faiss_cosine(points, queries, K)
    with loaded(bench, points, metric="cosine", dtype="float32") as db:
        calls = {OURS: lambda: db.nearest(queries, K).ids, "faiss flat": lambda: flat.read(flat.call(queries))}
        figures, found = race_calls(bench, calls)
    agree = np.equal(*map(np.sort, found.values())).all(axis=1)
    require(agree.mean() > 0.99, "the ids are faiss's, but where its float32 sums swap the last two")
    return figures


def scaled_store(bench: Bench) -> Store:
    def make() -> Store:
        with laspy.open(bench.file(AUTZEN.shape)) as file:
            grid = {"scale": file.header.scales, "offset": file.header.offsets}
        db = kdstore.open(bench.shared(AUTZEN, "int32 path", bench.new_folder), dim=3, **grid)
        db.load(bench.points(AUTZEN))
        return db

    return bench.shared(AUTZEN, "int32", make)


def scaled_size(bench: Bench) -> Figures:
    db, points = scaled_store(bench), bench.points(AUTZEN)
    require(np.array_equal(db.get(np.arange(len(points))).points, points), "the coordinates are laspy's")
    sizes = [each.info()["bytes"] / len(points) for each in (db, bench.store(AUTZEN))]
    return Figures(sizes[0], "bytes a point", {FLOAT64: sizes[1]})


def scaled_search(bench: Bench, search: Search) -> Figures:
    batch = bench.scaled(search.batch)
    queries = bench.queries(AUTZEN, search.placement, batch * bench.rounds)
    stores = {OURS: scaled_store(bench), FLOAT64: bench.store(AUTZEN)}
    laps = race({name: ours(db, search, queries) for name, db in stores.items()}, batch, 2 * bench.rounds - 1)
    require_same_ids(laps, FLOAT64)
    return figures_of(laps)


def in_memory(bench: Bench, count: int) -> Figures:
    points, queries = np.split(bench.rng().random((count + 1000, 3)), [count])

    def with_kdstore() -> Array:
        with kdstore.open(":memory:", dim=3) as db:
            db.load(points)
            return db.nearest(queries, K).ids

    calls = {OURS: with_kdstore, "SciPy": lambda: ram.SciPy(points, 2).tree.query(queries, K)[1]}
    figures, found = race_calls(bench, calls, 20 * bench.rounds)
    require(np.array_equal(*found.values()), "the neighbours are SciPy's")
    return figures


def in_polygon(bench: Bench) -> Figures:
    points, angles = bench.points(PLANE), np.linspace(0, 2 * math.pi, 1000, endpoint=False)
    reach = 1 + 0.25 * np.sin(7 * angles) + bench.rng().uniform(-0.05, 0.05, len(angles))
    ring = np.column_stack((np.cos(angles), np.sin(angles))) * reach[:, None]
    polygon = shapely.Polygon(0.5 + ring * math.sqrt(0.05 / shapely.Polygon(ring).area))
    db, tree = bench.store(PLANE), shapely.STRtree(shapely.points(points))
    calls = {OURS: lambda: db.in_polygon(polygon), "Shapely STRtree": lambda: tree.query(polygon, "intersects")}
    figures, found = race_calls(bench, calls)
    require(np.array_equal(*map(np.sort, found.values())), "the ids are Shapely's")
    return figures


def grid(bench: Bench) -> Figures:
    db, (xs, ys) = bench.store(PLANE), bench.points(PLANE).T.copy()
    calls = {
        OURS: lambda: db.grid([0, 0], [1, 1], (256, 256)).counts,
        "NumPy histogram2d": lambda: np.histogram2d(xs, ys, 256, [[0, 1], [0, 1]])[0],
    }
    figures, found = race_calls(bench, calls)
    require(np.array_equal(*found.values()), "the counts are NumPy's")
    figures.note = "kdstore also gives centroids"
    return figures


def thin(bench: Bench) -> Figures:
    db, points = scaled_store(bench), bench.points(AUTZEN)

    def with_numpy() -> Array:
        cubes = np.floor(points / 10).astype(np.int64)
        cubes -= cubes.min(axis=0)
        return np.sort(np.unique(np.ravel_multi_index(cubes.T, cubes.max(axis=0) + 1), return_index=True)[1])

    figures, found = race_calls(bench, {OURS: lambda: db.thin(10), "NumPy unique": with_numpy})
    require(np.array_equal(*found.values()), "the ids are NumPy's")
    return figures
