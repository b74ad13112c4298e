"""The on-disk peers, rtree and SQLite's R*Tree, and a bare LMDB environment."""

import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
from rtree import index
from scipy.spatial import cKDTree

from benchmarks.fleet import Fleet, Update
from benchmarks.machine import PAGE, io_bytes
from benchmarks.timing import Contender
from kdstore.results import Array


class Rtree:
    """Full nodes of 32 answered fastest, and nodes of 16 took inserts fastest."""

    def __init__(self, folder: Path, points: Array | None = None, capacity: int = 32) -> None:
        """Open the index in `folder`, or bulk-load `points` into a new one."""
        settings = index.Property(
            dimension=3,
            leaf_capacity=capacity,
            index_capacity=capacity,
            near_minimum_overlap_factor=capacity - 1,
            fill_factor=0.99,
            pagesize=64 * capacity,
            buffering_capacity=1_000_000,
        )
        source = () if points is None else ((np.arange(len(points)), points, points),)
        folder.mkdir(exist_ok=True)
        self.index = index.Index(str(folder / "points"), *source, properties=settings)
        self.close = self.index.close

    def nearest(self, queries: Array, k: int) -> Contender:
        tree = self.index
        return Contender(
            lambda x: tree.nearest_v(x, x, num_results=k, strict=True),
            (queries,),
            _split_by_counts,
            single=(lambda x: list(tree.nearest(x.tolist(), k)), lambda ids: ids[:k]),
        )

    def box(self, lo: Array, hi: Array) -> Contender:
        return Contender(self.index.intersection_v, (lo, hi), _split_by_counts)

    def insert(self, points: Array, ids: Array) -> None:
        """rtree has no commit: a flush, which does not sync, is the nearest thing."""
        for id, point in zip(ids.tolist(), points.tolist(), strict=True):
            self.index.insert(id, point)
        self.index.flush()


def _split_by_counts(answer: tuple[Array, Array]) -> list[Array]:
    return np.split(answer[0], np.cumsum(answer[1][:-1], dtype=np.int64))


def _connect(folder: Path, mmap: bool = True, **options: Any) -> sqlite3.Connection:
    connection = sqlite3.connect(folder / "points.db", **options)
    connection.executescript(
        "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA cache_size=-2000000;"
        f"PRAGMA mmap_size={2**31 if mmap else 0}"
    )
    return connection


class SQLite:
    """An R*Tree table of 3-D points. Each write is one durable transaction."""

    def __init__(self, folder: Path, points: Array | None = None, mmap: bool = True) -> None:
        """Open the database in `folder`, or fill a new one with `points`."""
        folder.mkdir(exist_ok=True)
        self.connection = _connect(folder, mmap)
        self.close = self.connection.close
        self.connection.execute("CREATE VIRTUAL TABLE IF NOT EXISTS points USING rtree(id, x0, x1, y0, y1, z0, z1)")
        if points is not None:
            # Neighbours inserted together share pages, which is as near as SQLite comes to a bulk load.
            order = cKDTree(points).indices
            for ids in np.array_split(order, len(order) // 1_000_000 + 1):
                self.insert(points[ids], ids)
            self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def __len__(self) -> int:
        return int(self.connection.execute("SELECT count(*) FROM points_rowid").fetchone()[0])

    def box(self, lo: Array, hi: Array) -> Contender:
        # One string of ids a box costs less than a Python tuple a hit.
        sql = (
            "SELECT group_concat(id) FROM points"
            " WHERE x1 >= ? AND y1 >= ? AND z1 >= ? AND x0 <= ? AND y0 <= ? AND z0 <= ?"
        )
        execute = self.connection.execute

        def search(edges: Array) -> list[Array]:
            texts = (execute(sql, box).fetchone()[0] or "" for box in edges.tolist())
            return [np.fromstring(text, np.int64, sep=",") for text in texts]

        # It keeps float32 bounds, rounded outward.
        return Contender(search, (np.hstack([lo, hi]),), list, slack=1e-6)

    def insert(self, points: Array, ids: Array) -> None:
        self._write("INSERT INTO points VALUES (?1, ?2, ?2, ?3, ?3, ?4, ?4)", ids, *points.T)

    def upsert(self, points: Array, ids: Array) -> None:
        self._write("INSERT OR REPLACE INTO points VALUES (?1, ?2, ?2, ?3, ?3, ?4, ?4)", ids, *points.T)

    def delete(self, ids: Array) -> None:
        self._write("DELETE FROM points WHERE id = ?", ids)

    def _write(self, sql: str, *columns: Array) -> None:
        with self.connection:
            self.connection.executemany(sql, zip(*(column.tolist() for column in columns), strict=True))


class SQLiteFleet:
    """One connection to an R*Tree table of vehicles. Outside `in_transaction`, each statement commits."""

    BUSY_SECONDS = 600

    def __init__(self, folder: Path, first: Sequence[Update] = ()) -> None:
        """Open the database in `folder`, or fill a new one with `first`."""
        connection = _connect(folder, isolation_level=None, check_same_thread=False, timeout=self.BUSY_SECONDS)
        self.folder, self._execute, self.close = folder, connection.execute, connection.close
        if first:
            self._execute("CREATE VIRTUAL TABLE fleet USING rtree(id, lat0, lat1, lon0, lon1)")
            self.in_transaction(self.move, [first[row] for row in cKDTree([each.point for each in first]).indices])
            self._execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def move(self, update: Update) -> None:
        self._execute("INSERT OR REPLACE INTO fleet VALUES (?1, ?2, ?2, ?3, ?3)", (update.id, *update.point))

    def delete(self, id: int) -> None:
        self._execute("DELETE FROM fleet WHERE id = ?", (id,))

    def in_transaction(self, make: Callable[[Any], None], changes: Sequence[Any]) -> None:
        self._execute("BEGIN IMMEDIATE")
        for change in changes:
            make(change)
        self._execute("COMMIT")

    def require_state(self, fleet: Fleet) -> None:
        points = {id: point for id, *point in self._execute("SELECT id, lat0, lon0 FROM fleet")}
        fleet.require_state("SQLite", len(points), [points[id] for id in fleet.state])


class BareLmdb:
    """Page-sized values and nothing else: the floor under a commit."""

    VALUE = bytes(PAGE - 16)

    def __init__(self, folder: Path, pages: int) -> None:
        self.environment = lmdb.open(str(folder), map_size=2**36, lib_version=0)
        self.close = self.environment.close
        self.pages = pages
        self.rng = np.random.default_rng(0)
        self._put(np.arange(pages))
        self.own_pages = 0

    def commit(self, pages: int) -> None:
        """Write about that many scattered pages, counting those that LMDB wrote for itself last time."""
        values = min(max(pages - self.own_pages, 1), self.pages)
        before = io_bytes("wchar")
        self._put(np.sort(self.rng.choice(self.pages, values, replace=False)))
        self.own_pages = (io_bytes("wchar") - before) // PAGE - values

    def _put(self, keys: Array) -> None:
        with self.environment.begin(write=True) as txn:
            txn.cursor().putmulti((key.to_bytes(8), self.VALUE) for key in keys.tolist())
