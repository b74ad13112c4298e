"""A caller's other threads may refill an argument during a call. The call works on what it first read."""

import numpy as np
import pytest
from model import Model, filled

from kdstore import Batch, InvalidInputError
from kdstore.pages.reader import Reader

COUNT = 300


@pytest.fixture
def refilled(monkeypatch):
    """Gives copies of arrays, which are overwritten when a call first turns to the store's pages."""
    lent, aim = [], Reader.aim

    def refill_and_aim(reader):
        while lent:
            array = lent.pop()
            array[...] = array[0]
        aim(reader)

    def lend(*arrays):
        lent.extend(copies := [np.array(array) for array in arrays])
        return copies

    monkeypatch.setattr(Reader, "aim", refill_and_aim)
    yield lend
    assert not lent, "nothing was refilled"


@pytest.fixture(params=["euclidean", "geo"])
def stocked(request, new_store):
    db, random = new_store(metric=request.param, page_entries=16), np.random.default_rng(0)
    return db, filled(db, random.random((COUNT, 2))), random.random((COUNT, 2))


@pytest.mark.parametrize(
    "write",
    [
        lambda store, points, ids: store.insert(points, ids, labels=ids, payloads=ids),
        lambda store, points, ids: store.upsert(points, ids, labels=ids),
        lambda store, points, ids: (
            store.insert(points, ids) if isinstance(store, Model) else store.load(Batch(points, ids))
        ),
    ],
    ids=["insert", "upsert", "load"],
)
def test_writes_of_points(stocked, refilled, write):
    (db, model, points), ids = stocked, np.arange(COUNT, 2 * COUNT)
    write(model, points, ids)
    write(db, *refilled(points, ids))
    model.assert_matches(db)


def test_other_writes(stocked, refilled):
    (db, model, points), ids = stocked, np.arange(0, COUNT, 2)
    db.update(*refilled(ids), labels=ids)
    model.update(ids, labels=ids)
    assert db.delete(*refilled(ids[::2])) == model.delete(ids[::2])
    assert db.delete_box(*refilled(points, points + 0.05)) == model.delete_box(points, points + 0.05)
    model.assert_matches(db)


@pytest.mark.parametrize(
    "read",
    [
        lambda db, x, hi, radii, ids: db.nearest(x, 3, among=ids, exclude=ids[::3]).ids,
        lambda db, x, hi, radii, ids: db.within(x, radii, sort=True).ids,
        lambda db, x, hi, radii, ids: db.count_within(x, radii),
        lambda db, x, hi, radii, ids: db.box(x, hi).ids,
        lambda db, x, hi, radii, ids: db.count_box(x, hi),
        lambda db, x, hi, radii, ids: db.get(ids).ids,
    ],
    ids=["nearest", "within", "count_within", "box", "count_box", "get"],
)
def test_reads(stocked, refilled, read):
    db, _, x = stocked
    arguments = x, x + 0.1, x[:, 0] * (10_000 if db.metric == "geo" else 0.1), np.arange(0, COUNT, 2)
    expected = read(db, *arguments)
    assert np.array_equal(read(db, *refilled(*arguments)), expected)


def test_a_load_that_rewrites_keeps_each_part_as_it_was_read(new_store):
    db, points = new_store(page_entries=64, memory="1MiB"), np.random.default_rng(1).random((20_000, 2))
    given = points.copy()

    def spoil(progress):
        given[: progress.done] = np.nan

    db.load(given, progress=spoil)
    assert np.array_equal(db.get(range(20_000)).points, points)


@pytest.mark.parametrize("name", ["labels", "payloads"])
def test_a_list_that_shrinks_once_its_length_is_checked(new_store, name):
    class Shrinking(list):
        def __len__(self):
            length = super().__len__()
            del self[1:]
            return length

    db = new_store()
    with pytest.raises(InvalidInputError, match=f"300 rows, but 1 {name}"):
        db.insert(np.zeros((COUNT, 2)), **{name: Shrinking(range(COUNT))})
    assert len(db) == 0


def test_a_source_that_shrinks_during_a_load(new_store):
    db, points = new_store(page_entries=64, memory="64KiB"), np.zeros((3000, 2))
    with pytest.raises(InvalidInputError, match="had 3000 rows, but lost some"):
        db.load(Batch(points, payloads=range(3000)), progress=lambda _: points.resize((2000, 2), refcheck=False))
    assert len(db) == 0
