import io
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client

import bagwood
from bagwood.dask import cluster, indexed_rows
from command import run

__all__ = ["run"]


@pytest.fixture
def parts(run, shop):
    """Write twelve partitions per format. The first is empty, and each has few of the labels."""
    table = shop[0].assign(
        ID=[f"{k:05}" for k in range(4000)], label=shop[2], count=shop[1].round().astype(int) // 3
    )
    table.loc[17, "label"] = None
    for suffix in "parquet", "csv":
        Path(suffix).mkdir()
        for partition_index, row_ids in enumerate([[], *np.array_split(np.arange(4000), 11)]):
            getattr(table.iloc[row_ids], f"to_{suffix}")(
                f"{suffix}/part.{partition_index}.{suffix}", index=False
            )
    Path("parquet/_SUCCESS").touch()
    return table


@pytest.mark.parametrize(
    ("files", "model"), [("parquet", "random-forest"), ("csv/*.csv", "softmax")]
)
def test_file_set_is_fitted_and_predicted_in_order(address, run, parts, files, model):
    scheduler_option = f"--scheduler {address}"
    options = f"--target label --drop ID --drop count --model {model} --trees 20"
    code, out, err = run(f"fit {files} {options} {scheduler_option} --out m --report r.html --json")
    assert code == 0, err
    summary, fitted = json.loads(out), bagwood.load("m")
    assert (summary["rows"], summary["importances"][0]["feature"]) == (3999, "size")
    assert summary["oob_score"] == pytest.approx(fitted.oob_score_) == pytest.approx(0.85, abs=0.06)
    assert any("1 row with no target" in note for note in summary["notes"])
    actual = pd.read_csv(io.StringIO(run(f"predict m {files} {scheduler_option}")[1]), dtype=str)
    assert actual["ID"].tolist() == parts["ID"].tolist()
    assert (actual["prediction"] == fitted.predict(parts[fitted.feature_names_in_])).mean() > 0.999


def test_large_table_is_evaluated_on_sample(address, run, parts, monkeypatch):
    monkeypatch.setattr(indexed_rows, "_OOB_SAMPLE_BYTES", 0)
    monkeypatch.setattr(indexed_rows, "_MIN_OOB_SAMPLE_ROWS", 1000)
    options = f"--target count --drop ID --drop label --trees 20 --scheduler {address}"
    summary, model = json.loads(run(f"fit csv {options} --out m --json")[1]), bagwood.load("m")
    assert summary["oob_score"] == pytest.approx(model.oob_score_)
    assert "measured on a sample" in " ".join(summary["notes"])
    assert (model.classes_.dtype.kind, hasattr(model, "oob_decision_function_")) == ("i", False)


def test_corrupt_file_error_gives_file_name(address, run, parts):
    Path("parquet/part.7.parquet").write_bytes(b"PAR1")
    code, _, err = run(f"fit parquet --target label --scheduler {address}")
    assert (code, "part.7.parquet" in err) == (1, True)


def test_local_workers_bind_loopback_and_match_local_fit(run, monkeypatch):
    hosts, connect = set(), cluster.connect_client

    def record_hosts_and_connect(client):
        if isinstance(client, str):
            with Client(client, set_as_default=False) as inspection_client:
                for pid in [os.getpid(), *inspection_client.run(os.getpid).values()]:
                    sockets = psutil.Process(pid).net_connections()
                    hosts.update(
                        connection.laddr.ip
                        for connection in sockets
                        if connection.status == "LISTEN"
                    )
        return connect(client)

    monkeypatch.setattr(cluster, "connect_client", record_hosts_and_connect)
    assert run("fit shop.csv --target sold --workers 1 --memory-limit 2GB --out a")[::2] == (0, "")
    run("fit shop.csv --target sold --out b")
    assert (hosts, Path("a").read_bytes()) == ({"127.0.0.1"}, Path("b").read_bytes())


def test_column_empty_in_first_file_is_typed_from_other_files(address, run):
    Path("gaps").mkdir()
    Path("gaps/0.csv").write_text("a,m,y\n" + "1,,0\n1,,1\n" * 5)
    Path("gaps/1.csv").write_text(
        "a,m,y\n" + "".join(f"1,{k / 7},{k // 150}\n" for k in range(300))
    )
    summary = json.loads(run(f"fit gaps --target y --trees 8 --scheduler {address} --json")[1])
    assert (summary["features"]["m"], summary["error"] < 0.05) == ("numbers", True)
