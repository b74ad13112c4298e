"""The pages that a write transaction has changed and not yet committed, sorted by key."""

from kdstore.kernels.jit import compiled, kernel
from kdstore.kernels.memory import Bytes, Int64s, Pointer, Struct, copy


class Overlay(Struct):
    size: int
    keys: Int64s
    slots: Int64s  # where in `pages` each key's page is
    pages: Bytes
    free: Int64s  # a stack of unused slots
    free_count: int


@compiled
def first_not_below(values: Pointer, count: int, value: int) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@compiled
def contains(values: Pointer, count: int, value: int) -> bool:
    at = first_not_below(values, count, value)
    return bool(at < count and values[at] == value)


@kernel
def admit(overlay: Overlay, page_bytes: int, keys: Int64s, pages: Bytes, order: Int64s, count: int) -> None:
    """Copy pages in, replacing those with the same keys. `order` sorts the keys, and there must be room."""
    added = 0
    for i in range(count):
        added += not contains(overlay.keys, overlay.size, keys[i])
    unmoved = overlay.size
    overlay.size += added
    # Merge from the back, so that each old key moves once.
    for rank in range(count - 1, -1, -1):
        key = keys[order[rank]]
        at = first_not_below(overlay.keys, unmoved, key)
        is_new = at == unmoved or overlay.keys[at] != key
        if added > 0:
            copy(overlay.keys + at + added, overlay.keys + at, unmoved - at)
            copy(overlay.slots + at + added, overlay.slots + at, unmoved - at)
        unmoved = at
        if is_new:
            added -= 1
            overlay.free_count -= 1
            overlay.keys[at + added] = key
            overlay.slots[at + added] = overlay.free[overlay.free_count]
        copy(overlay.pages + overlay.slots[at + added] * page_bytes, pages + order[rank] * page_bytes, page_bytes)


@kernel
def evict(overlay: Overlay, sorted_keys: Int64s, count: int) -> None:
    kept = first_not_below(overlay.keys, overlay.size, sorted_keys[0])
    dropped = 0
    for at in range(kept, overlay.size):
        key, slot = overlay.keys[at], overlay.slots[at]
        while dropped < count - 1 and sorted_keys[dropped] < key:
            dropped += 1
        if sorted_keys[dropped] == key:
            overlay.free[overlay.free_count] = slot
            overlay.free_count += 1
        else:
            overlay.keys[kept], overlay.slots[kept] = key, slot
            kept += 1
    overlay.size = kept
