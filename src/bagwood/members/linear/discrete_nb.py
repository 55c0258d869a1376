"""Batched discrete naive Bayes. One matrix product per class gives all members' feature counts."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.naive_bayes import BernoulliNB, ComplementNB, MultinomialNB

from bagwood.members.base.fit_task import FitTask
from bagwood.members.linear.batches import MemberBatch
from bagwood.members.linear.design_matrix import (
    expand_coefficients,
    get_member_columns,
    is_mostly_unused,
)
from bagwood.members.linear.linear_members import LinearMembers, LinearSolution

_MIN_ALPHA = 1e-10  # Below this, scikit-learn warns or gives infinite scores.


class _DiscreteNBParameters(NamedTuple):
    log_probabilities: NDArray  # (classes, member features), like the feature counts and `coefs`.
    coefs: NDArray
    intercepts: NDArray


def _compute_log_priors(learner: Any, class_counts: NDArray) -> NDArray:
    if learner.class_prior is not None:
        return np.log(np.asarray(learner.class_prior, float))
    class_sizes = class_counts if learner.fit_prior else np.ones(len(class_counts))
    return np.log(class_sizes / class_sizes.sum())


def _compute_log_probabilities(smoothed_counts: NDArray) -> NDArray:
    return np.log(smoothed_counts / smoothed_counts.sum(axis=1, keepdims=True))


class _BatchedDiscreteNB(LinearMembers):
    @staticmethod
    @abc.abstractmethod
    def compute_parameters(
        learner: Any, feature_counts: NDArray, class_counts: NDArray
    ) -> _DiscreteNBParameters: ...

    @staticmethod
    def to_counts(learner: Any, X: Any) -> Any:
        return X

    @classmethod
    def fit(cls, task: FitTask) -> Self | None:
        spec = task.recipe
        learner = task.recipe.learner
        n_columns = task.X.shape[1]
        if not task.n_classes or np.ndim(learner.alpha) or learner.alpha < _MIN_ALPHA:
            return None
        if learner.class_prior is not None and np.shape(learner.class_prior) != (task.n_classes,):
            return None
        X = cls.to_counts(learner, task.X)
        if is_mostly_unused(task, 1 / 8) or X.min() < 0:
            return None
        rows = [np.flatnonzero(task.y == label) for label in range(task.n_classes)]
        tables = [X[class_rows] for class_rows in rows]

        def solve_batch(batch: MemberBatch) -> Iterator[LinearSolution | None]:
            all_counts = np.empty((len(batch.members), task.n_classes, n_columns))
            totals = np.empty(all_counts.shape[:2])
            for label, table in enumerate(tables):
                batch.raise_if_canceled()
                weights = batch.sample_counts.take(rows[label], axis=1).astype(float)
                all_counts[:, label], totals[:, label] = weights @ table, weights.sum(axis=1)
            for index, feature_counts, class_counts in zip(
                batch.members, all_counts, totals, strict=True
            ):
                feature_counts = feature_counts[:, get_member_columns(spec, index)]
                _, coefs, intercepts = cls.compute_parameters(learner, feature_counts, class_counts)
                is_finite = np.isfinite(coefs.sum() + intercepts.sum())
                fitted_attributes = {"feature_count_": feature_counts, "class_count_": class_counts}
                coefs = expand_coefficients(coefs.T, spec, index, n_columns)
                yield LinearSolution(coefs, intercepts, fitted_attributes) if is_finite else None

        return cls.from_solver(task, solve_batch, 2 * len(task.y) + task.n_classes * n_columns)

    def compute_scores(self, X: Any) -> NDArray:
        return super().compute_scores(self.to_counts(self.recipe.learner, X))

    def get_fitted_attributes(self, index: int) -> dict[str, Any]:
        fitted_attributes = {
            name: feature_counts.copy() for name, feature_counts in self.notes[index].items()
        }
        learner = self.recipe.learner
        class_counts = fitted_attributes["class_count_"]
        return fitted_attributes | {
            "feature_log_prob_": self.compute_parameters(
                learner, fitted_attributes["feature_count_"], class_counts
            )[0],
            "class_log_prior_": _compute_log_priors(learner, class_counts),
        }


class BatchedMultinomialNB(_BatchedDiscreteNB):
    learners = (MultinomialNB,)

    @staticmethod
    def compute_parameters(
        learner: Any, feature_counts: NDArray, class_counts: NDArray
    ) -> _DiscreteNBParameters:
        log_probabilities = _compute_log_probabilities(feature_counts + learner.alpha)
        return _DiscreteNBParameters(
            log_probabilities, log_probabilities, _compute_log_priors(learner, class_counts)
        )


class BatchedComplementNB(_BatchedDiscreteNB):
    learners = (ComplementNB,)

    @staticmethod
    def compute_parameters(
        learner: Any, feature_counts: NDArray, class_counts: NDArray
    ) -> _DiscreteNBParameters:
        complement_log_probs = _compute_log_probabilities(
            feature_counts.sum(axis=0) - feature_counts + learner.alpha
        )
        coefs = complement_log_probs / (
            complement_log_probs.sum(axis=1, keepdims=True) if learner.norm else -1
        )
        return _DiscreteNBParameters(coefs, coefs, np.zeros(len(feature_counts)))

    def get_fitted_attributes(self, index: int) -> dict[str, Any]:
        attributes = super().get_fitted_attributes(index)
        return attributes | {"feature_all_": attributes["feature_count_"].sum(axis=0)}


class BatchedBernoulliNB(_BatchedDiscreteNB):
    learners = (BernoulliNB,)

    @staticmethod
    def to_counts(learner: Any, X: Any) -> Any:
        if learner.binarize is None:
            return X
        # A comparison may sort a sparse matrix in place, and X may belong to the caller.
        return ((X.copy() if scipy.sparse.issparse(X) else X) > learner.binarize).astype(float)

    @staticmethod
    def compute_parameters(
        learner: Any, feature_counts: NDArray, class_counts: NDArray
    ) -> _DiscreteNBParameters:
        probabilities = (feature_counts + learner.alpha) / (
            class_counts[:, None] + 2 * learner.alpha
        )
        log_prob_one = np.log(probabilities)
        log_prob_zero = np.log1p(-probabilities)
        intercepts = _compute_log_priors(learner, class_counts) + log_prob_zero.sum(axis=1)
        return _DiscreteNBParameters(log_prob_one, log_prob_one - log_prob_zero, intercepts)
