"""The reads that maps need: polygons, grids and thinning."""

from collections.abc import Iterator
from typing import Any

from kdstore import query, records
from kdstore.inputs.arguments import as_workers
from kdstore.inputs.grids import as_mesh, as_sizes
from kdstore.inputs.polygons import as_area
from kdstore.results import Array, Batch, Grid
from kdstore.store.searchable import Searchable


class MapReads(Searchable):
    def in_polygon(
        self,
        polygon: Any,
        *,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
    ) -> Array:
        """Return the ids in a polygon on the first two axes, edges included, in any order.

        It is GeoJSON, WKT or an object with `__geo_interface__`. In a geo store, its longitude comes first.
        """
        region = self._region_of(polygon)
        with self._scope(self._read(), (labels, among, exclude, where), as_workers(workers)) as scope:
            return records.string_ids.public(scope.reader, query.in_region.list_in(scope, region).ids)

    def count_polygon(
        self,
        polygon: Any,
        *,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
    ) -> int:
        """Return how many records `in_polygon` would give."""
        region = self._region_of(polygon)
        with self._scope(self._read(), (labels, among, exclude, where), as_workers(workers)) as scope:
            return int(query.in_region.count_in(scope, region)[0])

    def _region_of(self, polygon: Any) -> "query.in_region.Regions":
        return query.in_region.polygon(as_area(polygon, self._layout), self._layout)

    def _iter_polygon(self, polygon: Any, payloads: bool, where: Any) -> Iterator[Batch]:
        region = self._region_of(polygon).new()
        return self._iter_in(region, payloads, (None, None, None, where))

    def grid(
        self,
        lo: Any,
        hi: Any,
        shape: Any,
        *,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
    ) -> Grid:
        """Cut a box into equal cells, and return the number of records in each and their centroid.

        A cell has its lower edges, and the last on an axis its upper edge too. `shape` may give only the first axes.
        """
        mesh = as_mesh(lo, hi, shape, self._layout)
        with self._scope(self._read(), (labels, among, exclude, where), as_workers(workers)) as scope:
            return query.grid.grid(scope, mesh)

    def thin(
        self,
        size: Any,
        *,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
    ) -> Array:
        """Return the least id in each occupied cube, sorted. A point is in the cube `floor(point / size)`.

        String ids are in the order of their first insertion.
        """
        sizes = as_sizes(size, self._layout)
        with self._scope(self._read(), (labels, among, exclude, where), as_workers(workers)) as scope:
            return records.string_ids.public(scope.reader, query.thin.thin(scope, sizes))
