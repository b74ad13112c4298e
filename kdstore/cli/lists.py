"""Reads lists of ids and labels, whose meaning depends on the store."""

import re
from collections.abc import Callable, Iterable
from itertools import filterfalse
from typing import Any

import click

import kdstore
from kdstore import records
from kdstore.cli import arguments
from kdstore.cli.console import note
from kdstore.results import Label

_COMMA = re.compile(r"\s*,\s*")


def integer_ids(texts: Iterable[str]) -> list[int]:
    ids: list[int] = []
    for text in texts:
        try:
            ids += map(int, text.split(","))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a list of ids such as 7,12") from None
    return ids


def ids(db: kdstore.Store | kdstore.Snapshot, texts: Iterable[str]) -> list[Any]:
    if db.id_type == "int":
        return integer_ids(texts)
    way_out = "give each on its own"
    return [each for text in texts for each in _split(text, db.__contains__, "id", way_out)]


def new_ids(texts: tuple[str, ...], id_type: str, count: int) -> list[Any]:
    """Read the ids of `count` points. Commas join strings only if there would otherwise be too few."""
    if id_type == "int":
        return integer_ids(texts)
    return list(texts) if len(texts) == count else [part for text in texts for part in _COMMA.split(text)]


def labels(view: kdstore.Snapshot, text: str, label_type: type | None) -> list[Label]:
    """Read one `--label`."""

    def is_known(label: Label) -> bool:
        with view._read() as reader:
            return bool(records.labels.find_codes(reader, [label]))

    if label_type is None:
        return [text]
    found: list[Label] = []
    if label_type is int:
        found += (arguments.typed_label(part, "int") for part in _COMMA.split(text))
    else:
        found += _split(text, is_known, "label", "give each its own --label")
    for label in filterfalse(is_known, found):
        note(f"no record has the label {label!r}")
    return found


def _split(text: str, is_known: Callable[[str], bool], noun: str, way_out: str) -> list[str]:
    """Split at commas, unless the store knows the whole text."""
    parts = _COMMA.split(text)
    if len(parts) == 1 or is_known(text):
        return [text]
    # "Paris, Texas" must not find Paris.
    for part in filterfalse(is_known, parts):
        raise click.ClickException(
            f"the store has neither the {noun} {text!r} nor its part {part!r}; to allow for absent {noun}s, {way_out}"
        )
    return parts
