"""Tree traversal for very sparse matrices, 64 rows at a time.

Trees grown on such data are long chains, in which nearly every row has a zero at each split. So
rows move together as a *row bitset*, with one bit per row, and a node takes one step for all the
rows that have no stored value in its column.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.common.table_access import CompressedMatrix, has_infinity, read_value
from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.pointer import Pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D, Array3D
from bagwood.kernels.jit.simd import VECTOR_LANES, count_trailing_zeros
from bagwood.kernels.prediction.accumulator import (
    accumulate_predictions,
    get_included_rows,
    make_accumulator,
)
from bagwood.kernels.tree.layout import FEATURE_SHIFT, CategoricalColumns, TreeArrays
from bagwood.kernels.tree.split_decision import get_tree_pointers, goes_right

SPARSE_BLOCK_ROWS = 64


class SparseTraversalWorkspace(NamedTuple):
    """One thread's buffers for a block of SPARSE_BLOCK_ROWS rows."""

    # (n_features,): a bitset of the rows that store a value in each column. Initially zeros.
    stored_rows: Array1D[np.int64]
    # (SPARSE_BLOCK_ROWS, 2): a stack of (node id, row bitset) to visit.
    pending: Array1D[np.int64]
    leaves: Array1D[np.int32]  # (SPARSE_BLOCK_ROWS,)


@inline_function
def _mark_stored_rows(
    matrix: CompressedMatrix, start_row: int, row_count: int, stored_rows: Pointer, clear: bool
) -> None:
    """Set each row's bit in `stored_rows[feature]` for every feature that the row stores.

    If `clear`, reset those elements to 0 instead.
    """
    for row in range(row_count):
        for entry in range(matrix.starts[start_row + row], matrix.starts[start_row + row + 1]):
            feature = matrix.indices[entry]
            stored_rows[feature] = 0 if clear else stored_rows[feature] | 1 << row


@inline_function
def _find_leaves(
    forest: TreeArrays,
    categories: CategoricalColumns,
    tree: int,
    matrix: CompressedMatrix,
    start_row: int,
    row_bitset: int,
    workspace: SparseTraversalWorkspace,
) -> None:
    """Fill `workspace.leaves` for the rows in `row_bitset`, whose bit 0 is `start_row`."""
    tree_arrays, split_data = get_tree_pointers(forest, categories, tree)
    node_id = n_pending = 0
    while row_bitset:
        node = tree_arrays.nodes[node_id]
        if node.child == 0:
            while row_bitset:
                workspace.leaves[count_trailing_zeros(row_bitset)] = node_id
                row_bitset &= row_bitset - 1
            if n_pending:
                n_pending -= 1
                node_id = workspace.pending[2 * n_pending]
                row_bitset = workspace.pending[2 * n_pending + 1]
            continue
        feature = node.test >> FEATURE_SHIFT
        stored_rows = row_bitset & workspace.stored_rows[feature]
        right_rows = row_bitset ^ stored_rows if node.value < 0 else 0
        while stored_rows:
            row = count_trailing_zeros(stored_rows)
            right_rows |= (
                to_int64(goes_right(split_data, node, read_value(matrix, start_row + row, feature)))
                << row
            )
            stored_rows &= stored_rows - 1
        node_id += node.child
        if right_rows == row_bitset:
            node_id += 1
        elif right_rows:
            workspace.pending[2 * n_pending] = node_id + 1
            workspace.pending[2 * n_pending + 1] = right_rows
            row_bitset = row_bitset ^ right_rows
            n_pending = n_pending + 1


@kernel
def traverse_sparse(
    forest: TreeArrays,
    categories: CategoricalColumns,
    matrix: CompressedMatrix,
    workspace: SparseTraversalWorkspace,
    mode: int,
    sums: Array3D[np.float64],
    exclusion_mask: Array2D[np.uint16],
) -> bool:
    """Add the trees' predictions for each row to `sums`. Return False if a value is infinite.

    `mode`, `sums` (n_rows, 1 or n_trees, n_value_columns) and `exclusion_mask` are as in
    `PredictionAccumulator`. `matrix` is CSR. `workspace.stored_rows` is all zeros on entry and on
    return.
    """
    n_trees = len(forest.starts) - 1
    n_rows = len(sums)
    forest, categories, matrix, workspace = to_pointers((forest, categories, matrix, workspace))
    accumulator = make_accumulator(mode, sums, exclusion_mask)
    start_row = 0
    if has_infinity(matrix, n_rows, 0):
        return False
    while start_row < n_rows:
        row_count = min(SPARSE_BLOCK_ROWS, n_rows - start_row)
        _mark_stored_rows(matrix, start_row, row_count, workspace.stored_rows, False)
        for tree in range(n_trees):
            row_bitset = 0
            for row in range(0, row_count, VECTOR_LANES):
                row_bitset |= (
                    get_included_rows(accumulator, tree, start_row + row, row_count - row) << row
                )
            _find_leaves(forest, categories, tree, matrix, start_row, row_bitset, workspace)
            accumulate_predictions(
                forest, tree, workspace.leaves, row_count, accumulator, start_row
            )
        _mark_stored_rows(matrix, start_row, row_count, workspace.stored_rows, True)
        start_row += row_count
    return True
