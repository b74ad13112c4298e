"""Data and orders of arrival that have broken other point indexes."""

import itertools
import math

import numpy as np
import pytest
from model import Model, assert_neighbors, filled

import kdstore


def lattice(side):
    return np.array(list(itertools.product(range(side), repeat=2)), float)


def assert_shallow(db, page_entries):
    """Within a small factor of a perfect tree, in which each page has `page_entries` children."""
    info = db.info()
    assert info["depth"] <= 2 + 2 * math.log(info["leaf_pages"], page_entries or 32)


HEAPS = {
    "three values": lambda random, count: random.integers(0, 3, (count, 1)).repeat(2, axis=1),
    "one point": lambda random, count: np.full((count, 2), 7),
    "one line": lambda random, count: np.column_stack((np.full(count, 2), random.random(count))),
    "rising diagonal": lambda random, count: np.arange(count)[:, None].repeat(2, axis=1),
    "falling diagonal": lambda random, count: np.arange(count, 0, -1)[:, None].repeat(2, axis=1),
    "ever wider gaps": lambda random, count: np.column_stack((np.geomspace(1e-140, 1e140, count), np.zeros(count))),
}


@pytest.mark.parametrize("heap", HEAPS)
@pytest.mark.parametrize(
    ("page_entries", "count", "step"), [(None, 50_000, 50_000), (None, 50_000, 1000), (4, 3000, 60)]
)
def test_depth_stays_logarithmic(new_store, heap, page_entries, count, step):
    points = HEAPS[heap](np.random.default_rng(0), count)
    db = new_store(page_entries=page_entries)
    for start in range(0, count, step):
        db.load(points[start : start + step])
        assert_shallow(db, page_entries)
    assert db.info()["leaf_fill"] > 0.4
    model = Model.like(db)
    model.insert(points)
    for x in points[[0, count // 2]]:
        assert_neighbors(db.nearest(x, 20), model.nearest(x, 20))
        assert np.array_equal(np.sort(db.find(x)), model.find(x))


@pytest.mark.parametrize("heap", ["one point", "rising diagonal"])
def test_depth_stays_logarithmic_one_point_at_a_time(new_store, heap):
    db = new_store()
    with db.transaction() as tx:
        for count, point in enumerate(HEAPS[heap](None, 1000), 1):
            tx.insert(point)
            assert len(tx) == count, "a read sends each insert down the tree on its own"
    assert_shallow(db, 4)


def test_a_heap_of_identical_points_costs_no_more_to_search(new_store):
    random = np.random.default_rng(1)
    same, distinct = new_store(3, page_entries=None), new_store(3, page_entries=None)
    same.load(kdstore.Batch(np.full((200_000, 3), 0.5), random.permutation(200_000)))
    distinct.load(random.random((200_000, 3)))
    queries = np.vstack((random.random((30, 3)), [[0.5, 0.5, 0.5]]))
    for k in 1, 10, 200:
        compared = [sum(db.visited(x, k).counts.sum() for x in queries) for db in (same, distinct)]
        assert compared[0] <= compared[1]
        assert (same.nearest(queries, k).ids == np.arange(k)).all()


def test_a_search_reads_few_leaves_even_after_churn(new_store):
    random = np.random.default_rng(2)
    churned, fresh = new_store(3, page_entries=None), new_store(3, page_entries=None)
    churned.load(random.random((40_000, 3)))
    points = random.random((40_000, 3))
    points = points[points[:, 0].argsort()]
    for ids in np.split(np.arange(40_000), 40):
        churned.upsert(points[ids], ids)
    fresh.load(points)
    queries = random.random((100, 3))
    leaves = [np.mean([len(db.visited(x, 10).counts) for x in queries]) for db in (churned, fresh)]
    assert leaves[1] < 5
    assert leaves[0] < 1.5 * leaves[1]


def test_a_lattice_is_deleted_in_random_order(new_store):
    db, points = new_store(), lattice(30)
    db.load(points)
    order = np.random.default_rng(3).permutation(900)
    for start in range(0, 900, 100):
        with db.transaction() as tx:
            for done in range(start + 1, start + 101):
                assert tx.delete(order[done - 1]) == 1
                assert np.array_equal(tx.find(points[order]).ids, order[done:])
        assert db.check() == []
    info = db.info()
    assert (info["count"], info["depth"], info["leaf_pages"], info["branch_pages"]) == (0, 0, 0, 0)


def test_a_deleted_point_stays_gone_after_a_rebuild_nearby(new_store):
    db = new_store()
    db.load(lattice(10))
    db.delete(55)
    db.insert(5 + np.random.default_rng(4).uniform(0.01, 0.1, (500, 2)))
    db.close()
    with kdstore.open(db.path) as reopened:
        assert 55 not in reopened
        assert reopened.find([5, 5]).size == 0
        assert 55 not in reopened.nearest([5, 5], 600).ids


def test_moving_the_same_ids_does_not_grow_the_file(new_store):
    random, db, sizes = np.random.default_rng(5), new_store(), []
    for _ in range(200):
        db.upsert(points := random.random((50, 2)), range(50), payloads=[bytes(600)] * 50)
        sizes.append(db.info()["bytes"])
    assert db.find(points).ids.tolist() == sorted(db.box([0, 0], [1, 1])) == list(range(50))
    assert sizes[-1] <= 1.25 * sizes[40]


def test_a_sliding_window_levels_off(new_store):
    random, db, sizes = np.random.default_rng(6), new_store(page_entries=None), []
    for turn in range(200):
        db.insert(random.random((500, 2)) + np.array([turn, 0]))
        db.delete_box([-math.inf, 0], [turn - 9, 1])
        sizes.append(db.info()["bytes"])
    assert len(db) == 5000
    assert sizes[-1] <= 1.25 * sizes[40]
    assert_shallow(db, None)


def test_a_small_change_touches_few_pages(new_store):
    db = new_store(3, page_entries=None)
    db.load(np.random.default_rng(7).random((200_000, 3)))
    before = db.info()["bytes"]
    # No page can be reused while a snapshot is held, so the file grows by what is written.
    with db.snapshot():
        for record_id in range(0, 200_000, 20_000):
            db.delete(record_id)
            db.insert(np.full(3, record_id / 200_000))
        assert db.info()["bytes"] - before < 20 * 25 * 4096


def test_of_two_ids_on_one_point_the_other_survives(new_store):
    db = new_store()
    db.insert([[1, 1], [1, 1]], payloads=["first", "second"])
    db.delete(0)
    assert db.get(db.find([1, 1])).payloads == ["second"]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", 20.0])
def test_huge_coordinates_are_right_or_refused_by_a_stated_limit(new_store, metric):
    db = new_store(metric=metric)
    size = 1e150
    model = filled(db, np.random.default_rng(8).uniform(-size, size, (50, 2)))
    model.assert_answers(db, [[size, -size]], 50)
    for call in db.insert, db.nearest, lambda x: db.count_within(x, 1):
        with pytest.raises(kdstore.InvalidInputError, match=r"row 1, column 0 is 1e\+200.*within ±"):
            call([[0, 0], [1e200, 0]])
    assert db.count_within([0, 0], 1.7e308) == db.count_box([-1.7e308] * 2, [1.7e308] * 2) == 50


def test_the_ends_of_float32(new_store):
    db, largest = new_store(dtype="float32"), float(np.finfo(np.float32).max)
    model = filled(db, np.random.default_rng(9).choice([-largest, -1e-45, 0, 1e-45, 1, largest], (60, 2)))
    model.assert_answers(db, [[0, 0], [largest, 1e100]], 30)
    with pytest.raises(kdstore.InvalidInputError, match=r"1e\+39"):
        db.insert([1e39, 0])


@pytest.mark.parametrize("base", [2.0**24, 1.0, 0.0, 1e-160, -1e149])
def test_adjacent_doubles_are_stored_found_and_deleted_exactly(new_store, base):
    values = [2.0**24 + 1, base]
    for _ in range(30):
        values.append(math.nextafter(values[-1], math.inf))
    db, points = new_store(1), np.array(values)[:, None]
    model = filled(db, points)
    model.assert_matches(db)
    model.assert_answers(db, points[[0, 1, 15]], 5)
    for record_id, point in enumerate(points):
        assert db.find(point).tolist() == [record_id]
        assert db.delete_box(point, point) == 1


def test_both_zeros_are_one_place_and_come_back_as_given(new_store):
    db, points = new_store(1), np.array([[0.0], [-0.0]] * 20)
    db.insert(points)
    db.upsert(-points, range(40))
    assert db.find([0.0]).size == db.find([-0.0]).size == 40
    for batch in db.get(range(40)), *db.iter_box(payloads=False):
        assert np.array_equal(np.signbit(batch.points[:, 0]), batch.ids % 2 == 0)
    assert db.delete(range(40)) == 40


def test_the_whole_range_of_ids_fits_a_tiny_file(new_store):
    db, ids = new_store(), [2**63 - 1, 0, 2**53 + 1, 2**31]
    model = filled(db, np.zeros((4, 2)), ids)
    for _ in "as loaded", "compacted":
        model.assert_matches(db)
        model.assert_answers(db, [[0, 0]], 4)
        model.assert_answers(db, [[0, 0]], 20, exclude=[2**53, 2**63 - 2])
        assert db.info()["bytes"] < 100_000
        db.compact()
    with pytest.raises(kdstore.InvalidInputError, match="no ids are left"):
        db.insert([0, 0])
    assert db.insert(np.empty((0, 2))).size == 0
    assert (db.delete(2**53), db.delete(ids)) == (0, 4)


@pytest.mark.parametrize("history", ["new", "reopened", "emptied", "compacted"])
def test_an_empty_store_answers_everything(new_store, history):
    db = new_store()
    if history in ("emptied", "compacted"):
        db.delete(db.insert(lattice(6), labels="a", payloads=[bytes(1000)] * 36))
    if history == "compacted":
        db.compact()
    if history == "reopened":
        db = kdstore.open(db.path)
    for filters in {}, {"labels": "a"}, {"among": [1]}, {"exclude": [1]}:
        Model.like(db).assert_answers(db, np.zeros((2, 2)), 20, **filters)
    assert (db.nearest(np.zeros((200, 2))).ids == -1).all()
    assert (len(db), 0 in db, db.get([0], missing="skip").points.shape) == (0, False, (0, 2))
    assert db.delete([0]) == db.delete_box([0, 0], [9, 9]) == 0
    assert len(db.cells().counts) == len(db.visited([0, 0]).counts) == len(db.sample(5)) == 0
    assert (db.info()["bounds"], db.inspect()) == (None, [])
    assert db.find([1, 2]).size == 0
    assert [db.insert([1, 2])] == db.find([1, 2]).tolist()


def test_a_batch_of_nothing(new_store):
    db = new_store()
    db.insert(lattice(4), labels=1)
    for nothing in np.empty((0, 2)), []:
        assert db.nearest(nothing, 3).ids.shape == (0, 3)
        assert len(db.within(nothing, 1)) == len(db.box(nothing, nothing)) == len(db.find(nothing)) == 0
        assert db.count_within(nothing, []).shape == db.count_box(nothing, nothing).shape == (0,)
        assert db.classify(nothing).shape == db.insert(nothing, [], labels=[], payloads=[]).shape == (0,)
        assert db.load(nothing) == db.delete([]) == db.delete_box(nothing, nothing) == len(db.get([])) == 0
        db.upsert(nothing, [], labels=2)
        db.update([], labels=2)
    assert db.get(range(16)).labels == [1] * 16


def test_a_cap_that_nothing_meets(new_store):
    db = new_store()
    db.load(lattice(4))
    assert db.nearest([0.5, 0.5], 3, max_distance=0.7).ids.size == 0
    assert db.nearest([[0.5, 0.5], [1, 1]], 2, max_distance=0).ids.tolist() == [[-1, -1], [5, -1]]
    assert db.nearest([0, 0], 10**30).ids.size == 16


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", 3.0])
@pytest.mark.parametrize("scale", [1, 0.1])
def test_points_on_a_radius_are_in_the_list_the_count_and_the_capped_search(new_store, metric, scale):
    db, centre = new_store(metric=metric), [6 * scale, 6 * scale]
    db.load(lattice(13) * scale)
    apart, ids = db.nearest(centre, 169)
    for edge in np.unique(apart)[1:]:
        for radius in edge, math.nextafter(edge, 0):
            expected = ids[apart <= radius].tolist()
            assert db.within(centre, radius, sort=True).ids.tolist() == expected
            assert db.nearest(centre, 169, max_distance=radius).ids.tolist() == expected
            assert db.nearest(centre, 16, max_distance=radius).ids.tolist() == expected[:16]
            assert db.count_within(centre, radius) == len(expected)


def test_bounds_are_inclusive(new_store):
    db = new_store()
    db.load(lattice(13))
    assert db.count_within([6, 6], 5) == 81
    assert db.count_box([2, 3], [5, 7]) == db.box([2, 3], [5, 7]).size == 20
    assert db.box([3, 4], [3, 4]).tolist() == db.within([3, 4], 0).ids.tolist() == [43]
    assert db.count_box([-math.inf, 12], [math.inf, math.inf]) == 13
    assert db.count_box([math.inf, 0], [math.inf, 12]) == 0


@pytest.mark.parametrize("seed", range(3))
def test_ties_do_not_depend_on_the_order_of_arrival(new_store, seed):
    db, points = new_store(), lattice(12)
    for ids in np.array_split(np.random.default_rng(seed).permutation(144), 1 + 8 * seed):
        db.insert(points[ids], ids)
    corners = np.flatnonzero((points < 11).all(axis=1))
    for _ in "as inserted", "compacted":
        assert np.array_equal(db.nearest(points[corners] + 0.5, 2).ids, np.column_stack((corners, corners + 1)))
        db.compact()


def test_a_high_minkowski_power(new_store):
    random = np.random.default_rng(10)
    db = new_store(3, metric=20.0)
    filled(db, random.uniform(0, 5000, (1000, 3))).assert_answers(db, random.uniform(0, 5000, (10, 3)), 8)


class TestIterators:
    def test_a_half_read_one_keeps_its_own_state(self, new_store):
        db = new_store(page_entries=64, memory="64KiB")
        model = filled(db, lattice(50), payloads=list(range(2500)))
        nearest, boxes, unread = db.iter_nearest([0, 0]), db.iter_box(), db.iter_nearest([0, 0])
        seen, chunks = [next(nearest)], [next(boxes)]
        db.delete(range(0, 2500, 2))
        db.insert(np.random.default_rng(11).random((2000, 2)))
        db.compact()
        db.delete_box([0, 0], [50, 50])
        db.close()
        expected = model.nearest([0, 0], 2500)[1].tolist()
        assert [i for _, i in (*seen, *nearest)] == [i for _, i in unread] == expected
        assert sorted(payload for chunk in (*chunks, *boxes) for payload in chunk.payloads) == list(range(2500))

    @pytest.mark.parametrize(
        "fate", ["closed", "dropped", "closed unread", "dropped unread", "read to its end", "held"]
    )
    def test_only_a_held_one_grows_the_file(self, new_store, fate):
        db = new_store()
        db.load(lattice(10))
        stream = db.iter_nearest([0, 0])
        if "unread" not in fate:
            next(stream)
        if "closed" in fate:
            stream.close()
        if "dropped" in fate:
            del stream
        if "end" in fate:
            list(stream)
        before = db.info()["bytes"]
        for turn in range(100):
            db.upsert([turn % 10, 0.5], 0)
        info = db.info()
        assert (info["bytes"] - before > 1_000_000) == (fate == "held")
        assert (info["readers"], info["oldest_reader_lag"]) == ((1, 100) if fate == "held" else (0, 0))
