"""Makes a `where` filter into a program for `conditions`, or applies it to records in RAM."""

from array import array
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from kdstore.inputs.where import Where, as_where
from kdstore.pages.page import Entry
from kdstore.pages.pager import Pager
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows
from kdstore.query.conditions import IS_MISSING, test_page
from kdstore.records.fields import category_of
from kdstore.results import Array
from kdstore.storage.fields import FieldRow
from kdstore.storage.layout import Layout

_NO_CATEGORIES: Any = object()  # a number is refused as a category before any is looked up


def checked(reader: Reader, where: Any) -> Where:
    return as_where(where, reader.layout.field_row, partial(category_of, reader))


def program_of(where: Where) -> bytes | None:
    """Return None if every record passes."""
    words = [0, len(where)]
    for clause in where:
        if not clause:
            return None
        words.append(len(clause))
        for place, ranges in clause:
            words += (place, IS_MISSING if ranges is None else len(ranges))
            for ends in zip(*ranges or (), strict=True):
                words += ends
    words[0] = _kernel_address()
    return array("q", words).tobytes()


@lru_cache(maxsize=256)
def known_program(row: FieldRow, key: tuple[Any, ...]) -> bytes | None:
    """Return the program for a filter that has a key. Being on numbers, it is the same in every state."""
    return program_of(as_where(key[: len(key) // 2], row, lambda place: _NO_CATEGORIES))


def test_for(reader: Reader, where: Any) -> Callable[[Rows], Array]:
    """Return a function that tells for each of some records whether it passes."""
    return partial(_passes, reader.layout, [[]] if where is None else checked(reader, where))


def _passes(layout: Layout, where: Where, rows: Rows) -> Array:
    if not all(where):
        return np.ones(len(rows), bool)
    found, field_rows = np.zeros(len(rows), bool), rows.column(layout.field_column)
    for clause in where:
        left = ~found
        for (keys, present), term in zip(
            layout.field_row.unpack(field_rows, [t.place for t in clause]), clause, strict=True
        ):
            assert present is not None
            firsts, lasts = np.array(term.ranges or (), np.int64).reshape(-1, 2).T
            is_inside = firsts.searchsorted(keys, "right") > lasts.searchsorted(keys)
            left &= ~present if term.ranges is None else present & is_inside
        found |= left
    return found


@cache
def _kernel_address() -> int:
    words = np.empty(0, np.int64)
    return test_page.address(Pager(), Entry(), words, words, False)
