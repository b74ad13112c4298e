"""The command line of tools/bench."""

import faulthandler
import sys
import tempfile
import time
import traceback
from pathlib import Path

import click

from benchmarks import machine, report, suites
from benchmarks.bench import Bench
from benchmarks.datasets import COMMON
from benchmarks.results import Record, Results, record_of
from benchmarks.rows import Row, Skipped

DOCS = Path(__file__).resolve().parents[2] / "docs"
RESULTS = DOCS / "benchmarks.json"
FOLDER, FILE = click.Path(file_okay=False, path_type=Path), click.Path(dir_okay=False, path_type=Path)

suites_argument = click.argument("names", nargs=-1, type=click.Choice(suites.ALL), metavar="[SUITE]...")
seed_option = click.option("--seed", type=click.IntRange(0), default=0, help="Seeds queries and the wide sample.")


@click.group()
def main() -> None:
    """Measure kdstore beside its peers."""
    faulthandler.enable()  # A crash in compiled code then names its caller.


@main.command("list")
@suites_argument
@seed_option
def list_rows(names: tuple[str, ...], seed: int) -> None:
    """List the suites, their rows and their targets."""
    for name in names or suites.ALL:
        suite = suites.load(name)
        click.echo(f"{name}: {suite.__doc__}")
        for row in suite.rows(Bench(Path(), Path(), seed=seed)):
            click.echo(f"    {row.name}" + "".join(f"  [{target.text}]" for target in row.targets))


@main.command()
@suites_argument
@click.option("-k", "--row", "texts", multiple=True, help="Only rows whose name has this text. Repeat to narrow.")
@click.option("--skip", "skipped", multiple=True, help="Leave out rows whose name has this text.")
@click.option("--data", type=FOLDER, help="The real datasets. Without it their rows are skipped.")
@click.option("--scratch", type=FOLDER, default=".", help="Where stores go meanwhile: a real disk. [default: .]")
@click.option("--cache", type=FOLDER, help="Keeps the on-disk peers' indexes between runs.")
@click.option("--results", "path", type=FILE, help="[default: docs/benchmarks.json, or none with --scale]")
@click.option("--scale", type=click.FloatRange(0, 1, min_open=True), default=1.0, help="Shrinks the data.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Turns for each library.")
@seed_option
def run(
    names: tuple[str, ...],
    texts: tuple[str, ...],
    skipped: tuple[str, ...],
    data: Path | None,
    scratch: Path,
    cache: Path | None,
    path: Path | None,
    scale: float,
    rounds: int,
    seed: int,
) -> None:
    """Run suites: by default, all but window and billion. Exits with 1 if a row fails or answers differ."""
    results = Results(path or (RESULTS if scale == 1 else None))
    results.machine = machine.describe()
    scratch.mkdir(parents=True, exist_ok=True)
    chosen, failed = 0, []
    with tempfile.TemporaryDirectory(prefix="bench-", dir=scratch) as folder:
        bench = Bench(Path(folder), cache or Path(folder, "peers"), data, scale, seed, rounds)
        for name in names or suites.USUAL:
            rows, start = list(suites.load(name).rows(bench)), time.perf_counter()
            wanted = [row for row in rows if all(text in row.name for text in texts)]
            wanted = [row for row in wanted if not any(text in row.name for text in skipped)]
            chosen += len(wanted)
            for row in wanted:
                if record := attempt(row):
                    results.put(name, rows, row.name, record | {"scale": scale, "seed": seed})
                    failed += [row.name] * ("error" in record)
            if wanted and name == "wide":
                for title, summary in results.wide_summary().items():
                    click.echo(report.lines(title, summary))
            if wanted:
                click.echo(f"== {name}: {time.perf_counter() - start:.0f} s\n")
            bench.release(keep=COMMON)
        bench.release(keep=())
    if not chosen:
        raise click.UsageError("No row matches. `list` shows their names.")
    if failed:
        sys.exit("FAILED:\n    " + "\n    ".join(failed))


def attempt(row: Row) -> Record | None:
    """Measure and print a row. A failure is recorded, so that it neither ends a long run nor hides."""
    try:
        record = record_of(row.measure(), row.targets)
    except Skipped as reason:
        click.echo(f"{row.name}\n    skipped: {reason}")
        return None
    except Exception as error:
        traceback.print_exc()
        record = {"error": type(error).__name__}
    click.echo(report.lines(row.name, record))
    return record


@main.command("report")
@click.option("--results", "path", type=click.Path(exists=True, dir_okay=False, path_type=Path), default=RESULTS)
@click.option("--docs", type=FOLDER, default=DOCS, help="The folder that holds benchmarks.md.")
def write_report(path: Path, docs: Path) -> None:
    """Write the saved results into docs/benchmarks.md and docs/images."""
    from benchmarks import plots

    results = Results(path)
    report.write(docs / "benchmarks.md", report.markdown(results, plots.draw(results, docs)))


main(prog_name="tools/bench")
