"""Readers keep to their limits and their memory, whatever a file holds. Run as a script, this is the fuzzer."""

import csv
import gzip
import io
import random
import resource
import subprocess
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

import laspy
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kdstore import Error, InvalidInputError, formats
from kdstore.formats import delimited

FEATURE = b'{"features":[{"geometry":{"type":"Point","coordinates":[1,2]},"properties":{"a":'
SEEDS = {
    "a.csv": 'Title\nname,lat,lon,n\n,deg,deg,\n"a,\n""b",50°30\'N,8.5W,007\r\nc,\u22121,2\n'.encode(),
    "b.csv": b"id;the_geom\n1;POINT Z (8.5 50.5 1)\n2;MULTIPOINT ((1 2))\n3;0101000000" + b"0" * 32 + b"\n",
    "c.txt": b"ra dec\n10:30:00  -00:30:00\n1h2m3s\t4d5m6s\n",
    "a.pts": b"2\n1.5 2.5 3.5 -900\n4 5 6 7\n",
    "a.geojson": FEATURE + b'[1,"]"]}}],"crs":null}',
    "a.ply": b"ply\nformat ascii 1.0\nelement vertex 2\nproperty float x\nproperty uchar y\nend_header\n1 2\n3 4\n",
    "a.pcd": b"FIELDS x y\nSIZE 4 4\nTYPE F F\nCOUNT 1 1\nWIDTH 1\nPOINTS 1\nDATA binary\n\0\0\0\0\0\0\0\0",
    "a.fvecs": b"\1\0\0\0\0\0\x80?" * 3,
}
PIECES = [*(bytes([byte]) for byte in b'",;\t \r\n\0\xff[{(-.:'), b"9" * 11, b"1e999", b"NaN", b'""', b"\xef\xbb\xbf"]


@pytest.mark.parametrize(
    ("name", "head", "unit", "message"),
    [
        ("a.csv.gz", b"x,y,n\n1,2,", b"a", "line 2 is longer than the limit"),
        ("a.csv.gz", b"x,y\n" + b"1,2\n" * 70_000, b"1,", "line 70002 is longer than the limit"),
        ("a.csv.gz", b'x,y,n\n1,2,a\n1,2,"', b"aaaaaaa\n", "line 3: a quote is not closed"),
        ("a.csv.gz", b"1," * 30_000 + b"\n", b"\n", "more columns than the limit"),
        ("a.geojson.gz", FEATURE, b"[", "deeper than the limit"),
        ("a.geojson.gz", FEATURE + b'"', b"a", "longer than the limit"),
        ("a.geojson.gz", FEATURE, b"9", "the limit of 4,000 digits"),
        ("a.dat.gz", b"\x89PNG\r\n\x1a\n\0", b"\0", "a binary file of an unknown kind"),
    ],
    ids=range(8),
)
def test_a_gigabyte_past_a_limit_is_refused_early(tmp_path, name, head, unit, message):
    # The end is cut off, so a reader that went on would fail in another way.
    (tmp_path / name).write_bytes(gzip.compress(head) + gzip.compress(unit * (2**20 // len(unit))) * 80 + b"\x1f\x8b")
    with pytest.raises(InvalidInputError, match=message):
        list(formats.read(tmp_path / name))


@pytest.mark.parametrize("kind", ["csv", "parquet", "laz"])
def test_readers_keep_to_their_memory(tmp_path, kind):
    path, points = tmp_path / f"a.{kind}", np.random.default_rng(0).random((250_000, 3))
    if kind == "laz":
        cloud = laspy.create(point_format=3)
        cloud.xyz = points
        cloud.write(path)
    else:
        table = pa.table([*points.T, *points.T], list("xyzabc"))
        (pq.write_table if kind == "parquet" else pa.csv.write_csv)(table, path)
    reader, before, peak = formats.read(path, payload="all", memory="16MiB"), pa.total_allocated_bytes(), 0
    tracemalloc.start()
    try:
        for _ in zip(range(60), reader, strict=False):
            peak = max(peak, pa.total_allocated_bytes() - before + tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    assert 0 < peak < 16 << 20


@pytest.mark.parametrize("seed", range(20))
def test_cells_and_line_numbers_are_the_csv_modules_wherever_blocks_end(tmp_path, monkeypatch, seed):
    rng, text, expected, bad = random.Random(seed), io.StringIO(), [], []
    delimiter, end = rng.choice(",;\t§"), rng.choice(["\n", "\r\n"])
    writer = csv.writer(text, delimiter=delimiter, lineterminator=end)
    writer.writerow(["x", "y", "a", "b"])
    for row in range(300):
        cells = ["".join(rng.choices(["a", " ", '"', ",", "\n", "\r\n", "§"], k=rng.randrange(5))) for _ in "ab"]
        kept, line = rng.choice([0, 1, 2, 2, 2, 2]), text.getvalue().count("\n") + 1
        if rng.random() < 0.01:
            bad.append(f"line {line}, column 'y': 'no' is not a number")
            writer.writerow([row, "no", *cells])
        else:
            expected.append(dict(zip("ab", cells[:kept] + [""] * (2 - kept), strict=True)))
            writer.writerows([[row, 1, *cells[:kept]], *[[]] * rng.randrange(2)])
    (tmp_path / "a.csv").write_text(text.getvalue(), newline="")
    for name, value in ("_SAMPLE_LINES", 20), ("_FIRST_BLOCK", 1):
        monkeypatch.setattr(delimited, name, value)
    monkeypatch.setattr(delimited.budget, "FILE_PIECE", delimited.budget.Share(0, 200))
    reader = formats.read(tmp_path / "a.csv", delimiter=delimiter, quotes=True, skip_bad_rows=True)
    assert ([each for batch in reader for each in batch.payloads], reader.faults) == (expected, bad[:5])


def fuzz(folder, rounds):
    """Our own parsing must refuse a file by saying why, and never by stumbling."""
    rng, stumbles = (
        random.Random(0),
        (IndexError, KeyError, TypeError, AttributeError, AssertionError, pa.ArrowException),
    )
    warnings.simplefilter("ignore")
    for number in range(rounds):
        name, data = rng.choice(list(SEEDS.items()))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(data) + 1)
            data = data[:at] + rng.choice(PIECES) * rng.choice([0, 1, 1, 1, 3000]) + data[at + rng.randrange(4) :]
        (folder / name).write_bytes(data)
        began = time.process_time()
        try:
            for batch in formats.read(folder / name, skip_bad_rows=number % 2, fields=[None, "all"][number % 3 == 0]):
                assert np.isfinite(batch.points).all(), data
        except Error as error:
            assert name.endswith(("ply", "pcd")) or not isinstance(error.__cause__, stumbles), (data[:300], error)
        assert time.process_time() - began < 10, data[:300]


def test_damaged_files_are_read_or_refused_under_a_cap(tmp_path):
    done = subprocess.run([sys.executable, __file__, tmp_path, "1500"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    fuzz(Path(sys.argv[1]), int(sys.argv[2]))
