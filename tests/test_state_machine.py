"""Any sequence of writes, rollbacks, reopens and compactions leaves a store that answers like the model."""

import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from model import Model, filled, on_globe, records_in

import kdstore
from kdstore.query import sweep
from kdstore.storage.directory import Directory
from kdstore.storage.layout import Layout

IDS = np.array([*range(150), *range(2**40, 2**40 + 150 * 7, 7)])
LABELS = [None, None, "a", "b", "c", "d", "e"]
PAYLOADS = [None, 0, "text", {"k": [1, 2.5]}, b"s" * 300, b"m" * 509, b"l" * 600, "x" * 9000]
# Each pole and two places on the date line under several names, and others in both conventions.
PLACES = np.array(
    [
        *[(90, 0), (90, -77.7), (90, 360), (-90, 180), (-90, 12.3), (10.3, 180), (10.3, -180), (-41.7, -180)],
        *[(89.9, 100.1), (-89.6, 200.2), (3.1, 179.9), (7.9, -179.3), (21.4, 180.2), (-15.2, 350.1), (33.3, 0)],
        *[(33.3, 360), (52.5, 13.4), (-63.8, -100.6), (71.1, 270.9), (-27.6, 151.2)],
    ]
)
LONGITUDES = [*PLACES[:, 1], -540, -360, -190, 540, 710.1]

seeds = st.integers(0, 2**16).map(np.random.default_rng)
sizes = st.sampled_from([1, 2, 5, 20, 70, 200])
in_transaction = precondition(lambda self: self.block is not None)
outside_transaction = precondition(lambda self: self.block is None)


class Machine(RuleBasedStateMachine):
    def __init__(self, spaces):
        super().__init__()
        self.spaces = spaces
        self.folder = tempfile.TemporaryDirectory()
        self.db = self.block = None
        self.held = []

    @initialize(
        data=st.data(),
        page_entries=st.sampled_from([4, 4, 7, 2**15]),
        memory=st.sampled_from(["64KiB", "64MiB"]),
        values=st.sampled_from([2, 5, 12]),
    )
    def create(self, data, page_entries, memory, values):
        dim, dtype, metric, *more = data.draw(st.sampled_from(self.spaces))
        self.path, self.memory, self.values = os.path.join(self.folder.name, "store"), memory, values
        Directory(self.path).create(Layout(dim, np.dtype(dtype), metric, page_entries, **dict(*more)), None)
        self.target = self.db = kdstore.open(self.path, memory=memory)
        self.model = Model.like(self.db)

    def points(self, random, count):
        if self.model.metric == "geo":
            return random.choice(PLACES, count)
        return random.integers(0, self.values, (count, self.model.dim))

    def queries(self, random, count):
        if self.model.metric == "geo":
            # Not at the antipode of a place, where a distance has only half its digits.
            return np.where(random.random((count, 1)) < 0.5, random.choice(PLACES[5:], count), on_globe(random, count))
        return (self.points(random, count) + self.points(random, count)) / 2

    def boxes(self, random, count):
        los, his = np.sort([self.points(random, count), self.points(random, count)], axis=0)
        if self.model.metric == "geo":
            los[:, 1], his[:, 1] = random.choice(LONGITUDES, (2, count))
        return los, his

    def columns(self, random, count):
        choices = {"labels": LABELS[: random.integers(1, 8)], "payloads": PAYLOADS[: random.integers(1, 9)]}
        return {
            name: [values[i] for i in random.integers(0, len(values), count)]
            for name, values in choices.items()
            if random.random() < 0.5
        }

    def new_ids(self, random, count):
        free = np.setdiff1d(IDS, list(self.model.records))
        return random.permutation(free)[:count] if len(free) >= count and random.random() < 0.6 else None

    def present_ids(self, random, count):
        return random.choice(list(self.model.records), count).tolist() if len(self.model) else []

    @rule(random=seeds, count=sizes)
    def insert(self, random, count):
        points, ids, columns = self.points(random, count), self.new_ids(random, count), self.columns(random, count)
        assert self.target.insert(points, ids, **columns).tolist() == self.model.insert(points, ids, **columns)

    @outside_transaction
    @rule(random=seeds, count=sizes)
    def load(self, random, count):
        points, ids, columns = self.points(random, count), self.new_ids(random, count), self.columns(random, count)
        assert self.db.load(kdstore.Batch(points, ids, **columns)) == count
        self.model.insert(points, ids, **columns)

    @rule(random=seeds, count=sizes)
    def upsert(self, random, count):
        ids = self.present_ids(random, count) + random.choice(IDS, count // 2).tolist()
        points, columns = self.points(random, len(ids)), self.columns(random, len(ids))
        for store in self.target, self.model:
            store.upsert(points, ids, **columns)

    @rule(random=seeds, count=sizes)
    def update(self, random, count):
        ids = self.present_ids(random, count)
        columns = self.columns(random, len(ids))
        for store in self.target, self.model:
            store.update(ids, **columns)

    @rule(random=seeds, count=sizes)
    def delete(self, random, count):
        ids = self.present_ids(random, count) + random.choice(IDS, 2).tolist()
        assert self.target.delete(ids) == self.model.delete(ids)

    @rule(random=seeds, chosen=st.sampled_from([0, 0, slice(None)]))
    def delete_box(self, random, chosen):
        los, his = self.boxes(random, 5)
        self.model.assert_boxes(self.target, los, his)
        assert self.target.delete_box(los[chosen], his[chosen]) == self.model.delete_box(los[chosen], his[chosen])

    @rule(random=seeds)
    def refused_writes(self, random):
        points, absent, columns = (
            self.points(random, 2),
            self.model.next_id + 5,
            {"labels": "f", "payloads": PAYLOADS[-2:]},
        )
        present = [*self.present_ids(random, 1), absent][0]
        with pytest.raises(kdstore.DuplicateIdError):
            self.target.insert(points, [absent, present], **columns)
        with pytest.raises(kdstore.MissingIdError):
            self.target.update([present, absent], **columns)

    @outside_transaction
    @rule()
    def begin(self):
        self.block, self.committed = self.db.transaction(), self.model.copy()
        self.target = self.block.__enter__()

    @in_transaction
    @rule()
    def commit(self):
        self.committed.assert_matches(self.db)
        self.block.__exit__(None, None, None)
        self.block, self.target = None, self.db

    @in_transaction
    @rule()
    def roll_back(self):
        assert not self.block.__exit__(KeyError, KeyError(), None)
        self.block, self.target, self.model = None, self.db, self.committed

    @outside_transaction
    @rule()
    def reopen(self):
        self.db.close()
        self.target = self.db = kdstore.open(self.path, memory=self.memory)
        assert self.db.check() == []

    @outside_transaction
    @rule()
    def compact(self):
        self.db.compact()

    @rule()
    def hold_a_snapshot_and_a_stream(self):
        committed = self.model if self.block is None else self.committed
        self.held.append((self.db.snapshot(), committed.copy(), self.target.iter_box(), self.model.copy()))

    @precondition(lambda self: self.held)
    @rule()
    def read_what_was_held(self):
        view, of_view, stream, of_stream = self.held.pop(0)
        with view:
            of_view.assert_matches(view)
            of_view.assert_answers(view, np.ones((1, view.dim)), labels=["a", "c"])
        assert records_in(stream) == of_stream.records

    @rule(random=seeds, k=st.sampled_from([1, 4, 25]), names=st.sets(st.sampled_from(["labels", "among", "exclude"])))
    def query(self, random, k, names):
        filters = {"labels": ["a", "d"], "among": self.present_ids(random, 30), "exclude": self.present_ids(random, 30)}
        self.model.assert_answers(self.target, self.queries(random, 2), k, **{name: filters[name] for name in names})
        self.model.assert_nearest(self.target, self.queries(random, 20), k)
        self.model.assert_matches(self.target)

    def teardown(self):
        with self.folder:
            if self.db is not None:
                if self.block is not None:
                    self.commit()
                while self.held:
                    self.read_what_was_held()
                with self.db:
                    self.model.assert_matches(self.db)
                    assert self.db.check() == []


@pytest.fixture
def sweeps(monkeypatch):
    """Grows by one for each batch that is answered by the float32 sweep, and not by the tree."""
    done, finish = [], sweep.finish_sweep
    monkeypatch.setattr(sweep, "finish_sweep", lambda *arguments: done.append(finish(*arguments)))
    return done


SCALED = 3, "int32", "euclidean", {"scale": (0.5, 0.25, 1.0), "offset": (-7.0, 0.0, 1e6)}


def run_histories(count, *spaces):
    options = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    limits = settings(max_examples=count, stateful_step_count=40, **options)
    run_state_machine_as_test(lambda: Machine(spaces), settings=limits)


def test_any_history_agrees_with_the_model():
    run_histories(30, (1, "float64", "manhattan"), (2, "float32", "euclidean"), (3, "uint8", "chebyshev"))


def test_any_history_on_the_globe_agrees_with_the_model():
    run_histories(15, (2, "float64", "geo"), (2, "float32", "geo"))


def test_any_history_in_a_periodic_box_or_on_a_grid_agrees_with_the_model():
    run_histories(16, (3, "float64", "euclidean", {"boxsize": (4.0, 0.0, 2.5)}), SCALED)


def test_any_history_in_many_dimensions_agrees_with_the_model(sweeps):
    run_histories(12, (12, "float32", "euclidean"))
    assert sweeps


def test_histories_pass_the_checks_of_the_debug_mode():
    """These spaces reach the kernels of the globe, of the sweep and of packed pages, as well as all the common ones."""
    script = """
from test_state_machine import SCALED, run_histories
run_histories(6, SCALED)
run_histories(8, (2, "float32", "geo"))
run_histories(8, (12, "float32", "euclidean"))
"""
    env = os.environ | {"KDSTORE_DEBUG": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("dtype", "metric", "offset", "step"),
    [
        ("float64", "euclidean", 0, 1),
        ("float64", "euclidean", 1e6, 2**-7),  # float32 cannot tell these points apart
        ("float64", "euclidean", 0, 1e-30),  # squares underflow in float32
        ("float64", "euclidean", 0, 1e14),
        ("float64", "manhattan", 1000, 1e-4),
        ("float32", "euclidean", 100, 1e-4),
        ("uint8", "chebyshev", 0, 36),
    ],
)
def test_the_float32_sweep_agrees_with_the_model(new_store, sweeps, dtype, metric, offset, step):
    random, db = np.random.default_rng(0), new_store(24, dtype, metric, page_entries=40)
    model = filled(db, offset + step * random.integers(0, 8, (900, 24)))
    queries = offset + step * random.integers(0, 16, (23, 24)) / 2
    with db.transaction() as tx:
        for store in tx, model:
            store.delete(range(0, 900, 7))
        model.assert_nearest(tx, queries, 1)
    reach = np.median(db.nearest(queries[:3], 3).distances)
    for k, options in (5, {}), (20, {}), (5, {"max_distance": reach}), (3, {"among": range(0, 900, 2)}):
        model.assert_nearest(db, queries, k, **options)
    assert len(sweeps) == 5
