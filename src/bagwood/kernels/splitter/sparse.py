"""Search a sparse table in time proportional to its stored values, with a dense search's result.

A feature is searched on the node's rows that have a stored value in it, plus one aggregate row for
all the zeros of each class segment. Large nodes select those rows from the column. Small nodes scan
their own rows once and build a linked list of entries for each feature, which also shows which
features are all zero.

A row's *local index* is its index within the node.
"""

from typing import Annotated, NamedTuple

import numpy as np

from bagwood.kernels.criteria.direct_sums import replace_sample_rows
from bagwood.kernels.criteria.gain import has_weighted_target
from bagwood.kernels.criteria.growth_context import (
    TARGET_CHANNEL,
    WEIGHT_CHANNEL,
    AbsoluteError,
    GrowthContext,
    HistogramSearch,
    MultiOutputCriterion,
    NodeSample,
    QuantizedStatistics,
    Search,
    Split,
    ThresholdCandidate,
)
from bagwood.kernels.criteria.multi_output import get_channel_values, is_channel_used
from bagwood.kernels.jit.decorators import inline_function, to_int64
from bagwood.kernels.jit.gather_scatter import compress_store, gather
from bagwood.kernels.jit.pointer import Pointer
from bagwood.kernels.jit.signatures import Array1D
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    count_set_bits,
    count_true,
    load,
    make_lane_indices,
    store,
)
from bagwood.kernels.ranking.ranked_table import MAX_KEY, MISSING_KEY, KeyRange, SparseRanks
from bagwood.kernels.splitter.feature_search import (
    finalize_candidate,
    find_best_split,
    read_feature_keys,
    search_features_sequentially,
)
from bagwood.kernels.splitter.threshold_search import MIN_BINS, prepare_search, refine_threshold

# Up to this many features, they are drawn exactly as from a dense table. With more, small nodes
# would spend their time drawing all-zero features, so they draw from those with stored values.
MAX_FEATURES_DRAWN_AS_DENSE = 2**14
NOT_IN_NODE = -1
LINKED_ENTRY = np.dtype([(name, "i4") for name in ("place", "key", "next")], align=True)


class SparseWorkspace(NamedTuple):
    """One thread's buffers for searching a sparse table."""

    uses_linked_lists: Array1D[
        np.bool_
    ]  # One flag: whether this node's values are in `linked_entries`.
    # For each row of the table. NOT_IN_NODE, except while a node reads columns.
    row_to_local_index: Array1D[np.int32]
    list_heads: Array1D[np.int32]  # For each feature, its first index in `linked_entries`, or 0.
    linked_entries: Annotated[Array1D, LINKED_ENTRY]
    stored_features: Array1D[np.int32]  # The features that have a linked list.
    local_indices: Array1D[np.int32]  # The rows of one feature's stored values, ascending.
    keys: Array1D[np.int32]  # The keys of the same rows.
    statistics: QuantizedStatistics  # For those rows and the aggregate rows of zeros.
    sample_keys: Array1D[np.int32]  # The keys of the same rows.


@inline_function
def _link_entries_by_feature(ranks: SparseRanks, rows: Pointer, row_count: int) -> int:
    """Link the stored values of `rows` by feature, and return how many features have any."""
    sparse_workspace = ranks.workspace
    by_row = ranks.by_row
    n_linked = 0
    n_stored_features = 0
    for local_index in range(row_count - 1, -1, -1):
        for entry_index in range(
            by_row.starts[rows[local_index]], by_row.starts[rows[local_index] + 1]
        ):
            feature = by_row.indices[entry_index]
            n_linked = n_linked + 1
            link = sparse_workspace.linked_entries[n_linked]
            link.place, link.key, link.next = (
                local_index,
                by_row.keys[entry_index],
                sparse_workspace.list_heads[feature],
            )
            sparse_workspace.stored_features[n_stored_features] = feature
            n_stored_features += link.next == 0
            sparse_workspace.list_heads[feature] = n_linked
    return n_stored_features


@inline_function
def _collect_stored_values(ranks: SparseRanks, feature: int) -> int:
    """Copy the node's stored values of `feature` to the workspace, and return their count."""
    sparse_workspace = ranks.workspace
    column = ranks.by_column
    entry_count = 0
    if sparse_workspace.uses_linked_lists[0]:
        link_index = sparse_workspace.list_heads[feature]
        while link_index:
            link = sparse_workspace.linked_entries[link_index]
            sparse_workspace.local_indices[entry_count], sparse_workspace.keys[entry_count] = (
                link.place,
                link.key,
            )
            link_index = link.next
            entry_count = entry_count + 1
        return entry_count
    entry_index = column.starts[feature]
    end_entry = column.starts[feature + 1]
    while entry_index < end_entry:
        local_indices = gather(sparse_workspace.row_to_local_index, column.indices + entry_index, 4)
        is_in_node = (local_indices > NOT_IN_NODE) & (make_lane_indices() < end_entry - entry_index)
        compress_store(sparse_workspace.local_indices, entry_count, local_indices, is_in_node)
        compress_store(
            sparse_workspace.keys, entry_count, load(column.keys, entry_index), is_in_node
        )
        entry_index = entry_index + VECTOR_LANES
        entry_count = entry_count + count_true(is_in_node)
    return entry_count


@inline_function
def _expand_to_dense_keys(
    sparse_workspace: SparseWorkspace,
    entry_count: int,
    row_count: int,
    zero_key: int,
    keys: Pointer,
) -> None:
    """Fill `keys` for all `row_count` rows from the collected values, with `zero_key` elsewhere."""
    start_row = 0
    while start_row < row_count:
        store(keys, start_row, zero_key)
        start_row += VECTOR_LANES
    for i in range(entry_count):
        keys[sparse_workspace.local_indices[i]] = sparse_workspace.keys[i]
    store(keys, row_count, keys[row_count - 1])


@inline_function
def _aggregate_zero_rows(
    context: GrowthContext, node_sample: NodeSample, entry_count: int, zero_key: int, keys: Pointer
) -> int:
    """Fill `keys` and the sparse workspace's statistics, and return the number of rows written.

    The rows are the `entry_count` collected values, and one for the zeros of each class segment
    that has any.
    """
    sparse_workspace = context.ranks.workspace
    node_statistics = node_sample.statistics
    totals = context.workspace.totals
    sample_statistics = sparse_workspace.statistics
    entry_index = 0
    sample_row_count = 0
    for segment in range(node_sample.n_segments):
        sample_statistics.segment_starts[segment], segment_end = (
            sample_row_count,
            node_statistics.segment_starts[segment + 1],
        )
        zeros_weight = totals[
            WEIGHT_CHANNEL if has_weighted_target(context.criterion) else TARGET_CHANNEL + segment
        ]
        zeros_weighted_target = totals[TARGET_CHANNEL]
        n_zeros = segment_end - node_statistics.segment_starts[segment]
        while (
            entry_index < entry_count and sparse_workspace.local_indices[entry_index] < segment_end
        ):
            keys[sample_row_count] = sparse_workspace.keys[entry_index]
            sample_statistics.count[sample_row_count] = 1
            sample_statistics.weight[sample_row_count] = node_statistics.weight[
                sparse_workspace.local_indices[entry_index]
            ]
            if has_weighted_target(context.criterion):
                sample_statistics.weighted_target[sample_row_count] = (
                    node_statistics.weighted_target[sparse_workspace.local_indices[entry_index]]
                )
                zeros_weighted_target -= sample_statistics.weighted_target[sample_row_count]
            zeros_weight = zeros_weight - sample_statistics.weight[sample_row_count]
            n_zeros = n_zeros - 1
            entry_index = entry_index + 1
            sample_row_count = sample_row_count + 1
        keys[sample_row_count] = zero_key
        sample_statistics.count[sample_row_count] = n_zeros
        sample_statistics.weight[sample_row_count] = zeros_weight
        sample_statistics.weighted_target[sample_row_count] = zeros_weighted_target
        sample_row_count += n_zeros > 0
    sample_statistics.segment_starts[node_sample.n_segments] = sample_row_count
    store(sample_statistics.weight, sample_row_count, 0)
    store(sample_statistics.count, sample_row_count, 0)
    store(sample_statistics.weighted_target, sample_row_count, 0)
    return sample_row_count


@_aggregate_zero_rows.register(MultiOutputCriterion)
def _aggregate_zero_rows_multi_output(
    context: GrowthContext, node_sample: NodeSample, entry_count: int, zero_key: int, keys: Pointer
) -> int:
    sparse_workspace = context.ranks.workspace
    sample_row_count = entry_count + (entry_count < node_sample.row_count)
    for i in range(entry_count):
        keys[i] = sparse_workspace.keys[i]
    keys[entry_count] = zero_key
    for channel in range(TARGET_CHANNEL + node_sample.n_segments):
        node_statistics = get_channel_values(context, node_sample.statistics, channel)
        sample_statistics = get_channel_values(context, sparse_workspace.statistics, channel)
        zeros_sum = context.workspace.totals[channel]
        for i in range(entry_count * is_channel_used(context, channel)):
            sample_statistics[i] = node_statistics[sparse_workspace.local_indices[i]]
            zeros_sum -= sample_statistics[i]
        sample_statistics[entry_count] = zeros_sum
        store(sample_statistics, sample_row_count, 0)
    return sample_row_count


@inline_function
def _depends_on_row_count(search: Search, key_range: KeyRange) -> bool:
    """Return whether the number of rows determines which thresholds `search` tries."""
    return False


@_depends_on_row_count.register(HistogramSearch)
def _depends_on_row_count_histogram(search: HistogramSearch, key_range: KeyRange) -> bool:
    return 0 < min(search.max_bins, MIN_BINS) <= key_range.high - key_range.low


@inline_function
def _build_feature_sample(
    context: GrowthContext,
    node_sample: NodeSample,
    rows: Pointer,
    entry_count: int,
    zero_key: int,
    key_range: KeyRange,
    keys: Pointer,
) -> NodeSample:
    """Return the prepared sample for searching the collected feature, and fill its `keys`."""
    sample_row_count = _aggregate_zero_rows(context, node_sample, entry_count, zero_key, keys)
    store(keys, sample_row_count, keys[sample_row_count - 1])
    n_hidden = (node_sample.row_count - sample_row_count) * _depends_on_row_count(
        context.search, key_range
    )
    sample = replace_sample_rows(
        node_sample, sample_row_count, context.ranks.workspace.statistics, n_hidden, zero_key
    )
    prepare_search(context.search, context, sample, rows)
    return sample


@_build_feature_sample.register(AbsoluteError)
def _build_feature_sample_absolute_error(
    context: GrowthContext,
    node_sample: NodeSample,
    rows: Pointer,
    entry_count: int,
    zero_key: int,
    key_range: KeyRange,
    keys: Pointer,
) -> NodeSample:
    """Return the whole node with dense `keys`, because a median needs every row."""
    _expand_to_dense_keys(
        context.ranks.workspace, entry_count, node_sample.row_count, zero_key, keys
    )
    return node_sample


@read_feature_keys.register(SparseRanks)
def _read_feature_keys_sparse(
    context: GrowthContext, node_sample: NodeSample, rows: Pointer, feature: int, keys: Pointer
) -> tuple[NodeSample, KeyRange]:
    entry_count = _collect_stored_values(context.ranks, feature)
    if entry_count == 0:
        return node_sample, KeyRange(np.int32(1), np.int32(1), np.int32(1))
    zero_key = to_int64(context.ranks.zero_keys[feature])
    low_key, high_key = (
        (zero_key, zero_key) if entry_count < node_sample.row_count else (MAX_KEY, MISSING_KEY)
    )
    min_key = low_key
    for i in range(entry_count):
        key = context.ranks.workspace.keys[i]
        low_key = min(low_key, key if key else MAX_KEY)
        high_key = max(high_key, key)
        min_key = min(min_key, key)
    key_range = KeyRange(np.int32(low_key), np.int32(high_key), np.int32(min_key))
    return _build_feature_sample(
        context, node_sample, rows, entry_count, zero_key, key_range, keys
    ), key_range


@finalize_candidate.register(SparseRanks)
def _finalize_candidate_sparse(
    context: GrowthContext,
    node_sample: NodeSample,
    rows: Pointer,
    feature: int,
    keys: Pointer,
    key_range: KeyRange,
    candidate: ThresholdCandidate,
) -> ThresholdCandidate:
    sparse_workspace = context.ranks.workspace
    entry_count = _collect_stored_values(context.ranks, feature)
    zero_key = to_int64(context.ranks.zero_keys[feature])
    sample = _build_feature_sample(
        context, node_sample, rows, entry_count, zero_key, key_range, sparse_workspace.sample_keys
    )
    # An exact search may have re-ranked `keys`, so convert the threshold back to a table key.
    key = MISSING_KEY
    for i in range(sample.row_count):
        key = max(key, sparse_workspace.sample_keys[i] if keys[i] <= candidate.key else MISSING_KEY)
    candidate = ThresholdCandidate(
        candidate.gain,
        key if candidate.bin_width == 1 else candidate.key,
        candidate.missing_right,
        candidate.bin_width,
    )
    _expand_to_dense_keys(sparse_workspace, entry_count, node_sample.row_count, zero_key, keys)
    return refine_threshold(
        context.search, context, sample, sparse_workspace.sample_keys, key_range, candidate
    )


@find_best_split.register(SparseRanks)
def _find_best_split_sparse(
    context: GrowthContext, node_sample: NodeSample, rows: Pointer, constant_features: int
) -> Split:
    """Search the node, reading by rows or by columns, whichever has the lower estimated cost."""
    ranks = context.ranks
    sparse_workspace = context.ranks.workspace
    n_stored_features = 0
    features = context.workspace.features
    n_features = ranks.n_features
    known_constant_features = constant_features
    n_table_entries = ranks.by_row.starts[ranks.n_rows] + 1.0
    n_node_entries = n_table_entries * node_sample.row_count / ranks.n_rows
    n_candidate_features = n_features - (
        count_set_bits(constant_features)
        if context.limits.use_priority_order
        else constant_features
    )
    n_column_reads = min(
        n_candidate_features, context.limits.max_features * (1 + n_features / n_node_entries)
    )
    link_cost = 4 if context.limits.max_features == n_features else 2  # Measured.
    sparse_workspace.uses_linked_lists[0] = link_cost * n_node_entries < n_column_reads * (
        n_table_entries / n_features + 4
    )
    tries_all_features = (
        context.limits.max_features == n_features and not context.limits.use_priority_order
    )
    draws_from_stored = n_features > MAX_FEATURES_DRAWN_AS_DENSE or tries_all_features
    if sparse_workspace.uses_linked_lists[0]:
        n_stored_features = _link_entries_by_feature(ranks, rows, node_sample.row_count)
        if draws_from_stored:
            features = sparse_workspace.stored_features
            n_features = n_stored_features
            known_constant_features = 0
    else:
        for local_index in range(node_sample.row_count):
            sparse_workspace.row_to_local_index[rows[local_index]] = local_index
    split = search_features_sequentially(
        context, node_sample, rows, features, n_features, known_constant_features
    )
    for k in range(n_stored_features):
        sparse_workspace.list_heads[sparse_workspace.stored_features[k]] = 0
    for local_index in range(0 if sparse_workspace.uses_linked_lists[0] else node_sample.row_count):
        sparse_workspace.row_to_local_index[rows[local_index]] = NOT_IN_NODE
    if sparse_workspace.uses_linked_lists[0] and draws_from_stored:
        return Split(
            split.feature, split.threshold, split.keys, split.has_missing, constant_features
        )
    return split
