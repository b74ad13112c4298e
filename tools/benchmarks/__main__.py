"""The command line of tools/bench."""

import faulthandler
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from benchmarks import compare, machine, report, suites
from benchmarks.bench import Bench
from benchmarks.datasets import COMMON
from benchmarks.results import Record, Results, record_of
from benchmarks.rows import Row, Skipped

DOCS = Path(__file__).resolve().parents[2] / "docs"
RESULTS = DOCS / "benchmarks.json"
FOLDER, FILE = click.Path(file_okay=False, path_type=Path), click.Path(dir_okay=False, path_type=Path)

suites_argument = click.argument("names", nargs=-1, type=click.Choice(suites.ALL), metavar="[SUITE]...")
seed_option = click.option("--seed", type=click.IntRange(0), default=0, help="Seeds queries and the wide sample.")
saved_option = click.option("--results", "path", type=click.Path(exists=True, path_type=Path), default=RESULTS)
RUN_OPTIONS = (
    click.option("-k", "--row", "texts", multiple=True, help="Only rows whose name has this text. Repeat to narrow."),
    click.option("--skip", "skipped", multiple=True, help="Leave out rows whose name has this text."),
    click.option("--data", type=FOLDER, help="The real datasets. Without it their rows are skipped."),
    click.option("--scratch", type=FOLDER, default=".", help="Where stores go meanwhile: a real disk. [default: .]"),
    click.option("--cache", type=FOLDER, help="Keeps the on-disk peers' indexes, and other commits, between runs."),
    click.option("--scale", type=click.FloatRange(0, 1, min_open=True), default=1.0, help="Shrinks the data."),
    click.option("--native", is_flag=True, help="Compile for all that the processor has, and not just for AVX2."),
    seed_option,
)


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(RUN_OPTIONS):
        command = option(command)
    return command


@contextmanager
def new_bench(scratch: Path, cache: Path | None, **settings: Any) -> Iterator[Bench]:
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=scratch) as folder:
        yield (bench := Bench(Path(folder), cache or Path(folder, "peers"), **settings))
        bench.release(keep=())


def chosen(rows: list[Row], texts: tuple[str, ...], skipped: tuple[str, ...]) -> list[Row]:
    wanted = [row for row in rows if all(text in row.name for text in texts)]
    return [row for row in wanted if not any(text in row.name for text in skipped)]


def finish(count: int, failed: list[str]) -> None:
    if not count:
        raise click.UsageError("No row matches. `list` shows their names.")
    if failed:
        sys.exit("FAILED:\n    " + "\n    ".join(failed))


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
@run_options
@click.option("--results", "path", type=FILE, help="[default: docs/benchmarks.json, or none with --scale or --native]")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Turns for each library.")
def run(
    names: tuple[str, ...],
    texts: tuple[str, ...],
    skipped: tuple[str, ...],
    native: bool,
    path: Path | None,
    **settings: Any,
) -> None:
    """Run suites: by default, all but window and billion. Exits with 1 if a row fails or answers differ."""
    results = Results(path or (RESULTS if settings["scale"] == 1 and not native else None))
    here = machine.describe(machine.choose_instructions(native))
    click.echo(f"{here['hardware']}, with kernels compiled for {here['instructions']}\n")
    count, failed = 0, []
    with new_bench(**settings) as bench:
        for name in names or suites.USUAL:
            rows, start = list(suites.load(name).rows(bench)), time.perf_counter()
            if not (wanted := chosen(rows, texts, skipped)):
                continue
            count += len(wanted)
            if results.is_from_elsewhere(name, here):
                click.echo(f"The saved rows of {name} are from another machine or other versions, and will be dropped.")
            for row in wanted:
                if record := attempt(row):
                    results.put(name, here, rows, row.name, record | {"scale": bench.scale, "seed": bench.seed})
                    failed += [row.name] * ("error" in record)
            for title, summary in results.summary(name).items():
                click.echo(report.lines(title, summary))
            click.echo(f"== {name}: {time.perf_counter() - start:.0f} s\n")
            bench.release(keep=COMMON)
    finish(count, failed)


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


@main.command("compare")
@click.argument("revision")
@click.argument("names", nargs=-1, type=click.Choice(suites.COMPARABLE), metavar="[SUITE]...")
@run_options
@click.option("--passes", type=click.IntRange(1), default=1, help="Measure each row at least this often.")
def compare_with(
    revision: str,
    names: tuple[str, ...],
    texts: tuple[str, ...],
    skipped: tuple[str, ...],
    native: bool,
    passes: int,
    **settings: Any,
) -> None:
    """Say whether any row is slower than at a commit, and if so exit with 1. No peer is timed, and nothing is saved.

    Each row shows its figure now over its figure then: the median of its passes, and their range.
    """
    click.echo(f"Kernels are compiled for {machine.choose_instructions(native)}. Above 1 is slower than {revision}.")
    count, failed = 0, []
    with new_bench(**settings, turn_seconds=compare.TURN_SECONDS, with_peers=False) as bench:
        old_tree = compare.check_out(revision, bench.cache)
        with compare.version(DOCS.parent, bench) as now, compare.version(old_tree, bench) as then:
            for name in names or suites.COMPARED:
                start = time.perf_counter()
                for row in chosen(list(suites.load(name).rows(bench)), texts, skipped):
                    count += 1
                    try:
                        pairs = compare.passes(now, then, name, row.name, passes)
                    except (Skipped, RuntimeError) as reason:
                        click.echo(f"{row.name}: {reason}")
                        failed += [row.name] * isinstance(reason, RuntimeError)
                        continue
                    click.echo(line := compare.line(row.name, pairs))
                    failed += [line] * (compare.SLOWER in line)
                click.echo(f"== {name}: {time.perf_counter() - start:.0f} s\n")
    finish(count, failed)


@main.command("targets")
@saved_option
def show_targets(path: Path) -> None:
    """Show the saved rows that miss their targets."""
    click.echo(report.targets(Results(path)))


@main.command("report")
@saved_option
@click.option("--docs", type=FOLDER, default=DOCS, help="The folder that holds benchmarks.md.")
def write_report(path: Path, docs: Path) -> None:
    """Write the saved results into docs/benchmarks.md and docs/images."""
    from benchmarks import plots

    results, descriptions = Results(path), {name: suites.load(name).__doc__ for name in suites.ALL}
    report.write(docs / "benchmarks.md", report.markdown(results, descriptions, plots.draw(results, docs)))


main(prog_name="tools/bench")
