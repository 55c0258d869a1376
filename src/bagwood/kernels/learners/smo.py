"""Train support vector machines by sequential minimal optimization (SMO).

Classification and regression are the same dual *problem*. With K the kernel matrix, minimize

    b·Kb / 2 - targets·b + epsilon |b|

over coefficients b that sum to 0 and are each within bounds.

A row's *residual* is its target minus its entry in Kb. Its *gain* is the rate at which the
objective improves as its coefficient increases: the residual plus its *increase offset*. Its *cost*
is the rate at which the objective worsens as the coefficient decreases: the residual plus its
*decrease offset*. An offset is ±epsilon, or infinite at a bound. Each step increases the
coefficient with the largest gain, and decreases the one chosen by second-order working set
selection (Fan, Chen and Lin 2005).
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function, kernel, noinline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    convert_lanes,
    count_vectors,
    load,
    make_lane_indices,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    splat,
    store,
    where,
)
from bagwood.kernels.learners.pairwise import SVMKernelParameters, compute_block_kernel_values

_MIN_CURVATURE = 1e-12  # The curvature between identical rows is 0.
_BOUND_TOLERANCE = 1e-13  # A step within this relative distance of a bound reaches the bound.


class SolverData(NamedTuple):
    """The training rows that all problems index, and their kernel function."""

    X: Array2D[np.float64]
    n_rows: int
    n_features: int
    similarity: SVMKernelParameters
    diagonal: Array1D[np.float32]  # The diagonal of K. libsvm also stores K as float32.
    matrix: Array2D[np.float32]  # All of K, or empty if its rows are computed on demand.
    has_matrix: bool


class DualVariables(NamedTuple):
    """The dual variables of several problems, concatenated, with their bounds and residuals."""

    rows: Array1D[np.uint32]  # Row indices into `SolverData.X`.
    lower_bounds: Array1D[np.float64]
    upper_bounds: Array1D[np.float64]
    coefficients: Array1D[np.float64]
    residuals: Array1D[np.float64]


class SolverResults(NamedTuple):
    """One result for each problem. It is solved when `best_gain - min_cost` < tolerance."""

    best_gain: Array1D[np.float64]
    min_cost: Array1D[np.float64]
    intercept: Array1D[np.float64]
    n_steps: Array1D[np.int64]
    is_solved: Array1D[np.bool_]


class SolverWorkspace(NamedTuple):
    """The buffers for one problem, padded to a multiple of the vector length."""

    residuals: Array1D[np.float64]
    increase_offsets: Array1D[np.float64]
    decrease_offsets: Array1D[np.float64]
    diagonal: Array1D[np.float32]
    # (block, feature, lane): the problem's rows of X, unless K is precomputed.
    feature_blocks: Array1D[np.float64]
    cache: Array1D[np.float32]  # At least two rows of the problem's K. The oldest is evicted first.
    cache_size: int
    cache_slots: Array1D[np.int64]  # Each row's slot in `cache`, or -1.
    cached_rows: Array1D[np.int64]  # The inverse of `cache_slots`.
    next_slot: Array1D[np.int64]
    stop: Array1D[np.int32]  # Another thread sets stop[0] to cancel the solver.


class _SolverContext(NamedTuple):
    """The arguments that are constant while one problem is solved."""

    solver_data: SolverData
    variables: DualVariables
    workspace: SolverWorkspace
    row_count: int
    padded_row_count: int
    epsilon: float


@inline_function
def _update_offsets(context: _SolverContext, row: int) -> None:
    """Set the increase and decrease offsets of `row` from its coefficient and bounds."""
    variables = context.variables
    coefficient = context.variables.coefficients[row]
    epsilon = context.epsilon
    increase_offset = epsilon if coefficient < 0 else -epsilon
    decrease_offset = -epsilon if coefficient > 0 else epsilon
    context.workspace.increase_offsets[row] = (
        increase_offset if coefficient < variables.upper_bounds[row] else -np.inf
    )
    context.workspace.decrease_offsets[row] = (
        decrease_offset if coefficient > variables.lower_bounds[row] else np.inf
    )


@noinline_function
def _load_problem(
    solver_data: SolverData,
    all_variables: DualVariables,
    workspace: SolverWorkspace,
    start: int,
    end: int,
    epsilon: float,
) -> _SolverContext:
    """Initialize `workspace` for the problem `all_variables[start:end]`, and return its context."""
    variables = DualVariables(
        all_variables.rows + start,
        all_variables.lower_bounds + start,
        all_variables.upper_bounds + start,
        all_variables.coefficients + start,
        all_variables.residuals + start,
    )
    context = _SolverContext(
        solver_data,
        variables,
        workspace,
        end - start,
        count_vectors(end - start) * VECTOR_LANES,
        epsilon,
    )
    workspace.next_slot[0] = 0
    for row in range(context.padded_row_count):
        source_row = to_int64(variables.rows[row if row < context.row_count else 0])
        workspace.cache_slots[row] = workspace.cached_rows[row] = -1
        workspace.diagonal[row] = solver_data.diagonal[source_row]
        if row < context.row_count:
            workspace.residuals[row] = variables.residuals[row]
            _update_offsets(context, row)
        else:
            (
                workspace.residuals[row],
                workspace.increase_offsets[row],
                workspace.decrease_offsets[row],
            ) = (
                0,
                -np.inf,
                np.inf,
            )
        if not solver_data.has_matrix:
            lane_features = workspace.feature_blocks + (
                (row & -VECTOR_LANES) * solver_data.n_features + (row & (VECTOR_LANES - 1))
            )
            for feature in range(solver_data.n_features):
                lane_features[feature * VECTOR_LANES] = solver_data.X[
                    source_row * solver_data.n_features + feature
                ]
    return context


@noinline_function
def _compute_kernel_row(context: _SolverContext, row: int, kernel_row: Pointer) -> None:
    """Write K between `row` and each row of the problem to `kernel_row`."""
    solver_data = context.solver_data
    rows = context.variables.rows
    if solver_data.has_matrix:
        matrix_row = solver_data.matrix + to_int64(rows[row]) * solver_data.n_rows
        store(kernel_row, context.padded_row_count - VECTOR_LANES, 0)
        for column in range(context.row_count):
            kernel_row[column] = matrix_row[rows[column]]
        return
    features = solver_data.X + to_int64(rows[row]) * solver_data.n_features
    start = 0
    while start < context.padded_row_count:
        block = context.workspace.feature_blocks + start * solver_data.n_features
        kernel_values = compute_block_kernel_values(
            solver_data.similarity, block, features, solver_data.n_features
        )
        store(kernel_row, start, convert_lanes(kernel_values, np.float32))
        start += VECTOR_LANES


@inline_function
def _get_kernel_row(context: _SolverContext, row: int, pinned_row: int) -> Pointer:
    """Return the cached kernel row of `row`, computed on a miss. `pinned_row` is not evicted."""
    workspace = context.workspace
    if workspace.cache_slots[row] < 0:
        n_slots = min(workspace.cache_size // context.padded_row_count, context.row_count)
        slot = workspace.next_slot[0] % n_slots
        if workspace.cached_rows[slot] == pinned_row:
            slot = (slot + 1) % n_slots
        if workspace.cached_rows[slot] >= 0:
            workspace.cache_slots[workspace.cached_rows[slot]] = -1
        workspace.cached_rows[slot] = row
        workspace.cache_slots[row] = slot
        workspace.next_slot[0] = slot + 1
        _compute_kernel_row(context, row, workspace.cache + slot * context.padded_row_count)
    return workspace.cache + workspace.cache_slots[row] * context.padded_row_count


@inline_function
def _load_as_float64(values: Pointer, start: int) -> Vector:
    return convert_lanes(load(values, start), np.float64)


@inline_function
def _find_first_argmax(values: Vector, block_starts: Vector) -> int:
    """Return the lowest row index, `block_starts` + lane, at which `values` is largest."""
    return to_int64(
        reduce_min(
            where(values == reduce_max(values), block_starts + make_lane_indices(), 2**31 - 1)
        )
    )


@inline_function
def _update_residuals(
    context: _SolverContext,
    increased_kernel_row: Pointer,
    decreased_kernel_row: Pointer,
    step: float,
) -> tuple[int, float, float]:
    """Apply `step` to the residuals. Return the best gain's row, that gain, and the lowest cost."""
    workspace = context.workspace
    start = 0
    best_gains = splat(-np.inf, np.float64)
    best_starts = splat(0, np.int32)
    min_costs = splat(np.inf, np.float64)
    while start < context.padded_row_count:
        residuals = load(workspace.residuals, start)
        if step != 0:
            residuals -= (
                _load_as_float64(increased_kernel_row, start)
                - _load_as_float64(decreased_kernel_row, start)
            ) * step
            store(workspace.residuals, start, residuals)
        gains = residuals + load(workspace.increase_offsets, start)
        best_starts = where(gains > best_gains, start, best_starts)
        best_gains = maximum(best_gains, gains)
        min_costs = minimum(min_costs, residuals + load(workspace.decrease_offsets, start))
        start += VECTOR_LANES
    return (
        _find_first_argmax(best_gains, best_starts),
        reduce_max(best_gains),
        reduce_min(min_costs),
    )


@inline_function
def _select_second_row(context: _SolverContext, row: int, kernel_row: Pointer, gain: float) -> int:
    """Return the row to pair with `row`: the one with the largest slope**2 / curvature."""
    workspace = context.workspace
    start = 0
    best_improvements = splat(-1, np.float64)
    best_starts = splat(0, np.int32)
    while start < context.padded_row_count:
        slopes = gain - (load(workspace.residuals, start) + load(workspace.decrease_offsets, start))
        kernel_values = load(kernel_row, start)
        curvatures = (load(workspace.diagonal, start) - kernel_values) + (
            kernel_row[row] - kernel_values
        )
        inverse_curvatures = 1 / maximum(splat(_MIN_CURVATURE, np.float32), curvatures)
        improvements = where(
            slopes > 0, slopes * slopes * convert_lanes(inverse_curvatures, np.float64), -1
        )
        best_starts = where(improvements > best_improvements, start, best_starts)
        best_improvements = maximum(best_improvements, improvements)
        start += VECTOR_LANES
    return _find_first_argmax(best_improvements, best_starts)


@inline_function
def _update_coefficients(
    context: _SolverContext, increased_row: int, decreased_row: int, unclipped_step: float
) -> float:
    """Move the two coefficients in opposite directions, and return the step taken.

    `unclipped_step` is clipped at a bound, or where a coefficient reaches 0 and the slope changes.
    The result is 0 if rounding leaves both coefficients unchanged.
    """
    variables = context.variables
    coefficients = context.variables.coefficients
    old_increased = coefficients[increased_row]
    old_decreased = coefficients[decreased_row]
    upper_limit = 0.0 if old_increased < 0 else variables.upper_bounds[increased_row]
    lower_limit = 0.0 if old_decreased > 0 else variables.lower_bounds[decreased_row]
    step = min(unclipped_step, min(upper_limit - old_increased, old_decreased - lower_limit))
    step_with_tolerance = step + (step + abs(old_increased) + abs(old_decreased)) * _BOUND_TOLERANCE
    coefficients[increased_row] = (
        upper_limit if step_with_tolerance >= upper_limit - old_increased else old_increased + step
    )
    coefficients[decreased_row] = (
        lower_limit if step_with_tolerance >= old_decreased - lower_limit else old_decreased - step
    )
    _update_offsets(context, increased_row)
    _update_offsets(context, decreased_row)
    return (
        step
        if coefficients[increased_row] != old_increased
        or coefficients[decreased_row] != old_decreased
        else 0.0
    )


@inline_function
def _compute_intercept(context: _SolverContext, best_gain: float, min_cost: float) -> float:
    """Return the mean gain of the free coefficients, or else the midpoint of the feasible range."""
    workspace = context.workspace
    gain_sum = 0.0
    n_free = 0
    for row in range(context.row_count):
        coefficient = context.variables.coefficients[row]
        if (
            coefficient != 0
            and context.variables.lower_bounds[row]
            < coefficient
            < context.variables.upper_bounds[row]
        ):
            gain_sum += workspace.residuals[row] + workspace.increase_offsets[row]
            n_free += 1
    return gain_sum / n_free if n_free else (best_gain + min_cost) / 2


@kernel
def solve_dual_problems(
    solver_data: SolverData,
    variables: DualVariables,
    problem_starts: Array1D[np.int64],
    epsilon: float,
    tolerance: float,
    max_steps: int,
    workspace: SolverWorkspace,
    results: SolverResults,
) -> None:
    """Run up to `max_steps` SMO steps on each problem, updating coefficients and residuals.

    `problem_starts` has shape (n_problems + 1,) and delimits the problems in `variables`, whose
    residuals must match their coefficients. `workspace` must fit the largest problem. Each array of
    `results` has shape (n_problems,).
    """
    n_problems = len(problem_starts) - 1
    solver_data, variables, problem_starts, workspace, results = to_pointers(
        (solver_data, variables, problem_starts, workspace, results)
    )
    for problem in range(n_problems):
        context = _load_problem(
            solver_data,
            variables,
            workspace,
            problem_starts[problem],
            problem_starts[problem + 1],
            epsilon,
        )
        increased_kernel_row = decreased_kernel_row = workspace.cache
        step = 0.0
        n_steps = 0
        while True:
            increased_row, gain, min_cost = _update_residuals(
                context, increased_kernel_row, decreased_kernel_row, step
            )
            # A step of 0 means that `tolerance` is below float64 resolution.
            is_stalled = n_steps > 0 and step == 0
            is_solved = is_stalled or not gain - min_cost >= tolerance
            if is_solved or n_steps == max_steps or workspace.stop[0]:
                break
            increased_kernel_row = _get_kernel_row(context, increased_row, increased_row)
            decreased_row = _select_second_row(context, increased_row, increased_kernel_row, gain)
            decreased_kernel_row = _get_kernel_row(context, decreased_row, increased_row)
            curvature = (
                np.float64(increased_kernel_row[increased_row])
                - increased_kernel_row[decreased_row]
            ) + (
                np.float64(decreased_kernel_row[decreased_row])
                - decreased_kernel_row[increased_row]
            )
            slope = gain - (
                workspace.residuals[decreased_row] + workspace.decrease_offsets[decreased_row]
            )
            step = _update_coefficients(
                context,
                increased_row,
                decreased_row,
                slope / (curvature if curvature > 0 else _MIN_CURVATURE),
            )
            n_steps += 1
        for row in range(context.row_count):
            context.variables.residuals[row] = workspace.residuals[row]
        results.best_gain[problem] = gain
        results.min_cost[problem] = min_cost
        results.intercept[problem] = _compute_intercept(context, gain, min_cost)
        results.n_steps[problem] = n_steps
        results.is_solved[problem] = is_solved


@kernel
def apply_coefficient_changes(
    solver_data: SolverData,
    variables: DualVariables,
    changes: Array1D[np.float64],
    workspace: SolverWorkspace,
) -> None:
    """Subtract K @ `changes` from the residuals of the single problem in `variables`.

    `changes` has shape (row_count,), and contains the change in each coefficient.
    """
    row_count = len(changes)
    solver_data, variables, changes, workspace = to_pointers(
        (solver_data, variables, changes, workspace)
    )
    context = _load_problem(solver_data, variables, workspace, 0, row_count, 0.0)
    for row in range(row_count):
        if changes[row] != 0 and not workspace.stop[0]:
            _compute_kernel_row(context, row, workspace.cache)
            for column in range(row_count):
                variables.residuals[column] -= changes[row] * workspace.cache[column]
