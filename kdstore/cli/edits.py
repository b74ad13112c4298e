"""These commands change records and fields."""

import json
from typing import Any

import click
import numpy as np

import kdstore
from kdstore.cli import arguments, lists, where
from kdstore.cli.arguments import Point, command
from kdstore.cli.console import counted, note, progress_bar, write_facts, write_rows
from kdstore.cli.creating import describe, is_vacant, new_store
from kdstore.formats import inference
from kdstore.formats.rows import Results
from kdstore.inputs.fields import as_declared
from kdstore.inputs.packing import TOO_DEEP
from kdstore.inputs.values import from_text
from kdstore.storage.fields import CATEGORY, Field


def _json(text: str) -> list[Any]:
    """Parse a payload into a list of one, so that `null` differs from no payload."""
    try:
        return [json.loads(text)]
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON ({error}); text needs double quotes") from None
    except RecursionError:
        raise click.BadParameter(TOO_DEEP) from None


def _assignments(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    values = dict(text.split("=", 1) for text in texts if "=" in text)
    if len(values) < len(texts):
        raise click.BadParameter("give each field once, as NAME=VALUE")
    return values


def _declared(values: dict[str, str], known: dict[str, str]) -> dict[Field, str]:
    """Find the field of each `NAME` or `NAME:TYPE`. A type that is neither given nor known is inferred."""
    fields = {}
    for name, text in values.items():
        kind = known.get(name)
        if kind is None and ":" in name:
            name, _, kind = name.rpartition(":")
        (field,) = as_declared({name: kind or inference.type_of_texts(name, [text], ".") or CATEGORY})
        if known.get(name, field.type) != field.type:
            raise click.ClickException(f"the store's field {name!r} is {known[name]}, not {field.type}")
        fields[field] = text
    return fields


def _field_value(field: Field, text: str) -> Any:
    try:
        return from_text(field, text)
    except ValueError as reason:
        raise click.ClickException(f"the field {field.name!r} is {field.type}, but has {text!r}: {reason}") from None


@command(
    """kdstore insert cities.kd 52.37,4.89 --label NL --payload '{"name": "Amsterdam"}'""",
    "kdstore insert fleet.kd 52.5,13.4 --metric geo --id B-AB-123 --field seats=4 --upsert",
)
@arguments.store
@click.argument("points", nargs=-1, required=True, type=arguments.point, metavar="POINT...")
@arguments.id_list("--id", "ids", help="An id for each point, joined by commas.")
@arguments.id_type
@click.option(
    "--field",
    "values",
    multiple=True,
    callback=_assignments,
    metavar="NAME=VALUE",
    help="A field of every point. For a new store, also NAME:TYPE=VALUE.",
)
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
    ids: tuple[str, ...],
    values: dict[str, str],
    label: str | None,
    label_type: str | None,
    payload: list[Any] | None,
    upsert: bool,
    format_: str | None,
    **options: Any,
) -> None:
    """Add points and print their ids. A missing store is created."""
    if upsert and not ids:
        raise click.UsageError("--upsert needs --id")
    if label is None:
        arguments.refuse_without("--label", "label_type")
    if not ids:
        arguments.refuse_without("--id", "id_type")
    if created := is_vacant(store):
        options["id_type"] = options["id_type"] or inference.id_type(",".join(ids).split(","), skips_bad_rows=False)
        options["fields"] = {field.name: field.type for field in _declared(values, {})}
    with new_store(store, dim=len(points[0]), **options) if created else kdstore.open(store, **options) as db:
        arguments.require_dim(db.dim, *points)
        columns: dict[str, Any] = {"payloads": None if payload is None else payload * len(points)}
        given = lists.new_ids(ids, db.id_type, len(points)) or None
        if values:
            columns["fields"] = {
                each.name: _field_value(each, text) for each, text in _declared(values, db.fields).items()
            }
        if label is not None:
            label_type = label_type or db.info()["label_type"] or inference.label_type([label], is_text=True)
            columns["labels"] = arguments.typed_label(label, label_type)
        if upsert:
            db.upsert(list(points), given, **columns)
        written = given if upsert else db.insert(list(points), given, **columns)
        if created:
            note(f"created {store} as {describe(db)}")
    write_rows([Results({"id": np.array(written, object)})], format_)


@command(
    "kdstore delete cities.kd 3 4",
    "kdstore delete cities.kd --box -90,-180 0,180",
    'kdstore delete cities.kd --where "population is null"',
)
@arguments.store
@click.argument("ids", nargs=-1, type=arguments.ids, metavar="[ID]...")
@arguments.box("Delete every record in this box.")
@arguments.where
@arguments.output_format()
@arguments.memory
@arguments.timeout
def delete(
    store: str, ids: tuple[str, ...], box: tuple[Point, Point] | None, format_: str | None, **options: Any
) -> None:
    """Delete records by id, box or filter, and print how many there were."""
    clauses = options.pop("where")
    if bool(ids) == bool(box or clauses):
        raise click.UsageError("give either ids or --box LO HI, --where FILTER or both")
    with kdstore.open(store, **options) as db:
        arguments.require_dim(db.dim, *box or ())
        wanted, passing = sorted(set(lists.ids(db, ids))), where.typed(clauses, db.fields)
        count = db.delete_box(*box, where=passing) if box else db.delete(wanted) if ids else db.delete_where(passing)
    if count < len(wanted):
        note(f"not in the store: {counted(len(wanted) - count, 'id')}")
    write_facts({"deleted": count}, format_)


@command("kdstore alter cities.kd --add name:category --drop population")
@arguments.store
@click.option("--add", multiple=True, metavar="NAME:TYPE", help="Add a field. It may be repeated.")
@click.option("--drop", multiple=True, metavar="NAME", help="Drop a field and its values. It may be repeated.")
@arguments.memory
@arguments.timeout
def alter(store: str, add: tuple[str, ...], drop: tuple[str, ...], **options: Any) -> None:
    """Add and drop fields, in one step.

    A new field takes its values from the payloads' key of that name. TYPE is bool, int8 to int64, uint8 to uint64,
    float16 to float64, category, or datetime64[UNIT] with the unit D, h, m, s, ms, us or ns.
    """
    if not add and not drop:
        raise click.UsageError("give --add NAME:TYPE or --drop NAME")
    added = {name: kind for name, _, kind in (text.rpartition(":") for text in add) if name}
    if len(added) < len(add):
        raise click.BadParameter("give each field once, as NAME:TYPE, such as seats:int32", param_hint="'--add'")
    with kdstore.open(store, **options) as db:
        with progress_bar() as draw:
            db.alter(added, list(drop), progress=draw)
        fields = ", ".join(f"{name}:{kind}" for name, kind in db.fields.items())
        note(f"{store} now has {f'the fields {fields}' if fields else 'no fields'}")
        for name in added:
            if len(db) and not db.count((name, "is not", None)):
                note(f"no payload has a value for {name!r}, so it is missing in every record")


COMMANDS = [insert, delete, alter]
