"""Batched linear, ridge and lasso members, solved from their Gram matrices.

A Gram matrix squares the condition number. A member for which that would lose precision is solved
from its rows instead.
"""

import abc
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray
from scipy.linalg import lapack
from sklearn import config_context
from sklearn.linear_model import (
    ElasticNet,
    Lasso,
    LinearRegression,
    Ridge,
    RidgeClassifier,
    enet_path,
)
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.class_weight import compute_sample_weight

from bagwood.members.base.fit_task import FitTask
from bagwood.members.linear.batches import MemberBatch
from bagwood.members.linear.design_matrix import (
    DesignMatrix,
    estimate_column_medians,
    expand_coefficients,
)
from bagwood.members.linear.gram_matrix import GramSystem, GramTable
from bagwood.members.linear.linear_members import LinearMembers, LinearSolution

_MAX_COLUMNS = 2048
_DEFAULT_TOL = 1e-4

# Limits on the fraction of a column's squared norm that the other columns don't explain.
_RANK_TOLERANCE = 1e-13  # Smaller values are indistinguishable from 0.
_MIN_ACCURATE_PIVOT = 1e-7  # Larger values give coefficients accurate to about eight digits.

LeastSquaresFit = tuple[
    NDArray, dict[str, Any]
]  # Coefficients (columns, targets), and other attributes.


class _BatchedGramMembers(LinearMembers):
    may_rotate: ClassVar[bool] = True

    @classmethod
    @abc.abstractmethod
    def supports_parameters(cls, task: FitTask) -> bool:
        """Return whether this backend supports the learner's parameters."""

    @classmethod
    @abc.abstractmethod
    def solve_system(cls, system: GramSystem, task: FitTask, index: int) -> LeastSquaresFit | None:
        """Solve `system` for member `index`. None defers the member to the individual backend."""

    @classmethod
    def encode_targets(cls, task: FitTask) -> NDArray:
        return task.y.reshape(len(task.y), -1).astype(float, copy=False)

    @classmethod
    def fit(cls, task: FitTask) -> Self | None:
        return cls.fit_weighted(task, None)

    @classmethod
    def fit_weighted(cls, task: FitTask, row_weights: NDArray | None) -> Self | None:
        """Fit the members, with their sample counts multiplied by `row_weights`."""
        if not cls.supports_parameters(task):
            return None
        spec = task.recipe
        targets = cls.encode_targets(task)
        should_center = bool(spec.learner.fit_intercept)
        design_matrix = DesignMatrix.from_task(
            task, should_center, targets.shape[1] + 1, _MAX_COLUMNS, cls.may_rotate
        )
        if design_matrix is None:
            return None
        table = GramTable(values := design_matrix.columns, design_matrix.n_columns, should_center)
        target_medians = estimate_column_medians(targets) * should_center
        values[:, design_matrix.n_columns : -1] = targets - target_medians
        values[:, -1] = 1
        if row_weights is not None:
            values *= np.sqrt(row_weights)[:, None]

        def solve_member(
            index: int, gram: NDArray, sample_counts: NDArray
        ) -> LinearSolution | None:
            system = table.build_system(gram, sample_counts, spec.get_features(index))
            if not (system.weight > 0 and np.isfinite(system.gram).all()):
                return None
            if (fit := cls.solve_system(system, task, index)) is None:
                return None
            (coefs, fitted_attributes) = fit
            n_member_columns = system.n_columns
            intercepts = (
                target_medians
                + system.means[n_member_columns:]
                - system.means[:n_member_columns] @ coefs
            )
            coefs = expand_coefficients(coefs, spec, index, design_matrix.n_columns)
            return LinearSolution(
                *design_matrix.to_input_space(coefs, intercepts), fitted_attributes
            )

        def solve_batch(batch: MemberBatch) -> Iterator[LinearSolution | None]:
            return map(
                solve_member,
                batch.members,
                table.compute_gram_matrices(batch),
                batch.sample_counts,
                strict=True,
            )

        return cls.from_solver(task, solve_batch, values.shape[1] ** 2)

    def get_fitted_attributes(self, index: int) -> dict[str, Any]:
        attributes = super().get_fitted_attributes(index)
        if len(self.intercepts) == 1:
            attributes["coef_"] = attributes["coef_"][0]
        if not self.recipe.learner.fit_intercept:
            attributes["intercept_"] = 0.0
        elif self.width == 1:
            attributes["intercept_"] = attributes["intercept_"][0]
        return attributes


def _reduce_to_rank(system: GramSystem, cutoff: float) -> NDArray | None:
    """Return an equivalent least-squares problem with `rank` rows, or None if it is inaccurate.

    Singular values below `cutoff` times the largest are ignored.
    """
    n_columns = system.n_columns
    gram = system.gram
    squared_norms = system.squared_norms[:n_columns]
    scales = np.sqrt(np.where(squared_norms, squared_norms, 1))
    scaled = gram[:n_columns, :n_columns] / scales / scales[:, None]
    factor, order, rank, _ = lapack.dpstrf(scaled.T, tol=_RANK_TOLERANCE, overwrite_a=True)
    order -= 1
    independent_columns = order[:rank]
    dependent_columns = order[rank:]
    if rank == 0 or factor[rank - 1, rank - 1] ** 2 < _MIN_ACCURATE_PIVOT:
        return None
    if (
        _RANK_TOLERANCE * squared_norms[dependent_columns].max(initial=0)
        > cutoff**2 * gram.diagonal()[:n_columns].max()
    ):
        return None
    rows = np.empty((rank, len(gram)))
    rows[:, order] = np.triu(factor[:rank]) * scales[order]
    cross_products = gram[independent_columns, n_columns:] / scales[independent_columns, None]
    rows[:, n_columns:] = lapack.dtrtrs(factor[:rank, :rank], cross_products, trans=1)[0]
    return rows


class BatchedLinearRegression(_BatchedGramMembers):
    learners = (LinearRegression,)

    @classmethod
    def supports_parameters(cls, task: FitTask) -> bool:
        # For sparse input, `tol` is a solver tolerance, not a singular value cutoff.
        return not (task.recipe.learner.positive or scipy.sparse.issparse(task.X))

    @classmethod
    def solve_system(cls, system: GramSystem, task: FitTask, index: int) -> LeastSquaresFit | None:
        cutoff = task.recipe.learner.tol
        n_columns = system.n_columns
        rows = _reduce_to_rank(system, cutoff)
        rows = system.compute_rows() if rows is None else rows
        coefs, _, rank, computed_singular = scipy.linalg.lstsq(
            rows[:, :n_columns], rows[:, n_columns:], cutoff, check_finite=False
        )
        n_input_rows = np.count_nonzero(system.sample_counts) if task.is_disjoint else len(task.y)
        singular_values = np.zeros(min(n_input_rows, n_columns))
        singular_values[: len(computed_singular)] = computed_singular[: len(singular_values)]
        return coefs, {"rank_": int(rank), "singular_": singular_values}


class BatchedRidge(_BatchedGramMembers):
    learners: ClassVar[tuple[type, ...]] = (Ridge,)

    @classmethod
    def supports_parameters(cls, task: FitTask) -> bool:
        learner = task.recipe.learner
        is_sparse = scipy.sparse.issparse(task.X)
        if learner.positive or learner.solver == "lbfgs" or np.ndim(learner.alpha):
            return False
        if learner.solver in ("cholesky", "svd"):
            return not is_sparse
        stops_early = learner.max_iter is not None or learner.tol > _DEFAULT_TOL
        return (learner.solver == "auto" and not is_sparse) or not stops_early

    @classmethod
    def solve_system(cls, system: GramSystem, task: FitTask, index: int) -> LeastSquaresFit | None:
        learner = task.recipe.learner
        n_columns = system.n_columns
        fitted_attributes = {"n_iter_": None, "solver_": learner.solver.replace("auto", "cholesky")}
        penalized = system.gram[:n_columns, :n_columns].copy()
        penalized.flat[:: n_columns + 1] += learner.alpha
        cross_products = system.gram[:n_columns, n_columns:]
        factor, coefs, failed = lapack.dposv(
            penalized.T, cross_products, lower=True, overwrite_a=True
        )
        if (
            not failed
            and (
                factor.diagonal() ** 2 > _MIN_ACCURATE_PIVOT * system.squared_norms[:n_columns]
            ).all()
        ):
            return coefs, fitted_attributes
        if learner.alpha == 0:
            return None
        penalty_rows = np.sqrt(learner.alpha) * np.eye(n_columns, len(system.gram))
        factor = np.linalg.qr(np.vstack([system.compute_rows(), penalty_rows]), mode="r")[
            :n_columns
        ]
        return lapack.dtrtrs(factor[:, :n_columns], factor[:, n_columns:])[0], fitted_attributes


class BatchedRidgeClassifier(BatchedRidge):
    learners = (RidgeClassifier,)

    @classmethod
    def encode_targets(cls, task: FitTask) -> NDArray:
        scored_classes = np.arange(task.n_classes) if task.n_classes > 2 else 1
        return np.where(task.y[:, None] == scored_classes, 1.0, -1.0)

    @classmethod
    def fit(cls, task: FitTask) -> Self | None:
        class_weight = task.recipe.learner.class_weight
        classes = task.recipe.classes
        if not class_weight:
            return cls.fit_weighted(task, None)
        # "balanced" counts all rows passed to a member, regardless of their weights.
        if class_weight == "balanced" and task.is_disjoint:
            return None
        assert classes is not None
        weights = compute_sample_weight(class_weight, classes[task.y])
        return cls.fit_weighted(task, weights) if weights.min() >= 0 else None

    def get_fitted_attributes(self, index: int) -> dict[str, Any]:
        binarizer = LabelBinarizer(neg_label=-1).fit(self.recipe.classes)
        return super().get_fitted_attributes(index) | {"_label_binarizer": binarizer}


class BatchedLasso(_BatchedGramMembers):
    """Uses scikit-learn's coordinate descent, so the stopping rule and warnings are the same."""

    learners = (Lasso, ElasticNet)
    may_rotate = False

    @classmethod
    def supports_parameters(cls, task: FitTask) -> bool:
        is_penalized = bool(task.recipe.get_parameter_values("alpha").all())
        return is_penalized and isinstance(task.recipe.learner.precompute, bool)

    @classmethod
    def solve_system(cls, system: GramSystem, task: FitTask, index: int) -> LeastSquaresFit | None:
        spec = task.recipe
        n_columns = system.n_columns
        gram = system.gram
        if (gram.diagonal() < _MIN_ACCURATE_PIVOT * system.squared_norms).any():
            rows = system.compute_rows()
            gram = rows.T @ rows
        names = "l1_ratio", "max_iter", "positive", "selection", "tol"
        parameters = {name: getattr(spec.learner, name) for name in names}
        if spec.learner.selection == "random":
            parameters["random_state"] = spec.create_member(index).random_state
        gram = gram / system.weight
        fits = []
        with config_context(skip_parameter_validation=True):
            for target in range(n_columns, len(gram)):
                # `enet_path` reads only the shape of X and the norm of y, so one row suffices.
                _, coefs, dual_gaps, n_steps = enet_path(
                    np.zeros((1, n_columns)),
                    np.sqrt(gram[target, target : target + 1]),
                    alphas=spec.get_parameter_values("alpha")[index : index + 1],
                    precompute=np.ascontiguousarray(gram[:n_columns, :n_columns]),
                    Xy=gram[target, :n_columns],
                    return_n_iter=True,
                    check_input=False,
                    **parameters,
                )
                fits.append((coefs[:, 0], dual_gaps[0], n_steps[0]))
        coefs, dual_gaps, n_steps = zip(*fits, strict=True)
        if len(fits) == 1:
            return coefs[0][:, None], {"dual_gap_": dual_gaps[0], "n_iter_": n_steps[0]}
        return np.array(coefs).T, {"dual_gap_": np.array(dual_gaps), "n_iter_": list(n_steps)}
