from datetime import datetime, timedelta

import pytest

from bagwood.cli.common.messages import UserError
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io.read_table import read_file


@pytest.fixture
def read_column(read_csv):
    def read(cells, separator=",", **options):
        rows = "".join(f'k{separator}"{cell}"\n' for cell in cells)
        columns, notes = read_csv(f"key{separator}x\n{rows}", **options)
        return columns["x"], notes

    return read


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-0.25"],
        ["1.2345e3", "-.25"],
        ["1,234.5", "-0.25"],
        ["1234,5", "-0,25"],
        ["1.234,5", "-0,25"],
        ["1\u202f234,5", "-0,25"],
        ["$1,234.50", "-$0.25"],
        ["1234,5 %", "-0,25 %"],
    ],
)
def test_number_formats_parse_to_same_values(read_column, cells, separator):
    assert read_column(cells, separator)[0] == [1234.5, -0.25]


def test_large_integers_are_parsed_exactly(read_column):
    assert read_column([2**53 + 1, -1])[0] == [2**53 + 1, -1]


def test_ambiguous_decimal_mark_is_resolved_by_column_or_option(read_csv, read_column):
    with pytest.raises(UserError, match=r"'1,234' in column 'x'.*--decimal"):
        read_column(["1,234", "5"], ";")
    assert read_column(["1,234", "5"], ";", decimal="comma")[0] == [1.234, 5]
    assert read_column(["1,234", "5"], ";", decimal="point")[0] == [1234, 5]
    assert read_csv("x;y\n1.234;0,5\n")[0] == {"x": [1234], "y": [0.5]}


def test_mixed_decimal_marks_are_rejected(read_csv):
    with pytest.raises(UserError, match=r"'y' holds numbers, read with a decimal point.*'0,5'"):
        read_csv("x;y\n0.5;0,5\n1.5;1\n")


@pytest.mark.parametrize("marker", ["NA", "?", "n/a", "NaN", "#N/A", "#DIV/0!"])
def test_missing_markers_keep_column_numeric(read_column, marker):
    assert read_column([1, marker, "", 2.5]) == (
        [1, None, None, 2.5],
        f"Read {marker!r} as missing in 'x'.",
    )


def test_missing_option_accepts_text_and_numbers(read_column):
    cells = ["1", "won't say", "-200", "-200.0"]
    assert read_column(cells, missing=("won't say", "-200"))[0] == [1, None, None, None]


def test_type_inference_includes_last_row(read_column):
    assert read_column([*range(30_000), 0.5])[0][-2:] == [29_999, 0.5]
    with pytest.raises(UserError, match=r"'x' holds numbers, but also 'oops' \(line 30,002\)"):
        read_column([*range(30_000), "oops"])


def test_labels_and_codes_stay_text(read_column):
    assert read_column(["yes", "no"]) == (["yes", "no"], "")
    for cells, cause in (["007", "120"], "leading zeros"), (["2", "3", "5more"], "'5more'"):
        values, notes = read_column(cells)
        assert values == cells
        assert cause in notes


def test_categorical_option_keeps_values_verbatim(read_column):
    assert read_column(["1", "1.0", "NA"], categorical=("X",)) == (["1", "1.0", "NA"], "")


def test_dropped_column_is_not_validated(read_csv):
    text = "x,y\n" + "".join(f"{cell},1\n" for cell in [*range(9), "oops"])
    assert read_csv(text, drop=("x",))[0] == {"y": [1] * 10}


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31", "2024-02-01"],
        ["2024/01/31", "2024/02/01"],
        ["2024-01-31T02:00:00+02:00", "2024-02-01T00:00:00Z"],
        ["31/01/2024", "01/02/2024"],
        ["1/31/24", "2/1/24"],
        ["1/31/2024 12:00 AM", "2/1/2024 12:00 AM"],
        ["31.01.2024 00:00", "01.02.2024 00:00"],
        ["31 Jan 2024", "1 February 2024"],
        ["Jan 31, 2024", "Feb 1, 2024"],
        ["Wednesday, January 31st, 2024", "01-FEB-24"],
        ["31.01.24", "01.02.24"],
        ["2024-01-31 00:00:00 UTC", "2024/01/31 19:00 -05:00"],
    ],
)
def test_date_formats_parse_to_same_values(read_column, cells):
    assert read_column([*cells, "NA"])[0] == [datetime(2024, 1, 31), datetime(2024, 2, 1), None]


def test_ambiguous_date_order_requires_option(read_column):
    with pytest.raises(UserError, match=r"'01/02/2024' in column 'x'.*--dates"):
        read_column(["01/02/2024"])
    assert read_column(["01/02/2024"], dates="day-first")[0] == [datetime(2024, 2, 1)]
    assert read_column(["01/02/2024"], dates="month-first")[0] == [datetime(2024, 1, 2)]


@pytest.mark.parametrize("invalid_value", ["soon", "2024-02-30"])
def test_invalid_date_error_names_value(read_column, invalid_value):
    with pytest.raises(UserError, match=f"holds dates, but also '{invalid_value}'"):
        read_column([*(f"2024-01-{day}" for day in range(10, 20)), invalid_value])


def test_infinity_is_rejected_unless_declared_missing(read_column):
    with pytest.raises(UserError, match="'x' holds infinite values"):
        read_column(["1", "-Infinity"])
    assert read_column(["1", "-Infinity"], missing=("-inf",))[0] == [1, None]


@pytest.mark.parametrize(
    "cell", ["\u221212.5", "(12.5)", "12.5-", "($12.50)", "$ (12.50)", "-$12.5", "$-12.5"]
)
def test_accounting_negatives_are_parsed(read_csv, cell):
    assert read_csv(f"x,y\n{cell},a\n1e-3,b\n")[0]["x"] == [-12.5, 0.001]


def test_missing_markers_are_reported_for_each_column(read_csv):
    columns, notes = read_csv(
        "x,y,day\n-9,-9.0,1900-01-01 00:00\n1,2.5,2024-01-01 00:00\n",
        missing=("-9", "1900-01-01", "void"),
    )
    assert [values[0] for values in columns.values()] == [None] * 3
    assert notes == (
        "Read '-9' as missing in 'x', 'y'. Read '1900-01-01' as missing in 'day'. "
        "No cell holds 'void', which --missing names."
    )


def test_times_and_months_parse_as_temporal_values(read_csv):
    columns, _ = read_csv(
        "at,month,season\n9:30,2023-12,2011-12\n18:05:01,2024-01,2012-13\nNA,NA,\n"
    )
    assert columns["at"] == [timedelta(seconds=34_200), timedelta(seconds=65_101), None]
    assert columns["month"] == [datetime(2023, 12, 1), datetime(2024, 1, 1), None]
    assert columns["season"] == ["2011-12", "2012-13", None]


def test_dotted_values_parse_as_times_only_if_not_dates(read_column):
    assert read_column(["18.00.00", "10.03.04"])[0][0] == timedelta(hours=18)
    assert read_column(["1.2.10", "1.3.11"])[0] == ["1.2.10", "1.3.11"]


@pytest.mark.parametrize(
    ("last", "value"), [("NA", None), ("nan", None), ("$5", 5), (2**60 + 1,) * 2]
)
def test_special_value_in_last_row_is_parsed(read_column, last, value):
    assert read_column([*range(1500), last])[0][-2:] == [1499, value]


@pytest.mark.parametrize("invalid_value", ["3_4", "+-1"])
def test_duckdb_only_number_syntax_is_rejected(read_column, invalid_value):
    with pytest.raises(UserError, match="holds numbers, but also"):
        read_column([*range(1500), invalid_value])


def test_missing_marker_may_use_file_decimal_mark(read_column):
    assert read_column(["0,5", "-9,9"], ";", missing=("-9,9",))[0] == [0.5, None]


def test_target_labels_are_merged_case_insensitively(tmp_path):
    (path := tmp_path / "table.csv").write_text("x,y\nA,YES\na,yes\nb,yes\nb,no\n")
    parsed_table = read_file(path, ReadOptions(), ["Y"])
    assert parsed_table.columns["y"].tolist() == ["yes", "yes", "yes", "no"]
    assert parsed_table.columns["x"].tolist() == ["A", "a", "b", "b"]
    assert parsed_table.notes == ["In 'y', read 'YES' as 'yes' (--categorical keeps them apart)."]
    assert read_file(path, ReadOptions(categorical=("y",)), ["y"]).columns["y"][0] == "YES"


def test_dropped_id_is_copied_verbatim(tmp_path):
    (path := tmp_path / "table.csv").write_text("Id,x\n007,1\n,\n1.50,2\nNA,3\n,4\n")
    parsed_table = read_file(path, ReadOptions(drop=("id",)), verbatim=["ID"])
    assert list(parsed_table.columns) == ["x"]
    assert parsed_table.verbatim["Id"].tolist() == ["007", "1.50", "NA", None]
