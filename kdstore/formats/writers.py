"""Writes a stream of columns as CSV, JSON or a table. The first chunk, even if empty, names the columns."""

from collections.abc import Iterable
from typing import IO, Any
from unicodedata import combining, east_asian_width

import numpy as np
import orjson

from kdstore.formats.rows import Columns, Shape
from kdstore.lazy import import_module
from kdstore.results import Array
from kdstore.text import inert, printable, to_json

_TEXT_COLUMNS = ("label", "payload")


def to_arrow(columns: Columns, shape: Shape | None) -> Any:
    """Make an Arrow table with a column for each axis."""
    pa = import_module("pyarrow")
    types = {"payload": pa.large_string()}
    if shape:
        types["label"] = pa.int64() if shape.label_type == "int" else pa.string()
    return pa.table({name: pa.array(array, types.get(name)) for name, array in _flat(columns, shape).items()})


def write_csv(out: IO[bytes], chunks: Iterable[Columns], shape: Shape | None) -> None:
    pa, csv = import_module("pyarrow"), import_module("pyarrow.csv")
    options = csv.WriteOptions(include_header=False, batch_size=8192)
    for number, columns in enumerate(chunks):
        if shape and shape.label_type == "str" and "label" in columns:
            labels = columns["label"].tolist()
            safe = {text: inert(printable(text) if out.isatty() else text) for text in set(labels) if text}
            columns = {**columns, "label": np.array([safe.get(text, text) for text in labels], object)}
        table = to_arrow(columns, shape)
        if number == 0:
            out.write(",".join(table.column_names).encode() + b"\n")
        # Through a buffer, so that a closed pipe raises Python's own BrokenPipeError.
        buffer = pa.BufferOutputStream()
        csv.write_csv(table, buffer, options)
        out.write(buffer.getvalue())


def write_json(out: IO[bytes], chunks: Iterable[Columns], shape: Shape | None) -> None:
    opening = "[\n"
    for columns in chunks:
        lists = {name: array.tolist() for name, array in columns.items()}
        if "payload" in lists:
            lists["payload"] = [text and orjson.Fragment(text) for text in lists["payload"]]
        if "point" in lists:
            lists["point"] = [None if point[0] is None else point for point in lists["point"]]
        objects = [
            to_json({name: value for name, value in zip(lists, row, strict=True) if value is not None})
            for row in zip(*lists.values(), strict=True)
        ]
        if objects:
            out.write((opening + ",\n".join(objects)).encode())
            opening = ",\n"
    out.write(b"[]\n" if opening == "[\n" else b"\n]\n")


def write_table(out: IO[bytes], chunks: Iterable[Columns], shape: Shape | None) -> None:
    widths: dict[str, int] = {}
    for number, columns in enumerate(chunks):
        padded = []
        for name, array in _flat(columns, shape).items():
            texts = [name] * (number == 0) + _texts(name, array)
            sizes = [_display_width(text) for text in texts]
            width = widths[name] = max([widths.get(name, 0), *sizes])
            pad = str.ljust if name in _TEXT_COLUMNS else str.rjust
            padded.append([pad(text, width + len(text) - n) for text, n in zip(texts, sizes, strict=True)])
        out.write("".join("  ".join(row).rstrip() + "\n" for row in zip(*padded, strict=True)).encode())


WRITERS = {"table": write_table, "csv": write_csv, "json": write_json}


def _flat(columns: Columns, shape: Shape | None) -> Columns:
    flat: Columns = {}
    for name, array in columns.items():
        flat.update(zip(shape.axes, array.T, strict=True) if name == "point" and shape else {name: array})
    return flat


def _texts(name: str, array: Array) -> list[str]:
    def text(value: Any) -> str:
        if name == "distance":
            return f"{value:.1f}" if 1e5 <= value < 1e15 else f"{value:.7g}"
        return str(np.float32(value)) if array.dtype == np.float32 else printable(str(value))

    return ["" if value is None else text(value) for value in array.tolist()]


def _display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)
