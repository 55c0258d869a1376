"""n_estimators="auto": add members until the predictions converge.

The mean of n members differs from the mean of infinitely many with a variance equal to the members'
variance divided by n. More members can remove only that term from the squared error. It decreases
smoothly, whereas the measured error fluctuates, so stopping at the lowest measured error would bias
the out-of-bag score upward.
"""

import math
from collections.abc import Callable, Sized

import numpy as np

from bagwood.estimators.oob.evaluator import OOBEvaluator

MIN_AUTO_ESTIMATORS = 50
MAX_AUTO_ESTIMATORS = 2000
_ESTIMATOR_COUNT_STEP = 25
_TOLERANCE = 0.005  # A fraction of the squared error.
_MIN_ERROR_FRACTION = 0.01  # Of the target's variance. Lets a near-perfect model converge.


def estimate_required_members(evaluator: OOBEvaluator) -> int:
    """Return the member count at which the variance of the mean is within `_TOLERANCE`."""
    statistics = evaluator.compute_statistics()
    encoded_targets = evaluator.encoded_targets
    rows = evaluator.active_rows[statistics.member_counts[evaluator.active_rows] > 1]
    if not len(rows):
        return MIN_AUTO_ESTIMATORS
    targets = np.zeros((len(rows), statistics.means.shape[1]))
    np.put_along_axis(targets, encoded_targets.columns[rows], encoded_targets.values[rows], axis=1)
    member_counts = statistics.member_counts[rows]
    errors = (statistics.means[rows] - targets) * encoded_targets.scale
    variances = statistics.squared_deviations[rows].sum(axis=1) / (member_counts - 1)
    asymptotic_error = np.mean(np.square(errors).sum(axis=1) - variances / member_counts)
    min_error = (
        _MIN_ERROR_FRACTION * ((targets - targets[0]) * encoded_targets.scale).var(axis=0).sum()
    )
    allowed_variance = _TOLERANCE * max(asymptotic_error, min_error)
    n_required = (
        min(variances.mean(), MAX_AUTO_ESTIMATORS * allowed_variance) / allowed_variance
        if allowed_variance > 0
        else 0
    )
    return min(
        _ESTIMATOR_COUNT_STEP * math.ceil(n_required / _ESTIMATOR_COUNT_STEP), MAX_AUTO_ESTIMATORS
    )


def grow_until_converged[Fit: Sized](
    kept_state: Fit | None,
    extend: Callable[[Fit | None, int], Fit],
    estimate_required: Callable[[Fit], int],
) -> Fit:
    """Extend `kept_state` until it has as many members as `estimate_required` returns.

    `extend` takes the current state, or None, and the total number of members to reach.
    """
    state = (
        kept_state
        if kept_state is not None and len(kept_state) >= MIN_AUTO_ESTIMATORS
        else extend(kept_state, MIN_AUTO_ESTIMATORS)
    )
    while (n_required := estimate_required(state)) > len(state):
        state = extend(state, n_required)
    return state
