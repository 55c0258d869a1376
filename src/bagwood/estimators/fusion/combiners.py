"""Combiners, which fuse the sources' predictions into one.

Predictions have the shape (rows, sources, columns), and are NaN where a row lacks a source. The
columns are class probabilities, or one regression value. A row's *pattern* is the mask of the
sources that it has.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.optimize
from numpy.typing import NDArray

_MIN_ROWS_PER_WEIGHT = 10
_RIDGE_PENALTY = 1e-9  # Makes sources with identical predictions share their weight equally.
_TIE_BREAKER = 1e-9


def _group_rows_by_pattern(
    predictions: NDArray,
) -> Iterator[tuple[NDArray[np.bool_], NDArray[np.intp]]]:
    """Yield each pattern with at least one source, and its row indices."""
    has_source = ~np.isnan(predictions[:, :, 0])
    order = np.lexsort(has_source.T)
    boundaries = np.flatnonzero(np.diff(has_source[order], axis=0).any(axis=1))
    for rows in np.split(order, boundaries + 1):
        if has_source[rows[0]].any():
            yield has_source[rows[0]], rows


@dataclass(frozen=True)
class AverageCombiner:
    baseline: NDArray[np.float64]  # The target's mean, for a row that lacks every source.
    classifies: bool

    @classmethod
    def fit(
        cls, held_out: NDArray, targets: NDArray, row_weights: NDArray, is_classification: bool
    ) -> AverageCombiner:
        """Fit the combiner. `targets` are the ideal predictions, and `row_weights` sum to 1."""
        return cls(row_weights @ targets, is_classification)

    def compute_weights(self, pattern: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Return one weight for each source in `pattern`."""
        return np.full(pattern.sum(), 1 / pattern.sum())

    def fuse_predictions(self, predictions: NDArray) -> NDArray[np.float64]:
        fused = np.tile(self.baseline, (len(predictions), 1))
        for pattern, rows in _group_rows_by_pattern(predictions):
            fused[rows] = self._combine_pattern(predictions[rows][:, pattern], pattern)
        return fused

    def _combine_pattern(self, predictions: NDArray, pattern: NDArray[np.bool_]) -> NDArray:
        return predictions.mean(axis=1)


class VoteCombiner(AverageCombiner):
    def _combine_pattern(self, predictions: NDArray, pattern: NDArray[np.bool_]) -> NDArray:
        if not self.classifies:
            return np.median(predictions, axis=1)
        votes = predictions.argmax(axis=2, keepdims=True) == np.arange(predictions.shape[2])
        # Ties are common with few sources. Probabilities break them better than class order.
        return (votes + _TIE_BREAKER * (predictions - votes)).mean(axis=1)


@dataclass(frozen=True)
class WeightedCombiner(AverageCombiner):
    """Non-negative least squares on the sources' deviations from the baseline.

    Each pattern has separate weights: a redundant source has weight 0 next to the source that it
    duplicates, but should replace that source where it is missing.
    """

    # One entry for each pattern of the training rows.
    patterns: NDArray[np.bool_]
    n_rows: NDArray[np.intp]
    # (patterns, sources, sources + 1): summed products of each source with each source and the
    # target.
    products: NDArray[np.float64]

    @classmethod
    def fit(
        cls, held_out: NDArray, targets: NDArray, row_weights: NDArray, is_classification: bool
    ) -> WeightedCombiner:
        baseline = row_weights @ targets
        n_sources = held_out.shape[1]
        scale = np.abs(targets - baseline).max() or 1  # Prevents overflow and underflow of squares.
        pattern_rows = list(_group_rows_by_pattern(held_out))
        products = np.empty((len(pattern_rows), n_sources, n_sources + 1))
        for pattern_products, (_, rows) in zip(products, pattern_rows, strict=True):
            stacked = np.concatenate([held_out[rows], targets[rows, None]], axis=1)
            deviations = np.nan_to_num((stacked - baseline) / scale)
            pattern_products[:] = np.einsum(
                "r,ric,rjc->ij", row_weights[rows], deviations[:, :-1], deviations
            )
        patterns = np.array([pattern for pattern, _ in pattern_rows], bool).reshape(-1, n_sources)
        n_rows = np.array([len(rows) for _, rows in pattern_rows], np.intp)
        return cls(baseline, is_classification, patterns, n_rows, products)

    def compute_weights(self, pattern: NDArray[np.bool_]) -> NDArray[np.float64]:
        # Sources with too few held-out predictions get weight 0, unless that applies to all.
        has_enough_rows = self.n_rows @ self.patterns >= _MIN_ROWS_PER_WEIGHT
        included = pattern & has_enough_rows if (pattern & has_enough_rows).any() else pattern
        weights = np.zeros(len(pattern))
        weights[included] = self._solve_weights(included)
        return weights[pattern]

    def _solve_weights(self, pattern: NDArray[np.bool_]) -> NDArray[np.float64]:
        gram, target_products = self._build_normal_equations(np.flatnonzero(pattern))
        if not (trace := gram.trace()):
            return super().compute_weights(pattern)
        cholesky_factor = scipy.linalg.cholesky(gram / trace + _RIDGE_PENALTY * np.eye(len(gram)))
        right_hand_side = scipy.linalg.solve_triangular(
            cholesky_factor, target_products / trace, trans="T"
        )
        weights = scipy.optimize.nnls(cholesky_factor, right_hand_side)[0]
        # Probabilities must sum to 1. Regression weights need not: each source may explain a
        # different part of the target.
        return weights / (weights.sum() or 1) if self.classifies else weights

    def _build_normal_equations(self, sources: NDArray[np.intp]) -> tuple[NDArray, NDArray]:
        """Return the Gram matrix and target products over the rows that have all of `sources`.

        If those rows are too few, add the rows that lack the fewest sources.
        """
        has_source = self.patterns[:, sources]
        n_missing = (~has_source).sum(axis=1)
        cumulative_rows = np.bincount(n_missing, self.n_rows).cumsum()
        max_missing = cumulative_rows.searchsorted(_MIN_ROWS_PER_WEIGHT * len(sources))
        near_patterns = np.flatnonzero((n_missing <= max_missing) & has_source.any(axis=1))
        has_source = has_source[near_patterns]
        products = self.products[np.ix_(near_patterns, sources, [*sources, -1])]
        # Impute a missing source with the mean of the others. With zero, two sources that never
        # co-occur in training would each get full weight, and count twice in a row that has both.
        mean_weights = has_source / has_source.sum(axis=1, keepdims=True)
        imputation = np.eye(len(sources)) + ~has_source[:, :, None] * mean_weights[:, None, :]
        imputed_products = imputation @ products
        return (imputed_products[:, :, :-1] @ imputation.mT).sum(axis=0), imputed_products[
            :, :, -1
        ].sum(axis=0)

    def _combine_pattern(self, predictions: NDArray, pattern: NDArray[np.bool_]) -> NDArray:
        weights = self.compute_weights(pattern)
        # Omitting the baseline keeps a probability of 0 exact.
        if self.classifies and weights.any():
            return (weights[:, None] * predictions).sum(axis=1)
        return self.baseline + (weights[:, None] * (predictions - self.baseline)).sum(axis=1)


COMBINERS: dict[str, type[AverageCombiner]] = {
    "weights": WeightedCombiner,
    "average": AverageCombiner,
    "vote": VoteCombiner,
}
