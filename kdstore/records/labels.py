"""The column of labels, which holds codes of the first dictionary."""

from collections.abc import Sequence

import numpy as np

from kdstore.errors import InvalidInputError
from kdstore.pages.reader import Reader
from kdstore.records.column_kind import ColumnKind
from kdstore.records.dictionary import Dictionary, Recover
from kdstore.results import Array, Label
from kdstore.storage.header import Header


class Labels(ColumnKind):
    def encode(self, target: Reader, checked: Array, extra: tuple[list[Label], int]) -> Array | None:
        return codes_for(target, *extra).take(checked) if extra[0] and len(checked) else None

    def carry(self, source: Reader, values: Array, target: Reader) -> Array | None:
        return Dictionary(target).carry(values, Dictionary(source).decode) if values.any() else None

    def salvage(self, recover: Recover, values: Array, target: Reader) -> tuple[Array | None, int]:
        codes = Dictionary(target).salvage(values, recover)
        return codes if codes.any() else None, int(np.count_nonzero(values) - np.count_nonzero(codes))

    def find_problem(self, header: Header, values: Array) -> str | None:
        return "is not in the dictionary" if values.min() < 0 or values.max() > header.labels else None


def codes_for(target: Reader, distinct: Sequence[Label], first_row: int) -> Array:
    """Return the codes for None and for labels of one type, adding those that are new. The first is in that row."""
    require_type(target, distinct[:1], first_row)
    return Dictionary(target).add(distinct)


def find_codes(reader: Reader, labels: Sequence[Label]) -> list[int]:
    """Return the codes of those labels that the store has. One of the wrong type is refused."""
    require_type(reader, labels, 0)
    return [code for code in Dictionary(reader).find(labels) if code]


def require_type(reader: Reader, labels: Sequence[Label], first_row: int) -> None:
    if kind := Dictionary(reader).kind():
        for row, label in enumerate(labels, first_row):
            if type(label) is not kind:
                raise InvalidInputError(f"label in row {row} is {label!r}: this store's labels are {kind.__name__}")
