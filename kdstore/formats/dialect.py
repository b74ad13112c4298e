"""Chooses how to split a file, and finds its header, from the first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from kdstore.errors import InvalidInputError
from kdstore.formats.cells import looks_numeric
from kdstore.formats.columns import is_coordinate_name
from kdstore.formats.coordinates import looks_like_angle
from kdstore.formats.positions import GEOMETRY_TEXT
from kdstore.formats.streams import LONGEST_LINE
from kdstore.formats.table import ReadOptions

# Of equally good delimiters the first wins: commas and spaces also occur inside fields.
_DELIMITERS = "\t;|, "
_TITLE_ROWS = 50
_MOST_COLUMNS = 20_000
_SCORED_CHARACTERS = 1 << 17  # of each line
_UNIT = re.compile(
    r"""(?i)[\[("]?\s*((dec(imal)?[ .]*)?deg\w*( ?[NE])?|°[NE]?|rad(ians?)?|"""
    r"""[kcm]?m|met(er|re)s?|ft|feet|[kM]?pc|h|h:m:s|d:m:s|-{3,}|#geo.*|[0-9]+[sdn])\s*[])"]?"""
)
_SEVERAL = re.compile(r"[(\[\s]*-?[0-9.]+([\s,;]+-?[0-9.]+){1,3}[)\]\s]*")
_NO_VALUE = {"na", "n/a", "#n/a", "null", "none", "\\n", "-", "?"}


class Dialect(NamedTuple):
    delimiter: str
    quotes: bool = True
    padded: bool = False  # a space follows each delimiter

    def split(self, lines: Iterable[str]) -> Any:
        """Return a `csv.reader` of a few lines, which may have any widths."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_LINE))
        spaces = self.delimiter == " "
        return csv.reader(
            (line.strip().expandtabs(1) + "\n" for line in lines) if spaces else lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self.padded or spaces,
        )


class Preamble(NamedTuple):
    names: list[str]
    named: bool
    title_lines: int
    lines_before_data: int
    units: list[str]
    has_row_names: bool
    has_counts: bool  # whether a line with one number tells how many rows follow


class _Row(NamedTuple):
    fields: list[str]
    lines_before: int
    lines_through: int


def is_blank(fields: list[str]) -> bool:
    return not "".join(fields).strip()


def is_count(fields: list[str]) -> bool:
    return bool(fields and re.fullmatch(r"\s*[0-9]{1,18}\s*", fields[0])) and is_blank(fields[1:])


def choose_dialect(sample: list[str], options: ReadOptions) -> Dialect:
    delimiter, sample = options.delimiter, [line[:_SCORED_CHARACTERS] for line in sample]
    if delimiter is None:
        scores = {candidate: _score(sample[:200], Dialect(candidate)) for candidate in _DELIMITERS}
        delimiter = max(scores, key=scores.__getitem__)
    elif len(delimiter) != 1 or delimiter in '"\r\n':
        raise InvalidInputError(f"{delimiter!r} cannot be the delimiter; give one character")
    rows = [row.fields for row in _rows(sample, Dialect(delimiter, quotes=False))]
    quotes = options.quotes
    if quotes is None:
        # Tab-separated files mostly have no quoting, so there a quote is text unless some enclose a field.
        opened = [field for fields in rows for field in fields if field.startswith('"')]
        quotes = delimiter != "\t" or any(len(field) > 1 and field.endswith('"') for field in opened)
    later_fields = [field for fields in rows[len(rows) // 2 :] for field in fields[1:]]
    padded = bool(later_fields) and all(field[:1] in ("", " ") for field in later_fields)
    return Dialect(delimiter, quotes, padded)


def _rows(sample: list[str], dialect: Dialect) -> list[_Row]:
    reader, rows, before = dialect.split(sample), [], 0
    for fields in reader:
        if not is_blank(fields):
            rows.append(_Row(fields, before, reader.line_num))
        before = reader.line_num
    return rows


def _usual_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.fields) for row in rows if any(map(_is_value, row.fields)))
    widths = widths or Counter(len(row.fields) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _score(sample: list[str], dialect: Dialect) -> tuple[bool, int, int]:
    """Rate a delimiter. A good one lays bare a header's names, and gives rows of one width with numbers in them."""
    rows = _rows(sample, dialect)
    width = _usual_width(rows)
    numbers = [sum(map(_is_value, row.fields)) for row in rows if len(row.fields) == width]
    named = any(sum(map(is_coordinate_name, row.fields)) > 1 for row in rows[:_TITLE_ROWS])
    # A position in one cell has delimiters of its own, but those do not split the header.
    named |= any(numbers) and len(rows[0].fields) == width and not _holds_values(rows[0].fields)
    if width < 2:
        return False, 0, 0
    if not (any(numbers) or named):
        return False, 0, width * (dialect.delimiter != " ")
    # Any sentence splits at spaces, so names found that way prove nothing.
    return named and dialect.delimiter != " ", len(numbers), sum(numbers)


def find_preamble(sample: list[str], dialect: Dialect, header: bool | None) -> Preamble:
    """Tell the title, the header and the data apart."""
    rows = _rows(sample, dialect)
    if not rows:
        raise InvalidInputError("the file is empty")
    if max(len(row.fields) for row in rows) > _MOST_COLUMNS:
        raise InvalidInputError(f"it has more columns than the limit of {_MOST_COLUMNS:,}")
    width, units, has_row_names = _usual_width(rows), list[str](), False
    found = rows[0] if header else None if header is False else _find_header(rows, width, dialect)
    if found:
        top, data_starts = found, found.lines_through
        names, below = _header_names(top.fields, dialect), rows[rows.index(top) + 1 :]
        while len(below) > 1 and _holds_units(below[0].fields, names):
            units, data_starts = units or [field.strip() for field in below[0].fields], below.pop(0).lines_through
        has_row_names = _has_row_names(names, below, sample, dialect)
        names, first = ["row"] * has_row_names + _without_empty_tail(names, below), below[0] if below else top
    else:
        top = next((row for row in rows if header is None and _is_data(row.fields)), rows[0])
        names, data_starts = _without_empty_tail([""] * width, rows[rows.index(top) :]), top.lines_before
        first = top
    names = [name or str(number) for number, name in enumerate(names, 1)]
    has_counts = len(names) > 1 and len(first.fields) == 1 and is_count(first.fields)
    title_lines = 0 if top is rows[0] else top.lines_before
    return Preamble(names, bool(found), title_lines, data_starts, units, has_row_names, has_counts)


def _holds_units(fields: list[str], names: list[str]) -> bool:
    lacks_one = any(is_coordinate_name(name) and not field.strip() for name, field in zip(names, fields, strict=False))
    return not (lacks_one or _holds_values(fields)) and sum(bool(_UNIT.fullmatch(each.strip())) for each in fields) > 1


def _has_row_names(names: list[str], rows: list[_Row], sample: list[str], dialect: Dialect) -> bool:
    """Tell whether each row begins with a name that has no heading, as R writes them, and not with a heading's cell."""
    if not rows or any(len(row.fields) != len(names) + 1 for row in rows) or not any(row.fields[-1] for row in rows):
        return False
    firsts, is_spaced = [row.fields[0] for row in rows], dialect.delimiter in " \t"
    are_quoted = all(sample[row.lines_before].startswith('"') for row in rows)
    if len(set(firsts)) < len(firsts):
        return False
    if not all(map(str.isdecimal, firsts)):
        is_first_a_number = is_coordinate_name(names[0]) and not any(map(_is_value, firsts))
        return is_first_a_number or (is_spaced and are_quoted and not re.search("(?i)id|name", names[0]))
    counts_up = len(rows) > 1 and firsts == [str(number) for number in range(1, len(rows) + 1)]
    return are_quoted or (is_spaced and counts_up and not re.search("(?i)id|nr|no", names[0]))


def _find_header(rows: list[_Row], width: int, dialect: Dialect) -> _Row | None:
    spaces, below_data = dialect.delimiter == " ", False
    for row in rows[:_TITLE_ROWS]:
        names = _header_names(row.fields, dialect)
        numbers, usual = sum(map(looks_numeric, names)), sum(map(is_coordinate_name, names))
        # Any sentence splits at spaces, so there the width must fit too. R writes no name over its row numbers.
        fits = not spaces or len(names) == width or (len(names) == width - 1 and not _is_comment(row.fields))
        if usual >= min(2, width) and fits and not (numbers and below_data):
            return row
        below_data |= len(names) == width and _is_data(row.fields)
        # A line such as "Year,2024" may still be part of a title; two numbers make a row of data.
        if numbers >= min(2, width) and not _is_comment(row.fields):
            break
    # Without the usual names, the header is the fullest row of words above the data.
    candidates = []
    for row in rows[:_TITLE_ROWS]:
        names = _header_names(row.fields, dialect)
        fits, filled = len(names) == width, sum(map(bool, names))
        if _holds_values(names):
            if fits and not _is_comment(row.fields):
                break
        # Names of another width are still a header: the rows under it must not pass for wider points.
        elif filled >= min(2, width) and (fits or not (spaces or _is_comment(row.fields))):
            candidates.append(((fits, filled), row))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _header_names(fields: list[str], dialect: Dialect) -> list[str]:
    names = [field.strip() for field in fields]
    if _is_comment(fields) and (names[0].lstrip("#/") or dialect.delimiter == " "):
        names[0] = names[0].lstrip("#/ ")
        return names if names[0] else names[1:]
    return names


def _is_comment(fields: list[str]) -> bool:
    # A row of data may start with #N/A.
    marked = fields[0].startswith(("#", "//"))
    return marked and (not fields[0].strip("#/") or not _holds_values(fields))


def _is_data(fields: list[str]) -> bool:
    return _holds_values(fields) and not _is_comment(fields)


def _holds_values(fields: list[str]) -> bool:
    # One NA may name a column. Two are a row whose coordinates are missing.
    is_place = all(any(re.fullmatch(rf"[0-9]+ ?[{letters}]", field) for field in fields) for letters in ("NS", "EW"))
    return is_place or any(map(_is_value, fields)) or sum(field.strip().casefold() in _NO_VALUE for field in fields) > 1


def _is_position(field: str) -> bool:
    return any(mark in field for mark in ".([") and bool(_SEVERAL.fullmatch(field))


def _is_value(field: str) -> bool:
    is_angle = looks_like_angle(field) and re.search("[.,°:]|[0-9][dh ][0-9]", field)  # W1 and 2d are names
    return bool(looks_numeric(field) or is_angle or GEOMETRY_TEXT.match(field) or _is_position(field))


def _without_empty_tail(names: list[str], rows: list[_Row]) -> list[str]:
    """Drop the empty columns at the end, since spreadsheets leave delimiters after the last one."""
    width = len(names)
    while width > 1 and not names[width - 1] and all(is_blank(row.fields[width - 1 :]) for row in rows):
        width -= 1
    return names[:width]
