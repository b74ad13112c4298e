"""The rule that matches named columns to a store's axes."""

import pytest

from kdstore import InvalidInputError
from kdstore.axes import store_order


@pytest.mark.parametrize(
    ("latitude", "longitude"),
    [
        ("lat", "lon"),
        (" Latitude", "LNG"),
        ("pickup_latitude", "pickup_longitude"),
        ("decimalLatitude", "decimalLongitude"),
        ("GPSLat", "GPSLong"),
        ("Lat (deg)", "Long (deg)"),
        ("lat1", "lon1"),
        ("INTPTLAT", "INTPTLONG"),
        ("latitud", "longitud"),
        ("y_lat", "x_lon"),
        ("lat", "other"),
        (0, "lon"),
        ("dec", "ra"),
        ("DEJ2000", "RAJ2000"),
        ("DE_ICRS", "RA_ICRS"),
        ("DEdeg", "RAdeg"),
        ("DECdeg", "RAdeg"),
        ("DEcen", "RAcen"),
        ("declmean", "ramean"),
        (("lat", "mean"), ("lon", "mean")),
        ((1, "dec"), (1, "ra")),
    ],
)
def test_a_geo_store_takes_columns_by_name(latitude, longitude):
    assert store_order([latitude, longitude], 2, "geo") == [0, 1]
    assert store_order([longitude, latitude], 2, "geo") == [1, 0]


@pytest.mark.parametrize("is_geo", [False, True])
@pytest.mark.parametrize("names", [[1, 0], ["b", "a"], ["along", "plate"], ["nov", "dec"], [("a", 1), None]])
def test_other_names_keep_their_order(names, is_geo):
    assert store_order(names, 2, "geo" if is_geo else "euclidean") == [0, 1]


@pytest.mark.parametrize(
    "names",
    [["y"], ["X", "Y"], ["x", "z"], ["px", "py", "pz"], ["acc_z", "gyro_x"], ["ra", "dec"], ["age", "lon", "lat", "n"]],
)
def test_a_flat_store_keeps_the_order(names):
    assert store_order(names, len(names), "euclidean") == list(range(len(names)))


def test_y_then_x_is_latitude_first():
    assert store_order(["Y", "X"], 2, "geo") == [0, 1]


@pytest.mark.parametrize(
    ("names", "dim", "is_geo", "message"),
    [
        (["lat", "lon", "name"], 2, True, "2 axes, but there are 3 columns: 'lat', 'lon', 'name'"),
        (["start_lat", "end_lat"], 2, True, "both latitudes"),
        (["lat_rad", "lon_rad"], 2, True, "radians"),
        (["POINT_X", "POINT_Y"], 2, True, "if 'POINT_Y' is the latitude, put it first.*to_numpy"),
        (["lon", "lat"], 2, False, "not geo.*to_numpy"),
        (["lat", "lon", "height"], 3, False, "not geo.*to_numpy"),
        (["height", "INTPTLAT", "INTPTLON"], 3, False, "not geo"),
        ([("y", "max"), ("x", "max")], 2, False, "not in the order x, y, z"),
        (["y", "x"], 2, False, "not in the order x, y, z.*to_numpy"),
        (["pos_x", "pos_z", "pos_y"], 3, False, "not in the order x, y, z"),
    ],
)
def test_doubt_is_refused(names, dim, is_geo, message):
    with pytest.raises(InvalidInputError, match=message):
        store_order(names, dim, "geo" if is_geo else "euclidean")
