"""Tests LMDB's own pages: for `check`, and before each commit, since LMDB trusts them and they have no checksums."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kdstore.errors import CorruptStoreError
from kdstore.pages import lmdb_walk as kernels
from kdstore.pages.lmdb_walk import EVERYTHING, MARK_FREE, NEAR_KEYS, WHOLE_INDEX
from kdstore.results import Ints
from kdstore.storage import documents
from kdstore.storage.commit import Commit
from kdstore.storage.seal import Seal

_NO_KEYS = np.empty(0, np.int64)
_MESSAGES = {
    kernels.DAMAGED_PAGE: "LMDB's page {} is damaged or missing",
    kernels.PAGE_IN_USE: "LMDB's page {} is used twice, is both used and free, or lies past the end",
    kernels.DISORDER: "LMDB's keys are out of order in its page {}",
    kernels.DAMAGED_FREE_LIST: "LMDB's list of free pages is damaged in its page {}",
}


class FreeList(NamedTuple):
    """What one commit lists as free."""

    bits: Ints  # one for each page
    seal: Seal  # as the commit's writer would have made it
    problems: list[str]
    is_trusted: bool


UNKNOWN = FreeList(_NO_KEYS, Seal(0, 0), [], is_trusted=False)


class _Walk:
    """One run of the kernel over a commit, and what it found."""

    def __init__(self, snapshot: Commit, scope: int, free: Ints, **given: Any) -> None:
        meta, data = snapshot.meta, snapshot.data
        scratch = np.zeros(kernels.SCRATCH_WORDS + len(free), np.int64)
        self.audit = audit = kernels.Audit(
            scope, snapshot.mapping.address, len(data), meta.page_size, meta.last_page, free=free, **given
        )
        trees = meta.free_root, meta.free_depth, meta.root, meta.depth
        at, length = kernels.audit_trees(audit, scratch, *trees, meta.txn_id)
        self.seal, self.problems = Seal(zlib.crc32(data[at : at + length]), audit.free_checksum), []
        for place in range(0, 2 * audit.problem_count, 2):
            self.problems.append(_MESSAGES[scratch.item(place)].format(scratch[place + 1]))
        if scope >= WHOLE_INDEX and not self.problems and (lost := meta.last_page - 1 - audit.counted_pages):
            self.problems.append(f"{lost} of LMDB's pages are neither in use nor listed as free")


def free_list(snapshot: Commit) -> FreeList:
    """Return the commit's free list, which is read once in each process."""
    if snapshot.free_list is None:
        snapshot.free_list = _read_free_list(snapshot)
    return snapshot.free_list  # type: ignore[no-any-return]


def make_seal(snapshot: Commit) -> Seal:
    return free_list(snapshot).seal


def audit_file(snapshot: Commit) -> tuple[Ints, list[str]]:
    """Test that each page of the file is used once or is free. Returns every stored key, sorted, and the problems."""
    if snapshot.listing is not None:
        return snapshot.listing.keys[:-1], []
    free, room = _read_free_list(snapshot), len(snapshot.data) // snapshot.meta.page_size
    while True:
        stored = np.empty(room, np.int64)
        walk = _Walk(snapshot, EVERYTHING, free.bits, values=stored, value_room=room)
        if (room := walk.audit.value_count) <= len(stored):
            return np.sort(stored[:room]), list(dict.fromkeys(free.problems + walk.problems))


def require_safe_to_change(snapshot: Commit, core_bytes: int, put: Sequence[Ints], deleted: Sequence[Ints]) -> None:
    """Refuse a commit of these keys if LMDB could crash in it, or overwrite a page that is in use.

    The seal vouches for the free list, so it is enough to test the index near the keys. In any doubt, all of it is.
    """
    changed = _sorted([*put, *deleted])
    keys: dict[str, Any] = {"changed": changed, "changed_count": len(changed), "core_bytes": core_bytes}
    if snapshot.seal is not None:
        if deleted:
            keys.update(deleted=(gone := _sorted(deleted)), deleted_count=len(gone))
        free, values = free_list(snapshot), np.empty((len(changed), 3), np.int64)
        walk = _Walk(snapshot, NEAR_KEYS, free.bits, **keys, values=values, value_room=values.size)
        is_sound = walk.seal == snapshot.seal == free.seal and not (walk.problems or walk.audit.has_doubt)
        if is_sound and (not (count := walk.audit.value_count) or _are_sound_documents(snapshot, values[:count])):
            return
    free = _read_free_list(snapshot)
    if problems := free.problems or _Walk(snapshot, WHOLE_INDEX, free.bits, **keys).problems:
        raise CorruptStoreError(f"{problems[0]}, so nothing was written: compact, restore or salvage the store")


def _read_free_list(snapshot: Commit) -> FreeList:
    bits = np.zeros(snapshot.meta.last_page // 64 + 1, np.int64)
    walk = _Walk(snapshot, MARK_FREE, bits)
    # Where the list is what is damaged, the pages that it names can still be read.
    is_trusted = not walk.problems and (snapshot.seal is None or snapshot.seal.free_list == walk.seal.free_list)
    return FreeList(bits, walk.seal, walk.problems, is_trusted)


def _are_sound_documents(snapshot: Commit, values: Ints) -> bool:
    try:
        for key, at, length in values.tolist():
            documents.unseal(key, snapshot.data[at : at + length])
    except CorruptStoreError:
        return False
    return True


def _sorted(parts: Sequence[Ints]) -> Ints:
    keys = np.concatenate(parts) if parts else _NO_KEYS
    keys.sort()
    return keys
