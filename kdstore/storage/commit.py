"""One committed state of an environment. Its bytes hold still only while a pin or the write lock is held."""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from kdstore.errors import CorruptStoreError
from kdstore.lazy import computed_once
from kdstore.results import Ints
from kdstore.storage import btree, documents, keys, survey
from kdstore.storage.header import Header
from kdstore.storage.mapping import Mapping
from kdstore.storage.seal import Seal

_serials = itertools.count(1)


def new_serial() -> int:
    """Return a number that no other state in this process has. Page caches are keyed by it."""
    return next(_serials)


class Listing(NamedTuple):
    """What a store in memory has in place of LMDB's index. Its last key is the greatest there is, and has no value."""

    keys: Ints
    places: Ints  # the offset and the length of each key's value


class Commit:
    listing: Listing | None = None

    def __init__(self, mapping: Mapping, file_bytes: int, meta: survey.Meta, seal: Seal | None = None) -> None:
        self.mapping = mapping
        self.data = mapping.view[:file_bytes]
        self.meta = meta
        self.seal = seal
        self.txn_id = meta.txn_id
        self.serial = new_serial()
        self.free_list: Any = None  # what `pages.audit` has read of it
        self.is_ours = False  # a transaction of this process committed it, so no pages are staged in it

    @computed_once
    def header(self) -> Header:
        return self.read_header()

    def read_header(self) -> Header:
        survey.require_whole_file(self.data, self.meta)
        key, at, length = self.seek(keys.HEADER)
        content = self.unseal(keys.HEADER, key, at, length)
        # One wrong bit in a link can lead to an older header, whose own checksum is right.
        if self.seal is None:
            is_replaced = survey.is_free(self.data, self.meta, at // self.meta.page_size)
        else:
            is_replaced = zlib.crc32(self.data[at : at + length]) != self.seal.header
        if is_replaced:
            raise CorruptStoreError("LMDB's meta pages or index are damaged: they lead to a header that was replaced")
        return Header.unpack(content)

    def sizes(self) -> tuple[int, int]:
        """Return the bytes that the store takes, and how many of them are in use."""
        return len(self.data), min(len(self.data), (2 + self.meta.used_pages) * self.meta.page_size)

    def seek(self, key: int) -> tuple[int, int, int]:
        return btree.seek(self.data, len(self.data), self.meta.page_size, self.meta.root, key)

    def document(self, key: int) -> bytes:
        return self.unseal(key, *self.seek(key))

    def unseal(self, key: int, found: int, at: int, length: int) -> bytes:
        """Return the content of the document that a seek for `key` found."""
        if found != key or at < 0:
            raise CorruptStoreError(f"{keys.describe(key)} is damaged: it is missing")
        return documents.unseal(key, self.data[at : at + length])

    def staged_pages(self) -> Iterator[int]:
        """Yield the tree pages that a writer stored ahead of a commit that never came."""
        if self.is_ours:
            return
        key, at, _ = self.seek(self.header.next_page)
        while at >= 0 and self.header.next_page <= key <= keys.LAST_PAGE:
            yield key
            last = key
            key, at, _ = self.seek(key + 1)
            if key <= last:
                return
