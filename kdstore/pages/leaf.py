"""The layout of a leaf: its coordinates axis by axis, its ids, a part for each core column, and perhaps a tail.

Each array has room for `head.size` rows, of which the first `head.count` are in use.
"""

import numpy as np

from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.memory import clear, copy, view
from kdstore.jit.simd import LANES, first_lanes, largest, load, maximum, minimum, smallest, splat, where
from kdstore.jit.structs import Bytes, Int32s, Int64s, Pointer
from kdstore.pages.gather import gather, is_zero, values_of
from kdstore.pages.page import (
    Entry,
    LayoutView,
    add_column_parts,
    add_part,
    close_core,
    code_bit,
    column_at,
    coordinates_of,
    head_of,
    item_bytes,
    open_frame,
)
from kdstore.pages.rows import RowsView
from kdstore.pages.tail import move_row, read_rows, summarise_tail, write_rows
from kdstore.space.base import Space
from kdstore.storage.keys import MAX_ID
from kdstore.storage.layout import BIN_HEADER, BODY_AT, ID_BYTES, MAX_NARROW_ID, NARROW_ID_BYTES, NARROW_IDS


class Transposed(RowsView):
    """Rows on their way into new leaves, with their points axis by axis. Splits reorder all but their columns."""

    stride: int  # from one axis to the next
    origins: Int32s  # each row's place in the columns
    id_bit: int  # `NARROW_IDS` if the leaves are to have those


@inlined
def ids_of(layout: LayoutView, leaf: Bytes) -> Int64s:
    """Return the ids, for `id_at`. They may end the page, so they cannot be read by whole vectors."""
    return view(leaf, BODY_AT + head_of(leaf).size * layout.tree_point_bytes + BIN_HEADER, np.int64)


@inlined
def has_narrow_ids(leaf: Bytes) -> bool:
    return bool(head_of(leaf).columns & NARROW_IDS)


@inlined
def is_narrow_in(space: Space, leaf: Bytes) -> bool:
    """Like `has_narrow_ids`, at no cost in the spaces that never have any."""
    return bool(space.is_scaled) and has_narrow_ids(leaf)


@inlined
def id_at(ids: Int64s, is_narrow: bool, row: int) -> int:
    return int(view(ids, 0, np.uint32)[row] if is_narrow else ids[row])


@inlined
def _set_id(ids: Int64s, is_narrow: bool, row: int, record_id: int) -> None:
    if is_narrow:
        view(ids, 0, np.uint32)[row] = record_id
    else:
        ids[row] = record_id


@compiled
def copy_ids(layout: LayoutView, leaf: Bytes, target: Int64s) -> None:
    ids, count = ids_of(layout, leaf), head_of(leaf).count
    if not has_narrow_ids(leaf):
        copy(target, ids, count)
        return
    for row in range(count):
        target[row] = id_at(ids, True, row)


@inlined
def _id_bytes(columns: int) -> int:
    return NARROW_ID_BYTES if columns & NARROW_IDS else ID_BYTES


@inlined
def column_of(layout: LayoutView, leaf: Bytes, place: int) -> Bytes:
    head = head_of(leaf)
    first = view(ids_of(layout, leaf), head.size * _id_bytes(head.columns) + BIN_HEADER, np.uint8)
    return column_at(layout, first, head.columns, head.size, place)


@inlined
def has_codes(layout: LayoutView, leaf: Bytes) -> bool:
    return bool(head_of(leaf).columns >> layout.summarised & 1)


@inlined
def codes_of(layout: LayoutView, leaf: Bytes) -> Int32s:
    """Return the column that branches summarise. It can be read only if the leaf `has_codes`."""
    return view(column_of(layout, leaf, layout.summarised), 0, np.int32)


@compiled
def is_sound_leaf(layout: LayoutView, leaf: Bytes) -> bool:
    """Return whether kernels can read it without leaving it."""
    head = head_of(leaf)
    if (head.columns & ~NARROW_IDS) >> layout.core_columns != 0:
        return False
    return bool(0 < head.count <= head.size == layout.capacities[head.columns])


@compiled
def extent(lows: Pointer, highs: Pointer, count: int) -> tuple[float, float]:
    """Return the least of `lows` and the greatest of `highs`."""
    low, high = splat(lows[0], lows), splat(highs[0], highs)
    whole = max(count - 1, 0) & -LANES
    for at in range(0, whole, LANES):
        low, high = minimum(low, load(lows + at)), maximum(high, load(highs + at))
    valid = first_lanes(count - whole)
    low, high = (
        where(valid, minimum(low, load(lows + whole)), low),
        where(valid, maximum(high, load(highs + whole)), high),
    )
    return smallest(low), largest(high)


@compiled
def summarise_leaf(space: Space, layout: LayoutView, leaf: Bytes, entry: Entry, box: Pointer) -> None:
    """Set all that a parent knows about the leaf but its number."""
    head, ids, codes = head_of(leaf), ids_of(layout, leaf), codes_of(layout, leaf)
    count, least_id, bits, is_narrow = head.count, MAX_ID, 0, is_narrow_in(space, leaf)
    for row in range(count):
        least_id = min(least_id, id_at(ids, is_narrow, row))
    if has_codes(layout, leaf):
        for row in range(count):
            bits |= code_bit(codes[row])
    else:
        bits = code_bit(0)
    entry.count, entry.height, entry.least_id, entry.code_bits = count, 0, least_id, bits
    for axis in range(layout.tree_dim):
        values = coordinates_of(space, leaf) + axis * head.size
        box[axis], box[layout.corner + axis] = extent(values, values, count)
    if layout.field_count:
        summarise_tail(layout, leaf, count, 0, box)


@inlined
def write_leaf(space: Space, layout: LayoutView, leaf: Bytes, rows: Transposed, start: int, count: int) -> None:
    head, capacity = head_of(leaf), layout.capacities[rows.columns | rows.id_bit]
    at = add_part(leaf, open_frame(layout, leaf, capacity * layout.tree_point_bytes), capacity * _id_bytes(rows.id_bit))
    close_core(layout, leaf, add_column_parts(layout, leaf, at, rows.columns, layout.core_columns, capacity))
    head.size, head.columns = capacity, rows.columns & (1 << layout.core_columns) - 1 | rows.id_bit
    coordinates = view(rows.points, 0, space.scalar) + start
    for axis in range(layout.tree_dim):
        copy(coordinates_of(space, leaf) + axis * capacity, coordinates + axis * rows.stride, count)
    ids, new_ids = ids_of(layout, leaf), rows.ids + start
    if is_narrow_in(space, leaf):
        for row in range(count):
            _set_id(ids, True, row, new_ids[row])
    else:
        copy(ids, new_ids, count)
    _append_columns(layout, leaf, rows, rows.origins + start, count)


@inlined
def read_leaf(space: Space, layout: LayoutView, leaf: Bytes, target: RowsView) -> None:
    """Append the leaf's records to `target`."""
    head, at, dim = head_of(leaf), target.count, layout.tree_dim
    for axis in range(dim):
        values = coordinates_of(space, leaf) + axis * head.size
        points = view(target.points, 0, values) + (at * dim + axis)
        for row in range(head.count):
            points[row * dim] = values[row]
    copy_ids(layout, leaf, target.ids + at)
    for place in range(layout.core_columns):
        size = item_bytes(layout, head.columns & target.columns, place)
        if size > 0:
            copy(values_of(target, place) + at * size, column_of(layout, leaf, place), head.count * size)
    if target.columns >> layout.core_columns:
        read_rows(layout, leaf, 0, head.count, values_of(target, layout.core_columns) + at * layout.field_row_bytes)
    target.count += head.count


@compiled
def append_to_leaf(space: Space, layout: LayoutView, leaf: Bytes, rows: RowsView, chosen: Int64s, count: int) -> bool:
    """Add all the chosen rows, or none if the leaf cannot hold them or their values. Returns whether it did."""
    head, coordinates, points = head_of(leaf), coordinates_of(space, leaf), view(rows.points, 0, space.scalar)
    if head.count + count > head.size:
        return False
    is_narrow = is_narrow_in(space, leaf)
    for i in range(count if is_narrow else 0):
        if rows.ids[chosen[i]] > MAX_NARROW_ID:
            return False
    for place in range(layout.core_columns):
        size = item_bytes(layout, rows.columns & ~head.columns, place)
        for i in range(count if size > 0 else 0):
            if not is_zero(values_of(rows, place) + chosen[i] * size, size):
                return False
    for i in range(count):
        for axis in range(layout.tree_dim):
            coordinates[axis * head.size + head.count + i] = points[chosen[i] * layout.tree_dim + axis]
        _set_id(ids_of(layout, leaf), is_narrow, head.count + i, rows.ids[chosen[i]])
    _append_columns(layout, leaf, rows, chosen, count)
    return True


@inlined
def _append_columns(layout: LayoutView, leaf: Bytes, rows: RowsView, chosen: Pointer, count: int) -> None:
    """Complete the new rows. A column that they lack needs nothing, since a leaf's spare rows are zero."""
    head = head_of(leaf)
    for place in range(layout.core_columns):
        size = item_bytes(layout, head.columns & rows.columns, place)
        if size > 0:
            gather(column_of(layout, leaf, place) + head.count * size, values_of(rows, place), size, chosen, count)
    if rows.columns >> layout.core_columns:
        write_rows(layout, leaf, head.count, values_of(rows, layout.core_columns), chosen, count)
    head.count += count


@compiled
def remove_from_leaf(space: Space, layout: LayoutView, leaf: Bytes, record_id: int) -> bool:
    """Move the last row to the record's place, and zero that row. Returns whether the record was there."""
    head, ids = head_of(leaf), ids_of(layout, leaf)
    row, last, is_narrow = 0, head.count - 1, is_narrow_in(space, leaf)
    while row <= last and id_at(ids, is_narrow, row) != record_id:
        row += 1
    if row > last:
        return False
    for axis in range(layout.tree_dim):
        values = coordinates_of(space, leaf) + axis * head.size
        values[row], values[last] = values[last], 0
    _set_id(ids, is_narrow, row, id_at(ids, is_narrow, last))
    _set_id(ids, is_narrow, last, 0)
    for place in range(layout.core_columns):
        size = item_bytes(layout, head.columns, place)
        if size > 0:
            column = column_of(layout, leaf, place)
            copy(column + row * size, column + last * size, size)
            clear(column + last * size, size)
    move_row(layout, leaf, last, row)
    head.count = last
    return True
