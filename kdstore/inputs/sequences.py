"""Takes a column of values in any of the forms that callers have: a list, an array, a series, or Arrow's."""

from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import is_bare, show
from kdstore.inputs.arrays import length_of, require_no_unit
from kdstore.lazy import import_module
from kdstore.results import Array, Packed


def as_column(values: Any, count: int, what: str, marks_missing: bool = True) -> Any:
    """Return a flat sequence, which slices by position. It may still be the caller's.

    With `marks_missing`, what pandas takes for missing is masked.
    """
    require_no_unit(values, what)
    if is_bare(values) or not hasattr(values, "__iter__"):
        raise InvalidInputError(f"{what} must be a sequence with one for each of {count} rows, not {show(values)}")
    if len(shape := getattr(values, "shape", (count,))) != 1:
        raise InvalidInputError(f"{what} must be a flat sequence, not of shape {shape}")
    if (length := length_of(values)) != count:
        raise InvalidInputError(f"there are {count} rows, but {length} {what}")
    if isinstance(values, (list, tuple, range, np.ndarray, Packed)):
        return values
    if isinstance(dtype := getattr(values, "dtype", None), np.dtype):
        if marks_missing and dtype.kind in "fO" and hasattr(values, "isna"):
            return np.ma.MaskedArray(np.asarray(values), np.asarray(values.isna()))
        return np.asarray(values)
    if (column := as_arrow(values)) is not None:
        return column
    return values.tolist() if hasattr(values, "tolist") else list(values)


def copy_column(values: Any, count: int, what: str, marks_missing: bool = True) -> Any:
    """Return a column that no other thread can change. Its length is checked again, as a list's can change too."""
    column = as_column(values, count, what, marks_missing)
    return as_column(column.copy() if isinstance(column, (list, np.ndarray)) else column, count, what)


def as_items(column: Any) -> Any:
    """Turn NumPy's and Arrow's values into Python's, and masked ones into None. NumPy's times would turn into ints."""
    if is_arrow(column):
        return column.to_pylist()
    return column.tolist() if isinstance(column, np.ndarray) and column.dtype.kind not in "mM" else column


def is_arrow(column: Any) -> bool:
    return hasattr(type(column), "null_count") and hasattr(type(column), "buffers")


def as_arrow(values: Any) -> Any:
    """Return a column of Arrow's, of Polars' or of one of pandas' own types as one plain Arrow array; or else None."""
    kind, dtype = type(values), getattr(values, "dtype", None)
    is_of_pandas = hasattr(dtype, "na_value")
    has_interface = hasattr(kind, "__arrow_c_array__") or hasattr(kind, "__arrow_c_stream__")
    if isinstance(dtype, np.dtype) or not (is_of_pandas or has_interface):
        return None
    pa = import_module("pyarrow")
    try:
        if not isinstance(values, (pa.Array, pa.ChunkedArray)):
            values = (
                pa.array(values) if is_of_pandas or hasattr(kind, "__arrow_c_array__") else pa.chunked_array(values)
            )
        chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
        chunks = [_plain(pa, chunk) for chunk in chunks or [pa.array([], values.type)]]
    except (pa.ArrowException, TypeError):
        return None  # such as objects that Arrow has no type for
    return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)


def numbers_in_arrow(column: Any) -> tuple[Array | None, Array | None]:
    """Return numbers or times as NumPy has them, and which are present if NumPy's type cannot say. Else None."""
    types, kind = import_module("pyarrow").types, column.type
    if types.is_floating(kind) or types.is_timestamp(kind) or types.is_date(kind):
        return column.to_numpy(zero_copy_only=False), None
    if not (types.is_integer(kind) or types.is_boolean(kind)):
        return None, None
    if not column.null_count:
        return column.to_numpy(zero_copy_only=False), None
    filled = column.fill_null(False if types.is_boolean(kind) else 0)
    return filled.to_numpy(zero_copy_only=False), column.is_valid().to_numpy(zero_copy_only=False)


def _plain(pa: Any, chunk: Any) -> Any:
    """Undo the encodings that Arrow's own functions cannot all work on."""
    if pa.types.is_dictionary(chunk.type):
        return _plain(pa, chunk.dictionary).take(chunk.indices)
    return chunk.cast(pa.large_string()) if pa.types.is_string_view(chunk.type) else chunk
