"""Sum the quantized statistics on the left of thresholds by comparing keys, without a histogram.

The result is `sums[channel, threshold]`. A *window* is a range of keys that is searched on a
reduced sample, in which aggregate rows replace the rows outside the range.
"""

import numpy as np

from bagwood.kernels.criteria.gain import has_weighted_target
from bagwood.kernels.criteria.growth_context import (
    COUNT_CHANNEL,
    TARGET_CHANNEL,
    WEIGHT_CHANNEL,
    GrowthContext,
    NodeSample,
    QuantizedStatistics,
)
from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.gather_scatter import compress_store
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    any_true,
    compare_in_range,
    count_true,
    load,
    make_lane_indices,
    splat,
    store,
    sum_lanes,
)
from bagwood.kernels.ranking.ranked_table import MISSING_KEY


@inline_function
def accumulate_left_sums_pairwise(
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    thresholds: Pointer,
    n_blocks: int,
    sums: Pointer,
) -> None:
    """Fill `sums[channel, block]` by comparing every row with `n_blocks` vectors of `thresholds`.

    This needs no sort and no data-dependent branch. `keys` has one key for each row, or one vector
    for each row if every lane is a different feature.
    """
    statistics = sample.statistics
    zero = splat(0, np.int32)
    block = 0
    while block < n_blocks:
        threshold = thresholds[block]
        weight_sum = zero
        segment = 0
        index = 0
        while segment < sample.n_segments:
            segment_sum = zero
            target_sum = zero
            end = statistics.segment_starts[segment + 1]
            while index < end:
                is_left = keys[index] <= threshold
                segment_sum += is_left & statistics.weight[index]
                if has_weighted_target(context.criterion):
                    target_sum += is_left & statistics.weighted_target[index]
                index += 1
            sums[(TARGET_CHANNEL + segment) * n_blocks + block] = (
                target_sum if has_weighted_target(context.criterion) else segment_sum
            )
            weight_sum += segment_sum
            segment += 1
        sums[WEIGHT_CHANNEL * n_blocks + block] = weight_sum
        if context.limits.min_samples_leaf > 1:
            count_sum = zero
            index = 0
            while index < sample.row_count:
                count_sum += (keys[index] <= threshold) & statistics.count[index]
                index += 1
            sums[COUNT_CHANNEL * n_blocks + block] = count_sum
        block += 1


@inline_function
def sum_in_key_range(
    values: Pointer, keys: Pointer, start: int, end: int, min_key: int, max_key: int
) -> int:
    """Return the sum of `values[start:end]` over the rows whose key is in [min_key, max_key]."""
    lane_sums = splat(0, np.int32)
    while start + VECTOR_LANES < end:
        lane_sums += compare_in_range(load(keys, start), min_key, max_key) & load(values, start)
        start += VECTOR_LANES
    in_range = compare_in_range(load(keys, start), min_key, max_key) & (
        make_lane_indices() < end - start
    )
    return sum_lanes(lane_sums + (in_range & load(values, start)))


@inline_function
def accumulate_left_sums_single(
    context: GrowthContext, sample: NodeSample, keys: Pointer, threshold: int, sums: Pointer
) -> None:
    """Compute the left sums of one `threshold`, and broadcast each to the vector `sums[channel]`.

    The lanes contain consecutive rows.
    """
    statistics = sample.statistics
    weight_sum = 0
    for segment in range(sample.n_segments):
        start = statistics.segment_starts[segment]
        end = statistics.segment_starts[segment + 1]
        segment_sum = sum_in_key_range(statistics.weight, keys, start, end, MISSING_KEY, threshold)
        weight_sum += segment_sum
        if has_weighted_target(context.criterion):
            segment_sum = sum_in_key_range(
                statistics.weighted_target, keys, start, end, MISSING_KEY, threshold
            )
        sums[TARGET_CHANNEL + segment] = splat(segment_sum, np.int32)
    sums[WEIGHT_CHANNEL] = splat(weight_sum, np.int32)
    if context.limits.min_samples_leaf > 1:
        count_sum = sum_in_key_range(
            statistics.count, keys, 0, sample.row_count, MISSING_KEY, threshold
        )
        sums[COUNT_CHANNEL] = splat(count_sum, np.int32)


@inline_function
def replace_sample_rows(
    sample: NodeSample,
    row_count: int,
    statistics: QuantizedStatistics,
    n_hidden: int,
    zero_key: int,
) -> NodeSample:
    """Return a copy of `sample` that represents the same node with different rows."""
    return NodeSample(
        row_count,
        sample.n_segments,
        statistics,
        sample.totals,
        sample.min_weight,
        sample.seed,
        n_hidden,
        zero_key,
    )


@inline_function
def aggregate_outside_window(
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    min_key: int,
    max_key: int,
    has_missing: bool,
) -> NodeSample:
    """Return a reduced sample with the same left sums for thresholds in [min_key, max_key].

    It is stored in the workspace's window buffers, and contains the rows with keys in that range.
    Each segment also has one aggregate row for all lower keys and one for missing values. Rows with
    higher keys are on the right of all these thresholds, and are omitted.
    """
    source = sample.statistics
    window = context.workspace.window_statistics
    window_keys = context.workspace.window_keys
    needs_counts = context.limits.min_samples_leaf > 1
    window_size = 0
    for segment in range(sample.n_segments):
        segment_start = source.segment_starts[segment]
        segment_end = source.segment_starts[segment + 1]
        window.segment_starts[segment] = window_size
        for is_missing_aggregate in range(1 + has_missing):
            aggregate_min, aggregate_max = (
                (MISSING_KEY, MISSING_KEY)
                if is_missing_aggregate
                else (MISSING_KEY + 1, min_key - 1)
            )
            window_keys[window_size] = aggregate_max
            window.weight[window_size] = sum_in_key_range(
                source.weight, keys, segment_start, segment_end, aggregate_min, aggregate_max
            )
            if has_weighted_target(context.criterion):
                window.weighted_target[window_size] = sum_in_key_range(
                    source.weighted_target,
                    keys,
                    segment_start,
                    segment_end,
                    aggregate_min,
                    aggregate_max,
                )
            if needs_counts:
                window.count[window_size] = sum_in_key_range(
                    source.count, keys, segment_start, segment_end, aggregate_min, aggregate_max
                )
            window_size += window.weight[window_size] > 0
        # Few rows are in the window, so first list the blocks that contain any, without a branch.
        start = segment_start
        n_blocks = 0
        block_starts = context.workspace.window_blocks
        while start < segment_end:
            block_starts[n_blocks] = start
            n_blocks += any_true(compare_in_range(load(keys, start), min_key, max_key))
            start += VECTOR_LANES
        for block in range(n_blocks):
            start = block_starts[block]
            block_keys = load(keys, start)
            in_window = compare_in_range(block_keys, min_key, max_key) & (
                make_lane_indices() < segment_end - start
            )
            compress_store(window_keys, window_size, block_keys, in_window)
            compress_store(window.weight, window_size, load(source.weight, start), in_window)
            if has_weighted_target(context.criterion):
                compress_store(
                    window.weighted_target,
                    window_size,
                    load(source.weighted_target, start),
                    in_window,
                )
            if needs_counts:
                compress_store(window.count, window_size, load(source.count, start), in_window)
            window_size += count_true(in_window)
    window.segment_starts[sample.n_segments] = window_size
    store(window_keys, window_size, max_key)
    store(window.weight, window_size, 0)
    store(window.weighted_target, window_size, 0)
    store(window.count, window_size, 0)
    n_hidden = sample.n_hidden * (min_key <= sample.zero_key <= max_key)
    return replace_sample_rows(sample, window_size, window, n_hidden, sample.zero_key)
