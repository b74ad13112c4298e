"""Settles, from a file's first rows, what kind of store it needs and what its columns become."""

from typing import Any

import numpy as np

from kdstore import crs as systems
from kdstore.axes import SPHERES
from kdstore.formats import cells, coordinates, inference
from kdstore.formats.columns import ask_for_coords, choose_roles
from kdstore.formats.rows import plain_values
from kdstore.formats.settings import layout_with_grid, space_for
from kdstore.formats.table import Chunk, ReadOptions, Table
from kdstore.inputs.arguments import as_choice
from kdstore.inputs.fields import as_declared
from kdstore.storage.fields import CATEGORY

_SAMPLE_ROWS, _SAMPLE_COLUMNS = 1000, 64  # that tell the decimal mark


class Choices:
    def __init__(self, table: Table, first: Chunk, options: ReadOptions) -> None:
        self._table, self._options, self._roles = table, options, choose_roles(table, options)
        self.notes = table.notes
        self._settle(first)
        self._settle_fields(first)
        self._settle_ids(first)
        self.notes.append(self._choices())

    @property
    def settings(self) -> dict[str, Any]:
        return {"dim": self.dim, **self._space, "crs": self.crs, "fields": self.fields, "id_type": self.id_type}

    def _settle(self, first: Chunk) -> None:
        """Fix the settings from the first rows."""
        table, options, roles = self._table, self._options, self._roles
        columns = [] if first.matrix is not None else [first.column(column) for column in roles.coords]
        self._widths = [coordinates.width_of(column) for column in columns] or [1] * len(roles.coords)
        self.coords = [table.names[column] for column in roles.coords]
        self.label = None if roles.label is None else table.names[roles.label]
        self.metric, self.dim = roles.metric, sum(self._widths)
        wanted = 2 if self.metric in SPHERES else options.dim
        if wanted not in (None, self.dim):
            raise ask_for_coords(table.names, f"it gives {self.dim} coordinates where {wanted} are needed")
        if table.text and not table.named and options.coords is None:
            for column in roles.coords:
                if (texts := _texts(first, column)) and not any(map(coordinates.looks_like_coordinate, texts)):
                    reason = f"there is no header, and column {column + 1} holds {cells.show(texts[0])}"
                    raise ask_for_coords(table.names, reason)

        own = table.defaults.dtype
        if table.keeps_dtype:
            kinds = [getattr(column.type, "value_type", column.type).to_pandas_dtype() for column in columns]
            own = np.result_type(*kinds if first.matrix is None else [first.matrix]).name
        self.dtype = options.dtype or (own if own in ("float32", "uint8") else "float64")
        self._space = space_for(table, options, self.coords, self.metric, self.dtype)
        self._layout = layout_with_grid(options, self.dim, self._space)
        self.crs = systems.kept_for(roles.crs, self.metric) if roles.follows_crs else None
        self.label_type = options.label_type
        may_be_projected = bool(table.position) and not (options.crs or options.metric) and self.metric == "geo"
        self._range_hint = " (for projected coordinates, pass --crs or --metric euclidean)" * may_be_projected
        self._decimal = None
        if table.text:
            self._sample = [text for column in roles.coords[:_SAMPLE_COLUMNS] for text in _texts(first, column)]
            self._decimal = options.decimal or cells.decimal_mark(self._sample, self.metric in SPHERES)
            ascensions = _texts(first, roles.coords[0])[:1] if self.metric == "sky" else []
            if any(":" in text or " " in text.strip() for text in ascensions):
                self.notes.append("a right ascension with minutes is taken as hours, unless it has d or ° after it")

    def _settle_fields(self, first: Chunk) -> None:
        chosen, self._field_decimal = self._roles.fields, self._decimal
        # Whole coordinates say nothing about the decimal mark.
        if self._decimal and not self._options.decimal and not any("." in x or "," in x for x in self._sample):
            texts = [text for each in chosen.values() if each.type != CATEGORY for text in _texts(first, each.column)]
            self._field_decimal = cells.decimal_mark(list(filter(cells.looks_numeric, texts)), False)
        self.fields: dict[str, str] = {}
        for name, (column, kind, is_optional, _) in chosen.items():
            kind = kind or inference.field_type(name, first.column(column), self._field_decimal)
            if kind or not is_optional:
                self.fields[name] = kind or CATEGORY  # which names the first value that does not fit
            elif not self._roles.is_payload_the_rest:
                self.notes.append(f"no field can hold {name!r}, so it is left out; see --payload")
        as_declared(self.fields)
        self.inferred = {name for name in self.fields if chosen[name].type is None}
        filling = [chosen[name].column for name in self.fields] * self._roles.is_payload_the_rest
        self._payload = [column for column in self._roles.payload if column not in filling]
        self._not_in_payloads = {self._table.names[column] for column in filling if column not in self._roles.coords}

    def _settle_ids(self, first: Chunk) -> None:
        options, column = self._options, self._roles.id
        self.id = None if column is None else self._table.names[column]
        given = options.id_type or (self.id and self._table.defaults.id_type)
        self.id_type = as_choice(given or "int", "id_type", "int", "str")
        self.is_id_type_inferred = not given
        if column is not None and not given:
            self.id_type = inference.id_type(plain_values(first.column(column).drop_null()), options.skip_bad_rows)

    def _choices(self) -> str:
        prefix = "" if self._table.named else "columns "
        if axes := SPHERES.get(str(self.metric)):
            parts = [f"{axes[0]} from {self.coords[0]!r}, {axes[1]} from {self.coords[1]!r}"]
        else:
            parts = [f"coordinates from {prefix}{_brief(self.coords)}"]
        if self.crs:
            parts.append(f"in {systems.describe(self.crs)}")
        if self._decimal == ",":
            parts.append("decimal commas")
        if self.id is not None:
            parts.append(f"{'string ' * (self.id_type == 'str')}ids from {self.id!r}")
        if self.label is not None:
            parts.append(f"labels from {self.label!r}")
        if self.fields:
            parts.append(f"fields {', '.join(f'{name}:{kind}' for name, kind in self.fields.items())}")
        if self._payload:
            parts.append(f"payloads from {prefix}{_brief([self._table.names[column] for column in self._payload])}")
        return "; ".join(parts)


def _texts(chunk: Chunk, column: int) -> list[str]:
    return [cell for cell in chunk.column(column)[:_SAMPLE_ROWS].to_pylist() if isinstance(cell, str)]


def _brief(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:3], "...", f"{names[-1]} ({len(names)} in all)"])
