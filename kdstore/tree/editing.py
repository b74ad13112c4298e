"""Adds or removes a routed batch in copies of the pages that it reaches."""

from kdstore.jit.compiling import compiled, kernel
from kdstore.jit.memory import copy
from kdstore.jit.structs import Bytes, Int32s, Pointer
from kdstore.pages.branch import is_hollow, needs_rebuild, set_box
from kdstore.pages.leaf import summarise
from kdstore.pages.page import Entries, LayoutView, codes_of, coordinates_of, entries_of, head_of, ids_of
from kdstore.pages.pager import DamagedPageError, Pager, fetch
from kdstore.space.base import Space
from kdstore.tree.routing import Route, Visit


@compiled
def _add(space: Space, layout: LayoutView, leaf: Bytes, route: Route, visit: Visit, labels: Int32s) -> bool:
    """Adds all of the visit's records, or none if they do not fit."""
    head, columns = head_of(leaf), coordinates_of(space, leaf)
    fits = head.count + visit.stop - visit.start <= head.size
    for i in range(visit.start, visit.stop):
        fits &= head.has_labels != 0 or labels[route.order[i]] == 0
    for i in range(visit.start, visit.stop if fits else 0):
        row = route.order[i]
        for axis in range(layout.tree_dim):
            columns[axis * head.size + head.count] = route.points[row * route.width + axis]
        ids_of(layout, leaf)[head.count] = route.ids[row]
        if head.has_labels:
            codes_of(layout, leaf)[head.count] = labels[row]
        head.count += 1
    return bool(fits)


@compiled
def _remove(space: Space, layout: LayoutView, leaf: Bytes, record_id: int) -> None:
    """The last row takes the record's place, and is blanked so that nothing deleted stays in the page."""
    head, columns, ids = head_of(leaf), coordinates_of(space, leaf), ids_of(layout, leaf)
    row, last = 0, head.count - 1
    while row <= last and ids[row] != record_id:
        row += 1
    if row > last:
        raise DamagedPageError("it lacks a record that the record table has")
    for axis in range(layout.tree_dim):
        column = columns + axis * head.size
        column[row], column[last] = column[last], 0
    ids[row], ids[last] = ids[last], 0
    if head.has_labels:
        labels = codes_of(layout, leaf)
        labels[row], labels[last] = labels[last], 0
    head.count = last


@kernel
def edit_pages(
    space: Space, pager: Pager, route: Route, reached: Entries, labels: Int32s, adding: bool, pages: Bytes, box: Pointer
) -> None:
    """Leaves `reached[0]` and `box` describing the root.

    A visit needs repair if its leaf is empty or would overflow, its branch is out of balance, or a visit below
    it needs repair. The records that overflow are left out of the leaf, but counted in the entries above it.
    """
    layout = pager.layout
    for index in range(route.visited):
        copy(pages + index * layout.page_bytes, fetch(pager, reached[index]), layout.page_bytes)
    for index in range(route.visited - 1, -1, -1):
        page, visit, entry = pages + index * layout.page_bytes, route.visits[index], reached[index]
        head, rows = head_of(page), visit.stop - visit.start
        count = head.count + (rows if adding else -rows)
        pager.suspect = entry.page
        if head.height > 0:
            head.count = count
            entries = entries_of(layout, page)
            for split in range(1, head.size):
                if needs_rebuild(layout, entries, head.size, split) or is_hollow(layout, entries, split):
                    visit.needs_repair = True
        elif adding:
            visit.needs_repair = not _add(space, layout, page, route, visit, labels)
        else:
            for i in range(visit.start, visit.stop):
                _remove(space, layout, page, route.ids[route.order[i]])
            visit.needs_repair = count == 0
        summarise(space, layout, page, entry, box)
        entry.count = count
        if visit.parent >= 0:
            parent = pages + visit.parent * layout.page_bytes
            entries_of(layout, parent)[visit.child] = entry
            set_box(space, layout, parent, visit.child, box)
            route.visits[visit.parent].needs_repair |= visit.needs_repair
