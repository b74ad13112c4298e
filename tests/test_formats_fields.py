"""Fields and string ids, from files and back."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kdstore
from kdstore import InvalidInputError, formats
from kdstore.storage.fields import TYPES


def store_for(reader, path):
    db = kdstore.open(path, **{name: getattr(reader, name) for name in ("dim", "dtype", "metric", "fields", "id_type")})
    db.load(reader)
    return db


@pytest.fixture
def read(tmp_path):
    def read(cells, point="1.5;2", **options):
        (tmp_path / "a.csv").write_text("x;y;v\n" + "".join(f"{point};{cell}\n" for cell in cells))
        return formats.read(tmp_path / "a.csv", **{"fields": "v", **options})

    return read


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["1", "", " -2 ", "NA"], "int64", [1, None, -2, None]),
        (["1", str(2**64 - 1)], "uint64", [1, 2**64 - 1]),
        (["1", "2.5", "1e3", ".5"], "float64", [1, 2.5, 1000, 0.5]),
        (["12", "00501"], "category", ["12", "00501"]),
        (["NA", ""], "category", ["NA", None]),
        (["yes", "No", ""], "bool", [True, False, None]),
        (["2024-02-29"], "datetime64[D]", [np.datetime64("2024-02-29").item()]),
        (["1970-01-01T01:00:00.000000001+01:00", "1970-01-01"], "datetime64[ns]", [1, 0]),
    ],
)
def test_types_from_text(read, cells, kind, values):
    reader = read(cells)
    (batch,) = reader
    assert (reader.fields, batch.fields["v"].tolist(), batch.payloads) == ({"v": kind}, values, None)


@pytest.mark.parametrize("point", ["1,5;2", "1;2"])
def test_the_decimal_comma(read, point):
    assert next(iter(read(["2,5", "3"], point))).fields["v"].tolist() == [2.5, 3]


def test_separators_of_thousands_are_not_guessed(read):
    with pytest.raises(InvalidInputError, match="thousands"):
        read(["1,234", "5"])
    with pytest.raises(InvalidInputError, match="thousands"):
        read(["2.100.000", "5"], "1,5;2")
    with pytest.raises(InvalidInputError, match="decimal mark"):
        list(read(["1.000"], "1,5;2", fields="v:int32"))


@pytest.mark.parametrize("late", ["2.5", "007", "many"])
def test_a_late_value_that_does_not_fit(read, late):
    cells = ["1"] * 70_000 + [late, "2"]
    with pytest.raises(InvalidInputError, match=rf"line 70002, column 'v': '{late}'.*--fields v:TYPE"):
        list(read(cells))
    *_, last = reader = read(cells, skip_bad_rows=True, id="v", id_type="str")
    assert (reader.skipped, last.fields["v"][-2:].tolist(), last.ids.tolist()[-2:]) == (1, [1, 2], ["1", "2"])


def test_the_type_of_ids(read):
    assert [read(cells, id="v").id_type for cells in (["1", "2"], ["1", "2", "A4"])] == ["int", "str"]
    assert {read(["7", odd], id="v").id_type for odd in ("007", "+4930123456", "1.10", "-5", str(2**63))} == {"str"}
    assert read(["7.0", "0", " 8"], id="v").id_type == "int"
    with pytest.raises(InvalidInputError, match=r"line 70002.*007.*--id-type str"):
        list(read(["1"] * 70_000 + ["007"], id="v", skip_bad_rows=True))
    with pytest.raises(InvalidInputError, match="line 3, column 'v': the id is missing"):
        list(read(["a", ""], id="v"))


def test_files_with_types_of_their_own(tmp_path):
    array = np.array(
        [(1, 2, 3, b"a", "2024-05")], [("x", "f8"), ("y", "f8"), ("n", ">u2"), ("s", "S1"), ("t", "M8[M]")]
    )
    np.save(tmp_path / "a.npy", array)
    times = pa.array([1], pa.timestamp("ns", "Europe/Paris"))
    pq.write_table(pa.table({"x": [1], "y": [2], "s": ["12"], "t": times, "list": [[1]]}), tmp_path / "a.parquet")
    features = [
        {"geometry": {"type": "Point", "coordinates": [1, 2]}, "properties": {"n": n, "d": {}}} for n in (2, 1.5)
    ]
    (tmp_path / "a.geojson").write_text(json.dumps({"features": features}))
    for name, fields, payload in [
        ("a.npy", {"n": ("uint16", 3), "s": ("category", "a"), "t": ("datetime64[D]", np.datetime64("2024-05"))}, None),
        ("a.parquet", {"s": ("category", "12"), "t": ("datetime64[ns]", np.datetime64(1, "ns"))}, {"list": [1]}),
        ("a.geojson", {"n": ("float64", 2)}, {"d": {}}),
    ]:
        with store_for(formats.read(tmp_path / name, fields="all"), tmp_path / f"{name}.kd") as db:
            batch = db.get(0)
            assert {key: (kind, batch.fields[key][0]) for key, kind in db.fields.items()} == fields
            assert batch.payloads == [payload]


def extremes(kind):
    if kind == "category":
        return ["", None, "=é"]
    if kind == "bool" or "int" in kind:
        return [True, None, False] if kind == "bool" else [np.iinfo(kind).max, None, np.iinfo(kind).min]
    return np.array([-0.0, np.nan, np.inf] if "float" in kind else [-(10**6) - 1, "NaT", 10**8 + 1], kind)


@pytest.mark.parametrize("where", [None, ("id", "is", None), ("id", "==", 5)])
def test_parquet_round_trips_every_field(tmp_path, where):
    fields = {kind: kind for kind in TYPES} | dict.fromkeys(["id", "x", "x_field", "label", "payload_msgpack"], "int8")
    with kdstore.open(tmp_path / "a.kd", dim=2, fields=fields, id_type="str") as db:
        values = {
            name: np.roll(np.array(extremes(kind), object), at) if kind == "int8" else extremes(kind)
            for at, (name, kind) in enumerate(fields.items())
        }
        db.insert([[0, 0]] * 3, ["7", "", "007"], fields=values, payloads=[{"x": 1}, None, b"b"])
        formats.export(db, tmp_path / "a.parquet", where=where)
        with store_for(formats.read(tmp_path / "a.parquet"), tmp_path / "b.kd") as copy:
            assert (list(copy.fields.items()), copy.id_type) == (list(fields.items()), "str")
            ids = db.nearest([0, 0], 3, where=where).ids.tolist()
            assert copy.nearest([0, 0], 3).ids.tolist() == ids
            ours, theirs = db.get(ids), copy.get(ids)
    assert theirs.payloads == ours.payloads
    assert repr(theirs.fields) == repr(ours.fields)
    for kind in "csv", "json":
        with kdstore.open(tmp_path / "a.kd") as db:
            assert formats.export(db, tmp_path / f"a.{kind}", where=where) == len(ids)


def test_nothing_is_lost_in_silence(tmp_path):
    with kdstore.open(tmp_path / "a.kd", dim=1, fields={"t": "datetime64[h]"}) as db:
        db.insert([1], payloads=1)
        formats.export(db, tmp_path / "a.parquet")
        with pytest.raises(InvalidInputError, match="the store has no fields for: t"):
            formats.read(tmp_path / "a.parquet", store_fields={})
        db.insert([1], fields={"t": np.datetime64(2**60, "h")})
        with pytest.raises(InvalidInputError, match="beyond Parquet's times"):
            formats.export(db, tmp_path / "b.parquet")
