"""Compare out-of-bag error with test error, on large sets and on small samples."""

from argparse import Namespace
from collections.abc import Iterable

import numpy as np

from harness import report
from harness.data import TREE_COUNTS, BenchmarkData, load_dataset
from harness.libraries import TITLES, Forest

MIN_ROWS = 5_000
SAMPLE_SIZES = (20, 50, 100, 200)
SAMPLE_TEST_ROWS = 2_000
BIAS_LIMITS = {"random": (-1.5, 1.5), "extra": (-1, 5)}
NOTE = (
    "Error is 100 x (1 - accuracy), or 100 x (1 - R²), from the raw frame. Bias is out-of-bag "
    "error less test error, ± its standard error: above zero is pessimistic."
)


def run(options: Namespace) -> None:
    """Print both tables for each forest."""
    for kind in options.forests:
        forest = Forest(kind, options.trees or 100, options.threads)
        _report_large_sets(options, forest)
        _report_small_samples(options, forest)


def _compute_errors(
    forest: Forest, pairs: Iterable[tuple[BenchmarkData, BenchmarkData]]
) -> np.ndarray:
    """Return the out-of-bag errors and the test errors, with shape (2, n_pairs)."""
    scores = []
    for seed, (train, test) in enumerate(pairs):
        model = forest.fit("bagwood", train, seed, oob_score=True)
        scores.append((model.oob_score_, model.score(test.X, test.y)))
    return 100 * (1 - np.transpose(scores))


def _report_large_sets(options: Namespace, forest: Forest) -> None:
    splits, (low, high) = options.splits or 5, BIAS_LIMITS[forest.kind]
    report.print_table_header(
        f"{TITLES[forest.kind]}: sets of {MIN_ROWS:,} rows or more",
        f"{NOTE} {forest.trees} trees, {splits} 80/20 splits. Target: from {low} to {high:+}.",
        ["Data", "Out of bag", "Test", "Bias", "Verdict"],
    )
    for name in options.sets or [*TREE_COUNTS, "amazon_access", "satellite", "shuttle"]:
        data = load_dataset(options.data, name)
        if len(data) >= MIN_ROWS:
            oob, test = _compute_errors(forest, map(data.split, range(splits)))
            bias = report.Estimate.mean(oob - test)
            means = f"{oob.mean():.2f}", f"{test.mean():.2f}"
            report.print_row(
                name, *means, f"{bias:+.2f}", report.format_verdict(bias.value, low, high)
            )


def _report_small_samples(options: Namespace, forest: Forest) -> None:
    samples = options.splits or 200
    report.print_table_header(
        f"{TITLES[forest.kind]}: bias on small samples",
        f"{NOTE} {forest.trees} trees, {samples} random samples of each size, each tested on up to "
        f"{SAMPLE_TEST_ROWS:,} other rows. With no signal, the class is a coin toss.",
        ["Data", *(f"{size} rows" for size in SAMPLE_SIZES)],
    )
    names = options.sets or ["magic", "adult", "satellite", "california_housing"]
    sets = {name: load_dataset(options.data, name) for name in names}
    rng = np.random.default_rng(1)
    sets["no signal"] = BenchmarkData(rng.normal(size=(100_000, 10)), rng.integers(2, size=100_000))
    for name, data in sets.items():
        if len(data) > max(SAMPLE_SIZES):
            report.print_row(
                name, *(f"{_estimate_bias(forest, data, n, samples):+.1f}" for n in SAMPLE_SIZES)
            )


def _estimate_bias(forest: Forest, data: BenchmarkData, size: int, samples: int) -> report.Estimate:
    rng, rows = np.random.default_rng(size), min(len(data), size + SAMPLE_TEST_ROWS)
    sampled_rows = (rng.choice(len(data), rows, replace=False) for _ in range(samples))
    oob, test = _compute_errors(
        forest, ((data.take(d[:size]), data.take(d[size:])) for d in sampled_rows)
    )
    return report.Estimate.mean(oob - test)
