"""Reads and writes Parquet and GeoParquet. A file that kdstore wrote carries its settings and exact payloads."""

import json
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import IO, Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kdstore.axes import unused
from kdstore.crs import WGS84, parsed
from kdstore.errors import InvalidInputError
from kdstore.formats.columns import choose_roles
from kdstore.formats.positions import geoparquet_crs, stated_crs, to_wkb, with_geometry
from kdstore.formats.rows import Export, Results, as_arrow
from kdstore.formats.table import Chunk, ReadOptions, Table, chunk_rows, chunks_of
from kdstore.results import Batch

_GROUP_BYTES_A_COLUMN, _MOST_GROUP_BYTES = 1 << 20, 128 << 20
_SETTINGS, _GEO = b"kdstore", b"geo"
_EXACT = "payload_msgpack"
# Parquet counts days in 32 bits, and other times in 64 bits of milliseconds or less.
_LATEST = {"D": 2**31 - 1, "h": 2**63 // 3_600_000, "m": 2**63 // 60_000, "s": 2**63 // 1000}


def open_parquet(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    # With `pre_buffer`, it would keep all that it has read.
    file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    names, metadata, count = (
        stack.enter_context(file).schema_arrow.names,
        file.schema_arrow.metadata or {},
        file.metadata.num_rows,
    )
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = max((_unpacked_bytes(group) // group.num_rows for group in groups if group.num_rows), default=1)
    batches = file.iter_batches(chunk_rows(options.memory, row_bytes)) if count else ()  # pyarrow 18 fails on none
    table = Table(names, chunks_of(batches, file.schema_arrow), total=count, reads_ahead=True)
    geo = json.loads(metadata.get(_GEO, "{}"))
    if _SETTINGS not in metadata and (column := geo.get("primary_column")) in names:
        described = geo["columns"][column]
        has_z = any(kind.endswith(" Z") for kind in described.get("geometry_types") or ())
        table = replace(table, derived=[name for name in names if name in geo["columns"] or name == "bbox"])
        return with_geometry(table, names.index(column), stated_crs(geoparquet_crs(described), options), has_z, options)
    if _SETTINGS not in metadata:
        return table
    settings = json.loads(metadata[_SETTINGS])
    packed = unused(_EXACT, settings.get("fields", ()), "_")
    is_exact = packed in names and options.payload in (None, "all", packed)
    defaults = ReadOptions(
        coords=settings["coords"],
        dim=len(settings["coords"]),
        metric=settings["metric"],
        dtype=settings["dtype"],
        boxsize=settings.get("boxsize"),
        id="id" if "id" in names else None,
        id_type=settings.get("id_type") if options.id in (None, "id") else None,
        label="label" if "label" in names else None,
        store_fields=settings.get("fields"),
        payload=[packed] if is_exact else None,
    )
    derived = ["payload", packed] * (packed in names) + list(geo.get("columns", ()))
    steps = zip(settings.get("scale") or (), settings.get("offset") or (), strict=True)
    grids = dict(zip(settings["coords"], steps, strict=False))
    position = [names.index(name) for name in settings["coords"] if name in names and "crs" in settings]
    position = position[:: -1 if settings["metric"] == "geo" else 1]
    table = replace(table, defaults=defaults, derived=derived, grids=grids, crs=settings.get("crs"), position=position)
    if is_exact:
        table = replace(table, chunks=map(partial(_with_payloads, names.index(packed)), table.chunks))
    if is_exact and options.payload != packed:
        roles = choose_roles(table, options)
        used = [*roles.coords, roles.id, roles.label, *(field.column for field in roles.fields.values())]
        exported = ["id", "label", *derived, *settings["coords"]]
        if added := [name for column, name in enumerate(names) if name not in exported and column not in used]:
            are_fields = not set(added).isdisjoint(settings.get("fields", ()))
            raise InvalidInputError(
                f"{'the store has no fields for' if are_fields else 'columns were added since the export'}: "
                f"{', '.join(added)}; pass --payload {packed} for the exported payloads alone, "
                "give --payload the columns to keep, or make fields of them (see --fields and kdstore alter)"
            )
    return table


def _unpacked_bytes(group: Any) -> int:
    values = sum(group.column(at).num_values for at in range(group.num_columns))
    return int(max(group.total_byte_size, 8 * values))


def _with_payloads(column: int, chunk: Chunk) -> Chunk:
    def unpack(some: Chunk) -> list[Any]:
        packed = some.column(column).to_pylist()
        return [None if raw is None else msgpack.unpackb(raw, strict_map_key=False) for raw in packed]

    return replace(chunk, payloads=unpack)


def write_parquet(
    out: IO[bytes], chunks: Iterable[Results], export: Export | None = None, is_geo: bool = False
) -> None:
    """Write results. An export also has the store's settings, and the payloads as they are stored."""
    metadata, fields = {}, {} if export is None else {each.name: each.type for each in export.header.layout.fields}

    def table_of(results: Results) -> Any:
        if results.records is not None:
            _require_times_fit(results.records)
        table = as_arrow(results)
        if export and results.records is not None and results.has_payloads:
            pack = msgpack.Packer().pack
            packed = [None if payload is None else pack(payload) for payload in results.records.payloads]
            table = table.append_column(unused(_EXACT, fields, "_"), pa.array(packed, pa.large_binary()))
        return table.append_column(geometry, to_wkb(export.positions(results))) if export and is_geo else table

    if export:
        layout, geometry = export.header.layout, unused("geometry", fields, "_")
        settings = {name: value for name, value in layout.settings.items() if value and name != "dim"}
        metadata[_SETTINGS] = json.dumps(
            settings | {"coords": export.axes, "id_type": layout.id_type, "fields": fields}
        )
    if export and is_geo:
        column: dict[str, Any] = {"encoding": "WKB", "geometry_types": ["Point" + " Z" * (layout.dim == 3)]}
        if export.crs != WGS84:
            column["crs"] = export.crs and parsed(export.crs).to_json_dict()
        metadata[_GEO] = json.dumps({"version": "1.1.0", "primary_column": geometry, "columns": {geometry: column}})
    tables = map(table_of, chunks)
    schema = (first := next(tables)).schema.with_metadata(metadata)
    repetitive = [field.name for field in schema if field.name == "label" or pa.types.is_dictionary(field.type)]
    with pq.ParquetWriter(out, schema, use_dictionary=repetitive or False, write_page_checksum=True) as writer:
        # The writer keeps a note on each column of each group until the end, so many columns need large groups.
        held, size, least = [], 0, min(len(schema) * _GROUP_BYTES_A_COLUMN, _MOST_GROUP_BYTES)
        for table in filter(len, chain([first], tables)):
            held.append(pa.table(list(map(_as_type, table.columns, schema)), schema=schema))
            if (size := size + table.get_total_buffer_size()) >= least:
                writer.write_table(pa.concat_tables(held))
                held, size = [], 0
        if held:
            writer.write_table(pa.concat_tables(held))


write_geoparquet = partial(write_parquet, is_geo=True)


def _as_type(column: Any, field: Any) -> Any:
    try:
        return column.cast(field.type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise InvalidInputError(
            f"the column {field.name!r} begins as {field.type} and goes on as {column.type}, "
            "which Parquet cannot hold; write JSON or CSV instead"
        ) from None


def _require_times_fit(batch: Batch) -> None:
    for name, values in batch.fields.items():
        latest = _LATEST.get(np.datetime_data(values.dtype)[0]) if values.dtype.kind == "M" else None
        if latest and len(beyond := values[abs(values.view(np.int64)) > latest]):
            raise InvalidInputError(f"the field {name!r} has {beyond[0]}, which is beyond Parquet's times")
