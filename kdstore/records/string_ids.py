"""String ids. Inside, each record still has an int64 id, in order of first insertion. Two tables map it both ways.

Both hold the strings as payloads. The string table is by id. The hash table is by hash, and its "point" is the id.
"""

from collections.abc import Iterable

import numpy as np

from kdstore.errors import CorruptStoreError, DuplicateIdError, MissingIdError, StorageError
from kdstore.jit.structs import address_of
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows
from kdstore.pages.writer import PageWriter
from kdstore.records import table
from kdstore.records.strings import (
    ABSENT,
    SLOTS,
    find_all,
    find_firsts,
    find_objects,
    hash_all,
    make_objects,
    make_stored_objects,
)
from kdstore.results import Array, Ints
from kdstore.storage.keys import HASH_TABLE, STRING_TABLE

_FEW_IDS = 64  # are not worth sorting
_OBJECTS_A_CALL = 2**16  # the kernel that makes them holds the GIL


def hashes_of(strings: Rows) -> Ints:
    hash_all(strings.view(), hashes := np.empty(len(strings), np.int64))
    return hashes


def find(reader: Reader, strings: Rows) -> Ints:
    """Return each string's id, or -1 if the store lacks it."""
    return np.maximum(_find(reader, strings, hashes_of(strings))[0], ABSENT)


def resolve(reader: Reader, given: Ints | Rows) -> Ints:
    """Return the int64 ids of those that a caller gave. Absent strings and padding become -1."""
    return find(reader, given) | given.ids if isinstance(given, Rows) else given


def as_given(given: Ints | Rows) -> Array:
    """Return a caller's checked ids as results hold them."""
    if not isinstance(given, Rows):
        return given
    texts = as_objects(given)
    texts[given.ids < 0] = None
    return texts


def require_found(given: Ints | Rows, found: Array | None) -> None:
    if found is not None and not found.all():
        row = int(found.argmin())
        raise MissingIdError(f"id {as_given(given[row : row + 1]).item()!r} is not in the store")


def first_rows(strings: Rows) -> Ints:
    """Return, for each row, the first that has the same string."""
    hashes = hashes_of(strings)
    return _first_rows(strings, hashes, hashes.argsort())


def strings_of(reader: Reader, ids: Ints) -> Rows:
    """Return the strings of ids that the tree or the record table gave."""
    strings, found = table.look_up(reader, ids, table=STRING_TABLE)
    if found is not None:
        raise CorruptStoreError(f"record {ids[found.argmin()]} has no string id")
    return strings


def as_objects(strings: Rows) -> Array:
    texts, view = np.empty(len(strings), object), strings.view()
    for start in range(0, len(strings), _OBJECTS_A_CALL):
        make_objects(view, start, min(start + _OBJECTS_A_CALL, len(strings)), address_of(texts))
    return texts


def public(reader: Reader, ids: Ints) -> Array:
    """Return ids of any shape as callers get them. In a store of string ids, the padding -1 becomes None."""
    if not reader.layout.has_string_ids:
        return ids
    flat, texts = ids.ravel(), np.empty(ids.shape if ids.size <= _OBJECTS_A_CALL else 0, object)
    if len(flat) <= _FEW_IDS and find_objects(reader.pager, flat, len(flat), address_of(texts)):
        return texts
    if len(flat) <= _OBJECTS_A_CALL:
        places, count, _ = table.locate(reader, STRING_TABLE, flat)
        if count == len(flat) or count == np.count_nonzero(flat >= 0):
            make_stored_objects(reader.view_of_table(STRING_TABLE).layout, places, len(flat), address_of(texts))
            return texts
    if flat.min() >= 0:
        return as_objects(strings_of(reader, flat)).reshape(ids.shape)
    texts, is_found = np.empty(ids.shape, object), ids >= 0
    texts[is_found] = as_objects(strings_of(reader, ids[is_found]))
    return texts


def text_at(strings: Rows, row: int) -> str:
    return strings[row : row + 1].payload_bytes().tobytes().decode()


def add(reader: Reader, writer: PageWriter, strings: Rows) -> None:
    """Add strings that are new and distinct, whose rows have their records' ids, ascending."""
    table.put(reader, writer, strings, STRING_TABLE)
    add_hashed(reader, writer, hashed(strings))


def hashed(strings: Rows) -> Rows:
    """Return rows for the hash table, each in its hash's first slot."""
    return Rows(strings.ids.reshape(-1, 1), hashes_of(strings), {}, strings.offsets, strings.payloads)


def add_hashed(reader: Reader, writer: PageWriter, rows: Rows) -> None:
    """Put rows in the hash table, each in a free slot. A string that is repeated, or is there already, is refused."""
    rows = rows.sorted()
    order = np.arange(len(rows))
    ids = _find(reader, rows, rows.ids, order)[0] if reader.header.blocks[HASH_TABLE.number] else ABSENT
    is_crowded = np.append(False, rows.ids[1:] == rows.ids[:-1]) | (ids != ABSENT)
    if is_crowded.any():
        if (is_repeat := (ids >= 0) | (_first_rows(rows, rows.ids, order) != order)).any():
            text = text_at(rows, int(is_repeat.argmax()))
            raise DuplicateIdError(f"id {text!r} is repeated in the source, or is already in the store")
        rows = Rows(
            rows.points, _in_free_slots(reader, rows.ids, rows.ids[is_crowded]), {}, rows.offsets, rows.payloads
        )
    table.put(reader, writer, rows, HASH_TABLE)


def remove(reader: Reader, writer: PageWriter, sorted_ids: Ints) -> None:
    strings = strings_of(reader, sorted_ids)
    ids, slots = _find(reader, strings, hashes_of(strings))
    if (ids != sorted_ids).any():
        raise CorruptStoreError("the two tables of string ids differ")
    table.remove(reader, writer, Rows(strings.points, sorted_ids), STRING_TABLE)
    table.remove(reader, writer, Rows(ids.reshape(-1, 1), np.sort(slots)), HASH_TABLE)


def _find(reader: Reader, strings: Rows, hashes: Ints, order: Ints | None = None) -> tuple[Ints, Ints]:
    ids, slots, order = np.empty_like(hashes), np.empty_like(hashes), hashes.argsort() if order is None else order
    find_all(reader.pager, reader.view_of_table(HASH_TABLE), strings.view(), hashes, order, ids, slots)
    return ids, slots


def _first_rows(strings: Rows, hashes: Ints, order: Ints) -> Ints:
    find_firsts(strings.view(), hashes, order, firsts := np.empty_like(hashes), np.empty_like(hashes))
    return firsts


def _in_free_slots(reader: Reader, hashes: Ints, crowded: Iterable[int]) -> Ints:
    slots = hashes.copy()
    for first in set(crowded):
        start, stop = hashes.searchsorted([first, first + 1])
        free = np.flatnonzero(~table.contains(reader, np.arange(first, first + SLOTS - 1), HASH_TABLE))
        if len(free) < stop - start:
            raise StorageError(f"more than {SLOTS - 1} string ids have one hash")
        slots[start:stop] += free[: stop - start]
    return slots
