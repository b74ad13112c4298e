"""Sums up a store's records in a few characters, so that states are cheap to keep and compare."""

import hashlib
from typing import Any

import numpy as np

import kdstore


def state_of(view: Any) -> str:
    """Return the digest of every record in a 2-D store or snapshot. It reads both the tree and the record table."""
    return digest(view.get(np.sort(view.box([-np.inf] * 2, [np.inf] * 2))))


def digest(records: kdstore.Batch) -> str:
    content = records.points.tobytes() + repr((records.ids.tolist(), records.labels, records.payloads)).encode()
    return f"{len(records)} records, {hashlib.sha256(content).hexdigest()[:12]}"


def random_records(random: np.random.Generator, ids: Any, corner: float = 0, side: float = 1) -> kdstore.Batch:
    """Make labelled records in a square. One payload in 50 is large enough for LMDB's overflow pages."""
    ids = np.asarray(ids)
    payloads = [f"large {i} " * 400 if i % 50 == 0 else i for i in ids.tolist()]
    return kdstore.Batch(corner + side * random.random((len(ids), 2)), ids, (ids % 5).tolist(), payloads)


def insert(target: Any, records: kdstore.Batch) -> None:
    target.insert(records.points, records.ids, labels=records.labels, payloads=records.payloads)
