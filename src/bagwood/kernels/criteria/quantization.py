"""Quantize a node's weights and targets to the int32 statistics that split search sums.

A *weighted target* is weight * (target - center). The functions that take a `workspace` handle
either one node, with consecutive rows in the lanes (`GrowthWorkspace`), or 16 small nodes, one in
each lane (`SmallNodeQueue`).
"""

from typing import Any

import numpy as np

from bagwood.kernels.criteria.direct_sums import sum_in_key_range
from bagwood.kernels.criteria.growth_context import (
    COUNT_CHANNEL,
    MAX_QUANTIZED_SUM,
    TARGET_CHANNEL,
    WEIGHT_CHANNEL,
    AbsoluteError,
    ClassImpurity,
    Criterion,
    GrowthContext,
    GrowthWorkspace,
    MultiOutputCriterion,
    NodeSample,
    QuantizedStatistics,
    SmallNodeQueue,
    SquaredError,
)
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.gather_scatter import gather
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    bitcast_lanes,
    convert_lanes,
    count_true,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    round_lanes,
    splat,
    store,
    sum_lanes,
    where,
)
from bagwood.kernels.ranking.ranked_table import MAX_KEY

_EXPONENT_BITS = 0x7FF << 52  # Of a float64.
_MIN_MAGNITUDE = 1e-295  # Keeps the scale finite if all weighted targets are 0.

# Indices into `GrowthWorkspace.scale`. A child's mean target is
# center + target unit * (sum of quantized weighted targets) / (sum of quantized weights).
# The weight factor is the quantized value of a weight of 1.
SCALE_CENTER, SCALE_TARGET_UNIT, SCALE_WEIGHT_FACTOR = range(3)


@inline_function
def reduce_per_node(workspace: GrowthWorkspace | SmallNodeQueue, lane_sums: Vector) -> Any:
    """Reduce `lane_sums` to one sum for each node: a scalar, or a vector for small nodes."""
    return sum_lanes(lane_sums)


@reduce_per_node.register(SmallNodeQueue)
def _reduce_small_nodes(workspace: SmallNodeQueue, lane_sums: Vector) -> Any:
    return lane_sums


@inline_function
def quantize_weights(
    workspace: GrowthWorkspace | SmallNodeQueue,
    weights: Pointer,
    rows: Pointer,
    sample_counts: Pointer,
    row_count: int,
    out: Pointer,
) -> Vector:
    """Write the quantized `weights[rows] * sample_counts` to `out`, and return the scale factor."""
    unquantized_values = workspace.unquantized_values
    weight_sums = splat(0, np.float64)
    start = 0
    while start < row_count:
        row_weights = gather(weights, rows + start, 8) * convert_lanes(
            load(sample_counts, start), np.float64
        )
        store(unquantized_values, start, row_weights)
        weight_sums = weight_sums + row_weights
        start = start + VECTOR_LANES
    # Round down to a power of two, which keeps integer weights exact. Scaling to half the limit
    # leaves a margin for rounding up.
    weight_factor = splat(
        MAX_QUANTIZED_SUM / 2 / reduce_per_node(workspace, weight_sums), np.float64
    )
    start = 0
    weight_factor = bitcast_lanes(
        bitcast_lanes(weight_factor, np.int64) & _EXPONENT_BITS, np.float64
    )
    while start < row_count:
        quantized = convert_lanes(
            round_lanes(load(unquantized_values, start) * weight_factor), np.int32
        )
        # Every sampled row gets a weight of at least 1, so that it can still be split off.
        store(out, start, maximum(quantized, minimum(load(sample_counts, start), 1)))
        start += VECTOR_LANES
    return weight_factor


@inline_function
def quantize_min_weight(min_weight: float, weight_factor: Vector) -> Vector:
    """Return `min_weight * weight_factor`, rounded up and clipped to [1, MAX_QUANTIZED_SUM]."""
    scaled_weight = minimum(maximum(weight_factor * min_weight, 1), MAX_QUANTIZED_SUM)
    return convert_lanes(round_lanes(scaled_weight), np.int32) - (
        round_lanes(scaled_weight) < scaled_weight
    )


@inline_function
def _quantize_targets(
    criterion: Criterion,
    context: GrowthContext,
    rows: Pointer,
    row_count: int,
    quantized_weights: Pointer,
) -> int:
    """Fill the workspace's segment starts, weighted targets and totals. Return `n_segments`."""
    raise NotImplementedError


@_quantize_targets.register(ClassImpurity)
def _quantize_targets_class_impurity(
    criterion: ClassImpurity,
    context: GrowthContext,
    rows: Pointer,
    row_count: int,
    quantized_weights: Pointer,
) -> int:
    segment_starts = context.workspace.statistics.segment_starts
    totals = context.workspace.totals
    n_segments = start = node_weight = 0
    while start < row_count:
        class_end = criterion.class_ends[criterion.labels[rows[start]]]
        segment_starts[n_segments], weight_sums = start, splat(0, np.int32)
        while start + VECTOR_LANES < row_count and rows[start + VECTOR_LANES] < class_end:
            weight_sums = weight_sums + load(quantized_weights, start)
            start = start + VECTOR_LANES
        in_class = load(rows, start) < class_end
        weight_sums = weight_sums + (in_class & load(quantized_weights, start))
        start = start + count_true(in_class)
        totals[TARGET_CHANNEL + n_segments] = sum_lanes(weight_sums)
        node_weight += totals[TARGET_CHANNEL + n_segments]
        n_segments += 1
    segment_starts[n_segments] = row_count
    totals[WEIGHT_CHANNEL] = node_weight
    return n_segments


@inline_function
def compute_weighted_targets(
    workspace: GrowthWorkspace | SmallNodeQueue,
    targets: Pointer,
    origin: Any,
    is_centered: bool,
    rows: Pointer,
    row_count: int,
    quantized_weights: Pointer,
) -> tuple[Any, Any, Any]:
    """Fill `workspace.unquantized_values` with weight * (target - center).

    Targets are measured from `origin`, a value close to them. The center is their weighted mean if
    `is_centered`, and otherwise `origin`. Return the center, the total quantized weight, and the
    sum of the absolute weighted targets.
    """
    unquantized_values = workspace.unquantized_values
    start = 0
    weight_sums = splat(0, np.int32)
    lane_sums = splat(0, np.float64)
    while start < row_count:
        offsets = gather(targets, rows + start, 8) - origin
        store(unquantized_values, start, offsets)
        weight_sums += load(quantized_weights, start)
        lane_sums += offsets * convert_lanes(load(quantized_weights, start), np.float64)
        start += VECTOR_LANES
    mean_offset = (
        reduce_per_node(workspace, lane_sums)
        / reduce_per_node(workspace, convert_lanes(weight_sums, np.float64))
        * is_centered
    )
    lane_sums = splat(0, np.float64)
    start = 0
    while start < row_count:
        weighted_targets = (load(unquantized_values, start) - mean_offset) * convert_lanes(
            load(quantized_weights, start), np.float64
        )
        store(unquantized_values, start, weighted_targets)
        lane_sums += maximum(weighted_targets, 0 - weighted_targets)
        start += VECTOR_LANES
    return (
        origin + mean_offset,
        reduce_per_node(workspace, weight_sums),
        reduce_per_node(workspace, lane_sums) + _MIN_MAGNITUDE,
    )


@inline_function
def quantize_weighted_targets(
    workspace: GrowthWorkspace | SmallNodeQueue,
    row_count: int,
    max_magnitude: Any,
    is_nonnegative: bool,
    out: Pointer,
) -> Any:
    """Quantize `workspace.unquantized_values` into `out`, and return each node's sum.

    Their absolute values must sum to at most `max_magnitude`. With `is_nonnegative`, positive
    values become at least 1 and all others 0.
    """
    scale_factor = MAX_QUANTIZED_SUM / 2 / max_magnitude
    quantized_sums = splat(0, np.int32)
    start = 0
    while start < row_count:
        unquantized_values = load(workspace.unquantized_values, start)
        quantized = convert_lanes(round_lanes(unquantized_values * scale_factor), np.int32)
        if is_nonnegative:
            quantized = where(unquantized_values > 0, maximum(quantized, 1), 0)
        store(out, start, quantized)
        quantized_sums += quantized
        start += VECTOR_LANES
    return reduce_per_node(workspace, quantized_sums)


@inline_function
def _prepare_numeric_output(
    context: GrowthContext,
    targets: Pointer,
    rows: Pointer,
    row_count: int,
    quantized_weights: Pointer,
    is_centered: bool,
    max_magnitude: float,
) -> float:
    """Compute one output's weighted targets, and set the node's scale so that they fit.

    Return the larger of `max_magnitude` and the sum of their absolute values.
    """
    workspace = context.workspace
    origin = targets[rows[0]] * is_centered
    center, total_weight, magnitude = compute_weighted_targets(
        workspace, targets, origin, is_centered, rows, row_count, quantized_weights
    )
    workspace.totals[WEIGHT_CHANNEL], max_magnitude = total_weight, max(max_magnitude, magnitude)
    workspace.scale[SCALE_CENTER] = center
    workspace.scale[SCALE_TARGET_UNIT] = max_magnitude * (2 / MAX_QUANTIZED_SUM)
    return max_magnitude


@_quantize_targets.register(SquaredError, AbsoluteError)
def _quantize_targets_single_output(
    criterion: SquaredError,
    context: GrowthContext,
    rows: Pointer,
    row_count: int,
    quantized_weights: Pointer,
) -> int:
    """Center and scale the target in this node, so that its unit and offset have no effect."""
    workspace = context.workspace
    statistics = context.workspace.statistics
    max_magnitude = _prepare_numeric_output(
        context, criterion.values, rows, row_count, quantized_weights, True, 0.0
    )
    workspace.totals[TARGET_CHANNEL] = quantize_weighted_targets(
        workspace, row_count, max_magnitude, False, statistics.weighted_target
    )
    statistics.segment_starts[0] = 0
    statistics.segment_starts[1] = row_count
    return 1


@inline_function
def _fill_class_channels(
    criterion: MultiOutputCriterion,
    context: GrowthContext,
    rows: Pointer,
    row_count: int,
    quantized_weights: Pointer,
) -> int:
    """Fill a channel for each class that some but not all `rows` have. Return the channel count."""
    workspace = context.workspace
    n_channels = 0
    totals = workspace.totals
    labels = workspace.keys
    totals[WEIGHT_CHANNEL] = sum_in_key_range(
        quantized_weights, quantized_weights, 0, row_count, 0, MAX_KEY
    )
    for output in range(criterion.n_outputs):
        targets = criterion.values + output * criterion.n_rows
        start = 0
        min_labels = splat(MAX_KEY, np.int32)
        max_labels = splat(0, np.int32)
        while start < row_count:
            block_labels = convert_lanes(gather(targets, rows + start, 8), np.int32)
            store(labels, start, block_labels)
            min_labels = minimum(min_labels, block_labels)
            max_labels = maximum(max_labels, block_labels)
            start = start + VECTOR_LANES
        label = reduce_min(min_labels) + criterion.is_binary_gini
        last_label = reduce_max(max_labels)
        while reduce_min(min_labels) < last_label and label <= last_label:
            out = workspace.statistics.weighted_target + n_channels * criterion.channel_stride
            weight_sums = splat(0, np.int32)
            next_labels = splat(MAX_KEY, np.int32)
            start = 0
            while start < row_count:
                block_labels = load(labels, start)
                class_weights = where(block_labels == label, load(quantized_weights, start), 0)
                store(out, start, class_weights)
                next_labels = minimum(
                    next_labels, where(block_labels > label, block_labels, MAX_KEY)
                )
                weight_sums = weight_sums + class_weights
                start = start + VECTOR_LANES
            totals[TARGET_CHANNEL + n_channels] = sum_lanes(weight_sums)
            label = reduce_min(next_labels)
            n_channels = n_channels + 1
    return n_channels


@_quantize_targets.register(MultiOutputCriterion)
def _quantize_targets_multi_output(
    criterion: MultiOutputCriterion,
    context: GrowthContext,
    rows: Pointer,
    row_count: int,
    quantized_weights: Pointer,
) -> int:
    if criterion.is_classification:
        return _fill_class_channels(criterion, context, rows, row_count, quantized_weights)
    # All outputs share one scale. The iterations up to signed_output == 0 determine it, and those
    # from 0 on quantize with it.
    n_outputs = criterion.n_outputs
    is_nonnegative = criterion.is_logarithmic
    max_magnitude = 0.0
    for signed_output in range(1 - n_outputs, n_outputs):
        targets = criterion.values + abs(signed_output) * criterion.n_rows
        max_magnitude = _prepare_numeric_output(
            context, targets, rows, row_count, quantized_weights, not is_nonnegative, max_magnitude
        )
        if signed_output >= 0:
            out = (
                context.workspace.statistics.weighted_target
                + signed_output * criterion.channel_stride
            )
            context.workspace.totals[TARGET_CHANNEL + signed_output] = quantize_weighted_targets(
                context.workspace, row_count, max_magnitude, is_nonnegative, out
            )
    return n_outputs


@inline_function
def quantize_node_statistics(
    context: GrowthContext,
    rows: Pointer,
    sample_counts: Pointer,
    row_count: int,
    min_weight: float,
    seed: np.uint64,
) -> NodeSample:
    """Return the `NodeSample` of the node with these `rows`.

    `rows` and `sample_counts` are padded to a multiple of the vector length, which overwrites the
    elements after `row_count`. `min_weight` is the minimum weight of a leaf, before quantization.
    """
    buffers = context.workspace.statistics
    store(rows, row_count, rows[row_count - 1])
    if row_count == 2 and context.limits.allow_any_pair_split:
        return NodeSample(row_count, 0, buffers, context.workspace.totals, 1, seed, 0, 0)
    store(sample_counts, row_count, 0)
    quantized_weights = sample_counts
    min_quantized_weight = 1
    context.workspace.scale[SCALE_WEIGHT_FACTOR] = 1.0
    if context.is_weighted:
        quantized_weights = buffers.weight
        weight_factor = quantize_weights(
            context.workspace, context.weights, rows, sample_counts, row_count, quantized_weights
        )
        context.workspace.scale[SCALE_WEIGHT_FACTOR] = reduce_max(weight_factor)
        store(quantized_weights, row_count, 0)
    if min_weight > 0:
        weight_factor = splat(context.workspace.scale[SCALE_WEIGHT_FACTOR], np.float64)
        min_quantized_weight = to_int64(reduce_max(quantize_min_weight(min_weight, weight_factor)))
    if context.limits.min_samples_leaf > 1:
        context.workspace.totals[COUNT_CHANNEL] = row_count
        start = 0
        while start < row_count:
            store(buffers.count, start, minimum(load(sample_counts, start), 1))
            start += VECTOR_LANES
    n_segments = _quantize_targets(context.criterion, context, rows, row_count, quantized_weights)
    statistics = QuantizedStatistics(
        quantized_weights,
        buffers.count,
        buffers.weighted_target,
        buffers.segment_starts,
        buffers.histogram_terms,
    )
    return NodeSample(
        row_count,
        n_segments,
        statistics,
        context.workspace.totals,
        min_quantized_weight,
        seed,
        0,
        0,
    )
