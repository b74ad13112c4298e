"""These commands ask about a whole store."""

from contextlib import ExitStack
from itertools import chain
from typing import Any

import click
import numpy as np

import kdstore
from kdstore.cli import answers, arguments
from kdstore.cli.answers import ROWS_AT_ONCE, session
from kdstore.cli.arguments import command
from kdstore.cli.console import counted, format_of, note, progress_bar
from kdstore.formats.rows import Results

_radius = click.argument("radius", type=float)


def _refuse_geojson(given: dict[str, Any]) -> None:
    if (given["format_"] or format_of(given["output"] or "")) == "geojson":
        raise click.UsageError("these answers are ids without places, so they cannot be GeoJSON")


def _in_parts(columns: dict[str, Any]) -> list[Results]:
    starts = range(0, max(1, len(next(iter(columns.values())))), ROWS_AT_ONCE)
    return [Results({name: each[at : at + ROWS_AT_ONCE] for name, each in columns.items()}) for at in starts]


@command("kdstore pairs cities.kd 400000", "kdstore pairs cities.kd 400000 --count")
@arguments.store
@_radius
@arguments.single("--other", type=click.Path(), metavar="STORE", help="Pair with the records of this store.")
@answers.count
@answers.options
@answers.workers
@arguments.memory
def pairs(store: str, radius: float, other: str | None, count: bool, **given: Any) -> None:
    """Print each pair of records within a distance of each other, once, in any order.

    RADIUS is in metres in a geo store, and in degrees in a sky store. Filters choose the records of STORE.
    """
    _refuse_geojson(given)
    with session(store, given) as s, ExitStack() as stack:
        second = None if other is None else stack.enter_context(kdstore.open(other, readonly=True))
        options = {**s.filters, "progress": stack.enter_context(progress_bar(count or s.has_room_for_progress))}
        if count:
            s.write_count(s.view.count_pairs(radius, second, **options))
            return
        none = s.view.get([]).ids, (s.view if second is None else second).get([]).ids, np.empty(0)
        chunks = chain(s.view.iter_pairs(radius, second, **options), [none])
        s.write(
            part
            for chunk in chunks
            for part in _in_parts(dict(zip(("first", "second", "distance"), chunk, strict=True)))
        )


@command("kdstore clusters cities.kd 400000", "kdstore clusters cities.kd 400000 --min-samples 3")
@arguments.store
@_radius
@click.option(
    "--min-samples",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="DBSCAN: a core record has N within the radius, itself included.",
)
@answers.options
@answers.workers
@arguments.memory
def clusters(store: str, radius: float, min_samples: int, **given: Any) -> None:
    """Print each record's cluster, by ascending id: friends of friends, or DBSCAN with -1 for noise.

    RADIUS is in metres in a geo store, and in degrees in a sky store.
    """
    _refuse_geojson(given)
    with session(store, given) as s:
        with progress_bar() as draw:
            ids, labels = s.view.clusters(radius, min_samples, **s.filters, progress=draw)
        s.write(_in_parts({"id": ids, "cluster": labels}))
    noise = f", and {counted(count, 'record')} in none" if (count := int(np.count_nonzero(labels < 0))) else ""
    note(f"found {counted(int(labels.max(initial=-1)) + 1, 'cluster')}{noise}")


COMMANDS = [pairs, clusters]
