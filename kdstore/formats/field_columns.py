"""Chooses the columns that fill fields."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kdstore.axes import axis_names, field_headings
from kdstore.errors import InvalidInputError
from kdstore.formats.names import find, find_all, matches
from kdstore.formats.table import ColumnName, ReadOptions, Table
from kdstore.inputs.fields import as_declared, place_of
from kdstore.storage.fields import field_row

_ALL = "all"


class FieldColumn(NamedTuple):
    column: int
    type: str | None  # None if it is to be inferred
    is_optional: bool = False  # it stays in the payload if no type can hold it
    is_type_stated: bool = False


def named_fields(table: Table, options: ReadOptions) -> dict[str, FieldColumn]:
    """Return the fields that the user names, and those of the store, or else of the export, that have a column."""
    known = table.defaults.store_fields if options.store_fields is None else options.store_fields
    settings = table.defaults if options.store_fields is None else options
    headings = field_headings(known or (), axis_names(settings.dim or 0, settings.metric or "euclidean"))
    chosen: dict[str, FieldColumn] = {}
    if options.store_fields is not None or options.fields != "none":
        for name, heading in headings.items():
            wanted = heading if heading in table.names else name
            # A column that only differs in case from this field's name may be another field's.
            if any(table.names[at] == wanted or table.names[at] not in headings for at in matches(table.names, wanted)):
                chosen[name] = FieldColumn(find(table.names, wanted), (known or {})[name])
    listed: set[str] = set()
    for given, column, kind in _listed(table.names, options.fields):
        name = given or next((each for each in chosen if chosen[each].column == column), table.names[column].strip())
        if name in listed:
            raise InvalidInputError(f"--fields has {name!r} twice")
        listed.add(name)
        kind = None if kind is None else as_declared({name: kind})[0].type
        if options.store_fields is not None:
            _require_in_store(name, kind, options.store_fields)
        chosen[name] = FieldColumn(column, kind or (known or {}).get(name), is_type_stated=kind is not None)
    return chosen


def other_fields(table: Table, options: ReadOptions, free: list[int], taken: Sequence[str]) -> dict[str, FieldColumn]:
    """Return the fields that `all` makes of the columns without a role. A store that exists gains none."""
    if options.store_fields is not None or not any(item is None for item in _items(table.names, options.fields)):
        return {}
    others: dict[str, FieldColumn] = {}
    for column in free:
        if (name := table.names[column].strip()) and name not in others and name not in taken:
            others[name] = FieldColumn(column, None, is_optional=True)
    return others


def _require_in_store(name: str, kind: str | None, fields: Mapping[str, str]) -> None:
    place_of(field_row(as_declared(fields)), name)
    if kind not in (None, fields[name]):
        raise InvalidInputError(f"the store's field {name!r} is {fields[name]}, not {kind}; see kdstore alter")


def _items(names: list[str], wanted: Any) -> Sequence[ColumnName | None]:
    """Split a list of fields. None stands for `all`."""
    if isinstance(wanted, Mapping) or wanted is None or (isinstance(wanted, str) and wanted == "none"):
        return []
    if not isinstance(wanted, str):
        return list(wanted)
    parts = [wanted] if wanted in names else [part.strip() for part in wanted.split(",")]
    return [None if part == _ALL else part for part in parts]


def _listed(names: list[str], wanted: Any) -> Iterator[tuple[str | None, int, Any]]:
    """Yield the name if one is given, the column and the type of each `[NAME=]COLUMN[:TYPE]`."""
    if isinstance(wanted, Mapping):
        yield from ((name if isinstance(name, str) else None, find(names, name), kind) for name, kind in wanted.items())
    for item in _items(names, wanted):
        name = kind = None
        if isinstance(item, str) and ":" in item and not matches(names, item):
            item, _, kind = (part.strip() for part in item.rpartition(":"))
        if isinstance(item, str) and "=" in item and not matches(names, item):
            name, _, item = (part.strip() for part in item.partition("="))
        if item is not None:
            yield from ((name, column, kind) for column in find_all(names, [item]))
