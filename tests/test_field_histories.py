"""Any history of writes with fields and string ids leaves a store that filters like a dict and a scan."""

import datetime
import math
import operator
import os
import subprocess
import sys
import tempfile
from fractions import Fraction

import numpy as np
import pytest
from model import distances

import kdstore
from kdstore.inputs.fields import as_declared
from kdstore.records import string_ids
from kdstore.records.strings import SLOTS
from kdstore.storage.directory import Directory
from kdstore.storage.layout import Layout

EAST = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
NOON = datetime.datetime(2024, 5, 31, 12)
TIMES = [NOON, NOON.replace(tzinfo=EAST), np.datetime64("1969-12-31T23:59:59.999"), NOON.date(), np.datetime64("2024")]
# What each field is given, and further values that it is only compared with.
VALUES = {
    "flag": ("bool", [True, False], [0.5, 2]),
    "tiny": ("int8", [-128, -1, 0, 5, 127], [-128.5, 4.5, 1000, -math.inf]),
    "word": ("uint16", [0, 1, 2**15, 2**16 - 1], [-1, 2**15 - 0.5, 2**16]),
    "whole": ("int32", list(range(-20, 20)), [math.nan, 0.25]),
    "big": ("int64", [-(2**63), 0, 2**53, 2**53 + 1, 2**63 - 1], [2.0**53, 2.0**63, -(2.0**63), 2**80]),
    "huge": ("uint64", [0, 2**63 - 1, 2**63, 2**64 - 1], [2.0**63, 2.0**64, -0.0]),
    "half": ("float16", [-0.0, 0.5, 65504.0, -math.inf], [0, 65505, 1e-9]),
    "single": ("float32", [-0.0, 0.0, float(np.float32(0.1)), 2.0**24, math.inf, math.nan], [0.1, 2**24 + 1, 1e300]),
    "double": ("float64", [-1.5, -0.0, 0.0, 5e-324, 2.0**53, math.nan], [2**53 + 1, 2**53 - 1, 0, 10**400, math.nan]),
    "seen": ("datetime64[ms]", TIMES, [NOON.replace(microsecond=1), np.datetime64("1970-01-01T00:00:00.000000001")]),
    "kind": ("category", ["", "van", "Van", "\u00e9", "e\u0301", *"abcdefgh"], ["bus", "c0"]),
}
STRINGS = [
    "",
    "\u00e9",
    "e\u0301",
    "\u00c5",
    "\u212b",
    "a\0",
    "a",
    "A",
    "x" * 255,
    "1",
    "01",
    *(f"B-AB {n}" for n in range(300)),
]
ORDERS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def plain(value):
    """A value that Python compares exactly, or None."""
    if isinstance(value, datetime.datetime) and value.tzinfo:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, (datetime.date, np.datetime64)):
        time = np.datetime64(value, "ns")
        return None if np.isnat(time) else Fraction(int(time.view(np.int64)))
    return None if value != value else value


def passes(values, where):
    def holds(name, op, bound):
        value = values.get(name)
        if value is None or op.startswith("is"):
            return (value is None) == (op == "is")
        if op.endswith("in"):
            return any(value == plain(each) for each in bound) == (op == "in")
        return op == "!=" if plain(bound) is None else ORDERS[op](value, plain(bound))

    return any(all(holds(*term) for term in clause) for clause in where)


class History:
    def __init__(self, folder, seed, id_type):
        self.random = random = np.random.default_rng(seed)
        self.names = self.some(list(VALUES), random.choice([1, 3, 11]), replace=False)
        fields, self.path = {name: VALUES[name][0] for name in self.names}, os.path.join(folder, "store")
        layout = Layout(
            2, np.dtype(float), "euclidean", int(random.choice([4, 7, 2**15])), as_declared(fields), id_type
        )
        Directory(self.path).create(layout, None)
        self.db = self.target = kdstore.open(self.path, memory=str(random.choice(["64KiB", "64MiB"])))
        self.all_ids = STRINGS if id_type == "str" else [*range(250), *range(2**40, 2**40 + 60)]
        self.records = {}  # id: (point, values), in order of first insertion

    def some(self, items, count, replace=True):
        return [items[i] for i in self.random.choice(len(items), min(count, len(items)), replace)] if items else []

    def size(self):
        return int(self.random.choice([1, 2, 10, 70, 200]))

    def change(self, ids, points):
        """Make up fields for a write, and apply it to the model."""
        given = {name: self.some([None, *VALUES[name][1]] * 100, len(ids)) for name in self.some(self.names, 8)}
        for row, each in enumerate(ids):
            point, values = self.records.get(each, (None, {}))
            changed = {name: None if column[row] is None else plain(column[row]) for name, column in given.items()}
            self.records[each] = point if points is None else tuple(points[row]), values | changed
        return given

    def new_rows(self):
        ids = self.some([each for each in self.all_ids if each not in self.records], self.size(), replace=False)
        points = self.random.integers(0, 9, (len(ids), 2))
        return points, ids, self.change(ids, points)

    def insert(self):
        points, ids, fields = self.new_rows()
        assert self.target.insert(points, ids, fields=fields).tolist() == ids

    def load(self):
        points, ids, fields = self.new_rows()
        assert self.db.load(kdstore.Batch(points, ids, fields=fields)) == len(ids)

    def upsert(self):
        ids = self.some(self.all_ids, self.size())
        points = self.random.integers(0, 9, (len(ids), 2))
        self.target.upsert(points, ids, fields=self.change(ids, points))

    def upsert_one(self):
        (each,), point = self.some(self.all_ids, 1), self.random.integers(0, 9, 2)
        fields = self.change([each], [point])
        self.target.upsert(point.tolist(), each, fields={name: column[0] for name, column in fields.items()})

    def update(self):
        ids = self.some(list(self.records), self.size())
        self.target.update(ids, fields=self.change(ids, None))

    def delete(self):
        ids = self.some(self.all_ids, self.size())
        assert self.target.delete(ids) == sum(self.records.pop(each, None) is not None for each in ids)

    def delete_where(self):
        doomed = self.matching(where := self.where())
        assert self.target.delete_where(where) == len(doomed)
        self.records = {each: record for each, record in self.records.items() if each not in doomed}

    def compact(self):
        self.db.compact()

    def alter(self):
        dropped = self.some(self.names[1:], 1)
        added = self.some([name for name in VALUES if name not in self.names], 2, replace=False)
        with kdstore.open(self.path) as other:
            other.alter(add={name: VALUES[name][0] for name in added}, drop=dropped)
        self.names = [name for name in self.names + added if name not in dropped]
        for each, (point, values) in self.records.items():
            self.records[each] = point, {name: value for name, value in values.items() if name not in dropped}

    def transaction(self):
        before, is_kept = dict(self.records), self.random.random() < 0.7
        try:
            with self.db.transaction() as self.target:
                for step in self.some(2 * [self.insert, self.upsert, self.upsert_one, self.update, self.delete], 6):
                    step()
                self.verify()
                if not is_kept:
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            self.records = before
        self.target = self.db

    def where(self):
        def term():
            (name,), (op,) = self.some(self.names, 1), self.some([*ORDERS, "in", "not in", "is", "is not"], 1)
            bounds = self.some(VALUES[name][1] + VALUES[name][2], self.random.choice([0, 1, 3, 30]) + (op in ORDERS))
            return name, op, None if op.startswith("is") else bounds if op.endswith("in") else bounds[0]

        return [[term() for _ in range(self.random.integers(1, 3))] for _ in range(self.random.integers(1, 3))]

    def matching(self, where):
        """Their ids, in the order that settles ties."""
        found = [each for each, (_, values) in self.records.items() if passes(values, where)]
        return found if self.db.id_type == "str" else sorted(found)

    def verify(self):
        view = self.target
        for batches in [view.get(list(self.records))], list(view.iter_box()):
            found = {}
            for batch in batches:
                columns = {name: list(c) if c.dtype.kind == "M" else c.tolist() for name, c in batch.fields.items()}
                for row, (each, point) in enumerate(zip(batch.ids.tolist(), batch.points.tolist(), strict=True)):
                    found[each] = tuple(point), [str(plain(columns[name][row])) for name in self.names]
            # As text, so that -0.0 is not 0.0.
            assert found == {i: (p, [str(v.get(name)) for name in self.names]) for i, (p, v) in self.records.items()}
        for _ in range(3):
            self.verify_searches(view, self.where())

    def verify_searches(self, view, where):
        ids, queries = self.matching(where), self.random.integers(0, 18, (20, 2)) / 2
        points = np.array([self.records[each][0] for each in ids]).reshape(-1, 2)
        assert view.count(where=where) == len(ids), where
        assert sorted(each for batch in view.iter_box(where=where) for each in batch.ids) == sorted(ids)
        own = self.some(ids * 20 or self.all_ids, 20)
        nearest, within = view.nearest(queries, 5, where=where), view.within(queries, 2, sort=True, where=where)
        others = view.nearest(queries, 5, where=where, exclude_each=own)
        for row, x in enumerate(queries[:4]):
            apart = distances(points, x)
            order = [ids[i] for i in apart.argsort(kind="stable")]
            count, padding = int((apart <= 2).sum()), [None if self.db.id_type == "str" else -1] * 5
            assert nearest.ids[row].tolist() == (order + padding)[:5]
            assert others.ids[row].tolist() == ([each for each in order if each != own[row]] + padding)[:5]
            assert view.nearest(x, 5, where=where).ids.tolist() == order[:5]
            assert view.nearest(x, 5, where=where, max_checks=10**6, exclude=order[:1]).ids.tolist() == order[1:6]
            assert view.nearest(x, 5, where=where, among=order[1::2] + own[:0]).ids.tolist() == order[1::2][:5]
            assert within[row].ids.tolist() == view.within(x, 2, sort=True, where=where).ids.tolist() == order[:count]
            assert view.count_within(x, 2, where=where) == count
            inside = sorted(ids[i] for i in np.flatnonzero((abs(points - x) <= 3).all(axis=1)))
            assert sorted(view.box(x - 3, x + 3, where=where)) == inside
            assert view.count_box([x - 3], [x + 3], where=where) == [len(inside)]
        assert [each for _, each in view.iter_nearest(x, where=where)] == order

    def run(self, steps):
        choices = [self.insert, self.load, self.upsert, self.upsert_one, self.update, self.delete, self.transaction] * 2
        with self.db:
            for step in self.some([*choices, self.delete_where, self.compact, self.alter] * steps, steps):
                step()
                self.verify()
            assert self.db.check() == []
        kdstore.salvage(self.path, self.path + "-saved")
        with kdstore.open(self.path + "-saved") as self.target:
            self.verify()


def run_histories(seeds, id_type):
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            History(folder, seed, id_type).run(14)


@pytest.mark.parametrize("id_type", ["int", "str"])
def test_any_history_agrees_with_the_model(id_type):
    run_histories(range(14), id_type)


@pytest.mark.parametrize("hashes", [1, 7])
def test_strings_that_have_one_hash_stay_apart(monkeypatch, hashes):
    real = string_ids.hashes_of
    monkeypatch.setattr(string_ids, "hashes_of", lambda strings: real(strings) // SLOTS % hashes * SLOTS)
    run_histories(range(20, 24), "str")


def test_histories_pass_the_checks_of_the_debug_mode():
    script = "from test_field_histories import run_histories; run_histories(range(3), 'str')"
    env = os.environ | {"KDSTORE_DEBUG": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
