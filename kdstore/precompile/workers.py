"""Compiles kernels into the cache on every core. Numba compiles on one thread, for one target, so each is a process.

They run none of the code that they compile. `multiprocessing` would run the caller's script again in each of them.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any

from kdstore import machine
from kdstore.errors import Error
from kdstore.jit import debug, internals, targets
from kdstore.jit.targets import Target
from kdstore.precompile import catalogue
from kdstore.precompile.work import Work
from kdstore.results import OnProgress, Progress
from kdstore.storage.layout import Layout

_BYTES_A_WORKER = 512 << 20
_MOST_WORKERS = 16  # more would only wait for the longest kernel
_SCRIPT = f"import sys, {__name__} as workers; workers.serve(int(sys.argv[1]))"


def compile_all(layout: Layout, places: list[int], target: Target, progress: OnProgress) -> None:
    """Compile the variants at these places among all of the layout's."""
    count = min(len(places), machine.cores(), max(1, machine.memory_bytes() // _BYTES_A_WORKER), _MOST_WORKERS)
    waiting, done = sorted(places), 0  # taken from the end, where the searches are, since those take longest
    progress(Progress("compiling", done, len(places)))
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile())
        busy = [_start(target, log, stack) for _ in range(count)]
        idle = list(busy)
        while busy:
            try:
                for worker in idle:
                    worker.send((layout, waiting.pop())) if waiting else busy.remove(worker)
                ready = wait(busy) if busy else []
                idle = [worker for worker in busy if worker in ready and worker.recv()]
            except (EOFError, ConnectionError):
                log.seek(0)
                said = log.read().decode(errors="replace").strip() or "it was killed, perhaps for lack of memory"
                raise Error(f"a process that was compiling kernels failed: {said}") from None
            done += len(idle)
            progress(Progress("compiling", done, len(places)))


def _start(target: Target, log: IO[bytes], stack: ExitStack) -> Any:
    """Start a worker, which ends with the stack, and return the connection to it."""
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "NUMBA_CACHE_DIR": internals.cache_folders()[0],
        "KDSTORE_DEBUG": str(int(debug.IS_ON)),
    }
    if target != targets.own():
        variables |= {"NUMBA_CPU_NAME": target.cpu, "NUMBA_CPU_FEATURES": target.features}
    ours, theirs = Pipe()
    stack.enter_context(ours)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SCRIPT, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | variables,
            pass_fds=[theirs.fileno()],
        )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return ours


def serve(descriptor: int) -> None:
    """Compile each variant that is asked for, until the parent is gone."""
    with Connection(descriptor) as parent, suppress(EOFError, ConnectionError):
        while True:
            layout, place = parent.recv()
            kernel, kinds = catalogue.variants(Work.ANY, layout)[place]
            kernel.compile(kinds)
            parent.send(True)
