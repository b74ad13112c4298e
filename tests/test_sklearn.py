"""The estimators answer as scikit-learn's do, and look after their stores."""

import copy
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import neighbors
from sklearn.base import clone
from sklearn.cluster import DBSCAN
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import kdstore
from kdstore.sklearn import (
    KNeighborsClassifier,
    KNeighborsRegressor,
    KNeighborsTransformer,
    NearestNeighbors,
    RadiusNeighborsTransformer,
)

rng = np.random.default_rng(0)
X, QUERIES = rng.random((600, 3)), rng.random((80, 3))
Y = (3 * X[:, 0] + rng.normal(0, 0.5, len(X))).clip(0, 2.9).astype(int)
NAMES = np.array(["pine", "oak", "ash"])[Y]


@pytest.mark.parametrize("name", kdstore.sklearn.__all__)
def test_scikit_learns_checks_pass(name):
    kind = getattr(kdstore.sklearn, name)
    results = check_estimator(kind(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35 + 5 * (kind is not NearestNeighbors)
    check_dataframe_column_names_consistency(name, kind())


@pytest.mark.parametrize("name", kdstore.sklearn.__all__)
def test_samples_are_in_memory_unless_a_directory_is_given(name, tmp_path):
    models = [getattr(kdstore.sklearn, name)(directory=each).fit(X, Y) for each in (None, tmp_path)]
    for in_memory, on_disk in models, pickle.loads(pickle.dumps(models)):
        assert (in_memory.store_.path, Path(on_disk.store_.path).parents[1]) == (":memory:", tmp_path)
        assert in_memory.store_.get(range(600)).points.tolist() == on_disk.store_.get(range(600)).points.tolist()


@pytest.mark.parametrize("y", [Y, X[:, :1], X[:, 1:]], ids=np.shape)
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: np.exp(-distances)])
def test_the_regressor_agrees_with_scikit_learn(y, weights):
    ours, theirs = (kind(4, weights=weights).fit(X, y) for kind in (KNeighborsRegressor, neighbors.KNeighborsRegressor))
    for queries in (QUERIES, X[:20], None):
        np.testing.assert_allclose(ours.predict(queries), theirs.predict(queries), strict=True)


@pytest.mark.parametrize("radius", [None, 0, 9])
def test_searches_in_a_radius_agree_with_scikit_learn(radius):
    samples = np.vstack((X, X[:1]))
    ours, theirs = (kind(radius=0.15).fit(samples) for kind in (NearestNeighbors, neighbors.NearestNeighbors))
    for queries in (QUERIES, QUERIES[:1], X[:20], None):
        got, expected = (each.radius_neighbors(queries, radius, sort_results=True) for each in (ours, theirs))
        assert [(each.shape, each.dtype) for each in got] == [(each.shape, each.dtype) for each in expected]
        np.testing.assert_allclose(np.concatenate(got[0]), np.concatenate(expected[0]))
        for ids in got[1], ours.radius_neighbors(queries, radius, return_distance=False):
            assert list(map(sorted, ids)) == list(map(sorted, expected[1]))
        for mode in "distance", "connectivity":
            got, expected = (each.radius_neighbors_graph(queries, radius, mode) for each in (ours, theirs))
            assert (type(got), got.nnz) == (type(expected), expected.nnz)
            np.testing.assert_allclose(got.toarray(), expected.toarray())


@pytest.mark.parametrize(
    "y", [Y, NAMES, NAMES.astype(object), Y == 1, Y * 2.0, Y.astype(np.uint8)], ids=lambda y: str(y.dtype)
)
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: np.exp(-distances)])
def test_the_classifier_agrees_with_scikit_learn(y, weights):
    # An even k makes ties, and stored points as queries make distances of 0.
    ours = KNeighborsClassifier(4, weights=weights).fit(X, y)
    theirs = neighbors.KNeighborsClassifier(4, weights=weights, algorithm="kd_tree").fit(X, y)
    for queries in (QUERIES, X[:20], None):
        np.testing.assert_array_equal(ours.predict(queries), theirs.predict(queries), strict=True)
        np.testing.assert_allclose(ours.predict_proba(queries), theirs.predict_proba(queries))
        np.testing.assert_allclose(ours.kneighbors(queries, 7), theirs.kneighbors(queries, 7))


@pytest.mark.parametrize("params", [{"p": 1}, {"metric": "cityblock"}])
def test_metrics_go_by_scikit_learns_names(params):
    ours, theirs = (kind(**params).fit(X, Y) for kind in (KNeighborsClassifier, neighbors.KNeighborsClassifier))
    np.testing.assert_allclose(ours.kneighbors(QUERIES), theirs.kneighbors(QUERIES))


def test_geo_agrees_with_haversine():
    places, queries = (X[:, :2] - 0.5) * [180, 360], (QUERIES[:, :2] - 0.5) * [180, 360]
    metres, ids = KNeighborsTransformer(metric="geo").fit(places).kneighbors(queries)
    theirs = neighbors.NearestNeighbors(metric="haversine").fit(np.radians(places))
    radians, expected = theirs.kneighbors(np.radians(queries))
    np.testing.assert_array_equal(ids, expected)
    np.testing.assert_allclose(metres, radians * 6_371_008.8)


def test_max_checks_reaches_the_search():
    model = KNeighborsTransformer(max_checks=1).fit(X)
    ids = model.kneighbors(QUERIES).ids
    np.testing.assert_array_equal(ids, model.store_.nearest(QUERIES, 5, max_checks=1).ids)
    assert (ids != model.store_.nearest(QUERIES, 5).ids).any()


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize(
    ("kind", "params"), [(KNeighborsTransformer, {"n_neighbors": 6}), (RadiusNeighborsTransformer, {"radius": 0.2})]
)
def test_the_transformers_agree_with_scikit_learn(mode, kind, params):
    ours, theirs = (each(mode=mode, **params).fit(X) for each in (kind, getattr(neighbors, kind.__name__)))
    for queries in (QUERIES, X):
        got, expected = ours.transform(queries), theirs.transform(queries)
        assert (type(got), got.shape) == (type(expected), expected.shape)
        if "radius" in params and mode == "connectivity":  # scikit-learn leaves those rows in any order
            got, expected = got.sorted_indices(), expected.sorted_indices()
        np.testing.assert_array_equal(got.indices, expected.indices)
        np.testing.assert_allclose(got.data, expected.data)
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())


@pytest.mark.parametrize("graph", [KNeighborsTransformer(n_neighbors=30), RadiusNeighborsTransformer(radius=0.1)])
def test_the_graph_feeds_a_precomputed_estimator(graph):
    pipeline = make_pipeline(graph, DBSCAN(eps=0.1, metric="precomputed"))
    np.testing.assert_array_equal(pipeline.fit_predict(X), DBSCAN(eps=0.1).fit_predict(X))


def test_a_sample_among_duplicates_is_never_its_own_neighbour():
    ids = KNeighborsTransformer(n_neighbors=2).fit(np.zeros((5, 3))).kneighbors(return_distance=False)
    assert ids.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]


def test_partial_fits_equal_one_fit_even_as_classes_turn_up():
    order = np.argsort(Y, kind="stable")
    model = KNeighborsClassifier()
    for rows in np.array_split(order, 6):
        model.partial_fit(X[rows], NAMES[rows])
    whole = neighbors.KNeighborsClassifier().fit(X[order], NAMES[order])
    np.testing.assert_array_equal(model.classes_, whole.classes_)
    np.testing.assert_allclose(model.predict_proba(QUERIES), whole.predict_proba(QUERIES))
    np.testing.assert_allclose(model.kneighbors(QUERIES), whole.kneighbors(QUERIES))


def test_a_refused_partial_fit_changes_nothing():
    model = KNeighborsClassifier().partial_fit(X, Y, classes=[0, 1, 2, 3])
    for args, message in [
        ((X[:2], [7, 1], [0, 1]), "7, which is not in classes"),
        ((X[:2], ["a", "b"]), "string and number"),
        ((X[:2] * 1e200, [8, 9]), "row 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*args)
    assert (model.n_samples_fit_, model.classes_.tolist()) == (len(X), [0, 1, 2, 3])
    assert model.predict_proba(QUERIES).shape == (len(QUERIES), 4)


@pytest.mark.parametrize(
    "params",
    [{"n_neighbors": 0}, {"weights": "far"}, {"metric": "hamming"}, {"p": 0.5}, {"max_checks": 0}, {"dtype": "uint8"}],
    ids=str,
)
def test_a_refused_fit_leaves_no_model_and_no_store(params, tmp_path):
    model = KNeighborsClassifier(directory=tmp_path).fit(X, Y).set_params(**params)
    with pytest.raises(kdstore.InvalidInputError, match=r"must be|uint8 store"):
        model.fit(X, Y)
    with pytest.raises(NotFittedError):
        model.predict(QUERIES)
    assert os.listdir(tmp_path) == []


def test_too_many_neighbours_are_refused():
    model = KNeighborsClassifier().fit(X[:5], Y[:5])
    assert model.kneighbors(QUERIES).ids.shape == (len(QUERIES), 5)
    for args, message in [((QUERIES, 6), "= 5"), ((QUERIES, 10**12), "= 5"), ((None, 5), "= 4")]:
        with pytest.raises(kdstore.InvalidInputError, match=message):
            model.kneighbors(*args)


def test_a_parallel_grid_search_agrees_and_leaves_only_the_best_store(tmp_path):
    grid = {"n_neighbors": [1, 4, 15], "weights": ["uniform", "distance"]}
    ours = GridSearchCV(KNeighborsClassifier(directory=tmp_path), grid, cv=3, n_jobs=2, error_score="raise").fit(X, Y)
    theirs = GridSearchCV(neighbors.KNeighborsClassifier(), grid, cv=3).fit(X, Y)
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])
    assert len(os.listdir(tmp_path)) == 1
    del ours
    assert os.listdir(tmp_path) == []


def test_a_pickle_outlives_the_temporary_store(tmp_path):
    model = KNeighborsClassifier(directory=tmp_path).fit(X, NAMES)
    expected, neighbours = model.predict_proba(QUERIES), model.kneighbors(QUERIES)
    pickles = [pickle.dumps(model), pickle.dumps(KNeighborsClassifier.from_store(model.store_))]
    del model
    assert os.listdir(tmp_path) == []
    for revived in map(pickle.loads, pickles):
        np.testing.assert_array_equal(revived.predict_proba(QUERIES), expected)
        np.testing.assert_array_equal(revived.kneighbors(QUERIES), neighbours)


def test_copies_and_refits_have_stores_of_their_own(tmp_path):
    model = KNeighborsClassifier(directory=tmp_path).fit(X, Y)
    others = [
        copy.copy(model).partial_fit(X, Y),
        copy.deepcopy(model).partial_fit(X, Y),
        clone(model).fit(X[:9], Y[:9]),
    ]
    assert [each.n_samples_fit_ for each in (model, *others)] == [600, 1200, 1200, 9]
    assert model.fit(X[:7], Y[:7]).n_samples_fit_ == 7
    assert len(os.listdir(tmp_path)) == 4


def test_a_users_store_is_followed_added_to_and_never_replaced(tmp_path):
    with kdstore.open(tmp_path / "trees.kd", dim=3) as db:
        db.insert(X, 10 * np.arange(len(X)), labels=NAMES)
        db.insert(QUERIES)
        model = KNeighborsClassifier.from_store(db, n_neighbors=3, directory=tmp_path)
        db.insert(QUERIES, labels="elm")
        theirs = neighbors.KNeighborsClassifier(3).fit(X, NAMES)
        for queries in (QUERIES, None):
            np.testing.assert_allclose(model.predict_proba(queries), theirs.predict_proba(queries))
            np.testing.assert_array_equal(model.kneighbors(queries).ids, 10 * theirs.kneighbors(queries)[1])
        model.partial_fit(np.full((3, 3), 9), ["yew"] * 3)
        assert db.classify([9, 9, 9], 3) == "yew"
        revived = pickle.loads(pickle.dumps(model))
        assert (revived.store_.path, revived.predict([[9, 9, 9]]).tolist()) == (db.path, ["yew"])
        count = len(db)
        assert model.fit(X[:9], NAMES[:9]).n_samples_fit_ == 9
        del model, revived
        assert (len(db), db.check(), os.listdir(tmp_path)) == (count, [], ["trees.kd"])


def test_from_store_refuses_what_it_cannot_use(tmp_path):
    with kdstore.open(tmp_path / "bare.kd", dim=3) as db:
        db.insert(X)
        for store, params, message in [(db, {}, "no labelled"), (db, {"p": 1}, "p cannot"), (db.path, {}, "open")]:
            with pytest.raises(kdstore.InvalidInputError, match=message):
                KNeighborsClassifier.from_store(store, **params)


def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return child.exitcode


def test_a_child_removes_its_own_stores_and_not_its_parents(tmp_path):
    models = [KNeighborsClassifier(directory=tmp_path).fit(X, Y)]
    expected, before = models[0].predict(QUERIES), os.listdir(tmp_path)

    def work():
        np.testing.assert_array_equal(models[0].predict(QUERIES), expected)
        models[0] = clone(models[0]).fit(X, Y)

    assert in_a_child(work) == 0
    assert os.listdir(tmp_path) == before
    np.testing.assert_array_equal(models[0].predict(QUERIES), expected)


def test_the_next_fit_clears_up_after_a_killed_process(tmp_path):
    model = KNeighborsClassifier(directory=tmp_path)

    def work():
        model.fit(X, Y)
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_a_child(work) == -signal.SIGKILL
    (abandoned,) = tmp_path.iterdir()
    (lookalike := tmp_path / "kdstore-temporary-but-mine").mkdir()
    model.fit(X, Y)
    assert (abandoned.exists(), lookalike.exists()) == (False, True)


@pytest.mark.parametrize(
    ("extra", "package"), [("sklearn", "scikit-learn"), ("dask", "dask[array,dataframe,distributed]")]
)
def test_a_missing_extra_gives_the_install_command(extra, package):
    code = f"import sys; sys.modules.update({extra}=None, joblib=None); import kdstore.{extra}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f'pip install "{package}"' in result.stderr.splitlines()[-1]


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_geo_frames_are_matched_by_name(tmp_path):
    places = pd.DataFrame({"lon": [10.0, 50.0], "lat": [50.0, 10.0]})
    model = KNeighborsClassifier(1, metric="geo", directory=tmp_path).fit(places[:1], ["north"])
    model = pickle.loads(pickle.dumps(model.partial_fit(places[1:], ["south"])))
    assert model.store_.get([0, 1]).points.tolist() == [[50, 10], [10, 50]]
    assert model.predict(places).tolist() == model.predict(places.to_numpy()).tolist() == ["north", "south"]
    borrowed = KNeighborsClassifier.from_store(model.store_, n_neighbors=1)
    assert borrowed.predict(places).tolist() == borrowed.predict(places[["lat", "lon"]]).tolist() == ["north", "south"]


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_a_flat_model_takes_degrees_only_as_it_was_fitted(tmp_path):
    places = pd.DataFrame({"lon": [10.0, 50.0], "lat": [50.0, 10.0]})
    model = KNeighborsClassifier(1, directory=tmp_path).fit(places, [0, 1])
    assert model.predict(places).tolist() == [0, 1]
    with pytest.raises(kdstore.InvalidInputError, match="not geo"):
        KNeighborsClassifier.from_store(model.store_, n_neighbors=1).predict(places)


def test_frames_with_two_levels_of_names(tmp_path):
    places = pd.DataFrame({("lon", "mean"): [10.0, 50.0], ("lat", "mean"): [50.0, 10.0]})
    geo, flat = (KNeighborsClassifier(1, metric=m, directory=tmp_path).fit(places, [0, 1]) for m in ("geo", "l2"))
    assert geo.store_.get([0, 1]).points.tolist() == [[50, 10], [10, 50]]
    for queries in places, places.iloc[:, ::-1], places.to_numpy(), pd.DataFrame(places.to_numpy()):
        assert geo.predict(queries).tolist() == [0, 1]
    assert flat.predict(places).tolist() == [0, 1]


def test_named_rows_go_by_name_on_the_globe():
    place = namedtuple("place", "lon lat")
    model = KNeighborsClassifier(1, metric="geo").fit([place(10, 50), place(50, 10)], ["north", "south"])
    assert model.store_.get([0, 1]).points.tolist() == [[50, 10], [10, 50]]
    assert model.predict([place(11, 49)]).tolist() == ["north"]
    assert model.predict([namedtuple("place", "lat lon")(49, 11)]).tolist() == ["north"]
    with pytest.raises(kdstore.InvalidInputError, match="name their coordinates alike"):
        model.predict([place(11, 49), (49, 11)])


# Their sorted order is not their order of insertion.
PLATES = np.array([f"é{row * 7 % len(X)}" for row in range(len(X))], object)
AGES = np.arange(len(X)) % 5


@pytest.fixture
def forest(new_store):
    db = new_store(dim=3, fields={"age": "int8"}, id_type="str")
    db.insert(X, PLATES, labels=NAMES, fields={"age": AGES})
    db.insert(QUERIES[:5], list("abcde"), fields={"age": 1})
    return db


@pytest.mark.parametrize("ages", [None, (1, 3)])
def test_a_store_of_string_ids_answers_as_scikit_learn_on_its_sorted_samples(forest, ages):
    where = ages and ("age", "in", iter(ages))
    model = pickle.loads(pickle.dumps(KNeighborsClassifier.from_store(forest, where=where, n_neighbors=3)))
    rows = [row for row in np.argsort(PLATES) if not ages or AGES[row] in ages]
    theirs = neighbors.KNeighborsClassifier(3).fit(X[rows], NAMES[rows])
    assert model.sample_ids().tolist() == PLATES[rows].tolist()
    for queries in (QUERIES, None):
        np.testing.assert_allclose(model.predict_proba(queries), theirs.predict_proba(queries))
        np.testing.assert_array_equal(model.predict(queries), theirs.predict(queries))
        np.testing.assert_array_equal(model.kneighbors(queries).ids, PLATES[rows][theirs.kneighbors(queries)[1]])
        graphs = (each.kneighbors_graph(queries, mode="distance").toarray() for each in (model, theirs))
        np.testing.assert_allclose(*graphs)
    budgeted = model.set_params(max_checks=1).kneighbors(QUERIES, 20).ids
    assert set(budgeted.flat) <= set(PLATES[rows])
    for queries, count in ((QUERIES, len(rows)), (None, len(rows) - 1)):
        with pytest.raises(kdstore.InvalidInputError, match=f"n_samples = {count} "):
            model.kneighbors(queries, count + 1)


def test_where_chooses_the_classes_and_the_voters_until_the_next_fit(new_store):
    db = new_store(dim=1, fields={"age": "int8"})
    db.insert([[0], [1], [2], [3]], labels=["ash", "elm", "oak", "oak"], fields={"age": [9, 1, 9, None]})
    model = KNeighborsClassifier.from_store(db, where=("age", ">", 5), n_neighbors=1)
    assert (model.classes_.tolist(), model.predict([[0.9]]).tolist()) == (["ash", "oak"], ["ash"])
    assert model.kneighbors_graph([[3]]).toarray().tolist() == [[0, 0, 1, 0]]
    db.update([0, 3], fields={"age": [1, 9]})
    assert (model.sample_ids().tolist(), model.predict([[0.9]]).tolist()) == ([2, 3], ["oak"])
    assert model.fit([[0]], ["yew"]).predict([[0]]).tolist() == ["yew"]
    for where, message in [(("age", ">", 50), "no labelled records that pass"), (("size", ">", 1), "not a field")]:
        with pytest.raises(kdstore.InvalidInputError, match=message):
            KNeighborsClassifier.from_store(db, where=where)


def test_partial_fit_gives_a_users_records_ids_and_fields(forest):
    model, far = KNeighborsClassifier.from_store(forest, where=("age", ">", 0), n_neighbors=1), [[9, 9, 9], [8, 8, 8]]
    with pytest.raises(kdstore.InvalidInputError, match="give each record an id"):
        model.partial_fit(far, ["yew", "yew"])
    with pytest.raises(kdstore.DuplicateIdError):
        model.partial_fit(far, ["yew", "yew"], ids=["new", "a"])
    assert ("yew" in model.classes_, len(forest)) == (False, len(X) + 5)
    model.partial_fit(far, ["fir", "yew"], ids=["young", "old"], fields={"age": [0, 7]})
    assert (model.predict(far[:1]).tolist(), model.kneighbors(far[:1]).ids.tolist()) == (["yew"], [["old"]])
    with pytest.raises(kdstore.InvalidInputError, match="from_store"):
        clone(model).partial_fit(far, ["fir", "yew"], ids=[1, 2])


def test_a_sample_with_a_string_id_is_never_its_own_neighbour(new_store):
    db = new_store(dim=1, id_type="str")
    db.insert(np.zeros((4, 1)), ["d", "c", "b", ""], labels=1)
    model = KNeighborsClassifier.from_store(db, n_neighbors=2)
    assert model.kneighbors().ids.tolist() == [["d", "c"], ["d", "c"], ["d", "b"], ["c", "b"]]


def test_a_users_store_in_memory_is_never_copied():
    with kdstore.open(":memory:", dim=1) as db:
        db.insert([0], labels="a")
        copy.copy(KNeighborsClassifier.from_store(db)).partial_fit([[1]], ["b"])
        assert len(db) == 2


def test_a_limit_that_is_not_used_may_be_none_and_a_radius_infinite():
    assert NearestNeighbors(n_neighbors=1, radius=None).fit([[0], [5]]).kneighbors([[4]]).ids.tolist() == [[1]]
    model = NearestNeighbors(n_neighbors=None, radius=np.inf).fit([[0], [1e99]])
    assert model.radius_neighbors([[4]], sort_results=True).ids[0].tolist() == [0, 1]
