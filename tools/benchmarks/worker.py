"""One side of `compare`: a process that measures the rows that it is asked for, and pauses for the other side."""

import os
import pickle
import sys
import time
import traceback
from dataclasses import replace
from functools import cache
from typing import Any

import kdstore
from benchmarks import suites, timing
from benchmarks.datasets import COMMON
from benchmarks.rows import Row, Skipped

# A round of these takes seconds, so a pass has only one.
SLOW_SUITES = ("loads", "records", "commands", "files")


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that nothing printed can pass for a reply
    bench, resumed = pickle.load(sys.stdin.buffer), 0.0

    def reply(answer: Any) -> Any:
        """Send an answer, and wait for the next request."""
        nonlocal resumed
        pickle.dump(answer, replies)
        replies.flush()
        if not sys.stdin.buffer.peek(1):
            sys.exit()
        resumed = time.perf_counter()
        return pickle.load(sys.stdin.buffer)

    @cache
    def rows(suite: str, number: int) -> dict[str, Row]:
        """List the rows anew for each pass, since rows that share a measurement keep it."""
        if number == 0:
            bench.release(keep=COMMON)
        settings = replace(bench, rounds=1) if suite in SLOW_SUITES else bench
        return {row.name: row for row in suites.load(suite).rows(settings)}

    timing.before_timing.append(lambda: time.perf_counter() - resumed > bench.turn_seconds and reply(None))
    answer: Any = kdstore.__file__
    while True:
        suite, name, number = reply(answer)
        try:
            answer = rows(suite, number)[name].measure()
        except Skipped as reason:
            answer = reason
        except Exception:
            answer = RuntimeError(f"in {kdstore.__file__}:\n{traceback.format_exc()}")


if __name__ == "__main__":
    main()
