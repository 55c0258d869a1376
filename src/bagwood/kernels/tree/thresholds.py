"""Finalize grown trees: give each split its threshold, in feature values, and its weight.

The grower stores a split's *nearest rows*, the closest row on each side of the threshold, as two
int32 in the node's `value`. Reading their feature values in one later pass overlaps the cache
misses, and the grower needs no list of each column's values.
"""

from typing import Any, NamedTuple

import numpy as np

from bagwood.kernels.common.table_access import CompressedMatrix, DenseMatrix, read_value
from bagwood.kernels.jit.decorators import inline_function, kernel
from bagwood.kernels.jit.pointer import Pointer, cast_pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D
from bagwood.kernels.tree.layout import (
    CATEGORY_LIST_SPLIT,
    CATEGORY_RANK_SPLIT,
    FEATURE_SHIFT,
    FIRST_NODE,
    INEXACT_IN_FLOAT32,
    INSEPARABLE_IN_FLOAT32,
    N_STARTS,
    TreeArrays,
)

NO_ROW = -1

_RELATIVE_ROUNDING_MARGIN = 2.0**-50


@inline_function
def set_node_threshold(node: Any, low: float, high: float, fraction: float) -> None:
    """Set the threshold of `node` at `fraction` of the way from `low` to `high`, and its flags.

    The threshold is in [low, high), even if they are adjacent floats or `high - low` overflows.
    """
    threshold = low * (1 - fraction) + high * fraction
    is_inexact_in_float32 = (np.float32(low) != low) | (np.float32(high) != high)
    # Offset the rounding error: 0.2 between 0.1 and 0.3 must go to the same child as 2 between 1
    # and 3.
    threshold += is_inexact_in_float32 * max(abs(low), abs(high)) * _RELATIVE_ROUNDING_MARGIN
    node.value = threshold = threshold if low <= threshold < high else low
    node.test |= is_inexact_in_float32 * (
        INEXACT_IN_FLOAT32 + (np.float32(threshold) == np.float32(high)) * INSEPARABLE_IN_FLOAT32
    )


class ThresholdWorkspace(NamedTuple):
    """Buffers for a batch of a few hundred splits."""

    split_node_ids: Array1D[np.int64]
    values: Array1D[np.float64]  # (capacity, 2): the feature values of the nearest rows.


@inline_function
def _read_nearest_values(
    nodes: Pointer,
    matrix: DenseMatrix | CompressedMatrix,
    row_order: Pointer,
    workspace: ThresholdWorkspace,
    n_splits: int,
) -> None:
    """Read the feature values of the nearest rows of `n_splits` splits into `workspace`.

    The loop does nothing else, so that many cache misses overlap.
    """
    for split_index in range(n_splits):
        node = nodes + workspace.split_node_ids[split_index]
        feature = node[0].test >> FEATURE_SHIFT
        nearest_rows = cast_pointer(node, np.int32)
        if not node[0].test & CATEGORY_LIST_SPLIT:
            workspace.values[2 * split_index] = read_value(
                matrix, row_order[max(nearest_rows[0], 0)], feature
            )
            workspace.values[2 * split_index + 1] = read_value(
                matrix, row_order[max(nearest_rows[1], 0)], feature
            )


@inline_function
def _finalize_split(
    node: Pointer,
    nearest_values: Pointer,
    first_slot: Pointer,
    category_ranks: Pointer,
    fraction: float,
) -> None:
    """Replace the nearest rows in `node` with a threshold, and flag a categorical split."""
    split = node[0]
    nearest_rows = cast_pointer(node, np.int32)
    low = nearest_values[0]
    high = nearest_values[1]
    slot = first_slot[split.test >> FEATURE_SHIFT]
    split.test |= CATEGORY_RANK_SPLIT * (slot >= 0)
    if min(nearest_rows[0], nearest_rows[1]) == NO_ROW:  # Missing against non-missing values.
        split.value = -np.inf if nearest_rows[0] == NO_ROW else np.inf
        return
    if slot >= 0:
        low = np.float64(category_ranks[slot + 1 + int(low)])
        high = np.float64(category_ranks[slot + 1 + int(high)])
    set_node_threshold(split, low, high, fraction)


@kernel
def set_thresholds(
    forest: TreeArrays,
    matrix: DenseMatrix | CompressedMatrix,
    row_order: Array1D[np.int32],
    first_slot: Array1D[np.int32],
    category_ranks: Array2D[np.int32],
    random_splits: bool,
    workspace: ThresholdWorkspace,
) -> None:
    """Set each threshold midway between its nearest rows, and each split's weight.

    If `random_splits`, a split's weight on entry is the random fraction to use instead of 0.5. On a
    categorical column, the threshold is a category rank in the tree's order.

    - `row_order`: (n_rows,), maps the grower's row indices to rows of `matrix`.
    - `first_slot`: the offset of each feature in a row of `category_ranks`, or -1 if it is numeric.
    - `category_ranks`: (n_trees, n_slots).
    """
    (n_trees, n_slots) = category_ranks.shape
    capacity = len(workspace.split_node_ids)
    forest, matrix, row_order, first_slot, category_ranks, workspace = to_pointers(
        (forest, matrix, row_order, first_slot, category_ranks, workspace)
    )
    for tree in range(n_trees):
        root_id = forest.starts[tree * N_STARTS + FIRST_NODE]
        node_id = forest.starts[(tree + 1) * N_STARTS + FIRST_NODE]
        while node_id > root_id:
            # Collecting the splits first avoids a branch that would be mispredicted at every other
            # node.
            batch_start = max(node_id - capacity, root_id)
            n_splits = 0
            while node_id > batch_start:
                workspace.split_node_ids[n_splits] = node_id = node_id - 1
                n_splits += forest.nodes[node_id].child != 0
            _read_nearest_values(forest.nodes, matrix, row_order, workspace, n_splits)
            for split_index in range(n_splits):
                node = forest.nodes + workspace.split_node_ids[split_index]
                weight = forest.weights + workspace.split_node_ids[split_index]
                fraction = weight[0] if random_splits else 0.5
                weight[0] = weight[node[0].child] + weight[node[0].child + 1]
                if not node[0].test & CATEGORY_LIST_SPLIT:
                    _finalize_split(
                        node,
                        workspace.values + 2 * split_index,
                        first_slot,
                        category_ranks + tree * n_slots,
                        fraction,
                    )
