"""What a kind of column does, beyond the pages that hold its values."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from kdstore.pages.reader import Reader
from kdstore.records.dictionary import Recover
from kdstore.results import Array
from kdstore.storage.header import Header


class ColumnKind(ABC):
    """A `target` reads the state that is being written. In place of an array, None means that no row has a value."""

    @abstractmethod
    def encode(self, target: Reader, checked: Array, extra: Any) -> Array | None:
        """Return the values to store, given the results of the kind's check in `inputs`."""

    def kept_bits(self, target: Reader, extra: Any) -> Array:
        """Return the bytes of a value in which those bits are set that a change leaves as they are."""
        return np.zeros(1, np.uint8)

    @abstractmethod
    def carry(self, source: Reader, values: Array, target: Reader) -> Array | None:
        """Return the source's values as a new generation stores them."""

    @abstractmethod
    def salvage(self, recover: Recover, values: Array, target: Reader) -> tuple[Array | None, int]:
        """Carry values over from a damaged file. Also returns how many were lost."""

    @abstractmethod
    def find_problem(self, header: Header, values: Array) -> str | None:
        """Say what is wrong with some stored value, if anything, as the end of a sentence about it."""
