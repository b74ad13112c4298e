"""Checksums for LMDB's own pages, which have none.

The writer of a commit leaves them in the reader table. That file is never synced, so a seal is only a short cut:
a commit that has none is checked the long way.
"""

import struct
import zlib
from typing import NamedTuple

_FIELDS = struct.Struct("<Iq")


class Seal(NamedTuple):
    header: int  # the CRC-32 of the header as stored
    free_list: int  # a checksum of the pages that LMDB lists as free

    def pack(self, meta: bytes) -> bytes:
        """Bind the seal to the meta page of its commit."""
        fields = _FIELDS.pack(*self)
        return fields + zlib.crc32(fields, zlib.crc32(meta)).to_bytes(4, "little")

    @staticmethod
    def unpack(stored: bytes, meta: bytes) -> "Seal | None":
        """Return the stored seal, unless it is damaged or belongs to another commit."""
        if len(stored) < _FIELDS.size:
            return None
        seal = Seal(*_FIELDS.unpack_from(stored))
        return seal if stored.startswith(seal.pack(meta)) else None
