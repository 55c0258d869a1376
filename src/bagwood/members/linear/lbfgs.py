"""L-BFGS on many convex problems at once. Arrays have one row per problem."""

import abc
import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_HISTORY_SIZE = 12  # Steps.
_ARMIJO_FACTOR = 1e-4  # The required fraction of the decrease that the slope predicts.
_BACKTRACKING_FACTOR = 0.25  # Multiplies the step size after a rejected step.


class ConvexProblemBatch(abc.ABC):
    loss_rounding_error: NDArray  # The rounding error of each loss.

    @abc.abstractmethod
    def evaluate(
        self, points: NDArray, active_indices: NDArray[np.intp]
    ) -> tuple[NDArray, NDArray]:
        """Return the losses and gradients of the problems `active_indices`, one per row of
        `points`.
        """

    @abc.abstractmethod
    def precondition(self, gradients: NDArray) -> NDArray:
        """Multiply `gradients` by an approximation of each inverse Hessian."""

    @abc.abstractmethod
    def has_converged(self, gradients: NDArray, squared_decrement: NDArray) -> NDArray[np.bool_]:
        """Return a mask of converged problems.

        `squared_decrement` is about twice the excess loss.
        """


class LBFGSResult(NamedTuple):
    points: NDArray
    gradients: NDArray
    is_converged: NDArray[np.bool_]
    n_steps: NDArray[np.int32]


class _LBFGSStep(NamedTuple):
    displacement: NDArray
    gradient_change: NDArray
    preconditioned_change: NDArray  # Equals `displacement` if the preconditioner is exact.
    inverse_curvature: (
        NDArray  # 1 / (displacement . gradient_change), or 0 if the problem didn't move.
    )


def _compute_directions(
    gradients: NDArray, preconditioned: NDArray, history: Sequence[_LBFGSStep]
) -> NDArray:
    """Return search directions by the two-loop recursion, given the `preconditioned` gradients."""
    residuals = gradients.copy()
    preconditioned = preconditioned.copy()
    alphas = []
    for step in reversed(history):
        alphas.append(
            alpha := (np.vecdot(step.displacement, residuals) * step.inverse_curvature)[:, None]
        )
        residuals -= alpha * step.gradient_change
        preconditioned -= alpha * step.preconditioned_change
    if history:
        curvature_scale = (
            np.vecdot(history[-1].gradient_change, history[-1].preconditioned_change)
            * history[-1].inverse_curvature
        )
        preconditioned /= np.where(curvature_scale > 0, curvature_scale, 1)[:, None]
    for step in history:
        correction = (np.vecdot(step.gradient_change, preconditioned) * step.inverse_curvature)[
            :, None
        ]
        preconditioned += (alphas.pop() - correction) * step.displacement
    return -preconditioned


def minimize_lbfgs(problems: ConvexProblemBatch, start: NDArray, max_steps: int) -> LBFGSResult:
    """Minimize `problems` from `start`, in at most `max_steps` iterations.

    There is no inner line search: a rejected step is retried with a smaller size in the next
    iteration, so that no problem waits for another.
    """
    points = start.copy()
    n_problems = len(start)
    losses, gradients = problems.evaluate(points, np.arange(n_problems))
    preconditioned = problems.precondition(gradients)
    history = collections.deque[_LBFGSStep](maxlen=_HISTORY_SIZE)
    step_sizes = np.ones(n_problems)
    n_steps = np.zeros(n_problems, np.int32)
    is_converged = np.zeros(n_problems, bool)
    for _ in range(max_steps):
        directions = _compute_directions(gradients, preconditioned, history)
        squared_decrement = -np.vecdot(directions, gradients)
        is_converged |= problems.has_converged(gradients, squared_decrement)
        if is_converged.all():
            break
        active_indices = np.flatnonzero(~is_converged)
        displacements = directions * step_sizes[:, None]
        new_losses = losses.copy()
        new_gradients = gradients.copy()
        new_losses[active_indices], new_gradients[active_indices] = problems.evaluate(
            (points + displacements)[active_indices], active_indices
        )
        is_accepted = ~is_converged & (
            new_losses
            <= losses
            - _ARMIJO_FACTOR * step_sizes * squared_decrement
            + problems.loss_rounding_error
        )
        displacements[~is_accepted], new_gradients[~is_accepted] = 0, gradients[~is_accepted]
        gradient_changes = new_gradients - gradients
        new_preconditioned = problems.precondition(new_gradients)
        curvatures = np.vecdot(displacements, gradient_changes)
        inverse_curvatures = 1 / np.where(curvatures > 0, curvatures, np.inf)
        history.append(
            _LBFGSStep(
                displacements,
                gradient_changes,
                new_preconditioned - preconditioned,
                inverse_curvatures,
            )
        )
        points += displacements
        losses = np.where(is_accepted, new_losses, losses)
        gradients = new_gradients
        preconditioned = new_preconditioned
        step_sizes = np.where(is_accepted, 1, step_sizes * _BACKTRACKING_FACTOR)
        n_steps += is_accepted
    return LBFGSResult(points, gradients, is_converged, n_steps)
