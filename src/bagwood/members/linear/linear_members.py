"""Members that predict from a score for each class or output."""

import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from bagwood.members.base.batched import BatchedMembers
from bagwood.members.base.fit_task import FitTask, MemberSpec
from bagwood.members.base.fitted_members import PredictionMethod, expand_binary_scores
from bagwood.members.linear.batches import MemberBatch, solve_in_batches
from bagwood.members.linear.design_matrix import count_feature_repeats, get_member_columns


def softmax(scores: NDArray) -> NDArray:
    """Apply softmax along the first axis of `scores`, in place."""
    scores -= scores.max(axis=0)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=0)
    return scores


def sigmoid(scores: NDArray) -> NDArray:
    """Return the logistic function of `scores`, several times faster than SciPy's scalar code."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-scores))


class ScoredMembers(BatchedMembers):
    """Members with scores. Two classes may have a single score, positive for the second class."""

    @abc.abstractmethod
    def compute_scores(self, X: Any) -> NDArray:
        """Return a new array of shape (scores, members, rows). The class axis has a long stride."""

    def compute_probabilities(self, scores: NDArray) -> NDArray:
        """Convert `scores` to probabilities. May overwrite `scores`."""
        return softmax(scores) if len(scores) > 1 else sigmoid(np.concatenate([-scores, scores]))

    def predict_block(self, X: Any, method: PredictionMethod) -> NDArray:
        scores = self.compute_scores(X)
        if method == "predict_proba":
            return self.compute_probabilities(scores).T
        if method == "predict" and self.recipe.classes is not None:
            return (scores.argmax(axis=0) if len(scores) > 1 else (scores[0] > 0).view(np.int8)).T
        return (scores if len(scores) == self.width else np.concatenate([-scores, scores])).T

    def build_estimator(self, index: int, n_columns: int, attributes: dict[str, Any]) -> Any:
        """Return member `index` with `attributes` and the common ones set. X has `n_columns`."""
        member = self.recipe.create_member(index)
        spec = self.recipe
        member.n_features_in_ = int(count_feature_repeats(spec, index, n_columns).sum())
        if spec.classes is not None:
            member.classes_ = spec.classes.copy()
        vars(member).update(attributes)
        return member


class LinearSolution(NamedTuple):
    coefs: NDArray  # Shaped (columns of X, scores).
    intercepts: NDArray
    fitted_attributes: dict[str, Any]  # Other fitted attributes.


@dataclass
class LinearMembers(ScoredMembers):
    """Members whose scores are linear in X."""

    accepts_sparse = True

    recipe: MemberSpec
    width: int
    coefs: NDArray  # Shaped (columns of X, scores, members).
    intercepts: NDArray  # Shaped (scores, members).
    notes: list[dict[str, Any]]

    def __post_init__(self) -> None:
        self._summed = self.coefs.sum(axis=2), self.intercepts.sum(axis=1)

    @classmethod
    def from_solver(
        cls,
        task: FitTask,
        solve: Callable[[MemberBatch], Iterable[LinearSolution | None]],
        elements_per_member: int,
    ) -> Self | None:
        spec, solutions = solve_in_batches(task, solve, elements_per_member)
        if not solutions:
            return None
        coefs, intercepts, fitted_attributes = zip(*solutions, strict=True)
        stacked_coefs = np.ascontiguousarray(np.moveaxis(np.array(coefs), 0, -1))
        n_value_columns = task.n_classes or len(intercepts[0])
        return cls(
            spec,
            n_value_columns,
            stacked_coefs,
            np.stack(intercepts, axis=1),
            list(fitted_attributes),
        )

    def compute_scores(self, X: Any) -> NDArray:
        coefs = self.coefs.reshape(len(self.coefs), -1)
        scores = np.ascontiguousarray((X @ coefs).T) if scipy.sparse.issparse(X) else coefs.T @ X.T
        scores += self.intercepts.reshape(-1, 1)
        return scores.reshape(*self.intercepts.shape, -1)

    def sum_block(self, X: Any, method: PredictionMethod, is_included: NDArray | None) -> NDArray:
        is_linear = self.recipe.classes is None or method == "decision_function"
        if is_included is not None or not is_linear:
            return super().sum_block(X, method, is_included)
        coefs, intercepts = self._summed
        sums = X @ coefs + intercepts
        return sums if sums.shape[1] == self.width else expand_binary_scores(sums[:, 0])

    def get_fitted_attributes(self, index: int) -> dict[str, Any]:
        """Return the fitted attributes of member `index`.

        Repeats of a feature share its coefficient equally, which is optimal for every penalty.
        """
        feature_repeats = count_feature_repeats(self.recipe, index, len(self.coefs)).clip(1)
        coefs = (self.coefs[:, :, index].T / feature_repeats)[
            :, get_member_columns(self.recipe, index)
        ]
        intercepts = self.intercepts[:, index].copy()
        return {"coef_": np.ascontiguousarray(coefs), "intercept_": intercepts, **self.notes[index]}

    def build_estimators(self) -> list[Any]:
        members = range(len(self.recipe))
        return [
            self.build_estimator(index, len(self.coefs), self.get_fitted_attributes(index))
            for index in members
        ]
