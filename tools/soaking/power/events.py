"""What a record holds: changes to files and names, syncs, and the workload's notes on its calls."""

from typing import NamedTuple

# A folder maps each name to a file's bytes or to another folder.
Tree = dict[str, "bytes | Tree"]


class Write(NamedTuple):
    """Files and folders go by a number, like an inode's, since their names change."""

    node: int
    offset: int
    content: bytes


class Resize(NamedTuple):
    node: int
    size: int


class Link(NamedTuple):
    """One atomic change to a folder: a creation, a removal (None), or a rename, which is one of each."""

    node: int
    names: dict[str, int | None]
    makes_folder: bool = False


class Sync(NamedTuple):
    """An fsync or fdatasync. With `last_write_only`, it is the end of a write through an O_DSYNC descriptor."""

    node: int
    name: str
    last_write_only: bool = False


class Called(NamedTuple):
    name: str


class Acknowledged(NamedTuple):
    """The call has returned."""


class Progressed(NamedTuple):
    """So many writes of one thread's stream have returned, or have futures that are done."""

    stream: int
    length: int


class Killed(NamedTuple):
    """The call was made in a forked child, which was killed before it returned."""


class Observed(NamedTuple):
    """What a call left: the store's state, or None if there is no store, and the digest of the real files."""

    state: str | None
    files: str


Event = Write | Resize | Link | Sync | Called | Acknowledged | Progressed | Killed | Observed
