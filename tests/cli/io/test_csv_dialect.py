import gzip

import pytest

from bagwood.cli.common.messages import UserError

CLEAN_CSV = "city,size,sold\nZürich,1.5,yes\nNew York,20.25,no\nOslo,3,yes\n"
EXPECTED_COLUMNS = {
    "city": ["Zürich", "New York", "Oslo"],
    "size": [1.5, 20.25, 3],
    "sold": ["yes", "no", "yes"],
}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        CLEAN_CSV.rstrip(),
        "\ufeff" + CLEAN_CSV,
        *(CLEAN_CSV.replace(",", separator) for separator in (";", "\t", "|", ", ")),
        *(CLEAN_CSV.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n  \n")),
        CLEAN_CSV.replace("\n", "\r\n", 2),
        CLEAN_CSV.replace("Oslo", '"Oslo"'),
        CLEAN_CSV.replace("no", '   "no" '),
        "\ufeffsep=;\r\n" + CLEAN_CSV.replace(",", ";") + "\x1a",
        "sep=:\n" + CLEAN_CSV.replace(",", ":"),
        CLEAN_CSV.replace("ü", "u\u0308").replace(" ", "\xa0"),
    ],
)
def test_csv_dialects_parse_to_same_table(read_csv, text):
    assert read_csv(text) == (EXPECTED_COLUMNS, "")


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("Sales\n\n" + CLEAN_CSV, "1 line above the table: 'Sales'"),
        ("Sales,,\n,,\n" + CLEAN_CSV, "1 line above the table: 'Sales'"),
        (CLEAN_CSV + "\nSource: us\n", "1 line below the table: 'Source: us'"),
        (CLEAN_CSV + "Source: us,,\n", "1 line below the table: 'Source: us'"),
        (CLEAN_CSV + "Total,24.75,\n", "1 line below the table: 'Total,24.75'"),
        (CLEAN_CSV.replace("Oslo", ",,\nOslo") + ",,\n", "2 empty rows"),
    ],
)
def test_title_and_footer_lines_are_skipped_and_reported(read_csv, text, note):
    assert read_csv(text) == (EXPECTED_COLUMNS, f"Left out {note}.")


def test_rows_resembling_footer_are_kept(read_csv):
    assert read_csv('a,b,c\nx,y,"two\nlines"\n')[0]["c"] == ["two\nlines"]
    assert read_csv("a,b,c\n1,2,3\n4,,\n")[0]["a"] == [1, 4]
    assert read_csv("a,b\nx,1\ny,\n")[0]["a"] == ["x", "y"]
    assert read_csv("a,b\nTotal,1\nMen,2\nTotal,3\n")[0]["b"] == [1, 2, 3]


@pytest.mark.parametrize("position", [0, 5, 30_000])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1,2", "fewer fields"),
        ("1,2,3,4", "more fields"),
        ("1,2,3,", "more fields"),
        ('1,2,"3', "a quote"),
    ],
)
def test_malformed_line_error_gives_line_number(read_csv, position, line, cause):
    text = "a,b,c\n" + "1,2,3\n" * position + line + "\n" + "1,2,3\n" * 5
    with pytest.raises(UserError, match=f"Line {position + 2:,} has {cause}"):
        read_csv(text)


def test_skip_option_ignores_leading_lines(read_csv):
    assert read_csv("made,by,us\n" + CLEAN_CSV, skip=1) == (EXPECTED_COLUMNS, "")


def test_numeric_first_row_requires_header_option(read_csv):
    with pytest.raises(UserError, match="--no-header"):
        read_csv("1,2,x\n3,4,y\n")
    assert read_csv("1,x\n3,y\n", header=False)[0] == {"column1": [1, 3], "column2": ["x", "y"]}
    assert read_csv("2023,2024\n3,4\n", header=True)[0] == {"2023": [3], "2024": [4]}


def test_duplicate_and_empty_column_names_are_made_unique(read_csv):
    columns, notes = read_csv('a,A,a,,"it\'s ""b"""\n1,2,3,4,5\n')
    assert columns == {"a": [1], "A": [2], "a_2": [3], "column4": [4], 'it\'s "b"': [5]}
    assert "repeats the name 'a'" in notes


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_encoding_option(read_csv, encoding):
    with pytest.raises(UserError, match="--encoding"):
        read_csv(CLEAN_CSV.encode(encoding))
    assert read_csv(CLEAN_CSV.encode(encoding), encoding=encoding)[0] == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "is empty"), ("\n \n", "is empty"), ("a,b\n", "no rows"), ("a b\n1 2\n", "one column")],
)
def test_file_without_table_is_rejected(read_csv, text, cause):
    with pytest.raises(UserError, match=cause):
        read_csv(text)


def test_trailing_separator_is_accepted(read_csv):
    for text in "a,b\n1,2,\n3,4,\n", "a,b,\n1,2\n3,4\n":
        assert read_csv(text)[0] == {"a": [1, 3], "b": [2, 4], "column3": [None, None]}


def test_gzip_file_is_read_unless_truncated(read_csv):
    assert read_csv(gzip.compress(CLEAN_CSV.encode())) == (EXPECTED_COLUMNS, "")
    with pytest.raises(UserError, match="truncated"):
        read_csv(gzip.compress(CLEAN_CSV.encode())[:-12])
