"""Checks Dask arrays, and cuts them into blocks of the same rows."""

from typing import Any

import dask.array as da
import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import show
from kdstore.inputs.arrays import require_no_unit
from kdstore.store.store import Store


def as_points(db: Store, points: Any, what: str) -> Any:
    """Check a Dask array of points, and return it in blocks of whole rows."""
    require_store(db)
    if not isinstance(points, da.Array):
        raise InvalidInputError(
            f"{what} must be a Dask array, not a {type(points).__name__}: see dask.array.from_array and to_dask_array"
        )
    if points.ndim != 2 or points.shape[1] != db.dim:
        raise InvalidInputError(f"{what} must have shape (n, {db.dim}), not {points.shape}")
    return points.rechunk({1: -1})


def aligned(values: Any, points: Any, what: str, ndim: int = 1) -> Any:
    """Return `values` as a Dask array, cut at the same rows as `points`."""
    if not isinstance(values, da.Array):
        require_no_unit(values, what)
        # NumPy would turn a list of numbers and text into text, and a list of lists into a matrix.
        values = np.fromiter(values, object) if isinstance(values, list | tuple) else np.asanyarray(values)
        values = da.from_array(values, chunks=-1, name=False)
    count = count_rows(points, what)
    if values.ndim != ndim or count_rows(values, what) != count:
        raise InvalidInputError(f"there are {count} rows, but {what} has shape {values.shape}")
    return values.rechunk({0: points.chunks[0]})


def count_rows(array: Any, what: str) -> int:
    """Return the length of a Dask array, which must be known for `what` to be matched with its rows."""
    if np.isnan(array.shape[0]):
        raise InvalidInputError(f"{what} cannot be matched with blocks of unknown size: call compute_chunk_sizes()")
    return len(array)


def require_store(db: Any) -> None:
    if not isinstance(db, Store):
        raise InvalidInputError(f"db must be what kdstore.open returns, which workers can open too, not {show(db)}")
