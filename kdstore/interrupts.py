"""Clean-up that Ctrl-C cannot skip.

Python raises KeyboardInterrupt on entry to any function, `__exit__` and clean-up functions included. What they
would have released then stays held for as long as the traceback lives.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from kdstore.errors import InvalidInputError

Result = TypeVar("Result")


def with_cleanup(work: Callable[[], Result], cleanup: Callable[[], object]) -> Result:
    """Call `work` and then `cleanup`. An interrupted `cleanup` is called again, so it must be safe to repeat."""
    try:
        return work()
    finally:
        try:
            cleanup()
        except BaseException:
            cleanup()
            raise


class _Exit:
    """An `__exit__` that is backed up by a finaliser, which runs when the `with` statement lets go of it."""

    def __get__(self, block: "GuardedBlock[Any] | None", owner: "type[GuardedBlock[Any]]") -> Callable[..., None]:
        if block is None:
            return owner._exit
        call = partial(block._exit)
        if not block._is_entered:  # a `with` statement looks its exit up first, and holds it to the end
            weakref.finalize(call, block._clean_up).atexit = False
        return call


class GuardedBlock(ABC, Generic[Result]):
    """A context manager for callers' own `with` blocks, where `with_cleanup` cannot be used."""

    __exit__ = _Exit()
    _is_entered = False

    def __enter__(self) -> Result:
        if self._is_entered:
            raise InvalidInputError("this with block has been used: begin a new one")
        self._is_entered = True
        try:
            return self._begin()
        except BaseException:
            self._clean_up()
            raise

    def _exit(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with_cleanup(lambda: error is None and self._succeed(), self._clean_up)

    @abstractmethod
    def _begin(self) -> Result: ...

    @abstractmethod
    def _succeed(self) -> object:
        """Finish a block that raised nothing."""

    @abstractmethod
    def _clean_up(self) -> None:
        """Release whatever is held. It may be called at any point of the other two, and more than once."""
