"""Describes a store from its header alone, without Numba."""

from typing import Any

import msgpack

from kdstore.storage import keys
from kdstore.storage.commit import Commit
from kdstore.storage.directory import Directory
from kdstore.storage.faults import translated
from kdstore.storage.header import FORMAT, LABEL_DICTIONARY, Header
from kdstore.storage.layout import LMDB_HEADER
from kdstore.storage.readers import Pin

_LEAST_GAIN_BYTES = 256 << 10


def describe(directory: Directory) -> dict[str, Any]:
    pin = Pin()
    try:
        environment, snapshot = directory.pin(pin)
        header, label_type = snapshot.header, _label_type(snapshot)
    finally:
        pin.clear()
    with translated(directory.path):
        readers = environment.handle.pinned()
    layout, (size, used) = header.layout, snapshot.sizes()
    gain = size - used + _spare_pages(header) * (layout.page_bytes + LMDB_HEADER)
    return {
        "path": directory.path,
        "format": FORMAT,
        "count": header.count,
        **{name: list(value) if isinstance(value, tuple) else value for name, value in layout.settings.items()},
        "id_type": layout.id_type,
        "fields": {field.name: field.type for field in layout.fields},
        "bounds": layout.space.to_given(header.corners).tolist() or None,
        "depth": header.height + 1 if header.count else 0,
        "next_id": header.next_id,
        "labels": header.labels,
        "label_type": label_type,
        "has_payloads": header.has_payloads,
        "page_bytes": layout.page_bytes,
        "leaf_pages": header.leaf_pages,
        "branch_pages": header.branch_pages,
        "record_pages": sum(header.blocks),
        "leaf_fill": round(header.count / max(1, header.leaf_pages * header.leaf_capacity), 3),
        "bytes": size,
        "bytes_used": used,
        "bytes_free": size - used,
        "commit": header.commit,
        "committed_at": header.committed_at,
        "lock_wait_seconds": directory.waits.total,
        "longest_lock_wait_seconds": directory.waits.longest,
        "readers": len(readers),
        "oldest_reader_lag": max(0, snapshot.txn_id - min(readers, default=snapshot.txn_id)),
        "should_compact": gain > max(_LEAST_GAIN_BYTES, size / 3),
    }


def _spare_pages(header: Header) -> float:
    """About how many pages a rewrite would save."""
    layout = header.layout
    leaves = header.count / layout.leaf_fill(header.columns, header.next_id - 1)
    # The size of payloads is unknown, so their blocks count as full.
    row_bytes = layout.point_bytes + layout.field_row.size + 14
    blocks = header.record_pages if header.has_payloads else header.count * row_bytes / layout.page_bytes
    return max(0, header.leaf_pages - leaves) + max(0, header.record_pages - blocks)


def _label_type(snapshot: Commit) -> str | None:
    if not snapshot.header.labels:
        return None
    return type(msgpack.unpackb(snapshot.document(keys.chunk_key(LABEL_DICTIONARY, 0)))[0]).__name__
