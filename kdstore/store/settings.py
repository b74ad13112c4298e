"""Checks on the arguments of `kdstore.open`."""

import math
import os
import re
from typing import Any, NamedTuple

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import as_choice, as_count, as_distance, as_flag, as_real, show
from kdstore.inputs.fields import as_declared
from kdstore.space import NAMED
from kdstore.storage.layout import Layout

DEFAULT_MEMORY = "512MiB"
MAX_DIM = 1024
_LEAST_MEMORY = 64 << 10
_DTYPES = ("float64", "float32", "uint8")
_NAMED_POWERS = {1.0: "manhattan", 2.0: "euclidean", math.inf: "chebyshev"}
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b?)\s*", re.IGNORECASE)


class Options(NamedTuple):
    """What belongs to a handle, and not to the store."""

    readonly: bool
    memory: int
    timeout: float | None


def as_options(readonly: bool, memory: Any, timeout: Any) -> Options:
    seconds = math.inf if timeout is None else as_distance(timeout, "timeout", may_be_infinite=True)
    return Options(as_flag(readonly, "readonly"), _as_bytes(memory), None if seconds == math.inf else seconds)


def as_path(path: Any) -> str:
    try:
        text = os.fsdecode(path)
    except TypeError:
        text = ""
    if not text or "\0" in text:
        raise InvalidInputError(f"{show(path)} is not a path")
    return os.path.abspath(text)


def as_settings(dim: Any, dtype: Any, metric: Any, fields: Any = None, id_type: Any = None) -> dict[str, Any]:
    """Return the settings that were given, and those that follow from them."""
    given: dict[str, tuple[Any, Any]] = {
        "dim": (dim, _as_dim),
        "dtype": (dtype, _as_dtype),
        "metric": (metric, _as_metric),
    }
    given |= {"fields": (fields, as_declared), "id_type": (id_type, _as_id_type)}
    settings: dict[str, Any] = {name: check(value) for name, (value, check) in given.items() if value is not None}
    if (space := NAMED.get(settings.get("metric", ""))) and space.fixed_dim:
        settings.setdefault("dim", space.fixed_dim)
    if space and (objection := space.objection_to(settings.get("dim", 0), settings.get("dtype"))):
        raise InvalidInputError(objection)
    return settings


def new_layout(settings: dict[str, Any]) -> Layout:
    return Layout(**{"dtype": np.dtype(np.float64), "metric": "euclidean", **settings})


def _as_id_type(value: Any) -> str:
    return as_choice(value.__name__ if value is int or value is str else value, "id_type", "int", "str")


def _as_dim(value: Any) -> int:
    if (dim := as_count(value, "dim")) > MAX_DIM:
        raise InvalidInputError(f"dim must be from 1 to {MAX_DIM}, not {show(value)}")
    return dim


def _as_dtype(value: Any) -> np.dtype[Any]:
    try:
        name = np.dtype(value).name
    except (TypeError, ValueError, SyntaxError, OverflowError):
        name = ""
    if name not in _DTYPES:
        raise InvalidInputError(f"dtype must be float64, float32 or uint8, not {show(value)}")
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def _as_metric(value: Any) -> str | float:
    if isinstance(value, str) and value in NAMED:
        return str(value)
    if value is not True and (p := as_real(value)) >= 1:
        return _NAMED_POWERS.get(p, p)
    raise InvalidInputError(f"metric must be {', '.join(NAMED)} or a number p >= 1, not {show(value)}")


def _as_bytes(value: Any) -> int:
    size = as_real(value)
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix.lower()) if prefix else 0)
    if not _LEAST_MEMORY <= size < 2**62:
        raise InvalidInputError(f"memory must be at least 64 KiB, as bytes or text such as '2GiB', not {show(value)}")
    return int(size)
