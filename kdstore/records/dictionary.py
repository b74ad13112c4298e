"""The dictionaries of labels and of categories. Pages hold a value's code: its place, from 1, in a list that grows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import msgpack
import numpy as np

from kdstore.errors import CorruptStoreError, InvalidInputError
from kdstore.pages.reader import Reader
from kdstore.results import Array, Label
from kdstore.storage import keys
from kdstore.storage.header import LABEL_DICTIONARY, MAX_CODE, Header

CODE = np.dtype(np.int32)
CHUNK_VALUES = 256

# Turns a document's bytes into its content, or raises CorruptStoreError.
Unpack = Callable[[bytes], Any]
# Gives the content of the document under a key in a damaged file, or None if it is lost.
Recover = Callable[[int, Unpack], Any]


class Dictionary:
    """One dictionary, as a reader's state has it now. To add to it, the reader must have a writer."""

    def __init__(self, reader: Reader, number: int = LABEL_DICTIONARY) -> None:
        self._reader, self._number, self._sizes = reader, number, reader.header.dictionaries
        known = reader.environment.dictionaries
        # The environment's values, by code, and their codes. It may know fewer than this state has, or more.
        self.values, self.codes = known.get(number) or known.setdefault(number, ([None], {}))
        self._drafted: dict[Label, int] = {} if reader.writer is None else reader.writer.new_values.get(number, {})
        self.stored = self._sizes[number] - len(self._drafted)

    def __len__(self) -> int:
        return self._sizes[self._number]

    def kind(self) -> type | None:
        """Return the type of the values, if there are any."""
        if not self.stored:
            return type(next(iter(self._drafted))) if self._drafted else None
        self._read_up_to(1)
        return type(self.values[1])

    def find(self, values: Iterable[Label]) -> list[int]:
        """Return each value's code, or 0 if it has none."""
        self._read_up_to(self.stored)
        known, stored, drafted = self.codes, self.stored, self._drafted
        # In a later state, the draft's codes may have gone to other values.
        return [code if 0 < (code := known.get(value, 0)) <= stored else drafted.get(value, 0) for value in values]

    def add(self, distinct: Sequence[Label]) -> Array:
        """Return the codes for None and for each value. Those that are new are added."""
        codes, writer = self.find(distinct), self._reader.writer
        if len(self) + codes.count(0) > MAX_CODE:
            what = f"values of {self._reader.layout.fields[self._number - 1].name!r}" if self._number else "labels"
            raise InvalidInputError(
                f"a store holds at most {MAX_CODE:,} distinct {what}: keep values like these in payloads"
            )
        for index, code in enumerate(codes):
            if not code:
                assert writer is not None
                self._sizes[self._number] += 1
                self._drafted = writer.new_values.setdefault(self._number, self._drafted)
                codes[index] = self._drafted[distinct[index]] = len(self)
        return np.array([0, *codes], CODE)

    def decode(self, codes: Array) -> list[Label | None]:
        # For a few codes, `argmax` is many times quicker than `max`.
        least, greatest = (codes.item(codes.argmin()), codes.item(codes.argmax())) if len(codes) else (0, 0)
        if least < 0 or greatest > len(self):
            what = "category" if self._number else "label"
            raise CorruptStoreError(f"a stored record has a {what} that is not in the dictionary")
        stored, values = self.stored, self.values
        self._read_up_to(min(stored, greatest))
        if greatest <= stored:
            return [values[code] for code in codes.tolist()]
        least = int(codes[codes > stored].min())
        drafted = self._drafted_between(least, greatest)
        return [values[code] if code <= stored else drafted[code - least] for code in codes.tolist()]

    def all_values(self) -> list[Any]:
        return self.decode(np.arange(1, len(self) + 1))

    def decode_to_array(self, codes: Array) -> Array:
        if len(codes) <= len(self) or not 0 <= codes.min() <= codes.max() <= len(self):
            return np.array(self.decode(codes), object)
        return np.array([None, *self.all_values()], object).take(codes)

    def carry(self, codes: Array, decode: Callable[[Array], list[Label | None]]) -> Array:
        """Return this dictionary's codes in place of another's, whose values `decode` gives."""
        distinct, places = np.unique(codes, return_inverse=True)
        values = decode(distinct)
        present = [value for value in dict.fromkeys(values) if value is not None]
        code_of = dict(zip([None, *present], self.add(present).tolist(), strict=True))
        return np.array([code_of[value] for value in values], CODE).take(places)

    def salvage(self, codes: Array, recover: Recover) -> Array:
        """Like `carry`, from the same dictionary in a damaged file. Values that are lost get the code 0."""

        def value_of(code: int) -> Label | None:
            chunk, place = divmod(code - 1, CHUNK_VALUES)
            stored = recover(keys.chunk_key(self._number, chunk), _unpack_chunk) or []
            return stored[place] if place < len(stored) else None

        return self.carry(codes, lambda lost: [value_of(code) if code > 0 else None for code in lost.tolist()])

    def save(self) -> None:
        """Write the chunks that have grown."""
        assert self._reader.writer is not None
        self._read_up_to(self.stored)
        first = self.stored // CHUNK_VALUES
        values = [*self.values[1 + first * CHUNK_VALUES : 1 + self.stored], *self._drafted]
        for chunk, start in enumerate(range(0, len(values), CHUNK_VALUES), first):
            content = msgpack.packb(values[start : start + CHUNK_VALUES])
            self._reader.writer.put_document(keys.chunk_key(self._number, chunk), content)

    def _drafted_between(self, least: int, greatest: int) -> list[Label]:
        """Return the drafted values with these codes and those between. A dict must be walked, from its nearer end."""
        before, after, count = least - 1 - self.stored, len(self) - greatest, greatest + 1 - least
        if before <= after:
            return list(islice(self._drafted, before, before + count))
        return list(islice(reversed(self._drafted), after, after + count))[::-1]

    def _read_up_to(self, count: int) -> None:
        """See that so many values are known. Other threads may be doing the same, so each step can be repeated."""
        if len(self.values) > count:
            return
        chunks = range((len(self.values) - 1) // CHUNK_VALUES, -(-count // CHUNK_VALUES))
        contents = self._reader.documents([keys.chunk_key(self._number, chunk) for chunk in chunks])
        for chunk, content in zip(chunks, contents, strict=True):
            start = 1 + chunk * CHUNK_VALUES
            stored = _unpack_chunk(content, min(CHUNK_VALUES, count + 1 - start))
            self.codes.update(zip(stored, range(start, start + len(stored)), strict=True))
            self.values[start : start + len(stored)] = stored


def save_all(reader: Reader) -> None:
    """Write what the reader's writer has added to any dictionary."""
    assert reader.writer is not None
    for number in reader.writer.new_values:
        Dictionary(reader, number).save()


def chunks_of(header: Header) -> Iterator[tuple[int, Unpack]]:
    """List the keys of all chunks, for `check` to read."""
    for number, size in enumerate(header.dictionaries):
        for chunk, before in enumerate(range(0, min(size, MAX_CODE), CHUNK_VALUES)):
            yield keys.chunk_key(number, chunk), partial(_unpack_chunk, at_least=min(CHUNK_VALUES, size - before))


def _unpack_chunk(content: bytes, at_least: int = 1) -> list[Any]:
    try:
        stored = msgpack.unpackb(content)
    except ValueError:
        stored = None
    if not (isinstance(stored, list) and len(stored) >= at_least and {*map(type, stored)} <= {int, str}):
        raise CorruptStoreError("a chunk of a dictionary of labels or categories is damaged")
    return stored
