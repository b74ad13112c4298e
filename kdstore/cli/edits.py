"""These commands change single records."""

import json
from itertools import chain
from typing import Any

import click
import numpy as np

import kdstore
from kdstore.cli import arguments
from kdstore.cli.arguments import Point, command
from kdstore.cli.console import counted, note, write_facts, write_rows
from kdstore.cli.creating import describe, is_vacant, new_store
from kdstore.formats import fields
from kdstore.inputs.packing import TOO_DEEP


def _json(text: str) -> list[Any]:
    """Parse a payload into a list of one, so that `null` differs from no payload."""
    try:
        return [json.loads(text)]
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON ({error}); text needs double quotes") from None
    except RecursionError:
        raise click.BadParameter(TOO_DEEP) from None


@command("""kdstore insert cities.kd 52.37,4.89 --label NL --payload '{"name": "Amsterdam"}'""")
@arguments.store
@click.argument("points", nargs=-1, required=True, type=arguments.point, metavar="POINT...")
@arguments.id_list("--id", "ids", help="An id for each point, joined by commas.")
@arguments.single("--label", metavar="L", help="The label of every point.")
@arguments.label_type
@arguments.single("--payload", type=_json, metavar="JSON", help="The payload of every point.")
@click.option("--upsert", is_flag=True, help="Move the record if its id is already there.")
@arguments.settings
@arguments.output_format()
@arguments.timeout
def insert(
    store: str,
    points: tuple[Point, ...],
    ids: list[int] | None,
    label: str | None,
    label_type: str | None,
    payload: list[Any] | None,
    upsert: bool,
    format_: str | None,
    **options: Any,
) -> None:
    """Add points and print their ids. A missing store is created."""
    if upsert and ids is None:
        raise click.UsageError("--upsert needs --id")
    if label is None:
        arguments.refuse_without("--label", "label_type")
    created = is_vacant(store)
    with new_store(store, dim=len(points[0]), **options) if created else kdstore.open(store, **options) as db:
        arguments.require_dim(db.dim, *points)
        columns: dict[str, Any] = {"payloads": None if payload is None else payload * len(points)}
        if label is not None:
            label_type = label_type or db.info()["label_type"] or fields.label_type([label], text=True)
            columns["labels"] = arguments.typed_label(label, label_type)
        if upsert:
            db.upsert(list(points), ids, **columns)
        written = ids if upsert else db.insert(list(points), ids, **columns)
        if created:
            note(f"created {store} as {describe(db)}")
    write_rows([{"id": np.array(written)}], None, format_)


@command("kdstore delete cities.kd 3 4", "kdstore delete cities.kd --box -90,-180 0,180")
@arguments.store
@click.argument("ids", nargs=-1, type=arguments.ids, metavar="[ID]...")
@arguments.box("Delete every record in this box.")
@arguments.output_format()
@arguments.memory
@arguments.timeout
def delete(
    store: str, ids: tuple[list[int], ...], box: tuple[Point, Point] | None, format_: str | None, **options: Any
) -> None:
    """Delete records by id or by box, and print how many there were."""
    if bool(ids) == bool(box):
        raise click.UsageError("give either ids or --box LO HI")
    wanted = sorted(set(chain(*ids)))
    with kdstore.open(store, **options) as db:
        arguments.require_dim(db.dim, *box or ())
        count = db.delete_box(*box) if box else db.delete(wanted)
    if count < len(wanted):
        note(f"not in the store: {counted(len(wanted) - count, 'id')}")
    write_facts({"deleted": count}, format_)


COMMANDS = [insert, delete]
