import re
import subprocess
import sys
from importlib.metadata import distributions, version

import numpy as np
import pytest

import bagwood
from bagwood.cli.commands import fit
from command import NOISE, PRICE, SIZE, run

__all__ = ["run"]


def get_top_feature(out):
    return re.search(r"^Feature .*\n(\S+)", out, re.MULTILINE)[1]


@pytest.mark.parametrize("model", ["random-forest", "extra-trees"])
def test_fit_classification_reports_error_and_top_feature(run, model):
    code, out, err = run(f"fit shop.csv --target SOLD --model {model}")
    assert (code, err) == (0, "")
    assert "200 rows and 5 columns from 'shop.csv'" in out
    assert "classification of 'sold'" in out
    assert float(re.search(r"([\d.]+)% of rows misclassified", out)[1]) < 3
    assert "25.00% by always predicting 'no'" in out
    assert get_top_feature(out) == "shelf"


@pytest.mark.parametrize(
    ("model", "estimator"),
    [("random-forest", "RandomForestRegressor"), ("extra-trees", "ExtraTreesRegressor")],
)
def test_fit_regression_prints_estimator_metrics(run, model, estimator):
    _, out, _ = run(
        f"fit shop.csv --target price --drop sold --drop shelf --model {model} --trees 40 --seed 3"
    )
    forest = getattr(bagwood, estimator)(n_estimators=40, random_state=3, oob_score=True)
    forest.fit({"noise": NOISE, "size": SIZE}, PRICE)
    rmse = np.sqrt(np.mean((forest.oob_prediction_ - PRICE) ** 2))
    assert f"RMSE {rmse:.4g} (R² {forest.oob_score_:.3f})" in out
    assert f"RMSE {PRICE.std():.4g} by always predicting the mean" in out
    importance = bagwood.inspection.oob_importance(forest, {"noise": NOISE, "size": SIZE}, PRICE)
    printed = re.search(r"size +numbers +(\S+) +(\S+)", out).groups()
    expected = importance.importances_mean[1], importance.importances_std[1]
    assert [float(text.replace(",", "")) for text in printed] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("target", ["sold", "price"])
def test_fit_omits_rows_without_oob_prediction(run, target):
    code, out, err = run(f"fit shop.csv --target {target} --trees 1")
    assert (code, err) == (0, "")
    assert 100 < int(re.search(r"The error omits (\d+) rows", out)[1]) < 150  # About 63%.
    assert "nan" not in out


def test_markup_and_control_characters_print_literally(run, tmp_path):
    text = "[red]a[/red],b\x1b[2J,:smile:\n" + "1,2,[bold]\n" * 6 + "3,4,\x07\n" * 4
    (tmp_path / "odd'[1].csv").write_text(text)
    _, out, _ = run("fit odd'[1].csv --target :smile:")
    for literal in "[red]a[/red]", r"b\x1b[2J", "':smile:'", "'[bold]'":
        assert literal in out
    assert "\x1b" not in out


def test_demo_reports_error_and_baseline(run):
    code, out, _ = run("demo")
    assert code == 0
    assert "569 rows and 31 columns" in out
    assert 2 < float(re.search(r"([\d.]+)% of rows misclassified", out)[1]) < 6
    assert "37.26% by always predicting 'benign'" in out


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("absent.csv --target sold", 1, "No such file"),
        ("absent.parquet --target sold", 1, "No such file"),
        ("*.tsv --target sold", 1, "has no Parquet, CSV"),
        ("shop.csv --target prise", 1, "Did you mean 'price'?"),
        ("shop.csv --target zzz", 1, "The columns are 'noise', 'size'"),
        ("shop.csv --target sold --drop sold", 1, "can't be dropped"),
        ("shop.csv --target sold --encoding klingon", 1, "no text encoding 'klingon'"),
        ("shop.csv --target price --task classification", 1, "too many to be classes"),
        ("shop.csv --target sold --trees 0", 2, "--trees"),
        ("shop.csv", 2, "--target"),
    ],
)
def test_invalid_arguments_give_message_and_exit_code(run, arguments, code, cause):
    exit_code, _, err = run(f"fit {arguments}")
    assert exit_code == code
    assert cause in err


def test_keyboard_interrupt_exits_with_130(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(fit, "configure_and_time_fit", interrupt)
    code, _, err = run("demo")
    assert (code, err) == (130, "")


@pytest.mark.skipif(not any(distributions(name="bagwood")), reason="bagwood is not installed")
def test_version_option_prints_package_version(run):
    assert run("--version") == (0, version("bagwood") + "\n", "")


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "bagwood", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "fit" in process.stdout
    assert not re.search(r"\| +(numpy|numba|sklearn|duckdb)$", process.stderr, re.MULTILINE)


def test_fit_reports_id_columns(run, tmp_path):
    rows = [f"{i},guest {i},{i * 1000},{i / 7},{i % 2}\n" for i in range(60)]
    (tmp_path / "guests.csv").write_text(",name,income,height,paid\n" + "".join(rows))
    _, out, _ = run("fit guests.csv --target paid")
    assert "no value repeats in 'column1', 'name'. Exclude" in out


def test_fit_does_not_suggest_invalid_task(run):
    assert "--task" not in run("fit shop.csv --target price --trees 5")[1]


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_fit_metrics_scale_with_extreme_target_unit(run, tmp_path, unit):
    (tmp_path / "far.csv").write_text("x,y\n" + "".join(f"{i},{i * unit}\n" for i in range(100)))
    code, out, err = run("fit far.csv --target y")
    assert (code, err) == (0, "")
    assert f"RMSE {np.arange(100).std() * unit:.4g} by always" in out
    assert float(re.search(r"R² ([\d.]+)", out)[1]) > 0.99
