"""Makes the n-th step of a write kill the process, or fail for want of space."""

import errno
import itertools
import os
import signal
from contextlib import nullcontext

import pytest
from soaking.children import Child

from kdstore.storage.environment import Environment
from kdstore.storage.faults import translated

STEPS = [(os, name) for name in ("mkdir", "chmod", "fsync", "replace", "rename", "unlink", "rmdir", "ftruncate")]
STEPS += [(Environment, "commit")]


def fail_at(step, failure, action):
    """Call `failure` at that point, of those before and after each step. Returns whether it was reached."""
    counter = itertools.count()

    def wrapped(function):
        def call(*args, **keywords):
            if next(counter) == step:
                failure(function.__name__)
            result = function(*args, **keywords)
            # Between two calls of the operating system, after one is as good as before the next.
            if function.__name__ in ("commit", "replace", "rename") and failure is die and next(counter) == step:
                failure(function.__name__)
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in STEPS:
            patch.setattr(owner, name, wrapped(getattr(owner, name)))
        action()
    return next(counter) > step


def die(step=None):
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_space(step):
    with translated("the store") if step == "commit" else nullcontext():  # as the real commit would
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def kill_at(step, action):
    return Child(fail_at, step, die, action).result(if_killed=True)
