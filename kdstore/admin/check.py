"""Tests every invariant of docs/design.md, and goes on past damage to list every fault."""

from array import array
from collections.abc import Callable, Iterator

import numpy as np

from kdstore import budget
from kdstore.errors import CorruptStoreError
from kdstore.pages.audit import audit_file
from kdstore.pages.reader import DamagedPageError, Reader
from kdstore.pages.rows import Rows, absent_from, is_ascending, offsets_of, repeats_in
from kdstore.records import dictionary, payloads, string_ids, table
from kdstore.records.blocks import fingerprint
from kdstore.records.columns import KINDS
from kdstore.records.strings import SLOTS
from kdstore.results import Array, Fault, Ints, OnProgress, Progress
from kdstore.storage import keys
from kdstore.tree.balance import find_rebuilds
from kdstore.tree.outline import Outline, children_of, summarise_pages
from kdstore.tree.routing import route
from kdstore.tree.walk import pages_under, rows_of


def find_faults(reader: Reader, memory: int, progress: OnProgress) -> list[Fault]:
    # Afresh, since the file may have been damaged after this process first read it.
    reader.environment.require_uncut(reader.snapshot)
    reader.snapshot.read_header()
    with reader.snapshot.mapping.reading_ahead():
        return _Check(reader, budget.CHECK_STEP.of(memory), progress).run()


class _Check:
    def __init__(self, reader: Reader, step_bytes: int, progress: OnProgress) -> None:
        self._reader, self._header, self._step_bytes, self._progress = reader, reader.header, step_bytes, progress
        self._faults: list[Fault] = []
        self._reached = array("q", [keys.HEADER])

    def run(self) -> list[Fault]:
        stored, problems = audit_file(self._reader.snapshot)
        self._faults += [Fault(None, problem) for problem in problems]
        for key, unpack in dictionary.chunks_of(self._header):
            self._check_document(key, unpack)
        in_tree, in_table = self._check_tree(len(stored)), self._check_table(stored)
        if self._header.layout.has_string_ids:
            self._check_strings(stored)
        if not self._faults:
            # With damage, pages would seem lost and copies to differ only because they could not be read.
            self._check_accounts(stored)
            if in_tree != in_table:
                self._find_differences()
        return self._faults

    def _report(self, key: int | None, problem: str) -> None:
        page = key if key is not None and keys.FIRST_PAGE <= key <= keys.LAST_PAGE else None
        self._faults.append(Fault(page, problem if key is None else f"{keys.describe(key)}: {problem}"))

    def _check_document(self, key: int, decode: Callable[[bytes], object] = bytes) -> None:
        self._reached.append(key)
        try:
            decode(self._reader.documents([key])[0])
        except CorruptStoreError as error:
            self._report(None, str(error))

    def _check_tree(self, most_pages: int) -> int:
        """Test the tree, and return the fingerprint of its records."""
        reader, total, done = self._reader, 0, 0
        for pages in pages_under(reader, Outline.of_root(reader), self._step_bytes, keep=self._check_summaries):
            self._reached.extend(pages.entries["page"].tolist())
            if len(self._reached) > 2 * most_pages:
                self._report(None, "the tree reaches more pages than are stored")
                break
            if pages.entries["height"][0] > 0:
                self._check_balance(pages.entries)
                continue
            rows = rows_of(reader, pages.entries)
            self._check_homes(pages.entries, rows)
            total, done = total + self._fingerprint(rows), done + len(rows)
            self._progress(Progress("tree", done, self._header.count))
        return total % 2**64

    def _check_summaries(self, claimed: Outline) -> Array:
        """Compare pages with what their parents say of them. Returns which of them can be read on."""
        reader, real = self._reader, Outline(claimed.entries.copy(), claimed.boxes.copy())
        try:
            summarise_pages(reader.plain_space, reader.pager, real.entries, real.size, real.boxes)
        except DamagedPageError as error:
            if claimed.size == 1:
                self._report(claimed.entries["page"].item(), str(error))
                return np.zeros(1, bool)
            halves = claimed.part(0, claimed.size // 2), claimed.part(claimed.size // 2, claimed.size)
            return np.concatenate([self._check_summaries(half) for half in halves])
        is_root = claimed.entries["page"] == self._header.root
        summarised = reader.layout.schema[reader.layout_view.summarised]
        dim, size = reader.layout.tree_dim, reader.layout.tree_point_bytes
        differences = {
            "box": (real.boxes[:, :, :dim] != claimed.boxes[:, :, :dim]).any(axis=(1, 2)),
            "range of fields": (real.boxes.view(np.uint8) != claimed.boxes.view(np.uint8))[:, :, size:].any(
                axis=(1, 2)
            ),
            "count": real.entries["count"] != claimed.entries["count"],
            "least id": (real.entries["least_id"] != claimed.entries["least_id"]) & ~is_root,
            f"set of {summarised.name}s": (real.entries["code_bits"] != claimed.entries["code_bits"]) & ~is_root,
        }
        for what, differs in differences.items():
            for page in claimed.entries["page"][differs].tolist():
                self._report(page, f"its {what} differs from what is recorded above it")
        return ~differences["count"]  # type: ignore[no-any-return]

    def _check_balance(self, branches: Array) -> None:
        children, sizes = children_of(self._reader, branches)
        stops = np.zeros(children.size, np.int64)
        for page, start, size in zip(
            branches["page"].tolist(), offsets_of(sizes).tolist(), sizes.tolist(), strict=False
        ):
            find_rebuilds(self._reader.layout_view, children.entries[start:], size, False, stops[start:])
            if stops[start : start + size].any():
                self._report(page, "one of its splits is out of balance, or parts too few records")

    def _check_homes(self, leaves: Array, rows: Rows) -> None:
        """Test that each record is in the leaf that the splits lead to."""
        actual = leaves["page"].repeat(leaves["count"])
        try:
            found, reached = route(self._reader, rows.points, rows.ids)
        except DamagedPageError:
            self._report(actual.item(0), "a record here or in the next leaves belongs under a damaged page")
            return
        visits = found.visits[: len(reached)]
        ends = np.flatnonzero(reached["height"] == 0)
        ends = ends[visits["start"][ends].argsort()]
        homes = reached["page"][ends].repeat((visits["stop"] - visits["start"])[ends])
        actual = actual[found.order]
        for page in np.unique(actual[homes != actual]).tolist():
            self._report(page, "it holds a record that the splits send elsewhere")

    def _check_table(self, stored: Ints) -> int:
        """Test the record table, and return the fingerprint of its records."""
        header, total, done, last_id = self._header, 0, 0, -1
        for key, rows in self._readable_blocks(keys.RECORD_TABLE, stored):
            if len(rows):
                if rows.ids[0] <= last_id or not is_ascending(rows.ids) or int(rows.ids[-1]) >= header.next_id:
                    self._report(key, "ids here or in the next blocks repeat, or were never given out")
                for column, values in rows.columns.items():
                    if problem := KINDS[column.kind].find_problem(header, values):
                        self._report(key, f"a {column.name} here or in the next blocks {problem}")
                if not np.isfinite(rows.points).all():
                    self._report(key, "a point here or in the next blocks is not finite")
                for document in payloads.references(rows)[1]["key"].tolist():
                    self._check_document(document)
                total, done, last_id = total + self._fingerprint(rows), done + len(rows), rows.ids[-1]
            self._progress(Progress("records", done, header.count))
        if done != header.count and not self._faults:
            self._report(None, f"the record table has {done} records, but the tree has {header.count}")
        return total % 2**64

    def _check_strings(self, stored: Ints) -> None:
        """Test that both tables of string ids have one string for each record, and the same."""
        reader, count, is_readable = self._reader, self._header.count, not self._faults
        sums, counts = [0, 0], [0, 0]
        for side, which in enumerate((keys.STRING_TABLE, keys.HASH_TABLE)):
            for key, rows in self._readable_blocks(which, stored):
                hashes, ids = string_ids.hashes_of(rows), rows.points.ravel() if side else rows.ids
                sums[side] += int((hashes * (2 * ids + 1)).sum())
                counts[side] += len(rows)
                if side and (rows.ids & -SLOTS != hashes).any():
                    self._report(key, "a string here or in the next blocks is not where its hash says")
                elif side and is_readable and not self._faults and (string_ids.find(reader, rows) != ids).any():
                    self._report(key, "a string here or in the next blocks is there twice")
                elif is_readable and not side and not table.contains(reader, ids).all():
                    self._report(key, "a string here or in the next blocks has no record")
        if not self._faults and (counts != [count, count] or (sums[0] - sums[1]) % 2**64):
            self._report(None, "the tables of string ids do not give each record one and the same string")

    def _readable_blocks(self, which: keys.Table, stored: Ints) -> Iterator[tuple[int, Rows]]:
        most = max(1, self._step_bytes // self._reader.layout.page_bytes)
        last_id, step = -1 if self._header.blocks[which.number] else keys.MAX_ID, most
        while last_id < keys.MAX_ID:
            try:
                rows, last_id, read = table.read_blocks(self._reader, which, last_id + 1, step)
            except DamagedPageError as error:
                if step == 1:
                    self._report(which.first_key + last_id + 1, str(error))
                    later = stored[(stored > which.first_key + last_id) & (stored < which.last_key)]
                    last_id = int(later[0]) - which.first_key if len(later) else keys.MAX_ID
                step = max(1, step // 2)
                continue
            self._reached.extend(read.tolist())
            step = min(most, 2 * step)
            yield int(read[0]), rows

    def _check_accounts(self, stored: Ints) -> None:
        header, reached = self._header, np.sort(np.array(self._reached))
        for key in np.unique(repeats_in(reached)).tolist():
            self._report(key, "it is reached more than once")
        # Pages from `next_page` on are a writer's that has not committed, and the next writer clears them.
        stored = stored[(stored < header.next_page) | (stored > keys.LAST_PAGE)]
        for key in stored[absent_from(reached, stored)].tolist():
            self._report(key, "nothing leads to it")
        is_tree_page = (reached >= keys.FIRST_PAGE) & (reached <= keys.LAST_PAGE)
        if (reached[is_tree_page] >= header.next_page).any() or reached[-1] >= keys.PAYLOADS + header.next_payload:
            self._report(keys.HEADER, "it would give out a key that is in use")
        blocks = [int(((reached >= each.first_key) & (reached <= each.last_key)).sum()) for each in keys.TABLES]
        if (is_tree_page.sum(), blocks) != (header.leaf_pages + header.branch_pages, header.blocks):
            self._report(keys.HEADER, "its page counts are wrong")

    def _fingerprint(self, rows: Rows) -> int:
        coordinates = rows.points.astype(np.float64, copy=False).view(np.int64)
        return int(fingerprint(self._reader.layout_view, coordinates, rows.points.shape[1], rows.view()))

    def _find_differences(self) -> None:
        reader, before = self._reader, len(self._faults)
        for pages in pages_under(reader, Outline.of_root(reader), self._step_bytes):
            if pages.entries["height"][0] == 0:
                rows = rows_of(reader, pages.entries)
                differs = ~table.contains(reader, rows.ids)
                both = np.flatnonzero(~differs)
                stored = table.look_up(reader, rows.ids[both], payloads=False)[0]
                differs[both] = (stored.points != rows.points[both, : reader.layout.dim]).any(axis=1)
                differs[both] |= stored.columns_differ(rows.take(both))
                homes = pages.entries["page"].repeat(pages.entries["count"])
                for page, record_id in zip(homes[differs].tolist(), rows.ids[differs].tolist(), strict=True):
                    self._report(page, f"id {record_id} differs from the record table")
        if len(self._faults) == before:
            self._report(None, "the tree and the record table hold different records")
