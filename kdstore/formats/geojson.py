"""Reads and writes GeoJSON points."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import numpy as np
import orjson

from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.formats.rows import Results, joined, plain_values
from kdstore.formats.streams import FractionRead, open_text_input
from kdstore.formats.table import Chunk, ReadOptions, RowFault, Table
from kdstore.inputs.packing import TOO_DEEP
from kdstore.results import Batch
from kdstore.tables import features_of
from kdstore.text import json_bytes, to_json

_CHUNK_FEATURES = 8192
_POSITION = ["latitude", "longitude"]


class _Point(NamedTuple):
    position: list[Any]
    payload: dict[str, Any] | None


def open_geojson(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    text, share = open_text_input(path, options.encoding, stack)
    features = _features(iter(lambda: text.read(1 << 16).encode(), b""))
    points = map(_point, map(_with_geometry, features) if options.for_join else features)
    head = list(islice(points, _CHUNK_FEATURES))
    # Features need not agree on their properties. The first ones name the columns, for --id and --label.
    keys = dict.fromkeys(key for point in head if isinstance(point, _Point) for key in point.payload or ())
    names = [*_POSITION, *(key for key in keys if key not in _POSITION)]
    chunks = _chunks(chain(head, points), names, share)
    if options.payload not in (None, "all") and not options.for_join:
        chunks = (replace(chunk, payloads=None) for chunk in chunks)
    defaults = ReadOptions(coords=(1, 2))
    return Table(names, chunks, unit="feature", has_positions=True, defaults=defaults, payloads_hold_columns=True)


def _features(blocks: Iterator[bytes]) -> Iterator[Any]:
    """Yield the features of a collection, or of a file that has one on each line, in one pass."""
    ijson = require("ijson", "geojson")
    seen: list[bytes] = []

    def remembered() -> Iterator[bytes]:
        for block in blocks:
            seen.append(block)
            yield block

    def items(prefix: str) -> Any:
        return ijson.items(ijson.from_iter(chain(seen, blocks)), prefix, multiple_values=True)

    for prefix, event, _ in ijson.parse(ijson.from_iter(remembered()), multiple_values=True):
        if (prefix, event) == ("features", "start_array"):
            yield from items("features.item")
            return
        if prefix in ("geometry", "coordinates"):
            for value in items(""):
                yield from _as_features(value)
            return
        if not prefix and event not in ("start_map", "map_key"):
            break
    raise InvalidInputError("this is not GeoJSON: expected a FeatureCollection or Features")


def _as_features(value: Any) -> list[Any]:
    if not isinstance(value, dict):
        return [value]
    if isinstance(features := value.get("features"), list):
        return features
    return [{"geometry": value} if "coordinates" in value else value]


def _with_geometry(feature: Any) -> Any:
    if isinstance(feature, dict) and feature.get("geometry") is None:
        return feature | {"geometry": {"type": "Point", "coordinates": [None, None]}}
    return feature


def _point(feature: Any) -> _Point | str:
    """Return what is kept of a feature, or why it cannot be used."""
    if problem := _problem(feature):
        return problem
    # ijson gives Decimals. It can give floats, but then refuses integers from 2^63 up, such as S2 cell ids.
    try:
        return _Point(*orjson.loads(json_bytes((feature["geometry"]["coordinates"], _payload(feature)), float)))
    except InvalidInputError as error:
        return f"it cannot be stored: {error}"
    except orjson.JSONDecodeError:  # orjson reads 1,024 levels
        return TOO_DEEP


def _chunks(points: Iterator[_Point | str], names: list[str], share: FractionRead) -> Iterator[Chunk]:
    numbered = enumerate(points, 1)
    while group := dict(islice(numbered, _CHUNK_FEATURES)):
        faults = [RowFault(row, problem) for row, problem in group.items() if isinstance(problem, str)]
        good = {row: point for row, point in group.items() if isinstance(point, _Point)}
        yield _chunk(good, names, faults, share())


def _chunk(points: dict[int, _Point], names: list[str], faults: list[RowFault], share: float | None) -> Chunk:
    payloads = [point.payload for point in points.values()]

    def column(index: int) -> list[Any]:
        if index < 2:  # a position is longitude first
            return [point.position[1 - index] for point in points.values()]
        return [(payload or {}).get(names[index]) for payload in payloads]

    return Chunk(list(points), column, payloads=payloads, faults=faults, share=share)


def _problem(feature: Any) -> str | None:
    geometry = feature.get("geometry") if isinstance(feature, dict) else None
    if not isinstance(geometry, dict):
        return "it has no geometry"
    if geometry.get("type") != "Point":
        return f"its geometry is {geometry.get('type')!r}, not 'Point'"
    if not isinstance(position := geometry.get("coordinates"), list) or len(position) < 2:
        return "its coordinates are not [longitude, latitude]"
    if not isinstance(feature.get("properties") or {}, dict):
        return "its properties are not an object"
    return None


def _payload(feature: dict[str, Any]) -> dict[str, Any] | None:
    """Return the properties, joined by the feature's id and by what follows longitude and latitude."""
    payload: dict[str, Any] = feature.get("properties") or {}
    further = feature["geometry"]["coordinates"][2:]
    if not further and "id" not in feature:
        return payload or None
    for key, value in [("id", feature.get("id")), *zip("zm", further, strict=False)]:
        if value is not None:
            while payload.get(key, value) != value:
                key = "feature_" + key
            payload[key] = value
    return payload or None


def write_geojson(out: IO[bytes], chunks: Iterable[Results]) -> None:
    out.write(b'{"type":"FeatureCollection","features":[')
    separator = "\n"
    for results in filter(len, chunks):
        out.write((separator + ",\n".join(map(to_json, _features_of(results)))).encode())
        separator = ",\n"
    out.write(b"\n]}\n")


def _features_of(results: Results) -> Iterator[dict[str, Any]]:
    """Yield a feature for each row. It lies at the row's query if it has one, and else at its record."""
    nothing: dict[str, Any] = {"type": "Feature", "geometry": None, "properties": {}}
    if results.records is None:
        features = [nothing] * len(results)
    else:
        features = results.spread(list(features_of(results.records)), nothing)
    if results.queries is not None:
        is_placed = ~np.isnan(results.queries).any(axis=1, keepdims=True)
        places = features_of(Batch(np.where(is_placed, results.queries[:, ::-1], np.nan)))
        features = [place | {"properties": _as_properties(each)} for place, each in zip(places, features, strict=True)]
    columns = {name: plain_values(column) for name, column in (results.leading | results.after_id).items()}
    for row, feature in enumerate(features):
        if columns:
            own = {name: values[row] for name, values in columns.items()}
            feature = feature | {"properties": joined(own, feature["properties"].items())}
        yield feature


def _as_properties(feature: dict[str, Any]) -> dict[str, Any]:
    if feature["geometry"] is None:
        return {}
    lon, lat = feature["geometry"]["coordinates"]
    return joined({"id": feature["id"], "lat": lat, "lon": lon}, feature["properties"].items())
