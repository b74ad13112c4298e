"""Bad input is refused with its row and value, and changes nothing. Odd but good input is accepted."""

import collections
import contextlib
import decimal
import fractions
import itertools
import math
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from model import Model, filled
from scipy import sparse

import kdstore
from kdstore import Batch, InvalidInputError, formats
from kdstore.inputs import packing
from kdstore.sklearn import KNeighborsClassifier, KNeighborsTransformer

POINTS = [[0, 0], [1, 1], [2, 2]]

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def db(new_store):
    """A store that must be unchanged when the test ends."""
    db = new_store()
    model = filled(db, POINTS, labels=["a", "b", None], payloads=[1, None, "c"])
    before = db.info()
    yield db
    assert db.info() == before
    model.assert_matches(db)


def refused(message):
    return pytest.raises(InvalidInputError, match=message)


def writes_of(db, points=POINTS, ids=(0, 1, 2), **columns):
    return [
        lambda: db.insert(points, ids, **columns),
        lambda: db.upsert(points, ids, **columns),
        lambda: db.load(Batch(points, ids, **columns)),
    ]


def searches_of(db):
    return [
        db.nearest,
        db.find,
        db.classify,
        lambda x, **options: db.nearest(x, 20, max_checks=5, **options),
        lambda x, **options: db.within(x, 1, **options),
        lambda x, **options: db.count_within(x, 1, **options),
    ]


def test_errors_have_the_stated_ancestry():
    builtins = {"InvalidInput": ValueError, "MissingId": KeyError, "Storage": OSError}
    for name in *builtins, "DuplicateId", "StoreNotFound", "ReadOnly", "Busy", "CorruptStore":
        assert {kdstore.Error, builtins.get(name, Exception)} <= {*getattr(kdstore, f"{name}Error").__mro__}


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (math.nan, "nan"),
        (math.inf, "inf"),
        (-math.inf, "-inf"),
        (None, "None"),
        ("1.5", "'1.5'"),
        (b"1", "b'1'"),
        (1j, "1j"),
        (10**400, "1000"),
        ([1], r"\[1\]"),
    ],
    ids=lambda value: repr(value)[:8],
)
def test_a_bad_coordinate_in_a_middle_row(db, value, shown):
    for points in [[0, 0], [1, value], [2, 2]], ((0, 0), (1, value), (2, 2)):
        for call in *writes_of(db, points), *(lambda f=f, x=points: f(x) for f in searches_of(db)):
            with refused(f"row 1, column 1 is {shown}"):
                call()
    for call in *searches_of(db), db.iter_nearest, db.insert:
        with refused(f"is {shown}"):
            call([1, value])


@pytest.mark.parametrize("workers", [1, 2])
def test_a_bad_query_in_a_large_batch_names_the_first_such_row(new_store, workers):
    db, queries = new_store(), np.random.default_rng(0).random((10_000, 2))
    queries[[4321, 9000], 0] = math.nan
    for _ in "empty", "filled":
        for call in *searches_of(db), lambda x, **options: db.box(x, x, **options):
            with refused("row 4321, column 0 is nan"):
                call(queries, workers=workers)
        db.insert(queries[:300])


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([1, 2, 3], r"shape \(2,\) or \(n, 2\), not \(3,\)"),
        (np.zeros((2, 3)), r"not \(2, 3\)"),
        (np.zeros((0, 3)), r"not \(0, 3\)"),
        (np.zeros((3, 1, 2)), r"not \(3, 1, 2\)"),
        ([[0, 0], [1], [2, 2]], r"row 1 is \[1\]"),
        ([[0, 0], 1, [2, 2]], "row 1 is 1"),
        (np.ma.array(POINTS, mask=[[0, 0], [0, 1], [0, 0]]), "row 1, column 1 is 'masked'"),
        (np.array(POINTS, "datetime64[ns]"), "row 0, column 0 .* not a number"),
        (np.array(POINTS, complex), "row 0, column 0 .* not a number"),
        (pd.DataFrame({"x": [0, 1, 2], "y": pd.array([0, None, 2], "Int64")}), "row 1, column 1 is (<NA>|nan)"),
        (5, r"not \(\)"),
    ],
)
def test_points_of_the_wrong_shape_or_kind(db, points, message):
    for call in *writes_of(db, points), *(lambda f=f: f(points) for f in searches_of(db)):
        with refused(message):
            call()


@pytest.mark.parametrize("value", [256, -1, 0.5, 255.00001])
def test_uint8_refuses_what_it_cannot_hold(new_store, value):
    db = new_store(dtype="uint8")
    for write in writes_of(db, [[0, 0], [255.0, value], [2, 2]]):
        with refused(f"row 1, column 1 is {value}"):
            write()
    assert len(db) == 0


@pytest.mark.parametrize("value", [1.5, -2, 2**63, 2**64, 2.0**53, math.nan, None, "1", True])
def test_a_bad_id(db, value):
    ids = [0, value, 2]
    others = db.get, db.delete, db.update, lambda x: db.nearest([0, 0], among=x), lambda x: db.iter_box(exclude=x)
    for call in *writes_of(db, ids=ids), *(lambda f=f: f(ids) for f in others):
        with refused(f"id in row 1 is {value!r}: "):
            call()


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([0, -1, 2], "row 1 is -1"),
        (np.array([0, 2**63, 2], np.uint64), f"row 1 is {2**63}"),
        (np.array([True, False, True]), "row 0 is True"),
        (np.array([0, 1, 2], "datetime64[ns]"), "row 0"),
        (np.array([0, 2**24 + 1, 2], np.float32), "row 1 is 16777216"),
        (np.ma.array([0, 1, 2], mask=[0, 1, 0]), "row 1 is 'masked'"),
        ({0, 1, 2}, "ids must be (in the order|a sequence)"),
        ([[0], [1], [2]], r"shape \(3, 1\)"),
    ],
)
def test_a_bad_column_of_ids(db, ids, message):
    for call in *writes_of(db, ids=ids, payloads=[1, 2, 3]), lambda: db.update(ids, payloads=[1, 2, 3]):
        with refused(message):
            call()


@pytest.mark.parametrize("value", [1, 1.5, True, b"a", 2**63, "é" * 128, "\ud800", ["a"], math.nan])
def test_a_bad_label(db, value):
    labels = ["a", value, "b"]
    for call in *writes_of(db, ids=[5, 6, 7], labels=labels), lambda: db.update([0, 1, 2], labels=labels):
        with refused("label in row 1 is"):
            call()
    with refused("label"):
        db.nearest([0, 0], labels=labels)


def test_labels_of_the_other_type_than_the_stores(db):
    for call in writes_of(db, ids=[5, 6, 7], labels=[None, 4, 5]):
        with refused("label in row 1 is 4: this store's labels are str"):
            call()


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def cyclic():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "make",
    [
        object,
        cyclic,
        lambda: {1, 2},
        lambda: 2**64,
        lambda: 10**5000,
        lambda: "\ud800",
        lambda: {(1, 2): 3},
        lambda: [np.zeros(2)],
        lambda: np.datetime64("2020"),
        lambda: bytes((16 << 20) + 100),
        lambda: nested(500),
        lambda: nested(100_000),
    ],
)
def test_a_payload_that_could_not_be_read_back(db, make):
    payloads = ["x" * 1000, make(), 2]
    for call in *writes_of(db, payloads=payloads), lambda: db.update([0, 1, 2], payloads=payloads):
        with refused("payload in row 1"):
            call()


@pytest.mark.parametrize("name", ["ids", "labels", "payloads"])
@pytest.mark.parametrize(
    "column",
    [[5, 6], [5, 6, 7, 8], pd.DataFrame({5: [5, 6, 7]}), pd.DataFrame(np.eye(3, dtype=int)), sparse.eye(3), {5: 5}],
    ids=["short", "long", "frame", "square frame", "sparse", "dict"],
)
def test_a_column_that_does_not_fit(db, name, column):
    for call in writes_of(db, **{"ids": [5, 6, 7], name: column}):
        with refused(name[:-1]):
            call()


@pytest.mark.parametrize("radius", [-1, math.nan, math.inf, "1", None, 1j, [1], True])
def test_a_bad_radius(db, radius):
    for call in db.within, db.count_within:
        with refused("radius in row 1"):
            call(POINTS, [1, radius, 1])
        for x in POINTS, [0.0, 0.0]:
            with refused("radius"):
                call(x, [[1]] if radius == [1] else radius)


def test_a_bad_box(db):
    for call in db.box, db.count_box, db.delete_box, db.iter_box:
        with refused(r"lo in row 0, column 1 is 3\.0: it is above hi"):
            call([0, 3], [2, 2])
        with refused("hi in row 0, column 0 is nan"):
            call([0, 0], [math.nan, 2])
        with refused("lo has 3 rows, but hi has 2"):
            call(POINTS, POINTS[:2])
    for call in lambda: db.iter_box(POINTS, POINTS), lambda: db.iter_nearest(POINTS):
        with refused("one (box|point)"):
            call()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("k", [0, -1, 1.5, "1", None, True, np.True_]),
        ("max_checks", [0, -1, 0.5]),
        ("max_distance", [-1, math.nan, "1", None, np.complex64(1), True]),
        ("workers", [0, -2, 1.5, None]),
    ],
)
def test_a_bad_option(db, name, values):
    for value in values:
        for x in POINTS, POINTS[0]:
            with refused(f"^{name} .*not "):
                db.nearest(x, **{name: value})


def test_a_bad_choice(db):
    with refused("'uniform' or 'distance', not 'rank'"):
        db.classify([0, 0], weights="rank")
    with refused("'raise' or 'skip' or 'fill', not 'ignore'"):
        db.get(0, missing="ignore")
    with refused("upsert needs ids"):
        db.upsert([0, 0], None)
    with refused("load takes an array"):
        db.load("points.csv")


def test_a_result_that_cannot_fit_in_memory_is_refused_early(new_store, monkeypatch):
    db = new_store(page_entries=None)
    db.load(np.zeros((20_000, 2)))
    with refused("iter_nearest"):
        db.nearest(POINTS, 10**15)
    monkeypatch.setattr(kdstore.machine, "memory_bytes", lambda: 100 << 20)
    with refused("iter_box, or count"):
        db.box(np.zeros((2000, 2)), [1, 1])
    assert db.count_box(np.zeros((2000, 2)), [1, 1]).sum() == 40_000_000


JUNK = [
    None,
    True,
    -1,
    2**63,
    10**5000,
    1.5,
    math.nan,
    1j,
    "",
    "a",
    b"a",
    object(),
    ...,
    int,
    {},
    {1: 2},
    {1},
    [],
    [[]],
]
JUNK += [[None], [[1], [2, 3]], [[[1], 2], [3, 4]], ["a", 1], [10**5000] * 2, [{}, {}], [np.array(1), np.ones((2, 2))]]
JUNK += [np.array(1), np.array("a"), np.ones(1), np.ones((2, 2, 2)), np.zeros(2, "i4,i4"), np.zeros((2, 2), "m8[s]")]
JUNK += [np.ma.masked, np.ma.masked_all(2, int), np.full(2, np.longdouble("1e4000")), sparse.eye(2), pd.NA, Batch(None)]
JUNK += [
    range(2**70),
    range(2**63, 2**63 + 2),
    np.zeros(2, "f8,M8[s]"),
    np.zeros(2, "f8,(2,)f8"),
    np.zeros((), "f8,f8"),
]
JUNK += [pd.Series([1, None]), pd.DataFrame(np.eye(2)), memoryview(b"abcd")[::2], decimal.Decimal("sNaN")]
FILTERS = {"labels": None, "among": None, "exclude": None}
COLUMNS = {"ids": [0, 1], "labels": None, "payloads": None}
BOX = {"lo": [0, 0], "hi": [1, 1]}
CALLS = {
    "nearest": {"x": POINTS, "k": 1, "max_distance": 1, "max_checks": None, "workers": 1, **FILTERS},
    "within": {"x": POINTS[:2], "radius": 1, "sort": True, "workers": 1},
    "count_box": BOX,
    "find": {"point": [0, 0]},
    "classify": {"x": [], "k": 1, "weights": "uniform"},
    "iter_nearest": {"x": [0, 0], **FILTERS},
    "iter_box": BOX,
    "get": {"ids": 0, "payloads": True, "missing": "skip"},
    "insert": {"points": POINTS[:2], **COLUMNS, "ids": None},
    "upsert": {"points": [0, 0], **COLUMNS, "ids": 0},
    "update": COLUMNS,
    "delete": {"ids": 9},
    "delete_box": {"lo": [1, 1], "hi": [9, 9]},
    "load": {"source": []},
}


@pytest.mark.parametrize("method", CALLS)
def test_no_foreign_exception_reaches_a_caller(new_store, method):
    db, escaped = new_store(), []
    db.insert(POINTS)
    for name in CALLS[method]:
        for place, value in enumerate(JUNK):
            try:
                with contextlib.suppress(kdstore.Error):
                    getattr(db, method)(**{**CALLS[method], name: value})
            except Exception as error:
                escaped.append(f"{name}=JUNK[{place}]: {error!r}")
    assert not escaped, "\n".join(escaped)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = {
    "plain": np.copy,
    "column slice": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "read-only": read_only,
    "unaligned": unaligned,
    "float16": lambda array: array.astype(np.float16),
    "uint8": lambda array: array.astype(np.uint8),
    "objects": lambda array: array.astype(object),
    "nothing masked": np.ma.array,
    "pandas": lambda array: (pd.DataFrame if array.ndim == 2 else pd.Series)(array, index=range(len(array), 0, -1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_array_layout_gives_the_same_answers_and_is_left_alone(new_store, layout):
    random, db, model = np.random.default_rng(1), new_store(), Model()
    points, ids, radii = random.integers(0, 30, (200, 2)).astype(float), random.permutation(200), np.arange(200.0) % 4
    given, given_ids, given_radii = map(LAYOUTS[layout], (points, ids, radii))
    column = ids if layout == "float16" else given_ids
    db.load(Batch(given, given_ids, column, column))
    assert db.delete(given_ids) == 200
    db.insert(given, given_ids, labels=column)
    db.upsert(given, given_ids, payloads=column)
    model.insert(points, ids, labels=ids.tolist(), payloads=ids.tolist())
    model.assert_matches(db)
    assert np.array_equal(db.get(given_ids).points, points)
    assert np.array_equal(db.nearest(given, 3, among=given_ids).ids, [model.nearest(x, 3)[1] for x in points])
    assert np.array_equal(db.count_within(given, given_radii), db.count_within(points, radii))
    assert db.count_box(given, given).tolist() == [len(model.find(x)) for x in points]
    assert db.count_box(given, given, exclude=given_ids).sum() == 0
    assert all(map(np.array_equal, (given, given_ids, given_radii), (points, ids, radii)))


def test_other_kinds_of_real_number_are_coordinates(new_store):
    db = new_store()
    db.insert([[decimal.Decimal("0.5"), fractions.Fraction(1, 4)], [True, 2**70]])
    assert db.get([0, 1]).points.tolist() == [[0.5, 0.25], [1, 2.0**70]]


def test_a_flag_or_a_callback_of_the_wrong_kind(db):
    for value in "no", None, 2, [False]:
        for x in POINTS, [0.0, 0.0]:
            with refused("sort must be True or False"):
                db.within(x, 1, sort=value)
        for call in db.get, db.iter_box:
            with refused("payloads must be True or False"):
                call([0, 0], payloads=value)
    assert db.get(0, payloads=np.False_).payloads == db.get(0, payloads=0).payloads == [None]
    with refused("progress must be a function"):
        db.load(POINTS, progress=True)


@pytest.mark.parametrize("name", ["among", "exclude"])
def test_a_filter_with_a_row_for_each_query(db, name):
    for call in searches_of(db):
        for x in POINTS[:2], [0.0, 0.0]:
            with refused(rf"{name} has shape \(2, 1\), but one set of ids serves every query"):
                call(x, **{name: [[0], [1]]})
    assert db.nearest([0, 0], **{name: [[0, 1]]}).ids == db.nearest([0, 0], **{name: [0, 1]}).ids


def test_a_whole_result_is_not_ids(db):
    for result in db.nearest([2, 2]), db.within(POINTS[1:], 0):
        for call in db.delete, db.get, lambda ids: db.nearest([0, 0], exclude=ids):
            with refused(r"give its \.ids"):
                call(result)


class Quantity(np.ndarray):
    """Like astropy's, it turns into bare numbers without a word."""

    unit = "rad"


class Measure:
    """Like Pint's quantities, which are not arrays."""

    units = "rad"

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)

    def __float__(self):
        return float(self.values)


IN_RADIANS = [lambda values: np.array(values, float).view(Quantity), Measure]


@pytest.mark.parametrize("in_radians", IN_RADIANS)
def test_numbers_with_a_unit(db, in_radians):
    rows, one = [in_radians(point) for point in POINTS], in_radians(1)
    for points in in_radians(POINTS), rows, [[one, one]] * 3:
        searches = *searches_of(db), lambda x: db.delete_box(x, [9, 9])
        for call in *writes_of(db, points), *(lambda f=f, x=points: f(x) for f in searches):
            with refused("has the unit rad"):
                call()
    for call in (
        lambda: db.nearest(rows[0]),
        lambda: db.nearest([one, one]),
        lambda: db.nearest([0.0, 0.0], max_distance=one),
        lambda: db.within([0.0, 0.0], one),
        lambda: db.count_within(POINTS, in_radians([1, 1, 1])),
    ):
        with refused("has the unit rad"):
            call()


@pytest.mark.parametrize("in_radians", IN_RADIANS)
def test_estimators_refuse_numbers_with_a_unit(db, tmp_path, in_radians):
    new = [kind(n_neighbors=1, directory=tmp_path) for kind in (KNeighborsClassifier, KNeighborsTransformer)]
    borrowed = KNeighborsClassifier.from_store(db, n_neighbors=1)
    for points in in_radians([[1, 1]]), [in_radians([1, 1])], [[in_radians(1)] * 2]:
        for call in *(model.fit for model in new), borrowed.partial_fit, borrowed.score:
            with refused("X has the unit rad"):
                call(points, ["a"])


def test_a_masked_value_in_a_list_of_rows(db):
    with refused("row 1, column 1 is 'masked'"):
        db.insert(list(np.ma.array(POINTS, mask=[[0, 0], [0, 1], [0, 0]])))


def named_rows(frame):
    return list(frame.itertuples(index=False))


TABLES = {
    "pandas": lambda frame: frame,
    "pandas index": pd.MultiIndex.from_frame,
    "arrow table": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "arrow batch": lambda frame: pa.RecordBatch.from_pandas(frame, preserve_index=False),
    "structured": lambda frame: frame.to_records(index=False),
    "named tuples": named_rows,
    "series": lambda frame: [row for _, row in frame.iterrows()],
}
ROWS = {
    "series": lambda frame: frame.iloc[0],
    "record": lambda frame: frame.to_records(index=False)[0],
    "named tuple": lambda frame: named_rows(frame)[0],
}


@pytest.mark.parametrize("names", [["lon", "lat"], ["lat", "lon"]])
@pytest.mark.parametrize("kind", TABLES)
def test_named_columns_go_to_their_axes(new_store, kind, names):
    points = np.random.default_rng(2).uniform(0, 80, (400, 2))
    given = TABLES[kind](pd.DataFrame(points, np.arange(400.0)[::-1], ["lat", "lon"])[names])
    db, ids = new_store(metric="geo", page_entries=None, memory="64KiB"), list(range(400))
    assert db.load(given) == 400
    assert (
        db.nearest(given).ids[:, 0].tolist() == db.find(given).ids.tolist() == db.box(given, given).ids.tolist() == ids
    )
    db.insert(given)
    assert np.array_equal(db.get(range(800)).points, np.tile(points, (2, 1)))
    assert db.delete_box(given, given) == 800


@pytest.mark.parametrize("kind", ["series", "named tuple"])
def test_a_named_row_among_plain_ones_goes_to_its_axes(new_store, kind):
    db, named = new_store(metric="geo"), ROWS[kind](pd.DataFrame({"lon": [10.0], "lat": [50.0]}))
    rows = [(50.0, 10.0), named, [50.0, 10.0]]
    assert db.get(db.insert(rows)).points.tolist() == [[50, 10]] * 3
    assert db.nearest(rows).distances.tolist() == db.nearest(pd.Series(rows)).distances.tolist() == [[0]] * 3


class StructSeries:
    """Like Polars' series of structs, which NumPy takes for a matrix."""

    dtype = SimpleNamespace(fields=[SimpleNamespace(name="lon"), SimpleNamespace(name="lat")])

    def __array__(self, dtype=None, copy=None):
        return np.array([[10.0, 50.0]])


def test_the_fields_of_a_series_of_structs_go_to_their_axes(new_store):
    db = new_store(metric="geo")
    assert db.get(db.insert(StructSeries())).points.tolist() == [[50, 10]]


def takers_of_ids(db):
    return db.delete, db.get, lambda ids: db.nearest([0, 0], exclude=ids), lambda ids: db.find([0, 0], among=ids)


@pytest.mark.parametrize("convert", [*TABLES.values(), ROWS["named tuple"], lambda frame: frame.itertuples()])
def test_a_table_with_other_columns_is_not_ids(db, convert):
    for call in takers_of_ids(db):
        with refused("'id', 'n'.*give the column of ids"):
            call(convert(pd.DataFrame({"id": [1], "n": [2]})))


def test_one_column_or_numbered_columns_are_ids(db):
    for ids in pd.DataFrame({"id": [2, 1]}), pd.Series([2, 1], ["a", "b"]), pd.DataFrame([[2, 1]]), {2: 0, 1: 0}.keys():
        assert db.get(ids).ids.tolist() == [2, 1]


def test_a_mapping_is_neither_ids_nor_labels(db):
    for call in *takers_of_ids(db), lambda labels: db.nearest([0, 0], labels=labels):
        with refused(r"cannot be a mapping: give its \.keys\(\)"):
            call({0: [1], 1: [2]})


@pytest.mark.parametrize("kind", ROWS)
def test_the_names_in_one_row_go_to_their_axes(new_store, kind):
    db, given = new_store(metric="geo"), ROWS[kind](pd.DataFrame({"lon": [13.4], "lat": [52.5]}))
    assert db.get(db.insert(given)).points.tolist() == [[52.5, 13.4]]
    assert db.nearest(given).distances.tolist() == [0]
    assert db.count_box(given, given) == len(next(db.iter_box(given, given))) == 1


@pytest.mark.parametrize("kind", TABLES)
def test_names_that_leave_the_order_in_doubt(db, kind):
    given = TABLES[kind](pd.DataFrame(POINTS, columns=["y", "x"]))
    for call in *writes_of(db, given), lambda: db.nearest(given), lambda: db.delete_box(given, given):
        with refused("'y', 'x'"):
            call()


def test_a_column_is_not_mistaken_for_an_attribute(new_store):
    db, frame = new_store(4), pd.DataFrame(np.eye(4), columns=["unit", "dtype", "index", "column_names"])
    for given in frame, frame.to_records(index=False), frame.iloc[0]:
        db.load(given)
    assert np.array_equal(db.get(range(9)).points, np.tile(np.eye(4), (3, 1))[:9])


def doubled(times):
    value = ["x" * 100_000]
    for _ in range(times):
        value = collections.OrderedDict(a=value, b=value)
    return value


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db, big: db.insert([0, 0], payloads=big), "limit of 16,777,216 bytes"),
        (lambda db, big: db.insert([0, 0], payloads=memoryview(big).cast("B", (2, len(big) // 2))), "limit of 16,777"),
        (lambda db, big: db.insert([0, 0], payloads=[[big[:10_000]] * 200] * 200), "limit of 16,777,216 bytes"),
        (lambda db, big: db.insert([0, 0], payloads=[{big[:100_000]: 1}] * 1000), "limit of 16,777,216 bytes"),
        (lambda db, big: db.load(Batch(POINTS, payloads=[1, doubled(10), 2])), "row 1.*limit of 16,777,216 bytes"),
        (lambda db, big: db.insert([0, 0], labels=big), "up to 255 bytes"),
        (lambda db, big: db.insert([[[0.0] * 10**4] * 10**4] * 10**4), "too long"),
        (lambda db, big: db.nearest(cyclic()), "nested"),
        (lambda db, big: db.delete(range(10**13)), "too long"),
        (lambda db, big: db.nearest([0, 0], exclude=range(10**13)), "too long"),
        (lambda db, big: db.nearest([0, 0], labels=range(10**13)), "too long"),
    ],
)
def test_what_is_too_large_is_refused_before_it_is_copied(db, call, message):
    big = bytes(100 << 20)
    tracemalloc.start()
    try:
        with refused(message):
            call(db, big)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_ids_without_end_are_refused(db, monkeypatch):
    monkeypatch.setattr(kdstore.machine, "memory_bytes", lambda: 100 << 20)
    with refused("ids is too long"):
        db.delete(itertools.repeat(1))


def test_payloads_at_the_limits_are_stored(new_store):
    db, payloads = new_store(), [nested(499), [bytes(9 << 20)], [bytes(9 << 20)]]
    db.insert(POINTS, payloads=payloads)
    assert db.get([0, 1, 2]).payloads == payloads


def test_a_payload_from_before_the_limit_on_nesting_is_kept(new_store, monkeypatch, tmp_path):
    db, deep = new_store(), nested(509)
    with monkeypatch.context() as patch:
        patch.setattr(packing, "MAX_PAYLOAD_DEPTH", 10_000)
        db.insert([0, 0], payloads=deep)
    db.upsert([1, 1], 0, labels="moved")
    db.compact()
    assert db.get(0).payloads == next(db.iter_box()).payloads == [deep]
    formats.export(db, path := tmp_path / "a.json")
    assert "[" * 510 + "]" * 510 in path.read_text()
