"""Flips one bit at a time in a store's data file, and compares every kind of answer with the right one."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import kdstore
from kdstore.storage import btree, survey
from kdstore.storage.directory import Directory
from kdstore.storage.layout import LMDB_HEADER
from kdstore.storage.readers import Pin
from soaking.ledger import LANES, Ledger

META_BYTES = 152
_QUERIES = np.random.default_rng(0).random((200, 2))
_EVERYWHERE = [-np.inf] * 2, [np.inf] * 2


def run(folder: Path, count: int, seed: int) -> dict[str, Any]:
    random, ledger, path = np.random.default_rng(seed), Ledger(seed), folder / "store"
    with kdstore.open(path, dim=2) as db:
        ledger.begin(db)
        for turn in range(3 * LANES):  # leaves replaced pages in the file, whose checksums are still right
            ledger.step(db, turn % LANES)
    probe, figures = Probe(path), {}
    for name, offsets in zip(("stored pages", "LMDB's own pages"), live_bytes(path), strict=True):
        outcomes = Counter[str]()
        for at, bit in zip(
            random.choice(offsets, count).tolist(), random.integers(8, size=count).tolist(), strict=True
        ):
            with flipped(path, at, bit):
                outcome = probe.outcome()
            # LMDB's links have no checksum, so a flip can turn one to a replaced page. Only `check` can tell.
            allowed = ("harmless", "reported") if name == "stored pages" else ("harmless", "reported", "outdated")
            assert outcome in allowed, f"bit {bit} of byte {at}, in {name}: {outcome}"
            outcomes[outcome] += 1
        figures[name] = ", ".join(f"{number} {outcome}" for outcome, number in outcomes.most_common())
    return figures


class Probe:
    """Learns a sound store's answers, to compare them with those after damage."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with kdstore.open(path) as db:
            self._ids = np.sort(db.box(*_EVERYWHERE))
            self._right = [ask() for ask in self.questions(db)]

    def questions(self, db: kdstore.Store) -> list[Callable[[], Any]]:
        return [
            lambda: (len(db), db.info()["bounds"]),
            lambda: [column.tobytes() for column in db.nearest(_QUERIES, 5)],
            lambda: db.within(_QUERIES, 0.05, sort=True).ids.tobytes(),
            lambda: db.count_box(_QUERIES, _QUERIES + 0.3).tobytes(),
            lambda: np.sort(db.box(*_EVERYWHERE)).tobytes(),
            lambda: _columns(db.get(self._ids, missing="skip")),
            lambda: [_columns(batch) for batch in db.iter_box(payloads=False)],
            lambda: db.inspect(),
        ]

    def outcome(self) -> str:
        """Harmless, reported, outdated (a wrong answer, which `check` reports), or what else went wrong."""
        try:
            db = kdstore.open(self._path)
        except kdstore.CorruptStoreError:
            return "reported"
        is_refused = is_wrong = False
        with db:
            for ask, right in zip(self.questions(db), self._right, strict=True):
                try:
                    is_wrong |= ask() != right
                except kdstore.CorruptStoreError:
                    is_refused = True
            if db.check():
                return "outdated" if is_wrong else "reported"
        return "check missed it" if is_wrong or is_refused else "harmless"


def live_bytes(path: Path) -> tuple[Any, Any]:
    """The offsets of the bytes in use: in kdstore's values, and in LMDB's meta pages, index and free list."""
    pin = Pin()
    state = Directory(str(path)).pin(pin)
    data, meta = state[1].data, state[1].meta
    size = meta.page_size
    ours, lmdbs = [], [(0, META_BYTES), (size, META_BYTES)]
    for root, values in ((meta.root, ours), (meta.free_root, lmdbs)):
        for page, nodes in survey.pages(data, size, root, _fail):
            lmdbs += [(page * size, LMDB_HEADER + 2 * len(nodes)), *((node, btree.NODE_BYTES) for node in nodes)]
            for node, (_, at, length) in zip(nodes, survey.values_in(data, size, page, nodes, _fail), strict=False):
                values.append((at, length))
                if at // size != page:
                    lmdbs += [(node + btree.NODE_BYTES, 8), (at - LMDB_HEADER, LMDB_HEADER)]
    pin.clear()
    stored, own = (np.concatenate([np.arange(at, at + length) for at, length in spans]) for spans in (ours, lmdbs))
    return stored, own


def data_file(path: Path | str) -> Path:
    return Path(Directory(str(path)).current_path(), "data.mdb")


@contextmanager
def flipped(path: Path | str, at: int, bit: int) -> Iterator[None]:
    with open(data_file(path), "r+b") as file:
        original = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([original[0] ^ 1 << bit]), at)
        try:
            yield
        finally:
            os.pwrite(file.fileno(), original, at)


def _columns(batch: kdstore.Batch) -> tuple[Any, ...]:
    return batch.points.tobytes(), batch.ids.tobytes(), batch.labels, batch.payloads


def _fail(problem: str) -> None:
    raise AssertionError(problem)
