"""Fetches a few records by id, and makes their `Batch`, without leaving compiled code."""

from dataclasses import fields
from typing import Annotated, Any

import numpy as np

from kdstore.jit import objects
from kdstore.jit.compiling import compiled, inlined
from kdstore.jit.gil import Gil, kernel_with_gil
from kdstore.jit.memory import copy, prefetch, view
from kdstore.jit.objects import NONE, Object, constant, drop, kept, set_in_list
from kdstore.jit.structs import Bytes, Int64s, Struct
from kdstore.pages.block import RUN_BYTES, find_row, read_block
from kdstore.pages.gather import values_of
from kdstore.pages.page import head_of
from kdstore.pages.pager import Pager, fetch_block
from kdstore.pages.rows import RowsView
from kdstore.records.payloads import REFERENCE_MARK
from kdstore.results import Batch
from kdstore.storage.layout import BIN_HEADER, BODY_AT, LABELS

_LABELS_PLACE = LABELS.place
# So many consecutive ids share a hint. In few dimensions a block holds several times as many.
HINTS, _IDS_A_HINT = 2**15, 32
_BATCH = constant("Batch", Batch)
_FIELDS = constant("batch_fields", tuple(field.name for field in fields(Batch)))


class BlockHint(Struct):
    """A verified block that held an id. It spares nearby ids the way through LMDB's index."""

    serial: int  # of the state
    page: Bytes
    first_id: int
    last_id: int


class FewRecords(RowsView):
    """Rows with a column of labels, and the ids that they are fetched for."""

    room: int
    asked: Int64s
    asked_count: int
    serial: int  # of the reader's state
    hints: Annotated[Any, BlockHint]
    dtype_object: Object
    point_bytes: int


@inlined
def _block_with(pager: Pager, records: FewRecords, record_id: int) -> BlockHint:
    hint: BlockHint = records.hints[record_id // _IDS_A_HINT & HINTS - 1]
    if hint.serial != records.serial or not hint.first_id <= record_id <= hint.last_id:
        hint.page, hint.last_id = fetch_block(pager, pager.tables[0], record_id)
        hint.serial, hint.first_id = records.serial, head_of(hint.page).first_id
    return hint


@kernel_with_gil
def fetch_records(gil: Gil, pager: Pager, records: FewRecords) -> None:
    """Read the wanted records, up to the first that is missing."""
    layout, records.count = pager.layout, 0
    # Ask for all the memory first, so that the waits overlap. A row is where its id says, unless ids have gaps.
    for i in range(records.asked_count):
        if records.asked[i] < 0:
            return
        hint = _block_with(pager, records, records.asked[i])
        row = min(records.asked[i] - hint.first_id, layout.page_bytes)
        prefetch(hint.page)
        prefetch(hint.page + (BODY_AT + RUN_BYTES + 2 * BIN_HEADER + row * layout.point_bytes))
    for i in range(records.asked_count):
        block = _block_with(pager, records, records.asked[i]).page
        row, after = find_row(layout, block, records.asked[i])
        if after == row:
            return
        view(values_of(records, _LABELS_PLACE), 0, np.int32)[i] = 0  # a block without labels writes none
        read_block(layout, block, row, after, records)


@inlined
def _fill_lists(records: FewRecords, labels: Object, payloads: Object, by_code: Object, last_code: int) -> bool:
    codes = view(values_of(records, _LABELS_PLACE), 0, np.int32)
    for i in range(records.count):
        payload = records.payloads + records.offsets[i]
        size = records.offsets[i + 1] - records.offsets[i] if records.has_payloads else 0
        if not 0 <= codes[i] <= last_code or (size > 0 and payload[0] == REFERENCE_MARK):
            return False
        set_in_list(labels, i, kept(objects.list_item(by_code, codes[i])))
        set_in_list(payloads, i, objects.new_bytes(payload, size) if size else kept(NONE()))
    return True


@compiled
def new_batch(records: FewRecords, ids: Object, dim: int, by_code: Object, label_count: int, heading: Object) -> Object:
    """Make a `Batch` whose payloads are still packed. Returns 0 if a label or a payload needs more reading."""
    batch, count = objects.new_instance(_BATCH(), 0), records.count
    points = objects.new_array(records.dtype_object, count, dim)
    labels, payloads, no_fields = objects.new_list(count), objects.new_list(count), objects.new_dict()
    last_code = min(label_count, objects.length_of(by_code) - 1)
    is_whole = min(batch, points, labels, payloads, no_fields) > 0
    is_whole = is_whole and _fill_lists(records, labels, payloads, by_code, last_code)
    if is_whole:
        copy(objects.data_of(points), records.points, count * records.point_bytes)
    for place, column in enumerate((points, kept(ids), labels, payloads, no_fields, kept(heading))):
        if is_whole:
            objects.set_attribute(batch, objects.tuple_item(_FIELDS(), place), column)
        drop(column)
    if not is_whole:
        drop(batch)
    return int(batch) if is_whole else 0
