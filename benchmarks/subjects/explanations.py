"""Benchmark SHAP against shap and woodelf on the same forests, and time proximity."""

import functools
import tracemalloc
from argparse import Namespace

import numpy as np
import pandas as pd
import shap
import woodelf

import bagwood
from bagwood.inspection import proximity, shap_values
from harness import report
from harness.data import BenchmarkData, load_dataset
from harness.timing import measure_best_time, time_call

SETS = ["diabetes", "magic", "california_housing", "adult", "letters", "fashion_mnist"]
SIZES = {None: (5, 1000), 6: (100, 4000)}  # max_depth: (trees, maximum rows to explain).
SHAP_SECONDS = 2.0


def run(options: Namespace) -> None:
    """Print two tables."""
    report.print_table_header(
        "SHAP",
        "All explain the same bagwood forest, from float32. The peers use one core, so their times "
        "are divided by the number of threads. shap is timed on as many of the rows as take it "
        f"about {SHAP_SECONDS:g} s. woodelf explains only one column of a prediction. Target: 5x "
        f"shap, within 1e-6. {report.format_versions(['shap', 'woodelf_explainer'])}.",
        ["Data", "Depth", "Trees", "Rows", "Seconds", "Than shap", "Than woodelf", "Largest gap"],
    )
    for name in options.sets or SETS:
        train, test = load_dataset(options.data, name).numeric("float32").split(0)
        for depth, (trees, n_rows) in SIZES.items():
            model = _fit_forest(train, options.trees or trees, options.threads, depth)
            X = test.X[:n_rows]
            figures = _time_against_peers(model, X, options.threads)
            report.print_row(name, depth or "full", len(model), f"{len(X):,}", *figures)
    _report_proximity(options)


def _fit_forest(train: BenchmarkData, trees: int, threads: int, depth: int | None = None):
    estimator_class = (
        bagwood.RandomForestClassifier if train.classifies else bagwood.RandomForestRegressor
    )
    return estimator_class(trees, max_depth=depth, n_jobs=threads, random_state=0).fit(
        train.X, train.y
    )


def _time_against_peers(model, X: np.ndarray, threads: int) -> tuple[str, ...]:
    bagwood_result = shap_values(model, X)
    seconds, explainer = measure_best_time(lambda: shap_values(model, X)), shap.TreeExplainer(model)
    X_sample = X[: int(SHAP_SECONDS / time_call(lambda: explainer.shap_values(X[:8]))[0] * 8) + 1]
    shap_seconds, peer_result = time_call(
        lambda: explainer.shap_values(X_sample, check_additivity=False)
    )
    woodelf_speedup = np.nan
    if len(getattr(model, "classes_", ())) <= 2:
        frame = pd.DataFrame(X).add_prefix("x")
        job = functools.partial(woodelf.WoodelfExplainer(model).shap_values, verbose=False)
        job(frame[:1])  # It reads the trees, and compiles.
        woodelf_speedup = measure_best_time(lambda: job(frame)) / threads / seconds
    ratios = shap_seconds * len(X) / len(X_sample) / threads / seconds, woodelf_speedup
    difference = np.abs(bagwood_result[: len(X_sample)] - peer_result).max()
    return f"{seconds:.3f}", *map(report.format_ratio, ratios), f"{difference:.0e}"


def _report_proximity(options: Namespace) -> None:
    report.print_table_header(
        "Proximity",
        "Ten neighbours of every row, with 100 full trees, and the peak of NumPy's memory.",
        ["Data", "Rows", "Seconds", "Memory (MB)"],
    )
    for name in options.sets or ["protein_structure", "covertype", "protein_homology"]:
        data = load_dataset(options.data, name).split(0, 0)[0]
        for part in (data.take(np.arange(len(data) // 10)), data):
            job = functools.partial(proximity, _fit_forest(part, 100, options.threads), part.X)
            tracemalloc.start()
            job()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            report.print_row(
                name, f"{len(part):,}", f"{measure_best_time(job):.2f}", f"{peak / 1e6:.0f}"
            )
