"""Generate synthetic data sets of any size."""

import numpy as np
from scipy.special import expit

from harness.data import BenchmarkData


def make_events(rows: int, seed: int) -> BenchmarkData:
    """Draw 28 float32 columns (correlated, skewed, discrete, useless) and a noisy class."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, 28), dtype=np.float32)
    X[:, 8:14] += X[:, :6]
    x = X.T
    log_odds = x[0] * x[1] + np.sin(2 * x[2]) + np.abs(x[3]) - 0.8 + (x[4] > 0.5) * x[5]
    log_odds += 0.3 * x[14:20].sum(axis=0)
    X[:, 14:18] = np.exp(X[:, 14:18])
    X[:, 18:22] = np.round(X[:, 18:22])
    return BenchmarkData(X, (rng.random(rows) < expit(log_odds)).astype(np.int64))


def make_clusters(rows: int, columns: int, classes: int, seed: int) -> BenchmarkData:
    """Draw float32 rows around overlapping centres. With no classes, the target is a number.

    The centres differ in a quarter of the columns, or in five, and don't depend on the seed.
    """
    n_informative, n_centers = max(columns // 4, 5), max(classes, 16)
    centers = np.random.default_rng(0).standard_normal((n_centers, n_informative), dtype=np.float32)
    centers *= np.log(n_centers) / n_informative**0.25
    rng = np.random.default_rng([seed, 1])
    center = rng.integers(n_centers, size=rows)
    X = rng.standard_normal((rows, columns), dtype=np.float32)
    X[:, :n_informative] += centers[center]
    if classes:
        return BenchmarkData(X, center % classes)
    return BenchmarkData(
        X, np.sin(center) * 2 + np.sin(X[:, 0]) * X[:, 1] + rng.normal(size=rows) / 2
    )
