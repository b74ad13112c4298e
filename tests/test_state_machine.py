"""Any sequence of writes, rollbacks, reopens and compactions leaves a store that answers like the model."""

import os
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from model import Model, records_in

import kdstore
from kdstore.storage.directory import Directory
from kdstore.storage.layout import Layout

IDS = np.array([*range(150), *range(2**40, 2**40 + 150 * 7, 7)])
LABELS = [None, None, "a", "b", "c", "d", "e"]
PAYLOADS = [None, 0, "text", {"k": [1, 2.5]}, b"s" * 300, b"m" * 509, b"l" * 600, "x" * 9000]

seeds = st.integers(0, 2**16).map(np.random.default_rng)
sizes = st.sampled_from([1, 2, 5, 20, 70, 200])
in_transaction = precondition(lambda self: self.block is not None)
outside_transaction = precondition(lambda self: self.block is None)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.db = self.block = None
        self.held = []

    @initialize(
        space=st.sampled_from([(1, "float64", "manhattan"), (2, "float32", "euclidean"), (3, "uint8", "chebyshev")]),
        page_entries=st.sampled_from([4, 4, 7, 2**15]),
        memory=st.sampled_from(["64KiB", "64MiB"]),
        values=st.sampled_from([2, 5, 12]),
    )
    def create(self, space, page_entries, memory, values):
        dim, dtype, metric = space
        self.path, self.memory, self.values = os.path.join(self.folder.name, "store"), memory, values
        Directory(self.path).create(Layout(dim, np.dtype(dtype), metric, page_entries), None)
        self.target = self.db = kdstore.open(self.path, memory=memory)
        self.model = Model.like(self.db)

    def points(self, random, count):
        return random.integers(0, self.values, (count, self.model.dim))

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

    @rule(random=seeds)
    def delete_box(self, random):
        lo, hi = np.sort(self.points(random, 2), axis=0)
        assert self.target.delete_box(lo, hi) == self.model.delete_box(lo, hi)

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
        queries = (self.points(random, 2) + self.points(random, 2)) / 2
        self.model.assert_answers(self.target, queries, k, **{name: filters[name] for name in names})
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


def test_any_history_agrees_with_the_model():
    options = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Machine, settings=settings(max_examples=30, stateful_step_count=40, **options))
