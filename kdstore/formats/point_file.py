"""Reads a file of any format as a stream of `Batch`es."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import msgpack
import numpy as np

from kdstore import crs as systems
from kdstore import machine
from kdstore.axes import SPHERES
from kdstore.errors import InvalidInputError
from kdstore.formats import cells, coordinates, fields, inference, names
from kdstore.formats.choices import Choices
from kdstore.formats.opening import naming, open_table, refuse_unused
from kdstore.formats.payloads import pack_columns
from kdstore.formats.positions import NO_GEOMETRY, with_positions
from kdstore.formats.settings import tolerance_for
from kdstore.formats.streams import FilePath
from kdstore.formats.table import MOST_ROWS, Chunk, Column, ReadOptions, RowFault, chunk_rows, pa, pc
from kdstore.inputs.columns import largest_move
from kdstore.results import Array, Batch, Ints, Origin, Packed
from kdstore.storage.fields import CATEGORY, Field
from kdstore.store.settings import as_bytes
from kdstore.text import looks_made_inert
from kdstore.threads import ahead

_FAULTS_KEPT = 5
_TOTAL = re.compile(r"total|\bsum|gesamt", re.IGNORECASE)
_ROUNDING_OF_TOTALS = 1e-3
_BYTES_A_VALUE = 64  # of a payload, while it is packed or unpacked


def read(path: FilePath, **options: Any) -> "PointFile":
    """Open a file of points, or `-` for standard input. The keywords are those of `ReadOptions`."""
    chosen = ReadOptions(**options)
    refuse_unused(chosen, [path])
    return PointFile(path, chosen)


class PointFile(Choices, AbstractContextManager["PointFile"]):
    """Yields the points of an open file. Iterate over it once, or give it to `Store.load`.

    `settings` are the options of `open` for a store to hold it, and `notes` say what was chosen.
    `rows` counts the rows read so far and `skipped` the bad ones, the first of which are in `faults`.
    """

    def __init__(self, path: FilePath, options: ReadOptions) -> None:
        path = os.fspath(path)
        self.name = "standard input" if path == "-" else path
        self.rows = self.skipped = self._omitted = 0
        self.faults: list[str] = []
        self.with_apostrophes: set[str] = set()
        self._has_padded_ids = self._has_moved = False
        options = replace(options, memory=as_bytes(options.memory), crs=options.crs and systems.as_crs(options.crs))
        self._expected: float | None = None
        self._sums: Array | float = 0.0
        with ExitStack() as stack, naming(self.name, options.encoding):
            table = open_table(path, options, stack)
            first = next(table.chunks, None) or Chunk(np.arange(0), lambda column: pa.array([], pa.string()))
            table, options = with_positions(replace(table, chunks=chain([first], table.chunks)), first, options)
            super().__init__(table, next((first := next(table.chunks)).pieces(MOST_ROWS)), options)
            self._chunks: Iterator[Chunk] = chain([first], table.chunks)
            # A thread that waits for a pipe could not be stopped.
            if table.reads_ahead and os.path.isfile(path) and machine.threads(-1) > 1:
                self._chunks = stack.enter_context(closing(ahead(self._chunks)))
            self._stack = stack.pop_all()
        may_move = options.round or options.scale is not None
        grid = tuple(zip(*((table.grids or {}).get(name, ()) for name in self.coords), strict=False))
        self.origin = Origin(self.name, None if may_move else tolerance_for(table), grid, self._roles.crs)

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    @property
    def total(self) -> int | None:
        """Return the number of rows: exact where the file states it, else an estimate, or None for a pipe."""
        return round(self._expected) if self._table.total is None and self._expected else self._table.total

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.packed_batches():
            if isinstance(batch.payloads, Packed):
                batch = replace(
                    batch,
                    payloads=[msgpack.unpackb(each, strict_map_key=False) if each else None for each in batch.payloads],
                )
            yield batch

    def packed_batches(self) -> Iterator[Batch]:
        """Yield batches for a store, which need no Python object for each payload."""
        return (batch for batch, _ in self._read())

    def with_columns(self) -> Iterator[tuple[Array, dict[str, Any]]]:
        """Yield points with the file's own columns, as Arrow's arrays. A file without rows still yields once."""
        for batch, chunk in self._read(even_if_empty=True):
            table, coords = self._table, self._roles.coords
            # Coordinates are numbers, and are left out if they have no names.
            kept = [
                at
                for at in range(len(table.names))
                if (table.named or at not in coords) and table.names[at] not in table.derived
            ]
            axes = dict(zip(coords, batch.points.T, strict=False)) if table.text or table.position else {}
            columns = [pa.array(axes[at], from_pandas=True) if at in axes else chunk.column(at) for at in kept]
            yield batch.points, dict(zip(names.distinct(table.names, kept), columns, strict=True))

    def _read(self, even_if_empty: bool = False) -> Iterator[tuple[Batch, Chunk]]:
        width = len(self._table.names) if self._table.payloads_hold_columns else len(self._payload)
        step = chunk_rows(self._options.memory, _BYTES_A_VALUE * (width + 3) * bool(width))
        with self._stack, naming(self.name, self._options.encoding):
            for whole in chain.from_iterable(chunk.pieces(step) for chunk in self._chunks):
                batch = self._batch(chunk := self._without_omitted(whole))
                self.rows += len(whole.rows) + len(whole.faults)
                self._expected = self.rows / whole.share if whole.share else self._expected
                if len(batch) or even_if_empty:
                    yield batch, chunk
            if (total := self._table.total) is not None and self.rows < total:
                raise InvalidInputError(f"it ends after {self.rows:,} of its {total:,} rows")
            if total is not None and self.rows > total:
                raise InvalidInputError(f"it has {self.rows:,} rows, but its header says {total:,}")
            if self.skipped and self.skipped == self.rows:
                raise InvalidInputError(f"every row is bad, starting with {self.faults[0]}")
            if self._omitted and self._table.omission:
                self.notes.append(f"left out {self._omitted:,} of the points, which {self._table.omission.reason}")

    def _without_omitted(self, chunk: Chunk) -> Chunk:
        omission, roles = self._table.omission, self._roles
        kept = [roles.label, *self._payload, *(each.column for each in roles.fields.values())]
        if omission is None or omission.column in kept or self._options.are_queries or not len(chunk.rows):
            return chunk
        is_omitted = omission.test(np.asarray(chunk.column(omission.column)))
        self._omitted += int(is_omitted.sum())
        return chunk.take(np.flatnonzero(~is_omitted)) if is_omitted.any() else chunk

    def _watch_zeros(self, ids: Column, stop: cells.Complain) -> None:
        """Let no integer id lose its zeros unnoticed, since 007 and 7 would be one record."""
        if self._has_padded_ids or not cells.is_text(ids):
            return
        if (at := pc.index(pc.match_substring_regex(ids, inference.PADDED), True).as_py()) < 0:
            return
        loss = f"the id {ids[at].as_py().strip()} becomes a number without its zeros"
        if self.is_id_type_inferred:
            stop(at, f"{loss}, as the first rows made the ids integers; choose with --id-type str or --id-type int")
        self.notes.append(f"{loss}; a store made with --id-type str keeps it as text")
        self._has_padded_ids = True

    def _watch_moves(self, points: Array) -> None:
        if self._layout is None or self.origin.tolerance is not None or self._has_moved:
            return
        if move := largest_move(self._layout, points, tolerance_for(self._table)):
            self.notes.append(f"points are moved to the store's grid, the first of them by up to {move:.2g}")
            self._has_moved = True

    def _watch_apostrophes(self, chunk: Chunk) -> None:
        categories = [self._roles.fields[name].column for name, kind in self.fields.items() if kind == CATEGORY]
        for at in (self._roles.id, self._roles.label, *categories):
            if at is None or self._table.names[at] in self.with_apostrophes:
                continue
            texts = chunk.column(at).filter(pc.starts_with(chunk.column(at), "'")).to_pylist()
            if text := next(filter(looks_made_inert, texts), None):
                self.with_apostrophes.add(name := self._table.names[at])
                self.notes.append(
                    f"{cells.show(text)} in column {name!r} keeps its apostrophe, which an export to CSV may have "
                    "added; Parquet is exact"
                )

    def _batch(self, chunk: Chunk) -> Batch:
        roles, text, allow_missing = self._roles, self._table.text, self._options.for_join
        bad: dict[int, RowFault] = {}

        def complain(column: int, stops: bool = False) -> cells.Complain:
            def note(position: int, problem: str) -> None:
                fault = RowFault(chunk.rows.item(position), problem, self._table.names[column])
                if stops and position not in bad:
                    raise InvalidInputError(self._describe(fault))
                bad.setdefault(position, fault)

            return note

        if not len(chunk.rows):
            points: Array = np.empty((0, self.dim))
        elif chunk.matrix is not None:
            whole = roles.coords == list(range(chunk.matrix.shape[1]))
            points = chunk.matrix if whole else chunk.matrix[:, roles.coords]
        else:
            roles_of_axes = zip(roles.coords, self._widths, SPHERES.get(str(self.metric)) or repeat(""), strict=False)
            axes = [
                coordinates.to_numbers(
                    chunk.column(at), width, axis * (width == 1), self._decimal, complain(at), allow_missing
                )
                for at, width, axis in roles_of_axes
            ]
            points = axes[0].reshape(len(axes[0]), -1) if len(axes) == 1 else np.column_stack(axes)
        column_of_axis = np.repeat(roles.coords, self._widths)
        for position, axis, problem in coordinates.unfit(points, self.dtype, self.metric, self._layout):
            if not (allow_missing and np.isnan(points[position, axis])):
                complain(column_of_axis[axis])(position, problem + self._range_hint)
        if text and len(points) and self._ends_in_total(chunk, points):
            complain(roles.coords[0])(len(points) - 1, "it is the total of the rows above, not a point")
        ids = labels = None
        if roles.id is not None and self.id_type == "str":
            ids = fields.to_string_ids(chunk.column(roles.id), text, complain(roles.id))
        elif roles.id is not None:
            ids = fields.to_ids(chunk.column(roles.id), complain(roles.id))
            self._watch_zeros(chunk.column(roles.id), complain(roles.id, stops=True))
        if text:
            self._watch_apostrophes(chunk)
        if roles.label is not None:
            column = chunk.column(roles.label)
            self.label_type = self.label_type or inference.label_type(cells.distinct(column), text)
            # A label that disproves a guess at the type is no bad row, and must not be skipped as one.
            is_guess = self.label_type == "int" and self._options.label_type is None
            labels = fields.to_labels(column, self.label_type, text, complain(roles.label, stops=is_guess))
        values = {}
        for name, kind in self.fields.items():
            at, is_inferred = roles.fields[name].column, name in self.inferred
            field, takes_counts = Field(name, kind), roles.fields[name].is_type_stated
            values[name] = fields.to_field(
                chunk.column(at), field, self._field_decimal, is_inferred, takes_counts, complain(at)
            )
        self._report(sorted([*chunk.faults, *bad.values()]))

        batch = Batch(points, ids, labels, None, values or None, origin=self.origin)
        if bad:
            batch, chunk = _only(batch, kept := np.delete(np.arange(len(batch)), list(bad))), chunk.take(kept)
        batch = batch if self._options.for_join else replace(batch, payloads=self._payloads(chunk))
        self._watch_moves(batch.points)
        return batch

    def _ends_in_total(self, chunk: Chunk, points: Array) -> bool:
        """Tell whether the last row is a spreadsheet's total. The word alone may be a name, and the sum chance."""
        with np.errstate(all="ignore"):
            above = self._sums + points[:-1].sum(axis=0)
            self._sums = above + points[-1]
            if self.rows + len(points) < 3 or not np.allclose(points[-1], above, rtol=_ROUNDING_OF_TOTALS):
                return False
        return any(_TOTAL.search(str(chunk.column(column)[-1].as_py())) for column in range(len(self._table.names)))

    def _payloads(self, chunk: Chunk) -> Sequence[Any] | None:
        table, keys = self._table, names.distinct(self._table.names, self._payload)
        if chunk.payloads is not None and not table.payloads_hold_columns:
            return chunk.payloads(chunk)
        if chunk.payloads is not None and self._roles.is_payload_the_rest:
            whole, moved = chunk.payloads(chunk), self._not_in_payloads
            return (
                [{key: each[key] for key in each or () if key not in moved} or None for each in whole]
                if moved
                else whole
            )
        if not keys:
            return None
        if chunk.payloads is not None and {*self._payload}.isdisjoint(table.position):
            return [{key: (each or {}).get(key) for key in keys} for each in chunk.payloads(chunk)]
        return pack_columns(dict(zip(keys, map(chunk.column, self._payload), strict=True)), table.drops_nulls)

    def _describe(self, fault: RowFault) -> str:
        column = "" if fault.column is None else f", column {fault.column!r}"
        return f"{self._table.unit} {fault.row}{column}: {fault.problem}"

    def _report(self, faults: list[RowFault]) -> None:
        self.faults += map(self._describe, faults[: _FAULTS_KEPT - len(self.faults)])
        if faults and not self._options.skip_bad_rows:
            may_skip = not self._options.are_queries and faults[0].problem.startswith((NO_GEOMETRY, "its geometry"))
            raise InvalidInputError(self.faults[0] + "; --skip-bad-rows leaves such rows out" * may_skip)
        self.skipped += len(faults)


def _only(batch: Batch, positions: Ints) -> Batch:
    labels = batch.labels and [batch.labels[at] for at in positions.tolist()]
    values = batch.fields and {name: column.take(positions) for name, column in batch.fields.items()}
    ids = None if batch.ids is None else batch.ids.take(positions)
    return replace(batch, points=batch.points[positions], ids=ids, labels=labels, fields=values)
