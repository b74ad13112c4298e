"""Delimited text, as people and spreadsheets write it."""

import gzip

import numpy as np
import pytest

from kdstore import InvalidInputError, StorageError, formats

CLEAN = "zip,lat,lon,country\n00501,40.5,-72.25,US\n10117,-22.5,17.125,NA\n"
POINTS = [[40.5, -72.25], [-22.5, 17.125]]
PAYLOADS = [{"zip": "00501", "country": "US"}, {"zip": "10117", "country": "NA"}]


@pytest.fixture
def read(tmp_path):
    def read(content, name="points.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        reader = formats.read(path, **options)
        batches = list(reader)
        reader.points = [point for batch in batches for point in batch.points.tolist()]
        for column in ("ids", "labels", "payloads"):
            parts = [getattr(batch, column) for batch in batches]
            setattr(reader, column, [cell for part in parts if part is not None for cell in part])
        return reader

    return read


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'zip,lat,lon,country\n00501,"40,5","-72,25",US\n10117,"-22,5","17,125",NA\n',
    "comma and space": CLEAN.replace(",", ", "),
    "aligned with spaces": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "commented header": "# made in 2024\n# " + CLEAN.replace(",", " "),
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Post offices, by zip code\n\n" + CLEAN,
    "padded title": "Post offices,,,\nYear,2024,,\n,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "units": CLEAN.replace("country\n", "country\n,degrees_north,[deg],\n"),
    "typeset minus": CLEAN.replace("-", "\u2212"),
    "affixes": CLEAN.replace("lat,lon", "decimalLatitude,decimalLongitude"),
    "hemispheres": "zip,lat,lon,country\n00501,40.5N,072.25 w,US\n10117,S 22.5°,17.125E,NA\n",
    "minutes": "zip,lat,lon,country\n00501,40°30'N,-72:15:00,US\n10117,22d30m0sS,17° 7' 30\" E,NA\n",
    "wkt": "zip,the_geom,country\n00501,POINT (-72.25 40.5),US\n10117,SRID=4326;point(17.125 -22.5),NA\n",
    "longitude first": "zip,LNG,Latitude,country\n00501,-72.25,40.5,US\n10117,17.125,-22.5,NA\n",
    "all quoted": "".join('"' + line.replace(",", '"\t"') + '"\n' for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("text", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_reads_like_the_clean_file(read, text):
    got = read(text)
    assert (got.metric, got.dim, got.points, got.payloads) == ("geo", 2, POINTS, PAYLOADS)


def test_says_what_it_chose(read):
    title, choices = read("Post offices\n" + CLEAN).notes
    assert "'Post offices'" in title
    assert choices == "latitude from 'lat', longitude from 'lon'; payloads from zip, country"


@pytest.mark.parametrize(
    ("text", "options", "header", "point"),
    [
        ("0,1,2\n0.5,1.5,2.5\n", {}, [0, 1, 2], [0.5, 1.5, 2.5]),
        ("0\n0.5\n", {}, [0], [0.5]),
        (",0,1\n0,0.5,1.5\n", {"coords": "2,3"}, [0, 1], [0.5, 1.5]),
        ("0\t1\tkind\n0.5\t1.5\ta\n", {"label": 3}, [0, 1], [0.5, 1.5]),
    ],
)
def test_stops_at_a_first_row_that_may_number_the_columns(read, text, options, header, point):
    with pytest.raises(InvalidInputError, match="--no-header to keep it, or --skip-lines 1"):
        read(text, **options)
    assert read(text, skip_lines=1, **options).points == [point]
    assert read(text, header=False, **options).points == [header, point]


def test_a_wrong_guess_at_the_label_type_skips_no_rows(read):
    text = "x,y,zip\n" + "1,2,10117\n" * 70_000 + "3,4,00501\n"
    with pytest.raises(InvalidInputError, match=r"line 70002, column 'zip'.*--label-type"):
        read(text, label="zip", skip_bad_rows=True)


@pytest.mark.parametrize("content", [b"PK\3\4\x14\0\0\0", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0"])
def test_a_binary_file_is_not_blamed_on_its_encoding(read, content):
    with pytest.raises(InvalidInputError, match="a binary file of an unknown kind"):
        read(content, "points.xls")


def test_gzip(read):
    assert read(gzip.compress(CLEAN.encode()), "points.CSV.gz").points == POINTS
    with pytest.raises(InvalidInputError, match=r"points\.csv\.gz"):
        read(gzip.compress(CLEAN.encode())[:-12], "points.csv.gz")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(read, encoding):
    content = "x,y,name\n1,2,Zürich\n".encode(encoding)
    with pytest.raises(InvalidInputError, match="--encoding"):
        read(content)
    assert read(content, encoding=encoding).payloads == [{"name": "Zürich"}]


def test_a_last_cell_may_be_left_off(read):
    got = read("lat,lon,note\n1,2,a\n3,4\n")
    assert (got.payloads, "too few cells, as on line 3" in got.notes[0]) == ([{"note": "a"}, {"note": ""}], True)


def test_text_is_unchanged(read):
    got = read('x,y,a,a\n1,2, b ,"c,""d""\ne"\n3,4,,1e5\n')
    assert got.payloads == [{"a": " b ", "a_4": 'c,"d"\ne'}, {"a": "", "a_4": "1e5"}]


def test_stray_quotes_between_tabs_swallow_nothing(read):
    got = read('1\t2\t"a\n3\t4\tb\n5\t6\tc"\n', coords="1,2")
    assert [payload["3"] for payload in got.payloads] == ['"a', "b", 'c"']


def test_an_open_quote_is_never_skipped(read):
    text = 'x,y,name\n1,2,"a\n3,4,b\n'
    with pytest.raises(InvalidInputError, match=r"line 2: a quote .* --no-quotes"):
        read(text, skip_bad_rows=True)
    assert read(text, quotes=False).points == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "options", "points", "metric"),
    [
        ("Z,name,Y,X\n3,a,2,1\n", {}, [[1, 2, 3]], "euclidean"),
        ("x\n1.5\n2\n", {}, [[1.5], [2]], "euclidean"),
        ("x2,x1,x10,x3\n2,1,10,3\n", {}, [[1, 2, 3, 10]], "euclidean"),
        ("1,2\n3,4\n", {}, [[1, 2], [3, 4]], "euclidean"),
        ("1,5;2,5\n3,5;4\n", {}, [[1.5, 2.5], [3.5, 4]], "euclidean"),
        ("Scan,,\n1,2,3\n", {}, [[1, 2, 3]], "euclidean"),
        ("1 2 3 0 0 1\n", {"name": "scan.xyz"}, [[1, 2, 3]], "euclidean"),
        ("1 2 3 -900 10 20 30\n", {"name": "scan.pts"}, [[1, 2, 3]], "euclidean"),
        ("7 1 2 3 9\n", {"name": "scan.xyz", "id": 1}, [[1, 2, 3]], "euclidean"),
        ("stop_lat,stop_lon\n1,2\n", {"coords": "stop_lat,stop_lon"}, [[1, 2]], "geo"),
        ("fromLongitude,fromLatitude\n1,2\n", {"coords": "1,2"}, [[2, 1]], "geo"),
        ("a_longitude,a_latitude\n1,2\n", {"coords": "1,2", "metric": "geo"}, [[2, 1]], "geo"),
        ("a_longitude,a_latitude\n1,2\n", {"coords": "1,2", "metric": "euclidean"}, [[1, 2]], "euclidean"),
        ("ra,dec\n1,2\n", {"coords": "ra,dec", "metric": "geo"}, [[2, 1]], "geo"),
        ("x,y\n1,2\n", {"coords": "y,x", "metric": "geo"}, [[2, 1]], "geo"),
        ("x,y\n1,2\n", {"coords": "1,2", "metric": "geo"}, [[1, 2]], "geo"),
        ("x,y\n1,2\n", {"coords": "y,x", "metric": "euclidean", "dim": 2}, [[2, 1]], "euclidean"),
        ("lat,lon\n1,2\n", {"coords": "lat,lon", "metric": "euclidean"}, [[1, 2]], "euclidean"),
        ("1, 2, 7\n3, 4, 8\n", {"label": 3}, [[1, 2], [3, 4]], "euclidean"),
        ("a,b,c,d\n1,2,3,4\n", {"coords": "2-3,A"}, [[2, 3, 1]], "euclidean"),
        ("1,2,3\n", {"coords": "3-1"}, [[3, 2, 1]], "euclidean"),
        ("0,1\n5,6\n", {"coords": "0,1", "header": True}, [[5, 6]], "euclidean"),
        ("1 2\na,b\n3,4\n", {"coords": ["b", "a"], "skip_lines": 1}, [[4, 3]], "euclidean"),
        ("lon,lat\n1,2\n", {"coords": "lon,lat"}, [[2, 1]], "geo"),
        ("lon,lat\n1,2\n", {"coords": "lon,lat", "metric": "manhattan"}, [[1, 2]], "manhattan"),
        ("x,y,lat,lon\n1,2,3,4\n", {"metric": "geo"}, [[3, 4]], "geo"),
        ("lat;lon\n48,123;2,345\n", {}, [[48.123, 2.345]], "geo"),
        ("x;y\n48,123;2,345\n", {"decimal": ","}, [[48.123, 2.345]], "euclidean"),
        ("Population\nlat,lon,2020,2021\n1,2,3,4\n", {}, [[1, 2]], "geo"),
        ("name;N;E\n", {"coords": "N,E"}, [], "euclidean"),
        ("N,E,NA\n1,2,3\n", {"coords": "N,E"}, [[1, 2]], "euclidean"),
        ("n,x,y\na,1,2\nb,3,4\nTotal,5,6\n", {}, [[1, 2], [3, 4], [5, 6]], "euclidean"),
        ("n,x,y\na,1,2\nb,3,4\nc,4,6\n", {}, [[1, 2], [3, 4], [4, 6]], "euclidean"),
        ("x,y\n", {}, [], "euclidean"),
        ("x,y\nm,m\n1,2\n", {}, [[1, 2]], "euclidean"),
        ('"lat" "lon"\n"1" 48.5 2.5\n', {}, [[48.5, 2.5]], "geo"),
        ("x y\n1 5 6\n2 7 8\n", {}, [[5, 6], [7, 8]], "euclidean"),
        ("lat lon\nRome 5 6\n", {}, [[5, 6]], "geo"),
        ("name,ra,dec,W1,W2\na,1,2,3,4\n", {}, [[1, 2]], "sky"),
        ("S1,E2,3d\n1,2,3\n", {"coords": "1-3"}, [[1, 2, 3]], "euclidean"),
        ("//X Y Z\n1\n1 2 3\n", {}, [[1, 2, 3]], "euclidean"),
        pytest.param(
            "#Column\tra\tdec\n" * 1500 + "\nRAJ2000\tDEJ2000\tn\n1\t2\t3\n", {}, [[1, 2]], "sky", id="comments"
        ),
        ("site\tdec_lat_va\tdec_long_va\n5s\t16s\t16s\na\t1\t2\n", {}, [[1, 2]], "geo"),
        ("1\n1 2 3\n2\n4 5 6\n7 8 9\n", {"name": "a.pts"}, [[1, 2, 3], [4, 5, 6], [7, 8, 9]], "euclidean"),
        ("route_long_name,stop_lon,stop_lat,lat_error\na,1,2,3\n", {}, [[2, 1]], "geo"),
        ("INTPTLAT|INTPTLONG\n+1.5|-002.5\n", {}, [[1.5, -2.5]], "geo"),
        ("RA_ICRS,e_RA_ICRS,DE_ICRS,pmRA,pmDE\n1,2,3,4,5\n", {}, [[1, 3]], "sky"),
        ("ra;dec\n10 30 00;-00 30 00\n10d30m;1°\n", {}, [[157.5, -0.5], [10.5, 1]], "sky"),
        ("a,1N,2W\nb,3S,4E\n", {"coords": "2,3", "metric": "geo"}, [[1, -2], [-3, 4]], "geo"),
        ("n;at\na;50.5, 8.5\n", {"coords": "at", "metric": "geo"}, [[50.5, 8.5]], "geo"),
        ('lnglat\n"(8.5,50.5)"\n', {"coords": "lnglat", "metric": "geo"}, [[50.5, 8.5]], "geo"),
        ("n,at\na,[1 2 3]\n", {"coords": "at"}, [[1, 2, 3]], "euclidean"),
        ("wkt\nPOINT (1 2)\n", {}, [[2, 1]], "geo"),
        ("wkt\nPOINT (1 200)\n", {"crs": 25832}, [[1, 200]], "euclidean"),
    ],
)
def test_chooses_coordinates(read, text, options, points, metric):
    got = read(text, **options)
    assert (got.points, got.metric) == (points, metric)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "the file is empty"),
        ("a,b\n1,2\n", {}, r"--coords\. The columns are: 1 'a', 2 'b'"),
        ("x,y,lat,lon\n1,2,3,4\n", {}, "more than one set"),
        ("lat,Latitude,lon\n1,2,3\n", {}, "more than one set"),
        ("x,y\n1,2\n", {"metric": "geo"}, "no columns are named latitude"),
        ("x,y\n1,2\n", {"coords": "x,y", "metric": "geo"}, "if 'y' is the latitude.*--coords 1,2"),
        ("# lon lat in degrees\n1 2\n", {}, "named above the table.*--coords"),
        ("n,x,y\na,1,2\nb,3,4.5\nTotal,4,6.5\n", {}, "line 4, column 'x': it is the total"),
        ("ra,dec,z\n1,2,3\n", {"coords": "ra,dec,z"}, "a sky store holds only right ascension and declination"),
        ("lat,lon,alt\n1,2,3\n", {"coords": "1-3"}, "only latitude and longitude.*--metric euclidean"),
        ("lat1,lat2\n1,2\n", {"coords": "1,2", "metric": "geo"}, "both latitudes"),
        ("lon,lat\n1,2\n", {"metric": "euclidean"}, "are 'lon', 'lat',.*--coords lon,lat or --coords lat,lon"),
        ("lat,lon\n1,2\n", {"metric": "euclidean"}, "are 'lat', 'lon',.*--coords lon,lat or --coords lat,lon"),
        ("RAdeg,DEdeg\n1,92\n", {"coords": "1,2"}, "92.0 is not a declination"),
        ("lat,lon\n1,2\n", {"metric": "euclidean", "dim": 2}, "--coords lon,lat or --coords lat,lon"),
        ("lat,lon\n1E,2N\n3E,4N\n", {"skip_bad_rows": True}, "every row is bad, starting with line 2"),
        ("x,y,z\n1,2,3\n", {"dim": 2}, "3 coordinates where 2 are needed"),
        ("1,2,Paris\n3,4,Rome\n", {}, "no header, and column 3 holds 'Paris'"),
        ("x,y\n1,2\n", {"coords": "0,1"}, "counted from 1"),
        ("x,y\n1,2\n", {"coords": "x,x"}, "different columns"),
        ("x,y\n1,2\n", {"label": "kind"}, "no column is named 'kind'"),
        ("x;y\n48,123;2,345\n", {}, "decimals or thousands"),
        ("x;y\n1,5;2,5\n1.234;4,5\n", {}, "line 3, column 'x': '1.234' is not a number with the decimal"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", {}, "line 2: expected 2 cells .* found 4"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", {"coords": "1,2"}, "line 2: expected 2 cells"),
        ("1,2\n3\n", {}, "line 2: expected 2 cells"),
        ("1 2\n3 4 5\n6 7 8\n", {}, "line 1: expected 3 cells"),
        ("#N/A,2,3\n4,5,6\n", {}, "line 1, column '1': '#N/A' is not a number"),
        ("a,NA,NA\nb,1,2\n", {"coords": "2,3"}, "line 1, column '2': 'NA' is not a number"),
        ("#N/A,#N/A\n1,2\n", {}, "line 1, column '1': '#N/A' is not a number"),
        ("x,y\n1,5,2\n3,5,4\n", {}, "line 2: expected 2 cells .* found 3"),
        ("id,x,y\n1,10,20,5\n2,11,21,6\n", {}, "line 2: expected 3 cells"),
        ('"name","lat","lon"\n"a",10,20,5\n', {}, "line 2: expected 3 cells"),
        ("lat,lon,name\n1.5,2.5,a\n41.5,-7", {}, "line 3: expected 3 cells"),
        ("n,x,y,a,b\nA,,,m,ft\nB,1,2,m,m\n", {}, "line 2, column 'x': the coordinate is missing"),
        ("Latitude (N),Longitude (W)\n1,2\n", {}, "counts south or west"),
        ("GLON,GLAT,Nom de la gare,Code RA\n1,2,3,4\n", {}, "no columns are named"),
        ("3\n1 2 3\n4 5 6\n", {}, "it has 2 rows, but its count says 3"),
        ("x y n\n1 2 a\n3 4\n5 6 b\n", {}, "line 3: expected 3 cells"),
        ("a_lat,a_lon,b_lat,b_lon\n1,2,3,4\n", {}, r"more than one set .*\(a_lat,a_lon; b_lat,b_lon\)"),
        ("a,b\nPOINT (1 2),POINT (3 4)\n", {}, "'a', 'b' all hold geometries"),
        ('n,a\n1,"LINESTRING (1 2, 3 4)"\n', {}, "line 2, column 'a': its geometry is 'LineString'"),
        ("lat,lon\n-1S,2\n", {}, "'-1S' is not a latitude"),
        ("lat,lon\n1:61,2\n", {}, "'1:61' is not a latitude"),
        ("ra,dec\nrad,rad\n1,1\n", {}, "'ra' is in rad"),
        ("name,N,E,2020\na,1,2,3\n", {"coords": "N,E"}, "see --header"),
        ("x,y\nq,q\n1,2\n", {}, "line 2, column 'x': 'q' is not a number"),
        ("a,1\nb,NA\nc,3\n", {"coords": "2"}, "line 2, column '2': 'NA' is not a number"),
        ('Title\nx,y,n\n\n1,2,"a\nb"\n3,oops,c\n', {}, "line 6, column 'y': 'oops' is not a number"),
        ("x,y\n1,2\n3,\n", {}, "line 3, column 'y': the coordinate is missing"),
        ("x,y\n1,2\n1_0,2\n", {}, "line 3, column 'x': '1_0' is not a number"),
        ("x,y\n1,2\n3,NaN\n", {}, "line 3, column 'y': nan is not finite"),
        ("lon,lat\n1,91\n", {}, "line 2, column 'lat': 91.0 is not a latitude"),
        ("lon,lat\n361,1\n", {}, "line 2, column 'lon': 361.0 is not a longitude, -180 to 360"),
        ("lon,lat\n-181,1\n", {}, "line 2, column 'lon': -181.0 is not a longitude"),
        ("x,y\n1,-1e308\n", {}, "line 2, column 'y': .* is beyond"),
        ("x,y\n1,2.5\n", {"dtype": "uint8"}, "line 2, column 'y': 2.5 is not a whole number"),
        ("x,y\n1,1e39\n", {"dtype": "float32"}, "too large for float32"),
        ("x,y,n\n1,2,1.5\n", {"id": "n", "id_type": "int"}, "line 2, column 'n': '1.5' is not an id"),
        ("x,y,n\n1,2,1.000\n", {"id": "n", "id_type": "int"}, "is not an id"),
        (f"x,y,n\n1,2,{2**63}\n", {"id": "n", "id_type": "int"}, "is not an id"),
        ("x,y,n\n1,2,a\n", {"label": "n", "label_type": "int"}, "'a' is not an integer label"),
        (f"x,y,n\n1,2,{'é' * 128}\n", {"label": "n"}, "longer than 255 bytes"),
    ],
)
def test_names_the_cause(read, text, options, message):
    with pytest.raises(InvalidInputError, match=rf"points\.csv: .*{message}"):
        read(text, **options)


def test_a_missing_file(tmp_path):
    with pytest.raises(StorageError, match=r"nowhere\.csv: No such file"):
        formats.read(tmp_path / "nowhere.csv")


def test_ids_and_labels(read):
    got = read(f"n,x,y,kind,zip\n{2**63 - 1},1,2,7,00501\n0,3,4,,12\n", id="n", label="kind", payload="none")
    assert (got.ids, got.labels, got.payloads) == ([2**63 - 1, 0], [7, None], [])
    assert read("x,y,zip\n1,2,12\n3,4,00501\n", label="zip").labels == ["12", "00501"]


def test_skipped_rows_are_counted_and_the_columns_stay_aligned(read):
    text = "n,x,y,kind,note\n1,1,1,a,p\n2,no,no,b,q\n3,3\nx,4,4,d,s\n5,5,5,e,t\n"
    got = read(text, id="n", label="kind", skip_bad_rows=True)
    assert (got.points, got.ids, got.labels) == ([[1, 1], [5, 5]], [1, 5], ["a", "e"])
    assert got.payloads == [{"note": "p"}, {"note": "t"}]
    assert got.skipped == 3
    assert [fault.split(":")[0] for fault in got.faults] == [
        "line 3, column 'x'",
        "line 4, column 'y'",
        "line 5, column 'n'",
    ]


def test_streams_in_chunks_with_true_line_numbers(tmp_path):
    path = tmp_path / "long.csv"
    path.write_text("x,y\n" + "".join(f"{row},0.5\n" for row in range(70_000)) + "1,oops\n")
    reader = formats.read(path)
    batches = iter(reader)
    first = next(batches)
    assert len(first) < 70_000
    assert np.array_equal(first.points[:, 0], np.arange(len(first)))
    assert reader.total == pytest.approx(70_000, rel=0.05)
    with pytest.raises(InvalidInputError, match="line 70002, column 'y'"):
        next(batches)
