"""Records out to files, and back."""

import csv
import gzip
import json
import os
import stat
from pathlib import Path

import msgpack
import numpy as np
import pyarrow.parquet as pq
import pytest

import kdstore
from kdstore import formats

IDS = [0, 7, 2**53 + 1, 2**63 - 1]
POINTS = [[0.1, 1 / 3], [-90.0, 180.0], [5e-324, -0.0], [48.86, 2.35]]
LABELS = ["=1+1", None, "", 'a,"b"\n']
PAYLOADS = [
    {"name": "Zürich\x1b[2J\x9b", "label": 2**64 - 1},
    None,
    {1: b"\xff", b"k": [float("nan"), msgpack.ExtType(5, b"x"), msgpack.Timestamp(1, 2)]},
    "=cmd()",
]
AS_JSON = [
    PAYLOADS[0],
    None,
    {"1": "/w==", "aw==": [None, {"ext": 5, "data": "eA=="}, {"seconds": 1, "nanoseconds": 2}]},
    "=cmd()",
]


@pytest.fixture
def db(tmp_path):
    with kdstore.open(tmp_path / "a.kd", metric="geo") as db:
        db.insert(POINTS, IDS, labels=LABELS, payloads=PAYLOADS)
        yield db


def test_parquet_round_trips_exactly(db, tmp_path):
    assert formats.export(db, tmp_path / "a.parquet") == 4
    reader = formats.read(tmp_path / "a.parquet")
    with kdstore.open(tmp_path / "b.kd", dim=reader.dim, dtype=reader.dtype, metric=reader.metric) as copy:
        assert copy.load(reader) == 4
        assert copy.metric == "geo"
        ours, theirs = db.get(IDS), copy.get(IDS)
    assert theirs.points.tobytes() == ours.points.tobytes()
    assert theirs.labels == LABELS
    assert msgpack.packb(theirs.payloads) == msgpack.packb(PAYLOADS)
    readable = pq.read_table(tmp_path / "a.parquet").sort_by("id")["payload"].to_pylist()
    assert [text and json.loads(text) for text in readable] == AS_JSON


def test_a_column_added_to_exported_parquet_is_not_dropped_in_silence(db, tmp_path):
    formats.export(db, path := tmp_path / "a.parquet")
    pq.write_table(pq.read_table(path).append_column("score", [[1, 2, 3, 4]]), path)
    with pytest.raises(kdstore.InvalidInputError, match="added since the export: score; pass --payload"):
        formats.read(path)
    for options in {"payload": "payload_msgpack"}, {"label": "score"}:
        (batch,) = formats.read(path, **options)
        assert msgpack.packb(batch.payloads) == msgpack.packb(db.get(batch.ids).payloads)
    assert next(iter(formats.read(path, payload="score"))).payloads[0] == {"score": 1}


def test_csv_is_exact_and_holds_no_formula(db, tmp_path):
    formats.export(db, tmp_path / "a.csv.gz")
    with gzip.open(tmp_path / "a.csv.gz", "rt", encoding="utf-8", newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: int(row["id"]))
    assert [int(row["id"]) for row in rows] == IDS
    assert [[float(row["lat"]), float(row["lon"])] for row in rows] == POINTS
    assert [row["label"] for row in rows] == ["'=1+1", "", "", 'a,"b"\n']
    assert [json.loads(row["payload"] or "null") for row in rows] == AS_JSON
    assert all(row["payload"].isprintable() and not row["payload"].startswith("=") for row in rows)


def test_geojson(db, tmp_path):
    formats.export(db, tmp_path / "a.geojson")
    features = sorted(json.loads((tmp_path / "a.geojson").read_bytes())["features"], key=lambda f: f["id"])
    assert [feature["geometry"]["coordinates"][::-1] for feature in features] == POINTS
    assert [feature["properties"] for feature in features] == [
        {"label": "=1+1", "payload": AS_JSON[0]},
        {},
        {"label": "", **AS_JSON[2]},
        {"label": LABELS[3], "payload": "=cmd()"},
    ]
    (batch,) = formats.read(tmp_path / "a.geojson", id="id")
    assert dict(zip(batch.ids.tolist(), batch.points.tolist(), strict=True)) == dict(zip(IDS, POINTS, strict=True))


@pytest.mark.parametrize("kind", ["npy", "csv", "parquet"])
def test_many_chunks_come_back_in_order_or_by_box(tmp_path, kind):
    points = np.random.default_rng(0).random((70_000, 3))
    with kdstore.open(tmp_path / "a.kd", dim=3) as db:
        db.load(points)
        steps = []
        formats.export(db, tmp_path / f"all.{kind}", progress=steps.append)
        formats.export(db, tmp_path / f"some.{kind}", box=([0, 0, 0], [0.1, 1, 1]))
    whole, some = (
        np.vstack([batch.points for batch in formats.read(tmp_path / f"{name}.{kind}", payload="none")])
        for name in ("all", "some")
    )
    assert np.array_equal(whole, points)
    assert sorted(some.tolist()) == sorted(points[points[:, 0] <= 0.1].tolist())
    assert len(steps) > 1
    assert steps[-1] == ("export", 70_000, 70_000)


@pytest.mark.parametrize("kind", ["npy", "csv", "parquet", "geojson"])
def test_an_empty_store(tmp_path, kind):
    with kdstore.open(tmp_path / "a.kd", metric="geo") as db:
        assert formats.export(db, tmp_path / f"a.{kind}") == 0
    reader = formats.read(tmp_path / f"a.{kind}")
    assert (reader.dim, list(reader)) == (2, [])


def test_an_existing_file_survives_unless_forced_and_complete(db, tmp_path):
    def fail(progress):
        raise RuntimeError("stop")

    (path := tmp_path / "a.csv").write_text("mine")
    with pytest.raises(kdstore.InvalidInputError, match="--force"):
        formats.export(db, path)
    with pytest.raises(RuntimeError, match="stop"):
        formats.export(db, path, force=True, progress=fail)
    assert path.read_text() == "mine"
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["a.csv", "a.kd"]
    formats.export(db, path, force=True, payloads=False)
    assert path.read_text().startswith("id,lat,lon,label\n")


def test_refusals(tmp_path):
    with kdstore.open(tmp_path / "a.kd", dim=2) as db:
        with pytest.raises(kdstore.InvalidInputError, match="not geo"):
            formats.export(db, tmp_path / "a.geojson")
        with pytest.raises(kdstore.InvalidInputError, match=r"end its name in \.csv"):
            formats.export(db, tmp_path / "a.xlsx")


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(
    ("part", "mode", "expected"),
    [
        ("home/a.kd", 0o755, 0o644),
        ("home/a.kd", 0o750, 0o640),
        ("home/a.kd", 0o700, 0o600),
        ("home/a.kd/*/data.mdb", 0o600, 0o600),
        ("home", 0o700, 0o600),
    ],
)
def test_an_export_is_never_more_readable_than_its_store(usual_umask, tmp_path, part, mode, expected):
    def look(progress=None):
        return {stat.S_IMODE(entry.stat().st_mode) for entry in tmp_path.iterdir() if entry.is_file()}

    with kdstore.open(tmp_path / "home/a.kd", dim=1) as db:
        db.insert([1])
        next(tmp_path.glob(part)).chmod(mode)
        meanwhile = []
        formats.export(db, tmp_path / "a.csv", progress=lambda progress: meanwhile.append(look()))
        assert meanwhile == [look()] == [{expected}]
        (tmp_path / "a.csv").chmod(0o644)
        formats.export(db, tmp_path / "a.csv", force=True)
        assert look() == {expected}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may choose any group")
def test_an_export_is_not_opened_to_another_group(usual_umask, db, tmp_path):
    os.chown(db.path, -1, os.getegid() + 1)
    Path(db.path).chmod(0o750)
    formats.export(db, tmp_path / "a.csv")
    assert stat.S_IMODE((tmp_path / "a.csv").stat().st_mode) == 0o600


@pytest.mark.parametrize("kind", ["csv", "json", "geojson", "parquet"])
def test_a_deeply_nested_payload_exports(db, tmp_path, kind):
    payload = [b"\xff", {}, []]
    for _ in range(248):
        payload = {"a": [payload, 1]}
    db.update(7, payloads=payload)
    formats.export(db, path := tmp_path / f"a.{kind}")
    text = str(pq.read_table(path)["payload"].to_pylist()) if kind == "parquet" else path.read_text()
    assert '{"a":[' * 248 + '["/w==",{},[]]' + ",1]}" * 248 in text.replace('""', '"')


@pytest.mark.parametrize("kind", ["geojson", "parquet"])
def test_the_deepest_payload_comes_back(new_store, tmp_path, kind):
    payload = [0.5, 2**64 - 1, "é"]
    for _ in range(499):
        payload = {"a": payload}
    db, copy = new_store(metric="geo"), new_store(metric="geo")
    db.insert([1, 2], payloads=payload)
    formats.export(db, path := tmp_path / f"a.{kind}")
    copy.load(formats.read(path))
    assert copy.get(0).payloads[0]["a"] == payload["a"]


@pytest.mark.parametrize("depth", [500, 2000])
def test_geojson_nested_too_deep_names_the_limit(db, tmp_path, depth):
    feature = '{"geometry": {"type": "Point", "coordinates": [1, 2]}, "properties": {"a": NESTED}}'
    (path := tmp_path / "a.geojson").write_text(feature.replace("NESTED", "[" * depth + "]" * depth))
    with pytest.raises(kdstore.InvalidInputError, match="deeper than the limit of 500"):
        db.load(formats.read(path))
