"""Joins queries to the records that they find, as an Arrow table."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore.axes import unused
from kdstore.inputs.frames import Queries
from kdstore.pages.reader import Reader
from kdstore.pages.rows import offsets_of
from kdstore.query import in_region, neighbors, retrieval
from kdstore.query.scope import Scope, require_room
from kdstore.records import string_ids
from kdstore.results import Floats, Groups, Ints
from kdstore.tables import arrow_columns

_NEIGHBORS_AT_A_TIME = 2**21  # with a radius, most of the room for k may go unused


def find_hits(scope: Scope, points: Floats, k: int | None, radii: Floats | None, excluded: Ints | None) -> Groups:
    """Return each query's k nearest, or those within its radius, or the k nearest of those; nearest first."""
    if k is None:
        assert radii is not None
        return in_region.without_each(in_region.list_in(scope, in_region.balls(points, radii), True), excluded)
    k, parts = max(1, min(k, scope.tree.header.count)), []
    if radii is None:
        require_room(16 * k * len(points), "join fewer queries at a time")
    step = max(1, _NEIGHBORS_AT_A_TIME // k)
    for some in (slice(start, start + step) for start in range(0, max(1, len(points)), step)):
        reach = math.inf if radii is None else float(radii[some].max(initial=0))
        own_ids = None if excluded is None else excluded[some]
        distances, ids = neighbors.nearest(scope, points[some], k, reach, excluded=own_ids)
        is_hit = ids >= 0 if radii is None else distances <= radii[some, None]
        parts.append((ids[is_hit], is_hit.sum(axis=1), distances[is_hit]))
    ids, counts, distances = map(np.concatenate, zip(*parts, strict=True))
    return Groups(ids, offsets_of(counts), distances)


def as_table(reader: Reader, queries: Queries, hits: Groups, keeps_all: bool, with_payloads: bool) -> Any:
    counts = np.zeros(len(queries.is_placed), np.int64)
    counts[queries.is_placed] = np.diff(hits.offsets)
    rows = np.arange(len(counts)).repeat(np.maximum(counts, keeps_all))
    row_bytes = reader.layout.row_bytes(reader.layout.schema) + 32
    row_bytes += 0 if queries.own is None else queries.own.get_total_buffer_size() // max(1, len(counts))
    require_room(len(rows) * row_bytes, "join fewer queries at a time")
    # A record is fetched once, however many queries found it.
    ids, places = np.unique(hits.ids, return_inverse=True)
    distances = pa.array(hits.distances)
    if len(rows) > len(places):
        is_hit = counts[rows] > 0
        spread = pa.array(is_hit.cumsum() - 1, mask=~is_hit)
        places, distances = pa.array(places).take(spread), distances.take(spread)
    own = [] if queries.own is None else list(zip(queries.own.schema, _taken(queries.own, rows).columns, strict=True))
    records = pa.table(_record_columns(reader, ids, with_payloads)).take(places)
    added = {"query": pa.array(rows), "distance": distances}
    taken, fields = {field.name for field, _ in own}, []
    for name, column in *added.items(), *zip(records.column_names, records.columns, strict=True):
        taken.add(name := unused(name, taken, "_right"))
        fields.append((pa.field(name, column.type), column))
    schema, columns = zip(fields[0], *own, *fields[1:], strict=True)
    return pa.table(list(columns), schema=pa.schema(schema))


def _taken(table: Any, rows: Ints) -> Any:
    if len(rows) == len(table) and (rows == np.arange(len(rows))).all():
        return table
    return table.cast(pa.schema(map(_without_views, table.schema))).take(rows)


def _without_views(field: Any) -> Any:
    """Arrow cannot take rows from views, which Polars gives for text."""
    kind = field.type
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct([_without_views(each) for each in kind]))
    if pa.types.is_large_list(kind) or pa.types.is_list(kind):
        return field.with_type(
            (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_without_views(kind.value_field))
        )
    if pa.types.is_fixed_size_list(kind):
        return field.with_type(pa.list_(_without_views(kind.value_field), kind.list_size))
    return field.with_type({pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(kind, kind))


def _record_columns(reader: Reader, ids: Ints, with_payloads: bool) -> dict[str, Any]:
    rows = retrieval.records_of(reader, ids, with_payloads)
    columns = arrow_columns(retrieval.as_batch(reader, rows, ids, with_payloads))
    if reader.layout.has_string_ids:
        columns["id"] = strings_for_arrow(reader, ids)
    return columns


def strings_for_arrow(reader: Reader, ids: Ints) -> Any:
    """Return the records' string ids as an Arrow array, with no Python object made for each."""
    strings = string_ids.strings_of(reader, ids)
    buffers = pa.py_buffer(offsets_of(strings.payload_sizes())), pa.py_buffer(strings.payload_bytes())
    return pa.LargeStringArray.from_buffers(len(ids), *buffers)
