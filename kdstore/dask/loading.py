"""Loads Dask collections. Workers compute the blocks, and the calling process writes them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise, starmap
from typing import Any

import dask.array as da
from dask.base import compute, is_dask_collection

from kdstore.dask.blocks import aligned, as_points, count_rows, require_store
from kdstore.errors import InvalidInputError
from kdstore.inputs import frames
from kdstore.inputs.arguments import as_count, is_bare
from kdstore.inputs.fields import as_mapping, as_places
from kdstore.inputs.reuse import reusable
from kdstore.inputs.sequences import as_column
from kdstore.inputs.values import is_missing
from kdstore.results import Batch, OnProgress
from kdstore.storage.layout import Layout
from kdstore.store.store import Store


def load(
    db: Store,
    source: Any,
    *,
    coords: Any = None,
    id: Any = None,
    label: Any = None,
    payload: Any = None,
    ids: Any = None,
    labels: Any = None,
    payloads: Any = None,
    fields: Any = None,
    blocks_at_once: int = 4,
    progress: OnProgress | None = None,
) -> int:
    """Load a Dask array or dataframe in one transaction, and return the count.

    With a dataframe, `coords`, `id`, `label` and `payload` name columns, as in `Store.load`. With an array, `ids`,
    `labels`, `payloads` and `fields` are the columns themselves, as in `Batch`. The first three of those can also
    name a dataframe's columns.
    """
    require_store(db)
    step, layout = as_count(blocks_at_once, "blocks_at_once"), db._newest_layout()
    if not (is_dask_collection(source) and hasattr(source, "columns")):
        if any(name is not None for name in (coords, id, label, payload)):
            raise InvalidInputError(
                "coords, id, label and payload name columns, so the source must be a Dask dataframe; "
                "an array takes ids, labels and payloads"
            )
        batches = _array_batches(layout, as_points(db, source, "source"), ids, labels, payloads, fields, step)
        return db.load(batches, progress=progress)
    if fields is not None:
        raise InvalidInputError("fields is for an array: a dataframe's columns fill the fields that have their names")
    id, label = _either("id", id, ids), _either("label", label, labels)
    payload = _either("payload", payload, None if payloads is None else _as_names(payloads))
    batches = _frame_batches(layout, source, coords, id, label, payload, step)
    return db.load(batches if payloads is None else map(_with_none_for_missing, batches), progress=progress)


def _computed(blocks: list[list[Any]], step: int) -> Iterator[tuple[Any, ...]]:
    """Yield the parts of each block, and compute the lazy ones for `step` blocks at a time."""
    for start in range(0, len(blocks), step):
        parts = compute(*(part for block in blocks[start : start + step] for part in block), traverse=False)
        width = len(blocks[start])
        yield from (parts[at : at + width] for at in range(0, len(parts), width))
        del parts  # or they would be held beside the next


def _array_batches(
    layout: Layout, points: Any, ids: Any, labels: Any, payloads: Any, fields: Any, step: int
) -> Iterator[Batch]:
    named = {} if fields is None else as_mapping(fields)
    as_places(layout.field_row, list(named))
    columns = [
        points.to_delayed().ravel(),
        *(_cut(values, points, what) for what, values in (("ids", ids), ("labels", labels), ("payloads", payloads))),
        *(_cut(values, points, f"values of {name!r}") for name, values in named.items()),
    ]
    blocks = [list(parts) for parts in zip(*columns, strict=True)]

    def as_batch(points: Any, ids: Any, labels: Any, payloads: Any, *values: Any) -> Batch:
        return Batch(points, ids, labels, payloads, dict(zip(named, values, strict=True)) or None)

    return starmap(as_batch, _computed(blocks, step))


def _cut(values: Any, points: Any, what: str) -> list[Any]:
    """Return a column's part for each block of `points`. One that is not lazy stays in this process, with its type."""
    if isinstance(values, da.Array) and values.ndim:
        return list(aligned(values, points, what).to_delayed())
    if values is None or (what not in ("ids", "payloads") and is_bare(values)):
        return [values] * len(points.chunks[0])
    count = count_rows(points, what)
    values = values.compute() if is_dask_collection(values) else values
    column = as_column(values, count, what, marks_missing=what != "payloads")
    return [column[start:stop] for start, stop in pairwise(accumulate(points.chunks[0], initial=0))]


def _frame_batches(
    layout: Layout, source: Any, coords: Any, id: Any, label: Any, payload: Any, step: int
) -> Iterator[Batch]:
    # The frame's empty model refuses wrong names before anything is computed.
    model, coords, payload = frames.TableReader(source._meta), reusable(coords, "coords"), reusable(payload, "payload")
    list(frames.batches_of(model, layout, coords, id, label, payload))
    # Only the columns that are used are computed, or read from files.
    used = [id, label, *_as_names(payload), *frames.columns_of_fields(layout, model.names).values()]
    coords = model.choose_coords(layout, coords, used)
    columns = [name for name in model.names if name in used or name in coords]
    return (
        batch
        for (part,) in _computed([[part] for part in source[columns].to_delayed()], step)
        for batch in frames.batches_of(frames.TableReader(part), layout, coords, id, label, payload)
    )


def _with_none_for_missing(batch: Batch) -> Batch:
    if batch.payloads is None:
        return batch
    payloads = [{key: None if is_missing(value) else value for key, value in each.items()} for each in batch.payloads]
    return replace(batch, payloads=payloads)


def _either(what: str, singular: Any, plural: Any) -> Any:
    if singular is not None and plural is not None:
        raise InvalidInputError(f"give {what} or {what}s, not both")
    return plural if singular is None else singular


def _as_names(names: Any) -> list[Any]:
    return [] if names is None else [names] if is_bare(names) else list(names)
