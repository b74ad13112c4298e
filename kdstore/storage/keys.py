"""The key space of the one LMDB database.

A key is a signed 64-bit number, stored as 8 big-endian bytes after adding 2**63, so both orders agree.

    RECORDS + id    the record block whose range of ids ends at `id`
    HEADER          the header
    1, 2, ...       tree pages; a number is never used again
    STRINGS + id    a block of the table that gives each id's string
    HASHES + hash   a block of the table that gives each string's id
    CHUNKS + 2**32 * d + i   the i-th chunk of dictionary d: that of the labels, or of a category
    PAYLOADS + i    a payload too large for its record block
"""

from typing import NamedTuple

import numpy as np

from kdstore.results import Ints

MAX_ID = 2**63 - 1
RECORDS = -(2**63)
HEADER = 0
FIRST_PAGE = 1
LAST_PAGE = 2**40 - 1
STRINGS = 2**59
HASHES = 2**60
CHUNKS = 2**61
PAYLOADS = 2**62

_CHUNKS_A_DICTIONARY = 2**32

_SIGN_BIT, _EIGHT_BYTES = np.array(RECORDS), np.dtype("V8")


class Table(NamedTuple):
    """Rows in the order of their ids, in blocks. A block is under the key of the last id in its range."""

    number: int
    name: str  # of a block
    first_key: int
    last_key: int  # that of the last block, whose range ends at MAX_ID

    def keys_of(self, last_ids: Ints) -> Ints:
        return np.minimum(last_ids, self.last_key - self.first_key) + self.first_key


RECORD_TABLE = Table(0, "record block", RECORDS, HEADER - 1)
STRING_TABLE = Table(1, "block of string ids", STRINGS, HASHES - 1)
HASH_TABLE = Table(2, "block of hashed string ids", HASHES, CHUNKS - 1)
TABLES = RECORD_TABLE, STRING_TABLE, HASH_TABLE


def chunk_key(dictionary: int, chunk: int) -> int:
    return CHUNKS + dictionary * _CHUNKS_A_DICTIONARY + chunk


def encode(key: int) -> bytes:
    return (key - RECORDS).to_bytes(8, "big")


def encode_all(keys: Ints) -> list[bytes]:
    encoded: list[bytes] = (keys ^ _SIGN_BIT).byteswap().view(_EIGHT_BYTES).tolist()
    return encoded


def describe(key: int) -> str:
    """Return what the key holds, in words for an error message."""
    for table in TABLES:
        if table.first_key <= key <= table.last_key:
            return f"the {table.name} at id {key - table.first_key}"
    if key == HEADER:
        return "the header"
    if key < CHUNKS:
        return f"page {key}"
    if key < PAYLOADS:
        dictionary, chunk = divmod(key - CHUNKS, _CHUNKS_A_DICTIONARY)
        return f"category chunk {chunk} of field {dictionary}" if dictionary else f"label chunk {chunk}"
    return f"large payload {key - PAYLOADS}"
