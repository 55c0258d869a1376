"""Compute the gains of thresholds from their left sums, and locate the best threshold.

Missing values are tried on each side: side 0 is the left, and side 1 the right.
"""

import numpy as np

from bagwood.kernels.criteria.gain import compute_gain
from bagwood.kernels.criteria.growth_context import (
    COUNT_CHANNEL,
    NO_GAIN,
    TARGET_CHANNEL,
    WEIGHT_CHANNEL,
    GrowthContext,
    NodeSample,
)
from bagwood.kernels.criteria.monotonic_constraints import (
    ScoredThresholds,
    get_node_constraint,
    reject_violations,
)
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    any_true,
    maximum,
    minimum,
    reduce_min,
    splat,
    to_vector_pointer,
    where,
)
from bagwood.kernels.ranking.ranked_table import MAX_KEY


@inline_function
def score_thresholds(
    context: GrowthContext,
    sample: NodeSample,
    n_blocks: int,
    has_missing: bool,
    min_samples_leaf: int,
) -> Vector:
    """Fill `workspace.gains[side, threshold]` from `workspace.sums`. Return each lane's best gain.

    The sums must include missing values on the left. If `has_missing`, they are modified in place
    to score side 1. A threshold that violates a leaf limit or a constraint gets NO_GAIN.
    """
    workspace = context.workspace
    sums = to_vector_pointer(workspace.sums)
    gains = to_vector_pointer(workspace.gains)
    totals = sample.totals
    best_gains = splat(NO_GAIN, np.float32)
    gain_index = 0
    while gain_index < n_blocks << has_missing:
        block = gain_index
        if gain_index >= n_blocks:
            block -= n_blocks
            for channel in range(TARGET_CHANNEL + sample.n_segments):
                sums[channel * n_blocks + block] -= to_vector_pointer(workspace.missing_sums)[
                    channel
                ]
        left_weight = sums[WEIGHT_CHANNEL * n_blocks + block]
        is_valid = minimum(left_weight, totals[WEIGHT_CHANNEL] - left_weight) >= sample.min_weight
        if min_samples_leaf > 1:
            left_count = sums[COUNT_CHANNEL * n_blocks + block]
            is_valid &= minimum(left_count, totals[COUNT_CHANNEL] - left_count) >= min_samples_leaf
        block_gains = compute_gain(
            context.criterion, sums + block, n_blocks, totals, sample.n_segments
        )
        gains[gain_index] = block_gains = where(is_valid, block_gains, NO_GAIN)
        best_gains = maximum(best_gains, block_gains)
        gain_index += 1
    # Inside the loop, this branch would slow every fit by up to 5%.
    if context.monotonic_constraints.enabled:
        scored = ScoredThresholds(
            sums, to_vector_pointer(workspace.missing_sums), gains, n_blocks, has_missing
        )
        return reject_violations(get_node_constraint(context), scored, sample.n_segments)
    return best_gains


@inline_function
def find_first_valid_left_child(
    context: GrowthContext, sample: NodeSample, n_blocks: int, min_samples_leaf: int
) -> int:
    """Return the index of the first threshold whose left child meets the leaf limits.

    The thresholds must be in ascending order. If none qualifies, return the last index.
    """
    sums = context.workspace.sums
    n_thresholds = n_blocks * VECTOR_LANES
    index = 0
    while index < n_thresholds - 1 and (
        sums[WEIGHT_CHANNEL * n_thresholds + index] < sample.min_weight
        or (min_samples_leaf > 1 and sums[COUNT_CHANNEL * n_thresholds + index] < min_samples_leaf)
    ):
        index += 1
    return index


@inline_function
def find_thresholds_per_lane(
    context: GrowthContext,
    thresholds: Pointer,
    n_blocks: int,
    has_missing: bool,
    best_gains: Vector,
) -> tuple[Vector, Vector]:
    """Return each lane's lowest threshold whose gain equals `best_gains`, or TOP_KEY if none does.

    The second result considers only the gains with missing values on the right.
    """
    gains = to_vector_pointer(context.workspace.gains)
    block = 0
    min_threshold = min_missing_right = splat(MAX_KEY, np.int32)
    while block < n_blocks:
        min_threshold = minimum(
            min_threshold, where(gains[block] == best_gains, thresholds[block], MAX_KEY)
        )
        if has_missing:
            matches = where(gains[n_blocks + block] == best_gains, thresholds[block], MAX_KEY)
            min_missing_right = minimum(min_missing_right, matches)
        block += 1
    return minimum(min_threshold, min_missing_right), min_missing_right


@inline_function
def find_threshold_with_gain(
    context: GrowthContext,
    thresholds: Pointer,
    n_blocks: int,
    has_missing: bool,
    best_gains: Vector,
) -> tuple[int, bool]:
    """Return the threshold whose gain equals `best_gains`, and whether missing values go right.

    Ties go to the lowest threshold and then to the right, regardless of the order of `thresholds`.
    """
    min_threshold, min_missing_right = find_thresholds_per_lane(
        context, thresholds, n_blocks, has_missing, best_gains
    )
    key = reduce_min(min_threshold)
    return to_int64(key), any_true(min_missing_right == key)
