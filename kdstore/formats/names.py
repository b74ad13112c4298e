"""Finds a file's columns by name or by number."""

import re
from collections.abc import Sequence

from kdstore.axes import unused
from kdstore.errors import InvalidInputError
from kdstore.formats.table import ColumnName


def matches(names: list[str], name: str) -> list[int]:
    """Return the columns with just this name, or else with this name in any letter case."""
    exact = [column for column, known in enumerate(names) if known == name]
    return exact or [column for column, known in enumerate(names) if key(known) == key(name)]


def distinct(names: list[str], columns: Sequence[int]) -> list[str]:
    """Name these columns so that two of one name do not overwrite each other."""
    keys: list[str] = []
    for column in columns:
        keys.append(unused(names[column], keys, f"_{column + 1}"))
    return keys


def find_all(names: list[str], wanted: str | Sequence[ColumnName]) -> list[int]:
    if isinstance(wanted, str):
        wanted = [wanted] if wanted in names else [part.strip() for part in wanted.split(",")]
    columns: list[int] = []
    for name in wanted:
        span = re.fullmatch(r"(\d+)-(\d+)", name) if isinstance(name, str) and name not in names else None
        if span:
            first, last = (find(names, int(end)) for end in span.groups())
            columns += range(first, last + 1) if first <= last else range(first, last - 1, -1)
        else:
            columns.append(find(names, name))
    return columns


def optional(names: list[str], name: ColumnName | None) -> int | None:
    return None if name is None else find(names, name)


def find(names: list[str], name: ColumnName) -> int:
    if isinstance(name, str):
        if len(found := matches(names, name)) == 1:
            return found[0]
        if found or not name.isdecimal():
            how_many = "more than one" if found else "no"
            raise InvalidInputError(f"{how_many} column is named {name!r}. {listing(names)}")
    if not 1 <= int(name) <= len(names):
        raise InvalidInputError(f"there is no column {name}; they are counted from 1. {listing(names)}")
    return int(name) - 1


def choose_layer(names: list[str], candidates: list[str], wanted: str | None) -> str:
    """Return the layer, sheet or table that is asked for, or else the only likely one."""
    found = [names[at] for at in matches(names, wanted)] if wanted else candidates or names[:1]
    if len(found) != 1:
        problem = "it has several layers" if found else f"it has no layer {wanted!r}" if wanted else "it has no table"
        listed = ", ".join(map(repr, (found or names)[:40]))
        raise InvalidInputError(problem + f"; choose one with --layer: {listed}" * bool(listed))
    return found[0]


def key(name: str) -> str:
    return name.strip().casefold()


def listing(names: Sequence[str], most: int = 40) -> str:
    if all(name == str(number) for number, name in enumerate(names, 1)):
        return f"The columns have no names, only the numbers 1 to {len(names)} (for text, see --header)."
    shown = ", ".join(f"{number} {name!r}" for number, name in enumerate(names[:most], 1))
    return f"The columns are: {shown}" + (f" and {len(names) - most} more" if len(names) > most else "")
