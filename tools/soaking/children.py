"""Runs a function in a forked child, which starts in milliseconds since it inherits the loaded kernels."""

import faulthandler
import os
import pickle
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any


class ChildError(AssertionError):
    """The child raised, crashed or hung."""


class Child:
    """As a context manager, it kills the child if that is still running."""

    def __init__(self, work: Callable[..., Any], *args: Any) -> None:
        read_end, write_end = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                faulthandler.enable(sys.__stderr__)
                with open(write_end, "wb") as pipe:
                    pickle.dump(_outcome(work, args), pipe)
            finally:
                os._exit(0)
        os.close(write_end)
        self._pipe = open(read_end, "rb")  # noqa: SIM115

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._pipe.closed:
            self.kill()

    def result(self, seconds: float | None = 120, if_killed: Any = ChildError) -> Any:
        """What the function returned. Unless `if_killed` is given, SIGKILL counts as a crash."""
        if not select.select([self._pipe], [], [], seconds)[0]:
            os.kill(self.pid, signal.SIGABRT)  # so that faulthandler prints where its threads are
            os.waitpid(self.pid, 0)
            self._pipe.close()
            raise ChildError(f"the child hung for {seconds} s")
        with self._pipe:
            report = self._pipe.read()
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if code == -signal.SIGKILL and if_killed is not ChildError:
            return if_killed
        if code == -signal.SIGALRM:
            raise ChildError("the child hung: its threads' stacks are on stderr")
        if code or not report:
            raise ChildError(f"the child ended with status {code}")
        succeeded, value = pickle.loads(report)
        if not succeeded:
            raise ChildError(f"the child failed:\n{value}")
        return value

    def kill(self) -> None:
        """Raises if it had already failed."""
        os.kill(self.pid, signal.SIGKILL)
        self.result(if_killed=None)


def expect_progress(seconds: int = 120) -> None:
    """End this process, and print where its threads are, unless it calls this again in that time. 0 is for ever."""
    faulthandler.unregister(signal.SIGALRM)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
    signal.alarm(seconds)


def run_module(module: str, *args: object, under: Sequence[str] = ()) -> str:
    """Run a module in a fresh interpreter that imports what this one would, and return what it prints."""
    command = [*under, sys.executable, "-m", module, *map(str, args)]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}, stdout=subprocess.PIPE)
    if done.returncode:
        raise ChildError(f"{' '.join(command)} ended with status {done.returncode}")
    return done.stdout.decode()


def _outcome(work: Callable[..., Any], args: tuple[Any, ...]) -> tuple[bool, Any]:
    try:
        return True, work(*args)
    except BaseException:
        return False, traceback.format_exc()
