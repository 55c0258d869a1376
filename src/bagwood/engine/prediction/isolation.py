"""Compute anomaly scores from isolation trees, distributing chunks of rows among threads.

There are two methods, whose results are bit-identical. Scoring with bitsets is several times faster
where it applies. Fixed-depth traversal supports all trees and tables. Each method builds its own
layout of the trees on first use.
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from bagwood.data import Table
from bagwood.engine.tree.kernel_arguments import (
    allocate_aligned_array,
    to_kernel_matrix,
)
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.common.table_access import ZERO_SORT_KEY, CompressedMatrix, DenseMatrix
from bagwood.kernels.isolation.bitset_scorer import (
    BITSET_BYTES,
    BITSET_ROWS,
    BITSET_SPLIT,
    BITSET_TREE_DEPTH,
    FEATURE_LAYOUT,
    MAX_BITSET_SPLITS,
    N_PATHS,
    TREES_PER_BATCH,
    BitsetScorer,
    BitsetWorkspace,
    collect_splits,
    rank_splits,
    score_with_bitsets,
)
from bagwood.kernels.isolation.fixed_depth_scorer import (
    FixedDepthBlock,
    FixedDepthNodes,
    FixedDepthPlan,
    build_fixed_depth_plan,
    score_with_fixed_depth,
)
from bagwood.kernels.isolation.path_length import (
    convert_path_sums_to_scores,
    fill_average_path_lengths,
)
from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.parallel.threads import count_threads, make_slices, map_tasks

# Costs are in approximate nanoseconds.
_MIN_COST_FOR_THREADS = 2_500_000  # Below this, threads only add latency.
_MAX_TASK_COST = 20_000_000  # Bounds the time until Ctrl-C is handled.
_MIN_BLOCK_ELEMENTS = 2**13
_MAX_BLOCK_ELEMENTS = 2**20
_MIN_ROWS_FOR_BITSETS = 128
_BLOCK_ELEMENTS_PER_NODE = 16


class _FixedDepthMethod:
    """Sums path lengths with kernels/isolation/fixed_depth_scorer.py."""

    def __init__(self, trees: Trees) -> None:
        n_nodes = len(trees.arrays.nodes)
        n_features = len(trees.n_levels)
        traversal_nodes = FixedDepthNodes(
            np.empty(n_nodes, np.int64),
            np.empty(n_nodes, np.uint32),
            np.empty(2 * n_nodes, np.uint32),
        )
        plan = FixedDepthPlan(
            traversal_nodes,
            depths=np.empty(len(trees), np.intp),
            features=np.empty(min(n_features, n_nodes), np.intp),
            feature_offsets=np.zeros(1 + n_features, np.uint32),
        )
        n_used_features = build_fixed_depth_plan(trees.arrays, plan, np.empty(n_nodes + 2, np.int8))
        self._trees = trees
        self._plan = plan._replace(features=plan.features[:n_used_features])
        # Each block reads the whole forest. Large trees need many rows per block to amortize that,
        # and small trees are faster with a block that stays in cache.
        block_elements = min(
            max(_MIN_BLOCK_ELEMENTS, _BLOCK_ELEMENTS_PER_NODE * n_nodes // len(trees)),
            _MAX_BLOCK_ELEMENTS,
        )
        self._block_rows = VECTOR_LANES * max(
            1, block_elements // (1 + n_used_features) // VECTOR_LANES
        )
        self.row_cost = (
            1
            + n_used_features
            + int(plan.depths.sum())
            + len(trees) * trees.categories.n_categorical
        )

    def sum_path_lengths(
        self, matrix: DenseMatrix | CompressedMatrix, start_row: int, path_sums: NDArray[np.float64]
    ) -> None:
        """Set `path_sums[i]` to the sum of the path lengths of row `start_row + i`."""
        trees = self._trees
        group_size = 2 * (1 + len(self._plan.features)) * VECTOR_LANES
        n_groups = math.ceil(min(self._block_rows, len(path_sums)) / VECTOR_LANES)
        block = FixedDepthBlock(
            group_size,
            row_keys=np.empty(n_groups * group_size, np.int64),
            category_codes=np.empty(
                n_groups * trees.categories.n_categorical * VECTOR_LANES, np.int32
            ),
            path_sums=np.empty(n_groups * VECTOR_LANES),
            indices=np.empty(VECTOR_LANES, np.int32),
        )
        if isinstance(matrix, CompressedMatrix):
            block.row_keys.fill(ZERO_SORT_KEY)
        score_with_fixed_depth(
            matrix, trees.arrays, trees.categories, self._plan, block, start_row, path_sums
        )


class _BitsetMethod:
    """Sums path lengths with kernels/isolation/bitset_scorer.py."""

    def __init__(self, trees: Trees) -> None:
        n_trees = len(trees)
        n_features = len(trees.n_levels)
        n_splits = (len(trees.arrays.nodes) - n_trees) // 2
        self._scorer = BitsetScorer(
            splits=np.empty(n_splits + 1, BITSET_SPLIT),
            depth_ends=np.empty((n_trees, BITSET_TREE_DEPTH), np.intp),
            path_lengths=np.empty((n_trees, N_PATHS)),
            n_splits=np.zeros(n_features, np.intp),
            keys=np.empty(2 * n_splits, np.int64),
        )
        thresholds = np.empty(n_splits + 1)
        sort_keys = np.empty(n_splits, np.uint64)
        path_codes = np.empty(2 * N_PATHS + 2, np.intp)
        collect_splits(trees.arrays, self._scorer, thresholds, sort_keys, path_codes)
        # Several times faster than argsort, and nearly always gives a sorted order.
        sort_keys.sort()
        sorted_indices = sort_keys.view(np.int64) & MAX_BITSET_SPLITS - 1
        nearly_sorted = thresholds.take(sorted_indices)
        if (nearly_sorted[1:] < nearly_sorted[:-1]).any():
            sorted_indices = thresholds[:-1].argsort()
        rank_splits(self._scorer, thresholds, sorted_indices, np.empty(n_features, FEATURE_LAYOUT))
        self._n_bitsets, self._n_intervals = (
            1 + n_features + n_splits,
            self._scorer.n_splits.max() + 1,
        )
        self.row_cost = n_trees + 4 * n_features

    def sum_path_lengths(
        self, matrix: DenseMatrix | CompressedMatrix, start_row: int, path_sums: NDArray[np.float64]
    ) -> None:
        """Add the path lengths of row `start_row + i` to `path_sums[i]`."""
        path_vectors = TREES_PER_BATCH * BITSET_ROWS // BITSET_BYTES
        vector_counts = (
            self._n_bitsets,
            self._n_intervals,
            2 * N_PATHS,
            BITSET_TREE_DEPTH,
            path_vectors,
            1,
        )
        memory = allocate_aligned_array(sum(vector_counts) * VECTOR_LANES)
        buffers = []
        for vector_count in vector_counts:
            buffers.append(memory[: vector_count * VECTOR_LANES])
            memory = memory[vector_count * VECTOR_LANES :]
        workspace = BitsetWorkspace._make([*buffers, np.empty(VECTOR_LANES, np.int64)])
        workspace.interval_bitsets.fill(0)
        score_with_bitsets(matrix, self._scorer, workspace, start_row, path_sums)


class AnomalyScorer:
    """Computes the anomaly score 2 ** (-E[h] / c) from the trees of `grow_isolation_forest`."""

    def __init__(self, trees: Trees) -> None:
        self._trees = trees
        sample_sizes = trees.arrays.weights[trees.node_starts[:-1]].astype(np.intp)
        max_sample_size = int(sample_sizes.max())
        # Summed in tree order, as path lengths are, so that a row with the average path length
        # scores exactly 0.5.
        self._average_path_sum = compute_average_path_lengths(sample_sizes).cumsum()[-1]
        self._supports_bitsets = (
            max_sample_size <= N_PATHS
            and len(trees.arrays.orders) == 0
            and len(trees.arrays.nodes) <= 2 * MAX_BITSET_SPLITS
            # One feature's search costs about half of one tree's traversal.
            and len(trees.n_levels) <= 2 * len(trees)
        )

    @property
    def average_path_length(self) -> float:
        """The mean over the trees of c(sample_size)."""
        return float(self._average_path_sum) / len(self._trees)

    @functools.cached_property
    def _fixed_depth_method(self) -> _FixedDepthMethod:
        return _FixedDepthMethod(self._trees)

    @functools.cached_property
    def _bitset_method(self) -> _BitsetMethod:
        return _BitsetMethod(self._trees)

    def __call__(self, table: Table, n_jobs: int | None) -> NDArray[np.float64]:
        """Return the anomaly scores of `table`, with shape (n_rows,)."""
        matrix = to_kernel_matrix(table.values)
        scores = np.zeros(table.n_rows)
        use_bitsets = (
            self._supports_bitsets and len(scores) >= _MIN_ROWS_FOR_BITSETS and not table.is_sparse
        )
        method = self._bitset_method if use_bitsets else self._fixed_depth_method

        def score_chunk(rows: slice) -> None:
            method.sum_path_lengths(matrix, rows.start, scores[rows])
            convert_path_sums_to_scores(scores[rows], self._average_path_sum)

        total_cost = len(scores) * method.row_cost
        if total_cost < _MIN_COST_FOR_THREADS:
            score_chunk(slice(0, len(scores)))
        else:
            n_threads = count_threads(n_jobs)
            n_tasks = n_threads * math.ceil(total_cost / _MAX_TASK_COST / n_threads)
            map_tasks(
                score_chunk, make_slices(len(scores), math.ceil(len(scores) / n_tasks)), n_threads
            )
        return scores


def compute_average_path_lengths(row_counts: NDArray) -> NDArray[np.float64]:
    """Return the average path length c(n) for each n in `row_counts`."""
    path_lengths = row_counts.astype(np.float64)
    fill_average_path_lengths(path_lengths)
    return path_lengths
