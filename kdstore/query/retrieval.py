"""Reads that need more than the tree: filters, records by id, votes, and streams of records."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.errors import CorruptStoreError
from kdstore.pages.draft import Draft
from kdstore.pages.page import code_bit
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, absent_from, sorted_once
from kdstore.query import batch as search
from kdstore.query.batch import Regions
from kdstore.query.box_set import BoxSet
from kdstore.query.nearest import EXACT
from kdstore.query.search import Filter
from kdstore.records import labels, payloads, table
from kdstore.records.table import require_found
from kdstore.results import Array, Batch, Floats, Ints, Label, Neighbors
from kdstore.storage.layout import LABELS
from kdstore.tree import update, walk

_VOTES_AT_A_TIME = 2**19
_BOXES_AT_A_TIME = 1024
_BATCH_PAYLOAD_BYTES = 16 << 20
_BATCH_ROWS_WITH_PAYLOADS = 2**14


def narrow(
    reader: Reader,
    wanted: list[Label] | None,
    among: Ints | None,
    exclude: Ints | None,
    workers: int,
    labelled_only: bool = False,
) -> Filter:
    """The filter for a search. With `among`, the reader is turned to a tree of just those records, in RAM."""
    rule = Filter(label_bits=-1, after_distance=-1.0)
    if wanted is not None or labelled_only:
        is_wanted = np.full(reader.header.labels + 1, wanted is None)
        is_wanted[0] = False
        codes = labels.find_codes(reader, wanted or ())
        is_wanted[codes] = True
        bits = sum({code_bit(code) for code in codes}) if wanted is not None else ~1
        rule.set(is_active=True, wanted=is_wanted, wanted_count=len(is_wanted), label_bits=bits)
    if exclude is not None and len(exclude):
        rule.set(is_active=True, excluded=np.sort(exclude), excluded_count=len(exclude))
    if among is not None:
        rows, _ = table.look_up(reader, np.unique(among[among >= 0]), payloads=False)
        draft = Draft.in_memory(reader.environment, reader.snapshot, reader.header, reader.writer)
        update.build(reader.attach(reader.environment, reader.snapshot, draft), draft, rows, workers)
    return rule


def ids_in_boxes(reader: Reader, lower: Floats, upper: Floats, most: float = math.inf) -> Ints:
    """Return the ids that are in any of the boxes, sorted and each once. It stops once it has more than `most`."""
    hits = 0
    for start in range(0, len(lower), _BOXES_AT_A_TIME):
        some = slice(start, start + _BOXES_AT_A_TIME)
        hits += int(search.count_in(reader, Regions(lower[some], upper[some]), search.EVERYTHING, 1).sum())
        if hits > min(most, reader.header.count):
            break
    else:
        return sorted_once(search.list_in(reader, Regions(lower, upper), search.EVERYTHING, 1).ids)
    # Boxes that overlap would list a record many times over, whereas a walk meets it once.
    found, count = [], 0
    for rows in walk.rows_in_boxes(reader, BoxSet(lower, upper)):
        found.append(rows.ids)
        if (count := count + len(rows)) > most:
            break
    return np.sort(np.concatenate(found))


def get(reader: Reader, ids: Ints, with_payloads: bool, skip_missing: bool) -> Batch:
    if len(ids) and ids.min() < 0:
        require_found(ids, None if skip_missing else ids >= 0)
        ids = ids[ids >= 0]
    rows, found = table.look_up(reader, ids, payloads=with_payloads)
    require_found(ids, None if skip_missing else found)
    return _as_batch(reader, rows)


def batches_in_box(reader: Reader, lower: Floats, upper: Floats, rule: Filter, with_payloads: bool) -> Iterator[Batch]:
    for rows in walk.rows_in_boxes(reader, BoxSet(lower, upper)):
        if rule.wanted_count:
            rows = rows.take(np.flatnonzero(rule.wanted.take(rows.column(LABELS), mode="clip")))
        if rule.excluded_count:
            rows = rows.take(absent_from(rule.excluded, rows.ids))
        if not len(rows):
            continue
        if not (with_payloads and reader.header.has_payloads):
            yield _as_batch(reader, rows)
            continue
        for start in range(0, len(rows), _BATCH_ROWS_WITH_PAYLOADS):
            records = _records_of(reader, rows.ids[start : start + _BATCH_ROWS_WITH_PAYLOADS])
            for part in payloads.in_bounded_parts(records, _BATCH_PAYLOAD_BYTES):
                yield _as_batch(reader, part)


def classify(reader: Reader, queries: Floats, k: int, rule: Filter, by_distance: bool, workers: int) -> Array:
    """Each query's label; None for one without neighbours."""
    k, codes = max(1, min(k, reader.header.count)), np.empty(len(queries), np.int64)
    step = max(1, _VOTES_AT_A_TIME // k)
    for start in range(0, len(queries), step):
        voters = search.nearest(reader, queries[start : start + step], k, math.inf, EXACT, rule, workers)
        codes[start : start + step] = _vote(reader, voters, by_distance)
    winners, places = np.unique(codes, return_inverse=True)
    names = labels.decode(reader, winners)
    return np.array(names, np.int64 if all(type(name) is int for name in names) else object)[places]


def _vote(reader: Reader, neighbors: Neighbors, by_distance: bool) -> Array:
    """The winning label codes. Of tied labels, the one with the nearest record wins."""
    distances, ids = neighbors
    is_found = ids >= 0
    codes = np.zeros(ids.shape, np.int64)
    codes[is_found] = _records_of(reader, ids[is_found], with_payloads=False).column(LABELS)
    weights = is_found.astype(np.float64)
    if by_distance:
        # Records at the query itself outweigh all others. Scaling by the nearest keeps the sums finite.
        nearest = np.where(is_found[:, :1], distances[:, :1], 0)
        np.divide(nearest, distances, out=weights, where=distances > 0)
    ballots = np.arange(len(ids))[:, None] * (reader.header.labels + 1) + codes
    _, tallies = np.unique(ballots.ravel(), return_inverse=True)
    totals = np.bincount(tallies, weights.ravel())[tallies].reshape(ids.shape)
    return np.take_along_axis(codes, totals.argmax(axis=1)[:, None], axis=1)[:, 0]


def _records_of(reader: Reader, ids: Ints, with_payloads: bool = True) -> Rows:
    """For ids that the tree gave."""
    rows, found = table.look_up(reader, np.maximum(ids, 0), payloads=with_payloads)
    if found is not None:
        raise CorruptStoreError(f"id {ids[found.argmin()]} is in the tree but not in the record table")
    return rows


def _as_batch(reader: Reader, rows: Rows) -> Batch:
    names: list[Any] = labels.decode(reader, rows.columns[LABELS]) if LABELS in rows.columns else [None] * len(rows)
    return Batch(rows.points, rows.ids, names, payloads.decode(reader, rows))
