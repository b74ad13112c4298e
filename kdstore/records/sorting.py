"""Puts any number of records in the order of their ids, within a memory budget."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from kdstore.pages.rows import Rows, in_chunks
from kdstore.pages.spill import Spill

_FAN_IN = 32  # runs that are merged at once


def in_sorted_chunks(parts: Iterable[Rows], chunk_bytes: int, directory: str) -> Iterator[Rows]:
    """Yield chunks that are each sorted, in two passes over the range of ids.

    Chunks that follow on from all before them go straight through, and the rest are merged at the end.
    """
    with ExitStack() as spills:
        tiers: list[list[Spill]] = [[]]

        def spill(chunks: Iterable[Rows]) -> Spill:
            run = spills.enter_context(Spill(directory))
            for chunk in chunks:
                step = max(1, len(chunk) * chunk_bytes // chunk.nbytes // _FAN_IN)
                for start in range(0, len(chunk), step):
                    run.write(chunk[start : start + step])
            return run

        greatest = -1
        for chunk in in_chunks(parts, chunk_bytes):
            chunk = chunk.sorted()
            if chunk.ids[0] > greatest:
                greatest = int(chunk.ids[-1])
                yield chunk
            else:
                tiers[0].append(spill([chunk]))
            del chunk
            for level, tier in enumerate(tiers):
                if len(tier) == _FAN_IN:
                    if tier is tiers[-1]:
                        tiers.append([])
                    tiers[level + 1].append(spill(_merge(tier, chunk_bytes)))
                    tier.clear()
        yield from _merge([run for tier in tiers for run in tier], chunk_bytes)


def _merge(runs: list[Spill], chunk_bytes: int) -> Iterator[Rows]:
    # Each step holds all ids up to some bound, so joining steps and sorting each chunk sorts them all.
    for chunk in in_chunks(_steps(runs), chunk_bytes):
        yield chunk.sorted()
    for run in runs:
        run.close()


def _steps(runs: list[Spill]) -> Iterator[Rows]:
    heads = {source: next(source) for source in map(iter, runs)}
    while heads:
        bound = min(head.ids[-1] for head in heads.values())
        step = []
        for source, head in list(heads.items()):
            cut = int(head.ids.searchsorted(bound, side="right"))
            step.append(head[:cut])
            if (rest := head[cut:] if cut < len(head) else next(source, None)) is None:
                del heads[source]
            else:
                heads[source] = rest
        yield Rows.join(step)
