"""This command joins the rows of a file to the records near them."""

from collections.abc import Iterator
from math import inf
from typing import Any

import click
import numpy as np

from kdstore.cli import answers, arguments
from kdstore.cli.answers import Session, session
from kdstore.cli.arguments import command
from kdstore.cli.console import counted, note
from kdstore.formats.rows import Columns, Results, joined
from kdstore.formats.writers import WRITERS
from kdstore.results import Array, Progress


@command(
    "kdstore join cities.kd stops.csv nearest.csv",
    "kdstore join cities.kd stops.csv around.parquet --radius 50000 --how left",
)
@arguments.store
@click.argument("queries", type=click.Path(allow_dash=True), metavar="FILE")
@click.argument("output", type=click.Path(allow_dash=True), metavar="OUT")
@click.option("-k", type=click.IntRange(min=1), metavar="N", help="How many neighbours; 1, or all within --radius.")
@click.option("--radius", type=float, metavar="R", help="None farther than this.")
@click.option(
    "--how", type=click.Choice(["inner", "left"]), default="inner", help="With left, rows without a hit are kept."
)
@answers.filters
@arguments.output_format("Overrides the extension of OUT.", WRITERS)
@arguments.force
@arguments.no_payload
@answers.workers
@arguments.reading
def join(store: str, k: int | None, radius: float | None, how: str, **given: Any) -> None:
    """Write each row of a file beside the records nearest it.

    FILE is any file that import reads. OUT is .csv, .parquet, .json or .geojson, or - for standard output.
    """
    written = unplaced = 0
    with session(store, given) as s, s.reading_queries(for_join=True) as (reader, draw):

        def chunks() -> Iterator[Results]:
            nonlocal written, unplaced
            for points, own in reader.with_columns():
                unplaced += int(np.isnan(points).any(axis=1).sum())
                for results in _joined(s, points, own, reader.rows - len(points), k, radius, how == "left"):
                    written += len(results)
                    yield results
                draw(Progress("queries", reader.rows, reader.total))

        s.write(chunks())
    if unplaced:
        note(f"{reader.name}: a coordinate is missing in {counted(unplaced, 'row')}")
    if given["output"] != "-":
        note(f"wrote {counted(written, 'row')} for the {reader.rows:,} of {reader.name} to {given['output']}")


def _joined(
    s: Session, points: Array, own: Columns, first: int, k: int | None, radius: float | None, keeps_all: bool
) -> Iterator[Results]:
    placed = np.flatnonzero(~np.isnan(points).any(axis=1))
    if k is None and radius is not None:
        found = s.within(points[placed], radius)
    else:
        found = s.nearest(points[placed], k or 1, max_distance=inf if radius is None else radius)
    begin = 0
    for hits, start in found:
        # Rows without a place go with the portion before them.
        stop = start + len(hits)
        end = int(placed[stop]) if stop < len(placed) else len(points)
        counts = np.zeros(end - begin, np.int64)
        counts[placed[start:stop] - begin] = np.diff(hits.offsets)
        for queries, distances, records, places in s.pieces(hits, counts, keeps_all):
            rows = begin + queries
            columns = {name: column.take(rows) for name, column in own.items()}
            *others, number, distance = joined(columns, [("query", first + rows), ("distance", distances)]).items()
            yield Results(dict([number, *others, distance]), records, places, queries=points[rows])
        begin = end
