"""Optimize every member of a logistic or softmax ensemble to convergence.

Members are warm-started from a fit to their pooled rows, and use its Hessian as a preconditioner.
That fit includes their out-of-bag rows, so a member is accepted only after convergence is verified:
by a gradient that is small relative to the penalty's curvature (a certificate), or else by a Newton
step with the member's Hessian.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from bagwood.members.linear.lbfgs import ConvexProblemBatch, minimize_lbfgs
from bagwood.members.linear.log_loss import LogLoss

# Tolerances on twice the excess loss, per unit of weight.
_CONVERGENCE_TOLERANCE = 1e-15  # Scores are then accurate to about seven digits.
_WARM_START_TOLERANCE = 1e-5
_EXACT_TOLERANCE = 1e-28

# Column magnitudes are at most 1, so these also bound a coefficient's error in a score.
# From the penalty alone. The data's curvature usually makes the error three orders of magnitude
# smaller.
_MAX_CERTIFIED_ERROR = 1e-5
_MAX_NEWTON_ERROR = 1e-7

_LOSS_NOISE = 1e-13  # Per unit of weight.
_GRADIENT_NOISE = 1e-14
_MIN_PIVOT = 1e-12  # For a Hessian with a unit diagonal. Below this, it counts as singular.
_MAX_HESSIANS = 15
# Approximate. Members use the shared Hessian for as long as this many would take to compute.
_HESSIANS_PER_FIT = 8


@dataclass(frozen=True)
class Penalty:
    """An L2 penalty. Arrays have one entry per coefficient, and optionally one row per member."""

    strengths: NDArray
    is_free: NDArray[np.bool_]  # False for unsampled columns, whose coefficients stay 0.
    is_slope: NDArray[np.bool_]  # False for intercepts. Always one-dimensional.

    def select_member(self, member: int) -> Penalty:
        return Penalty(self.strengths[member], self.is_free[member], self.is_slope)

    def invert_hessian(self, hessian: NDArray) -> NDArray | None:
        """Invert the penalized `hessian` over the free coefficients.

        Return None if it is singular.
        """
        curvatures = hessian.diagonal() + self.strengths
        scales = np.where(self.is_free, curvatures**-0.5, 0)
        scaled = hessian * scales
        scaled *= scales[:, None]
        np.fill_diagonal(scaled, 1)
        factor, failed = lapack.dpotrf(scaled.T, lower=True, overwrite_a=True)
        if failed or not (factor.diagonal().min() ** 2 > _MIN_PIVOT and np.isfinite(scales).all()):
            return None
        inverse_factor = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
        inverse_factor *= scales
        return inverse_factor.T @ inverse_factor


@dataclass
class _LogisticProblemBatch(ConvexProblemBatch):
    loss: LogLoss
    weights: NDArray
    penalty: Penalty
    inverses: NDArray  # One shared inverse Hessian, or one per member.
    tolerance: float
    requires_certificate: bool = False

    def __post_init__(self) -> None:
        self._totals = self.weights.sum(axis=1)
        self.loss_rounding_error = _LOSS_NOISE * self._totals
        shape = (len(self.weights), self.inverses.shape[-1])
        penalty = self.penalty
        self._strengths = np.broadcast_to(penalty.strengths, shape)
        self._is_free = np.broadcast_to(penalty.is_free, shape)
        self._bounds = np.where(penalty.is_slope, _MAX_CERTIFIED_ERROR * self._strengths, np.inf)
        self._is_certifiable = self._bounds.min(axis=1) > _GRADIENT_NOISE * self._totals

    def evaluate(
        self, points: NDArray, active_indices: NDArray[np.intp]
    ) -> tuple[NDArray, NDArray]:
        losses, gradients = self.loss.evaluate(points, self.weights, active_indices)
        penalty_gradients = self._strengths[active_indices] * points
        return losses + np.vecdot(penalty_gradients, points) / 2, (
            gradients + penalty_gradients
        ) * self._is_free[active_indices]

    def precondition(self, gradients: NDArray) -> NDArray:
        if self.inverses.ndim == 2:
            return gradients @ self.inverses
        return (gradients[:, None] @ self.inverses)[:, 0]

    def is_certified(self, gradients: NDArray) -> NDArray[np.bool_]:
        return self._is_certifiable & (np.abs(gradients) <= self._bounds).all(axis=1)

    def has_converged(self, gradients: NDArray, squared_decrement: NDArray) -> NDArray[np.bool_]:
        is_converged = squared_decrement <= self.tolerance * self._totals
        if self.requires_certificate:
            is_converged &= self.is_certified(gradients) | ~self._is_certifiable
        return is_converged


@dataclass(frozen=True)
class Optimum:
    point: NDArray
    n_steps: int


@dataclass(frozen=True)
class WarmStart:
    point: NDArray
    hessian: NDArray  # Without the penalty.
    inverse: NDArray  # The inverse of the penalized Hessian.
    hessian_product: NDArray  # The penalized Hessian times `point`.


def _estimate_steps_per_hessian(n_coefs: int) -> int:
    """Return about how many L-BFGS steps one Hessian costs, but enough to make progress."""
    return 6 + n_coefs // 20


def _solve_with_newton(
    loss: LogLoss, weights: NDArray, penalty: Penalty, point: NDArray, is_exact: bool
) -> WarmStart | None:
    """Fit one model, with a few L-BFGS steps per Hessian. None means no unique optimum."""
    rows = np.flatnonzero(weights)
    if len(rows) < 0.9 * len(weights):
        loss = replace(loss, table=loss.table[rows], labels=loss.labels[rows])
        weights = weights[rows]
    for _ in range(_MAX_HESSIANS):
        hessian = loss.compute_hessian(point, weights)
        if (inverse := penalty.invert_hessian(hessian)) is None:
            return None
        problem = _LogisticProblemBatch(
            loss,
            weights[None],
            penalty,
            inverse,
            _EXACT_TOLERANCE if is_exact else _WARM_START_TOLERANCE / 10,
        )
        gradient = problem.evaluate(point[None], np.arange(1))[1][0]
        step = inverse @ gradient
        has_converged = (np.abs(step) <= _MAX_NEWTON_ERROR * (1 + np.abs(point))).all()
        if has_converged or (
            not is_exact and step @ gradient <= _WARM_START_TOLERANCE * weights.sum()
        ):
            point = point - step if has_converged else point
            return WarmStart(point, hessian, inverse, hessian @ point + penalty.strengths * point)
        point = minimize_lbfgs(
            problem, point[None], _estimate_steps_per_hessian(len(point))
        ).points[0]
    return None


def find_warm_start(loss: LogLoss, weights: NDArray, penalty: Penalty) -> WarmStart | None:
    """Fit the pooled rows, or return None if they have no unique optimum.

    Without a penalty this fit must converge, since separable rows are separable for every member.
    """
    with np.errstate(all="ignore"):
        zeros = np.zeros(len(penalty.strengths))
        return _solve_with_newton(
            loss, weights, penalty, zeros, is_exact=not penalty.strengths.any()
        )


def find_optima(
    loss: LogLoss, weights: NDArray, penalty: Penalty, start: WarmStart, has_feature_subsets: bool
) -> list[Optimum | None]:
    """Return each member's optimum, or None for a member without a unique one.

    `weights` and `penalty` have one row per member.
    """
    members = range(len(weights))
    inverses = start.inverse
    points = np.tile(start.point, (len(weights), 1))
    if has_feature_subsets:
        member_inverses = (
            penalty.select_member(member).invert_hessian(start.hessian) for member in members
        )
        inverses = np.array(
            [
                0 * start.inverse if member_result is None else member_result
                for member_result in member_inverses
            ]
        )
        # Minimize the quadratic approximation at `start` over each member's features.
        points = inverses @ start.hessian_product
    problems = _LogisticProblemBatch(
        loss, weights, penalty, inverses, _CONVERGENCE_TOLERANCE, requires_certificate=True
    )
    result = minimize_lbfgs(
        problems, points, _HESSIANS_PER_FIT * _estimate_steps_per_hessian(len(start.point))
    )
    is_certified = result.is_converged & problems.is_certified(result.gradients)

    def finalize_member(member: int) -> Optimum | None:
        point = result.points[member]
        n_steps = int(result.n_steps[member])
        if is_certified[member]:
            return Optimum(point, n_steps)
        member_result = _solve_with_newton(
            loss, weights[member], penalty.select_member(member), point, is_exact=True
        )
        return None if member_result is None else Optimum(member_result.point, n_steps + 1)

    return list(map(finalize_member, members))
