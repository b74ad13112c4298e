"""Work and memory follow the size of the job, and not of the store."""

import contextlib
import os
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import kdstore
from kdstore.query import in_region
from kdstore.query.box_union import BoxUnion
from kdstore.query.traversal import find_in_regions
from kdstore.space import Space


@pytest.fixture
def db(new_store):
    db = new_store(page_entries=2**15, memory="8MiB")
    points = np.random.default_rng(0).random((300_000, 2))
    db.load(points[points[:, 0].argsort()])
    return db


def test_a_load_into_one_corner_is_made_in_place(db):
    before = os.listdir(db.path)
    assert db.load(np.random.default_rng(1).random((5000, 2)) / 50) == 5000
    assert (os.listdir(db.path), len(db)) == (before, 305_000)


def test_deleting_a_strip_of_nearby_ids_is_made_in_place(db):
    before, count = os.listdir(db.path), db.count_box([0, 0], [0.02, 1])
    assert db.delete_box([0, 0], [0.02, 1]) == count > 5000
    assert (os.listdir(db.path), len(db)) == (before, 300_000 - count)


def test_many_overlapping_boxes_are_deleted_by_a_rewrite(db):
    corners = np.random.default_rng(2).random((300, 2))
    before, doomed = os.listdir(db.path), np.unique(db.box(corners, corners + 0.03).ids)
    assert db.delete_box(corners, corners + 0.03) == len(doomed)
    assert os.listdir(db.path) != before
    assert (len(db), len(db.get(doomed, missing="skip"))) == (300_000 - len(doomed), 0)


def test_classify_holds_few_votes_at_a_time(new_store):
    db, random = new_store(page_entries=2**15), np.random.default_rng(3)
    points, queries = random.random((2000, 2)), random.random((40_000, 2)) * 0.3
    db.insert(points, labels=(points[:, 0] > 0.5).astype(int))
    db.classify(queries[:200], k=50)
    tracemalloc.start()
    try:
        assert not db.classify(queries, k=50).any()
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_sizes_that_cannot_be_met_are_refused(new_store):
    with pytest.raises(kdstore.InvalidInputError, match="the result needs"):
        new_store().nearest(np.empty((0, 2)), 2**62)


def test_a_new_label_does_not_copy_the_others(new_store):
    db, count = new_store(1, page_entries=None), 100_000
    db.load(kdstore.Batch(np.arange(count)[:, None], labels=np.arange(count)))

    def peak_of_adding(label):
        tracemalloc.start()
        try:
            with db.transaction() as tx:
                assert tx.get([7, tx.insert([-1], labels=label)]).labels == [7, label]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert min(map(peak_of_adding, range(-5, 0))) < 4 * count


def test_new_labels_are_read_back_before_and_after_their_commit(new_store):
    db, labels = new_store(1, page_entries=None), [f"n{i}" for i in range(1000)]
    for start, stop in (0, 255), (255, 256), (256, 257), (257, 1000):
        with db.transaction() as tx:
            tx.insert(np.zeros((stop - start, 1)), labels=labels[start:stop])
            for ids in [start], [stop - 1, 0], range(stop * 2 // 3, stop - 2), range(stop):
                assert tx.get(ids).labels == [labels[i] for i in ids]
        assert db.get(range(stop)).labels == labels[:stop]


@pytest.mark.parametrize("way", ["in place", "by a rewrite", "in a transaction"])
def test_boxes_that_overlap_cost_no_more_than_their_union(new_store, way):
    random = np.random.default_rng(4)
    db = new_store(3, page_entries=None, memory="256KiB" if way == "by a rewrite" else "512MiB")
    points, los = random.random((20_000, 3)), random.random((3000, 3)) * 0.4
    los[::50, 0], survives = -np.inf, np.ones(len(points), bool)
    his = np.maximum(los, 0) + 0.5
    for lo, hi in zip(los, his, strict=True):
        survives[survives] = ((points[survives] < lo) | (points[survives] > hi)).any(axis=1)
    db.load(points)
    list(db.iter_box(los[0], his[0])), db.delete_box([2, 2, 2], [3, 3, 3])  # so that nothing compiles below
    before = os.listdir(db.path)
    with db.transaction() if way == "in a transaction" else contextlib.nullcontext(db) as target:
        tracemalloc.start()
        try:
            assert target.delete_box(los, his) == len(points) - survives.sum()
            assert tracemalloc.get_traced_memory()[1] < 30 << 20, "the boxes have 7 million hits between them"
        finally:
            tracemalloc.stop()
    assert (os.listdir(db.path) != before) == (way == "by a rewrite")
    assert np.array_equal(db.get(range(20_000), missing="skip").ids, np.flatnonzero(survives))


@pytest.mark.parametrize("dtype", ["float64", "float32", "uint8"])
@pytest.mark.parametrize("count", [1, 2, 3, 17, 500])
def test_a_set_of_boxes_holds_what_any_of_them_holds(dtype, count):
    random = np.random.default_rng(count)
    points, los = random.integers(0, 30, (2000, 3)).astype(dtype), random.integers(0, 25, (count, 3)).astype(float)
    his = los + random.integers(0, 6, (count, 3))
    expected = ((los[:, None] <= points) & (points <= his[:, None])).all(axis=2).any(axis=0)
    assert np.array_equal(BoxUnion(los, his).holds_points(Space.of(3, points.dtype), points), expected)


def test_a_frame_is_loaded_a_part_at_a_time(new_store):
    frame = pd.DataFrame({"x": np.arange(400_000), "y": np.random.default_rng(5).random(400_000)})
    array, peaks = np.ascontiguousarray(frame), []
    for source in array[:100_000], array, frame:  # the first load compiles
        db = new_store(page_entries=None, memory="2MiB")
        tracemalloc.start()
        try:
            assert db.load(source) == len(source)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < peaks[1] + array.nbytes / 2


def test_one_long_region_lets_python_run(new_store, monkeypatch):
    """Only between a kernel's calls is Ctrl-C heard."""
    db, random, pauses = new_store(dim=3, page_entries=None), np.random.default_rng(6), []
    points = random.random((200_000, 3))
    db.load(points)
    # Slabs across every axis, so that their tree prunes little.
    middles = random.random(6000)
    lo, hi = np.full((6000, 3), -1.0), np.full((6000, 3), 2.0)
    lo[np.arange(6000), np.arange(6000) % 3], hi[np.arange(6000), np.arange(6000) % 3] = middles, middles + 1e-6
    ordered = [np.sort(middles[axis::3]) for axis in range(3)]
    below = np.column_stack(
        [edges[edges.searchsorted(x, "right") - 1] for edges, x in zip(ordered, points.T, strict=True)]
    )
    expected = np.flatnonzero(((below <= points) & (points <= below + 1e-6)).any(axis=1) | (points[:, 0] <= 0.1))
    # With so much overlap, the boxes are searched as one region.
    lo, hi = np.vstack(([[0, 0, 0]] * 11, lo)), np.vstack(([[0.1, 1, 1]] * 11, hi))

    def noting(*arguments):
        pauses.append((position := find_in_regions(*arguments)) == 0)
        return position

    monkeypatch.setattr(in_region, "find_in_regions", noting)
    assert db.delete_box(lo, hi) == len(expected) > 0
    assert len(db.get(expected, missing="skip")) == 0
    assert any(pauses)
