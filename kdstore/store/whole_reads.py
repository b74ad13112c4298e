"""The reads that ask about a whole store: every record's neighbours, pairs, and clusters."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from kdstore import crs, pairs, query, records
from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import as_count, as_distance, as_flag, as_progress, as_radii, as_workers, is_bare, show
from kdstore.inputs.fields import as_weight
from kdstore.results import Clusters, Neighborhoods, OnProgress, Pairs
from kdstore.store.searchable import Searchable, require_usable

if TYPE_CHECKING:
    from kdstore.pairs.trees import Job, Tree
    from kdstore.query.scope import Filters, Scope

Chunk = TypeVar("Chunk")

_MOST_RADII = 2**16
_SORTING_BYTES, _STRING_BYTES = 16, 16  # for each pair, beside the pair itself


class WholeReads(Searchable):
    """Filters choose this store's records. With `other`, `other_where` chooses that store's."""

    def iter_neighbors(
        self,
        k: int,
        *,
        points: bool = False,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
        progress: OnProgress | None = None,
    ) -> Iterator[Neighborhoods]:
        """Yield, in chunks of nearby records, the k nearest others of each. `points` adds their coordinates."""
        k, points = as_count(k, "k"), as_flag(points, "points")
        query.scope.require_room(32 * k, "ask for fewer neighbours")
        return self._stream(
            lambda job, scope, _: pairs.neighbors.neighborhoods(job, scope, k, points),
            self._job(workers, progress),
            None,
            (labels, among, exclude, where),
            None,
        )

    def pairs(
        self,
        radius: float,
        other: Any = None,
        *,
        sort: bool = False,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        other_where: Any = None,
        workers: int = -1,
        progress: OnProgress | None = None,
    ) -> Pairs:
        """Return each pair of records at most `radius` apart, once, with the lesser id first; or those with `other`'s.

        They come in any order, unless they are sorted by their ids.
        """
        radius, sort = as_distance(radius, "radius"), as_flag(sort, "sort")
        with self._job(workers, progress) as job:
            scopes = self._scopes(job, other, (labels, among, exclude, where), other_where)
            found = Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))
            if trees := _trees(job, *scopes):
                has_strings = any(scope.reader.layout.has_string_ids for scope in scopes)
                size = pairs.listing.PAIR_BYTES + _SORTING_BYTES * sort + _STRING_BYTES * has_strings
                found = pairs.listing.list_pairs(*trees, radius, size)
            if sort:
                order = np.lexsort((found.second, found.first))
                for column in found:
                    column[:] = column[order]
            return _public(found, *scopes)

    def iter_pairs(
        self,
        radius: float,
        other: Any = None,
        *,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        other_where: Any = None,
        workers: int = -1,
        progress: OnProgress | None = None,
    ) -> Iterator[Pairs]:
        """Yield what `pairs` would give, in chunks, from the state at the time of this call."""
        radius = as_distance(radius, "radius")

        def chunks(job: "Job", first: "Scope", second: "Scope") -> Iterator[Pairs]:
            trees = _trees(job, first, second)
            for chunk in pairs.listing.stream(*trees, radius) if trees else ():
                yield _public(Pairs(*(column.copy() for column in chunk)), first, second)

        return self._stream(chunks, self._job(workers, progress), other, (labels, among, exclude, where), other_where)

    def count_pairs(
        self,
        radii: Any,
        other: Any = None,
        *,
        weights: Any = None,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        other_where: Any = None,
        workers: int = -1,
        progress: OnProgress | None = None,
    ) -> Any:
        """Return, for one radius or for each of several, how many pairs `pairs` would give.

        `weights` names a field, or one for each store. The answer is then the sum of the products of its values.
        """
        if not is_bare(radii) and len(radii) > _MOST_RADII:
            raise InvalidInputError(f"count_pairs takes up to {_MOST_RADII:,} radii, not {len(radii):,}")
        if not (is_bare(radii) or all(map(is_bare, radii))):
            raise InvalidInputError(f"radii must be one number or a flat sequence, not {show(radii)}")
        edges, places = np.unique(as_radii(radii, 1 if is_bare(radii) else len(radii)), return_inverse=True)
        with self._job(workers, progress) as job:
            scopes = self._scopes(job, other, (labels, among, exclude, where), other_where)
            fields = None if weights is None else _weights(weights, *scopes)
            totals = np.zeros(len(edges), np.int64 if fields is None else np.float64)
            if len(edges) and (trees := _trees(job, *scopes)):
                counting, weighing = pairs.counting.count_pairs, pairs.weights.sum_pairs
                totals = counting(*trees, edges) if fields is None else weighing(*trees, edges, fields)
        return totals.item() if is_bare(radii) else totals[places]

    def clusters(
        self,
        radius: float,
        min_samples: int = 1,
        *,
        labels: Any = None,
        among: Any = None,
        exclude: Any = None,
        where: Any = None,
        workers: int = -1,
        progress: OnProgress | None = None,
    ) -> Clusters:
        """Return each record's cluster, by ascending id: friends of friends, or with `min_samples` DBSCAN.

        A core record has so many within the radius, itself included. Any other goes with its nearest core record
        within the radius, or else is noise, with the label -1.
        """
        radius, min_samples = as_distance(radius, "radius"), as_count(min_samples, "min_samples")
        with self._job(workers, progress) as job:
            scope, _ = self._scopes(job, None, (labels, among, exclude, where), None)
            found = Clusters(np.empty(0, np.int64), np.empty(0, np.int64))
            if trees := _trees(job, scope, scope):
                found = pairs.clusters.clusters(trees[0], radius, min_samples)
            return Clusters(records.string_ids.public(scope.reader, found.ids), found.labels)

    def _job(self, workers: int, progress: OnProgress | None) -> "Job":
        return pairs.trees.Job(self._memory, as_workers(workers), as_progress(progress))

    def _stream(
        self, chunks: "Callable[[Job, Scope, Scope], Iterator[Chunk]]", job: "Job", *sides: Any
    ) -> Iterator[Chunk]:
        """Take the scopes at once, and hold them until the iterator ends or is dropped. `sides` go to `_scopes`."""

        def held() -> Iterator[Any]:
            with job:
                scopes = self._scopes(job, *sides)
                found = chunks(job, *scopes)
                yield
                while True:
                    for scope in scopes:
                        require_usable(scope.reader)
                    if (chunk := next(found, None)) is None:
                        return
                    yield chunk

        next(iterator := held())
        return iterator

    def _scopes(self, job: "Job", other: Any, filters: "Filters", other_where: Any) -> "tuple[Scope, Scope]":
        """Return what is searched on each side, until the job ends. Without `other`, both are one scope."""
        if other is None and other_where is not None:
            raise InvalidInputError("other_where chooses the records of other, which was not given")
        if other is not None:
            self._require_same_space(other)
        own = job.enter_context(self._scope(self._read_for_long(), filters, job.workers))
        if other is None:
            return own, own
        reader = own.reader.another() if other is self else other._read_for_long()
        return own, job.enter_context(self._scope(reader, (None, None, None, other_where), job.workers))

    def _require_same_space(self, other: Any) -> None:
        if not isinstance(other, Searchable):
            raise InvalidInputError(f"other must be a store, a snapshot or a transaction, not {show(other)}")
        for name in "dim", "metric", "boxsize":
            if (own := getattr(self, name)) != (theirs := getattr(other, name)):
                raise InvalidInputError(f"pairs need one space, but this store has {name} {own} and other has {theirs}")
        crs.require_same(self.crs, other.crs, "other", "pairs need one space")


def _trees(job: "Job", first: "Scope", second: "Scope") -> "tuple[Tree, Tree] | None":
    if not (first.tree.header.count and second.tree.header.count):
        return None
    own = pairs.trees.Tree(job, first)
    return own, own if second is first else pairs.trees.Tree(job, second)


def _weights(weights: Any, first: "Scope", second: "Scope") -> tuple[int, int]:
    names = (weights, weights) if is_bare(weights) else tuple(weights)
    if (
        len(names) != 2
        or not all(isinstance(name, str) for name in names)
        or (first is second and names[0] != names[1])
    ):
        raise InvalidInputError(f"weights must name a field, or with other one for each store, not {show(weights)}")
    return as_weight(first.reader.layout.field_row, names[0]), as_weight(second.reader.layout.field_row, names[1])


def _public(found: Pairs, first: "Scope", second: "Scope") -> Pairs:
    public = records.string_ids.public
    return Pairs(public(first.reader, found.first), public(second.reader, found.second), found.distances)
