import io
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import scipy.sparse
import treelite
from sklearn.linear_model import Ridge

import bagwood
from command import PRICE, SIZE, run

__all__ = ["run"]
RELEASED_FIT_DIRECTORY = Path(__file__).parents[2] / "storage/model_files/format-1/command"


def parse_csv(text):
    return pd.read_csv(io.StringIO(text))


def read_shop_csv():
    return parse_csv(Path("shop.csv").read_text())


@pytest.mark.parametrize(
    ("target", "model"),
    [
        ("sold", name)
        for name in ("cart", "id3", "c4.5", "logistic", "softmax", "svm", "naive_bayes")
    ]
    + [
        ("price", name)
        for name in ("extra-trees", "quantile-forest", "linear", "ridge", "lasso", "knn")
    ],
)
def test_predict_command_matches_loaded_model(run, target, model):
    code, out, err = run(
        f"fit shop.csv --target {target} --model {model} --trees 12 --out m --json"
    )
    summary = json.loads(out)
    assert (code, err, summary["trees"]) == (0, "", 12)
    assert summary["error"] < summary["baseline_error"]
    assert summary["oob_score"] == pytest.approx(bagwood.load("m").oob_score_)
    read_shop_csv().iloc[:, ::-1].to_csv("new.csv", index=False)
    expected = bagwood.load("m").predict(read_shop_csv().drop(columns=target))
    assert parse_csv(run("predict m new.csv")[1])["prediction"].tolist() == pytest.approx(
        list(expected)
    )


def test_predict_outputs_probabilities_sets_intervals_and_quantiles(run):
    run("fit shop.csv --target shelf --out classes")
    actual, X = (
        parse_csv(run("predict classes shop.csv --probabilities --intervals")[1]),
        read_shop_csv(),
    )
    model = bagwood.load("classes")
    probabilities, sets = (
        method(X.drop(columns="shelf")) for method in (model.predict_proba, model.predict_set)
    )
    assert (
        actual[[f"probability_{label}" for label in "ABCD"]].values.tolist()
        == probabilities.tolist()
    )
    assert actual[[f"possible_{label}" for label in "ABCD"]].values.tolist() == sets.tolist()
    run("fit shop.csv --target price --model quantile-forest --out numbers")
    actual = parse_csv(run("predict numbers shop.csv --coverage 0.8 --quantile 0.1")[1])
    model, X = bagwood.load("numbers"), X.drop(columns="price")
    assert actual[["lower", "upper"]].values.tolist() == model.predict_interval(X, 0.8).tolist()
    assert actual["quantile_0.1"].tolist() == model.predict(X, 0.1).tolist()


def test_predict_copies_ids_verbatim_and_escapes_formulas(run):
    rows = [f"{i:04},{'007' if i % 2 else 'A7'},{'=1+1' if i % 2 else 'b'}\n" for i in range(60)]
    Path("train.csv").write_text("TicketId,code,label\n" + "".join(rows))
    Path("new.csv").write_text("code,TicketId\n007,0901\n007,0002\n")
    run("fit train.csv --target label --drop TicketId --out m")
    assert run("predict m new.csv")[1].splitlines() == [
        "TicketId,prediction",
        "0901,'=1+1",
        "0002,'=1+1",
    ]
    assert run("predict m new.csv --id code --out p.parquet")[0] == 0
    assert pd.read_parquet("p.parquet").values.tolist() == [["007", "=1+1"]] * 2


def test_predict_accepts_model_saved_from_python(run):
    X = read_shop_csv()[["size", "shelf"]]
    bagwood.save(model := bagwood.DecisionTreeRegressor().fit(X, np.c_[PRICE, SIZE]), "m")
    assert parse_csv(run("predict m shop.csv")[1]).values.tolist() == model.predict(X).tolist()


def test_predict_applies_parse_settings_saved_by_released_command(run, tmp_path):
    """The model was fitted with day-first dates, decimal commas and `--missing=-999`."""
    shutil.copytree(RELEASED_FIT_DIRECTORY, tmp_path, dirs_exist_ok=True)
    code, out, err = run("predict command_fit.bagwood command_fit.csv")
    assert (code, out) == (0, Path("command_fit_predictions.csv").read_text())
    assert "Read '-999' as missing in 'level'" in err


@pytest.mark.parametrize("path", ["parts/long.csv", "parts --workers 1"])
def test_fit_and_predict_accept_field_above_default_csv_limit(run, path):
    Path("parts").mkdir()
    frame = read_shop_csv().assign(comment=["x" * 150_000] + [""] * 199)
    frame.to_csv("parts/long.csv", index=False)
    assert run(f"fit {path} --target price --drop comment --trees 3 --out m")[::2] == (0, "")
    code, out, _ = run(f"predict m {path}")
    assert (code, len(parse_csv(out))) == (0, 200)


def test_groups_column_defines_oob_units_and_is_not_a_feature(run):
    rng = np.random.default_rng(0)
    patients = pd.DataFrame(
        {"who": range(60), "height": rng.normal(size=60), "ill": rng.random(60) < 0.5}
    )
    patients.loc[patients.index.repeat(5)].to_csv("visits.csv", index=False)
    ungrouped, grouped = (
        json.loads(run(f"fit visits.csv --target ill --json {flag} who")[1])
        for flag in ("--drop", "--groups")
    )
    assert list(grouped["features"]) == ["height"]
    assert ungrouped["error"] < 0.05 < 0.3 < grouped["error"]


def test_fit_reports_target_leakage(run):
    assert "target leakage: 'shelf' alone predicts" in run("fit shop.csv --target sold")[1]
    assert json.loads(run("fit shop.csv --target shelf --json")[1])["leaks"] == []
    read_shop_csv().assign(tax=PRICE / 5).to_csv("taxed.csv", index=False)
    assert json.loads(run("fit taxed.csv --target price --drop size --json")[1])["leaks"] == ["tax"]


def test_set_option_overrides_estimator_parameters(run):
    run(
        "fit shop.csv --target sold --trees auto --set max_depth=2 "
        "--set class-weight=balanced --out m"
    )
    params = bagwood.load("m").get_params()
    assert [params[name] for name in ("n_estimators", "max_depth", "class_weight")] == [
        "auto",
        2,
        "balanced",
    ]


def test_outliers_are_ranked_explained_and_reproduced_by_predict(run):
    frame = read_shop_csv().assign(name=[f"n{i}" for i in range(200)])
    frame.loc[7, ["size", "price"]] = 50, 999
    frame.to_csv("odd.csv", index=False)
    summary = json.loads(
        run("outliers odd.csv --id name --contamination 0.02 --out s.csv --save m --json")[1]
    )
    assert (summary["outliers"], summary["top"][0]["row"], summary["top"][0]["ids"]) == (
        4,
        8,
        {"name": "n7"},
    )
    assert set(summary["top"][0]["causes"][:2]) == {"size = 50", "price = 999"}
    assert parse_csv(Path("s.csv").read_text())["is_outlier"].sum() == 4
    assert run("predict m odd.csv")[1] == Path("s.csv").read_text()


def test_embed_writes_table_or_sparse_matrix(run):
    leaves = parse_csv(run("embed shop.csv --trees 3 --save m")[1])
    assert leaves.values.tolist() == bagwood.load("m").apply(read_shop_csv()).tolist()
    run("embed shop.csv --trees 3 --out code.npz")
    assert (
        scipy.sparse.load_npz("code.npz") != bagwood.load("m").transform(read_shop_csv())
    ).nnz == 0


def test_exports_load_in_target_libraries(run):
    run("fit shop.csv --target price --drop sold --drop shelf --trees 3 --out m")
    for arguments in "m.onnx", "m.tl", "m.bin --to sklearn":
        assert run(f"export m --out {arguments}")[0] == 0
    X = read_shop_csv()[["noise", "size"]]
    expected = bagwood.load("m").predict(X)
    onnx.checker.check_model("m.onnx")
    np.testing.assert_allclose(pickle.loads(Path("m.bin").read_bytes()).predict(X), expected)
    actual = treelite.gtil.predict(treelite.Model.deserialize("m.tl"), X.to_numpy())
    np.testing.assert_allclose(actual.ravel(), expected)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("fit shop.csv --target sold --out shop.csv", "shop.csv"),
        ("fit shop.csv --target sold --report ./shop.csv", "shop.csv"),
        ("predict m shop.csv --out shop.csv", "shop.csv"),
        ("outliers shop.csv --save shop.csv", "shop.csv"),
        ("embed shop.csv --out shop.csv", "shop.csv"),
        ("report m shop.csv --out m", "'m'"),
        ("export m --to onnx --out m", "'m'"),
        ("fit shop.csv --target sold --out a --report a", "both named"),
        ("fit shop.csv --target sold --out absent/m", "directory doesn't exist"),
        ("fit shop.csv --target sold --model lasso", "lasso can't do classification"),
        ("fit shop.csv --target sold --set max_dept=3", "max_depth"),
        ("fit shop.csv --target sold --set max_depth=deep", "'max_depth' parameter"),
        ("fit shop.csv --target sold --out old.csv", "is a table path"),
        ("fit shop.csv --target sold --out=-", "is a table path"),
        ("fit shop.csv --target price --set max_samples=50.0 --out m", "Too few rows"),
        ("predict absent shop.csv", "No such file"),
        ("predict shop.csv m", "as a model"),
        ("predict m shop.csv --probabilities", "needs a classifier"),
        ("predict m shop.csv --quantile 0.5", "needs --model quantile-forest"),
        ("predict m shop.csv --json", "Pass --out"),
        ("predict m few.csv --out old.csv", "'size'"),
        ("report m", "a table and --target"),
        ("report m head.csv", "not the table that the model was fitted on"),
        ("export m --out model.txt", "Pass --to"),
    ],
)
def test_invalid_command_reports_cause_and_modifies_no_file(run, command, cause):
    run("fit shop.csv --target price --trees 3 --out m")
    read_shop_csv().drop(columns="size").to_csv("few.csv", index=False)
    read_shop_csv().head(50).to_csv("head.csv", index=False)
    Path("old.csv").write_text("kept")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, _, err = run(command)
    assert (code, cause in err) == (1, True), err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_closed_output_pipe_exits_silently(run):
    run("fit shop.csv --target price --trees 3 --out m")
    pd.concat([read_shop_csv()] * 200).to_csv("long.csv", index=False)
    command, pipe = [sys.executable, "-m", "bagwood", "predict", "m", "-"], subprocess.PIPE
    with (
        Path("long.csv").open() as rows,
        subprocess.Popen(command, stdin=rows, stdout=pipe, stderr=pipe) as process,
    ):
        assert process.stdout.readline() == b"prediction\n"
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")


def test_dropped_columns_are_ignored_by_predict_and_report(run):
    read_shop_csv().assign(secret="x", junk=[*range(199), "?!"]).to_csv(
        "t.csv", index=False, sep=";", decimal=","
    )
    run("fit t.csv --target price --drop secret --drop junk --trees 9 --out m")
    assert run("predict m t.csv")[1].startswith("prediction\n")
    assert run("report m t.csv")[::2] == (0, "")


def test_boolean_column_matches_pandas_parsing(run):
    read_shop_csv().assign(big=SIZE > 0)[["big", "price"]].to_csv("t.csv", index=False)
    run("fit t.csv --target price --trees 3 --out m")
    expected = parse_csv(run("predict m t.csv")[1])["prediction"].tolist()
    assert bagwood.load("m").predict(pd.read_csv("t.csv")[["big"]]).tolist() == pytest.approx(
        expected
    )


def test_export_rejects_numeric_missing_marker(run):
    run("fit shop.csv --target price --missing=-999 --trees 3 --out m")
    assert "reads '-999' as missing" in run("export m --out m.onnx")[2]


@pytest.mark.parametrize("as_array", [False, True])
def test_sklearn_members_receive_their_training_input_type(run, as_array):
    X = read_shop_csv()[["noise", "size"]]
    X.assign(price=PRICE).to_csv("t.csv", index=False)
    X = X.to_numpy() if as_array else X
    model = bagwood.BaggingRegressor(Ridge(), 30, oob_score=True, random_state=0).fit(X, PRICE)
    bagwood.save(model, "m")
    actual = parse_csv(run("predict m t.csv --drop price")[1])["prediction"]
    np.testing.assert_allclose(actual, model.predict(X))
    assert run("report m t.csv --target price")[::2] == (0, "")


def test_date_and_time_classes_are_formatted_in_headers(run):
    classes = {"day": ["2024-01-01", "2024-02-01"] * 100, "time": ["08:30", "11:00"] * 100}
    read_shop_csv().assign(**classes).to_csv("t.csv", index=False)
    for target, heading in ("day", "probability_2024-01-01,"), ("time", "probability_8:30:00,"):
        run(f"fit t.csv --target {target} --trees 3 --out m")
        assert heading in run("predict m t.csv --probabilities")[1]


def test_merged_model_reads_categories_and_columns_of_all_members(run):
    X = pd.DataFrame({"code": ["a", "007", "NA"] * 20, "sold": [True, False] * 30})
    y = np.tile([0.0, 5.0, 9.0], 20) + X["sold"]
    first = X.assign(code="a", sold=np.nan)
    model = bagwood.merge(
        [bagwood.BaggingRegressor(None, 5).fit(X_train, y) for X_train in (first, X)]
    )
    bagwood.save(model, "m")
    X.to_csv("new.csv", index=False)
    code, out, err = run("predict m new.csv")
    assert parse_csv(out)["prediction"].tolist() == pytest.approx(list(model.predict(X)))
    assert (code, err) == (0, "")
