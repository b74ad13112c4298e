"""These commands look after a store. All are safe while applications have it open."""

from typing import Any

import click

import kdstore
from kdstore.cli import arguments
from kdstore.cli.arguments import command
from kdstore.cli.console import DAMAGED, counted, note, progress_bar, write_facts, write_list


@command("kdstore info cities.kd --format json")
@arguments.store
@arguments.output_format()
def info(store: str, format_: str | None) -> None:
    """Print a store's settings, size and state."""
    with kdstore.open(store, readonly=True) as db:
        write_facts(db.info(), format_)


@command("kdstore inspect cities.kd")
@arguments.store
@click.option("--page", type=click.IntRange(min=0), metavar="N", help="Decode this page instead.")
@arguments.output_format()
def inspect(store: str, page: int | None, format_: str | None) -> None:
    """Print the tree level by level, or one page."""
    with kdstore.open(store, readonly=True) as db:
        found: Any = db.inspect() if page is None else db.inspect(page=page)
    if page is None:
        write_list(found, list(found[0]) if found else ["level"], format_)
    else:
        write_facts(found, format_)


@command("kdstore check cities.kd")
@arguments.store
@arguments.output_format()
@arguments.memory
def check(store: str, format_: str | None, memory: str) -> None:
    """Verify every page, and list the faults.

    The exit status is 3 if there are any.
    """
    try:
        with kdstore.open(store, readonly=True, memory=memory) as db, progress_bar() as draw:
            faults = [fault._asdict() for fault in db.check(progress=draw)]
    except kdstore.CorruptStoreError as error:
        faults = [{"page": None, "problem": str(error)}]
    if faults or format_ in ("csv", "json"):
        write_list(faults, ["page", "problem"], format_)
    else:
        click.echo("ok")
    if faults:
        note(f"{store} has {counted(len(faults), 'fault')}; restore a backup, or see kdstore salvage")
        raise click.exceptions.Exit(DAMAGED)


@command("kdstore compact cities.kd")
@arguments.store
@arguments.memory
@arguments.timeout
def compact(store: str, **options: Any) -> None:
    """Rebalance a store and give its free space back."""
    with kdstore.open(store, **options) as db:
        before = db.info()["bytes"]
        with progress_bar() as draw:
            db.compact(progress=draw)
        note(f"compacted {store} from {before:,} to {db.info()['bytes']:,} bytes")


@command("kdstore backup cities.kd monday.kd")
@arguments.store
@click.argument("dest", type=click.Path())
@arguments.memory
def backup(store: str, dest: str, memory: str) -> None:
    """Copy one committed state to DEST, which opens as a store."""
    with kdstore.open(store, readonly=True, memory=memory) as db, progress_bar() as draw:
        db.backup(dest, progress=draw)
    note(f"backed up {store} to {dest}")


@command("kdstore restore cities.kd monday.kd")
@arguments.store
@click.argument("backup", type=click.Path())
@arguments.timeout
def restore(store: str, backup: str, timeout: float | None) -> None:
    """Check a backup, then replace the store's contents with it."""
    with progress_bar() as draw:
        kdstore.restore(store, backup, timeout=timeout, progress=draw)
    note(f"restored {store} from {backup}")


@command("kdstore salvage cities.kd rescued.kd")
@arguments.store
@click.argument("dest", type=click.Path())
@arguments.output_format()
@arguments.memory
def salvage(store: str, dest: str, format_: str | None, memory: str) -> None:
    """Rescue the readable records of a damaged store.

    They go to a new store at DEST, and the report says what was lost.
    """
    with progress_bar() as draw:
        report = kdstore.salvage(store, dest, memory=memory, progress=draw)
    write_facts(report, format_)


COMMANDS = [info, inspect, check, compact, backup, restore, salvage]
