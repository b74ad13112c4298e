"""Runs queries on Dask arrays. Each task opens the store by its path."""

import pickle
import re
import uuid
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.base import is_dask_collection

from kdstore import records
from kdstore.dask.blocks import aligned, as_points, count_rows
from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import as_distance, is_bare
from kdstore.inputs.ids import as_id_for_each
from kdstore.inputs.reuse import reusable
from kdstore.results import Array, Neighbors
from kdstore.store.store import Store


class LazyNeighbors(NamedTuple):
    """Holds Dask arrays of shape `(n, k)`. Compute both in one call, or the search runs twice."""

    distances: Any
    ids: Any


def nearest(db: Store, x: Any, k: int = 1, *, exclude_each: Any = None, **options: Any) -> LazyNeighbors:
    """Run `db.nearest` on each block of a Dask array of shape `(n, dim)`. `exclude_each` has an id for each row."""
    arrays, exclude_each = {"x": as_points(db, x, "x")}, reusable(exclude_each, "exclude_each")
    if isinstance(exclude_each, da.Array) or not is_bare(exclude_each):
        arrays["exclude_each"] = _id_for_each(db, exclude_each, arrays["x"])
    else:
        options["exclude_each"] = exclude_each
    pairs = _map(db, "nearest", arrays, {"k": k, **options})
    return LazyNeighbors(pairs["distance"], pairs["id"])


def classify(db: Store, x: Any, k: int = 5, **options: Any) -> Any:
    """Run `db.classify` on each block."""
    return _map(db, "classify", {"x": as_points(db, x, "x")}, {"k": k, **options})


def count_within(db: Store, x: Any, radius: Any, **options: Any) -> Any:
    """Run `db.count_within` on each block. `radius` is a number, or an array with one for each query."""
    x = as_points(db, x, "x")
    if is_bare(radius):
        return _map(db, "count_within", {"x": x}, {"radius": as_distance(radius, "radius"), **options})
    return _map(db, "count_within", {"x": x, "radius": aligned(radius, x, "radius")}, options)


def count_box(db: Store, lo: Any, hi: Any, **options: Any) -> Any:
    """Run `db.count_box` on each block of two arrays of corners."""
    lo = as_points(db, lo, "lo")
    return _map(db, "count_box", {"lo": lo, "hi": aligned(as_points(db, hi, "hi"), lo, "hi", ndim=2)}, options)


def _id_for_each(db: Store, ids: Any, x: Any) -> Any:
    if not isinstance(ids, da.Array):
        ids = ids.compute() if is_dask_collection(ids) else ids
        ids = records.string_ids.as_given(as_id_for_each(ids, db._layout, count_rows(x, "exclude_each")))
    return aligned(ids[:, 0] if ids.shape[1:] == (1,) else ids, x, "exclude_each")


def _map(db: Store, method: str, arrays: dict[str, Any], options: dict[str, Any]) -> Any:
    """Call the store's method on each block. `arrays` are its arguments that have a row for each query."""
    options = {name: reusable(value, name) for name, value in options.items()}
    # As bytes, the store is opened by the task: not by the scheduler, which may not have it.
    # Dask has a task for each core already, so a search takes one thread.
    ask = partial(_ask, pickle.dumps(db), method, {"workers": 1, **options})
    # One query now refuses bad options early, and shows the type of an answer. Zero may not be an id.
    zeros = {name: np.zeros((1, *array.shape[1:])) for name, array in arrays.items() if name != "exclude_each"}
    trial = ask(list(zeros), None, *zeros.values(), np.zeros((1, 2)))
    indexed = [item for array in arrays.values() for item in (array, "nd"[: array.ndim])]
    # Each block's number and first row. The row is NaN after a block of unknown size.
    sizes = next(iter(arrays.values())).chunks[0]
    places = np.column_stack([np.arange(len(sizes)), np.cumsum([0.0, *sizes[:-1]])])
    return da.blockwise(
        partial(ask, list(arrays), trial.dtype),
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


def _ask(store: bytes, method: str, options: dict[str, Any], names: list[str], dtype: Any, *arrays: Array) -> Array:
    *blocks, place = arrays
    with pickle.loads(store) as db:
        try:
            answer = getattr(db, method)(**dict(zip(names, blocks, strict=True)), **options)
        except InvalidInputError as error:
            raise InvalidInputError(_recounted(str(error), *place[0])) from None
    if not isinstance(answer, Neighbors):
        return np.asarray(answer, dtype)
    pairs = np.empty(answer.ids.shape, [("distance", np.float64), ("id", answer.ids.dtype)])
    pairs["distance"], pairs["id"] = answer
    return pairs


def _recounted(message: str, block: float, first_row: float) -> str:
    """Turn the row that an error names from a row of the block into a row of the whole collection."""

    def row(match: re.Match[str]) -> str:
        if np.isnan(first_row):
            return f"{match[0]} of block {block:.0f}"
        return str(int(first_row) + int(match[0]))

    return re.sub(r"(?<= in row )\d+", row, message, count=1)
