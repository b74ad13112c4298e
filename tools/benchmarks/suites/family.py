"""Best-Bin-First, more dimensions, radius, the globe, filters and counts."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

import kdstore
from benchmarks import recall
from benchmarks.bench import Bench
from benchmarks.datasets import CITIES_GEO, MILLION, OTHER_PHOTOGRAPHS, PENDIGITS, SIFT, TEN_MILLION, Data
from benchmarks.peers import ram, vectors
from benchmarks.rows import Baseline, Figures, Row, faster, require, within
from benchmarks.searches import Search, check, faster_than_ram, figures_of, ours, search_row
from benchmarks.timing import OURS, Contender, interleave, race
from kdstore.results import Array

SCANS = ("BLAS scan", "faiss flat")
UNFILTERED, GET_AND_SCAN = Baseline("unfiltered"), Baseline("get and a NumPy scan")
LISTING = Baseline("listing them")


def rows(bench: Bench) -> Iterator[Row]:
    yield from recall.rows(bench)
    yield search_row(bench, Search(Data(dim=8), batch=10_000), faster_than_ram(4))
    yield search_row(bench, Search(PENDIGITS, batch=10_000, placement="scattered"), faster_than_ram(2))
    for data, placement in (
        (SIFT, OTHER_PHOTOGRAPHS),
        (Data(count=100_000, dim=128, dtype="float32"), "anywhere"),
        (Data("normal", 100_000, 384, "float32"), "scattered"),
    ):
        search = Search(data, batch=500, placement=placement)
        targets = faster(1, "faiss flat"), within(2, "the faster scan", SCANS)
        yield search_row(bench, search, *targets, more=partial(scans, bench, data))
    yield search_row(bench, Search(MILLION, "within", k=100), faster_than_ram(4))
    yield search_row(
        bench,
        Search(CITIES_GEO, placement="scattered"),
        faster(10, "BallTree"),
        faster(1, "SciPy"),
        more=lambda queries, _: {"BallTree": vectors.haversine_ball_tree(bench.points(CITIES_GEO), queries, 10)},
    )
    yield Row("k=10 with a label that 1% of 1M have", partial(rare_label, bench), (within(30, UNFILTERED),))
    for batch, name in ((1, "one call a query"), (1000, "batch of 1k")):
        yield Row(f"k=10 among 100 ids of 1M, {name}", partial(among, bench, batch), (faster(1, GET_AND_SCAN),))
    yield Row("count_box over half of 10M points", partial(count_half, bench), (faster(20, LISTING),))


def scans(bench: Bench, data: Data, queries: Array, _: float) -> dict[str, Contender]:
    points, queries = bench.points(data).astype(np.float32), queries.astype(np.float32)
    builders = (vectors.blas_scan, vectors.faiss_flat)
    return {name: build(points, queries, 10) for name, build in zip(SCANS, builders, strict=True)}


def rare_label(bench: Bench) -> Figures:
    points, search = bench.points(MILLION), Search(MILLION)
    labels, batch = bench.rng().permutation(len(points)) % 100, bench.scaled(search.batch)
    queries = bench.queries(MILLION, "anywhere", batch * bench.rounds)
    rare = np.flatnonzero(labels == 7)
    reference = replace(ram.SciPy(points[rare], 2).nearest(queries, 10, 1), read=lambda found: rare[found[1]])
    with bench.own_store(MILLION, empty=True) as db:
        db.load(kdstore.Batch(points, labels=labels))
        contenders = {
            OURS: ours(db, search, queries, labels=7),
            UNFILTERED: ours(db, search, queries),
            Baseline("SciPy on the 1% alone"): reference,
        }
        laps = race(contenders, batch, bench.rounds)
    check(search, points, queries, 0, contenders, {name: laps[name] for name in laps if name != UNFILTERED})
    return figures_of(laps)


def among(bench: Bench, batch: int) -> Figures:
    db, points, search = bench.store(MILLION), bench.points(MILLION), Search(MILLION)
    ids = bench.rng().choice(len(points), 100, replace=False)
    queries = bench.queries(MILLION, "anywhere", 30_000)

    def get_and_scan(x: Array) -> Array:
        found = db.get(ids, payloads=False).points
        squares = sum((x[:, axis, None] - found[:, axis]) ** 2 for axis in range(3))
        return ids[np.argsort(squares, axis=1)[:, :10]]

    contenders = {
        OURS: ours(db, search, queries, among=ids),
        GET_AND_SCAN: Contender(get_and_scan, (queries,), iter),
    }
    laps = race(contenders, batch, bench.rounds)
    check(search, points, queries, 0, contenders, laps)
    return figures_of(laps)


def count_half(bench: Bench) -> Figures:
    db, points = bench.store(TEN_MILLION), bench.points(TEN_MILLION)
    # A centred cube: all six of its faces cut through leaves.
    margin = (1 - 0.5 ** (1 / 3)) / 2
    lo, hi = np.full(3, margin), np.full(3, 1 - margin)
    expected = ((points >= lo) & (points <= hi)).all(axis=1).sum()
    steps = {
        OURS: lambda _: require(db.count_box(lo, hi, workers=1) == expected, "count_box equals a scan"),
        LISTING: lambda _: require(len(db.box(lo, hi, workers=1)) == expected, "box equals a scan"),
    }
    ms = {name: median(taken) * 1000 for name, taken in interleave(steps, 3 * bench.rounds).items()}
    return Figures(ms.pop(OURS), "ms", ms)
