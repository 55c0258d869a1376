from datetime import datetime

import pytest

from bagwood.cli.common.messages import UserError
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io.read_table import read_file


@pytest.fixture
def read_json(tmp_path):
    def read(*lines, **options):
        (path := tmp_path / "t[1].jsonl").write_text("\n".join(lines), encoding="utf-8")
        parsed_table = read_file(path, ReadOptions(**options))
        return {name: values.tolist() for name, values in parsed_table.columns.items()}

    return read


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (["9007199254740993", "-1"], [2**53 + 1, -1]),
        (["1", "2.5", "null", "NaN"], [1, 2.5, None, None]),
        (['"007"', '"NA"', '"12"'], ["007", "NA", "12"]),
        (["true", "null"], [True, None]),
        (["1.234", '"NA"', '"2"'], [1.234, None, 2]),
        (['"2024-01-31T01:00:00+01:00"', "null"], [datetime(2024, 1, 31), None]),
        (['"31/01/2024"', '"NA"'], [datetime(2024, 1, 31), None]),
        (['"1.50"', '"2"'], [1.5, 2]),
        (["null"], [None]),
    ],
)
def test_json_values_parse_to_expected_types(read_json, written, read):
    assert read_json(*(f'{{"x": {value}}}' for value in written)) == {"x": read}


def test_keys_from_all_lines_become_columns(read_json):
    columns = read_json('\ufeff{"a": 1, "A": 2}', "", '{"it\'s /~\\"": 3, "a": 4}')
    assert columns == {"a": [1, 4], "A": [2, None], "it's /~\"": [None, 3]}


@pytest.mark.parametrize("line", ['{"a": ', "[1]", "3", "null", '{"a": 1} {"a": 2}'])
def test_malformed_line_error_gives_line_number(read_json, line):
    with pytest.raises(UserError, match="Line 3 is not a JSON object"):
        read_json('{"a": 1}', "", line, '{"a": 1}')


def test_nested_column_is_rejected_unless_dropped(read_json):
    with pytest.raises(UserError, match=r"'tags' is of type list.*--drop"):
        read_json('{"a": 1, "tags": [1]}')
    assert read_json('{"a": 1, "tags": [1]}', drop=("tags",), categorical=("a",)) == {"a": ["1"]}
