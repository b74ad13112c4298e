"""Writes a stream of results in any format. The first chunk, even if empty, names the columns."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any
from unicodedata import combining, east_asian_width

import numpy as np
import orjson

from kdstore.errors import InvalidInputError
from kdstore.formats.geojson import write_geojson
from kdstore.formats.rows import Columns, Results, as_arrow, plain_values, record_columns
from kdstore.inputs.sequences import is_arrow
from kdstore.lazy import import_module
from kdstore.results import Batch
from kdstore.tables import json_values
from kdstore.text import inert, printable, to_json

_NUMBER = re.compile(r"[+-][0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def write_csv(out: IO[bytes], chunks: Iterable[Results]) -> int:
    """Return the number of cells that got an apostrophe."""
    marked = 0
    pa, csv = import_module("pyarrow"), import_module("pyarrow.csv")
    options, is_terminal = csv.WriteOptions(include_header=False, batch_size=8192), out.isatty()

    def safe(text: str) -> str:
        return inert(printable(text) if is_terminal else text)

    def safe_cell(text: str) -> str:
        """Spare the signed numbers of a joined file, which are text only because CSV has no types."""
        return text if _NUMBER.fullmatch(text) else safe(text)

    for number, results in enumerate(chunks):
        table = as_arrow(results)
        names, columns = table.column_names, table.columns
        for at in range(len(names) - results.has_payloads):  # JSON is never a formula
            is_joined = results.queries is not None and names[at] in results.leading
            column = columns[at].combine_chunks()
            columns[at] = _for_csv(column, safe_cell if is_joined else safe)
            marked += _count_apostrophes(columns[at]) - _count_apostrophes(column)
        if number == 0:
            out.write(",".join(_quoted(safe(name)) for name in names).encode() + b"\n")
        # Through a buffer, so that a closed pipe raises Python's own BrokenPipeError.
        buffer = pa.BufferOutputStream()
        csv.write_csv(pa.table(columns, names), buffer, options)
        out.write(buffer.getvalue())
    return marked


def _count_apostrophes(column: Any) -> int:
    pa, pc = import_module("pyarrow"), import_module("pyarrow.compute")
    is_coded = pa.types.is_dictionary(column.type)
    texts = column.dictionary if is_coded else column
    if texts.type not in (pa.string(), pa.large_string()):
        return 0
    found = pc.starts_with(texts, "'")
    return int((found.take(column.indices) if is_coded else found).true_count)


def _for_csv(column: Any, safe: Callable[[str], str]) -> Any:
    """Pass each text through `safe`, and make text of what CSV has no form for."""
    pa = import_module("pyarrow")
    if pa.types.is_float16(column.type):
        return column.cast(pa.float32())
    if pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type):
        return column
    if column.type in (pa.string(), pa.large_string()):
        column = column.dictionary_encode()
    if pa.types.is_dictionary(column.type):
        return _texts_for_csv(column.dictionary, safe).take(column.indices)
    return _texts_for_csv(column, safe)


def _texts_for_csv(column: Any, safe: Callable[[str], str]) -> Any:
    pa, values = import_module("pyarrow"), plain_values(column)
    texts = [safe(each) if isinstance(each, str) else None if each is None else to_json(each) for each in values]
    return pa.array(texts, pa.large_string())


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if _NEEDS_QUOTES.search(name) else name


def write_json(out: IO[bytes], chunks: Iterable[Results]) -> None:
    opening = "[\n"
    for results in filter(len, chunks):
        record = {} if results.records is None else _json_columns(results.records)
        lists = results.arranged(
            {name: results.spread(values) for name, values in record.items()},
            *(
                {name: plain_values(each) for name, each in some.items()}
                for some in (results.leading, results.after_id)
            ),
        )
        objects = (
            to_json({name: value for name, value in zip(lists, row, strict=True) if value is not None})
            for row in zip(*lists.values(), strict=True)
        )
        out.write((opening + ",\n".join(objects)).encode())
        opening = ",\n"
    out.write(b"[]\n" if opening == "[\n" else b"\n]\n")


def _json_columns(batch: Batch) -> Columns:
    columns = {"id": batch.ids.tolist(), "point": batch.points.tolist(), "label": batch.labels}
    if batch.fields:
        rows = zip(*map(json_values, batch.fields.values()), strict=True)
        columns["fields"] = [dict(zip(batch.fields, row, strict=True)) for row in rows]
    columns["payload"] = [None if each is None else orjson.Fragment(to_json(each)) for each in batch.payloads]
    return columns


def write_table(out: IO[bytes], chunks: Iterable[Results]) -> None:
    widths: dict[str, int] = {}
    for number, results in enumerate(chunks):
        padded = []
        for name, texts, is_text in _table_columns(results):
            texts = [printable(name)] * (number == 0) + texts
            sizes = [_display_width(text) for text in texts]
            width = widths[name] = max([widths.get(name, 0), *sizes])
            pad = str.ljust if is_text else str.rjust
            padded.append([pad(text, width + len(text) - n) for text, n in zip(texts, sizes, strict=True)])
        out.write("".join("  ".join(row).rstrip() + "\n" for row in zip(*padded, strict=True)).encode())


def _table_columns(results: Results) -> Iterator[tuple[str, list[str], bool]]:
    """Yield each column's name, its cells, and whether they are text, which is aligned to the left."""
    record = {} if results.records is None else record_columns(results.records)
    columns = results.arranged(
        {name: (results.spread(_texts(each), ""), each.dtype == object) for name, each in record.items()},
        *(
            {
                name: (
                    _texts(each, name == "distance"),
                    name == "label" or (is_arrow(each) and "string" in str(each.type)),
                )
                for name, each in some.items()
            }
            for some in (results.leading, results.after_id)
        ),
    )
    return ((name, texts, is_text) for name, (texts, is_text) in columns.items())


def _texts(column: Any, is_distance: bool = False) -> list[str]:
    is_narrow = getattr(column, "dtype", None) in (np.float16, np.float32)

    def text(value: Any) -> str:
        if is_distance and isinstance(value, float):
            return f"{value:.1f}" if 1e5 <= value < 1e15 else f"{value:.7g}"
        if isinstance(value, bool | list | dict):
            return to_json(value)
        return str(column.dtype.type(value)) if is_narrow else printable(str(value))

    return ["" if value is None else text(value) for value in plain_values(column)]


def _display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)


def _write_parquet(out: IO[bytes], chunks: Iterable[Results]) -> None:
    import_module("kdstore.formats.parquet").write_parquet(out, chunks)


def require_globe(kind: str | None, metric: str | float) -> None:
    if kind == "geojson" and metric != "geo":
        raise InvalidInputError("GeoJSON holds places on the globe, and this store's metric is not geo")


WRITERS: dict[str, Callable[[IO[bytes], Iterable[Results]], object]] = {
    "table": write_table,
    "csv": write_csv,
    "json": write_json,
    "parquet": _write_parquet,
    "geojson": write_geojson,
}
