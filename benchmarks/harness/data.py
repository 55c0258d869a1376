"""Read, encode, blank and split the data sets."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

# The twelve speed sets and their tree counts: fewer where scikit-learn is slow.
TREE_COUNTS = {
    "diabetes": 100,
    "genes_prostate": 100,
    "magic": 100,
    "letters": 100,
    "fashion_mnist": 20,
    "california_housing": 100,
    "protein_structure": 40,
    "adult": 100,
    "diamonds": 100,
    "covertype": 40,
    "protein_homology": 40,
    "flights": 10,
}
# The target's dtype doesn't determine the task: prices and ring counts are integers.
REGRESSION_SETS = {
    "abalone",
    "ames",
    "boston_housing",
    "california_housing",
    "credit_data",
    "diamonds",
    "protein_structure",
}


@dataclass(frozen=True)
class BenchmarkData:
    """Features (a frame, array or sparse matrix) and their target (class numbers, or floats)."""

    X: Any
    y: np.ndarray
    weights: np.ndarray | None = None
    as_polars: bool = False  # For a pandas frame, which any process can read.

    def __len__(self) -> int:
        return len(self.y)

    @property
    def classifies(self) -> bool:
        """Whether the target is a class."""
        return self.y.dtype.kind != "f"

    @property
    def shape(self) -> str:
        """Rows and columns, for printing."""
        return f"{len(self):,} x {self.X.shape[1]:,}"

    def take(self, rows: np.ndarray) -> Self:
        """Copy the rows at these positions."""
        X = self.X.take(rows) if isinstance(self.X, pd.DataFrame) else self.X[rows]
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, X=X, y=self.y[rows], weights=weights)

    def split(self, seed: int, test_share: float = 0.2) -> tuple[Self, Self]:
        """Shuffle into training and test rows. The seed and the row count fix the split."""
        rows = np.random.default_rng(seed).permutation(len(self))
        train_count = int(len(self) * (1 - test_share))
        return self.take(rows[:train_count]), self.take(rows[train_count:])

    def numeric(self, dtype: str = "float64", *, impute: bool = True) -> Self:
        """Convert X to a C-ordered array: strings to ordinal codes, NaN to medians if `impute`."""
        strings = self.X.select_dtypes(exclude="number")
        codes = {name: strings[name].astype("category").cat.codes for name in strings}
        frame = self.X.assign(**{name: code.where(code >= 0) for name, code in codes.items()})
        X = np.array(frame, dtype=dtype, order="C")
        if impute and np.isnan(X).any():
            np.copyto(X, np.nanmedian(X, axis=0), where=np.isnan(X))
        return replace(self, X=X)

    def blanked(self) -> Self:
        """Return a copy with a random 20% of the frame's values set to missing."""
        missing_mask = np.random.default_rng(0).random(self.X.shape) < 0.2
        return replace(self, X=self.X.mask(missing_mask))


def load_dataset(directory: Path, name: str) -> BenchmarkData:
    """Read a set as its raw pandas frame, in the file's order."""
    path = directory / f"{name}.parquet"
    if not path.is_file():
        raise SystemExit(f"{directory} has no {path.name}. Add it, or choose others with --sets.")
    frame = pd.read_parquet(path)
    target = frame.pop("target")
    y = target.to_numpy(float) if name in REGRESSION_SETS else pd.factorize(target, sort=True)[0]
    return BenchmarkData(frame, y)


def get_tree_count(name: str) -> int:
    """Return the number of trees that data set `name` is timed with."""
    return TREE_COUNTS.get(name, 100)
