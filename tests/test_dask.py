"""Dask queries and loads give what the store's own calls give, on a cluster of processes."""

import os
import weakref

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import kdstore
import kdstore.dask as kd
from kdstore.inputs import frames

rng = np.random.default_rng(0)
POINTS, QUERIES = rng.random((3000, 3)), rng.random((200, 3))
LABELS = rng.integers(0, 4, len(POINTS))
# Uneven, with an empty block, a block of one row, and rows cut in two.
X = da.from_array(QUERIES, chunks=((120, 0, 1, 79), (2, 1)))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
    }
    folder = tmp_path_factory.mktemp("dask")
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=True, local_directory=folder, **local) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


@pytest.fixture
def empty(new_store):
    return new_store(dim=3, page_entries=None, memory="4MiB")


@pytest.fixture
def db(empty):
    empty.load(kdstore.Batch(POINTS, labels=LABELS))
    return empty


def assert_same(lazy, expected):
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(lazy.compute(), expected, strict=True)


def test_queries_on_worker_processes_equal_local_ones(client, db):
    assert os.getpid() not in client.run(os.getpid).values()
    options = {"max_distance": 0.1, "labels": [1, 2], "exclude": range(500)}
    for lazy, expected in zip(kd.nearest(db, X, 4, **options), db.nearest(QUERIES, 4, **options), strict=True):
        assert_same(lazy, expected)
    radii = rng.random(len(QUERIES)) / 5
    assert_same(kd.count_within(db, X, 0.1), db.count_within(QUERIES, 0.1))
    assert_same(kd.count_within(db, X, da.from_array(radii, 33)), db.count_within(QUERIES, radii))
    assert_same(kd.count_box(db, X, X.rechunk(50) + 0.2), db.count_box(QUERIES, QUERIES + 0.2))
    assert_same(kd.classify(db, X, 7, weights="distance"), db.classify(QUERIES, 7, weights="distance"))


def test_a_store_can_be_passed_to_a_task_of_ones_own(client, db):
    groups = dask.delayed(kdstore.Store.within)(db, QUERIES, 0.1, sort=True).compute()
    np.testing.assert_array_equal(groups.ids, db.within(QUERIES, 0.1, sort=True).ids)


def test_a_repeated_query_sees_new_commits(client, db):
    before = kd.nearest(db, X).ids.persist()
    before.compute()
    added = db.insert(QUERIES)
    assert_same(kd.nearest(db, X).ids, added[:, None])


def test_text_labels_unknown_block_sizes_and_a_closed_handle(empty):
    with kdstore.open(empty.path) as db:
        db.insert(POINTS, labels=LABELS.astype(str))
        lazy = kd.classify(db, X[X[:, 0] > 0.5])
    np.testing.assert_array_equal(lazy.compute(), empty.classify(QUERIES[QUERIES[:, 0] > 0.5]), strict=True)


def test_errors_come_back_from_workers(client, db, tmp_path):
    with pytest.raises(kdstore.InvalidInputError, match="row 0, column 0 is nan"):
        kd.nearest(db, X[:120] * np.nan).ids.compute()
    with kdstore.open(tmp_path / "moved.kd", dim=3) as moved:
        lazy = kd.nearest(moved, X).ids
    os.rename(moved.path, tmp_path / "elsewhere.kd")
    with pytest.raises(kdstore.StoreNotFoundError, match=r"moved\.kd"):
        lazy.compute()


FRAME = dd.from_pandas(pd.DataFrame(POINTS, columns=list("xyz")), npartitions=3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db: kd.nearest(db, QUERIES), "must be a Dask array"),
        (lambda db: kd.nearest(db, X[:, :2]), r"shape \(n, 3\)"),
        (lambda db: kd.nearest(db, X, k=0), "k must be"),
        (lambda db: kd.nearest(db.path, X), "kdstore.open"),
        (lambda db: kd.count_within(db, X, -1), "radius must be"),
        (lambda db: kd.count_within(db, X, [1, 2]), "200 rows"),
        (lambda db: kd.load(db, X[X[:, 0] > 0], ids=np.arange(200)), "compute_chunk_sizes"),
        (lambda db: kd.load(db, X, coords=["x", "y", "z"]), "dataframe"),
        (lambda db: kd.load(db, X, blocks_at_once=0), "blocks_at_once"),
        (lambda db: kd.load(db, FRAME[["x", "y"]]), "has 3 axes"),
        (lambda db: kd.load(db, FRAME, coords=["x", "y"]), "has 3 axes"),
        (lambda db: kd.load(db, FRAME, id="x", ids="x"), "id or ids, not both"),
        (lambda db: kd.load(db, FRAME, fields={"size": 1}), "fields is for an array"),
        (lambda db: kd.load(db, X, id="key"), "dataframe"),
        (lambda db: kd.load(db, X, ids=[1, 2]), "200 rows"),
        (lambda db: kd.load(db, X, fields={"size": X[:, 0]}), "'size' is not a field"),
        (lambda db: kd.nearest(db, X, where=("size", ">", 1)), "'size' is not a field"),
        (lambda db: kd.nearest(db, X, exclude_each=[1, 2]), "each of 200 queries"),
        (lambda db: kd.nearest(db, X, exclude_each=X), "200 rows"),
        (lambda db: kd.nearest(db, X, exclude_each=[1] * 199 + ["a"]), "id in row 199"),
        (lambda db: kd.nearest(db, X[X[:, 0] > 0], exclude_each=np.arange(200)), "compute_chunk_sizes"),
        (lambda db: kd.load(db, FRAME, coords=["x", "y", "z"], labels="kind"), "'kind', but the table has no such"),
    ],
)
def test_mistakes_are_refused_before_anything_is_computed(empty, call, message):
    with dask.config.set(scheduler=pytest.fail), pytest.raises(kdstore.InvalidInputError, match=message):
        call(empty)


def test_an_array_loads_with_its_columns(client, empty):
    ids, payloads = np.arange(len(POINTS))[::-1] * 7, [[row, "a"] for row in range(len(POINTS))]
    source = da.from_array(POINTS, chunks=(450, 2))
    assert kd.load(empty, source, ids=da.from_array(ids, 1000), labels=LABELS, payloads=payloads) == len(POINTS)
    records = empty.get(ids)
    np.testing.assert_array_equal(records.points, POINTS)
    assert (records.labels, records.payloads) == (LABELS.tolist(), payloads)


def test_a_dataframe_loads_by_column_names(client, empty):
    frame = pd.DataFrame(
        {
            "z": [3, 6, 9],
            "y": [2.0, 5.0, 8.0],
            "x": pd.array([1, 4, 7], "Float64"),
            "key": [2**53 + 1, 5, 0],
            "kind": pd.array([4, None, 6], "Int64"),
            "name": ["a", "b", None],
            "size": [1, 2, 3],
        }
    )
    source = dd.from_pandas(frame, npartitions=2)
    assert kd.load(empty, source, coords=["x", "y", "z"], ids="key", labels="kind", payloads=["name", "size"]) == 3
    records = empty.get(frame["key"])
    assert (records.points.tolist(), records.labels) == ([[1, 2, 3], [4, 5, 6], [7, 8, 9]], [4, None, 6])
    assert records.payloads == [{"name": "a", "size": 1}, {"name": "b", "size": 2}, {"name": None, "size": 3}]


def test_a_late_failure_loads_nothing(client, db):
    def lose(block):
        raise ConnectionError("the source went away")

    good = da.random.default_rng(0).random((40_000, 3), chunks=(10_000, 3))
    with pytest.raises(ConnectionError, match="went away"):
        kd.load(db, da.concatenate([good, X.map_blocks(lose, meta=QUERIES[:0])]))
    with pytest.raises(kdstore.InvalidInputError, match="row 40000"):
        kd.load(db, da.concatenate([good, X * np.nan]))
    assert len(db) == len(POINTS)


def test_a_load_holds_few_blocks_and_keeps_their_order(empty):
    blocks, held = [], []

    def make(number):
        block = np.random.default_rng(number).random((5000, 3))
        block[:, 0] = number
        blocks.append(weakref.ref(block))
        held.append(sum(ref() is not None for ref in blocks))
        return block

    source = da.concatenate([da.from_delayed(dask.delayed(make)(number), (5000, 3), float) for number in range(30)])
    with dask.config.set(scheduler="synchronous"):
        assert kd.load(empty, source, labels="bulk", blocks_at_once=2) == 150_000
    assert len(held) == 30
    assert max(held) <= 6
    firsts = empty.get(np.arange(30) * 5000)
    assert (firsts.points[:, 0].tolist(), set(firsts.labels)) == (list(range(30)), {"bulk"})


def test_errors_count_rows_over_the_whole_collection(db):
    bad = QUERIES.copy()
    bad[150, 1] = np.nan
    x = da.from_array(bad, X.chunks)
    frame = dd.from_pandas(pd.DataFrame(bad, columns=list("xyz")), npartitions=3)
    for call in (
        kd.nearest(db, x).ids.compute,
        kd.classify(db, x).compute,
        kd.count_within(db, X, x[:, 1]).compute,
        kd.count_box(db, X, x).compute,
        lambda: kd.load(db, x),
        lambda: kd.load(db, frame, coords=list("xyz")),
        lambda: kd.load(db, X, ids=[*range(5000, 5150), -5, *range(6000, 6049)]),
        lambda: kd.load(db, X, labels=[1] * 150 + ["a"] * 50),
        lambda: kd.load(db, X, payloads=[1] * 150 + [{1}] * 50),
    ):
        with pytest.raises(kdstore.InvalidInputError, match=r"in row 150\b"):
            call()
    with pytest.raises(kdstore.InvalidInputError, match="in row 29 of block 3,"):
        kd.nearest(db, x[x[:, 0] >= 0]).ids.compute()


def test_a_geo_store_takes_coords_by_their_names(new_store):
    db = new_store(metric="geo", dim=2)
    frame = dd.from_dict({"stop_lon": [10.0], "stop_lat": [50.0], "x": [1], "y": [2]}, npartitions=1)
    kd.load(db, frame, coords=["stop_lon", "stop_lat"])
    assert db.get(0).points.tolist() == [[50, 10]]
    with pytest.raises(kdstore.InvalidInputError, match="latitude first"):
        kd.load(db, frame, coords=["x", "y"])


def test_a_filter_that_is_an_iterator_serves_every_block(db):
    assert_same(kd.nearest(db, X, exclude=iter(range(1500))).ids, db.nearest(QUERIES, exclude=range(1500)).ids)


def test_a_masked_radius_is_refused(db):
    radii = np.ma.masked_array(np.ones(len(QUERIES)), np.arange(len(QUERIES)) == 150)
    with pytest.raises(kdstore.InvalidInputError, match="row 150 is 'masked'"):
        kd.count_within(db, X, radii).compute()


FIELDS = {"seats": "int64", "speed": "float32", "kind": "category", "seen": "datetime64[s]", "x": "bool"}
# Their sorted order is not their order of insertion, and NumPy's own strings would lose the last character of some.
NAMES = np.array([f"é{row * 7 % len(POINTS)}" + "\0" * (row % 2) for row in range(len(POINTS))], object)
VANS = pd.DataFrame(POINTS, columns=list("xyz")).assign(
    plate=NAMES,
    depot=np.where(LABELS == 0, np.nan, LABELS),
    seats=pd.array([None if row % 9 == 0 else 2**53 + row % 5 for row in range(len(POINTS))], "Int64"),
    speed=np.where(POINTS[:, 0] < 0.1, np.nan, POINTS[:, 1]),
    kind=pd.Categorical(np.array(["van", "bus", None])[np.arange(len(POINTS)) % 3]),
    seen=pd.date_range("2024-03-30", periods=len(POINTS), freq="min", tz="Europe/Paris"),
    x_field=POINTS[:, 2] > 0.5,
    note=[f"note {row}" for row in range(len(POINTS))],
)
WHERE = [[("seats", ">", 2**53 + 2), ("kind", "in", ["van"])], [("speed", "is", None)]]


@pytest.fixture
def new_fleet(new_store):
    return lambda: new_store(dim=3, page_entries=None, fields=FIELDS, id_type="str")


@pytest.fixture
def fleet(new_fleet):
    (db := new_fleet()).load(VANS, id="plate", label="depot")
    return db


def assert_same_records(db, expected):
    assert len(db) == len(expected)
    pd.testing.assert_frame_equal(db.get(NAMES).to_pandas(), expected.get(NAMES).to_pandas())


def test_string_ids_and_filters_on_worker_processes_equal_local_ones(client, fleet):
    options = {"where": WHERE, "exclude": NAMES[:500]}
    expected = fleet.nearest(QUERIES, 4, max_distance=0.1, **options)
    assert {type(id) for id in expected.ids.flat} == {str, type(None)}
    for lazy, local in zip(kd.nearest(fleet, X, 4, max_distance=0.1, **options), expected, strict=True):
        assert_same(lazy, local)
    assert_same(kd.classify(fleet, X, **options), fleet.classify(QUERIES, **options))
    assert_same(kd.count_within(fleet, X, 0.2, **options), fleet.count_within(QUERIES, 0.2, **options))
    assert_same(kd.count_box(fleet, X, X + 0.3, **options), fleet.count_box(QUERIES, QUERIES + 0.3, **options))
    assert_same(kd.nearest(fleet, X, among=NAMES[:9]).ids, fleet.nearest(QUERIES, among=NAMES[:9]).ids)


def test_records_and_joins_come_back_from_tasks_of_ones_own(client, fleet):
    batch = dask.delayed(kdstore.Store.get)(fleet, kd.nearest(fleet, X, 2, max_distance=0.04).ids, missing="fill")
    expected = fleet.get(fleet.nearest(QUERIES, 2, max_distance=0.04).ids, missing="fill")
    pd.testing.assert_frame_equal(batch.compute().to_pandas(), expected.to_pandas())
    joined = FRAME.map_partitions(lambda part: fleet.join(part, where=WHERE).to_pandas()[["id", "distance"]])
    assert joined.compute()["id"].tolist() == fleet.nearest(POINTS, where=WHERE).ids.ravel().tolist()


@pytest.mark.parametrize("store", ["db", "fleet"])
def test_exclude_each_is_cut_with_the_queries(request, store):
    db = request.getfixturevalue(store)
    # Some are padding.
    ids = db.nearest(QUERIES, max_distance=0.05).ids
    expected, flat = db.nearest(QUERIES, 2, exclude_each=ids).ids, ids.ravel()
    assert not (expected == ids).any()
    series, lazy = pd.Series(flat), kd.nearest(db, X, max_distance=0.05).ids
    for form in (ids, list(flat), iter(flat), series, dd.from_pandas(series, 3), da.from_array(flat, 33), lazy):
        assert_same(kd.nearest(db, X, 2, exclude_each=form).ids, expected)
    assert_same(kd.nearest(db, X, exclude_each=expected[0, 0]).ids, db.nearest(QUERIES, exclude=expected[0, 0]).ids)


def test_the_values_of_a_where_filter_serve_every_block(fleet):
    expected = fleet.nearest(QUERIES, where=("kind", "in", ["bus"])).ids
    for values in ((kind for kind in ["bus"]), {"bus": 1}.keys()):
        assert_same(kd.nearest(fleet, X, where=[[("kind", "in", values)]]).ids, expected)


@pytest.mark.parametrize("payload", ["note", ["note", "seats"]])
def test_a_dataframe_loads_as_it_does_in_the_store(client, new_fleet, payload):
    db, expected, roles = new_fleet(), new_fleet(), {"id": "plate", "label": "depot", "payload": payload}
    source = dd.from_pandas(VANS, npartitions=5)
    # One partition is left empty.
    assert kd.load(db, dd.concat([source.partitions[0].query("x < 0"), source]), **roles) == len(VANS)
    expected.load(VANS, **roles)
    assert_same_records(db, expected)
    records = db.get(NAMES)
    assert records.labels == [label or None for label in LABELS.tolist()]
    assert records.fields["seats"][:2].tolist() == [None, 2**53 + 1]
    assert records.fields["x"].tolist() == VANS["x_field"].tolist()


def test_a_load_reads_only_the_columns_that_it_uses_and_fills_a_new_field(empty, monkeypatch):
    with kdstore.open(empty.path) as other:
        other.alter(add={"speed": "float64"})
    seen, batches_of = [], frames.batches_of
    monkeypatch.setattr(frames, "batches_of", lambda frame, *rest: seen.append(frame.names) or batches_of(frame, *rest))
    kd.load(empty, dd.from_pandas(VANS, npartitions=2), payloads="speed")
    assert seen[1:] == [["x", "y", "z", "speed"]] * 2
    records = empty.get(np.arange(len(VANS)))
    np.testing.assert_array_equal(records.fields["speed"], VANS["speed"])
    assert records.payloads == [{"speed": None if np.isnan(speed) else speed} for speed in VANS["speed"]]


@pytest.mark.parametrize("ids", [list(NAMES), VANS["plate"], da.from_array(NAMES, 700)], ids=lambda x: type(x).__name__)
def test_an_array_loads_with_string_ids_and_fields(client, new_fleet, ids):
    db, expected = new_fleet(), new_fleet()
    fields = {name: VANS[name] for name in ("seats", "speed", "kind", "seen")} | {"x": True}
    lazy = {"speed": da.from_array(VANS["speed"].to_numpy(), 1000), "seen": dd.from_pandas(VANS["seen"], 2)}
    kd.load(db, da.from_array(POINTS, (450, 2)), ids=ids, labels=VANS["depot"], fields=fields | lazy)
    expected.load(kdstore.Batch(POINTS, NAMES, VANS["depot"], fields=fields))
    assert_same_records(db, expected)


def test_a_bad_record_in_a_late_partition_loads_nothing(new_fleet):
    db = new_fleet()
    for column, value, error, message in [
        ("plate", None, kdstore.InvalidInputError, r"id in row 2500\b"),
        ("plate", NAMES[0], kdstore.DuplicateIdError, "é0"),
        ("speed", 1e300, kdstore.InvalidInputError, r"'speed' in row 2500\b"),
    ]:
        bad = VANS.copy()
        bad.loc[2500, column] = value
        with pytest.raises(error, match=message):
            kd.load(db, dd.from_pandas(bad, npartitions=4), id="plate")
    with pytest.raises(kdstore.InvalidInputError, match="give each record an id"):
        kd.load(db, FRAME)
    assert len(db) == 0
