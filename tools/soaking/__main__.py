import tempfile
import time
from pathlib import Path

import click

from soaking import flipped_writes, flips, forks, interrupts, kills, traffic
from soaking.power import replay

_RUNS = {
    "traffic": traffic.run,
    "kills": kills.run,
    "flips": flips.run,
    "flipped-writes": flipped_writes.run,
    "forks": forks.run,
    "interrupts": interrupts.run,
    "power": replay.run,
}


@click.command()
@click.argument("runs", nargs=-1, type=click.Choice(list(_RUNS)))
@click.option("--seconds", default=600.0, show_default=True, help="How long the traffic lasts.")
@click.option("--count", default=1000, show_default=True, help="How many kills, flips, forks, interrupts or images.")
@click.option("--seed", default=0, show_default=True)
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="Where the stores go.")
def main(runs: tuple[str, ...], seconds: float, count: int, seed: int, folder: str | None) -> None:
    """Do the named runs, or all of them. The first broken guarantee ends it with a traceback."""
    for name in runs or _RUNS:
        with tempfile.TemporaryDirectory(prefix="kdstore-soak-", dir=folder) as scratch:
            start = time.monotonic()
            figures = _RUNS[name](Path(scratch), seconds if name == "traffic" else count, seed)
        click.echo(f"{name}: passed in {time.monotonic() - start:.0f} s")
        for what, value in figures.items():
            click.echo(f"  {what}: {value}")


main(prog_name="tools/soak")
