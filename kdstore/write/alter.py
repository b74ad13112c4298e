"""Changes a store's fields, by writing a new generation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from kdstore import budget
from kdstore.errors import InvalidInputError
from kdstore.inputs import fields
from kdstore.inputs.arguments import is_integer, show
from kdstore.inputs.sequences import as_items
from kdstore.inputs.values import from_text, is_missing, key_of
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows
from kdstore.records import payloads, string_ids, table
from kdstore.records.columns import KINDS
from kdstore.records.fields import decode as decode_fields
from kdstore.results import OnProgress
from kdstore.storage.directory import Directory
from kdstore.storage.fields import CATEGORY, Field
from kdstore.write import rewrite

_ROWS_AT_A_TIME = 2**13  # their payloads are held as Python's objects
_FOR_COMMAS = ". For decimal commas, import the file again with --fields"


def alter(
    directory: Directory, reader: Reader, memory: int, added: tuple[Field, ...], dropped: Any, progress: OnProgress
) -> None:
    old = reader.header
    places = fields.as_places(old.layout.field_row, dropped, are_wanted=False)
    kept = tuple(field for place, field in enumerate(old.layout.fields) if place not in places or field in added)
    for field in added:
        if field.name in old.layout.field_row.places and old.layout.field_row.places[field.name] not in places:
            raise InvalidInputError(
                f"the store already has the field {field.name!r}: to convert it, drop and add it in one call"
            )
    added = tuple(field for field in added if field not in kept)
    fields.require_few(len(kept) + len(added))
    converts = any(field.name in old.layout.field_row.places for field in added)

    def records(target: rewrite.Target) -> Iterator[Rows]:
        for rows in rewrite.carried_over(reader, target):
            if not added or (rows.offsets is None and not converts):
                yield rows
                continue
            for start in range(0, len(rows), _ROWS_AT_A_TIME):
                for part in payloads.in_bounded_parts(rows[start : start + _ROWS_AT_A_TIME], budget.STEP.of(memory)):
                    yield _with_values(reader, target.reader, part, added)

    if added or places:
        rewrite.rewrite(
            directory, old, memory, records, old.count, progress, layout=replace(old.layout, fields=kept + added)
        )


def _with_values(source: Reader, target: Reader, rows: Rows, added: tuple[Field, ...]) -> Rows:
    """Give the new fields their values: from the field of that name which they replace, or else from the payloads."""
    stored, column, kind = payloads.decode(source, rows), target.layout.field_column, KINDS["fields"]
    given: dict[str, list[Any]] = {field.name: [] for field in added}
    for field in added:
        if (place := source.layout.field_row.places.get(field.name)) is None:
            origin, values = "payload", [each.get(field.name) if isinstance(each, dict) else None for each in stored]
        else:
            old = table.look_up(source, rows.ids, payloads=False)[0].column(source.layout.field_column)
            origin, values = "record", list(as_items(decode_fields(source, old, [place])[field.name]))
        for row, value in enumerate(values):
            try:
                given[field.name].append(_as_value(field, value))
            except ValueError as reason:
                record_id = string_ids.public(source, rows.ids[row : row + 1]).item()
                advice = _FOR_COMMAS * (origin == "payload" and isinstance(value, str) and "," in value)
                raise InvalidInputError(
                    f"the {origin} of id {record_id!r} has {show(value)} for {field.name!r}: {reason}{advice}"
                ) from None
    checked, extra = fields.check_fields(target.layout.field_row, given, len(rows), 0, False)
    new = kind.encode(target, checked, extra)
    assert new is not None
    rows.columns[column] = (new.view(np.uint8) | rows.column(column).view(np.uint8)).view(column.dtype)
    return rows


def _as_value(field: Field, value: Any) -> Any:
    """Payloads that came from a text file hold numbers as text."""
    value = from_text(field, value) if isinstance(value, str) else value
    if is_missing(value):
        return None
    if field.type == CATEGORY:
        return fields.as_category(str(value) if is_integer(value) else value)
    key_of(field, value)
    return value
