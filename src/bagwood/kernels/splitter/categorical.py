"""Find the best subset of categories separately in each node, as single decision trees do.

If the node has at most MAX_EXHAUSTIVE_CATEGORIES categories, every subset is tried. Otherwise the
categories are sorted by mean target. The best subset is a prefix of that order for regression and
for two classes (Fisher 1958; Breiman et al. 1984). With more classes or outputs, the order of each
of the first _MAX_ORDERS is tried.

A local id numbers a category, from 1, among those that occur in the node.
"""

import numpy as np

from bagwood.kernels.common.sorting import radix_sort_items
from bagwood.kernels.criteria.direct_sums import accumulate_left_sums_single
from bagwood.kernels.criteria.gain import has_weighted_target
from bagwood.kernels.criteria.growth_context import (
    COUNT_CHANNEL,
    TARGET_CHANNEL,
    AbsoluteError,
    CategorySubsetSearch,
    GrowthContext,
    MultiOutputCriterion,
    NodeRows,
    NodeSample,
    ThresholdCandidate,
    TreeWriter,
)
from bagwood.kernels.criteria.histogram import (
    BinLayout,
    accumulate_histogram_channel,
    accumulate_histogram_sums,
    prepare_histogram_terms,
)
from bagwood.kernels.criteria.multi_output import get_channel_values
from bagwood.kernels.criteria.threshold_scoring import find_threshold_with_gain, score_thresholds
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer, cast_pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    count_vectors,
    make_lane_indices,
    reduce_max,
    splat,
    store,
    to_vector_pointer,
    where,
)
from bagwood.kernels.ranking.ranked_table import MAX_KEY, MISSING_KEY, KeyRange, make_rank_mask
from bagwood.kernels.splitter.threshold_search import (
    find_best_threshold,
    make_empty_candidate,
    prepare_search,
)
from bagwood.kernels.tree.layout import CATEGORY_LIST_SPLIT, FEATURE_SHIFT, FIRST_WORD

# The 2**9 subsets of this many categories fill the workspace's capacity for thresholds.
MAX_EXHAUSTIVE_CATEGORIES = 10
_MAX_ORDERS = 32
_LEFT_KEY = 1
_RIGHT_KEY = 2


@inline_function
def _assign_local_ids(search: CategorySubsetSearch, keys: Pointer, row_count: int) -> int:
    """Replace `keys` with local ids, and return the number of categories in the node."""
    n_categories = 0
    for i in range(row_count):
        if (search.local_codes[keys[i]] == 0) & (keys[i] != MISSING_KEY):
            n_categories += 1
            search.local_codes[keys[i]], search.categories[n_categories] = n_categories, keys[i]
        keys[i] = search.local_codes[keys[i]]
    for local_id in range(1, n_categories + 1):
        search.local_codes[search.categories[local_id]] = 0
    store(keys, row_count, keys[row_count - 1])
    return n_categories


@inline_function
def _assign_category_sides(search: CategorySubsetSearch, n_categories: int, left_mask: int) -> None:
    """Set the side of each local id to _LEFT_KEY if its bit is in `left_mask`, else _RIGHT_KEY."""
    for bit in range(n_categories):
        search.sides[bit + 1] = _LEFT_KEY if left_mask >> bit & 1 else _RIGHT_KEY


@inline_function
def _map_keys(key_map: Pointer, keys: Pointer, row_count: int, mapped_keys: Pointer) -> None:
    """Write `key_map[keys]` to `mapped_keys`, keeping MISSING and padding with the last key."""
    key_map[MISSING_KEY] = MISSING_KEY
    for i in range(row_count):
        mapped_keys[i] = key_map[keys[i]]
    store(mapped_keys, row_count, mapped_keys[row_count - 1])


@inline_function
def _prepare_subset_search(context: GrowthContext, sample: NodeSample) -> None:
    """Do the per-node setup of the histogram that `_search_all_subsets` builds."""
    prepare_histogram_terms(context.criterion, sample)


@_prepare_subset_search.register(AbsoluteError)
def _prepare_subset_search_absolute_error(context: GrowthContext, sample: NodeSample) -> None:
    """Do nothing: absolute error uses no histogram."""


@inline_function
def _search_all_subsets(
    context: GrowthContext, sample: NodeSample, keys: Pointer, n_categories: int, has_missing: bool
) -> ThresholdCandidate:
    """Return the best subset as a candidate whose key has a bit for each category that goes left.

    The last category always goes right.
    """
    workspace = context.workspace
    bin_layout = BinLayout(0, 0, 1, MAX_KEY)
    n_vectors = count_vectors(1 << n_categories - 1)
    accumulate_histogram_sums(context.criterion, context, sample, keys, bin_layout)
    if context.limits.min_samples_leaf > 1:
        accumulate_histogram_channel(
            context, sample, keys, bin_layout, COUNT_CHANNEL, sample.statistics.count
        )
    sums = to_vector_pointer(workspace.sums)
    cumulative_sums = workspace.bin_indices
    subset_masks = cast_pointer(workspace.histogram, np.int32)
    for vector_index in range(n_vectors):
        store(
            subset_masks,
            vector_index * VECTOR_LANES,
            make_lane_indices() + vector_index * VECTOR_LANES,
        )
    # Iterate backward, because each channel expands in place from one vector to `n_vectors`.
    for channel in range(TARGET_CHANNEL + sample.n_segments - 1, -1, -1):
        store(cumulative_sums, 0, sums[channel])
        channel_sums = sums + channel * n_vectors
        first_vector = splat(cumulative_sums[MISSING_KEY], np.int32)
        for bit in range(min(n_categories - 1, 4)):
            first_vector = where(
                make_lane_indices() >> bit & 1 != 0,
                first_vector + (cumulative_sums[bit + 1] - cumulative_sums[bit]),
                first_vector,
            )
        channel_sums[0] = first_vector
        for bit in range(4, n_categories - 1):
            for vector_index in range(1 << bit - 4):
                channel_sums[(1 << bit - 4) + vector_index] = channel_sums[vector_index] + (
                    cumulative_sums[bit + 1] - cumulative_sums[bit]
                )
    if has_missing:
        accumulate_left_sums_single(
            context, sample, keys, MISSING_KEY, to_vector_pointer(workspace.missing_sums)
        )
    best_gain = reduce_max(
        score_thresholds(context, sample, n_vectors, has_missing, context.limits.min_samples_leaf)
    )
    left_mask, missing_right = find_threshold_with_gain(
        context,
        to_vector_pointer(subset_masks),
        n_vectors,
        has_missing,
        splat(best_gain, np.float32),
    )
    return ThresholdCandidate(best_gain, left_mask, missing_right, 1)


@inline_function
def _search_mapped_keys(
    context: GrowthContext,
    sample: NodeSample,
    key_map: Pointer,
    keys: Pointer,
    max_key: int,
    has_missing: bool,
) -> ThresholdCandidate:
    """Return the inner search's best candidate on `key_map[keys]`, which are at most `max_key`."""
    search = context.search
    key_range = KeyRange(np.int32(1), np.int32(max_key), np.int32(not has_missing))
    _map_keys(key_map, keys, sample.row_count, search.keys)
    return find_best_threshold(search.inner, context, sample, 0, search.keys, key_range)


@_search_all_subsets.register(AbsoluteError)
def _search_all_subsets_absolute_error(
    context: GrowthContext, sample: NodeSample, keys: Pointer, n_categories: int, has_missing: bool
) -> ThresholdCandidate:
    """Score each subset as a feature with two keys."""
    best_candidate = make_empty_candidate(0)
    for left_mask in range(1 << n_categories - 1):
        _assign_category_sides(context.search, n_categories, left_mask)
        candidate = _search_mapped_keys(
            context, sample, context.search.sides, keys, _RIGHT_KEY, has_missing
        )
        if candidate.gain > best_candidate.gain:
            # Otherwise the candidate separates missing values from all categories.
            is_subset_split = candidate.key == _LEFT_KEY
            best_candidate = ThresholdCandidate(
                candidate.gain,
                left_mask * is_subset_split,
                candidate.missing_right & is_subset_split,
                1,
            )
    return best_candidate


@inline_function
def _get_target_channel(
    context: GrowthContext, sample: NodeSample, channel: int
) -> tuple[Pointer, int, int]:
    """Return the statistics of target `channel`, and the start and end of their row range."""
    statistics = sample.statistics
    channel_statistics = (
        statistics.weighted_target if has_weighted_target(context.criterion) else statistics.weight
    )
    return (
        channel_statistics,
        statistics.segment_starts[channel],
        statistics.segment_starts[channel + 1],
    )


@_get_target_channel.register(MultiOutputCriterion)
def _get_target_channel_multi_output(
    context: GrowthContext, sample: NodeSample, channel: int
) -> tuple[Pointer, int, int]:
    return (
        get_channel_values(context, sample.statistics, TARGET_CHANNEL + channel),
        0,
        sample.row_count,
    )


@inline_function
def _rank_categories_by_mean(
    context: GrowthContext, sample: NodeSample, keys: Pointer, n_categories: int, channel: int
) -> Pointer:
    """Return each local id's rank, from 1, in ascending order of the mean of target `channel`."""
    search = context.search
    sums = context.search.sums
    for sum_index in range(2 * n_categories + 2):
        sums[sum_index] = 0
    for i in range(sample.row_count):
        sums[2 * keys[i]] += sample.statistics.weight[i]
    statistics, start_row, end_row = _get_target_channel(context, sample, channel)
    for i in range(start_row, end_row):
        sums[2 * keys[i] + 1] += statistics[i]
    for local_id in range(1, n_categories + 1):
        mean_bits = to_int64(np.float32(sums[2 * local_id + 1] / sums[2 * local_id]).view(np.int32))
        sort_key = (mean_bits if mean_bits >= 0 else mean_bits ^ MAX_KEY) + 2**31 >> 1
        search.sorter.items[local_id - 1] = sort_key << 32 | local_id
    items = radix_sort_items(search.sorter, n_categories, MAX_KEY)
    category_ranks = search.categories
    for rank in range(n_categories):
        category_ranks[items[rank] & 0xFFFFFFFF] = rank + 1
    return category_ranks


@inline_function
def _search_category_orders(
    context: GrowthContext, sample: NodeSample, keys: Pointer, n_categories: int, has_missing: bool
) -> ThresholdCandidate:
    """Return the best candidate over the target channels' orders, and store its category sides."""
    best_candidate = make_empty_candidate(0)
    for channel in range(
        min(sample.n_segments, _MAX_ORDERS) - _is_last_channel_redundant(context, sample)
    ):
        category_ranks = _rank_categories_by_mean(context, sample, keys, n_categories, channel)
        candidate = _search_mapped_keys(
            context, sample, category_ranks, keys, n_categories, has_missing
        )
        if candidate.gain > best_candidate.gain:
            best_candidate = candidate
            for local_id in range(1, n_categories + 1):
                context.search.sides[local_id] = (
                    _LEFT_KEY if category_ranks[local_id] <= candidate.key else _RIGHT_KEY
                )
    return best_candidate


@inline_function
def _is_last_channel_redundant(context: GrowthContext, sample: NodeSample) -> bool:
    """Return whether the last target channel gives the same splits as the first."""
    return sample.n_segments == 2


@_is_last_channel_redundant.register(MultiOutputCriterion)
def _is_last_channel_redundant_multi_output(context: GrowthContext, sample: NodeSample) -> bool:
    return False


@prepare_search.register(CategorySubsetSearch)
def _prepare_search_subset(
    search: CategorySubsetSearch, context: GrowthContext, sample: NodeSample, rows: Pointer
) -> None:
    _prepare_subset_search(context, sample)
    prepare_search(search.inner, context, sample, rows)


@find_best_threshold.register(CategorySubsetSearch)
def _find_best_threshold_subset(
    search: CategorySubsetSearch,
    context: GrowthContext,
    sample: NodeSample,
    feature: int,
    keys: Pointer,
    key_range: KeyRange,
) -> ThresholdCandidate:
    """Search the subsets of a categorical `feature`, and delegate others to the inner search.

    For a categorical feature, `keys` is overwritten with _LEFT_KEY, _RIGHT_KEY or MISSING.
    """
    if context.ranks.category_offsets[feature] < 0:
        return find_best_threshold(search.inner, context, sample, feature, keys, key_range)
    n_categories = _assign_local_ids(search, keys, sample.row_count)
    has_missing = key_range.low_or_missing == MISSING_KEY
    if n_categories <= MAX_EXHAUSTIVE_CATEGORIES:
        candidate = _search_all_subsets(context, sample, keys, n_categories, has_missing)
        _assign_category_sides(search, n_categories, candidate.key)
    else:
        candidate = _search_category_orders(context, sample, keys, n_categories, has_missing)
    _map_keys(search.sides, keys, sample.row_count, keys)
    return ThresholdCandidate(candidate.gain, _LEFT_KEY, candidate.missing_right, 1)


@inline_function
def write_category_subset(
    context: GrowthContext, tree: TreeWriter, node_id: int, left: NodeRows, right: NodeRows
) -> None:
    """If the split at `node_id` has its own subset of categories, write that subset to `tree`."""


@write_category_subset.register(CategorySubsetSearch)
def _write_category_subset_subset_search(
    context: GrowthContext, tree: TreeWriter, node_id: int, left: NodeRows, right: NodeRows
) -> None:
    """Write the category count, then `category << 1 | goes_right` in ascending order.

    A list that exceeds the tree's capacity is counted but not written.
    """
    search = context.search
    split = tree.nodes[node_id]
    n_categories = 0
    feature = split.test >> FEATURE_SHIFT
    if context.ranks.category_offsets[feature] < 0:
        return
    column = context.ranks.by_column + feature * context.ranks.column_stride
    rank_bytes = context.ranks.column_rank_bytes[feature]
    for i in range(left.row_count + right.row_count):
        row = left.rows[i] if i < left.row_count else right.rows[i - left.row_count]
        key = cast_pointer(column + row * rank_bytes, np.int32)[0] & make_rank_mask(rank_bytes)
        if key != MISSING_KEY and search.local_codes[key] == 0:
            search.sorter.items[n_categories] = key << 32 | (key - 1 << 1 | (i >= left.row_count))
            search.local_codes[key] = 1
            n_categories = n_categories + 1
    items = radix_sort_items(search.sorter, n_categories, make_rank_mask(rank_bytes) & MAX_KEY)
    data_offset = tree.used_counts[FIRST_WORD]
    tree.used_counts[FIRST_WORD] = data_offset + 1 + n_categories
    split.value, split.test = data_offset, split.test | CATEGORY_LIST_SPLIT
    for k in range(n_categories):
        search.local_codes[items[k] >> 32] = 0
    if data_offset + 1 + n_categories <= search.category_data_capacity:
        tree.category_data[data_offset] = n_categories
        for k in range(n_categories):
            tree.category_data[data_offset + 1 + k] = items[k] & 0xFFFFFFFF
