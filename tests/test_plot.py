"""The pictures show what the store holds."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import kdstore
from kdstore import plot

POINTS = np.random.default_rng(0).random((3000, 3))


@pytest.fixture
def db(tmp_path):
    with kdstore.open(tmp_path / "a.kd", dim=3) as db:
        db.load(POINTS)
        yield db


def test_cells_cover_the_points_on_the_chosen_axes(db):
    (panel,) = plot.figure(db, axes=["z", 1]).axes
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("z", "x")
    drawn = panel.lines[0].get_xydata()
    assert sorted(drawn.tolist()) == sorted(POINTS[:, [2, 0]].tolist())
    boxes = np.array([path.get_extents().get_points() for path in panel.collections[0].get_paths()])
    assert len(boxes) == len(db.cells(512).counts) > 1
    assert ((drawn[:, None] >= boxes[:, 0]) & (drawn[:, None] <= boxes[:, 1])).all(axis=2).any(axis=1).all()


def test_a_query_adds_its_neighbours_and_leaves(db):
    query = np.array([0.5, 0.25, 0.75])
    _, close_up = plot.figure(db, query=query, k=4).axes
    lines = {line.get_label(): line.get_xydata() for line in close_up.lines}
    nearest = np.argsort(np.linalg.norm(POINTS - query, axis=1))[:4]
    assert np.array_equal(lines["neighbours"], POINTS[nearest, :2])
    assert lines["query"].tolist() == [[0.5, 0.25]]
    assert len(close_up.collections[0].get_paths()) == len(db.visited(query, 4).counts)


def test_the_globe_has_longitude_across(tmp_path):
    with kdstore.open(tmp_path / "a.kd", metric="geo") as db:
        db.insert([89.0, 179.0])
        assert plot.figure(db, query=[90, -180]).axes[0].lines[0].get_xydata().tolist() == [[179, 89]]


@pytest.mark.parametrize(("dim", "count"), [(1, 500), (2, 0), (2, 1), (40, 500)])
def test_odd_stores_still_give_a_picture(tmp_path, dim, count):
    with kdstore.open(tmp_path / "a.kd", dim=dim) as db:
        db.load(np.random.default_rng(0).random((count, dim)))
        plot.save(db, tmp_path / "a.png", query=np.zeros(dim))
    assert imread(tmp_path / "a.png").std() > 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.png", {"axes": ["x", "x"]}, "two different axes"),
        ("a.png", {"axes": [0, 1]}, "two different axes"),
        ("a.doc", {}, r"end its name in \.png"),
    ],
)
def test_refusals_write_nothing(db, tmp_path, name, options, message):
    with pytest.raises(kdstore.InvalidInputError, match=message):
        plot.save(db, tmp_path / name, **options)
    assert [entry.name for entry in tmp_path.iterdir()] == ["a.kd"]


def test_a_query_is_drawn_where_the_store_takes_it_to_be(tmp_path):
    with kdstore.open(tmp_path / "a.kd", metric="geo") as db:
        db.insert([[50, -11], [51, -9]])
        for panel in plot.figure(db, query=pd.Series({"lon": 350, "lat": 50})).axes:
            assert panel.lines[-1].get_xydata().tolist() == [[-10, 50]]


@pytest.mark.parametrize("count", [0, 2, len(POINTS)])
def test_string_ids_and_fields_change_nothing_that_is_drawn(tmp_path, count):
    def drawn(db):
        close_up = plot.figure(db, query=[0.5, 0.25, 0.75], k=4).axes[1]
        return {line.get_label(): sorted(line.get_xydata().tolist()) for line in close_up.lines[1:]}

    points, ids = POINTS[:count], [f"é{row}" for row in range(count)]
    with (
        kdstore.open(tmp_path / "plain.kd", dim=3) as plain,
        kdstore.open(tmp_path / "named.kd", dim=3, id_type="str", fields={"x": "int8", "kind": "category"}) as named,
    ):
        plain.load(points)
        named.load(kdstore.Batch(points, ids, fields={"kind": "van"}))
        assert drawn(named) == drawn(plain)
        assert len(drawn(named)["neighbours"]) == min(count, 4)
        assert len(plot.figure(named).axes[0].lines[0].get_xydata()) == count
