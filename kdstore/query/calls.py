"""Kernels that make a whole single call: read its arguments, pin the commit, search, and make the result.

Each takes a `Call`, the address of the tuple of arguments, and the time until which the store's path is trusted. It
returns the answer; None if the general path must answer or name an error; or NotImplemented if it could not pin.
The search is another kernel, called as an object, so these are compiled once for all spaces.
"""

import math
from typing import Any

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.jit import objects
from kdstore.jit.atomics import set_if_zero, set_to_zero
from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.gil import NANOSECONDS_WITH_GIL
from kdstore.jit.memory import clear, copy, view
from kdstore.jit.objects import NONE, Object, constant, data_of, drop, kept, kernel_on_objects, to_python, tuple_item
from kdstore.jit.structs import Bytes, Float64s, Int64s, Struct
from kdstore.jit.system import nanoseconds
from kdstore.pages.page import code_bit
from kdstore.pages.reader import DamagedPageError
from kdstore.query.among import Among
from kdstore.query.bins import QueueFullError
from kdstore.query.few import FewRecords, new_batch
from kdstore.query.filter import Filter
from kdstore.query.plain import (
    FLOAT64,
    INT64,
    MOST_ITEMS,
    as_integer,
    as_real,
    may_be_label,
    new_ids,
    new_items,
    new_sorted_ids,
    read_point,
    read_points,
)
from kdstore.query.scope import USUAL_K
from kdstore.query.shortlist import EXACT, Request
from kdstore.query.sinks import Hits
from kdstore.results import Neighbors
from kdstore.space.base import GREATEST_COORDINATE, Space

PINNED = -1.0  # in place of a time: the caller holds a pin
BALL, BOX, POINT = range(3)
MOST_NEIGHBORS = 4 * USUAL_K  # in a small batch

_NEIGHBORS, _NOT_PINNED = constant("Neighbors", Neighbors), constant("NotImplemented", NotImplemented)
_TRUE = constant("True", True)
# The last two come from arguments that are too large, or that have no length.
_LEFT_TO_GENERAL_PATH = constant(
    "general_errors", (InvalidInputError, DamagedPageError, QueueFullError, OverflowError, TypeError)
)


class KnownState(Struct):
    """What calls know of the state that a reader is turned to. It keeps nothing of that state alive."""

    serial: int
    txn_id: int
    slot: int  # the address of a slot in the reader table, or 0 if kernels cannot pin
    next_txn_id: Int64s  # in the meta page that the next commit overwrites
    retired: Bytes
    labels: Object  # the environment's, by code
    label_codes: Object
    label_count: int  # how many of them the state has
    headings: Object  # those of a batch without payloads and with them
    wanted: Bytes  # by code, for the filter
    wanted_count: int  # those from here on are 0


class Call(Struct):
    """One kind of call, on one reader."""

    state: KnownState
    search: Object  # a kernel, bound to the structs and arrays that the call fills
    filter: Filter
    dim: int
    point: Float64s

    def run(self) -> Object:
        return _run(self.search)


class NearestCall(Call):
    """It also takes a small batch, whose points follow `point`, and searches for them one by one."""

    request: Request
    among: Among
    batch_room: int
    batch_size: int  # 0 for one point
    query: Int64s  # the search's `order`

    def run(self) -> Object:
        # A long batch is left to the general path, which lets other threads run and hears Ctrl-C.
        deadline = nanoseconds() + NANOSECONDS_WITH_GIL if self.batch_size > 1 else 0
        for query in range(max(1, self.batch_size)):
            self.query[0] = query
            if (query > 0 and nanoseconds() > deadline) or not _run(self.search):
                return 0
        return int(NONE())


class RegionCall(Call):
    shape: int  # BALL, BOX or POINT
    extent: Float64s  # the radius, or the upper corner
    is_float32: bool
    check: Object  # a kernel that refuses boxes which must be split, if the space has any
    hits: Hits


class GetCall(Call):
    records: FewRecords


@compiled
def _run(kernel: Object) -> Object:
    """Return None, or 0 if the kernel raised an error."""
    result = objects.call_object(kernel)
    drop(result)
    return int(NONE()) if result else 0


@compiled
def _search(call: Call, trusted_until: float) -> Object:
    """Like `_run`, under a pin. It gives NotImplemented wherever `Directory.pin` would have more to do than pin."""
    if trusted_until == PINNED:
        return call.run()
    state, outcome = call.state, _NOT_PINNED()
    slot = view(objects.memory_at(state.slot), 0, np.int64)
    if state.slot and nanoseconds() <= trusted_until * 1e9 and set_if_zero(slot, state.txn_id + 1):
        # Asked after pinning, so that a writer either sees the pin or has no use yet for these pages.
        if state.next_txn_id[0] < state.txn_id and not state.retired[0]:
            outcome = call.run()
        set_to_zero(slot)
    return int(outcome)


@compiled
def _want_labels(state: KnownState, filter: Filter, labels: Object) -> bool:
    """Set the filter to these labels. Returns False unless the state is known to have them all."""
    clear(state.wanted, state.wanted_count)
    state.wanted_count, filter.code_bits = 1, 0
    items, found = new_items(labels, MOST_ITEMS), 0
    count = objects.length_of(items) if items else -1
    while found < count and may_be_label(tuple_item(items, found)):
        known = objects.look_up(state.label_codes, tuple_item(items, found))
        code = objects.to_int(known) if known else 0
        if not 0 < code <= state.label_count:
            break
        state.wanted[code], state.wanted_count = True, max(state.wanted_count, code + 1)
        filter.code_bits |= code_bit(code)
        found += 1
    drop(items)
    filter.wanted, filter.wanted_count = state.wanted, state.wanted_count
    return bool(found == count)


@compiled
def _search_with_options(call: Call, given: Object, trusted_until: float) -> Object:
    """Like `_search`, for a call whose first arguments are a point, `workers`, `labels`, `exclude` and `where`."""
    filter, workers = call.filter, as_integer(tuple_item(given, 1))
    labels, exclude, where = tuple_item(given, 2), tuple_item(given, 3), tuple_item(given, 4)
    filter.code_bits, filter.wanted_count, filter.excluded_count = -1, 0, 0
    filter.has_where, filter.where = where != NONE(), view(objects.content_of(where), 0, np.int64)
    if filter.has_where and trusted_until != PINNED:
        return int(_NOT_PINNED())  # a caller who holds a pin has turned it into a program
    if (workers < 1 and workers != -1) or (labels != NONE() and not _want_labels(call.state, filter, labels)):
        return 0
    excluded = 0
    if exclude != NONE():
        excluded = new_sorted_ids(exclude)
        if not excluded:
            return 0
        filter.excluded, filter.excluded_count = view(data_of(excluded), 0, np.int64), objects.length_of(excluded)
    filter.tests_rows = filter.wanted_count + filter.excluded_count > 0
    filter.is_active = filter.tests_rows | filter.has_where
    outcome = 0 if objects.raised_error() else _search(call, trusted_until)
    drop(excluded)
    return outcome


@compiled
def _new_neighbors(distances: Float64s, ids: Int64s, rows: int, width: int) -> Object:
    neighbors = objects.new_instance(_NEIGHBORS(), 2)
    if neighbors:
        objects.set_in_tuple(neighbors, 0, objects.new_copy(FLOAT64(), distances, rows, width))
        objects.set_in_tuple(neighbors, 1, objects.new_copy(INT64(), ids, rows, width))
    return int(neighbors)


@compiled
def _reply(outcome: Object, answer: Object) -> Object:
    """Return what the kernel gives Python, from the outcome of its search and the answer, if it made one."""
    if objects.raised_error():
        drop(answer)
        if not objects.is_error_among(_LEFT_TO_GENERAL_PATH()):
            return 0
        objects.clear_error()
        return kept(NONE())
    return answer if answer else kept(outcome if outcome else NONE())


@inlined
def _read_request(call: NearestCall, given: Object) -> bool:
    request, max_checks = call.request, tuple_item(given, 7)
    request.k, request.max_distance = as_integer(tuple_item(given, 5)), as_real(tuple_item(given, 6))
    request.max_checks = EXACT if max_checks == NONE() else as_integer(max_checks)
    is_sound = 0 < request.k <= USUAL_K and request.k * call.batch_size <= MOST_NEIGHBORS and request.max_distance >= 0
    return is_sound and (max_checks == NONE() or request.max_checks > 0)


@kernel_on_objects
def nearest(arguments: tuple[NearestCall, Object, float]) -> Any:
    """Answer `(x, workers, labels, exclude, where, k, max_distance, max_checks, among)`."""
    call, given, trusted_until = arguments
    request, among, outcome, answer = call.request, 0, 0, 0
    is_one = read_point(tuple_item(given, 0), call.point, call.dim)
    call.batch_size = 0 if is_one else read_points(tuple_item(given, 0), call.point, call.dim, call.batch_room)
    if (is_one or call.batch_size > 0) and _read_request(call, given):
        # The leaf that `among` is gathered into has no labels or fields, and needs no budget.
        is_plain = tuple_item(given, 2) == tuple_item(given, 4) == NONE() and request.max_checks == EXACT
        if tuple_item(given, 8) != NONE() and is_plain:
            among = new_sorted_ids(tuple_item(given, 8))
        if among:
            call.among.ids, call.among.count = view(data_of(among), 0, np.int64), objects.length_of(among)
        if among or tuple_item(given, 8) == NONE():
            outcome = _search_with_options(call, given, trusted_until)
        drop(among)
    if outcome == NONE() and not is_one:
        answer = _new_neighbors(request.distances, request.ids, call.batch_size, request.k)
    elif outcome == NONE():
        count = request.k
        while count > 0 and request.ids[count - 1] < 0:
            count -= 1
        answer = _new_neighbors(request.distances, request.ids, count, 0)
    return to_python(_reply(outcome, answer))


@inlined
def _read_extent(call: RegionCall, extent: Object) -> bool:
    if call.shape == BALL:
        call.extent[0] = as_real(extent)
        return bool(0 <= call.extent[0] < math.inf)
    if call.shape == BOX:
        return read_point(extent, call.extent, call.dim)
    for axis in range(call.dim):
        if not abs(call.point[axis]) <= GREATEST_COORDINATE:
            return False
        if call.is_float32:
            call.point[axis] = np.float32(call.point[axis])
    copy(call.extent, call.point, call.dim)
    return True


@kernel_on_objects
def in_region(arguments: tuple[RegionCall, Object, float]) -> Any:
    """Answer `(x, workers, labels, exclude, where, radius)`, or the same with a box's corners first and last."""
    call, given, trusted_until = arguments
    hits, outcome, answer = call.hits, 0, 0
    is_read = read_point(tuple_item(given, 0), call.point, call.dim) and _read_extent(call, tuple_item(given, 5))
    if is_read and (call.check == 0 or _run(call.check)):
        outcome = _search_with_options(call, given, trusted_until)
    if outcome == NONE() and hits.room < 0:
        answer = objects.new_int(hits.counts[0])
    elif outcome == NONE() and hits.counts[0] <= hits.room:
        if call.shape == BALL:
            answer = _new_neighbors(hits.distances, hits.ids, hits.counts[0], 0)
        else:
            answer = objects.new_copy(INT64(), hits.ids, hits.counts[0], 0)
    return to_python(_reply(outcome, answer))


@kernel_on_objects
def require_plain_box(arguments: tuple[Space, Float64s, Float64s]) -> None:
    """Refuse a box that a space which wraps must split."""
    space, lower, upper = arguments
    if not space.is_plain_box(lower, upper):
        raise InvalidInputError("a box must be split")


@kernel_on_objects
def get(arguments: tuple[GetCall, Object, float]) -> Any:
    """Answer `(ids, payloads)` with a `Batch` whose payloads are still packed."""
    call, given, trusted_until = arguments
    records, state, outcome, answer = call.records, call.state, 0, 0
    ids = new_ids(tuple_item(given, 0), records.room)
    if ids:
        records.asked, records.asked_count = view(data_of(ids), 0, np.int64), objects.length_of(ids)
        records.serial, records.has_payloads = state.serial, tuple_item(given, 1) == _TRUE()
        outcome = _search(call, trusted_until)
    if outcome == NONE() and records.count == records.asked_count:
        heading = tuple_item(state.headings, records.has_payloads)
        answer = new_batch(records, ids, call.dim, state.labels, state.label_count, heading)
    drop(ids)
    return to_python(_reply(outcome, answer))
