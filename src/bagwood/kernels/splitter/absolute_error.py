"""Find the threshold that most reduces absolute error.

The node's targets form a sorted, doubly linked list. Unlinking the rows one at a time, in the order
of a feature, moves the weighted median of the remaining rows by about one link each time. So one
sweep from each end gives the error on both sides of every threshold, in linear time.

An item packs a row's key and its index within the node as `key << 32 | index`.
"""

import numpy as np

from bagwood.kernels.common.sorting import radix_sort_items
from bagwood.kernels.criteria.growth_context import (
    MAX_QUANTIZED_SUM,
    NO_GAIN,
    WEIGHT_CHANNEL,
    GrowthContext,
    MedianSearch,
    NodeSample,
    ThresholdCandidate,
)
from bagwood.kernels.criteria.monotonic_constraints import get_node_constraint, satisfies_constraint
from bagwood.kernels.criteria.quantization import SCALE_CENTER, SCALE_TARGET_UNIT
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.simd import count_true, splat, store
from bagwood.kernels.ranking.ranked_table import MISSING_KEY, KeyRange
from bagwood.kernels.splitter.threshold_search import (
    draw_random_thresholds,
    find_best_threshold,
    make_empty_candidate,
    prepare_search,
)

# The keys that replace those on each side of a random threshold.
_LEFT_KEY = 1
_RIGHT_KEY = 2
_ROW_MASK = 0xFFFFFFFF
# Where targets repeat, most thresholds have zero gain. Taking the first would split off one row at
# a time, so ties go to the largest absolute left sum of the first output's weighted target.
_TIE_BREAK_FACTOR = 1e-9 / MAX_QUANTIZED_SUM


@prepare_search.register(MedianSearch)
def _prepare_search_median(
    search: MedianSearch, context: GrowthContext, sample: NodeSample, rows: Pointer
) -> None:
    """Fill the links with the sorted targets, centered and scaled so that errors fit float32."""
    criterion = context.criterion
    row_count = sample.row_count
    target_range = 1e-295
    for output in range(criterion.n_outputs):
        output_offset = output * criterion.n_rows
        targets = criterion.values + output_offset
        sorted_indices = criterion.target_order + output_offset
        target_range = max(
            target_range,
            targets[rows[sorted_indices[row_count - 1]]] - targets[rows[sorted_indices[0]]],
        )
    context.workspace.scale[SCALE_TARGET_UNIT] = target_range
    for output in range(criterion.n_outputs):
        output_offset = output * criterion.n_rows
        links = search.links + output * (row_count + 2)
        targets = criterion.values + output_offset
        sorted_indices = criterion.target_order + output_offset
        context.workspace.scale[SCALE_CENTER] = center = targets[
            rows[sorted_indices[row_count >> 1]]
        ]
        for link_index in range(row_count + 2):
            link = links[link_index]
            link.value = 0.0
            link.weight = 0
            if 0 < link_index <= row_count:
                i = sorted_indices[link_index - 1]
                link.value, link.weight = (
                    (targets[rows[i]] - center) / target_range,
                    sample.statistics.weight[i],
                )
                search.link_indices[output * row_count + i] = link_index
            link.moment = link.weight * link.value


@inline_function
def _accumulate_side_errors(
    search: MedianSearch,
    context: GrowthContext,
    row_count: int,
    output: int,
    items: Pointer,
    side: int,
) -> float:
    """Add the error of one `side` (0 is left) of each split to `search.errors`.

    Split k has the first k of `items` on its left. Returns the error of the unsplit node for this
    `output`.
    """
    links = search.links + output * (row_count + 2)
    link_indices = search.link_indices + output * row_count
    remaining_weight = context.workspace.totals[WEIGHT_CHANNEL]
    target_sum = 0.0
    for link_index in range(row_count + 2):
        links[link_index].below = link_index - 1
        links[link_index].above = link_index + 1
        target_sum += links[link_index].moment
    median_index = 0
    weight_below = 0
    target_sum_below = 0.0
    node_error = 0.0
    for n_removed in range(row_count):
        while 2 * weight_below >= remaining_weight:
            median_index = links[median_index].below
            weight_below -= links[median_index].weight
            target_sum_below -= links[median_index].moment
        while 2 * (weight_below + links[median_index].weight) < remaining_weight:
            weight_below += links[median_index].weight
            target_sum_below += links[median_index].moment
            median_index = links[median_index].above
        median_link = links[median_index]
        split_index = n_removed if side else row_count - n_removed
        error = (
            target_sum
            - 2 * target_sum_below
            - median_link.value * (remaining_weight - 2 * weight_below)
        )
        search.errors[split_index] += error
        node_error = node_error if n_removed else error
        if context.monotonic_constraints.enabled:
            is_even_split = 2 * (weight_below + median_link.weight) == remaining_weight
            upper_median = links[median_link.above].value if is_even_split else median_link.value
            search.medians[2 * split_index + side] = (median_link.value + upper_median) / 2
        link_index = link_indices[items[split_index - 1 + side] & _ROW_MASK]
        removed_link = links[link_index]
        was_below = link_index < median_index
        links[removed_link.below].above, links[removed_link.above].below = (
            removed_link.above,
            removed_link.below,
        )
        remaining_weight = remaining_weight - removed_link.weight
        target_sum = target_sum - removed_link.moment
        weight_below -= removed_link.weight * was_below
        target_sum_below -= removed_link.moment * was_below
        median_index = removed_link.above if link_index == median_index else median_index
    return node_error


@inline_function
def _find_best_sorted_split(
    search: MedianSearch, context: GrowthContext, sample: NodeSample, items: Pointer
) -> tuple[np.float32, int]:
    """Return the best gain of splitting `items` between distinct keys, and the last left key."""
    row_count = sample.row_count
    min_samples_leaf = context.limits.min_samples_leaf
    node_error = 0.0
    for split_index in range(row_count + 1):
        search.errors[split_index] = 0
    for sweep_index in range(2 * context.criterion.n_outputs):
        node_error += (
            _accumulate_side_errors(
                search, context, row_count, sweep_index >> 1, items, sweep_index & 1
            )
            / 2
        )
    best_gain = NO_GAIN
    best_key = 0
    left_weight = 0
    left_target_sum = 0
    for split_index in range(1, row_count - min_samples_leaf + 1):
        row = items[split_index - 1] & _ROW_MASK
        key = items[split_index - 1] >> 32
        left_weight = left_weight + sample.statistics.weight[row]
        left_target_sum = left_target_sum + sample.statistics.weighted_target[row]
        gain = max(
            node_error - search.errors[split_index], 0.0
        ) + node_error * _TIE_BREAK_FACTOR * abs(left_target_sum)
        min_child_weight = min(left_weight, context.workspace.totals[WEIGHT_CHANNEL] - left_weight)
        is_allowed = (
            (key != items[split_index] >> 32)
            & (split_index >= min_samples_leaf)
            & (min_child_weight >= sample.min_weight)
        )
        if is_allowed & (gain > best_gain):
            if search.is_random and key != _LEFT_KEY:
                continue
            if context.monotonic_constraints.enabled:
                left_median = splat(search.medians[2 * split_index], np.float64)
                right_median = splat(search.medians[2 * split_index + 1], np.float64)
                if not count_true(
                    satisfies_constraint(get_node_constraint(context), left_median, right_median)
                ):
                    continue
            best_gain = gain
            best_key = key
    return np.float32(best_gain), best_key


@find_best_threshold.register(MedianSearch)
def _find_best_threshold_median(
    search: MedianSearch,
    context: GrowthContext,
    sample: NodeSample,
    feature: int,
    keys: Pointer,
    key_range: KeyRange,
) -> ThresholdCandidate:
    """Sort the rows by key, and search with missing values on the right and then on the left."""
    sorter = context.criterion.sorter
    row_count = sample.row_count
    n_missing = 0
    store(
        search.thresholds,
        0,
        draw_random_thresholds(sample.seed, splat(feature, np.int32), key_range),
    )
    for i in range(row_count):
        key = to_int64(keys[i])
        n_missing += key == MISSING_KEY
        if search.is_random:
            key = (key != MISSING_KEY) * _LEFT_KEY + (key > search.thresholds[0])
        sorter.items[i] = key << 32 | i
    items = radix_sort_items(sorter, row_count, _RIGHT_KEY if search.is_random else key_range.high)
    for i in range(n_missing):
        items[row_count + i] = items[i]
    best_candidate = make_empty_candidate(0)
    for missing_side in range(to_int64(n_missing > 0), -1, -1):
        gain, key = _find_best_sorted_split(
            search, context, sample, items + missing_side * n_missing
        )
        if gain > best_candidate.gain:
            best_candidate = ThresholdCandidate(
                gain,
                to_int64(search.thresholds[0]) if search.is_random else key,
                missing_side == 1,
                1,
            )
    return best_candidate
