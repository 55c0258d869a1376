"""Batched logistic, softmax and one-vs-rest logistic members."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.class_weight import compute_class_weight

from bagwood.members.base.fit_task import FitTask
from bagwood.members.linear.batches import MemberBatch
from bagwood.members.linear.design_matrix import DesignMatrix, count_feature_repeats
from bagwood.members.linear.linear_members import LinearMembers, LinearSolution, sigmoid
from bagwood.members.linear.log_loss import BinaryLoss, LogLoss, SoftmaxLoss
from bagwood.members.linear.logistic_solver import Penalty, find_optima, find_warm_start

_DEFAULT_MAX_ITER = 100
_DEFAULT_TOL = 1e-4
_MAX_COEFS = 2048  # Per model. The Hessian's size is the square of this.
_COEFS_PER_MEMBER = 64  # Computing a Hessian is only worthwhile if enough members share it.
_MAX_POOLED_MEMBERS = 64
_MAX_DISJOINT_PARTITIONS = (
    16  # This backend evaluates each member on all rows, not only its sample.
)


def _get_l2_strength(model: LogisticRegression) -> float | None:
    """Return the L2 penalty strength for the summed loss, or None for another penalty.

    Handles the parameters of scikit-learn 1.9 and 1.10.
    """
    penalty = getattr(model, "penalty", "deprecated")
    strength = model.alpha if isinstance(model.C, str) else 1 / model.C
    if penalty is None or strength == 0:
        return 0.0
    is_l2 = not model.l1_ratio if penalty == "deprecated" else penalty == "l2"
    return float(strength) if is_l2 else None


def _probe_solver_attributes(model: LogisticRegression) -> dict[str, Any] | None:
    """Fit a clone on four rows and return its solver attributes, or None on a ValueError.

    This also emits the model's parameter warnings.
    """
    probe = clone(model).set_params(class_weight=None, tol=1e9)
    try:
        probe.fit(np.array([[-1.0], [1.0], [-1.0], [1.0]]), np.array([0, 0, 1, 1]))
    except ValueError:
        return None
    return {"solver_": probe.solver_} if hasattr(probe, "solver_") else {}


def _runs_to_convergence(model: LogisticRegression) -> bool:
    """Return whether `model` would converge to the optimum that this backend computes.

    liblinear penalizes the intercept, and a low `max_iter` or high `tol` requests early stopping.
    """
    stops_early = model.max_iter < _DEFAULT_MAX_ITER or model.tol > _DEFAULT_TOL
    return not (stops_early or model.solver == "liblinear" or model.verbose)


@dataclass(frozen=True)
class _LogisticTarget:
    """The labels that one of a member's models learns."""

    labels: NDArray
    classes: NDArray
    class_weight: Any

    def create_loss(self, table: NDArray) -> LogLoss:
        if len(self.classes) == 2:
            return BinaryLoss(table, self.labels, 1)
        return SoftmaxLoss(table, self.labels, len(self.classes))

    def apply_class_weights(self, sample_counts: NDArray) -> NDArray:
        """Multiply `sample_counts`, of shape (members, rows), by the class weights."""
        if self.class_weight is None:
            return sample_counts
        if self.class_weight == "balanced":
            totals = np.array(
                [np.bincount(self.labels, member_counts) for member_counts in sample_counts]
            )
            class_weights = totals.mean(axis=1, keepdims=True) / totals
        else:
            class_weights = self.get_explicit_class_weights()[None]
        return sample_counts * class_weights.take(self.labels, axis=1)

    def get_explicit_class_weights(self) -> NDArray:
        explicit_weights = self.class_weight if isinstance(self.class_weight, dict) else None
        return compute_class_weight(explicit_weights, classes=self.classes, y=self.classes)


class _LogisticSolver:
    """Uses columns scaled to a maximum magnitude of 1, plus a column of ones for an intercept."""

    def __init__(
        self,
        task: FitTask,
        design_matrix: DesignMatrix,
        strength: float,
        targets: list[_LogisticTarget],
    ):
        self.task = task
        self.design_matrix = design_matrix
        self.targets = targets
        table = design_matrix.columns
        n_columns = design_matrix.n_columns
        table[:, n_columns:] = 1
        max_magnitudes = np.maximum(table.max(axis=0), -table.min(axis=0))
        self.scales = np.where(max_magnitudes > np.sqrt(strength) * 1e-50, max_magnitudes, 1)
        table /= self.scales
        self.is_slope = np.arange(table.shape[1]) < n_columns
        self.strengths = self.is_slope * strength / self.scales**2
        self.losses = [target.create_loss(table) for target in targets]
        self.n_scores = self.losses[0].n_scores
        n_pooled = min(len(task.recipe), _MAX_POOLED_MEMBERS)
        pooled = np.zeros((1, len(table)))
        for member in range(n_pooled):
            pooled += task.compute_sample_counts(slice(member, member + 1))
        full_penalty = self._make_penalty(np.ones(table.shape[1]))
        self.starts = [
            find_warm_start(loss, target.apply_class_weights(pooled / n_pooled)[0], full_penalty)
            for loss, target in zip(self.losses, targets, strict=True)
        ]

    def _make_penalty(self, feature_repeats: NDArray) -> Penalty:
        """Return the penalty.

        Repeats of a feature share its coefficient, which divides its penalty.
        """
        arrays = self.strengths / feature_repeats.clip(1), feature_repeats > 0, self.is_slope
        return Penalty(*(np.tile(array, self.n_scores) for array in arrays))

    def solve(
        self, batch: MemberBatch, fitted_attributes: dict[str, Any]
    ) -> Iterator[LinearSolution | None]:
        spec = self.task.recipe
        n_columns = self.design_matrix.n_columns
        feature_repeats = np.ones((len(batch.members), len(self.scales)))
        feature_repeats[:, :n_columns] = [
            count_feature_repeats(spec, index, n_columns) for index in batch.members
        ]
        penalty = self._make_penalty(feature_repeats)
        sample_counts = batch.sample_counts.astype(float)
        optima_by_target = []
        for target, loss, start in zip(self.targets, self.losses, self.starts, strict=True):
            assert start is not None
            loss = replace(loss, raise_if_canceled=batch.raise_if_canceled)
            weights = target.apply_class_weights(sample_counts)
            optima_by_target.append(
                find_optima(loss, weights, penalty, start, spec.features is not None)
            )
        for optima in zip(*optima_by_target, strict=True):
            if None in optima:
                yield None
                continue
            coefs = (
                np.reshape([optimum.point for optimum in optima], (-1, len(self.scales)))
                / self.scales
            )
            model = self.design_matrix.to_input_space(
                coefs[:, :n_columns].T, coefs[:, n_columns:].sum(axis=1)
            )
            n_steps = np.array([optimum.n_steps for optimum in optima], np.int32)
            yield LinearSolution(*model, fitted_attributes | {"n_iter_": n_steps})


class BatchedLogisticRegression(LinearMembers):
    learners: ClassVar[tuple[type, ...]] = (LogisticRegression,)

    @classmethod
    def fit(cls, task: FitTask) -> Self | None:
        model = task.recipe.learner
        classes = task.recipe.classes
        if classes is None:
            return None
        return cls.fit_logistic_targets(
            task, model, [_LogisticTarget(task.y, classes, model.class_weight)]
        )

    @classmethod
    def fit_logistic_targets(
        cls, task: FitTask, model: Any, targets: list[_LogisticTarget]
    ) -> Self | None:
        if (strength := _get_l2_strength(model)) is None or not _runs_to_convergence(model):
            return None
        if (fitted_attributes := _probe_solver_attributes(model)) is None or targets[
            0
        ].get_explicit_class_weights().min() <= 0:
            return None
        if task.is_disjoint and task.compute_sample_counts(
            slice(1)
        ).sum() * _MAX_DISJOINT_PARTITIONS < len(task.y):
            return None
        n_classes = len(targets[0].classes)
        has_intercept = bool(model.fit_intercept)
        n_scores = n_classes if n_classes > 2 else 1
        max_coefs = min(_MAX_COEFS, _COEFS_PER_MEMBER * (len(task.recipe) + 2))
        design_matrix = DesignMatrix.from_task(
            task, has_intercept, int(has_intercept), max_coefs // n_scores
        )
        if design_matrix is None:
            return None
        solver = _LogisticSolver(task, design_matrix, strength, targets)
        if any(start is None for start in solver.starts):
            return None
        n_coefs = n_scores * design_matrix.columns.shape[1]
        elements_per_member = 2 * len(task.y) + (0 if task.recipe.features is None else n_coefs**2)
        return cls.from_solver(
            task, lambda batch: solver.solve(batch, fitted_attributes), elements_per_member
        )


class BatchedOneVsRestLogistic(BatchedLogisticRegression):
    learners = (OneVsRestClassifier,)

    @classmethod
    def fit(cls, task: FitTask) -> Self | None:
        learner = task.recipe.learner
        model = task.recipe.learner.estimator
        if type(model) is not LogisticRegression or learner.verbose or not task.n_classes:
            return None
        model._validate_params()
        targets = [
            _LogisticTarget((task.y == label).view(np.int8), np.arange(2), model.class_weight)
            for label in (range(task.n_classes) if task.n_classes > 2 else [1])
        ]
        return cls.fit_logistic_targets(task, model, targets)

    def compute_probabilities(self, scores: NDArray) -> NDArray:
        if len(scores) == 1:
            return super().compute_probabilities(scores)
        probabilities = sigmoid(scores)
        totals = probabilities.sum(axis=0)
        probabilities /= np.where(totals, totals, 1)
        return probabilities

    def build_estimator(self, index: int, n_columns: int, attributes: dict[str, Any]) -> Any:
        binarizer = LabelBinarizer(sparse_output=True).fit(self.recipe.classes)
        member = super().build_estimator(index, n_columns, {"label_binarizer_": binarizer})
        member.estimators_ = [clone(member.estimator) for _ in self.intercepts]
        for score, model in enumerate(member.estimators_):
            vars(model).update(attributes, classes_=np.arange(2))
            model.n_features_in_ = member.n_features_in_
            for name in ("coef_", "intercept_", "n_iter_"):
                setattr(model, name, attributes[name][score : score + 1])
        return member
