"""Reads a query command's questions, puts them to one snapshot, and turns the answers into rows."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import click
import numpy as np

import kdstore
from kdstore import formats
from kdstore.budget import DEFAULT_MEMORY
from kdstore.cli import arguments, lists, where
from kdstore.cli.arguments import Point
from kdstore.cli.console import format_of, note, progress_bar, write_rows
from kdstore.formats.rows import Columns, Results
from kdstore.formats.writers import require_globe
from kdstore.inputs.columns import require_same_crs
from kdstore.results import Array, Batch, Groups, Heading, Ints, OnProgress, Progress

ROWS_AT_ONCE = 1 << 16
HITS_AT_ONCE = 1 << 20
_READING = {field.name for field in fields(formats.ReadOptions)} - {"memory"}

filters = arguments.together(
    arguments.where,
    click.option("--label", "labels", multiple=True, metavar="L", help="Only these labels, joined by commas."),
    arguments.id_list("--among", help="Only these ids, joined by commas."),
    arguments.id_list("--exclude", help="Not these ids."),
)
options = arguments.together(filters, arguments.output)
count = click.option("--count", is_flag=True, help="Print only how many there are.")
workers = click.option("--workers", type=click.IntRange(min=1), metavar="N", help="Threads; by default, all cores.")
from_file = arguments.together(
    arguments.single(
        "--queries", type=click.Path(allow_dash=True), metavar="FILE", help="Ask for each point in a file."
    ),
    workers,
    arguments.reading,
)


@dataclass
class Session:
    """Asks a snapshot and prints the answers, as a command's shared options direct."""

    store: str
    view: kdstore.Snapshot
    heading: Heading
    filters: dict[str, Any]
    given: dict[str, Any]

    @property
    def has_room_for_progress(self) -> bool:
        """Tell whether the answers go somewhere other than the terminal, where a bar would run into them."""
        return self.given["output"] not in (None, "-") or not sys.stdout.isatty()

    def write(self, chunks: Iterable[Results]) -> None:
        format_, output = self.given["format_"], self.given["output"]
        format_ = format_ or (format_of(output) if output else "csv" if self.given.get("queries") else "table")
        require_globe(format_, self.view.metric)
        write_rows(chunks, format_, output, self.given["force"], self.store)

    def write_records(self, ids: Array) -> None:
        self.write(self.rows(Groups(ids, np.array([0, len(ids)])), None))

    def write_count(self, count: int) -> None:
        if self.given["format_"] not in (None, "table", "json") or self.given["output"]:
            self.write([Results({"count": np.array([count])})])
        else:
            click.echo(count)

    def answer(self, point: Point | None, ask: Callable[[Array, int | None], Iterable[Results]]) -> None:
        """Print what `ask(points, number of the first query)` gives for the point, or for the whole file."""
        if (point is None) == (self.given["queries"] is None):
            raise click.UsageError("give either a POINT or --queries FILE")
        if point is not None:
            self.write(ask(np.array([point]), None))
            return
        with self.reading_queries() as (reader, draw):

            def chunks() -> Iterator[Results]:
                for batch in reader:
                    yield from ask(batch.points, reader.rows - len(batch))
                    draw(Progress("queries", reader.rows, reader.total))
                if not reader.rows:
                    yield from ask(np.empty((0, self.view.dim)), 0)

            self.write(chunks())

    @contextmanager
    def reading_queries(self, for_join: bool = False) -> Iterator[tuple[formats.PointFile, OnProgress]]:
        options = {name: value for name, value in self.given.items() if name in _READING}
        # Queries are never held to the store's dtype.
        options |= {
            "dim": self.view.dim,
            "metric": self.view.metric,
            "dtype": "float64",
            "payload": "none",
            "fields": "none",
            "are_queries": True,
        }
        with (
            formats.read(self.given["queries"], for_join=for_join, **options) as reader,
            progress_bar(self.has_room_for_progress) as draw,
        ):
            require_same_crs(self.view._layout, reader.origin)
            for message in reader.notes:
                note(f"{reader.name}: {message}")
            yield reader, draw

    def nearest(self, points: Array, k: int, **limits: Any) -> Iterator[tuple[Groups, int]]:
        """Yield the hits of some queries at a time, and the position of the first of those queries."""
        k = max(1, min(k, len(self.view)))
        for part, start in portions(points, k):
            distances, ids = self.view.nearest(part, k, **limits, **self.filters)
            found = np.not_equal(ids, None) if ids.dtype == object else ids >= 0  # type: ignore[call-overload]
            yield Groups(ids[found], np.append(0, found.sum(axis=1).cumsum()), distances[found]), start

    def within(self, points: Array, radius: float) -> Iterator[tuple[Groups, int]]:
        for part, start in portions(points, self.view.count_within(points, radius, **self.filters)):
            yield self.view.within(part, radius, sort=True, **self.filters), start

    def rows(self, hits: Groups, first_query: int | None) -> Iterator[Results]:
        """Yield a row for each hit. With numbered queries, one that has no hits gets a row without an id."""
        for queries, distances, records, places in self.pieces(hits, np.diff(hits.offsets), first_query is not None):
            numbers = {} if first_query is None else {"query": first_query + queries}
            yield Results(numbers, records, places, {} if distances is None else {"distance": distances})

    def pieces(self, hits: Groups, counts: Ints, keeps_all: bool) -> Iterator[tuple[Ints, Array | None, Batch, Ints]]:
        """Yield some rows at a time: their queries, their distances, and their places among some records.

        Query i has the next `counts[i]` hits. `keeps_all` gives a row to one that has none.
        """
        queries = np.arange(len(counts)).repeat(np.maximum(counts, keeps_all))
        done = 0
        for start in range(0, max(len(queries), 1), ROWS_AT_ONCE):
            is_hit = counts[part := queries[start : start + ROWS_AT_ONCE]] > 0
            some = slice(done, done := done + int(is_hit.sum()))
            places, distances = np.full(len(part), -1), None
            ids, places[is_hit] = _distinct(hits.ids[some])
            if hits.distances is not None:
                distances = np.ma.MaskedArray(np.zeros(len(part)), ~is_hit)
                distances[is_hit] = hits.distances[some]
            yield part, distances, self.view.get(ids, payloads=self.heading.has_payloads), places


@contextmanager
def session(store: str, given: dict[str, Any], *points: Point | None) -> Iterator[Session]:
    if given.get("queries") is None:
        arguments.refuse_without("--queries", *_READING)
    with kdstore.open(store, readonly=True, memory=given.get("memory", DEFAULT_MEMORY)) as db, db.snapshot() as view:
        arguments.require_dim(db.dim, *points)
        heading = view.get([], payloads=not given.get("no_payload")).heading
        assert heading is not None
        chosen: dict[str, Any] = {
            name: lists.ids(view, given[name]) for name in ("among", "exclude") if given.get(name)
        }
        if given.get("workers"):
            chosen["workers"] = given["workers"]
        if given.get("where"):
            chosen["where"] = where.typed(given["where"], view.fields)
        if given.get("labels"):
            if heading.label_type is None:
                note(f"{store} has no labels, so --label matches nothing")
            chosen["labels"] = [
                each for text in given["labels"] for each in lists.labels(view, text, heading.label_type)
            ]
        yield Session(store, view, heading, chosen, given)


def numbered(columns: Columns, first_query: int | None) -> Results:
    """Put the queries' numbers, if they have any, before columns that have a row for each query."""
    if first_query is None:
        return Results(columns)
    count = len(next(iter(columns.values())))
    return Results({"query": np.arange(first_query, first_query + count), **columns})


def portions(points: Array, hits: int | Ints) -> Iterator[tuple[Array, int]]:
    """Cut queries with so many hits each into one or more runs whose answers fit in memory."""
    hits = np.broadcast_to(hits, len(points))
    cuts = np.flatnonzero(np.diff((np.cumsum(hits) - hits) // HITS_AT_ONCE)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(points)]):
        yield points[start:stop], start


def _distinct(ids: Array) -> tuple[Any, Any]:
    """Return each id once, and where each of the given ids is among those."""
    if ids.dtype != object:
        return np.unique(ids, return_inverse=True)
    places: dict[str, int] = {}  # sorting strings would take longer
    inverse = [places.setdefault(each, len(places)) for each in ids.tolist()]
    return list(places), inverse
