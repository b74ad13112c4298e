"""Makes sure, before a write takes the lock, that none of its kernels will have to be compiled."""

from collections.abc import Callable

from kdstore import precompile
from kdstore.interrupts import Result
from kdstore.precompile.work import Work
from kdstore.storage.layout import Layout

_prepared: set[tuple[object, ...]] = set()


class _UnpreparedError(Exception):
    """Takes the arguments of `prepare` out of the lock."""


def prepare(work: Work, layout: Layout | None) -> None:
    """Compile whatever the work can need that is not in the cache. Without a layout, only what all stores share."""
    _is_ready(work, layout, may_compile=True)


def require(work: Work, layout: Layout) -> None:
    """Under the lock, end an attempt of `retrying` if the work could compile. Nothing must have been changed yet."""
    if not _is_ready(work, layout, may_compile=False):
        raise _UnpreparedError(work, layout)


def retrying(attempt: Callable[[], Result]) -> Result:
    """Call `attempt`, which takes a lock and releases it. If it `require`s more, prepare that and call it again."""
    while True:
        try:
            return attempt()
        except _UnpreparedError as error:
            wanted = error.args
        prepare(*wanted)


def _is_ready(work: Work, layout: Layout | None, may_compile: bool) -> bool:
    key = (work,) if layout is None else (work, type(layout.space), layout.dim, layout.dtype, layout.id_type)
    if key not in _prepared:
        for kernel, kinds in precompile.catalogue.variants(work, layout):
            if not kernel.fetch(kinds):
                if not may_compile:
                    return False
                kernel.load(kinds)
        _prepared.add(key)
    return True
