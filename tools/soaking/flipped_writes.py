"""Flips one bit in LMDB's own pages and then writes. A write may be refused, but it may not do harm."""

import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import kdstore
from kdstore.storage import btree, survey
from kdstore.storage.layout import LMDB_HEADER
from soaking.children import Child
from soaking.flips import META_BYTES, data_file

KINDS = ("meta pages", "index branches", "index leaves", "overflow headers", "free list")
MOMENTS = ("while closed", "while open, after a write", "with a zeroed reader table")

_RECORDS = 2400
_GRID = 4
_CELLS = [(np.array([x, y]) / _GRID, np.array([x + 1, y + 1]) / _GRID) for x in range(_GRID) for y in range(_GRID)]

# By id: a record's point, and its payload.
Records = dict[int, tuple[list[float], Any]]


def run(folder: Path, count: int, seed: int) -> dict[str, Any]:
    random, outcomes = np.random.default_rng(seed), {kind: Counter[str]() for kind in KINDS}
    records = _build(folder / "original", random)
    for turn, own in enumerate(random.spawn(count)):
        kind, moment = KINDS[turn % len(KINDS)], MOMENTS[turn % len(MOMENTS)]
        try:
            outcomes[kind][Child(_trial, folder, records, kind, moment, own).result()] += 1
        except AssertionError as error:
            error.add_note(f"at flip {turn}, in {kind}, {moment}")
            raise
    return {
        "flips": count,
        **{kind: ", ".join(f"{n} {outcome}" for outcome, n in seen.most_common()) for kind, seen in outcomes.items()},
    }


def _build(path: Path, random: np.random.Generator) -> Records:
    """Make a store whose LMDB index has three levels, and whose free list has two."""
    with kdstore.open(path, dim=2) as db:
        writer = _Writer(db, {}, random)
        writer.insert(_RECORDS)
        with db.snapshot():  # no freed page can be reused meanwhile, so each commit adds a record to the free list
            writer.update_range()
            for _ in range(40):
                writer.move(2)
        writer.write_a_mix()
        assert writer.refused == 0 and db.check() == []
        assert _Readable(db, writer.records).payloads == writer.records.keys()
    return writer.records


def _trial(folder: Path, records: Records, kind: str, moment: str, random: np.random.Generator) -> str:
    path = _copy(folder / "original", folder / "store")
    writer = _Writer(None, records, random)
    if moment == "while open, after a write":
        writer.db = kdstore.open(path)
        writer.move(3)
        assert writer.refused == 0
    elif moment == "with a zeroed reader table":
        table = data_file(path).with_name("lock.mdb")
        table.write_bytes(bytes(table.stat().st_size))
    flip = _flip(data_file(path), kind, random)
    # Copies show what a new process would read, and leave the writer's handle unwarned.
    writer.required = _Readable(_open(_copy(path, folder / "before")), records)
    if writer.db is None:
        writer.db = _open(path)
    if writer.db is None:
        return "refused at open"
    writer.write_a_mix()
    for view, db in {"its handle": writer.db, "a copy": _open(_copy(path, folder / "after"))}.items():
        lost = writer.required.without(_Readable(db, records))
        assert not lost, f"after {flip} and {writer.history}, {view} cannot read {lost}"
        if writer.deleted:
            with suppress(kdstore.CorruptStoreError):
                assert not len(db.get(writer.deleted, missing="skip")), f"after {flip}, deleted records are back"
    return "with a write refused" if writer.refused else "with every write made"


def _copy(path: Path, target: Path) -> Path:
    shutil.rmtree(target, ignore_errors=True)
    return shutil.copytree(path, target)


def _open(path: Path) -> kdstore.Store | None:
    try:
        return kdstore.open(path)
    except kdstore.Error:
        return None


def _flip(file: Path, kind: str, random: np.random.Generator) -> str:
    """Choose a part first, so that small ones such as page headers get their share."""
    parts = lmdb_parts(file)[kind]
    part = sorted(parts)[random.integers(len(parts))]
    start, length = parts[part][random.integers(len(parts[part]))]
    at, bit = start + int(random.integers(length)), int(random.integers(8))
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), bytes([os.pread(opened.fileno(), 1, at)[0] ^ 1 << bit]), at)
    return f"flipping bit {bit} of byte {at} (byte {at - start} of {part})"


def lmdb_parts(file: Path) -> dict[str, dict[str, list[tuple[int, int]]]]:
    """Return the offset and length of everything in use in LMDB's own pages, by kind of page and by part."""
    data = memoryview(file.read_bytes())
    size = survey.read_page_size(data)
    meta = max((survey.read_meta(data, size, turn) for turn in (0, 1)), key=lambda meta: meta.txn_id)
    found = {kind: defaultdict(list) for kind in KINDS}
    found["meta pages"]["a meta page"] = [(0, META_BYTES), (size, META_BYTES)]
    for root in (meta.root, meta.free_root):
        for page, nodes in survey.pages(data, size, root, _fail):
            index = "index leaves" if btree.is_leaf(data, size, page) else "index branches"
            parts = found[index if root == meta.root else "free list"]
            parts["a page's header"].append((page * size, LMDB_HEADER))
            parts["a page's offsets"].append((page * size + LMDB_HEADER, 2 * len(nodes)))
            parts["a node's header"] += [(node, btree.NODE_HEADER) for node in nodes]
            keyed = nodes if index == "index leaves" else nodes[1:]
            parts["a key"] += [(node + btree.NODE_HEADER, 8) for node in keyed]
            for node, (_, at, length) in zip(nodes, survey.values_in(data, size, page, nodes, _fail), strict=False):
                if at // size != page:
                    parts["a link to overflow pages"].append((node + btree.NODE_BYTES, 8))
                    found["overflow headers"]["an overflow header"].append((at - LMDB_HEADER, LMDB_HEADER))
                if root == meta.free_root:
                    parts["a list of pages"].append((at, length))
                    # A flip in a page number's low byte gives another page of the file, which may be in use.
                    parts["a listed number's low byte"] += [(word, 1) for word in range(at, at + length, 8)]
    return found


def _fail(problem: str) -> None:
    raise AssertionError(problem)


class _Readable:
    """The ids whose points, and whose payloads, a store gives rightly, and the cells that its tree does."""

    def __init__(self, db: kdstore.Store | None, records: Records) -> None:
        self.points, self.payloads, self.cells = set(), set(), set()
        if db is None:
            return
        ids = np.array(sorted(records), np.int64)
        for batch in _readable_batches(db, ids, payloads=False):
            rows = zip(batch.ids.tolist(), batch.points.tolist(), strict=True)
            self.points.update(i for i, point in rows if point == records[i][0])
        for batch in _readable_batches(db, np.array(sorted(self.points), np.int64), payloads=True):
            rows = zip(batch.ids.tolist(), batch.payloads, strict=True)
            self.payloads.update(i for i, payload in rows if payload == records[i][1])
        points = np.array([records[i][0] for i in ids.tolist()])
        for cell, (lo, hi) in enumerate(_CELLS):
            with suppress(kdstore.CorruptStoreError):
                if np.array_equal(np.sort(db.box(lo, hi)), ids[((lo <= points) & (points <= hi)).all(axis=1)]):
                    self.cells.add(cell)

    def without(self, other: "_Readable") -> list[str]:
        lost = {name: sorted(ours - getattr(other, name)) for name, ours in vars(self).items()}
        return [f"{len(some)} {name}, such as {some[:3]}" for name, some in lost.items() if some]


def _readable_batches(db: kdstore.Store, ids: Any, payloads: bool) -> list[kdstore.Batch]:
    try:
        return [db.get(ids, payloads=payloads, missing="skip")]
    except kdstore.CorruptStoreError:
        halves = np.array_split(ids, 2) if len(ids) > 1 else []
        return [batch for half in halves for batch in _readable_batches(db, half, payloads)]


class _Writer:
    """Makes random writes, and keeps `records` and `required` in step with those that are acknowledged."""

    def __init__(self, db: kdstore.Store | None, records: Records, random: np.random.Generator) -> None:
        self.db, self.records, self._random = db, records, random
        self.required = _Readable(None, records)
        self.deleted: list[int] = []
        self.history: list[str] = []
        self.refused = 0

    def write_a_mix(self) -> None:
        writes = [self.delete_range, self.delete_scattered, self.update_range, lambda: self.update(self._some(3))]
        writes += [lambda: self.insert(1), lambda: self.insert(100), lambda: self.move(1), lambda: self.move(40)]
        for place in self._random.permutation(len(writes)):
            writes[place]()

    def insert(self, count: int) -> None:
        first = max([*self.records, *self.deleted], default=-1) + 1
        ids = list(range(first, first + count))
        points, payloads = self._random.random((count, 2)), self._payloads(ids)
        if self._try("insert", ids, lambda: self.db.insert(points, ids, payloads=payloads)):
            self.records.update(zip(ids, zip(points.tolist(), payloads, strict=True), strict=True))
            self.required.points.update(ids)
            self.required.payloads.update(ids)

    def move(self, count: int) -> None:
        ids, points = self._some(count), self._random.random((count, 2))
        if self._try("move", ids, lambda: self.db.upsert(points, ids)):
            self.records.update({i: (point, self.records[i][1]) for i, point in zip(ids, points.tolist(), strict=True)})
            self.required.points.update(ids)

    def update(self, ids: list[int]) -> None:
        payloads = self._payloads(ids)
        if self._try("update", ids, lambda: self.db.update(ids, payloads=payloads)):
            self.records.update({i: (self.records[i][0], payload) for i, payload in zip(ids, payloads, strict=True)})
            self.required.payloads.update(ids)

    def update_range(self) -> None:
        self.update(self._range(0.15))

    def delete_range(self) -> None:
        """Neighbouring large payloads go, which empties LMDB's pages."""
        self._delete(self._range(0.2))

    def delete_scattered(self) -> None:
        """Most of a range goes, which leaves LMDB's pages so thin that it merges them."""
        self._delete([i for i in self._range(0.2) if self._random.random() < 0.8])

    def _delete(self, ids: list[int]) -> None:
        if self._try("delete", ids, lambda: self.db.delete(ids)):
            self.deleted += ids
            for i in ids:
                del self.records[i]
            self.required.points.difference_update(ids)
            self.required.payloads.difference_update(ids)

    def _try(self, name: str, ids: list[int], write: Callable[[], object]) -> bool:
        try:
            write()
        except kdstore.Error as error:
            self.history.append(f"{name} of {len(ids)} refused with {type(error).__name__}")
            self.refused += 1
            return False
        self.history.append(f"{name} of {len(ids)}")
        return True

    def _some(self, count: int) -> list[int]:
        return self._random.choice(list(self.records), count, replace=False).tolist()

    def _range(self, share: float) -> list[int]:
        ids, count = sorted(self.records), int(share * len(self.records))
        first = self._random.integers(len(ids) - count)
        return ids[first : first + count]

    def _payloads(self, ids: list[int]) -> list[str]:
        """Their sizes put them in a record block, in LMDB's leaves, and on one or several overflow pages."""
        sizes = self._random.choice([10, 600, 1800, 3000, 9000], len(ids), p=[0.4, 0.25, 0.31, 0.02, 0.02])
        version = self._random.integers(10**6)
        return [f"{i} {version} ".ljust(size, "x") for i, size in zip(ids, sizes.tolist(), strict=True)]
