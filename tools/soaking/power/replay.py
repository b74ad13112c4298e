"""Cuts the power after every event of a record, in several ways, and opens what is left."""

import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kdstore
from soaking import streams
from soaking.power.disk import MAPPED_FILES, SURVIVALS, Disk, tree_digest, write_tree
from soaking.power.events import Acknowledged, Called, Event, Observed, Progressed, Tree
from soaking.power.record import record
from soaking.power.workload import DISKS, SHARED, STORE
from soaking.states import random_records, state_of

_FURTHER_IDS = range(10**6, 10**6 + 3)


class Image(NamedTuple):
    """The files that a power loss left, and the states that they may hold. None stands for no store.

    Threads leave too many states to list, so a store of streams is judged by each one's acknowledged writes.
    """

    files: Tree
    allowed: frozenset[str | None]
    acknowledged: tuple[int, ...]
    disk: str
    call: str
    moment: str


def run(folder: Path, count: int, seed: int) -> dict[str, Any]:
    """Record and replay whole workloads until at least `count` different images have been opened."""
    random, during, events_seen = np.random.default_rng(seed), Counter[str](), 0
    inspector = Inspector(folder)
    while during.total() < count:
        for disk, events in record(folder / "recorded", int(random.integers(2**32))).items():
            require_whole(events)
            events_seen += len(events)
            for image in images(disk, events, random):
                inspector.inspect(image)
                during[f"in or after {image.call}"] += 1
        shutil.rmtree(folder / "recorded")
    return {"images": during.total(), "events": events_seen, **during}


def require_whole(events: list[Event]) -> None:
    """Prove that the record misses nothing: after each call, it gives the files that were really there."""
    model = Disk()
    for place, event in enumerate(events):
        model.apply(event)
        if isinstance(event, Observed):
            replayed = tree_digest(model.image("everything", np.random.default_rng(0)), MAPPED_FILES)
            assert replayed == event.files, f"the record has missed a change before event {place}"


def images(disk: str, events: list[Event], random: np.random.Generator, share: float = 1) -> Iterator[Image]:
    """Yield the images of every prefix of the events, or a random share of them, without repeats."""
    model, seen, call = Disk(), set(), ""
    outcomes = (event.state for event in events if isinstance(event, Observed))
    allowed, outcome = frozenset([None]), None
    acknowledged = [0] * streams.TEAM
    for place, event in enumerate(events):
        model.apply(event)
        if isinstance(event, Called):
            call, outcome = event.name, next(outcomes)
            allowed |= {outcome}
        elif isinstance(event, Acknowledged):
            allowed = frozenset([outcome])
        elif isinstance(event, Progressed):
            acknowledged[event.stream] = event.length
            if isinstance(events[place + 1], Progressed):  # the same files will be held to more
                continue
        for survival in [name for name in SURVIVALS if random.random() < share]:
            files = model.image(survival, random)
            if (key := (tree_digest(files), allowed, tuple(acknowledged))) not in seen:
                seen.add(key)
                yield Image(files, *key[1:], disk, call, f"after event {place}, where {survival} survives")


class Inspector:
    """Opens images in a scratch folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._source = folder / "image", folder / "source"
        self._records = random_records(np.random.default_rng(0), _FURTHER_IDS)
        with kdstore.open(self._source, dim=2) as source:
            source.insert([0, 0])

    def inspect(self, image: Image) -> None:
        """Require an allowed state that passes `check` and takes a further write."""
        write_tree(self._folder, image.files)
        try:
            with self._open(image) as db:
                assert (faults := db.check()) == [], faults
                count, records = len(db), self._records
                ids = [str(id) for id in _FURTHER_IDS] if db.id_type == "str" else _FURTHER_IDS
                db.insert(records.points, ids, labels=records.labels, payloads=records.payloads)
                assert (len(db), db.get(ids).payloads) == (count + len(ids), records.payloads)
                assert (faults := db.check()) == [], faults
        except (AssertionError, kdstore.Error) as error:
            raise AssertionError(
                f"power loss on {image.disk}, in or after {image.call}, {image.moment}: {error}"
            ) from error
        finally:
            shutil.rmtree(self._folder)

    def _open(self, image: Image) -> kdstore.Store:
        path = self._folder / STORE
        try:
            db = kdstore.open(path)
        except kdstore.StoreNotFoundError:
            assert None in image.allowed, "the store is lost"
            if DISKS[image.disk] == "open":
                return kdstore.open(path, dim=2)
            if DISKS[image.disk] == "restore":
                kdstore.restore(path, self._source)
            else:
                with kdstore.open(self._source) as source:
                    source.backup(path)
            return kdstore.open(path)
        if image.disk == SHARED:
            streams.verify(db, image.acknowledged)
        else:
            assert (state := state_of(db)) in image.allowed, f"it holds {state}, and not one of {set(image.allowed)}"
        return db
