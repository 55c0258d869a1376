"""Measure what string columns gain over ordinal codes, and what they cost."""

import pickle
from argparse import Namespace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from harness import report
from harness.data import BenchmarkData, load_dataset
from harness.libraries import Forest
from harness.timing import measure_best_time

N_CATEGORIES = 100_000


def run(options: Namespace) -> None:
    """Print the AUC table, then the cost of a high-cardinality column."""
    _report_auc_gains(options)
    _report_high_cardinality(options)


def _format_ids(codes: np.ndarray) -> np.ndarray:
    return np.strings.add("id", codes.astype(str))


def _report_auc_gains(options: Namespace) -> None:
    forest, splits = Forest("random", options.trees or 100, options.threads), options.splits or 5

    def compute_aucs(library: str, data: BenchmarkData) -> np.ndarray:
        scores = []
        for seed in range(splits):
            train, test = data.split(seed)
            probabilities = forest.fit(library, train, seed).predict_proba(test.X)
            scores.append(roc_auc_score(test.y, probabilities[:, 1]))
        return np.array(scores)

    def compare(name: str, data: BenchmarkData) -> tuple[np.ndarray, report.Estimate]:
        peer_result, bagwood_result = (
            compute_aucs("scikit-learn", data.numeric()),
            compute_aucs("bagwood", data),
        )
        gain = report.Estimate.mean(bagwood_result - peer_result)
        report.print_row(
            name, f"{peer_result.mean():.4f}", f"{bagwood_result.mean():.4f}", f"{gain:+.4f}"
        )
        return bagwood_result, gain

    report.print_table_header(
        "Strings against ordinal codes",
        f"Test AUC of a random forest; {forest.trees} trees, {splits} paired 80/20 splits, "
        "± standard error. The noise ids are random strings, of 1,000 and 10,000 levels.",
        ["Data", "scikit-learn, ordinal codes", "bagwood, raw frame", "Gain"],
    )
    _, gain = compare("amazon_access", load_dataset(options.data, "amazon_access"))
    adult, rng = load_dataset(options.data, "adult"), np.random.default_rng(1)
    ids = {f"id_{n}": _format_ids(rng.integers(n, size=len(adult))) for n in (1_000, 10_000)}
    baseline_aucs, _ = compare("adult", adult)
    noisy_aucs, _ = compare(
        "adult with two noise id columns", BenchmarkData(adult.X.assign(**ids), adult.y)
    )
    change = report.Estimate.mean(noisy_aucs - baseline_aucs)
    report.print_paragraph(
        f"Target, a gain of 0.02 on amazon_access: {report.format_verdict(gain.value, low=0.02)}. "
        f"The noise ids change bagwood's AUC on adult by {change:+.4f}. Target, no loss beyond "
        f"two standard errors: {report.format_verdict(change.value + 2 * change.error, low=0)}."
    )


def _report_high_cardinality(options: Namespace) -> None:
    rows, rng = options.rows or 400_000, np.random.default_rng(1)
    numeric_frame = pd.DataFrame(rng.normal(size=(rows, 8))).add_prefix("x")
    codes = rng.permutation(rows) % N_CATEGORIES
    y = (
        numeric_frame.x0 * numeric_frame.x1
        + rng.normal(size=N_CATEGORIES)[codes]
        + rng.logistic(size=rows)
        > 0
    )
    strings = BenchmarkData(numeric_frame.assign(id=_format_ids(codes)), y.to_numpy())
    forest = Forest("random", options.trees or 20, options.threads)
    report.print_table_header(
        f"A column of {strings.X['id'].nunique():,} levels",
        f"bagwood's random forest of {forest.trees} trees, on an 80/20 split of {rows:,} synthetic "
        "rows with eight numeric columns beside it. Each level shifts the odds of the class.",
        ["The column", "Fit, s", "Predict, ms", "Pickle, MB", "Accuracy"],
    )
    forms = {
        "Dropped": BenchmarkData(numeric_frame, strings.y),
        "Codes": strings.numeric(),
        "Strings": strings,
    }
    for form, data in forms.items():
        train, test = data.split(seed=0)
        model = forest.fit("bagwood", train)
        score, size = model.score(test.X, test.y), len(pickle.dumps(model))
        fit = measure_best_time(partial(forest.fit, "bagwood", train))
        predict = measure_best_time(partial(model.predict, test.X))
        report.print_row(
            form, f"{fit:.3f}", f"{predict * 1e3:.1f}", f"{size / 1e6:.1f}", f"{score:.4f}"
        )
