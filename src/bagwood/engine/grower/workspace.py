"""Allocate one thread's workspaces for growing trees. The kernels rely on these buffer sizes.

`n_rows` is the most distinct rows in a tree, `n_segments` the number of target channels in a node's
sums, and `n_weighted_targets` the number of weighted-target arrays.
"""

import numpy as np

from bagwood.engine.tree.kernel_arguments import allocate_aligned_array
from bagwood.engine.tree.parameters import TreeParameters
from bagwood.kernels.common.sorting import RADIX_BITS, SortWorkspace
from bagwood.kernels.criteria.growth_context import (
    MAX_PAIRWISE_ROWS,
    PENDING_CART_NODE,
    SMALL_NODE,
    TARGET_CHANNEL,
    FeatureParallelWorkspace,
    GrowthWorkspace,
    QuantizedStatistics,
    SmallNodeQueue,
)
from bagwood.kernels.criteria.histogram import HISTOGRAM_CHUNK_ROWS, MAX_HISTOGRAM_COPY_ELEMENTS
from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.kernels.ranking.ranked_table import SparseRanks
from bagwood.kernels.splitter.feature_priority import MAX_PRIORITY_FEATURES
from bagwood.kernels.splitter.sparse import LINKED_ENTRY, NOT_IN_NODE, SparseWorkspace
from bagwood.kernels.splitter.threshold_search import DEFAULT_BINS

# Large enough for most batches to be full, and small enough to stay in the CPU cache.
_SMALL_NODE_QUEUE_ROWS = 2048


def make_sorter(n_items: int) -> SortWorkspace:
    """Return the buffers for sorting up to `n_items` items."""
    return SortWorkspace(
        allocate_aligned_array(3 * n_items, np.int64), allocate_aligned_array(2**RADIX_BITS)
    )


def compute_channel_stride(n_rows: int) -> int:
    """Return the stride between channels of `n_rows` weighted targets.

    It is an odd number of vectors, so that the channels map to different cache sets.
    """
    return (n_rows // VECTOR_LANES + 2 | 1) * VECTOR_LANES


def _allocate_statistics(
    n_rows: int, n_segments: int, n_weighted_targets: int
) -> QuantizedStatistics:
    weights = allocate_aligned_array(n_rows + 1)
    row_counts = allocate_aligned_array(n_rows + 1)
    weighted_targets = allocate_aligned_array(n_weighted_targets * compute_channel_stride(n_rows))
    return QuantizedStatistics(
        weights,
        row_counts,
        weighted_targets,
        allocate_aligned_array(n_segments, np.intp),
        allocate_aligned_array(n_rows, np.int64),
    )


def make_sparse_workspace(
    ranks: SparseRanks, n_rows: int, n_segments: int, n_weighted_targets: int
) -> SparseWorkspace:
    return SparseWorkspace(
        uses_linked_lists=np.zeros(1, np.bool_),
        row_to_local_index=np.full(ranks.n_rows, NOT_IN_NODE, np.int32),
        list_heads=np.zeros(ranks.n_features, np.int32),
        linked_entries=allocate_aligned_array(len(ranks.by_row.keys), LINKED_ENTRY),
        stored_features=allocate_aligned_array(ranks.n_features),
        local_indices=allocate_aligned_array(n_rows),
        keys=allocate_aligned_array(n_rows),
        statistics=_allocate_statistics(n_rows, n_segments, n_weighted_targets),
        sample_keys=allocate_aligned_array(n_rows),
    )


def make_feature_parallel_workspace(max_rows: int) -> FeatureParallelWorkspace:
    """Return the buffers for feature-parallel search of nodes with up to `max_rows` rows."""
    keys = allocate_aligned_array((max_rows + VECTOR_LANES) * VECTOR_LANES)
    return FeatureParallelWorkspace(
        max_rows, keys, allocate_aligned_array(0), np.arange(VECTOR_LANES, dtype=np.int32)
    )


def make_small_node_queue(max_rows: int, n_segments: int) -> SmallNodeQueue:
    """Return an empty queue for nodes with up to `max_rows` rows."""
    n_channels = TARGET_CHANNEL + min(n_segments, max_rows)
    batch_elements = max_rows * VECTOR_LANES
    list_stride = compute_channel_stride(_SMALL_NODE_QUEUE_ROWS)
    return SmallNodeQueue(
        max_rows=max_rows,
        row_capacity=_SMALL_NODE_QUEUE_ROWS,
        n_used=np.zeros(1, np.intp),
        rows=allocate_aligned_array(_SMALL_NODE_QUEUE_ROWS),
        sample_counts=allocate_aligned_array(_SMALL_NODE_QUEUE_ROWS),
        queued_nodes=allocate_aligned_array(_SMALL_NODE_QUEUE_ROWS, SMALL_NODE),
        size_lists=allocate_aligned_array((max_rows + 1) * list_stride),
        list_stride=list_stride,
        list_lengths=np.zeros(max_rows + 1, np.intp),
        lane_starts=allocate_aligned_array(VECTOR_LANES),
        lane_rows=allocate_aligned_array(batch_elements),
        lane_sample_counts=allocate_aligned_array(batch_elements),
        statistics=allocate_aligned_array(n_channels * batch_elements),
        nonzero_ranges=allocate_aligned_array(2 * n_channels),
        totals=allocate_aligned_array(n_channels * VECTOR_LANES),
        unquantized_values=allocate_aligned_array(batch_elements, np.float64),
        keys=allocate_aligned_array(batch_elements),
        best_keys=allocate_aligned_array(batch_elements),
        feature_priorities=allocate_aligned_array(MAX_PRIORITY_FEATURES * VECTOR_LANES),
        temporary_buffer=allocate_aligned_array(8 * VECTOR_LANES),
    )


def make_growth_workspace(
    parameters: TreeParameters,
    n_rows: int,
    n_features: int,
    n_segments: int,
    n_weighted_targets: int,
    max_splits: int,
) -> GrowthWorkspace:
    """Return the grower's main workspace. `max_splits` is 0 if the leaf count is unlimited."""
    random_splits = parameters.random_splits
    max_bins = parameters.max_bins
    n_channels = TARGET_CHANNEL + n_segments
    half_buffer_rows = n_rows + 2 * VECTOR_LANES
    n_thresholds = (
        VECTOR_LANES
        if random_splits
        else max(DEFAULT_BINS + 2 * VECTOR_LANES, MAX_PAIRWISE_ROWS * VECTOR_LANES)
    )
    n_sums = n_channels * n_thresholds
    if not random_splits and (max_bins is None or max_bins > DEFAULT_BINS):
        # Capacity for one bin per row with two classes. Nodes with more classes use fewer bins.
        n_sums = max(n_sums, (TARGET_CHANNEL + 2) * (n_rows + 2 * VECTOR_LANES))
        n_thresholds = n_sums // (TARGET_CHANNEL + 1)

    return GrowthWorkspace(
        rows=allocate_aligned_array(2 * half_buffer_rows),
        sample_counts=allocate_aligned_array(2 * half_buffer_rows),
        second_half_start=half_buffer_rows,
        keys=allocate_aligned_array(n_rows),
        best_keys=allocate_aligned_array(n_rows),
        window_keys=allocate_aligned_array(n_rows + 1),
        window_blocks=allocate_aligned_array(n_rows // VECTOR_LANES),
        statistics=_allocate_statistics(n_rows, n_segments, n_weighted_targets),
        window_statistics=_allocate_statistics(n_rows, n_segments, n_weighted_targets),
        unquantized_values=allocate_aligned_array(n_rows, np.float64),
        totals=allocate_aligned_array(n_channels, np.intp),
        scale=np.array([0.0, 1.0, 1.0]),
        sums=allocate_aligned_array(n_sums),
        n_sums=n_sums,
        missing_sums=allocate_aligned_array(n_channels * VECTOR_LANES),
        histogram=allocate_aligned_array(
            max(n_sums // 2, MAX_HISTOGRAM_COPY_ELEMENTS) + n_segments * VECTOR_LANES, np.int64
        ),
        bin_indices=allocate_aligned_array(HISTOGRAM_CHUNK_ROWS),
        gains=allocate_aligned_array(2 * n_thresholds, np.float32),
        features=allocate_aligned_array(n_features),
        feature_priorities=allocate_aligned_array(MAX_PRIORITY_FEATURES),
        lane_features=allocate_aligned_array(0),
        zeros=np.zeros(VECTOR_LANES, np.int32),
        stack=allocate_aligned_array(n_rows, PENDING_CART_NODE),
        top_decreases=allocate_aligned_array(max_splits, np.float64),
    )
