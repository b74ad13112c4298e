"""Checks the arguments of a write, and returns the change that an editor is to make."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from kdstore import records
from kdstore.errors import InvalidInputError
from kdstore.inputs import columns
from kdstore.inputs.columns import CheckedRows, Given
from kdstore.inputs.ids import GivenIds, as_given_ids
from kdstore.inputs.one import NO_POINT, One, as_one, as_one_id
from kdstore.storage.layout import Layout

if TYPE_CHECKING:
    from kdstore.write.editor import Editor

# A function of an editor and an argument, which can be called again if its commit fails; that argument; and about how
# many bytes it holds. Thousands wait at a time, and closures would keep the garbage collector busy.
Change = tuple[Callable[["Editor", Any], Any], Any, int]

SMALL_BYTES = 512  # Python's objects for a write of one record
_BYTES_A_FIELD = 64


class Handle(Protocol):
    _layout: Layout

    def _newest_layout(self) -> Layout: ...


def insert(handle: Handle, points: Any, ids: Any, labels: Any, payloads: Any, fields: Any) -> Change:
    if (one := as_one(handle._layout, points, ids, labels, payloads, fields)) is not None:
        return _insert_one, one, _size_of(one)
    checked = columns.with_points(_layout_for(handle, fields), points, ids, Given(labels, payloads, fields))
    return _insert, checked, checked.nbytes


def upsert(handle: Handle, points: Any, ids: Any, labels: Any, payloads: Any, fields: Any) -> Change:
    if ids is None:
        raise InvalidInputError("upsert needs ids; insert assigns them")
    if (one := as_one(handle._layout, points, ids, labels, payloads, fields)) is not None:
        return _upsert_one, one, _size_of(one)
    checked = columns.with_points(_layout_for(handle, fields), points, ids, Given(labels, payloads, fields))
    return _upsert, checked, checked.nbytes


def update(handle: Handle, ids: Any, labels: Any, payloads: Any, fields: Any) -> Change:
    if ids is not None and (one := as_one(handle._layout, NO_POINT, ids, labels, payloads, fields)) is not None:
        return _update_one, one, _size_of(one)
    checked = columns.without_points(_layout_for(handle, fields), ids, Given(labels, payloads, fields))
    return _upsert, checked, checked.nbytes


def delete(handle: Handle, ids: Any) -> Change:
    if (record_id := as_one_id(handle._layout, ids)) is not None:
        return _delete_one, record_id, SMALL_BYTES
    doomed = as_given_ids(ids, handle._layout)[0]
    return _delete, doomed, SMALL_BYTES + doomed.nbytes


def _size_of(one: One) -> int:
    _, _, _, packed, fields = one
    return SMALL_BYTES + (len(packed) if packed else 0) + (_BYTES_A_FIELD * len(fields) if fields else 0)


def _layout_for(handle: Handle, fields: Any) -> Layout:
    return handle._layout if fields is None else handle._newest_layout()


def _insert(editor: "Editor", checked: CheckedRows) -> Any:
    ids = editor.insert(checked)
    ids = ids if checked.strings is None else records.string_ids.as_objects(checked.strings)
    return ids.item(0) if checked.is_single else ids


def _upsert(editor: "Editor", checked: CheckedRows) -> None:
    editor.upsert(checked)


def _delete(editor: "Editor", ids: GivenIds) -> int:
    return editor.delete(ids)


def _insert_one(editor: "Editor", one: One) -> Any:
    return editor.holding().insert(one)


def _upsert_one(editor: "Editor", one: One) -> None:
    editor.holding().upsert(one)


def _update_one(editor: "Editor", one: One) -> None:
    editor.holding().update(one)


def _delete_one(editor: "Editor", record_id: Any) -> int:
    return editor.holding().delete(record_id)
