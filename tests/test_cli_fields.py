"""Fields, filters, string ids and joins on the command line."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_cli import as_csv, as_json, run

import kdstore
from kdstore.cli import answers

VANS = """plate,lat,lon,seats,kind,seen,free,serial,load kg,driver
A,1,1,4,van,2024-05-31T12:00,true,9007199254740993,1.6,Ada
"B,2",2,2,2,big bus,2024-05-31T14:00+02:00,false,9007199254740992,2.5,Max
-5,3,3,,=1+1,,,,,Eva
123,4,4,9,NA,2024-06-01,TRUE,1,0,Ian
"""
ALL = "box v.kd -90,-180 90,180"


@pytest.fixture(autouse=True)
def vans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("vans.csv").write_text(VANS)
    run("import v.kd vans.csv --id plate --payload driver --fields", "all,load kg:float32")


def passing(*filters):
    options = [part for text in filters for part in ("--where", text)]
    return {row["id"] for row in json.loads(run(f"{ALL} --format json", *options).stdout)}


def test_a_record_has_its_fields():
    fields = {"seats": 4, "kind": "van", "seen": "2024-05-31T12:00:00.000000", "free": True, "serial": 2**53 + 1}
    fields["load kg"] = float(np.float32(1.6))
    assert as_json("get v.kd A") == [{"id": "A", "point": [1, 1], "fields": fields, "payload": {"driver": "Ada"}}]
    assert as_json("get v.kd -5")[0]["fields"] == dict.fromkeys(fields) | {"kind": "=1+1"}
    assert as_json("info v.kd")["id_type"] == "str"
    assert "seats" in run("info v.kd").stdout
    page = as_json("inspect v.kd")[0]["first_page"]
    assert "big bus" in run(f"inspect v.kd --page {page}").stdout
    assert as_json("salvage v.kd s.kd").items() >= {"recovered": 4, "fields_lost": 0, "ids_lost": 0}.items()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seats>=4", {"A", "123"}),
        ("seats != 4", {"B,2", "123"}),
        ("seats < 2.5", {"B,2"}),
        ("seats IS NULL", {"-5"}),
        ("seats is not missing and free = true", {"A", "123"}),
        ("kind in (van, 'big bus', NA)", {"A", "B,2", "123"}),
        ("kind not in [van,]", {"B,2", "-5", "123"}),
        ("kind in ()", set()),
        ("serial == 9007199254740993", {"A"}),
        ("'load kg' == 1.6", {"A"}),
        ("seen == 2024-05-31 12:00", {"A", "B,2"}),
        ("seats = 2 or seats = 4 and free = true", {"A", "B,2"}),
        ("(seats = 2 or seats = 4) and free = true", {"A"}),
    ],
)
def test_where(text, expected):
    assert passing(text) == expected
    assert passing(text, "seats > 2") == expected & {"A", "123"}


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("", 2, "expected a field's name"),
        ("seats >", 2, "expected a value"),
        ("seats > many", 2, "not a number"),
        ("seats == null", 2, "is null"),
        ("seats != nan", 2, "no value"),
        ("kind > 5", 2, "compares text"),
        ("kind > 2024-05-31", 2, "compares text"),
        ("kind == big bus", 2, "needs quotes"),
        ("kind == 'van", 2, "expected a value"),
        ("open('made', 'w')", 2, "expected =="),
        ("(" * 2000, 2, "deep"),
        ("seen > yesterday", 1, "2024-05-31T12:00"),
        ("driver == Ada", 1, "'driver' is not a field: the store's fields are"),
    ],
)
def test_a_bad_filter_deletes_nothing(text, status, message):
    assert message in run("delete v.kd --where", text, status=status).stderr
    assert as_json("info v.kd")["count"] == 4


def test_every_command_takes_a_filter():
    assert [row["id"] for row in as_json("nearest v.kd 0,0 -k 3 --where seats>4")] == ["123"]
    assert run("within v.kd 0,0 1e6 --count --where seats>2").stdout == "2\n"
    assert as_json("find v.kd 1,1 --where seats>4") == []
    assert [row["id"] for row in as_csv(run("export v.kd - --where seats<4").stdout)] == ["B,2"]
    assert as_json("delete v.kd --box 0,0 3,3 --where seats>2") == {"deleted": 1}
    assert as_json("delete v.kd --where seats>2") == {"deleted": 1}
    run("delete v.kd -5 --where seats>2", status=2)
    assert passing() == {"B,2", "-5"}


def test_lists_of_string_ids():
    assert [row["id"] for row in as_json("get v.kd 123,A B,2")] == ["123", "A", "B,2"]
    assert [row["id"] for row in as_json(f"{ALL} --among A,123 --exclude A")] == ["123"]
    assert "nor its part 'Z'" in run("delete v.kd A,Z", status=1).stderr
    assert as_json("delete v.kd B,2 -5 Z") == {"deleted": 2}


def test_text_stays_text():
    run("insert v.kd 5,5 --id @x --field", "kind=\x1b[2J")
    assert [(row["id"], row["kind"]) for row in as_csv(run("get v.kd -5 --format csv").stdout)] == [("'-5", "'=1+1")]
    assert "\\u001b[2J" in run("get v.kd @x").stdout


def test_upsert_is_atomic_and_keeps_what_the_file_lacks():
    Path("new.csv").write_text("plate,lat,lon,Seats\n123,7,7,1\n456,8,8,2\n")
    Path("bad.csv").write_text("plate,lat,lon,seats\nA,7,7,many\n")
    assert "already" in run("import v.kd new.csv --id plate", status=1).stderr
    assert "needs --id" in run("import v.kd new.csv --upsert", status=2).stderr
    assert "line 2, column 'seats'" in run("import v.kd new.csv bad.csv --id plate --upsert", status=1).stderr
    assert "not a field" in run("import v.kd vans.csv --id plate --fields driver", status=1).stderr
    assert passing("seats <= 2") == {"B,2"}
    run("import v.kd new.csv --id plate --upsert")
    (moved,) = as_json("get v.kd 123")
    assert (moved["point"], moved["fields"]["kind"], moved["payload"]) == ([7, 7], "NA", {"driver": "Ian"})
    assert passing("seats <= 2") == {"B,2", "123", "456"}


def test_insert_and_alter():
    run("insert n.kd 1,2 3,4 --id a,b --field n:int8=4 --field zip=007 --payload", '{"w": "2.5"}')
    run("insert n.kd 1,2 --id a --upsert --field n=")
    assert "int8" in run("insert n.kd 1,2 --id c --field n=300", status=1).stderr
    assert [row["fields"] for row in as_json("get n.kd a b")] == [{"n": None, "zip": "007"}, {"n": 4, "zip": "007"}]
    assert "no payload has a value for 'v'" in run("alter n.kd --add w:float32 --add v:bool --drop n").stderr
    assert as_json("get n.kd a")[0]["fields"] == {"zip": "007", "w": 2.5, "v": None}
    run("alter n.kd --add w", status=2)


@pytest.mark.parametrize("how", ["inner", "left"])
@pytest.mark.parametrize("limits", [{}, {"k": 2}, {"radius": 2e5}, {"k": 1, "radius": 2e5}])
def test_join_agrees_with_the_api(monkeypatch, how, limits):
    monkeypatch.setattr(answers, "HITS_AT_ONCE", 2)
    monkeypatch.setattr(answers, "ROWS_AT_ONCE", 2)
    lat = [None, 1.5, None, 50, 2.2, 4, None]
    table = pa.table({"id": list("abcdefg"), "lat": lat, "lon": [2.0] * 7, "distance": [[1]] * 7})
    pq.write_table(table, "q.parquet")
    options = " ".join(f"{'-k' if name == 'k' else '--radius'} {value}" for name, value in limits.items())
    run(f"join v.kd q.parquet out.parquet --how {how} {options} --where seats>0")
    with kdstore.open("v.kd") as db:
        expected = db.join(table, how=how, where=("seats", ">", 0), **limits)
    found = pq.read_table("out.parquet")
    assert (found.column_names, found.to_pylist()) == (expected.column_names, expected.to_pylist())


def test_join_keeps_text_in_every_format():
    Path("q.csv").write_text('zip,lat,lon,"a,b",depth\n00501,1,1.5,=x,-3\n7,,,,\n')
    for kind in "csv", "json", "geojson", "parquet":
        run(f"join v.kd q.csv out.{kind} --how left")
    first, second = as_csv(Path("out.csv").read_text())
    assert [first[name] for name in ("zip", "a,b", "depth", "id", "lon_right")] == ["00501", "'=x", "-3", "A", "1"]
    assert (second["query"], second["id"]) == ("1", "")
    first, _ = json.loads(Path("out.json").read_text())
    assert (first["zip"], first["fields"]["seats"]) == ("00501", 4)
    first, second = json.loads(Path("out.geojson").read_text())["features"]
    assert (first["geometry"]["coordinates"], second["geometry"]) == ([1.5, 1], None)
    assert first["properties"].items() >= {"zip": "00501", "id": "A", "lon_right": 1, "seats": 4}.items()
    assert pq.read_table("out.parquet")["zip"].to_pylist() == ["00501", "7"]
    assert [row["zip"] for row in as_csv(run("join v.kd out.geojson - --how left").stdout)] == ["00501", "7"]
    assert run("join v.kd - -", stdin="n,lat,lon\n").stdout.startswith("query,n,lat,lon,distance,id,")


def test_join_counts_queries_over_the_whole_file():
    np.save("q.npy", np.tile([[1.0, 1], [4, 4]], (35_000, 1)))
    run("join v.kd q.npy out.parquet")
    found = pq.read_table("out.parquet")
    assert (found["query"].to_pylist(), found["id"].to_pylist()) == (list(range(70_000)), ["A", "123"] * 35_000)


def test_answers_go_by_the_extension():
    run("nearest v.kd 0,0 -k 2 -o a.parquet")
    assert pq.read_table("a.parquet")["seats"].to_pylist() == [4, 2]
    run("nearest v.kd 1,1 -o a.geojson")
    (feature,) = json.loads(Path("a.geojson").read_text())["features"]
    assert (feature["id"], feature["properties"]["distance"], feature["properties"]["kind"]) == ("A", 0, "van")
    run(f"{ALL} --count -o n.parquet")
    assert pq.read_table("n.parquet").to_pylist() == [{"count": 4}]


def test_zeros_in_ids_are_kept_or_noted():
    Path("z.csv").write_text("n,x,y\n007,1,1\n7,2,2\n")
    assert "2 added, 0 replaced" in run("import s.kd z.csv --id n --upsert").stderr
    run("import i.kd z.csv --id n --upsert --id-type int")
    said = run("import i.kd z.csv --id n --upsert").stderr
    assert "007 becomes a number" in said
    assert "0 added, 2 replaced" in said
    assert "replacing the payloads" not in said


def test_apostrophes_of_an_export_are_noticed():
    assert "2 cells got an apostrophe" in run("export v.kd e.csv").stderr
    assert run("import n.kd e.csv --id id --fields kind").stderr.count("keeps its apostrophe") == 2
    for option in ("", "--upsert"):
        assert "the store has the id '-5'" in run(f"import v.kd e.csv --id id {option}", status=1).stderr
    assert len(passing()) == 4
    assert "0 added, 4 replaced" in run("import n.kd e.csv --id id --upsert").stderr


def test_an_import_explains_repeated_ids_and_replaced_payloads():
    Path("r.csv").write_text("plate,lat,lon,seets\nA,1,1,5\nA,2,2,6\n")
    for store in ("v.kd", "new.kd"):
        error = run(f"import {store} r.csv --id plate", status=1).stderr.splitlines()[-1]
        assert "r.csv" in error
        assert "--upsert" in error
    assert "replacing the payloads" in run("import v.kd r.csv --id plate --upsert").stderr


def test_a_filter_suggests_what_was_meant():
    for name, hint in {
        "SEATS": "'seats'?",
        "seets": "'seats'?",
        "lat": "box",
        "id": "--among",
        "label": "--label",
    }.items():
        said = run(ALL, "--where", f"{name} == 1", status=1).stderr
        assert said.index(hint) < said.index("alter")
    assert "1,000" in run(ALL, "--where", "seats in (1,000)", status=2).stderr
    assert passing("seats in (0,4)") == {"A"}


def test_times_may_be_counts_of_a_stated_unit():
    place = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [1, 2]}, "properties": {"t": 86_400_001}}
    Path("t.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [place]}))
    Path("t.csv").write_text("lat,lon,t\n1,2,86400001\n")
    run("import t.kd t.geojson t.csv --fields t:datetime64[ms]")
    assert [row["fields"]["t"] for row in as_json("get t.kd 0 1")] == ["1970-01-02T00:00:00.001"] * 2
    assert "--fields t:datetime64[ms]" in run("import t.kd t.csv", status=1).stderr
    run("import d.kd t.geojson --fields t:datetime64[D]", status=1)
