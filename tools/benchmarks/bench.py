"""One run's settings, and the points, stores and peers that its rows share."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import kdstore
from benchmarks import datasets
from benchmarks.datasets import Data
from benchmarks.machine import make_warm
from benchmarks.peers.disk import Rtree, SQLite
from benchmarks.rows import Skipped
from benchmarks.timing import TURN_SECONDS
from kdstore.results import Array

T = TypeVar("T")
# kdstore.open's result. Rows use only its public calls.
Store = Any


@dataclass
class Bench:
    scratch: Path
    cache: Path
    data: Path | None = None
    scale: float = 1.0
    seed: int = 0
    rounds: int = 3
    turn_seconds: float = TURN_SECONDS
    with_peers: bool = True
    _shared: dict[tuple[Data, Hashable], Any] = field(default_factory=dict)

    def in_short_turns(self) -> "Bench":
        """Return the same run with more and shorter turns, for rows that are many or whose calls are brief."""
        return replace(self, rounds=2 * self.rounds - 1, turn_seconds=TURN_SECONDS / 5)

    def scaled(self, count: int, least: int = 1000) -> int:
        return max(int(count * self.scale), min(count, least))

    def rng(self) -> np.random.Generator:
        """Each row starts afresh, so it does the same work alone as in a whole run."""
        return np.random.default_rng([self.seed, 1])

    def file(self, name: str) -> Path:
        if self.data is None or not (self.data / name).exists():
            raise Skipped(f"needs {name} in the --data folder")
        return self.data / name

    def shared(self, data: Data, what: Hashable, make: Callable[[], T]) -> T:
        if (data, what) not in self._shared:
            self._shared[data, what] = make()
        return self._shared[data, what]  # type: ignore[no-any-return]

    def release(self, keep: Collection[Data]) -> None:
        """Free the memory and files of every other dataset."""
        for key in reversed([key for key in self._shared if key[0] not in keep]):
            thing = self._shared.pop(key)
            if hasattr(thing, "close"):
                thing.close()
            elif isinstance(thing, Path):
                shutil.rmtree(thing)

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            yield Path(name)

    def points(self, data: Data) -> Array:
        def make() -> Array:
            if data.shape not in datasets.FILES:
                return datasets.generate(data, self.scaled(data.count))
            points = datasets.FILES[data.shape](self.file(data.shape))[: data.first]
            return points[:: len(points) // self.scaled(len(points), 5000)].copy()

        return self.shared(data, "points", make)

    def queries(self, data: Data, placement: str, count: int) -> Array:
        if placement == datasets.OTHER_PHOTOGRAPHS:
            return self.rng().permutation(np.load(self.file("sift_query.npy")))[:count]
        return datasets.place_queries(data, self.points(data), placement, count, self.rng())

    def store_path(self, data: Data) -> Path:
        """The shared store of `data`, whose ids are row numbers. Rows must leave its records as they were."""

        def make() -> Path:
            points, path = self.points(data), self.new_folder()
            with create(path, data) as db:
                fill(db, data, points, self.rng())
            return path

        return self.shared(data, "path", make)

    def store(self, data: Data) -> Store:
        make_warm(self.store_path(data))
        return self.shared(data, "store", lambda: kdstore.open(self.store_path(data)))

    def close_store(self, data: Data) -> None:
        """The next `store(data)` opens it anew."""
        if (db := self._shared.pop((data, "store"), None)) is not None:
            db.close()

    @contextmanager
    def own_store(self, data: Data, empty: bool = False) -> Iterator[Store]:
        """A freshly loaded store that a row may change."""
        points = self.points(data)
        with self.folder() as path, create(path, data) as db:
            if not empty:
                fill(db, data, points, self.rng())
            yield db

    def peer_files(self, peer: type[Rtree] | type[SQLite], data: Data) -> Path:
        """The peer's index of `data`, built into the cache unless it is there. Do not write to it."""
        points = self.points(data)
        digest = hashlib.sha256(points[:1000].tobytes()).hexdigest()[:8]
        folder = self.cache / f"{peer.__name__.lower()}-{len(points)}-{digest}"
        if not folder.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.cache) as partial:
                peer(Path(partial, "index"), points).close()
                Path(partial, "index").rename(folder)
        make_warm(folder)
        return folder


def create(path: Path, data: Data, **options: Any) -> Store:
    return kdstore.open(path, dim=data.dim, dtype=data.dtype, metric=data.metric, **options)


def payloads_for(count: int) -> list[dict[str, Any]]:
    return [{"name": f"point {row}", "size": row} for row in range(count)]


def fill(db: Store, data: Data, points: Array, rng: np.random.Generator) -> None:
    """Make row i of `points` the record with id i. In a churned store, every record has moved there."""
    first = points[rng.permutation(len(points))] if data.churned else points
    db.load(kdstore.Batch(first, payloads=payloads_for(len(points)) if data.payloads else None))
    if data.churned:
        for ids in np.array_split(rng.permutation(len(points)), 20):
            db.upsert(points[ids], ids)
