"""The key space of the one LMDB database.

A key is a signed 64-bit number, stored as 8 big-endian bytes after adding 2**63, so both orders agree.

    RECORDS + id    the record block whose range of ids ends at `id`
    HEADER          the header
    1, 2, ...       tree pages; a number is never used again
    LABEL_CHUNKS + i      the i-th chunk of the label dictionary
    PAYLOADS + i    a payload too large for its record block
"""

import numpy as np

from kdstore.results import Ints

MAX_ID = 2**63 - 1
RECORDS = -(2**63)
HEADER = 0
FIRST_PAGE = 1
LAST_PAGE = 2**40 - 1
LABEL_CHUNKS = 2**61
PAYLOADS = 2**62

_SIGN_BIT, _EIGHT_BYTES = np.array(RECORDS), np.dtype("V8")


def encode(key: int) -> bytes:
    return (key - RECORDS).to_bytes(8, "big")


def encode_all(keys: Ints) -> list[bytes]:
    encoded: list[bytes] = (keys ^ _SIGN_BIT).byteswap().view(_EIGHT_BYTES).tolist()
    return encoded


def describe(key: int) -> str:
    """Return what the key holds, in words for an error message."""
    if key < HEADER:
        return f"the record block at id {key - RECORDS}"
    if key == HEADER:
        return "the header"
    if key < LABEL_CHUNKS:
        return f"page {key}"
    if key < PAYLOADS:
        return f"label chunk {key - LABEL_CHUNKS}"
    return f"large payload {key - PAYLOADS}"
