"""Train each member's SVMs, from a kernel matrix shared by its feature group if that is faster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.class_weight import compute_class_weight

from bagwood.kernels.learners.pairwise import SVMKernelParameters
from bagwood.kernels.learners.smo import DualVariables, SolverData
from bagwood.members.base.fit_task import FitTask
from bagwood.members.distance.feature_groups import (
    copy_member_rows,
    count_sampling_members,
    group_members_by_key,
    make_feature_keys,
)
from bagwood.members.distance.svm_kernel import (
    KernelEvaluator,
    compute_kernel_diagonal,
    make_kernel_parameters,
)
from bagwood.members.distance.svm_solver import SMOSolver
from bagwood.parallel.threads import cache_per_thread, make_slices, map_ordered, map_tasks

# A matrix for a single member is limited by the learner's `cache_size` instead.
_MAX_SHARED_MATRIX_BYTES = 2**30
_TILE_SIZE = 512  # Rows and columns of the matrix that are computed at once.
_MAX_KERNEL_VALUE = 1e30  # Kernel values are stored as float32.


class SVMSetup(NamedTuple):
    """The values that scikit-learn derives from all rows passed to a member, sampled or not."""

    shape: tuple[int, int]
    gamma: float
    class_weights: NDArray[np.float64]

    @classmethod
    def from_task(cls, task: FitTask, member: int) -> Self | None:
        """Return the setup of `member`, or None to leave invalid or extreme values to libsvm."""
        learner = task.recipe.learner
        X = task.X
        y = task.y
        if task.is_disjoint:
            rows = np.flatnonzero(task.compute_sample_counts(slice(member, member + 1)))
            X = X[rows]
            y = y[rows]
        X = task.recipe.select_columns(member, X)
        gamma = learner.gamma
        weights = np.ones(1)
        with np.errstate(all="ignore"):
            if isinstance(gamma, str):
                variance = X.var() if gamma == "scale" else 1
                gamma = 1 / (X.shape[1] * variance) if variance else 1
        if (classes := task.recipe.classes) is not None:
            weights = np.ones(len(classes))
            if learner.class_weight is not None:
                try:
                    weights = compute_class_weight(
                        learner.class_weight, classes=classes, y=classes[y]
                    )
                except ValueError:
                    return None
        max_kernel_value = compute_kernel_diagonal(
            make_kernel_parameters(learner, float(gamma)), X
        ).max()
        is_valid = 0 < gamma < np.inf and max_kernel_value < _MAX_KERNEL_VALUE
        is_valid = is_valid and ((weights > 0) & (weights < np.inf)).all()
        return cls(X.shape, float(gamma), weights) if is_valid else None


class SVMSolution(NamedTuple):
    """One member's solution, in libsvm's layout."""

    rows: NDArray[np.intp]  # The support vectors, sorted by class.
    coefficients: NDArray[np.float64]  # Shape (max(n_classes - 1, 1), n_support_vectors).
    support: NDArray[np.int32]  # `rows` as indices into the member's sampled rows.
    intercepts: NDArray[np.float64]
    n_steps: NDArray[np.int32]


def compute_setups(task: FitTask) -> list[SVMSetup] | None:
    keys = range(len(task.recipe)) if task.is_disjoint else make_feature_keys(task.recipe)
    setups = {}
    for members in group_members_by_key(keys):
        if (setup := SVMSetup.from_task(task, members[0])) is None:
            return None
        setups.update(dict.fromkeys(members.tolist(), setup))
    return [setups[member] for member in range(len(task.recipe))]


def sort_rows_by_class(
    task: FitTask, rows: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return `rows` sorted by class, and the class offsets. Regression counts as one class."""
    if not task.n_classes:
        return rows, np.array([0, len(rows)])
    rows = rows[task.y[rows].argsort(kind="stable")]
    return rows, task.y[rows].searchsorted(np.arange(task.n_classes + 1))


def _should_precompute_matrix(
    n_rows: int, n_features: int, n_members: int, mean_sampled_rows: float
) -> bool:
    """Return whether a full kernel matrix is faster than computing kernel rows on demand.

    Each member requests about half of its kernel rows. The costs are measured, in nanoseconds per
    element.
    """
    compute_cost = 2 + n_features / 50
    lookup_saving = n_features / 16
    return n_rows**2 * compute_cost < n_members * mean_sampled_rows**2 / 2 * lookup_saving


def _compute_kernel_matrix(
    kernel_parameters: SVMKernelParameters, X: NDArray, n_threads: int
) -> NDArray[np.float32]:
    kernel = KernelEvaluator(kernel_parameters, X)
    matrix = np.empty((len(X), len(X)), np.float32)

    def fill_tiles(columns: slice) -> None:
        for rows in make_slices(columns.stop, _TILE_SIZE):
            with np.errstate(under="ignore"):
                matrix[rows, columns] = kernel.compute_values(X[columns], rows)
            # The solver requires symmetry, which rounding may break within diagonal tiles too.
            if rows == columns:
                matrix[rows, rows] = np.maximum(matrix[rows, rows], matrix[rows, rows].T)
            else:
                matrix[columns, rows] = matrix[rows, columns].T

    map_tasks(fill_tiles, make_slices(len(X), _TILE_SIZE), n_threads)
    return matrix


def _build_class_pairs(offsets: NDArray[np.intp]) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return the concatenated rows of each pair of classes.

    Also return each entry's sign and row in `SVMSolution.coefficients`, and the offsets of the
    pairs.
    """
    first_classes, second_classes = np.triu_indices(len(offsets) - 1, 1)
    pair_classes = np.column_stack([first_classes, second_classes])
    coefficient_rows = np.column_stack([second_classes - 1, first_classes])
    sizes = np.diff(offsets)[pair_classes.ravel()]
    starts = np.concatenate([[0], sizes.cumsum()])
    rows = np.arange(starts[-1]) + (offsets[pair_classes.ravel()] - starts[:-1]).repeat(sizes)
    signs = np.tile([1.0, -1.0], len(first_classes)).repeat(sizes)
    return rows, signs, coefficient_rows.repeat(sizes), starts[::2].copy()


class _KernelSource(NamedTuple):
    solver_data: SolverData
    row_positions: NDArray[np.uint32]  # For each task row in `solver_data`, its index there.


@dataclass
class SVMTrainer:
    task: FitTask
    setups: list[SVMSetup]

    def __post_init__(self) -> None:
        self._cache_bytes = int(self.task.recipe.learner.cache_size * 2**20)
        self._solutions: dict[int, SVMSolution] = {}

    def train(self, feature_groups: list[NDArray[np.intp]]) -> list[SVMSolution]:
        unshared_members: list[int] = []
        for members in feature_groups:
            if len(members) == 1 or not self._train_with_shared_matrix(members):
                unshared_members += members.tolist()
        self._train_members(unshared_members, None)
        return [self._solutions[member] for member in range(len(self.setups))]

    def _train_with_shared_matrix(self, members: NDArray[np.intp]) -> bool:
        n_sampling_members = count_sampling_members(self.task, members)
        rows = np.flatnonzero(n_sampling_members)
        mean_sampled_rows = n_sampling_members.sum() / len(members)
        should_precompute = _should_precompute_matrix(
            len(rows), self.setups[members[0]].shape[1], len(members), mean_sampled_rows
        )
        if not should_precompute or 4 * len(rows) ** 2 > _MAX_SHARED_MATRIX_BYTES:
            return False
        rows, _ = sort_rows_by_class(self.task, rows)
        self._train_members(
            members.tolist(), self._build_kernel_source(members[0], rows, self.task.n_threads)
        )
        return True

    def _train_members(self, members: Sequence[int], source: _KernelSource | None) -> None:
        cancel_flag = np.zeros(1, np.int32)
        solve_member = partial(
            self._solve_member,
            source,
            cache_per_thread(partial(SMOSolver, self._cache_bytes, cancel_flag)),
        )
        # Even a single worker is a thread, so that the caller handles Ctrl-C during a long solve.
        n_threads = min(self.task.n_threads, len(members))
        with map_ordered(
            solve_member, members, n_threads, lambda: cancel_flag.fill(1)
        ) as solutions:
            for member, solution in zip(members, solutions, strict=True):
                self._solutions[member] = solution
                self.task.progress(1)

    def _build_kernel_source(
        self, member: int, rows: NDArray[np.intp], matrix_threads: int
    ) -> _KernelSource:
        """Prepare `rows` for the solver. If `matrix_threads` is 0, no matrix is precomputed."""
        X = copy_member_rows(self.task, member, rows)
        kernel_parameters = make_kernel_parameters(
            self.task.recipe.learner, self.setups[member].gamma
        )
        matrix = np.empty((0, 0), np.float32)
        if matrix_threads:
            matrix = _compute_kernel_matrix(kernel_parameters, X, matrix_threads)
        positions = np.empty(len(self.task.y), np.uint32)
        positions[rows] = np.arange(len(rows))
        kernel_diagonal = compute_kernel_diagonal(kernel_parameters, X).astype(np.float32)
        solver_data = SolverData(
            X, len(X), X.shape[1], kernel_parameters, kernel_diagonal, matrix, matrix.size > 0
        )
        return _KernelSource(solver_data, positions)

    def _solve_member(
        self, source: _KernelSource | None, get_solver: Callable[[], SMOSolver], member: int
    ) -> SVMSolution:
        task = self.task
        setup = self.setups[member]
        sample_counts = task.compute_sample_counts(slice(member, member + 1))[0]
        rows, class_offsets = sort_rows_by_class(
            task, sampled_rows := np.flatnonzero(sample_counts)
        )
        if source is None:
            should_precompute = _should_precompute_matrix(len(rows), setup.shape[1], 1, len(rows))
            source = self._build_kernel_source(
                member, rows, should_precompute and 4 * len(rows) ** 2 <= self._cache_bytes
            )
        cost, epsilon, tolerance = (
            float(task.recipe.get_parameter_values(name)[member])
            for name in ("C", "epsilon", "tol")
        )
        bounds = sample_counts[rows] * (cost * setup.class_weights).repeat(np.diff(class_offsets))
        if task.n_classes:
            indices, targets, coefficient_rows, offsets = _build_class_pairs(class_offsets)
            signed_bounds = bounds[indices] * targets
            lower_bounds = np.minimum(signed_bounds, 0)
            upper_bounds = np.maximum(signed_bounds, 0)
        else:
            indices = np.arange(len(rows))
            coefficient_rows = np.zeros(1, np.intp)
            offsets = class_offsets
            targets = task.y[rows].astype(float)
            lower_bounds = -bounds
            upper_bounds = bounds
        variables = DualVariables(
            source.row_positions[rows][indices],
            lower_bounds,
            upper_bounds,
            np.zeros(len(indices)),
            targets,
        )
        results = get_solver().solve(source.solver_data, variables, offsets, epsilon, tolerance)
        coefficients = np.empty((max(task.n_classes - 1, 1), len(rows)))
        coefficients[coefficient_rows, indices] = variables.coefficients
        support_indices = np.flatnonzero(coefficients.any(axis=0))
        support = sampled_rows.searchsorted(rows[support_indices]).astype(np.int32)
        n_steps = results.n_steps.astype(np.int32)
        return SVMSolution(
            rows[support_indices],
            coefficients[:, support_indices],
            support,
            results.intercept,
            n_steps,
        )
