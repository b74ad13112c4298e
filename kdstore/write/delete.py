"""Deletes any number of records: in place if that fits the memory budget, or else by rewriting the store."""

from collections.abc import Callable, Iterator

import numpy as np

from kdstore import budget
from kdstore.pages.rows import Rows
from kdstore.records import table
from kdstore.results import Array, Ints
from kdstore.storage.directory import Directory
from kdstore.write import rewrite
from kdstore.write.editor import Editor

_BYTES_TO_LIST_AN_ID = 32  # as it is found and sorted, and its record looked up


def delete_found(
    directory: Directory,
    editor: Editor,
    list_ids: Callable[[int], Ints | None],
    make_test: Callable[[], Callable[[Rows], Array]],
) -> int:
    """Delete the records in a region, or those that pass a filter, and return how many they were.

    `list_ids(most)` gives their sorted ids, or None if they are more than `most`. `make_test()` gives a
    function that says which of some records go. Only a rewrite needs that.
    """
    reader, most = editor.reader, budget.LISTED_IDS.of(editor.draft.memory) // _BYTES_TO_LIST_AN_ID
    if (ids := list_ids(most)) is not None and _can_delete_in_place(editor, ids):
        count = editor.delete(ids)
        editor.commit()
        return count
    holds = make_test()

    def survivors(target: rewrite.Target) -> Iterator[Rows]:
        return rewrite.carried_over(reader, target, lambda rows: rows.take(np.flatnonzero(~holds(rows))))

    return reader.header.count - rewrite.rewrite(directory, reader.header, editor.draft.memory, survivors)


def _can_delete_in_place(editor: Editor, ids: Ints) -> bool:
    if not editor.fits_in_place(len(ids), 0, 0):
        return len(ids) == 0
    rows, _ = table.look_up(editor.reader, ids, payloads=False)
    tree_pages = editor.tree_pages_reached(rows.points, rows.ids)
    return editor.fits_in_place(len(ids), tree_pages, table.count_blocks(editor.reader, ids))
