import gzip
import io
import json
import sys
from datetime import date, datetime, time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bagwood.cli.common.messages import UserError
from bagwood.cli.common.options import ReadOptions
from bagwood.cli.io import csv_reader, json_reader, parquet_reader
from bagwood.cli.io.read_batches import read_batches
from bagwood.cli.io.read_table import read_file
from bagwood.data import Schema


@pytest.fixture
def save(tmp_path):
    """Return a function that writes a string verbatim, or a dict of columns as Parquet."""

    def save(table, name="new.csv"):
        if isinstance(table, dict):
            pq.write_table(pa.table(table), path := tmp_path / f"{name}.parquet")
        else:
            data = table.encode()
            (path := tmp_path / name).write_bytes(gzip.compress(data) if ".gz" in name else data)
        return path

    return save


@pytest.fixture
def train(save):
    """Return a function that gives the (schema, parse settings) of a training table."""

    def train(table, **options):
        parsed_table = read_file(save(table, "train.csv"), ReadOptions(**options))
        return Schema.learn(parsed_table.columns)[0], json.loads(
            json.dumps(parsed_table.parse_settings)
        )

    return train


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(csv_reader, "BATCH_CHARACTERS", 700)
    monkeypatch.setattr(json_reader, "BATCH_CHARACTERS", 7000)
    monkeypatch.setattr(parquet_reader, "BATCH_CELLS", 300)


def read_all_batches(path, model, verbatim=(), optional=(), **options):
    """Return the concatenated columns, verbatim columns, notes and batch count of `path`."""
    with read_batches(path, ReadOptions(**options), *model, verbatim, optional) as batches:
        parsed_tables = list(batches)
    for parsed_table in parsed_tables:
        if model[0].column_names:
            model[0].read(parsed_table.columns, "Model")

    def join(tables):
        return {name: [v for table in tables for v in table[name].tolist()] for name in tables[0]}

    notes = " ".join(note for parsed_table in parsed_tables for note in parsed_table.notes)
    return (
        join([s.columns for s in parsed_tables]),
        join([s.verbatim for s in parsed_tables]),
        notes,
        len(parsed_tables),
    )


def test_columns_match_by_name_and_keep_training_types(save, train):
    model = train("code,size\n007,1.5\nA1,2\n")
    path = save("Extra,SIZE,id,code\n[,3,1.50,007\n],NA,007,12\n")
    columns, copied, notes, _ = read_all_batches(path, model, ["ID"], ["extra", "absent"])
    assert list(columns.items()) == [("code", ["007", "12"]), ("size", [3, None])]
    assert copied == {"id": ["1.50", "007"], "Extra": ["[", "]"]}
    assert notes == (
        "Column 'code' has categories that training lacked, such as '12'. They count as missing. "
        "Read 'NA' as missing in 'size'."
    )
    with pytest.raises(UserError, match=r"needs 1 column that 'new.csv' lacks: 'size'"):
        read_all_batches(save("code,width\n007,1\n"), model)


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("min_duckdb_characters", [1, 2**62])
@pytest.mark.parametrize("name", ["new.csv", "new.csv.gz"])
def test_csv_batches_preserve_all_rows(save, train, monkeypatch, name, min_duckdb_characters):
    monkeypatch.setattr(csv_reader, "MIN_DUCKDB_CHARACTERS", min_duckdb_characters)
    written = {'"two\nlines, ""quoted"""': 'two\nlines, "quoted"', '5" pipe': '5" pipe', "x": "x"}
    cells = np.random.default_rng(0).choice(list(written), 500).tolist()
    rows = [f"{cell},{i},{i}\n" if i % 7 else "lone,,\n" for i, cell in enumerate(cells)]
    path = save("Title\nt,a,b\n" + "".join(rows) + "\nSource: us\n", name)
    model = train("t,a\n" + "".join(f"{cell},1\n" for cell in [*written, "lone"]))
    columns, _, notes, n_batches = read_all_batches(path, model)
    assert columns["a"] == [i if i % 7 else None for i in range(500)]
    assert columns["t"] == [written[c] if i % 7 else "lone" for i, c in enumerate(cells)]
    assert n_batches > 5
    assert notes == (
        "Left out 1 line above the table: 'Title'. Left out 1 line below the table: 'Source: us'."
    )


@pytest.mark.usefixtures("small_batches")
def test_unparsable_value_error_gives_location_in_each_format(save, train):
    model = train("a,b\n1,x\n2,y\n")
    values = [*map(str, range(900)), "oops"]
    text = 'a,b\n1,"two\nlines"\n\n' + "".join(f"{value},x\n" for value in values)
    lines = "\n" + "".join(json.dumps({"a": value, "b": "x"}) + "\n" for value in values)
    for path, location in [
        (save(text), "Line 905"),
        (save(lines, "new.jsonl"), "Line 902"),
        (save({"a": values, "b": values}), "Row 901"),
    ]:
        with pytest.raises(
            UserError, match=f"{location} has 'oops' in column 'a', which held numb"
        ):
            read_all_batches(path, model)


@pytest.mark.usefixtures("small_batches")
def test_parquet_and_json_batches_preserve_row_order(save, train):
    model = train("a,b\n1,x\n2,y\n")
    records = [{"a": i} for i in range(999)] + [{"a": 999, "b": "x"}]
    for path in [
        save("".join(json.dumps(record) + "\n" for record in records), "new.jsonl.gz"),
        save({"a": range(1000), "b": [None] * 999 + ["x"]}),
    ]:
        columns, copied, _, n_batches = read_all_batches(path, model, ["a"])
        assert columns == {"a": list(range(1000)), "b": [None] * 999 + ["x"]}
        assert copied == {"a": list(range(1000))}
        assert n_batches > 1


def test_empty_rows_keep_their_index(save, train):
    columns, _, notes, _ = read_all_batches(save("a,b\n1,2\n,\n\n3,4\n,\n"), train("a,b\n1,2\n"))
    assert columns["a"] == [1, None, 3]
    assert notes == "Took 1 empty row for missing values. Left out 1 empty row."
    columns, *_ = read_all_batches(save('a\n1,5\n\n""\n2\n\n'), train("a\n1\n"))
    assert columns["a"] == [1.5, None, None, 2, None]


def test_saved_parse_settings_resolve_only_ambiguous_formats(save, train):
    model = train("x;day\n0,5;31/01/2024\n-9;01/02/2024\n", missing=("-9",))
    assert read_all_batches(save("x;day\n1,234;03/04/2024\n-9;\n"), model)[0] == {
        "x": [1.234, None],
        "day": [datetime(2024, 4, 3), None],
    }
    assert read_all_batches(save("x,day\n1.234,03/14/2024\n"), model)[0] == {
        "x": [1.234],
        "day": [datetime(2024, 3, 14)],
    }
    with pytest.raises(UserError, match="--decimal"):
        read_all_batches(save("x\tday\n1,234\t\n"), model)


@pytest.mark.usefixtures("small_batches")
def test_inconsistent_date_order_is_rejected(save, train):
    path = save("x,day\n" + "1,03/04/2024\n" * 600 + "1,03/14/2024\n")
    with pytest.raises(UserError, match=r"Line 602 has '03/14/2024'.*day-first; --dates"):
        read_all_batches(path, train("x,day\n1,31/01/2024\n"))


def test_python_schema_parses_csv(save):
    X = {"ok": [True, False], "country": ["NA", "US"], "at": [time(9), time(10)], "zip": [1, 2]}
    model = Schema.learn(X | {"blank": [None, None]}, ["zip"])[0], {}
    path = save("ok,country,at,zip,blank\nTRUE,NA,9:30 PM,02,a\nno,null,,1,b\n")
    assert read_all_batches(path, model)[0] == {
        "ok": [True, False],
        "country": ["NA", None],
        "at": [time(21, 30), None],
        "zip": [2, 1],
        "blank": ["a", "b"],
    }


def test_csv_schema_parses_parquet(save, train):
    model = train("sold,code,day,size\nTRUE,007,2024-01-31,1\nFALSE,120,2024-02-01,2\n")
    table = {"sold": [True, None], "code": [7.0, 5.0], "day": [date(2024, 1, 2), None]}
    assert read_all_batches(save(table | {"size": ["1.5", "NA"]}), model)[0] == {
        "sold": [True, None],
        "code": ["007", "5"],
        "day": [datetime(2024, 1, 2), None],
        "size": [1.5, None],
    }
    with pytest.raises(UserError, match="Row 1 has '20240102' in column 'day', which held dates"):
        read_all_batches(save(table | {"size": [1, 2], "day": [20240102, 1]}), model)


def test_unnamed_columns_match_by_position(save):
    model = Schema.learn(np.ones((2, 2)))[0], {}
    assert read_all_batches(save("id,p,q\nA,1,2\n"), model, ["id"])[0] == {"p": [1], "q": [2]}
    with pytest.raises(UserError, match=r"takes 2 columns by position.*has 3"):
        read_all_batches(save("id,p,q\nA,1,2\n"), model)


def test_header_option_is_inherited_from_training(save, train):
    model = train("1,a\n2,b\n", header=False)
    assert read_all_batches(save("3,b\n"), model)[0] == {"column1": [3], "column2": ["b"]}


def test_percent_sign_mismatch_is_reported(save, train):
    assert (
        "percent signs in training"
        in read_all_batches(save({"rate": [0.12]}), train("rate\n12%\n"))[2]
    )


def test_infinity_error_gives_line_and_column(save, train):
    with pytest.raises(UserError, match="Line 3 has '-inf' in column 'a'"):
        read_all_batches(save("a,b\n1,2\n-inf,3\n"), train("a,b\n1,2\n"))


@pytest.mark.parametrize(
    "parse_settings",
    [[], {"decimal": []}, {"orders": {"a": ["x"]}}, {"missing": "NA"}, {"kinds": {"a": "sql"}}],
)
def test_invalid_parse_settings_are_rejected(save, train, parse_settings):
    with pytest.raises(UserError, match="model file is damaged"):
        read_all_batches(save("a,b\n1,2\n"), (train("a,b\n1,2\n")[0], parse_settings))


def test_standard_input_accepts_each_format(save, train, monkeypatch):
    model = train("a,b\n1,x\n")
    for path in (
        save("a,b\n1,x\n"),
        save("a,b\n1,x\n", "new.gz"),
        save('{"a": 1, "b": "x"}\n'),
        save({"a": [1], "b": ["x"]}),
    ):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
        assert read_all_batches(Path("-"), model)[0] == {"a": [1], "b": ["x"]}


@pytest.mark.usefixtures("small_batches")
def test_inconsistent_decimal_mark_is_rejected(save, train, monkeypatch):
    monkeypatch.setattr(csv_reader, "MIN_DUCKDB_CHARACTERS", 1)
    path = save("x;y\n" + "1.234;1\n" * 600 + "0.5;1\n" * 600)
    with pytest.raises(UserError, match=r"Line 602 has '0\.5'.*a comma; --decimal"):
        read_all_batches(path, train("x;y\n0,5;1\n"))


@pytest.mark.filterwarnings("ignore:.*numbers as text")
def test_typed_categorical_columns_match_training_categories(save, train):
    table = {"n": [1.0], "at": [datetime(2024, 1, 31)], "time": [time(9)], "ok": [True]}
    columns, *_ = read_all_batches(save(table), train(table, categorical=tuple(table)))
    assert list(columns.values()) == [["1.0"], ["2024-01-31 00:00:00"], ["09:00:00"], ["true"]]
