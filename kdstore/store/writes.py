"""The writes that a store and a transaction both offer."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kdstore import query
from kdstore.inputs import arguments
from kdstore.inputs.reuse import reusable
from kdstore.inputs.where import require_condition
from kdstore.pages.rows import Rows
from kdstore.results import Array, Ints
from kdstore.storage.layout import Layout
from kdstore.store import changes
from kdstore.store.reads import Reads

if TYPE_CHECKING:
    from kdstore.pages.reader import Reader
    from kdstore.query.scope import Scope

# Gives the sorted ids of the records to delete, or None if they are more than so many.
ListIds = Callable[["Reader", float], Ints | None]
# Gives a function that says which of some records are to be deleted.
MakeTest = Callable[["Reader"], Callable[[Rows], Array]]


class Writes(Reads):
    """With one point, of shape `(dim,)`, the id, label, payload and fields are bare values. With n they are columns."""

    @abstractmethod
    def _write(self, change: changes.Change) -> Any: ...

    @abstractmethod
    def _delete_found(self, list_ids: ListIds, make_test: MakeTest) -> int: ...

    def insert(
        self, points: Any, ids: Any = None, *, labels: Any = None, payloads: Any = None, fields: Any = None
    ) -> Any:
        """Add records, and return their ids. An id that is present or repeated refuses them all."""
        return self._write(changes.insert(self, points, ids, labels, payloads, fields))

    def upsert(self, points: Any, ids: Any, *, labels: Any = None, payloads: Any = None, fields: Any = None) -> None:
        """Add or move records. An omitted column or field is kept, and a None inside a column clears that value."""
        self._write(changes.upsert(self, points, ids, labels, payloads, fields))

    def update(self, ids: Any, *, labels: Any = None, payloads: Any = None, fields: Any = None) -> None:
        """Change the labels, payloads or fields of records that exist, as `upsert` does."""
        self._write(changes.update(self, ids, labels, payloads, fields))

    def delete(self, ids: Any) -> int:
        """Remove records, and return how many of them existed."""
        return int(self._write(changes.delete(self, ids)))

    def delete_box(self, lo: Any, hi: Any, *, where: Any = None) -> int:
        """Remove all records in a box, or in any of several, and return how many. `where` spares those that fail it."""
        (lower, upper, _, _), where = arguments.as_boxes(lo, hi, self._layout), reusable(where, "where")

        def make_test(reader: "Reader") -> Callable[[Rows], Array]:
            holds, passes = query.box_union.BoxUnion(lower, upper).holds_points, query.where.test_for(reader, where)
            return lambda rows: holds(reader.plain_space, rows.points) & passes(rows)

        return self._delete_found(
            lambda reader, most: query.in_region.ids_in_boxes(_scope_of(reader, where), lower, upper, most), make_test
        )

    def delete_where(self, where: Any) -> int:
        """Remove all records that pass the filter, and return how many."""
        require_condition(where := reusable(where, "where"))
        regions = query.in_region
        return self._delete_found(
            lambda reader, most: regions.sorted_ids_in(_scope_of(reader, where), regions.everywhere(), most),
            lambda reader: query.where.test_for(reader, where),
        )

    @abstractmethod
    def _newest_layout(self) -> Layout: ...


def _scope_of(reader: "Reader", where: Any) -> "Scope":
    scope = query.scope.Scope(reader)
    scope.narrow((None, None, None, where))
    return scope
