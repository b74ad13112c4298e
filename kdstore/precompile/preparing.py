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
    """Load or compile whatever the work can need. Without a layout, only what all stores share.

    Even loading must not wait until the lock is held, since it waits for any thread that is compiling.
    """
    if not _is_prepared(work, layout):
        for kernel, kinds in precompile.catalogue.variants(work, layout):
            kernel.load(kinds)
        _prepared.add(_key(work, layout))


def require(work: Work, layout: Layout) -> None:
    """Under the lock, end an attempt of `retrying` unless the work is prepared. Nothing must have been changed yet."""
    if not _is_prepared(work, layout):
        raise _UnpreparedError(work, layout)


def retrying(attempt: Callable[[], Result]) -> Result:
    """Call `attempt`, which takes a lock and releases it. If it `require`s more, prepare that and call it again."""
    while True:
        try:
            return attempt()
        except _UnpreparedError as error:
            wanted = error.args
        prepare(*wanted)


def _is_prepared(work: Work, layout: Layout | None) -> bool:
    return _key(work, layout) in _prepared


def _key(work: Work, layout: Layout | None) -> tuple[object, ...]:
    return (work,) if layout is None else (work, type(layout.space), layout.dim, layout.dtype, layout.id_type)
