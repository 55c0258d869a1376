"""Check that ONNX Runtime, Treelite and scikit-learn predict what bagwood does."""

import pickle
import warnings
from argparse import Namespace
from typing import Any

import numpy as np
import pandas as pd
import treelite
from sklearn.base import is_classifier

import bagwood
from bagwood import storage
from harness import older_python, onnx_runtime, report
from harness.data import load_dataset
from harness.timing import time_call

SETS = ["adult", "letters", "california_housing"]


def run(options: Namespace) -> None:
    """Print one table."""
    report.print_table_header(
        "Exports",
        "Models are fitted on the raw frame, and asked about a held-out fifth, both as it is and "
        "with a fifth of its values removed. The gap is the largest in a probability or a score, "
        "or in a prediction as a share of the largest. "
        f"{report.format_versions(['onnx', 'onnxruntime', 'treelite'])}.",
        ["Data", "Model", "Format", "Export, s", "MB", "Largest gap", "Rows over 1e-9"],
        labels=3,
    )
    for name in options.sets or SETS:
        train, test = load_dataset(options.data, name).split(0)
        task = "Classifier" if train.classifies else "Regressor"
        parameters = {"n_estimators": options.trees or 100, "random_state": 0}
        class_names = [f"RandomForest{task}", f"ExtraTrees{task}", "IsolationForest"]
        models = [
            getattr(bagwood, class_name)(**parameters, n_jobs=options.threads)
            for class_name in class_names
        ]
        models += [bagwood.C45Classifier()] if train.classifies else []
        X = pd.concat([test.X, test.blanked().X])
        for model in models:
            expected = _predict_scores(model.fit(train.X, train.y), X)
            for title, check in CHECKS.items():
                cells = _measure_export(check, model, X, expected, options.threads)
                report.print_row(name, type(model).__name__, title, *cells)


def _predict_scores(model: Any, X: Any) -> np.ndarray:
    if hasattr(model, "score_samples"):
        return -model.score_samples(X)
    return model.predict_proba(X) if is_classifier(model) else model.predict(X)


def _measure_export(
    check: Any, model: Any, X: Any, expected: np.ndarray, threads: int
) -> list[str]:
    try:
        seconds, saved, actual = check(model, X, threads)
    except (TypeError, ValueError):
        return ["refused", "", "", ""]
    differences = abs(actual.reshape(expected.shape) - expected) / max(abs(expected).max(), 1)
    n_mismatches = np.count_nonzero(differences.reshape(len(X), -1).max(axis=1) > 1e-9)
    return [
        f"{seconds:.1f}",
        f"{len(saved) / 1e6:.1f}",
        f"{differences.max():.0e}",
        f"{n_mismatches:,}",
    ]


def _run_onnx(model: Any, X: Any, threads: int) -> tuple[float, bytes, np.ndarray]:
    seconds, graph = time_call(lambda: storage.to_onnx(model))
    saved, inputs = graph.SerializeToString(), storage.onnx_inputs(model, X)
    return seconds, saved, older_python.call(onnx_runtime.predict, saved, inputs, threads)[-1]


def _run_treelite(model: Any, X: Any, threads: int) -> tuple[float, bytes, np.ndarray]:
    seconds, exported = time_call(lambda: storage.to_treelite(model))
    actual = treelite.gtil.predict(exported, storage.treelite_input(model, X), nthread=threads)
    return seconds, exported.serialize_bytes(), actual


def _run_sklearn(model: Any, X: Any, threads: int) -> tuple[float, bytes, np.ndarray]:
    with warnings.catch_warnings(action="ignore"):  # The difference shows the float32 error.
        seconds, exported = time_call(lambda: storage.to_sklearn(model))
    return seconds, pickle.dumps(exported), _predict_scores(exported, X)


CHECKS = {"ONNX Runtime": _run_onnx, "Treelite": _run_treelite, "scikit-learn": _run_sklearn}
