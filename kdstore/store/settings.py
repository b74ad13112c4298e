"""Checks on the arguments of `kdstore.open`."""

import math
import os
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from kdstore import crs
from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import (
    as_choice,
    as_count,
    as_distance,
    as_flag,
    as_per_axis,
    as_real,
    for_each_axis,
    show,
)
from kdstore.inputs.fields import as_declared
from kdstore.space import NAMED, PerAxis, is_flat
from kdstore.space.base import GREATEST_COORDINATE
from kdstore.space.scaled import objection_to_grid
from kdstore.storage.layout import MAX_DIM, PER_AXIS, Layout
from kdstore.storage.memory import IN_MEMORY

_LEAST_MEMORY = 64 << 10
_DTYPES = ("float64", "float32", "uint8", "int32")
_NAMED_POWERS = {1.0: "manhattan", 2.0: "euclidean", math.inf: "chebyshev"}
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|b?)\s*", re.IGNORECASE)


class Options(NamedTuple):
    """What belongs to a handle, and not to the store."""

    readonly: bool
    memory: int
    timeout: float | None


def as_options(readonly: bool, memory: Any, timeout: Any) -> Options:
    seconds = math.inf if timeout is None else as_distance(timeout, "timeout", may_be_infinite=True)
    return Options(as_flag(readonly, "readonly"), as_bytes(memory), None if seconds == math.inf else seconds)


def is_in_memory(path: Any) -> bool:
    return isinstance(path, str) and path == IN_MEMORY


def as_path(path: Any) -> str:
    if is_in_memory(path):
        raise InvalidInputError(f"this needs a directory; for one that is named {IN_MEMORY}, write ./{IN_MEMORY}")
    try:
        text = os.fsdecode(path)
    except TypeError:
        text = ""
    if not text or "\0" in text:
        raise InvalidInputError(f"{show(path)} is not a path")
    return os.path.abspath(text)


def as_settings(**given: Any) -> dict[str, Any]:
    """Return the settings that were given, and those that follow from them."""
    settings = {name: _CHECKS[name](value) for name, value in given.items() if value is not None}
    if (space := NAMED.get(settings.get("metric", ""))) and space.fixed_dim:
        settings.setdefault("dim", space.fixed_dim)
    if "scale" in settings:
        settings.setdefault("dtype", np.dtype(np.int32))
    if "crs" in settings and "metric" in settings and settings["metric"] in ("sky", "cosine"):
        raise InvalidInputError(f"a {settings['metric']} store has no CRS")
    if space and (objection := space.objection_to(settings.get("dim", 0), settings.get("dtype"))):
        raise InvalidInputError(objection)
    return settings


def new_layout(settings: dict[str, Any]) -> Layout:
    settings = {"dtype": np.dtype(np.float64), "metric": "euclidean", **_spread(settings, settings["dim"])}
    dtype, metric, is_fixed = settings["dtype"], settings["metric"], settings["dtype"] == np.int32
    if settings.get("boxsize") and not (is_flat(metric) and dtype.kind == "f"):
        raise InvalidInputError(f"boxsize needs floats and a Minkowski metric, not {dtype} and {metric}")
    if is_fixed and not is_flat(metric):
        raise InvalidInputError(f"int32 needs a Minkowski metric, not {metric}")
    if is_fixed and "scale" not in settings:
        raise InvalidInputError("int32 needs a scale: the step between coordinates, such as 0.001")
    if not is_fixed and settings.keys() & {"scale", "offset"}:
        raise InvalidInputError(f"scale and offset are for a store of int32, not of {dtype}")
    if is_fixed:
        offsets = settings.setdefault("offset", (0.0,) * settings["dim"])
        for objection in filter(None, map(objection_to_grid, settings["scale"], offsets)):
            raise InvalidInputError(objection)
    return _layout(**settings | {"crs": crs.kept_for(settings.get("crs"), metric)})


_layout = lru_cache(maxsize=256)(Layout)


def require_settings(layout: Layout, settings: dict[str, Any], path: str) -> None:
    """Refuse settings that are not those of the store."""
    for name, value in _spread(settings, layout.dim).items():
        found, advice = getattr(layout, name), ""
        if name == "fields":
            found, value = ({field.name: field.type for field in fields} for fields in (found, value))
            advice = ": open it without them, and call alter"
        if name == "crs" and (found := crs.of_store(found, layout.metric)) and crs.are_same(found, value):
            continue
        if found != value:
            found, value = (found or None, value or None) if name in PER_AXIS else (found, value)
            raise InvalidInputError(f"{path} has {name} {found}, not {value}{advice}")


def _spread(settings: dict[str, Any], dim: int) -> dict[str, Any]:
    """Give each setting that has a number for each axis all of them."""
    per_axis = {name: for_each_axis(settings[name], dim, name) for name in PER_AXIS if settings.get(name)}
    return settings | per_axis


def _as_boxsize(value: Any) -> PerAxis:
    sizes = as_per_axis(value, "boxsize")
    if not (min(sizes) >= 0 and max(sizes) <= GREATEST_COORDINATE):
        raise InvalidInputError(f"boxsize must be from 0, for no wrap, to {GREATEST_COORDINATE:g}, not {show(value)}")
    return sizes if any(sizes) else ()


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
        raise InvalidInputError(f"dtype must be float64, float32, uint8 or int32, not {show(value)}")
    dtype: np.dtype[Any] = np.dtype(name)
    return dtype


def _as_metric(value: Any) -> str | float:
    if isinstance(value, str) and value in NAMED:
        return str(value)
    if value is not True and (p := as_real(value)) >= 1:
        return _NAMED_POWERS.get(p, p)
    raise InvalidInputError(f"metric must be {', '.join(NAMED)} or a number p >= 1, not {show(value)}")


def as_bytes(value: Any) -> int:
    size = as_real(value)
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix.lower()) if prefix else 0)
    if not _LEAST_MEMORY <= size < 2**62:
        raise InvalidInputError(f"memory must be at least 64 KiB, as bytes or text such as '2GiB', not {show(value)}")
    return int(size)


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "dim": _as_dim,
    "dtype": _as_dtype,
    "metric": _as_metric,
    "fields": as_declared,
    "id_type": _as_id_type,
    "crs": crs.as_crs,
    "boxsize": _as_boxsize,
    "scale": partial(as_per_axis, what="scale"),
    "offset": partial(as_per_axis, what="offset"),
}
