"""The writes that a store and a transaction both offer."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from kdstore import query
from kdstore.errors import InvalidInputError
from kdstore.inputs import arguments, columns
from kdstore.results import Floats
from kdstore.storage.layout import LABELS
from kdstore.store.reads import Reads

if TYPE_CHECKING:
    from kdstore.write.editor import Editor

Result = TypeVar("Result")


class Writes(Reads):
    """With one point, of shape `(dim,)`, the id, label and payload are bare values. With n they are columns."""

    @abstractmethod
    def _edit(self, change: "Callable[[Editor], Result]") -> Result:
        """Make one call's change. A `with` block would not do: Ctrl-C can come between a block and its exit."""

    def _delete_boxes(self, lower: Floats, upper: Floats) -> int:
        """Delete in place, however many records that is."""

        def delete(editor: "Editor") -> int:
            editor.flush()
            ids = query.in_region.ids_in_boxes(editor.reader, lower, upper)
            assert ids is not None
            return editor.delete(ids)

        return self._edit(delete)

    def insert(self, points: Any, ids: Any = None, *, labels: Any = None, payloads: Any = None) -> Any:
        """Add records, and return their ids. An id that is present or repeated refuses them all."""
        checked = columns.with_points(self._layout, points, ids, {LABELS: labels}, payloads)
        added = self._edit(lambda editor: editor.insert(checked))
        return added.item(0) if checked.is_single else added

    def upsert(self, points: Any, ids: Any, *, labels: Any = None, payloads: Any = None) -> None:
        """Add or move records. An omitted column is kept, and a None inside a column clears that value."""
        if ids is None:
            raise InvalidInputError("upsert needs ids; insert assigns them")
        checked = columns.with_points(self._layout, points, ids, {LABELS: labels}, payloads)
        self._edit(lambda editor: editor.upsert(checked))

    def update(self, ids: Any, *, labels: Any = None, payloads: Any = None) -> None:
        """Change the labels or payloads of records that exist, as `upsert` does."""
        checked = columns.without_points(ids, {LABELS: labels}, payloads)
        self._edit(lambda editor: editor.upsert(checked))

    def delete(self, ids: Any) -> int:
        """Remove records, and return how many of them existed."""
        doomed = arguments.as_ids(ids)[0]
        return self._edit(lambda editor: editor.delete(doomed))

    def delete_box(self, lo: Any, hi: Any) -> int:
        """Remove all records in a box, or in any of several, and return how many."""
        lower, upper, _, _ = arguments.as_boxes(lo, hi, self._layout)
        return self._delete_boxes(lower, upper)
