"""Tests LMDB's own pages: for `check`, and before each commit, since LMDB trusts them and they have no checksums."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kdstore.errors import CorruptStoreError
from kdstore.kernels import audit as kernels
from kdstore.kernels.audit import EVERYTHING, MARK_FREE, NEAR_KEYS, WHOLE_INDEX
from kdstore.results import Ints
from kdstore.storage import btree, documents
from kdstore.storage.seal import Seal
from kdstore.storage.snapshot import Snapshot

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

    def __init__(
        self,
        snapshot: Snapshot,
        scope: int,
        free: Ints,
        changed: Ints = _NO_KEYS,
        deleted: Ints = _NO_KEYS,
        room: int = 0,
    ) -> None:
        meta, problems = snapshot.meta, np.empty((kernels.MOST_PROBLEMS, 2), np.int64)
        self.values = np.empty(room, np.int64)
        audit = kernels.Audit(
            scope=scope,
            file=snapshot.mapping.address,
            file_bytes=len(snapshot.data),
            page_size=meta.page_size,
            last_page=meta.last_page,
            free=free,
            used=_no_pages(snapshot),
            changed=changed,
            changed_count=len(changed),
            deleted=deleted,
            deleted_count=len(deleted),
            path=np.empty(btree.MAX_DEPTH, kernels.Level.dtype),
            problems=problems,
            values=self.values,
            value_room=room,
        )
        at, length = kernels.audit_trees(audit, meta.free_root, meta.free_depth, meta.root, meta.depth, meta.txn_id)
        self.seal = Seal(zlib.crc32(snapshot.data[at : at + length]), audit.free_checksum)
        self.value_count, self.has_doubt = audit.value_count, audit.has_doubt
        self.problems = [_MESSAGES[kind].format(page) for kind, page in problems[: audit.problem_count].tolist()]
        if (
            scope in (WHOLE_INDEX, EVERYTHING)
            and not self.problems
            and (lost := meta.last_page - 1 - audit.counted_pages)
        ):
            self.problems.append(f"{lost} of LMDB's pages are neither in use nor listed as free")


def free_list(snapshot: Snapshot) -> FreeList:
    """Return the commit's free list, which is read once in each process."""
    if snapshot.free_list is None:
        snapshot.free_list = _read_free_list(snapshot)
    return snapshot.free_list  # type: ignore[no-any-return]


def make_seal(snapshot: Snapshot) -> Seal:
    return free_list(snapshot).seal


def audit_file(snapshot: Snapshot) -> tuple[Ints, list[str]]:
    """Test that each page of the file is used once or is free. Returns every stored key, sorted, and the problems."""
    free = _read_free_list(snapshot)
    walk = _Walk(snapshot, EVERYTHING, free.bits, room=len(snapshot.data) // snapshot.meta.page_size)
    if walk.value_count > len(walk.values):
        walk = _Walk(snapshot, EVERYTHING, free.bits, room=walk.value_count)
    return np.sort(walk.values[: walk.value_count]), list(dict.fromkeys(free.problems + walk.problems))


def require_safe_to_change(snapshot: Snapshot, put: Sequence[Ints], deleted: Sequence[Ints]) -> None:
    """Refuse a commit of these keys if LMDB could crash in it, or overwrite a page that is in use.

    The seal vouches for the free list, so it is enough to test the index near the keys. In any doubt, all of it is.
    """
    changed, gone = _sorted([*put, *deleted]), _sorted(deleted)
    if snapshot.seal is not None:
        walk = _Walk(snapshot, NEAR_KEYS, free_list(snapshot).bits, changed, gone, room=3 * len(changed))
        is_sealed = walk.seal == snapshot.seal == free_list(snapshot).seal
        if is_sealed and not (walk.problems or walk.has_doubt) and _are_sound_documents(snapshot, walk):
            return
    free = _read_free_list(snapshot)
    if problems := free.problems or _Walk(snapshot, WHOLE_INDEX, free.bits, changed).problems:
        raise CorruptStoreError(f"{problems[0]}, so nothing was written: compact, restore or salvage the store")


def _read_free_list(snapshot: Snapshot) -> FreeList:
    bits = _no_pages(snapshot)
    walk = _Walk(snapshot, MARK_FREE, bits)
    # Where the list is what is damaged, the pages that it names can still be read.
    is_trusted = not walk.problems and (snapshot.seal is None or snapshot.seal.free_list == walk.seal.free_list)
    return FreeList(bits, walk.seal, walk.problems, is_trusted)


def _are_sound_documents(snapshot: Snapshot, walk: _Walk) -> bool:
    try:
        for key, at, length in walk.values[: 3 * walk.value_count].reshape(-1, 3).tolist():
            documents.unseal(key, snapshot.data[at : at + length])
    except CorruptStoreError:
        return False
    return True


def _no_pages(snapshot: Snapshot) -> Ints:
    return np.zeros(snapshot.meta.last_page // 64 + 1, np.int64)


def _sorted(parts: Sequence[Ints]) -> Ints:
    if not parts:
        return _NO_KEYS
    keys = np.concatenate(parts)
    keys.sort()
    return keys
