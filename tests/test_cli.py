"""Every command, as a user runs it."""

import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import kdstore
from kdstore.cli import answers, main

CITIES = """name,lat,lon,country
Paris,48.86,2.35,FR
London,51.51,-0.13,GB
Sydney,-33.87,151.21,AU
Lyon,45.76,4.84,FR
Windhoek,-22.56,17.08,NA
"""
KDSTORE = [sys.executable, "-m", "kdstore"]


def run(line, *more, status=0, stdin=None):
    result = CliRunner().invoke(main, [*line.split(), *more], input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def as_json(line):
    return json.loads(run(line + " --format json").stdout)


def as_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def ids(line):
    return [row["id"] for row in as_json(line)]


@pytest.fixture(autouse=True)
def cities(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("cities.csv").write_text(CITIES)
    Path("stops.csv").write_text("lon,lat\n2.3,48.8\n\n-150,0\n151,-34\n")
    return run("import c.kd cities.csv --label country")


def test_import_says_what_it_chose(cities):
    assert cities.stdout == ""
    assert "latitude from 'lat', longitude from 'lon'" in cities.stderr
    assert "imported 5 points; created c.kd as a geo store" in cities.stderr


def test_import_appends_from_stdin_and_several_files():
    run("import c.kd - cities.csv --label country", stdin="Country;Lon;Lat\n12;1,5;2,5\n")
    assert as_json("get c.kd 5") == [{"id": 5, "point": [2.5, 1.5], "label": "12"}]
    assert as_json("info c.kd")["count"] == 11


def test_a_failed_import_changes_nothing():
    Path("bad.csv").write_text(CITIES + "Nowhere,91,0,XX\n")
    Path("empty").mkdir()
    before = sorted(os.listdir())
    for store in ("c.kd", "new.kd", "new/deep.kd", "empty"):
        message = run(f"import {store} cities.csv bad.csv", status=1).stderr
        assert "bad.csv: line 7, column 'lat': 91.0 is not a latitude" in message
    assert (sorted(os.listdir()), os.listdir("empty")) == (before, [])
    assert as_json("info c.kd")["count"] == 5
    assert "skipped 1 bad row" in run("import new.kd bad.csv --skip-bad-rows").stderr
    assert as_json("info new.kd")["count"] == 5


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_an_import_that_is_ended_can_be_run_again(ending):
    with subprocess.Popen(
        [*KDSTORE, "import", "t.kd", "-"],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the suite may be under nohup
    ) as child:
        child.stdin.write(b"x,y\n" + b"1,2\n" * 70_000)
        child.stdin.flush()
        assert any(b"coordinates from" in line for line in child.stderr)
        assert Path("t.kd").exists()
        child.send_signal(ending)
        assert child.wait() == (-ending if ending == signal.SIGKILL else 128 + ending)
    assert Path("t.kd").exists() == (ending == signal.SIGKILL)
    run("import t.kd -", stdin="x,y\n3,4\n")
    assert as_json("box t.kd 0,0 9,9") == [{"id": 0, "point": [3, 4]}]


@pytest.mark.parametrize(
    "line",
    [
        "nearest c.kd 1,2,3",
        "within c.kd 1,2,3 5",
        "box c.kd 0,0 1,2,3",
        "find c.kd 1,2,3",
        "classify c.kd 1,2,3",
        "insert c.kd 1,2 1,2,3",
        "delete c.kd --box 1,2,3 4,5",
        "export c.kd out.csv --box 0,0 1,2,3",
        "plot c.kd out.png --query 1,2,3",
    ],
)
def test_a_point_of_another_dimension(line):
    assert "the point 1,2,3 is 3-D, but the store is 2-D" in run(line, status=1).stderr


def test_a_radius_takes_no_unit():
    assert "RADIUS is a number without a unit, not '5km'" in run("within c.kd 1,2 5km", status=2).stderr


def test_geojson_from_stdin():
    run("import g.kd - --type geojson", stdin='{"type": "Point", "coordinates": [2, 1]}\n' * 5000)
    assert run("box g.kd 1,2 1,2 --count").stdout == "5000\n"
    assert "has no labels" in run("nearest g.kd 1,2 --label a").stderr


def test_classify_needs_labels():
    run("import plain.kd cities.csv")
    assert "no labels" in run("classify plain.kd 0,0", status=1).stderr


def test_files_that_disagree_are_refused():
    Path("flat.csv").write_text("x,y\n1,2\n")
    np.save("single.npy", np.ones((1, 2), np.float32))
    assert "--metric" in run("import new.kd flat.csv cities.csv", status=1).stderr
    assert "--dtype" in run("import new.kd single.npy flat.csv", status=1).stderr
    assert "--coords" in run("import c.kd flat.csv", status=1).stderr
    assert not Path("new.kd").exists()


def test_nearest():
    sydney, windhoek = as_json("nearest c.kd -33.87,151.21 -k 2")
    assert sydney == {
        "id": 2,
        "distance": 0,
        "point": [-33.87, 151.21],
        "label": "AU",
        "payload": {"name": "Sydney"},
    }
    assert windhoek["label"] == "NA"
    assert ids("nearest c.kd 51,0 -k 1000000000000") == [1, 0, 3, 4, 2]
    assert ids("nearest c.kd 51,0 -k 5 --max-distance 300000") == [1, 0]
    assert ids("nearest c.kd 51,0 -k 5 --label FR --label AU --exclude 0") == [3, 2]
    assert ids("nearest c.kd 51,0 --among 2,4") == [4]


def test_max_checks():
    assert ids("nearest c.kd 51,0 -k 2 --max-checks 100") == [1, 0]


def test_the_table():
    assert run("nearest c.kd 48.86,2.35 -k 2").stdout == (
        "id  distance    lat    lon  label  payload\n"
        ' 0         0  48.86   2.35  FR     {"name":"Paris"}\n'
        ' 1  343474.5  51.51  -0.13  GB     {"name":"London"}\n'
    )


def test_within_box_find_get_classify():
    assert ids("within c.kd 51,0 300000") == [1, 0]
    assert as_json("within c.kd 51,0 300000 --count") == 2
    assert ids("box c.kd -inf,-inf 0,inf") == [2, 4]
    assert ids("box c.kd -90,150 90,0") == [1, 2]
    assert run("box c.kd -90,-180 90,180 --count --label FR").stdout == "2\n"
    assert ids("find c.kd -22.56,17.08") == [4]
    assert ids("find c.kd 0,0") == []
    assert ids("get c.kd 3 0,1") == [3, 0, 1]
    assert "payload" not in as_json("get c.kd 3 --no-payload")[0]
    assert as_json("classify c.kd 51,0 -k 3") == [{"label": "FR"}]
    assert as_json("classify c.kd 51.5,-0.1 -k 3 --weights distance") == [{"label": "GB"}]


@pytest.mark.parametrize("hits_at_once", [1, 1000])
def test_a_file_of_queries(monkeypatch, hits_at_once):
    monkeypatch.setattr(answers, "HITS_AT_ONCE", hits_at_once)
    expected = [("0", "0", "FR"), ("0", "1", "GB"), ("1", "", ""), ("2", "2", "AU")]
    run("nearest c.kd --queries stops.csv -k 2 --max-distance 360000 --output out.csv")
    rows = as_csv(Path("out.csv").read_text())
    assert [(row["query"], row["id"], row["label"]) for row in rows] == expected
    assert set(rows[2].values()) == {"1", ""}
    assert as_csv(run("within c.kd --queries stops.csv 360000").stdout) == rows
    assert as_json("within c.kd --queries stops.csv 360000")[2] == {"query": 1}
    assert [row["count"] for row in as_json("within c.kd --queries stops.csv 360000 --count")] == [2, 0, 1]
    assert as_json("classify c.kd --queries stops.csv -k 1")[2] == {"query": 2, "label": "AU"}
    assert sorted(ids("box c.kd -90,-180 90,180")) == [0, 1, 2, 3, 4]


def test_queries_are_numbered_across_chunks():
    np.save("points.npy", np.arange(3000.0).reshape(-1, 3))
    np.save("queries.npy", np.tile(np.load("points.npy"), (70, 1)))
    run("import p.kd points.npy")
    run("nearest p.kd --queries queries.npy -o out.csv")
    rows = np.loadtxt("out.csv", delimiter=",", skiprows=1, usecols=(0, 1, 2))
    assert np.array_equal(rows, np.column_stack([np.arange(70_000), np.arange(70_000) % 1000, [0] * 70_000]))


def test_a_bad_query_leaves_no_output():
    Path("bad.csv").write_text("lat,lon\n1,2\n3,x\n")
    assert "line 3" in run("nearest c.kd --queries bad.csv -o out.csv", status=1).stderr
    assert not Path("out.csv").exists()
    assert run("nearest c.kd --queries -", stdin="lat,lon\n").stdout.startswith("query,id,distance,lat")


def test_insert_and_delete():
    assert run("insert p.kd -1,-2 -.5,1e3 --label -7 --format csv").stdout == "id\n0\n1\n"
    run("insert p.kd 5,5 --id 1 --upsert --payload", '{"a": [1]}')
    assert as_json("nearest p.kd 9,9 --label -7")[0] == {
        "id": 1,
        "distance": 32**0.5,
        "point": [5, 5],
        "label": -7,
        "payload": {"a": [1]},
    }
    run("insert p.kd 0,0 --id 1", status=1)
    assert as_json("delete p.kd 1 99") == {"deleted": 1}
    assert as_json("delete p.kd --box -5,-5 0,0") == {"deleted": 1}


@pytest.mark.parametrize("format_", ["table", "csv", "json"])
def test_every_command_works_on_an_empty_store(format_):
    run("delete c.kd --box -90,-180 90,180")
    for line in ["nearest c.kd 0,0", "within c.kd 0,0 9", "box c.kd 0,0 1,1", "find c.kd 0,0"]:
        assert run(f"{line} --format {format_}").stdout.count("\n") == 1
    for line in ["info c.kd", "inspect c.kd", "check c.kd", "nearest c.kd --queries stops.csv"]:
        assert run(f"{line} --format {format_}").stdout


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("nearest c.kd", 2, "either a POINT or --queries"),
        ("nearest c.kd 1,2 --queries stops.csv", 2, "either a POINT or --queries"),
        ("nearest c.kd 1,north", 2, "'1,north' is not a point"),
        ("nearest c.kd 1,2 -k 0", 2, "-k"),
        ("nearest c.kd 1,2 --fast", 2, "No such option"),
        ("nearest c.kd 1,2 -o a.xlsx", 2, "csv, json, parquet, geojson or a table"),
        ("nearest c.kd 2,48 --coords lon,lat", 2, "--coords needs --queries"),
        ("nearest c.kd --queries stops.csv --queries cities.csv", 2, "only once"),
        ("delete c.kd --box 0,0 1,1 --box 2,2 3,3", 2, "only once"),
        ("import new.kd cities.csv --payload name --payload country", 2, "only once"),
        ("import new.kd cities.csv --label-type str", 2, "--label-type needs --label"),
        ("import new.kd points.npy --skip-lines 1", 1, "--skip-lines is for text or workbook, not for npy"),
        ("import new.kd cities.csv --id name --id-type int --skip-bad-rows", 1, "every row is bad"),
        ("insert new.kd 1,2 --label a --label b", 2, "only once"),
        ("plot c.kd a.png -k 3", 2, "-k needs --query"),
        ("within c.kd 1,2", 2, "RADIUS"),
        ("delete c.kd", 2, "either ids or --box"),
        ("insert c.kd 1,2 --upsert", 2, "needs --id"),
        ("insert c.kd 1,2 --payload {", 2, "not JSON"),
        ("import new.kd cities.csv --metric round", 2, "'round'"),
        ("import new.kd cities.csv --memory lots", 1, "lots"),
        ("import new.kd missing.csv", 1, "missing.csv"),
        ("import c.kd cities.csv --metric manhattan", 1, "manhattan"),
        ("insert new.kd 1,nan", 1, "nan"),
        ("nearest c.kd 91,0", 1, "91"),
        ("nearest c.kd 1,2,3", 1, "3"),
        ("nearest new.kd 1,2", 1, "new.kd"),
        ("delete new.kd 1", 1, "new.kd"),
        ("get c.kd 99", 1, "99"),
        ("export c.kd cities.csv", 1, "--force"),
        ("export c.kd no/such/a.csv", 1, "no/such/a.csv"),
        ("nearest c.kd 1,2 -o cities.csv", 1, "--force"),
        ("backup c.kd cities.csv", 1, "cities.csv"),
    ],
)
def test_mistakes(line, status, message):
    result = run(line, status=status)
    assert message in result.stderr
    assert result.stdout == ""
    assert not Path("new.kd").exists()
    assert Path("cities.csv").read_text() == CITIES


@pytest.mark.parametrize("format_", ["table", "json"])
def test_no_control_codes_are_printed(format_):
    nasty = "\x1b[2J\x9b\u202e\r\n"
    with kdstore.open("c.kd") as db:
        db.update(0, labels=nasty, payloads={nasty: nasty})
    text = run(f"get c.kd 0 --format {format_}").stdout
    assert text.replace("\n", "").isprintable()
    assert text.count("\\u001b[2J") == 3


def test_a_writer_gives_up_after_the_timeout():
    with kdstore.open("c.kd") as db, db.transaction():
        done = subprocess.run([*KDSTORE, "delete", "c.kd", "0", "--timeout", "0.1"], capture_output=True)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(b"Error:")  # A notice of compiling may come before it.
    assert ids("get c.kd 0") == [0]


def test_administration():
    assert {"dim": 2, "dtype": "float64", "metric": "geo"}.items() <= as_json("info c.kd").items()
    assert as_csv(run("info c.kd --format csv").stdout)[0]["count"] == "5"
    assert len(as_json("inspect c.kd")) == len(as_csv(run("inspect c.kd --format csv").stdout)) > 0
    assert (run("check c.kd").stdout, as_json("check c.kd")) == ("ok\n", [])
    run("backup c.kd b.kd")
    run("delete c.kd 0 1")
    run("compact c.kd --memory 64MiB")
    assert as_json("salvage c.kd s.kd")["recovered"] == 3
    run("restore c.kd b.kd")
    assert ids("get c.kd 0 1") == [0, 1]


def test_damage_exits_with_3_and_restore_mends_it():
    run("backup c.kd b.kd")
    data = max((path for path in Path("c.kd").rglob("*.mdb")), key=lambda path: b"Sydney" in path.read_bytes())
    data.write_bytes(data.read_bytes().replace(b"Sydney", b"Sidney"))
    assert json.loads(run("check c.kd --format json", status=3).stdout)[0]["problem"]
    run("get c.kd 2", status=3)
    data.write_bytes(b"")
    run("check c.kd", status=3)
    run("restore c.kd b.kd")
    assert as_json("get c.kd 2")[0]["payload"] == {"name": "Sydney"}


def test_info_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", *KDSTORE[1:], "info", "c.kd"], capture_output=True)
    assert b"geo" in done.stdout
    assert b"numba" not in done.stderr


def test_a_closed_pipe_ends_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*KDSTORE, "export", "c.kd", "-"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_progress_shows_on_a_terminal_only(cities):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run([*KDSTORE, "import", "t.kd", "cities.csv"], stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"reading cities.csv" in shown
    assert "reading cities.csv" not in cities.stderr


def test_completion():
    assert "_KDSTORE_COMPLETE" in run("completion zsh").stdout
    words = {"_KDSTORE_COMPLETE": "bash_complete", "COMP_WORDS": "kdstore nea", "COMP_CWORD": "1"}
    assert CliRunner().invoke(main, env=words).stdout == "plain,nearest\n"


def test_degrees_are_not_matched_to_a_flat_store_by_guess():
    run("import flat.kd -", stdin="name,X,Y\nwest,2.3,48.8\neast,48.8,2.3\n")
    for line in "nearest flat.kd --queries stops.csv", "import flat.kd stops.csv":
        assert "--coords lon,lat" in run(line, status=1).stderr
    assert ids("nearest flat.kd --queries stops.csv --coords lon,lat")[0] == 0
    Path("flat.csv").write_text("x,y\n1,2\n")
    Path("p.geojson").write_text('{"type": "Point", "coordinates": [1, 2]}')
    assert "one at a time" in run("import new.kd flat.csv p.geojson --metric euclidean", status=1).stderr
    for files in "cities.csv", "flat.csv cities.csv":
        assert "--coords lon,lat" in run(f"import new.kd {files} --metric euclidean", status=1).stderr
    run("import new.kd cities.csv cities.csv --metric euclidean --coords lat,lon")
    assert ids("find new.kd 48.86,2.35") == [0, 5]


def test_projected_geojson_is_x_then_y():
    Path("p.geojson").write_text('{"type": "Point", "coordinates": [500000, 5600000]}')
    assert "--metric euclidean" in run("import p.kd p.geojson", status=1).stderr
    run("import p.kd p.geojson p.geojson --metric euclidean")
    assert "--coords longitude,latitude" in run("import p.kd p.geojson", status=1).stderr
    run("import p.kd p.geojson --coords longitude,latitude")
    assert ids("find p.kd 500000,5600000") == [0, 1, 2]


def test_commas_join_labels_unless_the_store_has_the_whole():
    everything = "box c.kd -90,-180 90,180"
    assert ids(f"{everything} --label FR,AU") == [0, 2, 3]
    assert run(f"{everything} --count --label", "FR, GB").stdout == "3\n"
    assert "nor its part 'Texas'" in run(f"{everything} --label FR,Texas", status=1).stderr
    absent = run(f"{everything} --count --label fr --label AU")
    assert (absent.stdout, "no record has the label 'fr'" in absent.stderr) == ("1\n", True)
    run("insert c.kd 1,1 --label FR,AU")
    assert ids(f"{everything} --label FR,AU") == [5]
    assert ids(f"{everything} --label FR --label AU") == [0, 2, 3]
    run("import n.kd - --label n", stdin="x,n\n1,7\n2,8\n3,9\n")
    assert ids("box n.kd 0 9 --label 7,9,10") == [0, 2]


def test_repeated_lists_of_ids_add_up():
    assert ids("box c.kd -90,-180 90,180 --exclude 0 --exclude 1,2") == [3, 4]
    assert ids("box c.kd -90,-180 90,180 --among 0 --among 4") == [0, 4]


def test_a_null_payload_clears_the_old_one():
    run("insert c.kd 1,1 --id 0 --upsert --payload null")
    assert as_json("get c.kd 0") == [{"id": 0, "point": [1, 1], "label": "FR"}]


def test_answers_and_pictures_are_as_private_as_the_store():
    Path("c.kd").chmod(0o700)
    run("get c.kd 0 -o out.csv")
    run("plot c.kd out.svg")
    assert [Path(name).stat().st_mode & 0o777 for name in ("out.csv", "out.svg")] == [0o600, 0o600]


def test_longitudes_wrap():
    run("import g.kd -", stdin="lat,lon\n0,175\n0,185\n0,5\n0,355\n0,-100\n")
    assert as_json("get g.kd 1")[0]["point"] == [0, -175]
    assert ids("box g.kd -10,170 10,190") == [0, 1]
    assert ids("find g.kd 0,260") == [4]
    assert as_csv(run("nearest g.kd --queries -", stdin="lat,lon\n0,354\n").stdout)[0]["id"] == "3"
    assert sorted(row["lon"] for row in as_csv(run("export g.kd - --box -10,170 10,190").stdout)) == ["-175", "175"]
    assert as_json("delete g.kd --box -10,350 10,10") == {"deleted": 2}
    assert ids("box g.kd -90,0 90,360") == [0, 1, 4]


@pytest.mark.parametrize("depth", [501, 5000, 50_000])
def test_a_payload_nested_too_deep_names_the_limit(depth):
    result = CliRunner().invoke(main, ["insert", "c.kd", "0,0", "--payload", "[" * depth + "]" * depth])
    assert "deeper than the limit of 500" in result.stderr
    assert as_json("info c.kd")["count"] == 5
