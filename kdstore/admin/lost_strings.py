"""Finds the string ids of records that salvage has recovered."""

import os
from contextlib import suppress

import numpy as np

from kdstore.admin.damaged_file import DamagedFile
from kdstore.errors import CorruptStoreError
from kdstore.inputs.ids import as_given_ids
from kdstore.lazy import computed_once
from kdstore.pages.reader import DamagedPageError
from kdstore.pages.rows import Rows
from kdstore.records import string_ids
from kdstore.results import Ints


class StringFinder:
    def __init__(self, file: DamagedFile) -> None:
        self._file, self._token = file, os.urandom(4).hex()
        self.lost = 0

    def strings_of(self, ids: Ints) -> Rows:
        """Return rows with these ids. A record whose string is lost in both tables gets a new one."""
        with suppress(DamagedPageError, CorruptStoreError):
            return string_ids.strings_of(self._file.reader, ids)
        known = self._survivors
        is_known = np.isin(ids, known.ids[known.ids.searchsorted(ids).clip(0, len(known) - 1)] if len(known) else ())
        lost = ids[~is_known]
        made = self._as_rows([f"lost-{self._token}-{each}" for each in lost.tolist()])
        made.ids, self.lost = lost, self.lost + len(lost)
        return Rows.join([known.take(known.ids.searchsorted(ids[is_known])), made])

    @computed_once
    def _survivors(self) -> Rows:
        """Return every string that is left anywhere in the file, by id."""
        rows = Rows.join([self._as_rows([]), *self._file.strings()])
        ids, firsts = np.unique(rows.ids, return_index=True)
        is_given_out = ids < (self._file.header.next_id if self._file.count is not None else np.inf)
        # A string that was deleted and inserted again belongs to its later record.
        rows = rows.take(firsts[is_given_out][::-1].copy())
        return rows.take(np.flatnonzero(string_ids.first_rows(rows) == np.arange(len(rows)))[::-1].copy())

    def _as_rows(self, texts: list[str]) -> Rows:
        rows = as_given_ids(texts, self._file.header.layout)[0]
        assert isinstance(rows, Rows)
        return rows
