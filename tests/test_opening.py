"""Creating and opening a store, and what is on disk afterwards."""

import math
import os
import pickle
import shutil
import subprocess
import sys

import lmdb
import msgpack
import numpy as np
import pytest

import kdstore


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"dim": 3}, (3, "float64", "euclidean")),
        ({"metric": "geo"}, (2, "float64", "geo")),
        ({"dim": np.int8(1), "dtype": np.float32, "metric": 2.5}, (1, "float32", 2.5)),
        ({"dim": 1024, "dtype": "uint8", "metric": 1}, (1024, "uint8", "manhattan")),
        ({"dim": 2, "metric": 2}, (2, "float64", "euclidean")),
        ({"dim": 2, "metric": math.inf}, (2, "float64", "chebyshev")),
    ],
)
def test_settings_are_read_from_the_store(tmp_path, given, expected):
    kdstore.open(tmp_path, **given).close()
    for options in {}, given:
        with kdstore.open(tmp_path, **options) as db:
            assert (db.dim, db.dtype, db.metric) == expected


@pytest.mark.parametrize("other", [{"dim": 3}, {"dtype": "float32"}, {"metric": "geo"}, {"metric": 3}])
def test_a_setting_that_contradicts_the_store_is_refused(new_store, other):
    with pytest.raises(kdstore.InvalidInputError, match=f"has {next(iter(other))} "):
        kdstore.open(new_store().path, **other)


@pytest.mark.parametrize("options", [{}, {"dtype": "uint8", "metric": "manhattan"}, {"dim": 2, "readonly": True}])
def test_a_missing_store_leaves_nothing_behind(tmp_path, options):
    for path in tmp_path, tmp_path / "a" / "b":
        with pytest.raises(kdstore.StoreNotFoundError):
            kdstore.open(path, **options)
    assert os.listdir(tmp_path) == []


def test_a_store_is_not_created_over_something_else(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path in tmp_path, tmp_path / "notes":
        with pytest.raises(kdstore.StoreNotFoundError, match="something else"):
            kdstore.open(path, dim=2)
    assert (os.listdir(tmp_path), (tmp_path / "notes").read_text()) == (["notes"], "mine")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("dim", [0, -1, 4097, 2.5, "2", True, 10**5000]),
        ("dtype", ["int64", "float16", "nonsense", "f8,,(", object, 3, {"names": 1}]),
        ("metric", ["hamming", 0.5, math.nan, True, [2], 10**400]),
        ("memory", [0, -1, 1000, "lots", "1 XB", None, math.nan, math.inf, 10**400]),
        ("timeout", [-1, math.nan, "1"]),
    ],
)
def test_a_bad_setting_leaves_nothing_behind(tmp_path, name, values):
    for value in values:
        with pytest.raises(kdstore.InvalidInputError, match=f"^{name} must be"):
            kdstore.open(tmp_path / "store", **{"dim": 2, name: value})
    assert os.listdir(tmp_path) == []


def test_impossible_globes_and_paths(tmp_path):
    for path, options in (tmp_path, {"dim": 3}), (tmp_path, {"dtype": "uint8"}), (None, {}), ("", {}), ("a\0", {}):
        with pytest.raises(kdstore.InvalidInputError):
            kdstore.open(path, metric="geo", **options)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("text", "size"), [("2GiB", 2 << 30), ("1.5 mb", 1_500_000), ("65536", 65536), (1e6, 10**6)])
def test_memory_is_bytes_or_text(text, size):
    assert kdstore.store.settings.as_options(False, text, None).memory == size


def test_a_readonly_handle_refuses_every_write(new_store, tmp_path):
    db = new_store()
    db.insert([0, 0])
    with kdstore.open(db.path, readonly=True) as reader:
        reader.backup(tmp_path / "backup")
        for write in (
            lambda: reader.insert([1, 1]),
            lambda: reader.upsert([1, 1], 0),
            lambda: reader.update(0, labels=1),
            lambda: reader.delete(0),
            lambda: reader.delete_box([0, 0], [1, 1]),
            lambda: reader.load([[1, 1]]),
            lambda: reader.transaction().__enter__(),
            lambda: reader.restore(tmp_path / "backup"),
            reader.compact,
        ):
            with pytest.raises(kdstore.ReadOnlyError):
                write()
        db.insert([2, 2])
        assert reader.nearest([3, 3], 5).ids.tolist() == [1, 0]


def test_a_closed_store_says_so(new_store):
    with new_store() as db:
        db.nearest([0, 0])
    for call in lambda: len(db), lambda: db.nearest([0, 0]), lambda: db.insert([0, 0]), db.snapshot, db.info:
        with pytest.raises(kdstore.InvalidInputError, match="closed"):
            call()


def test_a_pickle_opens_the_same_store_in_a_child_elsewhere(tmp_path, monkeypatch):
    script = "import pickle, sys; db = pickle.load(sys.stdin.buffer); print(db.nearest([3], 2).ids); db.delete(0)"
    root = os.path.dirname(os.path.dirname(kdstore.__file__))
    monkeypatch.chdir(tmp_path)
    with kdstore.open("relative", dim=1) as db, kdstore.open("relative", readonly=True) as reader:
        db.insert([[0], [2], [5]])
        child = subprocess.run(
            [sys.executable, "-c", script], input=pickle.dumps(reader), capture_output=True, cwd=root
        )
    assert child.stdout.strip() == b"[1 2]"
    assert b"ReadOnlyError" in child.stderr


@pytest.mark.parametrize(
    ("dim", "dtype", "metric"), [(3, "float64", "euclidean"), (2, "float32", "geo"), (1024, "uint8", "euclidean")]
)
def test_every_stored_value_is_plain_msgpack(new_store, tmp_path, dim, dtype, metric):
    db, points = new_store(dim, dtype, metric), np.random.default_rng(0).integers(0, 90, (100, dim))
    db.load(points)
    db.insert(points, labels=[str(i) for i in range(100)], payloads=[bytes(10 * i) for i in range(100)])
    db.delete(range(0, 200, 3))
    [data_file] = (tmp_path / db.path).glob("*/data.mdb")
    copy = shutil.copy(data_file, tmp_path / "copy.mdb")
    with lmdb.open(str(copy), subdir=False, readonly=True, lock=False) as environment, environment.begin() as txn:
        values = [msgpack.unpackb(value) for _, value in txn.cursor()]
    info = db.info()
    large_payloads = sum(len(payload or "") >= 510 for batch in db.iter_box() for payload in batch.payloads)
    pages = info["leaf_pages"] + info["branch_pages"] + info["record_pages"]
    assert len(values) == pages + large_payloads + len(["header", "labels"])
    assert all(isinstance(value, list) for value in values)
    assert any(points[1].astype(dtype).tobytes() in field for value in values for field in value[1:])


def test_a_directory_that_appears_during_open_is_still_vacant(tmp_path, monkeypatch):
    path, lexists = tmp_path / "raced", os.path.lexists

    def made_just_before(asked):
        path.mkdir(exist_ok=True)
        return lexists(asked)

    monkeypatch.setattr(os.path, "lexists", made_just_before)
    with kdstore.open(path, dim=2) as db:
        assert len(db) == 0
