"""Runs queries and loads on Dask collections. Each task opens the store by its path."""

import pickle
import re
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kdstore.axes import store_order
from kdstore.errors import InvalidInputError
from kdstore.extras import needing
from kdstore.inputs.arguments import as_count, as_distance, is_bare, show
from kdstore.inputs.arrays import as_list, require_no_unit
from kdstore.results import Array, Batch, Neighbors, OnProgress
from kdstore.store.store import Store

with needing("dask"):
    import dask.array as da
    from dask.base import compute, is_dask_collection
    from dask.delayed import delayed

__all__ = ["LazyNeighbors", "classify", "count_box", "count_within", "load", "nearest"]


class LazyNeighbors(NamedTuple):
    """Holds Dask arrays of shape `(n, k)`. Compute both in one call, or the search runs twice."""

    distances: Any
    ids: Any


def nearest(db: Store, x: Any, k: int = 1, **options: Any) -> LazyNeighbors:
    """Run `db.nearest` on each block of a Dask array of shape `(n, dim)`."""
    pairs = _map(db, "nearest", [_as_points(db, x, "x")], {"k": k, **options})
    return LazyNeighbors(pairs["distance"], pairs["id"])


def classify(db: Store, x: Any, k: int = 5, **options: Any) -> Any:
    """Run `db.classify` on each block."""
    return _map(db, "classify", [_as_points(db, x, "x")], {"k": k, **options})


def count_within(db: Store, x: Any, radius: Any, **options: Any) -> Any:
    """Run `db.count_within` on each block. `radius` is a number, or an array with one for each query."""
    x = _as_points(db, x, "x")
    if is_bare(radius):
        return _map(db, "count_within", [x], {"radius": as_distance(radius, "radius"), **options})
    return _map(db, "count_within", [x, _aligned(radius, x, "radius")], options)


def count_box(db: Store, lo: Any, hi: Any, **options: Any) -> Any:
    """Run `db.count_box` on each block of two arrays of corners."""
    lo = _as_points(db, lo, "lo")
    return _map(db, "count_box", [lo, _aligned(_as_points(db, hi, "hi"), lo, "hi", ndim=2)], options)


def load(
    db: Store,
    source: Any,
    *,
    coords: Any = None,
    ids: Any = None,
    labels: Any = None,
    payloads: Any = None,
    blocks_at_once: int = 4,
    progress: OnProgress | None = None,
) -> int:
    """Load a Dask array or dataframe in one transaction, and return the count.

    Workers compute the blocks, a few at once, and this process writes them. With an array, `ids`, `labels` and
    `payloads` are arrays. With a dataframe they name columns, as does `coords`.
    """
    _require_store(db)
    step = as_count(blocks_at_once, "blocks_at_once")
    if is_dask_collection(source) and hasattr(source, "columns"):
        blocks = _frame_blocks(db, source, coords, ids, labels, payloads)
    elif coords is None:
        blocks = _array_blocks(_as_points(db, source, "source"), ids, labels, payloads)
    else:
        raise InvalidInputError("coords names columns, so the source must be a Dask dataframe")

    def batches() -> Iterator[Batch]:
        for start in range(0, len(blocks), step):
            yield from compute(*blocks[start : start + step])

    return db.load(batches(), progress=progress)


def _map(db: Store, method: str, arrays: list[Any], options: dict[str, Any]) -> Any:
    # A filter that is an iterator would be used up by its first query.
    options = {name: as_list(value, name) if isinstance(value, Iterator) else value for name, value in options.items()}
    # As bytes, the store is opened by the task: not by the scheduler, which may not have it.
    # Dask has a task for each core already, so a search takes one thread.
    ask = partial(_ask, pickle.dumps(db), method, {"workers": 1, **options})
    # One query now refuses bad options early, and shows the type of an answer.
    trial = ask(None, *(np.zeros((1, *array.shape[1:])) for array in arrays), np.zeros((1, 2)))
    indexed = [item for array in arrays for item in (array, "nd"[: array.ndim])]
    # Each block's number and first row. The row is NaN after a block of unknown size.
    sizes = arrays[0].chunks[0]
    places = np.column_stack([np.arange(len(sizes)), np.cumsum([0.0, *sizes[:-1]])])
    return da.blockwise(
        partial(ask, trial.dtype),
        "nk"[: trial.ndim],
        *indexed,
        da.from_array(places, chunks=(1, 2)),
        "np",
        new_axes=dict(zip("k", trial.shape[1:], strict=False)),
        concatenate=True,
        align_arrays=False,
        meta=trial[:0],
        # The same query on a changed store must not be served from Dask's memory.
        name=f"kdstore-{method}-{uuid.uuid4().hex}",
    )


def _ask(store: bytes, method: str, options: dict[str, Any], dtype: Any, *arrays: Array) -> Array:
    *blocks, place = arrays
    with pickle.loads(store) as db:
        try:
            answer = getattr(db, method)(*blocks, **options)
        except InvalidInputError as error:
            raise InvalidInputError(_recounted(str(error), *place[0])) from None
    if not isinstance(answer, Neighbors):
        return np.asarray(answer, dtype)
    pairs = np.empty(answer.ids.shape, [("distance", np.float64), ("id", np.int64)])
    pairs["distance"], pairs["id"] = answer
    return pairs


def _recounted(message: str, block: float, first_row: float) -> str:
    """Turn the row that an error names from a row of the block into a row of the whole collection."""

    def row(match: re.Match[str]) -> str:
        if np.isnan(first_row):
            return f"{match[0]} of block {block:.0f}"
        return str(int(first_row) + int(match[0]))

    return re.sub(r"(?<= in row )\d+", row, message, count=1)


def _array_blocks(points: Any, ids: Any, labels: Any, payloads: Any) -> list[Any]:
    columns = [points.to_delayed().ravel()]
    for what, values in (("ids", ids), ("labels", labels), ("payloads", payloads)):
        if values is None or (what == "labels" and is_bare(values)):
            columns.append([values] * points.numblocks[0])
        else:
            columns.append(_aligned(values, points, what).to_delayed())
    return [delayed(Batch)(*parts) for parts in zip(*columns, strict=True)]


def _frame_blocks(db: Store, frame: Any, coords: Any, ids: Any, labels: Any, payloads: Any) -> list[Any]:
    coords, payloads = _as_names(coords), _as_names(payloads)
    columns = list(frame.columns)
    if len(coords) != db.dim:
        raise InvalidInputError(f"coords must name {db.dim} of the columns {columns}, in the order of the store's axes")
    names = [*coords, *payloads, *(name for name in (ids, labels) if name is not None)]
    for name in names:
        if not is_bare(name) or name not in columns:
            raise InvalidInputError(f"{show(name)} is not the name of a column: there are {columns}")
    # In other stores, `coords` is what states the order of the axes.
    if db.metric == "geo":
        coords = [coords[column] for column in store_order(coords, db.dim, True, "rename the columns lat and lon")]
    convert = delayed(partial(_frame_to_batch, coords, ids, labels, payloads))
    return [convert(part) for part in frame[list(dict.fromkeys(names))].to_delayed()]


def _frame_to_batch(coords: list[Any], ids: Any, labels: Any, payloads: list[Any], frame: Any) -> Batch:
    def values(name: Any) -> list[Any]:
        """List a column's values, with None for each of pandas' kinds of missing value."""
        return list(frame[name].astype(object).where(frame[name].notna(), None))

    rows = zip(*map(values, payloads), strict=True)
    return Batch(
        np.column_stack([frame[name].to_numpy() for name in coords]),
        None if ids is None else frame[ids].to_numpy(),
        None if labels is None else values(labels),
        [dict(zip(payloads, row, strict=True)) for row in rows] if payloads else None,
    )


def _as_names(names: Any) -> list[Any]:
    return [] if names is None else [names] if is_bare(names) else list(names)


def _as_points(db: Store, points: Any, what: str) -> Any:
    """Check a Dask array of points, and return it in blocks of whole rows."""
    _require_store(db)
    if not isinstance(points, da.Array):
        raise InvalidInputError(
            f"{what} must be a Dask array, not a {type(points).__name__}: see dask.array.from_array and to_dask_array"
        )
    if points.ndim != 2 or points.shape[1] != db.dim:
        raise InvalidInputError(f"{what} must have shape (n, {db.dim}), not {points.shape}")
    return points.rechunk({1: -1})


def _aligned(values: Any, points: Any, what: str, ndim: int = 1) -> Any:
    """Return `values` as a Dask array, cut at the same rows as `points`."""
    if not isinstance(values, da.Array):
        require_no_unit(values, what)
        # NumPy would turn a list of numbers and text into text, and a list of lists into a matrix.
        values = np.fromiter(values, object) if isinstance(values, list | tuple) else np.asanyarray(values)
        values = da.from_array(values, chunks=-1, name=False)
    if np.isnan(points.shape[0]) or np.isnan(values.shape[:1]).any():
        raise InvalidInputError(f"{what} cannot be matched with blocks of unknown size: call compute_chunk_sizes()")
    if values.ndim != ndim or len(values) != len(points):
        raise InvalidInputError(f"there are {len(points)} rows, but {what} has shape {values.shape}")
    return values.rechunk({0: points.chunks[0]})


def _require_store(db: Any) -> None:
    if not isinstance(db, Store):
        raise InvalidInputError(f"db must be what kdstore.open returns, which workers can open too, not {show(db)}")
