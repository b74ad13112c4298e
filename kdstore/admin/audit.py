"""The part of `check` that tests LMDB's own pages, which have no checksums and which its writes trust."""

from array import array

import numpy as np

from kdstore.results import Ints
from kdstore.storage import btree, survey
from kdstore.storage.layout import LMDB_HEADER
from kdstore.storage.snapshot import Snapshot

_UPPER_AT = 14
_KEY_BYTES = btree.NODE_BYTES - btree.NODE_HEADER


def audit_file(snapshot: Snapshot, report: survey.OnDamage) -> Ints:
    """Each page of the file must be used once, or be free. Returns every stored key, sorted."""
    audit, meta = _Audit(snapshot), snapshot.meta
    stored = audit.claim_tree(meta.root)
    if (stored[1:] <= stored[:-1]).any():
        audit.problems.append("LMDB's keys are out of order")
    audit.claim_tree(meta.free_root)
    for page in survey.free_pages(snapshot.data, meta, audit.problems.append):
        audit.claim(page, 1)
    if not audit.problems and (lost := audit.is_claimed.count(0)):
        audit.problems.append(f"{lost} of LMDB's pages are neither in use nor listed as free")
    for problem in dict.fromkeys(audit.problems):
        report(problem)
    return np.sort(stored)


class _Audit:
    def __init__(self, snapshot: Snapshot) -> None:
        self._data, self._page_size = snapshot.data, snapshot.meta.page_size
        self.problems: list[str] = []
        self.is_claimed = bytearray(b"\1\1").ljust(snapshot.meta.last_page + 1, b"\0")

    def claim(self, first: int, count: int) -> None:
        if first >= 0 and self.is_claimed.count(0, first, first + count) == count:
            self.is_claimed[first : first + count] = b"\1" * count
        else:
            self.problems.append(f"LMDB's page {first} is used twice, is both used and free, or lies past the end")

    def claim_tree(self, root: int) -> Ints:
        """Returns its keys."""
        data, page_size, found = self._data, self._page_size, array("q")
        for page, nodes in survey.pages(data, page_size, root, self.problems.append):
            self.claim(page, 1)
            if not self._has_sound_nodes(page, nodes):
                self.problems.append(f"LMDB's page {page} is damaged")
            for key, at, length in survey.values_in(data, page_size, page, nodes, self.problems.append):
                found.append(key)
                if (home := at // page_size) != page:
                    count = survey.overflow_pages(data, page_size, home)
                    if count * page_size < LMDB_HEADER + length:
                        self.problems.append(f"LMDB's page {home} is damaged")
                    self.claim(home, count)
        return np.array(found)

    def _has_sound_nodes(self, page: int, nodes: list[int]) -> bool:
        """Reads need none of these fields."""
        words = np.frombuffer(self._data, np.uint16, self._page_size // 2, page * self._page_size)
        starts = np.array(nodes) % self._page_size // 2
        flags, key_bytes = words[starts + 2], words[starts + 3]
        is_leaf = btree.is_leaf(self._data, self._page_size, page)
        return bool(
            words[_UPPER_AT // 2] == 2 * starts.min()
            and (key_bytes[0 if is_leaf else 1 :] == _KEY_BYTES).all()
            and (flags <= is_leaf).all()
        )
