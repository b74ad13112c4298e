"""Parses each kind of argument, and declares the options that several commands share."""

import codecs
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

from kdstore.budget import DEFAULT_MEMORY
from kdstore.cli.where import parse
from kdstore.formats.opening import READ_TYPES
from kdstore.formats.writers import WRITERS
from kdstore.space import NAMED

F = TypeVar("F", bound=Callable[..., Any])
Point = list[float]

_NEGATIVE = re.compile(r"-([\d.][\d.eE+-]*|inf(inity)?|nan)(,.*)?", re.IGNORECASE)


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Put a space before each negative number, or click would take it for an option."""
        options = [param for param in self.params if isinstance(param, click.Option) and not param.is_flag]
        takes = {name: option.nargs for option in options for name in option.opts}
        shielded, values = list(args), 0
        for position, arg in enumerate(args):
            if values:
                values -= 1
            elif arg == "--":
                break
            elif _NEGATIVE.fullmatch(arg):
                shielded[position] = " " + arg
            else:
                values = takes.get(arg, 0)
        return super().parse_args(ctx, shielded)


def examples_section(*examples: str) -> str:
    return "\b\nExample:\n  " + "\n  ".join(examples)  # \b stops click from rewrapping


def command(*examples: str, name: str | None = None) -> Callable[[Callable[..., Any]], click.Command]:
    """Declare a command whose help ends with examples."""
    return click.command(name, cls=_Command, epilog=examples_section(*examples))


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def single(*names: str, **settings: Any) -> Callable[[F], F]:
    """Declare an option that may be given only once. Click would drop all but the last of its values."""

    def only(ctx: click.Context, param: click.Parameter, values: tuple[Any, ...]) -> Any:
        if len(values) > 1:
            raise click.BadParameter("it can be given only once")
        return values[0] if values else None

    return click.option(*names, multiple=True, callback=only, **settings)


def id_list(*names: str, help: str) -> Callable[[F], F]:
    """Declare an option that takes ids joined by commas, and may be repeated. See `lists`."""
    return click.option(*names, multiple=True, metavar="IDS", help=help)


def refuse_without(needed: str, *names: str) -> None:
    """Refuse the named parameters, which would do nothing because the option `needed` is absent."""
    ctx = click.get_current_context()
    for param in ctx.command.params:
        if param.name in names and ctx.get_parameter_source(param.name) is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{'/'.join(param.opts + param.secondary_opts)} needs {needed}")


def point(text: str) -> Point:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text.strip()!r} is not a point such as 48.86,2.35") from None


def per_axis(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text.strip()!r} is not a number, or one for each axis, joined by commas") from None


def require_dim(dim: int, *points: Point | None) -> None:
    """Refuse a point of another dimension in the user's terms, where the API would speak of shapes."""
    for given in points:
        if given is not None and len(given) != dim:
            shown = ",".join(f"{value:.15g}" for value in given[:4]) + ",..." * (len(given) > 4)
            raise click.ClickException(f"the point {shown} is {len(given)}-D, but the store is {dim}-D")


def ids(text: str) -> str:
    """Take away the space that shields an argument such as -5, which may be a string id."""
    return text[1:] if text[:1] == " " and _NEGATIVE.fullmatch(text[1:]) else text


def _metric(text: str) -> str | float:
    if text in NAMED:
        return text
    try:
        return float(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not {', '.join(NAMED)} or a number") from None


def _delimiter(text: str) -> str:
    return {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)


def _encoding(text: str) -> str:
    try:
        return "utf-8-sig" if codecs.lookup(text).name == "utf-8" else text
    except LookupError:
        raise click.BadParameter(f"{text!r} is not an encoding") from None


def typed_label(text: str, label_type: str | None) -> int | str:
    """Convert a label from the command line to the kind that the store holds."""
    if label_type != "int":
        return text
    try:
        return int(text)
    except ValueError:
        raise click.BadParameter(f"the store's labels are integers, and {text!r} is not one") from None


store = click.argument("store", type=click.Path())
force = click.option("--force", is_flag=True, help="Overwrite an existing file.")
no_payload = click.option("--no-payload", is_flag=True, help="Leave payloads out.")
memory = click.option(
    "--memory", default=DEFAULT_MEMORY, show_default=True, metavar="SIZE", help="The working memory budget."
)
timeout = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="How long to wait for another writer; by default, until it is done.",
)
label_type = click.option(
    "--label-type", type=click.Choice(["int", "str"]), help="By default, int if the labels are plain integers."
)
id_type = click.option(
    "--id-type", type=click.Choice(["int", "str"]), help="For a new store; by default, int if the ids are numbers."
)
where = click.option(
    "--where",
    multiple=True,
    callback=lambda ctx, param, texts: parse(texts),
    metavar="FILTER",
    help='Only records that pass, such as "seats >= 4". Repeat it for "and".',
)
settings = together(
    click.option("--metric", type=_metric, metavar="M", help=f"For a new store: {', '.join(NAMED)}, or a Minkowski p."),
    click.option("--dtype", type=click.Choice(["float64", "float32", "uint8", "int32"]), help="For a new store."),
    click.option("--boxsize", type=per_axis, metavar="L", help="For a new store: makes space periodic."),
    click.option("--scale", type=per_axis, metavar="S", help="For a new store of int32: the step of its grid."),
    click.option("--offset", type=per_axis, metavar="O", help="Where that grid starts; by default, at 0."),
)
# These are fields of ReadOptions.
reading = together(
    single("--coords", metavar="COLS", help="Coordinate columns: lat,lon or 5,6 or 1-16."),
    click.option("--type", "file_type", type=click.Choice(list(READ_TYPES)), help="Overrides the extension."),
    single("--layer", metavar="NAME", help="The layer, sheet or table, if the file has several."),
    single("--crs", metavar="CRS", help="The file's, such as EPSG:25832, if it names none or a wrong one."),
    click.option("--delimiter", type=_delimiter, metavar="CHAR", help="A character, tab or space."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option("--header/--no-header", default=None, help="Whether the first row names the columns."),
    click.option("--quotes/--no-quotes", default=None, help='Whether " encloses cells or is plain text.'),
    click.option("--skip-lines", type=click.IntRange(min=0), default=0, metavar="N", help="Skip the first N."),
    click.option("--encoding", type=_encoding, default="utf-8", metavar="NAME", help="By default, utf-8."),
)


def box(help_: str) -> Callable[[F], F]:
    return single("--box", type=point, nargs=2, metavar="LO HI", help=help_)


def output_format(
    help_: str = "By default, table.", choices: Iterable[str] = ("table", "csv", "json")
) -> Callable[[F], F]:
    return click.option("--format", "format_", type=click.Choice(list(choices)), help=help_)


output = together(
    output_format("By default, that of the output's extension; else table, or csv with --queries.", WRITERS),
    single("-o", "--output", type=click.Path(), metavar="FILE", help="Write to a file."),
    force,
)
