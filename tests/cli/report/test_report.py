import base64
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.image
import numpy as np
import pandas as pd
import pytest

import bagwood
from bagwood.cli.modeling.training_data import build_training_data
from bagwood.cli.parsing.parsed_table import ParsedTable
from bagwood.cli.report.partial_dependence import compute_partial_dependence
from command import NOISE, PRICE, SIZE, run

__all__ = ["run"]
SCRIPT_TAG = "<script>document.title='ran'</script>"


def extract_chart_texts(page):
    """Return the text of each SVG chart in `page`. Malformed XML raises an error."""
    sources = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return [
        "".join(ElementTree.fromstring(base64.b64decode(source)).itertext()) for source in sources
    ]


def write_markup_table():
    days = pd.date_range("2024-01-01", periods=200)
    columns = {
        SCRIPT_TAG: SIZE,
        "$価格_$\x07": NOISE,
        "day": days,
        "<b>": np.where(SIZE > 0, "<i>", "a&b"),
    }
    pd.DataFrame(columns).to_csv("odd.csv", index=False)


@pytest.mark.parametrize(
    ("target", "task_heading"), [("shelf", "Confusion matrix"), ("price", "Residuals")]
)
def test_saved_model_report_matches_fit_report(run, target, task_heading):
    run(f"fit shop.csv --target {target} --drop noise --trees 20 --out m --report first.html")
    assert run("report m shop.csv")[0] == 0
    page = Path("report.html").read_text()
    headings = [
        "Error curve",
        task_heading,
        "Permutation importance",
        "Calibration",
        "Partial dependence",
        "Notes on the data",
    ]
    assert re.findall("<h2>(.*)</h2>", page) == headings
    assert page.partition("Notes on")[0] == Path("first.html").read_text().partition("Notes on")[0]
    assert not re.search(r"(src|href)=\"(?!data:)", page)


def test_confusion_matrix_counts_oob_predictions(run):
    run("fit shop.csv --target shelf --out m --report r.html")
    counts = re.findall(r'<td style="[^"]*">(\d+)</td>', Path("r.html").read_text())
    predicted = bagwood.load("m").oob_decision_function_.argmax(axis=1)
    assert (
        list(map(int, counts))
        == np.bincount(np.arange(200) % 4 * 4 + predicted, minlength=16).tolist()
    )


def test_partial_dependence_recovers_linear_slope():
    columns = {"size": SIZE, "noise": NOISE, "price": PRICE}
    training_data = build_training_data(
        ParsedTable("", {k: np.ma.array(v) for k, v in columns.items()}), "price", None
    )
    dependence = compute_partial_dependence(
        bagwood.BaggingRegressor("linear").fit(training_data.X, PRICE), training_data, "size"
    )
    assert np.polyfit(dependence.values, dependence.means[""], 1)[0] == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize(
    "command", ["report odd.csv --target <b> --out", "outliers odd.csv --id <b> --report"]
)
def test_report_escapes_user_text(run, command):
    write_markup_table()
    assert run(f"{command} r.html")[::2] == (0, "")
    page = Path("r.html").read_text(encoding="utf-8")
    assert ("<script" in page, "<i>" in page, "&lt;script&gt;" in page) == (False, False, True)
    assert command.startswith("outliers") or any(
        SCRIPT_TAG in text for text in extract_chart_texts(page)
    )


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")
def test_browser_renders_report_without_running_scripts(run, tmp_path):
    write_markup_table()
    run("report odd.csv --target <b>")
    disabled_features = ["background-networking", "component-update", "gpu", "quic", "sync"]
    flags = [f"--disable-{name}" for name in disabled_features] + [
        "--no-first-run",
        f"--user-data-dir={tmp_path}/user",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium's sandbox can't run as root.
    command = [
        "chromium",
        "--headless",
        *flags,
        "--window-size=1200,1000",
        (tmp_path / "report.html").as_uri(),
    ]
    process = subprocess.run(
        [*command, "--dump-dom", "--screenshot=page.png"],
        capture_output=True,
        check=True,
        timeout=120,
    )
    assert b"<title>Predicting &lt;b&gt;</title>" in process.stdout
    is_blue = (
        np.abs(matplotlib.image.imread("page.png")[..., :3] * 255 - (0, 114, 178)).max(axis=2) < 2
    )
    assert is_blue[500:].sum() > 2000  # The importance chart's bars.
