"""GIS files, workbooks, FITS and point clouds: written and read back by other libraries."""

import json
import zipfile
from pathlib import Path

import geopandas
import laspy
import numpy as np
import openpyxl
import plyfile
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pypcd4
import pyproj
import pytest
import shapely
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from click.testing import CliRunner

import kdstore
from kdstore import InvalidInputError, formats
from kdstore.cli import main

PLACES = [[50.5, 8.5], [51.5, 9.5]]
METRES = [[500_000.25, 5_600_000], [500_100, 5_600_050.5]]
GIS_FILES = ["a.gpkg", "a.shp", "a.fgb", "a.geojson", "a.parquet", "a.shp.zip", "odd!name;?.gpkg"]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def save(name, shapes, crs=4326, **options):
    frame = geopandas.GeoDataFrame({"n": list("abcd"[: len(shapes)])}, geometry=shapes, crs=crs)
    if name.endswith("parquet"):
        frame.to_parquet(name, **options)
    elif "!" in name:
        Path(save("plain.gpkg", shapes, crs)).rename(name)
    else:
        frame.to_file(name, **({"SPATIAL_INDEX": "NO"} if name.endswith("fgb") else {}), **options)
    return name


def read(name, **options):
    (batch,) = reader = formats.read(name, **options)
    return reader, batch.points.tolist(), batch.payloads


def on_globe():
    return shapely.points(np.flip(PLACES, 1))


@pytest.mark.parametrize("name", GIS_FILES)
def test_the_crs_decides_the_space(name):
    reader, points, payloads = read(save(name, on_globe()))
    assert (reader.metric, reader.crs, points, payloads) == ("geo", None, PLACES, [{"n": "a"}, {"n": "b"}])
    Path(name).unlink()
    reader, points, _ = read(save(name, shapely.points(METRES), 25832))
    assert (reader.metric, reader.crs, points) == ("euclidean", "EPSG:25832", METRES)
    with pytest.raises(InvalidInputError, match="a geo store takes degrees"):
        formats.read(name, metric="geo")


@pytest.mark.parametrize("name", ["a.gpkg", "a.geojson", "a.parquet"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (None, "no geometry"),
        (shapely.Point(), "no geometry|not \\[longitude"),
        (shapely.Point(0, 0).buffer(1), "'Polygon', not 'Point'"),
        (shapely.LineString([[0, 0], [1, 1]]), "'LineString', not 'Point'"),
        (shapely.MultiPoint([[0, 0], [1, 1]]), "'MultiPoint' with several points"),
    ],
)
def test_other_geometries_are_bad_rows(name, bad, message):
    save(name, [on_globe()[0], bad, shapely.MultiPoint(on_globe()[1:])])
    with pytest.raises(InvalidInputError, match=rf" 2.*({message}).*--skip-bad-rows"):
        read(name)
    assert read(name, skip_bad_rows=True)[1:] == (PLACES, [{"n": "a"}, {"n": "c"}])


def test_geoarrow_points_and_heights():
    save("a.parquet", shapely.points([[1, 2, 3]]), 25832, geometry_encoding="geoarrow", write_covering_bbox=True)
    assert read("a.parquet")[1:] == ([[1, 2]], [{"n": "a", "z": 3}])
    assert read("a.parquet", coords="x,y,z")[1] == read("a.parquet", dim=3)[1] == [[1, 2, 3]]


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_a_file_without_a_crs_is_not_guessed():
    with pytest.raises(InvalidInputError, match=r"names no CRS.*--crs"):
        read(save("a.shp", on_globe(), None))
    assert (read("a.shp", metric="geo")[1], read("a.shp", crs=25832)[1]) == (PLACES, np.flip(PLACES, 1).tolist())


def test_a_store_remembers_its_crs_and_refuses_another():
    save("a.gpkg", shapely.points(METRES), 25832), save("b.shp", shapely.points(METRES), 25833)
    run("import a.kd a.gpkg"), run("compact a.kd")
    for line in "import a.kd b.shp", "import new.kd a.gpkg b.shp", "nearest a.kd --queries b.shp":
        assert "zone 33N (EPSG:25833), but the store is in ETRS89 / UTM zone 32N" in run(line, 1)
    assert "but the store is in" in run("import a.kd b.shp --coords y,x", 1)
    run("import a.kd b.shp --crs EPSG:25832")
    with kdstore.open("a.kd", crs=pyproj.CRS(25832).to_wkt("WKT1_ESRI")) as db:
        assert (len(db), db.crs, db.info()["crs"]) == (4, "EPSG:25832", "EPSG:25832")
        for source in formats.read("b.shp"), geopandas.read_file("b.shp"):
            with pytest.raises(InvalidInputError, match="zone 33N"):
                db.load(source)
    run(f"import g.kd {save('g.gpkg', on_globe())}")
    assert "is in NAD27 (EPSG:4267), but the store is in WGS 84" in run(
        f"import g.kd {save('n.gpkg', on_globe(), 4267)}", 1
    )
    for options, message in [({"metric": "geo", "crs": 25832}, "takes degrees"), ({"dim": 2, "crs": "x"}, "not a CRS")]:
        with pytest.raises(InvalidInputError, match=message):
            kdstore.open(":memory:", **options)


def test_several_layers_are_listed():
    save("a.gpkg", on_globe(), layer="towns"), save("a.gpkg", [shapely.box(0, 0, 1, 1)], layer="areas")
    assert read("a.gpkg")[1] == PLACES
    save("a.gpkg", on_globe()[:1], layer="ports")
    with pytest.raises(InvalidInputError, match=r"several layers.*--layer: 'towns', 'ports'"):
        read("a.gpkg")
    assert read("a.gpkg", layer="Ports")[1] == PLACES[:1]


def test_gpx_and_kml():
    track = '<trk><trkseg><trkpt lat="50.5" lon="8.5"><ele>7</ele></trkpt></trkseg></trk>'
    Path("a.gpx").write_text(f'<?xml version="1.0"?><gpx version="1.1" creator="a">{track}</gpx>')
    _, points, [payload] = read("a.gpx")
    assert (points, payload["ele"], None in payload.values()) == (PLACES[:1], 7, False)
    mark = "<Placemark><name>a</name><Point><coordinates>8.5,50.5</coordinates></Point></Placemark>"
    Path("a.kml").write_text(f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{mark}</Document></kml>')
    with zipfile.ZipFile("a.kmz", "w") as archive:
        archive.write("a.kml", "doc.kml")
    assert read("a.kml")[1:] == read("a.kmz")[1:] == (PLACES[:1], [{"Name": "a"}])
    for text, message in (f"<gpx>{track}", "no element found"), ("<gpx>" + "<a>" * 999, "nested deeper"):
        Path("a.gpx").write_text(text)
        with pytest.raises(InvalidInputError, match=message):
            read("a.gpx")


@pytest.mark.parametrize("kind", ["gpkg", "shp", "fgb", "gpx", "kml", "xlsx"])
def test_a_file_that_points_to_another_is_not_followed(kind):
    layer = f"<OGRVRTLayer name='other'><SrcDataSource>{Path(save('other.gpkg', on_globe())).resolve()}</SrcDataSource>"
    Path(f"a.{kind}").write_text(f"<OGRVRTDataSource>{layer}</OGRVRTLayer></OGRVRTDataSource>")
    with pytest.raises(InvalidInputError, match="not a plain"):
        read(f"a.{kind}")


def test_a_workbook_reads_like_text():
    book = openpyxl.Workbook()
    for row in ["Offices"], [], ["zip", "Lat", "Lon"], ["00501", 50.5, 8.5], [], [10117, "51.5", 9.5]:
        book.active.append(row)
    book.save("a.xlsx")
    assert read("a.xlsx")[1:] == (PLACES, [{"zip": "00501"}, {"zip": "10117"}])
    book.active.append(["x", 91, 0]), book.create_sheet("More").append(["x", "y"]), book.save("a.xlsx")
    with pytest.raises(InvalidInputError, match="--layer: 'Sheet', 'More'"):
        read("a.xlsx")
    with pytest.raises(InvalidInputError, match="row 7, column 'Lat': 91"):
        read("a.xlsx", layer="Sheet")


def test_fits():
    stars = Table({"RAJ2000": [10.5, 250], "e_RAJ2000": [1, 1], "DEJ2000": [-20.5, 3], "name": ["a", "bcd"]})
    stars["n"], stars["flux"] = MaskedColumn([5, 0], mask=[False, True]), [[1.0, 2], [3, 4]]
    stars.write("a.fits")
    reader, points, payloads = read("a.fits")
    assert (reader.metric, points) == ("sky", [[10.5, -20.5], [250, 3]])
    assert payloads[1] == {"e_RAJ2000": 1, "name": "bcd", "n": None, "flux": [3, 4]} and payloads[0]["name"] == "a"
    stars["RAJ2000"].unit = "rad"
    stars.write("b.fit")
    with pytest.raises(InvalidInputError, match="'RAJ2000' is in rad"):
        read("b.fit")


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd(encoding):
    points = np.tile(np.array([[1.5, 2, 3, 9], [np.nan] * 4], np.float32), (50, 1))
    pypcd4.PointCloud.from_xyzi_points(points).save("a.pcd", pypcd4.Encoding(encoding))
    reader, points, payloads = read("a.pcd")
    assert (reader.dtype, points, payloads) == ("float32", [[1.5, 2, 3]] * 50, [{"intensity": 9}] * 50)
    assert reader.notes[-1] == "left out 50 of the points, which have no position"


def write_cloud(name, point_format, crs=None):
    random, header = np.random.default_rng(0), laspy.LasHeader(point_format=point_format, version="1.4")
    header.scales, header.offsets = [0.01, 0.01, 0.001], [636_000.5, 0, -7]
    header.add_extra_dim(laspy.ExtraBytesParams("echo", "f4"))
    if crs:
        header.add_crs(pyproj.CRS(crs))
    cloud = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(500, header=header))
    for kind in header.point_format.dimensions:
        cloud[kind.name] = random.integers(max(kind.min, -(10**8)), min(kind.max, 10**9), 500, endpoint=True)
    cloud.write(name)
    return laspy.read(name)


@pytest.mark.parametrize("point_format", range(11))
def test_laz_comes_back_whole(point_format):
    cloud = write_cloud("a.laz", point_format, 25832)
    run("import a.kd a.laz --fields all")
    if point_format >= 9:
        assert "write .las" in run("export a.kd b.laz", 1)
    run(f"export a.kd {(name := 'b.las' if point_format >= 9 else 'b.laz')}")
    back = laspy.read(name)
    assert (back.point_format.id, back.points.array.tobytes()) == (point_format, cloud.points.array.tobytes())
    assert np.array_equal(back.xyz, cloud.xyz) and back.header.parse_crs().to_epsg() == 25832
    assert back.header.global_encoding.gps_time_type == (point_format not in (0, 2))


def test_withheld_points_are_left_out_unless_the_flag_is_kept():
    cloud = write_cloud("a.las", 6)
    assert f"left out {np.sum(cloud.withheld)} of the points" in run("import a.kd a.las --fields intensity")
    with kdstore.open("a.kd") as db:
        assert np.array_equal(db.get(range(len(db))).points, cloud.xyz[np.asarray(cloud.withheld) == 0])


@pytest.fixture
def towns():
    fields = {"people": "uint64", "kind": "category", "height": "float32", "seen": "datetime64[ns]", "fid": "int8"}
    values = {"people": [7, 2**63, 9], "kind": ["a", None, "b"], "height": [1.5, None, 3], "fid": 1}
    values["seen"] = np.array([1, 2, 3], "M8[ns]")
    with kdstore.open("a.kd", metric="geo", fields=fields, id_type="str") as db:
        db.insert([*PLACES, [0, 0]], ["p", "q", "r"], fields=values, labels=[1, 2, 3], payloads=[{"a": 1}, None, 3])
        yield db


@pytest.mark.parametrize("kind", ["gpkg", "geoparquet"])
def test_exports_for_gis(towns, kind):
    Path("area.wkt").write_text("POLYGON ((8 50, 10 50, 10 52, 8 52, 8 50))")
    run(f"export a.kd a.{kind} --polygon area.wkt")
    frame = (geopandas.read_parquet if kind == "geoparquet" else geopandas.read_file)(f"a.{kind}").sort_values("id")
    assert frame.crs.equals(4326, ignore_axis_order=True) and frame.geometry.tolist() == on_globe().tolist()
    assert (frame["id"].tolist(), list(map(int, frame["people"])), frame["fid"].tolist()) == (
        ["p", "q"],
        [7, 2**63],
        [1, 1],
    )
    assert (json.loads(frame["payload"].iloc[0]), frame["kind"].isna().tolist()) == ({"a": 1}, [False, True])
    assert str(frame["seen"].iloc[1]).endswith(".000000002")
    run(f"import b.kd a.{kind} --id id"), run(f"export a.kd none.{kind} --where people==0")
    with kdstore.open("b.kd") as db:
        assert (db.get(["p", "q"]).points.tolist(), list(formats.read(f"none.{kind}"))) == (PLACES, [])


def test_exports_of_numbers(towns):
    assert "left out: the field 'kind', the field 'seen', string ids, labels, payloads" in run("export a.kd a.ply")
    vertices = plyfile.PlyData.read("a.ply")["vertex"].data
    np.testing.assert_equal(vertices.tolist()[:2], [(8.5, 50.5, 7, 1.5, 1), (9.5, 51.5, 2**63, np.nan, 1)])
    assert "coordinates are rounded to" in run("export a.kd a.las --box 1,1 60,60")
    cloud = laspy.read("a.las")
    assert np.allclose(np.sort(cloud.xyz, axis=0), [[8.5, 50.5, 0], [9.5, 51.5, 0]], 0, 1e-7)
    assert (sorted(cloud.people), cloud.header.parse_crs().to_epsg()) == ([7, 2**63], 4326)
    assert np.allclose(sorted(read("a.las")[1]), PLACES, 0, 1e-7) and read("a.ply")[1][:2] == PLACES
    towns.update("p", fields={"people": 2**53 + 1, "fid": None})
    assert "'people' has 9007199254740993, which the format cannot hold" in run("export a.kd b.ply", 1)
    assert "'fid' has a missing value" in run("export a.kd b.laz", 1)
    assert sorted(path.name for path in Path().iterdir()) == ["a.kd", "a.las", "a.ply"]


@pytest.mark.parametrize("kind", ["gpkg", "geoparquet", "parquet", "laz", "ply"])
def test_the_crs_is_written_back(kind):
    with kdstore.open("a.kd", dim=3, scale=0.25, crs=25832) as db:
        db.insert([[*METRES[0], 7]])
        formats.export(db, f"a.{kind}")
    reader, points, _ = read(f"a.{kind}", dim=3)
    assert (reader.crs, points) == ("EPSG:25832", [[*METRES[0], 7]])
    assert kind != "gpkg" or pyogrio.read_info("a.gpkg")["crs"] == "EPSG:25832"


def test_a_failed_export_to_geopackage_leaves_nothing(towns):
    def fail(progress):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        formats.export(towns, "a.gpkg", progress=fail)
    assert [path.name for path in Path().iterdir()] == ["a.kd"]


def test_vectors_and_durations_in_parquet():
    columns = {"v": [None, [1.0, 2], [3, None], [4], [5, 6]], "took": pa.array([1] * 5, pa.duration("ms"))}
    pq.write_table(pa.table(columns), "a.parquet")
    reader, points, payloads = read("a.parquet", coords="v", skip_bad_rows=True)
    assert (points, payloads) == ([[1, 2], [5, 6]], [{"took": "1 ms"}] * 2)
    assert [fault.partition(",")[0] for fault in reader.faults] == ["row 1", "row 3", "row 4"]


def test_geojson_after_a_collection_and_a_late_crs():
    feature = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [1, 2]}}
    collection = {"features": [feature]}
    Path("a.geojson").write_text("\x1e".join(map(json.dumps, [collection, feature, collection])))
    assert read("a.geojson")[1] == [[2, 1]] * 3
    crs = {"crs": {"type": "name", "properties": {"name": "EPSG:25832"}}}
    Path("a.geojson").write_text(json.dumps(collection | crs))
    assert read("a.geojson")[1] == [[1, 2]]
    Path("a.geojson").write_text(json.dumps({"features": [feature] * 9000} | crs))
    with pytest.raises(InvalidInputError, match="only after many features; pass --crs"):
        list(formats.read("a.geojson"))


def test_a_wide_export_has_few_row_groups():
    with kdstore.open(":memory:", dim=512, dtype="uint8") as db:
        db.load(np.random.default_rng(0).integers(0, 255, (5000, 512)))
        formats.export(db, "a.parquet")
    assert pq.read_metadata("a.parquet").num_row_groups == 1


def test_times_keep_their_zones():
    times = "2024-01-01T10:00:00+02:00", "2024-01-01T08:00:00Z"
    points = "".join(f'<wpt lat="1" lon="2"><time>{time}</time></wpt>' for time in times)
    Path("a.gpx").write_text(f'<gpx version="1.1" creator="a">{points}</gpx>')
    (batch,) = formats.read("a.gpx", fields="time")
    assert (batch.fields["time"] == np.datetime64("2024-01-01T08:00")).all()


def test_coords_may_name_attributes_beside_any_geometry():
    geopandas.GeoDataFrame({"lat": [1], "lon": [2]}, geometry=[shapely.box(0, 0, 1, 1)], crs=4326).to_file("a.gpkg")
    assert read("a.gpkg", coords="lat,lon")[1] == [[1, 2]]


def test_one_crs_in_several_forms():
    bound = pyproj.CRS(26910).to_wkt("WKT1_GDAL").replace(',AUTHORITY["EPSG","6269"]', ",TOWGS84[0,0,0,0,0,0,0]")
    for form, code in (bound, 26910), (pyproj.CRS(2193).to_wkt("WKT1_ESRI"), 2193):
        kdstore.open(f"{code}.kd", dim=2, crs=form).close()
        kdstore.open(f"{code}.kd", crs=code).close()
        with pytest.raises(InvalidInputError, match="has crs"):
            kdstore.open(f"{code}.kd", crs=26911)


def test_las_with_a_projection_that_has_no_code():
    cloud = laspy.create(point_format=0, file_version="1.2")
    cloud.header.add_crs(pyproj.CRS(4269))
    cloud.header.vlrs.get("GeoKeyDirectoryVlr")[0].geo_keys[0].value_offset = 1
    cloud.xyz = np.array([[849_000, 5, 1]])
    cloud.write("a.las")
    reader, points, _ = read("a.las")
    assert (reader.crs, points, "not understood" in reader.notes[0]) == (None, [[849_000, 5, 1]], True)


def test_colours_in_pcd_and_missing_numbers_in_fits_text():
    rows = np.array([[1, 2, 3, 0]], np.float32)
    rows.view(np.uint32)[0, 3] = 0xFFC01020
    pypcd4.PointCloud.from_xyzrgb_points(rows).save("a.pcd")
    assert read("a.pcd")[2] == [{"rgb": 0xFFC01020}]
    columns = [fits.Column("x", "I4", array=[1, 2]), fits.Column("y", "I4", array=[1, 2])]
    fits.TableHDU.from_columns([*columns, fits.Column("n", "I4", null="-99", array=[0, -99])]).writeto("a.fits")
    assert read("a.fits")[2] == [{"n": 0}, {"n": None}]


def test_geopackage_takes_any_names():
    with kdstore.open("a.kd", metric="geo", fields=dict.fromkeys(["ID", "Geom"], "int8")) as db:
        db.insert([1, 2], fields={"ID": 5, "Geom": 6})
        formats.export(db, "gpkg_a.gpkg")
    assert read("gpkg_a.gpkg")[1:] == ([[1, 2]], [{"id": 0, "ID_": 5, "Geom": 6}])
