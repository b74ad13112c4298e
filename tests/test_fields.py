"""Declaring, filling, filtering and altering fields: the edges that random histories do not reach."""

import datetime
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from harness import SMALL_MEMORY, overwrite, points, stored_values

import kdstore
from kdstore import InvalidInputError
from kdstore.records import dictionary
from kdstore.storage import header, keys

FLEET = {"seats": "int32", "free": "bool", "seen": "datetime64[ms]", "kind": "category", "load": "float32"}
NOON = datetime.datetime(2024, 5, 31, 12)


def values_of(db, ids):
    return {name: column.tolist() for name, column in db.get(ids).fields.items()}


def test_missing_values_come_back_in_the_form_of_each_type(new_store):
    db = new_store(fields=FLEET)
    db.insert([0, 0], fields={"seats": 4, "free": False, "seen": NOON, "kind": "van", "load": 0.1})
    db.insert([1, 1])
    fields = db.get([0, 1]).fields
    assert db.fields == db.info()["fields"] == FLEET
    assert [column.dtype for column in fields.values()] == ["int32", "bool", "datetime64[ms]", "O", "float32"]
    assert (fields["seats"].tolist(), fields["free"].tolist()) == ([4, None], [False, None])
    assert (fields["seen"].tolist(), fields["kind"].tolist()) == ([NOON, None], ["van", None])
    assert fields["load"][0] == np.float32(0.1)
    assert np.isnan(fields["load"][1])
    assert list(db.get([0], fields="kind").fields) == ["kind"]
    assert new_store().get([]).fields == {}


REFUSED = [
    ("int8", 128, "whole numbers from -128 to 127"),
    ("uint8", -1, "whole numbers from 0 to 255"),
    ("int32", 1.5, "whole numbers"),
    ("int64", 2.0**63, "whole numbers"),
    ("int64", 2**63, "whole numbers"),
    ("uint64", np.inf, "whole numbers"),
    ("int32", "4", "not a number"),
    ("int32", True, "not a number"),
    ("float32", 1e39, "too large for float32"),
    ("float16", 70000, "too large for float16"),
    ("float64", 10**400, "too large for float64"),
    ("float64", 1j, "not a number"),
    ("float64", np.timedelta64(1, "s"), "not a number"),
    ("bool", 2, "True or False"),
    ("bool", "yes", "True or False"),
    ("category", 5, "category is text"),
    ("category", "é" * 128, "255 bytes"),
    ("category", "\ud800", "category is text"),
    ("datetime64[ms]", 1717156800, "a time is"),
    ("datetime64[ms]", "soon", "a time is"),
    ("datetime64[ms]", np.datetime64("2024-05-31T12:00:00.0001"), "finer than"),
    ("datetime64[us]", "2024-05-31T12:00:00.0000001", "finer than"),
    ("datetime64[D]", NOON, "finer than"),
    ("datetime64[ns]", np.datetime64("2500-01-01"), "out of the range"),
]


@pytest.mark.parametrize("as_array", [False, True])
def test_a_value_that_its_type_cannot_hold_is_refused_by_row_and_field(new_store, as_array):
    db = new_store(fields={f"f{i}": kind for i, (kind, _, _) in enumerate(REFUSED)})
    for i, (_, value, reason) in enumerate(REFUSED):
        column = [None] * 11 + [value]
        if as_array:
            column = np.ma.MaskedArray(np.array([value] * 12), [True] * 11 + [False])
        with pytest.raises(InvalidInputError, match=f"field 'f{i}' in row 11 is .*{reason}"):
            db.insert(points(12), fields={f"f{i}": column})
    assert len(db) == db.info()["next_id"] == 0


def test_arrays_and_single_values_are_stored_alike(new_store):
    columns = [
        ("uint64", np.array([0, 2.0**63, np.nan])),
        ("int8", np.array([-128, 127, 0], ">i8")),
        ("bool", np.array([0, 1.0, np.nan])),
        ("float32", np.array([2**24 + 1, -(2**63), 0])),
        ("float16", np.array([0.1, -0.0, -np.inf])),
        ("datetime64[s]", np.array(["1677", "2024", "NaT"], "datetime64[Y]")),
        ("datetime64[D]", np.array(["1969-12-31", "2024-01-01", "NaT"], "datetime64[ns]")),
        ("datetime64[ms]", np.array([-1, 1, 2], "datetime64[10ms]")),
        ("category", np.array(["a", "", "a"])),
    ]
    db = new_store(fields={f"f{i}": kind for i, (kind, _) in enumerate(columns)})
    db.insert(points(3), fields={f"f{i}": column for i, (_, column) in enumerate(columns)})
    for row in range(3):
        db.insert([0, 0], fields={f"f{i}": column[row] for i, (_, column) in enumerate(columns)})
    assert repr(values_of(db, range(3))) == repr(values_of(db, range(3, 6)))
    assert values_of(db, range(3))["f0"] == [0, 2**63, None]
    assert values_of(db, range(3))["f7"][0] == datetime.datetime(1969, 12, 31, 23, 59, 59, 990000)


def test_times_in_any_zone_and_form_are_one_instant(new_store):
    db = new_store(fields=FLEET)
    berlin = NOON.replace(hour=14, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
    forms = [NOON, berlin, np.datetime64(NOON, "ns"), "2024-05-31T14:00+02:00", "2024-05-31 12:00:00Z"]
    db.insert(points(5), fields={"seen": forms})
    assert [db.count(("seen", "==", form)) for form in forms] == [5] * 5
    assert db.count(("seen", ">", np.datetime64(NOON, "ns") - 1)) == 5
    assert db.count(("seen", ">=", np.datetime64(NOON, "ns") + 1)) == 0


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (("sets", ">", 1), "'sets' is not a field: the store's fields are 'seats', 'free'.*db.alter"),
        (("seats", "~", 1), "op must be one of"),
        (("seats", "==", None), "None goes only with 'is'"),
        (("seats", "is", 4), "None goes only with 'is'"),
        (("seats", "==", "4"), "not a number"),
        (("seats", "==", [4]), "not a number"),
        (("kind", "==", 4), "its values are text"),
        (("kind", "in", "van"), "take a collection"),
        (("seen", "<", 5), "a time is"),
        (("seats", ">"), "where must be"),
        ("seats > 4", "where must be"),
        (b"\0" * 64, "where must be"),
        ({"seats": 4}, "where must be"),
        ([("seats", ">", 1), [("seats", "<", 0)]], "where must be"),
    ],
)
def test_a_bad_filter_is_refused_by_every_call(new_store, where, message):
    db = new_store(fields=FLEET)
    db.insert(points(5), fields={"seats": 4})
    db.nearest([0, 0]), db.box([0, 0], [1, 1])
    calls = [
        (db.nearest, [0, 0]),
        (db.nearest, points(70)),
        (db.box, [0, 0], [1, 1]),
        (db.iter_box,),
        (db.delete_where,),
    ]
    for call, *arguments in calls:
        with pytest.raises(InvalidInputError, match=message):
            call(*arguments, where=where)
    assert len(db) == 5


def test_an_empty_filter_passes_everything_but_deletes_nothing(new_store):
    db = new_store(fields=FLEET)
    db.insert(points(5), fields={"seats": [1, 2, 3, 4, None]})
    assert db.count([]) == db.count() == db.count([[], [("seats", "<", 0)]]) == 5
    assert db.count([["seats", "=", Decimal(2)]]) == db.count(("seats", "in", {2, None})) == 1
    for where in None, [], [[]]:
        with pytest.raises(InvalidInputError, match="sets no condition"):
            db.delete_where(where)
    assert db.delete_box([0, 0], [1, 1], where=("seats", ">", 2)) == 2


def test_an_iterator_in_a_filter_is_read_once(new_store):
    db = new_store(page_entries=None, fields={"n": "int8"}, id_type="str", memory="1MiB")
    db.load(kdstore.Batch(points(20_000), list(map(str, range(20_000))), fields={"n": np.arange(20_000) % 4}))
    assert len(db.within([0, 0], 2, where=("n", "in", map(int, "01"))).ids) == 10_000
    assert len(db.nearest([0, 0], 2000, where=("n", "in", iter([3]))).ids) == 2000
    assert len(db.within([0, 0], 2, exclude=map(str, [1, 2])).ids) == 19_998
    assert db.delete_where(("n", "not in", map(int, "012"))) == 5000
    assert db.delete_box([0, 0], [1, 1], where=("n", "not in", map(int, "01"))) == 5000


def test_filters_combine_with_labels_in_a_vote(new_store):
    db = new_store(1, fields=FLEET)
    db.insert([[1], [2], [3], [4]], labels=["a", "b", None, "c"], fields={"seats": [1, 2, 3, 4]})
    assert db.classify([0], 1, where=("seats", ">=", 3)) == "c"
    assert db.find([2], where=("seats", "==", 2), labels="b").tolist() == [1]
    assert db.count(("seats", ">", 1), labels=["a", "c"]) == 1


@pytest.mark.parametrize("share", [0, 0.002, 0.05, 0.6])
@pytest.mark.parametrize(("dim", "dtype"), [(3, "float64"), (12, "float32"), (3, "uint8")])
def test_a_large_batch_answers_as_a_store_of_the_matches_would(new_store, share, dim, dtype):
    random = np.random.default_rng(0)
    cloud, draws = (random.random((20_000, dim)) * 255).astype(dtype), random.random(20_000)
    db, matches = (
        new_store(dim, dtype, page_entries=None, fields={"u": "float64"}),
        new_store(dim, dtype, "euclidean", None),
    )
    db.load(kdstore.Batch(cloud, fields={"u": draws}))
    ids = np.flatnonzero((draws < share) & (np.arange(20_000) != 7))
    matches.insert(cloud[ids], ids)
    where, queries = (
        [("u", "<", share), ("u", "!=", 2)] if share else ("u", "==", 0.5),
        random.random((3000, dim)) * 255,
    )
    found, expected = db.nearest(queries, 7, where=where, exclude=[7]), matches.nearest(queries, 7)
    assert (found.ids == expected.ids).all()
    assert (found.distances == expected.distances).all()


def test_searches_read_no_fields_unless_they_filter(new_store):
    db = new_store(page_entries=None, fields={f"f{i}": "float64" for i in range(32)})
    db.load(kdstore.Batch(points(2000), fields={f"f{i}": np.arange(2000) + i for i in range(32)}))
    leaf, expected = db.inspect()[-1]["first_page"], db.nearest(points(2000), 2)
    (data,), (at, length) = Path(db.path).glob("*/data.mdb"), stored_values(db.path)[leaf]
    overwrite(data, at + length // 2, b"\xff" * 8)
    with kdstore.open(db.path) as fresh:
        assert (fresh.nearest(points(2000), 2).ids == expected.ids).all()
        with pytest.raises(kdstore.CorruptStoreError, match=f"page {leaf} is damaged: the checksum of its fields"):
            fresh.nearest(points(2000), 2, where=("f3", "!=", 5.5))
        assert [fault.page for fault in fresh.check()] == [leaf]
        fresh.compact()
        assert values_of(fresh, range(2000))["f31"] == list(range(31, 2031))


@pytest.mark.parametrize("id_type", ["int", "str"])
def test_fields_go_through_work_that_exceeds_memory(new_store, tmp_path, id_type):
    db, count = new_store(page_entries=None, fields=FLEET, id_type=id_type, memory=SMALL_MEMORY), 12_000
    numbers = np.random.default_rng(0).permutation(count)
    ids = numbers if id_type == "int" else np.array([f"car {n}" for n in numbers], object)
    db.load(kdstore.Batch(points(count), ids, fields={"seats": numbers, "kind": [f"k{n % 700}" for n in numbers]}))
    assert db.delete_where([[("seats", ">=", 6000)], [("kind", "in", ["k0"])]]) == 6000 + 9
    db.backup(tmp_path / "backup")
    db.alter(drop="seats")
    db.restore(tmp_path / "backup")
    kept = (numbers < 6000) & (numbers % 700 > 0)
    found = values_of(db, ids[kept])
    assert (found["seats"], found["kind"]) == (numbers[kept].tolist(), [f"k{n % 700}" for n in numbers[kept]])


def test_salvage_takes_fields_from_the_tree_and_counts_lost_categories(new_store, tmp_path):
    db = new_store(fields=FLEET)
    db.insert(points(40), fields={"seats": range(40), "kind": "van"})
    db.compact()
    (data,), stored = Path(db.path).glob("*/data.mdb"), stored_values(db.path)
    for key in min(stored), keys.chunk_key(4, 0):
        overwrite(data, stored[key][0] + stored[key][1] - 2, b"\xff")
    report = kdstore.salvage(db.path, tmp_path / "saved")
    assert (report["recovered"], report["fields_lost"]) == (40, 40)
    db.restore(tmp_path / "saved")
    assert (values_of(db, range(40))["seats"], db.count(("kind", "is", None))) == (list(range(40)), 40)


def test_alter_takes_values_from_payloads_beside_live_handles(new_store):
    db = new_store()
    payloads = [
        {"n": 5, "kind": "van", "day": "2024-05-31"},
        {"n": " 12 ", "kind": 7, "x": "y" * 600},
        {"n": ""},
        3,
        None,
    ]
    db.insert(points(5), labels="a", payloads=payloads)
    db.nearest([0, 0]), db.get(0)
    with db.snapshot() as before, pickle.loads(pickle.dumps(db)) as other:
        other.alter(add={"n": "uint8", "kind": "category", "day": "datetime64[D]"})
        assert values_of(db, range(5))["n"] == [5, 12, None, None, None]
        assert (before.fields, before.get(0).fields, len(before.nearest([0, 0], 5).ids)) == ({}, {}, 5)
        assert values_of(db, [0, 1]) == {"n": [5, 12], "kind": ["van", "7"], "day": [NOON.date(), None]}
        assert db.nearest([0, 0], 5, where=("n", ">", 5)).ids.tolist() == [1]
        db.update(2, fields={"n": 9})
        other.alter(drop=["kind", "day", "n"])
        with pytest.raises(InvalidInputError, match="the store has none"):
            db.update(2, fields={"n": 9})
    assert (db.get(range(5)).payloads, db.get(range(5)).labels) == (payloads, ["a"] * 5)


def test_alter_converts_a_field_that_it_drops_and_adds(new_store):
    db = new_store(fields={"n": "int64", "code": "category", "seen": "datetime64[s]", "kind": "category"})
    db.insert(
        points(2), payloads=[{"n": 0}] * 2, fields={"n": [5, None], "code": ["12", "7"], "seen": NOON, "kind": "a"}
    )
    wanted = {"n": "int8", "code": "uint8", "seen": "datetime64[h]", "kind": "category"}
    db.alter(add=wanted, drop=list(wanted))
    assert (db.fields, values_of(db, [0, 1])) == (
        wanted,
        {"n": [5, None], "code": [12, 7], "seen": [NOON] * 2, "kind": ["a"] * 2},
    )
    with pytest.raises(InvalidInputError, match="record of id 0 has 5 for 'n'"):
        db.alter(add={"n": "bool"}, drop="n")


def test_a_refused_alter_changes_nothing(new_store):
    db = new_store(fields={"n": "int8"})
    db.insert(points(2), [4, 9], payloads=[{"m": 1}, {"m": "many"}], fields={"n": 1})
    for change, message in [
        ({"add": {"m": "int8"}, "drop": ["n"]}, "payload of id 9 has 'many' for 'm': it is not a number"),
        ({"add": {"n": "int16"}}, "already has the field 'n'"),
        ({"drop": ["m"]}, "'m' is not a field"),
        ({"add": {"m": "str"}}, "must be one of bool"),
        ({"add": {"m": None}}, "must be one of bool"),
        ({"add": {"": "int8"}}, "name is text"),
        ({"add": ["m"]}, "must map names to types"),
        ({"add": {f"f{i}": "bool" for i in range(128)}}, "at most 128 fields"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            db.alter(**change)
    assert values_of(db, [4, 9]) == {"n": [1, 1]}


def test_a_write_that_meets_an_alter_keeps_its_fields_or_is_refused(new_store, monkeypatch):
    db = new_store(fields={"a": "int8", "kind": "category", "b": "float64"})
    changes, edit = [{"drop": "a"}, {"drop": "b"}], kdstore.Store._write
    monkeypatch.setattr(kdstore.Store, "_write", lambda *given: db.alter(**changes.pop(0)) or edit(*given))
    db.insert(points(2), fields={"kind": "van", "b": 2})
    assert values_of(db, [0]) == {"kind": ["van"], "b": [2]}
    with pytest.raises(InvalidInputError, match="'b' was altered during this call"):
        db.insert(points(2), fields={"b": 2})


def test_too_many_categories_are_refused(new_store, monkeypatch):
    monkeypatch.setattr(dictionary, "MAX_CODE", 3)
    db = new_store(fields=FLEET)
    with pytest.raises(InvalidInputError, match="at most 3 distinct values of 'kind'"):
        db.insert(points(4), fields={"kind": list("abcd")})
    assert len(db) == 0


def test_opening_compares_fields_in_any_order(new_store):
    db = new_store(fields={"a": int, "b": np.dtype("M8[s]"), "c": "datetime64"})
    kdstore.open(db.path, fields={"c": "datetime64[us]", "b": "datetime64[s]", "a": "int64"}).close()
    with pytest.raises(InvalidInputError, match=r"has fields .*call alter"):
        kdstore.open(db.path, fields={"a": "int64"})
    with pytest.raises(InvalidInputError, match="has id_type int, not str"):
        kdstore.open(db.path, id_type="str")


@pytest.mark.parametrize("settings", [{"fields": {"a": "bool"}}, {"id_type": "str"}])
def test_a_release_that_lacks_a_feature_refuses_the_store(tmp_path, monkeypatch, settings):
    kdstore.open(tmp_path / "new", dim=2, **settings).close()
    kdstore.open(tmp_path / "plain", dim=2).close()
    monkeypatch.setattr(header, "KNOWN_FEATURES", frozenset())  # as in release 0.1
    kdstore.open(tmp_path / "plain").close()
    with pytest.raises(kdstore.StorageError, match="needs features"):
        kdstore.open(tmp_path / "new")


def test_exclude_each_leaves_out_one_id_for_each_query(new_store):
    db = new_store(1)
    db.insert(np.arange(5)[:, None])
    assert db.nearest([[0], [1], [4]], 2, exclude_each=[0, 4, -1]).ids.tolist() == [[1, 2], [1, 0], [4, 3]]
    assert db.nearest([[0]], 5, exclude_each=[2]).ids.tolist() == [[0, 1, 3, 4, -1]]
    assert db.nearest([0], 2, exclude_each=0, exclude=[1]).ids.tolist() == [2, 3]
    groups = db.within([[0], [2], [9], [4]], 1, sort=True, exclude_each=[0, 3, 0, 4])
    assert [(each.ids.tolist(), each.distances.tolist()) for each in groups] == [
        *[([1], [1]), ([2, 1], [0, 1]), ([], []), ([3], [1])]
    ]
    with pytest.raises(InvalidInputError, match="one id for each of 2 queries"):
        db.nearest([[0], [1]], exclude_each=[0, 1, 2])


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_fill_keeps_a_row_for_each_id(new_store, dtype):
    db = new_store(dtype=dtype, fields=FLEET)
    db.insert([[1, 2], [3, 4]], labels=["a", "b"], payloads=["p", "q"], fields={"seats": [5, 6], "kind": "van"})
    batch = db.get([[1, -1], [77, 0]], missing="fill")
    assert (batch.ids.tolist(), batch.labels, batch.payloads) == (
        [1, -1, 77, 0],
        ["b", None, None, "a"],
        ["q", None, None, "p"],
    )
    assert np.ma.masked_invalid(batch.points).tolist() == [[3, 4], [None, None], [None, None], [1, 2]]
    assert (batch.fields["seats"].tolist(), batch.fields["kind"].tolist()) == (
        [6, None, None, 5],
        ["van", None, None, "van"],
    )


@pytest.mark.parametrize("has_gaps", [False, True])
def test_many_scattered_ids_come_back_in_the_order_asked(new_store, has_gaps):
    db, count = new_store(page_entries=None, fields={"n": "int32"}), 20_000
    db.load(kdstore.Batch(points(count), payloads=list(range(count)), fields={"n": np.arange(count)}))
    asked = np.random.default_rng(0).integers(-has_gaps, count + 50 * has_gaps, 2 * count)
    db.delete(range(0, count * has_gaps, 3))
    batch, present = db.get(asked, missing="skip"), asked[(asked >= 0) & (asked < count) & (asked % 3 >= has_gaps)]
    assert batch.ids.tolist() == batch.payloads == batch.fields["n"].tolist() == present.tolist()
    assert (batch.points == points(count)[present]).all()
