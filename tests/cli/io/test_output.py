import csv
import gzip
import json
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from bagwood.cli.common.messages import UserError
from bagwood.cli.io.output import check_not_input, open_output

TEXTS = ["=1+1", "+A1", "-A1", "@x", "\tx", " =1", "-5", "-1.5e3", "007", 'a,"b"\nc', "é"]


def write_and_read(path, *batches):
    with open_output(path, []) as write:
        for batch in batches:
            write(batch)
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        if ".jsonl" in path.name:
            return list(map(json.loads, file))
        return list(csv.DictReader(file, delimiter="\t" if ".tsv" in path.name else ","))


@pytest.mark.parametrize("name", ["o.csv", "o.tsv.gz", "o'[*].parquet", "o.jsonl"])
def test_batches_round_trip_exactly_in_order(tmp_path, name):
    floats = np.random.default_rng(0).normal(size=6000) * 10.0 ** np.arange(-300, 300, 0.1)
    ids = np.arange(6000) + 2**60
    batches = [{"id": ids[part], 'it\'s "p"': floats[part]} for part in np.s_[:10, 10:10, 10:]]
    rows = write_and_read(tmp_path / name, *batches)
    assert [int(row["id"]) for row in rows] == ids.tolist()
    assert [float(row['it\'s "p"']) for row in rows] == floats.tolist()
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("name", ["o.csv", "o.tsv"])
def test_csv_output_escapes_formulas(tmp_path, name):
    rows = write_and_read(tmp_path / name, {"=x": np.array(TEXTS), "-5": np.full(11, -1)})
    assert [row["'=x"] for row in rows] == ["'" + text for text in TEXTS[:6]] + TEXTS[6:]
    assert rows[0]["-5"] == "-1"


@pytest.mark.parametrize("name", ["o.parquet", "o.jsonl"])
def test_parquet_and_json_output_is_not_escaped(tmp_path, name):
    blank = {"=x": np.ma.masked_all(1, object), "n": np.ma.masked_all(1, int)}
    rows = write_and_read(tmp_path / name, blank, {"=x": np.array(TEXTS), "n": np.arange(11)})
    assert rows == [{"=x": None, "n": None}, *({"=x": t, "n": n} for n, t in enumerate(TEXTS))]


def test_parquet_output_preserves_date_types(tmp_path):
    days = np.ma.array(np.array(["2024-01-31"] * 2, "M8[D]"), mask=[False, True])
    rows = write_and_read(tmp_path / "o.parquet", {"day": days, "at": days.astype("M8[s]")})
    assert rows == [
        {"day": date(2024, 1, 31), "at": datetime(2024, 1, 31)},
        {"day": None, "at": None},
    ]


def test_names_differing_in_case_are_preserved_or_rejected(tmp_path):
    batch = {"a": np.array([1]), "A": np.array([2])}
    assert write_and_read(tmp_path / "o.csv", batch) == [{"a": "1", "A": "2"}]
    assert write_and_read(tmp_path / "o.jsonl", batch) == [{"a": 1, "A": 2}]
    with pytest.raises(UserError, match="differ only in letter case"):
        write_and_read(tmp_path / "o.parquet", batch)


@pytest.mark.parametrize("path", [None, Path("-")])
def test_standard_output_is_csv(capsys, path):
    with open_output(path, [Path("-")]) as write:
        write({"ok": np.array([True]), "p": np.array([0.25])})
        write({"ok": np.array([False]), "p": np.array([np.nan])})
    assert capsys.readouterr().out == "ok,p\ntrue,0.25\nfalse,\n"


def test_failed_write_preserves_existing_file(tmp_path):
    (path := tmp_path / "o.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt), open_output(path, []) as write:
        write({"a": np.arange(3)})
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_output_path_aliasing_input_is_rejected(tmp_path):
    (source := tmp_path / "in.csv").write_text("a,b\n")
    (tmp_path / "soft.csv").symlink_to(source)
    (tmp_path / "hard.csv").hardlink_to(source)
    for name in "in.csv", "soft.csv", "hard.csv":
        with pytest.raises(UserError, match="can't be overwritten"):
            check_not_input(tmp_path / name, [tmp_path / "absent.csv", source])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("o.xlsx", "output format"), ("o.parquet.gz", "output format"), ("no/o.csv", "Can't write")],
)
def test_invalid_output_path_is_rejected_on_open(tmp_path, name, cause):
    with pytest.raises(UserError, match=cause):
        open_output(tmp_path / name, []).__enter__()
