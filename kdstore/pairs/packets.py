"""Finds the neighbours of a leaf's own records, in *packets* of 16 close ones that share one search, a lane each.

A candidate becomes a key: its reduced distance as a float32, with its place in the low bits. Each lane keeps its k + 1
least keys in order. An answer is *sure* if its k exact distances are clearly below the last of those keys, as they are
but for ties. The other records are left to the usual search.
"""

import math

import numpy as np

from kdstore.jit.compiling import compiled, inlined, kernel
from kdstore.jit.memory import view
from kdstore.jit.simd import (
    LANES,
    bits,
    convert,
    first_lanes,
    largest,
    load,
    mask_of,
    maximum,
    minimum,
    root,
    smallest,
    splat,
    store,
    where,
)
from kdstore.jit.structs import Bytes, Float32s, Float64s, Int32s, Int64s, Lanes, Struct, aligned
from kdstore.pages.leaf import extent
from kdstore.pages.page import coordinates_of, head_of
from kdstore.pairs.cells import Side, list_near, longest_axis, second_child, sort_rows
from kdstore.pairs.trees import Tree
from kdstore.query.sorting import insertion_sort
from kdstore.space.base import Space
from kdstore.storage.layout import MAX_FANOUT

_MOST_K, _MOST_AXES, _LEAST_SHARE = (
    64,
    4,
    1 / 8,
)  # beyond these, and with a smaller share of the records chosen, the usual search is as quick
_PLACE_BITS = 10
_PLACES = 1 << _PLACE_BITS  # also the most rows in a leaf
_MOST_CELLS = 512  # a packet that has visited so many gives up
_INFINITE_KEY = 0x7F800000
_LEAST_BOUND = 1e-30  # a smaller float32 may have lost digits
_MARGIN = 1e-6  # far more than a float32 is rounded by


class Answers(Struct):
    """A row for each record, leaf by leaf."""

    ids: Int64s
    centres: Float64s
    is_sure: Bytes
    k: int
    distances: Float64s
    neighbors: Int64s
    has_points: bool
    points: Float64s


class Packet(Struct):
    """One thread's state."""

    own: Side  # its rows are in the order of the packets
    other: Side
    periods: Float64s
    columns: Float64s  # the measured coordinates of the own leaf's rows
    boxes: Float64s  # one for each packet, laid out as a cell's
    stack: Int64s
    # The packet in hand. All of these but the last two have 16 lanes in a row.
    k: int
    queries: Float64s
    best: Int32s
    bounds: Float32s  # no candidate at or above its lane's can matter
    count: int  # of candidates
    reduced: Float64s
    keys: Float32s
    ids: Int64s
    points: Float64s


def is_worth_trying(tree: Tree, k: int) -> bool:
    space = tree.layout.space
    is_plain = not (space.is_costly or space.splits_embedded) and space.measured_axes()[1] <= _MOST_AXES
    is_dense = tree.chosen >= _LEAST_SHARE * tree.count and tree.layout.leaf_capacity() <= _PLACES
    return is_plain and is_dense and k <= _MOST_K and not tree.cells["is_tiny"][0]


def new_packet(tree: Tree, k: int) -> Packet:
    reader, layout = tree.job.enter_context(tree.reader.another()), tree.layout
    rows, places = layout.leaf_capacity() + 2 * LANES, _PLACES + LANES
    packet = Packet(tree.side(reader), tree.side(reader), tree.periods, k=k)
    packet.set(stack=np.empty((reader.header.height + 1) * 2 * MAX_FANOUT, np.int64))
    if k:
        packet.set(columns=aligned(_MOST_AXES * _PLACES), boxes=np.empty(2 * layout.tree_dim * (rows // LANES + 1)))
        packet.set(queries=aligned(_MOST_AXES * LANES), best=aligned((k + 1) * LANES).view(np.int32))
        packet.set(bounds=aligned(LANES).view(np.float32), keys=aligned(places * LANES // 2).view(np.float32))
        packet.set(reduced=aligned((places + k) * LANES), ids=np.empty(places, np.int64))
        packet.set(points=np.empty(places * layout.dim))
    return packet


@compiled
def _arrange(space: Space, packet: Packet, start: int, stop: int, box: Float64s) -> None:
    """Put a box around some own rows. If they are more than a packet, sort them along its longest side."""
    own, (first, axes), width = packet.own, space.measured_axes(), space.dim + space.embedded
    rows, count = own.rows + start, stop - start
    for axis in range(first, first + axes):
        values, column = (
            coordinates_of(space, own.leaf) + axis * head_of(own.leaf).size,
            packet.columns + (axis - first) * _PLACES + start,
        )
        for i in range(count):
            column[i] = space.value_of(values[rows[i]], axis)
        box[axis], box[width + axis] = extent(column, column, count)
    if count > LANES:
        sort_rows(space, own, start, stop, box, longest_axis(box, width, first, axes))


@inlined
def _make_packets(space: Space, packet: Packet) -> None:
    count, box_size = packet.own.row_count, 2 * (space.dim + space.embedded)
    packets, span = (count + LANES - 1) // LANES, 1
    while span < packets:
        span *= 2
    while span:
        for first in range(0, packets, span):
            if span == 1 or first + span // 2 < packets:
                stop = min((first + span) * LANES, count)
                _arrange(space, packet, first * LANES, stop, packet.boxes + first * box_size)
        span //= 2


@inlined
def _bounds(packet: Packet) -> Lanes:
    return convert(load(packet.bounds), packet.queries)


@inlined
def _lanes_that_reach(space: Space, packet: Packet, box: Float64s) -> int:
    (first, axes), width, total = space.measured_axes(), space.dim + space.embedded, splat(0, box)
    for axis in range(axes):
        values = load(packet.queries + axis * LANES)
        total = space.accumulate(total, values - minimum(maximum(values, box[first + axis]), box[width + first + axis]))
    return int(bits(total < _bounds(packet)))


@inlined
def _radii(space: Space, packet: Packet) -> Lanes:
    return (root(_bounds(packet)) if space.sums_squares or space.embedded else _bounds(packet)) * (1 + _MARGIN)


@inlined
def _measure(space: Space, packet: Packet, side: Side, start: int, stop: int, with_points: bool) -> None:
    """Make candidates of those among some listed rows that matter to a lane."""
    (first, axes), stride, coordinates = (
        space.measured_axes(),
        head_of(side.leaf).size,
        coordinates_of(space, side.leaf),
    )
    queries, reduced, keys, bounds, count = (
        packet.queries,
        packet.reduced,
        packet.keys,
        load(packet.bounds),
        packet.count,
    )
    rows, side_ids, ids = side.rows, side.ids, packet.ids
    for i in range(start, stop):
        total, values = splat(0, queries), coordinates + rows[i]
        for axis in range(axes):
            value = space.value_of(values[(first + axis) * stride], first + axis)
            total = space.accumulate(total, load(queries + axis * LANES) - value)
        store(reduced + count * LANES, total)
        rough = convert(total, keys)
        store(keys + count * LANES, rough)
        ids[count] = side_ids[i]
        for axis in range(space.dim if with_points else 0):
            packet.points[count * space.dim + axis] = space.value_of(values[axis * stride], axis)
        count += bits(rough < bounds) != 0
    packet.count = count


@inlined
def _rank(packet: Packet, start: int) -> None:
    """Let the candidates from `start` on sink through each lane's best keys, two at a time."""
    keys, best, last = view(packet.keys, 0, np.int32), packet.best, packet.k * LANES
    store(keys + packet.count * LANES, splat(_INFINITE_KEY, keys))
    for place in range(start, packet.count, 2):
        one = load(keys + place * LANES) & -_PLACES | place
        other = load(keys + (place + 1) * LANES) & -_PLACES | place + 1
        one, other = minimum(one, other), maximum(one, other)
        below, further_below = splat(0, keys), splat(0, keys)
        for at in range(0, last + 1, LANES):
            held = load(best + at)
            store(best + at, minimum(minimum(held, maximum(below, one)), maximum(further_below, other)))
            below, further_below = held, below
    store(view(packet.bounds, 0, np.int32), load(best + last) & -_PLACES)


@compiled
def _take(space: Space, packet: Packet, side: Side, start: int, stop: int, with_points: bool, is_own: bool) -> None:
    before = packet.count
    _measure(space, packet, side, start, stop, with_points)
    for lane in range(stop - start if is_own else 0):
        packet.keys[lane * LANES + lane] = math.inf  # a record is not its own neighbour
    _rank(packet, before)


@inlined
def _gap_between(space: Space, one: Float64s, other: Float64s) -> float:
    (first, axes), width, total = space.measured_axes(), space.dim + space.embedded, 0.0
    for axis in range(first, first + axes):
        middle = (one[axis] + one[width + axis]) / 2
        total += space.greater(space.greater(other[axis] - middle, middle - other[width + axis]), 0.0)
    return total


@compiled
def _search(space: Space, packet: Packet, own_box: Float64s, depth: int, with_points: bool) -> bool:
    """Go through the cells on the stack, nearest first. Returns False if that is too much work."""
    other, stack, cells, (first, axes) = packet.other, packet.stack, packet.other.cells, space.measured_axes()
    near, width = packet.boxes, space.dim + space.embedded
    # The box around what the lanes reach of a leaf goes after the packets' own.
    near += 2 * width * ((packet.own.row_count + LANES - 1) // LANES)
    for _ in range(_MOST_CELLS):
        if depth == 0:
            return True
        index, depth = stack[depth - 1], depth - 1
        lanes = _lanes_that_reach(space, packet, other.box_of(index)) if cells[index].chosen else 0
        if lanes == 0:
            continue
        if cells[index].page == 0:
            left, right = index + 1, second_child(cells, index)
            is_left = _gap_between(space, own_box, other.box_of(left)) < _gap_between(
                space, own_box, other.box_of(right)
            )
            stack[depth + is_left], stack[depth + 1 - is_left], depth = left, right, depth + 2
            continue
        radii = where(mask_of(lanes), _radii(space, packet), -math.inf)
        for axis in range(axes):
            values = load(packet.queries + axis * LANES)
            near[first + axis], near[width + first + axis] = smallest(values - radii), largest(values + radii)
        other.take_up(cells[index])
        list_near(space, other, near, 0.0, packet.periods, first, axes)
        other.read_ids(other.ids)
        for start in range(0, other.row_count, 2 * LANES):
            if packet.count + 2 * LANES >= _PLACES:
                return False
            _take(space, packet, other, start, min(start + 2 * LANES, other.row_count), with_points, False)
    return False


@inlined
def _list_rest(packet: Packet, leaf: int) -> int:
    """Stack the cells that hold all records outside a leaf, with the smallest on top. Returns how many they are."""
    cells, index, depth = packet.own.cells, 0, 0
    while index != leaf:
        left, right = index + 1, second_child(cells, index)
        index, packet.stack[depth] = (left, right) if leaf < right else (right, left)
        depth += 1
    return depth


@compiled
def _write(space: Space, packet: Packet, answers: Answers, row: int, count: int) -> None:
    """Write the packet's sure answers."""
    k, best, reduced, known_ids, bounds = packet.k, packet.best, packet.reduced, packet.ids, _bounds(packet)
    found, greatest = reduced + (_PLACES + LANES) * LANES, splat(0, reduced)
    for at in range(k * LANES):
        best[at] &= _PLACES - 1
    for at in range(0, k * LANES, LANES):
        for lane in range(LANES):
            found[at + lane] = reduced[best[at + lane] * LANES + lane]
    for at in range(0, k * LANES, LANES):
        greatest = maximum(greatest, load(found + at))
    sure = bits(greatest < bounds * (1 - _MARGIN)) & bits(bounds > _LEAST_BOUND) & bits(bounds < math.inf)
    for axis in range(space.dim if space.wraps and not space.embedded else 0):
        if packet.periods[axis] < math.inf:
            values, radii = load(packet.queries + axis * LANES), _radii(space, packet)
            sure &= bits(values > radii) & bits(packet.periods[axis] - values > radii)
    space.to_distances(found, k * LANES)
    ordered = sure
    for at in range(LANES, k * LANES, LANES):
        ordered &= bits(load(found + (at - LANES)) < load(found + at))
    for lane in range(count):
        distances, ids = answers.distances + (row + lane) * k, answers.neighbors + (row + lane) * k
        answers.is_sure[row + lane] = sure >> lane & 1
        for j in range(k):
            distances[j], ids[j] = found[j * LANES + lane], known_ids[best[j * LANES + lane]]
        if (sure & ~ordered) >> lane & 1:
            insertion_sort(distances, ids, k, k)
        for j in range(k if answers.has_points else 0):
            slot = j
            while known_ids[best[slot * LANES + lane]] != ids[j]:
                slot = (slot + 1) % k
            for axis in range(space.dim):
                answers.points[((row + lane) * k + j) * space.dim + axis] = packet.points[
                    best[slot * LANES + lane] * space.dim + axis
                ]


@compiled
def _answer_packet(space: Space, packet: Packet, answers: Answers, leaf: int, number: int, row: int) -> None:
    own, start, box_size = packet.own, number * LANES, 2 * (space.dim + space.embedded)
    count, with_points, turn = min(LANES, own.row_count - start), answers.has_points != 0, 0
    for axis in range(space.measured_axes()[1]):
        column = packet.columns + axis * _PLACES + start
        store(packet.queries + axis * LANES, where(first_lanes(count), load(column), column[0]))
    for at in range(0, (packet.k + 1) * LANES, LANES):
        store(packet.best + at, splat(_INFINITE_KEY, packet.best))
    store(packet.bounds, splat(math.inf, packet.bounds))
    packet.count = 0
    while turn * LANES < 2 * own.row_count:
        first = (number ^ turn) * LANES  # which takes the nearer packets first
        if first < own.row_count and _lanes_that_reach(space, packet, packet.boxes + (number ^ turn) * box_size):
            _take(space, packet, own, first, min(first + LANES, own.row_count), with_points, turn == 0)
        turn += 1
    if _search(space, packet, packet.boxes + number * box_size, _list_rest(packet, leaf), with_points):
        _write(space, packet, answers, row + start, count)


@kernel
def answer_leaves(space: Space, packet: Packet, answers: Answers, start: int, stop: int, row: int) -> None:
    """Write the rows of the leaves among some cells, from `row` on. With a packet's k of 0, none gets an answer."""
    own = packet.own
    for index in range(start, stop):
        if own.cells[index].page and own.cells[index].chosen:
            own.take_up(own.cells[index])
            own.list_all()
            own.keep_chosen()
            if not (space.is_costly or space.splits_embedded) and packet.k:
                _make_packets(space, packet)
                own.read_ids(own.ids)
                for number in range((own.row_count + LANES - 1) // LANES):
                    _answer_packet(space, packet, answers, index, number, row)
            coordinates, stride = coordinates_of(space, own.leaf), head_of(own.leaf).size
            own.read_ids(answers.ids + row)
            for i in range(own.row_count):
                for axis in range(space.dim):
                    answers.centres[(row + i) * space.dim + axis] = space.value_of(
                        coordinates[axis * stride + own.rows[i]], axis
                    )
            row += own.row_count
