"""Search a node sixteen features at a time, with one feature in each SIMD lane.

The keys of those features are stored as (row, lane): one vector for each row of the node.
"""

import numpy as np

from bagwood.kernels.criteria.direct_sums import accumulate_left_sums_pairwise
from bagwood.kernels.criteria.growth_context import (
    NO_GAIN,
    FeatureParallelWorkspace,
    GrowthContext,
    NodeSample,
    Split,
    ThresholdCandidate,
)
from bagwood.kernels.criteria.threshold_scoring import find_threshold_with_gain, score_thresholds
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.gather_scatter import gather
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    any_true,
    compute_prefix_sums,
    count_true,
    find_first_true,
    load,
    make_lane_indices,
    reduce_max,
    splat,
    store,
    to_vector_pointer,
    where,
)
from bagwood.kernels.ranking.ranked_table import MISSING_KEY, KeyRange, read_feature_tile
from bagwood.kernels.splitter.feature_priority import compute_priorities
from bagwood.kernels.splitter.feature_search import (
    draw_feature,
    find_best_split,
    is_better_candidate,
    search_features_sequentially,
    swap_features,
)
from bagwood.kernels.splitter.threshold_search import make_empty_candidate, select_lane_thresholds


@inline_function
def _find_highest_priority_lane(lane_mask: Vector, priorities: Vector) -> int:
    return find_first_true(lane_mask & (priorities == reduce_max(lane_mask & priorities)))


@inline_function
def _count_higher_priorities(
    context: GrowthContext, lane_mask: Vector, priorities: Vector
) -> Vector:
    """Return, for each lane, how many lanes in `lane_mask` have a higher priority."""
    masked_priorities = context.feature_parallel.sampled_indices
    n_higher = splat(0, np.int32)
    store(masked_priorities, 0, lane_mask & priorities)
    for lane in range(VECTOR_LANES):
        n_higher += (masked_priorities[lane] > priorities) & 1
    return n_higher


@inline_function
def _search_feature_lanes(
    context: GrowthContext,
    sample: NodeSample,
    key_range: KeyRange,
    is_tried: Vector,
    priorities: Vector,
) -> tuple[int, ThresholdCandidate]:
    """Return the best lane among those in the mask `is_tried`, and its threshold candidate."""
    workspace = context.workspace
    key_vectors = to_vector_pointer(context.feature_parallel.keys)
    if sample.n_segments == 0:
        lane = _find_highest_priority_lane(is_tried, priorities)
        key = min(
            context.feature_parallel.keys[lane], context.feature_parallel.keys[VECTOR_LANES + lane]
        )
        return lane, ThresholdCandidate(np.float32(0), to_int64(key), False, 1)
    features = load(workspace.lane_features, 0)
    keys = context.feature_parallel.keys
    thresholds, n_vectors = select_lane_thresholds(
        context.search, sample.seed, features, key_range, keys, sample.row_count
    )
    accumulate_left_sums_pairwise(
        context, sample, key_vectors, thresholds, n_vectors, to_vector_pointer(workspace.sums)
    )
    has_missing = any_true(is_tried & (key_range.low_or_missing == MISSING_KEY))
    if has_missing:
        accumulate_left_sums_pairwise(
            context,
            sample,
            key_vectors,
            to_vector_pointer(workspace.zeros),
            1,
            to_vector_pointer(workspace.missing_sums),
        )
    gains = where(
        is_tried,
        score_thresholds(context, sample, n_vectors, has_missing, context.limits.min_samples_leaf),
        NO_GAIN,
    )
    best_gain = reduce_max(gains)
    lane = _find_highest_priority_lane(is_tried & (gains == best_gain), priorities)
    key, missing_right = find_threshold_with_gain(
        context,
        thresholds,
        n_vectors,
        has_missing,
        where(make_lane_indices() == lane, gains, np.nan),
    )
    return lane, ThresholdCandidate(best_gain, key, missing_right, 1)


@inline_function
def _commit_feature_draws(
    context: GrowthContext,
    n_drawn: int,
    batch_size: int,
    is_needed: Vector,
    is_varying: Vector,
    n_constant: int,
) -> int:
    """Undo the unneeded draws, move constant features to the front, and return the new n_constant.

    The `batch_size` draws start at index `n_drawn` of the feature permutation. `is_needed` and
    `is_varying` are masks with one lane for each draw.
    """
    while batch_size > count_true(is_needed):
        batch_size -= 1
        swap_features(
            context.workspace.features,
            n_drawn + batch_size,
            context.feature_parallel.sampled_indices[batch_size],
        )
    is_constant = is_needed & ~is_varying
    while any_true(is_constant):
        lane = find_first_true(is_constant)
        swap_features(context.workspace.features, n_drawn + lane, n_constant)
        n_constant += 1
        is_constant &= make_lane_indices() != lane
    return n_constant


@inline_function
def _search_features_in_parallel(
    context: GrowthContext, sample: NodeSample, rows: Pointer, n_constant: int
) -> Split:
    """Return the node's best split, searching up to sixteen features at a time.

    With `use_priority_order`, features are always read in index order, and `n_constant` is returned
    unchanged.
    """
    workspace = context.workspace
    n_features = context.ranks.n_features
    n_remaining = context.limits.max_features
    best_candidate = make_empty_candidate(0)
    best_feature = -1
    best_has_missing = False
    # If every feature would be read anyway, reading in index order avoids draws and gathers.
    read_in_order = n_features <= max(VECTOR_LANES, n_remaining)
    n_drawn = 0 if read_in_order else n_constant
    while n_drawn < n_features and n_remaining > 0:
        batch_size = min(VECTOR_LANES, n_features - n_drawn)
        features = make_lane_indices() + n_drawn
        if not read_in_order:
            # Draw extra features, in case some are constant.
            batch_size = min(batch_size, 2 * n_remaining)
            lane = 0
            while lane < batch_size:
                context.feature_parallel.sampled_indices[lane] = draw_feature(
                    workspace.features, n_features, sample.seed, n_drawn + lane
                )
                lane += 1
            features = load(workspace.features, n_drawn)
        is_drawn = make_lane_indices() < batch_size
        priorities = compute_priorities(sample.seed, features)
        store(workspace.lane_features, 0, where(is_drawn, features, n_features))
        key_range = read_feature_tile(
            context.ranks,
            context.category_ranks,
            workspace.lane_features,
            read_in_order,
            rows,
            sample.row_count,
            context.feature_parallel.keys,
        )
        is_tried = is_drawn & (key_range.low_or_missing < key_range.high)
        if not read_in_order:
            tried_flags = where(is_tried, splat(1, np.int32), 0)
            is_needed = is_drawn & (
                compute_prefix_sums(tried_flags, splat(0, np.int32)) - tried_flags < n_remaining
            )
            n_constant = _commit_feature_draws(
                context, n_drawn, batch_size, is_needed, is_tried, n_constant
            )
            is_tried &= is_needed
        elif n_remaining < batch_size:
            is_tried &= _count_higher_priorities(context, is_tried, priorities) < n_remaining
        n_drawn = n_drawn + batch_size
        n_remaining = n_remaining - count_true(is_tried)
        if not any_true(is_tried):
            continue
        lane, candidate = _search_feature_lanes(context, sample, key_range, is_tried, priorities)
        if is_better_candidate(
            sample.seed, candidate, workspace.lane_features[lane], best_candidate, best_feature
        ):
            best_candidate = candidate
            best_feature = workspace.lane_features[lane]
            start_row = 0
            best_has_missing = any_true(
                (make_lane_indices() == lane) & (key_range.low_or_missing == MISSING_KEY)
            )
            while start_row < sample.row_count:
                lane_keys = context.feature_parallel.keys + start_row * VECTOR_LANES + lane
                store(
                    workspace.keys,
                    start_row,
                    gather(lane_keys, context.feature_parallel.lane_indices, 4 * VECTOR_LANES),
                )
                start_row += VECTOR_LANES
            store(
                workspace.keys,
                sample.row_count,
                context.feature_parallel.keys[(sample.row_count - 1) * VECTOR_LANES + lane],
            )
    return Split(best_feature, best_candidate, workspace.keys, best_has_missing, n_constant)


@find_best_split.register(FeatureParallelWorkspace)
def _find_best_split_feature_parallel(
    context: GrowthContext, sample: NodeSample, rows: Pointer, constant_features: int
) -> Split:
    """Search features in parallel if the node has at most `max_rows` rows, else sequentially."""
    if sample.row_count <= context.feature_parallel.max_rows:
        return _search_features_in_parallel(context, sample, rows, constant_features)
    return search_features_sequentially(
        context,
        sample,
        rows,
        context.workspace.features,
        context.ranks.n_features,
        constant_features,
    )
