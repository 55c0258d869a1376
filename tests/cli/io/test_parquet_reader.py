from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bagwood.cli.common.messages import UserError
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io.read_table import read_file


def read_back(path, columns, **options):
    pq.write_table(pa.table(columns), path)
    parsed_table = read_file(path, ReadOptions(**options))
    return {name: values.tolist() for name, values in parsed_table.columns.items()}


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ([2**53 + 1, None], [2**53 + 1, None]),
        ([0.5, float("nan")], [0.5, None]),
        (["007", "NA"], ["007", "NA"]),
        ([True, None], [True, None]),
        ([None, None], [None, None]),
        ([Decimal("1.25"), None], [1.25, None]),
        (pa.array(["a", None]).dictionary_encode(), ["a", None]),
        ([date(2024, 1, 31), None], [datetime(2024, 1, 31), None]),
        ([time(9, 30), None], [timedelta(hours=9.5), None]),
        (pa.array([time(9, 30), None], pa.time64("ns")), [timedelta(hours=9.5), None]),
        ([datetime(2024, 1, 31, 5, tzinfo=UTC), None], [datetime(2024, 1, 31, 5), None]),
    ],
)
def test_parquet_types_preserve_values(tmp_path, written, read):
    name = 'it\'s "x"'
    assert read_back(tmp_path / "table.parquet", {name: written}) == {name: read}


def test_read_options_apply_to_parquet(tmp_path):
    columns = {"zip": [8001, 150], "age": [-1, 30], "tags": [[1], [2]]}
    with pytest.raises(UserError, match=r"'tags' is of type list.*--drop"):
        read_back(tmp_path / "table.parquet", columns)
    options = {"drop": ("tags",), "categorical": ("zip",), "missing": ("-1",)}
    expected = {"zip": ["8001", "150"], "age": [None, 30]}
    assert read_back(tmp_path / "table.parquet", columns, **options) == expected


@pytest.mark.parametrize("name", ["t[1].parquet", "t*.parquet", "t?.parquet", "t'\".PARQUET"])
def test_file_name_is_not_expanded_as_glob_or_partition(tmp_path, name):
    directory = tmp_path / "year=2024"
    directory.mkdir()
    pq.write_table(pa.table({"x": [1]}), directory / "t1.parquet")
    assert read_back(directory / name, {"x": [2]}) == {"x": [2]}


def test_corrupt_file_is_rejected(tmp_path):
    path = tmp_path / "table.parquet"
    path.write_text("x,y\n1,2\n" * 10)
    with pytest.raises(UserError, match=r"Can't read 'table\.parquet'"):
        read_file(path, ReadOptions())


def test_names_differing_only_in_case_are_distinct(tmp_path):
    columns = {"point": [{"a": 1, "b": [2]}], "a": [3], "A": [4]}
    assert read_back(tmp_path / "t.parquet", columns, drop=("point",)) == {"a": [3], "A": [4]}


def test_id_column_preserves_type_or_digits(tmp_path):
    table = {"n": [2**60], "day": [date(2024, 1, 31)], "cost": [Decimal("1.50")]}
    pq.write_table(pa.table(table), path := tmp_path / "table.parquet")
    copied = read_file(path, ReadOptions(), verbatim=list(table)).verbatim
    assert {name: values.tolist() for name, values in copied.items()} == table | {"cost": ["1.50"]}
