"""Runs Numba and LLVM where neither Ctrl-C nor a fork can split their work.

An exception at an arbitrary line of theirs can leave a lock held or a table half filled, which breaks every later
compilation. Python runs signal handlers on the main thread alone, so the work is done on another.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import TypeVar

from kdstore import forking
from kdstore.jit.internals import BARE_LOCKS, compiler_lock
from kdstore.threads import Job, Stop, cancel_all

Result = TypeVar("Result")


class _Abandoned(BaseException):
    """Unwinds the compiler. Numba would take an `Exception` for a fault in the kernel, and remember it."""


_this_thread = threading.local()  # has the `stop` of the work that it is doing


def shielded(work: Callable[[], Result]) -> Result:
    """Do the work under Numba's lock. Ctrl-C is raised once the work has ended, or reached `stop_if_interrupted`."""
    results: list[Result] = []
    failures: list[BaseException] = []
    stop, has_begun = Stop(), _thread.allocate_lock()
    # A fork that is waiting for the caller would keep the new thread from postponing it too.
    is_postponed = forking.is_postponed()

    def run() -> None:
        has_begun.release()
        try:
            _this_thread.stop = stop
            with nullcontext() if is_postponed else forking.postponed(), compiler_lock:
                results.append(work())
        except BaseException as failure:
            failures.append(failure)

    job = Job(run)
    has_begun.acquire()
    try:
        # If no thread can be had, `finish` does the work on this one.
        with suppress(RuntimeError):
            if not sys.is_finalizing():
                _thread.start_new_thread(job.finish, ())
                has_begun.acquire()
        job.finish()
    except BaseException:
        stop.set()
        cancel_all([job])
        raise
    if failures:
        raise failures.pop()
    return results[0]


def stop_if_interrupted() -> None:
    """Call this from shielded work, wherever an exception does no harm."""
    if _this_thread.stop.is_set():
        raise _Abandoned


# A child would inherit these from any other user of Numba.
for _lock in BARE_LOCKS:
    forking.hold_during_forks(_lock)
