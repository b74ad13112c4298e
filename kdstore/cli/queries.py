"""These commands ask a store something."""

from collections.abc import Iterator
from math import inf
from typing import Any, Literal

import click
import numpy as np

from kdstore.cli import answers, arguments, lists
from kdstore.cli.answers import numbered, portions, session
from kdstore.cli.arguments import Point, command
from kdstore.formats.rows import Results
from kdstore.results import Array


@command(
    "kdstore nearest cities.kd -33.87,151.21 -k 5",
    'kdstore nearest cities.kd 50.85,4.35 --where "population >= 1000000"',
    "kdstore nearest cities.kd --queries stops.csv --output answers.csv",
)
@arguments.store
@click.argument("point", type=arguments.point, required=False)
@click.option("-k", type=click.IntRange(min=1), default=1, show_default=True, help="How many neighbours.")
@click.option("--max-distance", type=float, default=inf, metavar="D", help="None farther than this.")
@click.option("--max-checks", type=click.IntRange(min=1), metavar="N", help="Approximate: compare about N points.")
@answers.options
@arguments.no_payload
@answers.from_file
def nearest(store: str, point: Point | None, k: int, max_distance: float, max_checks: int | None, **given: Any) -> None:
    """Print the records nearest a point, nearest first."""
    with session(store, given, point) as s:

        def ask(points: Array, first: int | None) -> Iterator[Results]:
            for hits, start in s.nearest(points, k, max_distance=max_distance, max_checks=max_checks):
                yield from s.rows(hits, None if first is None else first + start)

        s.answer(point, ask)


@command("kdstore within cities.kd 48.86,2.35 50000", "kdstore within cities.kd --queries stops.csv 50000 --count")
@arguments.store
@click.argument("ball", nargs=-1, required=True, metavar="[POINT] RADIUS")
@answers.count
@answers.options
@arguments.no_payload
@answers.from_file
def within(store: str, ball: tuple[str, ...], count: bool, **given: Any) -> None:
    """Print the records within a distance of a point, nearest first.

    RADIUS is in metres in a geo store, and in degrees in a sky store.
    """
    if len(ball) > 2 or "," in ball[-1]:
        raise click.UsageError("give a POINT and then a RADIUS, or --queries FILE and a RADIUS")
    point = arguments.point(ball[0]) if len(ball) == 2 else None
    try:
        radius = float(ball[-1])
    except ValueError:
        raise click.UsageError(f"RADIUS is a number without a unit, not {ball[-1]!r}") from None
    with session(store, given, point) as s:

        def ask(points: Array, first: int | None) -> Iterator[Results]:
            if count:
                yield numbered({"count": s.view.count_within(points, radius, **s.filters)}, first)
                return
            for hits, start in s.within(points, radius):
                yield from s.rows(hits, None if first is None else first + start)

        if count and point and not given["queries"]:
            s.write_count(s.view.count_within(point, radius, **s.filters))
        else:
            s.answer(point, ask)


@command("kdstore box cities.kd 35,-10 70,40 --count")
@arguments.store
@click.argument("lo", type=arguments.point)
@click.argument("hi", type=arguments.point)
@answers.count
@answers.options
@arguments.no_payload
def box(store: str, lo: Point, hi: Point, count: bool, **given: Any) -> None:
    """Print the records in a box, edges included.

    LO and HI are its corners, and may hold -inf and inf.
    """
    with session(store, given, lo, hi) as s:
        total = s.view.count_box(lo, hi, **s.filters)
        if count:
            s.write_count(total)
        elif total <= answers.HITS_AT_ONCE:
            s.write_records(np.sort(s.view.box(lo, hi, **s.filters)))
        else:
            batches = s.view.iter_box(lo, hi, payloads=s.heading.has_payloads, **s.filters)
            s.write(Results(records=batch) for batch in batches)


@command("kdstore find cities.kd 48.86,2.35")
@arguments.store
@click.argument("point", type=arguments.point)
@answers.options
@arguments.no_payload
def find(store: str, point: Point, **given: Any) -> None:
    """Print the records exactly at a point."""
    with session(store, given, point) as s:
        s.write_records(np.sort(s.view.find(point, **s.filters)))


@command("kdstore get cities.kd 0 2 --format json")
@arguments.store
@click.argument("ids", nargs=-1, required=True, type=arguments.ids, metavar="ID...")
@arguments.output
@arguments.no_payload
def get(store: str, ids: tuple[str, ...], **given: Any) -> None:
    """Print the records with these ids."""
    with session(store, given) as s:
        s.write([Results(records=s.view.get(lists.ids(s.view, ids), payloads=s.heading.has_payloads))])


@command("kdstore classify cities.kd 50.85,4.35 -k 3", "kdstore classify cities.kd --queries stops.csv")
@arguments.store
@click.argument("point", type=arguments.point, required=False)
@click.option("-k", type=click.IntRange(min=1), default=5, show_default=True, help="How many neighbours vote.")
@click.option(
    "--weights", type=click.Choice(["uniform", "distance"]), default="uniform", help="Let the nearer count more."
)
@answers.options
@answers.from_file
def classify(store: str, point: Point | None, k: int, weights: Literal["uniform", "distance"], **given: Any) -> None:
    """Print the label that a point's nearest records vote for."""
    with session(store, given, point) as s:
        if s.heading.label_type is None and len(s.view):
            raise click.ClickException(f"{store} has no labels; import it with --label COL")

        def ask(points: Array, first: int | None) -> Iterator[Results]:
            for part, start in portions(points, min(k, len(s.view))):
                labels = s.view.classify(part, k, weights=weights, **s.filters).astype(object)
                if s.heading.label_type is int:  # a column keeps its type, even where nothing won
                    is_absent = np.array([label is None for label in labels], bool)
                    labels = np.ma.MaskedArray(np.where(is_absent, 0, labels).astype(np.int64), is_absent)
                yield numbered({"label": labels}, None if first is None else first + start)

        s.answer(point, ask)


COMMANDS = [nearest, within, box, find, get, classify]
