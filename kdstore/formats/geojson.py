"""Reads and writes GeoJSON points.

ijson reads it, and not GDAL, which would round large integers, rename ids, and refuse what is nested over 32 deep.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import numpy as np
import orjson

from kdstore import budget
from kdstore import crs as systems
from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.formats.positions import NO_GEOMETRY, axes_of, not_a_point
from kdstore.formats.rows import Results, joined, plain_values
from kdstore.formats.streams import open_text_input
from kdstore.formats.table import Chunk, Column, ReadOptions, RowFault, Table, pa
from kdstore.inputs.packing import MAX_PAYLOAD_BYTES, MAX_PAYLOAD_DEPTH, TOO_DEEP
from kdstore.results import Batch
from kdstore.tables import features_of
from kdstore.text import json_bytes, to_json

_CHUNK_FEATURES = 8192
_BLOCK = 1 << 16
_MOST_FEATURE_BYTES = 2 * MAX_PAYLOAD_BYTES
_MOST_LEVELS = 4 * MAX_PAYLOAD_DEPTH  # of brackets, in text too: ijson's memory grows with the square of the depth
_LEVELS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_TOO_MANY_DIGITS = b"0" * 4000  # ijson crashes on an integer that is too long for Python
_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_END_OF_FEATURES = ("features", "end_array", None)


class _Point(NamedTuple):
    position: list[Any]
    payload: dict[str, Any] | None
    size: int


def open_geojson(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    text, share = open_text_input(path, options.encoding, stack)
    document = _Document(text, options.crs is None)
    features = map(_with_geometry, document.features()) if options.for_join else document.features()
    points = enumerate(map(_point, features), 1)
    groups = iter(lambda: _group(points, budget.FILE_PIECE.of(options.memory) // 8), {})
    head, found = _group(points, _MOST_FEATURE_BYTES // 8), document.crs
    crs = options.crs or found
    # Features need not agree on their properties. The first ones name the columns, for --id and --label.
    keys = dict.fromkeys(key for point in head.values() if isinstance(point, _Point) for key in point.payload or ())
    x, y, _ = axes_of(crs)
    position = [0, 1] if x == "x" else [1, 0]
    names = [(x, y)[axis] for axis in position]
    names += [key for key in keys if key not in names]

    def chunks() -> Iterator[Chunk]:
        for group in chain([head], groups):
            if options.for_join:
                _require_known_keys(group, names)
            yield _chunk(group, names, position, share())
        if document.crs != found:
            raise InvalidInputError(f"it names a CRS only after many features; pass --crs {document.crs!r:.40}")

    defaults = ReadOptions(coords=(1, 2))
    return Table(names, chunks(), "feature", position=position, crs=crs, defaults=defaults, payloads_hold_columns=True)


class _Document:
    """Finds the features of collections, or of a file that has one on each line, in one pass."""

    def __init__(self, text: IO[str], reads_crs: bool) -> None:
        self._text, self._size, self._level = text, 0, 0  # the last two count from the last feature
        self._last, self._reads_crs = b"", reads_crs
        self.crs: str | None = None

    def features(self) -> Iterator[Any]:
        ijson, is_geojson = require("ijson", "geojson"), False
        events = ijson.parse(ijson.from_iter(iter(self._block, b"")), multiple_values=True)
        builder, is_collection = ijson.ObjectBuilder(), False
        for prefix, event, value in events:
            if (prefix, event) == ("features", "start_array"):
                is_collection = is_geojson = True
                self._note_crs(builder.value)
                for feature in ijson.items(iter(events.__next__, _END_OF_FEATURES), "features.item"):
                    self._size = self._level = 0
                    yield feature
                continue
            builder.event(event, value)
            if prefix or event in ("start_map", "map_key"):
                continue
            whole, self._size, self._level = builder.value, 0, 0
            is_geojson |= isinstance(whole, dict) and not {"geometry", "coordinates"}.isdisjoint(whole)
            if not is_geojson:
                break
            self._note_crs(whole)
            if not is_collection:
                yield {"geometry": whole} if isinstance(whole, dict) and "coordinates" in whole else whole
            builder, is_collection = ijson.ObjectBuilder(), False
        if not is_geojson:
            raise InvalidInputError("this is not GeoJSON: expected a FeatureCollection or Features")

    def _note_crs(self, members: Any) -> None:
        if self._reads_crs and isinstance(members, dict) and members.get("crs"):
            stated = members["crs"].get("properties") or {}
            crs = systems.as_crs(stated.get("name") or stated.get("code") or members["crs"])
            if not systems.are_same(self.crs or crs, crs):
                raise InvalidInputError(f"it names both {systems.describe(str(self.crs))} and {systems.describe(crs)}")
            self.crs = self.crs or crs

    def _block(self) -> bytes:
        # ijson scans an unfinished string anew for each block. Sequences of features have a separator before each.
        block = self._text.read(max(_BLOCK, self._size // 2)).replace("\x1e", " ").encode()
        levels = _LEVELS[np.frombuffer(block, np.uint8)].cumsum(dtype=np.int32) + self._level
        if self._size > _MOST_FEATURE_BYTES:
            raise InvalidInputError(f"a feature is longer than the limit of {_MOST_FEATURE_BYTES:,} bytes")
        if levels.max(initial=0) > _MOST_LEVELS:
            raise InvalidInputError(TOO_DEEP)
        self._last = self._last[-len(_TOO_MANY_DIGITS) :] + block.translate(_AS_ZEROS)
        if _TOO_MANY_DIGITS in self._last:
            raise InvalidInputError(f"a number reaches the limit of {len(_TOO_MANY_DIGITS):,} digits")
        self._size, self._level = self._size + len(block), max(0, int(levels[-1])) if block else 0
        return block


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
        text = json_bytes((feature["geometry"]["coordinates"], _payload(feature)), float)
        position, payload = orjson.loads(text)
        return _Point(position, payload, len(text))
    except InvalidInputError as error:
        return f"it cannot be stored: {error}"
    except orjson.JSONDecodeError:  # orjson reads 1,024 levels
        return TOO_DEEP


def _group(points: Iterator[tuple[int, _Point | str]], size: int) -> dict[int, _Point | str]:
    group = {}
    for row, point in islice(points, _CHUNK_FEATURES):
        group[row] = point
        if isinstance(point, _Point) and (size := size - point.size) < 0:
            break
    return group


def _require_known_keys(group: dict[int, _Point | str], names: list[str]) -> None:
    for row, point in group.items():
        if isinstance(point, _Point) and (new := (point.payload or {}).keys() - names):
            raise InvalidInputError(
                f"feature {row} has the property {min(new)!r}, which the first ones lack, so it has no column; "
                "give it to the first feature too, as null"
            )


def _chunk(group: dict[int, _Point | str], names: list[str], axes: list[int], share: float | None) -> Chunk:
    points = {row: point for row, point in group.items() if isinstance(point, _Point)}

    def column(at: int) -> Column:
        if at < len(axes):
            return _to_arrow([point.position[axes[at]] for point in points.values()])
        return _to_arrow([(point.payload or {}).get(names[at]) for point in points.values()])

    def payloads(some: Chunk) -> list[Any]:
        return [points[row].payload for row in some.rows.tolist()]

    faults = [RowFault(row, problem) for row, problem in group.items() if isinstance(problem, str)]
    return Chunk(np.array(list(points), np.int64), column, payloads=payloads, faults=faults, share=share)


def _to_arrow(values: list[Any]) -> Column:
    """A property that mixes types becomes text."""
    kinds = {*map(type, values)} - {type(None)}
    for kind in (None, pa.uint64())[: 2 if kinds == {int} else len(kinds) < 2 or kinds == {int, float}]:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, kind)
    return pa.array([each if each is None or isinstance(each, str) else to_json(each) for each in values])


def _problem(feature: Any) -> str | None:
    geometry = feature.get("geometry") if isinstance(feature, dict) else None
    if not isinstance(geometry, dict):
        return NO_GEOMETRY
    if (
        geometry.get("type") == "MultiPoint"
        and isinstance(parts := geometry.get("coordinates"), list)
        and len(parts) == 1
    ):
        geometry["coordinates"] = parts[0]
    elif geometry.get("type") != "Point":
        return not_a_point(geometry.get("type"))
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
