"""The pages that a write transaction has changed and not yet committed, sorted by key."""

from typing import Annotated, Any

from kdstore.jit.compiling import compiled, kernel
from kdstore.jit.memory import copy
from kdstore.jit.structs import Bytes, Int64s, Pointer, Struct
from kdstore.pages.page import seal_page


class Place(Struct):
    page: Bytes


class Overlay(Struct):
    size: int
    keys: Int64s
    places: Annotated[Any, Place]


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


@compiled
def index_of(overlay: Overlay, key: int) -> int:
    """Return the key's place in the overlay, or -1 if it is not there."""
    at = first_not_below(overlay.keys, overlay.size, key)
    return at if at < overlay.size and overlay.keys[at] == key else -1


@kernel
def admit(overlay: Overlay, page_bytes: int, keys: Int64s, pages: Bytes, order: Int64s, count: int) -> bool:
    """Point keys at their new pages. `order` sorts the keys, and there must be room. Refuses a repeated key."""
    added = 0
    for rank in range(count):
        if rank > 0 and keys[order[rank]] == keys[order[rank - 1]]:
            return False
        added += index_of(overlay, keys[order[rank]]) < 0
    unmoved = overlay.size
    overlay.size += added
    # Merge from the back, so that each old key moves once.
    for rank in range(count - 1, -1, -1):
        key = keys[order[rank]]
        at = first_not_below(overlay.keys, unmoved, key)
        is_new = at == unmoved or overlay.keys[at] != key
        if added > 0:
            copy(overlay.keys + at + added, overlay.keys + at, unmoved - at)
            copy(overlay.places + at + added, overlay.places + at, unmoved - at)
        unmoved, added = at, added - is_new
        overlay.keys[at + added] = key
        overlay.places[at + added].page = pages + order[rank] * page_bytes
    return True


@kernel
def evict(overlay: Overlay, sorted_keys: Int64s, count: int) -> None:
    kept = first_not_below(overlay.keys, overlay.size, sorted_keys[0])
    dropped = 0
    for at in range(kept, overlay.size):
        while dropped < count - 1 and sorted_keys[dropped] < overlay.keys[at]:
            dropped += 1
        if sorted_keys[dropped] != overlay.keys[at]:
            overlay.keys[kept], overlay.places[kept] = overlay.keys[at], overlay.places[at]
            kept += 1
    overlay.size = kept


@kernel
def find_live(overlay: Overlay, page_bytes: int, keys: Int64s, pages: Bytes, count: int, rows: Int64s) -> int:
    """List those of some admitted pages that have been neither replaced nor evicted since."""
    live = 0
    for row in range(count):
        at, rows[live] = index_of(overlay, keys[row]), row
        live += at >= 0 and overlay.places[at].page == pages + row * page_bytes
    return live


@kernel
def seal_all(overlay: Overlay, page_bytes: int, core_bytes: int) -> None:
    for at in range(overlay.size):
        seal_page(overlay.places[at].page, page_bytes, core_bytes, overlay.keys[at])
