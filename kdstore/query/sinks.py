"""Sinks: what becomes of the records that a traversal finds in a region."""

from kdstore.jit.structs import Bytes, Float64s, Int64s, Struct
from kdstore.pages.leaf import copy_ids, id_at, ids_of, is_narrow_in
from kdstore.pages.page import Entries, Entry, head_of
from kdstore.query.regions import Region
from kdstore.query.search import Search
from kdstore.space.base import Space


class Sink(Struct):
    size: int  # the records taken
    size_before: int  # this query
    depth: int  # of a traversal that has paused; else 0

    def only_counts(self) -> bool:
        """Tell whether a subtree that is wholly inside can be added to `size` without being read."""
        return False

    def is_full(self) -> bool:
        return False

    def take_leaf(self, space: Space, search: Search, entry: Entry, leaf: Bytes) -> None:
        """Take all of a leaf's rows."""

    def take_rows(self, space: Space, search: Search, region: Region, entry: Entry, leaf: Bytes, count: int) -> None:
        """Take the first `count` of `search.rows`."""

    def finish(self, query: int) -> None:
        """Note that a query is done."""


class Tally(Sink):
    """Keeps something about the rows, and not the rows themselves."""

    def add(self, space: Space, search: Search, leaf: Bytes, count: int) -> None:
        """Take the first `count` of `search.rows`."""
        raise NotImplementedError

    def take_leaf(self, space: Space, search: Search, entry: Entry, leaf: Bytes) -> None:
        rows, count = search.rows, entry.count
        for row in range(count):
            rows[row] = row
        self.add(space, search, leaf, count)

    def take_rows(self, space: Space, search: Search, region: Region, entry: Entry, leaf: Bytes, count: int) -> None:
        self.add(space, search, leaf, count)


class Hits(Sink):
    """Lists the hits of query after query. Once they outgrow `room`, it only counts them."""

    room: int
    ids: Int64s
    distances: Float64s
    counts: Int64s  # for each query

    def only_counts(self) -> bool:
        return self.size > self.room

    def take_leaf(self, space: Space, search: Search, entry: Entry, leaf: Bytes) -> None:
        count = head_of(leaf).count
        if self.size + count <= self.room:
            copy_ids(search.pager.layout, leaf, self.ids + self.size)
        self.size += count

    def take_rows(self, space: Space, search: Search, region: Region, entry: Entry, leaf: Bytes, count: int) -> None:
        if self.size + count <= self.room:
            ids, leaf_ids, rows = self.ids + self.size, ids_of(search.pager.layout, leaf), search.rows
            is_narrow = is_narrow_in(space, leaf)
            for i in range(count):
                ids[i] = id_at(leaf_ids, is_narrow, rows[i])
            region.measure(space, search, leaf, count, self.distances + self.size)
        self.size += count

    def finish(self, query: int) -> None:
        self.counts[query] = self.size - self.size_before


class LeafRows(Sink):
    """Notes up to `room` leaves, and the place of each hit among all the rows of those leaves."""

    room: int
    leaves: Entries
    leaf_count: int
    row_count: int
    places: Int64s

    def is_full(self) -> bool:
        return self.leaf_count == self.room

    def take_leaf(self, space: Space, search: Search, entry: Entry, leaf: Bytes) -> None:
        for row in range(entry.count):
            self.places[self.size + row] = self.row_count + row
        self.note(entry, entry.count)

    def take_rows(self, space: Space, search: Search, region: Region, entry: Entry, leaf: Bytes, count: int) -> None:
        for i in range(count):
            self.places[self.size + i] = self.row_count + search.rows[i]
        self.note(entry, count)

    def note(self, entry: Entry, count: int) -> None:
        self.leaves[self.leaf_count] = entry
        self.size += count
        self.leaf_count += 1
        self.row_count += entry.count
