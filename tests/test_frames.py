"""Tables in and out: pandas, GeoPandas, Polars and Arrow; and joins."""

import datetime
import json

import geopandas as gpd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import shapely
from harness import SMALL_MEMORY, points

import kdstore
from kdstore import InvalidInputError

FIELDS = {"seats": "int64", "free": "bool", "seen": "datetime64[ms]", "kind": "category", "load": "float32"}
NOON = datetime.datetime(2024, 5, 31, 12)
TABLE = pa.table(
    {
        "plate": ["B-1", "B-2", "B-3"],
        "lon": [13.4, 9.99, 11.58],
        "lat": [52.5, 53.55, 48.14],
        "firm": ["a", None, "b"],
        "seats": [2**53 + 1, None, 4],
        "free": [True, False, None],
        "seen": pa.array([NOON, None, NOON], pa.timestamp("us", "Europe/Berlin")),
        "kind": pa.array(["van", None, "van"]).dictionary_encode(),
        "load": [0.5, None, -0.0],
        "note": ["x", "y", None],
    }
)
FRAMES = {
    "arrow": lambda table: table,
    "stream": lambda table: pa.RecordBatchReader.from_batches(table.schema, table.to_batches(2)),
    "polars": pl.from_arrow,
    "pandas": lambda table: table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get).set_axis([7, 5, 6]),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "geopandas": lambda table: gpd.GeoDataFrame(
        (frame := FRAMES["pandas"](table)).drop(columns=["lon", "lat"]),
        geometry=gpd.points_from_xy(frame.lon, frame.lat),
        crs=4326,
    ),
}


@pytest.fixture
def fleet(new_store):
    return new_store(metric="geo", id_type="str", fields=FIELDS)


@pytest.mark.parametrize("kind", FRAMES)
def test_a_table_of_any_library_loads_and_comes_back(fleet, kind):
    assert fleet.load(FRAMES[kind](TABLE), id="plate", label="firm", payload=["note"]) == 3
    found = fleet.get(["B-1", "B-2", "B-3"]).to_arrow()
    assert found.column_names == ["id", "lat", "lon", "label", *FIELDS, "payload"]
    expected = TABLE.rename_columns({"plate": "id", "firm": "label"}).to_pydict() | {"seen": [NOON, None, NOON]}
    payloads = [json.loads(text)["note"] for text in found["payload"].to_pylist()]
    assert found.drop_columns("payload").to_pydict() | {"note": payloads} == expected


def test_a_batch_becomes_a_frame_or_geojson_that_loads_again(fleet, new_store):
    fleet.load(TABLE, id="plate", label="firm", payload="note")
    batch = fleet.get(["B-1", "B-2", None], missing="fill")
    frame = batch.to_pandas()
    assert (frame.seats.tolist(), frame.payload.tolist()) == ([2**53 + 1, pd.NA, pd.NA], ["x", "y", None])
    assert [str(frame[name].dtype) for name in FIELDS] == ["Int64", "boolean", "datetime64[ms]", "category", "float32"]
    again = new_store(metric="geo", id_type="str", fields=FIELDS)
    again.load(frame[:2], id="id", label="label", payload="payload")
    assert again.get(["B-1", "B-2", None], missing="fill").to_arrow() == batch.to_arrow()
    first, second, padding = json.loads(json.dumps(batch.to_geojson(), allow_nan=False))["features"]
    assert (first["id"], first["geometry"]["coordinates"], padding["geometry"]) == ("B-1", [13.4, 52.5], None)
    assert first["properties"]["seen"] == "2024-05-31T12:00:00.000"
    assert second["properties"] == dict.fromkeys(FIELDS) | {"free": False, "payload": "y"}
    assert fleet.get([]).to_arrow().schema == fleet.get("B-2").to_arrow().schema == batch.to_arrow().schema


def test_a_field_that_is_named_like_another_column_gets_a_suffix(new_store):
    db, again = (new_store(fields={"x": "int8", "id": "datetime64[h]"}) for _ in range(2))
    db.insert([1, 2], 9, fields={"x": 5, "id": NOON})
    table = db.get(9).to_arrow()
    assert table.to_pylist() == [{"id": 9, "x": 1, "y": 2, "x_field": 5, "id_field": NOON}]
    again.load(table, id="id")
    assert again.get(9).to_arrow() == table


@pytest.mark.parametrize(
    ("column", "labels"),
    [
        (pd.Series(["a", np.nan, pd.NA], dtype=object), ["a", None, None]),
        (pd.Series(["a", None, "b"], dtype="string"), ["a", None, "b"]),
        (pd.Series(["a", None, "b"], dtype=pd.CategoricalDtype(["unused", "b", "a"])), ["a", None, "b"]),
        (pd.Series([1, None, 2]), [1, None, 2]),
        (pd.Series([2**53 + 1, None, 2], dtype="Int64"), [2**53 + 1, None, 2]),
        (pd.Series([np.nan] * 3), [None] * 3),
    ],
)
def test_a_missing_value_in_a_pandas_column_is_no_label(new_store, column, labels):
    db = new_store(1)
    db.insert(np.zeros((3, 1)), labels=column)
    db.load(pd.DataFrame({"x": [1, 2, 3], "kind": column}), label="kind")
    assert repr(db.get(range(6)).labels) == repr(labels * 2)
    assert db.info()["labels"] == len(set(labels) - {None})


def test_coordinates_may_be_named_or_one_column_of_vectors(new_store):
    db, vectors = new_store(), [[1.0, 2.0], [3.0, 4.0]]
    db.load(pd.DataFrame({"a": [2, 4], "b": [1, 3], "c": 0}), coords=["b", "a"])
    db.load(pa.table({"v": pa.array(vectors, pa.list_(pa.float32(), 2)), "c": [0, 0]}), coords="v")
    db.load(pd.DataFrame({"v": vectors}), coords=["v"])
    db.load(gpd.GeoDataFrame(geometry=shapely.points(vectors), crs=3857))
    assert db.get(range(8)).points.tolist() == vectors * 4


def test_bad_tables_are_refused_by_cause(fleet):
    geo, lines = FRAMES["geopandas"](TABLE), shapely.linestrings([[[0, 0], [1, 1]]] * 3)
    for frame, options, message in [
        (TABLE, {"id": "plates"}, "id is 'plates', but the table has no such columns.*'plate', 'lon'"),
        (TABLE, {}, "assigns none"),
        (TABLE.drop_columns("lat"), {"id": "plate"}, "name them in coords="),
        (TABLE, {"id": "plate", "coords": ["lat", "note"]}, "point in row 0, column 1 is 'x'"),
        (TABLE, {"id": "plate", "coords": ["lat", "load"]}, "point in row 1, column 1 is nan"),
        (TABLE[:2], {"id": "plate", "coords": "lat"}, "2 axes, but coords is the one column 'lat'"),
        (TABLE, {"id": "plate", "coords": ["lat", "seen"]}, "'seen' must be a column of numbers"),
        (TABLE, {"id": "firm"}, "id in row 1 is None"),
        (TABLE.set_column(4, "seats", pa.array([1, 2, 2.5])), {"id": "plate"}, "field 'seats' in row 2 is 2.5"),
        (geo.to_crs(3857), {"id": "plate"}, "to_crs"),
        (geo.set_geometry(lines), {"id": "plate"}, "must hold points, but has the geometries LineString"),
        (np.zeros((3, 2)), {"id": "plate"}, "name a table's columns"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            fleet.load(frame, **options)
    assert len(fleet) == 0


def test_an_error_counts_rows_over_the_whole_table(new_store):
    db, seats = new_store(fields=FIELDS, memory=SMALL_MEMORY), np.arange(5000.0)
    seats[4321] = 0.5
    with pytest.raises(InvalidInputError, match="field 'seats' in row 4321"):
        db.load(FRAMES["stream"](pa.table({"x": seats, "y": seats, "seats": seats})))


@pytest.mark.parametrize("kind", FRAMES)
def test_a_join_keeps_the_frames_columns_and_adds_the_records(fleet, kind):
    fleet.load(TABLE, id="plate", payload="note")
    left = TABLE.select(["lon", "lat", "seats", "note"]).set_column(1, "lat", pa.array([52.6, None, 0]))
    joined = fleet.join(FRAMES[kind](left), k=2, radius=300_000, how="left")
    own = ["seats", "note", "geometry"] if kind == "geopandas" else left.column_names
    axes = ["lat", "lon"] if kind == "geopandas" else ["lat_right", "lon_right"]
    assert joined.column_names == ["query", *own, "distance", "id", *axes, "seats_right", *list(FIELDS)[1:], "payload"]
    assert joined.select(["query", "note", "id", "seats_right", "payload"]).to_pydict() == {
        "query": [0, 0, 1, 2],
        "note": ["x", "x", "y", None],
        "id": ["B-1", "B-2", None, None],
        "seats_right": [2**53 + 1, None, None, None],
        "payload": ['"x"', '"y"', None, None],
    }
    assert joined["distance"].to_pylist() == [*fleet.nearest([52.6, 13.4], 2).distances, None, None]
    assert fleet.join(FRAMES[kind](left))["query"].to_pylist() == [0, 2]


def test_a_join_agrees_with_geopandas_and_with_the_searches(new_store):
    db, queries = new_store(page_entries=None, fields={"n": "int32"}), points(300, 1)
    db.load(kdstore.Batch(points(2000), fields={"n": np.arange(2000)}))
    left, right = (gpd.GeoDataFrame(geometry=shapely.points(each)) for each in (queries, points(2000)))
    theirs, ours = gpd.sjoin_nearest(left, right[:1000], distance_col="d"), db.join(left, where=("n", "<", 1000))
    assert ours["id"].to_pylist() == ours["n"].to_pylist() == theirs.index_right.tolist()
    np.testing.assert_allclose(ours["distance"], theirs.d)
    assert gpd.GeoDataFrame.from_arrow(ours).geometry.equals(left.geometry)
    radii, own = np.linspace(0, 0.05, 300), db.nearest(queries).ids
    groups = db.within(queries, radii, sort=True, exclude_each=own)
    for k in None, 3, 10**9:
        joined = db.join(queries, k=k, radius=radii, exclude_each=own)
        hits = [(row, each) for row, group in enumerate(groups) for each in group.ids[:k]]
        assert list(zip(joined["query"].to_pylist(), joined["id"].to_pylist(), strict=True)) == hits


def test_a_join_of_nothing_has_its_columns(fleet):
    assert fleet.join([[1, 2], [None, 3]], how="left").select(["query", "id"]).to_pylist() == [
        *({"query": row, "id": None} for row in range(2))
    ]
    fleet.load(TABLE, id="plate")
    assert fleet.join(TABLE[:0], radius=5).schema == fleet.join(TABLE).schema
    with pytest.raises(InvalidInputError, match="query in row 1, column 0 is 91"):
        fleet.join([[np.nan, 0], [91, 0]])


def test_a_join_takes_nested_columns_gaps_in_vectors_and_bare_geometries(new_store):
    db = new_store()
    db.insert([[0, 0], [1, 1]])
    left = pl.DataFrame({"v": [[0.0, 0.1], None], "tags": [["a"], ["b", "c"]], "who": [{"name": "x"}, {"name": "y"}]})
    joined = db.join(left, k=2, coords="v", how="left")
    assert (joined["id"].to_pylist(), joined["tags"].to_pylist()) == ([0, 1, None], [["a"], ["a"], ["b", "c"]])
    assert db.join(gpd.GeoSeries(shapely.points([[0.9, 0.9]])))["id"].to_pylist() == [1]
