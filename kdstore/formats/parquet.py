"""Reads and writes Parquet. A file that kdstore wrote carries its settings and exact payloads."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import IO, Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kdstore.errors import InvalidInputError
from kdstore.formats.columns import choose_roles
from kdstore.formats.rows import Shape, record_columns
from kdstore.formats.table import Chunk, FileColumn, ReadOptions, Table, chunk_rows
from kdstore.formats.writers import to_arrow
from kdstore.results import Batch

_SETTINGS = b"kdstore"
_EXACT = "payload_msgpack"


def open_parquet(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    file = stack.enter_context(pq.ParquetFile(path, buffer_size=1 << 20, page_checksum_verification=True))
    names, metadata = file.schema_arrow.names, file.schema_arrow.metadata or {}
    defaults, exact = ReadOptions(), None
    if _SETTINGS in metadata:
        settings = json.loads(metadata[_SETTINGS])
        defaults = ReadOptions(
            coords=settings["coords"],
            metric=settings["metric"],
            dtype=settings["dtype"],
            id="id" if "id" in names else None,
            label="label" if "label" in names else None,
        )
        if _EXACT in names and options.payload in (None, "all", _EXACT):
            exact = names.index(_EXACT)
            defaults = replace(defaults, payload=[_EXACT])
    total, exported = file.metadata.num_rows, ["id", "label", "payload", _EXACT, *(defaults.coords or ())]
    table = Table(names, _chunks(file, exact), total=total, defaults=defaults)
    if exact is not None and options.payload != _EXACT:
        roles = choose_roles(table, options)
        used = [*roles.coords, roles.id, roles.label]
        if added := [name for column, name in enumerate(names) if name not in exported and column not in used]:
            raise InvalidInputError(
                f"columns were added since the export: {', '.join(added)}; pass --payload {_EXACT} "
                "for the exported payloads alone, or give --payload the columns to keep"
            )
    return table


def _chunks(file: Any, exact: int | None) -> Iterator[Chunk]:
    if not file.num_row_groups:  # pyarrow 18 fails on such a file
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
    return Chunk(range(start, start + len(batch)), lambda at: _column(batch.column(at)), payloads=payloads)


def _column(array: Any) -> FileColumn:
    if _is_numbers(array):
        return np.asarray(array)
    if pa.types.is_fixed_size_list(array.type) or pa.types.is_list(array.type) or pa.types.is_large_list(array.type):
        # Vectors of one length can be points.
        items = array.flatten()
        if _is_numbers(items) and not array.null_count and len(pc.list_value_length(array).unique()) == 1:
            return np.asarray(items).reshape(len(array), len(items) // len(array))
    if pa.types.is_temporal(array.type):
        array = array.cast(pa.string())  # Python's own types would lose the nanoseconds
    fields: list[Any] = array.to_pylist()
    return fields if pa.types.is_string(array.type) else [_storable(field) for field in fields]


def _is_numbers(array: Any) -> bool:
    return not array.null_count and (pa.types.is_integer(array.type) or pa.types.is_floating(array.type))


def _storable(field: object) -> object:
    """Turn dates, decimals and UUIDs into text, since msgpack has no such types."""
    if field is None or isinstance(field, str | int | float | bytes):
        return field
    if isinstance(field, dict):
        return {key: _storable(value) for key, value in field.items()}
    return [_storable(item) for item in field] if isinstance(field, list | tuple) else str(field)


def write_parquet(out: IO[bytes], batches: Iterable[Batch], shape: Shape) -> None:
    def table(batch: Batch) -> Any:
        arrow = to_arrow(record_columns(batch, shape), shape)
        if not shape.payloads:
            return arrow
        pack = msgpack.Packer().pack
        packed = [None if payload is None else pack(payload) for payload in batch.payloads]
        return arrow.append_column(_EXACT, pa.array(packed, pa.large_binary()))

    settings = {"coords": shape.axes, "metric": shape.metric, "dtype": shape.dtype}
    schema = table(shape.no_records()).schema.with_metadata({_SETTINGS: json.dumps(settings)})
    repetitive = ["label"] if shape.label_type else False
    with pq.ParquetWriter(out, schema, use_dictionary=repetitive, write_page_checksum=True) as writer:
        for batch in batches:
            writer.write_table(table(batch))
