"""Shares out a store's `memory` among the things that a large write or a check holds.

A rewrite has two phases. The first holds input, sorted chunks and waiting commits. The second holds the records of
one subtree, new leaves and waiting commits. The shares of each phase come to less than the whole.
"""

import sys
from typing import NamedTuple

DEFAULT_MEMORY = "512MiB"
UNLIMITED = 2**62
# Bytes of pages for one call of a kernel: enough to hide the call's cost, and few enough to stay in the cache.
STEP_BYTES = 2 << 20
# What Python's objects take for one small batch of rows, beside the rows.
BATCH_OVERHEAD_BYTES = 500


class Share(NamedTuple):
    """A fraction of the budget, kept between two sizes in bytes."""

    fraction: float
    least: int = 0
    most: int = sys.maxsize

    def of(self, memory: int) -> int:
        return min(self.most, max(self.least, int(memory * self.fraction)))


# Pages that are read or made in one go. Old and new copies of them exist together.
STEP = Share(1 / 32, most=STEP_BYTES)
# One commit of a stream. A few wait for the disk at once, and tiny ones would spend their time syncing.
COMMIT = Share(1 / 32, least=128 << 10, most=8 << 20)
# One checked piece of a load's source. Checking makes several copies of it.
INPUT_PIECE = Share(1 / 16)
# The rows of a file that are read at once, or their payloads as Python's objects. Several forms of them exist together.
FILE_PIECE = Share(1 / 32, least=1 << 20, most=16 << 20)
# The pieces that a load holds while it finds out whether it can be made in place.
HELD_INPUT = Share(1 / 8)
# Records that are sorted by id together. They are joined, reordered and merged, and each of those makes a copy.
SORTED_CHUNK = Share(1 / 12)
# The records of a subtree that is built without spill files. Little else is held at that time.
SUBTREE = Share(0.8)
# How much of that a draft may rebuild in memory. It also holds their old and new pages, as LMDB then does.
REBUILD_FRACTION = 1 / 4
# Leaves that threads have made, and that wait to be stored.
NEW_LEAVES = Share(1 / 16)
# The ids that a deletion lists. The rest is for the pages that it changes.
LISTED_IDS = Share(1 / 2)
# What a question about the whole store notes for each record or cell. Any more goes to a file that has no name.
NOTES = Share(1 / 2)
# The leaves or the notes that such a question reads in one go, between which Ctrl-C is heard.
NOTES_STEP = Share(1 / 8, most=8 << 20)
# Pairs or neighbours that are found and wait to be given out.
FOUND = Share(1 / 4, most=128 << 20)
# Pages that `check` reads in one go. It writes nothing, so it can take more than a writer's step.
CHECK_STEP = Share(1 / 16, most=STEP_BYTES)

# A draft holds each changed page, LMDB a copy of it, and rebuilds add about as many again.
_COPIES_OF_A_PAGE = 3
# A row is checked, sorted, routed, merged into its block, read from its leaf and split.
_COPIES_OF_A_ROW = 6


def fits_in_place(memory: int, page_bytes: int, row_bytes: int) -> bool:
    """Return whether one draft can change so many bytes of pages for so many bytes of rows."""
    return _COPIES_OF_A_PAGE * page_bytes + _COPIES_OF_A_ROW * row_bytes <= memory
