"""Files in and out through the command line, process start included."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import kdstore
from benchmarks.bench import Bench, create
from benchmarks.datasets import AUTZEN, CITIES, MILLION, read_cities, read_las
from benchmarks.machine import KDSTORE, run
from benchmarks.rows import Baseline, Figures, Row, at_most, require, within
from benchmarks.timing import OURS, interleave

DECODE_AND_LOAD = Baseline("laspy and load")


def rows(bench: Bench) -> Iterator[Row]:
    yield Row("kdstore import cities500.csv, with payloads", partial(import_cities, bench), (at_most(3, "s"),))
    yield Row("kdstore import autzen.laz", partial(import_lidar, bench), (within(1.5, DECODE_AND_LOAD),))
    yield Row("kdstore nearest, 1M queries from CSV to CSV", partial(query_file, bench), (at_most(5, "s"),))


def import_cities(bench: Bench) -> Figures:
    source = bench.file(CITIES.shape)
    with bench.folder() as folder:
        seconds = interleave({OURS: lambda n: run([*KDSTORE, "import", folder / str(n), source])}, bench.rounds)
        points = read_cities(source)
        with kdstore.open(folder / "0") as db:
            stored = db.get(np.arange(len(db)))
        require(np.array_equal(stored.points, points) and all(stored.payloads), "every city is stored whole")
    return Figures(median(seconds[OURS]), "s")


def import_lidar(bench: Bench) -> Figures:
    source = bench.file(AUTZEN.shape)
    with bench.folder() as folder:
        if bench.scale < 1:
            source = _first_points(source, bench.scaled(10_000_000), folder / "part.laz")

        def by_hand(number: int) -> None:
            with create(folder / f"peer{number}", AUTZEN) as db:
                db.load(read_las(source))

        def command(number: int) -> None:
            run([*KDSTORE, "import", folder / str(number), source, "--payload", "none"])

        if not bench.with_peers:
            return Figures(median(interleave({OURS: command}, bench.rounds)[OURS]), "s")
        seconds = interleave({OURS: command, DECODE_AND_LOAD: by_hand}, min(bench.rounds, 2))
        with kdstore.open(folder / "0") as imported, kdstore.open(folder / "peer0") as loaded:
            ids = np.arange(0, len(loaded), 1000)
            same = np.array_equal(imported.get(ids).points, loaded.get(ids).points)
            require(same and len(imported) == len(loaded), "import stores what laspy decodes")
    return Figures(median(seconds[OURS]), "s", {DECODE_AND_LOAD: median(seconds[DECODE_AND_LOAD])}, "coordinates only")


def _first_points(source: Path, count: int, destination: Path) -> Path:
    import laspy

    with laspy.open(source) as reader, laspy.open(destination, "w", header=reader.header) as writer:
        writer.write_points(reader.read_points(count))
    return destination


def query_file(bench: Bench) -> Figures:
    queries = bench.queries(MILLION, "anywhere", bench.scaled(1_000_000)).round(6)
    with bench.folder() as folder:
        np.savetxt(folder / "in.csv", queries, "%.6f", ",", header="x,y,z", comments="")
        command = [*KDSTORE, "nearest", bench.store_path(MILLION), "-k", 1, "--queries", folder / "in.csv"]
        seconds = interleave({OURS: lambda n: run([*command, "--output", folder / f"{n}.csv"])}, bench.rounds)
        with (folder / "0.csv").open() as answers:
            column = answers.readline().strip().split(",").index("id")
            ids = np.loadtxt(answers, np.int64, delimiter=",", usecols=column)
    require(
        np.array_equal(ids, bench.store(MILLION).nearest(queries).ids[:, 0]),
        "the file holds the API's answers",
    )
    return Figures(median(seconds[OURS]), "s", note=f"k=1 in {MILLION}")
