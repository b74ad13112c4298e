"""Reads a query command's questions, puts them to one snapshot, and turns the answers into rows."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import filterfalse, pairwise
from typing import Any

import click
import numpy as np

import kdstore
from kdstore import formats, records
from kdstore.cli import arguments
from kdstore.cli.arguments import Point
from kdstore.cli.console import note, progress_bar, write_rows
from kdstore.formats.rows import Columns, Shape, record_columns
from kdstore.results import Array, Groups, Ints, Label, Progress

_ROWS_AT_ONCE = 1 << 16
HITS_AT_ONCE = 1 << 20
_READING = {field.name for field in fields(formats.ReadOptions)}

options = arguments.together(
    click.option("--label", "labels", multiple=True, metavar="L", help="Only these labels, joined by commas."),
    arguments.id_list("--among", help="Only these ids, joined by commas."),
    arguments.id_list("--exclude", help="Not these ids."),
    arguments.output,
)
from_file = arguments.together(
    arguments.single(
        "--queries", type=click.Path(allow_dash=True), metavar="FILE", help="Ask for each point in a file."
    ),
    click.option("--workers", type=click.IntRange(min=1), metavar="N", help="Threads; by default, all cores."),
    arguments.reading,
)


@dataclass
class Session:
    """Asks a snapshot and prints the answers, as a command's shared options direct."""

    store: str
    view: kdstore.Snapshot
    shape: Shape
    filters: dict[str, Any]
    given: dict[str, Any]

    def write(self, chunks: Iterable[Columns]) -> None:
        format_, output = self.given["format_"], self.given["output"]
        if self.given.get("queries") and not output:
            format_ = format_ or "csv"
        write_rows(chunks, self.shape, format_, output, self.given["force"], self.store)

    def write_records(self, ids: Ints) -> None:
        self.write(self.rows(Groups(ids, np.array([0, len(ids)])), None))

    def write_count(self, count: int) -> None:
        if self.given["format_"] == "csv" or self.given["output"]:
            self.write([{"count": np.array([count])}])
        else:
            click.echo(count)

    def answer(self, point: Point | None, ask: Callable[[Array, int | None], Iterable[Columns]]) -> None:
        """Print what `ask(points, number of the first query)` gives for the point, or for the whole file."""
        if (point is None) == (self.given["queries"] is None):
            raise click.UsageError("give either a POINT or --queries FILE")
        if point is not None:
            self.write(ask(np.array([point]), None))
            return
        dim, metric = len(self.shape.axes), self.shape.metric
        reading = {name: value for name, value in self.given.items() if name in _READING}
        # Queries are never held to the store's dtype.
        reader = formats.read(self.given["queries"], **reading, dim=dim, metric=metric, dtype="float64", payload="none")
        with reader, progress_bar(bool(self.given["output"]) or not sys.stdout.isatty()) as draw:
            for message in reader.notes:
                note(f"{reader.name}: {message}")

            def chunks() -> Iterator[Columns]:
                for batch in reader:
                    yield from ask(batch.points, reader.rows - len(batch))
                    draw(Progress("queries", reader.rows, reader.total))
                if not reader.rows:
                    yield from ask(np.empty((0, dim)), 0)

            self.write(chunks())

    def rows(self, hits: Groups, first_query: int | None) -> Iterator[Columns]:
        """Yield a row for each hit. With numbered queries, one that has no hits gets a row without an id."""
        ids, distances, counts = hits.ids, hits.distances, np.diff(hits.offsets)
        queries = None
        if first_query is not None:
            queries = np.repeat(np.arange(first_query, first_query + len(counts)), np.maximum(counts, 1))
            gaps = hits.offsets[:-1][counts == 0]
            ids = np.insert(ids, gaps, -1)
            distances = None if distances is None else np.insert(distances, gaps, np.inf)
        for start in range(0, max(len(ids), 1), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            hit = self._records(ids[part])
            columns: Columns = {} if queries is None else {"query": queries[part]}
            columns["id"] = hit.pop("id")
            if distances is not None:
                columns["distance"] = _masked(distances[part], ids[part] < 0)
            yield columns | hit

    def _records(self, ids: Ints) -> Columns:
        absent = ids < 0
        # Many queries share their hits, and a payload is dear to decode and to print.
        distinct, positions = np.unique(ids[~absent], return_inverse=True)
        found = record_columns(self.view.get(distinct, payloads=self.shape.payloads), self.shape)
        columns = {}
        for name, array in found.items():
            spread = np.full((len(ids), *array.shape[1:]), None if array.dtype == object else 0, array.dtype)
            spread[~absent] = array[positions]
            columns[name] = spread if array.dtype == object else _masked(spread, absent)
        return columns


@contextmanager
def session(store: str, given: dict[str, Any], *points: Point | None) -> Iterator[Session]:
    if given.get("queries") is None:
        arguments.refuse_without("--queries", *_READING)
    with kdstore.open(store, readonly=True) as db, db.snapshot() as view:
        arguments.require_dim(db.dim, *points)
        shape = Shape.of(db.info(), not given.get("no_payload"))
        filters = {name: given[name] for name in ("among", "exclude", "workers") if given.get(name)}
        if given.get("labels"):
            if shape.label_type is None:
                note(f"{store} has no labels, so --label matches nothing")
            filters["labels"] = [label for text in given["labels"] for label in _labels(view, text, shape.label_type)]
        yield Session(store, view, shape, filters, given)


def _labels(view: kdstore.Snapshot, text: str, label_type: str | None) -> list[Label]:
    """Read one `--label`. Commas join labels, unless the whole text is a label of the store."""

    def is_known(label: Label) -> bool:
        with view._read() as reader:
            return bool(records.labels.find_codes(reader, [label]))

    if label_type is None or (label_type == "str" and is_known(text)):
        return [text]
    labels = [arguments.typed_label(part, label_type) for part in re.split(r"\s*,\s*", text)]
    for label in filterfalse(is_known, labels):
        # "Paris, Texas" must not find Paris.
        if label_type == "str" and len(labels) > 1:
            raise click.ClickException(
                f"the store has neither the label {text!r} nor its part {label!r}; "
                "to allow for absent labels, give each its own --label"
            )
        note(f"no record has the label {label!r}")
    return labels


def numbered(columns: Columns, first_query: int | None) -> Columns:
    """Put the queries' numbers, if they have any, before columns that have a row for each query."""
    if first_query is None:
        return columns
    count = len(next(iter(columns.values())))
    return {"query": np.arange(first_query, first_query + count), **columns}


def portions(points: Array, hits: int | Ints, first_query: int | None) -> Iterator[tuple[Array, int | None]]:
    """Cut queries with so many hits each into one or more runs whose answers fit in memory."""
    hits = np.broadcast_to(hits, len(points))
    cuts = np.flatnonzero(np.diff((np.cumsum(hits) - hits) // HITS_AT_ONCE)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(points)]):
        yield points[start:stop], None if first_query is None else first_query + start


def _masked(array: Array, absent: Array) -> Array:
    if not absent.any():
        return array
    return np.ma.MaskedArray(array, np.broadcast_to(absent, array.shape[::-1]).T)
