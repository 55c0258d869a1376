"""Batched support vector machines: each support vector is evaluated once per feature group."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.svm import SVC, SVR

from bagwood.members.base.batched import BatchedMembers
from bagwood.members.base.fit_task import FitTask, MemberSpec
from bagwood.members.base.fitted_members import PredictionMethod
from bagwood.members.distance.feature_groups import (
    copy_member_rows,
    group_members_by_key,
    make_feature_keys,
)
from bagwood.members.distance.svm_kernel import KernelEvaluator, make_kernel_parameters
from bagwood.members.distance.svm_training import (
    SVMSetup,
    SVMSolution,
    SVMTrainer,
    compute_setups,
    sort_rows_by_class,
)
from bagwood.parallel.threads import make_slices

_MIN_DENSE_FRACTION = (
    0.08  # Fraction of non-zero coefficients from which a dense product is faster.
)
_BLOCK_ROWS = 256
_MAX_SCORE_ELEMENTS = 2**22
_MAX_CHUNK_VECTORS = 4096


class _SupportVectorChunk(NamedTuple):
    """A contiguous range of the support vectors of one class."""

    label: int
    vectors: slice
    coefficients: Any  # Dense or sparse, of shape (n_other_classes * n_members, n_vectors).


@dataclass
class _SVMFeatureGroup:
    members: NDArray[np.intp]
    kernel: KernelEvaluator  # Over the support vectors, sorted by class.
    stretches: list[_SupportVectorChunk]

    @classmethod
    def from_solutions(
        cls, task: FitTask, members: NDArray, gamma: float, solutions: list[SVMSolution]
    ) -> Self:
        member_solutions = [solutions[member] for member in members]
        rows, offsets = sort_rows_by_class(
            task, np.unique(np.concatenate([solution.rows for solution in member_solutions]))
        )
        positions = np.empty(len(task.y), np.intp)
        positions[rows] = np.arange(len(rows))
        indexed_coefficients = [
            (positions[solution.rows], solution.coefficients) for solution in member_solutions
        ]
        chunks = [
            _SupportVectorChunk(label, vectors, _gather_coefficients(indexed_coefficients, vectors))
            for label, (start, stop) in enumerate(itertools.pairwise(offsets.tolist()))
            for chunk in make_slices(stop - start, _MAX_CHUNK_VECTORS)
            for vectors in [slice(start + chunk.start, start + chunk.stop)]
        ]
        kernel_parameters = make_kernel_parameters(task.recipe.learner, gamma)
        return cls(
            members,
            KernelEvaluator(kernel_parameters, copy_member_rows(task, members[0], rows)),
            chunks,
        )

    def compute_class_sums(
        self, X: NDArray, n_labels: int, n_other_classes: int
    ) -> NDArray[np.float64]:
        """Return what each class's support vectors add to its score against each other class.

        The shape is (n_labels, n_other_classes, members, rows).
        """
        sums = np.zeros((n_labels, n_other_classes * len(self.members), len(X)))
        # Small chunks are evaluated together, to reduce the number of calls.
        for _, batch in itertools.groupby(
            self.stretches, lambda chunk: chunk.vectors.start // _MAX_CHUNK_VECTORS
        ):
            chunks = list(batch)
            first_vector = chunks[0].vectors.start
            values = self.kernel.compute_values(X, slice(first_vector, chunks[-1].vectors.stop))
            for label, vectors, coefficients in chunks:
                sums[label] += (
                    coefficients
                    @ values[vectors.start - first_vector : vectors.stop - first_vector]
                )
        return sums.reshape(n_labels, n_other_classes, len(self.members), len(X))

    def get_member_coefficients(self, position: int, n_other_classes: int) -> NDArray[np.float64]:
        """Return the coefficients of the member at `position`, for all of the group's vectors."""
        all_coefficients = np.empty((n_other_classes, len(self.kernel.rows)))
        for chunk in self.stretches:
            member_coefficients = chunk.coefficients[position :: len(self.members)]
            all_coefficients[:, chunk.vectors] = (
                member_coefficients.toarray()
                if scipy.sparse.issparse(member_coefficients)
                else member_coefficients
            )
        return all_coefficients


def _gather_coefficients(
    indexed_coefficients: list[tuple[NDArray, NDArray]], vectors: slice
) -> Any:
    """Build the `_SupportVectorChunk.coefficients` of `vectors`.

    `indexed_coefficients` has each member's ascending vector indices and their coefficients.
    """
    gathered = np.zeros(
        (len(indexed_coefficients[0][1]), len(indexed_coefficients), vectors.stop - vectors.start)
    )
    for member, (positions, coefficients) in enumerate(indexed_coefficients):
        entries = slice(*positions.searchsorted([vectors.start, vectors.stop]))
        gathered[:, member, positions[entries] - vectors.start] = coefficients[:, entries]
    matrix = gathered.reshape(-1, gathered.shape[2])
    is_dense = np.count_nonzero(matrix) >= _MIN_DENSE_FRACTION * matrix.size
    return matrix if is_dense else scipy.sparse.csr_array(matrix)


def _supports_parameters(task: FitTask) -> bool:
    learner = task.recipe.learner
    # Other kernels have local optima, so the result would depend on the solver.
    is_convex = learner.kernel in ("rbf", "linear") or (
        learner.kernel == "poly" and learner.coef0 >= 0
    )
    if not is_convex or learner.max_iter != -1 or learner.verbose or task.y.ndim > 1:
        return False
    if not np.isfinite(task.recipe.get_parameter_values("C")).all():
        return False
    if type(learner) is SVR:
        return not task.n_classes
    # Pairwise scores can't be expanded to classes that were removed along with some rows.
    may_lack_classes = task.n_classes > 2 and task.rows is not None
    if learner.decision_function_shape == "ovo" and (learner.break_ties or may_lack_classes):
        return False
    return task.n_classes > 1 and getattr(learner, "probability", False) in (False, "deprecated")


@dataclass
class BatchedSVMs(BatchedMembers):
    learners = (SVC, SVR)

    recipe: MemberSpec
    width: int
    teams: list[_SVMFeatureGroup]
    intercepts: NDArray[np.float64]  # Shaped (pairs of classes, members).
    records: list[_SVMAttributes]

    @classmethod
    def fit(cls, task: FitTask) -> Self | None:
        if not _supports_parameters(task) or (setups := compute_setups(task)) is None:
            return None
        gammas = [setup.gamma for setup in setups]
        member_groups = group_members_by_key(
            zip(make_feature_keys(task.recipe), gammas, strict=True)
        )
        solutions = SVMTrainer(task, setups).train(member_groups)
        feature_groups = [
            _SVMFeatureGroup.from_solutions(task, members, gammas[members[0]], solutions)
            for members in member_groups
        ]
        intercepts = np.column_stack([solution.intercepts for solution in solutions])
        records = [
            _SVMAttributes.from_solution(task, *setup_and_solution)
            for setup_and_solution in zip(setups, solutions, strict=True)
        ]
        return cls(task.recipe, task.n_classes or 1, feature_groups, intercepts, records)

    @property
    def _n_other_classes(self) -> int:
        return max(self.width - 1, 1)

    def get_block_row_count(self) -> int:
        return min(_BLOCK_ROWS, _MAX_SCORE_ELEMENTS // (len(self.recipe) * self.width**2) + 1)

    def _compute_class_sums(self, X: NDArray) -> NDArray[np.float64]:
        def compute_group_sums(feature_group: _SVMFeatureGroup) -> NDArray[np.float64]:
            return feature_group.compute_class_sums(
                self.recipe.select_columns(feature_group.members[0], X),
                self.width,
                self._n_other_classes,
            )

        if len(self.teams) == 1:
            return compute_group_sums(self.teams[0])
        sums = np.empty((self.width, self._n_other_classes, len(self.recipe), len(X)))
        for feature_group in self.teams:
            sums[:, :, feature_group.members] = compute_group_sums(feature_group)
        return sums

    def _iter_pairwise_scores(self, X: NDArray) -> Iterator[NDArray[np.float64]]:
        """Yield each class's scores against all later ones, of shape (classes, members, rows)."""
        sums = self._compute_class_sums(X)
        start = 0
        for label in range(self.width - 1):
            scores = sums[label, label:] + sums[label + 1 :, label]
            scores += self.intercepts[start : start + len(scores), :, None]
            start += len(scores)
            yield scores

    def _count_pairwise_wins(self, X: NDArray, breaks_ties: bool) -> NDArray:
        """Return each class's number of one-vs-one wins, of shape (classes, members, rows)."""
        shape = self.width, len(self.recipe), len(X)
        wins = np.zeros(shape, np.int32)
        margins = np.zeros(shape)
        for label, scores in enumerate(self._iter_pairwise_scores(X)):
            has_won = scores >= 0 if breaks_ties else scores > 0  # Matches scikit-learn.
            wins[label] += has_won.sum(axis=0, dtype=np.int32)
            wins[label + 1 :] += ~has_won
            if breaks_ties:
                margins[label] += scores.sum(axis=0)
                margins[label + 1 :] -= scores
        return wins + margins / (3 * (np.abs(margins) + 1)) if breaks_ties else wins

    def predict_block(self, X: Any, method: PredictionMethod) -> NDArray:
        learner = self.recipe.learner
        if self.recipe.classes is None:
            return (self._compute_class_sums(X)[0] + self.intercepts[:, :, None]).T
        if method == "predict":
            return (
                self._count_pairwise_wins(X, learner.break_ties and self.width > 2).argmax(axis=0).T
            )
        if self.width > 2 and learner.decision_function_shape == "ovr":
            return self._count_pairwise_wins(X, breaks_ties=True).T
        scores = np.concatenate(list(self._iter_pairwise_scores(X)))
        return (scores if self.width > 2 else np.concatenate([scores, -scores])).T

    def build_estimators(self) -> list[Any]:
        fitted = {}
        for feature_group in self.teams:
            for position, member in enumerate(feature_group.members.tolist()):
                coefficients = feature_group.get_member_coefficients(
                    position, self._n_other_classes
                )
                support_indices = np.flatnonzero(coefficients.any(axis=0))
                fitted[member] = self.records[member].build_estimator(
                    self.recipe,
                    member,
                    feature_group.kernel.rows[support_indices],
                    coefficients.take(support_indices, axis=1),
                    self.intercepts[:, member].copy(),
                )
        return [fitted[member] for member in range(len(self.recipe))]


class _SVMAttributes(NamedTuple):
    """The fitted attributes of a member's estimator that prediction doesn't need."""

    setup: SVMSetup
    support: NDArray[np.int32]
    n_support: NDArray[np.int32]
    n_steps: NDArray[np.int32]

    @classmethod
    def from_solution(cls, task: FitTask, setup: SVMSetup, solution: SVMSolution) -> Self:
        n_support = np.diff(sort_rows_by_class(task, solution.rows)[1]).astype(np.int32)
        return cls(setup, solution.support, n_support, solution.n_steps)

    def build_estimator(
        self,
        spec: MemberSpec,
        member: int,
        vectors: NDArray,
        dual_coefs: NDArray,
        intercepts: NDArray,
    ) -> Any:
        # A fit on dummy data sets all the attributes that don't depend on the rows.
        y = np.zeros(2) if spec.classes is None else spec.classes.repeat(3)
        svm = spec.create_member(member).fit(np.zeros((len(y), self.setup.shape[1])), y)
        svm.shape_fit_, svm._gamma = self.setup.shape, self.setup.gamma
        svm.support_ = self.support.copy()
        svm.support_vectors_ = vectors
        svm._dual_coef_ = dual_coefs
        svm._intercept_ = intercepts
        svm._n_support[:] = self.n_support
        svm._num_iter = self.n_steps.copy()
        # For two classes, positive public scores mean the second class.
        sign = -1 if len(self.n_support) == 2 else 1
        svm.dual_coef_ = sign * dual_coefs
        svm.intercept_ = sign * intercepts
        if spec.classes is None:
            svm.n_iter_ = self.n_steps.item()
        else:
            svm.n_iter_, svm.class_weight_ = self.n_steps.copy(), self.setup.class_weights
        return svm
