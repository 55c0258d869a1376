"""Compare C4.5 with Weka's J48 on the same folds, and time it against J48 and scikit-learn."""

import os
import re
import shutil
import subprocess
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold
from sklearn.tree import DecisionTreeClassifier

from bagwood import C45Classifier, ID3Classifier
from harness import report
from harness.data import BenchmarkData, load_dataset
from harness.timing import measure_best_time

ERROR_SETS = ["votes", "soybean", "german_credit"]
SPEED_SETS = ["adult", "magic", "letters", "covertype"]
CODED = {"soybean"}  # Its integers are category codes.
WEKA = Path(os.environ.get("WEKA_JAR", "/usr/share/java/weka.jar"))


class Result(NamedTuple):
    """What J48 prints."""

    error: float
    n_leaves: int  # Non-empty leaves only.
    seconds: float


def run(options: Namespace) -> None:
    """Print the table of errors and sizes, then that of speeds."""
    if not (WEKA.is_file() and shutil.which("java")):
        raise SystemExit(f"Java or {WEKA} is missing. Install Weka, or name its jar in WEKA_JAR.")
    _report_errors(options)
    _report_fit_times(options)


def _load_categorical(options: Namespace, name: str) -> BenchmarkData:
    data = load_dataset(options.data, name)
    nominal = data.X.columns if name in CODED else data.X.select_dtypes(exclude="number").columns
    return BenchmarkData(data.X.astype(dict.fromkeys(nominal, "category")), data.y)


def _write_arff(path: Path, data: BenchmarkData, n_classes: int) -> None:
    frame = data.X.assign(target=pd.Categorical(data.y, range(n_classes)))
    header, columns = ["@relation data"], {}
    for index, (_, column) in enumerate(frame.items()):
        arff_type = "numeric"
        if column.dtype == "category":
            arff_type = "{" + ",".join(map(str, range(len(column.cat.categories)))) + "}"
            column = column.cat.codes.astype("Int64").mask(column.isna())
        header.append(f"@attribute a{index} {arff_type}")
        columns[index] = column
    rows = pd.DataFrame(columns).to_csv(header=False, index=False, na_rep="?")
    path.write_text("\n".join([*header, "@data", rows]))


def _run_j48(train: BenchmarkData, test: BenchmarkData) -> Result:
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "train.arff"), Path(directory, "test.arff")
        for path, data in zip(paths, (train, test), strict=True):
            _write_arff(path, data, max(train.y.max(), test.y.max()) + 1)
        command = ["java", "-cp", WEKA, "weka.classifiers.trees.J48", "-t", paths[0]]
        text = subprocess.check_output([*command, "-T", paths[1]], text=True)
    n_wrong = int(re.findall(r"Incorrectly Classified Instances +(\d+)", text)[-1])
    n_leaves = int(re.findall(r"Number of Leaves\s*:\s*(\d+)", text)[0]) - text.count("(0.0)")
    seconds = float(re.findall(r"Time taken to build model: ([\d.]+)", text)[0])
    return Result(n_wrong / len(test), n_leaves, seconds)


def _report_errors(options: Namespace) -> None:
    n_folds = options.splits or 10
    report.print_table_header(
        "C4.5 against J48",
        f"Means over the same {n_folds} stratified folds, with default settings. J48's empty "
        "leaves aren't counted. The target is a difference of at most 2 points.",
        ["Data", "Error, %", "J48's", "Leaves", "J48's", "Verdict"],
    )
    for name in options.sets or ERROR_SETS:
        data, rows = _load_categorical(options, name), []
        folds = StratifiedKFold(n_folds, shuffle=True, random_state=0).split(data.X, data.y)
        for train, test in (map(data.take, fold) for fold in folds):
            bagwood_result, peer_result = (
                C45Classifier().fit(train.X, train.y),
                _run_j48(train, test),
            )
            errors = 100 * (1 - bagwood_result.score(test.X, test.y)), 100 * peer_result.error
            rows.append((*errors, bagwood_result.get_n_leaves(), peer_result.n_leaves))
        means = np.mean(rows, axis=0)
        verdict = report.format_verdict(abs(means[0] - means[1]), high=2)
        report.print_row(
            name, *(f"{x:.2f}" for x in means[:2]), *(f"{x:.1f}" for x in means[2:]), verdict
        )


def _report_fit_times(options: Namespace) -> None:
    report.print_table_header(
        "Fit time in milliseconds",
        "On 80% of the rows. bagwood reads a frame with categorical columns; scikit-learn's "
        "entropy tree gets an array of codes. J48's is the build time that it prints, in a fresh "
        "process. The target is twice the speed of the faster of those two.",
        ["Data", "C4.5", "ID3", "J48", "scikit-learn", "C4.5's lead", "Error, %", "J48's"],
    )
    for name in options.sets or SPEED_SETS:
        data = _load_categorical(options, name)
        (train, test), codes = data.split(seed=0), data.numeric("float32").split(seed=0)[0]
        model, peer_result = C45Classifier().fit(train.X, train.y), _run_j48(train, test)
        c45, id3 = (
            measure_best_time(partial(m.fit, train.X, train.y)) for m in (model, ID3Classifier())
        )
        cart = measure_best_time(
            partial(DecisionTreeClassifier(criterion="entropy").fit, codes.X, codes.y)
        )
        report.print_row(
            f"{name} {train.shape}",
            *(f"{seconds * 1e3:,.0f}" for seconds in (c45, id3, peer_result.seconds, cart)),
            report.format_ratio(min(peer_result.seconds, cart) / c45),
            *(
                f"{100 * error:.2f}"
                for error in (1 - model.score(test.X, test.y), peer_result.error)
            ),
        )
