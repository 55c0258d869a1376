"""Each member's weighted Gram matrix, which is a sufficient statistic for least squares."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bagwood.kernels.learners.gram_matrix import accumulate_gram_matrices
from bagwood.members.linear.batches import MemberBatch
from bagwood.parallel.threads import make_slices

_BLOCK_ELEMENTS = 2**18
_CACHE_LINE_ELEMENTS = 8  # Sums that fill whole cache lines are a third faster.
_MAX_CACHED_SUMS = 2**18
_CENTERING_TOLERANCE = 1e-14  # Relative to a column's norm. A centered constant column is below it.

# Approximate costs in nanoseconds, for choosing between the kernel and BLAS.
_KERNEL_PAIR_COST = 1.5
_KERNEL_MEMBER_COST = 0.1
_BLAS_ELEMENT_COST = 2.5
_BLAS_PAIR_COST = 0.07


@dataclass(frozen=True)
class GramSystem:
    """One member's Gram matrix of features and targets, centered if it has an intercept."""

    gram: NDArray
    squared_norms: NDArray  # The diagonal before centering. Rounding errors are proportional to it.
    means: NDArray
    weight: float
    n_columns: int
    column_indices: NDArray[np.intp] | slice  # Indices of these columns in `table`.
    table: GramTable
    sample_counts: NDArray[np.int32]

    def compute_rows(self) -> NDArray:
        """Return the weighted rows whose product is `gram`, for when `gram` is too imprecise."""
        rows = _compute_weighted_rows(self.table.values, self.sample_counts)
        root_weights = rows[:, -1:]
        rows = rows[:, :-1][:, self.column_indices]
        rows = rows - root_weights * self.means
        if self.table.should_center:
            # Remove the means' rounding error.
            rows -= root_weights * (root_weights.T @ rows / self.weight)
            rows[
                :, np.einsum("rc,rc->c", rows, rows) < _CENTERING_TOLERANCE**2 * self.squared_norms
            ] = 0
        return rows


@dataclass(frozen=True)
class GramTable:
    """Features, targets and a final column of ones, times the square root of any row weights."""

    values: NDArray
    n_columns: int
    should_center: bool

    def compute_gram_matrices(self, batch: MemberBatch) -> Iterator[NDArray]:
        """Yield each member's Gram matrix over all columns of `values`.

        The kernel is faster than BLAS for narrow tables and for those that are mostly zeros.
        """
        (n_rows, column_count) = self.values.shape
        n_members = len(batch.members)
        blocks = make_slices(n_rows, _BLOCK_ELEMENTS // column_count + column_count)
        n_nonzero = np.count_nonzero(self.values[:: n_rows // 64 + 1], axis=1)
        kernel_cost = (
            np.mean(n_nonzero**2) / 2 * (_KERNEL_PAIR_COST + _KERNEL_MEMBER_COST * n_members)
        )
        members_per_row = n_members * np.count_nonzero(batch.sample_counts[0]) / n_rows
        blas_cost = n_members + members_per_row * (
            _BLAS_ELEMENT_COST * column_count + _BLAS_PAIR_COST * column_count**2 / 2
        )
        method = self._compute_with_kernel if kernel_cost < blas_cost else self._compute_with_blas
        return method(batch, blocks)

    def _compute_with_kernel(self, batch: MemberBatch, blocks: list[slice]) -> Iterator[NDArray]:
        columns = np.arange(self.values.shape[1])
        max_indices = np.maximum.outer(columns, columns)
        min_indices = np.minimum.outer(columns, columns)
        triangle_indices = max_indices * (max_indices + 1) // 2 + min_indices
        triangle_size = triangle_indices[-1, -1] + 1
        nonzero_columns = np.empty_like(columns)
        for group in make_slices(
            len(batch.members),
            max(_MAX_CACHED_SUMS // triangle_size // _CACHE_LINE_ELEMENTS, 2)
            * _CACHE_LINE_ELEMENTS,
        ):
            sample_counts = batch.sample_counts[group]
            weights = _allocate_aligned_zeros(
                -(-len(sample_counts) // _CACHE_LINE_ELEMENTS) * _CACHE_LINE_ELEMENTS
            )
            sums = _allocate_aligned_zeros(triangle_size * len(weights)).reshape(triangle_size, -1)
            for rows in blocks:
                batch.raise_if_canceled()
                accumulate_gram_matrices(
                    self.values,
                    sample_counts,
                    rows.start,
                    rows.stop,
                    sums,
                    weights,
                    nonzero_columns,
                )
            yield from (
                triangle.take(triangle_indices) for triangle in sums.T[: len(sample_counts)]
            )

    def _compute_with_blas(self, batch: MemberBatch, blocks: list[slice]) -> Iterator[NDArray]:
        for sample_counts in batch.sample_counts:
            gram = np.zeros((self.values.shape[1],) * 2)
            for block in blocks:
                batch.raise_if_canceled()
                rows = _compute_weighted_rows(self.values[block], sample_counts[block])
                gram += rows.T @ rows
            yield gram

    def build_system(
        self, gram: NDArray, sample_counts: NDArray, features: NDArray | None
    ) -> GramSystem:
        """Return a member's `GramSystem`, given its matrix from `compute_gram_matrices`."""
        weight = gram[-1, -1]
        sums = gram[-1, :-1]
        gram = gram[:-1, :-1]
        column_indices: NDArray | slice = slice(None)
        if features is not None:
            column_indices = np.append(features, np.arange(self.n_columns, len(gram)))
            sums = sums[column_indices]
            gram = gram[column_indices][:, column_indices]
        means = sums / weight if self.should_center else np.zeros(len(sums))
        n_columns = self.n_columns if features is None else len(features)
        centered = gram - sums[:, None] * means
        return GramSystem(
            centered, gram.diagonal(), means, weight, n_columns, column_indices, self, sample_counts
        )


def _allocate_aligned_zeros(element_count: int) -> NDArray:
    zeros = np.zeros(element_count + _CACHE_LINE_ELEMENTS)
    return zeros[-zeros.ctypes.data // zeros.itemsize % _CACHE_LINE_ELEMENTS :][:element_count]


def _compute_weighted_rows(values: NDArray, sample_counts: NDArray) -> NDArray:
    sampled_rows = np.flatnonzero(sample_counts > 0)
    rows = values.take(sampled_rows, axis=0)
    rows *= np.sqrt(sample_counts[sampled_rows])[:, None]
    return rows
