"""The design matrix: shifted and rotated columns, and their mapping to each member's features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray

from bagwood.members.base.fit_task import FitTask, MemberSpec

_MEDIAN_SAMPLE_ROWS = 128
_MAX_NARROW_COLUMNS = 128  # Up to this many columns, every method is fast.
_MAX_SMALL_TABLE_ELEMENTS = 2**22
_MAX_ELEMENTS_PER_NONZERO = 16
_SAFE_MAGNITUDE_RANGE = 1e-100, 1e100  # Sums of squares neither underflow nor overflow.


def estimate_column_medians(X: NDArray) -> NDArray:
    """Return the column medians of evenly spaced rows of `X`.

    Unlike means, medians ignore outliers, and subtracting them turns a dominant value into zeros.
    """
    sampled_rows = X[:: len(X) // _MEDIAN_SAMPLE_ROWS + 1]
    return np.partition(sampled_rows, len(sampled_rows) // 2, axis=0)[len(sampled_rows) // 2]


def get_member_columns(spec: MemberSpec, index: int) -> NDArray[np.intp] | slice:
    return slice(None) if spec.features is None else spec.features[index]


def count_feature_repeats(spec: MemberSpec, index: int, n_columns: int) -> NDArray[np.intp]:
    """Return how often member `index` sampled each column."""
    if spec.features is None:
        return np.ones(n_columns, np.intp)
    return np.bincount(spec.features[index], minlength=n_columns)


def expand_coefficients(coefs: NDArray, spec: MemberSpec, index: int, n_columns: int) -> NDArray:
    """Expand `coefs` from one row per feature of member `index` to one row per column of X."""
    if spec.features is None:
        return coefs
    sums = np.zeros((n_columns, coefs.shape[1]))
    np.add.at(sums, spec.features[index], coefs)
    return sums


def is_mostly_unused(task: FitTask, min_fraction: float) -> bool:
    """Return whether X is wide and the average member uses under `min_fraction` of its columns."""
    features = task.recipe.features
    n_columns = task.X.shape[1]
    if features is None or n_columns <= _MAX_NARROW_COLUMNS:
        return False
    return sum(map(len, features)) < min_fraction * n_columns * len(features)


@dataclass(frozen=True)
class DesignMatrix:
    """The dense columns that a solver uses. The transform preserves the coefficients' L2 norm."""

    columns: NDArray  # (X - origin) @ axes, followed by extra columns that the caller fills.
    n_columns: int
    origin: NDArray
    axes: NDArray | None  # Orthonormal. None means no rotation.

    @classmethod
    def from_task(
        cls,
        task: FitTask,
        should_shift: bool,
        n_extra_columns: int,
        max_columns: int,
        may_rotate: bool = True,
    ) -> DesignMatrix | None:
        """Build the design matrix, or return None if the individual backend is more suitable.

        With more columns than rows, the minimum-norm coefficients lie in the row space.
        """
        X: Any = task.X
        n_rows, n_columns = X.shape
        should_rotate = may_rotate and n_columns > n_rows and task.recipe.features is None
        if should_rotate:
            n_columns = n_rows
        if n_columns > min(max_columns, max(n_rows, _MAX_NARROW_COLUMNS)):
            return None
        if is_mostly_unused(task, 1 / 4):
            return None
        if scipy.sparse.issparse(X):
            if n_rows * X.shape[1] > max(
                _MAX_SMALL_TABLE_ELEMENTS, _MAX_ELEMENTS_PER_NONZERO * X.nnz
            ):
                return None
            X = X.toarray()
        if not _SAFE_MAGNITUDE_RANGE[0] < max(X.max(), -X.min()) < _SAFE_MAGNITUDE_RANGE[1]:
            return None
        origin = estimate_column_medians(X) if should_shift else np.zeros(X.shape[1])
        columns = np.empty((n_rows, n_columns + n_extra_columns))
        axes = None
        if should_rotate:
            axes, rotated = scipy.linalg.qr((X - origin).T, mode="economic", check_finite=False)
            columns[:, :n_columns] = rotated.T
        else:
            np.subtract(X, origin, out=columns[:, :n_columns])
        return cls(columns, n_columns, origin, axes)

    def to_input_space(self, coefs: NDArray, intercepts: NDArray) -> tuple[NDArray, NDArray]:
        """Return the equivalent coefficients and intercepts for X.

        `coefs` has one row per column.
        """
        coefs = coefs if self.axes is None else self.axes @ coefs
        return coefs, intercepts - self.origin @ coefs
