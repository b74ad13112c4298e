"""Reads a file of any format as a stream of `Batch`es."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain, compress
from typing import Any

import numpy as np

from kdstore.axes import SPHERES
from kdstore.errors import Error, InvalidInputError, StorageError
from kdstore.formats import cells, field_types, fields, names
from kdstore.formats.columns import ask_for_coords, choose_roles
from kdstore.formats.own_columns import own_columns
from kdstore.formats.settings import layout_with_grid, space_for, tolerance_for
from kdstore.formats.streams import FilePath, suffix
from kdstore.formats.table import TEXT_OPTIONS, Chunk, FileColumn, ReadOptions, RowFault, Table
from kdstore.inputs.arguments import as_choice
from kdstore.inputs.columns import largest_move
from kdstore.inputs.fields import as_declared
from kdstore.lazy import import_module
from kdstore.results import Array, Batch, Origin
from kdstore.storage.fields import CATEGORY, Field
from kdstore.text import looks_made_inert

# A file type's module, which has `open_<type>`.
READ_TYPES = {
    "text": "delimited",
    "npy": "arrays",
    "parquet": "parquet",
    "geojson": "geojson",
    "las": "las",
    "ply": "ply",
    "fvecs": "arrays",
    "bvecs": "arrays",
}
_OTHER_SUFFIXES = {"pq": "parquet", "json": "geojson", "geojsonl": "geojson", "laz": "las"}
_TYPE_OF_SUFFIX = {kind: kind for kind in READ_TYPES} | _OTHER_SUFFIXES
_FAULTS_KEPT = 5
_TOTAL = re.compile(r"total|\bsum|gesamt", re.IGNORECASE)
_ROUNDING_OF_TOTALS = 1e-3


def read(path: FilePath, **options: Any) -> "PointFile":
    """Open a file of points, or `-` for standard input. The keywords are those of `ReadOptions`."""
    chosen = ReadOptions(**options)
    refuse_unused(chosen, [path])
    return PointFile(path, chosen)


def refuse_unused(options: ReadOptions, paths: Sequence[FilePath]) -> None:
    """Refuse an option for text if none of the files would heed it."""
    kinds = {_file_type(path, options) for path in paths}
    for name in TEXT_OPTIONS:
        is_heeded = "text" in kinds or (name == "encoding" and "geojson" in kinds)
        if not is_heeded and getattr(options, name) != getattr(ReadOptions, name):
            raise InvalidInputError(f"--{name.replace('_', '-')} is for text, not for {' or '.join(sorted(kinds))}")


class PointFile(AbstractContextManager["PointFile"]):
    """Yields the points of an open file. Iterate over it once, or give it to `Store.load`.

    `settings` are the options of `open` for a store to hold it, and `notes` say what was chosen.
    `rows` counts the rows read so far and `skipped` the bad ones, the first of which are in `faults`.
    """

    def __init__(self, path: FilePath, options: ReadOptions) -> None:
        path = os.fspath(path)
        self.name = "standard input" if path == "-" else path
        self.rows = self.skipped = 0
        self.faults: list[str] = []
        self.with_apostrophes: set[str] = set()
        self._has_padded_ids = False
        self._options = options
        self._share: float | None = None
        self._sums: Array | float = 0.0
        with ExitStack() as stack, self._naming_the_file():
            self._table = _open_table(path, options, stack)
            self._roles = choose_roles(self._table, options)
            first = next(self._table.chunks, None) or Chunk((), lambda column: [])
            self._settle(first)
            self._settle_fields(first)
            self._settle_ids(first)
            self.notes.append(self._choices())
            self._chunks = chain([first], self._table.chunks)
            self._stack = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    @property
    def total(self) -> int | None:
        """Return the number of rows: exact where the file states it, else an estimate, or None for a pipe."""
        if self._table.total is None and self._share:
            return round(self.rows / self._share)
        return self._table.total

    @property
    def settings(self) -> dict[str, Any]:
        return {"dim": self.dim, **self._space, "fields": self.fields, "id_type": self.id_type}

    def __iter__(self) -> Iterator[Batch]:
        return (batch for batch, _ in self._read())

    def with_columns(self) -> Iterator[tuple[Array, dict[str, Any]]]:
        """Yield points with the file's own columns, as Arrow's arrays. A file without rows still yields once."""
        for batch, chunk in self._read(even_if_empty=True):
            yield batch.points, own_columns(self._table, self._roles.coords, chunk, batch.points)

    def _read(self, even_if_empty: bool = False) -> Iterator[tuple[Batch, Chunk]]:
        with self._stack, self._naming_the_file():
            for chunk in self._chunks:
                batch = self._batch(chunk)
                self.rows += len(chunk.rows) + len(chunk.faults)
                self._share = chunk.share
                if len(batch) or even_if_empty:
                    yield batch, chunk
            if (total := self._table.total) is not None and self.rows < total:
                raise InvalidInputError(f"it ends after {self.rows:,} of its {total:,} rows")
            if total is not None and self.rows > total:
                raise InvalidInputError(f"it has {self.rows:,} rows, but its header says {total:,}")
            if self.skipped and self.skipped == self.rows:
                raise InvalidInputError(f"every row is bad, starting with {self.faults[0]}")

    def _settle(self, first: Chunk) -> None:
        """Fix the settings from the first rows."""
        table, options, roles = self._table, self._options, self._roles
        columns = [first.column(column) for column in roles.coords]
        arrays = [column for column in columns if isinstance(column, np.ndarray)]
        self._widths = [c.shape[1] if isinstance(c, np.ndarray) and c.ndim == 2 else 1 for c in columns]
        self.coords = [table.names[column] for column in roles.coords]
        self.label = None if roles.label is None else table.names[roles.label]
        self.metric, self.dim = roles.metric, sum(self._widths)
        wanted = 2 if self.metric in SPHERES else options.dim
        if wanted not in (None, self.dim):
            raise ask_for_coords(table.names, f"it gives {self.dim} coordinates where {wanted} are needed")
        if table.text and not table.named and options.coords is None:
            for column, texts in zip(roles.coords, columns, strict=True):
                if len(texts) and not any(map(cells.looks_numeric, texts)):
                    reason = f"there is no header, and column {column + 1} holds {cells.show(texts[0])}"
                    raise ask_for_coords(table.names, reason)

        own = np.result_type(*arrays).name if table.keeps_dtype and arrays else table.defaults.dtype
        self.dtype = options.dtype or (own if own in ("float32", "uint8") else "float64")
        self._space = space_for(table, options, self.coords, self.metric, self.dtype)
        self._layout = layout_with_grid(options, self.dim, self._space)
        may_move = options.round or options.scale is not None
        self._origin, self._has_moved = None if may_move else Origin(self.name, tolerance_for(table)), False
        self.label_type = options.label_type
        may_be_projected = table.has_positions and options.metric is None
        self._range_hint = " (for projected coordinates, pass --metric euclidean)" * may_be_projected
        self._decimal = None
        if table.text:
            self._decimal = options.decimal or cells.decimal_mark(columns, self.metric in SPHERES)
        self.notes = list(table.notes)

    def _settle_fields(self, first: Chunk) -> None:
        chosen, self._field_decimal = self._roles.fields, self._decimal
        if self._decimal and not self._options.decimal and chosen:
            # Whole coordinates say nothing about the decimal mark.
            texts = "".join(text for column in self._roles.coords for text in first.column(column))
            if "." not in texts and "," not in texts:
                numbers = (first.column(each.column) for each in chosen.values() if each.type != CATEGORY)
                self._field_decimal = cells.decimal_mark([list(filter(cells.looks_numeric, c)) for c in numbers], False)
        self.fields: dict[str, str] = {}
        for name, (column, kind, is_optional, _) in chosen.items():
            kind = kind or field_types.infer(name, first.typed(column), self._field_decimal)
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
            self.id_type = cells.id_type(first.typed(column), options.skip_bad_rows)

    def _watch_zeros(self, ids: FileColumn, stop: cells.Complain) -> None:
        """Let no integer id lose its zeros unnoticed, since 007 and 7 would be one record."""
        if self._has_padded_ids or (at := cells.first_padded(ids)) is None:
            return
        loss = f"the id {ids[at].strip()} becomes a number without its zeros"
        if self.is_id_type_inferred:
            stop(at, f"{loss}, as the first rows made the ids integers; choose with --id-type str or --id-type int")
        self.notes.append(f"{loss}; a store made with --id-type str keeps it as text")
        self._has_padded_ids = True

    def _watch_moves(self, points: Array) -> None:
        if self._layout is None or self._origin is not None or self._has_moved:
            return
        if move := largest_move(self._layout, points, tolerance_for(self._table)):
            self.notes.append(f"points are moved to the store's grid, the first of them by up to {move:.2g}")
            self._has_moved = True

    def _watch_apostrophes(self, chunk: Chunk) -> None:
        categories = [self._roles.fields[name].column for name, kind in self.fields.items() if kind == CATEGORY]
        for at in (self._roles.id, self._roles.label, *categories):
            if at is None or self._table.names[at] in self.with_apostrophes:
                continue
            if "'" not in "".join(texts := chunk.column(at)):
                continue
            if text := next(filter(looks_made_inert, texts), None):
                self.with_apostrophes.add(name := self._table.names[at])
                self.notes.append(
                    f"{cells.show(text)} in column {name!r} keeps its apostrophe, which an export to CSV may have "
                    "added; Parquet is exact"
                )

    def _choices(self) -> str:
        prefix = "" if self._table.named else "columns "
        if axes := SPHERES.get(str(self.metric)):
            parts = [f"{axes[0]} from {self.coords[0]!r}, {axes[1]} from {self.coords[1]!r}"]
        else:
            parts = [f"coordinates from {prefix}{_brief(self.coords)}"]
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

    def _batch(self, chunk: Chunk) -> Batch:
        roles, text, allow_missing = self._roles, self._table.text, self._options.for_join
        bad: dict[int, RowFault] = {}

        def complain(column: int, stops: bool = False) -> cells.Complain:
            def note(position: int, problem: str) -> None:
                fault = RowFault(chunk.rows[position], problem, self._table.names[column])
                if stops and position not in bad:
                    raise InvalidInputError(self._describe(fault))
                bad.setdefault(position, fault)

            return note

        if not chunk.rows:
            points: Array = np.empty((0, self.dim))
        elif chunk.matrix is not None:
            whole = roles.coords == list(range(chunk.matrix.shape[1]))
            points = chunk.matrix if whole else chunk.matrix[:, roles.coords]
        else:
            axes = [
                cells.to_numbers(chunk.column(at), self._decimal, complain(at), allow_missing) for at in roles.coords
            ]
            points = np.column_stack(axes)
        if points.shape[1] != self.dim:
            raise InvalidInputError(f"the vectors from row {chunk.rows[0]} on are not all {self.dim} numbers")
        column_of_axis = np.repeat(roles.coords, self._widths)
        for position, axis, problem in cells.unfit(points, self.dtype, self.metric, self._layout):
            if not (allow_missing and np.isnan(points[position, axis])):
                complain(column_of_axis[axis])(position, problem + self._range_hint)
        if text and len(points) and self._ends_in_total(chunk, points):
            complain(roles.coords[0])(len(points) - 1, "it is the total of the rows above, not a point")
        ids = labels = None
        if roles.id is not None and self.id_type == "str":
            ids = fields.to_string_ids(chunk.typed(roles.id), text, complain(roles.id))
        elif roles.id is not None:
            ids = cells.to_ids(chunk.column(roles.id), complain(roles.id))
            self._watch_zeros(chunk.column(roles.id), complain(roles.id, stops=True))
        if text:
            self._watch_apostrophes(chunk)
        if roles.label is not None:
            column = chunk.column(roles.label)
            self.label_type = self.label_type or cells.label_type(column, text)
            # A label that disproves a guess at the type is no bad row, and must not be skipped as one.
            is_guess = self.label_type == "int" and self._options.label_type is None
            labels = cells.to_labels(column, self.label_type, text, complain(roles.label, stops=is_guess))
        values = {}
        for name, kind in self.fields.items():
            at, is_inferred = roles.fields[name].column, name in self.inferred
            field, takes_counts = Field(name, kind), roles.fields[name].is_type_stated
            values[name] = fields.to_field(
                chunk.typed(at), field, self._field_decimal, is_inferred, takes_counts, complain(at)
            )
        self._report(sorted([*chunk.faults, *bad.values()]))

        payloads = None if self._options.for_join else self._payloads(chunk)
        batch = Batch(points, ids, labels, payloads, values or None, origin=self._origin)
        batch = _without(batch, list(bad)) if bad else batch
        self._watch_moves(batch.points)
        return batch

    def _ends_in_total(self, chunk: Chunk, points: Array) -> bool:
        """Tell whether the last row is a spreadsheet's total. The word alone may be a name, and the sum chance."""
        with np.errstate(all="ignore"):
            above = self._sums + points[:-1].sum(axis=0)
            self._sums = above + points[-1]
            if self.rows + len(points) < 3 or not np.allclose(points[-1], above, rtol=_ROUNDING_OF_TOTALS):
                return False
        return any(_TOTAL.search(chunk.column(column)[-1]) for column in range(len(self._table.names)))

    def _payloads(self, chunk: Chunk) -> list[Any] | None:
        if chunk.payloads is not None and self._table.payloads_hold_columns and (moved := self._not_in_payloads):
            return [{key: each[key] for key in each or () if key not in moved} or None for each in chunk.payloads]
        if chunk.payloads is not None or not self._payload:
            return chunk.payloads
        keys = names.distinct(self._table.names, self._payload)
        columns = [cells.values(chunk.column(column)) for column in self._payload]
        return [dict(zip(keys, row)) for row in zip(*columns, strict=True)]  # noqa: B905 - strict is slow here

    def _describe(self, fault: RowFault) -> str:
        column = "" if fault.column is None else f", column {fault.column!r}"
        return f"{self._table.unit} {fault.row}{column}: {fault.problem}"

    def _report(self, faults: list[RowFault]) -> None:
        self.faults += map(self._describe, faults[: _FAULTS_KEPT - len(self.faults)])
        if faults and not self._options.skip_bad_rows:
            raise InvalidInputError(self.faults[0])
        self.skipped += len(faults)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except InvalidInputError as error:
            raise InvalidInputError(f"{self.name}: {error}") from error
        except UnicodeError as error:
            raise InvalidInputError(
                f"{self.name}: it is not {self._options.encoding.removesuffix('-sig')} text ({error}); "
                "name its encoding with --encoding, such as cp1252 or utf-16. "
                "A workbook must first be saved as CSV, and an archive unpacked; see also --type"
            ) from error
        except (Error, MemoryError):
            raise
        except Exception as error:
            # Each format's library has exceptions of its own for a damaged file.
            if isinstance(error, OSError) and error.errno:
                raise StorageError(f"cannot read {self.name}: {os.strerror(error.errno)}") from error
            raise InvalidInputError(f"cannot read {self.name}: {' '.join(str(error).split())}") from error


def _file_type(path: FilePath, options: ReadOptions) -> str:
    kind = _TYPE_OF_SUFFIX.get(suffix(path), "text") if options.file_type is None else options.file_type
    if kind not in READ_TYPES:
        raise InvalidInputError(f"the file type {kind!r} is not one of {', '.join(READ_TYPES)}")
    return kind


def _open_table(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    kind = _file_type(path, options)
    if (path == "-" or path.lower().endswith(".gz")) and kind not in ("text", "geojson"):
        raise InvalidInputError(f"{kind} can be read only from a plain file")
    module = import_module(f"kdstore.formats.{READ_TYPES[kind]}")
    table: Table = getattr(module, f"open_{kind}")(path, options, stack)
    return table


def _without(batch: Batch, positions: list[int]) -> Batch:
    keep = np.ones(len(batch), bool)
    keep[positions] = False
    labels, payloads = (column and list(compress(column, keep)) for column in (batch.labels, batch.payloads))

    def kept(column: Any) -> Any:
        return None if column is None else column[keep] if isinstance(column, np.ndarray) else column.filter(keep)

    values = batch.fields and {name: kept(column) for name, column in batch.fields.items()}
    return Batch(batch.points[keep], kept(batch.ids), labels, payloads, values, origin=batch.origin)


def _brief(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:3], "...", f"{names[-1]} ({len(names)} in all)"])
