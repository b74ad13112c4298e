"""Finding the nearest city: one filtered call beside PostGIS, and a join of a whole frame beside GeoPandas."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import geometry
from benchmarks.bench import Bench, Store, create
from benchmarks.datasets import CITIES, CITIES_GEO, Data
from benchmarks.filters import WITH_FIELDS
from benchmarks.machine import one_core
from benchmarks.peers import postgis
from benchmarks.rows import Figures, Row, at_most, faster, require
from benchmarks.searches import Search, check, figures_of
from benchmarks.timing import OURS, Contender, median_seconds_of, race, timed

FIELDS = {"population": "int32", "countrycode": "category", "timezone": "category"}
COORDS = ["latitude", "longitude"]
LEAST = 100_000
WHERE = ("population", ">=", LEAST)
GEOPANDAS = "GeoPandas"
CHECKED = 200


def rows(bench: Bench) -> Iterator[Row]:
    name = f"nearest of {CITIES_GEO} with a population of {LEAST:,} or more, one call a query"
    yield Row(name, partial(big_city, bench, False), (at_most(15, "µs"),))
    target = faster(20, "PostGIS at its best", tuple(postgis.WAYS))
    yield Row(f"{name}, beside PostGIS", partial(big_city, bench, True), (target,))
    yield Row(f"join of a frame of 1M to the nearest of {CITIES}", partial(join, bench), (faster(10, GEOPANDAS),))


def cities(bench: Bench) -> Any:
    def make() -> Any:
        # Namibia's code is NA.
        frame = pd.read_csv(bench.file(CITIES.shape), usecols=[*COORDS, *FIELDS], dtype=FIELDS, keep_default_na=False)
        return frame[:: len(frame) // bench.scaled(len(frame), 5000)].reset_index(drop=True)

    return bench.shared(WITH_FIELDS, "cities", make)


@contextmanager
def store_of_cities(bench: Bench, data: Data) -> Iterator[Store]:
    with bench.folder() as folder, create(folder, data, fields=FIELDS) as db:
        db.load(cities(bench), coords=COORDS)
        yield db


def big_city(bench: Bench, beside_postgis: bool) -> Figures:
    points, populations = cities(bench)[COORDS].to_numpy(), cities(bench)["population"].to_numpy()
    queries = bench.queries(CITIES_GEO, "scattered", bench.scaled(60_000))
    note = ""
    with store_of_cities(bench, CITIES_GEO) as db, ExitStack() as stack:

        def ask(x: list[float]) -> Any:
            return db.nearest(x, where=WHERE)

        contenders = {OURS: Contender(ask, (queries.tolist(),), iter, single=(ask, attrgetter("ids")))}
        if beside_postgis and bench.with_peers:
            connection = stack.enter_context(postgis.server())
            contenders |= postgis.nearest_city(connection, points, populations, queries, LEAST)
            note = postgis.versions(connection)
        laps = race(contenders, 1, bench.rounds, bench.turn_seconds)
    check(Search(CITIES_GEO, k=1), points, queries, 0, contenders, laps)
    big, distances = np.flatnonzero(populations >= LEAST), geometry.distances_in(points, queries, "geo")
    scanned = [big[distances(number, big).argmin()] for number in range(CHECKED)]
    geometry.compare_neighbors("a scan", laps[OURS].answers, scanned, distances, 1e-6)
    return replace(figures_of(laps), note=note)


def join(bench: Bench) -> Figures:
    """Both sides take the degrees for plane coordinates, since `sjoin_nearest` knows no globe."""
    places = bench.queries(CITIES, "scattered", bench.scaled(1_000_000))
    frame = pd.DataFrame({"a": places[:, 0], "b": places[:, 1], "amount": bench.rng().random(len(places))})
    joined = {}
    with store_of_cities(bench, CITIES) as db, one_core():

        def with_kdstore(_: int) -> None:
            joined[OURS] = db.join(frame, k=1, coords=["a", "b"], workers=1).to_pandas()

        seconds = median_seconds_of({OURS: with_kdstore}, bench.rounds)
        if bench.with_peers:
            with_geopandas(frame[:100], cities(bench)[:100])
            seconds[GEOPANDAS], joined[GEOPANDAS] = with_geopandas(frame, cities(bench))
    ours = joined.pop(OURS)
    require(ours["amount"].equals(frame["amount"]), "the join has each of the frame's rows once, in order")
    for name in FIELDS:
        same = np.array_equal(ours[name].to_numpy(), cities(bench)[name].to_numpy()[ours["id"]])
        require(same, f"each row has its city's {name}")
    for theirs in joined.values():
        # It gives a row for each of several cities that are equally near.
        distances = theirs["distance"].groupby(level=0).min()
        require(np.allclose(ours["distance"], distances, 0, 1e-9), "GeoPandas finds cities at the same distances")
    return Figures(seconds.pop(OURS), "s", seconds, f"GeoPandas {version('geopandas')}" if joined else "")


def with_geopandas(frame: Any, places: Any) -> tuple[float, Any]:
    """Time one join, which takes many seconds. It builds its index, but is given its geometries ready made."""
    import geopandas

    left = geopandas.GeoDataFrame(frame, geometry=geopandas.points_from_xy(frame["a"], frame["b"]))
    right = geopandas.GeoDataFrame(places, geometry=geopandas.points_from_xy(*(places[name] for name in COORDS)))
    return timed(partial(geopandas.sjoin_nearest, left, right, distance_col="distance"))
