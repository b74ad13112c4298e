"""Spaces and regions through files and the command line."""

import json
from pathlib import Path

import laspy
import numpy as np
import pytest
from click.testing import CliRunner

import kdstore
from kdstore import formats
from kdstore.cli import main

SCALES, OFFSETS = [0.01, 0.01, 0.001], [636_000.5, 849_000, -7.25]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, status=0, **options):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def rows(line):
    return json.loads(run(f"{line} --format json").stdout)


def scan(path, scales=SCALES, offsets=OFFSETS, count=300):
    """Write a file, and return its points as laspy reads them."""
    cloud = laspy.create(point_format=3)
    cloud.header.scales, cloud.header.offsets = cloud.points.scales, cloud.points.offsets = np.array([scales, offsets])
    cloud.X, cloud.Y, cloud.Z = np.random.default_rng(count).integers(-(10**6), 10**6, (3, count))
    cloud.write(path)
    read = laspy.read(path)
    return np.column_stack((read.x, read.y, read.z))


def stored(path):
    with kdstore.open(path) as db:
        return db.get(range(len(db))).points.tolist()


def test_las_makes_a_store_of_int32_that_gives_laspys_coordinates():
    points = np.vstack((scan("a.laz"), scan("b.las", count=200)))
    assert "int32, with scale 0.01,0.01,0.001 and offset 636000.5,849000,-7.25" in run("import s.kd a.laz").stderr
    run("import s.kd b.las")
    assert stored("s.kd") == points.tolist()
    assert rows("get s.kd 7")[0]["point"] == points[7].tolist()
    for kind in "parquet", "npy", "csv":
        run(f"export s.kd s.{kind}"), run(f"import {kind}.kd s.{kind}")
        assert stored(f"{kind}.kd") == points.tolist()
    assert [rows("info parquet.kd")[name] for name in ("dtype", "scale", "offset")] == ["int32", SCALES, OFFSETS]
    run("import s.kd s.csv --id id --upsert")
    assert stored("s.kd") == points.tolist()
    run("import plan.kd a.laz --coords z,x"), run("import wide.kd a.laz --dtype float64")
    assert (rows("info plan.kd")["scale"], rows("info wide.kd")["dtype"]) == ([0.001, 0.01], "float64")
    assert stored("plan.kd") == points[:300, [2, 0]].tolist()


@pytest.mark.parametrize("grid", [{"scales": [0.001] * 3}, {"offsets": [636_000.503, 849_000, 0]}])
def test_a_file_on_another_grid_is_refused_with_the_way_out(grid):
    first, second = scan("a.las"), scan("b.las", **grid)
    refusal = run("import s.kd a.las b.las", 1).stderr
    assert all(words in refusal for words in ("b.las is on another grid", "--round", "--dtype float64"))
    assert not Path("s.kd").exists()
    run("import s.kd a.las"), run("import s.kd b.las", 1)
    with kdstore.open("s.kd") as db, formats.read("b.las") as reader, pytest.raises(kdstore.InvalidInputError):
        db.load(reader)
    assert stored("s.kd") == first.tolist()
    run("import s.kd b.las --round"), run("import exact.kd a.las b.las --dtype float64")
    assert (abs(stored("s.kd")[300:] - second) <= np.array(SCALES) * 0.5001).all()
    assert stored("exact.kd") == [*first.tolist(), *second.tolist()]


def test_text_is_rounded_to_a_grid_only_when_asked():
    Path("on.csv").write_text("id,x,y\n5,0.07,1.15\n"), Path("off.csv").write_text("id,x,y\n6,0.074,1\n")
    assert "by up to 0.004" in run("import s.kd off.csv --scale 0.01").stderr
    assert "moved" not in run("import s.kd on.csv --round").stderr
    for line in "import s.kd off.csv", "import s.kd off.csv --id id --upsert":
        assert "a coordinate would move by 0.004" in run(line, 1).stderr
    assert stored("s.kd") == [[7 * 0.01, 1], [7 * 0.01, 115 * 0.01]]
    Path("far.csv").write_text("x,y\n1,2\n1e9,2\n")
    assert "far.csv: line 3, column 'x': 1000000000.0 is beyond what int32" in run("import s.kd far.csv", 1).stderr
    run("import s.kd far.csv --skip-bad-rows"), run("import s.kd off.csv --scale 0.01")
    assert stored("s.kd")[2:] == [[1, 2], [7 * 0.01, 1]]


def test_a_readers_dtype_still_makes_a_store_that_holds_its_file():
    points = scan("a.las")
    with formats.read("a.las") as reader, kdstore.open("s.kd", dim=reader.dim, dtype=reader.dtype) as db:
        db.load(reader)
    with formats.read("a.las") as reader, kdstore.open("small.kd", **reader.settings) as db:
        assert (db.load(reader), db.dtype) == (300, np.int32)
    assert stored("s.kd") == stored("small.kd") == points.tolist()


@pytest.mark.parametrize("header", ["name,dec,ra", "name,DEJ2000,RAJ2000", "name,Declination,Right Ascension"])
def test_stars_make_a_sky_store(header):
    Path("stars.csv").write_text(f"{header}\na,10,359.9\nb,10,5\n")
    assert "as a sky store" in run("import s.kd stars.csv").stderr
    [nearest] = rows("nearest s.kd 0.1,10")
    assert (nearest["point"], nearest["distance"]) == ([359.9, 10], pytest.approx(0.197, abs=1e-3))
    assert run("export s.kd - --no-payload").stdout.split() == ["id,ra,dec", "0,359.9,10", "1,5,10"]
    assert [row["id"] for row in rows("nearest s.kd --queries stars.csv")] == [0, 1]


def test_a_periodic_store_survives_parquet():
    Path("p.csv").write_text("x,y\n0.05,0\n1.5,0\n")
    assert "with boxsize 1,0" in run("import s.kd p.csv --boxsize 1,0").stderr
    run("export s.kd s.parquet"), run("import again.kd s.parquet")
    assert [row["distance"] for row in rows("nearest again.kd 0.95,0 -k 2")] == pytest.approx([0.1, 0.45])
    assert "has boxsize (1.0, 0.0), not (2.0, 2.0)" in run("import s.kd p.csv --boxsize 2", 1).stderr


def test_a_zero_vector_in_a_file_is_a_bad_row():
    Path("v.csv").write_text("x,y,z\n1,2,3\n0,0,0\n")
    assert "line 3, column 'x': 0.0 begins a vector that is zero" in run("import s.kd v.csv --metric cosine", 1).stderr
    run("import s.kd v.csv --metric cosine --skip-bad-rows")
    assert [(row["point"], row["distance"]) for row in rows("nearest s.kd 2,4,6")] == [([1, 2, 3], 0)]


def test_polygon_grid_and_thin():
    Path("c.csv").write_text("lat,lon,size\n1,11,5\n2,12,6\n1,31,7\n")
    run("import c.kd c.csv --fields size")
    ring = [[10, 0], [20, 0], [20, 5], [10, 5], [10, 0]]
    Path("area.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}), "utf-8-sig")
    assert [row["id"] for row in rows("polygon c.kd area.geojson")] == [0, 1]
    assert run("polygon c.kd - --count --where size>6", input="POLYGON ((0 0, 90 0, 0 9, 0 0))").stdout == "1\n"
    Path("bow.wkt").write_text("POLYGON ((0 0, 2 2, 2 0, 0 2, 0 0))")
    assert "bow.wkt: the polygon is not valid: Self-intersection" in run("polygon c.kd bow.wkt", 1).stderr
    cells = run("grid c.kd 0,0 10,40 1,2 --format csv").stdout.split()
    assert cells == ["lat_cell,lon_cell,count,lat,lon", "0,0,2,1.5,11.5", "0,1,1,1,31"]
    assert ([row["id"] for row in rows("thin c.kd 10")], run("thin c.kd 1,100 --count").stdout) == ([0, 2], "2\n")


def test_pairs_and_clusters():
    Path("a.csv").write_text("x,y,name,size\n0,0,007,1\n3,4,b,2\n3,5,c,3\n50,50,d,4\n")
    Path("b.csv").write_text("x,y\n50,52\n")
    run("import a.kd a.csv --id name --fields size"), run("import b.kd b.csv")
    assert sorted(tuple(row.values()) for row in rows("pairs a.kd 5")) == [("007", "b", 5), ("b", "c", 1)]
    assert rows("pairs a.kd 5 --other b.kd") == [{"first": "d", "second": 0, "distance": 2}]
    assert (run("pairs a.kd 5 --count --where size>1").stdout, rows("pairs a.kd 0")) == ("1\n", [])
    run("pairs a.kd 0 --output none.csv")
    assert Path("none.csv").read_text().split() == ["first,second,distance"]
    assert [tuple(row.values()) for row in rows("clusters a.kd 1")] == [("007", 0), ("b", 1), ("c", 1), ("d", 2)]
    assert [row["cluster"] for row in rows("clusters a.kd 5 --min-samples 3")] == [0, 0, 0, -1]
    assert "cannot be GeoJSON" in run("pairs a.kd 1 --output a.geojson", 2).stderr
    assert "radius must be" in run("clusters a.kd nan", 1).stderr
    assert "no store" in run("pairs a.kd 1 --other absent.kd", 1).stderr


def test_a_command_refuses_a_store_in_memory():
    Path("p.csv").write_text("x,y\n0,0\n")
    assert "write ./:memory:" in run("import :memory: p.csv", 1).stderr
