"""Adds or removes a routed batch in copies of the pages that it reaches."""

from kdstore.jit.compiling import kernel
from kdstore.jit.memory import copy
from kdstore.jit.structs import Bytes, Pointer
from kdstore.pages.branch import entries_of, set_child, summarise
from kdstore.pages.leaf import append_to_leaf, remove_from_leaf
from kdstore.pages.page import Entries, head_of
from kdstore.pages.pager import DamagedPageError, Pager, fetch_with_tail
from kdstore.pages.rows import RowsView
from kdstore.space.base import Space
from kdstore.tree.balance import needs_rebuild
from kdstore.tree.routing import Route


@kernel
def edit_pages(
    space: Space,
    pager: Pager,
    route: Route,
    reached: Entries,
    batch: RowsView,
    adding: bool,
    pages: Bytes,
    box: Pointer,
) -> None:
    """Write each reached page's new copy, from the leaves up. `reached[0]` and `box` then describe the root.

    A visit needs repair if its leaf is empty or would overflow, its branch is out of balance, or a visit below
    it needs repair. The records that overflow are left out of the leaf, but counted in the entries above it.
    """
    layout = pager.layout
    for index in range(route.visited):
        copy(pages + index * layout.page_bytes, fetch_with_tail(pager, reached[index]), layout.page_bytes)
    for index in range(route.visited - 1, -1, -1):
        page, visit, entry = pages + index * layout.page_bytes, route.visits[index], reached[index]
        head, rows = head_of(page), visit.stop - visit.start
        count = head.count + (rows if adding else -rows)
        pager.suspect = entry.page
        if head.height > 0:
            head.count = count
            for split in range(1, head.size):
                visit.needs_repair |= needs_rebuild(layout, entries_of(layout, page), head.size, split, True)
        elif adding:
            visit.needs_repair = not append_to_leaf(space, layout, page, batch, route.order + visit.start, rows)
        else:
            for i in range(visit.start, visit.stop):
                if not remove_from_leaf(space, layout, page, route.ids[route.order[i]]):
                    raise DamagedPageError("it lacks a record that the record table has")
            visit.needs_repair = count == 0
        summarise(space, layout, page, entry, box)
        entry.count = count
        if visit.parent >= 0:
            set_child(space, layout, pages + visit.parent * layout.page_bytes, visit.child, entry, box)
            route.visits[visit.parent].needs_repair |= visit.needs_repair
