"""These commands read and write files: import, export and plot."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import kdstore
from kdstore import formats
from kdstore.axes import GLOBE, SPHERES, named_axes
from kdstore.cli import arguments
from kdstore.cli import where as filters
from kdstore.cli.arguments import Point, command
from kdstore.cli.console import counted, note, progress_bar
from kdstore.cli.creating import describe, is_vacant, new_store
from kdstore.errors import DuplicateIdError, InvalidInputError
from kdstore.formats.exporter import EXPORT_TYPES
from kdstore.formats.opening import refuse_unused
from kdstore.inputs.columns import require_file_fits
from kdstore.plot import save
from kdstore.precompile.work import Work
from kdstore.results import Batch, OnProgress, Progress
from kdstore.storage.layout import PER_AXIS
from kdstore.text import looks_made_inert, printable


@command(
    "kdstore import cities.kd cities.csv --label country",
    "kdstore import towns.kd cities.csv --id name --fields population,country:category --upsert",
    "kdstore import places.kd places.txt --coords 5,6 --metric geo --id 1 --payload 2",
    name="import",
)
@arguments.store
@click.argument("files", nargs=-1, required=True, type=click.Path(allow_dash=True), metavar="FILE...")
@arguments.single("--id", metavar="COL", help="The column of ids; by default they are assigned.")
@arguments.id_type
@click.option("--upsert", is_flag=True, help="Replace the records whose ids are already there.")
@arguments.single("--fields", metavar="COLS", help="Columns to filter on, each as [NAME=]COL[:TYPE]; or all.")
@arguments.single("--label", metavar="COL", help="The column of labels.")
@arguments.label_type
@arguments.single("--payload", metavar="COLS", help="Payload columns, all or none; by default, all the others.")
@click.option("--skip-bad-rows", is_flag=True, help="Count bad rows and go on, instead of stopping.")
@arguments.settings
@click.option("--round", is_flag=True, help="Move points to the grid of a store of int32.")
@arguments.reading
@arguments.memory
@arguments.timeout
def import_(
    store: str, files: tuple[str, ...], memory: str, timeout: float | None, upsert: bool, **reading: Any
) -> None:
    """Add the points in files to a store, creating it if need be.

    Reads delimited text, workbooks, Parquet, GeoJSON, GeoPackage, Shapefile, FlatGeobuf, GPX, KML, LAS, LAZ,
    PLY, PCD, FITS, .npy, .fvecs and .bvecs; - is standard input.
    Either every file goes in or nothing does. Columns are given by name, or by number from 1.
    """
    options = formats.ReadOptions(**reading, memory=memory)
    refuse_unused(options, files)
    limits: dict[str, Any] = {"memory": memory, "timeout": timeout}
    with ExitStack() as stack:
        if created := is_vacant(store):
            first = stack.enter_context(formats.PointFile(files[0], options))
            db = stack.enter_context(new_store(store, **first.settings, **limits))
            options = replace(options, store_fields=db.fields, store_layout=db._layout, id_type=db.id_type)
        else:
            given = {name: reading[name] for name in ("dtype", "metric", "id_type", *PER_AXIS)}
            db = stack.enter_context(kdstore.open(store, **given, **limits))
            options = replace(options, store_fields=db.fields, store_layout=db._layout, id_type=db.id_type)
            label_type = options.label_type or db.info()["label_type"]
            options = replace(options, dim=db.dim, dtype=db.dtype.name, metric=db.metric, label_type=label_type)
            first = stack.enter_context(formats.PointFile(files[0], options))
        if first.label is None:
            arguments.refuse_without("--label", "label_type")
        with progress_bar() as draw:
            batches = _batches(db, first, files[1:], options, upsert, draw)
            if upsert:
                count, added = _upsert(db, batches)
            else:
                count = _load(db, batches, files, draw)
        kind = f"created {store} as {describe(db)}" if created else f"{store} now holds {len(db):,}"
        shares = f" ({added:,} added, {count - added:,} replaced)" if upsert else ""
        note(f"imported {counted(count, 'point')}{shares}; {kind}")


def _load(db: kdstore.Store, batches: Iterator[Batch], files: tuple[str, ...], draw: OnProgress) -> int:
    try:
        # While the files are being read, only they know how much is left.
        return db.load(batches, progress=lambda step: step.total and draw(step))
    except DuplicateIdError as error:
        names = ", ".join("standard input" if path == "-" else path for path in files)
        cause = str(error).removesuffix("; upsert would move it")
        raise DuplicateIdError(f"{names}: {cause}; with --upsert, the last row of each id is kept") from error


def _upsert(db: kdstore.Store, batches: Iterator[Batch]) -> tuple[int, int]:
    """Return the number of rows, and how many of them were new records."""
    count = 0
    with db._transaction(Work.EDIT) as changes:
        before = len(changes)
        for batch in batches:
            require_file_fits(db._layout, batch)
            changes.upsert(batch.points, batch.ids, labels=batch.labels, payloads=batch.payloads, fields=batch.fields)
            count += len(batch)
        return count, len(changes) - before


def _refuse_doubles(db: kdstore.Store, reader: formats.PointFile, ids: Any) -> None:
    """Refuse the ids that CSV made of stored ones. Dropping the apostrophe could replace the wrong record."""
    bare = [text[1:] for text in ids.to_pylist() if looks_made_inert(text)]
    if bare and len(stored := db.get(bare, payloads=False, missing="skip").ids):
        raise InvalidInputError(
            f"{reader.name}: the store has the id {stored[0]!r}, and the file has it with an apostrophe in front, "
            "as an export to CSV writes it; remove the apostrophes, or use Parquet, which is exact"
        )


def _batches(
    db: kdstore.Store,
    first: formats.PointFile,
    others: tuple[str, ...],
    options: formats.ReadOptions,
    upsert: bool,
    draw: OnProgress,
) -> Iterator[Batch]:
    has_string_ids = db.id_type == "str" and len(db) > 0

    def tell(reader: formats.PointFile) -> None:
        while reader.notes:
            note(f"{reader.name}: {reader.notes.pop(0)}")

    def announced(reader: formats.PointFile) -> Iterator[Batch]:
        if reader.id is None and (upsert or options.id_type == "str"):
            raise click.UsageError(f"{'--upsert' if upsert else 'a store of string ids'} needs --id for {reader.name}")
        tell(reader)
        stage = f"reading {printable(Path(reader.name).name)}"
        is_warning_due = upsert
        for batch in reader if upsert else reader.packed_batches():
            if has_string_ids and reader.id in reader.with_apostrophes:
                _refuse_doubles(db, reader, batch.ids)
            if is_warning_due and batch.payloads is not None:
                reader.notes.append("replacing the payloads of the records that are there; --payload none keeps them")
                is_warning_due = False
            tell(reader)
            draw(Progress(stage, reader.rows, reader.total))
            yield batch
        tell(reader)
        if reader.skipped:
            note(f"{reader.name}: skipped {counted(reader.skipped, 'bad row')}, starting with")
            for fault in reader.faults:
                note(f"  {fault}")

    yield from announced(first)
    label_type = first.label_type
    for path in others:
        with formats.PointFile(path, options) as reader:
            reader.label_type, reader.inferred = label_type, first.inferred
            reader.is_id_type_inferred = first.is_id_type_inferred
            _require_alike(first, reader, options)
            yield from announced(reader)
            label_type = reader.label_type


def _require_alike(first: formats.PointFile, other: formats.PointFile, options: formats.ReadOptions) -> None:
    if other.metric != first.metric or first.dtype not in (other.dtype, "float64"):
        raise InvalidInputError(
            f"{first.name} is {first.metric} {first.dtype}, but {other.name} is {other.metric} "
            f"{other.dtype}; say which the store is with --metric and --dtype"
        )
    if other.dim != first.dim:
        raise InvalidInputError(f"{first.name} is {first.dim}-D, but {other.name} is {other.dim}-D; see --coords")
    ours, theirs = named_axes(first.coords), named_axes(other.coords)
    if first.metric not in SPHERES and options.coords is None and ours != theirs and set(GLOBE) & {*ours, *theirs}:
        raise InvalidInputError(
            f"{first.name} gives {', '.join(first.coords)}, but {other.name} gives {', '.join(other.coords)}; "
            "import them one at a time, and give the order of the axes with --coords"
        )


@command("kdstore export cities.kd cities.parquet", "kdstore export cities.kd europe.csv --box 35,-10 70,40")
@arguments.store
@click.argument("file", type=click.Path(allow_dash=True))
@arguments.box("Only the records in this box.")
@arguments.single("--polygon", type=click.File("rb"), metavar="FILE", help="Only those in this GeoJSON or WKT polygon.")
@arguments.where
@click.option("--format", "file_type", type=click.Choice(EXPORT_TYPES), help="Overrides the extension.")
@arguments.no_payload
@arguments.force
def export(
    store: str,
    file: str,
    box: tuple[Point, Point] | None,
    polygon: Any,
    where: filters.Clauses | None,
    file_type: str | None,
    no_payload: bool,
    force: bool,
) -> None:
    """Write a store's records to a file.

    FILE is .csv, .json, .parquet, .geoparquet, .geojson, .gpkg, .las, .laz, .ply or .npy, or - for standard output.
    Parquet keeps every record exactly.
    """
    with kdstore.open(store, readonly=True) as db, progress_bar(file != "-") as draw:
        arguments.require_dim(db.dim, *box or ())
        count = formats.export(
            db,
            file,
            box=box,
            polygon=polygon and polygon.read(),
            where=filters.typed(where, db.fields),
            file_type=file_type,
            payloads=not no_payload,
            force=force,
            progress=draw,
            note=note,
        )
    if file != "-":
        note(f"exported {counted(count, 'point')} to {file}")


@command("kdstore plot cities.kd cities.png", "kdstore plot cities.kd near.png --query 50.85,4.35 -k 3")
@arguments.store
@click.argument("out", type=click.Path())
@click.option("--axes", metavar="A,B", help="The axes across and up, by name or by number from 1.")
@arguments.single("--query", type=arguments.point, metavar="POINT", help="Add a close-up of this k-NN search.")
@click.option("-k", type=click.IntRange(min=1), default=10, show_default=True, help="Neighbours of the query.")
@click.option("--cells", type=click.IntRange(min=0), default=512, show_default=True, help="Most cells drawn.")
@click.option(
    "--points", type=click.IntRange(min=0), default=200_000, show_default=True, help="Size of the sample drawn."
)
@arguments.force
def plot(store: str, out: str, axes: str | None, force: bool, **options: Any) -> None:
    """Draw the points and the tree's cells, as PNG, SVG or PDF."""
    if options["query"] is None:
        arguments.refuse_without("--query", "k")
    with kdstore.open(store, readonly=True) as db:
        arguments.require_dim(db.dim, options["query"])
        save(db, out, force=force, axes=axes.split(",") if axes else None, **options)
    note(f"wrote {out}")


COMMANDS = [import_, export, plot]
