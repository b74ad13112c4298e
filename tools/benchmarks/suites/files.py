"""Files in and out through the command line, process start included."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import laspy
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

import kdstore
from benchmarks.bench import Bench, create
from benchmarks.datasets import AUTZEN, CITIES, MILLION, read_cities, read_las
from benchmarks.machine import KDSTORE, run
from benchmarks.rows import Baseline, Figures, Row, at_most, require, within
from benchmarks.timing import OURS, interleave

DECODE_AND_LOAD, DECODING = Baseline("laspy and load"), Baseline("laspy's decoding")
READ_AND_LOAD = Baseline("pyarrow and load")
FIELDS = {"a": "int64", "b": "int64", "c": "float64", "d": "float64", "e": "float64"}


def rows(bench: Bench) -> Iterator[Row]:
    yield Row("kdstore import cities500.csv, with payloads", partial(import_cities, bench), (at_most(3, "s"),))
    yield Row("kdstore import autzen.laz", partial(import_lidar, bench), (within(1.5, DECODE_AND_LOAD),))
    yield Row("kdstore import autzen.laz --fields all", partial(import_attributes, bench), (within(2, DECODING),))
    name = "kdstore import, a CSV file of 10M rows with five numeric fields"
    yield Row(name, partial(import_fields, bench), (within(2, READ_AND_LOAD),))
    name = "kdstore import --memory 128MiB, 2 GB of Parquet under a cap of 512 MiB: peak private memory"
    yield Row(name, partial(import_capped, bench), (at_most(512, "MiB"),))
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


def import_attributes(bench: Bench) -> Figures:
    source, decoded = bench.file(AUTZEN.shape), {}
    with bench.folder() as folder:
        if bench.scale < 1:
            source = _first_points(source, bench.scaled(10_000_000), folder / "part.laz")

        def decode(number: int) -> None:
            cloud = laspy.read(source)
            decoded.update(
                {name: np.array(cloud[name]) for name in [*"xyz", *list(cloud.point_format.dimension_names)[3:]]}
            )

        def command(number: int) -> None:
            run([*KDSTORE, "import", folder / str(number), source, "--fields", "all"])

        seconds = interleave({OURS: command, DECODING: decode}, min(bench.rounds, 2))
        with kdstore.open(folder / "0") as db:
            stored = db.get(ids := np.arange(0, len(db), 1000))
    columns = dict(zip("xyz", stored.points.T, strict=True)) | stored.fields
    require(all(np.array_equal(columns[name], values[ids]) for name, values in decoded.items()), "all is laspy's")
    return Figures(median(seconds[OURS]), "s", {DECODING: median(seconds[DECODING])})


def import_fields(bench: Bench) -> Figures:
    rng, count = bench.rng(), bench.scaled(10_000_000)
    columns = {axis: rng.uniform(0, 1000, count).round(4) for axis in "xyz"}
    columns |= {name: rng.uniform(0, 10_000, count).round(2).astype(kind) for name, kind in FIELDS.items()}
    with bench.folder() as folder:
        pyarrow.csv.write_csv(pa.table(columns), source := folder / "points.csv")

        def by_hand(number: int) -> None:
            with kdstore.open(folder / f"peer{number}", dim=3, fields=FIELDS) as db:
                db.load(pyarrow.csv.read_csv(source))

        def command(number: int) -> None:
            run([*KDSTORE, "import", folder / str(number), source, "--fields", "all"])

        seconds = interleave({OURS: command, READ_AND_LOAD: by_hand}, min(bench.rounds, 2))
        with kdstore.open(folder / "0", fields=FIELDS) as db:
            stored = db.get(ids := np.arange(0, count, 1000)).to_arrow()
    require(all(np.array_equal(stored[name], values[ids]) for name, values in columns.items()), "every cell is stored")
    return Figures(median(seconds[OURS]), "s", {READ_AND_LOAD: median(seconds[READ_AND_LOAD])})


def import_capped(bench: Bench) -> Figures:
    rng, names, groups = bench.rng(), [*"xyz", *"abcde"], bench.scaled(32, 1)
    with bench.folder() as folder:
        with pq.ParquetWriter(source := folder / "a.parquet", pa.schema(dict.fromkeys(names, pa.float64()))) as writer:
            for _ in range(groups):
                writer.write_table(pa.table(list(rng.random((len(names), 1_000_000))), names))
        done = run(
            [*KDSTORE, "import", folder / "a.kd", source, "--fields", "all", "--memory", "128MiB"], cap=512 << 20
        )
        with kdstore.open(folder / "a.kd") as db:
            require(len(db) == groups * 1_000_000, "every row is stored")
        return Figures(
            done.peak_private_mib, "MiB", note=f"{source.stat().st_size / 1e9:.1f} GB in {done.seconds:.0f} s"
        )


def _first_points(source: Path, count: int, destination: Path) -> Path:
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
