"""A column beside the labels goes through every part of a store, with no code that knows of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from harness import SMALL_MEMORY, points

import kdstore
from kdstore.inputs import columns as inputs
from kdstore.records.column_kind import ColumnKind
from kdstore.records.columns import KINDS
from kdstore.storage import header
from kdstore.storage.directory import Directory
from kdstore.storage.layout import LABELS, Column, Layout


@dataclass(frozen=True)
class WeighedBatch(kdstore.Batch):
    weights: Any = None


def weights_in(db):
    found, pages = {}, [db.inspect()[0]["first_page"]]
    while pages:
        page = db.inspect(pages.pop())
        pages += [child["page"] for child in page.get("children", ())]
        found.update({record["id"]: (record["label"], record["weight"]) for record in page.get("records", ())})
    assert db.check() == []  # so the record table has the same
    return found


@pytest.mark.parametrize("dtype", ["float64", "int16"])
def test_a_second_column_follows_its_records(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(Layout, "schema", (LABELS, Column(1, "weight", "numbers", np.dtype(dtype))))
    monkeypatch.setattr(header, "_layout", header._layout.__wrapped__)  # its cache has layouts of the usual schema
    monkeypatch.setitem(inputs.CHECKS, "numbers", lambda values, _: (np.array(values, dtype), None))
    monkeypatch.setitem(KINDS, "numbers", ColumnKind())
    Directory(str(tmp_path / "s")).create(Layout(2, np.dtype(np.float64), "euclidean", 8), None)
    expected = {}
    with kdstore.open(tmp_path / "s", memory=SMALL_MEMORY) as db:
        # The small loads are inserts, which fill and split leaves. The last is a rewrite, by way of spill files.
        for count, label in [(30, None), (1, None), (40, "a"), (3, None), (3000, "b")]:
            ids = len(expected) + np.random.default_rng(0).permutation(count)
            db.load(WeighedBatch(points(count, count), ids, label, None, ids + 1))
            expected.update({i: (label, i + 1) for i in ids.tolist()})
            assert weights_in(db) == expected
        db.upsert(points(10), range(10), labels="c")
        db.insert([0.5, 0.5], 5000)
        db.delete(range(20, 3000, 2))
        expected.update({i: ("c", i + 1) for i in range(10)} | {5000: (None, 0)})
        expected = {i: values for i, values in expected.items() if i not in range(20, 3000, 2)}
        assert weights_in(db) == expected
        db.compact()
        assert weights_in(db) == expected
    kdstore.salvage(tmp_path / "s", tmp_path / "saved")
    with kdstore.open(tmp_path / "saved") as db:
        assert weights_in(db) == expected
