"""Picks one record from each occupied cube. Space is halved, between cubes, until a part's cubes fit one table."""

import math

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.jit.memory import copy
from kdstore.jit.structs import Bytes, Float64s, Int64s, out_of_line
from kdstore.pages.leaf import id_at, ids_of, is_narrow_in
from kdstore.pages.page import scramble
from kdstore.query.box_union import BoxUnion
from kdstore.query.in_region import boxes, count_in, tally_in
from kdstore.query.scope import Scope, require_room
from kdstore.query.search import Search, points_of
from kdstore.query.sinks import Tally
from kdstore.results import Floats, Ints
from kdstore.space.base import Space
from kdstore.tree.outline import Outline
from kdstore.tree.walk import as_cells

_EMPTY = -1
# A table has twice as many slots as it may get cubes. It stays in the processor's cache, if its slots are narrow.
_CUBES_A_TABLE, _MOST_TABLE_BYTES = 2**15, 64 << 20
_FARTHEST_CUBE = 2**52  # beyond it, floats cannot tell cubes apart
_ROUNDING = 2.0**-50  # more than dividing a coordinate by the size, and multiplying again, can move it


class Cubes(Tally):
    sizes: Float64s
    # The numbers of the part's first and last cube, on each axis.
    first: Int64s
    last: Int64s
    slots: Int64s  # a hash table: each slot has an id and the numbers of its cube
    slot_bits: int
    cube: Int64s

    def slot_for(self, dim: int, mixed: np.uint64) -> Int64s:
        index = np.int64(mixed >> np.uint64(64 - self.slot_bits))
        while True:
            slot, axis = self.slots + index * (1 + dim), 0
            while axis < dim and slot[1 + axis] == self.cube[axis]:
                axis += 1
            if axis == dim or slot[0] == _EMPTY:
                return slot
            index = index + 1 & (1 << self.slot_bits) - 1

    @out_of_line
    def add(self, space: Space, search: Search, leaf: Bytes, count: int) -> None:
        (points, _, stride), dim, cube = points_of(space, leaf), space.dim, self.cube
        ids, is_narrow = ids_of(search.pager.layout, leaf), is_narrow_in(space, leaf)
        for i in range(count):
            row, mixed, is_ours = search.rows[i], np.uint64(0), True
            for axis in range(dim):
                cube[axis] = number = math.floor(space.value_of(points[axis * stride + row], axis) / self.sizes[axis])
                is_ours &= (self.first[axis] <= number) & (number <= self.last[axis])
                mixed = scramble(mixed + np.uint64(number), 0)
            if is_ours:
                slot, record_id = self.slot_for(dim, mixed), id_at(ids, is_narrow, row)
                if slot[0] == _EMPTY:
                    slot[0] = record_id
                    copy(slot + 1, cube, dim)
                slot[0] = min(slot[0], record_id)


def thin(scope: Scope, sizes: Floats) -> Ints:
    """Return the least id in each cube, sorted."""
    dim, found, total = len(sizes), [np.empty(0, np.int64)], 0
    room = min(_CUBES_A_TABLE, _MOST_TABLE_BYTES // (2 * 8 * (1 + dim)))
    unfiltered = Scope(scope.tree)  # its counts are only bounds, and take whole subtrees
    parts = [_all_cubes(scope, sizes)] if scope.tree.header.count else []
    with scope.tree.snapshot.mapping.reading_ahead():
        while parts:
            first, last = parts.pop()
            lower, upper = (first * sizes)[None], ((last + 1) * sizes)[None]
            lower, upper = lower - _slack(lower, sizes), upper + _slack(upper, sizes)
            most = min(count_in(unfiltered, boxes(lower, upper)).item(), math.prod((last - first + 1).tolist()))
            if most > room:
                parts += _halves(first, last)
            elif most:
                slot_bits = (2 * most - 1).bit_length()
                slots = np.full((1 << slot_bits, 1 + dim), _EMPTY)
                tally_in(scope, BoxUnion(lower, upper), _new_cubes(sizes, first, last, slots, slot_bits))
                found.append(slots[:, 0][slots[:, 0] != _EMPTY])
                require_room(2 * 8 * (total := total + len(found[-1])), "thin with a larger size")
    ids = np.concatenate(found)
    ids.sort()
    return ids


def _new_cubes(sizes: Floats, first: Ints, last: Ints, slots: Ints, slot_bits: int) -> Cubes:
    return Cubes(sizes=sizes, first=first, last=last, slots=slots, slot_bits=slot_bits, cube=np.empty_like(first))


def _all_cubes(scope: Scope, sizes: Floats) -> tuple[Ints, Ints]:
    lower, upper, _ = as_cells(scope.tree, Outline.of_root(scope.tree))
    reach = np.maximum(-lower[0], upper[0])
    if (too_fine := np.flatnonzero(reach / _FARTHEST_CUBE >= sizes)).size:
        axis = too_fine[0]
        raise InvalidInputError(f"size {sizes[axis]:g} is too small for float64 at a coordinate of {reach[axis]:g}")
    return np.floor(lower[0] / sizes).astype(np.int64), np.floor(upper[0] / sizes).astype(np.int64)


def _slack(edges: Floats, sizes: Floats) -> Floats:
    return (abs(edges) + sizes) * _ROUNDING


def _halves(first: Ints, last: Ints) -> list[tuple[Ints, Ints]]:
    axis, before, after = (last - first).argmax(), last.copy(), first.copy()
    before[axis] = (first[axis] + last[axis]) // 2
    after[axis] = before[axis] + 1
    return [(after, last), (first, before)]
