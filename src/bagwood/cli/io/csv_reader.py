"""Read CSV files in chunks of complete rows. A malformed line raises UserError."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from bagwood.cli.common.duckdb_session import DuckDBSession
from bagwood.cli.common.messages import UserError, format_count, quote_text
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io.csv_dialect import (
    SAMPLE_LINES,
    ExpectedColumns,
    describe_skipped_lines,
    detect_dialect,
    find_footer_start,
    find_totals_start,
    has_padded_quotes,
)
from bagwood.cli.io.csv_duckdb import scan_csv
from bagwood.cli.parsing.row_batch import (
    DecimalMark,
    RawColumn,
    ReadRequest,
    RowBatch,
    TextColumn,
    TextFactorizer,
    to_verbatim_column,
)

BATCH_CHARACTERS = 4_000_000
MIN_DUCKDB_CHARACTERS = 200_000  # For fewer characters, `csv` finishes before DuckDB is imported.
_SAMPLE_CHARACTERS = 300_000
_MAX_CELL_CHARACTERS = 16_000_000  # A longer quoted cell is treated as an unclosed quote.
_CELLS_PER_CHUNK = 200_000  # Limits the cells held as Python objects.


class CsvReader:
    def __init__(
        self,
        stream: IO[str],
        options: ReadOptions,
        expected: ExpectedColumns,
        session: DuckDBSession,
        separator: str | None = None,
    ) -> None:
        self._stream = stream
        self._options = options
        self._session = session
        skip = options.skip or 0
        lines = _read_sample_lines(itertools.islice(stream, skip, None))
        dialect = self._dialect = detect_dialect(lines, options, expected, separator)
        self.names = dialect.names
        self.notes = dialect.notes
        self.has_header = dialect.has_header
        self.separator: str | None = dialect.separator
        self.decimal: DecimalMark | None = options.decimal
        self._sample = lines[dialect.start :]
        self._first_line = skip + dialect.start + 1
        # A quote opens a cell only at its start; elsewhere it is just a character, as in 5".
        cell_character = f"[^{re.escape(dialect.separator)}\\n]"
        cell_pattern = rf' *+(?:"(?:[^"]++|"")*+" *+(?!{cell_character})|(?!"){cell_character}*+)'
        self._well_quoted = re.compile(rf'(?:[^"\n]*+\n|{cell_pattern}(?:.|\z))*+', re.DOTALL)

    def format_location(self, line_number: int) -> str:
        return f"Line {line_number:,}"

    def iterate_batches(self, request: ReadRequest) -> Iterator[RowBatch]:
        line_number = self._first_line
        text = "".join(self._sample)
        while request.streaming and (chunk := self._stream.read(BATCH_CHARACTERS)):
            text += chunk + self._stream.readline()
            if len(chunk) < BATCH_CHARACTERS:
                break
            if end_offset := self._find_complete_rows_end(text, request):
                yield self._parse_batch(text[:end_offset], line_number, request)
                line_number = line_number + text.count("\n", 0, end_offset)
                text = text[end_offset:]
        text = (text + self._stream.read()).removesuffix("\x1a")  # The DOS end-of-file marker.
        end_offset = self._find_footer_start(text, request)
        footer = text[end_offset:].split("\n")
        batch = self._parse_batch(
            text[:end_offset], line_number, request, sum(map(self._is_empty_row, footer))
        )
        batch.notes += describe_skipped_lines(footer, "below")
        yield batch

    def _find_footer_start(self, text: str, request: ReadRequest) -> int:
        if request.streaming and len(self.names) == 1:
            return len(text)  # Even a blank line is a row.
        separator = self._dialect.separator
        end_offset = find_footer_start(text, separator, len(self.names))
        return end_offset if request.streaming else find_totals_start(text, end_offset, separator)

    def _is_empty_row(self, line: str) -> bool:
        separator = self._dialect.separator
        return separator in line and not line.strip(separator + ' "')

    def _find_complete_rows_end(self, text: str, request: ReadRequest) -> int:
        """Return the offset in `text` before any unfinished quoted cell or possible footer."""
        end_offset = self._find_footer_start(text, request)
        if len(text) - end_offset > _MAX_CELL_CHARACTERS:
            end_offset = len(text)
        while (quote_offset := self._find_unclosed_quote(text, end_offset)) is not None:
            if len(text) - quote_offset > _MAX_CELL_CHARACTERS:
                return len(text)
            end_offset = text.rfind("\n", 0, quote_offset) + 1
        return end_offset

    def _find_unclosed_quote(self, text: str, end_offset: int) -> int | None:
        """Return the offset of the first cell with invalid quoting before `end_offset`, or None."""
        if '"' not in text or not (match := self._well_quoted.match(text, 0, end_offset)):
            return None
        return match.end() if match.end() < end_offset else None

    def _parse_batch(
        self, text: str, line_number: int, request: ReadRequest, n_empty_below: int = 0
    ) -> RowBatch:
        """Parse `text`, which starts at `line_number`, with DuckDB if possible, else with `csv`."""

        def locate_row(row: int) -> str:
            starts = (
                start for start, cells in self._iterate_rows(text, line_number) if is_kept(cells)
            )
            return self.format_location(next(itertools.islice(starts, row, None)))

        def is_kept(cells: list[str]) -> bool:
            return request.streaming or _has_content(cells)

        batch = RowBatch({}, locate_row, decimal=self.decimal)
        n_empty = 0
        requested_names = list(dict.fromkeys([*request.names, *request.verbatim]))
        as_text = {*request.as_text, *request.verbatim}
        scanned = None
        if len(text) >= MIN_DUCKDB_CHARACTERS and len(self.names) > 1:
            scanned = scan_csv(
                text, self._dialect, requested_names, as_text, self.decimal, self._session
            )
        if scanned:
            columns = scanned.columns
            batch.null_marker = scanned.null_marker
            batch.decimal = self.decimal or scanned.decimal
        else:
            columns, n_empty = self._split_columns(
                text, line_number, requested_names, request.streaming
            )
        batch.columns = {name: columns[name] for name in request.names}
        for name in request.verbatim:
            if isinstance(cells := columns[name], TextColumn):
                batch.verbatim[name] = to_verbatim_column(cells)
        if request.streaming and n_empty:
            batch.notes.append(f"Took {format_count(n_empty, 'empty row')} for missing values.")
            n_empty = 0
        if skipped_count := n_empty + n_empty_below:
            batch.notes.append(f"Left out {format_count(skipped_count, 'empty row')}.")
        return batch

    def _split_columns(
        self, text: str, line_number: int, requested_names: list[str], keeps_empty_rows: bool
    ) -> tuple[dict[str, RawColumn], int]:
        """Return the requested columns as text, and the number of empty rows."""
        column_indices = {name: index for index, name in enumerate(self.names)}
        factorizers = {name: TextFactorizer() for name in requested_names}
        codes = {name: [np.empty(0, np.intp)] for name in requested_names}
        rows = (cells for _, cells in self._iterate_rows(text, line_number))
        n_empty = 0
        chunk_rows = max(100, _CELLS_PER_CHUNK // len(self.names))
        for row_chunk in itertools.batched(rows, chunk_rows, strict=False):
            non_empty_rows = list(filter(_has_content, row_chunk))
            n_empty += len(row_chunk) - len(non_empty_rows)
            if columns := list(
                zip(*(row_chunk if keeps_empty_rows else non_empty_rows), strict=True)
            ):
                for name in requested_names:
                    codes[name].append(
                        factorizers[name].encode_cells(columns[column_indices[name]])
                    )
        return {
            column_name: TextColumn(
                factorizers[column_name].values, np.concatenate(codes[column_name])
            )
            for column_name in requested_names
        }, n_empty

    def _iterate_rows(self, text: str, line_number: int) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's first line number and its cells, padded to the column count."""
        separator = self._dialect.separator
        column_count = len(self.names)
        if (quote_offset := self._find_unclosed_quote(text, len(text))) is not None:
            raise self._make_line_error(
                text, line_number, text.count("\n", 0, quote_offset), "a quote that is not closed"
            )
        is_padded = has_padded_quotes(text, separator)
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=is_padded)
        index = 0
        for cells in reader:
            if len(cells) == column_count:
                yield line_number + index, cells
            elif not _has_content(cells):
                if len(cells) > 1 or column_count == 1:
                    yield line_number + index, [""] * column_count
            elif self._dialect.n_needed <= len(cells) < column_count:
                yield line_number + index, [*cells, ""]
            else:
                description = (
                    f"{'fewer' if len(cells) < column_count else 'more'} fields than the table's"
                )
                raise self._make_line_error(
                    text,
                    line_number,
                    index,
                    f"{description} {format_count(column_count, 'column')}",
                )
            index = reader.line_num

    def _make_line_error(
        self, text: str, line_number: int, index: int, description: str
    ) -> UserError:
        line_text = next(itertools.islice(io.StringIO(text), index, None)).strip()
        return UserError(
            f"{self.format_location(line_number + index)} has {description}: "
            f"{quote_text(line_text)}. "
            "Correct it, or pass --skip LINES if the table starts further down."
        )


def _has_content(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _read_sample_lines(stream: Iterator[str]) -> list[str]:
    """Read enough lines from `stream` to detect the dialect, and strip a byte order mark."""
    lines: list[str] = []
    character_count = 0
    for line in stream:
        lines.append(line if lines else line.removeprefix("\ufeff"))
        character_count += len(line)
        if len(lines) >= (
            SAMPLE_LINES if character_count < _SAMPLE_CHARACTERS else SAMPLE_LINES // 10
        ):
            break
    return lines
