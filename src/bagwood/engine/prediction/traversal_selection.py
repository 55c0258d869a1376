"""Select the fastest of three tree traversals, allocate its workspace and run it.

- *Interleaved* traversal reads the table and the nodes in place, many (row, tree) pairs at once.
- *Blocked* traversal first converts a block of rows, and then each tree, to integer keys.
- *Sparse* traversal moves a bitset of rows down a tree, for very sparse tables.

Their results are bitwise identical, so the selection affects only speed. Costs are approximate
nanoseconds for each row and tree, measured with AVX2.
"""

import math

import numpy as np
from numpy.typing import NDArray

from bagwood.engine.tree.kernel_arguments import to_kernel_matrix
from bagwood.engine.tree.trees import Trees
from bagwood.kernels.common.table_access import CompressedMatrix, DenseMatrix
from bagwood.kernels.jit.simd import VECTOR_LANES
from bagwood.kernels.prediction.accumulator import AVERAGE
from bagwood.kernels.prediction.blocked_traversal import BlockedTraversalWorkspace, traverse_blocked
from bagwood.kernels.prediction.interleaved_traversal import (
    MAX_ELEMENT_OFFSET,
    TRAVERSAL_WORKSPACE_SIZE,
    ScatteredSparseMatrix,
    traverse_interleaved,
)
from bagwood.kernels.prediction.sparse_traversal import (
    SPARSE_BLOCK_ROWS,
    SparseTraversalWorkspace,
    traverse_sparse,
)

MAX_BLOCK_ELEMENTS = 2**21
# A block may have this many elements, however small the trees are.
_MIN_BLOCKED_ELEMENTS = 2**15
_MIN_INTERLEAVED_ELEMENTS = 2**17
_TRAVERSALS_PER_GROUP = (
    2**12
)  # Rows times trees that are traversed together, if there are few rows.
_MAX_LEAF_VECTOR_ELEMENTS = 2**16
# In a larger tree, blocked traversal stalls on memory much more than interleaved traversal.
_MAX_CACHED_NODES = 2**16


def compute_chunk_size(n_rows: int, max_rows: int, n_threads: int = 1) -> int:
    """Return a chunk size of about `max_rows` or less that divides `n_rows` evenly among threads.

    It is rounded up to a multiple of `VECTOR_LANES`, and is at most `n_rows`.
    """
    n_chunks = n_threads * math.ceil(n_rows / max(max_rows, 1) / n_threads)
    return min(n_rows, VECTOR_LANES * math.ceil(n_rows / n_chunks / VECTOR_LANES))


def _compute_block_rows(trees: Trees, n_rows: int, min_elements: int) -> int:
    """Return the number of rows in a block.

    Each block reads the whole forest, so large trees need many rows. With small trees, it matters
    more that the block stays in cache.
    """
    if n_rows <= VECTOR_LANES:
        return n_rows
    n_elements = min(max(min_elements, 16 * trees.max_nodes), MAX_BLOCK_ELEMENTS)
    return compute_chunk_size(n_rows, n_elements // (len(trees.n_levels) + trees.n_value_columns))


def _should_use_blocked_traversal(trees: Trees, n_rows: int, exclusion_mask: NDArray) -> bool:
    """Return whether blocked traversal is applicable and estimated to beat interleaved."""
    if n_rows < VECTOR_LANES or trees.has_category_lists:
        return False
    n_features = len(trees.n_levels)
    n_categorical = trees.categories.n_categorical
    depth = trees.mean_depth
    tree_conversion_cost = (
        1.5 * trees.max_nodes / _compute_block_rows(trees, n_rows, _MIN_BLOCKED_ELEMENTS)
    )
    row_conversion_cost = n_features / len(trees) + 1.5 * n_categorical
    interleaved_cost = 3 + depth * (1.8 + 8 * n_categorical / n_features)
    blocked_cost = depth * (1.2 if trees.max_nodes <= _MAX_CACHED_NODES else 1.6)
    # Interleaved traversal skips the excluded (row, tree) pairs, which are the majority.
    return blocked_cost + tree_conversion_cost + row_conversion_cost < interleaved_cost * (
        0.4 if len(exclusion_mask) else 1
    )


def _should_regroup_rows(trees: Trees) -> bool:
    """Return whether to regroup a block's rows by their leaf in the first tree.

    Shallow trees gain nothing, because their paths have about equal lengths.
    """
    saving_per_tree = (trees.mean_depth - 8) * (
        0.4 if trees.max_nodes <= _MAX_CACHED_NODES else 1.2
    )
    return saving_per_tree * (len(trees) - 1) > 10 + 2 * len(trees.n_levels)


def _should_use_sparse_traversal(trees: Trees) -> bool:
    """Return whether sparse traversal is estimated to be faster than interleaved traversal.

    Zeros cost it nothing, but a row needs some stored values to determine its leaf.
    """
    interleaved_cost = 2 * trees.mean_depth + len(trees.n_levels) / len(trees) / 8
    return 16 * trees.max_nodes.bit_length() < interleaved_cost


def _compute_leaf_vector_size(trees: Trees, n_rows: int) -> int:
    """Return the size of a dense vector of leaf values, or 0 if expanding leaves is slower.

    The size is a multiple of `VECTOR_LANES`.
    """
    padded_columns = VECTOR_LANES * math.ceil(trees.n_value_columns / VECTOR_LANES)
    arrays = trees.arrays
    is_small = trees.max_nodes <= min(2 * n_rows, _MAX_LEAF_VECTOR_ELEMENTS // padded_columns)
    return (
        padded_columns
        if is_small and len(arrays.nodes) * padded_columns <= 32 * len(arrays.shares)
        else 0
    )


def _run_blocked_traversal(
    trees: Trees, matrix: DenseMatrix, mode: int, sums: NDArray, exclusion_mask: NDArray
) -> bool:
    n_rows = VECTOR_LANES * math.ceil(
        _compute_block_rows(trees, len(sums), _MIN_BLOCKED_ELEMENTS) / VECTOR_LANES
    )
    leaf_vector_size = (
        _compute_leaf_vector_size(trees, n_rows)
        if mode == AVERAGE and not len(exclusion_mask)
        else 0
    )
    block = BlockedTraversalWorkspace(
        n_rows,
        n_features=len(trees.n_levels),
        sort_by_leaf=_should_regroup_rows(trees),
        rows=np.empty(n_rows, np.int32),
        keys=np.empty(2 * n_rows * len(trees.n_levels), np.int64),
        thresholds=np.empty(trees.max_nodes + VECTOR_LANES, np.int64),
        links=np.empty(trees.max_nodes + VECTOR_LANES, np.int64),
        leaves=np.empty(n_rows, np.int32),
        category_slots=np.empty(trees.categories.n_categorical * n_rows, np.int32),
        category_ranks=np.empty(n_rows),
        leaf_vectors=np.empty(trees.max_nodes * leaf_vector_size),
    )
    padded_sums = np.zeros((*sums.shape[:2], leaf_vector_size)) if leaf_vector_size else sums
    is_finite = traverse_blocked(
        trees.arrays, trees.categories, matrix, block, mode, padded_sums, exclusion_mask
    )
    if leaf_vector_size:
        sums[:] = padded_sums[..., : trees.n_value_columns]
    return is_finite


def _run_interleaved_traversal(
    trees: Trees,
    matrix: DenseMatrix | CompressedMatrix,
    mode: int,
    sums: NDArray,
    exclusion_mask: NDArray,
) -> bool:
    block_rows = _compute_block_rows(trees, len(sums), _MIN_INTERLEAVED_ELEMENTS)
    n_features = len(trees.n_levels)
    workspace = np.empty(
        TRAVERSAL_WORKSPACE_SIZE + max(2 * block_rows, _TRAVERSALS_PER_GROUP), np.int32
    )
    readable_matrix = (
        matrix
        if isinstance(matrix, DenseMatrix)
        else ScatteredSparseMatrix(matrix, np.zeros(block_rows * n_features))
    )
    return traverse_interleaved(
        trees.arrays,
        trees.categories,
        readable_matrix,
        block_rows,
        workspace,
        mode,
        sums,
        exclusion_mask,
    )


def _run_sparse_traversal(
    trees: Trees, matrix: CompressedMatrix, mode: int, sums: NDArray, exclusion_mask: NDArray
) -> bool:
    workspace = SparseTraversalWorkspace(
        stored_rows=np.zeros(len(trees.n_levels), np.int64),
        pending=np.empty(2 * SPARSE_BLOCK_ROWS, np.int64),
        leaves=np.empty(SPARSE_BLOCK_ROWS, np.int32),
    )
    return traverse_sparse(
        trees.arrays, trees.categories, matrix, workspace, mode, sums, exclusion_mask
    )


def requires_row_copy(matrix: DenseMatrix | CompressedMatrix, n_features: int) -> bool:
    """Return whether the column stride of `matrix` is too large for traversal in place."""
    return (
        isinstance(matrix, DenseMatrix) and matrix.column_stride * n_features > MAX_ELEMENT_OFFSET
    )


def _slice_rows(
    matrix: DenseMatrix | CompressedMatrix, rows: slice, n_features: int
) -> DenseMatrix | CompressedMatrix:
    """Return a matrix whose first rows are `rows` of `matrix`. Later rows may follow them."""
    if isinstance(matrix, CompressedMatrix):
        return matrix._replace(starts=matrix.starts[rows.start :])
    if requires_row_copy(matrix, n_features):
        return to_kernel_matrix(matrix.values.reshape(n_features, -1)[:, rows].copy().T)
    return (
        matrix._replace(values=matrix.values[rows.start * matrix.row_stride :])
        if rows.start
        else matrix
    )


def traverse_trees(
    trees: Trees,
    matrix: DenseMatrix | CompressedMatrix,
    rows: slice,
    exclusion_mask: NDArray,
    mode: int,
    sums: NDArray,
) -> bool:
    """Add the trees' predictions for `rows` of `matrix` to `sums`, which must be all zeros.

    `rows.start` must be a multiple of `VECTOR_LANES`. Returns False if a value is infinite.
    """
    matrix = _slice_rows(matrix, rows, len(trees.n_levels))
    if len(exclusion_mask):
        exclusion_mask = exclusion_mask[
            :, rows.start // VECTOR_LANES : math.ceil(rows.stop / VECTOR_LANES)
        ].copy()
    if isinstance(matrix, CompressedMatrix):
        if _should_use_sparse_traversal(trees):
            return _run_sparse_traversal(trees, matrix, mode, sums, exclusion_mask)
    elif _should_use_blocked_traversal(trees, len(sums), exclusion_mask):
        return _run_blocked_traversal(trees, matrix, mode, sums, exclusion_mask)
    return _run_interleaved_traversal(trees, matrix, mode, sums, exclusion_mask)
