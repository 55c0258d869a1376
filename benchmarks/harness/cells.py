"""The sweep's cases (cells): a baseline task, and variants that each change one factor."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from harness.data import BenchmarkData, load_dataset
from harness.synthetic import make_clusters

N_CATEGORIES = 100_000


class Cell(NamedTuple):
    """A synthetic task or a real set. There are fewer trees where the peers are slow."""

    trees: int = 40
    rows: int = 20_000
    columns: int = 20
    classes: int = 2  # 0 means regression.
    real: str = ""
    change: Callable[[BenchmarkData], BenchmarkData] = lambda data: data
    test_rows: int = 10_000
    threads: int | None = None
    max_depth: int | None = None
    too_slow: tuple[str, ...] = ()  # Peers that would take most of the time, and are the slowest.

    def tables(self, directory: Path) -> tuple[BenchmarkData, BenchmarkData]:
        """Make the training and test rows."""
        if self.real:
            return self.change(load_dataset(directory, self.real)).split(seed=0)
        train, test = (
            self.change(make_clusters(rows, self.columns, self.classes, seed))
            for seed, rows in enumerate((self.rows, self.test_rows))
        )
        return train, test


def _make_feature_transform(
    change: Callable[[np.ndarray], object],
) -> Callable[[BenchmarkData], BenchmarkData]:
    return lambda data: replace(data, X=change(data.X))


def _make_rng(X: np.ndarray) -> np.random.Generator:
    return np.random.default_rng(len(X))


_to_float64 = _make_feature_transform(
    lambda X: X + _make_rng(X).normal(size=X.shape) * 1e-6
)  # Uses the full mantissa.
_to_uint8 = _make_feature_transform(lambda X: (X * 16 + 128).clip(0, 255).astype(np.uint8))
_to_pandas = _make_feature_transform(lambda X: pd.DataFrame(X).add_prefix("x"))
_to_sparse = _make_feature_transform(
    lambda X: scipy.sparse.csr_matrix(X * (X > 2.3))
)  # A few percent of the values.
_add_missing_values = _make_feature_transform(
    lambda X: np.where(_make_rng(X).random(X.shape) < 0.2, np.nan, X)
)
_add_ties = _make_feature_transform(lambda X: np.round(X / 2))


def _to_polars(data: BenchmarkData) -> BenchmarkData:
    return replace(data, as_polars=True)


def _add_weights(data: BenchmarkData) -> BenchmarkData:
    return replace(data, weights=_make_rng(data.X).lognormal(size=len(data)))


def _sort_columns(data: BenchmarkData) -> BenchmarkData:
    """Sort the first column and the last half of the columns in ascending order, as in a log."""
    data = data.take(np.argsort(data.X[:, 0]))
    data.X[:, data.X.shape[1] // 2 :].sort(axis=0)
    return data


def _add_long_tails(data: BenchmarkData) -> BenchmarkData:
    return BenchmarkData(np.exp(data.X * 1.5), data.y if data.classifies else np.exp(data.y / 2))


def _add_id_column(data: BenchmarkData) -> BenchmarkData:
    """Add a string column that determines the class in a third of the rows."""
    rng = _make_rng(data.X)
    codes = rng.integers(N_CATEGORIES // 2, size=len(data)) * 2
    codes += np.where(rng.random(len(data)) < 1 / 3, data.y, rng.integers(2, size=len(data)))
    id_numbers = np.random.default_rng(0).permutation(
        N_CATEGORIES
    )  # The id order is uninformative.
    ids = np.strings.add("id", id_numbers[codes].astype(str))
    return replace(data, X=_to_pandas(data).X.assign(id=ids))


def _to_array(data: BenchmarkData) -> BenchmarkData:
    return data.numeric("float32")


_REGRESSION = Cell(trees=10, classes=0)
CELLS = {
    "ordinary": Cell(),
    "regression": _REGRESSION,
    "one_thread": Cell(20, threads=1),
    # Input
    "float64": Cell(change=_to_float64),
    "uint8": Cell(change=_to_uint8),
    "pandas": Cell(change=_to_pandas),
    "polars": Cell(change=lambda data: _to_polars(_to_pandas(data))),
    "sparse": Cell(10, columns=1000, change=_to_sparse),
    "sparse_regression": Cell(2, 5000, 1000, classes=0, change=_to_sparse),
    # Shape
    "rows_100": Cell(100, rows=100, test_rows=1000),
    "rows_100_regression": Cell(100, rows=100, classes=0, test_rows=1000),
    "rows_1000": Cell(100, rows=1000),
    "rows_1m": Cell(4, 1_000_000, columns=10, test_rows=200_000),
    "rows_1m_regression": Cell(2, 1_000_000, columns=5, classes=0, test_rows=200_000),
    "rows_10m": Cell(2, 10_000_000, columns=5, test_rows=200_000, too_slow=("ydf",)),
    "columns_5": Cell(columns=5),
    "columns_500": Cell(10, columns=500, test_rows=5000),
    "columns_20000": Cell(20, 1000, columns=20_000, test_rows=1000, too_slow=("ydf",)),
    "columns_500_regression": Cell(4, 5000, columns=500, classes=0, test_rows=5000),
    "classes_10": Cell(classes=10),
    "classes_100": Cell(10, classes=100),
    "classes_1000": Cell(4, 10_000, classes=1000, test_rows=5000),
    # Options
    "weights": Cell(change=_add_weights),
    "weights_regression": _REGRESSION._replace(change=_add_weights),
    "depth_4": Cell(100, max_depth=4),
    "depth_4_regression": Cell(20, classes=0, max_depth=4),
    "trees_1000": Cell(1000, rows=1000, test_rows=2000),
    # Values
    "missing": Cell(20, change=_add_missing_values),
    "levels_100000": Cell(4, 200_000, columns=8, change=_add_id_column, test_rows=50_000),
    "sorted": Cell(change=_sort_columns),
    "tied": Cell(change=_add_ties),
    "tied_regression": _REGRESSION._replace(change=_add_ties),
    "long_tailed": Cell(change=_add_long_tails),
    "long_tailed_regression": _REGRESSION._replace(change=_add_long_tails),
    # Real data sets that the `race` subject omits. The last three are raw frames with strings.
    "satellite": Cell(100, real="satellite", change=_to_array),
    "shuttle": Cell(40, real="shuttle", change=_to_array),
    "spam": Cell(100, real="spam", change=_to_array),
    "dna": Cell(100, real="dna", change=_to_array),
    "abalone": Cell(100, real="abalone", change=_to_array),
    "ames": Cell(20, real="ames"),
    "credit_data": Cell(40, real="credit_data", change=_to_polars),
    "amazon_access": Cell(20, real="amazon_access", too_slow=("ydf",)),
}
