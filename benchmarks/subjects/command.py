"""Time `bagwood fit` on a CSV file, from start to exit, against a script that does less."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import pandas as pd

from harness import report
from harness.timing import measure_best_time, time_call

SCRIPT = """
import pickle, sys
import pandas as pd
from sklearn.ensemble import RandomForestClassifier

X = pd.read_csv(sys.argv[1])
y = X.pop("target")
for name in X.select_dtypes(exclude="number"):
    X[name] = X[name].astype("category").cat.codes
model = RandomForestClassifier(oob_score=True, n_jobs=int(sys.argv[3])).fit(X, y)
print(model.oob_score_)
with open(sys.argv[2], "wb") as file:
    pickle.dump(model, file)
"""


def _run_python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def run(options: Namespace) -> None:
    """Print one table."""
    help_time = measure_best_time(lambda: _run_python("-m", "bagwood", "--help"))
    report.print_table_header(
        "The command",
        "Both read the file, fit 100 trees, score them out of bag and save the model. bagwood also "
        f"measures importance. Target: 5x on flights. --help takes {help_time:.2f} s; target: 0.3.",
        ["Data", "Seconds", "The script's", "Times faster", "Predicting every row, seconds"],
    )
    for name in options.sets or ["diabetes", "adult", "flights"]:
        with tempfile.TemporaryDirectory() as directory:
            report.print_row(name, *_time_against_script(options, name, Path(directory)))


def _time_against_script(options: Namespace, name: str, directory: Path) -> tuple[str, ...]:
    table, model = directory / "table.csv", directory / "model"
    pd.read_parquet(options.data / f"{name}.parquet").to_csv(table, index=False)
    peer_seconds = time_call(lambda: _run_python("-c", SCRIPT, table, model, options.threads))[0]
    fit = ["fit", table, "--target", "target", "--out", model, "--jobs", options.threads]
    predict = ["predict", model, table, "--out", directory / "predictions.csv"]
    fit_seconds, predict_seconds = (  # The first run may compile.
        min(time_call(lambda job=job: _run_python("-m", "bagwood", *job))[0] for _ in range(2))
        for job in (fit, predict)
    )
    return (
        f"{fit_seconds:.1f}",
        f"{peer_seconds:.1f}",
        report.format_ratio(peer_seconds / fit_seconds),
        f"{predict_seconds:.1f}",
    )
