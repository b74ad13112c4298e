"""Stores whose ids are the user's strings."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from harness import SMALL_MEMORY, overwrite, points, stored_values

import kdstore
from kdstore import DuplicateIdError, InvalidInputError, MissingIdError
from kdstore.pages.rows import Rows
from kdstore.records import table
from kdstore.storage import keys


@pytest.fixture
def db(new_store):
    db = new_store(1, id_type="str")
    db.insert([[0], [0], [0], [5]], ["z", "a", "m", "far"], labels=["x", "y", "y", "x"], payloads=[1, 2, 3, 4])
    return db


def test_every_call_takes_and_gives_strings(db):
    assert db.insert([9], "one") == "one"
    assert (db.id_type, "a" in db, "b" in db, 0 in db, None in db) == ("str", True, False, False, False)
    assert db.nearest([0], 3).ids.tolist() == ["z", "a", "m"]  # by first insertion
    padded = db.nearest([[0]], 4, max_distance=1).ids
    assert (padded.dtype, padded.tolist()) == (object, [["z", "a", "m", None]])
    assert db.get(padded, missing="fill").payloads == [1, 2, 3, None]
    assert db.get(padded, missing="skip").ids.tolist() == ["z", "a", "m"]
    assert db.nearest([0], 9, among=padded, exclude={"z", "absent"}).ids.tolist() == ["a", "m"]
    assert db.nearest([0], 2, exclude_each="z").ids.tolist() == ["a", "m"]
    assert [each.tolist() for each in db.find([[5], [6]])] == [["far"], []]
    assert db.classify([0], 3, exclude="a") == "x"
    assert db.inspect(db.inspect()[-1]["first_page"])["records"][0]["id"] in db
    db.upsert([0], "z")
    assert db.delete("a") == 1
    db.insert([0], "a")
    assert db.within([0], 0, sort=True).ids.tolist() == ["z", "m", "a"]


@pytest.mark.parametrize(
    "convert",
    [
        *(tuple, np.array, pd.Index, pl.Series, pa.array),
        lambda ids: np.array(ids, np.dtypes.StringDType()),
        lambda ids: pd.Series(ids, dtype=object, index=[5, 6, 7]),
        lambda ids: pd.Series(ids, dtype="string"),
        lambda ids: pd.Series(ids, dtype="category"),
        lambda ids: pa.chunked_array([["skipped", *ids[:1]], ids[1:]])[1:],
    ],
)
def test_ids_come_from_any_column(db, convert):
    ids = ["", "ü", "東京"]
    assert db.insert([[1], [2], [3]], convert(ids)).tolist() == ids
    assert db.get(convert(ids)).points.tolist() == [[1], [2], [3]]


def test_refusals_name_the_string_and_change_nothing(db, new_store):
    for ids, error, message in [
        (["new", "a"], DuplicateIdError, "id 'a' in row 1 is already"),
        (["new", "new"], DuplicateIdError, "id 'new' is repeated, in rows 0 and 1"),
        (["new", 5], InvalidInputError, "id in row 1 is 5: this store's ids are text"),
        (["new", None], InvalidInputError, "id in row 1 is None"),
        (pa.array(["new", None]), InvalidInputError, "id in row 1 is None"),
        (["new", b"b"], InvalidInputError, "id in row 1 is b'b'"),
        (["new", "ü" * 128], InvalidInputError, "id in row 1 .* up to 255 bytes"),
        (pa.array(["new", "ü" * 128]), InvalidInputError, "id in row 1 .* up to 255 bytes"),
        (["new", "\udc80"], InvalidInputError, "id in row 1"),
        ("ab", InvalidInputError, "2 rows, but 1 ids"),
        (None, InvalidInputError, "assigns none"),
    ]:
        with pytest.raises(error, match=message):
            db.insert([[1], [2]], ids)
    for call in db.get, lambda ids: db.update(ids, labels="q"):
        with pytest.raises(MissingIdError, match="id 'new' is not in the store"):
            call(["a", "new"])
    assert (len(db), db.get("a").labels) == (4, ["y"])
    with pytest.raises(InvalidInputError, match='id_type="str"'):
        new_store().insert([0, 0], "plate")


@pytest.mark.parametrize("repeated", ["a", "n17"])
def test_a_large_load_refuses_a_repeated_string(new_store, repeated):
    db = new_store(page_entries=None, id_type="str", memory=SMALL_MEMORY)
    db.insert([0, 0], "a")
    with pytest.raises(DuplicateIdError, match=f"id '{repeated}' is repeated"):
        db.load(kdstore.Batch(points(5001), [*(f"n{i}" for i in range(5000)), repeated]))
    assert len(db) == 1


def test_a_large_batch_gives_the_strings_of_the_same_records(new_store):
    db, numbered = new_store(page_entries=None, id_type="str"), new_store(page_entries=None)
    names = np.array([*(f"ü{i}" for i in range(20_000)), None], object)
    db.load(kdstore.Batch(points(20_000), names[:-1])), numbered.load(points(20_000))
    for reach in np.inf, 0.01:
        found, expected = (store.nearest(points(9000, 1), 8, max_distance=reach).ids for store in (db, numbered))
        assert (found == names[expected]).all()


@pytest.mark.parametrize("spoiled", [[keys.STRING_TABLE], [keys.HASH_TABLE, keys.RECORD_TABLE], keys.TABLES[1:]])
def test_salvage_needs_either_copy_of_a_string(db, tmp_path, spoiled):
    db.compact()
    (data,) = Path(db.path).glob("*/data.mdb")
    for each in spoiled:
        overwrite(data, stored_values(db.path)[each.last_key][0] + 2000, b"\xff")
    assert {each.name for each in spoiled} == {
        each.name for each in spoiled if any(each.name in str(f) for f in db.check())
    }
    report = kdstore.salvage(db.path, tmp_path / "saved")
    db.restore(tmp_path / "saved")
    ids = db.nearest([0], 9).ids.tolist()
    if keys.STRING_TABLE in spoiled and keys.HASH_TABLE in spoiled:
        assert (report["ids_lost"], [each[:5] for each in ids], db.get(ids).payloads) == (
            4,
            ["lost-"] * 4,
            [1, 2, 3, 4],
        )
    else:
        assert (report["ids_lost"], ids) == (0, ["z", "a", "m", "far"])


def test_check_finds_a_string_that_only_one_table_has(db, tmp_path):
    db.backup(tmp_path / "sound")
    with db.transaction() as tx:
        tx._edit(
            lambda editor: table.remove(
                editor.reader, editor.draft, Rows(np.empty((1, 0)), np.array([1])), keys.STRING_TABLE
            )
        )
    assert "do not give each record one and the same string" in str(db.check()[0])
    with pytest.raises(kdstore.CorruptStoreError, match="has no string id"):
        db.nearest([0], 3)
    db.restore(tmp_path / "sound")
