"""Rows that wait on disk, in the store's own directory."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from kdstore.pages.rows import Rows
from kdstore.storage.faults import translated


class Spill:
    """A file of rows. It has no name, so it vanishes with the process, however that ends."""

    def __init__(self, directory: str) -> None:
        self.count = 0
        self._directory = directory
        with translated(directory):
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(OSError):  # what could not be flushed is not wanted
            self._file.close()

    def write(self, rows: Rows) -> None:
        if not len(rows):
            return
        if rows.offsets is not None:
            rows = Rows(rows.points, rows.ids, rows.columns, rows.offsets - rows.offsets[0], rows.payload_bytes())
        with translated(self._directory):
            pickle.dump(rows, self._file, protocol=5)
        self.count += len(rows)

    def __iter__(self) -> Iterator[Rows]:
        """Yield the rows as they were written, one pass at a time."""
        left = self.count
        with translated(self._directory):
            self._file.seek(0)
        while left:
            with translated(self._directory):
                rows = pickle.load(self._file)
            left -= len(rows)
            yield rows
