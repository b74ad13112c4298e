"""Prints what commands say: results on standard output, notes and progress on standard error."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import click
import numpy as np

from kdstore.formats.rows import Results
from kdstore.formats.streams import new_file, suffix
from kdstore.formats.writers import WRITERS
from kdstore.lazy import import_module
from kdstore.results import OnProgress, Progress, ignore_progress
from kdstore.text import inert, printable, to_json

DAMAGED = 3
"""The exit status for a damaged store."""


def note(message: str) -> None:
    # A progress bar may be on the line.
    click.echo("\r\x1b[K" * sys.stderr.isatty() + printable(message), err=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def progress_bar(shown: bool = True) -> Iterator[OnProgress]:
    """Yield a callback that draws a bar for each stage, with a rate and the time left, on a terminal only."""
    if not (shown and sys.stderr.isatty()):
        yield ignore_progress
        return
    tqdm = import_module("tqdm").tqdm
    bar: Any = None

    def draw(progress: Progress) -> None:
        nonlocal bar
        if bar is None or bar.desc != progress.stage:
            on_screen.close()
            bar = tqdm(desc=progress.stage, initial=progress.done, unit="", unit_scale=True, leave=False)
            on_screen.push(bar)
        bar.total = progress.total and max(progress.total, progress.done)
        bar.update(progress.done - bar.n)

    with ExitStack() as on_screen:
        yield draw


def format_of(output: str) -> str:
    """Return the format that a file's extension asks for."""
    kind = {"pq": "parquet"}.get(suffix(output), suffix(output))
    if kind in ("npy", "tsv", "xlsx"):
        raise click.UsageError(f"answers are written as csv, json, parquet, geojson or a table, not as .{kind}")
    return kind if kind in WRITERS else "csv"


def write_rows(
    chunks: Iterable[Results], format_: str | None, output: str | None = None, force: bool = False, store: str = ""
) -> None:
    """Write at least one chunk of rows, to standard output or to a file `output` that is as private as `store`."""
    with new_file(output or "-", force, store) as out:
        if format_ == "parquet" and out.isatty():
            raise click.UsageError("Parquet is not text: write it to a file")
        # No header goes out before the first answer is known to exist.
        rest = iter(chunks)
        WRITERS[format_ or "table"](out, chain([next(rest)], rest))


def write_facts(facts: Mapping[str, Any], format_: str | None) -> None:
    """Print one object. As a table, it has a line for each key."""
    if format_ in (None, "table"):
        width = max(map(len, facts), default=0)
        click.echo("\n".join(f"{key:<{width}}  {_readable(key, value)}" for key, value in facts.items()))
    elif format_ == "json":
        click.echo(to_json(facts))
    else:
        write_list([facts], list(facts), format_)


def write_list(entries: Sequence[Mapping[str, Any]], keys: Sequence[str], format_: str | None) -> None:
    """Print a row for each object."""
    if format_ == "json":
        click.echo(to_json(entries))
        return

    def field(value: Any) -> Any:
        if isinstance(value, list | dict):
            return to_json(value)
        if format_ == "csv":
            return inert(printable(value)) if isinstance(value, str) else value
        return _readable("", value)

    columns = {key: np.array([field(entry.get(key)) for entry in entries], object) for key in keys}
    write_rows([Results(columns)], format_)


def _readable(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value} ({value / 2**20:,.1f} MiB)" if key.startswith("bytes") and value >> 20 else str(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    return printable(value) if isinstance(value, str) else to_json(value)
