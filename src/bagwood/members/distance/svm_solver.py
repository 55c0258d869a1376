"""Solve the dual problems of `kernels.learners.smo`, with shrinking for those that are slow."""

import numpy as np
from numpy.typing import NDArray

from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.kernels.learners.smo import (
    DualVariables,
    SolverData,
    SolverResults,
    SolverWorkspace,
    apply_coefficient_changes,
    solve_dual_problems,
)

_MIN_ELEMENTS_PER_ROUND = 2**20  # Steps times rows that amortize a call from Python.
_STEPS_PER_ROW = 2  # Most problems converge within this many steps.
_UNSHRINK_GAP_FACTOR = (
    0.1  # Inactive rows are checked again when the gap has shrunk by this factor.
)


class SMOSolver:
    """A solver for one thread. It stops early once `cancel_flag[0]` is set."""

    def __init__(self, cache_bytes: int, cancel_flag: NDArray[np.int32]) -> None:
        self._cache_size = cache_bytes // 4
        self._cancel_flag = cancel_flag
        # Reused, since page faults cost as much as filling the cache.
        self._cache = np.empty(0, np.float32)

    def _allocate_workspace(self, solver_data: SolverData, row_count: int) -> SolverWorkspace:
        row_count += -row_count % VECTOR_LANES
        cache_size = max(min(self._cache_size, row_count * row_count), 2 * row_count)
        if len(self._cache) < cache_size:
            self._cache = np.empty(cache_size + cache_size // 8, np.float32)
        return SolverWorkspace(
            residuals=np.empty(row_count),
            increase_offsets=np.empty(row_count),
            decrease_offsets=np.empty(row_count),
            diagonal=np.empty(row_count, np.float32),
            feature_blocks=np.empty(
                0 if solver_data.has_matrix else row_count * solver_data.n_features
            ),
            cache=self._cache,
            cache_size=cache_size,
            cache_slots=np.empty(row_count, np.intp),
            cached_rows=np.empty(row_count, np.intp),
            next_slot=np.empty(1, np.intp),
            stop=self._cancel_flag,
        )

    def _run_round(
        self,
        solver_data: SolverData,
        variables: DualVariables,
        offsets: NDArray,
        epsilon: float,
        tolerance: float,
    ) -> SolverResults:
        row_count = int(np.diff(offsets).max())
        results = SolverResults._make(
            np.empty(len(offsets) - 1, dtype_code) for dtype_code in "dddq?"
        )
        max_steps = _STEPS_PER_ROW * row_count + _MIN_ELEMENTS_PER_ROUND // row_count
        workspace = self._allocate_workspace(solver_data, row_count)
        solve_dual_problems(
            solver_data, variables, offsets, epsilon, tolerance, max_steps, workspace, results
        )
        return results

    def solve(
        self,
        solver_data: SolverData,
        variables: DualVariables,
        offsets: NDArray,
        epsilon: float,
        tolerance: float,
    ) -> SolverResults:
        """Solve the problems delimited by `offsets`.

        Updates coefficients and residuals in place.
        """
        results = self._run_round(solver_data, variables, offsets, epsilon, tolerance)
        for problem in np.flatnonzero(~results.is_solved):
            problem_variables = _select_variables(
                variables, slice(offsets[problem], offsets[problem + 1])
            )
            while not (results.is_solved[problem] or self._cancel_flag[0]):
                gap_bounds = results.min_cost[problem], results.best_gain[problem]
                n_steps = self._solve_active_set(
                    solver_data, problem_variables, gap_bounds, epsilon, tolerance
                )
                round_results = self._run_round(
                    solver_data,
                    problem_variables,
                    _make_single_problem_offsets(problem_variables),
                    epsilon,
                    tolerance,
                )
                round_results.n_steps[0] += n_steps + results.n_steps[problem]
                for all_values, round_values in zip(results, round_results, strict=True):
                    all_values[problem] = round_values[0]
        return results

    def _solve_active_set(
        self,
        solver_data: SolverData,
        problem_variables: DualVariables,
        gap_bounds: tuple[float, float],
        epsilon: float,
        tolerance: float,
    ) -> int:
        """Optimize only the rows in a violating pair, if at most half are.

        Return the step count.
        """
        (min_cost, best_gain) = gap_bounds
        coefficients = problem_variables.coefficients
        gains = problem_variables.residuals + np.where(coefficients < 0, epsilon, -epsilon)
        costs = problem_variables.residuals + np.where(coefficients > 0, -epsilon, epsilon)
        can_increase = (coefficients < problem_variables.upper_bounds) & (gains >= min_cost)
        active_rows = np.flatnonzero(
            can_increase | ((coefficients > problem_variables.lower_bounds) & (costs <= best_gain))
        )
        if 2 * len(active_rows) > len(coefficients):
            return 0
        active_variables = _select_variables(problem_variables, active_rows)
        changes = np.zeros(len(coefficients))
        tolerance = max(tolerance, float(best_gain - min_cost) * _UNSHRINK_GAP_FACTOR)
        n_steps = self.solve(
            solver_data,
            active_variables,
            _make_single_problem_offsets(active_variables),
            epsilon,
            tolerance,
        ).n_steps[0]
        changes[active_rows] = active_variables.coefficients - coefficients[active_rows]
        coefficients[active_rows] = active_variables.coefficients
        apply_coefficient_changes(
            solver_data,
            problem_variables,
            changes,
            self._allocate_workspace(solver_data, len(coefficients)),
        )
        return int(n_steps)


def _select_variables(variables: DualVariables, indices: slice | NDArray) -> DualVariables:
    return DualVariables._make(field[indices] for field in variables)


def _make_single_problem_offsets(variables: DualVariables) -> NDArray[np.intp]:
    return np.array([0, len(variables.rows)])
