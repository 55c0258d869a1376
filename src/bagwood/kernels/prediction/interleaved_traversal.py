"""Interleaved tree traversal, which reads the matrix and the nodes in place.

A *traversal* is one row's path down one tree. A few hundred traversals advance together, one per
SIMD lane and one depth at a time, so that their cache misses overlap. New traversals replace those
that have reached a leaf.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.common.table_access import (
    CompressedMatrix,
    DenseMatrix,
    has_infinity,
    slice_rows,
)
from bagwood.kernels.jit.decorators import inline_function, kernel, to_int64
from bagwood.kernels.jit.gather_scatter import compress_store, gather, gather_pairs
from bagwood.kernels.jit.pointer import Pointer, cast_pointer, get_item_size, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D, Array3D
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    bit_length,
    bitcast_lanes,
    convert_lanes,
    count_true,
    load,
    make_lane_indices,
    maximum,
    splat,
    store,
    where,
)
from bagwood.kernels.prediction.accumulator import (
    PredictionAccumulator,
    accumulate_predictions,
    get_included_rows,
    make_accumulator,
)
from bagwood.kernels.tree.layout import (
    FEATURE_SHIFT,
    FIRST_NODE,
    MISSING_RIGHT,
    N_STARTS,
    NODE,
    SPLIT_TYPE_MASK,
    CategoricalColumns,
    TreeArrays,
)
from bagwood.kernels.tree.split_decision import get_tree_pointers, select_branch

INTERLEAVED_TRAVERSALS = 256
_STEPS_PER_CHECK = 3  # Steps between checks for finished traversals.
_BUFFER_CAPACITY = INTERLEAVED_TRAVERSALS + 2 * VECTOR_LANES
TRAVERSAL_WORKSPACE_SIZE = 8 * _BUFFER_CAPACITY
MAX_ELEMENT_OFFSET = 2**31  # In elements, from the first of a block to its last.
_NODE_BYTES = NODE.itemsize


class ScatteredSparseMatrix(NamedTuple):
    """A CSR matrix, and a zeroed dense buffer that a block of its rows is scattered into."""

    table: CompressedMatrix
    dense_block: Array1D[np.float64]


class _TraversalBlock(NamedTuple):
    """A block of rows and a range of trees.

    A traversal's id is (tree - first_tree) << row_bits | row.
    """

    forest: TreeArrays
    categories: CategoricalColumns
    matrix: DenseMatrix  # Starts at the block's first row.
    n_rows: int
    row_bits: int
    first_tree: int
    end_tree: int
    nodes: Pointer  # Starts at the root of `first_tree`.


class _ActiveTraversals(NamedTuple):
    """The traversals in progress, and the node fields that the current step has read for each."""

    nodes: Pointer
    traversal_ids: Pointer
    tests: Pointer
    children: Pointer
    value_offsets: Pointer
    thresholds: Pointer  # float64


@inline_function
def _load_row_block(
    matrix: DenseMatrix, start_row: int, n_rows: int, n_features: int, n_stale_rows: int
) -> tuple[DenseMatrix, bool]:
    """Return the dense block of `n_rows` rows from `start_row`, and whether it has infinity.

    The scan for infinity also loads the block into the cache.
    """
    block = slice_rows(matrix, start_row)
    return block, has_infinity(block, n_rows, n_features)


@_load_row_block.register(ScatteredSparseMatrix)
def _load_row_block_sparse(
    scattered: ScatteredSparseMatrix,
    start_row: int,
    n_rows: int,
    n_features: int,
    n_stale_rows: int,
) -> tuple[DenseMatrix, bool]:
    """Scatter the rows into `scattered.dense_block`.

    On entry it is zero, except for the values of the `n_stale_rows` rows before `start_row`.
    """
    matrix = slice_rows(scattered.table, start_row)
    for row in range(n_stale_rows):
        for entry in range(
            matrix.starts[row - n_stale_rows], matrix.starts[row - n_stale_rows + 1]
        ):
            scattered.dense_block[row * n_features + matrix.indices[entry]] = 0.0
    for row in range(n_rows):
        for entry in range(matrix.starts[row], matrix.starts[row + 1]):
            scattered.dense_block[row * n_features + matrix.indices[entry]] = matrix.values[entry]
    return DenseMatrix(scattered.dense_block, n_features, to_int64(1)), has_infinity(
        matrix, n_rows, n_features
    )


@inline_function
def _read_nodes(block: _TraversalBlock, traversals: _ActiveTraversals, n_active: int) -> None:
    """Gather each traversal's node fields, and compute the offset of the value that it tests."""
    start = 0
    matrix = block.matrix
    while start < n_active:
        threshold_bits, tests_and_children = gather_pairs(
            cast_pointer(block.nodes, np.int64), traversals.nodes + start, _NODE_BYTES
        )
        tests = convert_lanes(tests_and_children, np.int32)
        store(traversals.thresholds, start, bitcast_lanes(threshold_bits, np.float64))
        store(traversals.tests, start, tests)
        store(traversals.children, start, convert_lanes(tests_and_children >> 32, np.int32))
        rows = load(traversals.traversal_ids, start) & (1 << block.row_bits) - 1
        features = maximum(tests, 0) >> FEATURE_SHIFT
        store(
            traversals.value_offsets,
            start,
            rows * matrix.row_stride + features * matrix.column_stride,
        )
        start += VECTOR_LANES


@inline_function
def _resolve_categorical_splits(
    block: _TraversalBlock, traversals: _ActiveTraversals, n_active: int, pending_indices: Pointer
) -> None:
    """Choose the branch of each traversal that is at a categorical split.

    The branch index is added to the node id, and the test is replaced with one that always goes
    left, so that `_advance_traversals` reaches the chosen child.
    """
    start = n_pending = 0
    while start < n_active:  # Collecting them first avoids an unpredictable branch.
        indices = make_lane_indices() + start
        is_categorical = (load(traversals.tests, start) & SPLIT_TYPE_MASK != 0) & (
            indices < n_active
        )
        compress_store(pending_indices, n_pending, indices, is_categorical)
        start = start + VECTOR_LANES
        n_pending = n_pending + count_true(is_categorical)
    while n_pending:
        n_pending -= 1
        index = pending_indices[n_pending]
        tree = block.first_tree + (traversals.traversal_ids[index] >> block.row_bits)
        split_data = get_tree_pointers(block.forest, block.categories, tree)[1]
        category = np.float64(block.matrix.values[traversals.value_offsets[index]])
        traversals.nodes[index] += select_branch(
            split_data, block.nodes[traversals.nodes[index]], category
        )
        traversals.thresholds[index] = np.inf
        traversals.tests[index] = 0


@inline_function
def _advance_traversals(
    block: _TraversalBlock, traversals: _ActiveTraversals, n_active: int
) -> None:
    """Move each traversal to a child of its node, unless it is at a leaf."""
    start = 0
    values = block.matrix.values
    while start < n_active:
        feature_values = convert_lanes(
            gather(values, traversals.value_offsets + start, get_item_size(values)), np.float64
        )
        missing_right = load(traversals.tests, start) & MISSING_RIGHT != 0
        is_right = (feature_values > load(traversals.thresholds, start)) | (
            (feature_values != feature_values) & missing_right
        )
        children = load(traversals.children, start)
        left_child = load(traversals.nodes, start) + children
        store(
            traversals.nodes, start, where(is_right & (children != 0), left_child + 1, left_child)
        )
        start += VECTOR_LANES


@inline_function
def _remove_finished_traversals(
    block: _TraversalBlock, traversals: _ActiveTraversals, n_active: int, leaf_ids: Pointer
) -> int:
    """Write finished traversals to `leaf_ids`, compact the others, and return how many remain."""
    start = n_unfinished = n_finished = 0
    # These two buffers are unused until the next step.
    finished_ids = traversals.value_offsets
    finished_nodes = traversals.tests
    while start < n_active:
        node_ids = load(traversals.nodes, start)
        traversal_ids = load(traversals.traversal_ids, start)
        is_valid = make_lane_indices() < n_active - start
        is_unfinished = is_valid & (load(traversals.children, start) != 0)
        compress_store(traversals.nodes, n_unfinished, node_ids, is_unfinished)
        compress_store(traversals.traversal_ids, n_unfinished, traversal_ids, is_unfinished)
        compress_store(finished_ids, n_finished, traversal_ids, is_valid ^ is_unfinished)
        compress_store(finished_nodes, n_finished, node_ids, is_valid ^ is_unfinished)
        n_unfinished = n_unfinished + count_true(is_unfinished)
        n_finished = n_finished + count_true(is_valid ^ is_unfinished)
        start += VECTOR_LANES
    starts = block.forest.starts + block.first_tree * N_STARTS + FIRST_NODE
    while n_finished:
        n_finished -= 1
        traversal_id = finished_ids[n_finished]
        root_id = starts[(traversal_id >> block.row_bits) * N_STARTS] - starts[0]
        leaf_ids[traversal_id] = finished_nodes[n_finished] - root_id
    return n_unfinished


@inline_function
def _find_leaves(
    block: _TraversalBlock, accumulator: PredictionAccumulator, start_row: int, workspace: Pointer
) -> Pointer:
    """Return a pointer to the leaf ids, indexed by traversal id.

    `block` starts at row `start_row` of `accumulator`.
    """
    traversals = _ActiveTraversals(
        workspace,
        workspace + _BUFFER_CAPACITY,
        workspace + 2 * _BUFFER_CAPACITY,
        workspace + 3 * _BUFFER_CAPACITY,
        workspace + 4 * _BUFFER_CAPACITY,
        cast_pointer(workspace + 5 * _BUFFER_CAPACITY, np.float64),
    )
    pending_indices = workspace + 7 * _BUFFER_CAPACITY
    leaf_ids = workspace + TRAVERSAL_WORKSPACE_SIZE
    starts = block.forest.starts + FIRST_NODE
    tree = block.first_tree
    row = 0
    n_active = 0
    while n_active or tree < block.end_tree:
        while n_active < INTERLEAVED_TRAVERSALS and tree < block.end_tree:
            traversal_id = (tree - block.first_tree << block.row_bits) + row
            row_bitset = get_included_rows(accumulator, tree, start_row + row, block.n_rows - row)
            is_included = splat(row_bitset, np.int32) >> make_lane_indices() & 1 != 0
            store(
                traversals.nodes,
                n_active,
                starts[tree * N_STARTS] - starts[block.first_tree * N_STARTS],
            )
            compress_store(
                traversals.traversal_ids, n_active, make_lane_indices() + traversal_id, is_included
            )
            n_active += count_true(is_included)
            tree, row = (
                (tree, row + VECTOR_LANES) if row + VECTOR_LANES < block.n_rows else (tree + 1, 0)
            )
        # Pad the last vector with finished traversals: a tree's last node is always a leaf.
        first_tree_node_count = (
            starts[(block.first_tree + 1) * N_STARTS] - starts[block.first_tree * N_STARTS]
        )
        store(traversals.nodes, n_active, first_tree_node_count - 1)
        store(traversals.traversal_ids, n_active, 0)
        remaining_steps = _STEPS_PER_CHECK
        while remaining_steps:
            # Separate loops keep more loads in flight than one loop, in which each gather would
            # wait for the previous one.
            _read_nodes(block, traversals, n_active)
            if block.categories.n_categorical:
                _resolve_categorical_splits(block, traversals, n_active, pending_indices)
            _advance_traversals(block, traversals, n_active)
            remaining_steps -= 1
        n_active = _remove_finished_traversals(block, traversals, n_active, leaf_ids)
    return leaf_ids


@kernel
def traverse_interleaved(
    forest: TreeArrays,
    categories: CategoricalColumns,
    matrix: DenseMatrix | ScatteredSparseMatrix,
    block_rows: int,
    workspace: Array1D[np.int32],
    mode: int,
    sums: Array3D[np.float64],
    exclusion_mask: Array2D[np.uint16],
) -> bool:
    """Add the trees' predictions for each row to `sums`. Return False if a value is infinite.

    `mode`, `sums` (n_rows, 1 or n_trees, n_value_columns) and `exclusion_mask` are as in
    `PredictionAccumulator`. `workspace` has at least TRAVERSAL_WORKSPACE_SIZE + 2 * `block_rows`
    elements.
    """
    n_trees = len(forest.starts) - 1
    n_rows = len(sums)
    n_features = len(categories.categorical_index)
    row_bits = bit_length(block_rows - 1)
    # Several trees at once keep the lanes full, provided that their node ids fit in int32.
    trees_per_block = (
        1 if len(forest.nodes) >= 2**31 else len(workspace) - TRAVERSAL_WORKSPACE_SIZE >> row_bits
    )
    forest, categories, matrix, workspace = to_pointers((forest, categories, matrix, workspace))
    accumulator = make_accumulator(mode, sums, exclusion_mask)
    start_row = 0
    while start_row < n_rows:
        row_count = min(block_rows, n_rows - start_row)
        tree = 0
        row_block, is_infinite = _load_row_block(
            matrix, start_row, row_count, n_features, min(start_row, block_rows)
        )
        if is_infinite:
            return False
        while tree < n_trees:
            nodes = forest.nodes + forest.starts[tree * N_STARTS + FIRST_NODE]
            end_tree = min(tree + trees_per_block, n_trees)
            block = _TraversalBlock(
                forest, categories, row_block, row_count, row_bits, tree, end_tree, nodes
            )
            leaf_ids = _find_leaves(block, accumulator, start_row, workspace)
            while tree < end_tree:
                accumulate_predictions(forest, tree, leaf_ids, row_count, accumulator, start_row)
                tree = tree + 1
                leaf_ids = leaf_ids + (1 << row_bits)
        start_row += row_count
    return True
