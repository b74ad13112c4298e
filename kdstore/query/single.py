"""One query at a time, with as little Python as can be: at this size, overhead is most of the cost.

A reader keeps a kernel of `calls.py` ready for each kind of call that it has made, with the arrays that this needs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from kdstore.inputs.arguments import FEW_IDS, small_batch
from kdstore.inputs.ids import as_id_filter
from kdstore.inputs.where import as_key, has_iterator
from kdstore.jit.objects import kernel_on_objects
from kdstore.jit.simd import LANES
from kdstore.pages.reader import Reader, private_zeros
from kdstore.pages.rows import Rows
from kdstore.query import calls, where
from kdstore.query.among import Among, find_nearest_among
from kdstore.query.calls import BALL, BOX, PINNED, POINT, Call, GetCall, KnownState, NearestCall, RegionCall
from kdstore.query.few import HINTS, BlockHint, FewRecords, fetch_records
from kdstore.query.filter import Filter
from kdstore.query.in_region import balls, boxes
from kdstore.query.nearest import find_nearest
from kdstore.query.retrieval import heading_of
from kdstore.query.scope import FIRST, search_for
from kdstore.query.shortlist import Request
from kdstore.query.sinks import Hits
from kdstore.query.traversal import find_in_regions
from kdstore.records import string_ids
from kdstore.records.dictionary import Dictionary
from kdstore.results import Heading, Neighbors
from kdstore.storage.layout import INLINE_PAYLOAD_BYTES, LABELS

_MOST_HITS = 4096
# For each kind of call about a region: its shape, and whether it lists what it finds.
_REGIONS = {
    "within": (BALL, True),
    "count_within": (BALL, False),
    "box": (BOX, True),
    "count_box": (BOX, False),
    "find": (POINT, True),
}

Prepared = tuple[kernel_on_objects, Call, Callable[[], object]]  # the call's kernel, its struct, and its search


class Single:
    """A reader's single calls."""

    def __init__(self) -> None:
        self.state = KnownState(wanted=np.zeros(1, np.uint8))
        self.headings: tuple[Heading, ...] = ()
        self.calls: dict[str, tuple[Callable[[tuple[Call, int, float]], Any], Call]] = {}


def answer(reader: Reader, kind: str, arguments: tuple[Any, ...]) -> Any:
    """Make a call on a reader whose state is pinned. None means that the general path must answer."""
    if kind == "get":
        return None if reader.layout.fields or reader.layout.has_string_ids else _call(reader, kind, arguments)
    point, workers, labels, exclude, conditions, *rest = arguments
    key = None if conditions is None else as_key(conditions)
    # The general path might have to read an iterator again.
    if hasattr(exclude, "__next__") or (conditions is not None and key is None and has_iterator(conditions)):
        return None
    if key is not None:
        program = where.known_program(reader.layout.field_row, key)
    else:
        program = None if conditions is None else where.program_of(where.checked(reader, conditions))
    if not reader.layout.has_string_ids:
        return _call(reader, kind, (point, workers, labels, exclude, program, *rest))
    if exclude is not None:
        exclude = string_ids.resolve(reader, as_id_filter(exclude, reader.layout, "exclude"))
    found = _call(reader, kind, (point, workers, labels, exclude, program, *rest))
    if isinstance(found, Neighbors):
        return Neighbors(found.distances, string_ids.public(reader, found.ids))
    return string_ids.public(reader, found) if isinstance(found, np.ndarray) else found


def _call(reader: Reader, kind: str, arguments: tuple[Any, ...]) -> Any:
    single = reader.single = reader.single or Single()
    reader.aim()
    if single.state.serial != reader.serial or not (reader.ready or reader.layout.has_string_ids):
        _describe_state(reader, single.state)
        # Strings must be read under the pin of the search that found their ids.
        reader.ready = {} if reader.layout.has_string_ids else single.calls
    if kind not in single.calls:
        prepare = _prepare_get if kind == "get" else _prepare_region if kind in _REGIONS else _prepare_nearest
        kernel, call, search = prepare(reader, kind)
        call.set(state=single.state, dim=reader.layout.dim, search=_held(call, search))
        single.calls[kind] = kernel.unchecked(call, 0, PINNED), call
    function, call = single.calls[kind]
    return function((call, id(arguments), PINNED))


def _describe_state(reader: Reader, state: KnownState) -> None:
    environment, labels = reader.environment, Dictionary(reader)
    if labels.stored >= len(state.wanted):
        state.wanted = np.zeros(2 * labels.stored, np.uint8)
    state.labels, state.label_codes, state.label_count = id(labels.values), id(labels.codes), labels.stored
    reader.single.headings = heading_of(reader, False), heading_of(reader, True)
    state.serial, state.headings = reader.serial, id(reader.single.headings)
    if reader.writer is None:
        state.txn_id = txn_id = reader.committed.txn_id
        state.slot, state.next_txn_id, state.retired = environment.addresses_for_pinning(txn_id)


def _held(call: Call, value: object) -> int:
    """Return an object's address, and keep the object for as long as the call."""
    vars(call).setdefault("objects", []).append(value)
    return id(value)


def _prepare_nearest(reader: Reader, kind: str) -> Prepared:
    layout = reader.layout
    room = small_batch(layout) if kind == "nearest" else 0
    point = np.empty((max(1, room), layout.dim))
    request = Request(point, np.empty(calls.MOST_NEIGHBORS), np.empty(calls.MOST_NEIGHBORS, np.int64))
    call = NearestCall(point=point, filter=Filter(), request=request, among=Among(), batch_room=room)
    call.query = np.zeros(1, np.int64)
    shared = reader.gil, layout.space, search_for(reader), call.filter, request
    if kind == "nearest":
        return calls.nearest, call, find_nearest.bound(*shared, call.query, 0, 1)
    scratch = np.zeros(layout.page_bytes, np.uint8), np.empty(layout.dim, layout.dtype), np.empty(layout.tree_dim)
    return calls.nearest, call, find_nearest_among.bound(*shared, call.among, *scratch)


def _prepare_region(reader: Reader, kind: str) -> Prepared:
    layout, (shape, is_listed) = reader.layout, _REGIONS[kind]
    point, extent, room = np.empty(layout.dim), np.empty(layout.dim), _MOST_HITS * is_listed
    ids, distances = np.empty(room + LANES, np.int64), np.empty(room * (shape == BALL) + LANES)
    hits = Hits(room=room or -1, ids=ids, distances=distances, counts=np.empty(1, np.int64))
    call = RegionCall(point=point, filter=Filter(), shape=shape, extent=extent, hits=hits)
    call.is_float32 = layout.dtype == np.float32
    if shape != BALL and layout.space.wraps:
        call.check = _held(call, calls.require_plain_box.bound(layout.space, point, extent))
    space, regions = (layout.space, balls) if shape == BALL else (reader.plain_space, boxes)
    shared = reader.gil, space, search_for(reader), call.filter
    return calls.in_region, call, find_in_regions.bound(*shared, regions(point, extent).new(), hits, FIRST, 0, 1)


def _prepare_get(reader: Reader, kind: str) -> Prepared:
    layout = reader.layout
    rows = Rows.blank(FEW_IDS, layout.dim, layout.dtype, [LABELS], FEW_IDS * INLINE_PAYLOAD_BYTES)
    call = GetCall(records=rows.view(kind=FewRecords))
    call.records.set(room=FEW_IDS, dtype_object=_held(call, layout.dtype), point_bytes=layout.point_bytes)
    call.records.hints = private_zeros(HINTS, BlockHint.dtype)
    return calls.get, call, fetch_records.bound(reader.gil, reader.pager, call.records)
