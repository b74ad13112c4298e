"""Reads and writes Parquet. A file that kdstore wrote carries its settings and exact payloads."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import IO, Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kdstore.axes import unused
from kdstore.errors import InvalidInputError
from kdstore.formats.columns import choose_roles
from kdstore.formats.rows import Results, as_arrow, plain_values
from kdstore.formats.table import Chunk, FileColumn, ReadOptions, Table, chunk_rows
from kdstore.inputs import sequences
from kdstore.results import Batch

_SETTINGS = b"kdstore"
_EXACT = "payload_msgpack"
# Parquet counts days in 32 bits, and other times in 64 bits of milliseconds or less.
_LATEST = {"D": 2**31 - 1, "h": 2**63 // 3_600_000, "m": 2**63 // 60_000, "s": 2**63 // 1000}


def open_parquet(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    file = stack.enter_context(pq.ParquetFile(path, buffer_size=1 << 20, page_checksum_verification=True))
    names, metadata = file.schema_arrow.names, file.schema_arrow.metadata or {}
    if _SETTINGS not in metadata:
        return Table(names, _chunks(file, None), total=file.metadata.num_rows)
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
    chunks, derived = _chunks(file, names.index(packed) if is_exact else None), ["payload", packed] * (packed in names)
    steps = zip(settings.get("scale") or (), settings.get("offset") or (), strict=True)
    grids = dict(zip(settings["coords"], steps, strict=False))
    table = Table(names, chunks, total=file.metadata.num_rows, defaults=defaults, derived=derived, grids=grids)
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


def _chunks(file: Any, exact: int | None) -> Iterator[Chunk]:
    if not file.metadata.num_rows:  # pyarrow 18 fails on such a file
        types = file.schema_arrow.types
        yield Chunk((), lambda at: [], arrow=lambda at: sequences.as_arrow(pa.nulls(0, types[at])))
        return
    start = 1
    for batch in file.iter_batches(chunk_rows(len(file.schema_arrow))):
        yield _chunk(batch, exact, start)
        start += len(batch)


def _chunk(batch: Any, exact: int | None, start: int) -> Chunk:
    payloads = None
    if exact is not None:
        packed = batch.column(exact).to_pylist()
        payloads = [None if raw is None else msgpack.unpackb(raw, strict_map_key=False) for raw in packed]
    return Chunk(
        range(start, start + len(batch)),
        lambda at: _column(batch.column(at)),
        payloads=payloads,
        arrow=lambda at: sequences.as_arrow(batch.column(at)),
    )


def _column(array: Any) -> FileColumn:
    if _is_numbers(array):
        return np.asarray(array)
    if pa.types.is_fixed_size_list(array.type) or pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        # Vectors of one length can be points.
        items = array.flatten()
        if _is_numbers(items) and not array.null_count and len(pc.list_value_length(array).unique()) == 1:
            return np.asarray(items).reshape(len(array), len(items) // len(array))
    return plain_values(array)


def _is_numbers(array: Any) -> bool:
    return not array.null_count and (pa.types.is_integer(array.type) or pa.types.is_floating(array.type))


def write_parquet(out: IO[bytes], chunks: Iterable[Results], settings: dict[str, Any] | None = None) -> None:
    """Write results. With a store's `settings` it is an export, which also has the payloads as they are stored."""

    def table_of(results: Results) -> Any:
        if results.records is not None:
            _require_times_fit(results.records)
        table = as_arrow(results)
        if settings is None or results.records is None or not results.has_payloads:
            return table
        pack = msgpack.Packer().pack
        packed = [None if payload is None else pack(payload) for payload in results.records.payloads]
        return table.append_column(unused(_EXACT, settings["fields"], "_"), pa.array(packed, pa.large_binary()))

    tables = map(table_of, chunks)
    first = next(tables)
    schema = first.schema.with_metadata({_SETTINGS: json.dumps(settings)} if settings else {})
    repetitive = [field.name for field in schema if field.name == "label" or pa.types.is_dictionary(field.type)]
    with pq.ParquetWriter(out, schema, use_dictionary=repetitive or False, write_page_checksum=True) as writer:
        for table in filter(len, chain([first], tables)):
            writer.write_table(pa.table(list(map(_as_type, table.columns, schema)), schema=schema))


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
