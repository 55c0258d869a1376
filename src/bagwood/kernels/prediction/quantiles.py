"""Quantiles of the training targets in a row's leaves, with equal weight for each tree.

A target is represented by its rank among the distinct targets. A leaf lists its ranks in ascending
order, each with its *cumulative fraction*: the part of the leaf's weight up to and including that
rank. Fractions are fixed-point integers out of FIXED_POINT_ONE, rounded up, so that sums are exact
and the histogram search and the bisection agree.
"""

import math
from typing import NamedTuple

import numpy as np

from bagwood.kernels.common.sorting import find_lower_bound
from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.jit.simd import bit_length, count_trailing_zeros

FIXED_POINT_ONE = 2**31
_BISECTION_PASSES = 16  # Approximate passes over the trees that bisection makes per quantile.


class LeafTargetLists(NamedTuple):
    """Each leaf's target `ranks` and their cumulative fractions (`shares`), in CSR layout."""

    starts: Array1D[np.int64]  # (n_nodes + 1,): the offset of each node's entries.
    ranks: Array1D[np.int32]
    shares: Array1D[np.uint32]


class QuantileWorkspace(NamedTuple):
    """One thread's buffers. The first three are all 0 between rows."""

    rank_fractions: Array1D[np.int64]  # (n_ranks,): the summed weight fraction of each rank.
    rank_bitset: Array1D[np.int64]  # One bit per rank, set if an entry has that rank.
    word_bitset: Array1D[np.int64]  # One bit per non-zero word of `rank_bitset`.
    entry_bounds: Array1D[np.int64]  # (n_trees, 2): the entry range of each of the row's leaves.


@kernel
def build_leaf_target_lists(
    leaf_ids: Array1D[np.int64],
    ranks: Array1D[np.int32],
    weights: Array1D[np.float64],
    weight_sums: Array1D[np.float64],
    lists: LeafTargetLists,
) -> int:
    """Fill `lists` with each leaf's targets, and return the number of entries.

    `leaf_ids`, `ranks` and `weights` have one element per (tree, row), with each tree's rows in
    order of rank. `weight_sums` is a workspace of the same length. `lists.starts` is (n_nodes + 1,)
    and must be zeros on entry.
    """
    n_rows = len(leaf_ids)
    n_nodes = len(lists.starts) - 1
    leaf_ids, ranks, weights, weight_sums, lists = to_pointers(
        (leaf_ids, ranks, weights, weight_sums, lists)
    )
    starts = lists.starts
    for row in range(n_rows):
        starts[leaf_ids[row]] += 1
    for node_id in range(n_nodes):
        starts[node_id + 1] += starts[node_id]
    for row in range(n_rows - 1, -1, -1):
        starts[leaf_ids[row]] = entry_index = starts[leaf_ids[row]] - 1
        lists.ranks[entry_index], weight_sums[entry_index] = ranks[row], weights[row]
    entry_count = 0
    for node_id in range(n_nodes):
        start_entry = entry_count
        leaf_weight = 0.0
        previous_rank = -1
        # Equal targets are merged into one entry.
        for entry_index in range(starts[node_id], starts[node_id + 1]):
            rank = to_int64(lists.ranks[entry_index])
            leaf_weight = leaf_weight + weight_sums[entry_index]
            entry_count = entry_count + (rank != previous_rank)
            previous_rank = rank
            lists.ranks[entry_count - 1] = rank
            weight_sums[entry_count - 1] = leaf_weight
        for entry_index in range(start_entry, entry_count):
            lists.shares[entry_index] = math.ceil(
                weight_sums[entry_index] / leaf_weight * FIXED_POINT_ONE
            )
        starts[node_id] = start_entry
    starts[n_nodes] = entry_count
    return entry_count


@inline_function
def _find_quantiles_by_histogram(
    lists: LeafTargetLists,
    workspace: QuantileWorkspace,
    n_trees: int,
    quantiles: Pointer,
    n_quantiles: int,
    quantile_ranks: Pointer,
) -> None:
    """Sum the fractions of all entries by rank, then scan the ranks in ascending order.

    The rank at which the sum reaches each of `quantiles` is written to `quantile_ranks`.
    """
    min_rank = FIXED_POINT_ONE
    max_rank = 0
    for tree in range(n_trees):
        previous_fraction = 0
        for entry_index in range(
            workspace.entry_bounds[2 * tree], workspace.entry_bounds[2 * tree + 1]
        ):
            rank = to_int64(lists.ranks[entry_index])
            cumulative_fraction = to_int64(lists.shares[entry_index])
            workspace.rank_fractions[rank] += cumulative_fraction - previous_fraction
            workspace.rank_bitset[rank >> 6] |= 1 << (rank & 63)
            workspace.word_bitset[rank >> 12] |= 1 << (rank >> 6 & 63)
            previous_fraction = cumulative_fraction
            min_rank = min(min_rank, rank)
            max_rank = max(max_rank, rank)
    fraction_sum = n_found = 0
    for summary_index in range(min_rank >> 12, (max_rank >> 12) + 1):
        word_bitset = workspace.word_bitset[summary_index]
        workspace.word_bitset[summary_index] = 0
        while word_bitset:
            word_index = summary_index << 6 | count_trailing_zeros(word_bitset)
            word_bitset = word_bitset & word_bitset - 1
            rank_bitset = workspace.rank_bitset[word_index]
            workspace.rank_bitset[word_index] = 0
            while rank_bitset:
                rank = word_index << 6 | count_trailing_zeros(rank_bitset)
                rank_bitset = rank_bitset & rank_bitset - 1
                fraction_sum = fraction_sum + workspace.rank_fractions[rank]
                workspace.rank_fractions[rank] = 0
                while n_found < n_quantiles and fraction_sum >= quantiles[n_found]:
                    quantile_ranks[n_found] = rank
                    n_found = n_found + 1


@inline_function
def _find_quantile_by_bisection(
    lists: LeafTargetLists, entry_bounds: Pointer, n_trees: int, quantile: int, low: int, high: int
) -> int:
    """Return the lowest rank in [low, high] whose summed cumulative fractions reach `quantile`."""
    while low < high:
        middle = low + high >> 1
        fraction_sum = 0
        for tree in range(n_trees):
            start = entry_bounds[2 * tree]
            stop = find_lower_bound(lists.ranks, start, entry_bounds[2 * tree + 1], middle + 1)
            fraction_sum += to_int64(lists.shares[stop - 1]) if stop > start else 0
        low, high = (low, middle) if fraction_sum >= quantile else (middle + 1, high)
    return low


@kernel
def find_quantiles(
    lists: LeafTargetLists,
    leaf_ids: Array2D[np.int64],
    quantiles: Array1D[np.int64],
    workspace: QuantileWorkspace,
    quantile_ranks: Array2D[np.int64],
) -> None:
    """For each row, find the target rank at which its cumulative fractions reach each quantile.

    - `leaf_ids`: (n_rows, n_trees), indices into `lists.starts`.
    - `quantiles`: (n_quantiles,), ascending, in the units of the fractions summed over all trees.
    - `quantile_ranks`: (n_rows, n_quantiles), the output.
    """
    (n_rows, n_trees) = leaf_ids.shape
    n_quantiles = len(quantiles)
    n_ranks = len(workspace.rank_fractions)
    lists, leaf_ids, quantiles, workspace, quantile_ranks = to_pointers(
        (lists, leaf_ids, quantiles, workspace, quantile_ranks)
    )
    for row in range(n_rows):
        n_entries = 0
        row_ranks = quantile_ranks + row * n_quantiles
        for tree in range(n_trees):
            leaf_id = leaf_ids[row * n_trees + tree]
            start = lists.starts[leaf_id]
            stop = lists.starts[leaf_id + 1]
            workspace.entry_bounds[2 * tree] = start
            workspace.entry_bounds[2 * tree + 1] = stop
            n_entries += stop - start
        if n_entries < _BISECTION_PASSES * n_trees * n_quantiles * bit_length(n_entries // n_trees):
            _find_quantiles_by_histogram(
                lists, workspace, n_trees, quantiles, n_quantiles, row_ranks
            )
            continue
        rank = 0
        for quantile_index in range(n_quantiles):
            row_ranks[quantile_index] = rank = _find_quantile_by_bisection(
                lists, workspace.entry_bounds, n_trees, quantiles[quantile_index], rank, n_ranks - 1
            )
