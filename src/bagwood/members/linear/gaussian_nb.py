"""Batched Gaussian naive Bayes. Rows are centered per class, to avoid cancellation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.naive_bayes import GaussianNB

from bagwood.members.base.fit_task import FitTask, MemberSpec
from bagwood.members.linear.batches import MemberBatch, solve_in_batches
from bagwood.members.linear.design_matrix import (
    count_feature_repeats,
    estimate_column_medians,
    get_member_columns,
    is_mostly_unused,
)
from bagwood.members.linear.linear_members import ScoredMembers

_BLOCK_ELEMENTS = 2**18

# Limits on a mean's squared distance from its class center, in units of the variance.
_RECOMPUTE_DISTANCE = 1e5  # Above this, the variance is recomputed about the mean.
_MAX_DISTANCE = 1e11  # Above this, scores would have fewer than five correct decimals.


class _ClassMoments(NamedTuple):
    """The class statistics of one member, or of several along an extra first axis."""

    class_counts: NDArray
    offsets: NDArray  # Means minus class centers, of shape (classes, columns of X).
    variances: NDArray  # Smoothed.
    smoothing: NDArray


class _CenteredClassData:
    """The rows of each class, minus the class center."""

    def __init__(self, task: FitTask) -> None:
        self.task = task
        self.rows = [np.flatnonzero(task.y == label) for label in range(task.n_classes)]
        self.tables = [task.X.take(rows, axis=0) for rows in self.rows]
        self.centers = np.array(list(map(estimate_column_medians, self.tables)))
        with np.errstate(all="ignore"):
            for table, center in zip(self.tables, self.centers, strict=True):
                table -= center
            self.column_variances = np.einsum(
                "rc,rc->c", *[task.X - task.X.mean(axis=0)] * 2
            ) / len(task.y)

    def _compute_class_moments(
        self, label: int, batch: MemberBatch
    ) -> tuple[NDArray, NDArray, NDArray]:
        batch.raise_if_canceled()
        table = self.tables[label]
        weights = batch.sample_counts.take(self.rows[label], 1).astype(float)
        totals = weights.sum(axis=1)
        offsets = weights @ table / totals[:, None]
        variances = weights @ table**2 / totals[:, None] - offsets**2
        is_far = offsets**2 > _RECOMPUTE_DISTANCE * variances
        for member in np.flatnonzero(is_far.any(axis=1)):
            far_columns = is_far[member]
            squares = (table[:, far_columns] - offsets[member, far_columns]) ** 2
            variances[member, far_columns] = weights[member] @ squares / totals[member]
        return totals, offsets, variances

    def compute_moments(self, batch: MemberBatch) -> Iterator[_ClassMoments | None]:
        task = self.task
        spec = self.task.recipe
        by_class = [self._compute_class_moments(label, batch) for label in range(task.n_classes)]
        sums = (np.stack(statistic, axis=1) for statistic in zip(*by_class, strict=True))
        for index, sample_counts, *member_sums in zip(
            batch.members, batch.sample_counts, *sums, strict=True
        ):
            (totals, offsets, variances) = member_sums
            member_columns = get_member_columns(spec, index)
            # The smoothing depends on all rows passed to a member, regardless of their weights.
            column_variances = (
                task.X[sample_counts > 0].var(axis=0) if task.is_disjoint else self.column_variances
            )
            smoothing = spec.learner.var_smoothing * column_variances[member_columns].max()
            variances = variances + smoothing
            is_valid = np.isfinite(variances) & (offsets**2 < _MAX_DISTANCE * variances)
            # Any finite values are valid in a column that the member doesn't use.
            if not is_valid.all():
                offsets = np.where(is_valid, offsets, 0)
                variances = np.where(is_valid, variances, 1)
            moments = _ClassMoments(totals, offsets, variances, smoothing)
            yield moments if is_valid[:, member_columns].all() else None


@dataclass
class BatchedGaussianNB(ScoredMembers):
    learners = (GaussianNB,)

    recipe: MemberSpec
    centres: NDArray
    moments: _ClassMoments
    priors: NDArray  # Shaped (members, classes).

    def __post_init__(self) -> None:
        """Precompute each score as a quadratic polynomial in the row minus the class center."""
        self.width, n_columns = self.centres.shape
        self._factors = np.empty((self.width, len(self.recipe), 2 * n_columns + 1))
        for index, factors in enumerate(self._factors.swapaxes(0, 1)):
            feature_repeats = count_feature_repeats(self.recipe, index, n_columns)
            offsets = self.moments.offsets[index]
            variances = self.moments.variances[index]
            linear_terms = offsets / variances
            factors[:, :n_columns] = feature_repeats * linear_terms
            factors[:, n_columns:-1] = -feature_repeats / 2 / variances
            constant_terms = offsets * linear_terms + np.log(2 * np.pi * variances)
            factors[:, -1] = np.log(self.priors[index]) - constant_terms @ feature_repeats / 2

    @classmethod
    def fit(cls, task: FitTask) -> Self | None:
        if not task.n_classes or is_mostly_unused(task, 1 / 8):
            return None
        if (user_priors := task.recipe.learner.priors) is not None:
            user_priors = np.asarray(user_priors, float)
            if (
                user_priors.shape != (task.n_classes,)
                or user_priors.min() <= 0
                or abs(user_priors.sum() - 1) > 1e-8
            ):
                return None
        class_data = _CenteredClassData(task)
        spec, member_moments = solve_in_batches(task, class_data.compute_moments, 2 * len(task.y))
        if not member_moments:
            return None
        moments = _ClassMoments(*map(np.array, zip(*member_moments, strict=True)))
        priors = moments.class_counts / moments.class_counts.sum(axis=1, keepdims=True)
        if user_priors is not None:
            priors[:] = user_priors
        return cls(spec, class_data.centers, moments, priors)

    def get_block_row_count(self) -> int:
        return max(16, min(super().get_block_row_count(), _BLOCK_ELEMENTS // self.centres.size))

    def compute_scores(self, X: Any) -> NDArray:
        n_rows, n_columns = X.shape
        powers = np.empty((self.width, 2 * n_columns + 1, n_rows))
        np.subtract(np.ascontiguousarray(X.T), self.centres[:, :, None], out=powers[:, :n_columns])
        np.square(powers[:, :n_columns], out=powers[:, n_columns:-1])
        powers[:, -1] = 1
        return self._factors @ powers

    def build_estimators(self) -> list[Any]:
        members = []
        for index, moments in enumerate(map(_ClassMoments, *self.moments, strict=True)):
            member_columns = get_member_columns(self.recipe, index)
            attributes = {
                "class_count_": moments.class_counts.copy(),
                "class_prior_": self.priors[index].copy(),
                "theta_": (self.centres + moments.offsets)[:, member_columns],
                "var_": moments.variances[:, member_columns].copy(),
                "epsilon_": moments.smoothing,
            }
            members.append(self.build_estimator(index, self.centres.shape[1], attributes))
        return members
