"""Payloads in rows. A large one overflows to a key of its own, and its row holds a reference to it."""

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import msgpack
import numpy as np

from kdstore.errors import CorruptStoreError
from kdstore.pages.reader import Reader
from kdstore.pages.rows import Rows, offsets_of
from kdstore.pages.writer import PageWriter
from kdstore.results import Array, Ints, Packed
from kdstore.storage import keys
from kdstore.storage.layout import INLINE_PAYLOAD_BYTES

# A reference is this byte, which begins no msgpack value, then the key and the payload's length.
REFERENCE_MARK = 0xC1
_REFERENCE = struct.Struct("<Bqi")
_REFERENCES = np.dtype([("mark", "u1"), ("key", "<i8"), ("size", "<i4")])


def attach(writer: PageWriter, rows: Rows, packed: Sequence[bytes]) -> None:
    """Give the rows these msgpack values, where an empty one is none."""
    if isinstance(packed, Packed) and np.diff(packed.offsets).max(initial=0) <= INLINE_PAYLOAD_BYTES:
        rows.offsets, rows.payloads = packed.offsets - packed.offsets[0], packed.joined
        return
    if max(map(len, packed), default=0) > INLINE_PAYLOAD_BYTES:
        packed = [stored_form(writer, value) for value in packed]
    rows.offsets = offsets_of(list(map(len, packed)))
    rows.payloads = np.frombuffer(b"".join(packed), np.uint8)


def packed_in(rows: Rows) -> list[bytes]:
    """Return each row's bytes as stored, references and all."""
    if rows.offsets is None:
        return [b""] * len(rows)
    data = rows.payload_bytes().tobytes()
    return [data[start:stop] for start, stop in pairwise((rows.offsets - rows.offsets[0]).tolist())]


def references(rows: Rows) -> tuple[Ints, Array]:
    """Return the rows whose payloads overflow, and the `key` and `size` of each."""
    if rows.offsets is None or rows.payloads is None:
        return np.empty(0, np.int64), np.empty(0, _REFERENCES)
    large = np.flatnonzero(rows.payload_sizes() == _REFERENCE.size)
    large = large[rows.payloads[rows.offsets[large]] == REFERENCE_MARK]
    return large, rows.payloads[rows.offsets[large, None] + np.arange(_REFERENCE.size)].view(_REFERENCES).ravel()


def decode(reader: Reader, rows: Rows) -> list[Any]:
    if rows.offsets is None:
        return [None] * len(rows)
    packed = packed_in(rows)
    large = [row for row, value in enumerate(packed) if len(value) == _REFERENCE.size and value[0] == REFERENCE_MARK]
    if large:
        for row, content in zip(large, reader.documents([_REFERENCE.unpack(packed[i])[1] for i in large]), strict=True):
            packed[row] = content
    return unpack(packed)


def unpack(packed: Sequence[bytes | None]) -> list[Any]:
    """Return the payloads that these msgpack values stand for. An empty one is None."""
    try:
        return [msgpack.unpackb(value, strict_map_key=False) if value else None for value in packed]
    except (ValueError, TypeError) as error:
        raise CorruptStoreError(f"a stored payload is not msgpack: {error}") from None


def drop_overflow(writer: PageWriter, rows: Rows) -> None:
    if rows.offsets is not None:
        writer.drop(np.sort(references(rows)[1]["key"]))


def in_bounded_parts(rows: Rows, size: int) -> Iterator[Rows]:
    """Yield parts whose large payloads come to about `size` bytes."""
    large, found = references(rows)
    cuts = large[np.flatnonzero(np.diff(np.cumsum(found["size"], dtype=np.int64) // size)) + 1]
    for start, stop in pairwise([0, *cuts.tolist(), len(rows)]):
        yield rows[start:stop]


def read_overflow(reader: Reader, rows: Rows, size: int) -> Iterator[tuple[int, bytes]]:
    """Yield the key and content of each large payload, holding about `size` bytes at a time."""
    for part in in_bounded_parts(rows, size) if rows.offsets is not None else ():
        if wanted := references(part)[1]["key"].tolist():
            yield from zip(wanted, reader.documents(wanted), strict=True)


def stored_form(writer: PageWriter, value: bytes) -> bytes:
    """Return the value itself, or a reference to where it has now been put."""
    if len(value) <= INLINE_PAYLOAD_BYTES:
        return value
    key = keys.PAYLOADS + writer.header.next_payload
    writer.header.next_payload += 1
    writer.put_document(key, value)
    return _REFERENCE.pack(REFERENCE_MARK, key, len(value))
