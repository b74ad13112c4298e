"""The reads that a store, a snapshot and a transaction all offer."""

from dataclasses import replace
from typing import Any, Final, Literal

import numpy as np

from kdstore import query, records, tree
from kdstore.errors import InvalidInputError
from kdstore.inputs import frames
from kdstore.inputs.arguments import as_choice, as_count, as_flag, as_radii, as_workers
from kdstore.inputs.fields import as_places
from kdstore.inputs.ids import as_given_ids
from kdstore.results import Batch, Cells
from kdstore.store.map_reads import MapReads
from kdstore.store.neighbor_reads import NeighborReads
from kdstore.store.region_reads import RegionReads
from kdstore.store.whole_reads import WholeReads

_RAISE: Final = "raise"


class Reads(NeighborReads, RegionReads, MapReads, WholeReads):
    @property
    def id_type(self) -> str:
        return self._layout.id_type

    @property
    def fields(self) -> dict[str, str]:
        """Map the name of each field to its type."""
        return {field.name: field.type for field in self._header().layout.fields}

    def __len__(self) -> int:
        return self._header().count

    def __contains__(self, record_id: object) -> bool:
        try:
            ids, shape = as_given_ids(record_id, self._layout)
        except InvalidInputError:
            return False
        with self._read() as reader:
            return shape == () and bool(records.table.contains(reader, records.string_ids.resolve(reader, ids))[0])

    def get(
        self, ids: Any, *, payloads: bool = True, missing: Literal["raise", "skip", "fill"] = _RAISE, fields: Any = None
    ) -> Batch:
        """Return the records with these ids, flat and in the order asked. `fields` names those to read, if not all."""
        if missing is not _RAISE:
            as_choice(missing, "missing", "raise", "skip", "fill")
        payloads = payloads is True or as_flag(payloads, "payloads")
        # To fill, whole-numbered points must be masked.
        if fields is None and (missing != "fill" or self.dtype.kind != "u"):
            batch: Batch | None = self._single("get", (ids, payloads))
            if batch is not None:
                if any(batch.payloads):
                    batch.payloads[:] = records.payloads.unpack(batch.payloads)
                return replace(batch, points=self._layout.space.to_given(batch.points)) if self._layout.scale else batch
        asked = as_given_ids(ids, self._layout, may_be_padded=True)[0]
        with self._read() as reader:
            return query.retrieval.get(reader, asked, payloads, missing, as_places(reader.layout.field_row, fields))

    def join(
        self,
        queries: Any,
        *,
        k: int | None = None,
        radius: Any = None,
        coords: Any = None,
        how: Literal["inner", "left"] = "inner",
        payloads: bool = True,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        exclude_each: Any = None,
        workers: int = -1,
    ) -> Any:
        """Return a `pyarrow.Table` with a row for each query and hit, nearest first.

        The hits are the k nearest, or those within `radius`, or with both the k nearest within it. With neither, k is
        1. `queries` are points or a table. `how="left"` keeps those that have no hit, or lack a coordinate.
        """
        keeps_all, payloads = as_choice(how, "how", "inner", "left") == "left", as_flag(payloads, "payloads")
        k, workers = (1 if radius is None else None) if k is None else as_count(k, "k"), as_workers(workers)
        given = frames.as_join_queries(queries, self._layout, coords)
        count = len(given.is_placed)
        radii = None if radius is None else as_radii(radius, count)[given.is_placed]
        with self._scope(self._read(), (labels, among, exclude, where), workers) as scope:
            excluded = scope.find_each(exclude_each, count)
            excluded = None if excluded is None else excluded[given.is_placed]
            hits = query.join.find_hits(scope, given.points, k, radii, excluded)
            return query.join.as_table(scope.reader, given, hits, keeps_all, payloads)

    def cells(self, limit: int = 4096) -> Cells:
        """Return the deepest cut through the tree that has at most `limit` cells."""
        with self._read() as reader:
            return tree.walk.as_cells(reader, tree.walk.deepest_cut(reader, as_count(limit, "limit")))

    def sample(self, count: int) -> np.ndarray[Any, Any]:
        """Return that many points, or all, spread evenly over the store. The same state gives the same sample."""
        with self._read() as reader:
            return tree.walk.sample(reader, as_count(count, "count"))
