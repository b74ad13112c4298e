"""Reads a table by the names of its columns: pandas, GeoPandas, or anything with Arrow's stream interface."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from kdstore import axes, crs
from kdstore.errors import InvalidInputError
from kdstore.inputs import arrays, sequences
from kdstore.inputs.arguments import as_matrix, as_queries, is_bare, show
from kdstore.inputs.values import is_missing
from kdstore.lazy import import_module
from kdstore.results import Array, Batch, Floats
from kdstore.storage.layout import Layout

_ROWS_A_PART = 2**18
_WAY_OUT = "name them in coords="


class Queries(NamedTuple):
    """The left side of a join."""

    points: Floats  # of those that have all their coordinates
    is_placed: Array  # for each query
    own: Any  # their columns, as an Arrow table; or None


def is_frame(source: Any) -> bool:
    if hasattr(type(source), "iloc"):
        return (source.ndim == 2 or hasattr(type(source), "geom_type")) and not hasattr(source, "__dask_graph__")
    # A series of Polars', or a chunked array, has the same interface as a table.
    return hasattr(type(source), "__arrow_c_stream__") and not any(hasattr(type(source), x) for x in ("dtype", "type"))


class TableReader:
    """A table, which may be one that can be read only once."""

    def __init__(self, source: Any) -> None:
        self._is_pandas = hasattr(type(source), "iloc")
        if self._is_pandas and source.ndim == 1:  # a GeoSeries
            source = source.to_frame("geometry").set_geometry("geometry")
        self._source = source if self._is_pandas else import_module("pyarrow").RecordBatchReader.from_stream(source)
        self.names: list[Any] = list(source.columns if self._is_pandas else self._source.schema.names)
        self.geometry = source.active_geometry_name if hasattr(type(source), "active_geometry_name") else None
        self.count = len(source) if hasattr(type(source), "__len__") else None

    def parts(self) -> Iterator[Any]:
        """Yield some rows at a time. Each part gives a column by its name."""
        for whole in [self._source] if self._is_pandas else self._source:
            for start in range(0, len(whole), _ROWS_A_PART):
                yield arrays.slice_rows(whole, start, start + _ROWS_A_PART)

    def read_all(self) -> tuple[Any, Any]:
        """Return the table as one part, and as an Arrow table."""
        pa, source = import_module("pyarrow"), self._source
        if not self._is_pandas:
            return (table := source.read_all()), table
        try:
            table = (
                pa.table(source.to_arrow(index=False)) if self.geometry else pa.Table.from_pandas(source, None, False)
            )
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise InvalidInputError(f"the table cannot be converted to Arrow: {error}") from None
        return source, table.replace_schema_metadata()

    def require(self, name: Any, what: str) -> Any:
        if (count := self.names.count(name) if is_bare(name) or type(name) is tuple else 0) != 1:
            how_many = "several" if count else "no"
            raise InvalidInputError(
                f"{what} is {show(name)}, but the table has {how_many} such columns: {self._listing}"
            )
        return name

    def choose_coords(self, layout: Layout, coords: Any, taken: Sequence[Any] = ()) -> list[Any]:
        """Return the columns of the store's axes in order, or one column of vectors or of geometries."""
        if coords is not None:
            names = [self.require(name, "a coordinate") for name in ([coords] if is_bare(coords) else coords)]
            if len(names) == 1 or (len(names) == layout.dim and layout.metric not in axes.SPHERES):
                return names
        elif self.geometry is not None:
            return [self.geometry]
        elif len(names := self._named_like_axes(layout)) != layout.dim:
            names = [name for name in self.names if name not in taken]
            if len(names) != layout.dim:
                raise InvalidInputError(f"the store has {layout.dim} axes, and the table {self._listing}: {_WAY_OUT}")
        way_out = _WAY_OUT if coords is None else "rename them to lat and lon"
        order = axes.store_order(names, layout.dim, layout.metric, way_out)
        return [self.require(names[at], "a coordinate") for at in order]

    def _named_like_axes(self, layout: Layout) -> list[Any]:
        usual = axes.axis_names(layout.dim, layout.metric)
        found = [name for name in self.names if str(name).lower() in usual]
        if layout.metric in axes.SPHERES and len(found) != layout.dim:
            pairs = axes.sphere_pairs(self.names, axes.SPHERES[str(layout.metric)])
            return [self.names[at] for at in sorted({*chain(*pairs)})]
        return found

    @property
    def _listing(self) -> str:
        return f"has the columns {axes.listing(self.names, 40)}"


def points_in(part: Any, coords: list[Any], layout: Layout) -> Any:
    """Return the points of some rows, yet to be checked. A missing coordinate is NaN."""
    columns = [part[name] for name in coords]
    if len(coords) == 1 and hasattr(type(columns[0]), "geom_type"):
        return _points_of_geometries(columns[0], coords[0], layout)
    numbers = [_as_numbers(column, name) for column, name in zip(columns, coords, strict=True)]
    for name, values in zip(coords, numbers, strict=True):
        if values.dtype.kind not in "fiubO" or (values.ndim > 1 and len(coords) > 1):
            raise InvalidInputError(f"the coordinate {name!r} must be a column of numbers, not of {values.dtype}")
    if len(coords) > 1 or (layout.dim == 1 and numbers[0].ndim == 1):
        return np.stack(numbers, axis=1)
    (vectors,) = numbers
    if vectors.ndim > 1 or not len(vectors):
        return vectors if len(vectors) else np.empty((0, layout.dim))
    if vectors.dtype.kind != "O" or (is_bare(vectors[0]) and not is_missing(vectors[0])):
        raise InvalidInputError(f"the store has {layout.dim} axes, but coords is the one column {coords[0]!r}")
    return [[np.nan] * layout.dim if is_missing(each) else each for each in vectors]


def batches_of(frame: TableReader, layout: Layout, coords: Any, id: Any, label: Any, payload: Any) -> Iterator[Batch]:
    """Yield the table's records. Columns that are named like the store's fields fill them."""
    roles = {what: name for what, name in {"id": id, "label": label}.items() if name is not None}
    kept = [] if payload is None else [payload] if is_bare(payload) else list(payload)
    fields = columns_of_fields(layout, frame.names)
    for what, name in *roles.items(), *(("payload", name) for name in kept), *(("field", x) for x in fields.values()):
        frame.require(name, what)
    coords = frame.choose_coords(layout, coords, [*roles.values(), *kept, *fields.values()])
    for part in frame.parts():
        payloads = [_as_payloads(part[name]) for name in kept]
        if payload is not None and not is_bare(payload):
            payloads = [[dict(zip(kept, row, strict=True)) for row in zip(*payloads, strict=True)]] if kept else []
        ids, labels = (part[roles[what]] if what in roles else None for what in ("id", "label"))
        values = {name: part[heading] for name, heading in fields.items()}
        yield Batch(points_in(part, coords, layout), ids, labels, payloads[0] if payloads else None, values or None)


def columns_of_fields(layout: Layout, names: Sequence[Any]) -> dict[str, str]:
    """Return the column of a table that fills each field, for those that have one."""
    headings = axes.field_headings([field.name for field in layout.fields], axes.axis_names(layout.dim, layout.metric))
    found = {name: heading if heading in names else name for name, heading in headings.items()}
    return {name: heading for name, heading in found.items() if heading in names}


def as_join_queries(source: Any, layout: Layout, coords: Any) -> Queries:
    own = None
    if is_frame(source):
        frame = TableReader(source)
        names, (whole, own) = frame.choose_coords(layout, coords), frame.read_all()
        source = points_in(whole, names, layout)
    elif coords is not None:
        raise InvalidInputError(f"coords names a table's columns, but the queries are {show(source)}")
    if isinstance(source, np.ma.MaskedArray):
        source = np.ma.filled(source.astype(np.float64), np.nan)
    points = np.array(as_matrix(source, layout, "query", may_be_missing=True)[0], np.float64)
    is_placed: Any = ~is_nan.any(axis=1) if (is_nan := np.isnan(points)).any() else np.ones(len(points), bool)
    if is_placed.all():
        return Queries(as_queries(points, layout)[0], is_placed, own)
    points[~is_placed] = 0  # so that an error names the caller's row
    return Queries(as_queries(points, layout)[0][is_placed], is_placed, own)


def _as_payloads(column: Any) -> Any:
    return sequences.as_items(sequences.as_column(column, len(column), "payloads", marks_missing=False))


def _as_numbers(column: Any, name: Any) -> Array:
    column = sequences.as_column(column, len(column), f"values of {name!r}")
    if not sequences.is_arrow(column):
        return np.ma.filled(column, np.nan)
    pa = import_module("pyarrow")
    if hasattr(column.type, "value_type") and not column.null_count and len(column.value_lengths().unique()) == 1:
        return _as_numbers(column.flatten(), name).reshape(len(column), -1)
    if pa.types.is_null(column.type):
        return np.full(len(column), np.nan)
    return column.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def _points_of_geometries(column: Any, name: Any, layout: Layout) -> Array:
    is_geo = layout.metric == "geo"
    if is_geo and column.crs is not None and not column.crs.is_geographic:
        raise InvalidInputError(f"{name!r} is in {column.crs.name}, but a geo store takes degrees: use to_crs(4326)")
    if column.crs is not None:
        crs.require_same(layout.crs, crs.as_crs(column.crs), repr(name), "use to_crs(db.crs)")
    if layout.dim not in (2, 3):
        raise InvalidInputError(f"the store has {layout.dim} axes, and geometries have two or three")
    try:
        return np.stack([getattr(column, axis) for axis in ("yx" if is_geo else "xyz"[: layout.dim])], axis=1)
    except ValueError:
        kinds = ", ".join(sorted(set(column.geom_type.dropna()) - {"Point"}))
        raise InvalidInputError(f"{name!r} must hold points, but has the geometries {kinds}") from None
