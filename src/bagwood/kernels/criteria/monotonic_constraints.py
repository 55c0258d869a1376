"""Enforce monotonic constraints (`monotonic_cst`).

A split on a constrained feature is valid only if its children's values are in the required order
and within the node's bounds. The midpoint of the two values then bounds both subtrees, so the
unquantized leaf values can never violate the order.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.criteria.growth_context import (
    NO_GAIN,
    TARGET_CHANNEL,
    WEIGHT_CHANNEL,
    GrowthContext,
    NodeRows,
    TreeWriter,
)
from bagwood.kernels.criteria.node_annotations import compute_node_value
from bagwood.kernels.criteria.quantization import SCALE_CENTER, SCALE_TARGET_UNIT
from bagwood.kernels.jit.decorators import inline_function, noinline_function
from bagwood.kernels.jit.gather_scatter import gather
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import Vector, convert_lanes, maximum, minimum, splat, where
from bagwood.kernels.tree.layout import FEATURE_SHIFT


class _NodeConstraint(NamedTuple):
    """The fields of `GrowthContext` that the checks read.

    A call that is not inlined copies every field of its arguments.
    """

    signs: Pointer
    bounds: Pointer  # The node's lower and upper bound.
    features: Pointer  # The feature in each lane.
    scale: Pointer
    totals: Pointer


class ScoredThresholds(NamedTuple):
    """The buffers as `score_thresholds` leaves them, as pointers to vectors."""

    sums: Pointer  # (channel, block): the left sums, with missing values on the right.
    missing_sums: Pointer  # (channel,)
    gains: Pointer  # (side of missing values, block)
    n_blocks: int
    has_missing: bool  # If false, `gains` has one side, and `missing_sums` is not read.


@inline_function
def get_node_constraint(context: GrowthContext) -> _NodeConstraint:
    workspace = context.workspace
    return _NodeConstraint(
        context.monotonic_constraints.signs,
        context.monotonic_constraints.current_bounds,
        workspace.lane_features,
        workspace.scale,
        workspace.totals,
    )


@inline_function
def satisfies_constraint(
    constraint: _NodeConstraint, left_value: Vector, right_value: Vector
) -> Vector:
    """Return a mask of the lanes whose feature allows these child values, in the node's scale."""
    scale = constraint.scale
    bounds = constraint.bounds
    lower_bound = (bounds[0] - scale[SCALE_CENTER]) / scale[SCALE_TARGET_UNIT]
    upper_bound = (bounds[1] - scale[SCALE_CENTER]) / scale[SCALE_TARGET_UNIT]
    signs = convert_lanes(gather(constraint.signs, constraint.features, 4), np.float64)
    in_bounds = (minimum(left_value, right_value) >= lower_bound) & (
        maximum(left_value, right_value) <= upper_bound
    )
    return (signs == 0) | (in_bounds & ((right_value - left_value) * signs >= 0))


@noinline_function
def reject_violations(
    constraint: _NodeConstraint, scored: ScoredThresholds, n_segments: int
) -> Vector:
    """Set the gain of each threshold that violates `constraint` to NO_GAIN.

    Return the best remaining gain in each lane.
    """
    totals = constraint.totals
    channel = TARGET_CHANNEL + n_segments - 1  # The weighted target, or the second class.
    best_gains = splat(NO_GAIN, np.float32)
    for index in range(scored.n_blocks << scored.has_missing):
        block = index % scored.n_blocks
        left_weight = scored.sums[WEIGHT_CHANNEL * scored.n_blocks + block]
        left_target = scored.sums[channel * scored.n_blocks + block]
        if scored.has_missing and index < scored.n_blocks:
            left_weight += scored.missing_sums[WEIGHT_CHANNEL]
            left_target += scored.missing_sums[channel]
        weight = convert_lanes(left_weight, np.float64)
        target = convert_lanes(left_target, np.float64)
        right_mean = (totals[channel] - target) / (totals[WEIGHT_CHANNEL] - weight)
        is_valid = satisfies_constraint(constraint, target / weight, right_mean)
        scored.gains[index] = where(is_valid, scored.gains[index], NO_GAIN)
        best_gains = maximum(best_gains, scored.gains[index])
    return best_gains


@inline_function
def propagate_bounds(
    context: GrowthContext, tree: TreeWriter, node: int, left_rows: NodeRows, right_rows: NodeRows
) -> None:
    """Pass the bounds of `node` to its children. A constrained feature divides the range."""
    lower_bound = context.monotonic_constraints.current_bounds[0]
    upper_bound = context.monotonic_constraints.current_bounds[1]
    split = tree.nodes[node]
    left_bounds = context.monotonic_constraints.bounds + 2 * (node + split.child)
    right_bounds = left_bounds + 2
    sign = context.monotonic_constraints.signs[split.test >> FEATURE_SHIFT]
    left_bounds[0] = lower_bound
    left_bounds[1] = upper_bound
    right_bounds[0] = lower_bound
    right_bounds[1] = upper_bound
    if sign:
        midpoint = (
            compute_node_value(
                context, 0, left_rows.rows, left_rows.sample_counts, left_rows.row_count
            )[0]
            / 2
        )
        midpoint += (
            compute_node_value(
                context, 0, right_rows.rows, right_rows.sample_counts, right_rows.row_count
            )[0]
            / 2
        )
        lower_child, upper_child = (
            (left_bounds, right_bounds) if sign > 0 else (right_bounds, left_bounds)
        )
        lower_child[1] = upper_child[0] = min(max(midpoint, lower_bound), upper_bound)
