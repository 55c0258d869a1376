"""Find the best splits of sixteen small nodes at once, with one node in each SIMD lane.

Each node tries its own features. Per-row buffers are stored as (row, lane) and padded to the row
count of the largest node. A channel is one kind of quantized statistic: weight, row count, or one
class or weighted target. A segment is the contiguous rows of one class.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.criteria.gain import count_scored_channels
from bagwood.kernels.criteria.growth_context import (
    COUNT_CHANNEL,
    NO_GAIN,
    SMALL_NODE,
    TARGET_CHANNEL,
    WEIGHT_CHANNEL,
    ClassImpurity,
    GrowthContext,
    SmallNodeQueue,
    SquaredError,
)
from bagwood.kernels.criteria.quantization import (
    compute_weighted_targets,
    quantize_min_weight,
    quantize_weighted_targets,
    quantize_weights,
)
from bagwood.kernels.criteria.threshold_scoring import find_thresholds_per_lane, score_thresholds
from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.gather_scatter import gather
from bagwood.kernels.jit.pointer import Pointer, cast_pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    any_true,
    convert_lanes,
    load,
    minimum,
    reduce_max,
    splat,
    store,
    to_vector_pointer,
    where,
)
from bagwood.kernels.ranking.ranked_table import MISSING_KEY, KeyRange, read_node_tile
from bagwood.kernels.splitter.feature_priority import (
    NO_PRIORITY,
    PRIORITY_UPPER_BOUND,
    compute_priorities,
    decode_priority_feature,
    find_next_priority,
)
from bagwood.kernels.splitter.threshold_search import select_lane_thresholds

_SMALL_NODE_BYTES = SMALL_NODE.itemsize
_SEED_OFFSET, _CONSTANT_OFFSET, _SIZE_OFFSET = (
    SMALL_NODE.fields[name][1]  # type: ignore[index]
    for name in ("seed", "constant", "size")
)


class _SmallNodeBatch(NamedTuple):
    """The counterpart of `NodeSample` for sixteen small nodes."""

    row_count: int  # The maximum over the nodes.
    n_segments: int  # The maximum over the nodes.
    totals: Pointer
    min_weight: Vector
    seed: Vector


class SmallNodeSplits(NamedTuple):
    """The best split in each lane. The keys of the split features are in the queue's buffer."""

    row_count: Vector
    feature: Vector  # -1 if there is no split.
    threshold: Vector
    missing_right: Vector  # 0 or 1.
    has_missing: Vector
    constant_features: Vector  # An int64 bit mask of the features that are known to be constant.


@inline_function
def _gather_node_field(queue: SmallNodeQueue, byte_offset: int, dtype: type) -> Vector:
    """Return the record field at `byte_offset` for each node in the current batch."""
    return gather(
        cast_pointer(cast_pointer(queue.queued_nodes, np.uint8) + byte_offset, dtype),
        queue.lane_starts,
        _SMALL_NODE_BYTES,
    )


@inline_function
def _get_channel_statistics(queue: SmallNodeQueue, channel: int) -> Pointer:
    """Return a pointer to the (row, lane) statistics of `channel`."""
    return queue.statistics + channel * queue.max_rows * VECTOR_LANES


@inline_function
def _sum_channel(queue: SmallNodeQueue, channel: int, start_row: int, end_row: int) -> None:
    """Record that `channel` is zero outside rows `start_row:end_row`, and store its totals."""
    statistics = to_vector_pointer(_get_channel_statistics(queue, channel))
    channel_sum = splat(0, np.int32)
    queue.nonzero_ranges[2 * channel] = start_row
    queue.nonzero_ranges[2 * channel + 1] = end_row
    while start_row < end_row:
        channel_sum = channel_sum + statistics[start_row]
        start_row = start_row + 1
    store(queue.totals, channel * VECTOR_LANES, channel_sum)


@inline_function
def _quantize_batch_targets(criterion: ClassImpurity, queue: SmallNodeQueue, n_rows: int) -> int:
    """Fill the channels from TARGET on, and return their count.

    Each node numbers its own class segments, so a channel's class can differ between lanes.
    """
    row_segments = to_vector_pointer(queue.keys)
    weights = to_vector_pointer(_get_channel_statistics(queue, WEIGHT_CHANNEL))
    segment = splat(-1, np.int32)
    previous_labels = splat(-1, np.int32)
    i = 0
    while i < n_rows:
        labels = gather(criterion.labels, queue.lane_rows + i * VECTOR_LANES, 4)
        segment += (labels > previous_labels) & 1
        row_segments[i] = segment
        previous_labels = labels
        i = i + 1
    n_segments = reduce_max(segment) + 1
    segment_index = 0
    start_row = 0
    while segment_index < n_segments:
        while not any_true(row_segments[start_row] >= segment_index):
            start_row += 1
        statistics = to_vector_pointer(
            _get_channel_statistics(queue, TARGET_CHANNEL + segment_index)
        )
        end_row = start_row
        while end_row < n_rows and any_true(
            (row_segments[end_row] <= segment_index) & (weights[end_row] > 0)
        ):
            statistics[end_row] = (row_segments[end_row] == segment_index) & weights[end_row]
            end_row = end_row + 1
        _sum_channel(queue, TARGET_CHANNEL + segment_index, start_row, end_row)
        segment_index += 1
    return n_segments


@_quantize_batch_targets.register(SquaredError)
def _quantize_batch_targets_squared_error(
    criterion: SquaredError, queue: SmallNodeQueue, n_rows: int
) -> int:
    """Fill the one channel of weighted, centered targets, and return 1."""
    targets = criterion.values
    rows = queue.lane_rows
    element_count = n_rows * VECTOR_LANES
    origin = gather(targets, rows, 8)
    weights = _get_channel_statistics(queue, WEIGHT_CHANNEL)
    magnitude_sum = compute_weighted_targets(
        queue, targets, origin, True, rows, element_count, weights
    )[2]
    quantize_weighted_targets(
        queue, element_count, magnitude_sum, False, _get_channel_statistics(queue, TARGET_CHANNEL)
    )
    _sum_channel(queue, TARGET_CHANNEL, 0, n_rows)
    return 1


@inline_function
def _load_batch(
    context: GrowthContext, n_rows: int, row_counts: Vector, min_weight: float
) -> _SmallNodeBatch:
    """Gather the rows of the current batch into lanes, and quantize their statistics.

    `n_rows` is the maximum of `row_counts`, and `min_weight` the minimum weight of a leaf.
    """
    queue = context.small_nodes
    starts = load(context.small_nodes.lane_starts, 0)
    i = 0
    rows = queue.lane_rows
    sample_counts = queue.lane_sample_counts
    weights = _get_channel_statistics(queue, WEIGHT_CHANNEL)
    while i < n_rows:
        to_vector_pointer(queue.keys)[i] = starts + minimum(row_counts - 1, i)
        i = i + 1
    i = 0
    while i < n_rows:
        to_vector_pointer(rows)[i] = gather(queue.rows, queue.keys + i * VECTOR_LANES, 4)
        row_sample_counts = gather(queue.sample_counts, queue.keys + i * VECTOR_LANES, 4) & (
            row_counts > i
        )
        to_vector_pointer(sample_counts)[i] = to_vector_pointer(weights)[i] = row_sample_counts
        to_vector_pointer(_get_channel_statistics(queue, COUNT_CHANNEL))[i] = minimum(
            row_sample_counts, 1
        )
        i = i + 1
    weight_scales = splat(1, np.float64)
    min_quantized_weight = splat(1, np.int32)
    if context.is_weighted:
        weight_scales = quantize_weights(
            queue, context.weights, rows, sample_counts, n_rows * VECTOR_LANES, weights
        )
    if min_weight > 0:
        min_quantized_weight = quantize_min_weight(min_weight, weight_scales)
    _sum_channel(queue, WEIGHT_CHANNEL, 0, n_rows)
    _sum_channel(queue, COUNT_CHANNEL, 0, n_rows * (context.limits.min_samples_leaf > 1))
    n_segments = _quantize_batch_targets(context.criterion, queue, n_rows)
    return _SmallNodeBatch(
        n_rows,
        n_segments,
        to_vector_pointer(queue.totals),
        min_quantized_weight,
        _gather_node_field(queue, _SEED_OFFSET, np.int32),
    )


@inline_function
def _accumulate_batch_left_sums(
    context: GrowthContext,
    batch: _SmallNodeBatch,
    thresholds: Pointer,
    n_thresholds: int,
    sums: Pointer,
) -> None:
    """Fill `sums[channel, threshold]` with each lane's sum over the rows that go left."""
    queue = context.small_nodes
    keys = to_vector_pointer(context.small_nodes.keys)
    channel = 0
    while channel < TARGET_CHANNEL + count_scored_channels(context.criterion, batch.n_segments):
        statistics = to_vector_pointer(_get_channel_statistics(queue, channel))
        threshold_index = 0
        start_row = queue.nonzero_ranges[2 * channel]
        end_row = queue.nonzero_ranges[2 * channel + 1]
        while threshold_index < n_thresholds and start_row < end_row:
            # Two thresholds share the loads. An unpaired last threshold is summed twice.
            second_index = min(threshold_index + 1, n_thresholds - 1)
            i = start_row
            threshold = thresholds[threshold_index]
            second_threshold = thresholds[second_index]
            left_sum = second_left_sum = splat(0, np.int32)
            while i < end_row:
                left_sum += (keys[i] <= threshold) & statistics[i]
                second_left_sum += (keys[i] <= second_threshold) & statistics[i]
                i += 1
            sums[channel * n_thresholds + threshold_index] = left_sum
            sums[channel * n_thresholds + second_index] = second_left_sum
            threshold_index += 2
        channel += 1


@inline_function
def _find_lane_thresholds(
    context: GrowthContext,
    batch: _SmallNodeBatch,
    features: Vector,
    key_range: KeyRange,
    has_missing: bool,
) -> tuple[Vector, Vector, Vector]:
    """Return each lane's best gain, its threshold, and a mask of where missing values go right."""
    workspace = context.workspace
    thresholds, n_thresholds = select_lane_thresholds(
        context.search, batch.seed, features, key_range, context.small_nodes.keys, batch.row_count
    )
    _accumulate_batch_left_sums(
        context, batch, thresholds, n_thresholds, to_vector_pointer(workspace.sums)
    )
    if has_missing:
        _accumulate_batch_left_sums(
            context,
            batch,
            to_vector_pointer(workspace.zeros),
            1,
            to_vector_pointer(workspace.missing_sums),
        )
    gains = score_thresholds(
        context, batch, n_thresholds, has_missing, context.limits.min_samples_leaf
    )
    best_thresholds, missing_right_thresholds = find_thresholds_per_lane(
        context, thresholds, n_thresholds, has_missing, gains
    )
    return gains, best_thresholds, best_thresholds == missing_right_thresholds


@inline_function
def _store_lane_priorities(
    context: GrowthContext, seeds: Vector, constant_features: Vector
) -> None:
    """Store the (feature, lane) priorities, with NO_PRIORITY for known constant features."""
    feature = 0
    constant_bits = convert_lanes(constant_features, np.int32)
    while feature < context.ranks.n_features:
        constant_bits = (
            convert_lanes(constant_features >> 32, np.int32) if feature == 32 else constant_bits
        )
        priorities = compute_priorities(seeds, splat(feature, np.int32))
        to_vector_pointer(context.small_nodes.feature_priorities)[feature] = where(
            constant_bits & 1 == 0, priorities, NO_PRIORITY
        )
        feature = feature + 1
        constant_bits = constant_bits >> 1


@inline_function
def search_small_nodes(context: GrowthContext, n_rows: int, min_weight: float) -> SmallNodeSplits:
    """Return the best splits of the queue's current batch, whose largest node has `n_rows` rows."""
    queue = context.small_nodes
    limits = context.limits
    zero = splat(0, np.int32)
    keys = to_vector_pointer(queue.keys)
    best_keys = to_vector_pointer(queue.best_keys)
    row_counts = _gather_node_field(queue, _SIZE_OFFSET, np.int32)
    constant_features = _gather_node_field(queue, _CONSTANT_OFFSET, np.int64)
    batch = _load_batch(context, n_rows, row_counts, min_weight)
    _store_lane_priorities(context, batch.seed, constant_features)
    n_remaining = zero + (1 if n_rows == 2 and limits.allow_any_pair_split else limits.max_features)
    best_gain = splat(NO_GAIN, np.float32)
    best_feature = zero - 1
    best_threshold = zero
    priority = zero + PRIORITY_UPPER_BOUND
    missing_right = zero
    has_missing = zero
    while True:
        priority = find_next_priority(
            to_vector_pointer(queue.feature_priorities), context.ranks.n_features, priority
        )
        is_drawn = (priority > NO_PRIORITY) & (n_remaining > 0)
        if not any_true(is_drawn):
            break
        features = decode_priority_feature(priority) & is_drawn
        key_range = read_node_tile(
            context.ranks, context.category_ranks, features, queue.lane_rows, n_rows, queue.keys
        )
        is_tried = is_drawn & (key_range.low_or_missing < key_range.high)
        feature_has_missing = key_range.low_or_missing == MISSING_KEY
        constant_features |= convert_lanes(is_drawn & ~is_tried & 1, np.int64) << convert_lanes(
            features, np.int64
        )
        n_remaining -= is_tried & 1
        any_missing = any_true(is_tried & feature_has_missing)
        gains, thresholds, is_missing_right = _find_lane_thresholds(
            context, batch, features, key_range, any_missing
        )
        # On a tie, keep the earlier feature, which has the higher priority.
        is_better = is_tried & (gains > best_gain)
        i = 0
        best_gain = where(is_better, gains, best_gain)
        best_feature = where(is_better, features, best_feature)
        best_threshold = where(is_better, thresholds, best_threshold)
        missing_right = where(is_better, is_missing_right, missing_right)
        has_missing = where(is_better, feature_has_missing, has_missing)
        while i < n_rows:
            best_keys[i] = where(is_better, keys[i], best_keys[i])
            i = i + 1
    return SmallNodeSplits(
        row_counts, best_feature, best_threshold, missing_right & 1, has_missing, constant_features
    )
