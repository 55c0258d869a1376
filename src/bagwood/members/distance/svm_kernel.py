"""Evaluate an SVM kernel function between fixed rows and query rows."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.kernels.learners.pairwise import SVMKernelParameters, apply_kernel_nonlinearity

_MAX_SAFE_SQUARED_NORM = 1e5  # Limit on gamma |x|², for products accurate to about eleven digits.


def make_kernel_parameters(learner: Any, gamma: float) -> SVMKernelParameters:
    if learner.kernel == "poly":
        return SVMKernelParameters(False, gamma, float(learner.coef0), int(learner.degree))
    is_rbf = learner.kernel == "rbf"
    return SVMKernelParameters(is_rbf, gamma if is_rbf else 1.0, 0.0, 1)


def compute_kernel_diagonal(
    kernel_parameters: SVMKernelParameters, X: NDArray
) -> NDArray[np.float64]:
    """Return K(x, x) for each row of `X`. Their maximum bounds every other kernel value."""
    if kernel_parameters.is_rbf:
        return np.ones(len(X))
    with np.errstate(over="ignore", invalid="ignore"):
        return (
            kernel_parameters.gamma * _compute_squared_norms(X) + kernel_parameters.coef0
        ) ** kernel_parameters.degree


def _compute_squared_norms(X: NDArray) -> NDArray[np.float64]:
    return np.einsum("rf,rf->r", X, X)


class KernelEvaluator:
    def __init__(self, kernel_parameters: SVMKernelParameters, rows: NDArray[np.float64]) -> None:
        self.kernel_parameters = kernel_parameters
        self.rows = rows

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.kernel_parameters, self.rows)

    @functools.cached_property
    def _center(self) -> NDArray[np.float64]:
        return self.rows.sum(axis=0) / max(len(self.rows), 1)

    @functools.cached_property
    def _augmented_rows(self) -> NDArray[np.float64] | None:
        """`rows` with extra columns, so that one product gives the argument of the nonlinearity.

        None if that product would lose too much precision.
        """
        gamma = self.kernel_parameters.gamma
        ones = np.ones(len(self.rows))
        if not self.kernel_parameters.is_rbf:
            return np.column_stack([gamma * self.rows, self.kernel_parameters.coef0 * ones])
        centered = self.rows - self._center
        squared_norms = gamma * _compute_squared_norms(centered)
        if not squared_norms.max(initial=0) <= _MAX_SAFE_SQUARED_NORM:
            return None
        return np.column_stack([2 * gamma * centered, -squared_norms, -gamma * ones])

    def compute_values(self, X: NDArray, rows: slice = slice(None)) -> NDArray[np.float64]:
        """Return the kernel values between `self.rows[rows]` and `X`, of shape (rows, len(X))."""
        shape = len(self.rows[rows]), len(X)
        value_count = shape[0] * shape[1]
        ones = np.ones(len(X))
        padded_values = np.empty(value_count + -value_count % VECTOR_LANES)
        values = padded_values[:value_count].reshape(shape)
        padded_values[value_count:] = 0
        with np.errstate(over="ignore", invalid="ignore"):
            if self._augmented_rows is None:
                cdist(self.rows[rows], X, "sqeuclidean", out=values)
                values *= -self.kernel_parameters.gamma
            elif self.kernel_parameters.is_rbf:
                centered = X - self._center
                augmented = np.column_stack([centered, ones, _compute_squared_norms(centered)])
                np.matmul(self._augmented_rows[rows], augmented.T, out=values)
            else:
                np.matmul(self._augmented_rows[rows], np.column_stack([X, ones]).T, out=values)
        apply_kernel_nonlinearity(self.kernel_parameters, padded_values)
        return values
