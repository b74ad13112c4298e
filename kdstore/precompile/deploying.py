"""Compiles all that a store can need into the cache, as code that other machines can run too."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kdstore.errors import InvalidInputError, StorageError
from kdstore.jit import cache, targets
from kdstore.jit.targets import Target
from kdstore.precompile import catalogue, preparing, workers
from kdstore.precompile.work import Work
from kdstore.results import OnProgress, Progress
from kdstore.storage.layout import Layout


class Report(NamedTuple):
    cpu: str
    total: int
    compiled: int  # the others were in the cache
    folder: Path | None  # where they were written


def fill_cache(layout: Layout, cpu: str | None, progress: OnProgress) -> Report:
    """Compile for a level of this architecture; by default, for the highest that this processor reaches."""
    levels = {level.cpu: level for level in targets.own().levels()}
    if cpu is not None and cpu not in levels:
        raise InvalidInputError(
            f"on {targets.own().architecture}, kernels can be compiled for {', '.join(levels) or 'this processor only'}"
            f", not for {cpu}: for another architecture, compile on it or under an emulator"
        )
    return _fill(layout, [targets.portable()[0] if cpu is None else levels[cpu]], progress)


def load_all(layout: Layout, progress: OnProgress) -> None:
    """Fill the cache, if it can be written and has no portable code yet, and load everything into this process."""
    if cache.writable_folder() is not None:
        _fill(layout, targets.portable(), progress)
    variants = catalogue.variants(Work.ANY, layout)
    for done, (kernel, kinds) in enumerate(variants, 1):
        kernel.load(kinds)
        progress(Progress("loading", done, len(variants)))
    preparing.prepare(Work.ANY, layout)


def _fill(layout: Layout, accepted: Sequence[Target], progress: OnProgress) -> Report:
    """Compile, for the first of these targets, what the cache has for none of them."""
    layout = replace(layout, fields=(), id_type="str")  # which needs the most
    variants, target = catalogue.variants(Work.ANY, layout), accepted[0]

    def find_missing() -> list[int]:
        return [place for place, (kernel, kinds) in enumerate(variants) if not kernel.is_cached(kinds, accepted)]

    if not (missing := find_missing()):
        return Report(target.cpu, len(variants), 0, None)
    if (folder := cache.writable_folder()) is None:
        raise StorageError("there is nowhere to keep compiled kernels: set NUMBA_CACHE_DIR to a writable folder")
    workers.compile_all(layout, missing, target, progress)
    if lost := find_missing():
        raise StorageError(
            f"{len(lost)} compiled kernels did not reach {folder}: the disk is full, "
            "or kdstore's files or Numba's settings have changed since this process began"
        )
    return Report(target.cpu, len(variants), len(missing), folder)
