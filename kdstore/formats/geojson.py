"""Reading and writing GeoJSON points."""

import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from typing import IO, Any

import orjson

from kdstore.errors import InvalidInputError
from kdstore.extras import require
from kdstore.formats.streams import Share, open_input
from kdstore.formats.table import Chunk, Fault, ReadOptions, Table
from kdstore.formats.text import to_json
from kdstore.results import Batch

_CHUNK_FEATURES = 8192
_POSITION = ["latitude", "longitude"]


def open_geojson(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    features = _features(path, options.encoding, stack)
    head = list(islice(features, _CHUNK_FEATURES))
    # Features need not agree on their properties. The first ones name the columns, for --id and --label.
    keys = dict.fromkeys(key for feature, _ in head if not _problem(feature) for key in _payload(feature) or ())
    names = [*_POSITION, *(key for key in keys if key not in _POSITION)]
    return Table(names, _chunks(chain(head, features), names), unit="feature", defaults=ReadOptions(coords=(1, 2)))


def _features(path: str, encoding: str, stack: ExitStack) -> Iterator[tuple[Any, Share]]:
    ijson = require("ijson", "geojson")

    def items(prefix: str) -> Iterator[tuple[Any, Share]]:
        stream, share = open_input(path, stack)
        text = stack.enter_context(io.TextIOWrapper(stream, encoding))
        utf8 = ijson.from_iter(iter(lambda: text.read(1 << 16).encode(), b""))
        return ((_with_floats(item), share) for item in ijson.items(utf8, prefix, multiple_values=True))

    collected = False
    for item in items("features.item"):
        collected = True
        yield item
    if not collected:
        # One feature, or one on each line.
        for value, share in items(""):
            if not isinstance(value, dict) or "type" not in value:
                raise InvalidInputError("this is not GeoJSON: expected a FeatureCollection or Features")
            if value.get("features") != []:
                yield (value if "coordinates" not in value else {"geometry": value}), share


def _with_floats(value: Any) -> Any:
    # ijson gives Decimals. It can give floats, but then refuses integers from 2^63 up, such as S2 cell ids.
    return orjson.loads(orjson.dumps(value, default=float))


def _chunks(features: Iterator[tuple[Any, Share]], names: list[str]) -> Iterator[Chunk]:
    numbered = enumerate(features, 1)
    while group := list(islice(numbered, _CHUNK_FEATURES)):
        problems = {row: problem for row, (feature, _) in group if (problem := _problem(feature))}
        good = {row: feature for row, (feature, _) in group if row not in problems}
        _, (_, share) = group[-1]
        yield _chunk(good, names, [Fault(*fault) for fault in problems.items()], share())


def _chunk(features: dict[int, Any], names: list[str], faults: list[Fault], share: float | None) -> Chunk:
    payloads = [_payload(feature) for feature in features.values()]

    def column(index: int) -> list[Any]:
        if index < 2:  # a position is longitude first
            return [feature["geometry"]["coordinates"][1 - index] for feature in features.values()]
        return [(payload or {}).get(names[index]) for payload in payloads]

    return Chunk(list(features), column, payloads=payloads, faults=faults, share=share)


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
    """The properties, joined by the feature's id and by what follows longitude and latitude."""
    payload = dict(feature.get("properties") or {})
    further = feature["geometry"]["coordinates"][2:]
    for key, value in [("id", feature.get("id")), *zip("zm", further, strict=False)]:
        if value is not None:
            while payload.get(key, value) != value:
                key = "feature_" + key
            payload[key] = value
    return payload or None


def write_geojson(out: IO[bytes], batches: Iterable[Batch]) -> None:
    out.write(b'{"type":"FeatureCollection","features":[')
    separator = "\n"
    for batch in filter(len, batches):
        payloads = batch.payloads or [None] * len(batch)
        records = zip(batch.ids.tolist(), batch.points[:, ::-1].tolist(), batch.labels, payloads, strict=True)
        out.write((separator + ",\n".join(to_json(_feature(*record)) for record in records)).encode())
        separator = ",\n"
    out.write(b"\n]}\n")


def _feature(id_: int, position: list[float], label: object, payload: object) -> dict[str, Any]:
    if isinstance(payload, dict) and (label is None or "label" not in payload):
        properties = payload
    else:
        properties = {} if payload is None else {"payload": payload}
    return {
        "type": "Feature",
        "id": id_,
        "geometry": {"type": "Point", "coordinates": position},
        "properties": properties if label is None else {"label": label, **properties},
    }
