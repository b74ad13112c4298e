import tempfile
import time
from pathlib import Path

import click

from soaking import flips, kills, traffic


@click.command()
@click.argument("runs", nargs=-1, type=click.Choice(["traffic", "kills", "flips"]))
@click.option("--seconds", default=600.0, show_default=True, help="How long the traffic lasts.")
@click.option("--count", default=1000, show_default=True, help="How many kills, and how many flips of each kind.")
@click.option("--seed", default=0, show_default=True)
@click.option("--folder", type=click.Path(exists=True, file_okay=False), help="Where the stores go.")
def main(runs: tuple[str, ...], seconds: float, count: int, seed: int, folder: str | None) -> None:
    """Do the named runs, or all three. The first broken guarantee ends it with a traceback."""
    plans = {"traffic": (traffic.run, seconds), "kills": (kills.run, count), "flips": (flips.run, count)}
    for name in runs or plans:
        run, size = plans[name]
        with tempfile.TemporaryDirectory(prefix="kdstore-soak-", dir=folder) as scratch:
            start = time.monotonic()
            figures = run(Path(scratch), size, seed)
        click.echo(f"{name}: passed in {time.monotonic() - start:.0f} s")
        for what, value in figures.items():
            click.echo(f"  {what}: {value}")


main(prog_name="tools/soak")
