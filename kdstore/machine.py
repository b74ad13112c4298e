"""The cores and memory that this process may use."""

import os
import resource
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


def in_parallel(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int, stop: threading.Event | None = None
) -> list[Result]:
    """Map over threads that last for this call only, so that a fork or an exit finds no pool.

    The calling thread works too, which lets it hear Ctrl-C. On any failure, `stop` is set.
    """
    if workers == 1 or len(items) <= 1:
        return [work(item) for item in items]
    results: dict[int, Result] = {}
    failures: list[BaseException] = []
    turns, stopping = iter(range(len(items))), stop or threading.Event()

    def take_turns() -> None:
        try:
            for turn in turns:
                if stopping.is_set():
                    return
                results[turn] = work(items[turn])
        except BaseException as failure:
            failures.append(failure)
            stopping.set()

    threads = [threading.Thread(target=take_turns) for _ in range(min(workers, len(items)) - 1)]
    try:
        for thread in threads:
            with suppress(RuntimeError):  # no thread to be had: the others do its share
                thread.start()
        take_turns()
        _join(threads)
    finally:
        stopping.set()
        _join(threads)
    if failures:
        raise failures.pop(0)
    return [results[turn] for turn in range(len(items))]


def _join(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread.is_alive():
            thread.join()
