"""A disk that keeps what POSIX promises and no more.

A file's data is durable only after that file's sync, and a name only after its folder's sync. Any of the other changes
may be lost, whatever their order, and a write may be torn between sectors.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from soaking.power.events import Event, Link, Resize, Sync, Tree, Write

ROOT = 0
SECTOR = 512
# These change through a memory map, which strace cannot see.
MAPPED_FILES = ("lock.mdb", "data.mdb-lock")

Change = Write | Resize | Link
# Given the unsynced changes in order, it returns for each one the parts that reach the disk.
Survival = Callable[[list[Change], np.random.Generator], list[list[Change]]]


def _sectors(write: Write) -> Iterator[Write]:
    end = write.offset + len(write.content)
    for start in range(write.offset // SECTOR * SECTOR, end, SECTOR):
        first = max(start, write.offset)
        yield Write(write.node, first, write.content[first - write.offset : start + SECTOR - write.offset])


def _torn(changes: list[Change], random: np.random.Generator) -> list[list[Change]]:
    share = random.uniform(0.3, 1)
    parts = (_sectors(change) if isinstance(change, Write) else [change] for change in changes)
    return [[part for part in some if random.random() < share] for some in parts]


def _without_data(changes: list[Change], random: np.random.Generator) -> list[list[Change]]:
    """A file grows but its new blocks stay zero, which is what an empty write at the end does here."""
    return [[Write(c.node, c.offset + len(c.content), b"") if isinstance(c, Write) else c] for c in changes]


def _all_but_one(changes: list[Change], random: np.random.Generator) -> list[list[Change]]:
    lost = random.integers(max(1, len(changes)))
    return [[] if place == lost else [change] for place, change in enumerate(changes)]


SURVIVALS: dict[str, Survival] = {
    "everything": lambda changes, random: [[change] for change in changes],
    "nothing": lambda changes, random: [[] for _ in changes],
    "only the newest change": lambda changes, random: [[c] if c is changes[-1] else [] for c in changes],
    "all but one change": _all_but_one,
    "a random half": lambda changes, random: [[change] if random.random() < 0.5 else [] for change in changes],
    "random sectors": _torn,
    "names and sizes, but no data": _without_data,
}


@dataclass
class _Logged:
    change: Change
    is_synced: bool = False


class Disk:
    def __init__(self) -> None:
        self._files: dict[int, bytearray] = defaultdict(bytearray)
        self._folders: dict[int, dict[str, int | None]] = {ROOT: {}}
        # The changes since each node's last full sync. An O_DSYNC write stays here to keep its place among them.
        self._log: list[_Logged] = []

    def apply(self, event: Event) -> None:
        if isinstance(event, Link) and event.makes_folder:
            self._folders.update({node: {} for node in event.names.values()})
        if isinstance(event, Change):
            self._log.append(_Logged(event))
        elif isinstance(event, Sync) and event.last_write_only:
            self._logged_for(event.node)[-1].is_synced = True
        elif isinstance(event, Sync):
            durable = self._folders if event.node in self._folders else self._files
            for logged in self._logged_for(event.node):
                _change(durable[event.node], logged.change)
            self._log = [logged for logged in self._log if logged.change.node != event.node]

    def image(self, survival: str, random: np.random.Generator) -> Tree:
        """Return the files that a power loss would leave now, if `survival` names what reaches the disk."""
        nodes = self._reachable()
        log = [logged for logged in self._log if logged.change.node in nodes]
        survivors = iter(SURVIVALS[survival]([logged.change for logged in log if not logged.is_synced], random))
        contents = {node: (self._folders if node in self._folders else self._files)[node].copy() for node in nodes}
        for logged in log:
            for change in [logged.change] if logged.is_synced else next(survivors):
                _change(contents[change.node], change)

        def tree(node: int) -> bytes | Tree:
            if node not in self._folders:
                return bytes(contents[node])
            return {name: tree(child) for name, child in contents[node].items() if child is not None}

        return tree(ROOT)

    def _logged_for(self, node: int) -> list[_Logged]:
        return [logged for logged in self._log if logged.change.node == node]

    def _reachable(self) -> set[int]:
        """Return the nodes that some image could hold."""
        found, pending = set(), [ROOT]
        while pending:
            if (node := pending.pop()) is not None and node not in found:
                found.add(node)
                if node in self._folders:
                    for names in (self._folders[node], *(logged.change.names for logged in self._logged_for(node))):
                        pending += names.values()
        return found


def _change(content: bytearray | dict[str, int | None], change: Change) -> None:
    if isinstance(change, Link):
        content.update(change.names)
    elif isinstance(change, Resize):
        content[change.size :] = bytes(max(0, change.size - len(content)))
    else:
        content.extend(bytes(max(0, change.offset - len(content))))
        content[change.offset : change.offset + len(change.content)] = change.content


def read_tree(folder: Path) -> Tree:
    return {path.name: read_tree(path) if path.is_dir() else path.read_bytes() for path in folder.iterdir()}


def write_tree(folder: Path, tree: Tree) -> None:
    folder.mkdir()
    for name, content in tree.items():
        if isinstance(content, dict):
            write_tree(folder / name, content)
        else:
            (folder / name).write_bytes(content)


def tree_digest(tree: Tree, sizes_only: tuple[str, ...] = ()) -> str:
    digest = hashlib.sha1()
    for name, content in sorted(tree.items()):
        digest.update(f"{name} {len(content)} ".encode())
        if name not in sizes_only:
            digest.update(tree_digest(content, sizes_only).encode() if isinstance(content, dict) else content)
    return digest.hexdigest()
