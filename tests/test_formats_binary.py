"""The formats other than delimited text, each written by its own library."""

import datetime
import decimal
import gzip
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import laspy
import msgpack
import numpy as np
import plyfile
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kdstore import Error, InvalidInputError, extras, formats
from kdstore.formats.payloads import pack_columns

POINTS = np.array([[637000.25, 850000.5, 10.75], [637001.5, 850002.25, 12.0]])


def only_batch(path, **options):
    (batch,) = formats.read(path, **options)
    return batch


@pytest.mark.parametrize(("dtype", "kept"), [("u1", "uint8"), (">f4", "float32"), ("f8", "float64"), ("i4", "float64")])
def test_npy_keeps_a_supported_dtype(tmp_path, dtype, kept):
    array = np.asfortranarray(np.arange(12).reshape(4, 3).astype(dtype))
    np.save(tmp_path / "a.npy", array)
    with formats.read(tmp_path / "a.npy") as reader:
        assert (reader.dim, reader.dtype, reader.total) == (3, kept, 4)
    assert np.array_equal(only_batch(tmp_path / "a.npy").points, array)


def test_npy_columns_by_number_and_by_name(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1.5, 2.5, 7.0]]))
    batch = only_batch(tmp_path / "a.npy", label=3)
    assert (batch.points.tolist(), batch.labels) == ([[1.5, 2.5]], [7])
    np.save(tmp_path / "b.npy", np.array([(1, 2, "a")], [("y", "f8"), ("x", "f8"), ("name", "U3")]))
    batch = only_batch(tmp_path / "b.npy")
    assert (batch.points.tolist(), batch.payloads) == ([[2, 1]], [{"name": "a"}])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(3), r"shape \(n, dim\)"),
        (np.zeros((2, 2), complex), "complex128"),
        (np.array([[{}]]), "Python objects"),
        (np.array([[0, 1], [2, np.inf]]), "row 2, column '2': inf is not finite"),
        (np.array([[2**53 + 1]]), "too large to keep exactly"),
    ],
)
def test_npy_refusals(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InvalidInputError, match=message):
        only_batch(tmp_path / "a.npy")


@pytest.mark.parametrize(("name", "dtype"), [("a.fvecs", "float32"), ("a.bvecs", "uint8")])
def test_vectors(tmp_path, name, dtype):
    path, vectors = tmp_path / name, np.arange(6, dtype=dtype).reshape(2, 3)
    first, second = (vector.tobytes() for vector in vectors)
    path.write_bytes(b"\3\0\0\0" + first + b"\3\0\0\0" + second)
    assert only_batch(path).points.dtype == dtype
    assert np.array_equal(only_batch(path).points, vectors)
    path.write_bytes(b"\3\0\0\0" + first + b"\2\0\0\0" + second)
    with pytest.raises(InvalidInputError, match="row 2: its dimension is 2"):
        only_batch(path)


def write_las(path):
    header = laspy.LasHeader(point_format=3)
    header.scales, header.offsets = [0.25] * 3, [637000, 850000, 0]
    las = laspy.LasData(header)
    las.x, las.y, las.z = POINTS.T
    las.classification, las.intensity = [2, 6], [100, 200]
    las.write(path)


def write_ply(path, text=False):
    vertices = np.array([(*point, 9) for point in POINTS], [*((axis, "f8") for axis in "xyz"), ("red", "u1")])
    plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")], text=text).write(path)


@pytest.mark.parametrize("name", ["a.las", "a.LAZ"])
def test_las(tmp_path, name):
    write_las(tmp_path / name)
    plain = only_batch(tmp_path / name)
    assert (plain.points.tolist(), plain.payloads) == (POINTS.tolist(), None)
    rich = only_batch(tmp_path / name, label="classification", payload="intensity")
    assert (rich.labels, rich.payloads) == ([2, 6], [{"intensity": 100}, {"intensity": 200}])


def test_las_cut_between_points(tmp_path):
    write_las(path := tmp_path / "a.las")
    path.write_bytes(path.read_bytes()[: -laspy.PointFormat(3).size])
    with pytest.raises(InvalidInputError, match="ends after 1 of its 2"):
        list(formats.read(path))


@pytest.mark.parametrize("text", [False, True])
def test_ply(tmp_path, text):
    write_ply(tmp_path / "a.ply", text)
    batch = only_batch(tmp_path / "a.ply")
    assert (batch.points.tolist(), batch.payloads) == (POINTS.tolist(), [{"red": 9}] * 2)


def ascii_ply(path, count, body, more=""):
    properties = "property float x\nproperty float y\nproperty uchar red\n"
    path.write_text(f"ply\nformat ascii 1.0\nelement vertex {count}\n{properties}{more}end_header\n{body}")
    return path


def test_ascii_ply_streams(tmp_path):
    batches = iter(formats.read(ascii_ply(tmp_path / "a.ply", 70_001, "1 2 3\r\n" * 70_000 + "1 oops 3\n")))
    assert next(batches).points.dtype == np.float32
    with pytest.raises(InvalidInputError, match="vertex 70001: '1 oops 3' does not match"):
        next(batches)


def test_ascii_ply_skips_bad_vertices_and_faces(tmp_path):
    faces = "element face 1\nproperty list uchar int vertex_indices\n"
    path = ascii_ply(tmp_path / "a.ply", 4, "1 2 3\n4 5\n\n6 7 300\n8 9 0\n2 0 1\n", faces)
    (batch,) = reader = formats.read(path, skip_bad_rows=True)
    assert (batch.points.tolist(), batch.payloads, reader.skipped) == ([[1, 2], [8, 9]], [{"red": 3}, {"red": 0}], 2)
    assert "not 1 of 'face'" in reader.notes[0]


@pytest.mark.parametrize(("count", "message"), [(3, "ends after 2 of its 3"), (1, "has 2 rows, but its header says 1")])
def test_ascii_ply_of_another_length(tmp_path, count, message):
    with pytest.raises(InvalidInputError, match=message):
        list(formats.read(ascii_ply(tmp_path / "a.ply", count, "1 2 3\n4 5 6\n")))


@pytest.mark.filterwarnings("ignore:loadtxt")  # plyfile, on an empty list
def test_ply_vertices_with_lists(tmp_path):
    path = ascii_ply(tmp_path / "a.ply", 2, "1 2 3 2 7 8\n4 5 6 0\n", "property list uchar int views\n")
    assert only_batch(path).payloads == [{"red": 3, "views": [7, 8]}, {"red": 6, "views": []}]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": ">"}, {"byte_order": "<"}])
def test_ply_mesh(tmp_path, order, options):
    vertices = plyfile.PlyElement.describe(np.array([(1, 2), (3, 4)], [("x", "f4"), ("y", "f4")]), "vertex")
    faces = plyfile.PlyElement.describe(np.array([([0, 1, 0],)], [("vertex_indices", "i4", 3)]), "face")
    plyfile.PlyData([vertices, faces][::order], **options).write(tmp_path / "a.ply")
    assert only_batch(tmp_path / "a.ply").points.tolist() == [[1, 2], [3, 4]]


def test_binary_ply_cut_short(tmp_path):
    write_ply(path := tmp_path / "a.ply")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InvalidInputError, match="ends after 1 of its 2"):
        list(formats.read(path))


def test_parquet_from_elsewhere(tmp_path):
    columns = {
        "Longitude": [2.5, 3.5],
        "Latitude": [decimal.Decimal("48.5"), decimal.Decimal("-1.25")],
        "n": [2**53 + 1, 0],
        "kind": pa.array(["a", None]).dictionary_encode(),
        "size": [None, 2**53 + 1],
        "day": [datetime.date(2024, 2, 1), None],
        "tags": [{"since": [datetime.date(2020, 1, 1)]}, None],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    batch = only_batch(tmp_path / "a.parquet", id="n", label="kind")
    assert batch.points.tolist() == [[48.5, 2.5], [-1.25, 3.5]]
    assert (batch.ids.tolist(), batch.labels) == ([2**53 + 1, 0], ["a", None])
    assert batch.payloads == [
        {"size": None, "day": "2024-02-01", "tags": {"since": ["2020-01-01"]}},
        {"size": 2**53 + 1, "day": None, "tags": None},
    ]


def test_parquet_vectors_and_nulls(tmp_path):
    pq.write_table(pa.table({"v": [[1.0, 2, 3], [4, 5, 6]], "x": [1.0, None]}), path := tmp_path / "a.parquet")
    assert only_batch(path, coords="v").points.tolist() == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(InvalidInputError, match="row 2, column 'x': the coordinate is missing"):
        only_batch(path, coords="x")


def test_columns_are_packed_as_msgpack_would_pack_their_rows():
    edges = [sign * 2**bits + step for bits in (0, 5, 7, 8, 15, 16, 31, 32, 62) for sign in (1, -1) for step in (-1, 0)]
    columns = {
        "signed": pa.array([*edges, -(2**63), None]),
        "unsigned": pa.array([*map(abs, edges), 2**64 - 1, None], pa.uint64()),
        "narrow": pa.array([edge % 256 - 128 for edge in edges] + [0, None], pa.int8()),
        "float": pa.array([*map(float, edges), -0.0, None], pa.float32()),
        "text": pa.array([*("a" * (abs(edge) % 70_001) for edge in edges), "é", None]),
        "other": pa.array([[edge] for edge in edges] + [[], None]),
    }
    columns |= {str(number): pa.array([True] * 37 + [None]) for number in range(12)}
    rows = pa.table(columns).to_pylist()
    assert list(pack_columns(columns, False)) == list(map(msgpack.packb, rows))
    assert list(pack_columns(columns, True)) == [*map(msgpack.packb, rows[:-1]), b""]


def feature(position, kind="Point", **rest):
    return {"type": "Feature", "geometry": {"type": kind, "coordinates": position}, **rest}


FEATURES = [
    feature([2.5, 48.5, 35], id="a1", properties={"name": "Île", "id": 7, "cell": 2**64 - 1, "area": [0.1]}),
    feature([-70, -33], properties=None),
]
COLLECTION = json.dumps({"features": FEATURES, "type": "FeatureCollection"}, ensure_ascii=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.geojson", COLLECTION.encode()),
        ("a.json", COLLECTION.encode("utf-8-sig")),
        ("a.geojson.gz", gzip.compress(COLLECTION.encode())),
        ("a.geojsonl", "\n".join(map(json.dumps, FEATURES)).encode()),
        ("a.geojson", json.dumps({**feature([0, 0]), "type": "FeatureCollection", "features": FEATURES}).encode()),
    ],
    ids=["plain", "bom", "gzip", "lines", "foreign member"],
)
def test_geojson(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    reader = formats.read(tmp_path / name, label="name")
    (batch,) = reader
    assert (reader.metric, batch.points.tolist()) == ("geo", [[48.5, 2.5], [-33, -70]])
    assert batch.labels == ["Île", None]
    assert batch.payloads == [
        {"name": "Île", "id": 7, "cell": 2**64 - 1, "area": [0.1], "feature_id": "a1", "z": 35},
        None,
    ]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (feature([[0, 0], [1, 1]], "LineString"), "feature 2: its geometry is 'LineString'"),
        ({"type": "Feature", "geometry": None}, "feature 2: it has no geometry"),
        (feature([1]), "feature 2: its coordinates are not"),
        (feature([1, 2], properties={"n": 2**64}), "feature 2: it cannot be stored"),
        (feature([1, True]), "feature 2, column 'latitude': 'true' is not a number"),
        (feature([1, 100]), "feature 2, column 'latitude': 100.0 is not a latitude"),
    ],
)
def test_geojson_bad_features(tmp_path, bad, message):
    path = tmp_path / "a.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": [FEATURES[0], bad, FEATURES[1]]}))
    with pytest.raises(InvalidInputError, match=message):
        only_batch(path)
    assert only_batch(path, skip_bad_rows=True).points.tolist() == [[48.5, 2.5], [-33, -70]]


def test_other_json_is_not_an_empty_collection(tmp_path):
    (path := tmp_path / "a.json").write_text('{"type": "FeatureCollection", "features": []}')
    assert list(formats.read(path)) == []
    path.write_text('[{"lat": 1, "lon": 2}]')
    with pytest.raises(InvalidInputError, match="not GeoJSON"):
        formats.read(path)


@pytest.mark.parametrize(
    "kind", ["npy", "parquet", "geojson", "las", "laz", "ply", "pcd", "fits", "gpkg", "xlsx", "kml", "fvecs"]
)
@pytest.mark.parametrize("content", [b"", b"x,y\n1,2\n"])
def test_a_file_of_another_kind(tmp_path, kind, content):
    (tmp_path / f"a.{kind}").write_bytes(content)
    with pytest.raises(InvalidInputError, match=f"a.{kind}"):
        list(formats.read(tmp_path / f"a.{kind}"))


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    write_ply(tmp_path / "a.ply")
    monkeypatch.setitem(sys.modules, "plyfile", None)
    with pytest.raises(Error, match='pip install "plyfile"') as caught:
        formats.read(tmp_path / "a.ply")
    assert isinstance(caught.value, ImportError)


def test_the_install_commands_name_what_the_extras_hold():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    for extra, package in extras.PACKAGES.items():
        assert [wanted.partition(">")[0] for wanted in project["optional-dependencies"][extra]] == package.split()


def test_libraries_load_only_when_needed():
    code = "import sys, kdstore.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"numba", "pyarrow", "laspy", "plyfile", "ijson", "matplotlib", "tqdm"}
