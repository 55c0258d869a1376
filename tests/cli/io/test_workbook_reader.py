from datetime import date, datetime, time, timedelta

import pytest
import xlsxwriter

from bagwood.cli.common.messages import UserError
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io.read_batches import read_batches
from bagwood.cli.io.read_table import read_file
from bagwood.data import Schema

_FORMATS = {date: "dd/mm/yy", datetime: "dd/mm/yy hh:mm", time: "hh:mm", timedelta: "[h]:mm"}


@pytest.fixture
def save(tmp_path):
    def save(corner=(0, 0), **sheets):
        with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as workbook:
            for name, rows in sheets.items():
                worksheet = workbook.add_worksheet(name)
                for i, row in enumerate(rows, start=corner[0]):
                    for j, cell in enumerate(row, start=corner[1]):
                        if cell == "#DIV/0!":
                            worksheet.write_formula(i, j, "=1/0", None, cell)
                        else:
                            style = {"num_format": _FORMATS.get(type(cell), "General")}
                            worksheet.write(i, j, cell, workbook.add_format(style))
        return path

    return save


def read_columns_and_notes(path, needed=(), **options):
    parsed_table = read_file(path, ReadOptions(**options), needed)
    return {name: values.tolist() for name, values in parsed_table.columns.items()}, " ".join(
        parsed_table.notes
    )


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([1.234, 5], [1.234, 5]),
        ([0.1 + 0.7, "2.5", "#DIV/0!", None], [0.1 + 0.7, 2.5, None, None]),
        (["007", "120"], ["007", "120"]),
        ([7, "A", 'two,\n"lines"'], ["7", "A", 'two,\n"lines"']),
        ([True, False], [True, False]),
        (
            [date(2024, 2, 1), datetime(2024, 1, 2, 9)],
            [datetime(2024, 2, 1), datetime(2024, 1, 2, 9)],
        ),
        ([time(9, 30)], [timedelta(hours=9.5)]),
        ([timedelta(hours=26)], [timedelta(hours=26)]),
    ],
)
def test_cell_types_parse_to_expected_values(save, cells, values):
    path = save(Data=[["key", "x"], *(["k", cell] for cell in cells)])
    assert read_columns_and_notes(path)[0]["x"] == values


def test_table_is_located_among_titles_and_margins(save):
    rows = [["Sales"], [], ["a", "b", "c"], [1, "#DIV/0!", 3], [4, 5, 6], ["Source: us"]]
    columns, notes = read_columns_and_notes(save((2, 1), Data=rows))
    assert columns == {"a": [1, 4], "b": [None, 5], "c": [3, 6]}
    assert all(text in notes for text in ("'Sales'", "'Source: us'", "'#DIV/0!' as missing in 'b'"))
    assert read_columns_and_notes(save((2, 1), Data=rows), skip=4)[0] == columns


def test_numeric_cell_ignores_decimal_mark_of_text_cells(save):
    path = save(Data=[["a", "b"], [1.234, "0,5"], [1, "1,5"]])
    with pytest.raises(UserError, match=r"'b' holds numbers, read with a decimal point"):
        read_columns_and_notes(path)
    assert read_columns_and_notes(path, decimal="comma")[0] == {"a": [1.234, 1], "b": [0.5, 1.5]}


def test_sheet_is_selected_by_option_or_target(save):
    path = save(Empty=[], Notes=[["by", "on"], ["us", "it"]], Data=[["x", "y"], [1, 2]])
    columns, notes = read_columns_and_notes(path, ["Y"])
    assert columns == {"x": [1], "y": [2]}
    assert notes == "Read the sheet 'Data', not 'Empty', 'Notes'; --sheet overrides."
    assert (
        read_columns_and_notes(path, sheet="data")
        == read_columns_and_notes(path, sheet="3")
        == (columns, "")
    )
    with pytest.raises(UserError, match="no sheet 'Date', only 'Empty', 'Notes', 'Data'"):
        read_columns_and_notes(path, sheet="Date")


def test_cover_sheet_is_skipped(save):
    assert read_columns_and_notes(save(Cover=[["Made by us"]], Data=[["x", "y"], [1, 2]]))[0] == {
        "x": [1],
        "y": [2],
    }


def test_parse_error_gives_sheet_row(save):
    path = save((1, 0), Data=[["t", "x"], ["two\nlines", 1], ["u", "oops"]])
    schema = Schema.learn({"x": [1, 2]})[0]
    with (
        pytest.raises(UserError, match="Row 4 has 'oops'"),
        read_batches(path, ReadOptions(), schema, {}) as batches,
    ):
        next(batches)


def test_corrupt_workbook_is_rejected(save):
    path = save(Data=[["a", "b"], [1, 2]])
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"Can't read 'book\.xlsx' as a workbook"):
        read_columns_and_notes(path)
