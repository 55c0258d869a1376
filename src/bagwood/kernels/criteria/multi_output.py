"""The overloads of left sums and leaf values for `MultiOutputCriterion`.

Rows are not grouped into class segments here: every row has a statistic in every channel, and
`n_segments` is the number of target channels.
"""

import numpy as np

from bagwood.kernels.criteria.direct_sums import (
    accumulate_left_sums_pairwise,
    accumulate_left_sums_single,
    aggregate_outside_window,
    replace_sample_rows,
    sum_in_key_range,
)
from bagwood.kernels.criteria.growth_context import (
    COUNT_CHANNEL,
    TARGET_CHANNEL,
    WEIGHT_CHANNEL,
    GrowthContext,
    MultiOutputCriterion,
    NodeSample,
    QuantizedStatistics,
    TreeWriter,
)
from bagwood.kernels.criteria.histogram import (
    BinLayout,
    accumulate_histogram_channel,
    accumulate_histogram_sums,
    prepare_histogram_terms,
)
from bagwood.kernels.criteria.leaf_values import (
    append_annotation,
    commit_leaf_entries,
    compute_leaf_value,
    get_row_weight,
    sum_row_weights,
)
from bagwood.kernels.criteria.node_annotations import compute_node_value
from bagwood.kernels.jit.decorators import inline_function
from bagwood.kernels.jit.gather_scatter import compress_store
from bagwood.kernels.jit.pointer import Pointer, cast_pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    compare_in_range,
    count_true,
    load,
    make_lane_indices,
    splat,
    store,
)
from bagwood.kernels.ranking.ranked_table import MISSING_KEY
from bagwood.kernels.tree.layout import FIRST_LEAF_ENTRY, NO_COLUMN


@inline_function
def get_channel_values(
    context: GrowthContext, statistics: QuantizedStatistics, channel: int
) -> Pointer:
    """Return the array of `statistics` that contains each row's value in `channel`."""
    if channel < TARGET_CHANNEL:
        return statistics.weight if channel == WEIGHT_CHANNEL else statistics.count
    return (
        statistics.weighted_target + (channel - TARGET_CHANNEL) * context.criterion.channel_stride
    )


@inline_function
def is_channel_used(context: GrowthContext, channel: int) -> bool:
    """Return whether `channel` is maintained. Row counts require `min_samples_leaf` > 1."""
    return channel != COUNT_CHANNEL or context.limits.min_samples_leaf > 1


@accumulate_left_sums_pairwise.register(MultiOutputCriterion)
def _accumulate_left_sums_pairwise_multi_output(
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    thresholds: Pointer,
    n_blocks: int,
    sums: Pointer,
) -> None:
    for channel in range(TARGET_CHANNEL + sample.n_segments):
        values = get_channel_values(context, sample.statistics, channel)
        for block in range(n_blocks * is_channel_used(context, channel)):
            threshold = thresholds[block]
            left_sums = splat(0, np.int32)
            index = 0
            while index < sample.row_count:
                left_sums += (keys[index] <= threshold) & values[index]
                index += 1
            sums[channel * n_blocks + block] = left_sums


@accumulate_left_sums_single.register(MultiOutputCriterion)
def _accumulate_left_sums_single_multi_output(
    context: GrowthContext, sample: NodeSample, keys: Pointer, threshold: int, sums: Pointer
) -> None:
    for channel in range(TARGET_CHANNEL + sample.n_segments):
        if is_channel_used(context, channel):
            values = get_channel_values(context, sample.statistics, channel)
            sums[channel] = splat(
                sum_in_key_range(values, keys, 0, sample.row_count, MISSING_KEY, threshold),
                np.int32,
            )


@prepare_histogram_terms.register(MultiOutputCriterion)
def _prepare_histogram_terms_multi_output(
    criterion: MultiOutputCriterion, sample: NodeSample
) -> None:
    """Do nothing: each channel's histogram is built directly from its statistics."""


@accumulate_histogram_sums.register(MultiOutputCriterion)
def _accumulate_histogram_sums_multi_output(
    criterion: MultiOutputCriterion,
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    bin_layout: BinLayout,
) -> None:
    for channel in range(TARGET_CHANNEL + sample.n_segments):
        if channel != COUNT_CHANNEL:
            values = get_channel_values(context, sample.statistics, channel)
            accumulate_histogram_channel(context, sample, keys, bin_layout, channel, values)


@inline_function
def _copy_in_key_range(
    source: Pointer, keys: Pointer, row_count: int, min_key: int, max_key: int, out: Pointer
) -> int:
    """Copy the `source` values whose key is in [min_key, max_key] to `out`. Return their count."""
    n_copied = start = 0
    while start < row_count:
        block_keys = load(keys, start)
        in_range = compare_in_range(block_keys, min_key, max_key) & (
            make_lane_indices() < row_count - start
        )
        compress_store(out, n_copied, load(source, start), in_range)
        n_copied = n_copied + count_true(in_range)
        start = start + VECTOR_LANES
    return n_copied


@aggregate_outside_window.register(MultiOutputCriterion)
def _aggregate_outside_window_multi_output(
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    min_key: int,
    max_key: int,
    has_missing: bool,
) -> NodeSample:
    window = context.workspace.window_statistics
    window_keys = context.workspace.window_keys
    n_aggregates = 0
    for is_missing_aggregate in range(1 + has_missing):
        aggregate_min, aggregate_max = (
            (MISSING_KEY, MISSING_KEY) if is_missing_aggregate else (MISSING_KEY + 1, min_key - 1)
        )
        for channel in range(TARGET_CHANNEL + sample.n_segments):
            source = get_channel_values(context, sample.statistics, channel)
            out = get_channel_values(context, window, channel)
            out[n_aggregates] = sum_in_key_range(
                source,
                keys,
                0,
                sample.row_count * is_channel_used(context, channel),
                aggregate_min,
                aggregate_max,
            )
        window_keys[n_aggregates] = aggregate_max
        n_aggregates += window.weight[n_aggregates] > 0
    n_in_window = _copy_in_key_range(
        keys, keys, sample.row_count, min_key, max_key, window_keys + n_aggregates
    )
    store(window_keys, n_aggregates + n_in_window, max_key)
    for channel in range(TARGET_CHANNEL + sample.n_segments):
        source = get_channel_values(context, sample.statistics, channel)
        out = get_channel_values(context, window, channel)
        _copy_in_key_range(
            source,
            keys,
            sample.row_count * is_channel_used(context, channel),
            min_key,
            max_key,
            out + n_aggregates,
        )
        store(out, n_aggregates + n_in_window, 0)
    n_hidden = sample.n_hidden * (min_key <= sample.zero_key <= max_key)
    return replace_sample_rows(
        sample, n_aggregates + n_in_window, window, n_hidden, sample.zero_key
    )


@inline_function
def _write_class_probabilities(
    context: GrowthContext, entries: Pointer, rows: Pointer, sample_counts: Pointer, row_count: int
) -> int:
    """Write to `entries` the probability of each output's classes in `rows`. Return their count."""
    criterion = context.criterion
    class_weights = cast_pointer(context.workspace.sums, np.float64)
    entry_count = 0
    for output in range(criterion.n_outputs):
        labels = criterion.values + output * criterion.n_rows
        first_column = criterion.output_starts[output]
        n_classes = criterion.output_starts[output + 1] - first_column
        total_weight = 0.0
        for label in range(n_classes):
            class_weights[label] = 0
        for index in range(row_count):
            class_weights[int(labels[rows[index]])] += get_row_weight(
                context, rows, sample_counts, index
            )
            total_weight += get_row_weight(context, rows, sample_counts, index)
        for label in range(n_classes):
            if class_weights[label] > 0:
                entries[entry_count].column, entries[entry_count].value = (
                    first_column + label,
                    class_weights[label] / total_weight,
                )
                entry_count += 1
    return entry_count


@compute_leaf_value.register(MultiOutputCriterion)
def _compute_leaf_value_multi_output(
    context: GrowthContext,
    tree: TreeWriter,
    node: int,
    rows: Pointer,
    sample_counts: Pointer,
    row_count: int,
) -> tuple[float, float]:
    n_outputs = context.criterion.n_outputs
    entries = tree.leaf_entries + tree.used_counts[FIRST_LEAF_ENTRY]
    weight = sum_row_weights(context, rows, sample_counts, 0, row_count)
    impurity = 0.0
    if context.criterion.is_classification:
        return commit_leaf_entries(
            tree, _write_class_probabilities(context, entries, rows, sample_counts, row_count)
        ), weight
    for output in range(n_outputs):
        entries[output].value, output_impurity = compute_node_value(
            context, output, rows, sample_counts, row_count
        )
        entries[output].column = output
        impurity = impurity + output_impurity / n_outputs
    if impurity > 0:
        append_annotation(tree, node, NO_COLUMN, 0.0, impurity)
    return entries[0].value if n_outputs == 1 else commit_leaf_entries(tree, n_outputs), weight
