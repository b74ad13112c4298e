"""Runs work on threads that last for one call, so that a fork or an exit finds no pool.

Ctrl-C can interrupt the Python code in `threading` and `queue` while it holds a lock. These use bare locks alone.
"""

import _thread
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Stop:
    """Asks threads to give up their work."""

    def __init__(self) -> None:
        self._is_set = False

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set


class Job:
    """Does some work at most once: on a thread of its own if that gets to it first, or else by `finish`."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._running = _thread.allocate_lock()

    def start(self) -> None:
        with suppress(RuntimeError):  # there is no thread to be had, which leaves the work to `finish`
            _thread.start_new_thread(self.finish, ())

    def finish(self) -> None:
        """Do the work here, or wait for the thread that is doing it."""
        with self._running:
            work, self._work = self._work, None
            if work is not None:
                work()

    def cancel(self) -> None:
        """Drop the work if it has not begun, or else wait for its end."""
        self._work = None
        with self._running:
            pass


def cancel_all(jobs: Sequence[Job]) -> None:
    """Cancel the jobs, and wait even through Ctrl-C until none runs: the caller is about to free what they use."""
    try:
        for job in reversed(jobs):
            job.cancel()
    except BaseException:
        cancel_all(jobs)
        raise


def ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """Yield the items, while a thread makes the next one. Close it before anything that they come from."""
    made: list[Item | None] = []
    failures: list[BaseException] = []

    def make() -> None:
        try:
            made.append(next(items, None))
        except BaseException as error:
            failures.append(error)

    make()
    while not failures and (item := made.pop()) is not None:
        job = Job(make)
        try:
            job.start()
            yield item
            job.finish()
        finally:
            cancel_all([job])
    if failures:
        raise failures.pop()


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int, stop: Stop | None = None
) -> list[Result]:
    """Map `work` over the items, on up to `workers` threads. On any failure, `stop` is set.

    The calling thread is one of them, which lets it hear Ctrl-C.
    """
    if workers == 1 or len(items) <= 1:
        return [work(item) for item in items]
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    turns, stopping = iter(range(len(items))), stop or Stop()

    def take_turns() -> None:
        try:
            for turn in turns:
                if stopping.is_set():
                    return
                results[turn] = work(items[turn])
        except BaseException as failure:
            failures.append(failure)
            stopping.set()

    jobs = [Job(take_turns) for _ in range(min(workers, len(items)) - 1)]
    try:
        for job in jobs:
            job.start()
        take_turns()
        for job in jobs:
            job.finish()
    except BaseException:
        stopping.set()
        cancel_all(jobs)
        raise
    if failures:
        del failures[1:]
        raise failures.pop()  # from no variable, which would make a cycle with its traceback
    return [results[turn] for turn in range(len(items))]
