"""Find the best threshold of one feature: among histogram bins, among all keys, or at random.

A key is a value's rank, or its category's rank in the tree's order. A threshold is a key, and rows
with keys up to it go left. A window is a range of keys that is searched on a reduced sample, in
which the rows below the range are aggregated.
"""

import numpy as np

from bagwood.kernels.common.rng import hash_counter_vector
from bagwood.kernels.common.sorting import radix_sort_items
from bagwood.kernels.criteria.direct_sums import (
    accumulate_left_sums_pairwise,
    accumulate_left_sums_single,
    aggregate_outside_window,
    sum_in_key_range,
)
from bagwood.kernels.criteria.growth_context import (
    COUNT_CHANNEL,
    MAX_PAIRWISE_ROWS,
    NO_GAIN,
    TARGET_CHANNEL,
    GrowthContext,
    HistogramSearch,
    NodeSample,
    RandomSearch,
    Search,
    ThresholdCandidate,
)
from bagwood.kernels.criteria.histogram import (
    BinLayout,
    accumulate_histogram_channel,
    accumulate_histogram_sums,
    prepare_histogram_terms,
)
from bagwood.kernels.criteria.threshold_scoring import (
    find_first_valid_left_child,
    find_threshold_with_gain,
    score_thresholds,
)
from bagwood.kernels.jit.decorators import inline_function, noinline_function, to_int64
from bagwood.kernels.jit.pointer import Pointer, cast_pointer
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    bit_length,
    convert_lanes,
    count_vectors,
    make_lane_indices,
    maximum,
    minimum,
    reduce_max,
    splat,
    store,
    to_vector_pointer,
    where,
)
from bagwood.kernels.ranking.ranked_table import MISSING_KEY, KeyRange

MIN_BINS = 64
DEFAULT_BINS = 256  # The workspace has capacity for this many, for any number of classes.
# A node of over this many times min_samples_leaf rows is first searched without that limit.
_UNCOUNTED_SCAN_RATIO = 64
_MAX_KEYS_PER_ROW = 8  # In a wider key range, the exact search first ranks keys within the node.


@inline_function
def make_empty_candidate(key: int) -> ThresholdCandidate:
    """Return a candidate at `key` with NO_GAIN, which any valid threshold outranks."""
    return ThresholdCandidate(np.float32(NO_GAIN), key, False, 1)


@inline_function
def _compute_bin_capacity(context: GrowthContext, sample: NodeSample) -> int:
    """Return how many bins the workspace's sums can store for the channels of `sample`."""
    return context.workspace.n_sums // (TARGET_CHANNEL + sample.n_segments) - 2 * VECTOR_LANES


@inline_function
def _make_bin_layout(key_range: KeyRange, shift: int, isolate_extremes: bool) -> BinLayout:
    """Return bins of 2**shift keys that cover `key_range`. Missing values get the first bin.

    With `isolate_extremes`, the lowest and highest keys get their own bins too. With many classes,
    the best threshold of an uninformative feature often splits off one row, which does less harm
    than halving the node. The lowest key gets no bin of its own if values are missing.
    """
    origin = to_int64(key_range.low)
    top_key = key_range.high - isolate_extremes
    if key_range.low_or_missing == MISSING_KEY or isolate_extremes:
        origin -= (1 << shift) - (key_range.low_or_missing != MISSING_KEY)
    return BinLayout(
        origin,
        shift,
        count_vectors(((key_range.high - origin) >> shift) + 1 + isolate_extremes),
        top_key,
    )


@inline_function
def _compute_bin_edges(bin_layout: BinLayout, bin_indices: Vector) -> Vector:
    """Return the highest key that each bin in `bin_indices` can contain."""
    edges = bin_layout.origin - 1 + (bin_indices + 1 << bin_layout.shift)
    bin_width = 1 << bin_layout.shift
    return where(
        edges - bin_width > bin_layout.overflow_key,
        bin_layout.overflow_key + 1,
        minimum(edges, bin_layout.overflow_key),
    )


@inline_function
def _scan_with_leaf_limit(
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    key_range: KeyRange,
    n_bins: int,
    min_samples_leaf: int,
) -> ThresholdCandidate:
    """Return the best candidate with at least `min_samples_leaf` rows in each child.

    A small sample tries each of its keys, and a larger one the edges of at most `n_bins` bins.
    """
    workspace = context.workspace
    has_missing = key_range.low_or_missing == MISSING_KEY
    thresholds = keys
    shift = 0
    if sample.row_count + sample.n_hidden <= MAX_PAIRWISE_ROWS:
        n_vectors = count_vectors(sample.row_count)
        accumulate_left_sums_pairwise(
            context,
            sample,
            keys,
            to_vector_pointer(keys),
            n_vectors,
            to_vector_pointer(workspace.sums),
        )
    elif key_range.high - key_range.low == 1 and not has_missing:
        # Two adjacent keys, as in a one-hot column. No row is above a window this narrow, so there
        # is one threshold.
        thresholds = cast_pointer(workspace.histogram, np.int32)
        n_vectors = 1
        store(thresholds, 0, key_range.low)
        accumulate_left_sums_single(
            context, sample, keys, key_range.low, to_vector_pointer(workspace.sums)
        )
    else:
        shift = max(bit_length(key_range.high - key_range.low) - bit_length(n_bins), 0)
        shift += (key_range.high - key_range.low) >> shift >= n_bins
        bin_layout = _make_bin_layout(key_range, shift, sample.n_segments > 2 and shift > 0)
        n_vectors = bin_layout.n_blocks
        accumulate_histogram_sums(context.criterion, context, sample, keys, bin_layout)
        if min_samples_leaf > 1:
            accumulate_histogram_channel(
                context, sample, keys, bin_layout, COUNT_CHANNEL, sample.statistics.count
            )
        thresholds = cast_pointer(workspace.histogram, np.int32)
        start = 0
        while start < n_vectors * VECTOR_LANES:
            store(thresholds, start, _compute_bin_edges(bin_layout, make_lane_indices() + start))
            start += VECTOR_LANES
    if has_missing:
        accumulate_left_sums_single(
            context, sample, keys, MISSING_KEY, to_vector_pointer(workspace.missing_sums)
        )
    best_gain = reduce_max(
        score_thresholds(context, sample, n_vectors, has_missing, min_samples_leaf)
    )
    if best_gain < 0:
        if shift == 0:
            return make_empty_candidate(0)
        # The leaf size limits reject every bin edge, but may allow a threshold inside one bin.
        return ThresholdCandidate(
            best_gain,
            to_int64(
                thresholds[
                    find_first_valid_left_child(context, sample, n_vectors, min_samples_leaf)
                ]
            ),
            False,
            1 << shift,
        )
    key, missing_right = find_threshold_with_gain(
        context, to_vector_pointer(thresholds), n_vectors, has_missing, splat(best_gain, np.float32)
    )
    return ThresholdCandidate(best_gain, key, missing_right, 1 << shift)


@inline_function
def _scan_thresholds(
    context: GrowthContext, sample: NodeSample, keys: Pointer, key_range: KeyRange, n_bins: int
) -> ThresholdCandidate:
    """Return the best candidate, enforcing `min_samples_leaf` during the scan only if necessary."""
    # Counting rows needs a second histogram, and the best threshold of a large node rarely violates
    # the limit.
    min_samples_leaf = context.limits.min_samples_leaf
    enforced_limit = (
        1 if sample.row_count > _UNCOUNTED_SCAN_RATIO * min_samples_leaf else min_samples_leaf
    )
    while True:
        candidate = _scan_with_leaf_limit(context, sample, keys, key_range, n_bins, enforced_limit)
        if enforced_limit == min_samples_leaf:
            return candidate
        lowest_left_key = MISSING_KEY + candidate.missing_right
        n_left = sum_in_key_range(
            sample.statistics.count, keys, 0, sample.row_count, lowest_left_key, candidate.key
        )
        if (
            candidate.gain >= 0
            and min(n_left, context.workspace.totals[COUNT_CHANNEL] - n_left) >= min_samples_leaf
        ):
            return candidate
        enforced_limit = min_samples_leaf


@noinline_function
def _scan_window(
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    key_range: KeyRange,
    low_key: int,
    high_key: int,
    n_bins: int,
) -> ThresholdCandidate:
    """Return the best candidate among the thresholds from `low_key - 1` to `high_key`."""
    window_sample = aggregate_outside_window(
        context, sample, keys, low_key, high_key, key_range.low_or_missing == MISSING_KEY
    )
    if window_sample.row_count + window_sample.n_hidden > MAX_PAIRWISE_ROWS:
        prepare_histogram_terms(context.criterion, window_sample)
    window_range = KeyRange(
        np.int32(max(low_key - 1, key_range.low)), np.int32(high_key), key_range.low_or_missing
    )
    return _scan_thresholds(
        context, window_sample, context.workspace.window_keys, window_range, n_bins
    )


@inline_function
def find_best_threshold(
    search: Search,
    context: GrowthContext,
    sample: NodeSample,
    feature: int,
    keys: Pointer,
    key_range: KeyRange,
) -> ThresholdCandidate:
    """Return the best candidate that `search` finds in `feature`, which must not be constant."""
    raise NotImplementedError


@inline_function
def refine_threshold(
    search: Search,
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    key_range: KeyRange,
    candidate: ThresholdCandidate,
) -> ThresholdCandidate:
    """Return `candidate`, or a better threshold inside the histogram bins next to it."""
    return candidate


@refine_threshold.register(HistogramSearch)
def _refine_threshold_histogram(
    search: Search,
    context: GrowthContext,
    sample: NodeSample,
    keys: Pointer,
    key_range: KeyRange,
    candidate: ThresholdCandidate,
) -> ThresholdCandidate:
    """Search the two bins around the threshold with finer bins, until a bin is a single key."""
    window_candidate = candidate
    while (
        window_candidate.bin_width > 1
        and window_candidate.key - window_candidate.bin_width < key_range.high
    ):
        low_key = max(window_candidate.key - window_candidate.bin_width + 1, key_range.low)
        high_key = min(window_candidate.key + window_candidate.bin_width, key_range.high)
        window_candidate = _scan_window(
            context, sample, keys, key_range, low_key, high_key, MIN_BINS
        )
        if window_candidate.gain > candidate.gain:
            candidate = window_candidate
    return ThresholdCandidate(candidate.gain, candidate.key, candidate.missing_right, 1)


@inline_function
def _rank_keys_in_node(search: HistogramSearch, keys: Pointer, row_count: int, max_key: int) -> int:
    """Replace `keys` with their dense ranks within the node, and return the highest rank."""
    for i in range(row_count):
        search.sorter.items[i] = keys[i] << 32 | i
    items = radix_sort_items(search.sorter, row_count, max_key)
    rank = previous_key = MISSING_KEY
    for i in range(row_count):
        rank += items[i] >> 32 != previous_key
        keys[items[i] & 0xFFFFFFFF], previous_key = rank, items[i] >> 32
    store(keys, row_count, keys[row_count - 1])
    return rank


@inline_function
def _scan_windows(
    context: GrowthContext, sample: NodeSample, keys: Pointer, key_range: KeyRange, n_bins: int
) -> ThresholdCandidate:
    """Try every key of a range wider than `n_bins`, in consecutive windows, and return the best."""
    best_candidate = make_empty_candidate(0)
    low_key = to_int64(key_range.low)
    while low_key <= key_range.high:
        high_key = min(low_key + n_bins - 2, key_range.high)
        candidate = _scan_window(context, sample, keys, key_range, low_key, high_key, n_bins)
        if candidate.gain > best_candidate.gain:
            best_candidate = candidate
        low_key += n_bins - 1
    return best_candidate


@find_best_threshold.register(HistogramSearch)
def _find_best_threshold_histogram(
    search: HistogramSearch,
    context: GrowthContext,
    sample: NodeSample,
    feature: int,
    keys: Pointer,
    key_range: KeyRange,
) -> ThresholdCandidate:
    """Search a histogram of at most `max_bins` bins, or every key if `max_bins` is 0."""
    if search.max_bins:
        n_bins = min(search.max_bins, max(MIN_BINS, sample.row_count + sample.n_hidden >> 1))
        if n_bins > DEFAULT_BINS:
            n_bins = min(n_bins, _compute_bin_capacity(context, sample))
    else:
        n_bins = _compute_bin_capacity(context, sample)
        if sample.row_count > MAX_PAIRWISE_ROWS:
            if key_range.high - key_range.low > _MAX_KEYS_PER_ROW * sample.row_count:
                max_rank = _rank_keys_in_node(search, keys, sample.row_count, key_range.high)
                key_range = KeyRange(
                    np.int32(1), np.int32(max_rank), min(key_range.low_or_missing, np.int32(1))
                )
            if key_range.high - key_range.low >= n_bins:
                return _scan_windows(context, sample, keys, key_range, n_bins)
    candidate = _scan_thresholds(context, sample, keys, key_range, n_bins)
    # The rest of its bin dilutes a signal in a tail, so refine before comparing features.
    is_in_tail = (
        candidate.key < key_range.low + 2 * candidate.bin_width
        or candidate.key + 2 * candidate.bin_width >= key_range.high
    )
    if is_in_tail or candidate.gain < 0:
        return refine_threshold(search, context, sample, keys, key_range, candidate)
    return candidate


@inline_function
def draw_random_thresholds(
    seed: np.uint64 | Vector, features: Vector, key_range: KeyRange
) -> Vector:
    """Return a random key for each of `features`, from its lowest to below its highest."""
    random_fraction = (
        convert_lanes(hash_counter_vector(~seed, features) >> 9, np.float32) * 2.0**-23
    )
    range_width = convert_lanes(
        maximum(splat(0, np.int32), key_range.high - key_range.low), np.float32
    )
    return key_range.low + convert_lanes(random_fraction * range_width, np.int32)


@inline_function
def select_lane_thresholds(
    search: Search,
    seed: np.uint64 | Vector,
    features: Vector,
    key_range: KeyRange,
    keys: Pointer,
    row_count: int,
) -> tuple[Pointer, int]:
    """Return the threshold vectors to try and their count. `keys` has one vector for each row."""
    return to_vector_pointer(keys), row_count


@select_lane_thresholds.register(RandomSearch)
def _select_lane_thresholds_random(
    search: RandomSearch,
    seed: np.uint64,
    features: Vector,
    key_range: KeyRange,
    keys: Pointer,
    row_count: int,
) -> tuple[Pointer, int]:
    store(search.thresholds, 0, draw_random_thresholds(seed, features, key_range))
    return to_vector_pointer(search.thresholds), 1


@find_best_threshold.register(RandomSearch)
def _find_best_threshold_random(
    search: RandomSearch,
    context: GrowthContext,
    sample: NodeSample,
    feature: int,
    keys: Pointer,
    key_range: KeyRange,
) -> ThresholdCandidate:
    """Score one random threshold."""
    workspace = context.workspace
    has_missing = key_range.low_or_missing == MISSING_KEY
    store(
        search.thresholds,
        0,
        draw_random_thresholds(sample.seed, splat(feature, np.int32), key_range),
    )
    accumulate_left_sums_single(
        context, sample, keys, search.thresholds[0], to_vector_pointer(workspace.sums)
    )
    if has_missing:
        accumulate_left_sums_single(
            context, sample, keys, MISSING_KEY, to_vector_pointer(workspace.missing_sums)
        )
    gains = score_thresholds(context, sample, 1, has_missing, context.limits.min_samples_leaf)
    key, missing_right = find_threshold_with_gain(
        context, to_vector_pointer(search.thresholds), 1, has_missing, gains
    )
    return ThresholdCandidate(reduce_max(gains), key, missing_right, 1)


@inline_function
def prepare_search(
    search: Search, context: GrowthContext, sample: NodeSample, rows: Pointer
) -> None:
    """Do the setup for `find_best_threshold` that all features of a node share."""
    if sample.row_count + sample.n_hidden > MAX_PAIRWISE_ROWS:
        prepare_histogram_terms(context.criterion, sample)


@prepare_search.register(RandomSearch)
def _prepare_search_random(
    search: RandomSearch, context: GrowthContext, sample: NodeSample, rows: Pointer
) -> None:
    """Do nothing: a random threshold needs no histogram."""
