"""The label dictionary. Pages hold a label's code: its place, from 1, in a list that only grows."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import msgpack
import numpy as np

from kdstore.errors import CorruptStoreError, InvalidInputError
from kdstore.pages.reader import Reader
from kdstore.pages.writer import Writer
from kdstore.records.column_kind import ColumnKind, Recover, Unpack
from kdstore.results import Array, Label
from kdstore.storage import keys
from kdstore.storage.header import Header
from kdstore.storage.layout import LABELS

MAX_LABELS = 2**20
CHUNK_LABELS = 256


class Labels(ColumnKind):
    def encode(self, reader: Reader, writer: Writer, checked: Array, extra: tuple[list[Label], int]) -> Array | None:
        return _add(reader, writer, *extra).take(checked) if extra[0] and len(checked) else None

    def decode(self, reader: Reader, values: Array) -> list[Label | None]:
        return decode(reader, values)

    def save(self, reader: Reader, writer: Writer) -> None:
        stored = _load(reader)
        first_chunk = stored // CHUNK_LABELS
        labels = [*reader.environment.labels[1 + first_chunk * CHUNK_LABELS : 1 + stored], *_drafted(reader)]
        for chunk, start in enumerate(range(0, len(labels), CHUNK_LABELS), first_chunk):
            writer.put_document(keys.LABEL_CHUNKS + chunk, msgpack.packb(labels[start : start + CHUNK_LABELS]))

    def carry(self, source: Reader, values: Array, reader: Reader, writer: Writer) -> Array | None:
        codes, places = np.unique(values, return_inverse=True)
        return _recode(reader, writer, decode(source, codes), places)

    def salvage(self, recover: Recover, values: Array, reader: Reader, writer: Writer) -> Array | None:
        def label_of(code: int) -> Label | None:
            chunk, place = divmod(code - 1, CHUNK_LABELS)
            stored = recover(keys.LABEL_CHUNKS + chunk, _unpack_chunk) or []
            return stored[place] if place < len(stored) else None

        codes, places = np.unique(values, return_inverse=True)
        return _recode(reader, writer, [label_of(code) if code > 0 else None for code in codes.tolist()], places)

    def documents(self, header: Header) -> Iterator[tuple[int, Unpack]]:
        for chunk, before in enumerate(range(0, min(header.labels, MAX_LABELS), CHUNK_LABELS)):
            yield keys.LABEL_CHUNKS + chunk, partial(_unpack_chunk, at_least=min(CHUNK_LABELS, header.labels - before))

    def find_problem(self, header: Header, values: Array) -> str | None:
        return "is not in the dictionary" if values.min() < 0 or values.max() > header.labels else None


def decode(reader: Reader, codes: Array) -> list[Label | None]:
    # For a few codes, `argmax` is many times quicker than `max`.
    least, greatest = (codes.item(codes.argmin()), codes.item(codes.argmax())) if len(codes) else (0, 0)
    if least < 0 or greatest > reader.header.labels:
        raise CorruptStoreError("a stored record has a label that is not in the dictionary")
    stored, labels = _load(reader), reader.environment.labels
    if greatest <= stored:
        return [labels[code] for code in codes.tolist()]
    least = int(codes[codes > stored].min())
    drafted = _drafted_between(reader, least, greatest)
    return [labels[code] if code <= stored else drafted[code - least] for code in codes.tolist()]


def find_codes(reader: Reader, labels: Iterable[Label]) -> list[int]:
    """Return the codes of those labels that the store has. One of the wrong type is refused."""
    found = []
    for row, label in enumerate(labels):
        _require_type(reader, label, row)
        found.append(_code_of(reader, label))
    return [code for code in found if code]


def count_stored(reader: Reader) -> int:
    """Return how many labels the reader's state has, without those that its transaction has added."""
    return reader.header.labels - len(_drafted(reader))


def _add(reader: Reader, writer: Writer, distinct: list[Label], row: int = 0) -> Array:
    """Return the codes for None and for each label, and add new labels to the dictionary.

    The labels are of one type. If it is not the store's, the error names `row` as that of the first.
    """
    _require_type(reader, distinct[0], row)
    codes = [_code_of(reader, label) for label in distinct]
    if writer.header.labels + codes.count(0) > MAX_LABELS:
        raise InvalidInputError(
            f"a store holds at most {MAX_LABELS:,} distinct labels: keep values like these in payloads"
        )
    for index, code in enumerate(codes):
        if not code:
            writer.header.labels += 1
            codes[index] = writer.new_values.setdefault(LABELS, {})[distinct[index]] = writer.header.labels
    return np.array([0, *codes], LABELS.dtype)


def _recode(reader: Reader, writer: Writer, labels: list[Label | None], places: Array) -> Array | None:
    """Return the writer's code for the label at each place."""
    if not (distinct := [label for label in dict.fromkeys(labels) if label is not None]):
        return None
    code_of = dict(zip([None, *distinct], _add(reader, writer, distinct).tolist(), strict=True))
    return np.array([code_of[label] for label in labels], LABELS.dtype).take(places)


def _drafted(reader: Reader) -> dict[Label, int]:
    return {} if reader.writer is None else reader.writer.new_values.get(LABELS, {})


def _drafted_between(reader: Reader, least: int, greatest: int) -> list[Label]:
    """Return the drafted labels with these codes and those between. A dict must be walked, from its nearer end."""
    drafted, total = _drafted(reader), reader.header.labels
    before, after, count = least - 1 - (total - len(drafted)), total - greatest, greatest + 1 - least
    if before <= after:
        return list(islice(drafted, before, before + count))
    return list(islice(reversed(drafted), after, after + count))[::-1]


def _load(reader: Reader) -> int:
    """See that the environment has all stored labels of the reader's state, and return their number."""
    stored = count_stored(reader)
    if len(reader.environment.labels) <= stored:
        _read_up_to(reader, stored)
    return stored


def _code_of(reader: Reader, label: Label) -> int:
    """Return the label's code, or 0 if it has none. The labels must be loaded."""
    code = reader.environment.label_codes.get(label, 0)
    # The environment may know later states, in which the draft's codes went to other labels.
    return code if 0 < code <= count_stored(reader) else _drafted(reader).get(label, 0)


def _require_type(reader: Reader, label: Label, row: int) -> None:
    if reader.header.labels:
        kind = type(reader.environment.labels[1] if _load(reader) else next(iter(_drafted(reader))))
        if type(label) is not kind:
            raise InvalidInputError(f"label in row {row} is {label!r}: this store's labels are {kind.__name__}")


def _read_up_to(reader: Reader, count: int) -> None:
    """Read more of the dictionary. Other threads may be doing the same, so each step can be repeated."""
    labels, codes = reader.environment.labels, reader.environment.label_codes
    chunks = range((len(labels) - 1) // CHUNK_LABELS, -(-count // CHUNK_LABELS))
    for chunk, content in zip(chunks, reader.documents([keys.LABEL_CHUNKS + i for i in chunks]), strict=True):
        start = 1 + chunk * CHUNK_LABELS
        stored = _unpack_chunk(content, min(CHUNK_LABELS, count + 1 - start))
        codes.update(zip(stored, range(start, start + len(stored)), strict=True))
        labels[start : start + len(stored)] = stored


def _unpack_chunk(content: bytes, at_least: int = 1) -> list[Any]:
    try:
        stored = msgpack.unpackb(content)
    except ValueError:
        stored = None
    if not (isinstance(stored, list) and len(stored) >= at_least and {*map(type, stored)} <= {int, str}):
        raise CorruptStoreError("a chunk of the label dictionary is damaged")
    return stored
