"""Detect a CSV file's dialect: its separator, its header, and the lines around the table.

DuckDB's sniffer is not used, because it skips rows that don't match its guess.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bagwood.cli.common.messages import UserError, format_count, quote_list, quote_text
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.parsing.parsed_table import normalize_name
from bagwood.cli.parsing.row_batch import NO_SEPARATOR, normalize_text

SEPARATORS = "\t;|,"  # The comma loses ties, as it also occurs in numbers.
SAMPLE_LINES = 200
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_TOTAL = re.compile(r'"?(grand total|totals?|sum):?"?', re.IGNORECASE)
_DECLARATION = re.compile(r'"?sep=([^"\n])"?\s*', re.IGNORECASE)  # Excel's `sep=` line.


class ExpectedColumns(NamedTuple):
    """Hints about a table's columns, known before the file is opened."""

    names: Sequence[str] = ()  # A subset of the column names.
    header: bool = True  # Whether to assume a header if no row contains `names`.
    may_be_one_column: bool = False

    def match_header(self, cells: Sequence[str]) -> bool:
        return bool(self.names) and set(map(normalize_name, cells)).issuperset(
            map(normalize_name, self.names)
        )


@dataclass(frozen=True)
class CsvDialect:
    separator: str
    names: list[str]
    has_header: bool
    n_needed: int  # The minimum cells per row: trailing unnamed columns may be omitted.
    start: int  # The first line of data.
    notes: list[str]


@dataclass(frozen=True)
class _SampleRow:
    cells: list[str]
    start: int  # A quoted cell may span several lines.
    stop: int


def detect_dialect(
    lines: list[str], options: ReadOptions, expected: ExpectedColumns, separator: str | None = None
) -> CsvDialect:
    """Detect the dialect from `lines`, the first lines after those that `options.skip` skips."""
    if lines and "\0" in lines[0]:
        raise UnicodeError  # NUL doesn't occur in text, but is common in UTF-16 bytes.
    if lines and not separator and (declaration := _DECLARATION.fullmatch(lines[0])):
        separator = declaration[1]
        lines = ["\n", *lines[1:]]
    separator = separator or _find_separator(lines, expected)
    if not (rows := _split_rows(lines, separator)):
        raise UserError(
            "The file is empty" + (" after the skipped lines." if options.skip else ".")
        )
    is_spaced = not expected.names and all(" " in row.cells[0] for row in rows)
    if all(len(row.cells) == 1 for row in rows) and (is_spaced or not expected.may_be_one_column):
        raise UserError(
            f"The file has only one column, {quote_text(rows[0].cells[0])}. "
            "Columns must be separated by commas, semicolons, tabs or pipes."
        )

    first_row, has_header = _find_first_row(rows, options, expected)
    header = first_row.cells if has_header else [""] * len(first_row.cells)
    later_rows = [row.cells for row in rows if row.start > first_row.start]
    n_needed = len(header)
    if has_header and later_rows:
        # Some programs end each row with a separator, or just the header.
        if all(cells[len(header) :] == [""] for cells in later_rows):
            header = [*header, ""]
        elif not header[-1] and all(len(cells) == len(header) - 1 for cells in later_rows):
            n_needed -= 1
    names, notes = make_unique_names(header)
    notes += describe_skipped_lines(lines[: first_row.start], "above")
    start = first_row.stop if has_header else first_row.start
    return CsvDialect(separator, names, has_header, n_needed, start, notes)


def find_footer_start(text: str, separator: str, column_count: int) -> int:
    """Return the offset of the footer: the trailing lines that are empty or a single comment."""
    stop = len(text)
    while stop:
        start = text.rfind("\n", 0, stop - 1) + 1
        line = text[start:stop]
        cells = next(csv.reader([line], delimiter=separator))
        if count_non_empty(cells):
            ends_quoted_cell = line.count('"') % 2 == 1
            is_full_row = len(cells) == column_count <= 2  # Half non-empty, so it may be data.
            if (
                count_non_empty(cells[1:])
                or _is_number(cells[0])
                or ends_quoted_cell
                or is_full_row
            ):
                break
        stop = start
    return stop


def find_totals_start(text: str, stop: int, separator: str) -> int:
    """Return the start of the last row of `text[:stop]` if only it is a total, else `stop`."""
    start = text.rfind("\n", 0, max(0, stop - 1)) + 1
    line = text[start:stop]
    label = line.partition(separator)[0]
    is_total = _TOTAL.fullmatch(label) and separator in line and line.count('"') % 2 == 0
    return start if is_total and start and text.find(label + separator) == start else stop


def describe_skipped_lines(lines: Sequence[str], direction: str) -> list[str]:
    if texts := [text for line in lines if (text := line.strip(SEPARATORS + ' \n"'))]:
        preview = quote_list(texts, limit=2)
        return [f"Left out {format_count(len(texts), 'line')} {direction} the table: {preview}."]
    return []


def has_padded_quotes(text: str, separator: str) -> bool:
    """Return whether spaces precede an opening quote, in which case they are padding."""
    if '"' not in text or ' "' not in text:
        return False
    return re.search(rf'(?<![^{re.escape(separator)}\n]) +"', text) is not None


def count_non_empty(cells: Sequence[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def make_unique_names(header: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return a unique name for each cell of `header`, and a note for each renamed duplicate."""
    names: dict[str, None] = {}
    notes = []
    for position, header_cell in enumerate(normalize_text(header), start=1):
        name = base = " ".join(header_cell.split()) or f"column{position}"
        suffixes = itertools.count(2)
        while name in names:
            name = f"{base}_{next(suffixes)}"
        if name != base:
            notes.append(
                f"Column {position} repeats the name {quote_text(base)}; it is {quote_text(name)}."
            )
        names[name] = None
    return list(names), notes


def _find_separator(lines: list[str], expected: ExpectedColumns) -> str:
    candidates = [candidate for candidate in SEPARATORS if any(candidate in line for line in lines)]
    if expected.may_be_one_column and lines and expected.match_header([lines[0].strip('"\n')]):
        return NO_SEPARATOR
    if len(candidates) < 2:
        return candidates[0] if candidates else ","
    return max(candidates, key=lambda separator: _count_regular_rows(lines, separator))


def _find_first_row(
    rows: list[_SampleRow], options: ReadOptions, expected: ExpectedColumns
) -> tuple[_SampleRow, bool]:
    """Return the first row of the table, and whether it is a header."""
    if options.header is False:
        return rows[0], False
    if options.skip is not None:
        rows = rows[:1]
    # A title has few non-empty cells, even if a spreadsheet padded it with separators.
    max_non_empty = max(count_non_empty(row.cells) for row in rows)
    wide_rows = [row for row in rows if 2 * count_non_empty(row.cells) > max_non_empty]
    first_row = wide_rows[0]
    header_row = next((row for row in wide_rows[:20] if expected.match_header(row.cells)), None)
    # A single expected name may also occur in the data, so it doesn't prove a header.
    if header_row and (
        len(expected.names) > 1
        or count_non_empty(first_row.cells) < count_non_empty(header_row.cells)
    ):
        return header_row, True
    if options.header is None and not expected.header and not header_row:
        return rows[0], False
    if options.header is None and 2 * sum(map(_is_number, first_row.cells)) >= len(first_row.cells):
        raise UserError(
            f"The first row looks like data, not names: {quote_list(first_row.cells, limit=5)}. "
            "Pass --no-header to call the columns column1, column2 and so on, or else --header."
        )
    return first_row, True


def _split_rows(lines: list[str], separator: str) -> list[_SampleRow]:
    """Return the non-empty rows of `lines`, with stripped cells."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    start = 0
    for cells in reader:
        if any(cells := list(map(str.strip, cells))):
            rows.append(_SampleRow(cells, start, reader.line_num))
        start = reader.line_num
    return rows


def _count_regular_rows(lines: list[str], separator: str) -> int:
    column_counts = Counter(
        len(row.cells) for row in _split_rows(lines, separator) if len(row.cells) > 1
    )
    return max(column_counts.values(), default=0)


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None
