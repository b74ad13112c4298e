"""The kinds of column, and the steps that run over all of a schema's columns."""

from collections.abc import Callable

from kdstore.pages.reader import Reader
from kdstore.pages.writer import Writer
from kdstore.records.column_kind import ColumnKind
from kdstore.records.labels import Labels
from kdstore.results import Array
from kdstore.storage.layout import Column

KINDS: dict[str, ColumnKind] = {"labels": Labels()}
Convert = Callable[[ColumnKind, Array], Array | None]


def converted(columns: dict[Column, Array], convert: Convert) -> dict[Column, Array]:
    """Return what `convert` makes of each column, and leave out those for which that is None."""
    results = {column: convert(KINDS[column.kind], values) for column, values in columns.items()}
    return {column: values for column, values in results.items() if values is not None}


def save(reader: Reader, writer: Writer) -> None:
    for column in writer.new_values:
        KINDS[column.kind].save(reader, writer)
