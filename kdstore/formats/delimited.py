"""Reads text separated by commas, tabs, semicolons, bars or spaces, a block of whole rows at a time."""

import io
import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kdstore import budget
from kdstore.errors import InvalidInputError
from kdstore.formats.cells import looks_numeric, show, where
from kdstore.formats.columns import mentions_globe
from kdstore.formats.dialect import Dialect, Preamble, choose_dialect, find_preamble, is_blank, is_count
from kdstore.formats.streams import LONGEST_LINE, FractionRead, first_of, lines_of, open_text_input, suffix
from kdstore.formats.table import MOST_ROWS, Chunk, ReadOptions, RowFault, Table

_SAMPLE_LINES, _SAMPLE_SIZE = 1000, 1 << 20
_MOST_COMMENTS = 10_000
_FIRST_BLOCK = 4 << 20  # whatever the budget, since types are inferred from it
# In these files, what follows x, y and z is intensity, colours or normals.
_POINT_CLOUDS = ("xyz", "xyzi", "xyzn", "xyzrgb", "pts")
_LINE_END = r"\r\n|\r|\n"
_QUOTED = r'"(?:[^"]++|"")*+'  # but for the closing quote
_BYTE_FOR_OTHERS = "\x1f"  # stands in for a delimiter that is not ASCII


def open_text(path: str, options: ReadOptions, stack: ExitStack) -> Table:
    return read_text(*open_text_input(path, options.encoding, stack), options, suffix(path) in _POINT_CLOUDS)


def read_text(text: TextIO, share: FractionRead, options: ReadOptions, is_cloud: bool = False) -> Table:
    lines = islice(lines_of(text), options.skip_lines, None)
    sample, size = list[str](), 0
    for line in islice(lines, _MOST_COMMENTS):
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_SIZE or (line.strip() and not line.startswith("#")):
            break
    comments = len(sample) - 1
    sample += first_of(lines, _SAMPLE_LINES, _SAMPLE_SIZE, 2)
    if sample and "\0" in sample[0]:
        raise UnicodeError("its first line holds a NUL")
    dialect, preamble = _top_of(sample, comments if options.header is None else 0, options)
    notes = [f"passed over the units under the header: {', '.join(preamble.units)}"] if preamble.units else []
    notes += ["each row has one more cell than the header, so its first is taken as its name"] * preamble.has_row_names
    if preamble.title_lines:
        title = next(line.strip() for line in sample if line.strip())
        notes.append(f"passed over {preamble.title_lines} line(s) above the table: {title[:60]!r}")
        if not preamble.named and options.coords is None and mentions_globe("".join(sample[: preamble.title_lines])):
            raise InvalidInputError(
                "latitude and longitude are named above the table, but not in a header that fits it; "
                "give their columns by number with --coords, latitude first, and pass --metric geo"
            )
    first_line, sample = options.skip_lines + preamble.lines_before_data + 1, sample[preamble.lines_before_data :]
    if not preamble.named and options.header is None and not preamble.has_counts:
        # Beside the numbers may be named columns, and a blank over the index.
        numbers = [cell.strip() for cell in next(dialect.split(sample)) if looks_numeric(cell)]
        if numbers and numbers == [str(column) for column in range(len(numbers))]:
            raise InvalidInputError(
                f"line {first_line}, {show(sample[0].strip())}, may be a point or the columns' "
                f"numbers, as pandas writes them; pass --no-header to keep it, or --skip-lines {first_line}"
            )
    first = "".join(first_of(chain(sample, lines), MOST_ROWS, _FIRST_BLOCK, len(sample)))
    size = budget.FILE_PIECE.of(options.memory) // 2
    blocks = chain([first], iter(lambda: text.read(size) + text.readline(LONGEST_LINE + 1), ""))
    chunks = _Splitter(dialect, preamble, first_line, notes).chunks(blocks, share)
    defaults = ReadOptions(dim=3 if is_cloud else None)
    units = dict(enumerate(preamble.units))
    return Table(
        preamble.names,
        chunks,
        "line",
        None,
        preamble.named,
        True,
        defaults=defaults,
        notes=notes,
        units=units,
        reads_ahead=True,
    )


def _top_of(sample: list[str], comments: int, options: ReadOptions) -> tuple[Dialect, Preamble]:
    """A header right after the comments is the one. Otherwise one of them may be."""
    if comments > 0 and "".join(sample[:comments]).strip() and sample[comments].strip():
        dialect, below = _top_of(sample[comments:], 0, options)
        if below.named and not below.title_lines:
            return dialect, below._replace(title_lines=comments, lines_before_data=comments + below.lines_before_data)
    dialect = choose_dialect(sample, options)
    return dialect, find_preamble(sample, dialect, options.header)


class _Splitter:
    """Arrow splits the rows. It is lenient with quotes and knows no padding, so those are seen to first."""

    def __init__(self, dialect: Dialect, preamble: Preamble, line: int, notes: list[str]) -> None:
        self._notes, self._has_short_rows = notes, False
        self._dialect, self._preamble, self._line, self._counted = dialect, preamble, line, 0
        self._delimiter = dialect.delimiter if dialect.delimiter.isascii() else _BYTE_FOR_OTHERS
        ends = re.escape(dialect.delimiter) + r"\r\n" + r"\t" * (dialect.delimiter == " ")
        opening = f"(?:(?<![^{ends}])" + f"|(?<=[{ends} ] )" * dialect.padded + ")"
        self._quoted = re.compile(f'({opening}{_QUOTED}")')
        self._sound = re.compile(f'(?:[^"]++|{opening}{_QUOTED}"(?![^{ends}])|(?!{opening})")*+')

    def chunks(self, blocks: Iterator[str], share: FractionRead) -> Iterator[Chunk]:
        rows = 0
        for block in filter(None, blocks):
            chunk = self._split(self._tidied(self._completed(block, blocks)), share())
            rows += len(chunk.rows) + len(chunk.faults)
            yield chunk
        if self._preamble.has_counts and rows != self._counted:
            raise InvalidInputError(
                f"it has {rows:,} rows, but its count says {self._counted:,}; to pass over that, see --skip-lines"
            )

    def _completed(self, block: str, blocks: Iterator[str]) -> str:
        """Add blocks until the last quoted cell has ended."""
        while True:
            if len(block) > LONGEST_LINE:
                for _ in lines_of(io.StringIO(block, newline=""), self._line):
                    pass
            sound = self._sound.match(block) if self._dialect.quotes and '"' in block else None
            if sound is None or sound.end() == len(block):
                return block
            is_open = re.fullmatch(_QUOTED, rest := block[sound.end() :]) and len(rest) <= LONGEST_LINE
            more = "".join(first_of(blocks, LONGEST_LINE, len(rest), 1)) if is_open else ""
            if not more:
                # Never skipped as a bad row: an open quote may have swallowed any number of good ones.
                raise InvalidInputError(
                    f"line {self._line + len(re.findall(_LINE_END, sound[0]))}: a quote is not closed properly, "
                    f"or not within {LONGEST_LINE:,} characters; if quotes are text, pass --no-quotes"
                )
            block += more

    def _tidied(self, block: str) -> str:
        """Drop the spaces that only align the cells."""
        delimiter, padded = self._dialect.delimiter, self._dialect.padded
        changes = [(delimiter + " ", delimiter)] * padded + [(delimiter, self._delimiter)] * (not delimiter.isascii())
        if delimiter == " ":
            changes = [("\t", " "), ("  ", " "), (" \r", "\r"), (" \n", "\n"), ("\n ", "\n"), ("\r ", "\r")]
            block = block.strip(" \t")
        if not changes:
            return block
        parts = self._quoted.split(block) if self._dialect.quotes and '"' in block else [block]
        for at in range(0, len(parts), 2):
            for old, new in changes:
                while old in parts[at]:
                    parts[at] = parts[at].replace(old, new)
        return "".join(parts) or "\n"

    def _split(self, block: str, share: float | None) -> Chunk:
        names, data, odd = [str(at) for at in range(len(self._preamble.names))], block.encode(), list[Any]()
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                quote_char=self._dialect.quotes and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=lambda row: odd.append(row) or "skip",  # type: ignore[func-returns-value]
            ),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
        places, spans = np.array([row.number - 1 for row in odd], np.int64), np.ones(len(table) + len(odd), np.int64)
        others = np.delete(np.arange(len(spans)), places)
        if self._dialect.quotes and '"' in block and len(spans) != _count_lines(block):
            spans[others] += sum(np.asarray(pc.count_substring_regex(column, _LINE_END)) for column in table.columns)
            spans[places] += np.array([len(re.findall(_LINE_END, row.text)) for row in odd], np.int64)
        lines, self._line = self._line + spans.cumsum() - spans, self._line + int(spans.sum())
        is_cut = block[-1] not in "\r\n"  # as a broken download is
        mended, faults = self._mended(odd, lines[places].tolist(), int(lines[-1]) if is_cut else 0)
        lines = lines[others]
        if mended:
            more = pa.table([pa.array(column, pa.string()) for column in zip(*mended.values(), strict=True)], names)
            order = (lines := np.append(lines, list(mended))).argsort()
            table, lines = pa.concat_tables([table, more]).take(order), lines[order]
        blank = where(pc.equal(pc.utf8_trim_whitespace(table.column(0)), ""))
        for column in table.columns if len(blank) else ():
            blank = blank[where(pc.equal(pc.utf8_trim_whitespace(column.take(blank)), ""))]
        if len(blank):
            table, lines = table.take(np.delete(np.arange(len(table)), blank)), np.delete(lines, blank)
        return Chunk.of(table, lines, faults=faults, share=share)

    def _mended(self, odd: list[Any], lines: list[int], cut_line: int) -> tuple[dict[int, list[str]], list[RowFault]]:
        """Fill up or trim the rows whose last cells are empty or left off, and say what is wrong with others."""
        dialect, width = Dialect(self._delimiter, self._dialect.quotes), len(self._preamble.names)
        may_be_short = self._preamble.named and dialect.delimiter != " "  # between spaces, any cell may be the one
        mended, faults = {}, []
        for line, row in zip(lines, odd, strict=True):
            cells: list[str] = next(dialect.split([row.text]), [])
            if self._preamble.has_counts and is_count(cells):
                self._counted += int(cells[0])
            elif is_blank(cells[width:]) and (
                len(cells) >= width or (may_be_short and len(cells) > 1 and line != cut_line)
            ):
                if len(cells) < width and not (self._has_short_rows or is_blank(cells)):
                    self._notes.append(f"some rows have too few cells, as on line {line}; the last are taken as empty")
                    self._has_short_rows = True
                mended[line] = (cells + [""] * width)[:width]
            elif not is_blank(cells):
                problem = f"expected {width} cells separated by {self._dialect.delimiter!r}, found {len(cells)}"
                faults.append(RowFault(line, problem))
        return mended, faults


def _count_lines(block: str) -> int:
    returns = block.count("\r") - block.count("\r\n") if "\r" in block else 0
    return block.count("\n") + returns + (block[-1] not in "\r\n")
