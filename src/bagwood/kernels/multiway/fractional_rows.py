"""Distribute a row with a missing value among a split's branches, in training and prediction."""

import math
from typing import NamedTuple

import numpy as np

from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.pointer import Pointer

BRANCH_FRACTION = np.dtype([("share", "f8"), ("branch", "i8")])
_ROUNDING_FACTOR = 1 + 1e-9


class BranchWeights(NamedTuple):
    """The weights of a split's branches."""

    n_branches: int
    weights: Pointer
    cumulative_weights: Pointer  # The inclusive prefix sums of `weights`.
    # The minimum `row_fraction * max_fractional_rows` for an exactly proportional distribution. At
    # least `n_branches`.
    exact_split_cost: float


@inline_function
def distribute_row(
    branches: BranchWeights,
    row_fraction: float,
    max_fractional_rows: float,
    offset: float,
    branch_fractions: Pointer,
) -> int:
    """Divide `row_fraction` among `branches`, and return the number of entries written.

    `branch_fractions` receives at most one entry per branch. If the budget, `row_fraction *
    max_fractional_rows`, covers `branches.exact_split_cost`, each branch gets a fraction
    proportional to its weight.

    Otherwise, the work could grow as rows times leaves, so `row_fraction` is divided into as many
    equal units as the budget allows, and at least one. They are assigned by systematic sampling: at
    evenly spaced points along the cumulative weights, starting at `offset`, in [0, 1), times the
    spacing.
    """
    cumulative_weights = branches.cumulative_weights
    fraction_budget = row_fraction * max_fractional_rows * _ROUNDING_FACTOR
    total_weight = cumulative_weights[branches.n_branches - 1]
    if branches.exact_split_cost <= fraction_budget:
        for branch in range(branches.n_branches):
            branch_fractions[branch].branch = branch
            branch_fractions[branch].share = row_fraction * (
                branches.weights[branch] / total_weight
            )
        return branches.n_branches
    n_units = max(int(fraction_budget), 1)
    n_assigned = 0
    n_fractions = 0
    low = 0
    while n_assigned < n_units:
        sample_point = (n_assigned + offset) / n_units * total_weight
        high = branches.n_branches - 1
        while low < high:
            middle = (low + high) >> 1
            low, high = (
                (low, middle) if sample_point < cumulative_weights[middle] else (middle + 1, high)
            )
        assigned_end = math.ceil(cumulative_weights[low] / total_weight * n_units - offset)
        assigned_end = (
            n_units
            if low == branches.n_branches - 1
            else min(max(assigned_end, n_assigned + 1), n_units)
        )
        branch_fractions[n_fractions].branch = low
        branch_fractions[n_fractions].share = row_fraction * (assigned_end - n_assigned) / n_units
        n_assigned = assigned_end
        n_fractions = n_fractions + 1
        low = low + 1
    return n_fractions
