"""What a kind of column does, beyond the pages that hold its values."""

from collections.abc import Callable, Iterable
from typing import Any

from kdstore.pages.reader import Reader
from kdstore.pages.writer import Writer
from kdstore.results import Array
from kdstore.storage.header import Header

# Turns a document's bytes into its content, or raises CorruptStoreError.
Unpack = Callable[[bytes], Any]
# Gives the content of the document under a key in a damaged file, or None if it is lost.
Recover = Callable[[int, Unpack], Any]


class ColumnKind:
    """Stores values as they are. A kind that keeps anything outside the pages overrides these methods.

    One that returns an array may return None instead, if no row has a value.
    """

    def encode(self, reader: Reader, writer: Writer, checked: Array, extra: Any) -> Array | None:
        """Return the values to store, given the results of the kind's check in `inputs`."""
        return checked

    def decode(self, reader: Reader, values: Array) -> list[Any]:
        """Return stored values as the caller gave them."""
        return list(values.tolist())

    def save(self, reader: Reader, writer: Writer) -> None:
        """Write what `encode` has left in `writer.new_values`."""

    def carry(self, source: Reader, values: Array, reader: Reader, writer: Writer) -> Array | None:
        """Return the source's values as a new generation stores them."""
        return values

    def salvage(self, recover: Recover, values: Array, reader: Reader, writer: Writer) -> Array | None:
        """Carry values over from a damaged file. Those that are lost become zero."""
        return values

    def documents(self, header: Header) -> Iterable[tuple[int, Unpack]]:
        """List the keys that the kind has stored, for `check` to read."""
        return ()

    def find_problem(self, header: Header, values: Array) -> str | None:
        """Say what is wrong with some stored value, if anything, as the end of a sentence about it."""
        return None
