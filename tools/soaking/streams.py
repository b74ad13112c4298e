"""Threads whose small writes share commits, in a store with string ids and fields.

Each thread makes a stream of writes that depend only on their numbers. Each write leaves a mark that stays, so a
store shows exactly which of a stream's writes it has. A team is the threads of one process.
"""

import itertools
import mmap
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kdstore

TEAMS = 2
# So many threads of a team make blocking calls, and so many share its `writer()`.
BLOCKING, QUEUED = 6, 2
TEAM = BLOCKING + QUEUED
_FIELDS = {"stream": "int16", "number": "int32", "note": "category"}
_MOST_PENDING = 40
_CYCLE = 6

# Each id's point, the number of the last write to it, and that write's note.
Records = dict[str, tuple[list[float], int, str]]


class _Write(NamedTuple):
    method: str
    ids: list[str]
    is_refused: bool = False


class Streams:
    """`on_acknowledged` is told a stream, and how many of its writes are now known to be done."""

    def __init__(self, on_acknowledged: Callable[[int, int], object] = lambda stream, count: None) -> None:
        self._on_acknowledged = on_acknowledged
        self.acknowledged = np.frombuffer(mmap.mmap(-1, 8 * TEAMS * TEAM), np.int64)  # forked children share it

    def write(self, db: kdstore.Store, team: int, count: int | None = None) -> None:
        """Add `count` writes to each blocking stream of a team, and more to the others. With None, go on for ever."""
        has_failed = threading.Event()

        def work(stream: int) -> None:
            more = count and count * (1 if is_blocking(stream) else _CYCLE)
            numbers = itertools.islice(itertools.count(self.acknowledged.item(stream)), more)
            numbers = itertools.takewhile(lambda _: not has_failed.is_set(), numbers)
            try:
                self._call(db, stream, numbers) if is_blocking(stream) else self._queue(writer, stream, numbers)
            except BaseException:
                has_failed.set()
                raise

        with db.writer() as writer, ThreadPoolExecutor(TEAM) as pool:
            list(pool.map(work, range(team * TEAM, (team + 1) * TEAM)))

    def clear(self, db: kdstore.Store) -> None:
        db.delete(_all_ids(db))
        self.acknowledged[:] = 0

    def _call(self, db: kdstore.Store, stream: int, numbers: Iterator[int]) -> None:
        for number in numbers:
            try:
                outcome = _send(db, stream, number)
            except kdstore.DuplicateIdError as refusal:
                outcome = refusal
            self._acknowledge(stream, number, outcome)

    def _queue(self, writer: Any, stream: int, numbers: Iterator[int]) -> None:
        pending: deque[tuple[int, Future[Any]]] = deque()

        def settle(most: int) -> None:
            while pending and (len(pending) > most or pending[0][1].done()):
                number, future = pending.popleft()
                self._acknowledge(stream, number, future.exception() or future.result())

        for number in numbers:
            pending.append((number, _send(writer, stream, number)))
            settle(number % _MOST_PENDING)  # so that commits begin at all places in a stream
        settle(0)

    def _acknowledge(self, stream: int, number: int, outcome: Any) -> None:
        write = _write(stream, number)
        if write.is_refused:
            assert isinstance(outcome, kdstore.DuplicateIdError), f"{write} gave {outcome!r}"
        else:
            assert outcome == {"insert": write.ids[0], "delete": 1}.get(write.method), f"{write} gave {outcome!r}"
        self.acknowledged[stream] = number + 1
        self._on_acknowledged(stream, number + 1)


def open_store(path: Path) -> kdstore.Store:
    return kdstore.open(path, dim=2, id_type="str", fields=_FIELDS)


def is_blocking(stream: int) -> bool:
    return stream % TEAM < BLOCKING


def verify(db: kdstore.Store, acknowledged: Sequence[int]) -> list[int]:
    """Require a prefix of each stream that has all its acknowledged writes, and return the prefixes' lengths."""
    batch, stored = db.get(_all_ids(db)), [Records() for _ in acknowledged]
    assert len(batch) == len(db)
    columns = batch.ids, batch.points, *(batch.fields[name] for name in _FIELDS)
    for id, point, stream, number, note in zip(*(column.tolist() for column in columns), strict=True):
        stored[stream][id] = point, number, note
    lengths = [_longest_prefix(stream, records) for stream, records in enumerate(stored)]
    for stream, (length, least) in enumerate(zip(lengths, acknowledged, strict=True)):
        assert length >= least, f"stream {stream} has lost acknowledged writes: it has {length} of {least}"
        # One call may be under way, and a refused one after it leaves no mark.
        assert length <= least + 2 or not is_blocking(stream), f"stream {stream} has writes that nobody made"
    return lengths


def _longest_prefix(stream: int, stored: Records) -> int:
    newest = max((number for _, number, _ in stored.values()), default=-1)
    model, longest = Records(), None if stored else 0
    for number in range(newest + 2):  # a delete or a refusal may follow the newest mark
        write = _write(stream, number)
        for id in () if write.is_refused else write.ids:
            if write.method == "delete":
                del model[id]
            else:
                model[id] = model[id][0] if write.method == "update" else _point(id, number), number, _note(number)
        if number >= newest and model == stored:
            longest = number + 1
    assert longest is not None, f"stream {stream} holds no prefix of its writes"
    return longest


def _write(stream: int, number: int) -> _Write:
    """Return one of a cycle of writes to new ids. They give another result if any is missing or out of order."""
    a, b, c, d = (f"{stream}/{number // _CYCLE}/{letter}" for letter in "abçd")
    return (
        _Write("insert", [a]),
        _Write("insert", [d, a], is_refused=True),
        _Write("upsert", [b, c]),
        _Write("update", [b]),
        _Write("upsert", [a]),
        _Write("delete", [c]),
    )[number % _CYCLE]


def _send(target: Any, stream: int, number: int) -> Any:
    """Make a write on a store or a writer. One record is given bare, since that takes a path of its own."""
    method, ids, _ = _write(stream, number)
    points = [_point(id, number) for id in ids]
    arguments = (points[0], ids[0]) if len(ids) == 1 else (points, ids)
    if method == "delete":
        return target.delete(arguments[1])
    fields = {"stream": stream, "number": number, "note": _note(number)}
    return getattr(target, method)(*arguments[method == "update" :], fields=fields)


def _point(id: str, number: int) -> list[float]:
    return [number * 0.618 % 1, sum(id.encode()) * 0.414 % 1]


def _note(number: int) -> str:
    """Return a category. New ones keep coming, so that commits also extend the store's list of them."""
    return f"note {number // 5 % 200}"


def _all_ids(db: kdstore.Store) -> Any:
    return db.box([0, 0], [1, 1])
