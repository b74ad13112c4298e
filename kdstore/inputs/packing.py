"""Serialises payloads, and refuses those past the limits before the work is done."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, cast

import msgpack
import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.inputs.arguments import show
from kdstore.results import Packed

MAX_PAYLOAD_BYTES = 16 << 20
# Lists and dicts within each other. Every release of msgpack can pack and unpack this many.
MAX_PAYLOAD_DEPTH = 500
TOO_DEEP = f"it is nested deeper than the limit of {MAX_PAYLOAD_DEPTH} lists and dicts"
# What a list of packed payloads needs for each, beside its bytes.
PYTHON_BYTES_A_PAYLOAD = 48

_MOST_PACKED_BYTES = MAX_PAYLOAD_BYTES + 6  # with the longest msgpack header
_TOO_LARGE = f"it takes more than the limit of {MAX_PAYLOAD_BYTES:,} bytes"
_MEASURED_TOGETHER = 256
_KINDS: dict[type, tuple[type, ...]] = {
    dict: (dict,),
    list: (list, tuple),
    str: (str, bytes, bytearray),
    memoryview: (memoryview,),
}


def pack_payloads(values: Sequence[Any], first_row: int, room: float = math.inf) -> Sequence[bytes]:
    """Return each as msgpack, and None as no bytes. It stops early, after the value that fills `room` bytes."""
    if isinstance(values, Packed):
        if (sizes := np.diff(values.offsets)).max(initial=0) > _MOST_PACKED_BYTES:
            raise InvalidInputError(f"payload in row {first_row + sizes.argmax()} cannot be stored: {_TOO_LARGE}")
        return cast(Packed, values[: max(1, int(values.offsets.searchsorted(values.offsets[0] + room)))])
    pack, packed, is_plain = msgpack.Packer(strict_types=True, buf_size=1024).pack, [], True
    for start in range(0, len(values), _MEASURED_TOGETHER):
        some = values[start : start + _MEASURED_TOGETHER]
        is_any_suspect = _excess(some) is not None
        for row, value in enumerate(some, first_row + start):
            try:
                if is_any_suspect and (excess := _excess([value])):
                    raise ValueError(excess)
                try:
                    data = b"" if value is None else pack(value)
                except TypeError:
                    # From here on there may be tuples, subclasses and NumPy's scalars, which need more care.
                    pack, is_plain = msgpack.Packer(default=_as_python, buf_size=1024).pack, False
                    data = pack(value)
                if len(data) > _MOST_PACKED_BYTES:
                    raise ValueError(_TOO_LARGE)
                if not is_plain and isinstance(value, (dict, list, tuple)):
                    msgpack.unpackb(data, strict_map_key=False)  # a tuple packs as a key, but cannot come back as one
            except (TypeError, ValueError, OverflowError, RecursionError, BufferError) as error:
                raise InvalidInputError(f"payload in row {row}, {show(value)}, cannot be stored: {error}") from None
            packed.append(data)
            if (room := room - len(data) - PYTHON_BYTES_A_PAYLOAD) <= 0:
                return packed
    return packed


def bytes_in(packed: Sequence[bytes]) -> int:
    """Return the memory that packed payloads take."""
    if isinstance(packed, Packed):
        return packed.joined.nbytes + packed.offsets.nbytes
    return sum(map(len, packed)) + PYTHON_BYTES_A_PAYLOAD * len(packed)


def _excess(values: Sequence[Any]) -> str | None:
    """Say which limit the values are sure to break together, if any.

    msgpack has no way to stop at a size, and lists that share their items can stand for terabytes. So this first
    counts a byte for each item and each character, a level at a time, for many values at once.
    """
    level, size = values, 0
    for _ in range(MAX_PAYLOAD_DEPTH + 1):
        types = frozenset(map(type, level))
        found = {kind: _of_types(level, some) if some != types else level for kind, some in _by_kind(types)}
        dicts, lists = found.get(dict, ()), found.get(list, ())
        size += sum(map(len, chain(dicts, lists, found.get(str, ()))))
        if memoryview in found:
            size += sum(view.nbytes for view in found[memoryview])
        if size > _MOST_PACKED_BYTES:
            return _TOO_LARGE
        if not (dicts or lists):
            return None
        level = list(chain.from_iterable(chain(lists, dicts, map(dict.values, dicts))))
    return TOO_DEEP


@lru_cache(maxsize=256)
def _by_kind(types: frozenset[type]) -> list[tuple[type, frozenset[type]]]:
    """Sort types into the kinds that have a length, and leave out the kinds that have none of them."""
    groups = {kind: frozenset(each for each in types if issubclass(each, bases)) for kind, bases in _KINDS.items()}
    return [(kind, group) for kind, group in groups.items() if group]


def _of_types(items: Sequence[Any], types: frozenset[type]) -> list[Any]:
    return [item for item in items if type(item) in types]


def _as_python(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return float(value) if isinstance(value, np.floating) else value.item()
    reason = "is outside 64 bits" if isinstance(value, int) else "has no msgpack form"
    raise TypeError(f"this {type(value).__name__} {reason}")
