"""Records, the writes that change them, transactions and snapshots."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from model import Record, filled, records_in

import kdstore
from kdstore import Batch
from kdstore.records import dictionary

LARGE = "x" * 5000


def contents(view):
    return records_in(view.iter_box())


def test_the_shape_decides_one_or_many(new_store):
    db = new_store()
    one = db.insert([1, 2], labels="ab", payloads=[3, 4])
    many = db.insert([[5, 6], [7, 8]], labels="cd", payloads=[3, 4])
    assert (one, type(one), many.tolist(), many.dtype) == (0, int, [1, 2], np.int64)
    assert db.insert([[9, 9]], [7]).tolist() == [7]
    assert contents(db) == {0: ((1, 2), "ab", [3, 4]), 1: ((5, 6), "cd", 3), 2: ((7, 8), "cd", 4), 7: Record((9, 9))}
    db.update(1, payloads=["whole"])
    db.update([2], payloads=["cell"])
    assert db.get([1, 2]).payloads == [["whole"], "cell"]


def test_assigned_ids_are_above_every_id_that_was_ever_held(new_store):
    db = new_store(page_entries=64, memory="64KiB")
    db.upsert([0, 0], 100)
    db.delete(100)
    db.compact()
    assert db.insert([0, 0], 5) == 5
    assert db.insert([[0, 0], [1, 1]]).tolist() == [101, 102]
    db.load(np.arange(6000).reshape(-1, 2))
    assert db.get([103, 3102]).points.tolist() == [[0, 1], [5998, 5999]]
    db.delete_box([0, 0], [math.inf, math.inf])
    with kdstore.open(db.path) as reopened:
        assert reopened.insert([0, 0]) == 3103


@pytest.mark.parametrize("count", [2, 200])
def test_an_id_that_is_present_or_repeated_refuses_the_whole_insert(new_store, count):
    db = new_store()
    model = filled(db, [[0, 0]], [1000])
    for last, message in (1000, f"id 1000 in row {count - 1} "), (0, f"id 0 is repeated, in rows 0 and {count - 1}"):
        with pytest.raises(kdstore.DuplicateIdError, match=message):
            db.insert(np.ones((count, 2)), [*range(count - 1), last], labels="a", payloads=[LARGE] * count)
    model.assert_matches(db)
    assert db.insert([0, 0], labels=1) == 1001


@pytest.mark.parametrize("payload", [{"a": 1}, {"a": LARGE}], ids=["small", "large"])
def test_upsert_and_update_keep_clear_and_replace(new_store, payload):
    db = new_store(1)
    db.insert([[0], [1], [2]], labels=["a", "b", "c"], payloads=[payload] * 3)
    db.upsert([[10], [13], [11], [20]], [0, 3, 1, 0])
    assert contents(db) == {
        0: ((20,), "a", payload),
        1: ((11,), "b", payload),
        2: ((2,), "c", payload),
        3: Record((13,)),
    }
    db.upsert([[0], [1]], [0, 1], labels=[None, "z"])
    db.update([2, 1, 2], payloads=["lost", None, {"b": 2}])
    db.update(3, labels="d")
    assert contents(db) == {
        0: ((0,), None, payload),
        1: ((1,), "z", None),
        2: ((2,), "c", {"b": 2}),
        3: ((13,), "d", None),
    }
    assert db.nearest([0], 4, labels=["a", "b", "z", "d"]).ids.tolist() == [1, 3]
    with pytest.raises(kdstore.MissingIdError, match=r"^id 9 is not in the store"):
        db.update([0, 9], labels="q")
    assert db.get(0).labels == [None]


def test_delete_counts_the_records_that_existed(new_store):
    db = new_store()
    db.insert(np.arange(20).reshape(-1, 2))
    assert [db.delete(ids) for ids in (0, 0, [1, 1, 99], {2, 3}, iter([4]), np.array([[5], [6]]))] == [1, 0, 1, 2, 1, 2]
    assert db.delete_box([[14, 0], [16, 0]], [[16, 99], [16, 99]]) == 2
    assert list(contents(db)) == [9]


def test_get(new_store):
    db = new_store(1)
    db.insert([[0], [1], [2]], labels=[5, None, 7], payloads=[None, LARGE, "c"])
    got = db.get([[2, 0], [1, 2]])
    assert (len(got), got.ids.tolist(), got.points.tolist()) == (4, [2, 0, 1, 2], [[2], [0], [1], [2]])
    assert (got.labels, got.payloads) == ([7, 5, None, 7], ["c", None, LARGE, "c"])
    assert db.get([1, 2], payloads=False).payloads == [None, None]
    assert [batch.payloads for batch in db.iter_box(payloads=False)] == [[None] * 3]
    assert db.get([9, 2, -1, 0], missing="skip").payloads == ["c", None]
    for absent in 9, -1:
        with pytest.raises(KeyError, match=f"id {absent} ") as raised:
            db.get([0, absent])
        assert isinstance(raised.value, kdstore.MissingIdError)
    assert [value in db for value in (2, np.int8(2), 3, -1, 2**70, 1.5, "2", None, [2])] == [True] * 2 + [False] * 7
    with pytest.raises(dataclasses.FrozenInstanceError):
        got.ids = None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["", "é" * 127 + "a", "\0", None], None),
        ([-(2**63), 0, 2**63 - 1, None], None),
        (np.array([3, 1, 3, 2], np.int8), [3, 1, 3, 2]),
        (np.array([3, 1, 3, 2], np.uint64), [3, 1, 3, 2]),
        (np.array(["a", "b", "a", "c"]), ["a", "b", "a", "c"]),
        (np.ma.array([1, 2, 3, 4], mask=[0, 1, 0, 0]), [1, None, 3, 4]),
        ((np.int16(1), 1, None, 2), [1, 1, None, 2]),
        (range(4), [0, 1, 2, 3]),
        (np.str_("all"), ["all"] * 4),
        (0, [0] * 4),
    ],
)
def test_labels_come_back_as_python_values(new_store, given, expected):
    db, expected = new_store(), expected or given
    found = db.get(db.insert(np.zeros((4, 2)), labels=given)).labels
    assert [(label, type(label)) for label in found] == [(label, type(label)) for label in expected]
    assert 0 in db.find([0, 0], labels=expected[0])


def test_the_first_label_fits_into_full_pages(new_store):
    random, db = np.random.default_rng(0), new_store(page_entries=None)
    model = filled(db, random.random((5000, 2)))
    points = random.random((300, 2))
    for store in db, model:
        store.insert(points)
        store.update(range(0, 5000, 50), labels=["a"] * 100)
    model.assert_matches(db)
    model.assert_answers(db, points[:3], labels="a")


def test_the_label_dictionary_grows_under_other_handles(new_store):
    db = new_store(1)
    with kdstore.open(db.path) as other:
        for start in range(0, 1200, 150):
            with db.snapshot() as before:
                (other if start % 300 else db).insert(np.zeros((150, 1)), labels=range(start, start + 150))
                assert db.get(range(start + 150)).labels == list(range(start + 150))
                assert (db.count_box([0], [0], labels=start), before.count_box([0], [0], labels=start)) == (1, 0)


def test_too_many_labels_are_refused_until_compaction_drops_unused_ones(new_store, monkeypatch):
    monkeypatch.setattr(dictionary, "MAX_CODE", 3)
    db = new_store(1)
    db.insert([[0], [1], [2]], labels=["a", "b", "c"])
    db.delete(0)
    with pytest.raises(kdstore.InvalidInputError, match="at most 3 distinct labels"):
        db.insert([3], labels="d")
    db.compact()
    db.insert([3], labels="d")
    assert db.get([1, 2, 3]).labels == ["b", "c", "d"]


def test_payloads_round_trip(new_store):
    values = [0, False, "", b"", [], {}, -(2**63), 2**64 - 1, 0.1, math.inf, "é\0", {1: {None: [b"\xc1"]}, 2.5: True}]
    values += [
        msgpack.ExtType(5, b"x"),
        msgpack.Timestamp(1, 2),
        *(b"\xc1" * size for size in (11, 509, 510, 16 << 20)),
    ]
    db = new_store()
    found = db.get(db.insert(np.zeros((len(values), 2)), payloads=values)).payloads
    assert [(value, type(value)) for value in found] == [(value, type(value)) for value in values]


def test_numpy_scalars_in_payloads_become_pythons(new_store):
    db = new_store()
    db.insert(
        [0, 0], payloads=(np.int8(1), np.float32(0.5), np.bool_(True), np.str_("a"), {np.uint64(2): np.float64(1)})
    )
    db.insert([[0, 0], [0, 0]], payloads=np.array([4, 5]))
    assert repr(db.get([0, 1, 2]).payloads) == "[[1, 0.5, True, 'a', {2: 1.0}], 4, 5]"


@pytest.mark.parametrize(
    ("source", "count"),
    [
        (np.ones((3, 2)), 3),
        ([[1, 1], [1, 1], [1, 1]], 3),
        ([1, 1], 1),
        ([np.ones(2), np.ones(2)], 2),
        ([np.ones((2, 2)), np.ones((0, 2)), Batch([[1, 1]], labels="a"), [[1, 1]]], 4),
        (Batch([1, 1], 0, "a", [1, 2, 3]), 1),
        (Batch([[1, 1]] * 40, range(40), "a", range(40)), 40),
        ((), 0),
    ],
)
def test_load_takes_arrays_batches_and_iterables_of_them(new_store, source, count):
    db = new_store()
    assert db.load(source) == count
    assert sorted(db.find([1, 1])) == list(range(count))


def test_a_store_loads_from_a_stream_of_another_or_of_itself(new_store):
    source, db = new_store(), new_store(page_entries=64, memory="64KiB")
    model = filled(
        source, np.arange(2000).reshape(-1, 2), range(0, 3000, 3), labels=["a", None] * 500, payloads=range(1000)
    )
    db.load(source.iter_box())
    model.assert_matches(db)
    assert db.load(batch.points for batch in db.iter_box()) == 1000
    assert db.find([0, 1]).size == 2


class TestTransaction:
    def test_its_reads_see_its_writes_and_nobody_elses_do(self, new_store):
        db = new_store()
        before = filled(db, np.arange(40).reshape(-1, 2), labels=["a"] * 20)
        after = before.copy()
        with db.transaction() as tx:
            for store in tx, after:
                store.insert([[3, 3]], labels=["new"], payloads=[LARGE])
                store.upsert([[4, 4], [5, 5]], [0, 50])
                store.update([1], payloads=[LARGE])
                store.delete([2, 50])
                store.delete_box([30, 30], [35, 35])
                store.insert([[2, 2]], [2])
            for filters in {}, {"labels": "new"}, {"among": [0, 2, 20, 50]}:
                after.assert_answers(tx, [[3, 3]], **filters)
            after.assert_matches(tx)
            before.assert_matches(db)
            assert (tx.dim, tx.dtype, tx.metric, 20 in tx, hasattr(tx, "load")) == (
                2,
                "float64",
                "euclidean",
                True,
                False,
            )
        after.assert_matches(db)

    @pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, OSError])
    def test_any_exception_rolls_it_back(self, new_store, error):
        db = new_store(page_entries=64, memory="64KiB")
        model = filled(db, np.arange(40).reshape(-1, 2))
        with pytest.raises(error) as raised, db.transaction() as tx:
            tx.insert(np.zeros((3000, 2)), labels="text", payloads=[LARGE, *[None] * 2999])
            tx.delete(range(10))
            raise error
        assert type(raised.value) is error
        model.assert_matches(db)
        assert db.check() == []
        assert db.get(db.insert([0, 0], labels=1)).labels == [1]

    def test_it_goes_on_after_a_refused_write(self, new_store):
        db = new_store()
        with db.transaction() as tx:
            tx.insert([0, 0], 7, labels="a")
            for write in (
                lambda: tx.insert([[1, 1], [1, 1]], [3, 7], labels="b"),
                lambda: tx.insert([1, 1], labels=1, payloads=LARGE),
                lambda: tx.upsert([1, 1], 7, labels=1, payloads=LARGE),
                lambda: tx.update([7, 8], labels="c"),
            ):
                with pytest.raises(kdstore.Error):
                    write()
            assert tx.insert([2, 2]) == 8
        assert contents(db) == {7: Record((0, 0), "a"), 8: Record((2, 2))}

    def test_it_keeps_no_hold_on_the_callers_arrays(self, new_store):
        db, point, ids = new_store(), np.zeros((1, 2)), np.zeros(1, np.int64)
        with db.transaction() as tx:
            for turn in range(5000):
                point[:], ids[:] = turn, 4999 - turn
                tx.insert(point, ids)[:] = -7
        assert db.get(range(4999, -1, -1)).points[:, 0].tolist() == list(range(5000))

    def test_its_iterators_keep_the_state_in_which_they_began(self, new_store):
        db = new_store()
        with db.transaction() as tx:
            tx.insert([[0, 0], [1, 1]], labels=["a", "b"], payloads=[LARGE, None])
            first, second, nearest = tx.iter_box(), tx.iter_box(), tx.iter_nearest([0, 0])
            tx.upsert([[5, 5], [6, 6]], [0, 2], labels=["c", "d"], payloads=[1, 2])
            expected = {0: ((0, 0), "a", LARGE), 1: ((1, 1), "b", None)}
            assert records_in(first) == expected
        for turn in range(5):
            db.insert([turn, 0], labels=f"later {turn}")
        assert records_in(second) == expected
        assert list(nearest) == [(0, 0), (math.sqrt(2), 1)]

    def test_it_takes_the_write_lock_on_entry(self, new_store):
        db = new_store(timeout=0)
        with db.transaction(), ThreadPoolExecutor(1) as pool:
            assert isinstance(pool.submit(db.insert, [0, 0]).exception(), kdstore.BusyError)
        assert len(db) == 0

    def test_it_cannot_be_used_after_its_block(self, new_store):
        with new_store().transaction() as tx:
            tx.insert([0, 0])
        for call in tx.insert, tx.nearest, tx.iter_nearest:
            with pytest.raises(kdstore.InvalidInputError, match="has ended"):
                call([0, 0])


def test_a_snapshot_reads_one_committed_state(new_store):
    db = new_store()
    model = filled(db, np.arange(200).reshape(-1, 2), labels=["a", "b"] * 50, payloads=[LARGE, 1] * 50)
    with db.snapshot() as view:
        for turn in range(5):
            db.upsert(np.full((100, 2), turn), range(100), labels="c", payloads=[None] * 100)
        db.compact()
        db.delete(range(50))
        model.assert_matches(view)
        model.assert_answers(view, [[50, 50]], among=range(40))
        assert not hasattr(view, "insert")
    with pytest.raises(kdstore.InvalidInputError, match="closed"):
        view.nearest([0, 0])
