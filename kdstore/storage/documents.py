"""Checksummed values of any size: the header, label chunks and large payloads.

A document is the msgpack array `[checksum, content]`, where content is a `bin` that holds msgpack itself.
"""

import zlib

import msgpack

from kdstore.errors import CorruptStoreError
from kdstore.storage import keys


def seal(key: int, content: bytes) -> bytes:
    sealed: bytes = msgpack.packb([zlib.crc32(content, zlib.crc32(keys.encode(key))), content])
    return sealed


def unseal(key: int, stored: bytes | memoryview) -> bytes:
    try:
        _, content = msgpack.unpackb(stored, max_array_len=2, max_map_len=0)
        if isinstance(content, bytes) and seal(key, content) == bytes(stored):
            return content
    except (ValueError, TypeError, OverflowError):
        pass
    raise CorruptStoreError(f"{keys.describe(key)} is damaged: its checksum is wrong")
