"""Defines the `kdstore` command. Heavy libraries are imported where they are used, to keep `info` quick."""

import logging
import os
import signal
import sys
from typing import Any

import click
from click.shell_completion import get_completion_class

from kdstore.cli import admin, arguments, compiling, edits, files, join, maps, queries, whole
from kdstore.cli.arguments import command
from kdstore.cli.console import DAMAGED, NoteHandler
from kdstore.errors import CorruptStoreError, Error
from kdstore.text import printable


class _Damage(click.ClickException):
    exit_code = DAMAGED


class _Main(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        # Arrow's own allocator reserves a gigabyte, which a limit on the process's data would count.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        log, handler = logging.getLogger("kdstore"), NoteHandler()
        level = log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        # Unwind as on Ctrl-C, so that a half-made store or file is removed. Under nohup, SIGHUP stays ignored.
        endings = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
        for number in endings:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # The reader has all it wants. Python would complain again when it flushes on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(0)
        except (Error, OSError, MemoryError) as error:
            failure = _Damage if isinstance(error, CorruptStoreError) else click.ClickException
            raise failure(printable(str(error) or type(error).__name__)) from error
        finally:
            for number in endings:
                signal.signal(number, signal.SIG_DFL)
            log.removeHandler(handler)
            log.setLevel(level)


@command('eval "$(kdstore completion bash)"')
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's completion script."""
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(main, {}, "kdstore", "_KDSTORE_COMPLETE").source())


@click.group(
    "kdstore",
    cls=_Main,
    commands=[
        *files.COMMANDS,
        *queries.COMMANDS,
        *maps.COMMANDS,
        join.join,
        *whole.COMMANDS,
        *edits.COMMANDS,
        *admin.COMMANDS,
        *compiling.COMMANDS,
        completion,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=arguments.examples_section(
        "kdstore import cities.kd cities.csv", "kdstore nearest cities.kd -33.87,151.21 -k 5"
    ),
)
@click.version_option(package_name="kdstore", prog_name="kdstore")
def main() -> None:
    """SQLite for points: keep them in a store on disk, and ask what is near.

    A point is its coordinates joined by commas; on the globe, latitude then longitude.

    Exit status: 0 done, 1 failed, 2 wrong usage, 3 the store is damaged.
    """
