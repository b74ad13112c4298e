"""Writes a whole new generation from a stream of records: for large loads, compaction, backups and salvage."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from kdstore import budget
from kdstore.errors import CorruptStoreError, DuplicateIdError
from kdstore.interrupts import with_cleanup
from kdstore.pages.reader import Reader, take_reader
from kdstore.pages.rows import Rows, is_ascending, repeats_in
from kdstore.pages.spill import Spill
from kdstore.pages.stream import Stream
from kdstore.records import dictionary, payloads, string_ids, table
from kdstore.records.columns import KINDS
from kdstore.records.sorting import in_sorted_chunks
from kdstore.results import OnProgress, Progress, ignore_progress
from kdstore.storage import keys
from kdstore.storage.directory import Directory
from kdstore.storage.environment import Environment
from kdstore.storage.header import Header
from kdstore.storage.layout import Layout
from kdstore.tree.build import Builder
from kdstore.tree.embedding import for_tree
from kdstore.tree.outline import Outline, make_root

_SCANS_A_COMMIT = 4  # blocks grow as they become rows, so a scan reads less than a commit writes


class Target(NamedTuple):
    """The generation that is being written."""

    reader: Reader
    stream: Stream
    strings: Spill | None  # takes the string id of each record, in a store that has those


# Gives records whose columns and payloads are encoded for the new generation.
MakeRecords = Callable[[Target], Iterable[Rows]]


def rewrite(
    directory: Directory,
    old: Header,
    memory: int,
    records: MakeRecords,
    total: int | None = None,
    progress: OnProgress = ignore_progress,
    model: str | None = None,
    layout: Layout | None = None,
) -> int:
    """Replace the store, atomically, and return its new count. The caller holds its write lock."""
    header = Header(layout or old.layout, next_id=old.next_id, next_payload=old.next_payload, commit=old.commit)

    def write(stream: Stream) -> int:
        spill_in = stream.environment.spill_folder
        with (
            take_reader(header.layout).attach(stream.environment, stream.snapshot, stream) as reader,
            Spill(spill_in) if header.layout.has_string_ids else nullcontext() as strings,
        ):
            made = records(Target(reader, stream, strings))
            count, only_chunk = _write_table(reader, stream, made, spill_in, total, progress)
            if strings is not None:
                _write_strings(reader, stream, strings, spill_in)
            _write_tree(reader, stream, count, only_chunk, progress)
            dictionary.save_all(reader)
        stream.put_document(keys.HEADER, header.pack_for_commit())
        stream.flush()
        return count

    def fill(environment: Environment) -> int:
        stream = Stream(environment, header, memory)
        return with_cleanup(lambda: write(stream), stream.close)

    return directory.new_generation(header.layout, fill, model)


def copy(
    source: Reader, directory: Directory, memory: int, progress: OnProgress, replaced: Header | None = None
) -> None:
    """Make the source's state that of the store in `directory`, which may be its own."""
    old = source.header.copy()
    if replaced is not None:
        # Ids and numbers of commits that were given out after a backup must not be given out again.
        old.next_id, old.commit = max(old.next_id, replaced.next_id), max(old.commit, replaced.commit)
    model = None if directory.has_store() else source.environment.path
    rewrite(directory, old, memory, partial(carried_over, source), old.count, progress, model)


def carried_over(source: Reader, target: Target, choose: Callable[[Rows], Rows] = lambda rows: rows) -> Iterator[Rows]:
    """Yield the source's records. Only the labels, categories and large payloads that they still use go with them."""
    count, (new, stream, strings) = 0, target
    with source.another() as reader:
        for rows in table.scan(reader, stream.commit_bytes // _SCANS_A_COMMIT):
            count += len(rows)
            rows = choose(rows)
            old, rows.columns = rows.columns, {}
            for column, values in old.items():
                if (carried := KINDS[column.kind].carry(reader, values, new)) is not None:
                    rows.columns[new.layout.schema[column.place]] = carried
            for key, content in payloads.read_overflow(reader, rows, stream.commit_bytes):
                stream.put_document(key, content)
            if strings is not None:
                strings.write(string_ids.strings_of(reader, rows.ids))
            yield rows
    if count != source.header.count:
        raise CorruptStoreError(f"the record table has {count} records, but the tree has {source.header.count}")


def _write_table(
    reader: Reader, stream: Stream, records: Iterable[Rows], spill_in: str, total: int | None, progress: OnProgress
) -> tuple[int, list[Rows]]:
    """Write the record table. Returns the count, and the records themselves if they made one chunk."""
    taken = written = 0
    only_chunk = []

    def counted() -> Iterator[Rows]:
        nonlocal taken
        for rows in records:
            taken += len(rows)
            progress(Progress("records", taken, total))
            yield rows

    for rows in in_sorted_chunks(counted(), budget.SORTED_CHUNK.of(stream.memory), spill_in):
        if not is_ascending(rows.ids):
            raise _repeated(repeats_in(rows.ids)[0])
        if written:
            stream.flush()
        if (existing := table.put(reader, stream, rows)) is not None:
            raise _repeated(existing)
        only_chunk = [] if written else [rows]
        written += len(rows)
        del rows
    return written, only_chunk


def _write_strings(reader: Reader, stream: Stream, strings: Spill, spill_in: str) -> None:
    def hashed() -> Iterator[Rows]:
        for rows in in_sorted_chunks(strings, size, spill_in):
            if blocks[keys.STRING_TABLE.number]:
                stream.flush()
            table.put(reader, stream, rows, keys.STRING_TABLE)
            yield string_ids.hashed(rows)

    size, blocks = budget.SORTED_CHUNK.of(stream.memory), stream.header.blocks
    for rows in in_sorted_chunks(hashed(), size, spill_in):
        if blocks[keys.HASH_TABLE.number]:
            stream.flush()
        string_ids.add_hashed(reader, stream, rows)


def _write_tree(reader: Reader, stream: Stream, count: int, only_chunk: list[Rows], progress: OnProgress) -> None:
    done = 0

    def on_built(rows: int) -> None:
        nonlocal done
        done += rows
        progress(Progress("tree", done, count))

    def source() -> Iterator[Rows]:
        chunks = only_chunk or table.scan(reader, builder.step_bytes, payloads=False)
        return (for_tree(reader.layout, rows) for rows in chunks)

    if not only_chunk:
        stream.flush()
    on_built(0)
    builder = Builder(reader, stream, on_built)
    make_root(reader, stream, builder.build(source, count) if count else Outline.blank(reader.layout, 0))


def _repeated(record_id: int) -> DuplicateIdError:
    return DuplicateIdError(f"id {record_id} is repeated in the source, or is already in the store")
