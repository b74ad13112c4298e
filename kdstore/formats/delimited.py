"""Reads text separated by commas, tabs, semicolons, bars or spaces."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice

from kdstore.errors import InvalidInputError
from kdstore.formats.cells import looks_numeric, show
from kdstore.formats.columns import mentions_globe
from kdstore.formats.dialect import Dialect, choose_dialect, find_preamble, is_blank
from kdstore.formats.streams import FractionRead, open_text_input, suffix
from kdstore.formats.table import Chunk, ReadOptions, RowFault, Table, chunk_rows

_SAMPLE_LINES = 1000
_LONGEST_FIELD = 16 << 20
# In these files, what follows x, y and z is intensity, colours or normals.
_POINT_CLOUDS = ("xyz", "xyzi", "xyzn", "xyzrgb", "pts")


def open_text(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    lines, share = open_text_input(path, options.encoding, stack)
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))

    sample = list(islice(lines, options.skip_lines, options.skip_lines + _SAMPLE_LINES))
    if sample and "\0" in sample[0]:
        raise UnicodeError("its first line holds a NUL")
    dialect = choose_dialect(sample, options)
    preamble = find_preamble(sample, dialect, options.header)
    width = len(preamble.names)
    rest = chain(sample[preamble.lines_before_data :], lines)
    notes = []
    if preamble.title_lines:
        title = next(line.strip() for line in sample if line.strip())
        notes.append(f"passed over {preamble.title_lines} line(s) above the table: {title[:60]!r}")
        if not preamble.named and options.coords is None and mentions_globe("".join(sample[: preamble.title_lines])):
            raise InvalidInputError(
                "latitude and longitude are named above the table, but not in a header that fits it; "
                "give their columns by number with --coords, latitude first, and pass --metric geo"
            )
    first_line = options.skip_lines + preamble.lines_before_data + 1
    if not preamble.named and options.header is None:
        first_row = next(dialect.split(sample[preamble.lines_before_data :], strict=False))
        if _may_number_columns(first_row):
            raise InvalidInputError(
                f"line {first_line}, {show(dialect.delimiter.join(first_row))}, may be a point or the columns' "
                f"numbers, as pandas writes them; pass --no-header to keep it, or --skip-lines {first_line}"
            )
    return Table(
        preamble.names,
        _chunks(rest, dialect, width, first_line, share),
        unit="line",
        named=preamble.named,
        text=True,
        defaults=ReadOptions(dim=3 if suffix(path) in _POINT_CLOUDS else None),
        notes=notes,
    )


def _may_number_columns(row: list[str]) -> bool:
    """Tell whether the row's numbers run 0, 1, 2, ... Beside them may be named columns, and a blank over the index."""
    numbers = [field.strip() for field in row if looks_numeric(field)]
    return bool(numbers) and numbers == [str(column) for column in range(len(numbers))]


def _chunks(lines: Iterable[str], dialect: Dialect, width: int, first: int, share: FractionRead) -> Iterator[Chunk]:
    reader, line = dialect.split(lines), first
    while True:
        # One flat list of fields: a list for each row would keep the garbage collector busy.
        fields: list[str] = []
        rows: list[int] = []
        faults: list[RowFault] = []
        start = line
        try:
            for row in islice(reader, chunk_rows(width)):
                if len(row) == width and row[0].strip():
                    fields += row
                    rows.append(line)
                elif is_blank(row):
                    pass
                elif len(row) >= width and is_blank(row[width:]):
                    fields += row[:width]
                    rows.append(line)
                else:
                    problem = f"expected {width} cells separated by {dialect.delimiter!r}, found {len(row)}"
                    faults.append(RowFault(line, problem))
                line = first + reader.line_num
        except csv.Error as error:
            # Never skipped as a bad row: an open quote may have swallowed any number of good ones.
            raise InvalidInputError(
                f"line {line}: a quote is not closed properly ({error}); if quotes are text, pass --no-quotes"
            ) from error
        if line == start:
            return
        yield _chunk(fields, width, rows, faults, share())


def _chunk(fields: list[str], width: int, rows: list[int], faults: list[RowFault], share: float | None) -> Chunk:
    return Chunk(rows, lambda column: fields[column::width], faults=faults, share=share)
