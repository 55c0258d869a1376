"""Blocked tree traversal for many rows: eight rows at a time, on integer keys.

A *key* is an int64 that sorts like the float it encodes. A block of rows is converted to keys, and
then the thresholds of each tree in turn. A step is then five instructions with no branch. The
conversion is worthwhile if there are enough rows per node and enough trees per column. Splits with
category lists are not supported.

Rows that share a leaf in one tree tend to take similar paths in the next. So after the first tree,
the block may be sorted by leaf: eight rows then finish at about the same step, and share cache
misses.

A block stores rows in groups of VECTOR_LANES, column by column, with the lowest key for a missing
value. If any value is missing, a second copy has the highest key instead, and each split reads the
copy that sends missing values in its direction.
"""

from typing import NamedTuple

import numpy as np

from bagwood.kernels.common.table_access import (
    MAX_SORT_KEY,
    MIN_SORT_KEY,
    DenseMatrix,
    gather_feature_values,
    slice_rows,
    to_sort_key,
)
from bagwood.kernels.jit.decorators import inline_function, kernel, noinline_function, to_int64
from bagwood.kernels.jit.gather_scatter import gather, gather_pairs
from bagwood.kernels.jit.pointer import Pointer, cast_pointer, to_pointers
from bagwood.kernels.jit.signatures import Array1D, Array2D, Array3D
from bagwood.kernels.jit.simd import (
    VECTOR_LANES,
    Vector,
    bitcast_lanes,
    convert_lanes,
    count_true,
    count_vectors,
    load,
    make_lane_indices,
    maximum,
    minimum,
    store,
    where,
)
from bagwood.kernels.prediction.accumulator import (
    accumulate_leaf_vectors,
    accumulate_predictions,
    make_accumulator,
    write_leaf_vectors,
)
from bagwood.kernels.tree.category_orders import get_category_rank
from bagwood.kernels.tree.layout import (
    FEATURE_SHIFT,
    FIRST_NODE,
    FIRST_WORD,
    MISSING_RIGHT,
    N_STARTS,
    NODE,
    CategoricalColumns,
    TreeArrays,
)

_INTERLEAVED_ROWS = 8  # This many rows fit in registers, and hide each other's load latency.
_NODE_BYTES = NODE.itemsize


class BlockedTraversalWorkspace(NamedTuple):
    """One thread's buffers for a block of rows and one encoded tree."""

    n_rows: int  # A multiple of VECTOR_LANES.
    n_features: int
    sort_by_leaf: bool
    # (n_rows,): the block's row indices in the order of `keys`, padded with the last row.
    rows: Array1D[np.int32]
    keys: Array1D[np.int64]  # (2, n_rows / VECTOR_LANES, n_features, VECTOR_LANES)
    thresholds: Array1D[np.int64]  # One key per node of one tree.
    # Per node: first child id << 32 | the offset of its column within a group of rows.
    links: Array1D[np.int64]
    leaves: Array1D[np.int32]  # (n_rows,): leaf ids, in the matrix's row order.
    category_slots: Array1D[
        np.int32
    ]  # (n_categorical, n_rows): category + 1, or 0 for a missing value.
    category_ranks: Array1D[np.float64]  # (n_rows,): ranks in one tree's order of one column.
    # (n_nodes, n_value_columns): for `accumulate_leaf_vectors`. Empty if that would be slower.
    leaf_vectors: Array1D[np.float64]


@inline_function
def _encode_values(values: Vector) -> Vector:
    """Return the keys of the float64 `values`, with the lowest key for NaN."""
    return where(values != values, MIN_SORT_KEY, to_sort_key(bitcast_lanes(values, np.int64)))


@inline_function
def _write_second_copy(workspace: BlockedTraversalWorkspace, key_offset: int) -> None:
    """Write the keys at `key_offset` to the second copy, with the highest key for NaN."""
    keys = load(workspace.keys, key_offset)
    second_copy = workspace.keys + workspace.n_rows * workspace.n_features
    store(second_copy, key_offset, where(keys == MIN_SORT_KEY, MAX_SORT_KEY, keys))


@inline_function
def _encode_rows(
    matrix: DenseMatrix,
    categories: CategoricalColumns,
    workspace: BlockedTraversalWorkspace,
    row_count: int,
) -> tuple[bool, bool]:
    """Convert `row_count` rows of `matrix` to keys.

    Return whether no value is infinite, and whether the second copy was written.
    """
    start_row = n_missing = n_infinite = key_offset = 0
    while start_row < row_count:
        feature = 0
        while feature < workspace.n_features:
            gather_feature_values(
                matrix, workspace.rows + start_row, feature, workspace.category_ranks
            )
            values = load(workspace.category_ranks, 0)
            categorical_index = categories.categorical_index[feature]
            n_missing += count_true(values != values)
            n_infinite += count_true((values == np.inf) | (values == -np.inf))
            store(workspace.keys, key_offset, _encode_values(values))
            if categorical_index >= 0:
                category_slots = convert_lanes(where(values != values, 0, values + 1), np.int32)
                store(
                    workspace.category_slots,
                    categorical_index * workspace.n_rows + start_row,
                    category_slots,
                )
            feature = feature + 1
            key_offset = key_offset + VECTOR_LANES
        start_row += VECTOR_LANES
    # A category that a tree never saw counts as missing in that tree.
    has_second_copy = n_missing + categories.n_categorical > 0
    while has_second_copy and key_offset:
        key_offset -= VECTOR_LANES
        _write_second_copy(workspace, key_offset)
    return n_infinite == 0, has_second_copy


@inline_function
def _encode_category_ranks(
    forest: TreeArrays,
    categories: CategoricalColumns,
    tree: int,
    workspace: BlockedTraversalWorkspace,
    row_count: int,
) -> None:
    """Set each category's key from its rank in the order of `tree`, so that it acts as a number."""
    category_data = forest.words + forest.starts[tree * N_STARTS + FIRST_WORD]
    for categorical_index in range(categories.n_categorical):
        order = forest.orders[tree * categories.n_categorical + categorical_index]
        category_slots = workspace.category_slots + categorical_index * workspace.n_rows
        if order.bits == 0:
            continue
        n_slots = (
            categories.first_slot[categorical_index + 1] - categories.first_slot[categorical_index]
        )
        # Look up one rank per category or one per row, whichever is fewer.
        lookup_by_category = n_slots <= row_count
        index = 0
        while index < (n_slots if lookup_by_category else count_vectors(row_count) * VECTOR_LANES):
            slot = index if lookup_by_category else category_slots[index]
            workspace.category_ranks[index] = (
                get_category_rank(order, category_data, slot - 1) if slot else np.nan
            )
            index += 1
        start_row = 0
        while start_row < row_count:
            ranks = (
                gather(workspace.category_ranks, category_slots + start_row, 8)
                if lookup_by_category
                else load(workspace.category_ranks, start_row)
            )
            key_offset = (
                start_row * workspace.n_features
                + categories.features[categorical_index] * VECTOR_LANES
            )
            store(workspace.keys, key_offset, _encode_values(ranks))
            _write_second_copy(workspace, key_offset)
            start_row += VECTOR_LANES


@inline_function
def _encode_tree(
    forest: TreeArrays, tree: int, workspace: BlockedTraversalWorkspace, second_copy_offset: int
) -> None:
    """Convert the nodes of `tree` to `workspace.thresholds` and `workspace.links`.

    A leaf gets the highest key and is its own child, so that rows stay at it.
    """
    starts = forest.starts + tree * N_STARTS + FIRST_NODE
    nodes = forest.nodes + starts[0]
    node_count = starts[N_STARTS] - starts[0]
    start_node = 0
    while start_node < node_count:
        node_ids = minimum(make_lane_indices() + start_node, node_count - 1)
        store(workspace.leaves, 0, node_ids)
        threshold_bits, tests_and_children = gather_pairs(
            cast_pointer(nodes, np.int64), workspace.leaves, _NODE_BYTES
        )
        tests = maximum(convert_lanes(tests_and_children, np.int32), 0)
        children = tests_and_children >> 32
        key_offsets = (tests >> FEATURE_SHIFT) * VECTOR_LANES + (
            tests & MISSING_RIGHT
        ) * second_copy_offset
        children += convert_lanes(node_ids, np.int64)
        store(
            workspace.thresholds,
            start_node,
            where(tests_and_children >> 32 == 0, MAX_SORT_KEY, to_sort_key(threshold_bits)),
        )
        store(workspace.links, start_node, children << 32 | convert_lanes(key_offsets, np.int64))
        start_node += VECTOR_LANES


@inline_function
def _get_next_node(encoded_tree: tuple[Pointer, Pointer], keys: Pointer, node_id: int) -> int:
    """Return the child of `node_id` for the row whose first key is at `keys`."""
    thresholds, links = encoded_tree
    return to_int64(links[2 * node_id + 1]) + (keys[links[2 * node_id]] > thresholds[node_id])


@noinline_function  # Inlined, it would run out of registers.
def _traverse_eight_rows(
    encoded_tree: tuple[Pointer, Pointer], keys: Pointer, rows: Pointer, leaf_ids: Pointer
) -> None:
    """Advance eight rows until none moves, and write their leaves to `leaf_ids[rows[:8]]`."""
    node0 = node1 = node2 = node3 = node4 = node5 = node6 = node7 = node_sum = 0
    previous_sum = -1
    while node_sum != previous_sum:
        node0 = _get_next_node(encoded_tree, keys, node0)
        node1 = _get_next_node(encoded_tree, keys + 1, node1)
        node2 = _get_next_node(encoded_tree, keys + 2, node2)
        node3 = _get_next_node(encoded_tree, keys + 3, node3)
        node4 = _get_next_node(encoded_tree, keys + 4, node4)
        node5 = _get_next_node(encoded_tree, keys + 5, node5)
        node6 = _get_next_node(encoded_tree, keys + 6, node6)
        node7 = _get_next_node(encoded_tree, keys + 7, node7)
        previous_sum = node_sum
        node_sum = node0 + node1 + node2 + node3 + node4 + node5 + node6 + node7
    leaf_ids[rows[0]] = node0
    leaf_ids[rows[1]] = node1
    leaf_ids[rows[2]] = node2
    leaf_ids[rows[3]] = node3
    leaf_ids[rows[4]] = node4
    leaf_ids[rows[5]] = node5
    leaf_ids[rows[6]] = node6
    leaf_ids[rows[7]] = node7


@inline_function
def _find_leaves(workspace: BlockedTraversalWorkspace, row_count: int) -> None:
    """Fill `workspace.leaves` with the leaves of `row_count` rows in the encoded tree."""
    encoded_tree = (
        cast_pointer(workspace.thresholds, np.uint64),
        cast_pointer(workspace.links, np.uint32),
    )
    row = 0
    while row < row_count:
        group_keys = (
            cast_pointer(workspace.keys, np.uint64) + (row & -VECTOR_LANES) * workspace.n_features
        )
        _traverse_eight_rows(
            encoded_tree,
            group_keys + (row & VECTOR_LANES - 1),
            workspace.rows + row,
            workspace.leaves,
        )
        row += _INTERLEAVED_ROWS


@inline_function
def _sort_rows_by_leaf(workspace: BlockedTraversalWorkspace, row_count: int, n_nodes: int) -> None:
    """Sort `workspace.rows` by leaf with a counting sort. The padding is unchanged."""
    # `links` is unused until the next tree is encoded.
    leaf_ends = workspace.links
    offset = 0
    while offset < n_nodes:
        store(leaf_ends, offset, 0)
        offset += VECTOR_LANES
    row = node_id = cumulative_count = 0
    while row < row_count:
        leaf_ends[workspace.leaves[row]] += 1
        row += 1
    while node_id < n_nodes:
        cumulative_count += leaf_ends[node_id]
        leaf_ends[node_id] = cumulative_count
        node_id = node_id + 1
    while row:
        row -= 1
        leaf_ends[workspace.leaves[row]] -= 1
        workspace.rows[leaf_ends[workspace.leaves[row]]] = row


@kernel
def traverse_blocked(
    forest: TreeArrays,
    categories: CategoricalColumns,
    matrix: DenseMatrix,
    workspace: BlockedTraversalWorkspace,
    mode: int,
    sums: Array3D[np.float64],
    exclusion_mask: Array2D[np.uint16],
) -> bool:
    """Add the trees' predictions for each row to `sums`. Return False if a value is infinite.

    `mode`, `sums` (n_rows, 1 or n_trees, n_value_columns) and `exclusion_mask` are as in
    `PredictionAccumulator`. `forest` must have no split with a category list.
    """
    n_trees = len(forest.starts) - 1
    n_rows = len(sums)
    use_leaf_vectors = len(workspace.leaf_vectors) > 0
    forest, categories, matrix, workspace = to_pointers((forest, categories, matrix, workspace))
    accumulator = make_accumulator(mode, sums, exclusion_mask)
    start_row = 0
    while start_row < n_rows:
        row_count = min(workspace.n_rows, n_rows - start_row)
        tree = 0
        row = 0
        has_second_copy = False
        while row < row_count:
            store(workspace.rows, row, minimum(make_lane_indices() + row, row_count - 1))
            row += VECTOR_LANES
        while tree < n_trees:
            if tree == 0 or (tree == 1 and workspace.sort_by_leaf):
                if tree:
                    _sort_rows_by_leaf(workspace, row_count, forest.starts[N_STARTS + FIRST_NODE])
                is_finite, has_second_copy = _encode_rows(
                    slice_rows(matrix, start_row), categories, workspace, row_count
                )
                if not is_finite:
                    return False
            _encode_tree(
                forest, tree, workspace, has_second_copy * workspace.n_rows * workspace.n_features
            )
            _encode_category_ranks(forest, categories, tree, workspace, row_count)
            if use_leaf_vectors:
                write_leaf_vectors(
                    forest, tree, accumulator, workspace.leaf_vectors, workspace.leaves
                )
            _find_leaves(workspace, row_count)
            if use_leaf_vectors:
                accumulate_leaf_vectors(
                    workspace.leaf_vectors,
                    tree,
                    workspace.leaves,
                    row_count,
                    accumulator,
                    start_row,
                )
            else:
                accumulate_predictions(
                    forest, tree, workspace.leaves, row_count, accumulator, start_row
                )
            tree += 1
        start_row += row_count
    return True
