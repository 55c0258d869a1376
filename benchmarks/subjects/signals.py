"""Compare histogram search with exact search on signals that are sensitive to binning."""

import math
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from harness import report
from harness.data import BenchmarkData
from harness.libraries import Forest

NOISE = 0.1
TEST_ROWS = 200_000  # Enough for rows between a threshold and the true step.
SEARCHES = [("bagwood", {}), ("bagwood", {"max_bins": None}), ("scikit-learn", {})]


class Signal(NamedTuple):
    """A function of six columns: a class if boolean, otherwise a value to which noise is added."""

    name: str
    truth: Callable[[np.ndarray], np.ndarray]
    max_depth: int | None
    has_target: bool
    correlated: bool = False


def _compute_tail(x: np.ndarray) -> np.ndarray:
    return 10.0 * (x[0] > 0.999) + x[1] + 0.5 * (x[2] > 0.6)


def _compute_steps(x: np.ndarray) -> np.ndarray:
    return 1.0 * (x[0] > 0.37) + 0.5 * (x[1] > 0.71) + 0.25 * (x[2] > 0.18)


def _compute_parity(x: np.ndarray) -> np.ndarray:
    return np.logical_xor.reduce(x[:4] > 0.5)


SIGNALS = [
    Signal("One sharp step, depth 1", lambda x: 1.0 * (x[0] > 0.37), 1, has_target=True),
    Signal("In the outer 0.1% of a feature, depth 6", _compute_tail, 6, has_target=True),
    Signal("The same, full trees", _compute_tail, None, has_target=True),
    Signal("A class of 0.1% of the rows, full trees", lambda x: x[0] > 0.999, None, True),
    Signal("Correlated features, depth 3", _compute_steps, 3, has_target=False, correlated=True),
    Signal("Four-way XOR, full trees", _compute_parity, None, has_target=False),
]


def run(options: Namespace) -> None:
    """Print each signal's error as a multiple of the exact searches'."""
    rows, seeds = options.rows or 20_000, options.splits or 10
    forest = Forest("random", options.trees or 30, options.threads)
    report.print_table_header(
        "Buckets against exact search",
        "Squared error against the noiseless truth (Brier score for classes) with the default "
        f"`max_bins`; {rows:,} rows, {forest.trees} trees, {seeds} seeds, ± standard error. "
        "`max_bins=None` gets the same bootstraps; scikit-learn draws its own. Target on the "
        "step, the tail and the rare class: at most 1.15 times the error of `max_bins=None`.",
        ["Signal", "Error", "Over `max_bins=None`", "Over scikit-learn", "Verdict"],
    )
    for signal in SIGNALS:
        bagwood_result, *exact = np.transpose(
            [_compute_errors(signal, forest, rows, seed) for seed in range(seeds)]
        )
        ratios = [_estimate_ratio(bagwood_result, errors) for errors in exact]
        verdict = (
            report.format_verdict(ratios[0].value, high=1.15) if signal.has_target else "no target"
        )
        report.print_row(
            signal.name, f"{bagwood_result.mean():.2e}", *(f"{r:.2f}" for r in ratios), verdict
        )


def _sample_signal(signal: Signal, rows: int, rng: np.random.Generator) -> BenchmarkData:
    X = rng.random((rows, 6))
    if signal.correlated:
        X = 0.98 * rng.random((rows, 1)) + 0.02 * X
    X = X.astype(np.float32)  # scikit-learn would round to this anyway.
    return BenchmarkData(X, signal.truth(X.T))


def _compute_errors(signal: Signal, forest: Forest, rows: int, seed: int) -> list[float]:
    """Return the error of each of `SEARCHES` on one random data set."""
    rng = np.random.default_rng(seed)
    train, test = _sample_signal(signal, rows, rng), _sample_signal(signal, TEST_ROWS, rng)
    if not train.classifies:
        train = BenchmarkData(train.X, train.y + rng.normal(scale=NOISE, size=rows))
    errors = []
    for library, search in SEARCHES:
        model = forest.fit(library, train, seed, max_depth=signal.max_depth, **search)
        # The first class is False, even if the rare one was never drawn.
        predictions = (
            1 - model.predict_proba(test.X)[:, 0] if train.classifies else model.predict(test.X)
        )
        errors.append(np.mean((predictions - test.y) ** 2))
    return errors


def _estimate_ratio(numerator: np.ndarray, denominator: np.ndarray) -> report.Estimate:
    """Divide the means of paired samples; the standard error is by the delta method."""
    if not denominator.any():
        return report.Estimate(math.nan, math.nan)
    ratio = numerator.mean() / denominator.mean()
    return report.Estimate(
        ratio, report.Estimate.mean(numerator - ratio * denominator).error / denominator.mean()
    )
