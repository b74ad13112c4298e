"""This command compiles kernels before an application needs them."""

from typing import Any

import click

import kdstore
from kdstore import precompile
from kdstore.cli import arguments
from kdstore.cli.arguments import command
from kdstore.cli.console import counted, note, progress_bar
from kdstore.store.settings import as_settings, new_layout


@command("kdstore compile cities.kd", "kdstore compile --metric geo", name="compile")
@click.argument("store", type=click.Path(), required=False)
@click.option("--dim", type=int, metavar="N", help="For a new store.")
@arguments.settings
@click.option("--id-type", type=click.Choice(["int", "str"]), help="For a new store. Both are always compiled.")
@click.option(
    "--cpu",
    metavar="LEVEL",
    help="x86-64-v4 (AVX-512), x86-64-v3 (AVX2) or x86-64-v2; on ARM, generic. By default, this machine's.",
)
def compile_(store: str | None, cpu: str | None, **settings: Any) -> None:
    """Compile all that calls on a store can need, so that none of them waits for it.

    In place of STORE, give the settings that a new store will have. The code goes to NUMBA_CACHE_DIR
    if that is set, and runs on any machine whose processor reaches the level of --cpu.
    """
    if store is not None:
        if any(value is not None for value in settings.values()):
            raise click.UsageError("give STORE or the settings of a new store, not both")
        with kdstore.open(store, readonly=True) as db:
            settings = {name: getattr(db, name) for name in settings}
    if "dim" not in (checked := as_settings(**settings)):
        raise click.UsageError("give STORE, --dim, --metric geo or --metric sky")
    with progress_bar() as draw:
        report = precompile.deploying.fill_cache(new_layout(checked), cpu, draw)
    if report.compiled:
        kept = f"; {report.total - report.compiled} were there already" * (report.compiled < report.total)
        note(f"compiled {counted(report.compiled, 'kernel')} for {report.cpu} into {report.folder}{kept}")
    else:
        note(f"all {report.total} kernels were already compiled for {report.cpu}")


COMMANDS = [compile_]
