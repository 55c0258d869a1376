"""Repeat table 2 of Breiman, "Random Forests", Machine Learning 45 (2001), by its protocol."""

import math
import warnings
from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from harness import report
from harness.data import BenchmarkData, load_dataset
from harness.libraries import Forest

# Error in percent for "selection", "single input" and "one tree", from transcriptions of the table.
PUBLISHED = {
    "glass": (20.6, 21.2, 36.9),
    "breast_cancer": (2.9, 2.7, 6.3),
    "diabetes": (24.2, 24.3, 33.1),
    "sonar": (15.9, 18.0, 31.7),
    "vowel": (3.4, 3.3, 30.4),
    "ionosphere": (7.1, 7.5, 12.7),
    "vehicle": (25.8, 26.4, 33.1),
    "german_credit": (24.4, 26.2, 33.3),
    "segment": (2.1, 2.7, 6.4),
    "votes": (4.1, 4.6, 7.4),
    "letters": (3.5, 4.7, 19.8),
    "satellite": (8.6, 10.5, 17.2),
}
FIXED_TRAINING_ROWS = {"letters": 15_000, "satellite": 4_435}
FIXED_SEEDS = 5


def run(options: Namespace) -> None:
    """Print bagwood's errors beside the published ones."""
    forest, splits = Forest("random", options.trees or 100, options.threads), options.splits or 100
    report.print_table_header(
        "Breiman 2001, table 2",
        "Error in percent ± standard error, with the paper's figure in brackets. Majority vote of "
        f"{forest.trees} full trees, on {splits} random 90/10 splits; letters and satellite train "
        "on the file's first 15,000 and 4,435 rows, with up to five seeds. Single input tries one "
        "feature at each split. Selection keeps that forest or one that tries int(log2(M) + 1) of "
        "the M features, by out-of-bag error. One tree is the out-of-bag error of a tree with the "
        "kept setting. String columns are categories, and missing values are left in. "
        "Target: both forests within 2 points of the paper.",
        ["Data", "Category columns", "Selection", "Single input", "One tree", "Verdict"],
    )
    for name in options.sets or PUBLISHED:
        if name not in PUBLISHED:
            report.print_row(name, "", "", "", "", "not in the paper")
            continue
        data = load_dataset(options.data, name)
        if train_count := FIXED_TRAINING_ROWS.get(name):
            fixed = data.take(np.arange(train_count)), data.take(np.arange(train_count, len(data)))
            pairs = [fixed] * min(splits, FIXED_SEEDS)
        else:
            pairs = [data.split(seed, test_share=0.1) for seed in range(splits)]
        errors = np.array([_compute_errors(forest, *pair, seed) for seed, pair in enumerate(pairs)])
        figures = list(zip(map(report.Estimate.mean, errors.T), PUBLISHED[name], strict=True))
        difference = max(abs(bagwood_result.value - paper) for bagwood_result, paper in figures[:2])
        report.print_row(
            name,
            f"{data.X.select_dtypes(exclude='number').shape[1]} of {data.X.shape[1]}",
            *(f"{bagwood_result:.1f} ({paper})" for bagwood_result, paper in figures),
            report.format_verdict(difference, high=2),
        )
        if difference > 2:  # Distinguishes a bagwood bug from a difference in the data or splits.
            peer_result = [
                _select_forest(forest, "scikit-learn", *_encode_subsets(data, *pair), seed)[1]
                for seed, pair in enumerate(pairs)
            ]
            cells = (f"{report.Estimate.mean(column):.1f}" for column in np.transpose(peer_result))
            report.print_row(f"{name}, by scikit-learn", "", *cells, "", "")


def _encode_subsets(data: BenchmarkData, *parts: BenchmarkData) -> list[BenchmarkData]:
    """Return `parts` encoded with the ordinal codes of the full `data`."""
    coded = data.numeric(impute=False)
    return [coded.take(part.X.index.to_numpy()) for part in parts]


def _select_forest(
    forest: Forest,
    library: str,
    train: BenchmarkData,
    test: BenchmarkData,
    seed: int,
    **parameters: Any,
) -> tuple[Any, list[float]]:
    """Return the forest with the best OOB score, its test error, and that of single input."""
    single, several = (
        forest.fit(library, train, seed, max_features=max_features, oob_score=True, **parameters)
        for max_features in (1, int(math.log2(train.X.shape[1]) + 1))
    )
    selected = max(single, several, key=lambda model: model.oob_score_)
    return selected, [100 * (1 - model.score(test.X, test.y)) for model in (selected, single)]


def _compute_errors(
    forest: Forest, train: BenchmarkData, test: BenchmarkData, seed: int
) -> list[float]:
    """Return the selection, single-input and one-tree errors of one split, in percent."""
    selected, errors = _select_forest(forest, "bagwood", train, test, seed, voting="hard")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Rows never out of bag.
        tree = replace(forest, trees=1).fit(
            "bagwood", train, seed, max_features=selected.max_features, oob_score=True
        )
    votes = tree.oob_decision_function_
    is_oob = ~np.isnan(votes[:, 0])
    tree_score = np.mean(tree.classes_[votes[is_oob].argmax(axis=1)] == train.y[is_oob])
    return [*errors, 100 * (1 - tree_score)]
