"""Writing and reading leaves, and summing up any tree page for its parent."""

from kdstore.jit.compiling import compiled, kernel
from kdstore.jit.memory import copy, view
from kdstore.jit.simd import LANES, first_lanes, largest, load, maximum, minimum, smallest, splat, where
from kdstore.jit.structs import Bytes, Int32s, Int64s, Pointer, Struct
from kdstore.pages.page import (
    Entries,
    Entry,
    LayoutView,
    code_bit,
    codes_of,
    coordinates_of,
    entries_of,
    frame,
    head_of,
    ids_of,
)
from kdstore.pages.pager import DamagedPageError, Pager, fetch
from kdstore.space.base import Space
from kdstore.storage.keys import MAX_ID


class Columns(Struct):
    """Records on their way into new leaves."""

    coordinates: Bytes  # column by column
    stride: int
    ids: Int64s
    labels: Int32s
    has_labels: bool


@compiled
def extent(lows: Pointer, highs: Pointer, count: int) -> tuple[float, float]:
    """The least of `lows` and the greatest of `highs`."""
    low, high = splat(lows[0], lows), splat(highs[0], highs)
    for at in range(0, count, LANES):
        valid = first_lanes(count - at)
        low = where(valid, minimum(low, load(lows + at)), low)
        high = where(valid, maximum(high, load(highs + at)), high)
    return smallest(low), largest(high)


@compiled
def summarise(space: Space, layout: LayoutView, page: Bytes, entry: Entry, box: Pointer) -> None:
    """Set all that a parent knows about the page but its number."""
    head, columns = head_of(page), coordinates_of(space, page)
    least_id, labels = MAX_ID, 0
    if head.height == 0:
        items, stride, upper = head.count, head.size, columns
        ids, codes = ids_of(layout, page), codes_of(layout, page)
        for row in range(items):
            least_id = min(least_id, ids[row])
        for row in range(items if head.has_labels else 1):
            labels |= code_bit(codes[row] if head.has_labels else 0)
    else:
        items, stride, upper = head.size, layout.fanout, columns + layout.tree_dim * layout.fanout
        entries = entries_of(layout, page)
        for i in range(items):
            least_id, labels = min(least_id, entries[i].least_id), labels | entries[i].code_bits
    entry.count, entry.height, entry.least_id, entry.code_bits = head.count, head.height, least_id, labels
    for axis in range(layout.tree_dim):
        box[axis], box[layout.tree_dim + axis] = extent(columns + axis * stride, upper + axis * stride, items)


@kernel
def write_leaves(
    space: Space,
    layout: LayoutView,
    source: Columns,
    start: int,
    entries: Entries,
    count: int,
    boxes: Pointer,
    pages: Bytes,
) -> None:
    """Deal consecutive records, from `start`, into a leaf for each entry."""
    capacity = layout.least_capacity if source.has_labels else layout.capacity
    coordinates = view(source.coordinates, 0, space.scalar)
    for i in range(count):
        leaf, rows = pages + i * layout.page_bytes, entries[i].count
        frame(
            leaf,
            layout.page_bytes,
            (capacity * layout.tree_point_bytes, 8 * capacity, 4 * capacity * source.has_labels),
        )
        head = head_of(leaf)
        head.count, head.size, head.has_labels = rows, capacity, source.has_labels
        for axis in range(layout.tree_dim):
            copy(coordinates_of(space, leaf) + axis * capacity, coordinates + axis * source.stride + start, rows)
        copy(ids_of(layout, leaf), source.ids + start, rows)
        copy(codes_of(layout, leaf), source.labels + start, rows * source.has_labels)
        summarise(space, layout, leaf, entries[i], boxes + 2 * i * layout.tree_dim)
        start += rows


@kernel
def read_leaves(
    space: Space,
    pager: Pager,
    entries: Entries,
    missing: Int64s,
    count: int,
    points: Pointer,
    ids: Int64s,
    labels: Int32s,
) -> None:
    """Copy out the records of some leaves, row by row, leaving `missing` rows free after each leaf's."""
    layout, total = pager.layout, 0
    width = layout.tree_dim
    for i in range(count):
        leaf = fetch(pager, entries[i])
        head, columns = head_of(leaf), coordinates_of(space, leaf)
        rows = head.count
        if rows + missing[i] != entries[i].count:
            pager.suspect = entries[i].page
            raise DamagedPageError("its count differs from its parent's")
        for axis in range(width):
            column, target = columns + axis * head.size, points + total * width + axis
            for row in range(rows):
                target[row * width] = column[row]
        copy(ids + total, ids_of(layout, leaf), rows)
        copy(labels + total, codes_of(layout, leaf), rows * (head.has_labels != 0))
        total += entries[i].count


@kernel
def transpose(points: Pointer, count: int, width: int, target: Columns, start: int) -> None:
    coordinates = view(target.coordinates, 0, points) + start
    # In strips, so that the rows stay in cache while each column is written.
    for first in range(0, count, 256):
        for axis in range(width):
            column = coordinates + axis * target.stride
            for row in range(first, min(first + 256, count)):
                column[row] = points[row * width + axis]
