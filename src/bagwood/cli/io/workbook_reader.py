"""Read workbooks. A sheet is converted to CSV text, so that the same parsing rules apply."""

import csv
import dataclasses
import datetime as dt
import io
import itertools
from typing import IO, Any

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from bagwood.cli.common.duckdb_session import DuckDBSession
from bagwood.cli.common.messages import UserError, quote_list, quote_text
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io.csv_dialect import SAMPLE_LINES, ExpectedColumns
from bagwood.cli.io.csv_reader import CsvReader
from bagwood.cli.parsing.parsed_table import match_columns

type _Rows = list[list[Any]]
_MAX_SHEET_SCORE = 3


class WorksheetReader(CsvReader):
    def __init__(
        self, rows: _Rows, options: ReadOptions, expected: ExpectedColumns, session: DuckDBSession
    ) -> None:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        decimal_mark = "," if options.decimal == "comma" else "."
        skip = options.skip or 0
        self._row_of_line: list[int] = []  # A cell may span several lines.
        for number, row in enumerate(rows[skip:], start=skip + 1):
            cells = [_format_as_text(cell, decimal_mark) for cell in row]
            writer.writerow(cells)
            self._row_of_line += [number] * (1 + "".join(cells).count("\n"))
        text.seek(0)
        options = dataclasses.replace(options, skip=None if options.skip is None else 0)
        super().__init__(text, options, expected, session, separator=",")
        self.separator = None
        if any(type(cell) is float and not cell.is_integer() for cell in itertools.chain(*rows)):
            self.decimal = options.decimal or "point"

    def format_location(self, line_number: int) -> str:
        return f"Row {self._row_of_line[line_number - 1]:,}"


def open_workbook(
    data: IO[bytes],
    source: str,
    options: ReadOptions,
    expected: ExpectedColumns,
    session: DuckDBSession,
) -> WorksheetReader:
    try:
        with CalamineWorkbook.from_filelike(data) as workbook:
            rows, notes = _choose_sheet(workbook, options.sheet, expected)
    except PasswordError as error:
        raise UserError(f"{source} has a password. Save a copy without it.") from error
    except CalamineError as error:
        raise UserError(
            f"Can't read {source} as a workbook: {error}. Save it again as .xlsx or CSV."
        ) from error
    reader = WorksheetReader(rows, options, expected, session)
    reader.notes[:0] = notes
    return reader


def _choose_sheet(
    workbook: CalamineWorkbook, requested_sheet: str | None, expected: ExpectedColumns
) -> tuple[_Rows, list[str]]:
    """Read `requested_sheet`, or else the first visible sheet with the `expected` columns."""
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets]
    if requested_sheet is not None:
        by_number = {str(number): name for number, name in enumerate(names, start=1)}
        if not (
            name := match_columns(names, [requested_sheet]).get(requested_sheet)
            or by_number.get(requested_sheet)
        ):
            raise UserError(
                f"There is no sheet {quote_text(requested_sheet)}, only {quote_list(names)}."
            )
        return _read_sheet(workbook, name), []
    visible = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    chosen_name = None
    chosen_rows = []
    best_score = 0
    for name in visible:
        rows = _read_sheet(workbook, name)
        if (score := _score_sheet(rows, expected)) > best_score:
            chosen_name = name
            chosen_rows = rows
            best_score = score
        if best_score == _MAX_SHEET_SCORE:
            break
    if chosen_name is None or len(visible) == 1:
        return chosen_rows, []
    other_names = quote_list([name for name in visible if name != chosen_name], limit=5)
    return chosen_rows, [
        f"Read the sheet {quote_text(chosen_name)}, not {other_names}; --sheet overrides."
    ]


def _score_sheet(rows: _Rows, expected: ExpectedColumns) -> int:
    """Score `rows`: 0 if empty, 1 for a cover page, 2 for another table, 3 for the expected one."""
    if not rows:
        return 0
    if any(
        expected.match_header([_format_as_text(cell, ".") for cell in row])
        for row in rows[:SAMPLE_LINES]
    ):
        return _MAX_SHEET_SCORE
    if len(rows[-1]) == 1:
        return 1
    return 2 if expected.names else _MAX_SHEET_SCORE


def _read_sheet(workbook: CalamineWorkbook, name: str) -> _Rows:
    """Return a sheet's rows without leading empty columns. Empty rows keep the numbering."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    if sheet.start is None:
        return []
    return [[]] * sheet.start[0] + sheet.to_python(preserve_errors=True)


def _format_as_text(cell: Any, decimal_mark: str) -> str:
    """Format the value of `cell` as text, ignoring its display format."""
    match cell:
        case str():
            return cell.replace("\r\n", "\n").replace("\r", "\n")
        case bool():
            return "TRUE" if cell else "FALSE"
        case float():
            is_integer = cell.is_integer() and abs(cell) < 2**63
            return str(int(cell)) if is_integer else repr(cell).replace(".", decimal_mark)
        case dt.timedelta():
            time = (dt.datetime.min + (cell - dt.timedelta(cell.days))).time()
            return f"{cell.days} days {time}" if cell.days else str(time)
        case CellError():
            return cell.value
    return str(cell)
